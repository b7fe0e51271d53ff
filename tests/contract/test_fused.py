"""The fused kernels of a product and of conjugate gradients, against dense algebra and the host."""

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.solvers import cg
from tests.contract.checks import assert_close, fetched
from tests.nn.networks import NETWORKS
from tests.oracles import LOSSES, dense_gauss_newton, mlp

CHAINS = {
    "one layer": mlp(5, 3),
    "deep": mlp(5, 7, 6, 4, 3, activation=nn.Tanh),
    "no biases": mlp(5, 4, 3, bias=False),
    "many outputs": mlp(5, 4, 17),
    "a last activation": mlp(5, 4, 3, last=nn.Sigmoid),
    "no activation": nn.Sequential(nn.Dense(5, 2), nn.Dense(2, 3)),
}
TRUNKS = {
    "GELU": (mlp(5, 4, 4, 3, activation=nn.GELU), (5,)),
    "residual": (nn.Sequential(nn.Residual(nn.Dense(5, 5)), nn.Dense(5, 2), nn.ReLU(), nn.Dense(2, 3)), (5,)),
    "no chain": (nn.Sequential(nn.Dense(5, 5), nn.Residual(nn.Dense(5, 5))), (5,)),
    "tied": (NETWORKS["tied"], (5,)),
    "images": (nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), *mlp(8, 4, 3).layers), (1, 3, 3)),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", CHAINS)
def test_a_product_through_a_chain(name, loss, xp, rng):
    net, X = CHAINS[name], rng.standard_normal((300, 5))
    K = gnopt.gauss_newton(net, xp.asarray(X), loss)
    v = rng.standard_normal(K.shape[0])
    assert_close(K @ xp.asarray(v), dense_gauss_newton(net, X, loss) @ v)


@pytest.mark.parametrize("name", TRUNKS)
def test_a_product_through_what_comes_before_a_chain(name, xp, rng):
    net, shape = TRUNKS[name]
    X, weights = rng.standard_normal((5, *shape)), rng.random(5)
    on_host = gnopt.gauss_newton(net, X, sample_weights=weights)
    K = gnopt.gauss_newton(net, xp.asarray(X), sample_weights=weights)
    V = rng.standard_normal((K.shape[0], 2))
    assert_close(K @ xp.asarray(V)[:, 1], on_host @ V[:, 1])


@pytest.mark.parametrize("name", ["GELU", "images", "tied"])
def test_a_sample_of_rows_preconditions_one_vector(name, xp, rng):
    """With more rows than samples, some samples have several."""
    net, shape = TRUNKS[name]
    K = gnopt.gauss_newton(net, xp.asarray(rng.standard_normal((9, *shape))))
    P = gnopt.approximate(K, damping=0.1, method="sampled", rank=13)
    dense = fetched(P @ xp.eye(K.shape[0]))
    v = rng.standard_normal((K.shape[0], 1))
    assert_close(P.inverse_for_iterations(is_rough=False)(xp.asarray(v)), np.linalg.solve(dense, v))


def damped(A, xp):
    return cg.DampedMatrix(gnopt.from_jacobian(xp.asarray(A)), 0.1)


def test_each_step_is_the_hosts(xp, rng):
    """The columns end at different steps, and the vectors are long enough for two blocks."""
    A, b = rng.standard_normal((12, 2100)), rng.standard_normal((2100, 3))
    scales = rng.uniform(1, 1.001, (2100, 1))
    targets = np.array([5, np.inf, 1e-3])

    def run(xp):
        x = xp.zeros(b.shape)
        steps = cg.iterate(damped(A, xp), lambda r: r * xp.asarray(scales), x, xp.asarray(b), targets)
        return [np.r_[step.active, step.lengths, step.energies, step.norms] for step in steps][:5], x

    (found, x), (expected, _) = run(xp), run(np)
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=1e-6)
    residuals = b - A.T @ (A @ fetched(x)) - 0.1 * fetched(x)
    assert (np.linalg.norm(residuals, axis=0) <= targets).all()
    assert not fetched(x)[:, 1].any()


@pytest.mark.parametrize(("most_steps", "steps_taken"), [(100, 10), (7, 7)])
def test_unwatched_steps_stop_where_watched_ones_do(most_steps, steps_taken, xp):
    """Ten distinct eigenvalues take ten steps, of which the last comes without warning."""
    A, b = np.diag(np.arange(1.0, 11)), np.ones((10, 1))
    x, watched = xp.zeros((10, 1)), np.zeros((10, 1))
    target = np.array([1e-7])
    host_steps = cg.iterate(damped(A, np), np.copy, watched, b, target)
    runs = []
    for step in cg.iterate(damped(A, xp), xp.copy, x, xp.asarray(b), target, most_steps):
        for record in (*step.earlier, step):
            assert record.norms == pytest.approx(next(host_steps).norms, rel=1e-6, abs=1e-7)
        assert_close(x, watched, 1e-8)
        runs.append(1 + len(step.earlier))
        if sum(runs) >= most_steps:
            break
    assert sum(runs) == steps_taken
    assert max(runs) > 1


@pytest.mark.parametrize(
    ("diagonal", "message"), [([1.0, -2], "not positive semidefinite"), ([1.7e308, 1], "overflow")]
)
def test_an_iteration_refuses_what_the_hosts_does(diagonal, message, xp):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.solve(xp.asarray(np.diag(diagonal)), 1.9 * xp.ones(2), damping=0.1, method="cg")
