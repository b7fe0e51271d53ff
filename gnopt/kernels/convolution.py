"""Two-dimensional convolution, without flipping the filter, and its two gradients.

x is N × C × H × W, w is K × C × R × S, and the output and dout are N × K × P × Q. Below, h = p·stride + r −
padding and v = q·stride + s − padding, and terms outside the image are dropped. An operand may be a
sparse matrix with a row for each image or filter; the shape of a sparse x or w must then be given. Its
cells that are not stored are dropped too, so an infinity or a NaN reaches only the sums that hold it.

The three functions are the three derivatives of one sum, Σ x[n, c, h, v]·w[k, c, r, s]·dout[n, k, p, q]. Each
is given the operands in two of these *roles*, and computes the third. This module checks them, and chooses:

    direct_convolution     dense operands on the CPU
    blas_convolution       the same, where the convolution is little more than one matrix product
    convolution_by_taps    the same, if they hold an infinity or a NaN
    sparse_convolution     a very sparse operand on the CPU
    cuda.direct            few channels and filters on a GPU
    cuda.images            anything else on a GPU
"""

import math
from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from gnopt.backend import Array, is_sparse, on_device
from gnopt.checks import real_array
from gnopt.errors import InputError
from gnopt.kernels import blas_convolution, convolution_by_taps, direct_convolution, sparse_convolution
from gnopt.kernels.cuda import direct as cuda_direct
from gnopt.kernels.cuda import images as cuda_images
from gnopt.kernels.sparse_convolution import DOUT, W, X
from gnopt.kernels.statistics import add_to_statistics
from gnopt.kernels.windows import (
    Window,
    floats,
    four_axes,
    require_shape,
    result_buffer,
    traceable,
    window_over,
)
from gnopt.tensors import as_array

_SPARSE_ENOUGH = 1 / 400
"""The share of stored entries below which a scalar loop over them beats the dense kernels."""

_FILTERS_PER_OUTPUT = 2
"""With more filters than this for each output, writing out the im2col matrix costs less than packing w."""

_POINTWISE_PIXELS = 128
"""BLAS packs w again for each image, which an image of fewer pixels does not repay."""

_FEW_IMAGES = 32
_LITTLE_WORK = 1 << 20
"""Within these images and multiply-adds, BLAS is done with a 1 × 1 window before the direct kernels begin."""

_FOLDING_COST = 8
"""Adding a tap's sums to the strips, on the way to dx, takes about as long as this many more filters."""

_FLIPPING_COST = 128
"""Turning w round takes about as long as this many more pixels."""

_NAMES = {X: "x", W: "w", DOUT: "dout"}

Route = Callable[[Array, Array, Window, Array], None]
"""Fills its last argument from two dense operands, which are in the order x, w, dout."""


@traceable
def conv2d(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    x_shape: Any = None,
    w_shape: Any = None,
    out: Array | None = None,
) -> Array:
    """y[n, k, p, q] = Σ x[n, c, h, v]·w[k, c, r, s]."""
    shapes, window = convolution_shapes(_shape(x, x_shape), _shape(w, w_shape), stride, padding)
    return _convolve(DOUT, {X: x, W: w}, shapes, window, out)


@traceable
def conv2d_backward_filter(
    x: Any,
    dout: Any,
    w_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    x_shape: Any = None,
    out: Array | None = None,
) -> Array:
    """dw[k, c, r, s] = Σ x[n, c, h, v]·dout[n, k, p, q]."""
    shapes, window = convolution_shapes(_shape(x, x_shape), w_shape, stride, padding)
    return _convolve(W, {X: x, DOUT: dout}, shapes, window, out)


@traceable
def conv2d_backward_data(
    w: Any,
    dout: Any,
    x_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    w_shape: Any = None,
    out: Array | None = None,
) -> Array:
    """dx[n, c, h, v] = Σ w[k, c, r, s]·dout[n, k, p, q]."""
    shapes, window = convolution_shapes(x_shape, _shape(w, w_shape), stride, padding)
    return _convolve(X, {W: w, DOUT: dout}, shapes, window, out)


def convolution_shapes(
    x_shape: Any, w_shape: Any, stride: Any, padding: Any
) -> tuple[list[tuple[int, ...]], Window]:
    """Return the shapes of x, w and dout, and the window. Shapes that do not fit together are refused."""
    x_shape = four_axes(x_shape, "x (or x_shape)")
    w_shape = four_axes(w_shape, "w (or w_shape)")
    if x_shape[1] != w_shape[1]:
        raise InputError(f"the images have {x_shape[1]} channels, but the filters have {w_shape[1]}")
    window = window_over(x_shape[2:], w_shape[2:], stride, padding)
    dout_shape = (x_shape[0], w_shape[0], *window.output)
    return [x_shape, w_shape, dout_shape], window


def _shape(operand: Any, stated_shape: Any) -> Any:
    if stated_shape is not None:
        return stated_shape
    if type(operand) is np.ndarray or is_sparse(operand):
        return operand.shape
    return np.shape(operand)


def _convolve(
    target: int, given: dict[int, Any], shapes: list[tuple[int, ...]], window: Window, out: Array | None
) -> Array:
    """Return the array in the role ``target``, from the operands that are ``given`` in the other two."""
    dense = {}
    for role, operand in given.items():
        if is_sparse(operand):
            flat_shape = (shapes[role][0], math.prod(shapes[role][1:]))
            require_shape(operand.shape, flat_shape, f"the sparse {_NAMES[role]}")
        else:
            require_shape(_shape(operand, None), shapes[role], _NAMES[role])
            dense[_NAMES[role]] = operand

    if len(dense) < len(given):
        given = {role: as_array(operand, _NAMES[role]) for role, operand in given.items()}
        sparse_role = None if on_device(*given.values()) else _role_to_keep_sparse(given)
        if sparse_role is not None:
            return _convolve_sparse(target, sparse_role, given, shapes, window, out)
        dense = {_NAMES[role]: _dense(operand, shapes[role]) for role, operand in given.items()}

    first, second = floats(**dense)
    out = result_buffer(out, shapes[target], first, second)
    add_to_statistics("dense_calls", 1)
    if first.size == 0 or second.size == 0 or out.size == 0:
        out[...] = 0
    elif not on_device(out):
        _route_on_host(target, shapes[X][0], shapes[W], window)(first, second, window, out)
        if _may_have_spread_nan(target, first, second, out):
            _route_in(convolution_by_taps, target)(first, second, window, out)
    else:
        method = _method_on_device(target, shapes[W], window, out.dtype)
        _route_in(method, target)(first, second, window.without_idle_strides(), out)
    return out


def _dense(operand: Any, shape: tuple[int, ...]) -> Any:
    if is_sparse(operand):
        return operand.toarray().reshape(shape)
    return operand


def _role_to_keep_sparse(given: dict[int, Any]) -> int | None:
    """Return the role of the operand whose stored entries are visited one by one, if there is one."""
    sparse_roles = [role for role, operand in given.items() if is_sparse(operand)]
    for role in sparse_roles:
        # Made dense, its zeros would turn the other operand's infinities and NaNs into NaNs everywhere.
        (other,) = given.keys() - {role}
        entries = given[other].tocoo().data if is_sparse(given[other]) else given[other]
        if not np.isfinite(real_array(entries, _NAMES[other])).all():
            return role
    for role in sparse_roles:
        if given[role].nnz < _SPARSE_ENOUGH * math.prod(given[role].shape):
            return role
    return None


def _convolve_sparse(
    target: int,
    sparse_role: int,
    given: dict[int, Any],
    shapes: list[tuple[int, ...]],
    window: Window,
    out: Array | None,
) -> Array:
    (dense_role,) = given.keys() - {sparse_role}
    cells = given[sparse_role].tocoo()
    dense = _dense(given[dense_role], shapes[dense_role])
    values, dense = floats(**{_NAMES[sparse_role]: cells.data, _NAMES[dense_role]: dense})
    out = result_buffer(out, shapes[target], values, dense)
    add_to_statistics("sparse_calls", 1)
    indices = np.array([cells.row, *np.unravel_index(cells.col, shapes[sparse_role][1:])], np.intp)
    sparse = sparse_convolution.SparseOperand(sparse_role, shapes[sparse_role], indices, values)
    sparse_convolution.convolve(sparse, dense, target, window, out)
    return out


@lru_cache(maxsize=256)
def _route_on_host(target: int, images: int, w_shape: tuple[int, ...], window: Window) -> Route:
    """Return the quickest way to the array in the role ``target``."""
    filters, channels = w_shape[:2]
    pixels = math.prod(window.image)
    outputs = math.prod(window.output)
    has_stride = window.stride != (1, 1)

    if window.size == window.image and window.padding == (0, 0):
        return {
            DOUT: blas_convolution.whole_image_forward,
            W: blas_convolution.whole_image_backward_filter,
            X: blas_convolution.whole_image_backward_data,
        }[target]

    is_pointwise = window.size == (1, 1) and window.padding == (0, 0) and pixels == outputs
    is_small = images <= _FEW_IMAGES and images * pixels * channels * filters <= _LITTLE_WORK
    if is_pointwise and is_small and target == W:
        return blas_convolution.pointwise_backward_filter
    if is_pointwise and (is_small or pixels >= _POINTWISE_PIXELS):
        # For a sum of one term, NumPy's own loop takes the place of BLAS, and is 3 times slower than ours.
        if target == DOUT and channels > 1:
            return blas_convolution.pointwise_forward
        if target == X and filters > 1:
            return blas_convolution.pointwise_backward_data

    if filters > _FILTERS_PER_OUTPUT * images * outputs:
        return _route_in(blas_convolution, target)

    can_flip = not has_stride and window.padding[0] < window.size[0] and window.padding[1] < window.size[1]
    # Flipped, it is dout that is unfolded, which pays only if it has few more channels than dx.
    if target == X and can_flip and filters <= 2 * channels:
        flipped_cost = (images * pixels + _FLIPPING_COST) * filters
        folded_cost = images * outputs * (filters + _FOLDING_COST)
        if flipped_cost < folded_cost:
            return direct_convolution.backward_data_by_flipping
    return _route_in(direct_convolution, target)


def _method_on_device(target: int, w_shape: tuple[int, ...], window: Window, dtype: Any) -> ModuleType:
    # The direct kernel for dx has no form for strides.
    if cuda_direct.suits(w_shape, window, dtype) and (target != X or window.stride == (1, 1)):
        return cuda_direct
    return cuda_images


def _route_in(method: ModuleType, target: int) -> Route:
    """The modules for dense operands all have the same three functions."""
    return {X: method.backward_data, W: method.backward_filter, DOUT: method.forward}[target]


def _may_have_spread_nan(target: int, first: Array, second: Array, out: Array) -> bool:
    """Return whether an infinity or a NaN may have met the zeros with which the quick routes pad.

    Only w meets those on the way to y or dx. Either the cause or the result shows it, so the smaller is read.
    """
    if target == W:
        if first.size + second.size < out.size:
            return _is_not_finite(first) or _is_not_finite(second)
        return _is_not_finite(out)
    w = second if target == DOUT else first
    return _is_not_finite(w if w.size <= out.size else out)


def _is_not_finite(array: Array) -> bool:
    finite_entries = int(np.count_nonzero(np.isfinite(array)))  # On few, ``all`` takes twice as long.
    return finite_entries < array.size
