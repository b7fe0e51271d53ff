"""Training by Levenberg-Marquardt steps, each of which passes over all the samples."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.models import is_module
from gnopt.optimize.levenberg_marquardt import Outcome, State, minimize
from gnopt.problems.saturation import saturation
from gnopt.problems.supervised import Supervised, SupervisedModel
from gnopt.problems.training.objectives import checkpoint_of, training_objective, validation_objective
from gnopt.problems.training.request import INTERRUPTED, Request, Run
from gnopt.solvers.methods import checked_problem

TRAINING_VECTORS = 16
"""Training holds at least this many float64 vectors of the parameters' length: 18 to 26 were measured."""

_OBJECTIVES_HELD = 3
"""The accepted point, a trial point, and a step's own matrix, on a subset or in float64, each keep graphs.
They share a module's default budget, which is too large a part of the memory for each to have its own."""


def train_by_full_steps(request: Request) -> Run:
    problem = supervised_problem(request)
    observer = _Observer(problem, request)
    state = observer.starting_state()
    last, status, message = descend(problem, state, request.max_iterations, observer.observe, request)
    network = observer.network_at(last.x)
    best_network = network if request.validation is None else observer.network_at(observer.best)
    return Run(network, last.value, status, message, best_network, state.history)


def supervised_problem(request: Request) -> Supervised:
    objective = training_objective(request)
    objective.require_targets("training needs the targets")
    objective.stop_following()  # A callback may well load the latest weights into the user's module.
    if is_module(request.net) and request.memory_budget is None:
        objective = objective.with_memory_budget(objective.memory_budget // _OBJECTIVES_HELD)
    _, _, method, settings = checked_problem(GaussNewton(objective), 0, request.method, seed=request.seed)
    with request.comm.together():
        _require_room(objective)
    batch_size = request.batch_size
    if batch_size is not None and batch_size >= objective.sample_count:
        batch_size = None
    return Supervised(objective, request.weight_decay, batch_size, method, settings, request.tol)


def descend(
    problem: Supervised, state: State, max_iterations: int, observe: Callable[[State], bool], request: Request
) -> Outcome:
    """Go on from the state, until the history has an entry numbered ``max_iterations`` at the latest."""
    is_interrupted = False

    def should_stop(state: State) -> bool:
        nonlocal is_interrupted
        callback_stops = observe(state)
        is_interrupted = request.comm.anywhere(request.is_interrupted_here())
        return callback_stops or is_interrupted

    with np.errstate(all="ignore"):
        first = problem.linearize(state.x, max(len(state.history) - 1, 0))
        if first is None:
            raise InputError("the loss or its gradient is not finite at the network's parameters")
        if state.history and not state.history[-1].damping:  # That entry is an epoch's.
            state.restart_at(first)
        outcome = minimize(problem, first, state, max_iterations, should_stop)
    if is_interrupted and outcome.status == "max_iterations":
        return outcome._replace(message=INTERRUPTED)
    return _with_saturation_explained(outcome)


def _require_room(objective: Objective) -> None:
    count = len(objective.parameters)
    job = f"training {count:,} parameters"
    require_memory(
        8 * TRAINING_VECTORS * count, job, objective.model.xp, on_every_rank=objective.comm.size > 1
    )


def _with_saturation_explained(outcome: Outcome) -> Outcome:
    """Return the outcome with any saturated layer named, which turns "converged" into "stalled".

    A loss of zero is exempt, since it is a minimum whatever the units do.
    """
    last = outcome.model
    assert isinstance(last, SupervisedModel)
    cause = None if last.fits_exactly else saturation(last.objective)
    if cause is None:
        return outcome
    if outcome.status == "max_iterations":
        return Outcome(last, outcome.status, f"{outcome.message}, and {cause}")
    return Outcome(last, "stalled", f"the loss no longer falls, but {cause}")


class _Observer:
    """What happens at each accepted point: validation, the checkpoint, and the user's callback.

    ``best`` is the point with the lowest validation loss so far.
    """

    def __init__(self, problem: Supervised, request: Request) -> None:
        self._request = request
        self._model = problem.start.model
        self._comm = problem.start.comm
        self._held_out = validation_objective(problem.start, request.validation)
        self.best = self._model.parameters
        self._checkpoint = None
        if request.checkpoint is not None:
            settings = {"settings": repr((problem.weight_decay, problem.batch_size, request.seed))}
            self._checkpoint = checkpoint_of(problem.start, self._held_out, request.checkpoint, settings)

    def network_at(self, x: Array) -> Any:
        return self._model.with_parameters(x.copy()).source.model

    def starting_state(self) -> State:
        """Return the state in the checkpoint, if there is one, and else that of a new run."""
        saved = None if self._checkpoint is None else self._checkpoint.resume(self._comm)
        if saved is None:
            return State(self._model.parameters)
        self.best = self._model.xp.asarray(saved.best)
        saved.state.x = self._model.xp.asarray(saved.state.x)
        return saved.state

    def observe(self, state: State) -> bool:
        """Return whether the callback, on any rank, asks to stop."""
        if self._held_out is not None:
            self._validate(self._held_out, state)
        checkpoint = self._checkpoint
        if checkpoint is not None:
            best = None if self._held_out is None else self.best
            self._comm.on_first(lambda: checkpoint.write(state, best))
        return self._request.callback_stops(lambda: self.network_at(state.x), state.history[-1])

    def _validate(self, held_out: Objective, state: State) -> None:
        loss = held_out.with_parameters(state.x).value()
        earlier = [entry.validation for entry in state.history if entry.validation is not None]
        if all(loss < other for other in earlier):
            self.best = state.x
        state.history[-1] = state.history[-1]._replace(validation=loss)
