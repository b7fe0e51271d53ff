"""The Gauss-Newton model of the cost at one point: ½‖b + Av‖², for A = √ρ′·J and b = √ρ′·r.

Steps are scaled by the norms of A's columns, so that units do not matter. A parameter that presses against a
bound is held there. The scaling follows Moré, "The Levenberg-Marquardt algorithm: implementation and theory",
1978. Steps are bent by the geodesic acceleration of Transtrum and Sethna, "Improvements to the
Levenberg-Marquardt algorithm for nonlinear least-squares minimization", 2012.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.optimize.singular import SingularSystem
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.scales import or_one
from gnopt.problems.least_squares.trail import Trail
from gnopt.problems.least_squares.verdict import judge

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares

# The most by which a scale is raised above its column's norm.
_RELUCTANCE = 10
# Transtrum and Sethna's bound of 0.75 on 2‖a‖/‖v‖.
_LARGEST_BEND = 0.375
# The second derivative along a step is measured over this share of it.
_BEND_PROBE = 0.1
# A bend within this many times the residual's errors is not measured well enough to follow.
_BEND_MARGIN = 30

LEAP = 10
"""A step of more than this many times a parameter's size is a leap."""

FAINT = 1e-6
"""An effect or a singular value below this share of its reference is as good as none."""


class ResidualModel(LocalModel):
    """``size`` is ‖b‖, ``norms`` are those of A's columns, and ``free`` marks parameters held by no bound.

    ``residual_rounding`` and ``value_rounding`` are the errors that rounding gives to b and to the cost.
    ``noise`` also counts the residual's roughness. ``slope`` is the share of b that a full step would remove.
    ``dense_model`` and ``large_model`` have the two kinds, which differ in how they solve for a step.
    """

    is_dense = False

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail) -> None:
        self.problem = problem
        self.point = point
        self.trail = trail
        self.x = point.x
        self.A = point.A
        self.norms = point.norms
        self.b = point.weights * point.r
        self.value = problem.loss.cost(point.r)
        self.gradient = self.A.apply_transpose(self.b)
        self.size = float(norm(self.b))
        self.free = ~self._blocked(-self.gradient)

        rounding = problem.residual.rounding
        errors = rounding * (self.A.term_sizes(self.x, self.norms) + abs(self.b))
        self.residual_rounding = float(norm(errors))
        # Errors e change ‖b‖² by 2b·e + ‖e‖², where the terms of b·e have random signs and so add as a norm.
        # Summing the cost adds a few roundings of its own.
        self.value_rounding = 2 * float(norm(errors * self.b)) + self.residual_rounding**2
        self.value_rounding += 4 * rounding * self.value
        self.roughness = problem.jacobians.roughness * float(np.sqrt(np.mean(point.weights**2)))
        self.noise = self.value_rounding + 2 * self.roughness * self.size / len(self.b) ** 0.5

        # These four change as steps from this point are tried and rejected.
        self._scales = self._step_scales()
        self._systems: dict[bytes, Any] = {}
        self._moving: Array | None = None
        self._restrained = np.zeros(len(self.x), bool)

    def onward_trail(self) -> Trail:
        """Return the trail for the next point to extend."""
        return replace(self.trail, restrained=self._restrained)

    def step(self, damping: float) -> Step:
        free = self.free
        velocity = self._against(self.b, damping, free)
        if self._restrain_leaps(velocity, damping):
            velocity = self._against(self.b, damping, free)
        # The gradient may draw a parameter off its bound while the step pushes it against it.
        while (blocked := self._blocked(velocity)).any():
            free = free & ~blocked
            velocity = self._against(self.b, damping, free)
        self._moving = free

        residual = self.problem.residual
        velocity = np.clip(velocity, residual.lower - self.x, residual.upper - self.x)
        change = self.A.apply(velocity)
        return Step(velocity, predicted=-float(change @ (self.b + change / 2)))

    def bent(self, velocity: Array, damping: float) -> Array | None:
        assert self._moving is not None, "only a step from this point can be bent"
        nearby = self.problem.residual.tried(self.moved(_BEND_PROBE * velocity))
        excess = self.point.weights * (nearby - self.point.r) - _BEND_PROBE * self.A.apply(velocity)
        if not np.isfinite(excess).all():
            return None
        if norm(excess) <= _BEND_MARGIN * (self.residual_rounding + self.roughness):
            return velocity
        second_derivative = 2 * excess / _BEND_PROBE**2
        acceleration = self._against(second_derivative, damping, self._moving)
        sharpness = norm(self._scales * acceleration) / norm(self._scales * velocity)
        return velocity + acceleration / 2 if sharpness <= _LARGEST_BEND else None

    def moved(self, step: Array) -> Array:
        """A step that was cut at a bound lands exactly on it."""
        lower = self.problem.residual.lower
        upper = self.problem.residual.upper
        x = np.where(step >= upper - self.x, upper, self.x + step)
        return np.where(step <= lower - self.x, lower, x)

    def verdict(self, stuck: bool) -> Verdict | None:
        return judge(self, stuck)

    @property
    @abstractmethod
    def reducible(self) -> float:
        """The norm of the part of b that a full Gauss-Newton step would remove."""

    def steepest(self, norms: Array) -> float:
        """Return the norm of the largest part of b that one parameter would remove, given these norms."""
        return float(abs(self.gradient / or_one(norms))[self.free].max(initial=0))

    @cached_property
    def normalized(self) -> SingularSystem:
        """The SVD of the free columns, each at norm 1."""
        return self.decomposed(self.norms, self.free)

    def decomposed(self, scales: Array, columns: Array) -> SingularSystem:
        """Return the SVD of some columns of A, each divided by its scale."""
        return SingularSystem((self.A.to_dense() / or_one(scales))[:, columns])

    def rank(self, system: SingularSystem) -> int:
        return system.rank(self.problem.jacobians.rounding)

    def _restrain_leaps(self, velocity: Array, damping: float) -> bool:
        """Once the leap of a nearly dead parameter is rejected, damp it alone, so that the others move."""
        extents = self.trail.extents
        is_faint = self.norms * extents < FAINT * self.size
        relative_steps = abs(velocity) / np.where(extents == 0, np.inf, extents)
        is_retry = self._moving is not None
        leaping = is_faint & (relative_steps > LEAP) & (self.trail.restrained | is_retry)
        if is_faint.all() or not leaping.any():
            return False
        # The step falls with the square of the scale, so this cuts it to about the parameter's size.
        raised = np.sqrt(relative_steps) * np.hypot(self.norms / damping**0.5, self._scales)
        self._scales = np.where(leaping, raised, self._scales)
        self._systems = {}
        self._restrained |= leaping
        return True

    def _blocked(self, direction: Array) -> Array:
        residual = self.problem.residual
        return ((self.x <= residual.lower) & (direction < 0)) | ((self.x >= residual.upper) & (direction > 0))

    def _system(self, free: Array) -> Any:
        key = free.tobytes()
        if key not in self._systems:
            self._systems[key] = self._new_system(free)
        return self._systems[key]

    @abstractmethod
    def _new_system(self, free: Array) -> Any:
        """Return the system, with ``against(b, λ)``, of A's free columns divided by ``_scales``."""

    def _against(self, residual: Array, damping: float, free: Array) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖Dv‖² over the free parameters."""
        scaled_step = np.zeros(len(self.x))
        if free.any():
            scaled_step[free] = self._system(free).against(residual, damping)
        return scaled_step / self._scales

    def _step_scales(self) -> Array:
        """Return D: the column norms, raised where a step of equal effect is a larger relative change.

        Norms alone let such a parameter cross many orders of magnitude, into a valley or onto a plateau.
        """
        norms = self.trail.scales
        effects = norms * abs(self.x)
        shortfall = effects.max() / np.where(effects > 0, effects, np.inf)
        return or_one(norms * np.clip(shortfall, 1, _RELUCTANCE))
