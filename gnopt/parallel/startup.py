"""From a user's ``comm=`` to a ``Communicator``: checks on the launch, and each rank's part of its node."""

import importlib
import os
import socket
import sys
from functools import cache
from typing import Any, NamedTuple

from gnopt import launcher, memory
from gnopt.errors import InputError, ParallelError
from gnopt.parallel.collectives import Communicator
from gnopt.parallel.wire import mpi
from gnopt.threads import limit_threads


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
    comm.wire.device_masks = [place.device_mask for place in neighbours]


@cache
def _abort_on_uncaught_errors() -> None:
    """A rank that ends alone would otherwise leave the others waiting until the time limit."""
    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        report(*error)
        importlib.import_module("mpi4py.run").set_abort_status(1)

    sys.excepthook = report_and_abort
