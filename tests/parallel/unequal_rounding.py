"""Run by test_ranks.py under mpiexec. The ranks round differently, as on unlike processors, yet agree."""

import pickle
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from gnopt import nn
from gnopt.problems.uncertainty.inverse import base, sample_size
from gnopt.solvers import block_cg, cg
from gnopt.solvers.kronecker import RotatedDiagonal
from gnopt.solvers.singular import Singular
from tests.oracles import mlp

comm = MPI.COMM_WORLD
skew = 1 + 1e-14 * comm.rank


def skewed(function):
    return lambda *arguments, **options: function(*arguments, **options) * skew


def skewed_eigh(matrix, eigh=np.linalg.eigh):
    values, vectors = eigh(matrix)
    return values * skew, vectors * skew


def combined_in_own_order(vectors, coefficients):
    order = np.roll(np.arange(len(coefficients)), comm.rank)
    return vectors[:, order] @ coefficients[order]


def assert_same(*results):
    for number, result in enumerate(results):
        assert len(set(comm.allgather(pickle.dumps(result)))) == 1, number


np.linalg.eigh = skewed_eigh
np.linalg.norm = skewed(np.linalg.norm)
cg.dots = block_cg.dots = skewed(cg.dots)
block_cg._combined = combined_in_own_order
for kind in (RotatedDiagonal, Singular):
    for name in ("apply", "apply_inverse", "draw", "logdet"):
        setattr(kind, name, skewed(getattr(kind, name)))

rng = np.random.default_rng(0)
net = mlp(3, 6, 1, activation=nn.Tanh)
X = rng.standard_normal((40, 3))
y = net(X) + rng.normal(0, 0.1, (40, 1))
b = rng.standard_normal(net.parameters.size)
own = slice(comm.rank, None, comm.size)

K = gnopt.gauss_newton(net, X[own], comm=comm)
assert_same(K.diagonal(), K.gradient(y[own]), K.loss(y[own]), gnopt.eigenpairs(K, 2))
for method in ("kronecker", "diagonal", "direct", "sampled", "low_rank", "hierarchical"):
    P = gnopt.approximate(K, damping=0.1, method=method, rank=8)
    assert_same(P @ b, P.solve(b), P.sample(2, inverse=True), P.rounding_error(), P.effective_dimension())
    assert_same(gnopt.logdet(K, damping=0.1, preconditioner=P))
with pytest.raises(gnopt.InputError, match="different settings"):
    P.sample(seed=comm.rank)

# A difference between the ranks' blocks of directions would grow with each iteration.
deep = mlp(4, 20, 10, 2, activation=nn.Tanh)
many_X = rng.standard_normal((200, 4))
B = rng.standard_normal((deep.parameters.size, 10))
divided = gnopt.gauss_newton(deep, many_X[own], comm=comm)
with mock.patch.object(block_cg, "pays", return_value=True):
    for method, damping in [("cg", 1e-5), ("kronecker", 1e-4), ("sampled", 1e-6)]:
        options = {"damping": damping, "method": method, "rank": 100}
        alone = comm.bcast(gnopt.solve(gnopt.gauss_newton(deep, many_X), B, **options).iterations)
        solution = gnopt.solve(divided, B, max_iterations=int(1.3 * alone), **options)
        assert_same(solution.x, solution.history)

run = gnopt.train(net, X[own], y[own], method="kronecker", weight_decay=1e-3, max_iterations=4, comm=comm)
assert_same(run.loss, run.network.parameters)

sample_size.FEWEST_ROWS = 20
for base.SMALL, form in [(2048, "full"), (0, "full"), (0, "sampled"), (0, "kronecker")]:
    post = gnopt.laplace(net, X[own], y[own], approximation=form, comm=comm)
    assert_same(post.noise, post.variance(X[:3]), post.sample(), post.log_evidence())
    assert_same(post.tuned().prior_precision, post.check(X[:3]))
