"""JᵀJ for a Jacobian that the user already has: an array, a sparse matrix or an operator."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import (
    Array,
    Sparse,
    batches,
    copy_by_columns,
    is_sparse,
    namespace,
    panel_entries,
    scipy_module,
)
from gnopt.checks import finite_array, finite_sparse, working_dtype
from gnopt.errors import InputError
from gnopt.matrices.base import TILE, Costs
from gnopt.matrices.explicit_jacobians import DenseJacobian, OperatorJacobian, SparseJacobian
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian, StackedJacobian
from gnopt.storage import array_digest

_FEWEST_PANEL_ROWS = 256
"""A panel's rows are the inner dimension of its matrix products, which BLAS does badly if that is short."""

_ADJOINT_RTOL = 1e-3
"""Far above the rounding of an operator in float32, and far below the effect of a wrong transpose."""


def from_jacobian(J: Any) -> GramMatrix:
    """K = JᵀJ for J of shape (m, p): an array, a sparse matrix, or an operator with ``rmatvec``.

    Arrays and sparse matrices are copied. An operator must not change while K is in use.
    """
    if is_sparse(J):
        J = finite_sparse(J, "J", "csc")
    elif not hasattr(J, "matvec"):
        J = finite_array(J, "J")
    if len(J.shape) != 2 or 0 in J.shape:
        raise InputError(f"J must be a matrix with at least one row and one column, but has shape {J.shape}")

    if hasattr(J, "matvec"):
        return _from_operator(J)
    if is_sparse(J):
        return _from_sparse(J)
    return _from_array(J)


# Costs count the multiply-adds of a matrix product that would take as long. K·v reads J twice, and is bound
# by memory, so an entry that it reads counts for about 8 if J is dense and 20 if it is sparse.


def _from_array(J: Array) -> GramMatrix:
    rows, count = J.shape
    xp = namespace(J)
    # A panel is read a tile's columns at a time. A very wide one is kept within eight such sizes in all.
    columns_at_once = max(min(count, TILE), count // 8)
    panel_rows = max(_FEWEST_PANEL_ROWS, panel_entries(xp) // columns_at_once)
    panels = []
    for run in batches(rows, panel_rows):
        panels.append(DenseJacobian(copy_by_columns(J[run], working_dtype(J.dtype))))
    return _gram_matrix(panels, Costs(product=16 * rows * count, entry=rows))


def _from_sparse(J: Sparse) -> GramMatrix:
    count = J.shape[1]
    by_columns = scipy_module("sparse", J).csc_array(J, dtype=working_dtype(J.dtype))
    by_columns.sum_duplicates()
    costs = Costs(product=40 * J.nnz + count, entry=20 * J.nnz / count)
    return _gram_matrix([SparseJacobian(by_columns)], costs, _SparseGramMatrix)


def _from_operator(J: Any) -> GramMatrix:
    rows, count = J.shape
    return _gram_matrix([_CheckedOperator(J)], Costs(product=20 * (rows + count), entry=rows))


def _gram_matrix(panels: Sequence[Jacobian], costs: Costs, kind: type[GramMatrix] = GramMatrix) -> GramMatrix:
    first = panels[0]
    jacobian = StackedJacobian(panels, first.shape[1], first.dtype, first.xp)
    return kind(jacobian, costs, origin=lambda: {"data": _fingerprint(jacobian)})


class _SparseGramMatrix(GramMatrix):
    """JᵀJ for a J in compressed columns, which is the only panel."""

    @cached_property
    def sparse_terms(self) -> int:  # type: ignore[override]
        """A row of J with n entries adds n² terms to K."""
        J = self.jacobian.panels[0].values
        return int((self.xp.bincount(J.indices, minlength=1) ** 2).sum())

    def sparse_entries(self) -> Sparse:
        J = self.jacobian.panels[0].values
        return (J.T @ J).tocsr()


class _CheckedOperator(OperatorJacobian):
    """An operator whose products must be real, finite and each other's transposes."""

    def __init__(self, operator: Any) -> None:
        super().__init__(scipy_module("sparse.linalg", operator).aslinearoperator(operator))
        if self.values.dtype.kind == "c":
            raise InputError(f"J must be real, but has dtype {self.values.dtype}")
        self._require_adjoint()

    def apply(self, vectors: Array) -> Array:
        return self.xp.array(finite_array(self.values.matmat(vectors), "(J @ V)"), self.dtype)

    def apply_transpose(self, vectors: Array) -> Array:
        return self.xp.array(finite_array(self.values.rmatmat(vectors), "(J.T @ U)"), self.dtype)

    def _require_adjoint(self) -> None:
        """Test that u·(Jv) = (Jᵀu)·v for random u and v."""
        rng = np.random.default_rng(0)
        u = self.xp.asarray(rng.standard_normal((self.shape[0], 1), self.dtype))
        v = self.xp.asarray(rng.standard_normal((self.shape[1], 1), self.dtype))
        try:
            self.values.rmatvec(u[:, 0])
        except NotImplementedError:
            raise InputError("J is an operator without rmatvec, which JᵀJ needs") from None
        Jv = self.apply(v)
        Jtu = self.apply_transpose(u)
        mismatch = abs((u * Jv).sum() - (Jtu * v).sum())
        if mismatch > _ADJOINT_RTOL * (np.linalg.norm(Jv) + np.linalg.norm(Jtu)):
            raise InputError("J's rmatvec is not the transpose of its matvec, so JᵀJ would not be symmetric")


def _fingerprint(jacobian: Jacobian) -> str:
    """Return a hash of every entry, read a few columns at a time."""
    rows, count = jacobian.shape
    digests = []
    for run in batches(count, math.ceil(panel_entries(np) / rows)):
        digests.append(array_digest(jacobian.columns(np.arange(run.start, run.stop))))
    return array_digest(np.array(digests))
