"""The two matrix products of the direct convolution, whose operands' rows start at listed offsets.

BLAS needs evenly spaced rows, and would copy them again. These read the overlapping stretches of the strips
where they lie. All arrays are flat.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import subroutine
from gnopt.kernels.simd import (
    accumulate,
    add,
    add_lane_sums,
    broadcast,
    grid,
    lanes_of,
    load,
    looked_up,
    multiples,
    outer,
    row_offsets,
    store,
    tile_side,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.kernels.windows import Pair

_HAS_32_REGISTERS = VECTOR_BYTES == 64

# With its operands, a tile of 4 × 3 sums fills AVX2's 16 registers, and one of 8 × 3 or 6 × 4 nearly fills
# AVX-512's 32.
_THREE = tile_side(3)
_FOUR = tile_side(4)
_SIX = tile_side(6)
_TAPS_OF_A_TILE = _SIX if _HAS_32_REGISTERS else _THREE

LINE_STEP = len(_THREE) * VECTOR_BYTES
"""``combine`` may work on to the next multiple of this many bytes of a line."""

TERMS_AT_ONCE = 128
"""Three vectors from each of this many lines stay in the first-level cache while all the rows use them."""

_TILE_ROWS = 4

# Where the rows of a tile start in the packed weights.
_ONE_ROW = (0,)
_TWO_ROWS = (0, 1)
_FOUR_ROWS = (0, 1, 2, 3)
_EIGHT_ROWS = _FOUR_ROWS + tuple(_TILE_ROWS * TERMS_AT_ONCE + row for row in _FOUR_ROWS)


def weight_buffer(rows: int, dtype: np.dtype) -> Array:
    """Return the memory in which ``combine`` packs the weights of this many rows."""
    return np.empty((rows + _TILE_ROWS) * TERMS_AT_ONCE, dtype)


@subroutine()
def combine(
    target: Array,
    rows: Array,
    source: Array,
    terms: Array,
    weights: Array,
    steps: Pair,
    length: int,
    adds: bool,
    packed: Array,
) -> None:
    """target[rows[i] + t] = Σⱼ weights[i·steps[0] + j·steps[1]]·source[terms[j] + t], for t up to ``length``.

    With ``adds`` the sums are added to the target, whose rows may then overlap. ``packed`` is from
    ``weight_buffer``.
    """
    step = len(_THREE) * lanes_of(source)
    for j in range(0, len(terms), TERMS_AT_ONCE):
        some_terms = terms[j : j + TERMS_AT_ONCE]
        _pack_weights(packed, weights[j * steps[1] :], steps, len(rows), len(some_terms))
        operands = (target, rows, source, some_terms, packed)
        t = 0
        while t < length:
            i = 0
            while _HAS_32_REGISTERS and i + len(_EIGHT_ROWS) <= len(rows):
                _combine_tile(operands, i, t, adds, _EIGHT_ROWS)
                i += len(_EIGHT_ROWS)
            while i + len(_FOUR_ROWS) <= len(rows):
                _combine_tile(operands, i, t, adds, _FOUR_ROWS)
                i += len(_FOUR_ROWS)
            if i + len(_TWO_ROWS) <= len(rows):
                _combine_tile(operands, i, t, adds, _TWO_ROWS)
                i += len(_TWO_ROWS)
            if i < len(rows):
                _combine_tile(operands, i, t, adds, _ONE_ROW)
            t += step
        adds = True


@subroutine(forceinline=True)
def _pack_weights(packed: Array, weights: Array, steps: Pair, rows: int, terms: int) -> None:
    """Put the weights in the order in which they are read: by four rows, then term, then row."""
    for i in range(0, rows, _TILE_ROWS):
        starts = row_offsets(_FOUR, i, rows, steps[0])
        for j in range(terms):
            for row in range(_TILE_ROWS):
                weight = weights[np.uint64(starts[row] + j * steps[1])]
                packed[np.uint64(i * TERMS_AT_ONCE + j * _TILE_ROWS + row)] = weight


@subroutine(forceinline=True)
def _combine_tile(
    operands: tuple[Array, ...], i: int, t: int, adds: bool, weight_rows: tuple[int, ...]
) -> None:
    target, rows, source, terms, packed = operands
    vectors = multiples(_THREE, lanes_of(source))
    weight = (i - i % _TILE_ROWS) * TERMS_AT_ONCE + i % _TILE_ROWS
    sums = zeros(source, grid(weight_rows, vectors))
    for j in range(len(terms)):
        tile_weights = broadcast(packed, weight_rows, weight + j * _TILE_ROWS)
        sums = add(sums, outer(tile_weights, load(source, vectors, terms[j] + t)))
    places = grid(looked_up(rows, grid((i,), multiples(weight_rows, 1)), 1), vectors)
    if adds:
        accumulate(target, places, t, sums)
    else:
        store(target, places, t, sums)


@subroutine()
def add_inner_products(
    dw: Array, dw_row_length: int, lines: Array, filters: Array, strips: Array, taps: Array, length: int
) -> None:
    """dw[k·dw_row_length + j] += Σ lines[filters[k] + t]·strips[taps[j] + t], over t up to ``length``."""
    lanes = lanes_of(lines)
    for k in range(0, len(filters), len(_FOUR)):
        line_starts = looked_up(filters, row_offsets(_FOUR, k, len(filters), 1), 1)
        dw_rows = row_offsets(_FOUR, k, len(filters), dw_row_length)
        for j in range(0, len(taps), len(_TAPS_OF_A_TILE)):
            dw_cols = row_offsets(_TAPS_OF_A_TILE, j, len(taps), 1)
            stretches = looked_up(taps, dw_cols, 1)
            places = grid(dw_rows, dw_cols)
            sums = zeros(dw, places)
            for t in range(0, length, lanes):
                sums = add(sums, outer(load(lines, line_starts, t), load(strips, stretches, t)))
            add_lane_sums(dw, places, sums)
