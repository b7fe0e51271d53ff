"""JᵀJ for a Jacobian that the user already has: an array, a sparse matrix or an operator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, is_sparse, namespace, panel_entries, scipy_module
from gnopt.checks import finite_array, finite_sparse, working_dtype
from gnopt.errors import InputError
from gnopt.matrices.base import TILE, Costs, Request
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian, StackedJacobian
from gnopt.matrices.rows import Rows
from gnopt.storage import array_digest


def from_jacobian(J: Any) -> GramMatrix:
    """K = JᵀJ for J of shape (m, p): an array, a sparse matrix, or an operator with ``rmatvec``.

    Arrays and sparse matrices are copied. An operator must not change while K is in use.
    """
    panels: list[Any]
    if is_sparse(J):
        J = finite_sparse(J, "J")
    elif not hasattr(J, "matvec"):
        J = finite_array(J, "J")
    if len(J.shape) != 2 or 0 in J.shape:
        raise InputError(f"J must be a matrix with at least one row and one column, but has shape {J.shape}")
    height, width = J.shape
    if hasattr(J, "matvec"):
        panels, costs = [OperatorJacobian(J)], Costs(20 * (height + width), height)
    elif is_sparse(J):
        panels, costs = [SparseJacobian(J)], Costs(40 * J.nnz + width, 20 * J.nnz / width)
    else:
        parts = batches(height, max(256, panel_entries(namespace(J)) // max(min(width, TILE), width // 8)))
        panels, costs = [DenseJacobian(J[part]) for part in parts], Costs(16 * height * width, height)
    jacobian = StackedJacobian(panels, width, panels[0].dtype, panels[0].xp)
    return GramMatrix(jacobian, costs, lambda: {"data": _fingerprint(jacobian)})


class DenseJacobian(Jacobian):
    """A copy of a dense panel."""

    def __init__(self, values: Array) -> None:
        xp = namespace(values)
        super().__init__(values.shape, working_dtype(values.dtype), xp)
        self._values = xp.array(values, self.dtype, order="F")

    def apply(self, vectors: Array) -> Array:
        return self._values @ vectors

    def apply_transpose(self, vectors: Array) -> Array:
        return self._values.T @ vectors

    def columns(self, indices: Indices) -> Array:
        return self._values.T[indices].T.astype(self.dtype, copy=False)

    def rows(self, indices: Indices) -> Rows:
        return Rows.from_dense(self._values[indices].astype(self.dtype, copy=False))


class SparseJacobian(Jacobian):
    """A sparse matrix, which is never made dense."""

    def __init__(self, values: Any) -> None:
        super().__init__(values.shape, working_dtype(values.dtype), namespace(values))
        self._values = scipy_module("sparse", values).csc_array(values, dtype=self.dtype)

    def apply(self, vectors: Array) -> Array:
        return self._values @ vectors

    def apply_transpose(self, vectors: Array) -> Array:
        return self._values.T @ vectors

    def columns(self, indices: Indices) -> Array:
        return self._values[:, indices].toarray()

    def gram_diagonal(self) -> Array:
        return self._values.power(2).sum(axis=0)

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        blocks = (self._values[:, rows].T @ self._values[:, cols] for rows, cols in requests)
        return self.xp.concatenate([block.toarray().ravel() for block in blocks])

    def astype(self, dtype: Any) -> "SparseJacobian":
        return SparseJacobian(self._values.astype(dtype))


class OperatorJacobian(Jacobian):
    """A matrix known only by its products, so that each column costs one."""

    has_entries = False

    def __init__(self, operator: Any) -> None:
        self._operator = scipy_module("sparse.linalg", operator).aslinearoperator(operator)
        if self._operator.dtype.kind == "c":
            raise InputError(f"J must be real, but has dtype {self._operator.dtype}")
        super().__init__(self._operator.shape, working_dtype(self._operator.dtype), namespace(operator))
        self._require_adjoint()

    def apply(self, vectors: Array) -> Array:
        return self.xp.array(finite_array(self._operator.matmat(vectors), "(J @ V)"), self.dtype)

    def apply_transpose(self, vectors: Array) -> Array:
        return self.xp.array(finite_array(self._operator.rmatmat(vectors), "(J.T @ U)"), self.dtype)

    def _require_adjoint(self) -> None:
        rng = np.random.default_rng(0)
        u, v = (self.xp.asarray(rng.standard_normal((length, 1), self.dtype)) for length in self.shape)
        try:
            self._operator.rmatvec(u[:, 0])
        except NotImplementedError:
            raise InputError("J is an operator without rmatvec, which JᵀJ needs") from None
        image, back = self.apply(v), self.apply_transpose(u)
        size = np.linalg.norm(image) + np.linalg.norm(back)
        if abs((u * image).sum() - (back * v).sum()) > 1e-3 * size:
            raise InputError("J's rmatvec is not the transpose of its matvec, so JᵀJ would not be symmetric")


def _fingerprint(jacobian: Jacobian) -> str:
    """A hash of every entry, read a few columns at a time."""
    every = np.arange(jacobian.shape[1])
    parts = batches(len(every), math.ceil(panel_entries(np) / jacobian.shape[0]))
    return array_digest(np.array([array_digest(jacobian.columns(every[part])) for part in parts]))
