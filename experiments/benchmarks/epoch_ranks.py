"""Training in epochs on one rank beside two, with a thread each: the larger CNN, as a network and a module.

python epoch_ranks.py [SAMPLES]

A time is that of the whole call of ``train``, for one epoch on Fashion-MNIST, and the median of three.
"""

import gzip
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gnopt

FOLDER = Path("/usr/share/datasets/fashion-mnist")
SAMPLES = 12_800
BATCH_SIZE = 128
ROUNDS = 3


def images(count):
    with gzip.open(FOLDER / "train-images-idx3-ubyte.gz") as file:
        pixels = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 1, 28, 28)
    with gzip.open(FOLDER / "train-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    return pixels[:count].astype(np.float32) / 255, labels[:count].astype(np.int64)


def larger_cnn(nn, dense):
    return nn.Sequential(
        *[nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), dense(64 * 7 * 7, 128), nn.ReLU(), dense(128, 10)],
    )


def model_of(form):
    if form == "network":
        net = larger_cnn(gnopt.nn, gnopt.nn.Dense)
        return net.with_parameters(net.parameters.astype(np.float32))
    import torch

    torch.manual_seed(0)
    return larger_cnn(torch.nn, torch.nn.Linear)


def on_this_rank(form, samples):
    from mpi4py.MPI import COMM_WORLD as comm

    X, y = (np.array_split(array, comm.size)[comm.rank] for array in images(int(samples)))
    model = model_of(form)
    options = {"epochs": 1, "batch_size": BATCH_SIZE, "comm": comm}
    gnopt.train(model, X[:BATCH_SIZE], y[:BATCH_SIZE], "cross_entropy", **options)  # This loads the kernels.
    comm.Barrier()
    start = time.perf_counter()
    gnopt.train(model, X, y, "cross_entropy", **options)
    seconds = max(comm.allgather(time.perf_counter() - start))
    if comm.rank == 0:
        print(seconds)


def seconds_on(ranks, form, samples):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec, "-n", str(ranks), sys.executable, __file__, "rank", form, str(samples)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return float(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def main(samples=SAMPLES):
    print("| Model | One rank | Two ranks | Speed-up |\n|---|---|---|---|")
    for form in ("network", "module"):
        rounds = [(seconds_on(1, form, samples), seconds_on(2, form, samples)) for _ in range(ROUNDS)]
        one, two = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {form} | {one:.2f} s | {two:.2f} s | {one / two:.2f}× |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        on_this_rank(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
