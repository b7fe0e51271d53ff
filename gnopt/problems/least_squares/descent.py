"""Run the optimiser until its verdict can be believed.

A verdict rests on the Jacobian, so that is checked at the start, now and then on the way, and at the end.
The descent is resumed from where it stopped if the Jacobian proves wrong, if it got stuck on roughness that
it did not know of, or if a lower point is found beyond a plateau on which it started or stalled.
``verdict`` has the tests themselves, and ``plateaus`` says what *faint* and *idle* parameters are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.optimize.levenberg_marquardt import Iteration, State, Status, minimize
from gnopt.problems.least_squares.jacobians import Source
from gnopt.problems.least_squares.model import FAINT, ResidualModel
from gnopt.problems.least_squares.plateaus import RESCALINGS, faint_parameters, idle_parameters, rescaled
from gnopt.problems.least_squares.problem import LeastSquares, OutOfTrials
from gnopt.problems.least_squares.verdict import ROOT, STUCK

# The Jacobian is checked after every so many iterations, so one that goes wrong can waste no more.
_CHECK_INTERVAL = 50
# Trial descents from a plateau are short, and are for curve fits, where they are cheap.
_TRIAL_ITERATIONS = 30
_MOST_TRIALS = 8
_MOST_PARAMETERS_FOR_TRIALS = 20
# A stalled fit tries to leave its plateau this many times.
_MOST_ESCAPES = 3
# A trial must end below this share of the cost, so that finding the same minimum again does not count.
_CLEARLY_LOWER = 0.99


class Ending(NamedTuple):
    model: ResidualModel
    status: Status
    message: str


class Descent:
    """One whole fit. ``observe`` sees each accepted point, and stops the fit by returning True."""

    def __init__(
        self, problem: LeastSquares, x0: Array, max_iterations: int, observe: Callable[[State], bool]
    ) -> None:
        self.state = State(x0)
        self._start = x0
        self._problem = problem
        self._jacobians = problem.jacobians
        self._max_iterations = max_iterations
        self._observe = observe
        self._is_stopped = False
        self._has_revisited_start = False
        self._escapes = 0

    @property
    def history(self) -> list[Iteration]:
        return self.state.history

    def run(self) -> Ending:
        first = model = self._checked_model(self.state.x)
        if first is None or not np.isfinite(first.value):
            raise InputError("the cost or the Jacobian is not finite at x0; start elsewhere")
        while model is not None:
            ending = self._minimize(model)
            model = self._resumption(ending, first)
        return self._with_supplied_jacobian_checked(ending)

    def _minimize(self, model: ResidualModel) -> Ending:
        """Descend until there is a verdict, or the next check is due."""
        next_check = (len(self.history) // _CHECK_INTERVAL + 1) * _CHECK_INTERVAL
        limit = 0 if self._is_stopped else min(next_check, self._max_iterations)
        problem = model.problem
        try:
            last, status, message = minimize(problem, model, self.state, limit, self._should_stop)
        except OutOfTrials:
            assert problem.latest is not None
            message = f"the limit of {problem.max_trials} evaluations (max_nfev) was reached"
            return Ending(problem.latest, "max_iterations", message)
        assert isinstance(last, ResidualModel)
        if self._is_stopped and status == "max_iterations":
            message = "the callback asked to stop"
        return Ending(last, status, message)

    def _should_stop(self, state: State) -> bool:
        self._is_stopped = self._observe(state)
        return self._is_stopped

    def _resumption(self, ending: Ending, first: ResidualModel) -> ResidualModel | None:
        """Return the model from which to go on, or None if this ending stands."""
        model = ending.model
        if model.point.draft_error:
            return self._without_draft(model)
        has_changed_source = model.point.source is not self._jacobians.source
        if has_changed_source or self._jacobians.fall_back_if_wrong(model.point):
            return self._restart(model.x)
        if self._is_stopped or ending.message == ROOT:
            return None
        if ending.message == STUCK and self._finds_roughness(model):
            return self._restart(model.x)
        iterations = len(self.history) - 1  # The history includes the start.
        if iterations >= self._max_iterations or self._problem.is_out_of_trials:
            return None

        starts: list[Array] = []
        if not self._has_revisited_start:
            self._has_revisited_start = True
            starts += _trial_starts(first, faint_parameters(first).nonzero()[0])
        if ending.status == "stalled" and self._escapes < _MOST_ESCAPES:
            self._escapes += 1
            starts += _trial_starts(model, idle_parameters(model))
        lower = self._lower_point_from(starts, model.value)
        if lower is not None:
            return self._restart(lower)
        # With iterations left, this status is only a pause for the check.
        return model if ending.status == "max_iterations" else None

    def _without_draft(self, model: ResidualModel) -> ResidualModel:
        """No ending, and no standard error, may rest on a draft of J."""
        full = model.problem.without_draft(model)
        if full is None:
            return self._restart(model.x)
        self.state.restart_at(full)
        return full

    def _finds_roughness(self, model: ResidualModel) -> bool:
        """Measure the residual's roughness, unless it is known. Return whether that is news."""
        if self._jacobians.roughness:
            return False
        self._jacobians.measure_roughness(model.point, above=model.residual_rounding)
        return self._jacobians.roughness > 0

    def _restart(self, x: Array) -> ResidualModel:
        """Forget the scales, the damping and the lack of progress that the descent so far has learned."""
        self._jacobians.gives_drafts = False  # The check needs the full Jacobian.
        model = self._checked_model(x)
        if model is None:
            raise InputError(f"the residual has no finite differences at x = {x}; pass jac, or bounds")
        self.state.restart_at(model)
        return model

    def _checked_model(self, x: Array) -> ResidualModel | None:
        while True:
            model = self._model_at(x)
            if model is None and self._jacobians.source is Source.TRACED:
                # A trace can meet 0·∞ where the function has a slope, as cos √(x²) has at zero.
                self._jacobians.fall_back("the traced Jacobian is not finite")
            elif model is None or not self._jacobians.fall_back_if_wrong(model.point):
                return model

    def _model_at(self, x: Array) -> ResidualModel | None:
        """Return a model whose trail holds only the start, to show what effect parameters can have."""
        problem = self._problem.afresh()
        if x is not self._start:
            problem.linearize(self._start, 0)
        return problem.linearize(x, 0) or problem.afresh().linearize(x, 0)

    def _lower_point_from(self, starts: list[Array], value: float) -> Array | None:
        """Return a point clearly below ``value`` that a short descent from one of these starts reaches."""
        for start in starts:
            problem = self._problem.afresh()
            try:
                trial = problem.linearize(start, 0)
                if trial is None:
                    continue
                reached = minimize(problem, trial, State(start), _TRIAL_ITERATIONS, lambda _: False).model
            except Exception:  # The fit has its verdict, and the user never asked for these points.
                continue
            if reached.value < _CLEARLY_LOWER * value:
                return reached.x
        return None

    def _with_supplied_jacobian_checked(self, ending: Ending) -> Ending:
        # A root is one however it was reached.
        if self._jacobians.source is not Source.SUPPLIED or ending.message == ROOT:
            return ending
        column = self._jacobians.wrong_column(ending.model.point)
        if column is None or ending.status == "max_iterations":
            return ending
        message = f"jac disagrees with finite differences of the residual, in column {column}"
        return Ending(ending.model, "stalled", message)


def _trial_starts(model: ResidualModel, parameters: Array) -> list[Array]:
    """Return the points at which rescaling one of these idle parameters makes a difference."""
    if not len(parameters) or len(model.x) > _MOST_PARAMETERS_FOR_TRIALS:
        return []
    starts = []
    for factor in RESCALINGS:
        for j in parameters:
            x = rescaled(model, j, factor)
            change = np.linalg.norm(model.problem.residual.probed(x) - model.point.r)
            if FAINT * model.size < change < np.inf:
                starts.append(x)
    return starts[:_MOST_TRIALS]
