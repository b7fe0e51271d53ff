"""The learner for gnopt's networks and for a user's ``Source``."""

from pathlib import Path
from typing import Any

from gnopt.backend import Array, to_host
from gnopt.curvature.objective import Objective
from gnopt.optimize.eigenbasis.descent import default_batch_size
from gnopt.problems.checkpoint import Checkpoint
from gnopt.problems.training.batch_gradient import BatchGradient
from gnopt.problems.training.learner import Learner
from gnopt.problems.training.mini_batches import MiniBatches
from gnopt.problems.training.objectives import checkpoint_of, training_objective, validation_objective
from gnopt.problems.training.request import Request


class SourceLearner(Learner):
    """``parameters`` are views of one flat vector, on the GPU if the model or the samples are there."""

    def __init__(self, request: Request) -> None:
        self._start = training_objective(request, checks_outputs=False, for_draws=True)
        self._held_out = validation_objective(self._start, request.validation)
        self._comm = request.comm
        model = self._start.model
        self._xp = model.xp
        self._flat = model.parameters.copy()

        assert request.epochs is not None
        batch_size = request.batch_size or default_batch_size(self._start.sample_count, request.epochs)
        own_count = self._start.data.sample_count
        self._batches = MiniBatches(own_count, batch_size, request.seed, self._comm, self._xp)
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._gradient = BatchGradient(self._start, self._flat, own_count // self.steps_per_epoch)
        self.parameters = list(self._gradient.named.values())
        self.has_own_threads = self._gradient.threads > 1

    def gradients(self, step: int) -> tuple[float, list[Any]]:
        indices, batch_size = self._batches.at(step)
        # The batch stands for all the samples, so its mean has no bias, even if some labels are left out.
        scale = self._start.model.scale * self._start.sample_count / batch_size
        if self._comm.size == 1:
            *gradients, loss = self._gradient(indices, scale)
            return float(loss), gradients

        def own_terms() -> Array:
            return self._xp.concatenate([term.ravel() for term in self._gradient(indices, scale)])

        totals = self._comm.sum_of(own_terms, like=self._xp.empty(len(self._flat) + 1, self._flat.dtype))
        return float(totals[-1]), list(self._gradient.layout.split(totals[:-1]).values())

    def mean_loss(self) -> float:
        return self._value(self._start)

    def validation_loss(self) -> float:
        assert self._held_out is not None
        return self._value(self._held_out)

    def _value(self, objective: Objective) -> float:
        return objective.model.scale * float(self._comm.sum_of(lambda: self._gradient.total(objective)))

    def model(self) -> Any:
        return self._start.model.with_parameters(self._flat.copy()).source.model

    def flat_parameters(self) -> Array:
        return to_host(self._flat).copy()

    def load_parameters(self, flat: Array) -> None:
        self._flat[:] = self._xp.asarray(flat)

    def checkpoint(self, path: Path, settings: dict[str, str]) -> Checkpoint:
        return checkpoint_of(self._start, self._held_out, path, settings)
