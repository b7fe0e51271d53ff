"""How many launches CuPy 14 makes for a call, and whether the host then waits for the device.

A launch is a kernel, a memset or a copy, to and from the host included. The numbers follow CuPy's source.
A call of cuBLAS or cuSOLVER counts as one, though a factorisation or a triangular solve takes many.
"""

import numpy as np

_FIXED = {
    **dict.fromkeys(["empty", "empty_like", "may_share_memory"], 0),
    **dict.fromkeys(["eye", "tril", "diff"], 2),
    **dict.fromkeys(["_cholesky", "cumsum", "einsum", "norm", "pad", "array_equal", "allclose"], 3),
    **dict.fromkeys(["eigh", "svd", "qr", "inv", "det", "_solve", "sort", "argsort"], 4),
    **dict.fromkeys(["nonzero", "flatnonzero", "bincount"], 5),
}
_REDUCTIONS = {"all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "sum"}
_JOINS = {"concatenate", "hstack", "stack"}
_SIZED_BY_VALUES = {"nonzero", "flatnonzero", "bincount"}
_INDEXING = {"__getitem__", "__setitem__", "take", "at"}

ROW_MAJOR = _JOINS | _REDUCTIONS | {"__getitem__", "take", "where"}
"""CuPy gives these results in C order, where NumPy's follow the operands. Later calls may then copy."""

_ONE_BLOCK = 4096
"""CUB reduces more numbers than this in two passes."""

_MOST_SEPARATE_COPIES = 8
"""More arrays than this are joined by one kernel, which is first sent their addresses and sizes."""

_MASK_LAUNCHES = 5
"""A boolean index is scanned, and the host reads the count."""


def cost(name, arguments, result):
    """Return the launches and the waits of a call on NumPy's arrays. A method's own array comes first."""
    waits = int(name in _SIZED_BY_VALUES)
    if name in _INDEXING:
        return _indexing(name, *arguments, result=result)
    if _is_view(result, arguments) or getattr(result, "size", 1) == 0:
        return 0, waits
    return _launches(name, arguments, result), waits


def _launches(name, arguments, result):
    if name in _JOINS:
        count = sum(array.size > 0 for array in arguments[0])
        return count if count <= _MOST_SEPARATE_COPIES else 4
    if name in _REDUCTIONS:
        return 1 + (np.size(result) == 1 and arguments[0].size > _ONE_BLOCK)
    if name in ("matmul", "dot"):
        return _product(*arguments[:2], result)
    if name == "_solve_triangular":  # It copies b, and a matrix that is not column-major.
        return 2 + (not arguments[0].flags.f_contiguous)
    return _FIXED.get(name, 1)


def _is_view(result, arguments):
    source = arguments[0] if arguments else None
    if isinstance(result, list) and result:
        result = result[0]
    are_arrays = isinstance(result, np.ndarray) and isinstance(source, np.ndarray)
    is_written_to = any(result is argument for argument in arguments[1:])
    return are_arrays and not is_written_to and np.may_share_memory(result, source)


def _product(a, b, result):
    if a.ndim <= 2 and b.ndim <= 2:
        if np.size(result) == 1:  # A multiplication and a sum.
            return 2 + (a.size > _ONE_BLOCK)
        return 1 + sum(not x.flags.forc or x.dtype != result.dtype for x in (a, b))
    copies = sum(not x.flags.c_contiguous or x.dtype != result.dtype for x in (a, b))
    # To broadcast, CuPy makes an array of addresses for each operand and for the result.
    is_broadcast = np.prod(a.shape[:-2]) != np.prod(b.shape[:-2])
    return 1 + copies + 3 * is_broadcast


def _indexing(name, array, index, *values, result):
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [np.asarray(part) for part in parts if isinstance(part, np.ndarray | list)]
    if not arrays:
        if name == "__setitem__":
            return int(_needs_copy(np.asarray(array[index]), *values)), 0
        return int(name != "__getitem__"), 0
    masks = sum(part.dtype == bool for part in arrays)
    # Several indices are first added up, one by one, into a flat index that starts as zeros.
    flattening = len(arrays) + 1 if len(arrays) > 1 else 0
    return 1 + flattening + _MASK_LAUNCHES * masks, masks


def _needs_copy(target, value):
    """``x[a:b] += y`` ends by assigning a view to itself, which CuPy skips."""
    is_itself = isinstance(value, np.ndarray) and value.__array_interface__ == target.__array_interface__
    return target.size > 0 and not is_itself


def host_arrays(value):
    """Return how many arrays or lists in an index must be sent to the device first."""
    if isinstance(value, tuple):
        return sum(map(host_arrays, value))
    return int(isinstance(value, np.ndarray | list))
