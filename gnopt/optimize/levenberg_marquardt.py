"""Levenberg-Marquardt with geodesic acceleration.

A step solves (K + λD²)v = −g. Its gain ratio, the true decrease over the predicted one, decides whether it
is taken and how λ changes (Nielsen's rule). Where the model can give the second derivative along v, the
step bends to follow it, and is cut back if that bend is large (Transtrum and Sethna's acceleration).

Near a minimum, the decrease sinks into the rounding of the objective long before the gradient stops telling
the way. Such steps are taken on trust for as long as they flatten the slope.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gnopt.backend import Array
from gnopt.optimize.problem import LocalModel, Problem
from gnopt.progress import progress_bar

log = logging.getLogger(__name__)

Status = Literal["converged", "stalled", "max_iterations"]
"""The first two are a model's ``Verdict``. The last is any end without one, a callback's stop included."""

# The least damping, relative to the model's curvature, keeps λ from underflowing to zero.
_LEAST_DAMPING = 1e-45
# A descent is stuck after this many accepted steps in a row that lower neither the objective nor the slope.
_IDLE_STEPS = 8
# Below this slope a step promises 10⁻¹⁰ of the objective, and one search that fails shows that it is stuck.
_ROUGH_SLOPE = 1e-5
# A damping of this many times the curvature leaves next to nothing of a step.
_SMOTHERING = 100
# Rejections multiply the damping by 2, 4, 8 and so on, so this many raise it by 10⁶³.
_ATTEMPTS = 20
# A step is taken if it delivers this share of the decrease that was predicted.
_LEAST_GAIN = 1e-4
# A step that does not lower the objective is still progress if it leaves under this share of the slope.
_FLATTER = 0.9
# The factor for the damping after a step that was too short for its decrease to show.
_CUT_WITHIN_NOISE = 0.01


class Iteration(NamedTuple):
    """An accepted point. Iteration 0 is the start. ``validation`` is set only when training has such data."""

    iteration: int
    value: float
    slope: float
    damping: float
    rejected: int
    seconds: float
    validation: float | None = None


@dataclass
class State:
    """All that the loop needs to go on from ``x``.

    ``accelerates`` is switched off for good once bending has kept a step from being found. ``idle_steps``
    counts the latest steps without progress, and ``flattest`` is the least slope that steps in noise reached.
    """

    x: Array
    history: list[Iteration] = field(default_factory=list)
    accelerates: bool = True
    idle_steps: int = 0
    flattest: float = math.inf

    def restart_at(self, model: LocalModel) -> None:
        """Go on from this model as from a new start, but keep the history."""
        self.x = model.x
        self.accelerates = True
        self.idle_steps = 0
        self.flattest = math.inf
        self.history[-1] = self.history[-1]._replace(damping=model.first_damping)


class Outcome(NamedTuple):
    model: LocalModel
    status: Status
    message: str


class _Move(NamedTuple):
    """Where a search ended, or None for ``model`` if it found no step. ``damping`` is for the next search."""

    model: LocalModel | None
    damping: float
    rejected: int = 0
    is_within_noise: bool = False


def minimize(
    problem: Problem, model: LocalModel, state: State, max_iterations: int, observe: Callable[[State], bool]
) -> Outcome:
    """Descend from ``model``, the one at ``state.x``. ``observe`` may stop the loop at any new point."""
    history = state.history
    start_time = time.perf_counter()
    should_stop = False
    if history:
        start_time -= history[-1].seconds
    else:
        history.append(Iteration(0, model.value, model.slope, model.first_damping, rejected=0, seconds=0.0))
        should_stop = observe(state)

    with progress_bar("iterations", total=max_iterations) as bar:
        while True:
            number = len(history)
            verdict = model.verdict(stuck=state.idle_steps >= _IDLE_STEPS)
            if verdict is not None and verdict.better is None:
                return Outcome(model, "converged" if verdict.converged else "stalled", verdict.message)
            if should_stop:
                return Outcome(model, "max_iterations", "the callback asked to stop")
            if number > max_iterations:
                message = f"the limit of {max_iterations} iterations was reached"
                return Outcome(model, "max_iterations", message)

            if verdict is None:
                move = _next_move(problem, model, state)
            else:
                assert verdict.better is not None, "any other verdict has ended the descent"
                move = _Move(problem.linearize(verdict.better, number), model.first_damping)
                if move.model is None:
                    return Outcome(model, "stalled", verdict.message)
            if move.model is None:
                # No damping gave a step. Ask for the verdict again, now as a descent that is stuck.
                state.idle_steps = _IDLE_STEPS
                continue

            _record_progress(state, model, move.model, move.is_within_noise)
            if state.idle_steps and _has_met_roughness(model, move):
                state.idle_steps = _IDLE_STEPS
            model = move.model
            seconds = time.perf_counter() - start_time
            history.append(Iteration(number, model.value, model.slope, move.damping, move.rejected, seconds))
            log.debug("%s", history[-1])
            if not bar.disable:
                bar.set_postfix_str(f"objective {model.value:.6g}", refresh=False)
                bar.update(number - bar.n)
            should_stop = observe(state)


def _next_move(problem: Problem, model: LocalModel, state: State) -> _Move:
    move = _search(problem, model, state)
    if move.model is None:
        # At a kink, or with a rough Jacobian, no step is short enough to look straight.
        state.accelerates = False
        move = _search(problem, model, state)
    return move


def _search(problem: Problem, model: LocalModel, state: State) -> _Move:
    """Raise the damping until a step is accepted, or until bends have cut it down to noise."""
    damping = state.history[-1].damping
    bent_too_much = False
    for rejected in range(_ATTEMPTS):
        velocity, predicted = model.step(damping)
        is_within_noise = abs(predicted) <= model.noise
        if is_within_noise and bent_too_much:
            break
        step: Array | None = velocity
        if state.accelerates and not is_within_noise:
            step = model.bent(velocity, damping)

        if step is None:
            bent_too_much = True
        else:
            x = model.moved(step)
            decrease = model.value - problem.value(x)
            if is_within_noise:
                is_accepted = decrease >= -model.noise
            else:
                has_gained = decrease > _LEAST_GAIN * predicted > 0
                is_accepted = has_gained and not model.is_fluke(x, decrease / predicted)
            found = problem.linearize(x, len(state.history)) if is_accepted else None
            if found is not None:
                damping *= _damping_factor(model, decrease, predicted, was_rejected=rejected > 0)
                damping = max(damping, _LEAST_DAMPING * model.curvature)
                return _Move(found, damping, rejected, is_within_noise)
        damping = max(damping * 2 ** (rejected + 1), model.least_retry_damping(velocity))
    return _Move(None, damping)


def _damping_factor(model: LocalModel, decrease: float, predicted: float, was_rejected: bool) -> float:
    """Return the factor for the damping after an accepted step. It falls faster if nothing was rejected."""
    if abs(predicted) <= model.noise:
        # The gain ratio is only rounding. A step this small may be so just because the damping is large.
        return 1 if was_rejected else _CUT_WITHIN_NOISE
    return model.damping_factor(min(decrease / predicted, 1), was_rejected)


def _has_met_roughness(model: LocalModel, move: _Move) -> bool:
    """Return whether steps of every length failed right at a minimum, as on a rough function."""
    # The rejections that raise the damping may be spread over several searches.
    least_damping = model.curvature if move.rejected >= _IDLE_STEPS else _SMOTHERING * model.curvature
    has_tried_all = move.is_within_noise and move.rejected > 0 and move.damping > least_damping
    return has_tried_all and model.slope < _ROUGH_SLOPE


def _record_progress(state: State, old: LocalModel, new: LocalModel, is_within_noise: bool) -> None:
    is_lower = new.value < old.value - old.noise
    is_flatter = new.slope < _FLATTER * state.flattest
    state.x = new.x
    state.idle_steps = 0 if is_lower or is_flatter else state.idle_steps + 1
    state.flattest = min(new.slope, state.flattest) if is_within_noise else new.slope
