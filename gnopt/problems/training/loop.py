"""The loop over mini-batch steps, which can stop after any of them and go on from there to the bit."""

import logging
import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.checks import require_memory
from gnopt.errors import InputError
from gnopt.optimize.eigenbasis.descent import Descent
from gnopt.optimize.levenberg_marquardt import Iteration
from gnopt.problems.checkpoint import EpochState
from gnopt.problems.training.journal import Journal, named_under, with_prefix
from gnopt.problems.training.learner import Learner
from gnopt.problems.training.pauses import Pauses
from gnopt.problems.training.request import INTERRUPTED, Request
from gnopt.progress import progress_bar
from gnopt.threads import serial_blas

log = logging.getLogger(__name__)

EPOCH_VECTORS = 10
"""A run holds at least this many arrays like the parameters: gradients, moments, and copies to go back to."""

_HOST_VECTORS = 2
"""Of those, the starting weights and a copy of the present ones are on the host."""

_CALLBACK_STOP = "the callback asked to stop"

_EARLY_STEPS = 4
"""The steps are still short here, so the least of these batches' losses seldom overstates the start's."""

_STEP_DIGITS = 6
"""1.1 epochs of 100 steps are 110 steps, though the product is a little more in floating point."""

# In a checkpoint, these stand before the names of the optimiser's arrays, of the learner's, and of the
# buffers that go with the optimiser's restore point.
_DESCENT = "/descent/"
_LEARNER = "/learner/"
_SOUND = "/sound/"


@dataclass
class Progress:
    """``step`` steps have been taken, in so many ``seconds``. ``early_loss`` is the first batches' least.

    The others are of the present epoch: how often it was ``undone``, and the batches' objectives since then.
    """

    step: int = 0
    seconds: float = 0.0
    early_loss: float = math.inf
    undone: int = 0
    loss_sum: float = 0.0
    loss_count: int = 0


class Loop:
    """The steps that remain of a run. Every method is collective."""

    def __init__(self, learner: Learner, journal: Journal, request: Request) -> None:
        assert request.epochs is not None
        self._learner = learner
        self._journal = journal
        self._request = request
        self._steps = max(1, math.ceil(round(request.epochs * learner.steps_per_epoch, _STEP_DIGITS)))
        self.epoch_count = math.ceil(self._steps / learner.steps_per_epoch)
        with request.comm.together():
            _require_room(learner, request)
        self._descent = Descent(learner.parameters, self._steps, rate=request.rate, comm=request.comm)
        self._sound_buffers = journal.start.buffers
        self._first_batch: tuple[float | None, list[Any]] | None = None
        self.progress = Progress()
        saved = journal.resume()
        if saved is not None:
            self._load(saved)
        self._start_time = time.perf_counter() - self.progress.seconds

    @property
    def is_done(self) -> bool:
        return self.progress.step == self._steps

    @property
    def defers_last_pass(self) -> bool:
        """Whether the last entry has an estimate too, since a pass could take longer than the whole run.

        Ranks cannot put the pass off, as all of them must take part in it.
        """
        return self._steps < self._learner.steps_per_epoch and self._request.comm.size == 1

    @property
    def _is_at_end_of_epoch(self) -> bool:
        return self.is_done or self.progress.step % self._learner.steps_per_epoch == 0

    def run(self) -> str | None:
        """Take the steps. Return None after the last, or else why the run stops.

        A ``ConvergenceError`` says that even short steps diverge, and leaves the last sound model.
        """
        if not self._journal.history and self._record_start():
            return _CALLBACK_STOP
        pauses = Pauses(self._request)
        with progress_bar("steps", total=self._steps) as bar:
            while not self.is_done:
                self._steps_until_record(pauses, bar)
                if self._is_at_end_of_epoch:
                    if self._record_epoch():
                        return _CALLBACK_STOP
                    bar.set_postfix_str(f"objective {self._journal.history[-1].value:.6g}", refresh=False)
                else:
                    self._write()
                pauses.note_checkpoint()
                if pauses.is_interrupted and not self.is_done:
                    return INTERRUPTED
        return None

    def _steps_until_record(self, pauses: Pauses, bar: Any) -> None:
        """Take steps until the epoch ends, or until a pause is due."""
        with self._learner.stepping():
            while True:
                self._step(*self._batch_objective())
                if not bar.disable:
                    bar.update(self.progress.step - bar.n)
                if pauses.is_due() or self._is_at_end_of_epoch:
                    return

    def objective(self) -> float:
        """Return the true objective of the learner's model, from a pass over all the samples."""
        return self._request.comm.decide(self._learner.mean_loss() + self._decay_term())

    def record(self) -> bool:
        """Complete the history's last entry, save the run, and return whether the callback asks to stop."""
        self._journal.validate()
        log.debug("%s", self._journal.history[-1])
        self._write()
        return self._journal.callback_stops()

    # One step

    def _batch_objective(self) -> tuple[float | None, list[Any]]:
        """Return the next batch's loss and gradients, with the weight decay's terms."""
        if self._first_batch is not None:
            first_batch = self._first_batch
            self._first_batch = None
            return first_batch
        with np.errstate(all="ignore"):  # The optimiser undoes whatever overflows.
            loss, gradients = self._learner.gradients(self.progress.step)
            decay = self._request.weight_decay
            if loss is None or not decay:
                return loss, gradients
            with_decay = []
            for parameter, gradient in zip(self._learner.parameters, gradients, strict=True):
                term = decay * parameter
                if gradient is not None:
                    term += gradient
                with_decay.append(term)
            return loss + self._decay_term(), with_decay

    def _decay_term(self) -> float:
        """Return ½·weight_decay·‖θ‖², which each rank rounds in its own way."""
        decay = self._request.weight_decay
        if not decay:
            return 0.0
        vectors = [parameter.reshape(-1) for parameter in self._learner.parameters]
        with self._blas_limit():
            term = decay / 2 * sum(vector @ vector for vector in vectors)
        return float(term)

    def _step(self, loss: float | None, gradients: list[Any]) -> None:
        progress = self.progress
        sound_steps = self._descent.sound_steps
        is_sound = False
        try:
            with np.errstate(all="ignore"), self._blas_limit():
                is_sound = self._descend(loss, gradients)
        finally:
            if not is_sound:  # The optimiser has put the parameters back, even if it then gave up.
                self._learner.load_buffers(self._sound_buffers)
        if loss:  # The ranks have agreed on its rounding, in a call that the optimiser makes anyway.
            loss = self._descent.last_loss
        if loss is not None and progress.step < _EARLY_STEPS:
            progress.early_loss = min(progress.early_loss, loss)
        progress.step += 1
        if not is_sound:
            progress.undone += 1
            progress.loss_sum = 0.0
            progress.loss_count = 0
            return
        if loss is not None:
            progress.loss_sum += loss
            progress.loss_count += 1
        if self._descent.sound_steps != sound_steps:
            self._sound_buffers = self._learner.buffers()

    def _descend(self, loss: float | None, gradients: list[Any]) -> bool:
        """A batch in which nothing counts only passes time. As a loss of zero, it would look like noise."""
        if loss == 0 and not any(gradient is not None and gradient.any() for gradient in gradients):
            return self._descent.step([None] * len(gradients), None)
        return self._descent.step(gradients, loss)

    def _blas_limit(self) -> AbstractContextManager[object]:
        return serial_blas() if self._learner.has_own_threads else nullcontext()

    # The history. Its entries have no slope and no damping, and hold zeros in their place.

    def _record_start(self) -> bool:
        """The first batch's loss stands for the start's, which would take a whole pass."""
        self._first_batch = self._batch_objective()
        loss = self._request.comm.decide(self._first_batch[0])
        if not loss:  # The batch has no target that counts, or none with a weight.
            with self._journal.start.lent_to(self._learner):
                loss = self.objective()
        if not math.isfinite(loss):
            raise InputError("the loss or its gradient is not finite at the network's parameters")
        self._journal.history.append(Iteration(0, loss, slope=0.0, damping=0.0, rejected=0, seconds=0.0))
        with self._journal.start.lent_to(self._learner):  # That batch has moved the buffers.
            return self.record()

    def _record_epoch(self) -> bool:
        progress = self.progress
        if progress.loss_count and (self.defers_last_pass or not self.is_done):
            value = progress.loss_sum / progress.loss_count
        else:
            value = self.objective()
        history = self._journal.history
        seconds = time.perf_counter() - self._start_time
        history.append(Iteration(len(history), value, 0.0, 0.0, progress.undone, seconds))
        progress.undone = 0
        progress.loss_sum = 0.0
        progress.loss_count = 0
        return self.record()

    # The checkpoint. Before the first step and after the last, it needs none of the arrays.

    @property
    def _is_under_way(self) -> bool:
        return 0 < self.progress.step < self._steps

    def _write(self) -> None:
        if not self._journal.has_checkpoint:
            return
        self.progress.seconds = time.perf_counter() - self._start_time
        arrays: dict[str, Array] = {}
        if self._is_under_way:
            arrays |= with_prefix(_DESCENT, self._descent.state())
            arrays |= with_prefix(_LEARNER, self._learner.state())
            arrays |= with_prefix(_SOUND, self._sound_buffers)
        self._journal.write(EpochState(asdict(self.progress), arrays))

    def _load(self, saved: EpochState) -> None:
        self.progress = Progress(**saved.progress)
        if self._is_under_way:
            self._descent.load_state(named_under(_DESCENT, saved.arrays))
            self._learner.load_state(named_under(_LEARNER, saved.arrays))
            self._sound_buffers = named_under(_SOUND, saved.arrays)


def _require_room(learner: Learner, request: Request) -> None:
    """A tensor on a GPU is PyTorch's to refuse, but its copies for the journal are on the host."""
    count = sum(math.prod(parameter.shape) for parameter in learner.parameters)
    itemsize = max(np.float32().itemsize, *(parameter.itemsize for parameter in learner.parameters))
    is_elsewhere = getattr(learner.parameters[0], "is_cuda", False)
    vectors = _HOST_VECTORS if is_elsewhere else EPOCH_VECTORS
    job = f"training {count:,} parameters"
    xp = namespace(*learner.parameters)
    require_memory(vectors * itemsize * count, job, xp, on_every_rank=request.comm.size > 1)
