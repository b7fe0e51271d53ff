"""The collective calls that gnopt's algorithms make."""

import hashlib
import math
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from gnopt.backend import Array, is_host_array, namespace, on_device, to_host
from gnopt.errors import GnoptError, InputError, ParallelError
from gnopt.parallel import wire
from gnopt.threads import threaded_map

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)

_DIGEST_BYTES = 7
"""A digest of so many bytes, and its negative, fit a 64-bit integer."""


class Communicator:
    """Collective calls over an mpi4py communicator, or over this process alone. ``traffic`` counts them."""

    def __init__(self, comm: Any = None) -> None:
        self.wire = wire.Wire(comm)
        self.traffic = self.wire.traffic
        self.rank = 0
        self.size = 1
        if comm is not None:
            self.rank = comm.Get_rank()
            self.size = comm.Get_size()

    # Errors, and arguments that must agree

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block itself must not communicate."""
        with self.validating():
            yield

    @contextmanager
    def validating(self) -> Iterator[dict[str, Any]]:
        """Check arguments as in ``together``, then refuse those put in the yielded dict if the ranks' differ.

        Its keys are plural nouns for the message, and its values are small Python values, arrays, or
        lists of arrays. Only a checksum of them travels, so that all this is one MPI call::

            with comm.validating() as same:
                same["tolerances"] = positive_number(rtol, "rtol")
        """
        same: dict[str, Any] = {}
        if self.size == 1:
            yield same
            return
        failure = None
        settings = {}
        try:
            yield same
            settings = {name: _comparable(value) for name, value in same.items()}
        except Exception as error:
            failure = error
        self._check(failure, settings)

    def _check(self, failure: Exception | None, settings: dict[str, Any]) -> None:
        """Raise on every rank the failure of the lowest rank that has one, or that the settings differ."""
        ranks_from_here = 0 if failure is None else self.size - self.rank
        digest = _digest(settings)
        own = np.array([ranks_from_here, digest, -digest], np.int64)
        ranks_from_failure, highest_digest, negated_lowest_digest = self._maxima(own).tolist()
        if ranks_from_failure:
            self._raise_from(self.size - ranks_from_failure, failure)
        if highest_digest != -negated_lowest_digest:
            self._require_same(settings)

    def _raise_from(self, rank: int, own_failure: Exception | None) -> None:
        shared: Exception = self.decide(_portable(own_failure), rank)
        if isinstance(shared, GnoptError):
            shared.args = (f"on rank {rank}: {shared}",)
        if shared is own_failure:
            raise shared from None
        raise shared from own_failure

    def _require_same(self, settings: dict[str, Any]) -> None:
        """Name a setting that differs. There may be none: 1 equals 1.0, but has another digest."""
        of_ranks = self.gather(settings)
        for rank, theirs in enumerate(of_ranks):
            for name in settings:
                if theirs[name] != of_ranks[0][name]:
                    raise InputError(f"ranks 0 and {rank} have different {name}; only the samples may differ")

    # Arrays

    def sum_of(self, own_term: Callable[[], Array], like: Array | None = None) -> Array:
        """Return the sum over ranks of ``own_term()``, which makes a new array and does not communicate.

        Given an array of floats ``like`` the terms, that takes one call: a rank that fails sends NaN.
        """
        if self.size == 1:
            return own_term()
        if like is None or like.size == 0:
            with self.together():
                term = own_term()
            return self.sum(term, copy=False)

        failure = None
        try:
            term = own_term().astype(like.dtype, copy=False)
        except Exception as error:
            failure = error
            term = namespace(like).full(like.shape, np.nan, like.dtype)
        total = self.sum(term, copy=False)
        if math.isnan(float(total.reshape(-1)[0])):
            self._check(failure, {})
        return total

    def sum(self, array: Array, copy: bool = True) -> Array:
        """Return the sum of the ranks' arrays. Unless ``copy``, it may take the place of this rank's."""
        if self.size == 1:
            return array
        buffer = self.wire.buffer(array, copy)
        for piece in self.wire.pieces(buffer):
            self.wire.call("Allreduce", wire.mpi().IN_PLACE, piece)
        return namespace(array).asarray(buffer)

    def broadcast(self, array: Array, root: int = 0, copy: bool = True) -> Array:
        """Return the root's array. The others pass one of its shape and dtype. ``copy`` is as in ``sum``."""
        if self.size == 1:
            return array
        buffer = self.wire.buffer(array, copy)
        for piece in self.wire.pieces(buffer):
            self.wire.call("Bcast", piece, root)
        return namespace(array).asarray(buffer)

    def sum_all(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return the ``sum`` of each of several arrays of one dtype, in one call."""
        return self._end_to_end(arrays, self.sum)

    def broadcast_all(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return rank 0's copies of several arrays of one dtype, in one call."""
        return self._end_to_end(arrays, self.broadcast)

    def _end_to_end(self, arrays: Sequence[Array], call: Callable[..., Array]) -> Sequence[Array]:
        if self.size == 1 or not arrays:
            return arrays
        flat = call(namespace(arrays[0]).concatenate([array.ravel() for array in arrays]), copy=False)
        results = []
        start = 0
        for array in arrays:
            results.append(flat[start : start + array.size].reshape(array.shape))
            start += array.size
        return results

    def join_of(self, own_rows: Callable[[], Array]) -> Array:
        """Return ``join(own_rows())``, for a function that does not communicate."""
        with self.together():
            rows = own_rows()
        return self.join(rows)

    def join(self, rows: Array, counts: Sequence[int] | None = None) -> Array:
        """Return every rank's rows, one below the other, on every rank. Their ``counts`` save a call."""
        if self.size == 1:
            return rows
        if counts is None:
            counts = self.gather(len(rows))
        # A sum with zeros, since MPICH's Allgatherv took eight times as long when ranks shared cores.
        start = sum(counts[: self.rank])
        whole = namespace(rows).zeros((sum(counts), *rows.shape[1:]), rows.dtype)
        whole[start : start + len(rows)] = rows
        return self.sum(whole, copy=False)

    # Python values

    def anywhere(self, condition: bool) -> bool:
        """Return whether the condition holds on any rank."""
        return bool(self.largest(condition))

    def largest(self, number: float) -> float:
        """Return the maximum of the ranks' numbers."""
        return float(self._maxima(np.array([number], np.float64))[0])

    def total(self, number: Number) -> Number:
        """Return the sum of the ranks' Python numbers. Integers may have any size."""
        if self.size == 1:
            return number
        return self.wire.call("allreduce", number)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's small Python value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        return self.wire.call("allgather", value)

    def merge(self, entries: dict[Any, Value]) -> dict[Any, Value]:
        """Return the union of every rank's small dictionary."""
        union: dict[Any, Value] = {}
        for theirs in self.gather(entries):
            union.update(theirs)
        return union

    def decide(self, value: Any, root: int = 0) -> Any:
        """Return one rank's Python value, so that rounding can never send ranks down different branches."""
        if self.size == 1:
            return value
        is_root = self.rank == root
        pickled = _pickled(value) if is_root else b""
        step = wire.MESSAGE_BYTES
        # The length travels with the first piece, so that a small value takes one message.
        length, first_piece = self.wire.call("bcast", (len(pickled), pickled[:step]), root)
        pieces = [first_piece]
        for start in range(step, length, step):
            pieces.append(self.wire.call("bcast", pickled[start : start + step], root))
        if is_root:
            return value
        return pickle.loads(b"".join(pieces))

    def exchange(self, parcels: list[Value]) -> list[Value]:
        """Send ``parcels[k]`` to rank k, and return the one from each rank. They may have any size."""
        if self.size == 1:
            return parcels
        outgoing = [b"" if rank == self.rank else _pickled(parcel) for rank, parcel in enumerate(parcels)]
        incoming = [bytearray() for _ in parcels]
        self.traffic.array_bytes += sum(map(len, outgoing))
        longest = int(self.largest(max(map(len, outgoing))))
        step = max(1, wire.MESSAGE_BYTES // self.size)
        for start in range(0, longest, step):
            pieces = self.wire.call("alltoall", [pickled[start : start + step] for pickled in outgoing])
            for pickled_so_far, piece in zip(incoming, pieces, strict=True):
                pickled_so_far += piece

        received = list(parcels)  # This rank's own parcel stays as it is.
        for rank in range(self.size):
            if rank != self.rank:
                received[rank] = pickle.loads(incoming[rank])
        return received

    def gather_large(self, value: Value) -> list[Value]:
        """Return ``gather(value)`` for values of any size."""
        if self.size == 1:
            return [value]
        pickled = np.frombuffer(_pickled(value), np.uint8)
        lengths = self.gather(len(pickled))
        of_ranks = np.split(self.join(pickled, lengths), np.cumsum(lengths[:-1]))
        return [
            value if rank == self.rank else pickle.loads(of_ranks[rank].data) for rank in range(self.size)
        ]

    # Dividing work

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call the function on rank 0 alone. Every rank gets its result, or its exception."""
        result = None
        with self.together():
            if self.rank == 0:
                result = function()
        return self.decide(result)

    def map(self, function: Callable[[Any], Value], items: Sequence[Any], xp: Any = np) -> list[Value]:
        """Return ``[function(item) for item in items]`` on every rank, with each computed on only one."""
        with self.together():
            own_results = threaded_map(function, items[self.share(len(items))], xp)
        results = []
        for theirs in self.gather_large(own_results):
            results += theirs
        return results

    @contextmanager
    def split(self, group: int, group_count: int) -> Iterator["Communicator"]:
        """Yield the communicator of the ranks in this rank's ``group``. No group is empty."""
        if group_count == 1:
            yield self
        elif group_count == self.size:
            yield Communicator()
        else:
            ranks = self.wire.call("Split", group, self.rank)
            yield self.part(ranks)
            ranks.Free()

    def part(self, ranks: Any) -> "Communicator":
        """Wrap an mpi4py communicator of some of these ranks. Its calls count in this one's ``traffic``."""
        part = Communicator(ranks)
        part.traffic = part.wire.traffic = self.traffic
        part.wire.device_masks = self.wire.device_masks
        return part

    def offset(self, count: int) -> int:
        """Return how many items the ranks before this one have, if this one has ``count``."""
        if self.size == 1:
            return 0
        with_own = np.array([count], np.int64)
        self.wire.call("Scan", wire.mpi().IN_PLACE, with_own)
        return int(with_own[0]) - count

    def share(self, count: int) -> slice:
        """Return this rank's contiguous share of ``range(count)``. This is not collective."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _maxima(self, numbers: Array) -> Array:
        """Replace each of a few numbers on the host by its maximum over the ranks."""
        if self.size > 1:
            self.wire.call("Allreduce", wire.mpi().IN_PLACE, numbers, wire.mpi().MAX)
        return numbers


def _pickled(value: Any) -> bytes:
    # Protocol 5 writes an array's memory without first copying it.
    return pickle.dumps(value, protocol=5)


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(_pickled(value), digest_size=_DIGEST_BYTES).digest())


def _checksum(array: Array) -> tuple[Any, ...]:
    host = np.ascontiguousarray(to_host(array))
    return host.shape, host.dtype, zlib.crc32(host.data)


def _comparable(value: Any) -> Any:
    """Return a small value that stands for this one when ranks compare theirs."""
    if is_host_array(value) or on_device(value):
        return _checksum(value)
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return value


def _portable(error: Exception | None) -> Exception:
    """Return an exception that any rank can rebuild, which one of a user's own classes may not be."""
    if isinstance(error, GnoptError | OSError):
        return error
    if isinstance(error, MemoryError):
        return MemoryError(str(error))
    return ParallelError(f"{type(error).__name__}: {error}")
