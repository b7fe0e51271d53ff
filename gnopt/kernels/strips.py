"""Copying a piece of a batch of images to and from the buffers that the direct convolution multiplies.

A *piece* is some rows of the output, for some images. Its outputs are numbered along one line, by row, then
image, then column: t = (p·images + n)·Q + q. dout and y have such a line for each filter.

x is unfolded along its rows only. The *strip* of a channel and a column s of the window holds the pixels
that this column passes over. With a 2 × 2 window on one image:

    image   a b c     strip 0   a b d e g h     tap (0, 0) reads  a b d e     tap (1, 0) reads  d e g h
            d e f     strip 1   b c e f h i     tap (0, 1) reads  b c e f     tap (1, 1) reads  e f h i
            g h i

So each row of the im2col matrix is a stretch of a strip, for an R-th of the copying. With a stride down the
image, a tap meets only the rows of one *phase*, r mod stride, and each phase has strips of its own.

Images and buffers are flat. A row is copied in whole vectors, and the next row overwrites the excess.
"""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import subroutine
from gnopt.kernels.simd import (
    CACHE_LINE_BYTES,
    add_strided,
    copy_lanes,
    lanes_of,
    load,
    load_strided,
    masked,
    prefetch,
    store,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES, WIDEST_STRIDE
from gnopt.kernels.windows import Pair, Window

_ONE = (0,)
"""The offsets of a tile of one vector."""

_VECTORS_AT_ONCE = 8
"""Images that lie a power of two apart share a cache set, which holds this many for all the strips."""

Ends = tuple[Array, Array, int, Array, int]
"""The two ends of a copy: x, dx and the first pixel; the strips and their first entry."""


class Part(NamedTuple):
    """A part of a convolution's sum: the start and the stop along four of its axes."""

    images: Pair
    rows: Pair
    channels: Pair
    filters: Pair


class Layout(NamedTuple):
    """Where things lie in pieces of ``images`` images. Lines and strips are ``pitch`` entries apart."""

    window: Window
    channels: int
    filters: int
    images: int
    pitch: int
    taps: Indices
    """The entry of the strips that each tap (c, r, s) meets at output 0."""
    vectors: Indices
    """For each vector of a strip: its first pixel, its first entry, and its first column q."""
    inside: Array
    """inside[s, q] is 1 where column s of window q lies in the image, and 0 elsewhere, in whole vectors."""


def lay_out(
    window: Window,
    w_shape: tuple[int, ...],
    images: int,
    rows: int,
    channels: int,
    pitch: int,
    dtype: np.dtype,
) -> Layout:
    """Return the layout of strips with this many images, rows and channels."""
    height, width = window.image
    down, across = window.stride
    cols = window.output[1]
    lanes = VECTOR_BYTES // dtype.itemsize
    row_vectors = -(-cols // lanes)

    c, r, s = np.indices((channels, *window.size)).reshape(3, -1)
    strip = c * strips_of_a_channel(window) + r % down * window.size[1] + s
    taps = strip * pitch + r // down * images * cols

    row, n, vector = np.indices((rows, images, row_vectors)).reshape(3, -1)
    q = vector * lanes
    pixels = (n * w_shape[1] * height + row * down) * width + q * across
    entries = (row * images + n) * cols + q
    vectors = np.column_stack([pixels, entries, q])

    s, q = np.indices((window.size[1], row_vectors * lanes), sparse=True)
    v = q * across + s - window.padding[1]
    inside = (v >= 0) & (v < width) & (q < cols)
    return Layout(window, w_shape[1], w_shape[0], images, pitch, taps, vectors, inside.astype(dtype))


def strips_of_a_channel(window: Window) -> int:
    phases = min(window.stride[0], window.size[0])
    return phases * window.size[1]


@subroutine()
def copy_strips(
    x: Array, dx: Array, strips: Array, layout: Layout, piece: Part, room: Pair, folds: bool
) -> None:
    """Unfold a piece of x into the strips; or, if ``folds``, add each entry of them to its pixel of dx.

    A row's vectors span pixels beyond its ends. They are used only if they stay in the range ``room``.
    """
    window = layout.window
    height, width = window.image
    down = window.stride[0]
    phases = min(down, window.size[0])
    rows = piece.rows[1] - piece.rows[0] + (window.size[0] - 1) // down

    for phase in range(phases):
        # The rows from first to stop are in the image, and the others are padding.
        top = piece.rows[0] * down + phase - window.padding[0]
        stop = min(max(-((top - height) // down), 0), rows)
        first = min(max(-(top // down), 0), stop)
        for c in range(piece.channels[0], piece.channels[1]):
            plane = piece.images[0] * layout.channels + c
            pixel = (plane * height + top) * width - window.padding[1]
            entry = ((c - piece.channels[0]) * phases + phase) * window.size[1] * layout.pitch
            if not folds:
                _clear_rows(strips, entry, layout, 0, first)
            _copy_rows((x, dx, pixel, strips, entry), layout, (first, stop), room, folds)
            if not folds:
                _clear_rows(strips, entry, layout, stop, rows)


@subroutine(forceinline=True)
def _clear_rows(strips: Array, entry: int, layout: Layout, first: int, stop: int) -> None:
    """Set these rows to zero in the strips of one phase and channel, which start at ``entry``."""
    row_length = layout.images * layout.window.output[1]
    for s in range(layout.window.size[1]):
        strip = entry + s * layout.pitch
        _clear_vectors(strips, strip + first * row_length, strip + stop * row_length)


@subroutine(forceinline=True)
def _copy_rows(ends: Ends, layout: Layout, rows: Pair, room: Pair, folds: bool) -> None:
    """Copy these rows for one phase and channel, in vectors where there is room for that."""
    x, _, first_pixel, _, _ = ends
    height, width = layout.window.image
    down, across = layout.window.stride
    window_cols, cols = layout.inside.shape
    row_vectors = layout.images * cols // lanes_of(x)
    row_span = (layout.images - 1) * layout.channels * height * width + cols * across + window_cols - 1

    row = rows[0]
    while row < rows[1]:
        # Take all the rows that have room, or else one that has none.
        stop = rows[1]
        while stop > row and first_pixel + (stop - 1) * down * width + row_span > room[1]:
            stop -= 1
        has_room = stop > row and first_pixel + row * down * width >= room[0]
        if not has_room:
            stop = row + 1
        vectors = layout.vectors[row * row_vectors : stop * row_vectors]
        row = stop

        # With the stride as a constant, a call compiles to a loop without branches.
        if not has_room or across > WIDEST_STRIDE:
            _copy_one_by_one(ends, layout, vectors, folds)
        elif across == 1:
            _copy_vectors(ends, layout, vectors, np.intp(1), folds)
        elif across == 2:
            _copy_vectors(ends, layout, vectors, np.intp(2), folds)
        else:
            _copy_vectors(ends, layout, vectors, across, folds)


@subroutine(forceinline=True)
def _copy_vectors(ends: Ends, layout: Layout, vectors: Indices, stride: int, folds: bool) -> None:
    x, dx, first_pixel, strips, first_entry = ends
    window_cols, cols = layout.inside.shape
    plane_size = layout.window.image[0] * layout.window.image[1]
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        stop = min(start + _VECTORS_AT_ONCE, len(vectors))
        for s in range(window_cols):
            for k in range(np.uint64(start), np.uint64(stop)):
                pixel = first_pixel + s + vectors[k, 0]
                entry = first_entry + s * layout.pitch + vectors[k, 1]
                inside = load(layout.inside, _ONE, s * cols + vectors[k, 2])
                # The next channel comes from main memory, in runs too short for the processor to foresee.
                _prefetch_span(x, pixel + plane_size, stride)
                if folds:
                    add_strided(dx, pixel, stride, masked(load(strips, _ONE, entry), inside))
                else:
                    store(strips, _ONE, entry, masked(load_strided(x, pixel, stride), inside))


@subroutine(forceinline=True)
def _prefetch_span(array: Array, start: int, stride: int) -> None:
    prefetch(array, start)
    if stride * VECTOR_BYTES > CACHE_LINE_BYTES:
        prefetch(array, start + stride * lanes_of(array) // 2)


@subroutine(forceinline=True)
def _copy_one_by_one(ends: Ends, layout: Layout, vectors: Indices, folds: bool) -> None:
    x, dx, first_pixel, strips, first_entry = ends
    for s, inside in enumerate(layout.inside):
        for k in range(len(vectors)):
            for lane in range(min(lanes_of(x), layout.window.output[1] - vectors[k, 2])):
                # Unsigned indices need no test of sign.
                pixel = np.uint64(first_pixel + s + vectors[k, 0] + lane * layout.window.stride[1])
                entry = np.uint64(first_entry + s * layout.pitch + vectors[k, 1] + lane)
                if inside[np.uint64(vectors[k, 2] + lane)]:
                    if folds:
                        dx[pixel] += strips[entry]
                    else:
                        strips[entry] = x[pixel]
                elif not folds:
                    strips[entry] = 0


@subroutine()
def pack_lines(dout: Array, lines: Array, layout: Layout, piece: Part, length: int) -> None:
    """Copy a piece of dout to a line for each filter, filled up with zeros to ``length``."""
    height, cols = layout.window.output
    rows = piece.rows[1] - piece.rows[0]
    run = cols
    if layout.images == 1:  # Its rows follow one another on both sides.
        run = rows * cols
        rows = 1
    for k in range(piece.filters[0], piece.filters[1]):
        line = (k - piece.filters[0]) * layout.pitch
        entry = line
        for row in range(piece.rows[0], piece.rows[0] + rows):
            for n in range(piece.images[0], piece.images[1]):
                output = ((n * layout.filters + k) * height + row) * cols
                prefetch(dout, output + height * cols)
                _copy_run(lines, entry, dout, output, run, len(dout) - output)
                entry += run
        _clear_vectors(lines, entry, line + length)


@subroutine()
def unpack_lines(y: Array, lines: Array, layout: Layout, piece: Part) -> None:
    """Copy each filter's line to its place in y."""
    height, cols = layout.window.output
    size = (piece.rows[1] - piece.rows[0]) * cols
    filters = piece.filters[1] - piece.filters[0]
    run = cols
    if layout.images == 1:
        run = size
    for n in range(layout.images):
        start = (((piece.images[0] + n) * layout.filters + piece.filters[0]) * height + piece.rows[0]) * cols
        for k in range(filters):
            output = start + k * height * cols
            # A vector may overrun only into outputs that are still to be written here.
            stop = output + size
            limit = stop
            if size == height * cols:
                limit = start + filters * size
            entry = k * layout.pitch + n * cols
            while output < stop:
                _copy_run(y, output, lines, entry, run, limit - output)
                output += run
                entry += layout.images * run


@subroutine(forceinline=True)
def _copy_run(target: Array, to: int, source: Array, start: int, count: int, room: int) -> None:
    """Copy ``count`` entries, and up to ``room`` if that completes a vector: a partial one is slow on AMD."""
    k = 0
    while k < count:
        if k + lanes_of(target) <= room:
            store(target, _ONE, to + k, load(source, _ONE, start + k))
        else:
            copy_lanes(target, to + k, source, start + k, count - k)
        k += lanes_of(target)


@subroutine(forceinline=True)
def _clear_vectors(array: Array, start: int, stop: int) -> None:
    """Set a range to zero, and the rest of its last vector."""
    while start < stop:
        store(array, _ONE, start, zeros(array, _ONE))
        start += lanes_of(array)


@subroutine()
def clear(array: Array, start: int, stop: int) -> None:
    """Set a range to zero. Unsigned indices let this become one call of memset."""
    for k in range(np.uint64(start), np.uint64(stop)):
        array[k] = 0
