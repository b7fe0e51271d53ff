"""Jobs on two hosts that are launched wrongly, lose a host's ranks, or run out of time."""

import pytest

from gnopt.problems.checkpoint import read_stored
from tests.parallel.cluster import record, wait_for
from tests.parallel.study import ITERATIONS, history

pytestmark = pytest.mark.usefixtures("overrunning")

SECONDS_TO_END = 30


def blocks(output):
    """Each block of a store, with what would change if it were written again."""
    statuses = {path.name: path.stat() for path in (output / "jacobian").glob("block-*")}
    return {name: (status.st_ino, status.st_mtime_ns) for name, status in statuses.items()}


def checkpointed_history(output):
    """Its entries have the seconds, so a run that started again would not have the same."""
    return read_stored(output / "checkpoint.safetensors").run["state"]["history"]


def assert_training_continued(study, output, earlier):
    assert 1 < len(earlier) <= ITERATIONS
    assert history(output)[: len(earlier)] == earlier
    study.assert_trained(output)


def assert_store_continued(study, output, earlier):
    assert earlier
    assert earlier.items() < blocks(output).items()
    study.assert_stored(output)
    assert not list((output / "jacobian").glob("*.tmp"))


def test_wrong_protocols_and_local_scratch_get_one_error_each(cluster, folder):
    solve = ["slurm/solve.sbatch", folder / "run.toml"]
    wrong = [("mpich", "none"), ("mpich", "pmix"), ("openmpi", "pmi2")]
    jobs = [cluster.submit(*solve, mpi=mpi, GNOPT_MPI=protocol) for mpi, protocol in wrong]
    on_scratch = cluster.submit(*solve, f"--set=output={cluster.scratch}/out")

    remedy = "srun with --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)"
    for job in jobs:
        assert cluster.finish(job, "FAILED").count(remedy) == 1
    assert not (folder / "out").exists()

    log = cluster.finish(on_scratch, "FAILED")
    assert log.count("gnopt: error") == 1
    assert f"{cluster.scratch}/out is not on a file system that all ranks share: rank 1 on host host2" in log
    assert "out" not in cluster.on_host("host1", "ls", cluster.scratch).split()


@pytest.mark.parametrize("victim", ["host2", pytest.param("host1", marks=pytest.mark.slow)])
def test_a_job_ends_when_a_hosts_ranks_are_killed_and_a_rerun_loses_nothing(cluster, study, tmp_path, victim):
    """The other host's ranks are waiting in MPI. Two ranks on a host also leave shared memory behind."""
    trained = tmp_path / "trained"
    stored = tmp_path / "stored"
    train = ["--ntasks=4", "--ntasks-per-node=2", "slurm/train.sbatch", *study.arguments(trained)]
    jacobian = ["slurm/jacobian.sbatch", *study.arguments(stored)]
    training = cluster.submit_held_up(*train, hosts=[victim])
    storing = cluster.submit_held_up(*jacobian, hosts=[victim])
    (writing,) = cluster.held_ranks(storing, 1)
    assert {"host1", "host2"} - {victim} <= cluster.tcp_peers(victim, writing)
    for job, ranks in [(storing, 1), (training, 2)]:
        cluster.on_host(victim, "bash", "-c", f"kill -KILL {' '.join(cluster.held_ranks(job, ranks))}")
        cluster.finish(job, "FAILED", SECONDS_TO_END)
    earlier_history = checkpointed_history(trained)
    earlier_blocks = blocks(stored)
    assert (trained / ".train.lock.lease").exists()
    assert "mpich" in cluster.on_host(victim, "ls", "/dev/shm")

    cluster.run("scontrol", "requeue", training)
    if victim == "host1":  # The locks' holder is gone, and only the other host asks: it waits for the leases.
        jacobian = ["--nodes=1", "--nodelist=host2", *jacobian]
    cluster.finish(cluster.submit_held_up(*jacobian, hosts=[]))
    cluster.finish(training)
    assert_training_continued(study, trained, earlier_history)
    assert_store_continued(study, stored, earlier_blocks)


def test_a_signal_straight_to_the_ranks_requeues_a_training(cluster, study, tmp_path):
    """The script hears of it only from the stop file, which host2 cannot see."""
    job = cluster.submit_held_up("slurm/train.sbatch", *study.arguments(tmp_path))
    cluster.held_ranks(job, 2)
    cluster.run("scancel", "--signal=USR1", job)
    wait_for(lambda: cluster.restarts(job) == 1 or not cluster.is_under_way(job))
    assert cluster.restarts(job) == 1
    interrupted = record(tmp_path)["results"]
    assert interrupted["status"] == "interrupted"
    assert not (tmp_path / "model.safetensors").exists()
    assert cluster.finish(job).count("interrupted") == 1
    assert_training_continued(study, tmp_path, interrupted["training"])


def test_jobs_are_requeued_at_their_time_limits_and_finish(cluster, study, overrunning):
    """Nobody but Slurm has signalled them. Each was held up after some work, which it must not repeat."""
    job, output = overrunning["train"]
    assert "interrupted" in cluster.finish(job)
    assert cluster.restarts(job) >= 1
    assert cluster.tallies(job) == [1 + ITERATIONS] * 2  # The start counts too.
    study.assert_trained(output)

    job, output = overrunning["jacobian"]
    cluster.finish(job)
    assert cluster.restarts(job) >= 1
    assert 0 < sum(cluster.tallies(job)) <= len(blocks(output))  # A kill may come just before a tally.
    study.assert_stored(output)


@pytest.mark.slow
def test_the_scripts_own_warnings_come_in_every_run(cluster, study, tmp_path):
    outputs = {script: tmp_path / script for script in ("train", "jacobian")}
    jobs = [
        cluster.submit_held_up("--time=1", f"slurm/{script}.sbatch", *study.arguments(output), runs=2)
        for script, output in outputs.items()
    ]
    for job in jobs:
        cluster.finish(job)
        assert cluster.restarts(job) >= 2
    study.assert_trained(outputs["train"])
    study.assert_stored(outputs["jacobian"])
