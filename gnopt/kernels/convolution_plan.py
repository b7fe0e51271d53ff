"""How the direct convolution cuts up its work.

Each thread takes a *share* of the sum. It cuts the share into *pieces* of some images and output rows, and
takes a piece's channels in *blocks*, whose strips stay in its cache.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gnopt.backend import batches
from gnopt.kernels.line_products import LINE_STEP, TERMS_AT_ONCE
from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.kernels.strips import Layout, Part, lay_out, strips_of_a_channel
from gnopt.kernels.windows import Window
from gnopt.threads import on_one_thread, thread_count

_LINE_BYTES = 4096
"""A piece's outputs for one filter. Half of this was 3% slower, and twice this 10% slower in dw."""

_BLOCK_BYTES = 192 << 10
"""The strips of a block leave most of a small second-level cache to the lines and the weights."""

_THREADED_WORK = 1 << 23
"""The multiply-adds in float32 that take about as long as waking a thread."""

_COPY_COST = 16
"""Copying an entry to or from a buffer takes about as long as this many multiply-adds."""


class Plan(NamedTuple):
    """The most rows in a piece and channels in a block, and the layouts of a share's pieces."""

    rows: int
    channels: int
    layout: Layout
    last_layout: Layout
    """That of the last images, which may be fewer."""


def useful_threads(multiply_adds: int, dtype: np.dtype, copies: int = 0) -> int:
    """Return how many threads a job should use, which also reads or writes so many entries."""
    work = (multiply_adds + _COPY_COST * copies) * dtype.itemsize // np.dtype(np.float32).itemsize
    if work < _THREADED_WORK or on_one_thread():
        return 1
    return min(thread_count(), 1 + work // _THREADED_WORK)


def cut_into_shares(whole: Part, axes: tuple[str, ...], window: Window, dtype: np.dtype) -> list[Part]:
    """Cut the work along the one of these axes that leaves the least to the busiest thread."""
    return _shares(whole, axes, window, useful_threads(_cost(whole, window), dtype))


@lru_cache(maxsize=128)
def _shares(whole: Part, axes: tuple[str, ...], window: Window, threads: int) -> list[Part]:
    candidates = []
    for axis in axes:
        count = getattr(whole, axis)[1]
        parts = batches(count, -(-count // threads))
        candidates.append([whole._replace(**{axis: (part.start, part.stop)}) for part in parts])
    return min(candidates, key=lambda shares: max(_cost(share, window) for share in shares))


@lru_cache(maxsize=256)
def _cost(part: Part, window: Window) -> int:
    """Return the time that a part takes, counted in multiply-adds."""
    images, rows, channels, filters = (stop - start for start, stop in part)
    outputs = images * rows * window.output[1]
    weights = filters * channels * math.prod(window.size)
    copies = outputs * (filters + channels * strips_of_a_channel(window)) + weights
    return outputs * weights + _COPY_COST * copies


@lru_cache(maxsize=256)
def plan_share(sizes: tuple[int, ...], w_shape: tuple[int, ...], window: Window, dtype: np.dtype) -> Plan:
    """Return the plan for a share with these numbers of images, rows and channels."""
    images, rows, channels = sizes
    row_bytes = window.output[1] * dtype.itemsize
    piece_rows = _even_size(rows, _LINE_BYTES // row_bytes)
    piece_images = _even_size(images, _LINE_BYTES // (rows * row_bytes))

    # A strip has room for the products' last step, and for a vector that starts just before the end of that.
    strip_rows = piece_rows + (window.size[0] - 1) // window.stride[0]
    vectors = (strip_rows * piece_images * row_bytes + LINE_STEP) // VECTOR_BYTES + 2
    # An odd number of vectors keeps the strips out of each other's cache sets.
    pitch_bytes = (vectors | 1) * VECTOR_BYTES

    by_cache = _BLOCK_BYTES // (strips_of_a_channel(window) * pitch_bytes)
    by_terms = TERMS_AT_ONCE // math.prod(window.size)
    block_channels = _even_size(channels, min(by_cache, by_terms))

    def layout(images: int) -> Layout:
        pitch = pitch_bytes // dtype.itemsize
        return lay_out(window, w_shape, images, strip_rows, block_channels, pitch, dtype)

    last_images = (images - 1) % piece_images + 1
    return Plan(piece_rows, block_channels, layout(piece_images), layout(last_images))


def _even_size(count: int, most: int) -> int:
    """Return the size of the fewest nearly equal parts, of at most ``most`` but at least 1."""
    parts = -(-count // max(most, 1))
    return -(-count // parts)
