"""Finding the layers in a network's graph, and reading their values in the shapes of the source protocol."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.primitives.images import conv2d
from gnopt.autodiff.primitives.products import dense, scale_shift
from gnopt.backend import Array, Indices
from gnopt.curvature.input_table import InputTable
from gnopt.curvature.layer_grid import LayerGrid, LayerOfArrays
from gnopt.curvature.source import OUTPUTS
from gnopt.kernels.patches import patches
from gnopt.kernels.windows import window_over
from gnopt.layout import Layout
from gnopt.sources.network_trace import NetworkTrace

_LAYER_PRIMITIVES = (dense, conv2d, scale_shift)
"""The operands of each are an input, a weight and perhaps a bias."""


class GraphLayer(NamedTuple):
    """A layer, and the ``slots`` of the operations that use it: more than one if its weights are tied."""

    parameters: LayerGrid
    weight_shape: tuple[int, ...]
    slots: list[int]


def find_layers(traced: NetworkTrace, layout: Layout) -> list[GraphLayer]:
    """Return the layers whose weight is a parameter that nothing else uses, and whose inputs are samples."""
    graph = traced.graph
    names = dict(zip(graph.inputs, layout.shapes, strict=True))
    users: dict[int, list[int]] = defaultdict(list)
    slots_by_parameters = defaultdict(list)
    for slot in sorted(graph.live_slots(graph.outputs)):
        operation = graph.operations[slot]
        for operand in operation.operands:
            users[operand].append(slot)
        if operation.primitive in _LAYER_PRIMITIVES:
            slots_by_parameters[operation.operands[1:]].append(slot)

    layers = []
    for operands, slots in slots_by_parameters.items():
        # A bias that is frozen, or used elsewhere too, stays out of the layer.
        own = [k for k in operands if k in names and users[k] == slots and k not in graph.outputs]
        uses = [graph.operations[slot] for slot in slots]
        is_by_sample = all(traced.has_a_row_for_each_sample(use.operands[0]) for use in uses)
        is_of_one_kind = all(use.primitive is uses[0].primitive for use in uses)
        if own[:1] == [operands[0]] and is_by_sample and is_of_one_kind:
            weight_shape = layout.shapes[names[own[0]]]
            starts = [layout.spans[names[k]].start for k in own]
            layers.append(GraphLayer(_grid(weight_shape, starts, uses), weight_shape, slots))
    return layers


def _grid(weight_shape: tuple[int, ...], starts: list[int], uses: list[Operation]) -> LayerGrid:
    """``starts`` has the first flat index of the weight, and of the bias if there is one."""
    weights = math.prod(weight_shape)
    is_entrywise = uses[0].primitive is scale_shift
    units = weights if is_entrywise else weight_shape[0]
    use_count = sum(math.prod(use.shape) for use in uses) // units
    return LayerOfArrays(units, weights // units, *starts, uses=use_count, is_entrywise=is_entrywise)


def find_next_layer(graph: Graph, layers: list[GraphLayer], number: int) -> int | None:
    """Return what ``Linearization.next_layer`` does."""
    if len(layers[number].slots) > 1:
        return None
    products: dict[int, int] = {}
    for other, layer in enumerate(layers):
        if not layer.parameters.is_entrywise:
            products |= dict.fromkeys(layer.slots, other)

    # Walk on from the layer, and see where the walk meets products with weights, or the outputs.
    reached = set(layers[number].slots)
    ends = set()
    for slot in sorted(graph.live_slots(graph.outputs)):
        operands = graph.operations[slot].operands
        if reached.isdisjoint(operands):
            continue
        if slot not in products:
            reached.add(slot)
            continue
        is_plain_dense = (
            layers[products[slot]].parameters.is_plain and graph.operations[slot].primitive is dense
        )
        if not is_plain_dense or not reached.isdisjoint(operands[1:]):
            return None
        ends.add(products[slot])
    if graph.outputs[0] in reached:
        ends.add(OUTPUTS)
    return ends.pop() if len(ends) == 1 else None


def find_last_layer(graph: Graph, layers: list[GraphLayer]) -> int | None:
    """Return the number of the plain dense layer that only entrywise operations follow, if there is one."""
    varying = graph.dependents(graph.inputs)
    # Walk back from the outputs through entrywise operations, and see where the walk ends.
    frontier = set(graph.outputs)
    for slot in reversed(range(len(graph.operations))):
        operation = graph.operations[slot]
        if slot in frontier and operation.primitive and operation.primitive.elementwise:
            frontier.remove(slot)
            frontier.update(varying.intersection(operation.operands))

    outputs = math.prod(graph.operations[graph.outputs[0]].shape)
    for number, layer in enumerate(layers):
        operation = graph.operations[layer.slots[0]]
        is_dense = layer.parameters.is_plain and operation.primitive is dense and len(operation.shape) == 2
        if is_dense and frontier == set(layer.slots) and layer.parameters.units == outputs:
            return number
    return None


def inputs_by_use(operation: Operation, layer: GraphLayer, x: Array, features: Indices | None) -> Array:
    """Return one operation's input x as (samples, uses, features): all features, or a copy of some."""
    if operation.primitive is conv2d:
        if features is None:
            features = np.arange(layer.parameters.features)
        windows = patches(x, window_over(x.shape[2:], layer.weight_shape[2:], **operation.params))
        channels, rows, cols = np.unravel_index(features, layer.weight_shape[1:])
        return windows[:, channels, rows, cols].reshape(len(x), len(features), -1).swapaxes(1, 2)
    if operation.primitive is dense:
        by_use = x.reshape(len(x), -1, x.shape[-1])
    else:
        by_use = units_by_use(operation, layer, x[None])[0]
    return by_use if features is None else by_use.swapaxes(1, 2)[:, features].swapaxes(1, 2)


def input_table(operation: Operation, layer: GraphLayer, x: Array) -> InputTable:
    """Return one operation's input x, in which a convolution's patches are not repeated."""
    if operation.primitive is not conv2d:
        return InputTable.of_uses(inputs_by_use(operation, layer, x, None), layer.parameters.is_entrywise)
    window = window_over(x.shape[2:], layer.weight_shape[2:], **operation.params)
    return InputTable.of_patches(x, window.size, window.stride, window.padding, dilation=(1, 1))


def units_by_use(operation: Operation, layer: GraphLayer, values: Array) -> Array:
    """Return k arrays that are shaped like one operation's result as (k, samples, uses, units)."""
    leading = values.shape[:2]
    units = layer.parameters.units
    if operation.primitive is dense:
        return values.reshape(*leading, -1, units)
    if operation.primitive is conv2d:
        return values.reshape(*leading, units, -1).swapaxes(2, 3)
    # The units of a scale and shift may have axes both before and after them.
    after = math.prod(values.shape[values.ndim - operation.params["after"] :])
    return values.reshape(*leading, -1, units, after).swapaxes(3, 4).reshape(*leading, -1, units)
