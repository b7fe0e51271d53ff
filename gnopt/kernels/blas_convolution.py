"""The convolutions that are quickest as plain matrix products, which BLAS computes.

whole_image_…   The window is the image, so this is a dense layer.
pointwise_…     The window is 1 × 1, so each image is its own im2col matrix.
the others      With few outputs and many filters, the im2col matrix is small beside w, and is written out.
"""

import math
from typing import Any

import numpy as np

from gnopt.backend import Array, batches
from gnopt.kernels.convolution_plan import useful_threads
from gnopt.kernels.patches import col2im, patches
from gnopt.kernels.statistics import timed
from gnopt.kernels.windows import Window
from gnopt.threads import threaded_map, threaded_sum

_EVEN_SHARE = 4
"""With this many whole images for each thread, one more or less matters little."""


def whole_image_forward(x: Array, w: Array, window: Window, out: Array) -> None:
    _multiply(_rows(x), _rows(w).T, _rows(out))


def whole_image_backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    _multiply(_rows(dout).T, _rows(x), _rows(out))


def whole_image_backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    _multiply(_rows(dout), _rows(w), _rows(out))


def _rows(array: Array) -> Array:
    return array.reshape(len(array), -1)


@np.errstate(invalid="ignore", over="ignore")
def _multiply(left: Array, right: Array, out: Array) -> None:
    # Unlike matmul, dot calls BLAS for a sum of one term too, as in the gradient of a global mean.
    parts = _cut(len(left), useful_threads(len(left) * right.size, out.dtype))
    threaded_map(lambda part: timed("product", np.dot, left[part], right, out[part]), parts)


def pointwise_forward(x: Array, w: Array, window: Window, out: Array) -> None:
    _mix_channels(w[:, :, 0, 0], x, out)


def pointwise_backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    _mix_channels(w[:, :, 0, 0].T, dout, out)


@np.errstate(invalid="ignore", over="ignore")
def pointwise_backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    """For few images, since it holds a term of dw for each."""
    terms = timed("product", np.matmul, _by_pixel(dout), _by_pixel(x).mT)
    np.add.reduce(terms, out=_rows(out))


def _by_pixel(images: Array) -> Array:
    return images.reshape(len(images), images.shape[1], -1)


@np.errstate(invalid="ignore", over="ignore")
def _mix_channels(matrix: Array, images: Array, out: Array) -> None:
    """out[n] = matrix @ images[n], with a column for each pixel."""
    images = _by_pixel(images)
    out = _by_pixel(out)
    threads = useful_threads(len(matrix) * images.size, out.dtype, copies=images.size + out.size)
    if threads == 1:
        timed("product", np.matmul, matrix, images, out)
        return
    parts: list[tuple[Any, ...]]
    if len(images) >= _EVEN_SHARE * threads:
        parts = [(part,) for part in _cut(len(images), threads)]
    else:
        parts = [(..., part) for part in _cut(images.shape[2], threads)]
    threaded_map(lambda part: timed("product", np.matmul, matrix, images[part], out[part]), parts)


@np.errstate(invalid="ignore", over="ignore")
def forward(x: Array, w: Array, window: Window, out: Array) -> None:
    def term(channels: slice) -> Array:
        cols = timed("im2col", _im2col, x[:, channels], window)
        return timed("product", np.matmul, _rows(w[:, channels]), cols)

    by_filter = out.swapaxes(0, 1)
    zero = np.zeros((len(w), by_filter[0].size), out.dtype)
    by_filter[...] = threaded_sum(term, _channel_parts(w, out), zero).reshape(by_filter.shape)


@np.errstate(invalid="ignore", over="ignore")
def backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    by_filter = _rows(dout.swapaxes(0, 1))

    def work(channels: slice) -> None:
        cols = timed("im2col", _im2col, x[:, channels], window)
        timed("product", np.matmul, by_filter, cols.T, _rows(out[:, channels]))

    threaded_map(work, _channel_parts(out, dout))


@np.errstate(invalid="ignore", over="ignore")
def backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    by_filter = _rows(dout.swapaxes(0, 1))

    def work(channels: slice) -> None:
        cols = timed("product", np.matmul, _rows(w[:, channels]).T, by_filter)
        by_image = cols.reshape(len(cols), len(dout), -1).swapaxes(0, 1)
        dx = out[:, channels]
        dx[...] = timed("im2col", col2im, by_image, dx.shape, window.size, window.stride, window.padding)

    threaded_map(work, _channel_parts(w, dout))


def _im2col(x: Array, window: Window) -> Array:
    """Return one matrix for all the images, (C·R·S) × (N·P·Q)."""
    by_tap = patches(x, window).transpose(1, 2, 3, 0, 4, 5)
    return by_tap.reshape(math.prod(by_tap.shape[:3]), -1)


def _channel_parts(w: Array, dout: Array) -> list[slice]:
    return _cut(w.shape[1], useful_threads(w[0].size * dout.size, w.dtype))


def _cut(count: int, threads: int) -> list[slice]:
    return batches(count, -(-count // threads))
