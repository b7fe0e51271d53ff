"""The three convolutions as matrix products with an im2col matrix that is never written out.

``strips`` lays out a piece of the images so that a tap (c, r, s) meets output t at taps[tap] + t. Then

    y[k, t]                = Σ over taps of  w[k, tap]·strips[taps[tap] + t]
    dw[k, tap]            += Σ over t of     dout[k, t]·strips[taps[tap] + t]
    strips[taps[tap] + t] += Σ over k of     w[k, tap]·dout[k, t],   and the strips are folded into dx.

Each has one term for each output and tap, whatever the stride. ``convolution_plan`` cuts up the work.
"""

import threading
import time
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel, subroutine
from gnopt.kernels.convolution_plan import Plan, cut_into_shares, plan_share
from gnopt.kernels.line_products import LINE_STEP, add_inner_products, combine, weight_buffer
from gnopt.kernels.simd import aligned_empty, ticks
from gnopt.kernels.sparse_convolution import DOUT, W, X
from gnopt.kernels.statistics import add_to_statistics
from gnopt.kernels.strips import (
    Layout,
    Part,
    clear,
    copy_strips,
    pack_lines,
    strips_of_a_channel,
    unpack_lines,
)
from gnopt.kernels.windows import Pair, Window, window_over
from gnopt.threads import threaded_map

_AXES_TO_SHARE = {
    DOUT: ("images", "rows", "filters"),
    W: ("images", "rows", "channels"),
    X: ("images", "channels"),
}
"""No two threads may write one entry of y or dx, and the windows of neighbouring rows overlap in dx."""

_KEPT_BUFFERS = 16
"""Allocating them takes as long as a small convolution. This many serve a small network's layers."""


class Buffers(NamedTuple):
    """A thread's memory. ``filters`` has the offset of each one's line."""

    strips: Array
    lines: Array
    filters: Indices
    weights: Array


def forward(x: Array, w: Array, window: Window, out: Array) -> None:
    _convolve(DOUT, x, w, out, window)


def backward_filter(x: Array, dout: Array, window: Window, out: Array) -> None:
    _convolve(W, x, out, dout, window)


def backward_data(w: Array, dout: Array, window: Window, out: Array) -> None:
    _convolve(X, out, w, dout, window)


def backward_data_by_flipping(w: Array, dout: Array, window: Window, out: Array) -> None:
    """With stride 1 and padding smaller than the window, dx is dout convolved with w turned round."""
    flipped = np.ascontiguousarray(w.swapaxes(0, 1)[:, :, ::-1, ::-1])
    padding = [size - 1 - padding for size, padding in zip(window.size, window.padding, strict=True)]
    forward(dout, flipped, window_over(window.output, window.size, 1, padding), out)


def _convolve(target: int, x: Array, w: Array, dout: Array, window: Window) -> None:
    """Fill the one of the three arrays that has the role ``target``."""
    out = (x, w, dout)[target]
    window = window.without_idle_strides()
    operands = [_read_only(array) for array in (x, w, dout)]
    whole = Part(
        images=(0, len(x)), rows=(0, window.output[0]), channels=(0, w.shape[1]), filters=(0, len(w))
    )
    shares = cut_into_shares(whole, _AXES_TO_SHARE[target], window, out.dtype)

    # Shares of the same channels add to the same entries of dw, so all but the first need their own.
    results = [out] * len(shares)
    if target == W and shares[0].channels == whole.channels:
        results[1:] = [np.empty_like(out) for _ in shares[1:]]

    # The jobs are made ready here, since threads that ran Python would keep one another waiting.
    jobs = []
    for share, result in zip(shares, results, strict=True):
        *sizes, filters = [stop - start for start, stop in share]
        plan = plan_share(tuple(sizes), w.shape, window, out.dtype)
        buffers = _buffers(plan, filters, out.dtype, may_reuse=len(shares) == 1)
        jobs.append((target, *operands, result.ravel(), plan, share, buffers))
    threaded_map(_run, jobs)

    for result in results:
        if result is not out:
            with np.errstate(invalid="ignore", over="ignore"):  # Infinities of both signs may meet.
                out += result


def _run(job: tuple[Any, ...]) -> None:
    start = time.perf_counter()
    in_products = _convolve_share(*job)
    seconds = time.perf_counter() - start
    add_to_statistics("product_seconds", in_products * seconds)
    add_to_statistics("im2col_seconds", (1 - in_products) * seconds)


def _read_only(array: Array) -> Array:
    """Return a flat view. Numba would compile again for each mixture of writable and read-only operands."""
    view = array.reshape(-1)
    view.flags.writeable = False
    return view


def _buffers(plan: Plan, filters: int, dtype: np.dtype, may_reuse: bool) -> Buffers:
    """Return the memory for a share. It may be reused only if the calling thread will do the work itself."""
    layout = plan.layout
    strips = plan.channels * strips_of_a_channel(layout.window)
    sizes = (strips, filters, len(layout.taps), layout.pitch)
    if may_reuse:
        return _kept_buffers(sizes, dtype, threading.get_ident())
    return _new_buffers(*sizes, dtype)


@lru_cache(maxsize=_KEPT_BUFFERS)
def _kept_buffers(sizes: tuple[int, int, int, int], dtype: np.dtype, thread: int) -> Buffers:
    return _new_buffers(*sizes, dtype)


def _new_buffers(strips: int, filters: int, taps: int, pitch: int, dtype: np.dtype) -> Buffers:
    return Buffers(
        strips=aligned_empty((strips * pitch,), dtype),
        lines=aligned_empty((filters * pitch,), dtype),
        filters=np.arange(0, filters * pitch, pitch),
        weights=weight_buffer(max(filters, taps), dtype),
    )


@kernel(_nrt=False)
def _convolve_share(
    target: int, x: Array, w: Array, dout: Array, out: Array, plan: Plan, share: Part, buffers: Buffers
) -> float:
    """Fill a share of ``out``, and return the fraction of the time that went into the products."""
    start = ticks()
    product_ticks = 0
    layout = plan.layout
    # The products read past the end of what is unfolded, where there must be no NaN.
    clear(buffers.strips, 0, len(buffers.strips))
    if target == W:
        _clear_channels(out, layout.channels, layout.window.size, share.filters, share.channels)

    for n in range(share.images[0], share.images[1], layout.images):
        if n + layout.images > share.images[1]:
            layout = plan.last_layout
        images = (n, n + layout.images)
        room = (0, len(x))
        if target == X:
            room = _own_pixels(layout, share, images)

        for p in range(share.rows[0], share.rows[1], plan.rows):
            rows = (p, min(p + plan.rows, share.rows[1]))
            length = layout.images * (rows[1] - p) * layout.window.output[1]
            piece = Part(images, rows, share.channels, share.filters)
            if target != DOUT:
                pack_lines(dout, buffers.lines, layout, piece, length + LINE_STEP // x.itemsize)

            for c in range(share.channels[0], share.channels[1], plan.channels):
                block = Part(images, rows, (c, min(c + plan.channels, share.channels[1])), share.filters)
                folds = target == X
                if not folds:
                    copy_strips(x, out, buffers.strips, layout, block, room, folds)
                product_ticks -= ticks()
                _multiply(target, w, out, buffers, layout, block, length)
                product_ticks += ticks()
                if folds:
                    if p == 0:
                        _clear_channels(out, layout.channels, layout.window.image, images, block.channels)
                    copy_strips(x, out, buffers.strips, layout, block, room, folds)

            if target == DOUT:
                unpack_lines(out, buffers.lines, layout, piece)
    return product_ticks / max(ticks() - start, 1)


@subroutine()
def _multiply(
    target: int, w: Array, dw: Array, buffers: Buffers, layout: Layout, block: Part, length: int
) -> None:
    """Compute one of the three sums at the top of this file, for a block with ``length`` outputs."""
    strips, lines, filters, packed = buffers
    window_size = layout.window.size[0] * layout.window.size[1]
    filter_size = layout.channels * window_size
    taps = layout.taps[: (block.channels[1] - block.channels[0]) * window_size]
    first = block.filters[0] * filter_size + block.channels[0] * window_size
    # The taps overlap in the strips, and every block of channels but the first finds sums in the lines.
    adds = target == X or block.channels[0] > 0
    if target == DOUT:
        combine(lines, filters, strips, taps, w[first:], (filter_size, 1), length, adds, packed)
    elif target == W:
        add_inner_products(dw[first:], filter_size, lines, filters, strips, taps, length)
    else:
        clear(strips, 0, len(strips))
        combine(strips, taps, lines, filters, w[first:], (1, filter_size), length, adds, packed)


@subroutine()
def _own_pixels(layout: Layout, share: Part, images: Pair) -> Pair:
    """Return the range of dx from this thread's first pixel to its last, in these images.

    A share with all the channels has the images around them too.
    """
    if share.channels == (0, layout.channels):
        images = share.images
    plane_size = layout.window.image[0] * layout.window.image[1]
    first_plane = images[0] * layout.channels + share.channels[0]
    stop_plane = (images[1] - 1) * layout.channels + share.channels[1]
    return first_plane * plane_size, stop_plane * plane_size


@subroutine()
def _clear_channels(array: Array, all_channels: int, plane: Pair, items: Pair, channels: Pair) -> None:
    """Set array[items, channels] to zero, where the array is dx or dw, flattened."""
    plane_size = plane[0] * plane[1]
    for item in range(items[0], items[1]):
        first = item * all_channels
        clear(array, (first + channels[0]) * plane_size, (first + channels[1]) * plane_size)
