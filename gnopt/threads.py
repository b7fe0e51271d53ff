"""Threads over independent pieces of work, each with a single-threaded BLAS.

A threaded BLAS leaves all but one core idle during NumPy's elementwise steps, and fights any other
pool for the cores. Giving each thread whole pieces keeps every core busy and every piece in its cache.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

from gnopt.backend import Array, is_device, namespace

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_BLAS_IN_USE = threading.Lock()
_WORKER_PREFIX = "gnopt"

_LEAST_THREADED_WORK = 1 << 24
"""Layers with fewer multiply-adds took up to 1.8 times as long on two threads: their arrays change caches."""


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return the threads that help the caller. A forked process inherits none, so it gets its own pool."""
    return ThreadPoolExecutor(threads - 1, _WORKER_PREFIX)


def thread_count() -> int:
    """Return how many threads gnopt may use: as many as BLAS is allowed now."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def on_one_thread() -> bool:
    """Return whether a BLAS call made here would use only one core."""
    return threading.current_thread().name.startswith(_WORKER_PREFIX) or thread_count() == 1


def limit_threads(count: int) -> None:
    """Use at most ``count`` threads from now on, unless the environment sets the number."""
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        _blas().limit(limits=min(count, thread_count()))
        torch = sys.modules.get("torch")
        if torch is not None:  # It has a pool of its own.
            torch.set_num_threads(min(count, torch.get_num_threads()))


@contextmanager
def serial_blas() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number of threads that this frees for the caller.

    BLAS's limit belongs to the whole process, so a nested or concurrent call frees no more, and yields 1.
    """
    if not _BLAS_IN_USE.acquire(blocking=False):
        yield 1
        return
    counts = {}
    try:
        # The controller's own ``limit`` describes every library first, which takes longer than a small job.
        for library in _blas().lib_controllers:
            counts[library] = library.num_threads
            library.set_num_threads(1)
        yield min(counts.values(), default=1)
    finally:
        for library, count in counts.items():
            library.set_num_threads(count)
        _BLAS_IN_USE.release()


def serial_blas_if_small(multiply_adds: int) -> AbstractContextManager[object]:
    """Hold BLAS to one thread for small products that alternate with elementwise steps."""
    return serial_blas() if multiply_adds < _LEAST_THREADED_WORK else nullcontext()


def threaded_map(function: Callable[[Item], Result], items: Sequence[Item], xp: Any = np) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed by the caller and the pool's threads.

    Work on a device stays with the caller, whose thread alone knows the chosen device and stream.
    """
    if is_device(xp) or len(items) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = deque(enumerate(items))

    def work() -> None:
        try:
            for position, item in _taken_from(waiting):
                results[position] = function(item)
        finally:
            waiting.clear()  # After an error, the other threads stop too.

    helpers = []
    with serial_blas() as threads:
        for _ in range(min(threads, len(items)) - 1):
            # A copy of the context carries the caller's np.errstate and progress setting.
            helpers.append(_pool(threads, os.getpid()).submit(copy_context().run, work))
        try:
            work()
        finally:
            # A thread that has not yet been given a core would find nothing left to do.
            helpers = [helper for helper in helpers if not helper.cancel()]
            wait(helpers)
    for helper in helpers:
        helper.result()  # This raises the helper's error, if it had one.
    return results


def _taken_from(waiting: deque[Item]) -> Iterator[Item]:
    """Remove and yield items until none is left. Several threads may do so at once."""
    while True:
        try:
            item = waiting.popleft()
        except IndexError:
            return
        yield item


def threaded_accumulate(
    add: Callable[[list[Array], Item], None], items: Sequence[Item], zeros: Callable[[], list[Array]], xp: Any
) -> list[Array]:
    """Return ``sums = zeros()`` after ``add(sums, item)`` has added each item's terms in place.

    Each thread has its own sums and a fixed share of the items, so that rounding does not depend on timing.
    """

    def total(share: Sequence[Item]) -> list[Array]:
        sums = zeros()
        for item in share:
            add(sums, item)
        return sums

    if is_device(xp) or len(items) <= 1:
        return total(items)
    threads = min(thread_count(), len(items))
    shares = [items[start::threads] for start in range(threads)]
    totals, *others = threaded_map(total, shares)
    for sums in others:
        for running_total, term in zip(totals, sums, strict=True):
            running_total += term
    return totals


def threaded_sum(function: Callable[[Item], Array], items: Sequence[Item], zero: Array) -> Array:
    """Return Σ function(item), added in a fixed order. ``zero`` gives its shape, dtype and layout."""

    def add(sums: list[Array], item: Item) -> None:
        sums[0] += function(item)

    return threaded_accumulate(add, items, lambda: [zero.copy(order="K")], namespace(zero))[0]
