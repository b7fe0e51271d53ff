"""The choice among the ways to a step, and the refinement of those that go through the Gram matrix G."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array, batches
from gnopt.optimize.gram.cholesky import damped_factor, pivoted_factor, solved
from gnopt.optimize.gram.low_rank import LowRankGram
from gnopt.optimize.gram.orthogonal import OrthogonalSystem
from gnopt.optimize.singular import SingularSystem

_SHORTEST_SIDE = 100
"""Below this, an SVD takes a few milliseconds, and gives the exact slope and rank at every point."""

_LEAST_ORDER_FOR_LOW_RANK = 400
"""A smaller G is formed and factorised in the time of a few rounds of pivots."""

_TOLERANCE = 3e-3
"""The relative error of (Av, √λ·v) that is allowed. Such a step misses 10⁻⁵ of its decrease."""

_REMAINDER = 1e-3
"""A partial factor leaves out this share of λ, so that most steps need no refinement."""

_ERROR_MARGIN = 10
"""Where refinement is slow, the square of a correction understates that of the error by up to this factor."""

_MOST_REFINEMENTS = 12
"""Each takes two products with A, and this many cost a third of a QR factorisation."""

_CACHED_ENTRIES = 1 << 15
"""A temporary array of this size stays in a core's cache."""

# These are shares of ‖A‖², in the Frobenius norm: a bound on the errors that rounding gives to G and to its
# factors, and the least λ at which each way has been seen to work.
_ROUNDING = 2e-15
_LEAST_FOR_CHOLESKY = 1e-17
_LEAST_FOR_QR = 1e-28


def suits_gram(shape: tuple[int, ...]) -> bool:
    """Return whether a dense A of this shape should take its steps from a ``GramSystem``."""
    return min(shape) >= _SHORTEST_SIDE


class _Inverse(NamedTuple):
    """``apply`` multiplies by (G + E + λI)⁻¹, for some E whose norm is at most ``error``."""

    damping: float
    apply: Callable[[Array], Array]
    error: float


class GramSystem:
    """Steps for the matrix A with each column divided by its scale. ``norms`` are those of A's columns.

    ``has_low_rank`` says whether a partial factor is worth trying, and turns False once one has failed.
    """

    def __init__(self, A: Array, scales: Array, norms: Array, has_low_rank: bool = True) -> None:
        self.has_low_rank = has_low_rank and min(A.shape) >= _LEAST_ORDER_FOR_LOW_RANK
        self._unscaled = A
        self._factors = 1 / scales
        self._is_wide = A.shape[0] < A.shape[1]
        self._scaled_norms = norms / scales
        self._squared_norm = float(self._scaled_norms @ self._scaled_norms)
        self._rounding = _ROUNDING * self._squared_norm
        self._highest_failure = _LEAST_FOR_CHOLESKY * self._squared_norm
        # The last is kept, since a step's bend needs it again.
        self._inverse: _Inverse | None = None

    def against(self, residual: Array, damping: float) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖v‖²."""
        size = abs(residual).max()
        if size == 0 or self._squared_norm == 0:
            return np.zeros(len(self._factors))
        while damping > self._highest_failure:
            if self._inverse is None or self._inverse.damping != damping:
                self._inverse = self._low_rank_inverse(damping) or self._full_inverse(damping)
            # Near a root, the squares that steer refinement could underflow.
            step = self._inverse and self._refined(residual / size, self._inverse)
            if step is not None:
                return size * step
            if not self.has_low_rank:
                self._highest_failure = damping
            self.has_low_rank = False
            self._inverse = None
        if damping > _LEAST_FOR_QR * self._squared_norm:
            return self._orthogonal.against(residual, damping)
        return self._singular.against(residual, damping)

    def clear_rank(self, threshold: float) -> int:
        """Return about how many singular values exceed a threshold that is well above √ε."""
        if self._has_partial_factor(tolerance=threshold**2):
            return int(np.count_nonzero(self._low_rank.pivots > threshold**2))
        return len(pivoted_factor(self._gram, threshold**2)[0])

    def _has_partial_factor(self, tolerance: float) -> bool:
        return self.has_low_rank and self._low_rank.extend(max(tolerance, self._rounding))

    def _low_rank_inverse(self, damping: float) -> _Inverse | None:
        """By Woodbury's identity, (FᵀF + λI)⁻¹ = (I − Fᵀ(FFᵀ + λI)⁻¹F)/λ."""
        # Without the second bound, a huge λ would leave F with no rows.
        tolerance = _REMAINDER * min(damping, self._squared_norm)
        self.has_low_rank = self._has_partial_factor(tolerance) and self._low_rank.remainder < damping
        if not self.has_low_rank:
            return None
        F = self._low_rank.factor
        factor = damped_factor(F @ F.T, damping)
        if factor is None:
            return None

        def apply(vector: Array) -> Array:
            return (vector - solved(factor, F @ vector) @ F) / damping

        return _Inverse(damping, apply, self._low_rank.remainder + self._rounding)

    def _full_inverse(self, damping: float) -> _Inverse | None:
        factor = damped_factor(self._gram, damping)
        if factor is None:
            return None
        return _Inverse(damping, partial(solved, factor), self._rounding)

    def _refined(self, b: Array, inverse: _Inverse) -> Array | None:
        """Return the step, or None if the inverse is too far off for refinement to converge."""
        A = self._unscaled
        damping = inverse.damping
        v = np.zeros(A.shape[1])
        y = np.zeros(A.shape[0])
        change = np.zeros(A.shape[0])
        last_error = np.inf
        for refinements in range(_MOST_REFINEMENTS):
            # Squares of norms of (Av, √λ·v): ``error`` is of its error before the correction, ``bound`` is a
            # bound on that afterwards, and ``whole`` is of the step itself.
            if self._is_wide:
                # v is corrected, and not formed anew as −Aᵀy, since y is large and that product cancels.
                misfit = b + change - damping * y
                correction = inverse.apply(misfit)
                y += correction
                v -= (correction @ A) * self._factors
                error = float(misfit @ misfit)
                bound = float(inverse.error * norm(correction)) ** 2
                whole = float(b @ b - damping * (b @ y))
            else:
                gradient = ((b + change) @ A) * self._factors + damping * v
                correction = inverse.apply(gradient)
                v -= correction
                error = float(abs(gradient @ correction))
                bound = (inverse.error / damping) ** 2 * error
                whole = error
            if refinements:
                whole = float(change @ change + damping * (v @ v))
            # The first ``whole`` of a wide A is a difference, which only counts where it stands out.
            is_known = refinements or not self._is_wide or whole > _TOLERANCE * (b @ b)
            if is_known and min(bound, _ERROR_MARGIN * error) <= _TOLERANCE**2 * whole:
                return v
            if refinements > 1 and not error < last_error / 2:
                return None
            last_error = error
            change = A @ (self._factors * v)
        return None

    def _scaled(self, order: Literal["K", "C", "F"] = "K") -> Array:
        return np.multiply(self._unscaled, self._factors, order=order)

    @cached_property
    def _low_rank(self) -> LowRankGram:
        A = self._unscaled
        ones = np.ones(len(A))
        if not self._is_wide:
            return LowRankGram(A.T, self._factors, ones, self._scaled_norms**2)
        squared_factors = self._factors**2
        runs = batches(len(A), max(1, _CACHED_ENTRIES // A.shape[1]))
        diagonal = np.concatenate([A[run] ** 2 @ squared_factors for run in runs])
        return LowRankGram(A, ones, self._factors, diagonal)

    @cached_property
    def _gram(self) -> Array:
        if self._is_wide:
            scaled = self._scaled()
            return scaled @ scaled.T
        # On long data, a scaled copy would double the memory.
        gram = self._unscaled.T @ self._unscaled
        gram *= self._factors
        gram *= self._factors[:, None]
        return gram

    @cached_property
    def _orthogonal(self) -> OrthogonalSystem:
        if self._is_wide:
            return OrthogonalSystem(self._scaled(order="C").T, is_wide=True)
        return OrthogonalSystem(self._scaled(order="F"), is_wide=False)

    @cached_property
    def _singular(self) -> SingularSystem:
        return SingularSystem(self._scaled())
