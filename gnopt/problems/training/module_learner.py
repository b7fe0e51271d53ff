"""A PyTorch module and its data, as the loop over epochs wants them. Importing this imports PyTorch."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnopt.backend import Array, to_host
from gnopt.curvature.batches import Batch
from gnopt.errors import InputError
from gnopt.optimize.eigenbasis.descent import default_batch_size
from gnopt.problems.checkpoint import Checkpoint, ModuleCheckpoint
from gnopt.problems.training.learner import Learner
from gnopt.problems.training.module_batches import Arrays, Feed, MiniBatch, feed_of
from gnopt.problems.training.request import Request
from gnopt.sources.pytorch.copying import architecture_digest, frozen_digest, shared_tensor
from gnopt.sources.pytorch.objective import common_example
from gnopt.sources.pytorch.randomness import Streams
from gnopt.sources.pytorch.running import recording
from gnopt.sources.pytorch.samples.data import require_finite
from gnopt.sources.pytorch.trainee import Trainee
from gnopt.storage import array_digest
from gnopt.tensors import as_array


class ModuleLearner(Learner):
    """With ranks, each step also averages the changes to the buffers, so that those always agree."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ranks = ranks = request.comm
        with ranks.together():
            _require_one_batch_size(request)
            self._trainee = trainee = Trainee(request.net)
            held_out = request.validation or (None, None)
            self._streams = Streams(request.seed, trainee.device, [request.X, held_out[0], trainee.module])
        self.parameters = [parameter.detach() for parameter in trainee.trainable.values()]

        with self._streams.borrowed():
            self._training, example = self._feed(request.X, request.y, request.sample_weights)
            with ranks.validating() as same:
                self._streams.start("examination")
                trainee.learn_conventions(example, request.loss)
                if isinstance(self._training, Arrays):
                    trainee.check_targets(self._training.whole)
                if ranks.size > 1:
                    same["weights"] = self.flat_parameters()
                    same["layers"] = architecture_digest(trainee.module)
                    same["losses"] = trainee.loss.identity()
            assert request.epochs is not None
            self._cut(self._training, request.epochs)
            self._held_out = None if request.validation is None else self._validation_feed(*held_out)
        self.steps_per_epoch = self._training.steps_per_epoch
        self._next_step: int | None = None
        self._batches: Iterator[MiniBatch] = iter([])
        self._averaged = self._averaged_buffer_names() if ranks.size > 1 else []

    def _feed(self, X: Any, y: Any, sample_weights: Any) -> tuple[Feed, Batch]:
        """Return the data's feed, and an example that is the same on all ranks."""
        with self._ranks.together():
            module = self._trainee.module
            feed = feed_of(X, module, y, sample_weights, self._streams, self._ranks)
        example = common_example(feed.example, self._ranks)
        if example.targets is None:
            raise InputError("training needs the targets; give y, or data that hold the labels")
        _require_finite_batch(example)
        return feed, example

    def _cut(self, feed: Feed, epochs: float) -> None:
        def size_for(samples: int) -> int:
            return self._request.batch_size or default_batch_size(samples, epochs, self._trainee.positions)

        feed.agree(size_for, self._request.seed)

    def _validation_feed(self, X: Any, y: Any) -> Feed:
        try:
            feed, _ = self._feed(X, y, None)
            self._cut(feed, epochs=math.inf)  # These take no steps, so their batches are the largest.
            with self._ranks.together(), self._trainee.evaluating(), torch.no_grad():
                if feed.example is not None:  # A fault should not wait for the end of the first epoch.
                    self._trainee.sum_and_count(feed.example, is_spare=False)
        except InputError as error:
            raise InputError(f"in the validation data: {error}") from None
        return feed

    # A step

    def stepping(self) -> AbstractContextManager[None]:
        return self._streams.borrowed()

    def gradients(self, step: int) -> tuple[float | None, list[Any]]:
        with self._streams.borrowed(), recording():
            if self._ranks.size > 1:
                return self._gradients_of_all_ranks(step)
            total, count = self._forward(step)
            if not count:
                return None, [None] * len(self.parameters)
            loss = total * self._scale(count)
            _backward(loss)
        return loss.item(), self._trainee.take_gradients()

    def _forward(self, step: int) -> tuple[Any, float]:
        """Return Σ weight·ℓ on this rank's part of the step's batch, with its graph, and its count."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if step != self._next_step or number == 0:
            self._batches = self._training.epoch(epoch, number)
        self._next_step = step + 1
        pieces = next(self._batches)
        self._streams.start("step", step, self._ranks.rank)
        return self._sum_and_count(pieces, self._training)

    def _sum_and_count(self, pieces: MiniBatch, feed: Feed) -> tuple[Any, float]:
        total: Any = None
        count = 0.0
        for piece in pieces:
            value, counted = self._trainee.sum_and_count(piece, feed.gives_copies)
            if not isinstance(feed, Arrays) and not value.isfinite():  # Arrays were checked at the start.
                _require_finite_batch(piece)
            total = value if total is None else total + value
            count += counted
        if total is None:
            total = self.parameters[0].new_zeros(())
        return total, count

    def _scale(self, count: float) -> float:
        """Return what turns a batch's sum into an estimate of the loss on all the data."""
        if self._trainee.loss.is_averaged:
            return 1 / count
        return self.steps_per_epoch

    def _gradients_of_all_ranks(self, step: int) -> tuple[float | None, list[Any]]:
        """One message holds the sum, the count, the gradients and count × each buffer's change."""
        dtype = self._trainee.dtype
        before = [buffer.clone() for buffer in self._averaged_buffers()]

        def own_message() -> Array:
            total, count = self._forward(step)
            _backward(total)
            gradients = self._trainee.take_gradients()
            is_used = [gradient is not None for gradient in gradients]
            parts = [total.detach(), self.parameters[0].new_tensor([count, *is_used])]
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parts.append(torch.zeros_like(parameter) if gradient is None else gradient)
            for buffer, old in zip(self._averaged_buffers(), before, strict=True):
                parts.append(count * (buffer.detach() - old))
            return as_array(torch.cat([part.to(dtype).reshape(-1) for part in parts]))

        header_size = 2 + len(self.parameters)
        sizes = [tensor.numel() for tensor in (*self.parameters, *before)]
        blank = self.parameters[0].new_empty(header_size + sum(sizes), dtype=dtype)
        message = shared_tensor(self._ranks.sum_of(own_message, like=as_array(blank)))
        header, rest = message.tensor_split([header_size])
        total, count, *uses = header.tolist()
        scale = self._scale(count) if count else 0.0
        pieces = rest.split(sizes)

        gradients = []
        for parameter, piece, is_used in zip(self.parameters, pieces, uses, strict=False):
            gradients.append(piece.mul_(scale).view(parameter.shape) if is_used and count else None)
        changes = pieces[len(self.parameters) :]
        for buffer, old, change in zip(self._averaged_buffers(), before, changes, strict=True):
            change = change.view(old.shape) / (count or 1)
            if not old.is_floating_point():
                change = change.round()
            buffer.detach().copy_(old + change.to(old.dtype))
        return total * scale if count else None, gradients

    def _averaged_buffer_names(self) -> list[str]:
        """Masks, of booleans or infinities, have no mean. A cache, which may grow, is not in the state."""
        state = self._trainee.module.state_dict()
        buffers = self._trainee.buffers().items()
        numeric = [(name, value) for name, value in buffers if value.dtype != torch.bool]
        return [name for name, value in numeric if name in state and value.isfinite().all()]

    def _averaged_buffers(self) -> list[Any]:
        if not self._averaged:
            return []
        by_name = self._trainee.buffers()
        return [by_name[name] for name in self._averaged]

    # Losses in evaluation mode

    def mean_loss(self) -> float:
        return self._loss_on(self._training)

    def validation_loss(self) -> float:
        assert self._held_out is not None
        try:
            return self._loss_on(self._held_out)
        except InputError as error:
            raise InputError(f"in the validation data: {error}") from None

    def _loss_on(self, feed: Feed) -> float:
        total = 0.0
        count = 0.0
        with self._ranks.together(), self._streams.borrowed(), self._trainee.evaluating(), torch.no_grad():
            self._streams.start("evaluation")
            for pieces in feed.epoch(0):
                value, counted = self._sum_and_count(pieces, feed)
                total += float(value)
                count += counted
        total, count = self._ranks.sum(np.array([total, count])).tolist()
        if not count:
            raise InputError("no target counts: every label is left out, or has a weight of 0")
        return total / count if self._trainee.loss.is_averaged else total

    # The model's numbers

    def model(self) -> Any:
        return self._trainee.snapshot()

    def flat_parameters(self) -> Array:
        return torch.cat([parameter.reshape(-1) for parameter in self.parameters]).numpy(force=True)

    def load_parameters(self, flat: Array) -> None:
        values = self._trainee.layout.split(flat).values()
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(shared_tensor(value))

    def buffers(self) -> dict[str, Array]:
        return {name: to_host(as_array(value)).copy() for name, value in self._trainee.buffers().items()}

    def load_buffers(self, buffers: dict[str, Array]) -> None:
        self._trainee.load_buffers(buffers)

    def checkpoint(self, path: Path, settings: dict[str, str]) -> Checkpoint:
        trainee = self._trainee
        origin = {
            "architecture": architecture_digest(trainee.module),
            "parts in evaluation mode": repr(trainee.parts_in_evaluation_mode()),
            "starting weights": array_digest(self.flat_parameters()),
            "loss": self._ranks.decide(trainee.loss.identity()),
            "data": self._identity(self._training),
            "validation data": "" if self._held_out is None else self._identity(self._held_out),
        }
        stored = {*trainee.layout.shapes, *trainee.buffers()}
        return ModuleCheckpoint(
            path, origin | settings, trainee.layout, frozen_digest(trainee.module, stored)
        )

    def spot_check(self) -> str | None:
        with self._streams.borrowed():
            return self._training.spot_check()

    def _identity(self, feed: Feed) -> str:
        """Data that all ranks are given have the same identity on any number of them."""
        with self._ranks.together(), self._streams.borrowed():
            own = feed.identity()
        distinct = list(dict.fromkeys(self._ranks.gather(own)))
        return hashlib.sha256(repr((distinct, feed.steps_per_epoch)).encode()).hexdigest()


def _backward(loss: Any) -> None:
    if loss.requires_grad:  # A batch may reach no trainable parameter.
        loss.backward()


def _require_finite_batch(batch: Batch) -> None:
    try:
        require_finite(batch, 0)
    except InputError as error:
        raise InputError(f"in one of the batches, {error}") from None


def _require_one_batch_size(request: Request) -> None:
    own = getattr(request.X, "batch_size", None)
    if isinstance(request.X, torch.utils.data.DataLoader) and request.batch_size not in (None, own):
        raise InputError(
            f"batch_size is {request.batch_size}, but the steps take a loader's own batches; leave it out"
        )
