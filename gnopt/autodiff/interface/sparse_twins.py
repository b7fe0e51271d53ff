"""Twins of SciPy's functions that build sparse matrices and solve with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.inside_scipy import TWINS
from gnopt.autodiff.interface.registry import twin
from gnopt.autodiff.interface.shapes import concatenate, operand
from gnopt.autodiff.interface.sparse_matrices import SparseMatrix, sparse_or_dense
from gnopt.autodiff.primitives.sparse import sparse_solve
from gnopt.autodiff.primitives.structure import positions, take
from gnopt.backend import Array
from gnopt.checks import one_of


def _gathered(numbered: Any, values: Array, dtype: Any) -> SparseMatrix:
    """Return the matrix with ``values[k − 1]`` where ``numbered`` has k. From 1, since zeros get dropped."""
    pattern = sparse_or_dense(numbered)
    if dtype is not None:
        values = values.astype(dtype)
    return replace(pattern, values=take(values, pattern.values.astype(np.intp) - 1))


def _twin_of_class(original: type) -> Callable[..., Any]:
    @twin(original)
    def construct(arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> SparseMatrix:
        """SciPy's constructor, for a matrix, (values, (rows, columns)) or (values, indices, indptr)."""
        if isinstance(arg1, SparseMatrix):
            values = arg1.values
            numbers = positions(values.shape) + 1
            numbered = scipy.sparse.coo_array((numbers, (arg1.rows, arg1.columns)), arg1.shape)
        elif isinstance(arg1, tuple):
            values = operand(arg1[0])
            # The compressed formats would add up the numbers of entries at one place.
            layout = scipy.sparse.coo_array if len(arg1) == 2 else original
            numbered = layout((positions(values.shape) + 1, *arg1[1:]), shape)
        else:
            values = operand(arg1)
            numbered = original(positions(values.shape) + 1, shape)
        matrix = _gathered(numbered, values.ravel(), dtype)
        return replace(matrix, is_spmatrix=issubclass(original, scipy.sparse.spmatrix))

    return construct


def _twin_of_diags(original: Callable[..., Any]) -> Callable[..., Any]:
    @twin(original)
    def construct(
        diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
    ) -> SparseMatrix:
        """SciPy's function for a sparse matrix with these diagonals."""
        is_single = np.ndim(offsets) == 0 and np.ndim(diagonals[0]) == 0
        pieces = [np.atleast_1d(operand(piece)) for piece in ([diagonals] if is_single else diagonals)]
        values = concatenate(pieces)
        ends = np.cumsum([len(piece) for piece in pieces])
        numbers = np.split(np.arange(1.0, len(values) + 1), ends[:-1])
        return _gathered(original(numbers, offsets=np.atleast_1d(offsets), shape=shape), values, dtype)

    return construct


coo_array = _twin_of_class(scipy.sparse.coo_array)
csc_array = _twin_of_class(scipy.sparse.csc_array)
csr_array = _twin_of_class(scipy.sparse.csr_array)
coo_matrix = _twin_of_class(scipy.sparse.coo_matrix)
csc_matrix = _twin_of_class(scipy.sparse.csc_matrix)
csr_matrix = _twin_of_class(scipy.sparse.csr_matrix)
diags = _twin_of_diags(scipy.sparse.diags)
diags_array = _twin_of_diags(scipy.sparse.diags_array)


@dataclass(frozen=True, eq=False)
class SparseLU:
    """Solves with a square sparse matrix. It is factorised at the first solve."""

    matrix: SparseMatrix

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        """Return A⁻¹·rhs, or with ``trans`` "T" or "H" the same for Aᵀ or Aᴴ."""
        A = self.matrix
        b = operand(rhs)
        if b.ndim not in (1, 2) or A.shape != (len(b), len(b)):
            raise ValueError(f"cannot solve with a matrix of shape {A.shape} and a side of shape {b.shape}")
        one_of(trans, ("N", "T", "H"), "trans")
        values = np.conjugate(A.values) if trans == "H" else A.values
        return sparse_solve(b.T, values, A.rows, A.columns, transposed=trans != "N").T


def splu(A: Any) -> SparseLU:
    """SciPy's ``splu``, with only ``solve``. The matrix and the right-hand sides may be traced."""
    return SparseLU(sparse_or_dense(A if isinstance(A, SparseMatrix) else coo_array(A)))


def factorized(A: Any) -> Callable[..., Array]:
    """SciPy's ``factorized``: the function b ↦ A⁻¹b. A and b may be traced."""
    return splu(A).solve


# A plain matrix may meet a traced right-hand side later, so these two never return SciPy's own objects.
TWINS.update({"splu", "factorized"})


@twin(scipy.sparse.linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Array:
    """SciPy's ``spsolve``: A⁻¹b for a sparse A and a dense b, either of which may be traced."""
    b = sparse_or_dense(b)
    if isinstance(b, SparseMatrix):
        raise refusal("spsolve has no derivative rule for a sparse right-hand side")
    if b.shape[1:] == (1,):  # SciPy takes one column for a vector.
        b = b[:, 0]
    return splu(A).solve(b)
