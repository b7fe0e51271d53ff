"""The im2col matrix of a batch of images, which has a column for each patch that the window covers."""

import math
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace, on_device
from gnopt.kernels.compiling import kernel, subroutine
from gnopt.kernels.cuda import images as cuda
from gnopt.kernels.windows import (
    Pair,
    Pairs,
    Window,
    floats,
    for_each_plane,
    four_axes,
    require_shape,
    result_buffer,
    window_over,
)


def im2col(x: Any, window: Any, stride: Any = 1, padding: Any = 0, *, out: Array | None = None) -> Array:
    """cols[n, (c, r, s), (p, q)] = x[n, c, p·stride + r − padding, q·stride + s − padding], or 0 outside."""
    (x,) = floats(x=x)
    shape = four_axes(x.shape, "x")
    geometry = window_over(shape[2:], window, stride, padding)
    out = result_buffer(out, _matrix_shape(shape, geometry), x)
    if on_device(x):
        cuda.im2col(x, geometry, out)
    else:
        for_each_plane(_unfold, shape[0] * shape[1], geometry, x, out)
    return out


def col2im(
    cols: Any, x_shape: Any, window: Any, stride: Any = 1, padding: Any = 0, *, out: Array | None = None
) -> Array:
    """The transpose of ``im2col``: each pixel gets the sum of its copies in ``cols``."""
    (cols,) = floats(cols=cols)
    shape = four_axes(x_shape, "x_shape")
    geometry = window_over(shape[2:], window, stride, padding)
    require_shape(cols.shape, _matrix_shape(shape, geometry), "cols")
    out = result_buffer(out, shape, cols)
    if on_device(cols):
        cuda.col2im(out, geometry, cols)
    else:
        for_each_plane(_fold, shape[0] * shape[1], geometry, cols, out)
    return out


def patches(x: Array, window: Window) -> Array:
    """Return the patches as a view of the padded images, shaped (N, C, R, S, P, Q)."""
    xp = namespace(x)
    top, left = window.padding
    if top or left:
        x = xp.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
    at_every_pixel = xp.lib.stride_tricks.sliding_window_view(x, window.size, (2, 3), writeable=False)
    at_outputs = at_every_pixel[:, :, :: window.stride[0], :: window.stride[1]]
    return at_outputs.transpose(0, 1, 4, 5, 2, 3)


def _matrix_shape(x_shape: tuple[int, ...], window: Window) -> tuple[int, int, int]:
    images, channels = x_shape[:2]
    return images, channels * math.prod(window.size), math.prod(window.output)


@kernel(_nrt=False)
def _unfold(first: int, stop: int, window: Pairs, x: Array, cols: Array) -> None:
    """``im2col`` for a range of planes, with flat arrays. Unsigned indices need no test of sign."""
    (height, width), (tall, wide), (down, across), (above, left), (rows, columns) = window
    for plane in range(first, stop):
        for r in range(tall):
            p_start, p_stop = _inside(r - above, down, height, rows)
            for s in range(wide):
                q_start, q_stop = _inside(s - left, across, width, columns)
                entry = ((plane * tall + r) * wide + s) * rows * columns
                if (p_stop - p_start) * (q_stop - q_start) < rows * columns:
                    for output in range(rows * columns):
                        cols[np.uint64(entry + output)] = 0
                for p in range(p_start, p_stop):
                    pixel = (plane * height + p * down + r - above) * width + s - left
                    for q in range(q_start, q_stop):
                        cols[np.uint64(entry + p * columns + q)] = x[np.uint64(pixel + q * across)]


@kernel(_nrt=False)
def _fold(first: int, stop: int, window: Pairs, cols: Array, x: Array) -> None:
    """``col2im`` for a range of planes, with flat arrays."""
    (height, width), (tall, wide), (down, across), (above, left), (rows, columns) = window
    for plane in range(first, stop):
        for pixel in range(plane * height * width, (plane + 1) * height * width):
            x[np.uint64(pixel)] = 0
        for r in range(tall):
            p_start, p_stop = _inside(r - above, down, height, rows)
            for s in range(wide):
                q_start, q_stop = _inside(s - left, across, width, columns)
                entry = ((plane * tall + r) * wide + s) * rows * columns
                for p in range(p_start, p_stop):
                    pixel = (plane * height + p * down + r - above) * width + s - left
                    for q in range(q_start, q_stop):
                        x[np.uint64(pixel + q * across)] += cols[np.uint64(entry + p * columns + q)]


@subroutine()
def _inside(offset: int, stride: int, length: int, outputs: int) -> Pair:
    """Return the range of the outputs q for which q·stride + offset is a pixel, and not padding."""
    start = max(-(offset // stride), 0)
    stop = min((length - 1 - offset) // stride + 1, outputs)
    return start, max(stop, start)
