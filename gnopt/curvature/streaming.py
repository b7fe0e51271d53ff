"""Samples that are too large to hold. Each batch is read again whenever it is wanted.

The user's arrays are read where they are, and a checksum refuses any change. Whatever else is too large, such
as all that a loader gives, is written once to a temporary file.
"""

import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, batches, to_host, tuned
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory
from gnopt.errors import BudgetError, InputError
from gnopt.mapped import memmap_behind, visiting
from gnopt.memory import default_memory_budget, memory_share
from gnopt.threads import thread_count

Copier = Callable[[Batch], Batch]
"""Returns a copy of a batch as the model takes it."""

_COPY_PARTS = 2
"""A copy of arrays that are in memory may take half of it."""

_GATHERED_PARTS = 4
"""Gathered batches are held if they take at most this part of the budget. The work on them needs the rest."""

_LIVE_ARRAYS = 8
"""A thread has up to this many at once: a batch and its activations, their tangents, and what is selected."""

_LEAST_BUDGET = 1 << 20
"""Below this, batches would be so small that Python's overhead for each took more than it."""


def working_bytes(memory_budget: int) -> int:
    """Return the bytes within which data are worked through. A budget of 0 only says to keep nothing."""
    return max(memory_budget or default_memory_budget(), _LEAST_BUDGET)


def streamed_entries(memory_budget: int, xp: Any) -> int:
    """Return how many numbers an array may hold while data are streamed, so that all threads' arrays fit."""
    threads = tuned(xp, host=thread_count(), device=1)
    return working_bytes(memory_budget) // (threads * _LIVE_ARRAYS * np.dtype(np.float64).itemsize)


def is_too_large(samples: Batch, itemsize: int, memory_budget: int, xp: Any) -> bool:
    """Return whether to leave the user's arrays where they are, if a copy has numbers of ``itemsize``."""
    in_files = sum(array.size for array in samples.arrays if memmap_behind(array) is not None)
    in_all = sum(array.size for array in samples.arrays)
    if in_files * itemsize > memory_budget:
        return True
    return in_all * itemsize > memory_share(xp) // _COPY_PARTS


class _Streamed(Batches):
    is_streamed = True

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process may not see the file.
        return BatchesInMemory, (list(self), self.empty)


class BatchesInPlace(_Streamed):
    """The user's own arrays, up to ``size`` samples at a time. Each batch's first read sets its checksum."""

    def __init__(self, samples: Batch, size: int, prepared: Copier, empty: Batch) -> None:
        self._samples = samples
        self._parts = batches(len(samples), size)
        self._prepared = prepared
        self._checksums: dict[int, int] = {}
        self.sizes = [part.stop - part.start for part in self._parts]
        self.empty = empty

    def __getitem__(self, number: int) -> Batch:
        part = self._parts[number]
        mapped = self._samples[part]
        with visiting(*mapped.arrays):
            checksum = _checksum(mapped)
            if self._checksums.setdefault(number, checksum) != checksum:
                raise InputError(
                    f"the data have changed since K was made, among samples {part.start:,} to "
                    f"{part.stop - 1:,}; they were too large to copy, so make K again"
                )
            return self._prepared(mapped)

    def drawn(self, indices: Array) -> Batch:
        """No checksum is compared here, so a change shows only at the next whole pass."""
        rows = to_host(indices)
        with visiting(*self._samples.arrays):
            return self._prepared(self._samples[rows])


def _checksum(batch: Batch) -> int:
    checksum = 0
    for array in batch.arrays:
        checksum = zlib.crc32(to_host(array).ravel("K").data, checksum)
    return checksum


class _Record(NamedTuple):
    """Where an array lies in a file."""

    offset: int
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Spooled(_Streamed):
    """Batches in a temporary file that has no name, so that it cannot change or outlast the process."""

    def __init__(self, given: Iterable[Batch], placed: Copier, empty: Batch) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it stays open for as long as this lives)
        weakref.finalize(self, self._file.close)
        self._placed = placed
        self._records: list[Batch] = []
        self._sample_shapes = []
        self.sizes = []
        self.empty = empty
        for batch in given:
            self._records.append(batch.mapped(self._written))
            self._sample_shapes.append(batch.inputs.shape[1:])
            self.sizes.append(len(batch))

    def __getitem__(self, number: int) -> Batch:
        return self._placed(self._records[number].mapped(self._read))

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return self._sample_shapes

    def _written(self, array: Array) -> Any:
        record = _Record(self._file.tell(), array.nbytes, array.dtype, array.shape)
        try:
            self._file.write(to_host(array).tobytes())
            self._file.flush()
        except OSError as error:
            raise BudgetError(
                f"the data fit neither in memory_budget nor in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with room for them"
            ) from error
        return record

    def _read(self, record: Any) -> Array:
        contents = os.pread(self._file.fileno(), record.nbytes, record.offset)
        return np.frombuffer(contents, record.dtype).reshape(record.shape)


def gathered(given: Iterable[Batch], placed: Copier, empty: Batch, memory_budget: int) -> Batches:
    """Return batches that nobody else holds: in memory if they fit there, and otherwise in a file."""
    room = working_bytes(memory_budget) // _GATHERED_PARTS
    held = []
    remaining = iter(given)
    for batch in remaining:
        held.append(batch)
        room -= batch.nbytes
        if room < 0:
            return _Spooled(_drained(held, remaining), placed, empty)
    return BatchesInMemory(held, empty)


def _drained(held: list[Batch], remaining: Iterator[Batch]) -> Iterator[Batch]:
    """Yield all the batches, and free the memory of those that were held."""
    yield from held
    held.clear()
    yield from remaining
