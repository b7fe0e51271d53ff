"""The solves of a scaling study, all within one launch.

Strong scaling divides the experiment's samples between more and more ranks. Weak scaling gives each rank the
same number of samples, from the share that it has when all the ranks divide them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.checks import require_memory, whole_number
from gnopt.cli.commands import described_matrix
from gnopt.cli.dry_run import counted_ranks
from gnopt.cli.experiment import Experiment
from gnopt.cli.loading import Loaded
from gnopt.cli.report import Report
from gnopt.cli.scaling import results
from gnopt.cli.scaling.timing import Problem, Timing, solved, timed_solve
from gnopt.cli.system import system_of
from gnopt.curvature.batches import Batches
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import BudgetError, InputError
from gnopt.parallel import Communicator
from gnopt.parallel.subsets import on_first_ranks


class Plan(NamedTuple):
    """The numbers of ranks to time, and the samples on each for weak scaling, if the user chose those."""

    rank_counts: list[int]
    samples_per_rank: int | None


def checked_plan(ranks: int, min_ranks: int, samples_per_rank: int | None, file: Path) -> Plan:
    """Return the plan for a launch of so many ranks: ``min_ranks``, twice as many, and so on, and all."""
    if ranks == 1:
        raise InputError(
            "gnopt scaling compares numbers of ranks, but was started on only one; launch it as "
            f"'mpiexec -n 8 gnopt scaling {file}', or 'sbatch --ntasks=8 slurm/scaling.sbatch {file}'"
        )
    count = whole_number(min_ranks, "--min-ranks")
    if count >= ranks:
        raise InputError(f"--min-ranks is {count:,}, but must be less than the {ranks:,} ranks of the launch")
    if samples_per_rank is not None:
        whole_number(samples_per_rank, "--samples-per-rank")
    counts = []
    while count < ranks:
        counts.append(count)
        count *= 2
    return Plan([*counts, ranks], samples_per_rank)


def scaling(loaded: Loaded, load_on: Callable[[Communicator], Loaded], plan: Plan, report: Report) -> None:
    """Time the solve on 1, 2, 4, ... of the launched ranks, and plot its strong and weak scaling."""
    _warm_up(loaded, report)
    report.say("", results.HEADING)
    timings = {
        "strong": _timings("strong", partial(_strong_timing, load_on), plan, report),
        "weak": _weak_timings(loaded, plan, report),
    }
    if not any(timings.values()):
        raise BudgetError("no number of ranks had the memory for the solve; each one's need is printed above")

    rows = results.rows_of(timings)
    report.results["scaling"] = rows
    report.attach("scaling.png", results.plot(timings))
    report.attach("scaling.csv", results.table_file(rows))


def _warm_up(loaded: Loaded, report: Report) -> None:
    """Solve once on all ranks, so that each has imported and compiled what it needs."""
    K = described_matrix(loaded, report)
    with report.phase("warm-up"):
        solved(_problem(loaded.experiment, K, loaded.y_for_solve))


def _timings(
    kind: str, measure: Callable[[Communicator], Timing], plan: Plan, report: Report
) -> list[Timing]:
    """Measure on each number of ranks that has the memory, and print each row as it comes."""
    timings = []
    with report.phase(kind):
        for count in plan.rank_counts:
            try:
                timings.append(on_first_ranks(report.comm, count, measure))
            except MemoryError as refusal:
                _skip(kind, f"{counted_ranks(count)} skipped: {refusal}", report)
            else:
                report.say(kind, results.line(kind, timings[-1], timings[0]))
    return timings


def _skip(kind: str, reason: str, report: Report) -> None:
    report.say(kind, reason)
    report.results.setdefault("skipped", []).append(f"{kind}: {reason}")


def _strong_timing(load_on: Callable[[Communicator], Loaded], comm: Communicator) -> Timing:
    loaded = load_on(comm)
    return timed_solve(lambda: _problem(loaded.experiment, loaded.matrix(), loaded.y_for_solve), comm)


def _weak_timings(loaded: Loaded, plan: Plan, report: Report) -> list[Timing]:
    experiment = loaded.experiment
    if experiment.solve.from_store or experiment.solve.approximation is not None:
        _skip("weak", "skipped: a store or a saved approximation is of all the samples", report)
        return []
    whole = loaded.matrix().objective
    memory_budget = whole.memory_budget
    whole = whole.with_memory_budget(0)  # It only supplies samples, and leaves the memory to the solves.
    if loaded.y_for_solve is not None:
        whole = whole.with_targets(loaded.y_for_solve)

    least_count = -int(report.comm.largest(-whole.data.sample_count))
    if least_count == 0:
        _skip("weak", "skipped: there are too few samples or batches for every rank to have some", report)
        return []
    count = plan.samples_per_rank or least_count

    def measure(comm: Communicator) -> Timing:
        with comm.together():
            own_indices = _evenly_spaced(whole.data, count)
        drawn = whole.on_ranks(comm, own_indices, memory_budget)

        def new_problem() -> Problem:
            K = GaussNewton(drawn.with_memory_budget(memory_budget))  # It has kept no activations yet.
            return _problem(experiment, K, y=None)

        return timed_solve(new_problem, comm)

    return _timings("weak", measure, plan, report)


def _evenly_spaced(data: Batches, count: int) -> Indices:
    """Return ``count`` indices, which stand for sorted data too. Beyond the samples' number, they repeat."""
    if not data.is_streamed:
        sample_bytes = sum(batch.nbytes for batch in data) / data.sample_count
        require_memory(count * sample_bytes, f"a copy of {count:,} samples", on_every_rank=True)
    return np.arange(count) * data.sample_count // count


def _problem(experiment: Experiment, K: GaussNewton, y: Array | None) -> Problem:
    return Problem(system_of(experiment, K, y), K.samples, experiment.solve.approximation)
