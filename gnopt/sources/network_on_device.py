"""A network's K·v on a GPU, with as few launches as its shape allows.

``kernels.cuda.chain`` takes the network's chain, and its trunk is run as the graph that it is.
"""

from gnopt.backend import Array, namespace
from gnopt.kernels.cuda.chain import Chain, Hessian
from gnopt.losses.roots import DiagonalRoot, Root
from gnopt.sources.network_chain import Cut


class DeviceProduct:
    """The product for one batch."""

    def __init__(self, cut: Cut) -> None:
        self.chain = Chain(cut.chain)
        self.trunk = cut.trunk
        self.trunk_spans = cut.trunk_spans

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
