"""Progress bars, shown only inside ``with show_progress():``."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from tqdm import tqdm

_SHOWN = ContextVar("shown", default=False)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Draw progress bars on standard error for the long jobs started in this block."""
    token = _SHOWN.set(shown)
    try:
        yield
    finally:
        _SHOWN.reset(token)


def progress_bar(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """Return a ``tqdm`` bar that stays silent unless progress was asked for."""
    is_shown = _SHOWN.get()
    if items is None and not is_shown:
        return _silent_bar()
    return tqdm(items, desc=label, total=total, disable=not is_shown, leave=False)


@cache
def _silent_bar() -> Any:
    """Return a bar that ignores every call. Making one takes as long as an iteration of a small fit."""
    return tqdm(disable=True)
