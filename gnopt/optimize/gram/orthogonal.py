"""A damped step from QR factorisations, for a λ that is lost in the rounding of the Gram matrix."""

import numpy as np
from scipy.linalg import blas, lapack

from gnopt.backend import Array

_BLOCK = 32
"""The width of LAPACK's panels of reflectors. The one factorisation of A gains from wider ones."""


class OrthogonalSystem:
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
