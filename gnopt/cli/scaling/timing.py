"""The time and the traffic of one solve, apart for its set-up and for an iteration.

The solve runs as ``gnopt solve`` would, and then again with the preconditioner that it built. The second
run gives the time of an iteration, and the rest of the first is the set-up. A third run stops after one
iteration, so that the calls with which a solve starts and ends can be taken off the iterations' own.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba.core.event import install_recorder

import gnopt
from gnopt.cli.system import System
from gnopt.errors import ConvergenceError, InputError
from gnopt.parallel import Communicator
from gnopt.solvers.solve import Solution

_SHORT_SECONDS = 1.0
"""A shorter solve is at the mercy of whatever else the machine does, and costs little to repeat."""

_MOST_TRIALS = 3


class Problem(NamedTuple):
    """A system on so many ``samples``, with the file of a saved ``approximation``, if the user names one."""

    system: System
    samples: int
    approximation: Path | None


@dataclass(frozen=True)
class Timing:
    """Seconds are the slowest rank's. A share in MPI is the ranks' mean, and includes waiting for the others.

    ``iteration_bytes`` are those of the arrays that rank 0 passes to MPI.
    """

    ranks: int
    samples: int
    method: str
    iterations: int
    residual: float
    converged: bool
    solve_seconds: float
    set_up_seconds: float
    iteration_seconds: float
    solve_mpi_share: float
    iteration_mpi_share: float
    iteration_calls: float
    iteration_bytes: float


class _Run(NamedTuple):
    solution: Solution
    seconds: float
    mpi_share: float
    calls: int
    array_bytes: int


def timed_solve(new_problem: Callable[[], Problem], comm: Communicator) -> Timing:
    """Time the solve of ``new_problem()``, whose K has kept nothing from an earlier trial. Collective.

    Another number of ranks may take another method, with kernels that the warm-up did not compile. Such a
    trial is repeated, and so is a short one. The quickest counts.
    """
    trials = []
    for _ in range(_MOST_TRIALS):
        with install_recorder("numba:compiler_lock") as compilations:
            trials.append(_trial(new_problem(), comm))
        has_compiled = comm.anywhere(bool(compilations.buffer))
        if trials[-1].solve_seconds >= _SHORT_SECONDS and not has_compiled:
            break
    return min(trials, key=lambda trial: trial.solve_seconds)


def solved(problem: Problem, **changes: Any) -> Solution:
    """Return the solution, even if it misses ``rtol``, so that ``max_iterations`` can shorten a study."""
    system = problem.system
    options = system.options | changes
    if "preconditioner" not in options:
        if problem.approximation is not None:
            P = gnopt.load_approximation(problem.approximation, expect=system.approximated)
            options["preconditioner"] = P
        elif system.solved is not system.approximated:
            options["preconditioner"] = gnopt.approximate(system.approximated, **system.building)
    try:
        return gnopt.solve(system.solved, system.b, **options)
    except ConvergenceError as miss:
        if not isinstance(miss.solution, Solution):
            raise
        return miss.solution


def _trial(problem: Problem, comm: Communicator) -> Timing:
    whole = _run(problem, comm)
    solution = whole.solution
    if solution.iterations == 0:
        raise InputError("the solve takes no iteration to time; set solve.right_hand_side to 'random'")
    again = _run(problem, comm, preconditioner=solution.preconditioner)
    iterations = again.solution.iterations

    calls: float = again.calls
    array_bytes: float = again.array_bytes
    if iterations > 1:
        single = _run(problem, comm, preconditioner=solution.preconditioner, max_iterations=1)
        calls = (again.calls - single.calls) / (iterations - 1)
        array_bytes = (again.array_bytes - single.array_bytes) / (iterations - 1)
    return Timing(
        ranks=comm.size,
        samples=problem.samples,
        method=solution.method,
        iterations=solution.iterations,
        residual=solution.residual,
        converged=solution.residual <= problem.system.options["rtol"],
        solve_seconds=whole.seconds,
        set_up_seconds=max(whole.seconds - again.seconds, 0.0),
        iteration_seconds=again.seconds / iterations,
        solve_mpi_share=whole.mpi_share,
        iteration_mpi_share=again.mpi_share,
        iteration_calls=calls,
        iteration_bytes=array_bytes,
    )


def _run(problem: Problem, comm: Communicator, **changes: Any) -> _Run:
    comm.anywhere(False)  # The ranks start together.
    before = replace(comm.traffic)
    start = time.perf_counter()
    solution = solved(problem, **changes)
    own_seconds = time.perf_counter() - start
    after = replace(comm.traffic)

    in_mpi, in_all = comm.sum(np.array([after.seconds - before.seconds, own_seconds])).tolist()
    calls = after.calls - before.calls
    array_bytes = after.array_bytes - before.array_bytes
    return _Run(solution, comm.largest(own_seconds), in_mpi / in_all, calls, array_bytes)
