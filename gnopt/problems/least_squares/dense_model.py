"""The model for a Jacobian that is small enough for an SVD."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.optimize.singular import SingularSystem
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.model import FAINT, ResidualModel
from gnopt.problems.least_squares.trail import Trail

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares


class DenseModel(ResidualModel):
    is_dense = True

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail) -> None:
        super().__init__(problem, point, trail)
        system = self._system(self.free)
        clear_rank = int((system.values > FAINT).sum())
        self.trail = replace(trail, best_rank=max(trail.best_rank, clear_rank))
        self.slope = self._reducible_within(system) / (self.size or 1)

    @cached_property
    def reducible(self) -> float:
        return self._reducible_within(self.normalized)

    def _reducible_within(self, system: SingularSystem) -> float:
        return float(norm(self.b @ system.left[:, : self.rank(system)]))

    def _new_system(self, free: Array) -> SingularSystem:
        return self.decomposed(self._scales, free)
