"""The Gauss-Newton model of the cost at one point: ½‖b + Av‖², for A = √ρ′·J and b = √ρ′·r.

Steps are scaled by the norms of A's columns, so that units do not matter. A parameter that presses against a
bound is held there. The scaling follows Moré, "The Levenberg-Marquardt algorithm: implementation and theory",
1978. Steps are bent by the geodesic acceleration of Transtrum and Sethna, "Improvements to the
Levenberg-Marquardt algorithm for nonlinear least-squares minimization", 2012.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.fitting import faint_leaps, moved_within, raised_scales, scaled_norm, unblocked
from gnopt.kernels.tall import inner_product, sum_of_squares
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.optimize.singular import SingularSystem
from gnopt.problems.least_squares.jacobians import Point
from gnopt.problems.least_squares.scales import or_one
from gnopt.problems.least_squares.trail import Bend, Trail
from gnopt.problems.least_squares.verdict import judge

if TYPE_CHECKING:
    from gnopt.problems.least_squares.problem import LeastSquares

# The most by which a scale is raised above its column's norm.
_RELUCTANCE = 10.0
# Transtrum and Sethna's bound of 0.75 on 2‖a‖/‖v‖.
_LARGEST_BEND = 0.375
# The second derivative along a step is measured over this share of it.
_BEND_PROBE = 0.1
# A bend within this many times the residual's errors is not measured well enough to follow.
_BEND_MARGIN = 30

LEAP = 10.0
"""A step of more than this many times a parameter's size is a leap."""

FAINT = 1e-6
"""An effect or a singular value below this share of its reference is as good as none."""


class Measures(NamedTuple):
    """Aᵀb and ‖b‖, with ‖e‖ and ‖e∘b‖ for the errors e that rounding gives to the entries of b."""

    gradient: Array
    size: float
    error: float
    product_error: float


class ResidualModel(LocalModel):
    """``size`` is ‖b‖, ``norms`` are those of A's columns, and ``free`` marks parameters held by no bound.

    ``residual_rounding`` and ``value_rounding`` are the errors that rounding gives to b and to the cost.
    ``noise`` also counts the residual's roughness. ``slope`` is the share of b that a full step would remove.
    ``restrained`` marks the parameters whose leaps from here had to be damped, if any had.
    ``bend`` is the latest that was measured, from here or earlier.

    The subclasses differ in how they solve for a step. Only one that ``is_dense`` can afford an SVD.
    A model ``is_regular`` if no bound holds it, and no direction is near to having no effect or being lost.
    """

    is_dense = False

    def __init__(self, problem: "LeastSquares", point: Point, trail: Trail) -> None:
        residual = problem.residual
        self.problem = problem
        self.hold(point)
        self.trail = trail
        self.x = point.x
        self.norms = point.norms
        self.value = problem.loss.cost(point.r)
        self.gradient, self.size, self.residual_rounding, product_error = self._measures()
        self.free = residual.everywhere
        if residual.is_bounded:
            self.free = self._unblocked(self.gradient, -1)

        # ‖e∘b‖² is of the fourth power in b, and so overflows long before the cost does. This bound does not.
        product_error = min(product_error, self.residual_rounding * self.size)
        # Errors e change ‖b‖² by 2b·e + ‖e‖², where the terms of b·e have random signs and so add as a norm.
        # Summing the cost adds a few roundings of its own.
        self.value_rounding = 2 * product_error + self.residual_rounding * self.residual_rounding
        self.value_rounding += 4 * residual.rounding * self.value
        self.roughness = problem.jacobians.roughness
        if self.roughness:
            self.roughness *= float(np.sqrt(np.mean(point.weights**2)))
        self.noise = self.value_rounding + 2 * self.roughness * self.size / len(self.b) ** 0.5

        # These change as steps from this point are tried and rejected.
        self._scales = self._step_scales()
        self._systems: dict[bytes, Any] = {}
        self._moving = self.free
        self.restrained: Array | None = None
        self.bend = trail.bend
        self._steps = 0

    def step(self, damping: float) -> Step:
        self._steps += 1
        free = self.free
        velocity = self._against(self.b, damping, free)
        has_cause = self._steps > 1 or self.trail.restrained is not None
        if has_cause and self._restrain_leaps(velocity, damping):
            velocity = self._against(self.b, damping, free)

        residual = self.problem.residual
        if residual.is_bounded:
            # The gradient may draw a parameter off its bound while the step pushes it against it.
            while (can_move := self._unblocked(velocity, 1)) is not residual.everywhere:
                free = free & can_move
                velocity = self._against(self.b, damping, free)
            velocity = np.minimum(np.maximum(velocity, residual.lower - self.x), residual.upper - self.x)
        self._moving = free
        return Step(velocity, self._predicted_decrease(velocity))

    def bent(self, velocity: Array, damping: float) -> Array | None:
        length = scaled_norm(self._scales, velocity)
        probe = _BEND_PROBE * velocity
        nearby = self.problem.jacobians.estimated_residual(self.moved(probe))
        excess, remedy = self._excess(nearby, probe, damping)
        if not excess < math.inf:
            return None
        if excess <= _BEND_MARGIN * (self.residual_rounding + self.roughness):
            self.bend = Bend(0.0, length)
            return velocity
        # The second derivative along the step is 2·excess/probe², and the step gains half the acceleration.
        correction = remedy() / _BEND_PROBE**2
        self.bend = Bend(2 * scaled_norm(self._scales, correction) / (length or math.nan), length)
        if not (self.bend.sharpness <= _LARGEST_BEND or self._may_bend_further(velocity)):
            return None
        residual = self.problem.residual
        if residual.is_bounded:
            # A parameter that was cut at its bound must land there. Otherwise the bound never holds it, and
            # it hovers just inside while every step of the others is planned as if it could go on.
            correction[(velocity <= residual.lower - self.x) | (velocity >= residual.upper - self.x)] = 0
        return velocity + correction

    def moved(self, step: Array) -> Array:
        """A step that was cut at a bound lands exactly on it."""
        residual = self.problem.residual
        return moved_within(self.x, step, residual.lower, residual.upper)

    def release(self) -> bool:
        """Let go of J, if it is long, to make room for the next. Return whether it has done so."""
        return False

    def hold(self, point: Point) -> None:
        """Take on the long arrays of the point, at first or after a ``release``."""
        self.point = point
        self.A: Any = point.A
        self.b = point.r if self.problem.is_unweighted else point.weights * point.r

    def verdict(self, stuck: bool) -> Verdict | None:
        return judge(self, stuck)

    @property
    @abstractmethod
    def reducible(self) -> float:
        """The norm of the part of b that a full Gauss-Newton step would remove."""

    @property
    def is_regular(self) -> bool:
        return False

    @property
    def factor(self) -> Array:
        """An array R with A = QR, for some Q with orthonormal columns."""
        return self.A.to_dense()

    def projected(self, vector: Array) -> Array:
        """Return Qᵀ·vector, for the Q of ``factor``."""
        return vector

    def steepest(self, norms: Array) -> float:
        """Return the norm of the largest part of b that one parameter would remove, given these norms."""
        return float(abs(self.gradient / or_one(norms))[self.free].max(initial=0))

    @cached_property
    def normalized(self) -> SingularSystem:
        """The SVD of the free columns, each at norm 1."""
        return self.decomposed(self.norms, self.free)

    def decomposed(self, scales: Array, columns: Array) -> SingularSystem:
        """Return the SVD of some columns of ``factor``, each divided by its scale."""
        return SingularSystem((self.factor / or_one(scales))[:, columns])

    def rank(self, system: SingularSystem) -> int:
        return system.rank(self.problem.jacobians.rounding)

    def _measures(self) -> Measures:
        errors = self.problem.residual.rounding * (self.A.term_sizes(self.x, self.norms) + abs(self.b))
        size = math.sqrt(sum_of_squares(self.b))
        error = math.sqrt(sum_of_squares(errors))
        return Measures(self.A.apply_transpose(self.b), size, error, scaled_norm(errors, self.b))

    def _predicted_decrease(self, velocity: Array) -> float:
        change = self.A.apply(velocity)
        return -inner_product(change, self.b) - sum_of_squares(change) / 2

    def _excess(self, nearby: Array, probe: Array, damping: float) -> tuple[float, Callable[[], Array]]:
        """Return the norm of the change in b that is not linear in the probe, and the step against it."""
        excess = self.point.weights * (nearby - self.point.r) - self.A.apply(probe)
        return math.sqrt(sum_of_squares(excess)), lambda: self._against(excess, damping, self._moving)

    def _may_bend_further(self, velocity: Array) -> bool:
        return False

    def _restrain_leaps(self, velocity: Array, damping: float) -> bool:
        """Once the leap of a nearly dead parameter is rejected, damp it alone, so that the others move."""
        extents = self.trail.extents
        leaping = faint_leaps(velocity, self.norms, extents, FAINT * self.size, LEAP)
        if self._steps == 1:
            leaping &= self.trail.restrained
        if not np.count_nonzero(leaping):
            return False
        # The step falls with the square of the scale, so this cuts it to about the parameter's size.
        raised = np.sqrt(abs(velocity) / extents) * np.hypot(self.norms / damping**0.5, self._scales)
        self._scales = np.where(leaping, raised, self._scales)
        self._systems = {}
        self.restrained = leaping if self.restrained is None else leaping | self.restrained
        return True

    def _unblocked(self, direction: Array, sign: int) -> Array:
        """Mark the parameters that sign·direction pushes against no bound: ``everywhere`` itself, if all."""
        residual = self.problem.residual
        marks = unblocked(self.x, direction, sign, residual.lower, residual.upper)
        return residual.everywhere if np.count_nonzero(marks) == len(marks) else marks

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
        if free is self.problem.residual.everywhere:
            return self._system(free).against(self.projected(residual), damping) / self._scales
        scaled_step = np.zeros(len(self.x))
        if free.any():
            scaled_step[free] = self._system(free).against(self.projected(residual), damping)
        return scaled_step / self._scales

    def _step_scales(self) -> Array:
        """Return D: the column norms, raised where a step of equal effect is a larger relative change.

        Norms alone let such a parameter cross many orders of magnitude, into a valley or onto a plateau.
        """
        return raised_scales(self.trail.scales, self.x, _RELUCTANCE)
