"""A network's K·v on a GPU, with as few launches as its shape allows.

The network is cut in two. The *chain* is its last dense layers, as far back as each feeds only the next,
through at most one simple activation. ``kernels.cuda.chain`` takes it. The *trunk* is whatever comes before,
such as convolutions, and is run as the graph that it is. A perceptron has no trunk.
"""

from dataclasses import dataclass, replace

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.primitives.elementwise import multiply
from gnopt.autodiff.primitives.products import dense
from gnopt.backend import Array, namespace
from gnopt.kernels.cuda.chain import Chain, Hessian, Layer
from gnopt.layout import Layout
from gnopt.losses.roots import DiagonalRoot, Root
from gnopt.sources.network_layers import GraphLayer


@dataclass(frozen=True, eq=False)
class DeviceProduct:
    """``trunk`` is the derivative of the chain's inputs in the parameters that lie at ``trunk_spans``."""

    chain: Chain
    trunk: LinearMap | None
    trunk_spans: list[slice]

    def __call__(self, v: Array, root: Root) -> Array:
        """Return JᵀLᵀLJ·v for one vector."""
        xp = namespace(v)
        v = xp.ascontiguousarray(v)
        result = xp.empty(v.shape, v.dtype)
        hessian = Hessian(root.hessian_product)
        if type(root) is DiagonalRoot:
            hessian = Hessian(root.hessian_product, root.weights, root.probabilities)
        if self.trunk is None:
            self.chain.product(v, None, hessian, result)
            return result

        graph = self.trunk.graph
        shapes = [(1, *graph.operations[slot].shape[1:]) for slot in graph.inputs]
        tangents = [v[span].reshape(shape) for span, shape in zip(self.trunk_spans, shapes, strict=True)]
        incoming = self.trunk.push_forward(*tangents)[0].T
        cotangent = self.chain.product(v, incoming, hessian, result)
        outgoing = cotangent.T @ self.chain.layers[0].weight
        for span, piece in zip(self.trunk_spans, self.trunk.pull_back(outgoing[None]), strict=True):
            result[span] = piece.reshape(-1)
        return result


def device_product(
    graph: Graph, values: list[Array], derivative: LinearMap, layers: list[GraphLayer], layout: Layout
) -> DeviceProduct | None:
    """Return the product for a traced batch and its derivative, or None if it ends in no such chain."""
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
        before_slope, slope = _without_slope(derivative.graph, tangent)
        if before_slope not in layer_slots:
            break
        x, weight, *bias = graph.operations[layer_slots[before_slope]].operands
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
    return DeviceProduct(Chain(chain), trunk, list(spans.values()))


def _is_own_dense_layer(graph: Graph, layer: GraphLayer, tangent_slots: dict[int, int]) -> bool:
    """Return whether this is a dense layer on a table, used once, whose bias is its own or is frozen."""
    operation = graph.operations[layer.slots[0]]
    if len(layer.slots) > 1 or operation.primitive is not dense or len(operation.shape) != 2:
        return False
    has_own_bias = layer.parameters.grid.shape[1] > layer.parameters.features
    has_fixed_bias = tangent_slots.keys().isdisjoint(operation.operands[2:])
    return layer.slots[0] in tangent_slots and (has_own_bias or has_fixed_bias)


def _without_slope(derivative: Graph, slot: int) -> tuple[int, Array | None]:
    """Return t and sᵀ if the slot holds t ∘ s for a table of slopes s, and else the slot and None."""
    primitive, operands, _, shape = derivative.operations[slot]
    if primitive is not multiply or operands[1] not in derivative.constants:
        return slot, None
    slope = derivative.constants[operands[1]]
    if getattr(slope, "shape", None) != shape[1:] or len(shape) != 3:
        return slot, None
    return operands[0], namespace(slope).ascontiguousarray(slope.T)
