"""The fused method of ``gram``, which derives these formulas. In plain Python it is

    for each chunk of samples:
        for each unit u on the left, and a few units v on the right:
            S[v] = (G[u, :, chunk] * H[v, :, chunk]).sum(axis=0)        # _write_couplings
            p, q = the columns of A that belong to u, and to any v
            out[p, q] += a[p, chunk] @ (b[q, chunk] * S[v of q]).T      # _add_strip

The lanes of a vector hold adjacent samples. Both steps work on tiles (see ``simd``), so that each vector that
is loaded serves several products: the first on a few units of each side at once, and the second on a few rows
of one unit and a few columns of any. ``gram_packing`` lays out each chunk for them.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel
from gnopt.kernels.gram_packing import CHUNK_VECTORS, ROW_VECTORS, Group, Packed, Side
from gnopt.kernels.simd import (
    TileSide,
    add,
    add_lane_sums,
    aligned_empty,
    grid,
    lanes_of,
    load,
    looked_up,
    multiples,
    multiply,
    outer,
    row_offsets,
    store,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES

_LEFT_UNITS = 4
_RIGHT_UNITS = 4 if VECTOR_BYTES == 64 else 3
"""The pairs of units whose couplings are summed at once. With the operands they fill AVX2's registers."""

_COLUMNS = _RIGHT_UNITS
"""A tile of entries has this many columns and up to four rows, and so needs as many registers."""

_STRIP_UNITS = 2 * _RIGHT_UNITS
"""The units on the right whose couplings pass from one step to the other in the first-level cache."""

_PANEL_UNITS = 3 * _STRIP_UNITS
"""The units on the right whose factors stay in the second-level cache while all on the left pass them."""


def add_inner_products(out: Array, left: Sequence[Group], right: Sequence[Group], upper_only: bool) -> None:
    """Add to a block of K, whose rows are those of the left's groups in turn, and likewise its columns."""
    down = Side(left, _LEFT_UNITS)
    across = Side(right, _RIGHT_UNITS)
    lanes = VECTOR_BYTES // out.itemsize
    couplings = aligned_empty((_LEFT_UNITS, _STRIP_UNITS, ROW_VECTORS * lanes), out.dtype)
    columns_of_unit = np.diff(across.packed.starts)
    place_in_strip = np.arange(len(columns_of_unit)) % _STRIP_UNITS
    coupling_rows = np.repeat(place_in_strip * ROW_VECTORS * lanes, columns_of_unit)

    sums = out if out.flags.c_contiguous else np.zeros(out.shape, out.dtype)
    samples = left[0][1].shape[1]
    for start in range(0, samples, CHUNK_VECTORS * lanes):
        length = min(CHUNK_VECTORS * lanes, samples - start)
        down.read(start, length)
        across.read(start, length)
        _add_chunk(sums, down.packed, across.packed, upper_only, couplings, coupling_rows, length)
    if sums is not out:
        out += sums


@kernel(_nrt=False)
def _add_chunk(
    out: Array,
    left: Packed,
    right: Packed,
    upper_only: bool,
    couplings: Array,
    coupling_rows: Indices,
    length: int,
) -> None:
    """For each column on the right, ``coupling_rows`` has the start of its row in ``couplings[i]``."""
    left_units = len(left.starts) - 1
    right_units = len(right.starts) - 1
    for panel in range(0, right_units, _PANEL_UNITS):
        for u in range(0, left_units, _LEFT_UNITS):
            for v in range(panel, min(panel + _PANEL_UNITS, right_units), _STRIP_UNITS):
                v_stop = min(v + _STRIP_UNITS, right_units)
                cols = (right.starts[v], right.starts[v_stop])
                if upper_only and right.places[cols[1] - 1] < left.places[left.starts[u]]:
                    continue
                for tile in range(v, v_stop, _RIGHT_UNITS):
                    _write_couplings(couplings, left.sensitivities, u, right.sensitivities, tile, length)
                for i in range(min(_LEFT_UNITS, left_units - u)):
                    rows = (left.starts[u + i], left.starts[u + i + 1])
                    _add_strip(out, left, rows, right, cols, (couplings[i], coupling_rows), length)


@njit(inline="always")
def _write_couplings(couplings: Array, G: Array, u: int, H: Array, v: int, length: int) -> None:
    """Write S for the tiles of units that start at u and at v, each pair to its row of the strip."""
    lanes = lanes_of(G)
    loss_rows = G.shape[2]
    row_length = ROW_VECTORS * lanes
    left_units = multiples(_LEFT_UNITS, lanes)
    right_units = multiples(_RIGHT_UNITS, lanes)
    pairs = grid(multiples(_LEFT_UNITS, _STRIP_UNITS * row_length), multiples(_RIGHT_UNITS, row_length))
    in_G = u * CHUNK_VECTORS * loss_rows * lanes
    in_H = v * CHUNK_VECTORS * loss_rows * lanes
    for n in range(0, length, lanes):
        sums = zeros(couplings, pairs)
        for _ in range(loss_rows):
            sums = add(sums, outer(load(G, left_units, in_G), load(H, right_units, in_H)))
            in_G += _LEFT_UNITS * lanes
            in_H += _RIGHT_UNITS * lanes
        store(couplings, pairs, v % _STRIP_UNITS * row_length + n, sums)


@njit(inline="always")
def _add_strip(
    out: Array,
    left: Packed,
    rows: tuple[int, int],
    right: Packed,
    cols: tuple[int, int],
    couplings: tuple[Array, Indices],
    length: int,
) -> None:
    """Add the entries in these ranges. A unit has few rows, so they get tiles of just the right height."""
    p, stop = rows
    while p < stop:
        height = min(stop - p, 4)
        if stop - p == 5:  # A single row would leave the multipliers waiting, so five are three and two.
            height = 3
        if height == 4:
            _add_tiles(out, left, p, (0, 0, 0, 0), right, cols, couplings, length)
        elif height == 3:
            _add_tiles(out, left, p, (0, 0, 0), right, cols, couplings, length)
        elif height == 2:
            _add_tiles(out, left, p, (0, 0), right, cols, couplings, length)
        else:
            _add_tiles(out, left, p, (0,), right, cols, couplings, length)
        p += height


@njit(inline="always")
def _add_tiles(
    out: Array,
    left: Packed,
    p: int,
    height: TileSide,
    right: Packed,
    cols: tuple[int, int],
    couplings: tuple[Array, Indices],
    length: int,
) -> None:
    """Add Σₙ a[p, n]·b[q, n]·S[unit of q, n] over a chunk, for some rows from p on and a range of q."""
    S, coupling_rows = couplings
    lanes = lanes_of(out)
    row_length = ROW_VECTORS * lanes
    a_rows = multiples(height, row_length)
    out_rows = looked_up(left.places, row_offsets(height, p, len(left.places), 1), out.shape[1])
    for q in range(cols[0], cols[1], _COLUMNS):
        columns = row_offsets(_COLUMNS, q, cols[1], 1)
        b_rows = row_offsets(_COLUMNS, q, cols[1], row_length)
        S_rows = looked_up(coupling_rows, columns, 1)
        places = grid(out_rows, looked_up(right.places, columns, 1))
        sums = zeros(out, places)
        for n in range(0, length, lanes):
            weighted = multiply(load(right.inputs, b_rows, n), load(S, S_rows, n))
            sums = add(sums, outer(load(left.inputs, a_rows, p * row_length + n), weighted))
        add_lane_sums(out, places, sums)
