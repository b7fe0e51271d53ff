"""The loops that find small blocks of a sparse Jacobian's columns which share no row, and eliminate them.

``optimize/sparse/schur.py`` has the formulas and the names E, F, L and Z.
"""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel, subroutine


class Compressed(NamedTuple):
    """A pattern in compressed rows or columns. Unsigned ``indices`` spare Numba's test for negative ones."""

    starts: Indices
    indices: Array


class Blocks(NamedTuple):
    """Block b is E's columns from ``bounds[b]`` up to the next bound, and has the ``rows`` listed for it."""

    bounds: Indices
    rows: Compressed
    E: Compressed
    F: Compressed
    Z: Compressed


@kernel()
def find_blocks(by_columns: Compressed, order: Indices, row_count: int, most_columns: int) -> Indices:
    """Return for each column the first column of its block, or −1 if it is in none.

    The columns are visited in this order. One whose rows belong to no block starts a block. One that has
    most of its rows in a block, and none in another, joins it.
    """
    block_of_column = np.full(len(order), -1)
    block_of_row = np.full(row_count, -1)
    sizes = np.full(len(order), 0)
    for j in order:
        rows = by_columns.indices[by_columns.starts[j] : by_columns.starts[j + 1]]
        block = j
        shared = 0
        for row in rows:
            owner = block_of_row[row]
            if owner < 0:
                continue
            if shared and owner != block:
                block = -1
                break
            block = owner
            shared += 1
        if block == j or (block >= 0 and 2 * shared > len(rows) and sizes[block] < most_columns):
            block_of_column[j] = block
            sizes[block] += 1
            for row in rows:
                block_of_row[row] = block
    return block_of_column


@kernel(_nrt=False, error_model="numpy", fastmath={"contract"})
def eliminate_blocks(
    blocks: Blocks, E: Array, F: Array, shifts: Array, slots: Array, Z: Array, inverses: Array
) -> bool:
    """Fill in the values of Z and of each block's square L⁻¹. Return whether all blocks are definite.

    ``slots`` is unsigned work space, for the places of F's columns in the present block's rows of Z.
    """
    inverse_start = 0
    for b in range(len(blocks.bounds) - 1):
        first = blocks.bounds[b]
        size = blocks.bounds[b + 1] - first
        start = blocks.Z.starts[first]
        width = blocks.Z.starts[first + 1] - start
        for slot in range(width):
            slots[blocks.Z.indices[start + slot]] = slot
        coupling = Z[start : start + size * width]
        coupling[:] = 0
        square = inverses[inverse_start : inverse_start + size * size]
        square[:] = 0
        inverse_start += size * size
        for i in range(size):
            square[i * size + i] = shifts[first + i]

        for row in blocks.rows.indices[blocks.rows.starts[b] : blocks.rows.starts[b + 1]]:
            for place in range(blocks.E.starts[row], blocks.E.starts[row + 1]):
                i = blocks.E.indices[place] - first
                entry = E[place]
                for other in range(blocks.E.starts[row], place + 1):
                    square[i * size + blocks.E.indices[other] - first] += entry * E[other]
                offset = np.uint64(i * width)
                for other in range(np.uint64(blocks.F.starts[row]), np.uint64(blocks.F.starts[row + 1])):
                    coupling[offset + slots[blocks.F.indices[other]]] += entry * F[other]

        if not _factorize(square, size):
            return False
        _solve_forward(square, size, coupling, width)
        _invert(square, size)
    return True


@subroutine()
def _factorize(L: Array, size: int) -> bool:
    """Overwrite a flat lower triangle with its Cholesky factor. LAPACK's call would cost more than this."""
    for i in range(size):
        for j in range(i + 1):
            rest = L[i * size + j]
            for k in range(j):
                rest -= L[i * size + k] * L[j * size + k]
            if j < i:
                L[i * size + j] = rest / L[j * size + j]
            elif rest > 0:
                L[i * size + i] = np.sqrt(rest)
            else:
                return False
    return True


@subroutine(fastmath={"contract"})
def _solve_forward(L: Array, size: int, X: Array, width: int) -> None:
    """Overwrite the flat size × width matrix X with L⁻¹·X."""
    for i in range(size):
        row = X[i * width : (i + 1) * width]
        for j in range(i):
            factor = L[i * size + j]
            known = X[j * width : (j + 1) * width]
            for k in range(width):
                row[k] -= factor * known[k]
        factor = 1 / L[i * size + i]
        for k in range(width):
            row[k] *= factor


@subroutine()
def _invert(L: Array, size: int) -> None:
    """Overwrite a flat lower triangle with its inverse."""
    for i in range(size):
        reciprocal = 1 / L[i * size + i]
        for j in range(i):
            total = 0.0
            for k in range(j, i):
                total += L[i * size + k] * L[k * size + j]
            L[i * size + j] = -total * reciprocal
        L[i * size + i] = reciprocal
