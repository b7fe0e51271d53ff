"""The product of two matrices, by BLAS unless a kernel is faster: for a short side, or for many zeros."""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels import skipping, thin
from gnopt.threads import on_one_thread

_FEWEST_MULTIPLY_ADDS = 1 << 20
"""A smaller product has too little to gain for a kernel to be loaded or compiled."""

_WORTH_SKIPPING = 0.9
"""Zeros are skipped if that should take at most this share of the time, since the estimate is rough."""


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return ``a @ b`` for two matrices, in ``out`` if that is given."""
    if not _suits_a_kernel(a, b):
        return a @ b if out is None else np.matmul(a, b, out=out)
    shape = (len(a), b.shape[1])
    if out is None:
        out = np.empty(shape, a.dtype)
    can_take_a_kernel = out.shape == shape and out.dtype == a.dtype and out.flags.c_contiguous
    if can_take_a_kernel and (_write_without_zeros(out, a, b) or thin.write_product(out, a, b)):
        return out
    return np.matmul(a, b, out=out)


def stacked_product(a: Array, b: Array) -> Array:
    """Return ``a @ b`` for a stack of matrices and a matrix, in either order, or for two stacks alike."""
    count = len(a) if a.ndim == 3 else len(b)
    lefts = a if a.ndim == 3 else [a] * count
    rights = b if b.ndim == 3 else [b] * count
    if count == 0 or not _suits_a_kernel(lefts[0], rights[0]):
        return a @ b
    out = np.empty((count, a.shape[-2], b.shape[-1]), a.dtype)
    for left, right, result in zip(lefts, rights, out, strict=True):
        product(left, right, result)
    return out


def _suits_a_kernel(a: Array, b: Array) -> bool:
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        return False
    if a.size * b.shape[1] < _FEWEST_MULTIPLY_ADDS or a.shape[1] != len(b):
        return False
    if a.dtype != b.dtype or a.dtype.char not in "fd" or not a.dtype.isnative:
        return False
    # Outside gnopt's own threads, BLAS does better by using every core.
    return on_one_thread()


def _write_without_zeros(out: Array, a: Array, b: Array) -> bool:
    """Set out = a·b if it pays to skip the zeros of a, or those of b as in (bᵀ·aᵀ)ᵀ, and return whether."""
    if not (a.flags.forc and b.flags.forc):
        return False
    cost_in_a = _cost_of_skipping(a, b.shape[1])
    cost_in_b = _cost_of_skipping(b.T, len(a))
    if min(cost_in_a, cost_in_b) > _WORTH_SKIPPING:
        return False
    if cost_in_a < cost_in_b:
        return skipping.write_product(out, a, b)
    return skipping.write_product(out.T, b.T, a.T)


def _cost_of_skipping(S: Array, width: int) -> float:
    """Return the time to multiply S by a matrix of this width without its zeros, over BLAS's time."""
    height, depth = S.shape
    if not skipping.could_pay(height, depth, width, S.itemsize):
        return np.inf
    return skipping.relative_cost(height, depth, width, S.itemsize, skipping.density_of(S))
