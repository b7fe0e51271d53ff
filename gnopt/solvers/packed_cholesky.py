"""Cholesky's algorithm by panels of rows, which keeps its matrix in the factor's free triangle.

For each panel k in turn, with the columns of L before it known,

    L_kk·L_kkᵀ = S_kk − Σ_{j<k} L_kj·L_kjᵀ,        L_ik = (S_ik − Σ_{j<k} L_ij·L_kjᵀ)·L_kk⁻ᵀ  for i > k.

S_kk and L_kk are called the panel's corner. The upper triangle of S is only read, so a new damping needs no
second copy of S. LAPACK takes a small matrix whole, and panels keep a large one clear of a crash in OpenBLAS,
whose threaded factorisation fails from about order 16,000.

Golub and Van Loan, "Matrix Computations", 2013, for the block algorithm.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gnopt.backend import Array, Indices, batches, cholesky, namespace, tuned
from gnopt.errors import InputError
from gnopt.solvers.approximation import peak
from gnopt.solvers.saved.archive import Archive, Arrays, by_rows
from gnopt.solvers.triangular import solve_lower
from gnopt.threads import serial_blas

_JITTERS = (0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)
"""From about the rounding of float64 to beyond that of float32. A matrix that needs more is indefinite."""

_HOST_HEIGHT = 1024
"""Panels of this many rows let BLAS run at full speed."""

_DEVICE_HEIGHT = 8192
"""On a GPU each panel costs dozens of launches and a wait. Two copies of a panel's corner must fit."""

_LARGEST_LAPACK_ORDER = 12_288
"""Well below the order at which OpenBLAS crashes."""

_LARGEST_SERIAL_ORDER = 1024
"""Threads save a smaller factorisation a few milliseconds, and then spin against those of K for longer."""

_MIRRORED_ROWS = 256
"""A transposition of so many rows stays in the cache."""


class CholeskyState(NamedTuple):
    """A finished factorisation. ``packed`` has L from the diagonal down, and S above it."""

    packed: Array
    diagonal_of_s: Array
    scale: Array | float
    jitter: Array | float = 0.0

    def to_arrays(self, own_rows: Indices) -> Arrays:
        """Return the arrays of one matrix's factorisation, of which ``packed`` has these rows."""
        return {
            "cholesky/factor": by_rows(self.packed, own_rows, len(self.diagonal_of_s)),
            "cholesky/diagonal": self.diagonal_of_s,
            "cholesky/scale": self.scale,
            "cholesky/jitter": self.jitter,
        }

    @classmethod
    def from_arrays(cls, archive: Archive, order: int, own_rows: Indices, xp: Any) -> "CholeskyState":
        return cls(
            packed=xp.asarray(archive.rows("cholesky/factor", (order, order), own_rows)),
            diagonal_of_s=xp.asarray(archive.array("cholesky/diagonal", (order,))),
            scale=archive.number("cholesky/scale"),
            jitter=archive.number("cholesky/jitter"),
        )


class IndefiniteError(InputError):
    """No jitter of the size of a rounding makes the matrix definite."""


def factorize_packed(S: Array, added: Array | float, scale: Array | float | None = None) -> CholeskyState:
    """Return LLᵀ = S + ``added``, a number times the identity or a matrix. It takes over the array S.

    S is a matrix or a stack of them. Where rounding has made the sum indefinite, a jitter·I is added too: the
    least power of 100, times ``scale`` (by default S's largest diagonal entry), that works.
    """
    diagonal = diagonal_of(S)
    if scale is None:
        scale = peak(diagonal)
    shift = 0.0
    matrix = None
    if np.ndim(added) == 0:
        shift = float(added)
    else:
        matrix = namespace(S).asarray(added)

    def succeeds(jitter: Array | float) -> bool:
        set_diagonal(S, diagonal + jitter + shift)
        if matrix is None and _suits_lapack(S):
            return _factorize_by_lapack(S)
        return _factorize_by_panels(S, matrix)

    return CholeskyState(S, diagonal, scale, least_jitter(succeeds, scale))


def panels_of(packed: Array) -> list[slice]:
    """Return the rows of each panel."""
    return batches(packed.shape[-1], tuned(namespace(packed), host=_HOST_HEIGHT, device=_DEVICE_HEIGHT))


def diagonal_of(matrices: Array) -> Array:
    return matrices.diagonal(0, -2, -1).copy()


def set_diagonal(matrices: Array, diagonal: Array) -> None:
    places = np.arange(matrices.shape[-1])
    matrices[..., places, places] = diagonal


def least_jitter(succeeds: Callable[[Array | float], bool], scale: Array | float) -> Array | float:
    """Return the least addition to the diagonal with which a factorisation ``succeeds``."""
    for share in _JITTERS:
        if succeeds(share * scale):
            return share * scale
    raise IndefiniteError("K is not positive semidefinite: a block of it has a negative eigenvalue")


def _suits_lapack(packed: Array) -> bool:
    is_one_matrix = namespace(packed) is np and packed.ndim == 2
    return is_one_matrix and packed.flags.c_contiguous and 0 < len(packed) <= _LARGEST_LAPACK_ORDER


def _factorize_by_lapack(packed: Array) -> bool:
    """Mirror S below its diagonal, where LAPACK replaces it by L. That is twice as quick as panels."""
    for rows in batches(len(packed), _MIRRORED_ROWS):
        corner = packed[rows, rows]
        np.copyto(corner, corner.T, where=np.tri(len(corner), k=-1, dtype=bool))
        packed[rows.stop :, rows] = packed[rows, rows.stop :].T
    potrf = scipy.linalg.get_lapack_funcs("potrf", [packed])
    with serial_blas() if len(packed) <= _LARGEST_SERIAL_ORDER else nullcontext():
        _, failure = potrf(packed.T, lower=False, overwrite_a=True, clean=False)
    return failure == 0 and not np.isnan(packed.diagonal()).any()


def _factorize_by_panels(packed: Array, added: Array | None) -> bool:
    """Write L, one panel of columns after another, and return whether the matrix is positive definite."""
    xp = namespace(packed)
    for rows in panels_of(packed):
        # The panel's rows of the sum from the diagonal on, less what the earlier columns of L explain.
        from_diagonal = slice(rows.start, None)
        remainder = packed[..., rows, from_diagonal]
        if added is not None:
            remainder = remainder + added[..., rows, from_diagonal]
        if rows.start > 0:
            earlier_l = packed[..., : rows.start]
            remainder = remainder - earlier_l[..., rows, :] @ earlier_l[..., from_diagonal, :].mT

        height = rows.stop - rows.start
        corner = cholesky(remainder[..., :height].mT)  # Only its upper triangle is sure to be filled.
        if corner is None:
            return False
        xp.copyto(packed[..., rows, rows], corner, where=xp.tri(height, dtype=bool))
        packed[..., rows.stop :, rows] = solve_lower(corner, remainder[..., height:]).mT
    return True
