"""Copying a block of a matrix inside a kernel, whether each side lies in memory by rows or by columns."""

from numba import njit

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel
from gnopt.kernels.simd import copy_lanes, lanes_of, load, prefetch, square_offsets, store, transposed

Strided = tuple[Array, int, int]
"""A matrix as its flat memory, the step to the next row, and the step to the next column. One step is 1."""

Pair = tuple[int, int]

_ROWS_AHEAD = 8
"""A block's rows are too short for the processor to foresee them, so they are asked for this far ahead."""


def strided(matrix: Array, row: int, column: int) -> Strided:
    """Return ``matrix[row:, column:]`` for a contiguous matrix, as one type for Numba whatever its order."""
    height, width = matrix.shape
    row_step, column_step = (width, 1) if matrix.flags.c_contiguous else (1, height)
    memory = matrix.ravel(order="K")[row * row_step + column * column_step :]
    # Numba would compile again for each mix of read-only and writable arrays. ``simd`` writes to either.
    memory.flags.writeable = False
    return memory, row_step, column_step


@njit(inline="always")
def copy_block(target: Strided, to: Pair, source: Strided, start: Pair, shape: Pair) -> None:
    """Copy a block of this shape from the row and column ``start`` of the source to ``to`` of the target."""
    target_offset = to[0] * target[1] + to[1] * target[2]
    source_offset = start[0] * source[1] + start[1] * source[2]
    _copy(target[0], target_offset, target[1:], source[0], source_offset, source[1:], shape)


@kernel(_nrt=False)
def _copy(
    target: Array, to: int, target_steps: Pair, source: Array, start: int, source_steps: Pair, shape: Pair
) -> None:
    if source_steps[1] != 1:  # Transpose both sides, so that the source lies by rows.
        shape = shape[::-1]
        source_steps = source_steps[::-1]
        target_steps = target_steps[::-1]
    if target_steps[1] == 1:
        _copy_rows(target, to, target_steps[0], source, start, source_steps[0], shape)
    else:
        _copy_rows_to_columns(target, to, target_steps[1], source, start, source_steps[0], shape)


@njit(inline="always")
def _copy_rows(
    target: Array, to: int, target_step: int, source: Array, start: int, source_step: int, shape: Pair
) -> None:
    height, width = shape
    lanes = lanes_of(source)
    leftover = width % lanes
    whole_width = width - leftover
    for i in range(height):
        source_row = start + i * source_step
        target_row = to + i * target_step
        for j in range(0, whole_width, lanes):
            prefetch(source, source_row + _ROWS_AHEAD * source_step + j)
            store(target, (target_row,), j, load(source, (source_row,), j))
        if leftover:
            copy_lanes(target, target_row + whole_width, source, source_row + whole_width, leftover)


@njit(inline="always")
def _copy_rows_to_columns(
    target: Array, to: int, target_step: int, source: Array, start: int, source_step: int, shape: Pair
) -> None:
    height, width = shape
    lanes = lanes_of(source)
    if min(height, width) < lanes:
        for i in range(height):
            for j in range(width):
                copy_lanes(target, to + j * target_step + i, source, start + i * source_step + j, 1)
        return
    source_rows = square_offsets(source, source_step)
    target_columns = square_offsets(source, target_step)
    # The last square in each direction overlaps the one before it.
    for top in range(0, height, lanes):
        i = min(top, height - lanes)
        for left in range(0, width, lanes):
            j = min(left, width - lanes)
            square = load(source, source_rows, start + i * source_step + j)
            store(target, target_columns, to + j * target_step + i, transposed(square))
