"""Arithmetic of SciPy's sparse matrices with traced values, and sparse matrices whose entries are traced."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.shapes import concatenate, operand
from gnopt.autodiff.primitives.sparse import sparse_product
from gnopt.autodiff.primitives.structure import scatter, take
from gnopt.autodiff.tracer import TracedContainer, Tracer
from gnopt.backend import Array, Indices

_SCIPY_TYPES = (scipy.sparse.sparray, scipy.sparse.spmatrix)

_OPERATORS = {
    np.matmul: operator.matmul,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.add: operator.add,
    np.subtract: operator.sub,
}


def has_sparse(values: Sequence[Any]) -> bool:
    """Return whether any is a sparse matrix of SciPy's. ``issparse`` is slow on traced values."""
    return any(issubclass(type(value), _SCIPY_TYPES) for value in values)


def sparse_operation(ufunc: Any, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of an operator between a sparse matrix and a traced value, in either order."""
    if ufunc not in _OPERATORS or method != "__call__" or kwargs:
        raise refusal(f"{ufunc.__name__} has no derivative rule for a sparse matrix")
    return _OPERATORS[ufunc](*map(sparse_or_dense, inputs))


def sparse_or_dense(value: Any) -> Any:
    """Return a sparse matrix of any kind as a ``SparseMatrix``, and anything else as an operand."""
    if isinstance(value, SparseMatrix):
        return value
    if not has_sparse([value]):
        return operand(value)
    if value.ndim != 2:
        raise refusal("a sparse array has derivative rules only if it has two axes")
    entries = value.tocoo(copy=True)  # Its owner may write to it later.
    is_spmatrix = isinstance(value, scipy.sparse.spmatrix)
    return SparseMatrix(entries.data, entries.row, entries.col, entries.shape, is_spmatrix)


@dataclass(frozen=True, eq=False)
class SparseMatrix(TracedContainer):
    """``values`` at (``rows``, ``columns``), where those at one place add up. It cannot be written to.

    If it ``is_spmatrix``, it stands for one of SciPy's matrix classes, for which ``*`` means ``@``.
    """

    values: Array
    rows: Indices
    columns: Indices
    shape: tuple[int, int]
    is_spmatrix: bool

    ndim = 2
    __array_ufunc__ = None  # Arrays then leave their operators to this class.

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def T(self) -> "SparseMatrix":
        return replace(self, rows=self.columns, columns=self.rows, shape=self.shape[::-1])

    def transpose(self) -> "SparseMatrix":
        return self.T

    def tocsr(self, copy: bool = False) -> "SparseMatrix":
        """One layout stands for all of SciPy's."""
        return self

    tocsc = tocoo = copy = tocsr

    def toarray(self) -> Array:
        height, width = self.shape
        return scatter(self.values, self._places(), length=height * width).reshape(self.shape)

    def dot(self, other: Any) -> Any:
        return self * other if np.isscalar(other) else self @ other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal(f".{name} of a sparse matrix with traced entries has no derivative rule")

    def _refuse(self, *_: Any) -> Any:
        raise refusal("writing to, comparing or a power of a traced sparse matrix has no derivative rule")

    __setitem__ = __eq__ = __ne__ = __pow__ = __bool__ = _refuse

    def __getitem__(self, index: Any) -> "SparseMatrix":
        """Select rows and columns, as in ``K[free][:, free]``, by products with matrices of ones."""
        of_rows, of_columns = index if isinstance(index, tuple) else (index, slice(None))
        rows = np.arange(self.shape[0])[of_rows]
        columns = np.arange(self.shape[1])[of_columns]
        has_slice = isinstance(of_rows, slice) or isinstance(of_columns, slice)
        if not (has_slice and rows.ndim == columns.ndim == 1):
            raise refusal("a traced sparse matrix can be indexed only by slices, or by a slice and a vector")
        left = _incidence(rows, self.shape[0]).astype(bool)
        right = _incidence(columns, self.shape[1]).astype(bool).T
        return replace(left @ self @ right, is_spmatrix=self.is_spmatrix)

    def __neg__(self) -> "SparseMatrix":
        return replace(self, values=-self.values)

    def __add__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        if not isinstance(other, SparseMatrix):
            return self._plus_dense(other)
        if other.shape != self.shape:
            raise ValueError(f"cannot add sparse matrices of shapes {self.shape} and {other.shape}")
        values = concatenate([self.values, other.values])
        rows = np.concatenate([self.rows, other.rows])
        columns = np.concatenate([self.columns, other.columns])
        return replace(self, values=values, rows=rows, columns=columns)

    def __radd__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        # As in SciPy, the result is of the class of the left operand.
        return other + self if isinstance(other, SparseMatrix) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -sparse_or_dense(other)

    def __rsub__(self, other: Any) -> Any:
        return sparse_or_dense(other) + -self

    def __mul__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        if self.is_spmatrix and np.ndim(other) > 0:
            return self @ other
        return self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        if isinstance(other, SparseMatrix):
            return other * self
        if self.is_spmatrix and np.ndim(other) > 0:
            return other @ self
        return self.multiply(other)

    def __truediv__(self, other: Any) -> "SparseMatrix":
        return self.multiply(1 / operand(other))

    def multiply(self, other: Any) -> "SparseMatrix":
        """Multiply entry by entry, by a number or by a dense array that broadcasts to this shape."""
        factor = sparse_or_dense(other)
        if (
            isinstance(factor, SparseMatrix)
            or np.broadcast_shapes(np.shape(factor), self.shape) != self.shape
        ):
            raise refusal("this entrywise product with a sparse matrix has no derivative rule")
        if np.ndim(factor) > 0:
            factor = np.atleast_2d(factor)
            # Along an axis of length 1, the remainder is always 0.
            factor = factor[self.rows % factor.shape[0], self.columns % factor.shape[1]]
        return replace(self, values=self.values * factor)

    def __matmul__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        if np.ndim(other) > 2:
            raise refusal("a sparse matrix times a stack of matrices has no derivative rule")
        if np.shape(other)[:1] != self.shape[1:]:
            raise ValueError(f"cannot multiply a sparse {self.shape} matrix by the shape {np.shape(other)}")
        if isinstance(other, SparseMatrix):
            return self._times_sparse(other)
        if other.ndim == 1:
            return sparse_product(other, self.values, self.rows, self.columns, length=self.shape[0])
        return sparse_product(other.T, self.values, self.rows, self.columns, length=self.shape[0]).T

    def __rmatmul__(self, other: Any) -> Any:
        other = sparse_or_dense(other)
        if isinstance(other, SparseMatrix):
            return other @ self
        return (self.T @ np.transpose(other)).T

    def _places(self) -> Indices:
        """Return the row-major position of each entry."""
        return self.rows.astype(np.int64) * self.shape[1] + self.columns

    def _plus_dense(self, other: Array) -> Any:
        if not isinstance(other, Tracer) and np.ndim(other) == 0 and other == 0:  # As ``sum`` begins.
            return self
        if self.is_spmatrix or np.ndim(other) == 0:
            raise refusal("this sum of a sparse matrix and a dense value has no derivative rule")
        return self.toarray() + other

    def _times_sparse(self, other: "SparseMatrix") -> "SparseMatrix":
        """Multiply each entry (i, k) by each entry (k, j) of the other, and add up the terms of (i, j)."""
        pairs = (_incidence(self.columns, self.shape[1]) @ _incidence(other.rows, other.shape[0]).T).tocoo()
        values = take(self.values, pairs.row) * take(other.values, pairs.col)
        shape = (self.shape[0], other.shape[1])
        terms = SparseMatrix(values, self.rows[pairs.row], other.columns[pairs.col], shape, self.is_spmatrix)
        places, place_of_term = np.unique(terms._places(), return_inverse=True)
        rows, columns = np.divmod(places, shape[1])
        sums = scatter(values, place_of_term, length=len(places))
        return replace(terms, values=sums, rows=rows, columns=columns)


def _incidence(indices: Indices, length: int) -> Any:
    """Return the sparse matrix whose row k has a one in column ``indices[k]``."""
    count = len(indices)
    return scipy.sparse.csr_array((np.ones(count), indices, np.arange(count + 1)), shape=(count, length))
