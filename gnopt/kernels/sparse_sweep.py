"""The one operation under the fused sparse products, and the checks that make its arguments safe.

A *sweep* visits the stored cells (i, j) of a sparse *pattern*, and forms P[i, j] = U[i]·V[j] only there. The
loops are in ``sweep_on_host`` and ``cuda.sweep``. They take only *canonical* patterns: CSR arrays with sorted
columns and no repeated cell.
"""

from typing import Any

import numpy as np

from gnopt.backend import Array, is_sparse, namespace, placed, scipy_module
from gnopt.checks import real_array
from gnopt.errors import InputError
from gnopt.kernels import sweep_on_host
from gnopt.kernels.cuda import sweep as sweep_on_device
from gnopt.kernels.sweep_on_host import LEFT, RIGHT, SQUARES, VALUES
from gnopt.kernels.windows import floats

__all__ = [
    "LEFT",
    "RIGHT",
    "VALUES",
    "at_cells",
    "canonical",
    "checked_factors",
    "require_factor_shapes",
    "require_unpadded",
    "row_of_each",
    "sum_of_squares",
    "sweep",
    "with_values",
]


def sweep(
    result: int,
    pattern: Any,
    U: Array,
    V: Array,
    weights: Array | None = None,
    targets: Array | None = None,
    shift: float | None = None,
) -> Array:
    """Return T's stored entries (``VALUES``), T·V (``RIGHT``) or Tᵀ·U (``LEFT``).

    At the pattern's cells T is weights·(P − targets), or weights/(P + shift) if there is a shift. Elsewhere
    it is zero. ``weights`` and ``targets`` have an entry for each cell, and default to 1 and 0.
    """
    shapes = {VALUES: pattern.nnz, RIGHT: U.shape, LEFT: V.shape}
    out = namespace(U).zeros(shapes[result], U.dtype)
    _visit_cells(result, out, pattern, U, V, weights, targets, shift)
    return out


def sum_of_squares(
    pattern: Any, U: Array, V: Array, weights: Array | None = None, targets: Array | None = None
) -> float:
    """Return Σ weights·(P − targets)² over the pattern's cells."""
    return _visit_cells(SQUARES, None, pattern, U, V, weights, targets, None)


def _visit_cells(
    result: int,
    out: Array | None,
    pattern: Any,
    U: Array,
    V: Array,
    weights: Array | None,
    targets: Array | None,
    shift: float | None,
) -> float:
    xp = namespace(U)
    if weights is not None:
        weights = xp.ascontiguousarray(weights, U.dtype)
    if targets is not None:
        targets = xp.ascontiguousarray(targets, U.dtype)
    loop = sweep_on_host.sweep if xp is np else sweep_on_device.sweep
    total, columns_are_in_range = loop(result, out, pattern, U, V, weights, targets, shift)
    if not columns_are_in_range:
        raise InputError("a column index of the sparse matrix is out of range")
    return total


# Checking arguments


def canonical(matrix: Any, name: str, *beside: Any, drop_zeros: bool = False) -> Any:
    """Return the matrix as a canonical CSR array, with repeated cells summed. The argument is never changed.

    The result is on the device if the matrix or any of the values ``beside`` it is.
    """
    if not is_sparse(matrix):
        matrix = real_array(matrix, name)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a real matrix, not {matrix.dtype} of shape {matrix.shape}")
    if getattr(matrix, "format", None) != "csr" or not matrix.has_canonical_format:
        if namespace(matrix) is not np and matrix.dtype.char not in "fd":
            matrix = matrix.astype(float)  # CuPy's sparse matrices hold no integers.
        matrix = scipy_module("sparse", matrix).csr_array(matrix, copy=True)
        matrix.sum_duplicates()
    if drop_zeros and (matrix.data == 0).any():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    return placed(matrix, namespace(matrix, *beside))


def require_unpadded(matrix: Any, name: str) -> None:
    """Refuse a matrix that holds zeros, if its format also pads its diagonals or blocks with them."""
    layout = getattr(matrix, "format", "")
    is_padded = layout == "dia" or (layout == "bsr" and matrix.blocksize != (1, 1))
    if is_padded and matrix.count_nonzero() < matrix.nnz:
        raise InputError(
            f"{name} is in {layout.upper()} format, which cannot tell an observed zero from padding; "
            "give the observed cells in COO or CSR format"
        )


def checked_factors(pattern: Any, U: Any, V: Any) -> tuple[Array, Array]:
    """Return U and V as contiguous arrays of one dtype, on the device if the pattern is."""
    U, V = floats(namespace(pattern), U=U, V=V)
    require_factor_shapes(pattern.shape, U.shape, V.shape)
    return U, V


def require_factor_shapes(shape: tuple[int, ...], left: tuple[int, ...], right: tuple[int, ...]) -> None:
    """Refuse factors of the shapes ``left`` and ``right``, unless UVᵀ has this shape."""
    if len(left) != 2 or left[1:] != right[1:] or (left[0], right[0]) != shape:
        raise InputError(
            f"a {shape[0]} × {shape[1]} matrix needs U of shape ({shape[0]}, k) and V of shape "
            f"({shape[1]}, k), not {left} and {right}"
        )


# Values at a canonical pattern's cells


def with_values(pattern: Any, values: Array, copy: bool = True) -> Any:
    """Return a CSR array with these values at the pattern's cells, and its indices or a ``copy``."""
    indices = pattern.indices
    indptr = pattern.indptr
    if copy:
        indices = indices.copy()
        indptr = indptr.copy()
    data = namespace(values).ascontiguousarray(values)  # cuSPARSE is given only a pointer.
    matrix = scipy_module("sparse", data).csr_array((data, indices, indptr), pattern.shape)
    matrix.has_canonical_format = True
    return matrix


def row_of_each(pattern: Any) -> Array:
    """Return the row of each cell."""
    xp = namespace(pattern)
    if xp is np:
        return np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
    # CuPy's repeat does not take its counts from the device.
    cells = xp.arange(pattern.nnz, dtype=pattern.indptr.dtype)
    return xp.searchsorted(pattern.indptr, cells, "right") - 1


def at_cells(matrix: Any, pattern: Any) -> Array:
    """Return the entries of one canonical matrix at the cells of another."""
    xp = namespace(matrix)
    if xp.array_equal(matrix.indptr, pattern.indptr) and xp.array_equal(matrix.indices, pattern.indices):
        return matrix.data
    if not matrix.nnz:
        return xp.zeros(pattern.nnz, matrix.dtype)
    # Numbered row by row, the cells of a canonical matrix are sorted.
    width = matrix.shape[1]
    stored = row_of_each(matrix) * width + matrix.indices
    wanted = row_of_each(pattern) * width + pattern.indices
    places = xp.minimum(xp.searchsorted(stored, wanted), matrix.nnz - 1)
    return xp.where(stored[places] == wanted, matrix.data[places], matrix.dtype.type(0))
