"""The calls to MPI themselves. Each is counted and timed, and may be delayed to mimic a slower network."""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gnopt.backend import Array, is_device, namespace, to_host
from gnopt.errors import InputError, ParallelError

MESSAGE_BYTES = 1 << 28
"""Arrays travel in pieces of this size, because common MPI builds fail on messages over 2 GiB."""

LATENCY_VARIABLE = "GNOPT_MPI_LATENCY"
"""The environment variable that gives the seconds to add to each call."""


@dataclass
class Traffic:
    """This rank's MPI ``calls`` so far, the ``seconds`` in them, and the bytes of the arrays that they had.

    The seconds include the wait for slower ranks. An array counts once, in its full size.
    """

    calls: int = 0
    seconds: float = 0.0
    array_bytes: int = 0


class Wire:
    """An mpi4py communicator. ``device_masks`` has the CUDA_VISIBLE_DEVICES of each rank on this node."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self.traffic = Traffic()
        self.latency = 0.0 if comm is None else _injected_latency()
        self.device_masks: list[str | None] = []

    def call(self, name: str, *arguments: Any) -> Any:
        """Call mpi4py's method of this name."""
        start = time.perf_counter()
        # A rank that waits in MPI polls too. A sleep of 1 ms took 1.4 ms on average, in a virtual machine.
        while time.perf_counter() < start + self.latency:
            os.sched_yield()
        result = getattr(self._comm, name)(*arguments)
        self.traffic.calls += 1
        self.traffic.seconds += time.perf_counter() - start
        return result

    def buffer(self, array: Array, copy: bool) -> Array:
        """Return the array in row-major order, where MPI can reach it: a new one, if ``copy``."""
        if self._reaches(namespace(array)):
            return array.copy(order="C")
        if copy:
            return np.array(to_host(array), order="C")
        return np.asarray(to_host(array), order="C")

    def pieces(self, buffer: Array) -> Iterator[Array]:
        """Yield flat views of a ``buffer`` that fit a message."""
        xp = namespace(buffer)
        self.traffic.array_bytes += buffer.nbytes
        flat = buffer.reshape(-1)
        step = max(1, MESSAGE_BYTES // buffer.itemsize)
        for start in range(0, flat.size, step):
            if is_device(xp):  # MPI knows nothing of the kernels that are still under way.
                xp.cuda.get_current_stream().synchronize()
            yield flat[start : start + step]

    def _reaches(self, xp: Any) -> bool:
        """Return whether this is a device whose arrays MPI can take as they are."""
        if not is_device(xp) or not _is_cuda_aware():
            return False
        # MPI reaches the other GPUs of a node by CUDA IPC, which fails if a binding has hidden them.
        masks = self.device_masks
        return len(set(masks)) <= 1 and xp.cuda.runtime.getDeviceCount() >= len(masks)


def mpi() -> Any:
    """Return mpi4py's module, whose first import loads the MPI library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ParallelError(
            "no MPI library was found; load your cluster's MPI, or install gnopt's 'mpich' extra"
        ) from error
    return MPI


def _injected_latency() -> float:
    text = os.environ.get(LATENCY_VARIABLE) or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{LATENCY_VARIABLE} is {text!r}, but must be a number of seconds, such as 0.001")
    return seconds


@cache
def _is_cuda_aware() -> bool:
    """Open MPI and MPICH both answer this query, unless they were built without CUDA."""
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
