"""gnopt's own networks as a source of curvature, through their traced graphs."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from gnopt.autodiff.linear import linearize
from gnopt.backend import Array, Indices, is_device, namespace
from gnopt.curvature.input_table import InputTable
from gnopt.curvature.source import OUTPUTS, Activation, Linearization, Source
from gnopt.curvature.structure import Structure
from gnopt.kernels.chain import Layer
from gnopt.losses.roots import Root
from gnopt.nn.network import Network
from gnopt.sources.network_chain import Cut, cut_before_chain
from gnopt.sources.network_columns import NetworkColumns
from gnopt.sources.network_layers import (
    find_last_layer,
    find_layers,
    find_next_layer,
    input_table,
    inputs_by_use,
    units_by_use,
)
from gnopt.sources.network_on_device import DeviceProduct
from gnopt.sources.network_on_host import HostProduct, pulled_back
from gnopt.sources.network_trace import NetworkTrace, trace_network


class NetworkSource(Source):
    """A network, for samples of one shape."""

    narrows_to_float32 = True

    def __init__(self, network: Network, sample_shape: tuple[int, ...]) -> None:
        self.network = network
        self.parameters = network.parameters
        with np.errstate(all="ignore"):
            self.traced = NetworkTrace(network, sample_shape)
        self.layers = find_layers(self.traced, network.layout)
        self.last_layer = find_last_layer(self.traced.graph, self.layers)
        self.traced.forget_probes()
        self.own_structure = self.structure(sample_shape)

    @property
    def model(self) -> Network:
        return self.network

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.network.layout.shapes

    @property
    def parameter_aliases(self) -> dict[str, str]:
        return self.network.aliases()

    def with_parameters(self, parameters: Array) -> Self:
        network = self.network.with_parameters(parameters)
        if network.dtype != self.network.dtype and not self.traced.has_the_slots_of(network):
            return type(self)(network, self.own_structure.sample_shape)
        source = copy.copy(self)
        source.network = network
        source.parameters = network.parameters
        return source

    def linearize(self, X: Array) -> Linearization:
        return _NetworkLinearization(self, X)

    def outputs(self, X: Array) -> Array:
        return self.network.apply(X, self.network.named_parameters())

    def structure(self, sample_shape: tuple[int, ...]) -> Structure:
        graph = self.traced.graph
        live = [graph.operations[slot] for slot in graph.live_slots(graph.outputs)]
        sizes = [math.prod(operation.shape) for operation in live if operation.primitive]
        return Structure(
            size=self.network.layout.size,
            sample_shape=sample_shape,
            output_shape=graph.operations[graph.outputs[0]].shape[1:],
            activations=max(sum(sizes), 1),
            widest=max(sizes, default=1),
            layers=[layer.parameters for layer in self.layers],
            last_layer=self.last_layer,
        )

    def identity(self, sample_shape: tuple[int, ...]) -> dict[str, str]:
        return self.traced.identity()

    def activations(self, X: Array) -> list[Activation]:
        graph, values = trace_network(self.network, X)
        trained = graph.dependents(graph.inputs) & graph.live_slots(graph.outputs)
        found = []
        for slot in sorted(trained):
            operation = graph.operations[slot]
            function = operation.primitive.name if operation.primitive else ""
            on_one_sample = self.traced.graph.operations[slot]
            is_by_sample = operation.shape[:1] == (len(X),) and on_one_sample.shape[:1] == (1,)
            if not is_by_sample:
                continue
            if function in ("tanh", "sigmoid", "relu"):
                found.append(Activation(function, values[operation.operands[0]], slot in graph.outputs))
            elif function == "erfc":  # GELU(z) is traced as z/2·erfc(−z/√2).
                found.append(Activation("GELU", -math.sqrt(2) * values[operation.operands[0]], False))
        return found


class _NetworkLinearization(Linearization):
    def __init__(self, source: NetworkSource, X: Array) -> None:
        graph, values = trace_network(source.network, X)
        source.traced.require_unchanged(values)
        self.outputs = values[graph.outputs[0]]
        self._source = source
        self._xp = namespace(X)
        self._operations = graph.operations
        self._output_slot = graph.outputs[0]
        self._derivative = linearize(graph, values, finite_data=True)
        self._inputs = {
            slot: values[graph.operations[slot].operands[0]]
            for layer in source.layers
            for slot in layer.slots
        }
        self._host_product: HostProduct | None = None

    def fused_product(self, directions: Array, root: Root) -> Array | None:
        if is_device(self._xp) and self._cut is not None and len(directions) == 1:
            return self._device_product(directions[0], root)[None]
        if self._host_chain is None:
            return None
        if self._host_product is None or self._host_product.root is not root:
            self._host_product = HostProduct(self._host_chain, root)
        return self._host_product(directions)

    @cached_property
    def _cut(self) -> Cut | None:
        source = self._source
        if not source.layers:
            return None
        graph = source.traced.graph
        values = dict(zip(graph.inputs, source.network.named_parameters().values(), strict=True))
        values |= {graph.operations[slot].operands[0]: x for slot, x in self._inputs.items()}
        return cut_before_chain(graph, values, self._derivative, source.layers, source.network.layout)

    @property
    def _host_chain(self) -> list[Layer] | None:
        """A perceptron's layers. Any other network's trunk outweighs what its chain would save the host."""
        if is_device(self._xp) or self._cut is None or self._cut.trunk is not None:
            return None
        return self._cut.chain

    @cached_property
    def _device_product(self) -> DeviceProduct:
        assert self._cut is not None
        return DeviceProduct(self._cut)

    def push_forward(self, directions: Array) -> Array:
        by_name = self._source.network.layout.split(directions)
        return self._derivative.push_forward(*map(self._xp.ascontiguousarray, by_name.values()))

    def pull_back(self, cotangents: Array) -> Array:
        if self._host_chain is not None:
            return pulled_back(self._host_chain, cotangents, self._source.network.layout.size)
        pieces = self._derivative.pull_back(cotangents)
        return self._xp.concatenate([piece.reshape(len(cotangents), -1) for piece in pieces], axis=1)

    def layer_inputs(self, layer: int, features: Indices | None = None) -> Array:
        found = self._source.layers[layer]
        uses = [
            inputs_by_use(self._operations[slot], found, self._inputs[slot], features) for slot in found.slots
        ]
        return self._joined(uses)

    def sensitivities(self, cotangents: Array, layers: Sequence[int]) -> list[Array]:
        return self._carried_back(cotangents, self._output_slot, layers)

    def sensitivities_before_last_layer(self, cotangents: Array, layers: Sequence[int]) -> list[Array]:
        assert self._source.last_layer is not None
        last_slot = self._source.layers[self._source.last_layer].slots[0]
        return self._carried_back(cotangents, self._operations[last_slot].operands[0], layers)

    def columns(self, parameters: Indices) -> Array | None:
        if self._derivative.witness is not None:
            return None
        source = self._source
        columns = NetworkColumns(
            source.network, source.layers, self._operations, self._inputs, self._derivative
        )
        places = np.transpose([parameters, *source.own_structure.places_in_grids(parameters)])
        return self._xp.concatenate([columns.column(*place) for place in places.tolist()])

    def input_table(self, layer: int, is_entrywise: bool) -> InputTable:
        found = self._source.layers[layer]
        if len(found.slots) > 1:
            return super().input_table(layer, is_entrywise)
        return input_table(self._operations[found.slots[0]], found, self._inputs[found.slots[0]])

    def next_layer(self, layer: int) -> int | None:
        return find_next_layer(self._source.traced.graph, self._source.layers, layer)

    def sensitivities_from_next(self, cotangents: Array, layer: int) -> Array:
        following = self.next_layer(layer)
        assert following is not None
        start = self._output_slot
        if following != OUTPUTS:
            start = self._operations[self._source.layers[following].slots[0]].operands[0]
        shaped = cotangents.reshape(len(cotangents), *self._operations[start].shape)
        return self._carried_back(shaped, start, [layer])[0]

    def _carried_back(self, cotangents: Array, start: int, numbers: Sequence[int]) -> list[Array]:
        layers = [self._source.layers[number] for number in numbers]
        slots = [slot for layer in layers for slot in layer.slots]
        carried = dict(zip(slots, self._derivative.sensitivities(cotangents, start, slots), strict=True))
        return [
            self._joined([units_by_use(self._operations[slot], layer, carried[slot]) for slot in layer.slots])
            for layer in layers
        ]

    def _joined(self, uses: list[Array]) -> Array:
        """Join the uses of tied weights. A layer with one operation keeps its view."""
        joined = uses[0] if len(uses) == 1 else self._xp.concatenate(uses, axis=-2)
        # A layer's float64 constants widen all that passes them, but the kernels take one dtype.
        return joined.astype(self._source.network.dtype, copy=False)
