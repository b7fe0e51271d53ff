"""The product of two matrices, by BLAS unless a kernel is faster: for a short side, or for many zeros."""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels import skipping, thin
from gnopt.threads import on_one_thread

_FEWEST_MULTIPLY_ADDS = 1 << 20
"""A smaller product has too little to gain for a kernel to be loaded or compiled."""

_WORTH_SKIPPING = 0.9
"""Zeros are skipped if that should take at most this share of the time, since the estimate is rough."""


def product(a: Array, b: Array) -> Array:
    """Return ``a @ b`` for two matrices."""
    if not _suits_a_kernel(a, b):
        return a @ b
    result = _without_zeros(a, b)
    if result is None:
        result = thin.product(a, b)
    return result


def _suits_a_kernel(a: Array, b: Array) -> bool:
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        return False
    if a.size * b.shape[1] < _FEWEST_MULTIPLY_ADDS or a.shape[1] != len(b):
        return False
    if a.dtype != b.dtype or a.dtype.char not in "fd" or not a.dtype.isnative:
        return False
    # Outside gnopt's own threads, BLAS does better by using every core.
    return on_one_thread()


def _without_zeros(a: Array, b: Array) -> Array | None:
    """Return a·b by skipping the zeros of a, or those of b as in (bᵀ·aᵀ)ᵀ; or None if neither pays."""
    if not (a.flags.forc and b.flags.forc):
        return None
    cost_in_a = _cost_of_skipping(a, b.shape[1])
    cost_in_b = _cost_of_skipping(b.T, len(a))
    if min(cost_in_a, cost_in_b) > _WORTH_SKIPPING:
        return None
    out = np.empty((len(a), b.shape[1]), a.dtype)
    operands = (out, a, b) if cost_in_a < cost_in_b else (out.T, b.T, a.T)
    return out if skipping.write_product(*operands) else None


def _cost_of_skipping(S: Array, width: int) -> float:
    """Return the time to multiply S by a matrix of this width without its zeros, over BLAS's time."""
    if not skipping.could_pay(*S.shape, width, S.itemsize):
        return np.inf
    return skipping.relative_cost(*S.shape, width, S.itemsize, skipping.density_of(S))
