"""The one wrapper around MPI. Serial use never imports mpi4py."""

import ctypes
import os
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

from gnopt.backend import Array, namespace, to_host
from gnopt.errors import GnoptError, InputError, ParallelError
from gnopt.threads import limit_threads, threaded_map

Value = TypeVar("Value")

MESSAGE_BYTES = 1 << 28
"""Arrays travel in pieces of this size, because common MPI builds fail on messages over 2 GiB."""

_GRACE_SECONDS = 2

# SLURM_NTASKS is no guide: it is also set for a plain `python` in a batch script.
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Communicator:
    """The collective calls that gnopt needs, over an mpi4py communicator or over this process alone."""

    def __init__(self, comm: Any = None) -> None:
        self._comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's small Python value, in rank order, on every rank."""
        return [value] if self.size == 1 else self._comm.allgather(value)

    def exchange(self, parcels: list[Value]) -> list[Value]:
        """Send ``parcels[k]`` to rank k, and get one from each rank."""
        return parcels if self.size == 1 else self._comm.alltoall(parcels)

    def merge(self, entries: dict[Any, Value]) -> dict[Any, Value]:
        """The union of every rank's small dictionary."""
        return {key: value for theirs in self.gather(entries) for key, value in theirs.items()}

    def decide(self, value: Any, root: int = 0) -> Any:
        """One rank's Python value, so that rounding can never send ranks down different branches."""
        return value if self.size == 1 else self._comm.bcast(value, root)

    def sum(self, array: Array) -> Array:
        """The sum of the ranks' arrays."""
        return self._in_pieces(array, lambda piece: self._comm.Allreduce(_mpi().IN_PLACE, piece))

    def broadcast(self, array: Array, root: int = 0) -> Array:
        """The root's array. The other ranks pass one of the same shape and dtype."""
        return self._in_pieces(array, lambda piece: self._comm.Bcast(piece, root))

    def join(self, rows: Array) -> Array:
        """Every rank's rows, one below the other, on every rank."""
        if self.size == 1:
            return rows
        ends = np.cumsum([0, *self.gather(len(rows))]).tolist()
        whole = namespace(rows).zeros((ends[-1], *rows.shape[1:]), rows.dtype)
        whole[ends[self.rank] : ends[self.rank + 1]] = rows
        return self.sum(whole)

    def map(self, function: Callable[[Any], Value], items: Sequence[Any], xp: Any = np) -> list[Value]:
        """``[function(item) for item in items]`` on every rank, with each item computed on only one."""
        with self.together():
            mine = threaded_map(function, items[self.share(len(items))], xp)
        return [value for theirs in self.gather(mine) for value in theirs]

    def require_same(self, **settings: Any) -> None:
        """Refuse, on every rank, small Python values that differ between ranks."""
        everyones = self.gather(settings)
        for rank, theirs in enumerate(everyones):
            for name in settings:
                if theirs[name] != everyones[0][name]:
                    raise InputError(f"ranks 0 and {rank} have different {name}; only the samples may differ")

    def require_same_arrays(self, name: str, *arrays: Array) -> None:
        """The same for arrays, by a checksum that costs far less than sending them."""
        if self.size > 1:
            hosts = (np.ascontiguousarray(to_host(array)) for array in arrays)
            self.require_same(**{name: [(host.shape, host.dtype, zlib.crc32(host.data)) for host in hosts]})

    def share(self, count: int) -> slice:
        """This rank's contiguous share of ``range(count)``."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block itself must not communicate."""
        failure = None
        try:
            yield
        except (GnoptError, OSError) as error:
            failure = error
        for rank, theirs in enumerate(self.gather(failure)):
            if theirs is not None:
                if self.size > 1 and isinstance(theirs, GnoptError):
                    theirs.args = (f"on rank {rank}: {theirs}",)
                raise theirs

    def _in_pieces(self, array: Array, in_place: Callable[[Array], None]) -> Array:
        if self.size == 1:
            return array
        xp = namespace(array)
        is_direct = xp is not np and _is_cuda_aware()
        staged = array.copy(order="C") if is_direct else np.array(to_host(array), order="C")
        flat, step = staged.reshape(-1), max(1, MESSAGE_BYTES // staged.itemsize)
        for start in range(0, flat.size, step):
            if is_direct:  # MPI knows nothing of the kernels that are still under way.
                xp.cuda.get_current_stream().synchronize()
            in_place(flat[start : start + step])
        return xp.asarray(staged)


def communicator(comm: Any) -> Communicator:
    """Wrap a user's ``comm=``, and share each node's cores between its ranks. Collective."""
    if isinstance(comm, Communicator):
        return comm
    if comm is None:
        return Communicator()
    if not hasattr(comm, "Allreduce"):
        raise InputError(f"comm must be an mpi4py communicator or None, not {type(comm).__name__}")
    _require_one_world()
    wrapped = Communicator(comm)
    host = socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    rivals = sum(name == host and bool(cores & theirs) for name, theirs in wrapped.gather((host, cores)))
    limit_threads(max(1, len(cores) // rivals))
    return wrapped


class Job:
    """All the ranks that a launcher started, or this process alone, without loading MPI."""

    def __init__(self) -> None:
        self.comm = communicator(_world() if _launched_size() > 1 else None)
        self._failures = _world().Dup() if self.comm.size > 1 else None

    def fail(self, message: str) -> None:
        """Print the message, once if all ranks fail together. Otherwise end them, or they would hang."""
        alone = False
        if self._failures is not None:
            everyone, deadline = (
                self._failures.Ibarrier(),
                time.monotonic() + _GRACE_SECONDS + self.comm.rank / self.comm.size,
            )
            while (alone := not everyone.Test()) and time.monotonic() < deadline:
                time.sleep(0.01)
        if alone or self.comm.rank == 0:
            print(message + (f" (on rank {self.comm.rank})" if alone else ""), file=sys.stderr, flush=True)
        if alone:
            time.sleep(0.2)  # The launcher drops output that it has not yet forwarded.
            _world().Abort(1)


def _launched_size() -> int:
    return next((int(os.environ[name]) for name in _LAUNCHER_SIZES if name in os.environ), 1)


@cache
def _is_cuda_aware() -> bool:
    """Open MPI and MPICH both answer this query, unless they were built without CUDA."""
    query = getattr(ctypes.CDLL(_mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def _world() -> Any:
    return _mpi().COMM_WORLD


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ParallelError(
            "no MPI library was found; load your cluster's MPI, or install gnopt's 'mpich' extra"
        ) from error
    return MPI


def _require_one_world() -> None:
    launched, found = _launched_size(), _world().Get_size()
    if launched > 1 and launched != found:
        raise ParallelError(
            f"the launcher started {launched} ranks, but MPI sees {found}; use the mpiexec of the MPI that "
            "mpi4py loads, or srun with --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)"
        )
