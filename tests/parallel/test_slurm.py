"""The batch scripts, through sbatch on a real Slurm of two hosts. A test's jobs run side by side."""

import re
import shlex
import sys

import pytest

from tests.launch import MPIS, ROOT, launcher
from tests.pages import commands
from tests.parallel.cluster import record

pytestmark = pytest.mark.usefixtures("overrunning")


@pytest.mark.parametrize("mpi", MPIS)
def test_two_hosts_give_the_results_of_one_rank(cluster, study, tmp_path, mpi):
    def submit(script, output, *settings):
        arguments = study.arguments(tmp_path / output)
        return cluster.submit(f"slurm/{script}.sbatch", *arguments, *settings, mpi=mpi)

    bytes_before = cluster.cable_bytes()
    jobs = {name: submit(name, name) for name in ("jacobian", "solve", "train")}
    cluster.finish(jobs["jacobian"])
    store = ["--set=solve.from_store=true", f"--set=jacobian.folder={tmp_path}/jacobian/jacobian"]
    jobs["from-store"] = submit("solve", "from-store", *store)

    summed_bytes = 0
    for name, job in jobs.items():
        assert "seldom" not in cluster.finish(job)
        run = record(tmp_path / name)
        assert [run[key] for key in ("nodes", "ranks", "threads", "slurm_job")] == [2, 2, 1, job]
        summed_bytes += run["bytes_communicated"]
    study.assert_stored(tmp_path / "jacobian")
    study.assert_solved(tmp_path / "solve")
    study.assert_solved(tmp_path / "from-store")
    study.assert_trained(tmp_path / "train")
    # Between two ranks, at least half of each array must travel. Slurm's own messages are far fewer.
    assert cluster.cable_bytes() - bytes_before >= summed_bytes / 2 > 1e6


def test_mpich_sends_slurm_only_short_lines_as_it_starts(cluster):
    """Whether a long one hangs the job is a matter of chance: see ``launcher.choose_network``."""
    start = [sys.executable, "-c", "from gnopt.cli.job import Job; Job()"]
    job = cluster.submit("--wrap", shlex.join(["srun", "--mpi=pmi2", *start]), PMI_DEBUG="1")
    lines = re.findall("cmd=put .*", cluster.finish(job))
    assert 0 < max(map(len, lines)) < 200  # About 64 with libfabric, and from 500 up with UCX.


@pytest.mark.slow
def test_mpiexec_in_a_batch_job(cluster, study, tmp_path):
    command = [launcher("mpich"), sys.executable, "-m", "gnopt", "solve", *study.arguments(tmp_path)]
    cluster.finish(cluster.submit("--wrap", shlex.join(map(str, command))))
    assert record(tmp_path)["nodes"] == 2
    study.assert_solved(tmp_path)


def test_a_sweep(cluster, folder):
    job = cluster.submit(
        "--array=0-1", "slurm/sweep.sbatch", "solve", folder / "run.toml", "solve.damping", 0.5, 0.25
    )
    cluster.finish(job)
    records = [record(folder / "runs" / f"sweep-{job}" / index) for index in "01"]
    assert [(entry["settings"]["solve"]["damping"], entry["nodes"]) for entry in records] == [
        (0.5, 2),
        (0.25, 2),
    ]


def test_a_scaling_study(cluster, folder):
    short = ["--set=solve.method=cg", "--set=solve.max_iterations=3"]
    plotting = cluster.submit("slurm/scaling.sbatch", folder / "run.toml", *short)
    job = cluster.submit("slurm/scaling.sbatch", "solve", folder / "run.toml")
    cluster.finish(plotting)
    rows = record(folder / "out")["results"]["scaling"]
    assert [(row["kind"], row["ranks"], row["samples"]) for row in rows] == [
        ("strong", 1, 40),
        ("strong", 2, 40),
        ("weak", 1, 20),
        ("weak", 2, 40),
    ]
    assert (folder / "out" / "scaling.png").exists()

    assert [line.split(":")[0] for line in cluster.finish(job).splitlines()] == ["1 tasks", "2 tasks"]
    for tasks in (1, 2):
        assert [
            record(folder / "runs" / f"scaling-{job}" / str(tasks))[key] for key in ("ranks", "threads")
        ] == [tasks, 1]


def test_the_gpu_script_never_runs_on_the_cpu(cluster, folder):
    """This cluster has no GPU to ask for, so the script's own request is left out."""
    script = (ROOT / "slurm" / "gpu.sbatch").read_text()
    (folder / "gpu.sbatch").write_text(
        script.replace("#SBATCH --gpus-per-task=1\n", "export CUDA_VISIBLE_DEVICES=\n")
    )
    job = cluster.submit(folder / "gpu.sbatch", "solve", folder / "run.toml")
    assert cluster.finish(job, "FAILED").count("a GPU was asked for") == 1


def test_the_commands_in_the_docs(cluster, tmp_path):
    for _, *arguments in commands("sbatch"):
        cluster.finish(cluster.submit(*arguments, f"--set=output={tmp_path}"))
    assert record(tmp_path)["results"]["residual"] <= 1e-6
