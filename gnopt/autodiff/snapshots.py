"""Keeping an array as it is now, though a user's function may write to it later."""

import numpy as np

from gnopt.backend import Array, is_read_only, namespace, read_only, side_by_side

_SHORT_BYTES = 1 << 14
"""Up to this size, two arrays are compared sooner as copies of their bytes than by a ufunc."""


def snapshot(array: Array) -> Array:
    """Return the array itself if nothing can write to it, and otherwise a read-only copy."""
    if is_read_only(array):
        return array
    return read_only(namespace(array).array(array))


def same_values(kept: Array, array: Array) -> bool:
    """Return whether an array still holds what was kept of it. On the host, NaN is the same as NaN."""
    if kept is array:
        return True
    if kept.dtype != array.dtype or kept.shape != array.shape:
        return False
    if type(array) is np.ndarray and array.nbytes <= _SHORT_BYTES:
        return bool(kept.tobytes() == array.tobytes())
    if type(array) is np.ndarray and array.dtype == np.float64:
        return bool((kept.view(np.int64) == array.view(np.int64)).all())
    return bool(np.array_equal(*side_by_side([kept, array])))
