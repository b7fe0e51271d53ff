"""Jacobians that are at hand as an array, a sparse matrix or a ``LinearOperator``.

This is the one place where those three differ. ``from_jacobian`` and ``least_squares`` both use it.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from gnopt.backend import Array, Indices, Sparse, batches, dots, is_sparse, namespace
from gnopt.checks import working_dtype
from gnopt.matrices.base import Request
from gnopt.matrices.jacobian import Jacobian, sparse_gram_entries
from gnopt.matrices.rows import Rows

_NORM_SAMPLES = 16
"""This many random combinations of rows give each column's norm to about 20%, which is enough for a scale."""

_COLUMNS_AT_ONCE = 64
"""An operator is read in blocks of this many columns, so that one that is not sparse shows it early."""

_CACHED_ENTRIES = 1 << 15
"""A run of rows with this many entries stays in a core's cache, with its copy."""

_SPARSE_SHARE = 0.05
"""The share of nonzero entries below which sparse storage and a sparse factor pay."""


class ExplicitJacobian(Jacobian):
    """The matrix ``values``, which is neither copied nor checked. Its products also take single vectors.

    The methods that it adds to ``Jacobian`` serve fits, and work on the host only.
    """

    def __init__(self, values: Any) -> None:
        super().__init__(values.shape, working_dtype(values.dtype), namespace(values))
        self.values = values

    def apply(self, vectors: Array) -> Array:
        return self.values @ vectors

    def apply_transpose(self, vectors: Array) -> Array:
        return self.values.T @ vectors

    @abstractmethod
    def scaled_rows(self, factors: Array) -> "ExplicitJacobian":
        """Return diag(factors)·A."""

    @abstractmethod
    def scaled_columns(self, factors: Array) -> "ExplicitJacobian":
        """Return A·diag(factors)."""

    @abstractmethod
    def to_dense(self) -> Array:
        """Return A as an array, which may be ``values`` itself."""

    def selected_rows(self, rows: Array) -> "ExplicitJacobian":
        """Return ``A[rows]``."""
        return type(self)(self.values[rows])

    def selected_columns(self, is_selected: Array) -> "ExplicitJacobian":
        """Return ``A[:, is_selected]`` for a boolean mask."""
        return type(self)(self.values[:, is_selected])

    @abstractmethod
    def column_norms(self) -> Array:
        """Return the norm of each column; for an operator, an estimate."""

    @abstractmethod
    def term_sizes(self, x: Array, column_norms: Array) -> Array:
        """Return |A|·|x|, the size of the terms in each entry of A·x, which sets its rounding error."""

    def to_sparse(self) -> "SparseJacobian | None":
        """Return A in sparse storage, or None as soon as it proves not to be sparse."""
        blocks = []
        for block in self._column_blocks():
            if np.count_nonzero(block) > _SPARSE_SHARE * block.size:
                return None
            blocks.append(scipy.sparse.csc_array(block))
        return SparseJacobian(scipy.sparse.hstack(blocks, format="csr"))

    def _column_blocks(self) -> Iterator[Array]:
        for run in batches(self.shape[1], _COLUMNS_AT_ONCE):
            yield self.values[:, run]


class DenseJacobian(ExplicitJacobian):
    """An array."""

    def columns(self, indices: Indices) -> Array:
        # Taken as rows of the transpose, each column of the result is contiguous.
        return self.values.T[indices].T.astype(self.dtype, copy=False)

    def gram_diagonal(self) -> Array:
        values = self.values.astype(self.dtype, copy=False)
        return dots(values, values, -2)

    def rows(self, indices: Indices) -> Rows:
        return Rows.from_dense(self.values[indices].astype(self.dtype, copy=False))

    def column_norms(self) -> Array:
        return np.sqrt(np.einsum("ij,ij->j", self.values, self.values))

    def term_sizes(self, x: Array, column_norms: Array) -> Array:
        magnitudes = abs(x)
        runs = batches(self.shape[0], max(1, _CACHED_ENTRIES // self.shape[1]))
        return np.concatenate([abs(self.values[run]) @ magnitudes for run in runs])

    def scaled_rows(self, factors: Array) -> "DenseJacobian":
        return DenseJacobian(factors[:, None] * self.values)

    def scaled_columns(self, factors: Array) -> "DenseJacobian":
        return DenseJacobian(self.values * factors)

    def to_dense(self) -> Array:
        return self.values


class SparseJacobian(ExplicitJacobian):
    """A sparse array in CSR or CSC form."""

    def columns(self, indices: Indices) -> Array:
        return self._sparse_columns(indices).toarray()

    def apply_transpose(self, vectors: Array) -> Array:
        return self._transposed @ vectors

    @cached_property
    def _transposed(self) -> Sparse:
        """It shares the values' memory, but takes longer to make than a small product does."""
        return self.values.T

    def gram_diagonal(self) -> Array:
        return self.values.power(2).sum(axis=0)

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        return sparse_gram_entries(self._sparse_columns, requests)

    def astype(self, dtype: Any) -> Self:
        return type(self)(self.values.astype(dtype))

    def column_norms(self) -> Array:
        squares = with_values(self.values, self.values.data**2)
        return np.sqrt(squares.T @ np.ones(self.shape[0]))

    def term_sizes(self, x: Array, column_norms: Array) -> Array:
        return with_values(self.values, abs(self.values.data)) @ abs(x)

    def scaled_rows(self, factors: Array) -> "SparseJacobian":
        # A product with a diagonal matrix would drop zeros, and so change the pattern.
        rows = self.values.tocsr()
        return SparseJacobian(with_values(rows, rows.data * np.repeat(factors, np.diff(rows.indptr))))

    def scaled_columns(self, factors: Array) -> "SparseJacobian":
        return SparseJacobian(self.values @ scipy.sparse.diags_array(factors))

    def to_dense(self) -> Array:
        return self.values.toarray()

    def to_sparse(self) -> Self:
        return self

    def _sparse_columns(self, indices: Indices) -> Sparse:
        return self.values[:, indices]


class OperatorJacobian(ExplicitJacobian):
    """A ``LinearOperator``. It is known only by its products, so that each column costs one."""

    has_entries = False

    def scaled_rows(self, factors: Array) -> "OperatorJacobian":
        return OperatorJacobian(aslinearoperator(scipy.sparse.diags_array(factors)) @ self.values)

    def scaled_columns(self, factors: Array) -> "OperatorJacobian":
        return OperatorJacobian(self.values @ aslinearoperator(scipy.sparse.diags_array(factors)))

    def selected_rows(self, rows: Array) -> "OperatorJacobian":
        selection = scipy.sparse.eye_array(self.shape[0], format="csr")[rows]
        return OperatorJacobian(aslinearoperator(selection) @ self.values)

    def selected_columns(self, is_selected: Array) -> "OperatorJacobian":
        selection = scipy.sparse.eye_array(self.shape[1], format="csc")[:, is_selected]
        return OperatorJacobian(self.values @ aslinearoperator(selection))

    def column_norms(self) -> Array:
        # For a standard normal g, the mean of (aᵀg)² is ‖a‖².
        combinations = np.random.default_rng(0).standard_normal((self.shape[0], _NORM_SAMPLES))
        return np.linalg.norm(self.apply_transpose(combinations), axis=1) / _NORM_SAMPLES**0.5

    def term_sizes(self, x: Array, column_norms: Array) -> Array:
        # Without the entries, every row is taken to be of average size.
        rows = self.shape[0]
        return np.full(rows, np.linalg.norm(column_norms * x) / rows**0.5)

    def to_dense(self) -> Array:
        return np.hstack(list(self._column_blocks()))

    def _column_blocks(self) -> Iterator[Array]:
        count = self.shape[1]
        for run in batches(count, _COLUMNS_AT_ONCE):
            yield self.apply(np.eye(count, run.stop - run.start, -run.start))


def with_values(pattern: Sparse, values: Array) -> Sparse:
    """Return the compressed matrix with this pattern and these values. Nothing is copied or checked."""
    matrix = copy.copy(pattern)
    matrix.data = values
    return matrix


def as_jacobian(values: Any) -> ExplicitJacobian:
    """Return the ``Jacobian`` for an array, a sparse array or a ``LinearOperator``."""
    if hasattr(values, "matvec"):
        return OperatorJacobian(values)
    if is_sparse(values):
        return SparseJacobian(values)
    return DenseJacobian(values)
