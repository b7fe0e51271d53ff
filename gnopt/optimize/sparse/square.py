"""Newton's step for a square system, Av = −b, from A itself.

A discretised equation has far less fill in A's LU than in the factor of AᵀA, and the root of its condition
number. That holds if A is banded, or if each equation has an unknown of its own to pivot on.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, bicgstab, splu

from gnopt.backend import Array, Indices, Sparse
from gnopt.matrices.explicit_jacobians import with_values
from gnopt.memory import memory_share
from gnopt.optimize.sparse.patterns import major_indices, places_of, symmetrized
from gnopt.optimize.sparse.vectors import length
from gnopt.solvers.sparse.analysis import Analysis, Tree
from gnopt.threads import serial_blas

_FULL_ENOUGH = 4
"""A band with at most this many places for each entry is factorised as it stands."""

_LEAST_PIVOT = 0.1
"""An entry is a fit pivot if it is this share of the largest in its row."""

_LU_ENTRY_WORK = 60
"""SuperLU's work for each entry of L, measured on a plane mesh. Its multiply-adds run in dense panels."""

_LU_SPEED = 3
_LU_ENTRY_BYTES = 50
"""For each entry of L: that, its twin in U, and SuperLU's room to grow."""

_FEWEST_WITH_OLD_FACTOR = 4
_FEWEST_WITH_DIAGONAL = 100
_MOST_ITERATIONS = 2000
"""An iteration is tried only if it may take the fewest before a factorisation would have been quicker."""

_LARGEST_MISS = 0.01
"""A step that leaves more of b than this is no Newton step."""

_LARGEST_CONDITION = 1e14
"""A step that is this many times b, for columns of norm 1, comes from a pivot of mere rounding."""


class SquareSolver:
    """For the pattern of this A, whose values choose the pivots. ``is_suitable`` may turn False, for good."""

    def __init__(self, A: Sparse) -> None:
        self._inverse: Callable[[Array], Array] | None = None
        self._equations = np.arange(A.shape[0])
        self._places = places_of(A)
        self.is_suitable = bool(np.diff(A.indptr).all())
        if not self.is_suitable or _Band(A).is_narrow:
            return
        pivots = _pivot_columns(A)
        self.is_suitable = bool(np.bincount(pivots).max() == 1)
        self._equations = np.argsort(pivots)
        self._places = self._places[self._equations]

    def step(self, A: Sparse, norms: Array, b: Array, tolerance: float) -> Array | None:
        """Return Newton's step, which leaves this share of ‖b‖ at most, or None if there is none to trust."""
        matched = with_values(self._places, A.data[self._places.data])
        try:
            with serial_blas():  # BiCGSTAB's vectors and SuperLU's panels are too small for threads.
                v = self._solve(matched, -b[self._equations], min(tolerance, _LARGEST_MISS / 10))
        except RuntimeError:  # SuperLU has met a pivot of zero.
            v = np.full(len(b), np.nan)
        is_solution = length(b + A @ v) <= _LARGEST_MISS * length(b)
        self.is_suitable = bool(is_solution and length(norms * v) <= _LARGEST_CONDITION * length(b))
        return v if self.is_suitable else None

    def _solve(self, A: Sparse, b: Array, tolerance: float) -> Array:
        if self._band.is_narrow:
            return self._band.solve(A.data, b)

        v = np.zeros(len(b))
        for patience in self._patiences():
            if self._inverse is None:
                preconditioner = scipy.sparse.diags_array(1 / A.diagonal())
            else:
                preconditioner = LinearOperator(A.shape, self._inverse, dtype=float)
            v, unfinished = bicgstab(A, b, v, rtol=tolerance, maxiter=patience, M=preconditioner)
            if not unfinished:
                return v
        if self._cost[0] == math.inf:
            return v
        self._inverse = None  # This frees the old factor first.
        self._inverse = self._factorized(A)
        return self._inverse(b)

    def _patiences(self) -> Iterator[int]:
        """Yield the iterations to try before each further step towards a new factor."""
        # An iteration takes two products and two solves, and gets half the time of a factorisation.
        product_work = 2 * (self._places.nnz + 5 * len(self._equations))
        if self._inverse is not None:
            work, entries = self._cost
            patience = work / 2 / (product_work + 4 * entries)
            if patience >= _FEWEST_WITH_OLD_FACTOR:
                yield math.ceil(patience)
            return
        for work in self._works():
            patience = min(work / 2 / product_work, _MOST_ITERATIONS)
            if patience >= _FEWEST_WITH_DIAGONAL and not self._is_plane:
                yield int(patience)

    def _works(self) -> Iterator[float]:
        """Yield a quick guess at a factorisation's work, and then its count."""
        yield self._analysis.separator**3 / _LU_SPEED
        yield self._cost[0]

    @property
    def _is_plane(self) -> bool:
        """On a plane mesh, the diagonal needs more iterations than a factor costs, whatever the size."""
        return self._analysis.is_plane and self._cost[0] < math.inf

    @cached_property
    def _band(self) -> "_Band":
        return _Band(self._places)

    @cached_property
    def _analysis(self) -> Analysis:
        return Analysis(symmetrized(self._places))

    @cached_property
    def _cost(self) -> tuple[float, float]:
        """The work of a factorisation, which is infinite if it does not fit, and the entries of L."""
        most_entries = memory_share() / _LU_ENTRY_BYTES
        if self._analysis.separator**2 / 2 > most_entries:
            return math.inf, math.inf
        counts = Tree.of(self._analysis.triangle, memory_share()).counts.astype(float)
        entries = counts.sum()
        if entries > most_entries:
            return math.inf, entries
        return counts @ counts / _LU_SPEED + _LU_ENTRY_WORK * entries, entries

    def _factorized(self, A: Sparse) -> Callable[[Array], Array]:
        """Return the solve with A's LU. Pivots stay on the diagonal, so that the fill is what was counted."""
        ordering = self._analysis.ordering
        ordered = scipy.sparse.csc_array(A[ordering])[:, ordering]
        factor = splu(ordered, permc_spec="NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})

        def inverse(b: Array) -> Array:
            v = np.empty(len(b))
            v[ordering] = factor.solve(b[ordering])
            return v

        return inverse


class _Band:
    """LAPACK's banded LU, with partial pivoting."""

    def __init__(self, pattern: Sparse) -> None:
        distances = major_indices(pattern) - pattern.indices
        self._below = int(distances.max(initial=0))
        self._above = int(-distances.min(initial=0))
        self.is_narrow = (self._below + self._above) * pattern.shape[0] <= _FULL_ENOUGH * pattern.nnz
        # The exchanges of rows need room for as many diagonals again as there are below.
        self._height = 2 * self._below + self._above + 1
        self._places = pattern.indices.astype(np.intp) * self._height + self._below + self._above + distances

    def solve(self, values: Array, b: Array) -> Array:
        band = np.zeros((len(b), self._height))
        band.ravel()[self._places] = values
        _, _, v, is_singular = lapack.dgbsv(self._below, self._above, band.T, b, overwrite_ab=True)
        return v * np.nan if is_singular else v


def _pivot_columns(A: Sparse) -> Indices:
    """Return each row's pivot: the diagonal entry if all of those will do, and otherwise the largest."""
    magnitudes = abs(A.data)
    largest = np.maximum.reduceat(magnitudes, A.indptr[:-1])
    if (abs(A.diagonal()) > _LEAST_PIVOT * largest).all():
        return np.arange(A.shape[0])
    is_largest = magnitudes == np.repeat(largest, np.diff(A.indptr))
    return np.maximum.reduceat(A.indices * is_largest, A.indptr[:-1])
