"""The model for a Jacobian that is too large for an SVD: sparse, an operator, or a large array."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.model import ResidualModel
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

    def at(self, problem: "LeastSquares", point: Point, trail: Trail) -> ResidualModel:
        return LargeModel(problem, point, trail)


class LargeModel(ResidualModel):
    """Its ``slope`` is only a lower bound, since the true one would cost a solve."""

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
