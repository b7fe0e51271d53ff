"""A module's data, in whatever form, as epochs of mini-batches.

Arrays and map-style data sets are shuffled and cut here. A loader, or a list of batches, keeps its own
batches and order. An iterable data set is cut into batches as it comes. Unlike the data of K, these may
differ from one pass to the next, and nothing is kept of them.

If all ranks are given the same data, each takes a share of every batch. Otherwise a batch is all the ranks'.
"""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from gnopt.backend import Array, to_host
from gnopt.checks import real_array
from gnopt.curvature.batches import Batch, cut
from gnopt.errors import InputError
from gnopt.models import checked_weights
from gnopt.parallel import Communicator
from gnopt.problems.training.mini_batches import MiniBatches
from gnopt.sources.losses import EXAMINED_SAMPLES
from gnopt.sources.pytorch.randomness import Streams
from gnopt.sources.pytorch.samples import loaders
from gnopt.sources.pytorch.samples.data import (
    ONE_SHOT,
    as_one_batch,
    is_data_set,
    labelled,
    require_finite,
    require_series,
)
from gnopt.sources.pytorch.samples.items import ItemReader, Signature
from gnopt.storage import array_digest
from gnopt.tensors import as_array

_CHECKED_BYTES = 1 << 21
"""Arrays are checked and hashed in pieces of this size, which stay in the cache."""

_GLIMPSED_SAMPLES = 64
"""So many samples, evenly spaced, tell one rank's data from another's."""

_SPOT_CHECKED_SAMPLES = 1024
"""Reading so many takes about as long as a few steps."""

_SURVEYED_SAMPLES = 1 << 17
_SURVEYED_BYTES = 1 << 28
"""A checkpoint's hash of a data set ends at either limit, so that a huge one does not delay every start."""

MiniBatch = list[Batch]
"""This rank's part of a mini-batch, in a piece for each shape of sample. It may have none."""

Survey = Generator[MiniBatch, None, None]


class Feed(ABC):
    """Making one reads a few samples, and ``agree`` comes next. Read only while the streams are borrowed.

    ``count`` is this rank's samples or batches. ``glimpse`` is a few samples, and ``example`` fewer still.
    """

    count: int
    steps_per_epoch: int

    gives_copies = True
    """Whether nobody else has the memory of its batches."""

    def __init__(self, y: Any, sample_weights: Any, streams: Streams, ranks: Communicator) -> None:
        self._targets = None if y is None else real_array(y, "y")
        self._weights = sample_weights
        self._streams = streams
        self._ranks = ranks

    @abstractmethod
    def agree(self, size_for: Callable[[int], int], seed: int) -> None:
        """Settle the shares and ``steps_per_epoch``, for batches of ``size_for(samples)``. Collective."""

    @abstractmethod
    def epoch(self, number: int, start: int = 0) -> Iterator[MiniBatch]:
        """Yield the mini-batches of an epoch, from its step ``start`` on."""

    @abstractmethod
    def _glimpse(self) -> MiniBatch: ...

    @abstractmethod
    def _survey(self) -> Survey:
        """Yield all of this rank's samples, with the same random draws each time."""

    def identity(self) -> str:
        """Return a hash of this rank's data, or of a large part of them if they are huge."""
        digest = "" if self.spot_check() is None else self._survey_digest(_SURVEYED_SAMPLES)
        extras = [array_digest(array) for array in (self._targets, self._weights) if array is not None]
        return repr((self.count, digest, extras))

    def spot_check(self) -> str | None:
        """Return a quick hash of some samples, or None if they draw from a generator that has no seed."""
        digest = self._survey_digest(_SPOT_CHECKED_SAMPLES)
        return digest if digest == self._survey_digest(_SPOT_CHECKED_SAMPLES) else None

    def _survey_digest(self, most_samples: int) -> str:
        digests = []
        samples = 0
        size = 0
        with closing(self._survey()) as batches:
            for pieces in batches:
                digests.append(_digest(pieces))
                samples += sum(map(len, pieces))
                size += sum(piece.nbytes for piece in pieces)
                if samples >= most_samples or size >= _SURVEYED_BYTES:
                    break
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def _look(self) -> None:
        self.glimpse = self._glimpse()
        self.example = None
        if self.glimpse:
            few = max(self.glimpse, key=len)[:EXAMINED_SAMPLES]
            self.example = few.on_host().mapped(lambda array: np.array(array, order="C"))

    def _is_everywhere(self) -> bool:
        """Return whether there are several ranks, and all have these data. Collective."""
        return self._ranks.size > 1 and len(set(self._ranks.gather((self.count, _digest(self.glimpse))))) == 1

    def _expect(self, samples: int) -> None:
        """Check y and the weights against the number of samples."""
        if self._targets is not None and self._targets.shape[:1] != (samples,):
            raise InputError(f"y has shape {self._targets.shape}, but there are {samples:,} samples")
        if self._weights is not None:
            self._weights = checked_weights(to_host(real_array(self._weights, "sample_weights")), samples, np)

    def _completed(self, batch: Batch, places: Any) -> Batch:
        """Return the batch with the entries of y and of the weights at these places."""
        if self._targets is not None:
            batch = labelled(batch, self._targets[places])
        if self._weights is not None:
            batch = replace(batch, weights=self._weights[places])
        return batch

    def _collated(self, reader: ItemReader, samples: list[Any], places: Array) -> MiniBatch:
        """Return single samples as one batch for each shape."""
        if _are_alike_tuples(samples):  # PyTorch stacks these several times as fast.
            return [self._completed(reader.of_batches().batch(tuple(default_collate(samples))), places)]
        singles = [reader.batch(sample) for sample in samples]
        by_shape: dict[str, list[int]] = {}
        for number, single in enumerate(singles):
            shapes = [array.shape for array in single.arrays]
            shape = repr((list(single.inputs.arrays), single.inputs.constants, shapes))
            by_shape.setdefault(shape, []).append(number)
        return [
            self._completed(Batch.joined([singles[number] for number in numbers]), places[numbers])
            for numbers in by_shape.values()
        ]


class _Indexed(Feed):
    """Samples that can be read in any order."""

    @abstractmethod
    def _at(self, indices: Array, *key: int | str) -> MiniBatch:
        """Return these samples. Any random draws are those of the key."""

    def _glimpse(self) -> MiniBatch:
        if not self.count:
            return []
        spaced = np.linspace(0, self.count - 1, min(self.count, _GLIMPSED_SAMPLES))
        return self._at(spaced.astype(int), "glimpse")

    def _survey(self) -> Survey:
        """Each batch is spread over all the samples, so a survey that is cut short still spans them."""
        spacing = math.ceil(self.count / _GLIMPSED_SAMPLES)
        for first in range(spacing):
            yield self._at(np.arange(first, self.count, spacing), "survey", first)

    def agree(self, size_for: Callable[[int], int], seed: int) -> None:
        own = range(self.count)
        if self._is_everywhere():
            own = own[self._ranks.share(self.count)]
        self._first = own.start
        batch_size = size_for(self._ranks.total(len(own)))
        self._mini_batches = MiniBatches(len(own), batch_size, seed, self._ranks)
        self.steps_per_epoch = self._mini_batches.steps_per_epoch

    def epoch(self, number: int, start: int = 0) -> Iterator[MiniBatch]:
        for step in range(number * self.steps_per_epoch + start, (number + 1) * self.steps_per_epoch):
            indices, _ = self._mini_batches.at(step)
            yield self._at(self._first + indices, "data", step, self._ranks.rank) if len(indices) else []


class Arrays(_Indexed):
    """``whole`` is all the samples, in the user's own memory."""

    def __init__(self, whole: Batch, *common: Any) -> None:
        super().__init__(*common)
        self.count = len(whole)
        self._expect(self.count)
        self.whole = self._completed(whole, slice(None))
        first_row = 0
        for piece in self._pieces():
            require_finite(piece, first_row)
            first_row += len(piece)
        self._look()

    def _pieces(self) -> Iterator[Batch]:
        return cut(self.whole, lambda whole: _CHECKED_BYTES * len(whole) // max(whole.nbytes, 1))

    def _at(self, indices: Array, *key: int | str) -> MiniBatch:
        return [self.whole[indices]]

    def identity(self) -> str:
        return _digest(self._pieces())


class _MapStyle(_Indexed):
    def __init__(self, data_set: Any, reader: ItemReader, *common: Any) -> None:
        super().__init__(*common)
        self._data_set = data_set
        self._reader = reader
        self.count = len(data_set)
        self._expect(self.count)
        self._look()

    def _at(self, indices: Array, *key: int | str) -> MiniBatch:
        self._streams.start(*key)
        return self._collated(self._reader, [self._data_set[index] for index in indices.tolist()], indices)

    def identity(self) -> str:
        return super().identity() + _tensors_digest(self._data_set)


class _Series(Feed):
    """Batches that come in turn: those of a loader or a list, or groups of an iterable data set's samples.

    A run that is resumed within an epoch reads that epoch's earlier batches again, and drops them.
    """

    def __init__(self, series: Any, reader: ItemReader, *common: Any) -> None:
        super().__init__(*common)
        self.gives_copies = reader.are_samples
        self._series = series
        self._reader = reader
        self._group = _GLIMPSED_SAMPLES if reader.are_samples else None
        self._sampler = loaders.distributed_sampler(series, self._ranks.size)
        self._is_shared = False
        self._rank_of_draws = 0  # Until ``agree``, all ranks draw alike, to see whether they read alike.
        has_extras = self._targets is not None or self._weights is not None
        self._needs_places = has_extras and loaders.picks_by_index(series)
        self._measure(has_extras)
        self._look()

    def _measure(self, has_extras: bool) -> None:
        """Set ``count``. Where ``len`` cannot tell, that takes a pass."""
        series = self._series
        if self._needs_places:
            self._expect(len(series.dataset))
        if loaders.has_exact_length(series) and (self._needs_places or not has_extras):
            self.count = len(series)
            return
        self.count = 0
        samples = 0
        for item, _ in self._items(0):
            self.count += 1
            samples += len(item) if self._group else len(self._reader.batch(item))
        if self._group:
            self.count = samples
        if not self._needs_places:
            self._expect(samples)

    def _glimpse(self) -> MiniBatch:
        with closing(self._survey()) as batches:
            first = [piece.mapped(lambda array: array.copy()) for piece in next(batches, [])]
        if not first and self.count:
            raise InputError(ONE_SHOT)
        return list(filter(len, first))

    def _survey(self) -> Survey:
        batches = self._own_batches(0)
        try:
            for pieces in batches:  # noqa: UP028 (``yield from`` would close the pass before its end.)
                yield pieces
        finally:
            if isinstance(self._series, Iterator):  # It may start again only once it has ended.
                deque(batches, maxlen=0)

    def identity(self) -> str:
        if isinstance(self._series, list | tuple):
            return _digest(itertools.chain.from_iterable(self._own_batches(0)))
        return super().identity() + _tensors_digest(getattr(self._series, "dataset", None))

    def agree(self, size_for: Callable[[int], int], seed: int) -> None:
        has_sampler = any(self._ranks.gather(self._sampler is not None))
        self._is_shared = self._is_everywhere() and not has_sampler
        if not self._is_shared:
            self._rank_of_draws = self._ranks.rank
        if self._group and self._is_shared:
            self._group = size_for(self.count)
        elif self._group:
            self._group = math.ceil(size_for(self._ranks.total(self.count)) / self._ranks.size)
        self.steps_per_epoch = math.ceil(max(self._ranks.gather(self.count)) / (self._group or 1))

    def epoch(self, number: int, start: int = 0) -> Iterator[MiniBatch]:
        # A pass may be shorter than another rank's, or than the one that was counted.
        padded = itertools.chain(self._own_batches(number), itertools.repeat([]))
        for pieces in itertools.islice(padded, start, self.steps_per_epoch):
            if self._is_shared:
                pieces = [piece[self._ranks.share(len(piece))] for piece in pieces]
            yield list(filter(len, pieces))

    def _own_batches(self, epoch: int) -> Iterator[MiniBatch]:
        room = math.inf
        if self._sampler is not None:
            room = loaders.count_without_repeats(self._sampler, len(self._sampler))
        start = 0
        for item, places in self._items(epoch):
            if self._group:
                pieces = self._collated(self._reader, item, start + np.arange(len(item)))
            else:
                batch = self._reader.batch(item)
                pieces = [self._completed(batch, places or slice(start, start + len(batch)))]
                if start + len(batch) == room + 1:  # The last sample is a repeat of another rank's.
                    pieces = [pieces[0][:-1]]
            start += sum(map(len, pieces))
            yield pieces

    def _items(self, epoch: int) -> Iterator[tuple[Any, list[int] | None]]:
        """Yield each item of a pass, or each group of samples, with its places in the data set if need be."""
        self._streams.start("order", epoch, self._rank_of_draws)
        series = loaders.repeatable_copy(self._series)
        places: Iterable[Any] = itertools.repeat(None)
        if self._needs_places:
            with loaders.at_epoch(series, epoch):
                places = [list(indices) for indices in series.batch_sampler]
            vars(series)["batch_sampler"] = places
        with loaders.at_epoch(series, epoch):
            items = iter(series)
            first = list(itertools.islice(items, 1))  # A sampler may look at the epoch only now.
        items = itertools.chain(first, items)
        if self._group:
            samples = items
            items = iter(lambda: list(itertools.islice(samples, self._group)), [])
        for number, item in enumerate(zip(items, places, strict=False)):
            yield item
            self._streams.start("data", epoch, number, self._rank_of_draws)


def feed_of(data: Any, module: Any, y: Any, *common: Any) -> Feed:
    """Return the feed for the data. After y come the other arguments of ``Feed``. This is not collective."""
    signature = Signature(module)
    of_batches = ItemReader(signature, are_samples=False)
    arrays = as_one_batch(data, signature, None if y is None else real_array(y, "y"))
    if arrays is not None:
        return Arrays(of_batches.batch(arrays), y, *common)
    require_series(data)
    if not is_data_set(data):
        return _Series(data, of_batches, y, *common)
    of_samples = ItemReader(signature, are_samples=True)
    if isinstance(data, IterableDataset):
        return _Series(data, of_samples, y, *common)
    return _MapStyle(data, of_samples, y, *common)


def _are_alike_tuples(samples: list[Any]) -> bool:
    """Return whether the samples are tuples of tensors and numbers, all of the same shapes and types."""

    def form(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return part.shape, part.dtype
        return type(part) if type(part) in (int, float) else None

    if any(type(sample) is not tuple for sample in samples):
        return False
    forms = {tuple(map(form, sample)) for sample in samples}
    return len(forms) == 1 and None not in forms.pop()


def _tensors_digest(data_set: Any) -> str:
    """Return a hash of all the samples of a ``TensorDataset``, which are quick to read however many."""
    if not isinstance(data_set, TensorDataset):
        return ""
    return "".join(array_digest(as_array(tensor)) for tensor in data_set.tensors)


def _digest(batches: Iterable[Batch]) -> str:
    digests = [array_digest(array) for batch in batches for array in batch.arrays]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
