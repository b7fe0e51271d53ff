"""The sparse factorisation itself, which is QDLDL's.

Stellato and others, "OSQP: an operator splitting solver for quadratic programs", 2020.
"""

from typing import Any, NamedTuple

import qdldl

from gnopt.backend import Array, Indices, Sparse

LIBRARY_ENTRY_BYTES = 40
"""For each entry of L: QDLDL holds a value and a 64-bit index, and hands them over in two further copies."""


class Parts(NamedTuple):
    """S[ordering][:, ordering] = (I + lower)·diag(pivots)·(I + lower)ᵀ, with ``lower`` by columns."""

    lower: Sparse
    pivots: Array
    ordering: Indices


class SparseLDL:
    """For matrices of one pattern. The first factorisation finds an approximate minimum degree order."""

    def __init__(self) -> None:
        self._solver: Any = None

    def factorize(self, upper: Sparse) -> Parts | None:
        """Return the factor of S, or None if that is not positive definite.

        ``upper`` is S's upper triangle in compressed columns, with all of its diagonal stored.
        """
        if self._solver is not None:
            self._solver.update(upper, upper=True)
        else:
            try:
                self._solver = qdldl.Solver(upper, upper=True)
            except RuntimeError:  # A pivot is exactly zero.
                return None
        # QDLDL goes on past a negative pivot, and an update does not report a zero one.
        parts = Parts(*self._solver.factors())
        return parts if (parts.pivots > 0).all() else None

    def solve(self, b: Array) -> Array:
        """Return S⁻¹b for the matrix that was factorised last."""
        return self._solver.solve(b)
