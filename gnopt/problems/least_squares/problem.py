"""A least-squares problem, as the optimiser sees it."""

import copy

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import ExplicitJacobian
from gnopt.problems.least_squares.dense_model import DenseModel
from gnopt.problems.least_squares.jacobians import Jacobians, Point
from gnopt.problems.least_squares.large_model import LargeModels, is_large
from gnopt.problems.least_squares.model import FAINT, LEAP, ResidualModel
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.trail import Trail


class LeastSquares:
    """The problem for one descent. Its only state is ``latest``, the model at the last accepted point."""

    def __init__(self, residual: Residual, jacobians: Jacobians, loss: Loss, tol: float) -> None:
        self.residual = residual
        self.jacobians = jacobians
        self.loss = loss
        self.tol = tol
        self._large_models = LargeModels()
        self.latest: ResidualModel | None = None

    def afresh(self) -> "LeastSquares":
        """Return the same problem, without a memory of any descent."""
        problem = copy.copy(self)
        problem.latest = None
        return problem

    def value(self, x: Array) -> float:
        if not np.isfinite(x).all():
            return np.nan
        r = self.residual.tried(x)
        return self.loss.cost(r) if np.isfinite(r).all() else np.nan

    def probed_value(self, x: Array) -> float:
        """Return the cost at a point that only a check needs, or infinity where there is none."""
        if not np.isfinite(x).all():
            return np.inf
        r = self.residual.probed(x)
        return self.loss.cost(r) if np.isfinite(r).all() else np.inf

    def linearize(self, x: Array, iteration: int) -> ResidualModel | None:
        point = self.point(x)
        if point is None:
            return None
        if self.latest is None:
            trail = Trail.starting_at(x)
        elif self._has_leapt_onto_a_plateau(self.latest.point, point):
            return None
        else:
            trail = self.latest.onward_trail()
        trail = trail.through(x, point.norms)
        if is_large(point.A):
            self.latest = self._large_models.at(self, point, trail)
        else:
            self.latest = DenseModel(self, point, trail)
        return self.latest

    def point(self, x: Array) -> Point | None:
        """Return the residual and its Jacobian at x, or None if the Jacobian is not finite."""
        r = self.residual(x)
        point = self._weighted(x, r, self.jacobians.at(x, r))
        lacks_slope = ~np.isfinite(point.norms)
        if not lacks_slope.any():
            return point

        # At a bound or at the edge of the domain, a slope may be infinite, as that of √x is, or 0·∞, as that
        # of cos √x is. The one just inside points the same way.
        room = np.minimum(np.maximum(abs(x), 1e-6), self.residual.upper - self.residual.lower)
        steps = 1e-10 * room
        inward = self._inward(x)
        for j in np.flatnonzero(lacks_slope & (inward == 0)).tolist():
            inward[j] = self._into_the_domain(x, j, steps[j])
        if inward.any():
            inside = x + inward * steps
            point = self._weighted(x, r, self.jacobians.at(inside, self.residual(inside)))
        return point if np.isfinite(point.norms).all() else None

    def _weighted(self, x: Array, r: Array, J: ExplicitJacobian) -> Point:
        weights = np.sqrt(self.loss.weights(r))
        A = J if self.loss.name == "linear" else J.scaled_rows(weights)
        return Point(x, r, J, self.jacobians.source, weights, A, A.column_norms())

    def _inward(self, x: Array) -> Array:
        """Return 1 for a parameter on its lower bound, −1 for one on its upper bound, and otherwise 0."""
        return (x <= self.residual.lower).astype(float) - (x >= self.residual.upper)

    def _into_the_domain(self, x: Array, j: int, step: float) -> int:
        """Return 1 if the residual is defined only above x[j], −1 if only below, and otherwise 0."""
        offset = np.zeros(len(x))
        offset[j] = step
        is_defined_above = np.isfinite(self.probed_value(x + offset))
        is_defined_below = np.isfinite(self.probed_value(x - offset))
        return int(is_defined_above) - int(is_defined_below)

    def _has_leapt_onto_a_plateau(self, old: Point, new: Point) -> bool:
        """Return whether a parameter has leapt to where it has no effect, and whence no step returns."""
        has_leapt = (abs(new.x - old.x) > LEAP * abs(old.x)) & (old.x != 0)
        has_died = new.norms < FAINT * old.norms
        is_off_bounds = self._inward(new.x) == 0
        return bool((has_leapt & has_died & is_off_bounds).any() and new.r.any())
