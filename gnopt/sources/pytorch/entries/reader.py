"""A module's layers on one batch, in the shapes of the source protocol, for what K keeps for its entries.

Only weights that are used in one place count, and lie in one piece. Transposed convolutions do not.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch.autograd.graph import GradientEdge

from gnopt.backend import Array
from gnopt.curvature.input_table import InputTable
from gnopt.curvature.layer_grid import LayerOfArrays
from gnopt.curvature.source import OUTPUTS
from gnopt.curvature.structure import Structure
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.entries.layers import Convolution, Dense, Embedding, Entrywise
from gnopt.sources.pytorch.entries.sample_gradients import SampleGradients
from gnopt.sources.pytorch.entries.uses import Use
from gnopt.sources.pytorch.graph import consumers_under, kind_of, shape_of
from gnopt.sources.pytorch.linearization import backward_pass
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.tensors import as_array

_INPUT_SLOTS = {"Addmm": 1, "Mm": 0}
"""Which operand of a product with a weight is the inputs."""


class ModuleLayers:
    """A ``LayerReader``. Its ``structure`` is the batch's, with the layers."""

    def __init__(self, gradients: SampleGradients, structure: Structure) -> None:
        self._gradients = gradients
        self._linearization = gradients.linearization
        self._samples = len(gradients.X)
        self._dtype = gradients.source.tensors[0].dtype
        self._consumers = consumers_under(self._linearization.result.grad_fn)

        self._uses: list[Use] = []
        layers = []
        for starts in self._starts_by_node().values():
            biases = [(use, start) for use, start in starts if _is_bias(use)]
            for use, start in starts:
                if _is_bias(use):
                    continue
                own_bias = next((pair for pair in biases if _is_bias_of(pair[0], use)), None)
                biases = [pair for pair in biases if pair is not own_bias]
                self._uses.append(use)
                layers.append(self._layer(use, start, None if own_bias is None else own_bias[1]))
            for use, start in biases:
                self._uses.append(use)
                layers.append(self._layer(use, start, start))
        self.structure = replace(structure, layers=layers)
        self._products = {
            use.node: k for k, use in enumerate(self._uses) if isinstance(use.layer, Dense | Convolution)
        }

    def _starts_by_node(self) -> dict[Any, list[tuple[Use, int]]]:
        """Return the uses that count, each with the flat index of its first weight."""
        found = defaultdict(list)
        for span, uses in zip(
            self._gradients.source.layout.spans.values(), self._gradients.uses, strict=True
        ):
            if uses and all(map(self._is_regular, uses)) and _are_disjoint(uses):
                for use in uses:
                    found[use.node].append((use, span.start + use.view.storage_offset()))
        return found

    def _is_regular(self, use: Use) -> bool:
        """Return whether the use has its weights in one piece, and equally many rows for each sample."""
        layer = use.layer
        if not layer.rows or layer.rows % self._samples or self._gradients.owners(use).table is not None:
            return False
        if isinstance(layer, Dense):
            return bool(use.view.is_contiguous() or use.view.t().is_contiguous())
        if isinstance(layer, Convolution):
            # With one position, a layer would count as plain, and all its units would share their inputs.
            has_positions = math.prod(shape_of(use.node)[2:]) > 1
            if layer.is_transposed or layer.rows != self._samples or (layer.groups > 1 and not has_positions):
                return False
        return bool(use.view.is_contiguous())

    def _layer(self, use: Use, start: int, bias_start: int | None) -> LayerOfArrays:
        units = _units(use)
        return LayerOfArrays(
            units,
            0 if _is_bias(use) else use.view.numel() // units,
            start,
            bias_start,
            uses=math.prod(shape_of(use.node)) // (units * self._samples),
            is_entrywise=isinstance(use.layer, Entrywise),
            is_transposed=isinstance(use.layer, Embedding) or not use.view.is_contiguous(),
        )

    def is_dense_once(self, group: int) -> bool:
        """Return whether a group of the structure is a product with a matrix, once for each sample."""
        return self.structure.is_plain(group) and isinstance(self._uses[group].layer, Dense)

    # The reader's methods

    def sensitivities(self, cotangents: Array, layers: list[int]) -> list[Array]:
        edges = {self._uses[number].node: self._uses[number].edge for number in layers}
        carried = self._linearization.carried_back(shared_tensor(cotangents), list(edges.values()))
        by_node = dict(zip(edges, carried, strict=True))
        return [self._sensitivities(k, by_node[self._uses[k].node], len(cotangents)) for k in layers]

    def input_table(self, layer: int, is_entrywise: bool) -> InputTable:
        use = self._uses[layer]
        kind = use.layer
        owners = self._gradients.owners(use)
        if isinstance(kind, Embedding):
            return InputTable.of_tokens(as_array(owners.sorted(kind.tokens[None])[0]), kind.shape[0])
        if isinstance(kind, Entrywise):
            factors = self._linearization.result.new_zeros(self._samples, 1, 0)
            if kind.factor is not None:
                factors = self._by_use(use, kind.factor().expand(kind.whole)[None])[0]
            return InputTable.of_uses(self._array(factors), is_entrywise)

        assert isinstance(kind, Dense | Convolution)
        inputs = self._array(owners.sorted(kind.inputs()[None])[0])
        if isinstance(kind, Dense):
            return InputTable.of_uses(inputs, is_entrywise)
        window = (kind.shape[2:], kind.stride, kind.padding, kind.dilation)
        return InputTable.of_patches(inputs[:, 0], *window, kind.groups)

    def next_layer(self, layer: int) -> int | None:
        # Walk on from the layer, and see where the walk meets products with weights, or the outputs.
        ends = set()
        reached = {self._uses[layer].node}
        waiting = list(reached)
        while waiting:
            for node, slot, _ in self._consumers[waiting.pop()]:
                if node is None:
                    ends.add(OUTPUTS)
                elif node in self._products:
                    is_plain = self.structure.is_plain(self._products[node])
                    if not is_plain or slot != _INPUT_SLOTS.get(kind_of(node)):
                        return None
                    ends.add(self._products[node])
                elif node not in reached:
                    reached.add(node)
                    waiting.append(node)
        return ends.pop() if len(ends) == 1 else None

    def sensitivities_from_next(self, cotangents: Array, layer: int) -> Array:
        following = self.next_layer(layer)
        assert following is not None
        if following == OUTPUTS:
            shaped = cotangents.reshape(len(cotangents), *self._linearization.result.shape)
            return self.sensitivities(shaped, [layer])[0]

        node = self._uses[following].node
        start = GradientEdge(*node.next_functions[_INPUT_SLOTS[kind_of(node)]])
        end = self._uses[layer].edge
        with exact_arithmetic():
            stacks = [shared_tensor(cotangents).contiguous()]
            (G,) = self._linearization.for_each(lambda g: backward_pass([start], [end], [g]), stacks)
        return self._sensitivities(layer, G, len(cotangents))

    # Shapes

    def _sensitivities(self, layer: int, G: Any, count: int) -> Array:
        use = self._uses[layer]
        if G is None:
            G = self._linearization.result.new_zeros((count, *shape_of(use.node)))
        return self._array(self._by_use(use, G))

    def _by_use(self, use: Use, values: Any) -> Any:
        """Return k arrays that are shaped like a use's result as (k, samples, uses, units)."""
        layer = use.layer
        if isinstance(layer, Entrywise):
            values = values.reshape(len(values), *layer.whole)
            unit_axes = [1 + axis for axis, size in enumerate(layer.shape) if size != 1]
        else:
            unit_axes = [2 if isinstance(layer, Convolution) else values.ndim - 1]
        units_last = values.movedim(unit_axes, list(range(-len(unit_axes), 0)))
        by_row = units_last.reshape(len(values), layer.rows, -1, _units(use))
        return self._gradients.owners(use).sorted(by_row).flatten(2, 3)

    def _array(self, tensor: Any) -> Array:
        return as_array(tensor.to(self._dtype))


def _units(use: Use) -> int:
    if isinstance(use.layer, Entrywise):
        return use.view.numel()
    return use.layer.shape[1 if isinstance(use.layer, Embedding) else 0]


def _is_bias(use: Use) -> bool:
    return isinstance(use.layer, Entrywise) and use.layer.factor is None


def _is_bias_of(bias: Use, weight: Use) -> bool:
    """Return whether a bias of the same node has a value for each of the weight's units."""
    if isinstance(weight.layer, Entrywise):
        return bias.layer.shape == weight.layer.shape
    if isinstance(weight.layer, Embedding):
        return False
    return bias.view.numel() == _units(weight) and bias.layer.shape[1] == _units(weight)


def _are_disjoint(uses: list[Use]) -> bool:
    """Return whether no weight is in two of these uses, each of which is one piece of a parameter."""
    pieces = sorted((use.view.storage_offset(), use.view.numel()) for use in uses)
    return all(start + length <= later for (start, length), (later, _) in itertools.pairwise(pieces))
