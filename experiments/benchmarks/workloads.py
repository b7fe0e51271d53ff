"""The networks that the benchmarks share, on Fashion-MNIST, and how they are timed.

The images come from Debian's package dataset-fashion-mnist, or from the folder in FASHION_MNIST.
Networks whose weights are not in experiments/models are trained on first use, and kept in the user's cache.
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
CACHE = Path.home() / ".cache" / "gnopt-benchmarks"

CONVOLUTIONS = [(256, 1, 28, 16, 5), (256, 16, 14, 32, 3), (64, 64, 28, 64, 3)]
"""Each has the images, their channels and side, the filters, and the filters' side."""

BLOCK_SIDE = 512


class Setting(NamedTuple):
    layers: list[nn.Layer]
    loss: str
    samples: int
    dtype: str


SETTINGS = {
    "classifier": Setting(
        layers=[nn.Dense(784, 20), nn.ReLU(), nn.Dense(20, 10)],
        loss="cross_entropy",
        samples=10_000,
        dtype="float64",
    ),
    "wide": Setting(
        layers=[nn.Dense(784, 128), nn.ReLU(), nn.Dense(128, 64), nn.ReLU(), nn.Dense(64, 10)],
        loss="cross_entropy",
        samples=10_000,
        dtype="float32",
    ),
    "autoencoder": Setting(
        layers=[nn.Dense(784, 10), nn.Tanh(), nn.Dense(10, 784), nn.Sigmoid()],
        loss="squared",
        samples=5_000,
        dtype="float64",
    ),
    "million": Setting(
        layers=[nn.Dense(784, 1024), nn.ReLU(), nn.Dense(1024, 256), nn.ReLU(), nn.Dense(256, 10)],
        loss="cross_entropy",
        samples=60_000,
        dtype="float32",
    ),
    "LeNet": Setting(
        layers=[
            *[nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)],
            *[nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()],
            *[nn.Dense(400, 120), nn.ReLU(), nn.Dense(120, 84), nn.ReLU(), nn.Dense(84, 10)],
        ],
        loss="cross_entropy",
        samples=10_000,
        dtype="float32",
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
    """The workload's network, with its trained weights."""
    setting = SETTINGS[name]
    dtype = dtype or setting.dtype
    weights = {key: value.astype(dtype) for key, value in trained_weights(name).items()}
    return nn.Sequential(*setting.layers).with_parameters(weights)


def trained_weights(name):
    shipped = MODELS / f"{name}.safetensors"
    if shipped.exists():
        return read_arrays(shipped)
    cached = CACHE / f"{name}.npz"
    if not cached.exists():
        from peers import trained_by_adam

        net = nn.Sequential(*SETTINGS[name].layers)
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(cached, **trained_by_adam(net, *fashion_mnist(name, 60_000, np.float32)))
    return read_arrays(cached)


def fashion_mnist(name, samples, dtype, part="train"):
    """The first images of a part, "train" or "t10k", shaped for the named network, and their labels."""
    images = read_array(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz", None, "")[:samples]
    labels = read_array(FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz", None, "")[:samples]
    sample_shape = (1, 28, 28) if name == "LeNet" else (784,)
    return np.divide(images.reshape(-1, *sample_shape), 255, dtype=dtype), labels.astype(np.int64)


def workload(name, samples=None, dtype=None, part="train"):
    """The trained network with its data."""
    setting = SETTINGS[name]
    net = network(name, dtype)
    X, labels = fashion_mnist(name, samples or setting.samples, net.dtype, part)
    if name == "autoencoder":
        return Workload(net, X, X, setting.loss)
    return Workload(net, X, labels, setting.loss)


def random_queries(K):
    """A vector to multiply, and the rows and the columns of a block."""
    rng = np.random.default_rng(0)
    order = K.shape[0]
    v = rng.standard_normal(order, K.dtype)
    rows = rng.choice(order, BLOCK_SIDE, replace=False)
    cols = rng.choice(order, BLOCK_SIDE, replace=False)
    return v, rows, cols


def timed(function, *arguments, **options):
    """The result and the seconds of one call."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def median_times(functions, rounds=7, repeats=3):
    """Each function's median seconds. They take turns, so that a busy machine slows all alike."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(0.1)  # The previous library's idle threads stop spinning.
            function()
            times[name] += [timed(function)[1] for _ in range(repeats)]
    return {name: float(np.median(values)) for name, values in times.items()}


def median_time(function, rounds=7, repeats=3):
    return median_times({"only": function}, rounds, repeats)["only"]


def assert_agree(own, peer, tolerance):
    """Equal relative to the largest entry, so that both sides are known to do the same job."""
    np.testing.assert_allclose(peer, own, atol=tolerance * abs(own).max())


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def describe_machine():
    side = 2000
    square = np.random.default_rng(0).random((side, side), np.float32)
    other = square.copy()
    gigaflops = 2 * side**3 / 1e9 / median_time(lambda: square @ other, rounds=2)
    print(f"{platform.machine()}, {thread_count()} threads, {gigaflops:.0f} GFLOP/s in float32")
