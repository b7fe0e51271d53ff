"""The noise and the prior that ``laplace`` estimates, and the intervals that follow from them."""

import itertools

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.oracles import assert_close, dense_gauss_newton, dense_jacobian, mlp

NOISES = [1e-3, 1.0, 1e3]


def simulate(kind, noise, signal, weight_decay, seed, steps=30):
    """Return a network trained on 150 samples, those samples, and 1,000 new ones."""
    rng = np.random.default_rng(seed)
    if kind == "linear":
        X = rng.standard_normal((1150, 5))
        truth = X @ rng.standard_normal(5)
        net = nn.Sequential(nn.Dense(5, 1), seed=seed)
    else:
        X = rng.uniform(-1, 1, (1150, 2))
        truth = np.sin(2 * X[:, 0]) + X[:, 1] / 2
        activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[kind]
        net = nn.Sequential(nn.Dense(2, 8), activation(), nn.Dense(8, 1), seed=seed)
    y = (signal * truth + noise * rng.standard_normal(len(X)))[:, None]
    net = gnopt.train(net, X[:150], y[:150], weight_decay=weight_decay, max_iterations=steps).network
    return net, X[:150], y[:150], X[150:], y[150:]


def coverage(net, X, y, X_new, y_new, **options):
    post = gnopt.laplace(net, X, y, **options)
    return np.mean(abs(y_new - net(X_new)) < 1.96 * np.sqrt(post.variance(X_new) + post.noise**2))


@pytest.mark.parametrize("kind", ["linear", "tanh"])
@pytest.mark.parametrize("noise", NOISES)
def test_intervals_cover_new_targets(noise, kind):
    cases = enumerate(itertools.product([1, 5 * noise], [0, 1e-4]))
    shares = [coverage(*simulate(kind, noise, signal, decay, seed)) for seed, (signal, decay) in cases]
    assert 0.92 <= np.mean(shares) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("weight_decay", [0, 1e-4])
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("kind", ["linear", "tanh", "relu"])
def test_intervals_cover_in_every_setting(kind, noise, is_scaled, weight_decay):
    signal = 5 * noise if is_scaled else 1
    share = np.mean([coverage(*simulate(kind, noise, signal, weight_decay, seed, 200)) for seed in range(20)])
    print(f"covered {share:.3f}")
    assert 0.92 <= share <= 0.98


@pytest.mark.parametrize("approximation", ["full", "diagonal", "kronecker"])
@pytest.mark.parametrize("noise", NOISES)
def test_a_linear_fit_has_the_classical_estimate(noise, approximation, rng):
    X = rng.standard_normal((25, 4)) @ rng.standard_normal((4, 4))
    y = noise * (300 * X @ rng.standard_normal((4, 2)) + rng.standard_normal((25, 2)))
    squares = np.linalg.lstsq(np.c_[X, np.ones(25)], y)[1].sum()
    net = gnopt.train(mlp(4, 2), X, y).network
    post = gnopt.laplace(net, X, y, approximation=approximation)
    assert post.noise == pytest.approx(np.sqrt(squares / (50 - 10)), rel=1e-3)

    given = gnopt.laplace(net, X, y, prior_precision=7)
    assert (given.prior_precision, given.noise) == (7, pytest.approx(post.noise))


def test_the_variance_is_that_of_the_estimates_and_they_are_saved(tmp_path):
    net, X, y, X_new, _ = simulate("tanh", 30, 150, 1e-4, 0)
    post = gnopt.laplace(net, X, y)
    precision = dense_gauss_newton(net, X, reduction="sum") / post.noise**2 + post.prior_precision * np.eye(
        33
    )
    J = dense_jacobian(net, X_new[:5])
    post.save(tmp_path / "posterior")
    loaded = gnopt.load_posterior(tmp_path / "posterior")
    assert (loaded.noise, loaded.prior_precision) == (post.noise, post.prior_precision)
    assert_close(loaded.covariance(X_new[:5]), J @ np.linalg.inv(precision) @ J.mT, 1e-6)


def test_with_a_given_noise_the_prior_is_1_unless_the_scale_rules_it_out():
    net, X, y, *_ = simulate("linear", 0.1, 1, 0, 0)
    assert gnopt.laplace(net, X, y, noise=0.1).prior_precision == 1
    features = np.c_[X, np.ones(150)]
    leverages = np.sum(np.linalg.qr(features)[0] ** 2, axis=1, keepdims=True)
    for scale in (1e-4, 1e4):
        post = gnopt.laplace(net.with_parameters(scale * net.parameters), X, scale * y, noise=0.1 * scale)
        assert_close(post.variance(X), (0.1 * scale) ** 2 * leverages, 1e-3)


def test_weights_count_as_repeats(rng):
    net, X, y, *_ = simulate("tanh", 0.1, 1, 1e-4, 0)
    counts = rng.integers(0, 4, len(X))
    weighted = gnopt.laplace(net, X, y, sample_weights=counts)
    repeated = gnopt.laplace(net, X.repeat(counts, axis=0), y.repeat(counts, axis=0))
    assert weighted.noise == pytest.approx(repeated.noise)
    assert_close(weighted.variance(X), repeated.variance(X), 1e-6)
    assert gnopt.laplace(net, X, y, sample_weights=np.full(150, 1 / 150)).noise == pytest.approx(0.1, rel=0.2)


def test_a_network_that_interpolates_still_has_noise(rng):
    X = rng.uniform(-1, 1, (1040, 2))
    y = np.sin(2 * X[:, :1]) + rng.normal(0, 0.1, (1040, 1))
    run = gnopt.train(mlp(2, 30, 1, activation=nn.Tanh), X[:40], y[:40])
    assert run.loss < 1e-12
    assert 0.03 < gnopt.laplace(run.network, X[:40], y[:40]).noise < 0.3
    assert coverage(run.network, X[:40], y[:40], X[40:], y[40:]) > 0.9


def test_exact_targets_leave_the_unseen_direction_uncertain():
    X = np.outer(np.arange(1.0, 9), [1, 1])
    net = nn.Sequential(nn.Dense(2, 1, bias=False)).with_parameters([1, 1])
    post = gnopt.laplace(net, X, net(X))
    seen, unseen = post.variance([[1, 1], [1, -1]])
    assert max(post.noise**2, seen) < 1e-15
    assert unseen > 1e-3


@pytest.mark.parametrize("approximation", ["full", "diagonal"])
def test_probes_agree_with_the_whole_spectrum(approximation, monkeypatch):
    net, X, y, *_ = simulate("tanh", 0.3, 1, 0, 0)
    whole = gnopt.laplace(net, X, y)
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
    probed = gnopt.laplace(net, X, y, approximation=approximation)
    assert probed.noise == pytest.approx(whole.noise, rel=0.03)
    assert probed.prior_precision == pytest.approx(whole.prior_precision, rel=0.2)


def test_more_than_2048_parameters(rng):
    X = rng.uniform(-1, 1, (300, 1))
    y = np.sin(3 * X) + rng.normal(0, 0.01, X.shape)
    net = nn.Sequential(nn.Dense(1, 700), nn.Tanh(), nn.Dense(700, 1))
    net = gnopt.train(net, X[:100], y[:100], weight_decay=1e-7, max_iterations=30).network
    assert gnopt.laplace(net, X[:100], y[:100]).noise == pytest.approx(0.01, rel=0.25)
    assert 0.9 < coverage(net, X[:100], y[:100], X[100:], y[100:]) < 0.99


@pytest.mark.parametrize(("small", "hidden"), [(2048, 3), (0, 3), (25, 20)])
def test_a_device_gives_the_hosts_estimates(xp, small, hidden, rng, monkeypatch):
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", small)
    net = mlp(2, hidden, 1, activation=nn.Tanh)
    X = rng.standard_normal((20, 2))
    y = net(X) + rng.normal(0, 0.01, (20, 1))
    host = gnopt.laplace(net, X, y)
    device = gnopt.laplace(net, xp.asarray(X), xp.asarray(y))
    assert device.noise == pytest.approx(host.noise, rel=1e-3)
    assert_close(device.variance(xp.asarray(X)).get(), host.variance(X), 1e-2)
    assert device.log_evidence() == pytest.approx(host.log_evidence(), rel=1e-2)
