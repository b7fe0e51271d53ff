"""The ways to find the v that minimises ‖b + Av‖² + λ‖v‖² when A is an operator or a large array."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.linalg import norm
from scipy.sparse.linalg import LinearOperator, cg

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import ExplicitJacobian, OperatorJacobian, SparseJacobian
from gnopt.matrices.from_jacobian import from_jacobian
from gnopt.optimize.sparse.system import SparseSolver, SparseSystem, canonical
from gnopt.optimize.systems import KrylovSystem
from gnopt.solvers.approximation import Settings

# Plain conjugate gradients go on for as long as each round of iterations cuts the error by this factor.
_ROUND = 50
_LEAST_CUT = 5
_TOLERANCE = 1e-8
# Reading this many entries of an operator takes some seconds.
_MOST_READ_ENTRIES = 1 << 27


def large_system(A: ExplicitJacobian, looseness: float) -> Any:
    """Return a system with ``against(b, λ)``. ``looseness`` is the share of the decrease that may be left."""
    if isinstance(A, OperatorJacobian):
        return _OperatorSystem(A, looseness)
    return _PreconditionedSystem(A, looseness)


def sparse_entries(A: OperatorJacobian) -> SparseJacobian | None:
    """Return an operator's entries, or None if they are not sparse or would take long to read."""
    rows, count = A.shape
    return A.to_sparse() if rows * count <= _MOST_READ_ENTRIES else None


class _EntriesSystem:
    """By a sparse solver, for the entries that were read from an operator."""

    def __init__(self, A: SparseJacobian, looseness: float) -> None:
        values = canonical(A.values)
        self._everywhere = np.ones(A.shape[1], bool)
        self._system = SparseSystem(SparseSolver(values), values, A.column_norms(), self._everywhere)
        self._looseness = looseness

    def against(self, b: Array, damping: float) -> Array:
        return self._system.solve(b, damping * self._everywhere, self._looseness)


class _PreconditionedSystem:
    """By conjugate gradients on AᵀA, with the preconditioner that gnopt's solvers choose."""

    def __init__(self, A: ExplicitJacobian, looseness: float) -> None:
        self._A = A
        self._krylov = KrylovSystem(from_jacobian(A.values), "auto", Settings(), looseness)

    def against(self, b: Array, damping: float) -> Array:
        return self._krylov.descend(self._A.apply_transpose(b), damping).velocity


class _OperatorSystem:
    """By plain conjugate gradients, or if those are slow, from its sparse entries or with a preconditioner.

    The preconditioners for an operator are of low rank. They suit a network, whose spectrum falls quickly.
    For a discretised equation, whose spectrum is flat, they are worse than none once λ is small.
    """

    def __init__(self, A: OperatorJacobian, looseness: float) -> None:
        self._A = A
        self._looseness = looseness

    def against(self, b: Array, damping: float) -> Array:
        plain, has_converged = self._by_plain_iteration(b, damping)
        if has_converged:
            return plain

        def objective(v: Array) -> float:
            change = self._A.apply(v)
            return float(change @ (2 * b + change) + damping * v @ v)

        return min(plain, self._stronger.against(b, damping), key=objective)

    def _by_plain_iteration(self, b: Array, damping: float) -> tuple[Array, bool]:
        A = self._A.values
        count = A.shape[1]
        K = LinearOperator((count, count), lambda v: A.rmatvec(A.matvec(v)) + damping * v, dtype=float)
        # Near a root the gradient is so small that its square could underflow.
        gradient = A.rmatvec(b)
        scale = abs(gradient).max() or 1.0
        target = -gradient / scale

        v = np.zeros(count)
        error = norm(target)
        while True:
            improved, iterations_unfinished = cg(K, target, v, rtol=_TOLERANCE, maxiter=_ROUND)
            if not np.isfinite(improved).all():
                return scale * v, False
            v = improved
            new_error = norm(target - K @ v)
            if not iterations_unfinished or not new_error < error / _LEAST_CUT:
                return scale * v, not iterations_unfinished
            error = new_error

    @cached_property
    def _stronger(self) -> Any:
        entries = sparse_entries(self._A)
        if entries is None:
            return _PreconditionedSystem(self._A, self._looseness)
        return _EntriesSystem(entries, self._looseness)
