"""Maximum and average pooling of N × C × H × W images, with gradients. The default stride is the window."""

import math
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace, on_device
from gnopt.errors import InputError
from gnopt.kernels import averaging
from gnopt.kernels.compiling import kernel, subroutine
from gnopt.kernels.convolution import conv2d, conv2d_backward_data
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
    traceable,
    window_over,
)


@traceable
def max_pool(x: Any, window: Any, stride: Any = None, padding: Any = 0, *, out: Array | None = None) -> Array:
    """The largest pixel in each window. Padding never wins, and NaN always does."""
    (x,) = floats(x=x)
    shape, geometry = pooled(x.shape, window, stride, padding)
    out = result_buffer(out, shape, x)
    _find_maxima(x, geometry, out)
    return out


@traceable
def max_pool_backward(
    x: Any, dout: Any, window: Any, stride: Any = None, padding: Any = 0, *, out: Array | None = None
) -> Array:
    """dout goes to each window's first maximum in row-major order. Overlapping windows add."""
    x, dout = floats(x=x, dout=dout)
    shape, geometry = pooled(x.shape, window, stride, padding)
    require_shape(dout.shape, shape, "dout")
    out = result_buffer(out, x.shape, x, dout)
    out[...] = 0
    _find_maxima(x, geometry, dout, dx=out)
    return out


def max_pool_positions(x: Array, window: Any, stride: Any, padding: Any) -> Array:
    """Return a vector that says where in the flattened x each window has its first maximum."""
    (x,) = floats(x=x)
    shape, geometry = pooled(x.shape, window, stride, padding)
    xp = namespace(x)
    positions = xp.empty(math.prod(shape), np.intp)
    _find_maxima(x, geometry, xp.empty(shape, x.dtype), positions=positions)
    return positions


@traceable
def avg_pool(x: Any, window: Any, stride: Any = None, padding: Any = 0, *, out: Array | None = None) -> Array:
    """The mean of each window. Padding counts as zeros, as in PyTorch."""
    (x,) = floats(x=x)
    shape, geometry = pooled(x.shape, window, stride, padding)
    out = result_buffer(out, shape, x)
    if on_device(x):
        box = box_filter(geometry, x.dtype)
        conv2d(as_planes(x), box, geometry.stride, geometry.padding, out=as_planes(out))
    else:
        for_each_plane(averaging.take_means, shape[0] * shape[1], geometry, x, out)
    return out


@traceable
def avg_pool_backward(
    dout: Any, x_shape: Any, window: Any, stride: Any = None, padding: Any = 0, *, out: Array | None = None
) -> Array:
    """Each entry of dout is shared equally over its window."""
    (dout,) = floats(dout=dout)
    shape, geometry = pooled(x_shape, window, stride, padding)
    require_shape(dout.shape, shape, "dout")
    out = result_buffer(out, tuple(x_shape), dout)
    if on_device(dout):
        box = box_filter(geometry, dout.dtype)
        dx = as_planes(out)
        conv2d_backward_data(box, as_planes(dout), dx.shape, geometry.stride, geometry.padding, out=dx)
    else:
        for_each_plane(averaging.share_out, shape[0] * shape[1], geometry, dout, out)
    return out


def pooled(x_shape: Any, window: Any, stride: Any, padding: Any) -> tuple[tuple[int, ...], Window]:
    """Return the shape of the pooled images, and the window."""
    images, channels, height, width = four_axes(x_shape, "x")
    if stride is None:
        stride = window
    geometry = window_over((height, width), window, stride, padding)
    padding_fills_a_window = (
        geometry.padding[0] >= geometry.size[0] or geometry.padding[1] >= geometry.size[1]
    )
    if height == 0 or width == 0 or padding_fills_a_window:
        raise InputError(f"with padding {geometry.padding}, a window of {geometry.size} would hold no pixel")
    return (images, channels, *geometry.output), geometry


def box_filter(window: Window, dtype: Any) -> Array:
    """Return the filter with which a convolution of one channel is the mean of each window."""
    return np.full((1, 1, *window.size), 1 / math.prod(window.size), dtype)


def as_planes(images: Array) -> Array:
    """Return a view in which each channel is an image of its own."""
    return images.reshape(math.prod(images.shape[:2]), 1, *images.shape[2:])


def _find_maxima(
    x: Array, window: Window, outputs: Array, positions: Array | None = None, dx: Array | None = None
) -> None:
    """Write each window's maximum to ``outputs``, and its place in the flattened x to ``positions``.

    If there is a ``dx``, then ``outputs`` is read instead: each entry is added to dx at its window's maximum.
    """
    if on_device(x):
        cuda.find_maxima(x, window, outputs, positions, dx)
    else:
        for_each_plane(_scan_windows, x.shape[0] * x.shape[1], window, x, outputs, positions, dx)


@kernel()
def _scan_windows(
    first: int, stop: int, window: Pairs, x: Array, outputs: Array, positions: Array | None, dx: Array | None
) -> None:
    """``_find_maxima`` for a range of planes, with flat arrays."""
    (height, width), (tall, wide), (down, across), padding, (rows, cols) = window
    for plane in range(first, stop):
        for p in range(rows):
            top = p * down - padding[0]
            bottom = min(top + tall, height)
            for q in range(cols):
                left = q * across - padding[1]
                right = min(left + wide, width)
                corner = (plane * height + max(top, 0)) * width + max(left, 0)
                size = (bottom - max(top, 0), right - max(left, 0))
                largest = _largest(x, corner, size, width)
                output = (plane * rows + p) * cols + q
                if dx is not None:
                    dx[_first_place(largest, x, corner, size, width)] += outputs[output]
                else:
                    outputs[output] = largest
                if positions is not None:
                    positions[output] = _first_place(largest, x, corner, size, width)


@subroutine(forceinline=True)
def _largest(x: Array, corner: int, size: Pair, width: int) -> float:
    """Return the largest pixel of a window, or NaN if it has one. Unsigned indices need no test of sign."""
    largest = x[np.uint64(corner)]
    for r in range(size[0]):
        for s in range(size[1]):
            pixel = x[np.uint64(corner + r * width + s)]
            wins = (pixel > largest) | (pixel != pixel)
            largest = pixel if wins else largest
    return largest


@subroutine(forceinline=True)
def _first_place(largest: float, x: Array, corner: int, size: Pair, width: int) -> int:
    """Return where a window first holds its largest pixel.

    This counts the steps to it. To stop there would take a branch, which the processor cannot predict.
    """
    place = corner
    is_before = True
    for r in range(size[0]):
        for s in range(size[1]):
            pixel = x[np.uint64(corner + r * width + s)]
            is_before &= (pixel != largest) & (pixel == pixel)
            place += is_before
        place += is_before * (width - size[1])
    return place
