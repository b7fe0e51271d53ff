"""The loss and the gradient of a network or a source on this rank's samples, at parameters that change."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from gnopt.backend import Array, batches, is_device
from gnopt.curvature.batches import Batch
from gnopt.curvature.model import Model
from gnopt.curvature.objective import Objective
from gnopt.curvature.source import Source
from gnopt.layout import Layout
from gnopt.sources.network import NetworkSource
from gnopt.sources.network_stages import Named, Stages
from gnopt.threads import thread_count, threaded_map, threaded_sum

_WORTH_A_THREAD = 50_000_000
"""A share with fewer multiply-adds does not repay waking a thread, and adding its gradient."""


class BatchGradient:
    """``flat`` is the vector of parameters, which its owner changes in place between calls.

    This rank has about ``share_size`` samples of a batch, and divides them among so many ``threads``.
    """

    def __init__(self, objective: Objective, flat: Array, share_size: int) -> None:
        self._objective = objective
        self._model = objective.model
        self._flat = flat
        source = self._model.source
        self.layout = Layout(source.parameter_shapes)
        self.named = self.layout.split(flat)
        self._stages = None
        if isinstance(source, NetworkSource):
            self._stages = Stages(source.network, is_device(self._model.xp))
        self.threads = _useful_threads(self._model, share_size)
        # A thread takes at most this many samples at once, so that no batch is too large for the memory.
        self._part_size = self._model.work_entries // self._model.structure.activations

    def __call__(self, indices: Array, scale: float) -> list[Array]:
        """Return the gradient of scale·Σ wₙ·ℓₙ over these samples in each parameter, and then that sum."""
        xp = self._model.xp
        if not len(indices):
            return [xp.zeros(shape, self._model.dtype) for shape in (*self.layout.shapes.values(), ())]

        def of_share(share: slice) -> list[Array]:
            own = indices[share]
            parts = batches(len(own), self._part_size)
            return _added(self._of_part(own[part], scale) for part in parts)

        shares = batches(len(indices), math.ceil(len(indices) / self.threads))
        return _added(threaded_map(of_share, shares, xp))

    def total(self, objective: Objective) -> Array:
        """Return Σ wₙ·ℓₙ over this rank's samples of an objective of the same model."""
        model = objective.model

        def term(number: int) -> Array:
            batch = objective.data[number]
            assert batch.targets is not None
            inputs = model.inputs_of(batch)
            if self._stages is None:
                outputs = self._source().outputs(inputs)
            else:
                outputs = self._stages.outputs(inputs, self.named)
            return model.loss.total(outputs, batch.targets, batch.weights)

        with np.errstate(all="ignore"):
            return threaded_sum(term, range(len(objective.data)), model.xp.zeros((), np.float64))

    def _of_part(self, indices: Array, scale: float) -> list[Array]:
        model = self._model
        batch = self._objective.data.drawn(indices)
        assert batch.targets is not None
        outputs, pull_back = self._linearized(batch)
        slopes = scale * model.loss.gradient(outputs, batch.targets)
        if batch.weights is not None:
            slopes = slopes * batch.weights.reshape(-1, *[1] * (slopes.ndim - 1))
        gradients = pull_back(_without_traces(slopes.astype(model.dtype, copy=False)))
        total = scale * model.loss.total(outputs, batch.targets, batch.weights)
        return [*(gradients[name] for name in self.named), model.xp.asarray(total, model.dtype)]

    def _linearized(self, batch: Batch) -> tuple[Array, Callable[[Array], Named]]:
        inputs = self._model.inputs_of(batch)
        if self._stages is not None:
            return self._stages.linearize(inputs, self.named)
        linearization = self._source().linearize(inputs)

        def pull_back(cotangent: Array) -> Named:
            return self.layout.split(linearization.pull_back(cotangent[None])[0].astype(self._model.dtype))

        return linearization.outputs, pull_back

    def _source(self) -> Source:
        """Return a user's source at the present parameters. It may keep them, so it gets a copy."""
        return self._model.with_parameters(self._flat.copy()).source


def _useful_threads(model: Model, samples: int) -> int:
    """Return how many threads should share so many samples. If that is 1, BLAS has the threads instead.

    A perceptron's work is a few large products, which BLAS divides in half the time that shares take.
    """
    has_convolutions = any(layer.uses > 1 for layer in model.structure.layers)
    if is_device(model.xp) or not has_convolutions:
        return 1
    threads_with_work = samples * model.structure.product_cost // _WORTH_A_THREAD
    return max(1, min(thread_count(), threads_with_work))


def _without_traces(slopes: Array) -> Array:
    """Return the slopes with zeros for those that are far below the largest one's rounding.

    A confident softmax gives such slopes. On the way back they become denormal, which slows a processor down.
    """
    sizes = abs(slopes)
    return slopes * (sizes >= sizes.max() * np.finfo(slopes.dtype).eps ** 2)


def _added(terms: Iterable[list[Array]]) -> list[Array]:
    """Return the first list of arrays, with each of the others added to it in place."""
    remaining = iter(terms)
    totals = next(remaining)
    for arrays in remaining:
        for total, array in zip(totals, arrays, strict=True):
            total += array
    return totals
