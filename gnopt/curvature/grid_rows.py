"""Rows of A on the grid of one layer, and the sums over them that a Kronecker form needs.

On a grid of units × inputs, a row of A is the matrix D = Σₜ gₜ·aₜᵀ, for the sensitivities g and the inputs a
at each use t of the layer: each position of a convolution, or each token. With few uses it is cheaper to work
on g and a, and with many on D. The arrays may be NumPy's, CuPy's or PyTorch's.

Grosse and Martens, "A Kronecker-factored approximate Fisher matrix for convolution layers", 2016.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gnopt.backend import Array


class GridRows(NamedTuple):
    """``left`` has g, shaped (samples, rows, units, uses), and ``right`` has a, (samples, inputs, uses).

    If there is no ``right``, then ``left`` is D itself, shaped (samples, rows, units, inputs).
    Both are arrays, or else both are PyTorch's tensors.
    """

    left: Any
    right: Any = None

    @property
    def has_rank_one(self) -> bool:
        return self.right is not None and self.right.shape[2] == 1

    def whole(self) -> Any:
        """Return D."""
        if self.right is None:
            return self.left
        samples, rows, units, uses = self.left.shape
        # One product for all the rows of a sample is quicker than one for each.
        stacked = self.left.reshape(samples, rows * units, uses) @ self.right.swapaxes(1, 2)
        return stacked.reshape(samples, rows, units, -1)

    def moments(self, widened: Callable[[Any], Any]) -> tuple[Array, Array]:
        """Return Σ DDᵀ and Σ DᵀD; or Σ ggᵀ and Σ aaᵀ, if there are too few uses to give D its full rank.

        ``widened`` turns an array into one of the type in which the sums are taken.
        """
        if self.right is None or self.right.shape[2] > min(self.left.shape[2], self.right.shape[1]):
            D = self.whole()
            sides = [D.swapaxes(2, 3), D]
        else:
            sides = [self.left.swapaxes(2, 3), self.right.swapaxes(1, 2)]
        of_units, of_inputs = (widened(side).reshape(-1, side.shape[-1]) for side in sides)
        return of_units.T @ of_units, of_inputs.T @ of_inputs

    def rotated(self, of_units: Array, of_inputs: Array) -> Array:
        """Return UᵀDV for these bases U and V."""
        if self.right is None or self._is_rotated_sooner_whole():
            return of_units.T @ _times(self.whole(), of_inputs)
        left = _times(self.left.swapaxes(2, 3), of_units)
        right = _times(self.right.swapaxes(1, 2), of_inputs)
        return GridRows(left.swapaxes(2, 3), right.swapaxes(1, 2)).whole()

    def rotated_squares(self, of_units: Array, of_inputs: Array) -> Array:
        """Return Σ (UᵀDV)², entry by entry."""
        if self.right is not None and self.has_rank_one:
            left = _times(self.left[..., 0], of_units)
            right = self.right[..., 0] @ of_inputs
            return (left * left).sum(1).T @ (right * right)
        squares = self.rotated(of_units, of_inputs)
        squares *= squares
        return squares.reshape(-1, *squares.shape[2:]).sum(0)

    def _is_rotated_sooner_whole(self) -> bool:
        assert self.right is not None
        _, rows, units, uses = self.left.shape
        inputs = self.right.shape[1]
        return rows * units * inputs * (units + inputs) < uses * (rows * units**2 + inputs**2)


def _times(stack: Array, matrix: Array) -> Array:
    """Return ``stack @ matrix`` from one large product, where NumPy would take many small ones."""
    return (stack.reshape(-1, stack.shape[-1]) @ matrix).reshape(stack.shape)
