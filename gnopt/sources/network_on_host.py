"""A perceptron's K·V and Jᵀ·g on the host, which ``kernels.chain`` takes in fewer steps than its graph."""

from gnopt.backend import Array
from gnopt.kernels.chain import Layer, chain_product, chain_pull_back
from gnopt.losses.roots import DiagonalRoot, Root


def pulled_back(chain: list[Layer], cotangents: Array, size: int) -> Array:
    """Return Jᵀ·g for cotangents of shape (k, samples, outputs)."""
    by_output = cotangents.swapaxes(1, 2)
    if chain[-1].slope is not None:
        by_output = by_output * chain[-1].slope
    return chain_pull_back(chain, by_output, size)


class HostProduct:
    """The product for one batch, whose loss has this root."""

    def __init__(self, chain: list[Layer], root: Root) -> None:
        self._chain = chain
        self.root = root
        self._slope = chain[-1].slope
        # A diagonal Hessian and the last slope, on either side of it, make one factor.
        self._diagonal = None
        if type(root) is DiagonalRoot and root.probabilities is None:
            weights = root.weights if self._slope is None else root.weights * self._slope
            self._diagonal = weights**2

    def __call__(self, directions: Array) -> Array:
        """Return JᵀLᵀLJ·v for each row v."""
        return chain_product(self._chain, directions, self._curved)

    def _curved(self, tangents: Array) -> Array:
        if self._diagonal is not None:
            tangents *= self._diagonal
            return tangents
        if self._slope is None:
            return self.root.hessian_product(tangents)
        return self._slope * self.root.hessian_product(self._slope * tangents)
