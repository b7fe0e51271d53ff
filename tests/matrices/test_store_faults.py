"""Kills, full disks and rivals, with real processes."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import gnopt
from tests.launch import ROOT, lacking, peak_megabytes, python, start
from tests.oracles import assert_close, dense_gauss_newton, mlp

SETUP = """
import os, sys, numpy as np, gnopt
from gnopt.matrices.store import writer
from tests.oracles import mlp
writer.BLOCK_BYTES = (8000, 8000)
NET, X = mlp(5, 6, 3, last=gnopt.nn.ReLU), np.random.default_rng(0).standard_normal((200, 5))
X[7] = X[150]
"""
WRITE = """
from mpi4py.MPI import COMM_WORLD as comm
folder, limit, synced, sync = sys.argv[1], int(sys.argv[2]), [], os.fsync
def dying(descriptor):
    synced.append(sync(descriptor))
    if len(synced) == limit and comm.rank == comm.size - 1:
        os.kill(os.getpid(), 9)
os.fsync = dying
gnopt.write_jacobian(gnopt.gauss_newton(NET, X[comm.rank :: comm.size], comm=comm), folder)
"""
NET, X = mlp(5, 6, 3, last=gnopt.nn.ReLU), np.random.default_rng(0).standard_normal((200, 5))
X[7] = X[150]
K, DENSE = gnopt.gauss_newton(NET, X), dense_gauss_newton(NET, X)


def blocks(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("block*")}


@pytest.mark.parametrize(
    ("mpi", "first", "second"),
    [
        ("mpich", 3, 1),
        ("openmpi", 2, 3),
        *(pytest.param("mpich", *counts, marks=pytest.mark.slow) for counts in [(1, 4), (2, 3)]),
    ],
)
def test_a_killed_job_resumes_at_another_number_of_ranks(mpi, first, second, tmp_path):
    assert python("-c", SETUP + WRITE, tmp_path, 7, ranks=first, mpi=mpi, check=False, timeout=60).returncode
    with pytest.raises(gnopt.FormatError, match="unfinished"):
        gnopt.open_jacobian(tmp_path)
    assert list(tmp_path.glob(".block*.tmp"))
    altered, *_ = sorted(tmp_path.glob("block*"))
    altered.write_bytes(altered.read_bytes()[:-1] + b"\x01")
    before = blocks(tmp_path)
    python("-c", SETUP + WRITE, tmp_path, 0, ranks=second, mpi=mpi)
    after = blocks(tmp_path)
    assert 3 <= len(before) < len(after)
    assert [name for name in before if after.get(name) != before[name]] == [altered.name]
    assert not list(tmp_path.glob(".*.tmp"))
    assert_close(gnopt.open_jacobian(tmp_path, expect=K)[:, :], DENSE, 1e-12)


def test_blocks_of_other_weights_are_never_resumed_from(tmp_path):
    other = gnopt.gauss_newton(NET.with_parameters(NET.parameters * 1.001), X)
    gnopt.write_jacobian(K, ours := tmp_path / "ours")
    gnopt.write_jacobian(other, tmp_path / "theirs")
    (ours / "manifest.json").unlink()
    with pytest.raises(gnopt.InputError, match="other weights"):
        gnopt.write_jacobian(other, ours)
    min(ours.glob("block*")).unlink()
    (stale := min((tmp_path / "theirs").glob("block*"))).rename(ours / stale.name)
    gnopt.write_jacobian(K, ours)
    assert_close(gnopt.open_jacobian(ours)[:, :], DENSE, 1e-12)


def test_a_disk_that_fills_up_keeps_what_was_written(tmp_path, monkeypatch):
    def filling(_):
        if len(blocks(tmp_path)) >= 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", filling)
        with pytest.raises(OSError, match="No space left on device: .*block"):
            gnopt.write_jacobian(K, tmp_path)
    before = blocks(tmp_path)
    assert not list(tmp_path.glob(".*.tmp"))
    gnopt.write_jacobian(K, tmp_path)
    assert before.items() < blocks(tmp_path).items()
    assert_close(gnopt.open_jacobian(tmp_path)[:, :], DENSE, 1e-12)


def test_a_really_full_disk(tmp_path):
    """First the check refuses it. Then, with the check blinded, the write itself fails."""
    private = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k small "$0" && exec "$@"',
        tmp_path,
    ]
    if subprocess.run(["sh", "-c", '"$@"', "-", *private, "true"], capture_output=True).returncode:
        lacking("the right to mount a small disk")
    code = """
import pytest
write = lambda: gnopt.write_jacobian(gnopt.gauss_newton(NET, X), sys.argv[1])
pytest.raises(gnopt.BudgetError, write).match("free space")
writer.require_bytes = lambda *_: None
pytest.raises(OSError, write).match("No space left")
pytest.raises(gnopt.FormatError, gnopt.open_jacobian, sys.argv[1]).match("unfinished")
"""
    subprocess.run(
        [*private, sys.executable, "-c", SETUP + code, tmp_path], cwd=ROOT, check=True, timeout=120
    )


def test_two_jobs_at_once(tmp_path):
    code = "gnopt.write_jacobian(gnopt.gauss_newton(NET, X * float(sys.argv[2])), sys.argv[1])"
    jobs = {scale: start("-c", SETUP + code, tmp_path, scale) for scale in (1, 2)}
    errors = {scale: job.communicate(timeout=120)[1] for scale, job in jobs.items()}
    (winner,) = (scale for scale, job in jobs.items() if job.returncode == 0)
    assert (
        "another job is writing" in errors[3 - winner]
        or "holds a store with other data" in errors[3 - winner]
    )
    assert_close(gnopt.open_jacobian(tmp_path)[:, :], dense_gauss_newton(NET, winner * X))


def test_a_store_four_times_the_budget_is_written_and_read_within_it(tmp_path):
    """The program's own memory, which a first small job takes, is not counted."""
    code = f"""
from tests.oracles import mlp
gnopt.threads.limit_threads(2)
for samples in (2, 700):
    before = peak()
    X = np.random.default_rng(0).random((samples, 100))
    K = gnopt.gauss_newton(mlp(100, 50, 10), X, memory_budget=64 << 20)
    size = gnopt.write_jacobian(K, folder := {str(tmp_path)!r} + f"/{{samples}}").nbytes
    stored = gnopt.open_jacobian(folder, expect=K)
    stored @ stored.diagonal(), stored[::11, ::13]
assert size > 4 * K.memory_budget
__import__("shutil").rmtree(folder)
"""
    assert peak_megabytes(code) < 64
