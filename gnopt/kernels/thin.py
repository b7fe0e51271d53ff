"""Matrix products with one short side, as between a narrow layer and a batch of samples.

BLAS first copies both operands into a packed form, which costs more than such a product itself. These
kernels read the long operand once, where it lies. There is one for each way in which b can lie in memory:

    b by rows       _combine_rows    out[i, :] = Σₖ a[i, k]·b[k, :]    the lanes hold adjacent columns of out
    b by columns    _dot_rows        out[i, j] = a[i, :]·b[:, j]       the lanes hold adjacent terms of a sum
"""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel
from gnopt.kernels.simd import (
    CACHE_LINE_BYTES,
    TILE_HEIGHT,
    TILE_WIDTH,
    add,
    add_lane_sums,
    broadcast,
    clipped,
    grid,
    lanes_of,
    last_lanes,
    load,
    multiples,
    outer,
    prefetch,
    row_offsets,
    store,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES

_IS_AVX512 = VECTOR_BYTES == 64

_SHORT_SIDE_TO_COMBINE = 128 if _IS_AVX512 else 16
_SHORT_SIDE_TO_DOT = 128 if _IS_AVX512 else 48
"""With every side longer, BLAS was as fast. Wider vectors shorten the product, but not the packing."""

_DOT_HEIGHT = TILE_HEIGHT if _IS_AVX512 else 4
_DOT_WIDTH = TILE_WIDTH if _IS_AVX512 else 3
"""``_dot_rows`` waits for the cache, so its tile is as square as the registers allow."""

_FEWEST_VECTORS = 4
"""The axis that lies along the lanes must fill the widest tile."""

_ROWS_AT_ONCE = 16 if _IS_AVX512 else 32
"""The rows of a tall b that ``_combine_rows`` reads side by side, few enough to be prefetched."""

_VECTORS_AHEAD = 2 * TILE_WIDTH
"""It asks the cache for each row of b this far ahead, which made it a third faster on a b from memory."""

_VECTORS_IN_A_LINE = CACHE_LINE_BYTES // VECTOR_BYTES

_TERMS_AT_ONCE = 2048
"""The terms that ``_dot_rows`` takes in one pass, so that the short operand's stay in the cache."""


def write_product(out: Array, a: Array, b: Array) -> bool:
    """Set out = a·b if a kernel beats BLAS on one core for these shapes and orders, and return whether.

    All three have one float dtype, and ``out`` lies by rows.
    """
    height, depth = a.shape
    width = b.shape[1]
    shortest_axis = _FEWEST_VECTORS * VECTOR_BYTES // b.itemsize
    if b.flags.c_contiguous and width >= shortest_axis and min(height, depth) <= _SHORT_SIDE_TO_COMBINE:
        _combine_rows(np.ascontiguousarray(a), b, out)
        return True
    is_along_the_terms = a.flags.c_contiguous and b.flags.f_contiguous and depth >= shortest_axis
    if not is_along_the_terms or min(height, depth, width) > _SHORT_SIDE_TO_DOT:
        return False
    # The second operand is read only once, so it should be the larger.
    if height <= width:
        out[:] = 0
        _dot_rows(a, b.T, out)
    else:
        out[:] = _dot_rows(b.T, a, np.zeros((width, height), b.dtype)).T
    return True


@kernel()
def _combine_rows(a: Array, b: Array, out: Array) -> Array:
    """Set out = a·b, and return it. A tile holds a few vectors of a few rows of out."""
    height, depth = a.shape
    width = b.shape[1]
    lanes = lanes_of(b)
    vectors = -(-width // lanes)
    # A row's last vector may overlap the one before it. They must share a tile, or the overlap would be added
    # to twice. So the tiles are lined up with the row's end, and it is the first one that sticks out.
    overhang = -vectors % TILE_WIDTH
    rows_at_once = depth if depth <= _SHORT_SIDE_TO_COMBINE else _ROWS_AT_ONCE
    for start in range(0, depth, rows_at_once):
        stop = min(start + rows_at_once, depth)
        for first_vector in range(-overhang, vectors, TILE_WIDTH):
            cols = clipped(multiples(TILE_WIDTH, lanes), first_vector * lanes, width - lanes)
            for k in range(start, stop):
                for vector in range(0, TILE_WIDTH, _VECTORS_IN_A_LINE):
                    prefetch(b, k * width + cols[0] + (_VECTORS_AHEAD + vector) * lanes)
            for i in range(0, height, TILE_HEIGHT):
                a_rows = row_offsets(TILE_HEIGHT, i, height, depth)
                places = grid(row_offsets(TILE_HEIGHT, i, height, width), cols)
                sums = zeros(out, places) if start == 0 else load(out, places, 0)
                for k in range(start, stop):
                    sums = add(sums, outer(broadcast(a, a_rows, k), load(b, cols, k * width)))
                store(out, places, 0, sums)
    return out


@kernel()
def _dot_rows(a: Array, b: Array, out: Array) -> Array:
    """Add a·bᵀ to out, and return it. A tile holds the partial sums of a few rows of a with a few of b."""
    height, depth = a.shape
    width = len(b)
    lanes = lanes_of(b)
    leftover = depth % lanes
    whole_depth = depth - leftover
    # The next rows of b are asked for little by little, while all the rows of a pass the present ones.
    tiles_of_a = -(-height // _DOT_HEIGHT)
    prefetch_step = -(-_DOT_WIDTH * lanes // tiles_of_a)
    for start in range(0, whole_depth, _TERMS_AT_ONCE):
        stop = min(start + _TERMS_AT_ONCE, whole_depth)
        for j in range(0, width, _DOT_WIDTH):
            b_rows = row_offsets(_DOT_WIDTH, j, width, depth)
            cols = row_offsets(_DOT_WIDTH, j, width, 1)
            ahead = (j + _DOT_WIDTH) * depth + start
            for i in range(0, height, _DOT_HEIGHT):
                a_rows = row_offsets(_DOT_HEIGHT, i, height, depth)
                places = grid(row_offsets(_DOT_HEIGHT, i, height, width), cols)
                sums = zeros(out, places)
                for k in range(start, stop, lanes):
                    prefetch(b, ahead)
                    ahead += prefetch_step
                    sums = add(sums, outer(load(a, a_rows, k), load(b, b_rows, k)))
                if leftover and stop == whole_depth:
                    a_ends = last_lanes(load(a, a_rows, depth - lanes), leftover)
                    b_ends = last_lanes(load(b, b_rows, depth - lanes), leftover)
                    sums = add(sums, outer(a_ends, b_ends))
                add_lane_sums(out, places, sums)
    return out
