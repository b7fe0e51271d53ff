"""LAPACK's Cholesky factorisations, called so that SciPy's threads do not fight NumPy's."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from scipy.linalg import blas, lapack

from gnopt.backend import Array
from gnopt.threads import serial_blas

_LARGEST_SERIAL_ORDER = 2000
"""NumPy's threads spin for a while after a product. Up to this order, one of SciPy's is faster than two."""


def damped_factor(gram: Array, damping: float) -> Array | None:
    """Return an array whose lower triangle is the factor of gram + λI, or None if rounding leaves none."""
    # It is symmetric, so the transpose only gives it LAPACK's layout.
    damped = gram.T.copy(order="F")
    damped[np.diag_indices_from(damped)] += damping
    with _suitable_threads(len(damped)):
        factor, has_failed = lapack.dpotrf(damped, lower=True, overwrite_a=True, clean=False)
    return None if has_failed else factor


def pivoted_factor(gram: Array, least_pivot: float) -> tuple[Array, Array]:
    """Return the rows whose pivots exceed this, in order, and the factor of their block, as above."""
    with _suitable_threads(len(gram)):
        factor, order, rank, _ = lapack.dpstrf(gram.T, tol=least_pivot, lower=True)
    return order[:rank] - 1, factor[:rank, :rank]


def solved(factor: Array, vector: Array) -> Array:
    """Return (LLᵀ)⁻¹·vector. Unlike ``dpotrs``, these two calls wake no threads."""
    return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=True), lower=True, trans=1)


def _suitable_threads(order: int) -> AbstractContextManager[object]:
    return serial_blas() if order <= _LARGEST_SERIAL_ORDER else nullcontext()
