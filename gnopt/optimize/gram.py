"""A damped Gauss-Newton step for a dense A that is too large for a quick SVD.

The v that minimises ‖b + Av‖² + λ‖v‖² has two forms, of which the one with the smaller matrix is used:

    v = −(AᵀA + λI)⁻¹Aᵀb = −Aᵀ(AAᵀ + λI)⁻¹b.

The Gram matrix is formed once, and each λ costs a Cholesky factorisation. Forming it leaves errors of about
ε‖A‖², so a step is refined against A itself once λ is small, and that fails as λ nears those errors. The step
then comes from A = QR, and from a QR factorisation of R above √λ·I, whose errors of ε‖A‖ compete only with
√λ. Where even those show, the SVD is used, since only it can leave out the directions of mere rounding.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.linalg import blas, lapack

from gnopt.backend import Array
from gnopt.optimize.singular import SingularSystem
from gnopt.threads import serial_blas

_SHORTEST_SIDE = 100
"""Below this, an SVD takes a few milliseconds, and gives the exact slope and rank at every point."""

# These three dampings are shares of ‖A‖², in the Frobenius norm.
_NEEDS_NO_REFINEMENT = 1e-10
_LEAST_FOR_CHOLESKY = 1e-17
_LEAST_FOR_QR = 1e-28

_TOLERANCE = 1e-4
"""Refinement ends at this relative error of (Av, √λ·v), where the step misses 10⁻⁸ of its decrease."""

_MOST_REFINEMENTS = 12
"""Each takes two products with A, and this many cost a third of a QR factorisation."""

_LARGEST_SERIAL_ORDER = 2000
"""SciPy's threads fight NumPy's, which spin for a while after a product. Up to here one thread is faster."""

_BLOCK = 32
"""The width of LAPACK's panels of reflectors."""


def suits_gram(shape: tuple[int, ...]) -> bool:
    """Return whether a dense A of this shape should take its steps from a ``GramSystem``."""
    return min(shape) >= _SHORTEST_SIDE


class GramSystem:
    """Steps for the matrix A with each column divided by its scale."""

    def __init__(self, A: Array, scales: Array) -> None:
        self._unscaled = A
        self._factors = 1 / scales
        self._is_wide = A.shape[0] < A.shape[1]
        if self._is_wide:
            scaled = self._scaled()
            gram = scaled @ scaled.T
        else:  # On long data, a scaled copy would double the memory.
            gram = A.T @ A
            gram *= self._factors
            gram *= self._factors[:, None]
        # It is symmetric, so this transpose only gives it LAPACK's layout.
        self._gram = gram.T
        self._squared_norm = float(np.trace(self._gram))
        self._cholesky: tuple[float, Array] | None = None
        self._highest_failure = _LEAST_FOR_CHOLESKY * self._squared_norm

    def against(self, residual: Array, damping: float) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖v‖²."""
        size = abs(residual).max()
        if size == 0:
            return np.zeros(len(self._factors))
        if damping > self._highest_failure:
            # Near a root, the squares that steer refinement could underflow.
            step = self._by_cholesky(residual / size, damping)
            if step is not None:
                return size * step
            self._highest_failure = damping
        if damping > _LEAST_FOR_QR * self._squared_norm:
            return self._orthogonal.against(residual, damping)
        return self._singular.against(residual, damping)

    def clear_rank(self, threshold: float) -> int:
        """Return about how many singular values exceed a threshold that is well above √ε."""
        with _suitable_threads(len(self._gram)):
            _, _, rank, _ = lapack.dpstrf(self._gram, tol=threshold**2, lower=True)
        return int(rank)

    def _by_cholesky(self, b: Array, damping: float) -> Array | None:
        """Return the step, or None if rounding has spoilt the Gram matrix for this λ."""
        factor = self._factor(damping)
        if factor is None:
            return None
        A = self._unscaled
        v = np.zeros(A.shape[1])
        y = np.zeros(A.shape[0])
        change = np.zeros(A.shape[0])
        last_error = np.inf
        for refinements in range(_MOST_REFINEMENTS):
            # Each ``error`` is the square of that of (Av, √λ·v) before the correction, or a bound on it.
            if self._is_wide:
                # v is corrected, and not formed anew as −Aᵀy, since y is large and that product cancels.
                misfit = b + change - damping * y
                correction = _cholesky_solve(factor, misfit)
                y += correction
                v -= (correction @ A) * self._factors
                error = misfit @ misfit
            else:
                gradient = ((b + change) @ A) * self._factors + damping * v
                correction = _cholesky_solve(factor, gradient)
                v -= correction
                error = gradient @ correction
            if damping >= _NEEDS_NO_REFINEMENT * self._squared_norm:
                return v
            if refinements and error <= _TOLERANCE**2 * (change @ change + damping * v @ v):
                return v
            if refinements > 1 and not error < last_error / 2:
                return None
            last_error = error
            change = A @ (self._factors * v)
        return None

    def _factor(self, damping: float) -> Array | None:
        """Return the Cholesky factor for this λ. The last is kept, since a step's bend needs it again."""
        if self._cholesky is None or self._cholesky[0] != damping:
            damped = self._gram.copy(order="F")
            damped[np.diag_indices_from(damped)] += damping
            with _suitable_threads(len(damped)):
                factor, has_failed = lapack.dpotrf(damped, lower=True, overwrite_a=True, clean=False)
            if has_failed:
                return None
            self._cholesky = (damping, factor)
        return self._cholesky[1]

    def _scaled(self, order: Literal["K", "C", "F"] = "K") -> Array:
        return np.multiply(self._unscaled, self._factors, order=order)

    @cached_property
    def _orthogonal(self) -> "_OrthogonalSystem":
        if self._is_wide:
            return _OrthogonalSystem(self._scaled(order="C").T, is_wide=True)
        return _OrthogonalSystem(self._scaled(order="F"), is_wide=False)

    @cached_property
    def _singular(self) -> SingularSystem:
        return SingularSystem(self._scaled())


class _OrthogonalSystem:
    """Steps from ``tall`` = QR, where ``tall`` is Aᵀ if A is wide, and otherwise A. It is overwritten.

    For each λ, R above √λ·I is factorised as Q′R′. For a tall A, v is the least-squares solution of that
    stack against −(Qᵀb, 0). For a wide A, (Qᵀv, s) is the shortest solution of RᵀQᵀv + √λ·s = −b.
    """

    def __init__(self, tall: Array, is_wide: bool) -> None:
        self._is_wide = is_wide
        self._order = tall.shape[1]
        self._block = min(_BLOCK, self._order)
        self._reflectors, self._coefficients, _ = lapack.dgeqrt(
            min(4 * _BLOCK, self._order), tall, overwrite_a=True
        )
        self._damping: float | None = None

    def against(self, b: Array, damping: float) -> Array:
        if damping != self._damping:
            self._factorize(damping)
        if self._is_wide:
            reduced = np.zeros(len(self._reflectors))
            reduced[: self._order] = self._times_damped_q(blas.dtrsv(self._triangle, b, trans=1), "N")
            return -self._times_q(reduced, "N")
        reduced = self._times_q(b, "T")[: self._order]
        return -blas.dtrsv(self._triangle, self._times_damped_q(reduced, "T"))

    def _factorize(self, damping: float) -> None:
        R = self._reflectors[: self._order]
        root = damping**0.5 * np.eye(self._order, order="F")
        factors = lapack.dtpqrt(self._order, self._block, R, root, overwrite_b=True)
        self._triangle, self._damped_reflectors, self._damped_coefficients, _ = factors
        self._damping = damping

    def _times_q(self, vector: Array, transpose: str) -> Array:
        product, _ = lapack.dgemqrt(self._reflectors, self._coefficients, vector[:, None], trans=transpose)
        return product[:, 0]

    def _times_damped_q(self, upper: Array, transpose: str) -> Array:
        """Return the upper half of Q′ or Q′ᵀ times (upper, 0)."""
        lower = np.zeros((self._order, 1))
        product, _, _ = lapack.dtpmqrt(
            self._order,
            self._damped_reflectors,
            self._damped_coefficients,
            upper[:, None],
            lower,
            trans=transpose,
        )
        return product[:, 0]


def _cholesky_solve(factor: Array, vector: Array) -> Array:
    # Unlike ``dpotrs``, these do not wake SciPy's threads.
    return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=True), lower=True, trans=1)


def _suitable_threads(order: int) -> AbstractContextManager[object]:
    return serial_blas() if order <= _LARGEST_SERIAL_ORDER else nullcontext()
