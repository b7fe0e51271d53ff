"""The choice between a new factor and iterations, for the many systems of one pattern.

Nobody can tell beforehand how many iterations a system needs. So where a factorisation is dear, iterations
are tried first, for half the time that it would take: with the last factor if there is one, and otherwise
with the diagonal blocks of the reduced system. At worst a step then takes half as long again as it need.
"""

from functools import cached_property

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Sparse
from gnopt.matrices.explicit_jacobians import SparseJacobian, with_values
from gnopt.optimize.sparse.iteration import ConjugateGradients, Task
from gnopt.optimize.sparse.normal import NormalEquations
from gnopt.optimize.sparse.square import SquareSolver

UNDAMPED = 1e-28
"""A shift of this share of the diagonal changes no step that rounding leaves any meaning."""

_NEWTON_SHIFT = 1e-20
"""Up to this share of the diagonal, a square system's shifts are taken for none."""

_SAFE_SHIFT = 1e5
"""With shifts this many times the least that rounding allows, a factor's solution needs no refinement."""

_REFINED = 1e-12
"""The share of the decrease that refinement may leave. Each of its iterations gains several digits."""

_FEWEST_WITH_OLD_FACTOR = 10
_FEWEST_WITH_BLOCKS = 40
"""Iterations are tried only if they may take this many. Fewer would seldom be enough."""

_MOST_ITERATIONS = 2000
"""Beyond this many, a new linearisation is worth more than a better solve."""

_CALLS_WORK = 5e4
_VECTOR_PASSES = 4
"""An iteration's work besides its products: calls to NumPy, and passes over a row and a column of A."""


class SparseSolver:
    """What the systems of one pattern share: its analysis, and the latest factor.

    ``error`` is the relative error of A's entries, as from differences. No step follows a slope below that.
    """

    def __init__(self, A: Sparse, error: float = 0.0) -> None:
        self.error = error
        self._first = A
        self.factorized: tuple[Array, Array] | None = None
        self.has_old_factor_failed = False

    def has_pattern_of(self, A: Sparse) -> bool:
        first = self._first
        return np.array_equal(A.indptr, first.indptr) and np.array_equal(A.indices, first.indices)

    @cached_property
    def normal(self) -> NormalEquations:
        return NormalEquations(self._first, self.error)

    @cached_property
    def square(self) -> SquareSolver:
        return SquareSolver(self._first)


class SparseSystem:
    """For one A in ``canonical`` form with the solver's pattern. Only its ``free`` columns get a step.

    ``has_converged`` turns False once a solve has been cut short at ``most_iterations``.
    """

    def __init__(
        self,
        solver: SparseSolver,
        A: Sparse,
        norms: Array,
        free: Array,
        most_iterations: int = _MOST_ITERATIONS,
    ) -> None:
        self.has_converged = True
        self._solver = solver
        self._most_iterations = most_iterations
        self._moves = free & (norms > 0)
        if not free.all():
            # Zeros keep the pattern, and with it the analysis.
            A = with_values(A, A.data * free[A.indices])
        self._A = SparseJacobian(A)
        self._norms = np.where(self._moves, norms, 1)
        self._diagonal = self._norms**2
        self._iterations = 0  # Of the earlier solves, which one factor might have spared.

    def solve(self, b: Array, shifts: Array, tolerance: float) -> Array:
        """Return the v that minimises ‖b + Av‖² + Σ shiftⱼ·vⱼ², but for this share of the decrease."""
        # Near a root b is so small that its square could underflow.
        scale = abs(b).max()
        if not 0 < scale < np.inf:
            return np.zeros(len(shifts))
        task = Task(b / scale, np.zeros(len(shifts)), self._bounded(shifts), tolerance, self._solver.error)
        v = self._by_newton(task)
        if v is None:
            v = self._by_normal_equations(task)
        return scale * v

    def solve_normal(self, right_side: Array, shifts: Array, tolerance: float) -> Array:
        """Return (AᵀA + diag(shifts))⁻¹·right_side."""
        b = np.zeros(self._A.shape[0])
        return self._by_normal_equations(Task(b, right_side * self._moves, self._bounded(shifts), tolerance))

    def log_determinant(self, shifts: Array) -> float | None:
        """Return that of AᵀA + diag(shifts), or None if no factor of all of it is in use."""
        normal = self._solver.normal
        if not normal.is_whole or len(normal.left_out):
            return None
        self._factorize(self._bounded(shifts), is_whole=True)
        return float(np.log(normal.pivots).sum())

    def _bounded(self, shifts: Array) -> Array:
        """Return the shifts, short of overflow, and with 1 for each column that is zero."""
        return np.where(self._moves, np.minimum(shifts, self._diagonal / UNDAMPED**2), 1)

    def _by_newton(self, task: Task) -> Array | None:
        rows, count = self._A.shape
        is_newton = rows == count and (task.shifts <= _NEWTON_SHIFT * self._diagonal).all()
        if not is_newton or not self._solver.square.is_suitable:
            return None
        return self._solver.square.step(self._A.values, self._norms, task.b, task.tolerance)

    def _by_normal_equations(self, task: Task) -> Array:
        v = self._without_new_factor(task)
        if v is not None:
            return v

        normal = self._solver.normal
        self._factorize(task.shifts, is_whole=True)
        self._iterations = 0
        is_safe = (task.shifts >= _SAFE_SHIFT * normal.least_shift * self._diagonal).all()
        if is_safe and not len(normal.left_out):
            return normal.solve(task.pull - self._A.apply_transpose(task.b))
        iteration = self._iteration(task._replace(tolerance=min(task.tolerance, _REFINED)), is_close=True)
        self.has_converged &= iteration.converges_by(self._most_iterations)
        return iteration.v

    def _without_new_factor(self, task: Task) -> Array | None:
        """Return the solution by iterations, or None if a new factor is to be made."""
        solver = self._solver
        normal = solver.normal
        if normal.is_whole and self._is_factorized(task.shifts):
            return None
        if solver.has_old_factor_failed:
            # A is changing quickly, so the next system goes straight to a factor of its own.
            solver.has_old_factor_failed = False
            return None

        iteration_work = _CALLS_WORK + 2 * self._A.values.nnz + _VECTOR_PASSES * sum(self._A.shape)
        iteration_work += normal.solve_work
        fewest = _FEWEST_WITH_OLD_FACTOR if normal.is_whole else _FEWEST_WITH_BLOCKS
        iteration = None
        for work in normal.works():
            patience = min(work / 2 / iteration_work - self._iterations, self._most_iterations)
            if patience < fewest:
                continue
            if not normal.is_whole:
                self._factorize(task.shifts, is_whole=False)
            iteration = iteration or self._iteration(task, is_close=False)
            if iteration.converges_by(patience):
                self._iterations += iteration.count
                return iteration.v
        if iteration is not None and normal.whole is None:
            self.has_converged = False
            return iteration.v
        solver.has_old_factor_failed = iteration is not None and normal.is_whole
        return None

    def _iteration(self, task: Task, is_close: bool) -> ConjugateGradients:
        def precondition(gradient: Array) -> Array:
            # An old factor may be of other free columns.
            return self._solver.normal.solve(gradient) * self._moves

        return ConjugateGradients(self._A, self._norms, task, precondition, is_close)

    def _is_factorized(self, shifts: Array) -> bool:
        if self._solver.factorized is None:
            return False
        diagonal, old_shifts = self._solver.factorized
        # Each system has a diagonal of its own, which so tells whose the factor is.
        return diagonal is self._diagonal and np.array_equal(self._floored(shifts), self._floored(old_shifts))

    def _floored(self, shifts: Array) -> Array:
        return np.maximum(shifts, self._solver.normal.least_shift * self._diagonal)

    def _factorize(self, shifts: Array, is_whole: bool) -> None:
        normal = self._solver.normal
        if normal.is_whole != is_whole or not self._is_factorized(shifts):
            normal.factorize(self._A.values.data, shifts, self._diagonal, is_whole)
            self._solver.factorized = (self._diagonal, shifts)


def canonical(A: Sparse) -> Sparse:
    """Return A in float64 and in compressed rows, with sorted indices and no duplicates."""
    if not isinstance(A, scipy.sparse.csr_array) or A.dtype != np.float64:
        A = scipy.sparse.csr_array(A, dtype=np.float64)
    if not A.has_canonical_format:
        A = A.copy()
        A.sum_duplicates()
    return A
