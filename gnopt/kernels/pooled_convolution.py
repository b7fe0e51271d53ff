"""A convolution and the 2 × 2 maximum after it as one step, with its gradients, for training on the host.

The four pixels of a window are summed in registers, and only their maximum is stored. A cotangent then
reaches one pixel in four, and behind a ReLU about one in eight, so the way back visits only those.

Arrays have their channels last in memory: a row of a filter then meets one stretch of the padded image.
They are passed and returned as N × C × H × W views.
"""

import math
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel
from gnopt.kernels.simd import (
    accumulate,
    add,
    aligned_empty,
    aligned_zeros,
    broadcast,
    grid,
    lanes_of,
    load,
    looked_up,
    multiples,
    outer,
    store,
    tile_side,
    where_greater,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.kernels.windows import Pair, Window

_FILTER_VECTORS = tile_side(2)
"""With a window's four pixels that makes eight sums, which hide the latency of a multiply-add."""

_TAP_VECTORS = tile_side(6)
"""On the way back, a tile has this many vectors of a filter's taps: as many as are loaded in that latency."""

_HERE = (0,)


class _Steps(NamedTuple):
    """Distances in the padded images, in entries. The last three are between windows and within one."""

    image: int
    row: int
    down: int
    across: int
    corners: tuple[int, int, int, int]


class PooledConvolution:
    """``outputs`` is ``max_pool(conv2d(x, w) + bias, 2)``, for a ``window`` of w over x, in w's dtype."""

    def __init__(self, x: Array, w: Array, bias: Array | None, window: Window) -> None:
        self._w = w
        self._window = window
        self._lanes = VECTOR_BYTES // w.itemsize
        self._padded = aligned_zeros(self._padded_shape(x), w.dtype)
        self._interior(self._padded)[...] = x
        self._steps = _steps_in(self._padded, window.stride)

        width = len(_FILTER_VECTORS) * self._lanes
        shape = (len(x), window.output[0] // 2, window.output[1] // 2, math.ceil(len(w) / width) * width)
        maxima = aligned_empty(shape, w.dtype)
        self._winners = aligned_empty(shape, w.dtype)  # For each maximum, which corner of its window it was.
        corner_numbers = np.arange(4, dtype=w.dtype)
        panels = _panels(w, bias, width)
        _forward(self._padded, panels, window.size[0], self._steps, corner_numbers, maxima, self._winners)
        self.outputs = maxima[..., : len(w)].transpose(0, 3, 1, 2)

    def pull_back(self, dout: Array, wants_dx: bool) -> tuple[Array | None, Array, Array]:
        """Return dx if it is wanted, dw and the bias's gradient."""
        filters, channels, tall, wide = self._w.shape
        stretch = wide * channels
        row_vectors = math.ceil(stretch / self._lanes)
        tiles = math.ceil(tall * row_vectors / len(_TAP_VECTORS))
        # Where each vector of a filter lies in the image. Those that fill up the last tile have no weights.
        taps = np.zeros(tiles * len(_TAP_VECTORS), np.intp)
        starts = np.add.outer(self._steps.row * np.arange(tall), self._lanes * np.arange(row_vectors))
        taps[: starts.size] = starts.ravel()

        def as_filters(by_vector: Array) -> Array:
            rows = by_vector[:, : starts.size].reshape(filters, tall, -1)[..., :stretch]
            return rows.reshape(filters, tall, wide, channels).transpose(0, 3, 1, 2)

        dtype = self._w.dtype
        w = aligned_zeros((filters, len(taps), self._lanes), dtype)
        dw = aligned_zeros(w.shape, dtype)
        dbias = np.zeros(filters, dtype)
        dx = aligned_zeros(self._padded.shape if wants_dx else (0, 0, 0, 0), dtype)
        if wants_dx:
            as_filters(w)[...] = self._w
        cotangents = np.ascontiguousarray(dout.transpose(0, 2, 3, 1), dtype)
        _backward(self._padded, w, taps, self._steps, self._winners, cotangents, dx, dw, dbias)
        return self._interior(dx) if wants_dx else None, np.ascontiguousarray(as_filters(dw)), dbias

    def _padded_shape(self, x: Array) -> tuple[int, ...]:
        images, channels, height, width = x.shape
        above, beside = self._window.padding
        return images, height + 2 * above, width + 2 * beside, channels

    def _interior(self, padded: Array) -> Array:
        height, width = self._window.image
        above, beside = self._window.padding
        return padded[:, above : above + height, beside : beside + width].transpose(0, 3, 1, 2)


def _steps_in(padded: Array, stride: Pair) -> _Steps:
    _, height, width, channels = padded.shape
    row = width * channels
    below = stride[0] * row
    beside = stride[1] * channels
    return _Steps(height * row, row, 2 * below, 2 * beside, (0, beside, below, below + beside))


def _panels(w: Array, bias: Array | None, width: int) -> Array:
    """Return the filters in panels of this width, of shape (panels, taps + 1, width). The bias comes last."""
    count = math.ceil(len(w) / width)
    by_filter = np.zeros((count * width, w[0].size + 1), w.dtype)
    by_filter[: len(w), :-1] = w.transpose(0, 2, 3, 1).reshape(len(w), -1)
    if bias is not None:
        by_filter[: len(w), -1] = bias
    panels = aligned_empty((count, by_filter.shape[1], width), w.dtype)
    panels[...] = by_filter.reshape(count, width, -1).swapaxes(1, 2)
    return panels


@kernel(_nrt=False, error_model="numpy")
def _forward(
    padded: Array, panels: Array, tall: int, steps: _Steps, numbers: Array, maxima: Array, winners: Array
) -> None:
    images, rows, cols, filters = maxima.shape
    count, depth, width = panels.shape
    stretch = (depth - 1) // tall
    vectors = multiples(_FILTER_VECTORS, lanes_of(padded))
    in_each_vector = multiples(_FILTER_VECTORS, 0)
    for n in range(images):
        for panel in range(count):
            for p in range(rows):
                for q in range(cols):
                    corner = n * steps.image + p * steps.down + q * steps.across
                    weight = panel * depth * width
                    sums = zeros(padded, grid(steps.corners, vectors))
                    for r in range(tall):
                        for t in range(stretch):
                            pixels = broadcast(padded, steps.corners, corner + r * steps.row + t)
                            sums = add(sums, outer(pixels, load(panels, vectors, weight)))
                            weight += width

                    best = sums[:2]
                    winner = broadcast(numbers, in_each_vector, 0)
                    rivals = (sums[2:4], sums[4:6], sums[6:])
                    for number in range(1, 4):
                        rival = rivals[number - 1]
                        its_number = broadcast(numbers, in_each_vector, number)
                        winner = where_greater(rival, best, its_number, winner)
                        best = where_greater(rival, best, rival, best)
                    place = ((n * rows + p) * cols + q) * filters + panel * width
                    store(maxima, vectors, place, add(best, load(panels, vectors, weight)))
                    store(winners, vectors, place, winner)


@kernel(error_model="numpy")
def _backward(
    padded: Array,
    w: Array,
    taps: Indices,
    steps: _Steps,
    winners: Array,
    cotangents: Array,
    dx: Array,
    dw: Array,
    dbias: Array,
) -> None:
    """Add to dw, to dbias, and to dx unless that is empty."""
    images, rows, cols, filters = cotangents.shape
    lanes = lanes_of(padded)
    vectors = multiples(_TAP_VECTORS, lanes)
    corners = np.array(steps.corners)
    places = np.empty(rows * cols, np.intp)
    values = np.empty(rows * cols, padded.dtype)
    for n in range(images):
        for k in range(filters):
            # List the cotangents that are not zero. A branch on each could not be predicted.
            count = np.uint64(0)
            total = 0.0
            for p in range(rows):
                for q in range(cols):
                    corner = corners[np.uint32(winners[n, p, q, k])]
                    places[count] = n * steps.image + p * steps.down + q * steps.across + corner
                    values[count] = cotangents[n, p, q, k]
                    total += values[count]
                    count += np.uint64(values[count] != 0)
            dbias[k] += total

            for first in range(0, len(taps), len(_TAP_VECTORS)):
                offsets = looked_up(taps, grid((first,), multiples(_TAP_VECTORS, 1)), 1)
                in_filter = (k * len(taps) + first) * lanes
                sums = zeros(dw, vectors)
                for j in range(np.intp(count)):
                    sums = add(sums, outer(broadcast(values, _HERE, j), load(padded, offsets, places[j])))
                accumulate(dw, vectors, in_filter, sums)
                if len(dx):
                    weights = load(w, vectors, in_filter)
                    for j in range(np.intp(count)):
                        accumulate(dx, offsets, places[j], outer(broadcast(values, _HERE, j), weights))
