"""Two-dimensional convolution, without flipping the filter, and its two gradients.

x is N × C × H × W, w is K × C × R × S, and the output and dout are N × K × P × Q. Below, h = p·stride + r −
padding and v = q·stride + s − padding, and terms outside the image are dropped. An operand may be a
sparse matrix with a row for each image or filter; the shape of a sparse x or w must then be given.
"""

import math
from typing import Any

import numpy as np

from gnopt.backend import Array, is_sparse, namespace
from gnopt.errors import InputError
from gnopt.kernels import direct_convolution
from gnopt.kernels.cuda import images as cuda
from gnopt.kernels.sparse_convolution import DOUT, W, X, accumulate
from gnopt.kernels.statistics import note, timed
from gnopt.kernels.windows import (
    Window,
    floats,
    four_axes,
    require_shape,
    result_buffer,
    traceable,
    window_over,
)

_SPARSE_ENOUGH = 1 / 400
"""The share of stored entries below which a scalar loop over them beats the dense kernels."""

_NAMES = ("x", "w", "dout")


@traceable
def conv2d(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    x_shape: Any = None,
    w_shape: Any = None,
    out: Array = None,
) -> Array:
    """y[n, k, p, q] = Σ x[n, c, h, v]·w[k, c, r, s]."""
    return _convolve(DOUT, {X: x, W: w}, _shape(x, x_shape), _shape(w, w_shape), stride, padding, out)


@traceable
def conv2d_backward_filter(
    x: Any,
    dout: Any,
    w_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    x_shape: Any = None,
    out: Array = None,
) -> Array:
    """dw[k, c, r, s] = Σ x[n, c, h, v]·dout[n, k, p, q]."""
    return _convolve(W, {X: x, DOUT: dout}, _shape(x, x_shape), w_shape, stride, padding, out)


@traceable
def conv2d_backward_data(
    w: Any,
    dout: Any,
    x_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    w_shape: Any = None,
    out: Array = None,
) -> Array:
    """dx[n, c, h, v] = Σ w[k, c, r, s]·dout[n, k, p, q]."""
    return _convolve(X, {W: w, DOUT: dout}, x_shape, _shape(w, w_shape), stride, padding, out)


def convolution_shapes(
    x_shape: Any, w_shape: Any, stride: Any, padding: Any
) -> tuple[list[tuple[int, ...]], Window]:
    """The shapes of x, w and dout, and the window, if they fit together."""
    x, w = four_axes(x_shape, "x (or x_shape)"), four_axes(w_shape, "w (or w_shape)")
    if x[1] != w[1]:
        raise InputError(f"the images have {x[1]} channels, but the filters have {w[1]}")
    window = window_over(x[2:], w[2:], stride, padding)
    return [x, w, (x[0], w[0], *window.output)], window


def _shape(operand: Any, given: Any) -> Any:
    return given if given is not None else operand.shape if is_sparse(operand) else np.shape(operand)


def _convolve(
    target: int, given: dict[int, Any], x_shape: Any, w_shape: Any, stride: Any, padding: Any, out: Array
) -> Array:
    shapes, window = convolution_shapes(x_shape, w_shape, stride, padding)
    sparse, places, xp = None, None, namespace(*given.values())
    for role, operand in given.items():
        if not is_sparse(operand):
            require_shape(np.shape(operand), shapes[role], _NAMES[role])
            continue
        require_shape(
            operand.shape, (shapes[role][0], math.prod(shapes[role][1:])), f"the sparse {_NAMES[role]}"
        )
        if xp is np and sparse is None and operand.nnz < _SPARSE_ENOUGH * math.prod(shapes[role]):
            sparse, entries = role, operand.tocoo()
            places = np.array([entries.row, *np.unravel_index(entries.col, shapes[role][1:])], np.intp)
        given[role] = entries.data if sparse == role else operand.toarray().reshape(shapes[role])
    operands = dict(zip(given, floats(**{_NAMES[role]: value for role, value in given.items()}), strict=True))
    first, second = operands.values()
    out = result_buffer(out, shapes[target], first, second)
    note("dense_calls" if sparse is None else "sparse_calls")
    if sparse is None and first.size and second.size and out.size:
        dense = direct_convolution if xp is np else cuda
        kernels = dense.backward_data, dense.backward_filter, dense.forward
        # With one output along an axis, its stride means nothing, and its phases would only take memory.
        down, across = (
            step if count > 1 else 1 for step, count in zip(window.stride, window.output, strict=True)
        )
        return kernels[target](first, second, window._replace(stride=(down, across)), out)
    out[...] = 0
    if sparse is not None:
        hollow = np.lib.stride_tricks.as_strided(np.zeros(1, out.dtype), shapes[sparse], (0,) * 4)
        arrays = operands | {sparse: hollow, target: out}
        timed(
            "product",
            accumulate,
            *(arrays[role] for role in (X, W, DOUT)),
            sparse,
            target,
            places,
            operands[sparse],
            window.stride,
            window.padding,
        )
    return out
