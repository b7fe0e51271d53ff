"""The models for a Jacobian that is too large for an SVD. ``sparse_model`` has that for a sparse one."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian, SparseJacobian
from gnopt.optimize.sparse.system import SparseSolver, canonical
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.model import ResidualModel
from gnopt.problems.least_squares.sparse_model import SparseModel
from gnopt.problems.least_squares.steps import large_system
from gnopt.problems.least_squares.trail import Trail

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares

# An SVD is affordable if the Jacobian has at most this many rows, or this many columns.
_SVD_SIDE = 1000
# A full step is undamped. This stands in for zero, so that the system of a singular J can still be solved.
_FULL_STEP_DAMPING = 1e-20
# An iterative solve may leave this share of a step's decrease, and less as the slope flattens.
_LOOSEST_SOLVE = 0.01


def is_large(A: ExplicitJacobian) -> bool:
    """Return whether A is beyond an SVD."""
    return not isinstance(A, DenseJacobian) or min(A.shape) > _SVD_SIDE


class LargeModels:
    """Makes the large models of one fit. It outlasts every restart, so it can keep what they share."""

    def __init__(self) -> None:
        self._solver: SparseSolver | None = None

    def at(self, problem: "LeastSquares", point: Point, trail: Trail) -> ResidualModel:
        if not isinstance(point.A, SparseJacobian):
            return LargeModel(problem, point, trail)
        A = canonical(point.A.values)
        error = problem.jacobians.rounding
        if self._solver is None or self._solver.error != error or not self._solver.has_pattern_of(A):
            self._solver = SparseSolver(A, error)
        return SparseModel(problem, point._replace(A=SparseJacobian(A)), trail, self._solver)


class LargeModel(ResidualModel):
    """For an operator or an array. Its ``slope`` is a lower bound, since the true one would cost a solve."""

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail) -> None:
        super().__init__(problem, point, trail)
        self.slope = self.steepest(self.norms) / (self.size or 1)

    @cached_property
    def reducible(self) -> float:
        full_step = self._against(self.b, _FULL_STEP_DAMPING, self.free)
        return max(self.steepest(self.norms), float(norm(self.A.apply(full_step))))

    def _new_system(self, free: Array) -> Any:
        scaled = self.A.scaled_columns(1 / self._scales)
        if not free.all():
            scaled = scaled.selected_columns(free)
        return large_system(scaled, looseness=min(_LOOSEST_SOLVE, self.slope))
