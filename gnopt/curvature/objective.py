"""The objective scale·Σₙ wₙ·ℓ(f(xₙ; θ), yₙ) of a model on its samples: its value, its gradient and its K."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, dots, placed
from gnopt.checks import finite_array, working_dtype
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch, Batches
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.model import Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.snapshot import subset_of
from gnopt.curvature.streaming import streamed_entries
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.losses import CrossEntropy, Loss, TokenCrossEntropy
from gnopt.losses.fisher import Fisher
from gnopt.parallel import Communicator
from gnopt.storage import array_digest
from gnopt.threads import threaded_map, threaded_sum

_DIFFERENCE_STEP = 0.1
"""The share of a step over which the outputs' second derivative is taken, as Transtrum and Sethna advise."""

_SUBSET_PARTS = 8
"""Beside its samples, a subset of streamed data keeps this part of the budget, and its float64 twin too."""


class Objective:
    """A ``model`` (a source under a loss) on this rank's ``data``, of ``sample_count`` samples on all ranks.

    The value, the gradient and K share the activations that ``jacobian`` keeps. With ranks, every method that
    sums over the samples is collective, and gives the same result on all. The data may lack targets if only K
    is wanted.
    """

    def __init__(
        self, model: Model, data: Batches, sample_count: int, comm: Communicator, memory_budget: int
    ) -> None:
        if data.is_streamed:
            most_entries = streamed_entries(memory_budget, model.xp)
            model = replace(model, work_entries=min(model.work_entries, most_entries))
        self.model = model
        self.data = data
        self.sample_count = sample_count
        self.comm = comm
        self.memory_budget = memory_budget
        # Targets are part of A, and of its identity, only if they change it.
        behind_a = data if model.loss.needs_targets else data.with_targets(None)
        self.jacobian = self._new_jacobian(behind_a)

    def _new_jacobian(self, data: Batches) -> ModelJacobian:
        return ModelJacobian(self.model, data, self.memory_budget)

    @property
    def parameters(self) -> Array:
        return self.model.parameters

    @property
    def is_of_module(self) -> bool:
        return isinstance(self.data.empty.inputs, Arguments)

    @property
    def has_targets(self) -> bool:
        """Without labels, a loss of tokens has booleans in their place, which say which positions count."""
        targets = self.data.empty.targets
        is_of_tokens = isinstance(self.model.loss, TokenCrossEntropy)
        return targets is not None and not (is_of_tokens and targets.dtype == bool)

    def require_targets(self, reason: str) -> None:
        if not self.has_targets:
            raise InputError(f"{reason}; give y, or data that hold the labels")

    def check_outputs(self) -> None:
        """Refuse samples whose outputs are not finite. The pass is kept, as far as the budget allows."""

        def term(panel: Panel, batch: Batch) -> Array:
            if not self.model.xp.isfinite(panel.outputs()).all():
                raise InputError(f"the network's outputs on X are not all finite in {self.model.dtype}")
            return self.model.xp.zeros((), self.model.dtype)

        self._sum_over_samples(term, ())

    # Its value and derivatives

    def value(self) -> float:
        def term(panel: Panel, batch: Batch) -> Array:
            return self.model.loss.total(panel.outputs(), _targets_of(batch), batch.weights)

        return self.model.scale * float(self._sum_over_samples(term, ()))

    def gradient(self) -> Array:
        """Return the gradient in the parameters, of shape (p,)."""

        def term(panel: Panel, batch: Batch) -> Array:
            linearized = panel.linearized()
            slopes = self._loss_slopes(linearized.outputs, batch)
            if batch.weights is not None:
                slopes = (slopes * batch.weights).astype(self.model.dtype)
            return linearized.pull_back(slopes[None])[0]

        return self.model.scale * self._sum_over_samples(term, self.parameters.shape)

    def sample_slopes(self, V: Array) -> Array:
        """Return scale·∇ℓₙᵀ·V for each of this rank's samples, of shape (n, k), for V of shape (p, k)."""

        def rows(number: int) -> Array:
            panel = self.jacobian.panels[number]
            linearized = panel.linearized()
            slopes = self._loss_slopes(linearized.outputs, self.data[number])
            pieces = [dots(tangents, slopes, -2) for tangents in panel.tangents(linearized, V)]
            return self.model.xp.concatenate(pieces).T

        no_rows = V[:0]
        pieces = threaded_map(rows, range(len(self.data)), self.model.xp)
        return self.model.scale * self.model.xp.concatenate([no_rows, *pieces])

    def second_order_term(self, velocity: Array) -> Array:
        """Return JᵀH·f″, where f″ is the outputs' second derivative along v, for geodesic acceleration.

        From f(θ + hv) ≈ f + h·Jv + h²/2·f″, it is f″ ≈ 2/h·((f(θ + hv) − f)/h − Jv).
        """
        h = _DIFFERENCE_STEP
        ahead = self.model.with_parameters((self.parameters + h * velocity).astype(self.model.dtype))
        velocity = velocity.astype(self.model.dtype)

        def term(panel: Panel, batch: Batch) -> Array:
            linearized = panel.linearized()
            change = (ahead.outputs(batch) - linearized.outputs).reshape(len(batch), -1).T
            second_derivative = 2 / h * (change / h - linearized.push_forward(velocity[None]))
            return linearized.pull_back(linearized.root.hessian_product(second_derivative))[0]

        return self._sum_over_samples(term, velocity.shape)

    def value_of_zero_outputs(self) -> float:
        """Return the value for a model whose outputs are all zero, which gives the scale of the loss."""

        def term(panel: Panel, batch: Batch) -> Array:
            zeros = self.model.xp.zeros((len(batch), *panel.model.structure.output_shape))
            return self.model.loss.total(zeros, _targets_of(batch), batch.weights)

        return self.model.scale * float(self._sum_over_samples(term, ()))

    # Other numbers on which the ranks agree

    def inner_product(self, a: Array, b: Array) -> float:
        """Return aᵀb for vectors that every rank holds, with rank 0's rounding. Collective."""
        return self.comm.decide(float(a @ b))

    def squared_norms(self, *vectors: Array) -> list[float]:
        """Return the ``inner_product`` of each vector with itself, in one MPI call."""
        return self.comm.decide([float(vector @ vector) for vector in vectors])

    def target_count(self, is_weighted: bool = True) -> float:
        """Return the number of all samples' outputs: each times its weight, or else those with a weight."""
        weights = self.data.weights()
        if not is_weighted:
            weights = weights > 0
        count = 0.0
        for panel, span in zip(self.jacobian.panels, self.data.spans, strict=True):
            count += float(weights[span].sum()) * panel.model.structure.outputs
        return self.comm.total(count)

    # Related objectives

    def with_parameters(self, parameters: Array) -> "Objective":
        """Return the objective on the same samples, which are not copied again, at a copy of other values."""
        parameters = finite_array(parameters, "p")
        if parameters.shape != self.parameters.shape:
            raise InputError(
                f"the parameters have shape {parameters.shape}, but the model has {len(self.parameters)}"
            )
        own = self.model.xp.array(parameters, working_dtype(parameters.dtype))
        return self._like(self.model.with_parameters(own), self.data, self.sample_count)

    def in_float64(self) -> "Objective":
        """Return the objective at the same values, under float64 arithmetic."""
        return self._astype(np.float64)

    def in_float32(self) -> "Objective":
        """Return the objective with its parameters rounded to float32, and under that arithmetic."""
        return self._astype(np.float32)

    def _astype(self, dtype: Any) -> "Objective":
        return self._like(
            self.model.with_parameters(self.parameters.astype(dtype)), self.data, self.sample_count
        )

    def with_loss(self, loss: Loss, data: Batches) -> "Objective":
        """Return the objective under another loss, with the same scale, for the samples with its targets."""
        return self._like(replace(self.model, loss=loss), data, self.sample_count)

    def with_memory_budget(self, memory_budget: int) -> "Objective":
        """Return the same objective, which may keep so many bytes."""
        return type(self)(self.model, self.data, self.sample_count, self.comm, memory_budget)

    def stop_following(self) -> None:
        """Let the user change their model from here on, as far as this holds a copy of its own."""

    def with_targets(self, y: Any) -> "Objective":
        """Return the objective for the targets y of this rank's samples, which are checked but not copied."""
        if isinstance(self.model.loss, Fisher):
            return self.with_loss(self.model.loss.base, self.data).with_targets(y)
        shape = (self.data.sample_count, *self.model.structure.output_shape)
        model = self.model
        if type(model.loss) is CrossEntropy:  # These labels may leave samples out.
            model = replace(model, loss=TokenCrossEntropy(has_diagonal_root=True, is_named=True))
        with self.comm.together():
            if any(panel.model.structure.output_shape != shape[1:] for panel in self.jacobian.panels):
                raise InputError("the outputs differ in shape between batches; put the labels in the data")
            targets = placed(model.loss.checked_targets(y, shape), model.xp, "y")
        data = self.data.with_targets(targets)
        if model.loss.needs_targets:
            reduced = model.reduced(
                "mean", self.comm.total(model.loss.count(shape, targets)), self.sample_count
            )
            model = reduced if model.is_mean else replace(model, loss=reduced.loss)
        if model.loss.needs_targets or self.model.loss.needs_targets:
            return self._like(model, data, self.sample_count)
        # A is as it was, so the activations that it has kept still serve.
        objective = copy.copy(self)
        objective.data = data
        return objective

    def subset(self, indices: Indices) -> "Objective":
        """Return an estimate of the objective from some samples, by increasing indices over all ranks."""
        own_indices = self.own_indices(indices)
        model = replace(self.model, scale=self.model.scale * self.sample_count / len(indices), is_mean=False)
        return self._on_subset(model, self._chosen(self.jacobian.data, own_indices), len(indices))

    def weighted_subset(self, indices: Indices, factors: Array) -> "Objective":
        """Return the terms of some samples, by increasing indices over all ranks, each times its factor."""
        own_indices = self.own_indices(indices)
        first = np.searchsorted(indices, self.comm.offset(self.data.sample_count))
        weights = self.model.xp.asarray(factors[first : first + len(own_indices)])
        with self.comm.together():
            data = self._chosen(self.data, own_indices, weights * self.data.weights()[own_indices])
        return self._on_subset(replace(self.model, is_mean=False), data, len(indices))

    def on_ranks(self, comm: Communicator, own_indices: Indices, memory_budget: int) -> "Objective":
        """Return an estimate of the objective from the samples that the ranks of another communicator choose.

        Each gives indices among its own samples, which may repeat but not fall. Collective in ``comm`` only.
        """
        count = comm.total(len(own_indices))
        model = replace(self.model, scale=self.model.scale * self.sample_count / count, is_mean=False)
        with comm.together():
            data = subset_of(self.data, own_indices, None, self.model, memory_budget)
        return type(self)(model, data, count, comm, memory_budget)

    def own_indices(self, indices: Indices) -> Indices:
        """Return where this rank has those of the samples, numbered over all ranks, that are its own."""
        own_count = self.data.sample_count
        shifted = indices - self.comm.offset(own_count)
        return shifted[(shifted >= 0) & (shifted < own_count)]

    def origin(self) -> dict[str, str]:
        """Return hashes of what A is made from, which do not depend on the samples' order or their ranks."""
        model = self.model
        data = self.comm.total(self.jacobian.data.identity()) % (1 << 256)
        # Rank 0 speaks for all, as a user's function may refer to something that differs between ranks.
        of_source, of_loss = self.comm.decide(
            (model.source.identity(model.structure.sample_shape), model.loss.identity())
        )
        return of_source | {
            "weights": array_digest(model.parameters),
            "data": f"{data:064x}",
            "loss": f"{of_loss} × {model.scale!r}",
        }

    def _chosen(self, data: Batches, indices: Indices, weights: Array | None = None) -> Batches:
        """Return a copy of some of this rank's samples, with other weights if those are given."""
        return subset_of(data, indices, weights, self.model, self.memory_budget)

    def _on_subset(self, model: Model, data: Batches, sample_count: int) -> "Objective":
        budget = self.memory_budget
        if self.data.is_streamed:  # The subset's samples come out of the budget too.
            budget //= _SUBSET_PARTS
        return type(self)(model, data, sample_count, self.comm, budget)

    def _like(self, model: Model, data: Batches, sample_count: int) -> "Objective":
        return type(self)(model, data, sample_count, self.comm, self.memory_budget)

    def _loss_slopes(self, outputs: Array, batch: Batch) -> Array:
        """Return ∂ℓ/∂f, without the samples' weights, shaped (outputs, samples)."""
        return self.model.loss.gradient(outputs, _targets_of(batch)).reshape(len(batch), -1).T

    @limited_by("memory_budget")
    def _sum_over_samples(self, term: Callable[[Panel, Batch], Array], shape: tuple[int, ...]) -> Array:
        """Return Σ term(panel, batch) over the batches of all ranks."""

        def numbered_term(number: int) -> Array:
            return term(self.jacobian.panels[number], self.data[number])

        zero = self.model.xp.zeros(shape, self.model.dtype)
        return self.comm.sum_of(lambda: threaded_sum(numbered_term, range(len(self.data)), zero), like=zero)


def _targets_of(batch: Batch) -> Array:
    if batch.targets is None:
        raise InputError("the loss and its gradient need the targets y")
    return batch.targets
