"""A model's mean loss plus weight decay, as a problem for the optimiser.

Around θ the objective is value + gᵀv + ½vᵀ(K + decay·I)v. All parameters share one scale, so a step solves
(K + (decay + λ)·I)v = −g, by conjugate gradients that are cut short (see ``optimize.systems``).

A run has converged if the loss is zero to rounding, or if the slope is within ``tol`` and an undamped step
promises next to nothing. It has stalled if no step makes progress anywhere else, if no parameter has an
effect, or if rounding hides a large loss. ``train`` also calls it stalled if a layer is saturated.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.optimize.systems import KrylovSystem
from gnopt.solvers.approximation import Settings
from gnopt.solvers.auto import AUTOMATIC, Automatic, method_for_loose_solve
from gnopt.solvers.base import Method

_CURVATURE_MARGIN = 10
"""K's size is taken as this many times its curvature along the gradient, so that first steps are cautious."""

_NEGLIGIBLE_LOSS = 1e-4
"""As a share of the loss of outputs that are all zero: residuals of 1% of the targets."""

_LOOSEST = 0.1
"""A step may leave this share of the decrease that the model promises, and less as the slope falls."""

_LOOSENESS_PER_SLOPE = 10
"""The share is at most this many times the slope, so that steps become exact as the minimum nears."""

_VERDICT_LOOSENESS = _LOOSEST**2
"""The share for the step on all the samples by which a run in batches is judged."""

_ROUNDINGS = 4
"""The objective's error is taken as this many roundings of each of its parts, as a rule of thumb."""

_TOKEN_DAMPING = 1e-18
"""As a share of K's size. Being below K's rounding it changes nothing, but it keeps the system definite."""

_DAMPING_RISE = 100
"""For a step that is drowned in its own rounding. Nine such rises lead from the token damping to K's size."""

_NOISE_MARGIN = 100
"""A decrease under this many times the objective's estimated rounding error counts as none."""

_STUCK_NOISE_MARGIN = 10 * _NOISE_MARGIN
"""The same for a step along the gradient once stuck. It can be laxer, as a full step is tested next."""

_STUCK_SHARE = 1e-3
"""Where no step makes progress, a minimum is where a full step promises under this share of the value."""


class _Point(NamedTuple):
    x: Array
    objective: Objective
    value: float


@dataclass(eq=False)
class Supervised:
    """``start`` is the mean loss at the starting parameters.

    With a ``batch_size``, the curvature comes from that many samples, drawn anew in each iteration. The loss
    and the gradient still come from all, so that every step descends and the result is a true minimum.
    """

    start: Objective
    weight_decay: float
    batch_size: int | None
    method: Method
    settings: Settings
    tol: float
    _latest: _Point | None = field(default=None, init=False)
    """The last point that was evaluated. If it is accepted, its activations serve for the next model."""

    def value(self, x: Array) -> float:
        if not self.start.model.xp.isfinite(x).all():
            return math.nan
        return self._evaluated(x).value

    def linearize(self, x: Array, iteration: int) -> "SupervisedModel | None":
        if not math.isfinite(self.value(x)):
            return None
        point = self._evaluated(x)
        try:
            model = SupervisedModel(self, point.objective, point.value, iteration)
        except InputError:  # K's products overflow.
            return None
        return model if math.isfinite(model.slope) else None

    @cached_property
    def loss_scale(self) -> float:
        """The mean loss of outputs that are all zero; or, if that is zero or undefined, that at the start."""
        of_zeros = self.start.value_of_zero_outputs()
        return of_zeros if 0 < of_zeros < math.inf else abs(self.start.value())

    def batch(self, iteration: int) -> Indices:
        """Return a draw from all ranks' samples, the same for any number of ranks."""
        rng = np.random.default_rng([self.settings.seed, iteration])
        return np.sort(rng.permutation(self.start.sample_count)[: self.batch_size])

    def _evaluated(self, x: Array) -> _Point:
        if self._latest is None or self._latest.x is not x:
            self._latest = None  # Free its activations before the new ones are made.
            objective = self.start.with_parameters(x)
            value = objective.value() + self.weight_decay * objective.inner_product(x, x) / 2
            self._latest = _Point(x, objective, value)
        return self._latest


class SupervisedModel(LocalModel):
    """The quadratic model at the parameters of ``objective``."""

    def __init__(self, problem: Supervised, objective: Objective, value: float, iteration: int) -> None:
        self.objective = objective
        self.x = objective.parameters
        self.value = value
        self._problem = problem
        gradient = objective.gradient() + problem.weight_decay * self.x
        self._gradient = gradient.astype(np.float64)
        if problem.batch_size is None:
            self._K = GaussNewton(objective)
        else:
            self._K = GaussNewton(objective.subset(problem.batch(iteration)))
        self._system: KrylovSystem | None = None
        self.curvature, self.slope, self.noise = objective.comm.decide(self._measures())

    def _measures(self) -> tuple[float, float, float]:
        """Return ``curvature``, ``slope`` and ``noise``, from one product of K with two directions."""
        K = self._K
        xp = K.xp
        gradient_norm = math.sqrt(self._squared_norm(self._gradient))
        downhill = self._gradient / gradient_norm if 0 < gradient_norm < math.inf else 0 * self.x
        probes = xp.stack([downhill, self._jitter(self.x)], axis=1).astype(K.dtype)
        images = K @ probes + self._problem.weight_decay * probes
        along_gradient, along_jitter = (probes * images).sum(axis=0, dtype=float).tolist()

        curvature = _CURVATURE_MARGIN * along_gradient
        if curvature == 0:  # Then take the curvature at which a step would be as long as θ.
            curvature = gradient_norm / (float(xp.linalg.norm(self.x)) or 1) or 1.0

        # The square of the slope is the share of the value that the best step along the gradient removes.
        slope = gradient_norm / (math.sqrt(abs(2 * self.value * along_gradient)) or gradient_norm or 1)

        # The value is rounded itself, and moves with the rounding of θ: through the gradient, through the
        # outputs, and through the curvature.
        epsilon = float(np.finfo(K.dtype).eps)
        through_gradient = float(abs(self._gradient * self.x).sum())
        through_outputs = self._through_outputs(along_jitter)
        through_curvature = epsilon * along_jitter
        parts = abs(self.value) + (through_gradient + through_outputs) + through_curvature
        noise = _ROUNDINGS * epsilon * parts
        return curvature, slope, noise

    # Steps

    def step(self, damping: float) -> Step:
        decay = self._problem.weight_decay
        velocity, predicted = self._descend(self._system_for(damping + decay), damping + decay)
        # The system took the decay for damping, which is left out of its prediction.
        return Step(velocity, predicted - decay * self._squared_norm(velocity) / 2)

    def _descend(self, system: KrylovSystem, damping: float) -> Step:
        """Return the step, with more damping if it would bring more rounding error than decrease.

        A softmax ignores a shift of all its logits. Along that the gradient is only rounding and K is zero,
        so a step with little damping would be long enough to wipe out the logits' differences.
        """
        step = system.descend(self._gradient, damping)
        while self._is_drowned(step):
            damping = _DAMPING_RISE * max(damping, _TOKEN_DAMPING * self.curvature)
            step = system.descend(self._gradient, damping)
        return step

    def _is_drowned(self, step: Step) -> bool:
        """Return whether rounding a change of this size moves the value by nearly what the step promises."""
        # A step no longer than θ adds little to the rounding that there is. That spares most the product.
        of_step, of_parameters = self.objective.squared_norms(step.velocity, self.x.astype(np.float64))
        if not of_step > of_parameters:
            return False
        jitter = self._jitter(step.velocity)
        along_jitter = self.objective.inner_product(jitter, self._K @ jitter)
        noise = _ROUNDINGS * float(np.finfo(self._K.dtype).eps) * self._through_outputs(along_jitter)
        return noise > max(step.predicted / _NOISE_MARGIN, self.noise)

    def _through_outputs(self, along_jitter: float) -> float:
        """Return how far a jitter moves the value through the outputs, whose errors average out."""
        return math.sqrt(abs(self.value * along_jitter / self.objective.sample_count))

    def _jitter(self, vector: Array) -> Array:
        """Rounding the vector changes it by something like this, times the machine's epsilon."""
        return vector * self._K.xp.asarray(np.random.default_rng(0).choice([-1, 1], len(vector)))

    def _system_for(self, damping: float) -> KrylovSystem:
        """Return this model's system. It keeps its preconditioner, but gains one once λ is small enough."""
        if self._system is not None and not self._system.method.is_identity:
            return self._system
        method = self._problem.method
        settings = self._problem.settings
        if isinstance(method, Automatic):
            method = method_for_loose_solve(self._K, damping, self.curvature, settings)
        looseness = min(_LOOSEST, _LOOSENESS_PER_SLOPE * self.slope)
        self._system = KrylovSystem(self._K, method, settings, looseness)
        return self._system

    def bent(self, velocity: Array, damping: float) -> Array:
        """Only where a factorisation makes the second solve cheap. A sharp bend, as at kinks, is ignored."""
        P = self._system.preconditioner if self._system else None
        if P is None or not P.built_by.is_exact:
            return velocity
        acceleration = -P.solve(self._K.objective.second_order_term(velocity))
        of_acceleration, of_velocity = self.objective.squared_norms(acceleration, velocity)
        is_tame = of_acceleration <= of_velocity
        return velocity + acceleration / 2 if is_tame else velocity

    def moved(self, step: Array) -> Array:
        return (self.x + step).astype(self.x.dtype)

    def _squared_norm(self, vector: Array) -> float:
        return self.objective.inner_product(vector, vector)

    # When to stop

    @property
    def fits_exactly(self) -> bool:
        """Whether the loss is zero to rounding. Huge parameters that cancel can hide a large loss in it."""
        return abs(self.value) <= min(self.noise, _NEGLIGIBLE_LOSS * self._problem.loss_scale)

    def verdict(self, stuck: bool) -> Verdict | None:
        if self.fits_exactly:
            return Verdict(True, "the loss is zero to rounding")
        if self.slope == 0 and not self._problem.weight_decay and not self._K.diagonal().any():
            return Verdict(False, "no parameter has any effect on the loss; start from other parameters")
        if self._is_minimum(stuck):
            if self.noise > _NEGLIGIBLE_LOSS * max(self._problem.loss_scale, abs(self.value)):
                return Verdict(False, f"the parameters cancel beyond what {self._K.dtype} can resolve")
            return Verdict(True, "the gradient is zero to the tolerance, or to rounding")
        if stuck:
            return Verdict(False, "no step lowers the loss, but no minimum was shown, as at a ReLU's kink")
        return None

    def _is_minimum(self, stuck: bool) -> bool:
        """The slope is cheap, but sees only the stiffest direction. So a full step has the last word."""
        size = abs(self.value)
        decrease_along_gradient = self.slope**2 * size
        is_lost_in_noise = decrease_along_gradient <= _STUCK_NOISE_MARGIN * self.noise
        if not (self.slope <= self._problem.tol or (stuck and is_lost_in_noise)):
            return False
        share_left = _STUCK_SHARE if stuck else self._problem.tol
        return self._full_decrease() <= max(share_left * size, _NOISE_MARGIN * self.noise)

    def _full_decrease(self) -> float:
        """Return what an undamped step promises, with the curvature of all the samples."""
        problem = self._problem
        if problem.batch_size is None:
            system = self._system_for(0)
        else:
            system = KrylovSystem(
                GaussNewton(self.objective), AUTOMATIC, problem.settings, _VERDICT_LOOSENESS
            )
        damping = problem.weight_decay + _TOKEN_DAMPING * self.curvature
        return self._descend(system, damping).predicted
