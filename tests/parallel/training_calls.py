"""Run by test_training_calls.py under mpiexec. It records the MPI methods that the steps of training call."""

import sys
from collections import Counter
from itertools import pairwise

import numpy as np
from mpi4py import MPI

import gnopt
from gnopt import nn
from gnopt.optimize.eigenbasis.blocks import Block
from gnopt.optimize.eigenbasis.descent import Descent
from gnopt.problems.training import pauses
from tests.oracles import assert_close, mlp
from tests.parallel.recorder import Recorder, gathers

world = MPI.COMM_WORLD
comm = Recorder(world)
own = np.array_split(np.arange(48), world.size)[world.rank]
rng = np.random.default_rng(0)
X = rng.standard_normal((48, 4))
y = np.sin(X[:, :2])


def assert_no_gather(names):
    assert names
    assert not gathers(names), names


def calls_between_callbacks(model, **options):
    """The calls of each epoch or iteration."""
    marks = []
    gnopt.train(
        model,
        X[own],
        y[own],
        weight_decay=1e-3,
        validation=(X[own], y[own]),
        callback=lambda *_: marks.append(len(comm.names)),
        interrupt=lambda: False,
        comm=comm,
        **options,
    )
    return [comm.names[start:stop] for start, stop in pairwise(marks)]


def check_steps(model):
    # With no time between polls, each step has one. So six more steps add 6 × (their calls + 1).
    pauses.POLL_SECONDS = 1e-12
    long_epoch = calls_between_callbacks(model, epochs=3, batch_size=4)[1]
    short_epoch = calls_between_callbacks(model, epochs=3, batch_size=8)[1]
    assert_no_gather(long_epoch)
    assert Counter(long_epoch) - Counter(short_epoch) == {"Allreduce": 6 * (3 + 1)}

    for batch_size in (None, 24):
        for iteration in calls_between_callbacks(model, max_iterations=2, method="cg", batch_size=batch_size):
            assert_no_gather(iteration)
    return len(short_epoch)


def check_products(model):
    objective = gnopt.gauss_newton(model, X[own], y=y[own], comm=comm).objective
    assert comm.calls_of(objective.value) == comm.calls_of(objective.gradient) == ["Allreduce"]
    hessian = gnopt.hessian(model, X[own], y[own], comm=comm)
    assert comm.calls_of(hessian.times, np.ones((hessian.shape[0], 2))) == ["Allreduce"]

    kernel = gnopt.tangent_kernel(model, X[own], comm=comm)
    vectors = np.cos(np.arange(2.0 * y.size)).reshape(-1, 2)
    assert comm.calls_of(kernel.times, vectors) == ["Allreduce"] * 2  # One for Jᵀ, and one for J.
    assert_close(kernel @ vectors, gnopt.tangent_kernel(model, X)[:, :] @ vectors)


def check_division_of_the_optimiser():
    """Each block has one owner, and the ranks' steps and saved state are those of one rank alone."""
    shapes = [(70, 80), (70,), (5, 70), (5,), (6, 5), (3,)]
    draws = np.random.default_rng(1)
    start = [draws.standard_normal(shape) for shape in shapes]
    gradients = [[draws.standard_normal(shape) for shape in shapes] for _ in range(14)]
    gradients[8][2][0, 0] = np.nan  # This step goes back to a restore point.

    def descended(ranks):
        parameters = [array.copy() for array in start]
        descent = Descent(parameters, 20, comm=ranks)
        for step_gradients in gradients:
            descent.step(step_gradients, 1.0)
        return dict(enumerate(parameters)) | descent.state()

    alone = descended(None)
    worked_on = set()
    find_direction = Block.find_direction
    Block.find_direction = lambda block, *rest: (
        worked_on.add(min(block.slots)) or find_direction(block, *rest)
    )
    divided = descended(comm)
    Block.find_direction = find_direction

    of_ranks = world.allgather(worked_on)
    assert all(of_ranks)
    assert sorted(first for firsts in of_ranks for first in firsts) == [0, 2, 4, 5]
    assert divided.keys() == alone.keys()
    for name, array in alone.items():
        np.testing.assert_allclose(divided[name], array, rtol=1e-9, atol=1e-12, err_msg=str(name))


def module(*widths):
    import torch

    torch.manual_seed(0)
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1]).double()


def network(*widths):
    return mlp(*widths, activation=nn.Tanh)


for build in {"networks": [network], "both": [network, module]}[sys.argv[1]]:
    assert check_steps(build(4, 3, 2)) == check_steps(build(4, 3, 3, 3, 2))
    check_products(build(4, 3, 2))
check_division_of_the_optimiser()
print("counted")
