"""The loop of ``sparse_sweep`` on the CPU. In plain Python it is

    for each cell (i, j) of the pattern:
        residual = U[i] @ V[j] − target
        term = weight·residual

        values[cell] = term           for VALUES
        total += term·residual        for SQUARES
        out[i] += term·V[j]           for RIGHT, which is T·V
        out[j] += term·U[i]           for LEFT, which is Tᵀ·U

Its time goes into fetching the scattered rows V[j]. So it takes a *chunk* of one row's cells through each
step together: the fetches for their products overlap, and the last step finds the same rows in the cache.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel
from gnopt.kernels.simd import (
    TileSide,
    add,
    add_lane_sums,
    aligned_zeros,
    broadcast,
    copy_lanes,
    load,
    multiples,
    outer,
    prefetch,
    store,
    tile_side,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.threads import thread_count, threaded_map

# What a sweep computes. cuda/sweep.cu has the same numbers.
VALUES = 0
SQUARES = 1
RIGHT = 2
LEFT = 3

_CELLS_PER_THREAD = 20_000
"""A thread with fewer cells would not repay its start."""

_CHUNK_CELLS = 64
"""At rank 32 in float64, a chunk's rows of V take 16 KiB, and so stay in the first-level cache."""

_PREFETCH_CELLS = 16
"""How far ahead a row of V is asked for, so that it arrives before it is needed."""


class _ThreadResult(NamedTuple):
    """``private`` is a thread's whole term of Tᵀ·U, or its term of row ``first_row`` of T·V."""

    total: float
    columns_are_in_range: bool
    first_row: int
    private: Array


def sweep(
    result: int,
    out: Array | None,
    pattern: Any,
    U: Array,
    V: Array,
    weights: Array | None,
    targets: Array | None,
    shift: float | None,
) -> tuple[float, bool]:
    """Fill ``out``, which starts at zero. Return the sum of squares, and whether all columns were in range.

    Threads take equal numbers of cells, even within a row, and no two of them write to one place.
    """
    rank = U.shape[1]
    # Every result uses one compiled loop, which gets empty arrays for the results that are not wanted.
    values = np.empty(0, U.dtype)
    right_product = np.empty((0, rank), U.dtype)
    if out is not None and result == VALUES:
        values = out
    if out is not None and result == RIGHT:
        right_product = out

    # V's rows are filled up with zeros to whole tiles, and start on cache lines.
    lanes = VECTOR_BYTES // U.itemsize
    tile = tile_side(_vectors_per_tile(rank, lanes))
    tile_length = len(tile) * lanes
    width = -(-max(rank, 1) // tile_length) * tile_length
    padded_V = aligned_zeros((len(V), width), V.dtype)
    padded_V[:, :rank] = V

    def work(cells: tuple[int, int]) -> _ThreadResult:
        start, stop = cells
        # With a number of another dtype, NumPy would convert all of indptr.
        first_row = int(np.searchsorted(pattern.indptr, pattern.indptr.dtype.type(start), "right")) - 1
        private = aligned_zeros((len(V) if result == LEFT else 1, width), U.dtype)
        inputs = (pattern.indptr, pattern.indices, U, padded_V, weights, targets, shift)
        outputs = (values, right_product, private)
        scratch = (np.empty(_CHUNK_CELLS, U.dtype), aligned_zeros((width,), U.dtype))
        total, in_range = _sweep_cells(result, start, stop, first_row, *inputs, *outputs, *scratch, tile)
        return _ThreadResult(total, in_range, first_row, private[:, :rank])

    threads = max(1, min(thread_count(), pattern.nnz // _CELLS_PER_THREAD))
    bounds = [pattern.nnz * thread // threads for thread in range(threads + 1)]
    parts = threaded_map(work, list(itertools.pairwise(bounds)))
    for part in parts:
        if result == RIGHT and pattern.nnz:
            right_product[part.first_row] += part.private[0]
        if result == LEFT and out is not None:
            out += part.private
    return float(sum(part.total for part in parts)), all(part.columns_are_in_range for part in parts)


def _vectors_per_tile(rank: int, lanes: int) -> int:
    """Return 1, 2 or 4. Each is compiled on its own, so there are only a few."""
    if rank <= lanes:
        return 1
    if rank <= 2 * lanes:
        return 2
    return 4


@kernel(fastmath={"contract", "reassoc"}, error_model="numpy", _nrt=False)
def _sweep_cells(
    result: int,
    start: int,
    stop: int,
    first_row: int,
    indptr: Array,
    indices: Array,
    U: Array,
    V: Array,
    weights: Array | None,
    targets: Array | None,
    shift: float | None,
    values: Array,
    right_product: Array,
    private: Array,
    terms: Array,
    row: Array,
    tile: TileSide,
) -> tuple[float, bool]:
    """Visit the cells from ``start`` to ``stop``. ``terms`` is scratch for a chunk, and ``row`` for a row.

    Indices are unsigned, so that Numba does not test for negative ones.
    """
    rank = U.shape[1]
    width = V.shape[1]
    lanes = VECTOR_BYTES // U.itemsize
    tile_length = len(tile) * lanes
    vectors = multiples(tile, lanes)
    total = 0.0
    i = first_row
    while start < stop:
        while indptr[i + 1] <= start:
            i += 1
        count = min(stop, indptr[i + 1], start + _CHUNK_CELLS) - start

        # Check the chunk's columns. A negative one is huge when it is unsigned.
        largest_column = np.uint64(0)
        for e in range(count):
            terms[e] = 0
            largest_column = max(largest_column, np.uint64(indices[np.uint64(start + e)]))
        if largest_column >= np.uint64(len(V)):
            return total, False

        # row = U[i], and terms = U[i]·V[j] for each cell.
        for k in range(0, width, lanes):
            copy_lanes(row, k, U, i * rank + k, rank - k)
        for k in range(0, width, tile_length):
            for e in range(count):
                j = indices[np.uint64(start + e)]
                later_j = indices[np.uint64(min(start + e + _PREFETCH_CELLS, stop - 1))]
                products = zeros(V, (0,))
                for vector in range(len(tile)):
                    offset = (vector * lanes,)
                    prefetch(V, later_j * width + k + vector * lanes)
                    products = add(products, outer(load(V, offset, j * width + k), load(row, offset, k)))
                add_lane_sums(terms, (e,), products)

        # terms = T's entries. Numba compiles a version for each choice of arguments that are None.
        for e in range(count):
            cell = np.uint64(start + e)
            residual = terms[e] if targets is None else terms[e] - targets[cell]
            term = residual if weights is None else weights[cell] * residual
            if shift is not None and weights is not None:
                term = weights[cell] / (residual + shift)
            terms[e] = term
            total += term * residual

        if result == VALUES:
            for e in range(count):
                values[np.uint64(start + e)] = terms[e]
        elif result == LEFT:
            _add_row_to_columns(private, row, terms, indices, start, count, vectors)
        elif result == RIGHT:
            _combine_rows_of_v(row, V, terms, indices, start, count, vectors)
            for k in range(rank):
                if i == first_row:  # The thread before may have cells in this row too.
                    private[0, k] += row[k]
                else:
                    right_product[i, k] += row[k]
            # The padding now holds terms times zero, so a term that is not finite would spoil the next row.
            for k in range(rank, width):
                row[k] = 0
        start += count
    return total, True


@njit(inline="always")
def _add_row_to_columns(
    out: Array, row: Array, terms: Array, indices: Array, start: int, count: int, vectors: tuple[int, ...]
) -> None:
    """Add term·row to out[j], for each cell of a chunk."""
    width = len(row)
    for k in range(0, width, len(vectors) * VECTOR_BYTES // row.itemsize):
        u = load(row, vectors, k)
        for e in range(count):
            place = indices[np.uint64(start + e)] * width + k
            store(out, vectors, place, add(load(out, vectors, place), outer(broadcast(terms, (e,), 0), u)))


@njit(inline="always")
def _combine_rows_of_v(
    row: Array, V: Array, terms: Array, indices: Array, start: int, count: int, vectors: tuple[int, ...]
) -> None:
    """Set row = Σ term·V[j] over the cells of a chunk."""
    width = len(row)
    for k in range(0, width, len(vectors) * VECTOR_BYTES // row.itemsize):
        sums = zeros(V, vectors)
        for e in range(count):
            place = indices[np.uint64(start + e)] * width + k
            sums = add(sums, outer(broadcast(terms, (e,), 0), load(V, vectors, place)))
        store(row, vectors, k, sums)
