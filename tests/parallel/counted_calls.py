"""Run by test_calls.py under mpiexec. It records the MPI methods that each iteration of a solve calls."""

import math
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from experiments import cost_model
from gnopt.solvers import block_cg, mixed_precision
from gnopt.solvers.approximation import Settings
from gnopt.solvers.methods import METHODS
from gnopt.solvers.refinement import Refinement
from tests.oracles import mlp
from tests.parallel.recorder import Recorder, gathers

MOST_CALLS = 8
ITERATIONS = 5

world = MPI.COMM_WORLD
comm = Recorder(world)
rng = np.random.default_rng(0)
net = mlp(12, 14, 3, activation=gnopt.nn.Tanh)
X = rng.standard_normal((64, 12))
own_X = X[world.rank :: world.size]
K = gnopt.gauss_newton(net, own_X, comm=comm)
p = K.shape[0]
b = rng.standard_normal((p, 8))
block_cg.pays = lambda M, columns: columns > 1

# The preconditioners are of other weights, since an exact one would leave no iterations to count.
other_K = K.with_parameters(net.parameters + 0.1 * rng.standard_normal(p))


def calls_of_iterations(K, b, count=ITERATIONS, **options):
    """Return the calls from each iteration's end to the next one's."""
    marks = []
    steps = Refinement._steps

    def marked_steps(*arguments):
        for step in steps(*arguments):
            marks.append(len(comm.names))
            yield step

    with mock.patch.object(Refinement, "_steps", marked_steps), suppress(gnopt.ConvergenceError):
        gnopt.solve(K, b, rtol=1e-12, max_iterations=count, **options)
    assert len(marks) == count
    iterations = [comm.names[start:stop] for start, stop in pairwise(marks)]
    assert not [names for names in iterations if gathers(names)]
    return [len(names) for names in iterations]


def check_methods():
    for method in METHODS:
        P = gnopt.approximate(other_K, damping=0.1, method=method, rank=8)
        counts = calls_of_iterations(K, b[:, 0], damping=0.1, preconditioner=P)
        block_counts = calls_of_iterations(K, b, damping=0.1, preconditioner=P)
        if method == "hierarchical":
            assert max(counts + block_counts) <= MOST_CALLS + 2 * math.log2(world.size)
            continue
        assert max(counts + block_counts) <= MOST_CALLS, method
        assert set(counts) == {cost_model.iteration_messages(method, p, 8).calls}, (method, counts)
        if P.built_by.is_exact:  # It never needs a block.
            assert block_counts == counts
        else:
            assert set(block_counts) == {cost_model.block_iteration_calls(method)}, (method, block_counts)


def check_a_refined_preconditioner():
    """So small a shift takes a step of refinement in each application."""
    with mock.patch("gnopt.solvers.woodbury._HARMLESS_ERROR", 0):
        counts = calls_of_iterations(K, b[:, 0], damping=0.1, method="sampled", rank=40)
        block_counts = calls_of_iterations(K, b, damping=0.1, method="sampled", rank=40)
    assert set(counts) == {cost_model.iteration_messages("sampled", p, 40, is_refined=True).calls}
    assert set(block_counts) == {cost_model.block_iteration_calls("sampled", is_refined=True)}
    assert max(counts + block_counts) <= MOST_CALLS


def check_float32():
    """Now and then the true residual replaces the recurrence's, which takes about another iteration."""
    with mock.patch.object(mixed_precision, "_LEAST_HOST_WORK", 0):
        counts = calls_of_iterations(K, b[:, 0], 30, damping=1e-3, method="sampled", rank=40)
    assert min(counts) < max(counts) <= 2 * min(counts) <= MOST_CALLS


def check_the_set_up():
    """Low panels give a small sample several of them, as a large one has."""
    network = cost_model.Network.of(12, 14, 3)
    many_samples = np.random.default_rng(world.rank).standard_normal((400 // world.size, 12))
    K = gnopt.gauss_newton(net, many_samples, comm=comm)
    bytes_before = K.comm.traffic.array_bytes
    with mock.patch("gnopt.solvers.bands._PANEL_HEIGHT", 128):
        calls = comm.calls_of(METHODS["sampled"].build, K, 1e-3, Settings(rank=512))
    predicted = cost_model.sample_messages(network.row_numbers, 512, world.size, panel_rows=128)
    assert len(calls) == pytest.approx(predicted.calls, rel=0.15)
    assert K.comm.traffic.array_bytes - bytes_before == pytest.approx(8 * predicted.numbers, rel=0.15)


def check_a_store():
    folder = Path(sys.argv[1], "store")
    gnopt.write_jacobian(K, folder)
    stored = gnopt.open_jacobian(folder, comm=comm)
    assert max(calls_of_iterations(stored, b[:, 0], damping=0.1, method="sampled", rank=8)) <= MOST_CALLS


check_methods()
check_a_refined_preconditioner()
check_float32()
check_the_set_up()
check_a_store()
print("counted")
