"""What gnopt asks of a GPU, counted without one on the tests' stand-in for CuPy.

python launches.py [products | wide | million]

A launch is a kernel, a memset or a copy. A wait is a time that the host stops for the device. To count
another version of gnopt in the same way, put its checkout on PYTHONPATH. The stand-in does all the arithmetic
on the CPU, so a solve takes at least as long as it does there.
"""

import importlib
import sys
from pathlib import Path

import numpy as np
from workloads import workload

import gnopt

sys.path.insert(0, str(Path(__file__).parents[2]))
standin = importlib.import_module("tests.standin")
standin.Device.mem_info = (80 << 30, 80 << 30)  # The memory sets the size of a batch. This is an H100's.
sys.modules.update(standin.MODULES)
cp = standin.cupy

SAMPLES = {"wide": 2000, "million": 2000, "LeNet": 16}
"""These are enough for a product, whose launches do not depend on the size of its one batch."""


def matrix(name, samples=None):
    net, X, _, loss = workload(name, samples)
    return gnopt.gauss_newton(net.with_parameters(cp.asarray(net.parameters)), cp.asarray(X), loss)


def counted(job, function, *arguments, **options):
    cp.standin.launches = 0
    cp.standin.waits = 0
    result = function(*arguments, **options)
    print(f"{job:20}{cp.standin.launches:10}{cp.standin.waits:8}", flush=True)
    return result


def products():
    for name, samples in SAMPLES.items():
        K = matrix(name, samples)
        v = K @ cp.ones(K.shape[0], np.float32)
        counted(f"K @ v, {name}", K.__matmul__, v)


def solve(name):
    """To a residual of 1e-6 at damping 1e-4, with the choice and the set-up of the preconditioner."""
    K = matrix(name)
    b = cp.asarray(np.random.default_rng(0).standard_normal(K.shape[0]))
    solution = counted(f"solve, {name}", gnopt.solve, K, b, damping=1e-4)
    print(f"    {solution.iterations} iterations with {solution.method}")


if __name__ == "__main__":
    print(f"{'':20}{'launches':>10}{'waits':>8}")
    for job in sys.argv[1:] or ["products", "wide"]:
        if job == "products":
            products()
        else:
            solve(job)
