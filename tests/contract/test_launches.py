"""How many launches and waits a GPU is asked for, as the stand-in counts them."""

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.oracles import mlp

LENET = nn.Sequential(
    *[nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
    *[nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()],
    *mlp(12, 5, 4, 3).layers,
)


def counted(cupy, function, *arguments, **options):
    """The launches and the waits of a call."""
    cupy.standin.launches = cupy.standin.waits = 0
    function(*arguments, **options)
    return np.array([cupy.standin.launches, cupy.standin.waits])


def test_the_stand_in_counts_what_cupy_hides(standin):
    x = standin.ones((4, 6))
    for call, launches, waits in [
        (lambda: x.T[1:].reshape(5, 2, 2), 0, 0),
        (lambda: x.T.reshape(-1), 1, 0),
        (lambda: standin.concatenate([x, x, x]), 3, 0),
        (lambda: x[np.arange(2)], 2, 0),
        (lambda: x @ x.T, 1, 0),
        (lambda: x[:, :4] @ x, 2, 0),
        (lambda: float(x.sum()), 2, 1),
    ]:
        assert list(counted(standin, call)) == [launches, waits]


@pytest.mark.parametrize(
    ("net", "shape", "most"),
    [(mlp(6, 5, 4, 3), (2000, 6), 18), (LENET, (20, 1, 8, 8), 46)],
    ids=["wide", "LeNet"],
)
def test_a_product_launches_fewer_kernels_than_pytorch(net, shape, most, standin, rng):
    """With kept graphs, PyTorch launches 34 for the first, and has 50 operations for the second."""
    K = gnopt.gauss_newton(net, standin.asarray(rng.random(shape)), "cross_entropy")
    v = K @ standin.ones(K.shape[0])
    launches, waits = counted(standin, K.__matmul__, v)
    assert 10 < launches <= most
    assert waits == 2  # To see that v is finite, and that the result is.


@pytest.fixture
def problem(standin, rng):
    """A classifier of three layers, and a right-hand side."""
    net, X = mlp(20, 12, 8, 4), rng.standard_normal((1100, 20))
    K = gnopt.gauss_newton(net, standin.asarray(X), "cross_entropy")
    return K, standin.asarray(rng.standard_normal(K.shape[0]))


def test_a_solve_launches_a_third_of_what_the_first_release_did(problem, standin):
    """With the set-up, commit afea9b8 takes 5,288 launches and 205 waits on this stand-in."""
    launches, waits = counted(standin, gnopt.solve, *problem, damping=1e-3, method="sampled", rank=400)
    assert launches <= 5288 / 3
    assert waits <= 205 / 3


def test_the_host_waits_only_after_every_fourth_iteration(problem, standin):
    P = gnopt.approximate(problem[0], damping=1e-3, method="sampled", rank=30)

    def cut_short(iterations):
        with pytest.raises(gnopt.ConvergenceError, match=f"after {iterations} iterations"):
            gnopt.solve(*problem, damping=1e-3, rtol=1e-12, preconditioner=P, max_iterations=iterations)

    cut_short(1)  # K makes what it keeps.
    launches, waits = counted(standin, cut_short, 41) - counted(standin, cut_short, 21)
    assert launches <= 20 * 27
    assert waits == 5


def test_the_nodes_of_a_level_share_their_launches(standin, rng):
    K = gnopt.gauss_newton(mlp(40, 32, 1), standin.asarray(rng.random((60, 40))))
    P, state = gnopt.approximate(K, damping=1e-3, rank=8), standin.standin
    state.launches = 0
    P.solve(standin.ones(K.shape[0]))
    assert state.launches < 60 * len(P.ranks) < 4 * sum(map(len, P.ranks))
    state.launches = 0
    K.jacobian.gram_entries([(np.arange(k, k + 5), np.arange(7)) for k in range(200)])
    assert state.launches < 50
