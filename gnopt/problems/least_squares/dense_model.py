"""The model for a Jacobian that is small enough for an SVD."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gnopt.backend import Array
from gnopt.optimize.singular import SingularSystem
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.model import FAINT, ResidualModel
from gnopt.problems.least_squares.trail import Trail

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares

# On the Puromycin data, Michaelis-Menten fits from 31 far starts found the minimum 13 times with no limit,
# 18 times with a limit of 3, and 25 times with this one.
_FLUKE_GAIN = 2.0


class DenseModel(ResidualModel):
    is_dense = True

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail) -> None:
        super().__init__(problem, point, trail)
        self._examine()

    @cached_property
    def reducible(self) -> float:
        if self.is_regular:  # Then every scaling of the columns shows the same range.
            return self.slope * self.size
        return self._reducible_within(self.normalized)

    def is_fluke(self, x: Array, gain: float) -> bool:
        """A parameter that changes sign, and gains far more than J foretold, may have jumped over a pole.

        Beyond one, as of t/(k + t) at k < 0, lie poor minima from which no descent returns.
        """
        return gain > _FLUKE_GAIN and bool((x * self.x < 0).any())

    def _examine(self) -> None:
        """Set the slope, and note the rank in the trail."""
        system = self._system(self.free)
        self._note_rank(system.count_above(FAINT))
        self.slope = self._reducible_within(system) / (self.size or 1)

    def _note_rank(self, clear_rank: int) -> None:
        if clear_rank > self.trail.best_rank:
            self.trail = self.trail._replace(best_rank=clear_rank)

    def _reducible_within(self, system: SingularSystem) -> float:
        coordinates = self.projected(self.b).dot(system.left).tolist()
        return math.hypot(*coordinates[: self.rank(system)])

    def _new_system(self, free: Array) -> Any:
        if free is self.problem.residual.everywhere:
            return SingularSystem(self.factor / self._scales)
        return self.decomposed(self._scales, free)
