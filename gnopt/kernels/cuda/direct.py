"""The three convolutions by the kernels of direct.cu, for layers with few channels or filters.

The im2col matrix is R·S times the size of the images. With few filters, writing and reading it takes far
longer than the arithmetic, and the product with it is too thin for cuBLAS. These kernels never form it.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.kernels.cuda.images import window_macros
from gnopt.kernels.cuda.launch import THREADS, WARP, Kernel, blocks_for, compiled, device_attribute
from gnopt.kernels.windows import Window

_SPANS = (5, 4)
"""The lengths of a strip to choose from. Longer ones reuse more pixels, but leave fewer threads."""

_SUM_BYTES = 400
"""A thread's sums take about 100 of its 255 registers. The pixels and the addresses need the rest."""

_LARGEST_GROUP = 16
_SHARED_BYTES = 48 * 1024
"""Every card gives a block this much shared memory, which must hold the weights of a group of filters."""

_MOST_TAPS = 49
"""The loops over a window are unrolled, and its sums lie in registers. Up to 7 × 7, they fit."""

_MOST_FILTERS = {np.dtype(np.float32): 64, np.dtype(np.float64): 32}
"""Each entry of the im2col matrix serves one multiply-add for each filter. Up to here, moving it to memory
and back takes longer than those do, as measured on an H200."""

_BLOCKS_PER_PROCESSOR = 2
"""The filters' gradient splits the images until each multiprocessor has this many blocks."""

_KEPT_PLANS = 256
"""Choosing a kernel takes the host longer than a small one runs, and a network repeats the same few."""


def suits(w_shape: tuple[int, ...], window: Window, dtype: Any) -> bool:
    """Return whether these kernels should beat a product with the im2col matrix."""
    filters, channels = w_shape[:2]
    if window.stride[0] > window.size[0]:  # A strip would cover rows that no window does.
        return False
    # With one tap, the im2col matrix is no larger than the images.
    return 1 < math.prod(window.size) <= _MOST_TAPS and max(filters, channels) <= _MOST_FILTERS[dtype]


def forward(x: Array, w: Array, window: Window, out: Array) -> None:
    _correlate(x, w, window, out, flipped=False)


def backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    """At stride 1, dx is the forward convolution of dout with the flipped filters."""
    padding = (window.size[0] - 1 - window.padding[0], window.size[1] - 1 - window.padding[1])
    reverse = window._replace(image=window.output, padding=padding, output=window.image)
    _correlate(dout, w, reverse, out, flipped=True)


def backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    xp = namespace(x)
    filters, channels = out.shape[:2]
    kernel, blocks = _filter_kernel(xp, x.dtype, len(x), channels, filters, window)
    terms = xp.empty((blocks[1] * THREADS // WARP, *out.shape), x.dtype)
    kernel(blocks, x, dout, terms, len(x), channels, filters)
    terms.sum(axis=0, out=out)


def _correlate(x: Array, w: Array, window: Window, out: Array, flipped: bool) -> None:
    sizes = (*x.shape[:2], out.shape[1])
    kernel, blocks = _correlation_kernel(namespace(x), x.dtype, *sizes, window, flipped)
    kernel(blocks, x, w, out, *sizes)


@lru_cache(_KEPT_PLANS)
def _filter_kernel(
    xp: Any, dtype: Any, images: int, channels: int, filters: int, window: Window
) -> tuple[Kernel, tuple[int, int]]:
    """Return ``filter_terms`` for these sizes, and its grid."""
    span, strips = _strips(images, window)
    group, groups = _groups(filters, _SUM_BYTES // (math.prod(window.size) * dtype.itemsize))
    wanted_blocks = _BLOCKS_PER_PROCESSOR * device_attribute(xp, "MultiProcessorCount")
    shares = max(1, min(wanted_blocks // (groups * channels), strips // THREADS))
    macros = window_macros(dtype, window) | {"SPAN": span, "GROUP": group, "FLIPPED": 0}
    return compiled(xp, "direct.filter_terms", **macros), (groups * channels, shares)


@lru_cache(_KEPT_PLANS)
def _correlation_kernel(
    xp: Any, dtype: Any, images: int, channels: int, filters: int, window: Window, flipped: bool
) -> tuple[Kernel, tuple[int, int]]:
    """Return ``correlate`` for these sizes, and its grid."""
    span, strips = _strips(images, window)
    filter_bytes = channels * math.prod(window.size) * dtype.itemsize
    group, groups = _groups(
        filters, min(_SUM_BYTES // (span * dtype.itemsize), _SHARED_BYTES // filter_bytes)
    )
    macros = window_macros(dtype, window) | {"SPAN": span, "GROUP": group, "FLIPPED": int(flipped)}
    return compiled(xp, "direct.correlate", group * filter_bytes, **macros), (*blocks_for(strips), groups)


def _strips(images: int, window: Window) -> tuple[int, int]:
    """Return the length of a strip that sticks out least below the last row, and the number of strips."""
    rows, cols = window.output
    span = min(rows, min(_SPANS, key=lambda span: -rows % span))
    return span, images * math.ceil(rows / span) * cols


def _groups(filters: int, most: int) -> tuple[int, int]:
    """Return the size and the number of the fewest equal groups of at most so many filters."""
    count = math.ceil(filters / min(most, _LARGEST_GROUP))
    return math.ceil(filters / count), count
