"""P = BᵀB + μI for a B of r ≪ p rows, through the r × r matrix BBᵀ + μI. Ranks divide both by rows.

The Woodbury identity and the matrix determinant lemma give

    P⁻¹ = (I − Bᵀ(BBᵀ + μI)⁻¹B)/μ,        log det P = log det(BBᵀ + μI) + (p − r)·log μ.

For a solve's iterations, B may be held and factorised in float32. P is still defined by B's stored values, so
the first use that needs all its digits factorises it again in float64.

Hager, "Updating the inverse of a matrix", 1989.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.solvers.approximation import Approximation, first_nonzero, gaussian
from gnopt.solvers.base import Method
from gnopt.solvers.cholesky import FACTOR_ROUNDING, CholeskyFactor
from gnopt.solvers.divided_cholesky import factorized, loaded_cholesky
from gnopt.solvers.factor import Factor
from gnopt.solvers.saved.archive import Archive, Arrays
from gnopt.solvers.strips import Triangle

_SMALLEST_SHIFTS = {np.dtype(np.float64): 1e-14, np.dtype(np.float32): 5e-7}
"""The least μ, relative to ‖B‖_F². Below it, cancellation would leave P⁻¹ indefinite."""

_HARMLESS_ERROR = 0.5
"""A preconditioner may be applied with this relative error in its worst direction. From 1, P⁻¹ could turn
indefinite. On two classifiers, bounds of up to 0.7 cost at most 7% more iterations, but no more time."""

_DIFFERENCE_ROUNDINGS = 8
"""In ``row_forms``, the part of a row that B explains is wrong by up to about this many ε of the whole."""


class Woodbury(Approximation):
    """P = BᵀB + μI. The ``shift`` μ is λ + ``floor``, where the floor stands for the part of K that B misses.

    ``trace`` is ‖B‖_F², and ``factorize(μ)`` gives the Cholesky factorisation of BBᵀ + μI, in B's dtype.
    """

    is_divided = True

    def __init__(
        self,
        K: Matrix,
        B: Factor,
        damping: float,
        built_by: Method,
        floor: float,
        trace: float,
        factorize: Callable[[float], CholeskyFactor],
    ) -> None:
        super().__init__(K, damping, built_by)
        self._B = B
        self.floor = floor
        self.trace = trace
        self.rank = B.bands.count
        shift = first_nonzero(max(damping + floor, self._least_shift()), 1.0)
        self._core = factorize(shift)
        self.shift = shift + float(self._core.jitter)
        self.is_exact = built_by.is_exact and self.shift == damping

    @staticmethod
    def from_gram(
        K: Matrix, B: Factor, gram: Triangle, damping: float, built_by: Method, floor: float = 0
    ) -> "Woodbury":
        """Return BᵀB + (λ + floor)·I. It takes over ``gram``, which is ``B.gram()``."""
        return Woodbury(K, B, damping, built_by, floor, gram.trace(), partial(factorized, gram))

    def _least_shift(self) -> float:
        return least_shift(self.trace, self._B.dtype)

    def _widen(self) -> None:
        """Change B and its factorisation to float64, if they are in float32. Collective."""
        if self._B.dtype == np.float64:
            return
        B = self._B.in_float64()
        shift = first_nonzero(self.damping + self.floor, 1.0)
        self._core = factorized(B.gram(), shift)
        self._B = B
        self.shift = shift + float(self._core.jitter)

    # In the precision that B has now

    def inverse_for_iterations(self, is_rough: bool) -> Callable[[Array], Array]:
        if not is_rough:
            self._widen()
        solve_core: Callable[[Array], Array] = self._core.solve_own_rows
        if not self.built_by.is_exact:
            # Taking X for the inverse of the core C moves P⁻¹v by up to ‖CXC − C‖/μ of itself, in P's norm.
            solve_core = self._core.quick_solver(_HARMLESS_ERROR * self.shift)
        fused = self._B.fused()

        def inverse(vectors: Array) -> Array:
            if fused is None or vectors.shape[1] > 1:
                return self._inverse(solve_core, vectors)
            return fused.remainder(vectors, solve_core(fused.apply(vectors)), self.shift)

        return inverse

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array | None:
        """Return C·P⁻¹·Cᵀ for each ``size`` adjacent rows C of a sample, of shape (groups, size, size).

        That is (CCᵀ − Wᵀ(BBᵀ + μI)⁻¹W)/μ with W = BCᵀ, so no row is ever formed. The result is None if the
        difference cancels so far that even float64 may miss ``rtol``. All ranks pass the same rows.
        """
        B = self._B
        whole = rows.group_grams(size)
        with np.errstate(all="ignore"):  # An overflow of float32 fails the comparison below.
            images = B.inner_products(rows.scaled(B.xp.ones(len(rows), B.dtype)))
            remainders = whole - self._core.group_forms(images, size)

        squares = whole.diagonal(0, 1, 2)
        unexplained = remainders.diagonal(0, 1, 2)
        errors = _DIFFERENCE_ROUNDINGS * float(np.finfo(B.dtype).eps) * squares
        if self.is_exact:
            # The factor's rounding also adds at most ε·‖B‖²·‖c‖² for a row's coefficients c on B, and what
            # is unexplained is at least μ·‖c‖². That is the tighter bound where B explains nearly all.
            by_coefficients = FACTOR_ROUNDING * self.trace / self.shift * abs(unexplained)
            errors += B.xp.minimum(self._core_rounding * squares, by_coefficients)
        is_accurate = errors <= rtol * unexplained
        if self.matrix.comm.decide(bool(is_accurate.all())):
            return remainders / self.shift
        if B.dtype == np.float64:
            return None
        self._widen()
        return self.row_forms(rows, size, rtol)

    @cached_property
    def _core_rounding(self) -> float:
        return self._core.rounding_error()

    def inverse_draws(self, rng: np.random.Generator, count: int) -> Array:
        """Return ``count`` columns drawn from N(0, P⁻¹), which may be rounded to float32."""
        return self._inverse(self._core.solve_own_rows, self._draws(rng, count))

    def _inverse(self, solve_core: Callable[[Array], Array], vectors: Array) -> Array:
        """Return P⁻¹·V. ``solve_core`` takes this rank's rows, and returns them."""
        own_coefficients = solve_core(self._B.apply(vectors.astype(self._B.dtype, copy=False)))
        return (vectors - self._B.apply_transpose(own_coefficients)) / self.shift

    def _draws(self, rng: np.random.Generator, count: int) -> Array:
        coefficients = gaussian(self.matrix, rng, self.rank, count).astype(self._B.dtype, copy=False)
        along_rows = self._B.apply_transpose(coefficients[self._B.bands.mine])
        return along_rows + math.sqrt(self.shift) * gaussian(self.matrix, rng, self.shape[0], count)

    def redamped(self, damping: float) -> "Woodbury":
        if damping + self.floor < self._least_shift():
            self._widen()
        refactored = self._core.refactored
        return Woodbury(self.matrix, self._B, damping, self.built_by, self.floor, self.trace, refactored)

    @property
    def nbytes(self) -> int:
        return self._B.nbytes + self._core.nbytes

    # In float64

    def apply(self, vectors: Array) -> Array:
        self._widen()
        return self._B.apply_transpose(self._B.apply(vectors)) + self.shift * vectors

    def apply_inverse(self, vectors: Array) -> Array:
        self._widen()
        return self._inverse(self._core.solve_own_rows, vectors)

    def precondition(self, residuals: Array) -> Array:
        return self.apply_inverse(residuals)  # B sees to its own threads.

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        self._widen()
        return self._draws(rng, count)

    def logdet(self) -> float:
        self._widen()
        return self._core.logdet() + (self.shape[0] - self.rank) * math.log(self.shift)

    def rounding_error(self) -> float:
        self._widen()
        if self.is_exact:
            return self._core.rounding_error()
        # The correction to an inexact P goes through its solves, which cancel as far as ‖B‖²/μ.
        return self._core.rounding_error() + float(np.finfo(np.float64).eps) * self.trace / self.shift

    def to_arrays(self) -> Arrays:
        self._widen()
        return (
            {"floor": float(self.floor), "trace": self.trace} | self._B.to_arrays() | self._core.to_arrays()
        )

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "Woodbury":
        B = Factor.from_arrays(archive, K)
        # The same damping, floor and trace give the shift for which the core was factorised.
        load_core = partial(loaded_cholesky, archive, bands=B.bands, xp=K.xp)
        floor = archive.number("floor")
        return cls(K, B, damping, built_by, floor, archive.number("trace"), load_core)


def least_shift(trace: float, dtype: np.dtype[Any]) -> float:
    """Return the least μ at which P can be applied in this dtype, where ``trace`` is ‖B‖_F²."""
    return _SMALLEST_SHIFTS[dtype] * trace


def woodbury_bytes(rank: int, row_numbers: float) -> float:
    """Return the bytes of ``rank`` rows of so many numbers, their Gram matrix, and two of its diagonals."""
    return 8 * rank * (row_numbers + rank + 2)


def affordable_rank(budget: float, row_numbers: float) -> int:
    """Return the largest rank whose ``woodbury_bytes`` are within the budget: the root of that quadratic."""
    linear = row_numbers + 2
    return int((math.sqrt(linear**2 + budget / 2) - linear) / 2)
