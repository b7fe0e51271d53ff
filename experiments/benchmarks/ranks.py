"""One rank beside two, with a thread each: solves, and the Jacobian's build beside the disk's own rate.

python ranks.py [solve | store] [FOLDER]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from workloads import peak_megabytes, timed, workload

import gnopt
from gnopt.storage import write_bytes

SOLVES = [("classifier", "auto"), ("classifier", "hierarchical"), ("autoencoder", "auto"), ("wide", "auto")]
ROUNDS = 3


def on_ranks(count, *job):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", count, sys.executable, __file__, "rank", *job]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(
        subprocess.run(list(map(str, command)), env=variables, stdout=subprocess.PIPE, check=True).stdout
    )


def on_this_rank(job, folder, name, method=None):
    """A solve's time covers making K, solving, and the solution's fsync. A small job loads the kernels."""
    from mpi4py.MPI import COMM_WORLD as comm

    work = workload(name, 2000 if job == "store" else None)
    X, b = (
        np.array_split(work.X, comm.size)[comm.rank],
        np.random.default_rng(0).standard_normal(work.net.parameters.size),
    )

    def solve():
        solution = gnopt.solve(
            gnopt.gauss_newton(work.net, X, work.loss, comm=comm), b, damping=1e-4, method=method
        )
        if comm.rank == 0:
            write_bytes(Path(folder, "solution"), solution.x.tobytes())
        return solution.preconditioner.nbytes

    def store():
        return gnopt.write_jacobian(gnopt.gauss_newton(work.net, X, work.loss, comm=comm), folder).nbytes

    small = gnopt.gauss_newton(work.net, X[:600], work.loss, comm=comm).in_float64()
    small @ b, small[:300, ::99], small.jacobian.columns([0])
    size, seconds = timed(solve if job == "solve" else store)
    if job == "store":
        stored = gnopt.open_jacobian(folder, comm=comm)
        stored @ b, stored[::31, 1::31]
    if (results := comm.gather([seconds, size, peak_megabytes()])) is not None:
        print(json.dumps(np.max(results, axis=0).tolist()))


def disk_rate(folder, size, pause):
    """Bytes a second for plain sequential writes of random bytes and an fsync, by one writer or two.

    A virtual machine can be far quicker just after a file was deleted, so the ``pause`` since then matters.
    """
    piece, rates = os.urandom(1 << 24), []

    def write(writer):
        with open(Path(folder, str(writer)), "wb", buffering=0) as file:
            file.writelines([piece] * (int(size) // writers >> 24))
            os.fsync(file.fileno())

    for writers in (1, 2):
        time.sleep(pause)
        with ThreadPoolExecutor(writers) as pool:
            start = time.perf_counter()
            list(pool.map(write, range(writers)))
            rates.append(size / (time.perf_counter() - start))
        cleared(folder)
    return max(rates)


def cleared(folder):
    shutil.rmtree(folder)
    os.mkdir(folder)
    os.sync()


def compare_solves(folder):
    for name, method in SOLVES:
        rounds = [[on_ranks(count, "solve", folder, name, method) for count in (1, 2)] for _ in range(ROUNDS)]
        (one, whole, peak), (two, half, lower) = np.median(rounds, axis=0)
        print(
            f"{name:12}{method:13}{one:6.2f} s on 1 rank, {two:6.2f} s on 2: {one / two:.2f}x; "
            f"P {whole / 1e6:.0f} and {half / 1e6:.0f} MB a rank, peak {peak:.0f} and {lower:.0f} MB",
            flush=True,
        )


def compare_stores(folder):
    for count in (1, 2):
        rounds = []
        for _ in range(ROUNDS):
            seconds, size, peak = on_ranks(count, "store", folder, "classifier")
            cleared(folder)
            rounds.append((size / seconds, disk_rate(folder, size, 3), disk_rate(folder, size, 0), peak))
        own, rested, warm, peak = np.median(rounds, axis=0)
        print(
            f"a store of {size / 1e9:.2f} GB on {count} ranks: {own / 1e6:.0f} MB/s; the disk takes "
            f"{rested / 1e6:.0f} after a pause like gnopt's start, and {warm / 1e6:.0f} after none; "
            f"written and queried in {peak:.0f} MB a rank",
            flush=True,
        )


if sys.argv[1:2] == ["rank"]:
    on_this_rank(*sys.argv[2:])
else:
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else ".") as scratch:
        for name, compare in {"solve": compare_solves, "store": compare_stores}.items():
            if sys.argv[1:2] in ([], [name]):
                compare(scratch)
