"""Training, factorisation and least squares on the device take the host's steps."""

import numpy as np
import pytest
import scipy.sparse

import gnopt
from tests.contract.checks import assert_close, device_sparse, fetched
from tests.oracles import LOSSES, mlp, targets_for


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("options", [{}, {"batch_size": 20, "weight_decay": 1e-3, "method": "kronecker"}])
def test_training_with_a_checkpoint(loss, options, xp, rng, tmp_path):
    net, X, y = (
        mlp(5, 7, 3, activation=gnopt.nn.Tanh),
        rng.standard_normal((40, 5)),
        targets_for(loss, 40, 3, rng),
    )
    host = gnopt.train(net, X, y, loss, max_iterations=4, validation=(X[:9], y[:9]), **options)
    X, y = xp.asarray(X), xp.asarray(y)
    for limit in (2, 4):
        run = gnopt.train(
            net,
            X,
            y,
            loss,
            max_iterations=limit,
            validation=(X[:9], y[:9]),
            checkpoint=tmp_path / "run",
            **options,
        )
    assert run.loss == pytest.approx(host.loss, rel=1e-4)
    assert_close(run.network.parameters, host.network.parameters, 1e-3)
    assert_close(run.best_network.parameters, host.best_network.parameters, 1e-3)


def test_training_in_float32_converges(xp, rng):
    X = rng.standard_normal((40, 5))
    run = gnopt.train(mlp(5, 1, dtype=np.float32), xp.asarray(X), xp.asarray(X @ np.arange(5) + 2))
    assert run.success
    assert run.network.dtype == np.float32
    assert_close(run.network.parameters, [0, 1, 2, 3, 4, 2], 1e-4)


@pytest.mark.parametrize(("loss", "biases"), [("squared", True), ("logistic", False), ("poisson", False)])
def test_factorization(loss, biases, xp, rng):
    ratings, cells = scipy.sparse.random_array((14, 11), density=0.6, rng=rng), (np.arange(11), np.arange(11))
    options = {
        "biases": biases,
        "regularization": 0.1,
        "max_iterations": 3,
        "weights": 1 + rng.random((14, 11)),
    }
    host, low = (
        gnopt.factorize(given, 2, loss, **options) for given in (ratings, device_sparse(ratings, "coo"))
    )
    assert low.loss == pytest.approx(host.loss, rel=1e-6)
    assert_close(low.predict(*map(xp.asarray, cells)), host.predict(*cells), 1e-5)
    assert_close(abs(low.matrix[:9, :]), abs(host.matrix[:9, :]), 1e-5)


def test_a_dense_matrix_with_gaps_chooses_its_own_penalty(xp, rng):
    whole = np.outer(1 + rng.random(12), 1 + rng.random(10))
    low = gnopt.factorize(xp.asarray(np.where(rng.random(whole.shape) < 0.2, np.nan, whole)), 1)
    np.testing.assert_allclose(fetched(low.U @ low.V.T), whole, rtol=1e-4)
    assert not fetched(low.row_offsets).any()


@pytest.mark.parametrize("approximation", ["full", "kronecker"])
def test_a_posterior_and_influence(approximation, xp, rng, tmp_path):
    net, X, y, weights = (
        mlp(5, 7, 3).only(2, "0.weight"),
        rng.random((30, 5)),
        rng.integers(3, size=30),
        rng.random(30),
    )

    def results(X, y, device):
        post = gnopt.laplace(
            net, X, y, "cross_entropy", approximation=approximation, sample_weights=weights
        ).tuned()
        post.save(tmp_path / "posterior")
        post = gnopt.load_posterior(tmp_path / "posterior", device=device)
        effects = gnopt.influence(net, X, y, X[:2], y[:2], loss="cross_entropy", damping=0.1)
        return post.log_evidence(), post.sample(2), post.variance(X[:4]), post.probabilities(X[:4]), effects

    (evidence, draws, *found), host = results(xp.asarray(X), xp.asarray(y), "cuda"), results(X, y, "cpu")
    assert evidence == pytest.approx(host[0])
    assert fetched(draws).shape == host[1].shape
    for own, expected in zip(found, host[2:], strict=True):
        assert_close(own, expected, 1e-7)


def test_a_sampled_posterior(xp, rng, monkeypatch):
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.sample_size.FEWEST_ROWS", 40)
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
    net = mlp(2, 12, 3)
    X = rng.standard_normal((100, 2))
    y = rng.integers(3, size=100)

    def results(X, y):
        post = gnopt.laplace(net, X, y, "cross_entropy", approximation="sampled").tuned()
        return post.check(X[:4]), post.variance(X[:4])

    error, variances = results(xp.asarray(X), xp.asarray(y))
    host_error, host_variances = results(X, y)
    assert 0 < error == pytest.approx(host_error, abs=1e-3)
    assert_close(variances, host_variances, 1e-3)


@pytest.mark.parametrize("form", ["kronecker", "diagonal", "full"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_convolutional_posterior(form, dtype, xp, rng, monkeypatch):
    monkeypatch.setattr("gnopt.curvature.jacobian._LEAST_SKETCH_SAVING", 0)
    monkeypatch.setattr("gnopt.solvers.kronecker._FEWEST_SKETCHED_ROWS", 1)
    nn = gnopt.nn
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Dense(18, 3))
    net = net.with_parameters(net.parameters.astype(dtype))
    X = rng.standard_normal((30, 1, 5, 5))
    y = rng.integers(3, size=30)
    host = gnopt.laplace(net, X, y, "cross_entropy", approximation=form)
    post = gnopt.laplace(net, xp.asarray(X), xp.asarray(y), "cross_entropy", approximation=form)
    assert_close(post.covariance(xp.asarray(X[:4])), host.covariance(X[:4]), 1e-4)
    assert_close(post.probabilities(xp.asarray(X[:4])), host.probabilities(X[:4]), 1e-4)
