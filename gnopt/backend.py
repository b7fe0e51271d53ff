"""The array namespace, and the few calls that differ between NumPy and CuPy.

Throughout gnopt, ``xp`` is the module that owns some arrays: NumPy on the host, or CuPy on a device (a GPU).
Algorithms call ``xp`` or the functions here, and so read the same for both. Where only a size differs, they
ask ``tuned``. Where the code must differ, as it does for compiled kernels, they ask ``is_device``.
"""

import functools
import importlib
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from gnopt.errors import DeviceError, InputError

Array: TypeAlias = NDArray[Any]
"""A NumPy array, or one that has its interface: CuPy's, or a traced one."""

Indices: TypeAlias = NDArray[np.intp]
"""Integer positions. They always live on the host."""

Sparse: TypeAlias = Any
"""A sparse matrix of SciPy's or of CuPy's, for which neither library gives a type."""

Setting = TypeVar("Setting")

_TRANSPOSED_ENTRIES = 1 << 15
"""A band of so many stays in the second-level cache while each of its columns is copied."""

_FEWEST_TRANSPOSED_ROWS = 256
"""Bands of so many rows made the copy of a wide Jacobian three times as fast."""

PANEL_ENTRIES = 1 << 22
"""The numbers that one core works on at once: 32 MB in float64, the order of a last-level cache."""

CUPY_REMEDY = "install gnopt's 'cuda12' or 'cuda13' extra, whichever matches the driver"

_DEVICE_BYTES_PER_ENTRY = 256
"""On a device, one array of a panel's float64 numbers takes 1/32 of the memory. Several are alive at once."""

_LONGEST_SHORT_SUM = 1024
"""A block of GPU threads has at most this many, so up to here one block suits one sum."""

_KEPT_ONES = 16
"""Enough for the biases of a deep convolutional network: a length for each size of image, and the batch."""

_TF32_MATH = 3
"""cuBLAS's ``CUBLAS_TF32_TENSOR_OP_MATH``, for which CuPy has no name."""

_LARGEST_STACKED_EIGH = 128
"""CuPy's method for a stack of eigenproblems suits only small matrices."""

USUAL_HOST_TYPES = frozenset({np.ndarray, bool, int, float, np.bool_, np.float32, np.float64})
"""Every traced operation asks where its operands are, and a set answers sooner than a module's name."""

_read_only_on_device: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By ``id``, the device arrays that gnopt will not change. CuPy has no flag for that."""


# Where an array is


def namespace(*arrays: Any) -> Any:
    """Return the module that owns the arrays: CuPy if any of them is on a device, and otherwise NumPy."""
    for array in arrays:
        kind = type(array)
        if kind not in USUAL_HOST_TYPES and kind.__module__.startswith("cupy"):
            return sys.modules["cupy"]
    return np


def imported_cupy() -> Any:
    """Return CuPy, which is optional, and so is imported only when a GPU is to be used."""
    try:
        return importlib.import_module("cupy")
    except ImportError:
        raise DeviceError(f"a GPU was asked for, but CuPy cannot be imported; {CUPY_REMEDY}") from None


def is_device(xp: Any) -> bool:
    """Return whether the arrays of this module are on a device."""
    return xp is not np


def on_device(*arrays: Any) -> bool:
    """Return whether any of these arrays or sparse matrices is on a device."""
    return namespace(*arrays) is not np


def tuned(xp: Any, *, host: Setting, device: Setting) -> Setting:
    """Return the setting for where the work runs. A core likes small pieces, and a device large ones."""
    return device if is_device(xp) else host


def scipy_module(name: str, *arrays: Any) -> ModuleType:
    """Return ``scipy.<name>``, or its CuPy twin, which is imported late because it needs cuBLAS."""
    package = "cupyx.scipy" if on_device(*arrays) else "scipy"
    return importlib.import_module(f"{package}.{name}")


def is_sparse(value: Any) -> bool:
    """Return whether this is a sparse matrix of SciPy's or of CuPy's."""
    return hasattr(value, "nnz") and bool(scipy_module("sparse", value).issparse(value))


def is_host_array(value: Any) -> bool:
    """Return whether this is truly a NumPy array. ``isinstance`` says so of a traced array too."""
    return issubclass(type(value), np.ndarray)


def is_number(value: Any) -> bool:
    """Return whether this is a plain scalar of Python's or of NumPy's, and neither an array nor traced."""
    return issubclass(type(value), (int, float, complex, np.generic))


# Moving arrays


def to_host(array: Any) -> Array:
    """Return an array, or anything that NumPy makes one of, as NumPy's. Only a device's is copied."""
    if on_device(array):
        return array.get()
    return np.asarray(array)


def sparse_to_host(matrix: Sparse) -> Sparse:
    """Return a sparse matrix as SciPy's. Only a device's is copied."""
    if on_device(matrix):
        return matrix.get()
    return matrix


def placed(array: Array | Sparse, xp: Any, name: str = "an array") -> Array | Sparse:
    """Return the array or sparse matrix in the namespace ``xp``. It may go to the device, but never back."""
    if namespace(array) is xp:
        return array
    if not is_device(xp):
        raise InputError(f"{name} is on the GPU, but the model is not; build the model from CuPy arrays too")
    if not scipy.sparse.issparse(array):
        return xp.asarray(array)
    if array.dtype.char not in "fd":  # CuPy's sparse matrices hold no integers.
        array = array.astype(float)
    return scipy_module("sparse", xp.empty(0)).csr_array(array)


def side_by_side(values: Sequence[Any]) -> Sequence[Any]:
    """Return the values, with their host arrays on the device if any other is there."""
    xp = namespace(*values)
    if xp is np:
        return values
    return [xp.asarray(value) if is_host_array(value) else value for value in values]


# Arrays that do not change


def read_only(array: Array) -> Array:
    """Protect an array that gnopt owns from writes. CuPy cannot, so there it is only marked as unchanging."""
    if is_host_array(array):
        array.flags.writeable = False
    elif on_device(array):
        _read_only_on_device[id(array)] = array
    return array


def is_read_only(array: Array) -> bool:
    """Return whether the array, and whatever it is a view of, will not change."""
    if on_device(array):
        return id(array) in _read_only_on_device or id(array.base) in _read_only_on_device
    owner: object = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return owner is None


# Sizes of work


@functools.cache
def device_bytes(xp: Any) -> int:
    """Return the size of the device's memory. ``gnopt.memory`` decides how much of it to use."""
    _, total = xp.cuda.Device().mem_info
    return int(total)


def panel_entries(xp: Any) -> int:
    """Return how many numbers to work on at once: what suits a core, or enough to keep a device busy."""
    if is_device(xp):
        return device_bytes(xp) // _DEVICE_BYTES_PER_ENTRY
    return PANEL_ENTRIES


def batches(count: int, most: int) -> list[slice]:
    """Return ``range(count)`` in the fewest slices of nearly equal length, none longer than ``most``."""
    most = max(most, 1)
    pieces = (count + most - 1) // most
    return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]


# Operations that each library does best in its own way


def by_columns(matrix: Array) -> Array:
    """Return a host matrix in Fortran's order, without a copy if it is so already."""
    if matrix.flags.f_contiguous:
        return matrix
    return copy_by_columns(matrix, matrix.dtype)


def copy_by_columns(matrix: Array, dtype: Any) -> Array:
    """Return a copy in Fortran's order. NumPy would read all of a tall matrix for each of its columns."""
    xp = namespace(matrix)
    cached_rows = max(_FEWEST_TRANSPOSED_ROWS, _TRANSPOSED_ENTRIES // matrix.shape[1])
    copy = xp.empty(matrix.shape, dtype, order="F")
    for rows in batches(len(matrix), tuned(xp, host=cached_rows, device=len(matrix))):
        copy[rows] = matrix[rows]
    return copy


def dots(a: Array, b: Array, axis: int) -> Array:
    """Return Σ a·b along an axis that is counted from the end, with broadcasting and without BLAS."""
    xp = namespace(a, b)
    if not is_device(xp):
        # Subscripts find the axis, since moving it would take longer than a small sum.
        later_axes = "jklmnopq"[: (-1 - axis) % max(a.ndim, b.ndim)]
        return np.einsum(f"...i{later_axes},...i{later_axes}->...{later_axes}", a, b)

    # CuPy's einsum would make each sum a matrix product.
    return sums(a * b, (axis,)).squeeze(axis)


def sums(x: Array, axes: tuple[int, ...]) -> Array:
    """Return the sums over these axes, which are kept with length 1."""
    xp = namespace(x)
    if is_device(xp) and x.dtype.char in "fd":
        # CuPy gives a whole sum all the threads, but a sum along axes only one block for each result.
        terms = math.prod(x.shape[axis] for axis in axes)
        if _LONGEST_SHORT_SUM < terms < x.size:
            return _sums_as_products(x, {axis % x.ndim for axis in axes})
    return xp.sum(x, axis=axes, keepdims=True)


def _sums_as_products(x: Array, axes: set[int]) -> Array:
    """Multiply by a vector of ones, once for each run of summed axes that are adjacent in memory."""
    xp = namespace(x)
    ones = functools.partial(_kept_ones, xp, xp.cuda.Device().id)
    long_axes = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    in_memory = sorted(long_axes, key=lambda axis: -x.strides[axis])
    result = x.transpose(*in_memory, *(axis for axis in range(x.ndim) if axis not in long_axes))

    after = 1  # The results that lie between one term of a sum and the next.
    for is_summed, run in itertools.groupby(reversed(in_memory), axes.__contains__):
        length = math.prod(x.shape[axis] for axis in run)
        if not is_summed:
            after *= length
        elif after == 1:
            result = result.reshape(-1, length) @ ones(length, x.dtype)
        elif result.size == length * after:
            result = ones(length, x.dtype) @ result.reshape(length, after)
        else:
            result = ones(length, x.dtype) @ result.reshape(-1, length, after)

    kept = [axis for axis in in_memory if axis not in axes]
    result = result.reshape([x.shape[axis] for axis in kept]).transpose(*map(kept.index, sorted(kept)))
    return result.reshape([1 if axis in axes else length for axis, length in enumerate(x.shape)])


@functools.lru_cache(_KEPT_ONES)
def _kept_ones(xp: Any, device: int, length: int, dtype: Any) -> Array:
    """Return ones on the current ``device``. Every product with K asks for the same few lengths again."""
    ones = xp.ones(length, dtype)
    xp.cuda.get_current_stream().synchronize()  # Another stream may use them next.
    return ones


@contextmanager
def tensor_cores(xp: Any, enabled: bool) -> Iterator[None]:
    """If enabled, let this thread's float32 matrix products on the device round their operands to TF32.

    That keeps 11 bits. A card without tensor cores computes in float32 as usual.
    """
    cublas = xp.cuda.cublas
    handle = xp.cuda.Device().cublas_handle
    usual_mode = cublas.getMathMode(handle)
    if enabled:
        cublas.setMathMode(handle, _TF32_MATH)
    try:
        yield
    finally:
        cublas.setMathMode(handle, usual_mode)


def keeps_layout(compute: Callable[..., Array]) -> Callable[..., Array]:
    """Let an entrywise function of transposed matrices give a transposed result. NumPy does so by itself."""

    def in_layout(*operands: Any, **params: Any) -> Array:
        if namespace(*operands) is not np and any(map(_is_transposed, operands)):
            return _swapped(compute(*map(_swapped, operands), **params))
        return compute(*operands, **params)

    return in_layout


def _is_transposed(x: Any) -> bool:
    return getattr(x, "ndim", 0) > 1 and x.strides[-1] > x.strides[-2] > 0


def _swapped(x: Any) -> Any:
    """Return x with its last two axes swapped. A vector broadcasts as a row, so it becomes a column."""
    ndim = getattr(x, "ndim", 0)
    if ndim == 0:
        return x
    if ndim == 1:
        return x[:, None]
    return x.swapaxes(-1, -2)


def cholesky(matrices: Array) -> Array | None:
    """Return the lower factor of a matrix or of each in a stack, or None if one is not positive definite."""
    xp = namespace(matrices)
    try:
        if is_device(xp):  # CuPy reports a failure only if it is asked to.
            with importlib.import_module("cupyx").errstate(linalg="raise"):
                lower = xp.linalg.cholesky(matrices)
        else:
            lower = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return None
    if not xp.isfinite(lower.diagonal(0, -2, -1)).all():
        return None
    return lower


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of a symmetric matrix, or of each in a stack."""
    xp = namespace(matrices)
    if is_device(xp) and matrices.ndim > 2 and matrices.shape[-1] > _LARGEST_STACKED_EIGH:
        values, vectors = zip(*map(xp.linalg.eigh, matrices), strict=True)
        return xp.stack(values), xp.stack(vectors)
    return tuple(xp.linalg.eigh(matrices))
