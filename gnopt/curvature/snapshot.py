"""A private copy of the user's samples, cut into batches of the size that the work wants."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, is_device, read_only
from gnopt.checks import finite_array, require_memory
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory, BatchesOfOneArray, regrouped
from gnopt.curvature.model import Model
from gnopt.curvature.streaming import BatchesInPlace, gathered, is_too_large, streamed_entries
from gnopt.errors import InputError
from gnopt.threads import thread_count, threaded_map

_CACHED_BYTES = 1 << 21
"""A batch's widest activation takes about this much, so that a product's steps find their operands cached."""

_FEWEST_SAMPLES = 128
"""With fewer, Python's overhead for each operation shows."""

_MOST_SAMPLES = 2048
"""With half as many, Python's steps took a tenth of a product. More leave too few batches for the threads."""

_WORTH_A_THREAD = 10_000_000
"""With fewer multiply-adds for each, a product took longer on two threads than in one piece."""


def held(
    samples: Batch,
    model: Model,
    memory_budget: int,
    checked: Callable[[Batch], Batch] = lambda batch: batch,
    for_draws: bool = False,
) -> Batches:
    """Return a snapshot of the user's samples, or their arrays in place if they are too large for one.

    Whatever is read of them goes through ``checked``. A snapshot ``for_draws`` is stored by rows.
    """

    def prepared(batch: Batch) -> Batch:
        with np.errstate(over="ignore"):
            return copy_for(model, checked(batch))

    if not is_too_large(samples, model.dtype.itemsize, memory_budget, model.xp):
        copied = _snapshot_by_rows if for_draws else snapshot
        return copied(checked(samples), model)
    size = _streamed_batch_size(len(samples), model, memory_budget)
    data = BatchesInPlace(samples, size, prepared, prepared(samples[:1])[:0])
    for batch, span in zip(data, data.spans, strict=True):
        _require_finite(batch, samples, span)
    return data


def snapshot(samples: Batch, model: Model) -> BatchesInMemory:
    """Return copies of the samples in the model's dtype and on its device, if all are finite there."""
    require_memory(samples.inputs.size * model.dtype.itemsize, "a copy of X", model.xp)

    def copied(part: slice) -> Batch:
        with np.errstate(over="ignore"):
            return copy_for(model, samples[part])

    parts = batches(len(samples), _batch_size(len(samples), model))
    copies = threaded_map(copied, parts, model.xp)
    for batch, part in zip(copies, parts, strict=True):
        _require_finite(batch, samples, part)
    return BatchesInMemory(copies, copied(slice(0)))


def _snapshot_by_rows(samples: Batch, model: Model) -> BatchesOfOneArray:
    """Return what ``snapshot`` does, but as views of one row-major array."""
    require_memory(samples.inputs.size * model.dtype.itemsize, "a copy of X", model.xp)
    with np.errstate(over="ignore"):
        whole = copy_for(model, samples, table_order="C")
    data = BatchesOfOneArray(whole, batches(len(samples), _batch_size(len(samples), model)))
    for batch, span in zip(data, data.spans, strict=True):
        _require_finite(batch, samples, span)
    return data


def subset_of(
    data: Batches, indices: Indices, weights: Array | None, model: Model, memory_budget: int
) -> Batches:
    """Return a copy of the samples with these increasing indices, with other weights if those are given."""
    empty = data.empty if weights is None else replace(data.empty, weights=weights[:0])
    pieces = data.pieces_at(indices, weights)
    if not data.is_streamed and not isinstance(empty.inputs, Arguments):
        return snapshot(Batch.joined([empty, *pieces]), model)

    largest_by_shape: dict[Any, int] = {}
    for shape, size in zip(data.sample_shapes, data.sizes, strict=True):
        largest_by_shape[shape] = max(size, largest_by_shape.get(shape, 0))
    joined = regrouped(pieces, lambda piece: largest_by_shape[piece.inputs.shape[1:]])
    copied = partial(copy_for, model)
    return gathered(map(copied, joined), copied, empty, memory_budget)


def _require_finite(copy: Batch, samples: Batch, part: slice) -> None:
    if not copy.xp.isfinite(copy.inputs).all():
        finite_array(samples.inputs[part], "X", part.start)
        raise InputError(f"X has values that are too large for {copy.inputs.dtype}")


def copy_for(model: Model, batch: Batch, table_order: str = "F") -> Batch:
    """Return a copy in the model's dtype and on its device."""

    def copied(array: Array | None) -> Array | None:
        return None if array is None else model.xp.array(array)

    if isinstance(batch.inputs, Arguments):
        placed = batch if is_device(model.xp) else batch.on_host()
        own = placed.mapped(partial(model.xp.array, order="C"))  # A module's ``view`` needs that order.
        return replace(own, inputs=own.inputs.astype(model.dtype, copy=False))

    # By default a table is stored feature by feature, with the samples adjacent, as the factors need it.
    order = table_order if batch.inputs.ndim == 2 else "C"
    inputs = read_only(model.xp.array(batch.inputs, model.dtype, order=order))
    return Batch(inputs, copied(batch.targets), copied(batch.weights))


def _batch_size(count: int, model: Model) -> int:
    structure = model.structure
    if is_device(model.xp):  # A GPU is fastest on as many samples as fit.
        return model.work_entries // (structure.activations + math.prod(structure.sample_shape))
    cached = _CACHED_BYTES // (structure.widest * model.dtype.itemsize)
    largest = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, cached))
    # Shrink the batches until every thread has equally many.
    threads_with_work = count * structure.product_cost // _WORTH_A_THREAD
    threads = max(1, min(thread_count(), threads_with_work))
    rounds = max(1, math.ceil(count / (largest * threads)))
    even = math.ceil(count / (rounds * threads))
    return max(even, min(largest, _FEWEST_SAMPLES))


def _streamed_batch_size(count: int, model: Model, memory_budget: int) -> int:
    numbers = model.structure.activations + math.prod(model.structure.sample_shape)
    return min(_batch_size(count, model), streamed_entries(memory_budget, model.xp) // numbers)
