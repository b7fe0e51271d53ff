"""The record of a run in epochs: its history, its best model and its checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gnopt.backend import Array
from gnopt.optimize.levenberg_marquardt import Iteration, State
from gnopt.problems.checkpoint import EpochState
from gnopt.problems.training.learner import Learner
from gnopt.problems.training.request import Request

_BEST = "/best/"
"""In a file, the best model's buffers have this before their names. No name of a module's own starts so."""


class Weights(NamedTuple):
    """A copy, on the host, of the numbers of a learner's model."""

    parameters: Array
    buffers: dict[str, Array]

    @classmethod
    def of(cls, learner: Learner) -> "Weights":
        return cls(learner.flat_parameters(), learner.buffers())

    def load_into(self, learner: Learner) -> None:
        learner.load_parameters(self.parameters)
        learner.load_buffers(self.buffers)

    @contextmanager
    def lent_to(self, learner: Learner) -> Iterator[None]:
        """Let the learner have these weights within the block, and its own again afterwards."""
        own = Weights.of(learner)
        self.load_into(learner)
        yield
        own.load_into(learner)


class Journal:
    """It records the learner's model as that is at each call. Every method is collective.

    ``state`` has the history, and what Levenberg-Marquardt steps keep besides. ``start`` and ``best`` are
    the weights that the user gave, and those with the lowest validation loss so far.
    """

    def __init__(self, learner: Learner, request: Request) -> None:
        self._learner = learner
        self._request = request
        self.start = Weights.of(learner)
        self.best = self.start
        self.state = State(self.start.parameters)
        self._checkpoint = None
        if request.checkpoint is not None:
            # Every step's size depends on the number of epochs, so a run of another length is another run.
            settings = {
                "epochs": repr(request.epochs),
                "steps in an epoch": repr(learner.steps_per_epoch),
                "settings": repr((request.weight_decay, request.batch_size, request.seed, request.rate)),
            }
            self._checkpoint = learner.checkpoint(request.checkpoint, settings)

    @property
    def history(self) -> list[Iteration]:
        return self.state.history

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint is not None

    def resume(self) -> EpochState | None:
        """Take up the history and the weights in the checkpoint, if any, and return what else it has."""
        if self._checkpoint is None:
            return None
        saved = self._checkpoint.resume(self._request.comm)
        if saved is None:
            return None
        assert saved.epochs is not None, "the origin of a run without epochs differs"
        arrays = saved.epochs.arrays
        self.state = saved.state
        self.best = Weights(saved.best, named_under(_BEST, arrays))
        buffers = {name: arrays[name] for name in self.start.buffers}
        Weights(saved.state.x, buffers).load_into(self._learner)
        return saved.epochs

    def validate(self) -> None:
        """Add the validation loss, if there are such data, to the history's last entry."""
        if self._request.validation is None:
            return
        loss = self._learner.validation_loss()
        earlier = [entry.validation for entry in self.history if entry.validation is not None]
        # Said this way round, an earlier NaN does not stand in the way of every later model.
        if not math.isnan(loss) and not any(other <= loss for other in earlier):
            self.best = Weights.of(self._learner)
        self.history[-1] = self.history[-1]._replace(validation=loss)

    def write(self, epochs: EpochState) -> None:
        """Replace the checkpoint, if there is one."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            return
        weights = Weights.of(self._learner)
        state = replace(self.state, x=weights.parameters)
        arrays = epochs.arrays | weights.buffers
        best = None
        if self._request.validation is not None:
            best = self.best.parameters
            arrays |= with_prefix(_BEST, self.best.buffers)
        self._request.comm.on_first(lambda: checkpoint.write(state, best, epochs._replace(arrays=arrays)))

    def callback_stops(self) -> bool:
        """Show the model and the last entry to the user's callback, and return whether it asks to stop."""
        return self._request.callback_stops(self._learner.model, self.history[-1])

    def best_model(self) -> Any:
        with self.best.lent_to(self._learner):
            return self._learner.model()


def with_prefix(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def named_under(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """Return what ``with_prefix`` was given."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
