"""One side of a block of K, copied a chunk of samples at a time into the order in which ``gram_fused`` reads.

The copy is aligned, is read in a few long streams, and is padded with zeros to whole vectors of samples. It
leaves out any unit whose sensitivities are all zero, as a dead ReLU's are, since its entries are zero too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel
from gnopt.kernels.simd import aligned_empty, copy_lanes, lanes_of, load, prefetch, store, zeros
from gnopt.kernels.simd_parts import VECTOR_BYTES

CHUNK_VECTORS = 32
"""A chunk of samples fills this many vectors. Longer chunks leave the first-level cache, and are slower."""

ROW_VECTORS = CHUNK_VECTORS + 2
"""Rows are a little longer than a chunk, since rows a power of two apart compete for places in the cache."""

Group = tuple[Array, Array, Indices]
"""The three arrays of ``gram.Columns``."""


class Packed(NamedTuple):
    """The live units of all groups, one after the other. Unit k has the rows ``starts[k]:starts[k + 1]``."""

    sensitivities: Array  # (tiles of units, vectors of samples, c, units of a tile, lanes)
    inputs: Array  # (columns, samples)
    starts: Indices
    places: Indices  # For each column, its place on this side of the block.


class Side:
    """``packed`` holds the chunk that was last read, with ``tile_units`` units side by side."""

    def __init__(self, groups: Sequence[Group], tile_units: int) -> None:
        self._sources = []
        counts = []
        is_live = []
        for G, a, starts in groups:
            G = np.ascontiguousarray(G)
            counts.append(np.diff(starts))
            is_live.append(_has_a_nonzero(G.reshape(len(G), -1)))
            columns = np.flatnonzero(np.repeat(is_live[-1], counts[-1]))
            self._sources.append((G, np.flatnonzero(is_live[-1]), np.ascontiguousarray(a), columns))
        all_counts = np.concatenate(counts)
        all_live = np.concatenate(is_live)
        places = np.flatnonzero(np.repeat(all_live, all_counts))
        live_starts = np.append(0, np.cumsum(all_counts[all_live]))

        lanes = VECTOR_BYTES // G.itemsize
        tiles = math.ceil(np.count_nonzero(all_live) / tile_units)
        sensitivities = aligned_empty((tiles, CHUNK_VECTORS, G.shape[1], tile_units, lanes), G.dtype)
        sensitivities[-1:] = 0  # The last tile may lack some units.
        inputs = aligned_empty((len(places), ROW_VECTORS * lanes), G.dtype)
        self.packed = Packed(sensitivities, inputs, live_starts, places)

    def read(self, start: int, length: int) -> None:
        """Pack so many samples, from ``start`` on."""
        first_unit = 0
        first_column = 0
        for G, units, a, columns in self._sources:
            _pack_sensitivities(self.packed.sensitivities, first_unit, G, units, start, length)
            _pack_inputs(self.packed.inputs, first_column, a, columns, start, length)
            first_unit += len(units)
            first_column += len(columns)


@kernel()
def _has_a_nonzero(rows: Array) -> Array:
    found = np.zeros(len(rows), np.bool_)
    for i in range(len(rows)):
        for value in rows[i]:
            if value != 0:
                found[i] = True
                break
    return found


@kernel(_nrt=False)
def _pack_sensitivities(packed: Array, first: int, G: Array, units: Indices, start: int, length: int) -> None:
    _, loss_rows, samples = G.shape
    tile_units = packed.shape[3]
    lanes = lanes_of(G)
    step = loss_rows * tile_units * lanes
    for k, unit in enumerate(units):
        tile, place = divmod(first + k, tile_units)
        for c in range(loss_rows):
            to = tile * CHUNK_VECTORS * step + (c * tile_units + place) * lanes
            _spread(packed, to, step, G, (unit * loss_rows + c) * samples + start, length, samples)


@kernel(_nrt=False)
def _pack_inputs(packed: Array, first: int, a: Array, columns: Indices, start: int, length: int) -> None:
    samples = a.shape[1]
    for k, column in enumerate(columns):
        _spread(
            packed, (first + k) * packed.shape[1], lanes_of(a), a, column * samples + start, length, samples
        )


@njit(inline="always")
def _spread(
    target: Array, to: int, step: int, source: Array, start: int, length: int, row_length: int
) -> None:
    """Copy a run of a row to vectors that lie ``step`` apart, and ask the cache for the next row's run."""
    lanes = lanes_of(source)
    whole, leftover = divmod(length, lanes)
    for k in range(whole):
        prefetch(source, start + row_length + k * lanes)
        store(target, (to,), k * step, load(source, (start,), k * lanes))
    if leftover:
        store(target, (to,), whole * step, zeros(target, (to,)))
        copy_lanes(target, to + whole * step, source, start + whole * lanes, leftover)
