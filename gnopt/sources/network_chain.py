"""Cutting a linearised network in two, so that its dense layers need not be run as a graph.

The *chain* is its last dense layers, as far back as each feeds only the next, through an entrywise function.
The *trunk* is whatever comes before, such as convolutions. A perceptron has no trunk.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.primitives.elementwise import add, multiply
from gnopt.autodiff.primitives.products import dense
from gnopt.backend import Array, is_number, namespace
from gnopt.kernels.chain import Layer
from gnopt.layout import Layout
from gnopt.sources.network_layers import GraphLayer


class Cut(NamedTuple):
    """``trunk`` is the derivative of the chain's inputs in the parameters that lie at ``trunk_spans``."""

    chain: list[Layer]
    trunk: LinearMap | None
    trunk_spans: list[slice]


def cut_before_chain(
    graph: Graph, values: Mapping[int, Array], derivative: LinearMap, layers: list[GraphLayer], layout: Layout
) -> Cut | None:
    """Return the parts, or None if there is no chain. ``values`` has the parameters and layers' inputs."""
    if derivative.witness is not None:  # Some slope is not finite, and the graph knows what to do about it.
        return None
    spans = dict(zip(graph.inputs, layout.spans.values(), strict=True))
    dtype = values[graph.inputs[0]].dtype
    tangent_slots = derivative.tangent_slots
    layer_slots = {
        tangent_slots[layer.slots[0]]: layer.slots[0]
        for layer in layers
        if _is_own_dense_layer(graph, layer, tangent_slots)
    }

    # Walk back through the derivative, from its output: a slope, a layer, a slope, a layer, …
    chain: list[Layer] = []
    tangent: int | None = derivative.graph.outputs[0]
    while tangent is not None:
        before_slope, steps = _entrywise_steps(derivative.graph, tangent)
        if before_slope not in layer_slots:
            break
        x, weight, *bias = graph.operations[layer_slots[before_slope]].operands
        slope = _slope(derivative.graph, before_slope, steps, values[weight])
        if any(array is not None and array.dtype != dtype for array in (values[x], values[weight], slope)):
            return None
        bias_span = spans.pop(bias[0], None) if bias else None
        chain.insert(0, Layer(values[weight], values[x].T, slope, spans.pop(weight), bias_span))
        tangent = tangent_slots.get(x)

    if not chain or (tangent is None and spans):  # In the second case, some parameters have no effect.
        return None
    trunk = None
    if tangent is not None:
        inputs = [tangent_slots[slot] for slot in spans]
        trunk = replace(derivative, graph=replace(derivative.graph, inputs=inputs, outputs=[tangent]))
    return Cut(chain, trunk, list(spans.values()))


def _is_own_dense_layer(graph: Graph, layer: GraphLayer, tangent_slots: dict[int, int]) -> bool:
    """Return whether this is a dense layer on a table, used once, whose bias is its own or is frozen."""
    operation = graph.operations[layer.slots[0]]
    if len(layer.slots) > 1 or operation.primitive is not dense or len(operation.shape) != 2:
        return False
    has_own_bias = layer.parameters.shape[1] > layer.parameters.features
    has_fixed_bias = tangent_slots.keys().isdisjoint(operation.operands[2:])
    return layer.slots[0] in tangent_slots and (has_own_bias or has_fixed_bias)


def _entrywise_steps(derivative: Graph, slot: int) -> tuple[int, list[int]]:
    """Return the tangent t of which the slot holds a multiple, entry by entry, and the steps from t to it."""
    shape = derivative.operations[slot].shape
    frontier = {slot}
    steps: list[int] = []
    while True:
        latest = max(frontier)
        primitive, operands, _, latest_shape = derivative.operations[latest]
        if primitive not in (add, multiply) or latest_shape != shape:
            break
        steps.insert(0, latest)
        frontier.remove(latest)
        frontier.update(operand for operand in operands if operand not in derivative.constants)
    if frontier != {latest} or latest_shape != shape:  # Several tangents meet, as after a shortcut.
        return slot, []
    return latest, steps


def _slope(derivative: Graph, start: int, steps: list[int], like: Array) -> Array | None:
    """Return what the steps multiply a table of tangents by, with a column for each sample, or None for 1."""
    if not steps:
        return None
    xp = namespace(like)
    shape = derivative.operations[start].shape[1:]
    # A 1 of the layer's own dtype makes each step one in floats. Masks would otherwise add up as booleans.
    slopes = derivative.constants | {start: like.dtype.type(1)}
    for step in steps:
        primitive, (first, second), _, _ = derivative.operations[step]
        assert primitive is not None
        has_the_dtype = not is_number(slopes[second]) and slopes[second].dtype == like.dtype
        if primitive is multiply and first == start and has_the_dtype:  # Most activations need no copy.
            slopes[step] = slopes[second]
        else:
            slopes[step] = primitive(slopes[first], slopes[second])
    return xp.ascontiguousarray(xp.broadcast_to(xp.asarray(slopes[steps[-1]]), shape).T)
