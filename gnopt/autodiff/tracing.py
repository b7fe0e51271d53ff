"""Running a user's function on tracers to get its graph, and naming the cause where that fails."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.incidents import collecting_refusals
from gnopt.autodiff.inside_scipy import raise_if_twin_exists
from gnopt.autodiff.tracer import Recording, concrete, holds_traced
from gnopt.backend import Array
from gnopt.errors import TracingError
from gnopt.memory import collector_paused

_OBJECT_ARRAY = re.compile(r"dtype\('O'\)|has no callable|dtype object|object arrays")
"""How NumPy and SciPy word their errors when they are given an object array."""


def trace(function: Callable[..., Array], *inputs: Array) -> tuple[Graph, list[Array]]:
    """Return the graph of ``function(*inputs)``, which gives one array, and the value of each slot."""
    recording = Recording()
    # Searching the growing graph for cycles would take a third of a long trace's time.
    with collecting_refusals() as refusals, collector_paused():
        try:
            result = _run(function, recording, inputs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise_if_twin_exists(error, holds_traced)
            if isinstance(error.__cause__, TracingError):  # NumPy's item assignment hides the real cause.
                raise error.__cause__ from None
            if _OBJECT_ARRAY.search(str(error)) and not isinstance(error, TracingError):
                raise TracingError(f"traced values are in an object array ({error}); use np.stack") from error
            raise
    if refusals:
        # Whatever the function did next, it does not do on plain arrays.
        raise TracingError(f"{refusals[0]} (the function caught this error, and went on)") from refusals[0]
    return recording.finish([result])


def _run(function: Callable[..., Array], recording: Recording, inputs: Sequence[Array]) -> Array:
    """Return the traced result, and leave any plain array that ``+=`` set to NaN with its true values."""
    borrowed = recording.borrowed
    try:
        result = function(*[recording.new_input(value) for value in inputs])
        if borrowed.close() and np.isnan(concrete(result)).any():
            raise TracingError("a plain array was read after += added a traced value; start from zeros_like")
        return result
    finally:
        borrowed.settle_latest()
        for plain, successor in borrowed.survivors:
            plain[...] = concrete(successor)
        borrowed.survivors.clear()
