"""Run by test_ranks.py under mpiexec. Every rank compares a shared posterior with a serial one."""

import pickle

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from gnopt import nn
from gnopt.problems.uncertainty.inverse import base, sample_size
from tests.oracles import assert_close, mlp

comm = MPI.COMM_WORLD
rng = np.random.default_rng(0)


def share(array):
    """Rank 0 has no samples."""
    return [array[:0], *np.array_split(array, comm.size - 1)][comm.rank]


X = rng.standard_normal((30, 2))
weights = rng.uniform(0.5, 2, 30)
collinear = np.c_[2.0**24 * X[:, 0], 2.0**25 * X[:, 0]]
# The eigenvalues of K, the singular values of a wide A, probes, and the triangle of a tall A.
for small, net, inputs in [
    (2048, mlp(2, 3, 1, activation=nn.Tanh), X),
    (40, mlp(2, 20, 1, activation=nn.Tanh), X),
    (0, mlp(2, 3, 1, activation=nn.Tanh), X),
    (2048, mlp(2, 1), collinear),
]:
    base.SMALL = small
    y = net(inputs) + rng.normal(0, 0.1, (30, 1))
    alone = gnopt.laplace(net, inputs, y, sample_weights=weights)
    shared = gnopt.laplace(net, share(inputs), share(y), sample_weights=share(weights), comm=comm)
    assert (shared.noise, shared.prior_precision) == pytest.approx((alone.noise, alone.prior_precision))
    assert_close(shared.variance(X), alone.variance(X), 1e-4)
    assert shared.log_evidence() == pytest.approx(alone.log_evidence(), abs=1e-3)
    assert len(set(comm.allgather(shared.sample().tobytes()))) == 1

# A sample of rows, which stands for K and then preconditions the exact solves of the check.
base.SMALL = 0
sample_size.FEWEST_ROWS = 40
net = mlp(2, 12, 3, activation=nn.Tanh)
inputs = rng.standard_normal((100, 2))
labels = rng.integers(3, size=100)
alone = gnopt.laplace(net, inputs, labels, "cross_entropy", approximation="sampled")
shared = gnopt.laplace(net, share(inputs), share(labels), "cross_entropy", approximation="sampled", comm=comm)
assert_close(shared.variance(X), alone.variance(X), 1e-3)
assert 0 < shared.check(X) == pytest.approx(alone.check(X), abs=1e-3)
assert shared.tuned().prior_precision == pytest.approx(alone.tuned().prior_precision, rel=1e-3)
assert_close(shared.tuned().probabilities(X), alone.tuned().probabilities(X), 1e-3)

with pytest.raises(gnopt.InputError, match="divided between"):
    pickle.dumps(shared)

# In float32, with bases from a sketch of the rows.
net = mlp(2, 90, 10, activation=nn.Tanh, dtype=np.float32)
points = rng.standard_normal((700, 2))
labels = rng.integers(10, size=700)
for form in ("kronecker", "diagonal"):
    alone = gnopt.laplace(net, points, labels, "cross_entropy", approximation=form)
    shared = gnopt.laplace(net, share(points), share(labels), "cross_entropy", approximation=form, comm=comm)
    assert_close(shared.covariance(X), alone.covariance(X), 1e-4)
    assert len(set(comm.allgather(shared.variance(X).tobytes()))) == 1

run = gnopt.train(
    mlp(2, 3, 1, activation=nn.Tanh), share(5000 + X), share(X[:, 0]), max_iterations=5, comm=comm
)
assert "saturated" in run.message

# Every rank passes the whole table.
table = {"x": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down"), "y": X.sum(axis=1)}
options = {"hidden": [], "weight_decay": 0.01, "max_iterations": 3}
alone = gnopt.train_table(table, "y", **options).predict(table)
shared = gnopt.train_table(table, "y", comm=comm, **options).predict(table)
assert_close(shared["y"], alone["y"], 1e-6)
assert_close(shared["y_sd"], alone["y_sd"], 1e-3)
