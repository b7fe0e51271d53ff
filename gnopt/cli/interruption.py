"""SIGUSR1, by which a batch system warns that the time is nearly up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 75
"""The exit status of a run that stopped at a checkpoint, and should be started again."""

_REQUESTED = threading.Event()


@contextmanager
def listening() -> Iterator[None]:
    _REQUESTED.clear()
    before = signal.signal(signal.SIGUSR1, lambda *_: _REQUESTED.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before or signal.SIG_DFL)


def stop_requested() -> bool:
    return _REQUESTED.is_set()
