import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from scipy.stats import multivariate_normal

import gnopt
from gnopt import nn
from tests.oracles import (
    LOSSES,
    assert_close,
    complex_step,
    dense_gauss_newton,
    dense_jacobian,
    mean_loss,
    mlp,
    targets_for,
    toy,
)

NET = mlp(4, 6, 3, activation=nn.Tanh)
X, NEW = np.split(np.random.default_rng(0).standard_normal((34, 4)), [30])


@pytest.fixture(params=["factorised", "iterative"])
def route(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
        monkeypatch.setattr("gnopt.solvers.logdet.SMALL", 0)
        monkeypatch.setattr("gnopt.solvers.auto._exact_candidates", lambda *_: [])
    return request.param


def dense_covariances(precision):
    J = dense_jacobian(NET, NEW)
    return J @ np.linalg.inv(precision) @ J.mT


def test_bayesian_linear_regression(rng):
    y, alpha, noise = rng.standard_normal(30), 2.5, 0.3
    features, new = (np.c_[x, np.ones(len(x))] for x in (X, NEW))
    covariance = np.linalg.inv(features.T @ features / noise**2 + alpha * np.eye(5))
    net = nn.Sequential(nn.Dense(4, 1)).with_parameters(covariance @ features.T @ y / noise**2)
    post = gnopt.laplace(net, X, y, prior_precision=alpha, noise=noise)
    assert_close(post.variance(NEW), (new @ covariance * new).sum(axis=1, keepdims=True))
    marginal = multivariate_normal(cov=features @ features.T / alpha + noise**2 * np.eye(30))
    assert (post.log_evidence(), post.log_evidence().error) == (
        pytest.approx(marginal.logpdf(y), rel=1e-12),
        0,
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_a_network_against_dense_formulas(loss, route, rng):
    y, K, theta = targets_for(loss, 30, 3, rng), dense_gauss_newton(NET, X, loss, "sum"), NET.parameters
    post, expected = (
        gnopt.laplace(NET, X, y, loss, prior_precision=0.01, noise=1),
        dense_covariances(K + 0.01 * np.eye(51)),
    )
    for rtol in (1e-2, 1e-9):
        np.testing.assert_allclose(post.variance(NEW, rtol=rtol), expected.diagonal(0, 1, 2), rtol=rtol)
    assert_close(post.covariance(NEW), expected, 1e-4)

    def evidence(alpha):
        likelihood = -30 * mean_loss(NET, theta, X, y, loss) - (loss == "squared") * 45 * np.log(2 * np.pi)
        return likelihood - alpha * theta @ theta / 2 - np.linalg.slogdet(K / alpha + np.eye(51))[1] / 2

    found = post.log_evidence()
    assert found.value == pytest.approx(evidence(0.01), abs=4 * found.error + 1e-8)
    best = -minimize_scalar(lambda t: -evidence(np.exp(t))).fun
    assert evidence(post.tuned().prior_precision) == pytest.approx(
        best, abs=1e-8 if route == "factorised" else 0.2
    )


@pytest.mark.parametrize("approximation", ["full", "diagonal", "kronecker"])
def test_samples_have_the_variances(approximation, route, rng):
    post = gnopt.laplace(
        NET, X, rng.random((30, 3)), noise=0.5, prior_precision=3, approximation=approximation
    )
    moves = dense_jacobian(NET, NEW) @ (post.sample(4000) - NET.parameters).T
    np.testing.assert_allclose((moves**2).mean(axis=2), post.variance(NEW), rtol=0.1)
    assert post.tuned().log_evidence() > post.log_evidence() - 4 * post.log_evidence().error
    if approximation == "diagonal":
        diagonal = dense_gauss_newton(NET, X, reduction="sum").diagonal() * 4 + 3
        assert_close(post.covariance(NEW), dense_covariances(np.diag(diagonal)))


@pytest.mark.parametrize("loss", LOSSES[1:])
def test_probabilities(loss, rng):
    post = gnopt.laplace(NET, X, targets_for(loss, 30, 3, rng), loss)
    covariances = dense_covariances(dense_gauss_newton(NET, X, loss, "sum") + np.eye(51))
    logits = np.array(
        [rng.multivariate_normal(f, C, 200_000) for f, C in zip(NET(NEW), covariances, strict=True)]
    )
    expected = softmax(logits, axis=2) if loss == "cross_entropy" else expit(logits)
    np.testing.assert_allclose(post.probabilities(NEW), expected.mean(axis=1), atol=3e-3)


def test_save_and_load(tmp_path, rng):
    net, x = toy()
    gnopt.laplace(net, x, [1, 2, 3], noise=1).save(path := tmp_path / "posterior")
    assert_close(gnopt.load_posterior(path).variance([[2]]), [[4 / 15]])
    post = gnopt.laplace(
        NET.only(2), X, rng.random((30, 3)), noise=0.2, sample_weights=rng.random(30)
    ).tuned()
    post.save(path)
    assert gnopt.load_posterior(path).log_evidence() == pytest.approx(post.log_evidence(), rel=1e-12)
    assert_close(gnopt.load_posterior(path).variance(NEW), post.variance(NEW))
    with pytest.raises(gnopt.InputError, match="not a checkpoint"):
        gnopt.train(net, x, [1, 2, 3], checkpoint=path)
    path.write_bytes(path.read_bytes().replace(X[3, :1].tobytes(), bytes(8)))
    with pytest.raises(gnopt.FormatError, match="altered"):
        gnopt.load_posterior(path)
    nn.save(net, path)
    with pytest.raises(gnopt.FormatError, match="no posterior"):
        gnopt.load_posterior(path)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: gnopt.laplace(NET, X, X[:, :3], prior_precision=0), "prior_precision must be"),
        (lambda: gnopt.laplace(NET, X, [0] * 30, "cross_entropy", noise=2), "noise belongs"),
        (lambda: gnopt.laplace(NET, X, X), r"y has shape \(30, 4\)"),
        (lambda: gnopt.laplace(NET, X, X[:, :3]).probabilities(NEW), "no class probabilities"),
        (lambda: gnopt.laplace(NET, X, X[:, :3]).variance(NEW[:, :3]), "test data.*4 features"),
        (lambda: gnopt.laplace(toy(0.0)[0], toy()[1], [1, 2, 3]).tuned(), "no maximum"),
        (lambda: gnopt.influence(NET, X, X[:, :3], NEW, NEW, damping=1), "test data: y has shape"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises(gnopt.InputError, match=message):
        use()


@pytest.mark.parametrize("loss", LOSSES)
def test_influence_on_a_linear_model_is_that_of_refitting(loss, rng):
    y, y_new, weights = targets_for(loss, 30, 3, rng), targets_for(loss, 4, 3, rng), 0.5 + rng.random(30)

    def fitted(weights):
        return gnopt.train(mlp(4, 3), X, y, loss, weight_decay=0.1, sample_weights=weights, tol=1e-13).network

    net, options = fitted(weights), {"loss": loss, "damping": 0.1, "sample_weights": weights}
    on_loss, on_outputs = (gnopt.influence(net, X, y, NEW, targets, **options) for targets in (y_new, None))
    for i in (0, 17):
        up, down = (fitted(weights + step * np.eye(30)[i]) for step in (1e-3, -1e-3))
        assert_close(on_outputs[i], (up(NEW) - down(NEW)) / 2e-3, 1e-5)
        change = mean_loss(net, up.parameters, NEW, y_new, loss) - mean_loss(
            net, down.parameters, NEW, y_new, loss
        )
        assert on_loss[i] == pytest.approx(change / 2e-3, rel=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_influence_on_a_network_against_dense_formulas(loss, rng):
    y, inverse = (
        targets_for(loss, 30, 3, rng),
        np.linalg.inv(dense_gauss_newton(NET, X, loss) + 0.1 * np.eye(51)),
    )
    each = np.array(
        [
            complex_step(lambda p, i=i: mean_loss(NET, p, X[[i]], y[[i]], loss), NET.parameters)
            for i in range(30)
        ]
    )
    found = gnopt.influence(NET, X, y, NEW, loss=loss, damping=0.1)
    assert_close(found, -np.einsum("ip,pq,noq->ino", each, inverse, dense_jacobian(NET, NEW)) / 30)
