"""A run in epochs from its start to its result: mini-batch steps, any full steps after them, the verdict."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gnopt.backend import to_host
from gnopt.errors import ConvergenceError, InputError
from gnopt.models import is_module
from gnopt.optimize.levenberg_marquardt import State, Status
from gnopt.problems.supervised import Supervised
from gnopt.problems.training.full_steps import descend, supervised_problem
from gnopt.problems.training.journal import Journal
from gnopt.problems.training.learner import Learner
from gnopt.problems.training.loop import Loop
from gnopt.problems.training.request import INTERRUPTED, Request, Run, RunWithDeferredLoss
from gnopt.problems.training.source_learner import SourceLearner

_CLEAR_DECREASE = 1 / 3
"""A run that removes this share of its first batches' loss has improved, beyond the noise of a batch."""

_READER = 4
"""The stack level of the user's line that reads a deferred loss, beyond the cached property's two."""


class _Ending(NamedTuple):
    """``objective`` is None if no pass has been needed to judge the run."""

    objective: float | None
    status: Status
    message: str


def train_by_epochs(request: Request) -> Run:
    learner = _learner_for(request)
    if request.finish:  # Whatever the full steps would refuse is refused now, and not hours later.
        _problem_at(learner, request)
    journal = Journal(learner, request)
    loop = Loop(learner, journal, request)
    loss, status, message = _ending(learner, journal, loop, request)
    network = learner.model()
    best_network = network if request.validation is None else journal.best_model()
    if loss is None:
        run = Run(network, math.nan, status, message, best_network, journal.history)
        return RunWithDeferredLoss.like(run, _deferred_objective(learner, loop))
    return Run(network, loss, status, message, best_network, journal.history)


def _deferred_objective(learner: Learner, loop: Loop) -> Callable[[], float]:
    """Return the function for the last pass. It does not raise, or the run could not be shown or pickled."""
    at_end = learner.spot_check()

    def objective() -> float:
        try:
            if at_end is not None and learner.spot_check() != at_end:
                raise InputError("the samples have changed since the run")
            return loop.objective()
        except (InputError, OSError) as error:
            message = f"the run's loss is NaN, since it is computed when it is first read, and {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=_READER)
            return math.nan

    return objective


def _learner_for(request: Request) -> Learner:
    if is_module(request.net):
        from gnopt.problems.training.module_learner import ModuleLearner  # It imports PyTorch.

        return ModuleLearner(request)
    return SourceLearner(request)


def _ending(learner: Learner, journal: Journal, loop: Loop, request: Request) -> _Ending:
    """Take all the steps, and return how the run ended."""
    try:
        stop_reason = loop.run()
    except ConvergenceError as error:
        return _Ending(loop.objective(), "stalled", str(error))
    if stop_reason == INTERRUPTED:
        return _Ending(math.nan, "max_iterations", INTERRUPTED)
    if stop_reason is None and request.finish:
        return _finish(learner, journal, loop, request)
    return _verdict(learner, journal, loop, stop_reason)


def _problem_at(learner: Learner, request: Request) -> Supervised:
    """Return the problem for full steps from the learner's model. Their curvature is of all the samples."""
    return supervised_problem(replace(request, net=learner.model(), batch_size=None))


def _finish(learner: Learner, journal: Journal, loop: Loop, request: Request) -> _Ending:
    """Go on by Levenberg-Marquardt steps, in the same history and checkpoint."""
    problem = _problem_at(learner, request)

    def observe(state: State) -> bool:
        learner.load_parameters(to_host(state.x))
        return loop.record()

    journal.state.x = problem.start.parameters
    last, status, message = descend(
        problem, journal.state, loop.epoch_count + request.finish, observe, request
    )
    return _Ending(last.value, status, message)


def _verdict(learner: Learner, journal: Journal, loop: Loop, stop_reason: str | None) -> _Ending:
    """Compare the end with the start. Mini-batch steps never show that a run converged."""
    message = stop_reason or "the epochs are done"
    early_loss = loop.progress.early_loss
    clearly_better = early_loss - _CLEAR_DECREASE * abs(early_loss)
    loss = journal.history[-1].value
    if loop.is_done and loop.defers_last_pass and loss < clearly_better:
        return _Ending(None, "max_iterations", message)
    if loop.defers_last_pass or not loop.is_done:  # The entry has only an estimate.
        loss = loop.objective()
    if loss < clearly_better:
        return _Ending(loss, "max_iterations", message)

    with journal.start.lent_to(learner):
        start_loss = loop.objective()
    if loss <= start_loss:
        return _Ending(loss, "max_iterations", message)
    if math.isfinite(loss):
        message += f", but the objective rose from {start_loss:.6g} to {loss:.6g}"
    else:
        message += ", but the objective is not finite"
    return _Ending(loss, "stalled", f"{message}; try a lower rate, or a larger batch_size")
