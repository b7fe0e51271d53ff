"""Factorisations of AᵀA + diag(shifts) for one pattern of A, whole or of its blocks on the diagonal."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse
from gnopt.errors import InputError
from gnopt.memory import memory_share
from gnopt.optimize.sparse.cholesky import BandedCholesky, Cholesky, choice_of_cholesky
from gnopt.optimize.sparse.gram import Gram
from gnopt.optimize.sparse.patterns import BlockLabels, block_diagonal, places_of
from gnopt.optimize.sparse.schur import reduction_for

_LEAST_SHIFT = 1e-14
"""As a share of its diagonal entry, a smaller shift would be lost in the rounding of AᵀA."""

_SHIFT_GROWTH = 30
"""Long sums round worse, so the least shift grows by this factor until the factorisation succeeds."""

_LONG_ROW = 200
_LONG_ROW_RATIO = 10
"""A row is *long* from this many entries, this many times the median, and the root of all entries on."""

_MOST_LONG_ROWS = 200
"""Each long row that is left out of the factor costs about one iteration of conjugate gradients."""

_MOST_SHARED = 8
"""Blocks that share no more parameters are nearly independent fits. A scene's cameras have more."""

_TRIANGLE_ENTRY_BYTES = 100
"""For each entry of the reduced matrix: its value, and the copies of its pattern that the analysis makes."""


class NormalEquations:
    """It holds one factor at a time, of all rows but the ``left_out`` long ones, which would fill it.

    ``pivots`` are those of that factor, and ``is_whole`` is False if it is only of the reduced matrix's
    blocks. ``whole`` is the factorisation of all of it, once ``works`` has found one that fits.
    ``stacked_fits`` labels the blocks if it ``has_blocks`` that share few parameters, and is otherwise None.
    ``error`` is the relative error of A's entries.
    """

    def __init__(self, A: Sparse, error: float) -> None:
        places = places_of(A)
        is_long = _long_rows(A)
        self.left_out = np.flatnonzero(is_long)
        if is_long.any():
            places = places[~is_long]
        self._reduction = reduction_for(places)
        self.has_blocks = self._reduction.block_of_column is not None
        self.stacked_fits = _stacked_fits(A, self._reduction.block_of_column, is_long)
        self._gram = Gram(self._reduction.pattern, self._reduction.signs)
        self._forming_work = self._gram.work + 5 * self._reduction.pattern.nnz
        self._analysis = self._analyse()
        self._least_work = self._forming_work
        # A gradient's error in the null space is divided by the shift, and must not make a long step there.
        self.least_shift = max(_LEAST_SHIFT, error)
        self.whole: Cholesky | None = None
        self.is_whole = False

    def works(self) -> Iterator[float]:
        """Yield ever better estimates of a whole factorisation's work, which is infinite if none fits.

        Each may take a further stage of the analysis. No stage is ever repeated.
        """
        yield self._least_work
        for self._least_work in self._analysis:  # noqa: B020
            yield self._least_work

    @property
    def factor_work(self) -> float:
        """The work of forming and factorising the whole matrix."""
        assert self.whole is not None, "the analysis has found no factorisation"
        return self._forming_work + self.whole.work

    @property
    def solve_work(self) -> float:
        """The work of a solve with the present factor."""
        work = float(self._reduction.pattern.nnz)
        if self.is_whole:
            work += 2 * self._factor.entries
        return work

    def factorize(self, values: Array, shifts: Array, diagonal: Array, is_whole: bool) -> None:
        """Factorise for these values of A. ``diagonal`` is that of AᵀA, with 1 in place of each zero."""
        self.is_whole = is_whole
        while not self._succeeds(values, np.maximum(shifts, self.least_shift * diagonal)):
            if self.least_shift > 1:
                raise InputError("JᵀJ overflows; rescale the residual or the parameters")
            self.least_shift *= _SHIFT_GROWTH

    def solve(self, b: Array) -> Array:
        return self._reduction.solve(b, self._factor.solve)

    def _succeeds(self, values: Array, shifts: Array) -> bool:
        reduced = self._reduction.reduce(values, shifts)
        if reduced is None:
            return False
        rows, eliminated_pivots = reduced
        if self.is_whole:
            assert self.whole is not None, "the analysis has found no factorisation"
            triangle, self._factor = self._triangle, self.whole
        else:
            triangle, self._factor = self._blocks
        pivots = self._factor.factorize(self._gram.values(rows, shifts[self._reduction.kept], triangle))
        if pivots is None:
            return False
        self.pivots = np.concatenate([eliminated_pivots, pivots])
        return True

    @cached_property
    def _blocks(self) -> tuple[Sparse, Cholesky]:
        triangle = scipy.sparse.triu(block_diagonal(self._reduction.group_bounds), format="csc")
        return triangle, BandedCholesky(triangle, np.arange(triangle.shape[0]))

    def _analyse(self) -> Iterator[float]:
        most_bytes = memory_share() // 2  # The rest is for the Jacobians and the residual's own arrays.
        self._triangle = self._gram.triangle(most_bytes // _TRIANGLE_ENTRY_BYTES)
        if self._triangle is not None:
            for found in choice_of_cholesky(self._triangle, most_bytes):
                if isinstance(found, Cholesky):
                    self.whole = found
                    yield self.factor_work
                    return
                yield self._forming_work + found
        yield math.inf


def _stacked_fits(A: Sparse, block_of_column: Indices | None, is_long: Array) -> BlockLabels | None:
    if block_of_column is None or np.count_nonzero(block_of_column < 0) > _MOST_SHARED:
        return None
    is_in_block = block_of_column >= 0
    blocks, numbers = np.unique(block_of_column[is_in_block], return_inverse=True)
    of_columns = np.full(A.shape[1], len(blocks))
    of_columns[is_in_block] = numbers

    # A row meets one block at most, unless it is long.
    of_rows = np.full(A.shape[0], len(blocks))
    has_entries = np.diff(A.indptr) > 0
    of_rows[has_entries] = np.minimum.reduceat(of_columns[A.indices], A.indptr[:-1][has_entries])
    of_rows[is_long] = len(blocks)
    return BlockLabels(len(blocks), of_columns, of_rows)


def _long_rows(A: Sparse) -> Array:
    widths = np.diff(A.indptr)
    is_long = widths > max(_LONG_ROW, math.sqrt(A.nnz))
    if is_long.any():
        is_long &= widths > _LONG_ROW_RATIO * np.median(widths)
    return is_long & (is_long.sum() <= _MOST_LONG_ROWS)
