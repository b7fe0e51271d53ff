"""Compiling a kernel with Numba, and keeping the machine code only where that is safe.

Numba's own ``cache=True`` fails without a writable folder, overlooks a change to a helper in another file,
and can mix up two entries that ranks save at the same moment.
"""

import functools
import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.extending import register_jitable


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return ``numba.njit`` with these options, free of the GIL, and cached if there is a folder for that.

    ``_nrt=False`` is for a kernel that allocates nothing. It keeps Numba's reference counts out of the loops.
    """

    def compile_lazily(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        try:
            cache = FunctionCache(function)
        except RuntimeError:  # No folder can be written, so each process compiles what it uses.
            return dispatcher
        # Loading from the cache runs its code, which no other user may have put there.
        if not os.stat(cache.cache_path).st_mode & stat.S_IWOTH:
            cache._cache_file = _LabelledFiles(cache._cache_file)
            dispatcher._cache = cache
        return dispatcher

    return compile_lazily


def subroutine(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for a function that only kernels call, and that allocates and raises nothing.

    It gets no entry from Python and no cache of its own, which can take longer to compile than its body.
    """
    return register_jitable(_nrt=False, error_model="numpy", no_cfunc_wrapper=True, **options)


class _LabelledFiles:
    """Numba's cache files, with each entry labelled by its signature, its processor and its sources."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def save(self, key: Any, code: Any) -> None:
        with suppress(OSError):  # A full disk or quota costs only the next process's time.
            label = (key, _sources_digest())
            self._files.save(key, (label, code))

    def load(self, key: Any) -> Any:
        try:
            entry = self._files.load(key)
        except OSError:  # Such as an index that only another user may read.
            return None
        if entry is None:
            return None
        label = entry[0]
        if label != (key, _sources_digest()):
            return None
        return entry[1]

    def flush(self) -> None:
        self._files.flush()


@functools.cache
def _sources_digest() -> str:
    """Return a hash of all the kernels' sources, since any of them may be compiled into another."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
