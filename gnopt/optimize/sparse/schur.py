"""The elimination of small independent blocks of parameters: a scene's points, or the effects of groups.

Split the columns as A = [E F], where no row meets two blocks of E. Then EᵀE + shifts = LLᵀ is block diagonal.
With Z = L⁻¹EᵀF, the normal equations for a right side (e, f) become

    (FᵀF − ZᵀZ + shifts)·v = f − ZᵀL⁻¹e        for F's parameters, and
    u = L⁻ᵀ(L⁻¹e − Zv)                          for E's.

The matrix of this *reduced system* is the Schur complement. It is the Gram matrix of the rows of F and Z,
with a minus sign for Z's. The blocks are found from the pattern alone, wherever their columns lie.

Triggs, McLauchlan, Hartley and Fitzgibbon, "Bundle adjustment: a modern synthesis", 2000.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse
from gnopt.kernels.sparse_schur import Blocks, eliminate_blocks, find_blocks
from gnopt.matrices.explicit_jacobians import with_values
from gnopt.optimize.sparse.patterns import block_diagonal, compressed, run_bounds

Solve = Callable[[Array], Array]

_LARGEST_BLOCK = 32
"""Blocks are factorised by plain loops, which beyond this size are much slower than LAPACK."""

_LEAST_SHARE = 0.55
"""The share of parameters that must go. Half of a mesh's are independent, and little is gained from those."""

_NARROW_BAND = 16
"""If no row spans more columns than this, a banded factorisation is quicker than any elimination."""


class Reduction:
    """The trivial reduction, which keeps every parameter. ``places`` says where A's values are read.

    The reduced matrix is the Gram matrix of the rows with this ``pattern`` and these ``signs``. Its ``kept``
    parameters come in groups that belong together, as a camera's do, between the ``group_bounds``.
    ``block_of_column`` labels small blocks that share no row, and is −1 for the other columns.
    """

    def __init__(self, places: Sparse, block_of_column: Indices | None = None) -> None:
        self.block_of_column = block_of_column
        self.pattern = places
        self.signs = np.ones(places.shape[0])
        self.kept = np.arange(places.shape[1])
        self.group_bounds = np.arange(places.shape[1] + 1)

    def reduce(self, values: Array, shifts: Array) -> tuple[Array, Array] | None:
        """Return the values of those rows and the eliminated pivots, or None if a block is not definite."""
        return values[self.pattern.data], np.ones(0)

    def solve(self, b: Array, solve_reduced: Solve) -> Array:
        """Return the solution of the whole system that was reduced last."""
        return solve_reduced(b)


class SchurReduction(Reduction):
    """The reduction that eliminates those blocks."""

    def __init__(self, places: Sparse, by_columns: Sparse, block_of_column: Indices) -> None:
        self.block_of_column = block_of_column
        eliminated = np.flatnonzero(block_of_column >= 0)
        self._eliminated = eliminated[np.argsort(block_of_column[eliminated], kind="stable")]
        bounds = run_bounds(block_of_column[self._eliminated])
        E = by_columns[:, self._eliminated]
        rows_of_blocks = scipy.sparse.csr_array(
            (np.ones(E.nnz, bool), E.indices.copy(), E.indptr[bounds]), (len(bounds) - 1, E.shape[0])
        )
        rows_of_blocks.sum_duplicates()

        kept = np.flatnonzero(block_of_column < 0)
        couplings = rows_of_blocks @ with_values(places, np.ones(places.nnz, bool))
        couplings = couplings.tocsc()[:, kept]
        ordering, self.group_bounds = _groups(couplings)
        self.kept = kept[ordering]

        E = E.tocsr()
        F = by_columns[:, self.kept].tocsr()
        block_of_eliminated = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        self._Z = couplings[:, ordering].tocsr()[block_of_eliminated]
        self._inverses = block_diagonal(bounds)
        self._places_of_e = E.data
        self._places_of_f = F.data
        self._blocks = Blocks(bounds, *map(compressed, (rows_of_blocks, E, F, self._Z)))
        self.pattern = scipy.sparse.vstack([with_values(F, np.ones(F.nnz, bool)), self._Z], format="csr")
        self.signs = np.repeat([1.0, -1.0], [F.shape[0], self._Z.shape[0]])

        self._rows = np.empty(self.pattern.nnz)
        self._Z.data = self._rows[F.nnz :]

    def reduce(self, values: Array, shifts: Array) -> tuple[Array, Array] | None:
        E = values.take(self._places_of_e)
        F = values.take(self._places_of_f, out=self._rows[: len(self._places_of_f)], mode="clip")
        slots = np.zeros(len(self.kept), np.uint64)
        is_definite = eliminate_blocks(
            self._blocks, E, F, shifts[self._eliminated], slots, self._Z.data, self._inverses.data
        )
        return (self._rows, self._inverses.diagonal() ** -2) if is_definite else None

    def solve(self, b: Array, solve_reduced: Solve) -> Array:
        half = self._inverses @ b[self._eliminated]
        kept = solve_reduced(b[self.kept] - self._Z.T @ half)
        solution = np.empty(len(b))
        solution[self.kept] = kept
        solution[self._eliminated] = self._inverses.T @ (half - self._Z @ kept)
        return solution


def reduction_for(places: Sparse) -> Reduction:
    """Return the reduction that suits a pattern."""
    rows, count = places.shape
    bounds = places.indptr[run_bounds(places.indptr)[:-1]]  # Empty rows have no span.
    firsts = places.indices[bounds[:-1]]
    lasts = places.indices[bounds[1:] - 1]
    if (lasts - firsts).max(initial=0) < _NARROW_BAND:
        return Reduction(places, _blocks_of_band(firsts, lasts, count))

    by_columns = places.tocsc()
    sparsest_first = np.argsort(np.diff(by_columns.indptr), kind="stable")
    block_of_column = find_blocks(compressed(by_columns), sparsest_first, rows, _LARGEST_BLOCK)
    if (block_of_column >= 0).sum() < _LEAST_SHARE * count:
        return Reduction(places)
    return SchurReduction(places, by_columns, block_of_column)


def _blocks_of_band(firsts: Indices, lasts: Indices, count: int) -> Indices | None:
    """Label the runs of columns that no row joins, if all are small. Row i spans firsts[i] to lasts[i]."""
    rows_across = np.cumsum(np.bincount(firsts, minlength=count) - np.bincount(lasts, minlength=count))
    block_of_column = np.cumsum(np.append(0, rows_across[:-1] == 0))
    return block_of_column if np.bincount(block_of_column).max() <= _LARGEST_BLOCK else None


def _groups(couplings: Sparse) -> tuple[Indices, Indices]:
    """Return an ordering in which columns that meet the same blocks are adjacent, and each group's bounds."""
    blocks, count = couplings.shape
    # Columns with equal sums of random numbers have equal patterns. One that meets no block stays alone.
    sums = np.random.default_rng(0).random(blocks) @ couplings
    sums = np.where(sums > 0, sums, -np.arange(count))
    _, first_members, group_of_column = np.unique(sums, return_index=True, return_inverse=True)
    leaders = first_members[group_of_column]
    ordering = np.argsort(leaders, kind="stable")

    bounds = run_bounds(leaders[ordering])
    ranks_in_group = np.arange(count) - np.repeat(bounds[:-1], np.diff(bounds))
    return ordering, np.append(np.flatnonzero(ranks_in_group % _LARGEST_BLOCK == 0), count)
