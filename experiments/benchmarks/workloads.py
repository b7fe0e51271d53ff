"""The three networks that the benchmarks share, on Fashion-MNIST, and how they are timed.

The images come from Debian's package dataset-fashion-mnist, or from the folder in FASHION_MNIST.
"""

import os
import platform
import resource
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gnopt
from gnopt import nn
from gnopt.cli.readers import read_array, read_arrays
from gnopt.threads import thread_count

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MODELS = Path(__file__).parents[1] / "models"

SETTINGS = {
    "classifier": ([nn.Dense(784, 20), nn.ReLU(), nn.Dense(20, 10)], "cross_entropy", 10_000, "float64"),
    "wide": (
        [nn.Dense(784, 128), nn.ReLU(), nn.Dense(128, 64), nn.ReLU(), nn.Dense(64, 10)],
        "cross_entropy",
        10_000,
        "float32",
    ),
    "autoencoder": (
        [nn.Dense(784, 10), nn.Tanh(), nn.Dense(10, 784), nn.Sigmoid()],
        "squared",
        5_000,
        "float64",
    ),
}


class Workload(NamedTuple):
    net: nn.Sequential
    X: np.ndarray
    y: np.ndarray
    loss: str

    def matrix(self):
        return gnopt.gauss_newton(self.net, self.X, self.loss)


def network(name, dtype=None):
    layers, _, _, usual_dtype = SETTINGS[name]
    weights = read_arrays(MODELS / f"{name}.safetensors")
    return nn.Sequential(*layers).with_parameters(
        {key: value.astype(dtype or usual_dtype) for key, value in weights.items()}
    )


def workload(name, samples=None, dtype=None, part="train"):
    _, loss, usual_samples, usual_dtype = SETTINGS[name]
    samples, dtype = samples or usual_samples, dtype or usual_dtype
    images = read_array(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz", None, "")[:samples]
    labels = read_array(FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz", None, "")[:samples]
    X = np.divide(images.reshape(len(images), -1), 255, dtype=dtype)
    y = X if name == "autoencoder" else labels.astype(np.int64)
    return Workload(network(name, dtype), X, y, loss)


def timed(function):
    """The result and the seconds of one call."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def median_times(functions, rounds=7, repeats=3):
    """Each function's median seconds. They take turns, so that a busy machine slows all alike."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(0.1)  # The previous library's idle threads stop spinning.
            function()
            times[name] += [timed(function)[1] for _ in range(repeats)]
    return {name: float(np.median(values)) for name, values in times.items()}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def describe_machine():
    square = np.random.default_rng(0).random((2000, 2000), np.float32)
    other = square.copy()
    rate = 16 / median_times({"": lambda: square @ other}, rounds=2)[""]
    print(f"{platform.machine()}, {thread_count()} threads, {rate:.0f} GFLOP/s in float32")
