"""Run by test_device.py under mpiexec, on CuPy or on its stand-in."""

import sys

import numpy as np
from mpi4py import MPI

import gnopt
from gnopt.solvers.methods import METHODS
from tests.contract.checks import assert_close
from tests.oracles import dense_gauss_newton, mlp
from tests.standin import MODULES

if is_standin := sys.argv[1] == "standin":
    sys.modules.update(MODULES)
comm, rng = MPI.COMM_WORLD, np.random.default_rng(0)
xp = gnopt.use_device("cuda", comm)
assert xp.cuda.Device().id == comm.rank % xp.cuda.runtime.getDeviceCount()
gnopt.solvers.bands._PREFERRED_HEIGHT = 16
gnopt.solvers.bands._PANEL_HEIGHT = 50

net, X, b = mlp(12, 10, 3), rng.standard_normal((30, 12)), rng.standard_normal(163)
K = gnopt.gauss_newton(net, xp.asarray(X[comm.rank :: comm.size]), comm=comm)
dense = dense_gauss_newton(net, X)
assert_close(K[::2, :], dense[::2])
for method in METHODS:
    x = gnopt.solve(K, xp.asarray(b), damping=0.1, method=method, rank=24, rtol=1e-10).x
    assert_close(x, np.linalg.solve(dense + 0.1 * np.eye(163), b), 1e-8)

if is_standin:  # Its memory is the host's, so any MPI can play one that is CUDA-aware.
    gnopt.parallel.wire._is_cuda_aware = lambda: True
    xp.standin.downloads.clear()
    total = K.comm.sum(xp.ones(5))
    assert not xp.standin.downloads
    assert_close(total, [comm.size] * 5)

    # Ranks that are each bound to one GPU cannot reach the other's, so their sums go through the host.
    xp.cuda.runtime.getDeviceCount = lambda: 1
    xp.standin.downloads.clear()
    total = K.comm.sum(xp.ones(5))
    assert xp.standin.downloads
    assert_close(total, [comm.size] * 5)
