"""Training in epochs on one rank beside two, with a thread each: the larger CNN of races.py.

python epoch_ranks.py [FORM ...]

A form is "network" or "module". A time is that of the whole call of ``train``, and the median of three.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gnopt

SAMPLES = 7_680
BATCH_SIZES = (128, 256)
ROUNDS = 3


def on_this_rank(form):
    """Print the seconds of one epoch at each batch size."""
    from mpi4py.MPI import COMM_WORLD as comm
    from race_problems import PROBLEMS

    problem = PROBLEMS["CNN"]
    model = problem.network(seed=0) if form == "network" else problem.module(seed=0)
    X, y = (tensor[comm.rank : SAMPLES : comm.size].numpy().copy() for tensor in problem.data()[:2])

    def seconds_of(samples, batch_size):
        comm.Barrier()
        start = time.perf_counter()
        gnopt.train(model, X[:samples], y[:samples], problem.loss, epochs=1, batch_size=batch_size, comm=comm)
        return max(comm.allgather(time.perf_counter() - start))

    seconds_of(BATCH_SIZES[0], BATCH_SIZES[0])  # This loads the kernels.
    medians = [statistics.median(seconds_of(SAMPLES, size) for _ in range(ROUNDS)) for size in BATCH_SIZES]
    if comm.rank == 0:
        print(json.dumps(medians))


def seconds_on(ranks, form):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "rank", form]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=variables))


def main(forms):
    print("| Model | Batch | One rank | Two ranks | Speed-up |\n|---|---|---|---|---|")
    for form in forms:
        for size, one, two in zip(BATCH_SIZES, seconds_on(1, form), seconds_on(2, form), strict=True):
            print(f"| {form} | {size} | {one:.2f} s | {two:.2f} s | {one / two:.2f}× |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        on_this_rank(sys.argv[2])
    else:
        main(sys.argv[1:] or ["network", "module"])
