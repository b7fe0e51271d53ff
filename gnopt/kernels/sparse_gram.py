"""The loops that form the upper triangle of G = Bᵀ·diag(signs)·B for a sparse B.

Column j of G is the sum of the rows of B that have an entry in column j, each times that entry. Adjacent
columns often meet the same rows, as a camera's do, so a *strip* of them is formed at once, one in each lane
of a vector. Consecutive rows often have one pattern, as an observation's coordinates do, so up to three of
them form a *panel*, and are added in one pass.

Gustavson, "Two fast algorithms for sparse matrices: multiplication and permuted transposition", 1978.
"""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel, subroutine
from gnopt.kernels.simd import accumulate, add, broadcast, load, multiply, store, zeros
from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.kernels.sparse_schur import Compressed

LANES = VECTOR_BYTES // 8
"""The columns of a strip."""

PANEL_ROWS = 3
"""As many as a point in space has coordinates."""

_ONE_VECTOR = (0,)
_PANEL_VECTORS = (0, LANES, 2 * LANES)


class Panels(NamedTuple):
    """B's pattern in compressed rows with sorted ``columns``, and the panels that meet each strip.

    ``heights`` is a panel's number of rows at its first row, and zero at the others. For k from
    ``strip_starts[s]`` up to the next start, strip s is met by ``rows[k]``, last at the place ``lasts[k]``.
    """

    starts: Indices
    columns: Array
    signs: Array
    heights: Indices
    strip_starts: Indices
    rows: Indices
    lasts: Indices


@kernel()
def find_panels(starts: Indices, columns: Array, signs: Array, strips: int) -> tuple[Indices, ...]:
    """Return the last four fields of ``Panels``."""
    heights = np.full(len(signs), 0)
    strip_starts = np.full(strips + 1, 0)
    head = 0
    for row in range(len(signs)):
        joins = 0 < heights[head] < PANEL_ROWS and signs[row] == signs[head]
        if not (joins and _have_one_pattern(starts, columns, head, row)):
            head = row
            for place in range(starts[row], starts[row + 1]):
                strip_starts[columns[place] // LANES + 1] += _ends_strip(columns, place, starts[row + 1])
        heights[head] += 1

    ends = np.full(strips, 0)
    for strip in range(strips):
        ends[strip] = strip_starts[strip]
        strip_starts[strip + 1] += strip_starts[strip]
    rows = np.full(strip_starts[strips], 0)
    lasts = np.full(strip_starts[strips], 0)
    for row in range(len(signs)):
        if heights[row] == 0:
            continue
        for place in range(starts[row], starts[row + 1]):
            if _ends_strip(columns, place, starts[row + 1]):
                strip = columns[place] // LANES
                rows[ends[strip]] = row
                lasts[ends[strip]] = place
                ends[strip] += 1
    return heights, strip_starts, rows, lasts


@subroutine()
def _have_one_pattern(starts: Indices, columns: Array, row: int, other: int) -> bool:
    width = starts[row + 1] - starts[row]
    is_same = width == starts[other + 1] - starts[other]
    for k in range(width):
        is_same = is_same and columns[starts[row] + k] == columns[starts[other] + k]
    return is_same


@subroutine()
def _ends_strip(columns: Array, place: int, end_of_row: int) -> bool:
    return place + 1 == end_of_row or columns[place + 1] // LANES != columns[place] // LANES


@kernel()
def find_pattern(panels: Panels, gram_starts: Indices, gram_rows: Array) -> bool:
    """Fill in G's unsorted pattern, with all of its diagonal. Return False if ``gram_rows`` is too short."""
    count = len(gram_starts) - 1
    lanes_of_row = np.full(count, 0)  # A bit for each of the strip's columns that has an entry in this row.
    touched = np.full(count, 0)
    end = 0
    for strip in range(len(panels.strip_starts) - 1):
        left = strip * LANES
        touched_count = 0
        for k in range(panels.strip_starts[strip], panels.strip_starts[strip + 1]):
            lanes = 0
            for place in range(panels.lasts[k], panels.starts[panels.rows[k]] - 1, -1):
                i = panels.columns[place]
                if i >= left:
                    lanes |= 1 << (i - left)
                if lanes_of_row[i] == 0:
                    touched[touched_count] = i
                    touched_count += 1
                lanes_of_row[i] |= lanes

        for j in range(left, min(left + LANES, count)):
            if end + touched_count >= len(gram_rows):
                return False
            for i in touched[:touched_count]:
                if i != j and lanes_of_row[i] >> (j - left) & 1:
                    gram_rows[end] = i
                    end += 1
            gram_rows[end] = j
            end += 1
            gram_starts[j + 1] = end
        for i in touched[:touched_count]:
            lanes_of_row[i] = 0
    return True


@kernel(_nrt=False)
def form_strips(
    panels: Panels, B: Array, gram: Compressed, G: Array, space: Array, start: int, stop: int
) -> None:
    """Fill in the values of G's strips from ``start`` up to ``stop``, for these values of B.

    G's pattern is sorted. It may be only of blocks on the diagonal, and nothing above those is computed.
    ``space`` holds zeros: a vector for each row of a panel and for each row of G.
    """
    gram_starts, gram_rows = gram
    count = len(gram_starts) - 1
    factors = space[: PANEL_ROWS * LANES]
    sums = space[PANEL_ROWS * LANES :]
    for strip in range(start, stop):
        left = strip * LANES
        right = min(left + LANES, count)
        top = left
        for j in range(left, right):
            top = min(top, gram_rows[gram_starts[j]])
        for k in range(panels.strip_starts[strip], panels.strip_starts[strip + 1]):
            _add_panel(panels, B, panels.rows[k], panels.lasts[k], left, top, factors, sums)

        for j in range(left, right):
            for place in range(gram_starts[j], gram_starts[j + 1]):
                G[place] = sums[gram_rows[place] * LANES + j - left]
        for place in range(gram_starts[left], gram_starts[right]):
            store(sums, _ONE_VECTOR, gram_rows[place] * LANES, zeros(sums, _ONE_VECTOR))


@subroutine(inline="always")
def _add_panel(
    panels: Panels, B: Array, row: int, last: int, left: int, top: int, factors: Array, sums: Array
) -> None:
    """Add a panel to the ``sums`` of the strip that starts at column ``left``, from row ``top`` on."""
    columns = panels.columns
    first = panels.starts[row]
    width = panels.starts[row + 1] - first
    height = panels.heights[row]
    if columns[first] < top:
        first = last
        while columns[first - 1] >= top:
            first -= 1

    store(factors, _PANEL_VECTORS, 0, zeros(factors, _PANEL_VECTORS))
    place = last
    while place >= first and columns[place] >= left:
        for k in range(height):
            factors[k * LANES + columns[place] - left] = panels.signs[row] * B[place + k * width]
        place -= 1

    # A panel of under three rows repeats its last, with factors of zero.
    offsets = (0, min(1, height - 1) * width, (height - 1) * width)
    factor_tile = load(factors, _PANEL_VECTORS, 0)
    for place in range(first, last + 1):
        terms = multiply(factor_tile, broadcast(B, offsets, place))
        total = add(add((terms[0],), (terms[1],)), (terms[2],))
        accumulate(sums, _ONE_VECTOR, columns[np.uint64(place)] * LANES, total)
