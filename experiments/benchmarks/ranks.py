"""One rank beside two, with a thread each: solves, with and without latency, and the Jacobian's build.

python ranks.py [solve | latency | store] [FOLDER]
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
LATENCY_ROUNDS = 7
STORED_SAMPLES = 2000
PIECE_BYTES = 1 << 24


def on_ranks(count, *job, latency=0):
    """Run ``on_this_rank`` on ranks. Return the largest seconds, bytes, peak megabytes and calls."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-n", str(count), sys.executable, __file__, "rank", *job]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    variables["GNOPT_MPI_LATENCY"] = str(latency)
    finished = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True)
    return json.loads(finished.stdout)


def on_this_rank(job, folder, name, method=None):
    """A solve's time covers making K, solving, and the solution's fsync."""
    from mpi4py.MPI import COMM_WORLD as comm

    work = workload(name, STORED_SAMPLES if job == "store" else None)
    X = np.array_split(work.X, comm.size)[comm.rank]
    b = np.random.default_rng(0).standard_normal(work.net.parameters.size)

    def matrix(samples):
        return gnopt.gauss_newton(work.net, samples, work.loss, comm=comm)

    def solve():
        K = matrix(X)
        solution = gnopt.solve(K, b, damping=1e-4, method=method)
        if comm.rank == 0:
            write_bytes(Path(folder, "solution"), solution.x.tobytes())
        return solution.preconditioner.nbytes, K.comm.traffic.calls

    def store():
        K = matrix(X)
        return gnopt.write_jacobian(K, folder).nbytes, K.comm.traffic.calls

    # A small job loads the kernels.
    small = matrix(X[:600]).in_float64()
    small @ b
    small[:300, ::99]
    small.jacobian.columns([0])

    if job == "solve":
        (size, calls), seconds = timed(solve)
    else:
        (size, calls), seconds = timed(store)
        # The peak memory is to cover queries too.
        stored = gnopt.open_jacobian(folder, comm=comm)
        stored @ b
        stored[::31, 1::31]
    results = comm.gather([seconds, size, peak_megabytes(), calls])
    if comm.rank == 0:
        print(json.dumps(np.max(results, axis=0).tolist()))


def disk_rate(folder, size, pause):
    """Bytes a second for plain sequential writes of random bytes and an fsync, by one writer or two.

    A virtual machine can be far quicker just after a file was deleted, so the ``pause`` since then matters.
    """
    piece = os.urandom(PIECE_BYTES)

    def write(path, piece_count):
        with open(path, "wb", buffering=0) as file:
            file.writelines([piece] * piece_count)
            os.fsync(file.fileno())

    rates = []
    for writers in (1, 2):
        paths = [Path(folder, str(writer)) for writer in range(writers)]
        piece_count = int(size) // writers // PIECE_BYTES
        time.sleep(pause)
        with ThreadPoolExecutor(writers) as pool:
            start = time.perf_counter()
            list(pool.map(write, paths, [piece_count] * writers))
            rates.append(size / (time.perf_counter() - start))
        clear(folder)
    return max(rates)


def clear(folder):
    shutil.rmtree(folder)
    os.mkdir(folder)
    os.sync()


def compare_solves(folder):
    for name, method in SOLVES:
        alone = []
        paired = []
        for _ in range(ROUNDS):
            alone.append(on_ranks(1, "solve", folder, name, method))
            paired.append(on_ranks(2, "solve", folder, name, method))
        seconds_1, size_1, peak_1, _ = np.median(alone, axis=0)
        seconds_2, size_2, peak_2, _ = np.median(paired, axis=0)
        print(
            f"{name:12}{method:13}{seconds_1:6.2f} s on 1 rank, {seconds_2:6.2f} s on 2: "
            f"{seconds_1 / seconds_2:.2f}x; P {size_1 / 1e6:.0f} and {size_2 / 1e6:.0f} MB a rank, "
            f"peak {peak_1:.0f} and {peak_2:.0f} MB",
            flush=True,
        )


def compare_latencies(folder):
    plain = []
    delayed = []
    for _ in range(LATENCY_ROUNDS):
        plain.append(on_ranks(2, "solve", folder, "wide", "auto"))
        delayed.append(on_ranks(2, "solve", folder, "wide", "auto", latency=0.001))
    plain_seconds, *_, calls = np.median(plain, axis=0)
    delayed_seconds, *_ = np.median(delayed, axis=0)
    print(
        f"wide on 2 ranks, {calls:.0f} calls: {plain_seconds:.2f} s, and {delayed_seconds:.2f} s with 1 ms "
        f"added to each: {delayed_seconds / plain_seconds - 1:.1%} slower",
        flush=True,
    )


def compare_stores(folder):
    for count in (1, 2):
        rounds = []
        for _ in range(ROUNDS):
            seconds, size, peak, _ = on_ranks(count, "store", folder, "classifier")
            clear(folder)
            after_pause = disk_rate(folder, size, pause=3)
            at_once = disk_rate(folder, size, pause=0)
            rounds.append((size / seconds, after_pause, at_once, peak))
        own, after_pause, at_once, peak = np.median(rounds, axis=0)
        print(
            f"a store of {size / 1e9:.2f} GB on {count} ranks: {own / 1e6:.0f} MB/s; the disk takes "
            f"{after_pause / 1e6:.0f} after a pause like gnopt's start, and {at_once / 1e6:.0f} after none; "
            f"written and queried in {peak:.0f} MB a rank",
            flush=True,
        )


def main(part=None, parent_folder="."):
    with tempfile.TemporaryDirectory(dir=parent_folder) as scratch:
        if part in (None, "solve"):
            compare_solves(scratch)
        if part in (None, "latency"):
            compare_latencies(scratch)
        if part in (None, "store"):
            compare_stores(scratch)


if sys.argv[1:2] == ["rank"]:
    on_this_rank(*sys.argv[2:])
else:
    main(*sys.argv[1:])
