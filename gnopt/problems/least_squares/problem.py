"""A least-squares problem, as the optimiser sees it."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.kernels.fitting import has_leapt_and_faded
from gnopt.kernels.tall import all_finite
from gnopt.matrices.explicit_jacobians import ExplicitJacobian
from gnopt.problems.least_squares.dense_model import DenseModel
from gnopt.problems.least_squares.gram_model import GramModel, is_large_array
from gnopt.problems.least_squares.jacobians import Jacobians, Point
from gnopt.problems.least_squares.large_model import LargeModels, is_large
from gnopt.problems.least_squares.model import FAINT, LEAP, ResidualModel
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.tall_model import TallJacobian, TallModel, is_tall
from gnopt.problems.least_squares.trail import Trail

# A draft of J serves while the slope, and its own least singular value, are this many times its error.
_DRAFT_MARGIN = 200


class OutOfTrials(Exception):
    """The search may try no more points."""


class LeastSquares:
    """The problem for one descent. Its only state is ``latest``, the model at the last accepted point.

    ``loosened(x, gradient, rows)`` gives a tolerance that also ends the fit, if that is a success.
    ``max_trials`` limits the residual's ``trials``.
    """

    def __init__(
        self,
        residual: Residual,
        jacobians: Jacobians,
        loss: Loss,
        tol: float,
        loosened: Callable[[Array, Array, int], float] | None = None,
        max_trials: int | None = None,
    ) -> None:
        self.residual = residual
        self.jacobians = jacobians
        self.loss = loss
        self.is_unweighted = loss.name == "linear"
        self.tol = tol
        self.loosened = loosened
        self.max_trials = max_trials
        self._large_models = LargeModels()
        self.latest: ResidualModel | None = None

    def afresh(self) -> "LeastSquares":
        """Return the same problem, without a memory of any descent."""
        problem = copy.copy(self)
        problem.latest = None
        return problem

    @property
    def is_out_of_trials(self) -> bool:
        return self.max_trials is not None and self.residual.trials >= self.max_trials

    def value(self, x: Array) -> float:
        if self.is_out_of_trials:
            raise OutOfTrials
        self.residual.trials += 1
        if not all_finite(x):
            return np.nan
        r = self.residual.tried(x)
        return self.loss.cost(r) if all_finite(r) else np.nan

    def probed_value(self, x: Array) -> float:
        """Return the cost at a point that only a check needs, or infinity where there is none."""
        if not all_finite(x):
            return np.inf
        r = self.residual.probed(x)
        return self.loss.cost(r) if all_finite(r) else np.inf

    def linearize(self, x: Array, iteration: int) -> ResidualModel | None:
        old = self.latest
        if old is None:
            point = self.point(x, self.residual(x))
            if point is not None:
                self.latest = self._model(point, Trail.starting_at(x).through(x, point.norms))
            return self.latest

        # A point is seldom refused, and finding the old Jacobian again then is better than holding two.
        has_released = old.release()
        r = self.residual(x)
        drafted = self._drafted(old, x, r)
        if drafted is not None:
            self.latest = drafted
            return drafted
        point = self.point(x, r)
        if point is not None and not self._has_leapt_onto_a_plateau(old, point):
            self.latest = self._successor(old, point)
            return self.latest
        if has_released:
            del point
            old.hold(self._point_again(old.x))
        return None

    def without_draft(self, model: ResidualModel) -> ResidualModel | None:
        """Return the model at the same point from the full Jacobian, or None if that is not finite."""
        self.jacobians.gives_drafts = False
        point = self.point(model.x, model.point.r)
        if point is None:
            return None
        self.latest = self._successor(model, point)
        return self.latest

    def point(self, x: Array, r: Array) -> Point | None:
        """Return the residual and its Jacobian at x, or None if the Jacobian is not finite."""
        point = self._weighted(x, r, self.jacobians.at(x, r))
        if all_finite(point.norms):
            return point

        # At a bound or at the edge of the domain, a slope may be infinite, as that of √x is, or 0·∞, as that
        # of cos √x is. The one just inside points the same way.
        room = np.minimum(np.maximum(abs(x), 1e-6), self.residual.upper - self.residual.lower)
        steps = 1e-10 * room
        inward = self._inward(x)
        lacks_slope = ~np.isfinite(point.norms)
        for j in np.flatnonzero(lacks_slope & (inward == 0)).tolist():
            inward[j] = self._into_the_domain(x, j, steps[j])
        if inward.any():
            inside = x + inward * steps
            point = self._weighted(x, r, self.jacobians.at(inside, self.residual(inside)))
        return point if all_finite(point.norms) else None

    def _drafted(self, old: ResidualModel, x: Array, r: Array) -> ResidualModel | None:
        """Return a model from a draft of J, if there is one and its error is too small to affect a step."""
        draft = self.jacobians.draft_at(x, r)
        if draft is None:
            return None
        point = self._weighted(x, r, draft.J)._replace(draft_error=draft.error)
        if all_finite(point.norms) and not self._has_leapt_onto_a_plateau(old, point):
            model = self._successor(old, point)
            clear = _DRAFT_MARGIN * draft.error
            if model.is_dense and model.slope > clear and model.normalized.values.min() > clear:
                return model
        self.jacobians.gives_drafts = False
        return None

    def _successor(self, old: ResidualModel, point: Point) -> ResidualModel:
        return self._model(point, old.trail.through(point.x, point.norms, old.restrained, old.bend))

    def _point_again(self, x: Array) -> Point:
        point = self.point(x, self.residual(x))
        if point is None:
            raise InputError(f"the Jacobian at x = {x} was finite at first, but is not at a second call")
        return point

    def _model(self, point: Point, trail: Trail) -> ResidualModel:
        if isinstance(point.A, TallJacobian):
            return TallModel(self, point, trail)
        if is_large_array(point.A):
            return GramModel(self, point, trail)
        if is_large(point.A):
            return self._large_models.at(self, point, trail)
        return DenseModel(self, point, trail)

    def _weighted(self, x: Array, r: Array, J: ExplicitJacobian) -> Point:
        weights: Any = 1.0 if self.is_unweighted else np.sqrt(self.loss.weights(r))
        if is_tall(J):
            A: Any = TallJacobian(J.values, weights, r, x, self.residual.rounding)
        else:
            A = J if self.is_unweighted else J.scaled_rows(weights)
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

    def _has_leapt_onto_a_plateau(self, old: ResidualModel, new: Point) -> bool:
        """Return whether a parameter has leapt to where it has no effect, and whence no step returns."""
        bounds = (self.residual.lower, self.residual.upper)
        has_faded = has_leapt_and_faded(old.x, new.x, old.norms, new.norms, *bounds, LEAP, FAINT)
        return bool(has_faded and new.r.any())
