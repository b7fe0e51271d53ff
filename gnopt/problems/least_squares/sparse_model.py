"""The model for a large sparse Jacobian, where each trial damping costs a factorisation.

So a fit starts without damping, as the soft modes of a chain of poses or of a mesh need, and the damping
falls after any fair step. A poor step is mended with the factor at hand before it is given up. The mending
is a second-order correction, as in Fletcher's "Second order corrections for non-differentiable
optimization", 1982, and then a shorter step along the curve that this gives.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.optimize.problem import Verdict
from gnopt.optimize.sparse.system import UNDAMPED, SparseSolver, SparseSystem
from gnopt.optimize.sparse.vectors import dot, length
from gnopt.problems.least_squares.block_damping import BlockDamping
from gnopt.problems.least_squares.folds import is_at_a_fold
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.model import ResidualModel
from gnopt.problems.least_squares.scales import or_one
from gnopt.problems.least_squares.slow_tail import (
    KEPT_VALUES,
    has_long_been_idle,
    has_stranded_parameters,
    judge_tail,
)
from gnopt.problems.least_squares.trail import Trail
from gnopt.problems.least_squares.verdict import PLATEAU, ROOT, STUCK

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares

# Small blocks, such as a scene's points, rest on a few rows each. An undamped step can throw some into
# another valley unseen, while the cost as a whole falls. This first damping is also that of Ceres.
_DAMPING_OF_BLOCKS = 1e-4
# A block's scales follow their columns' norms down by this factor a step.
_FORGETTING = 0.9
# Gain ratios. A step below the first is corrected, one below the second is also shortened, and one above the
# third is lengthened, by up to the longest factor.
_GOOD_GAIN = 0.75
_FAIR_GAIN = 0.25
_AMPLE_GAIN = 1.25
_LONGEST = 4
# A gain ratio this near to 1 shows a problem that is linear as far as the steps go.
_LINEAR_MISS = 1e-3
# Factors for the damping after a linear step, a fair one, a fair retry and a poor step. Nielsen's rule holds
# the damping where the gain is a half, and took twice the iterations on a bundle adjustment.
_CUT_IF_LINEAR = 0.01
_CUT = 0.2
_CUT_AFTER_REJECTION = 0.5
_RISE = 2
# A damping of the step's own curvature would halve it. A retry gets at least this share of that.
_SHARE_OF_CURVATURE = 0.3
# An iterative solve may leave this share of a step's decrease: less as the fit ends, down to the second.
_LOOSEST_SOLVE = 0.01
_TIGHTEST_SOLVE = 1e-8


class _Trial(NamedTuple):
    """``gain`` is the step's decrease, as a share of that predicted for the velocity."""

    step: Array
    gain: float


class SparseModel(ResidualModel):
    """Its ``slope`` is only a lower bound, since the true one would cost a solve.

    ``values`` are the latest costs of this descent, and end with this model's.
    ``stacked`` is None unless the problem is a stack of small fits that are nearly independent.
    """

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail, solver: SparseSolver) -> None:
        rows, count = point.A.shape
        self._solver = solver
        self._has_blocks = rows > count and solver.normal.has_blocks
        super().__init__(problem, point, trail)
        self.slope = self.steepest(self.norms) / (self.size or 1)
        self.values = [self.value]
        self._first_size = self.size or 1
        earlier = None
        if isinstance(problem.latest, SparseModel):
            earlier = problem.latest.stacked
            self.values = problem.latest.values[1 - KEPT_VALUES :] + self.values
            self._first_size = problem.latest._first_size
        self.stacked: BlockDamping | None = None
        if self._has_blocks and solver.normal.stacked_fits is not None:
            self.stacked = BlockDamping(solver.normal.stacked_fits, self._scales, trail.extents, earlier)
        self._tolerance = max(min(_LOOSEST_SOLVE, self.slope, self.size / self._first_size), _TIGHTEST_SOLVE)
        # These four describe the step that was tried last, whose Av is the change.
        self._change = self.b
        self._predicted = 0.0
        self._retry_factor = 0.0
        self._is_linear = False

    @property
    def first_damping(self) -> float:
        return _DAMPING_OF_BLOCKS if self._has_blocks else UNDAMPED

    def bent(self, velocity: Array, damping: float) -> Array:
        """Return the best of a few steps along x + t·v + t²·c, where c cancels the residual's bend."""
        self._retry_factor = self.least_retry_damping(velocity) / damping
        velocity = self._without_failed_blocks(velocity, damping)
        if not self._predicted > 0:
            return velocity

        trials = [self._tried(velocity)]
        gain = trials[0].gain
        self._is_linear = abs(gain - 1) < _LINEAR_MISS
        if gain > _AMPLE_GAIN:
            # The model overrates the curvature, as reweighting does. This is the least of the true parabola.
            longer = velocity / max(2 - gain, 1 / _LONGEST)
            trials.append(self._tried(longer))
        elif gain < _GOOD_GAIN:
            correction = self._correction(velocity, damping)
            trials.append(self._tried(velocity + correction))
            if max(gain, trials[-1].gain) < _FAIR_GAIN:
                trials.append(self._tried(velocity / 2 + correction / 4))
        return max(trials, key=lambda trial: trial.gain).step

    def damping_factor(self, gain: float, was_rejected: bool) -> float:
        if gain < _FAIR_GAIN:
            return max(_RISE, self._retry_factor)
        if was_rejected:
            return _CUT_AFTER_REJECTION
        if self._is_linear:
            return _CUT_IF_LINEAR
        return _CUT

    def least_retry_damping(self, velocity: Array) -> float:
        scaled_length = length(self._scales * velocity)
        if not 0 < scaled_length < np.inf:
            return 0.0
        return _SHARE_OF_CURVATURE * (length(self._change) / scaled_length) ** 2

    def verdict(self, stuck: bool) -> Verdict | None:
        verdict = super().verdict(stuck) or judge_tail(self)
        is_stuck = verdict.message == STUCK if verdict else has_long_been_idle(self)
        if is_stuck and is_at_a_fold(self):
            verdict = Verdict(True, "the cost is at its minimum to rounding")
        if verdict and verdict.converged and verdict.message != ROOT and has_stranded_parameters(self):
            return Verdict(False, PLATEAU)
        return verdict

    @cached_property
    def reducible(self) -> float:
        return max(self.steepest(self.norms), self.reducible_by(self.free))

    def reducible_by(self, free: Array) -> float:
        """Return the norm of the part of b that a full step of these parameters would remove."""
        return length(self.A.apply(self.full_step(free)))

    def full_step(self, free: Array) -> Array:
        """Return the undamped step of these parameters."""
        return self._system(free).solve(self.b, UNDAMPED * self._scales**2, self._tolerance)

    def _without_failed_blocks(self, velocity: Array, damping: float) -> Array:
        """Return the step with those of the stacked fits held still whose rows belie it."""
        if self.stacked is None:
            return velocity
        reached = self.point.weights * self.problem.residual.tried(self.moved(velocity))
        has_failed = self.stacked.failures(velocity, damping, self.b + self._change, self._change, reached)
        if not has_failed.any():
            return velocity
        held = np.where(has_failed, 0, velocity)
        self._predicted_decrease(held)
        return held

    def _tried(self, step: Array) -> _Trial:
        decrease = self.value - self.problem.loss.cost(self.problem.residual.tried(self.moved(step)))
        return _Trial(step, decrease / self._predicted if np.isfinite(decrease) else -np.inf)

    def _correction(self, velocity: Array, damping: float) -> Array:
        """Return the step that cancels what is not linear in the residual at x + v."""
        reached = self.problem.residual.tried(self.moved(velocity))
        bend = self.point.weights * (reached - self.point.r) - self._change
        return self._against(bend, damping, self._moving)

    def _predicted_decrease(self, velocity: Array) -> float:
        self._change = self.A.apply(velocity)
        self._predicted = -dot(self._change, self.b + self._change / 2)
        return self._predicted

    def _step_scales(self) -> Array:
        if not self._has_blocks:
            return super()._step_scales()
        # The usual scales lag behind the norms, in case a column vanishes. That would hold back the points of
        # a scene that move far away, so here a parameter that grows loses its lag in proportion.
        self._lagging = self.norms
        latest = self.problem.latest
        if isinstance(latest, SparseModel) and latest._has_blocks:
            kept_share = _FORGETTING * np.fmin(abs(latest.x / self.x), 1)
            self._lagging = np.clip(kept_share * latest._lagging, self.norms, self.trail.scales)
        return or_one(self._lagging)

    def _new_system(self, free: Array) -> SparseSystem:
        return SparseSystem(self._solver, self.A.values, self.norms, free)

    def _against(self, residual: Array, damping: float, free: Array) -> Array:
        dampings = self.stacked.of_parameters(damping) if self.stacked else damping
        return self._system(free).solve(residual, dampings * self._scales**2, self._tolerance)
