"""G = BBᵀ as FᵀF + E, for an F with few rows and a small semidefinite E, without forming G.

This is a Cholesky factorisation that stops early. Each round draws candidate pivots with probabilities in
proportion to E's diagonal, keeps those that do not nearly repeat one another, and computes only their rows of
G. The trace of E, which bounds its norm, is known all along. Drawing the pivots so is known as randomly
pivoted Cholesky.

With k of n rows, F takes 2k/n of the arithmetic of G, and each λ then costs a factorisation of order k.
"""

import math

import numpy as np
from scipy.linalg import blas

from gnopt.backend import Array
from gnopt.optimize.gram.cholesky import pivoted_factor
from gnopt.threads import serial_blas

_CANDIDATES = 64
"""Products with this many rows run at nearly BLAS's full speed."""

_LEAST_PIVOT = 1e-3
"""A pivot under this share of its round's largest would magnify rounding, and is left for a later round."""

_ROUNDING_SHARE = 0.1
"""Only rounding makes E's diagonal negative. Once this share of it is, more rows would not help."""

_LARGEST_SHARE = 0.55
"""An F with more than this share of G's rows takes longer than G and its factorisations do."""


class LowRankGram:
    """``factor`` is F, with the pivot of each row in ``pivots``, and ``remainder`` is the trace of E.

    B is diag(row_factors)·M·diag(column_factors), which is never formed. ``diagonal`` is that of G.
    """

    def __init__(self, M: Array, row_factors: Array, column_factors: Array, diagonal: Array) -> None:
        self._M = M
        self._row_factors = row_factors
        self._column_factors = column_factors
        self._diagonal = diagonal
        self._most_rows = int(_LARGEST_SHARE * len(M))
        self._rows = np.empty((self._most_rows + _CANDIDATES, len(M)))
        self._rng = np.random.default_rng(0)
        self.pivots = np.empty(0)
        self.remainder = float(self._diagonal.sum())

    @property
    def factor(self) -> Array:
        return self._rows[: len(self.pivots)]

    def extend(self, tolerance: float) -> bool:
        """Add rows until the remainder is within a tolerance or is rounding, or else return False."""
        while not self._is_complete(tolerance):
            old_remainder = self.remainder
            added = self._add_rows()
            if self._is_complete(tolerance):
                break
            if not self.remainder < old_remainder:
                return False
            decay_per_row = math.log(old_remainder / self.remainder) / added
            rows_to_come = math.log(self.remainder / tolerance) / decay_per_row
            if len(self.pivots) + rows_to_come > self._most_rows:
                return False
        return True

    def _is_complete(self, tolerance: float) -> bool:
        negative_part = -np.minimum(self._diagonal, 0).sum()
        return bool(self.remainder <= tolerance or negative_part > _ROUNDING_SHARE * self.remainder)

    def _add_rows(self) -> int:
        """Take one round of pivots, and return how many."""
        F = self.factor
        if len(F) > self._most_rows:
            return 0
        # The largest of weight/exponential are a weighted sample without replacement.
        priorities = self._diagonal / self._rng.exponential(size=len(self._M))
        candidates = np.argsort(priorities)[-_CANDIDATES:]
        drawn = self._M[candidates] * self._column_factors
        drawn *= self._row_factors[candidates, None]
        known = F[:, candidates].T
        block = drawn @ drawn.T - known @ known.T
        kept, triangle = pivoted_factor(block, _LEAST_PIVOT * abs(block.diagonal()).max())
        if not len(kept):
            return 0

        rows_of_g = (drawn[kept] * self._column_factors) @ self._M.T * self._row_factors
        rows_of_e = rows_of_g - known[kept] @ F
        with serial_blas():
            rows = blas.dtrsm(1, triangle, rows_of_e.T, side=1, lower=True, trans_a=True, overwrite_b=True).T
        self._rows[len(F) : len(F) + len(rows)] = rows
        self.pivots = np.concatenate([self.pivots, triangle.diagonal() ** 2])
        self._diagonal -= np.einsum("ij,ij->j", rows, rows)
        # Where rounding has made an entry negative, E has an error of that size.
        self.remainder = float(abs(self._diagonal).sum())
        return len(rows)
