"""One rank's samples, as a sequence of batches that can be read again and again."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array, batches, namespace, to_host
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.padding import left_padding
from gnopt.mapped import visiting
from gnopt.storage import row_set_digest


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays with a row for each sample. Weights are float64, and None if all are 1.

    The inputs are an array, or ``Arguments`` for a PyTorch module.
    """

    inputs: Any
    targets: Array | None = None
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Any) -> "Batch":
        return self.mapped(lambda array: array[index])

    @property
    def xp(self) -> Any:
        if isinstance(self.inputs, Arguments):
            return namespace(*self.inputs.arrays.values())
        return namespace(self.inputs)

    @property
    def arrays(self) -> list[Array]:
        """Those of the inputs, and then any targets and weights."""
        inputs = self.inputs.arrays.values() if isinstance(self.inputs, Arguments) else [self.inputs]
        return [array for array in (*inputs, self.targets, self.weights) if array is not None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def is_like(self, other: "Batch") -> bool:
        """Return whether the two can be joined."""
        return self._form() == other._form()

    def _form(self) -> tuple[Any, ...]:
        rows = [(array.shape[1:], array.dtype) for array in self.arrays]
        return self.inputs.shape[1:], rows, getattr(self.inputs, "constants", None)

    def on_host(self) -> "Batch":
        return self.mapped(to_host)

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        """Return one or more batches as one."""

        def concatenated(arrays: list[Any]) -> Any:
            if arrays[0] is None:
                return None
            if isinstance(arrays[0], Arguments):
                return Arguments.joined(arrays)
            return namespace(arrays[0]).concatenate(arrays)

        return cls(
            concatenated([batch.inputs for batch in batches]),
            concatenated([batch.targets for batch in batches]),
            concatenated([batch.weights for batch in batches]),
        )

    def rows(self) -> Array:
        """Return a row for each sample on the host, with its inputs, then any weight, then any targets.

        Stores and checkpoints know the samples by the hashes of these rows.
        """
        others = [array for array in (self.weights, self.targets) if array is not None]
        if isinstance(self.inputs, Arguments):
            # Padding on the left moves the positions, which changes the outputs of some models.
            return self.inputs.digests(*left_padding(self.inputs.arrays), *others)
        parts = [to_host(array) for array in (self.inputs, *others)]
        flat = [part.reshape(len(self), math.prod(part.shape[1:])) for part in parts]
        return flat[0] if len(flat) == 1 else np.hstack(flat)

    def mapped(self, function: Callable[[Array], Array]) -> "Batch":
        targets = None if self.targets is None else function(self.targets)
        weights = None if self.weights is None else function(self.weights)
        if isinstance(self.inputs, Arguments):
            return Batch(self.inputs.mapped(function), targets, weights)
        return Batch(function(self.inputs), targets, weights)


def cut(whole: Batch, size_for: Callable[[Batch], int]) -> Iterator[Batch]:
    """Yield views of at most ``size_for(whole)`` samples. Each is to be read before the next is asked for."""
    if not len(whole):
        return
    for part in batches(len(whole), size_for(whole)):
        piece = whole[part]
        with visiting(*piece.arrays):
            yield piece


def regrouped(given: Iterable[Batch], size_for: Callable[[Batch], int]) -> Iterator[Batch]:
    """Yield copies of the samples in their order, in batches of at most ``size_for(batch)``.

    Larger batches are cut, and smaller ones are joined with their neighbours of the same shape.
    """
    waiting: list[Batch] = []
    room = 0
    for batch in filter(len, given):
        size = size_for(batch)
        for part in batches(len(batch), size):
            piece = batch[part]
            if waiting and (len(piece) > room or not piece.is_like(waiting[0])):
                yield _emptied(waiting)
            if not waiting:
                room = size
            with visiting(*piece.arrays):  # A loader may write its next batch to the same memory.
                waiting.append(piece.mapped(lambda array: array.copy()))
            room -= len(piece)
    if waiting:
        yield _emptied(waiting)


def _emptied(pieces: list[Batch]) -> Batch:
    whole = pieces[0] if len(pieces) == 1 else Batch.joined(pieces)
    pieces.clear()
    return whole


class Batches(ABC):
    """Batches of known ``sizes``. Every read of one gives the same samples, wherever they are kept.

    ``empty`` is a batch of no samples, which tells the shapes and types even on a rank that has none.
    """

    sizes: list[int]
    empty: Batch

    is_streamed = False
    """Whether they are too large to hold. Nothing that is computed from a batch should then be kept."""

    @abstractmethod
    def __getitem__(self, number: int) -> Batch: ...

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    @property
    def sample_count(self) -> int:
        return sum(self.sizes)

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one sample's inputs in each batch. Only a module's batches may differ in it."""
        return [self.empty.inputs.shape[1:]] * len(self)

    @property
    def spans(self) -> list[slice]:
        """Where each batch lies among the samples."""
        ends = itertools.accumulate(self.sizes, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def identity(self) -> int:
        """Return a hash of the samples that ignores their order. The ranks' hashes add up to that of all."""
        return sum(row_set_digest(batch.rows()) for batch in self)

    def with_targets(self, targets: Array | None) -> "Batches":
        """Return the same samples with other targets, or with none. Nothing is copied."""
        if targets is None:
            return self.with_batch_targets([None] * len(self), None)
        return self.with_batch_targets([targets[span] for span in self.spans], targets[:0])

    def with_batch_targets(self, targets: Sequence[Array | None], of_empty: Array | None) -> "Batches":
        """Return the same samples with other targets for each batch, which may then differ in shape."""
        return _Relabelled(self, targets, of_empty)

    def whole(self) -> Batch:
        """Return all the samples in one batch."""
        return Batch.joined([self.empty, *self])

    def chosen(self, indices: Array) -> Batch:
        """Return the samples with these increasing indices."""
        return Batch.joined([self.empty, *self.pieces_at(indices)])

    def drawn(self, indices: Array) -> Batch:
        """Return what ``chosen`` does, for a few indices, which may be on the device."""
        return self.chosen(to_host(indices))

    def pieces_at(self, indices: Array, weights: Array | None = None) -> Iterator[Batch]:
        """Yield each batch's samples among these increasing indices, with any other weights."""
        for number, span in enumerate(self.spans):
            inside = slice(*np.searchsorted(indices, [span.start, span.stop]))
            if inside.start < inside.stop:
                piece = self[number][indices[inside] - span.start]
                yield piece if weights is None else replace(piece, weights=weights[inside])

    def weights(self) -> Array:
        """Return the weight of each sample."""
        if self.empty.weights is None:
            return self.empty.xp.ones(self.sample_count)
        return namespace(self.empty.weights).concatenate(
            [self.empty.weights, *(batch.weights for batch in self)]
        )


class BatchesInMemory(Batches):
    def __init__(self, batches: list[Batch], empty: Batch) -> None:
        self._batches = batches
        self.sizes = [len(batch) for batch in batches]
        self.empty = empty

    def __getitem__(self, number: int) -> Batch:
        return self._batches[number]

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return [batch.inputs.shape[1:] for batch in self._batches]


class BatchesOfOneArray(BatchesInMemory):
    """The ``parts`` of one batch, from which samples are drawn in one step."""

    def __init__(self, whole: Batch, parts: list[slice]) -> None:
        super().__init__([whole[part] for part in parts], whole[:0])
        self._whole = whole

    def drawn(self, indices: Array) -> Batch:
        return self._whole[indices]


class _Relabelled(Batches):
    def __init__(self, original: Batches, targets: Sequence[Array | None], of_empty: Array | None) -> None:
        self._original = original
        self._targets = targets
        self.sizes = original.sizes
        self.is_streamed = original.is_streamed
        self.empty = replace(original.empty, targets=of_empty)

    def __getitem__(self, number: int) -> Batch:
        return replace(self._original[number], targets=self._targets[number])

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return self._original.sample_shapes

    def with_batch_targets(self, targets: Sequence[Array | None], of_empty: Array | None) -> Batches:
        return _Relabelled(self._original, targets, of_empty)
