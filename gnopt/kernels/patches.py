"""The im2col matrix of a batch of images, and its transpose."""

from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.kernels.cuda import images as cuda
from gnopt.kernels.windows import Window, floats, four_axes, require_shape, result_buffer, window_over


def im2col(x: Any, window: Any, stride: Any = 1, padding: Any = 0, *, out: Array = None) -> Array:
    """cols[n, (c, r, s), (p, q)] = x[n, c, p·stride + r − padding, q·stride + s − padding], or 0 outside."""
    (x,) = floats(x=x)
    images, channels, *size = four_axes(x.shape, "x")
    geometry = window_over(size, window, stride, padding)
    out = result_buffer(out, _matrix_shape(images, channels, geometry), x)
    if namespace(x) is np:
        out.reshape(images, channels, *geometry.size, *geometry.output)[...] = patches(x, geometry)
    else:
        cuda.im2col(x, geometry, out)
    return out


def col2im(
    cols: Any, x_shape: Any, window: Any, stride: Any = 1, padding: Any = 0, *, out: Array = None
) -> Array:
    """The transpose of ``im2col``: each pixel gets the sum of its copies in ``cols``."""
    (cols,), shape = floats(cols=cols), four_axes(x_shape, "x_shape")
    geometry = window_over(shape[2:], window, stride, padding)
    require_shape(cols.shape, _matrix_shape(*shape[:2], geometry), "cols")
    out, (top, left) = result_buffer(out, shape, cols), geometry.padding
    if namespace(cols) is not np:
        cuda.col2im(out, geometry, cols)
        return out
    padded = np.zeros((*shape[:2], shape[2] + 2 * top, shape[3] + 2 * left), cols.dtype)
    taps = _windows(padded, geometry, writeable=True)
    for r, s in np.ndindex(geometry.size):
        taps[:, :, r, s] += cols.reshape(taps.shape)[:, :, r, s]
    out[...] = padded[:, :, top : top + shape[2], left : left + shape[3]]
    return out


def patches(x: Array, window: Window) -> Array:
    """A view of the padded images, shaped (N, C, R, S, P, Q)."""
    margins = [(0, 0), (0, 0), *((pad, pad) for pad in window.padding)]
    return _windows(namespace(x).pad(x, margins) if any(window.padding) else x, window)


def _windows(padded: Array, window: Window, writeable: bool = False) -> Array:
    tricks = namespace(padded).lib.stride_tricks
    views = tricks.sliding_window_view(padded, window.size, (2, 3), writeable=writeable)
    return views[:, :, :: window.stride[0], :: window.stride[1]].transpose(0, 1, 4, 5, 2, 3)


def _matrix_shape(images: int, channels: int, window: Window) -> tuple[int, int, int]:
    return images, channels * window.size[0] * window.size[1], window.output[0] * window.output[1]
