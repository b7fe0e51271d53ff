"""Threads over independent pieces of work, each with a single-threaded BLAS.

A threaded BLAS leaves all but one core idle during NumPy's elementwise steps, and fights any other
pool for the cores. Giving each thread whole pieces keeps every core busy and every piece in its cache.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

from gnopt.backend import Array, namespace

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_BLAS_IN_USE = threading.Lock()
_WORKER = "gnopt"


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(threads - 1, _WORKER)


def thread_count() -> int:
    """How many threads gnopt may use: as many as BLAS is allowed now."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def on_one_thread() -> bool:
    """Whether a BLAS call made here would use only one core."""
    return threading.current_thread().name.startswith(_WORKER) or thread_count() == 1


def limit_threads(count: int) -> None:
    """Use at most ``count`` threads from now on, unless the environment sets the number."""
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        _blas().limit(limits=min(count, thread_count()))


@contextmanager
def serial_blas() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number of threads that this frees for the caller."""
    if not _BLAS_IN_USE.acquire(blocking=False):
        yield 1
        return
    try:
        freed = thread_count()
        with _blas().limit(limits=1):
            yield freed
    finally:
        _BLAS_IN_USE.release()


def threaded_map(function: Callable[[Item], Result], items: Sequence[Item], xp: Any = np) -> list[Result]:
    """``[function(item) for item in items]``, computed by the caller and the pool's threads.

    Work on a device stays with the caller, whose thread alone knows the chosen device and stream.
    """
    if xp is not np:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    waiting = deque(enumerate(items))

    def work() -> None:
        try:
            while (job := _next(waiting)) is not None:
                results[job[0]] = function(job[1])
        finally:
            waiting.clear()

    with serial_blas() if len(items) > 1 else nullcontext(1) as threads:
        helpers = [
            _pool(threads, os.getpid()).submit(copy_context().run, work)
            for _ in range(min(threads, len(items)) - 1)
        ]
        try:
            work()
        finally:
            wait(helpers)
    for helper in helpers:
        helper.result()
    return results


def _next(waiting: deque[Item]) -> Item | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def threaded_accumulate(
    add: Callable[[list[Array], Item], None], items: Sequence[Item], zeros: Callable[[], list[Array]], xp: Any
) -> list[Array]:
    """Start from ``zeros()`` and let ``add(sums, item)`` add each item's terms in place, in a fixed order."""

    def total(share: Sequence[Item]) -> list[Array]:
        sums = zeros()
        for item in share:
            add(sums, item)
        return sums

    count = max(1, min(thread_count(), len(items))) if xp is np else 1
    first, *others = threaded_map(total, [items[start::count] for start in range(count)], xp)
    for other in others:
        for mine, theirs in zip(first, other, strict=True):
            mine += theirs
    return first


def threaded_sum(function: Callable[[Item], Array], items: Sequence[Item], zero: Array) -> Array:
    """``zero + Σ function(item)``, in a fixed order."""

    def add(sums: list[Array], item: Item) -> None:
        sums[0] += function(item)

    return threaded_accumulate(add, items, lambda: [zero.copy(order="K")], namespace(zero))[0]
