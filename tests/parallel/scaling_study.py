"""Run by test_scaling_study.py under mpiexec, with the folder of the classifier's experiment."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from gnopt.cli import main as cli
from gnopt.cli.scaling import results
from gnopt.curvature.matrix import GaussNewton
from gnopt.memory import memory_share
from gnopt.parallel import communicator, subsets
from gnopt.solvers import cg
from gnopt.threads import thread_count
from tests.cli.classifier import NET, X
from tests.oracles import assert_close, dense_gauss_newton

comm = communicator(MPI.COMM_WORLD)
folder = Path(sys.argv[1])
COUNTS = {2: [1, 2], 3: [1, 2, 3]}[comm.size]


def study(file, *arguments):
    """The rows of scaling.csv, and the record."""
    assert cli.main(["scaling", str(folder / file), *arguments]) == 0
    with open(folder / "out" / "scaling.csv") as table:
        rows = list(csv.DictReader(table))
    record = json.loads((folder / "out" / "run-scaling.json").read_text())
    comm.anywhere(False)  # No rank replaces the files before all have read them.
    return rows, record


def sizes(rows, kind):
    return [(int(row["ranks"]), int(row["samples"])) for row in rows if row["kind"] == kind]


def check_part_of_the_ranks():
    resources = (thread_count(), memory_share())
    found = subsets.on_first_ranks(comm, 1, lambda part: (part.size, thread_count(), memory_share()))
    assert found == (1, *resources)
    with pytest.raises(gnopt.ParallelError, match="ZeroDivisionError"):
        subsets.on_first_ranks(comm, 1, lambda part: 1 / 0)

    # Rank 0 alone takes its second sample twice, and its fourth.
    whole = gnopt.gauss_newton(NET, X[comm.share(len(X))], "cross_entropy", comm=comm).objective
    drawn = np.array([1, 1, 3])
    K = subsets.on_first_ranks(comm, 1, lambda part: GaussNewton(whole.on_ranks(part, drawn, 0))[:, :])
    assert_close(K, dense_gauss_newton(NET, X[drawn], "cross_entropy"))


def check_network():
    """The calls of an iteration are also counted directly, between the steps of conjugate gradients."""
    between_steps = {}
    iterate = cg.iterate

    def counted(M, *arguments, **options):
        calls = []
        for step in iterate(M, *arguments, **options):
            calls.append(M.K.comm.traffic.calls)
            yield step
            if len(calls) > 1:
                between_steps[M.K.comm.size] = calls[-1] - calls[-2]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cg, "iterate", counted)
        rows, record = study("run.toml", "--set=solve.method=cg", "--set=solve.max_iterations=4")
    assert sizes(rows, "strong") == [(count, 40) for count in COUNTS]
    assert sizes(rows, "weak") == [(count, count * (40 // comm.size)) for count in COUNTS]
    assert len(record["results"]["scaling"]) == len(rows)
    assert (folder / "out" / "scaling.png").read_bytes().startswith(b"\x89PNG")

    for row in rows if comm.rank == 0 else []:
        ranks = int(row["ranks"])
        assert (row["iterations"], row["converged"]) == ("4", "False")
        assert float(row["iteration_calls"]) == between_steps[ranks]
        assert (float(row["iteration_bytes"]) >= NET.parameters.nbytes) == (ranks > 1)
        assert (0 < float(row["iteration_mpi_share"]) < 1) == (ranks > 1)
    for kind, work in [("strong", comm.size), ("weak", 1)]:
        first, *_, last = (row for row in rows if row["kind"] == kind)
        speed_up = float(first["solve_seconds"]) / float(last["solve_seconds"])
        assert float(last["solve_efficiency"]) == pytest.approx(speed_up / work)


def check_size_without_memory():
    load = cli.load

    def load_on_several(experiment, ranks, **options):
        if ranks.size == 1:
            raise gnopt.BudgetError("the samples need 9 TB")
        return load(experiment, ranks, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli, "load", load_on_several)
        patch.setattr(results, "plot", lambda _: b"")  # It takes longer than the solves.
        rows, record = study("run.toml", "--samples-per-rank=50", "--set=solve.method=direct")
    assert sizes(rows, "strong") == [(count, 40) for count in COUNTS[1:]]
    assert sizes(rows, "weak") == [(count, count * 50) for count in COUNTS]
    assert record["results"]["skipped"] == ["strong: 1 rank skipped: the samples need 9 TB"]
    assert all(float(row["residual"]) <= 1e-6 for row in rows)


def check_weak_scaling_without_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "plot", lambda _: b"")
        rows, record = study("run.toml", f"--samples-per-rank={10**12}", "--set=solve.method=direct")
    assert [row["kind"] for row in rows] == ["strong"] * len(COUNTS)
    assert len(record["results"]["skipped"]) == len(COUNTS)
    assert "a copy of 1,000,000,000,000 samples needs" in record["results"]["skipped"][0]


def check_other_models():
    short = ["--min-ranks=2", "--set=solve.method=cg", "--set=solve.max_iterations=3"]
    for file, samples, settings in [
        ("table.toml", 24, []),
        ("module.toml", 48, []),
        ("module.toml", 48, ["--set=data.inputs=model.py:pair"]),
    ]:
        rows, _ = study(file, *short, *settings)
        assert sizes(rows, "strong") == [(2, samples), (3, samples)]
        assert sizes(rows, "weak") == [(2, 2 * samples // 3), (3, samples)]


check_part_of_the_ranks()
check_network()
check_size_without_memory()
check_weak_scaling_without_memory()
if comm.size == 3:
    check_other_models()
print("studied")
