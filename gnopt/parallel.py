"""The one wrapper around MPI. Serial use never imports mpi4py.

Each rank (an MPI process) holds some of the samples, and all ranks run the same code. A call is *collective*
if every rank must make it. With one rank, each method here does the obvious serial thing.

Three of them serve most algorithms. ``validating`` checks a public function's arguments, ``sum_of`` adds the
ranks' terms, and ``decide`` makes all ranks take the same branch. The first two also see to it that an error
on one rank is raised on all, where it would otherwise leave the others waiting for ever.

Ranks that branch differently would wait for ever too, so one rule holds at the seams: what ``Objective``,
``Matrix``, ``WholeJacobian``, ``Approximation`` and ``Inverse`` return is the same on every rank, to the bit,
unless its docstring says otherwise. MPI requires that of a sum, and entrywise arithmetic and NumPy's sums on
the host keep it so. BLAS, LAPACK, logarithms and a device's sums do not, since they round differently with
other threads or processors. Their results must be agreed before they steer a branch or enter a product with
K: by ``cg.DampedMatrix``, by ``Objective.inner_product``, or else by ``decide`` or ``broadcast``.
"""

import ctypes
import importlib
import os
import pickle
import socket
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gnopt import launcher, memory
from gnopt.backend import Array, is_device, is_host_array, namespace, on_device, to_host
from gnopt.errors import GnoptError, InputError, ParallelError
from gnopt.threads import limit_threads, threaded_map

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)

MESSAGE_BYTES = 1 << 28
"""Arrays travel in pieces of this size, because common MPI builds fail on messages over 2 GiB."""


class Communicator:
    """The collective calls that gnopt needs, over an mpi4py communicator or over this process alone.

    ``array_bytes`` counts the bytes of the arrays that were summed or broadcast. ``device_masks`` has the
    CUDA_VISIBLE_DEVICES of each rank on this node.
    """

    def __init__(self, comm: Any = None) -> None:
        self._comm = comm
        self.array_bytes = 0
        self.device_masks: list[str | None] = []
        self.rank = 0
        self.size = 1
        if comm is not None:
            self.rank = comm.Get_rank()
            self.size = comm.Get_size()

    # Errors, and arguments that must agree

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block itself must not communicate."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error

        rank = self._first_rank_where(failure is not None)
        if rank is None:
            return
        shared: Exception = self.decide(_portable(failure), rank)
        if isinstance(shared, GnoptError):
            shared.args = (f"on rank {rank}: {shared}",)
        if shared is failure:
            raise shared from None
        raise shared from failure

    @contextmanager
    def validating(self) -> Iterator[dict[str, Any]]:
        """Check arguments as in ``together``, then refuse those put in the yielded dict if the ranks' differ.

        Its keys are plural nouns for the message, and its values are small Python values, arrays, or
        lists of arrays. Arrays are compared by a checksum, which costs far less than sending them::

            with comm.validating() as same:
                same["tolerances"] = positive_number(rtol, "rtol")
        """
        same: dict[str, Any] = {}
        with self.together():
            yield same
        if self.size > 1:
            self._require_same({name: _comparable(value) for name, value in same.items()})

    def _require_same(self, settings: dict[str, Any]) -> None:
        """Refuse, on every rank, small Python values that differ between ranks."""
        differs_from_first = self.decide(settings) != settings
        if self._first_rank_where(differs_from_first) is None:
            return
        of_ranks = self.gather(settings)
        for rank, theirs in enumerate(of_ranks):
            for name in settings:
                if theirs[name] != of_ranks[0][name]:
                    raise InputError(f"ranks 0 and {rank} have different {name}; only the samples may differ")

    # Arrays

    def sum_of(self, own_term: Callable[[], Array]) -> Array:
        """Return the sum over ranks of ``own_term()``, which makes a new array and does not communicate."""
        with self.together():
            term = own_term()
        return self.sum(term, copy=False)

    def sum(self, array: Array, copy: bool = True) -> Array:
        """Return the sum of the ranks' arrays. Unless ``copy``, it may take the place of this rank's."""
        return self._in_pieces(array, lambda piece: self._comm.Allreduce(mpi().IN_PLACE, piece), copy)

    def broadcast(self, array: Array, root: int = 0, copy: bool = True) -> Array:
        """Return the root's array. The others pass one of its shape and dtype. ``copy`` is as in ``sum``."""
        return self._in_pieces(array, lambda piece: self._comm.Bcast(piece, root), copy)

    def join_of(self, own_rows: Callable[[], Array]) -> Array:
        """Return ``join(own_rows())``, for a function that does not communicate."""
        with self.together():
            rows = own_rows()
        return self.join(rows)

    def join(self, rows: Array) -> Array:
        """Return every rank's rows, one below the other, on every rank."""
        if self.size == 1:
            return rows
        counts = self.gather(len(rows))
        start = sum(counts[: self.rank])
        whole = namespace(rows).zeros((sum(counts), *rows.shape[1:]), rows.dtype)
        whole[start : start + len(rows)] = rows
        return self.sum(whole, copy=False)

    # Python values

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's small Python value, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        return self._comm.allgather(value)

    def total(self, number: Number) -> Number:
        """Return the sum of the ranks' Python numbers. Integers may have any size."""
        return sum(self.gather(number))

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
        # The length travels with the first piece, so that a small value takes one message.
        length, first_piece = self._comm.bcast((len(pickled), pickled[:MESSAGE_BYTES]), root)
        pieces = [first_piece]
        for start in range(MESSAGE_BYTES, length, MESSAGE_BYTES):
            pieces.append(self._comm.bcast(pickled[start : start + MESSAGE_BYTES], root))
        if is_root:
            return value
        return pickle.loads(b"".join(pieces))

    def exchange(self, parcels: list[Value]) -> list[Value]:
        """Send ``parcels[k]`` to rank k, and return the one from each rank. They may have any size."""
        if self.size == 1:
            return parcels
        outgoing = [b"" if rank == self.rank else _pickled(parcel) for rank, parcel in enumerate(parcels)]
        incoming = [bytearray() for _ in parcels]
        longest = self._largest(max(map(len, outgoing)))
        step = max(1, MESSAGE_BYTES // self.size)
        for start in range(0, longest, step):
            pieces = self._comm.alltoall([pickled[start : start + step] for pickled in outgoing])
            for pickled_so_far, piece in zip(incoming, pieces, strict=True):
                pickled_so_far += piece

        received = list(parcels)  # This rank's own parcel stays as it is.
        for rank in range(self.size):
            if rank != self.rank:
                received[rank] = pickle.loads(incoming[rank])
        return received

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
        for theirs in self.exchange([own_results] * self.size):
            results += theirs
        return results

    def offset(self, count: int) -> int:
        """Return how many items the ranks before this one have, if this one has ``count``."""
        return sum(self.gather(count)[: self.rank])

    def share(self, count: int) -> slice:
        """Return this rank's contiguous share of ``range(count)``. This is not collective."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _first_rank_where(self, condition: bool) -> int | None:
        """Return the lowest rank on which the condition holds, or None if it holds on none."""
        ranks_from_here = self.size - self.rank if condition else 0
        most = self._largest(ranks_from_here)
        return self.size - most if most else None

    def _largest(self, number: int) -> int:
        """Return the ranks' maximum. Unlike that of ``gather``, its cost hardly grows with their number."""
        if self.size == 1:
            return number
        largest = np.array([number], np.int64)
        self._comm.Allreduce(mpi().IN_PLACE, largest, mpi().MAX)
        return int(largest[0])

    def _in_pieces(self, array: Array, in_place: Callable[[Array], None], copy: bool = True) -> Array:
        """Return the array after an MPI call has worked in place on each piece of it."""
        if self.size == 1:
            return array
        xp = namespace(array)
        stays_on_device = is_device(xp) and _is_cuda_aware() and self._sees_neighbours_devices(xp)
        if stays_on_device:
            buffer = array.copy(order="C")
        elif copy:
            buffer = np.array(to_host(array), order="C")
        else:
            buffer = np.asarray(to_host(array), order="C")
        self.array_bytes += buffer.nbytes

        flat = buffer.reshape(-1)
        step = max(1, MESSAGE_BYTES // buffer.itemsize)
        for start in range(0, flat.size, step):
            if stays_on_device:  # MPI knows nothing of the kernels that are still under way.
                xp.cuda.get_current_stream().synchronize()
            in_place(flat[start : start + step])
        return xp.asarray(buffer)

    def _sees_neighbours_devices(self, xp: Any) -> bool:
        """MPI reaches the other GPUs of a node by CUDA IPC, which fails if a binding has hidden them."""
        masks = self.device_masks
        return len(set(masks)) <= 1 and xp.cuda.runtime.getDeviceCount() >= len(masks)


def _pickled(value: Any) -> bytes:
    # Protocol 5 writes an array's memory without first copying it.
    return pickle.dumps(value, protocol=5)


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


# Starting up


def communicator(comm: Any) -> Communicator:
    """Wrap a user's ``comm=``, and share each node's cores and memory between its ranks. Collective."""
    if isinstance(comm, Communicator):
        return comm
    if comm is None:
        return Communicator()
    if not hasattr(comm, "Allreduce"):
        raise InputError(f"comm must be an mpi4py communicator or None, not {type(comm).__name__}")
    _require_one_world()
    wrapped = Communicator(comm)
    _share_the_node(wrapped)
    if wrapped.size > 1:
        _abort_on_uncaught_errors()
    return wrapped


def mpi() -> Any:
    """Return mpi4py's module, whose first import loads the MPI library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ParallelError(
            "no MPI library was found; load your cluster's MPI, or install gnopt's 'mpich' extra"
        ) from error
    return MPI


def _require_one_world() -> None:
    """Under another MPI's launcher, each process believes that it is alone, and would do the whole job."""
    launched, _ = launcher.launched()
    found = mpi().COMM_WORLD.Get_size()
    if launched > 1 and launched != found:
        raise ParallelError(f"the launcher started {launched} ranks, but MPI sees {found}; {launcher.REMEDY}")


class _Place(NamedTuple):
    """Where a rank runs, and what it may use there."""

    host: str
    cores: set[int]
    memory_pools: set[str]
    device_mask: str | None


def _share_the_node(comm: Communicator) -> None:
    device_mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = _Place(socket.gethostname(), launcher.visible_cores(), memory.own_pools(), device_mask)
    neighbours = [place for place in comm.gather(own) if place.host == own.host]
    ranks_on_cores = sum(bool(own.cores & place.cores) for place in neighbours)
    limit_threads(launcher.allotted_threads(ranks_on_cores, len(neighbours)))
    memory.share_pools(place.memory_pools for place in neighbours)
    comm.device_masks = [place.device_mask for place in neighbours]


@cache
def _abort_on_uncaught_errors() -> None:
    """A rank that ends alone would otherwise leave the others waiting until the time limit."""
    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        report(*error)
        importlib.import_module("mpi4py.run").set_abort_status(1)

    sys.excepthook = report_and_abort


@cache
def _is_cuda_aware() -> bool:
    """Open MPI and MPICH both answer this query, unless they were built without CUDA."""
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
