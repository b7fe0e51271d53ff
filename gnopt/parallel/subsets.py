"""Work on only some of a job's ranks, while the others sleep."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gnopt.errors import GnoptError, ParallelError
from gnopt.parallel.collectives import Communicator
from gnopt.parallel.wire import mpi

Value = TypeVar("Value")

_NAP_SECONDS = 0.02
"""A rank that waited inside MPI would spin, and take cycles from those that work."""

_FAILURE_SECONDS = 10.0
"""A rank that has failed waits this long for the others, which may be waiting for it in another call."""


def on_first_ranks(comm: Communicator, count: int, function: Callable[[Communicator], Value]) -> Value:
    """Call the function with a communicator of the first ``count`` ranks. Collective.

    Every rank of ``comm`` gets rank 0's result, or an exception that those ranks raised together. Each keeps
    the threads and the share of memory that it has in ``comm``, and their calls count in its ``traffic``.
    """
    is_working = comm.rank < count
    split = comm.wire.call("Split", 0 if is_working else mpi().UNDEFINED, comm.rank)
    result = None
    failure = None
    if is_working:
        try:
            result = function(comm.part(split))
        except Exception as error:
            failure = error

    has_everyone = _sleep_until(comm.wire.call("Ibarrier"), _FAILURE_SECONDS if failure else math.inf)
    if failure and not has_everyone:
        raise ParallelError(f"{type(failure).__name__}: {failure}") from failure
    if is_working:
        split.Free()

    # gnopt's own errors already say on which rank they arose.
    result, refusal = comm.decide((result, failure if isinstance(failure, GnoptError) else None))
    if refusal:
        raise refusal
    with comm.together():
        if failure:
            raise failure
    return cast(Value, result)


def _sleep_until(request: Any, most_seconds: float) -> bool:
    """Return whether MPI has completed the request within this time."""
    deadline = time.monotonic() + most_seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(_NAP_SECONDS)
    return True
