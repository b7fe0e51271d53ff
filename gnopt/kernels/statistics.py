"""Opt-in counts and times of the convolution kernels."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Statistics:
    """Seconds are summed over threads. ``im2col_seconds`` is the time spent rearranging pixels."""

    dense_calls: int = 0
    sparse_calls: int = 0
    im2col_seconds: float = 0.0
    product_seconds: float = 0.0


_LISTENERS: list[Statistics] = []
_LOCK = threading.Lock()


@contextmanager
def convolution_statistics() -> Iterator[Statistics]:
    """Count and time the convolutions that any thread runs during this block."""
    statistics = Statistics()
    _LISTENERS.append(statistics)
    try:
        yield statistics
    finally:
        _LISTENERS.remove(statistics)


def add_to_statistics(field: str, amount: float) -> None:
    """Add to one field of the statistics of every block that is open."""
    for statistics in list(_LISTENERS):
        with _LOCK:
            setattr(statistics, field, getattr(statistics, field) + amount)


def timed(phase: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result, and count its time under ``"im2col"`` or ``"product"``."""
    if not _LISTENERS:
        return function(*arguments)
    start = time.perf_counter()
    result = function(*arguments)
    add_to_statistics(f"{phase}_seconds", time.perf_counter() - start)
    return result
