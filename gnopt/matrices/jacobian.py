"""The weighted Jacobian A, from which K = AᵀA, and Jacobians made of panels of rows.

Every Jacobian in gnopt is a ``Jacobian``: a model's, a store's, a factorisation's, and the arrays, sparse
matrices and operators of explicit_jacobians.py. A subclass gives the two products, from which all else
follows, and replaces whichever other methods it can do more cheaply.

If A is the panels A₁, A₂, … one below the other, then AᵀA = Σ AₖᵀAₖ. So products, entries and the diagonal
are all sums over panels, which threads and ranks can share.
"""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from gnopt.backend import Array, Indices, Sparse, batches, namespace, panel_entries
from gnopt.matrices.base import Request, as_columns, unit_columns
from gnopt.matrices.indexing import positions
from gnopt.matrices.rows import Rows
from gnopt.pickling import PickledByValue
from gnopt.tensors import like
from gnopt.threads import threaded_map, threaded_sum


class KroneckerFactors(NamedTuple):
    """One matrix for each side of a grid of parameters."""

    outputs: Array
    inputs: Array

    def astype(self, dtype: Any) -> "KroneckerFactors":
        return KroneckerFactors(*(side.astype(dtype, copy=False) for side in self))


class Jacobian(PickledByValue, ABC):
    """An m × p matrix A. It computes in ``dtype``, whatever the type of the values that it stores."""

    has_entries = True
    """Whether a block of AᵀA costs less than a product for each of its columns."""

    has_even_rows = False
    """Whether A is known to have so many rows of like weight that no small sample can stand for them."""

    def __init__(self, shape: tuple[int, int], dtype: Any, xp: Any = np) -> None:
        self.shape = shape
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.xp = xp

    @abstractmethod
    def apply(self, vectors: Array) -> Array:
        """A·V, of shape (m, k), for V of shape (p, k)."""

    @abstractmethod
    def apply_transpose(self, vectors: Array) -> Array:
        """Aᵀ·U, of shape (p, k), for U of shape (m, k)."""

    def columns(self, indices: Indices) -> Array:
        """``A[:, indices]``."""
        return self.apply(unit_columns(self.shape[1], indices, self.dtype, self.xp))

    def rows(self, indices: Indices) -> Rows:
        """``A[indices]`` for increasing indices, in factored form where A has one."""
        transposed = self.apply_transpose(unit_columns(self.shape[0], indices, self.dtype, self.xp))
        return Rows.from_dense(transposed.T)

    def rotations(self) -> Array | None:
        """Orthogonal matrices that gather each sample's rows into fewer, if ``rows`` can take such."""
        return None

    def squared_images(self, vectors: Array) -> Array:
        """The squared norm of each row of A·V."""
        return (self.apply(vectors) ** 2).sum(axis=1)

    def gram_product(self, vectors: Array) -> Array:
        """AᵀA·V."""
        return self.apply_transpose(self.apply(vectors))

    def gram_diagonal(self) -> Array:
        """The squared norm of each column."""
        pieces = []
        for run in batches(self.shape[1], panel_entries(self.xp) // max(self.shape)):
            indices = np.arange(run.start, run.stop)
            pieces.append((self.columns(indices) ** 2).sum(axis=0))
        return self.xp.concatenate(pieces)

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        """The entries of the requested blocks of AᵀA, block after block and row after row."""
        blocks = []
        for rows, cols in requests:
            left = self.columns(rows)
            right = left if rows is cols else self.columns(cols)
            blocks.append((left.T @ right).ravel())
            del right  # So that it does not lie beside the next block's two sides.
        return self.xp.concatenate(blocks)

    def astype(self, dtype: Any) -> Self:
        """The same stored values under the arithmetic of another dtype."""
        twin = copy.copy(self)
        twin.dtype = np.dtype(dtype)
        return twin

    def row_numbers(self) -> int:
        """How many numbers ``rows`` stores for each row."""
        return self.shape[1] + 1

    # Structure that preconditioners can use. A grid is an array of column numbers, shaped units × inputs.

    def kronecker_grids(self) -> list[Indices]:
        """The grids of columns whose block of AᵀA is close to a Kronecker product."""
        return []

    def kronecker_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of those grids, for planning."""
        return [grid.shape for grid in self.kronecker_grids()]

    def kronecker_factors(self, draws: int | None = None) -> list[KroneckerFactors]:
        """For each grid, sums over rows to whose Kronecker product its block is roughly proportional.

        With ``draws``, so many random combinations of each sample's rows may stand for them all.
        """
        return []

    def gains_from_a_sketch(self) -> bool:
        """Whether ``draws`` save work. All ranks agree."""
        return False

    def sample_hashes(self) -> Array:
        """A number for each sample. Samples with the same number draw the same combinations."""
        return np.zeros(0, np.uint64)

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> list[Array]:
        """For each grid, the diagonal of its block of AᵀA in the orthogonal basis ``outputs ⊗ inputs``."""
        return []

    def unit_grids(self) -> list[Indices]:
        """Grids of columns, each row of which is strongly coupled within itself."""
        return self.kronecker_grids()

    def unit_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of those grids, for planning."""
        return self.kronecker_shapes() or [grid.shape for grid in self.unit_grids()]

    def unit_blocks(self) -> list[Array]:
        """For each such grid, the block of AᵀA of each of its rows, stacked."""
        return []

    def __matmul__(self, V: Any) -> Array:
        """A·V for V of shape (p,) or (p, k)."""
        vectors = as_columns(V, self.shape[1], "V", self.xp).astype(self.dtype, copy=False)
        return like(self.apply(vectors).reshape(self.shape[0], *np.shape(V)[1:]), V)


def sparse_gram_entries(columns: Callable[[Indices], Sparse], requests: Sequence[Request]) -> Array:
    """Return ``gram_entries`` for a Jacobian whose ``columns`` are sparse, without making them dense."""
    blocks = []
    for rows, cols in requests:
        block = columns(rows).T @ columns(cols)
        blocks.append(block.toarray().ravel())
    if len(blocks) == 1:  # Copying it would take longer than the sparse product did.
        return blocks[0]
    return namespace(*blocks).concatenate(blocks)


Panel = TypeVar("Panel", bound=Jacobian)


class StackedJacobian(Jacobian, Generic[Panel]):
    """Panels of rows, one below the other. Each thread works on whole panels."""

    def __init__(self, panels: Sequence[Panel], width: int, dtype: Any, xp: Any = np) -> None:
        ends = [0, *itertools.accumulate(panel.shape[0] for panel in panels)]
        super().__init__((ends[-1], width), dtype, xp)
        self.panels = list(panels)
        self.has_entries = all(panel.has_entries for panel in panels)
        self._spans = [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def apply(self, vectors: Array) -> Array:
        return self._stack(lambda panel: panel.apply(vectors), vectors.shape[1])

    def apply_transpose(self, vectors: Array) -> Array:
        def term(number: int) -> Array:
            return self.panels[number].apply_transpose(vectors[self._spans[number]])

        return self._total(term, range(len(self.panels)), (self.shape[1], vectors.shape[1]))

    def columns(self, indices: Any) -> Array:
        """``A[:, indices]`` for a sequence of integers, a boolean mask or a slice."""
        chosen = positions(indices, self.shape[1])
        return self._stack(lambda panel: panel.columns(chosen), len(chosen))

    def rows(self, indices: Indices) -> Rows:
        jobs = []
        for panel, span in zip(self.panels, self._spans, strict=True):
            in_panel = indices[(span.start <= indices) & (indices < span.stop)]
            if len(in_panel):
                jobs.append(partial(panel.rows, in_panel - span.start))
        return Rows.stack(threaded_map(lambda job: job(), jobs, self.xp))

    def squared_images(self, vectors: Array) -> Array:
        return self._stack(lambda panel: panel.squared_images(vectors)[:, None], 1)[:, 0]

    def gram_product(self, vectors: Array) -> Array:
        return self._total(lambda panel: panel.gram_product(vectors), self.panels, vectors.shape)

    def gram_diagonal(self) -> Array:
        return self._total(lambda panel: panel.gram_diagonal(), self.panels, self.shape[1:])

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        count = sum(len(rows) * len(cols) for rows, cols in requests)
        return self._total(lambda panel: panel.gram_entries(requests), self.panels, (count,))

    def unit_grids(self) -> list[Indices]:
        grids = self.kronecker_grids()
        if not grids and len(self.panels) == 1:
            return self.panels[0].unit_grids()
        return grids

    def unit_blocks(self) -> list[Array]:
        return self.panels[0].unit_blocks()

    def astype(self, dtype: Any) -> Self:
        twin = super().astype(dtype)
        twin.panels = [panel.astype(dtype) for panel in self.panels]
        return twin

    def _total(self, term: Callable[[Any], Array], items: Sequence[Any], shape: tuple[int, ...]) -> Array:
        """Return Σ term(item), of this shape."""
        if len(items) == 1:  # Adding it to zeros would be two more passes over it.
            return term(items[0]).astype(self.dtype, copy=False)
        return threaded_sum(term, items, self.xp.zeros(shape, self.dtype, order="F"))

    def _stack(self, piece: Callable[[Panel], Array], width: int) -> Array:
        """Return each panel's piece, of this width, one below the other."""
        if not width or not self.panels:
            return self.xp.zeros((self.shape[0], width), self.dtype)
        return self.xp.concatenate(threaded_map(piece, self.panels, self.xp))
