"""Pooling, and the three convolutions as one cuBLAS product with the im2col matrix of many images.

Let ``cols`` be that matrix, with a row for each (c, r, s) and a column for each (n, p, q). Give w a row for
each filter k, and likewise y and dout. Then y = w·cols, dw = dout·colsᵀ, and dx = col2im(wᵀ·dout).
"""

import math
from collections.abc import Iterator
from typing import Any

from gnopt.backend import Array, batches, namespace, panel_entries
from gnopt.kernels.cuda.launch import blocks_for, launch
from gnopt.kernels.windows import Pair, Window


def im2col(x: Array, window: Window, cols: Array) -> None:
    """Fill ``cols``, of shape (images, C·R·S, P·Q), whose first two axes may have any strides."""
    _rearrange("images.im2col", window.output, x, window, cols)


def col2im(x: Array, window: Window, cols: Array) -> None:
    """Fill x from such a matrix."""
    _rearrange("images.col2im", window.image, x, window, cols)


def find_maxima(x: Array, window: Window, outputs: Array, positions: Array | None, dx: Array | None) -> None:
    """``pooling._find_maxima`` on the device."""
    planes = math.prod(x.shape[:2])
    blocks = blocks_for(outputs.size)
    launch("images.find_maxima", blocks, x, planes, positions, outputs, dx, **window_macros(x.dtype, window))


def forward(x: Array, w: Array, window: Window, out: Array) -> None:
    for part, cols in _patch_matrices(x, window):
        y = _by_channel(out[part])
        y[...] = (_as_matrix(w) @ _as_matrix(cols)).reshape(y.shape)


def backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    dw = _as_matrix(out)
    dw[...] = 0
    for part, cols in _patch_matrices(x, window):
        dw += _as_matrix(_by_channel(dout[part])) @ _as_matrix(cols).T


def backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    for part in _parts(out, window):
        gradients = _by_channel(dout[part])
        cols = _as_matrix(w).T @ _as_matrix(gradients)
        col2im(out[part], window, cols.reshape(-1, *gradients.shape[1:]).swapaxes(0, 1))


def _patch_matrices(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Yield ranges of images, each with its patches shaped (C·R·S, images, P·Q)."""
    taps = x.shape[1] * math.prod(window.size)
    for part in _parts(x, window):
        cols = namespace(x).empty((taps, part.stop - part.start, math.prod(window.output)), x.dtype)
        im2col(x[part], window, cols.swapaxes(0, 1))
        yield part, cols


def _parts(x: Array, window: Window) -> list[slice]:
    """Return ranges of images whose patches are few enough to hold at once."""
    entries_per_image = x.shape[1] * math.prod(window.size) * math.prod(window.output)
    return batches(len(x), panel_entries(namespace(x)) // entries_per_image)


def _by_channel(images: Array) -> Array:
    """Return a view of shape (channels, images, pixels)."""
    return images.reshape(*images.shape[:2], -1).swapaxes(0, 1)


def _as_matrix(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _rearrange(kernel: str, threads_per_plane: Pair, x: Array, window: Window, cols: Array) -> None:
    images, channels = x.shape[:2]
    planes = images * channels
    image_step = cols.strides[0] // cols.itemsize
    row_step = cols.strides[1] // cols.itemsize
    blocks = blocks_for(planes * math.prod(threads_per_plane))
    launch(kernel, blocks, x, cols, planes, channels, image_step, row_step, **window_macros(x.dtype, window))


def window_macros(dtype: Any, window: Window) -> dict[str, Any]:
    """Return the macros that images.cu lists."""
    macros: dict[str, Any] = {"REAL": dtype}
    macros["HEIGHT"], macros["WIDTH"] = window.image
    macros["R"], macros["S"] = window.size
    macros["STEP_H"], macros["STEP_W"] = window.stride
    macros["PAD_H"], macros["PAD_W"] = window.padding
    macros["P"], macros["Q"] = window.output
    return macros
