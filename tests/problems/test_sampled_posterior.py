import pickle

import numpy as np
import pytest
from scipy.optimize import minimize

import gnopt
from gnopt import nn
from gnopt.problems.uncertainty.check import spread_outputs
from gnopt.problems.uncertainty.inverse import base, iterative, row_sample, sample_size, sampled
from tests.oracles import assert_close, dense_gauss_newton, dense_jacobian, mlp

NET = mlp(20, 24, 4, activation=nn.Tanh)
NET = NET.with_parameters(3 * NET.parameters)  # It is sure of most samples, as a trained classifier is.
X, NEW = np.split(np.random.default_rng(0).standard_normal((540, 20)), [500])
LABELS = NET(X).argmax(axis=1)
K = dense_gauss_newton(NET, X, "cross_entropy", "sum")
J = dense_jacobian(NET, NEW)


def covariances(prior):
    return J @ np.linalg.inv(K + prior * np.eye(len(K))) @ J.mT


def variances(prior):
    return covariances(prior).diagonal(0, 1, 2)


def posterior(approximation="sampled", prior=10, **options):
    options |= {"approximation": approximation, "prior_precision": prior}
    return gnopt.laplace(NET, X, LABELS, "cross_entropy", **options)


@pytest.fixture
def few_rows(monkeypatch):
    """Small problems are sampled too."""
    monkeypatch.setattr(sample_size, "FEWEST_ROWS", 100)
    monkeypatch.setattr(row_sample, "_FIRST_PILOT", 50)


@pytest.fixture
def iterating(monkeypatch):
    """Exact variances take the route of a large network, and no other."""
    monkeypatch.setattr(base, "SMALL", 0)
    monkeypatch.setattr(iterative.IterativeInverse, "_iterated", None)
    monkeypatch.setattr(sample_size, "rows_for_solves", lambda *_: 600)
    monkeypatch.setattr("gnopt.solvers.mixed_precision._LEAST_HOST_WORK", 0)


def test_a_sample_is_sized_by_the_dimension_and_is_unbiased(few_rows):
    eigenvalues = np.linalg.eigvalsh(K)
    dimension = (eigenvalues / (eigenvalues + 10)).sum()
    errors = []
    for seed in range(4):
        post = posterior(seed=seed)
        errors.append(post.variance(NEW) / variances(10) - 1)
        assert 2 * dimension < post._inverse.sample.rank < 4 * dimension < 4 * len(X)
    assert np.median(np.abs(errors)) < 0.04
    assert abs(np.mean(errors)) < 0.015
    assert_close(post.covariance(NEW).diagonal(0, 1, 2), post.variance(NEW), 1e-4)
    assert_close(post.probabilities(NEW), posterior("full").probabilities(NEW), 0.03)


def test_draws_and_the_evidence_of_a_sample(few_rows):
    post = posterior()
    expected = post.variance(NEW[:3])
    moves = J[:3] @ (post.sample(2000) - NET.parameters).T
    np.testing.assert_allclose((moves**2).mean(axis=2), expected, rtol=0.15)
    evidence = post.log_evidence()
    assert evidence == pytest.approx(posterior("full").log_evidence(), abs=4 * evidence.error)


@pytest.mark.parametrize("samples", [30, 500], ids=["all rows", "all parameters"])
def test_it_is_exact_when_everything_fits(samples, monkeypatch):
    monkeypatch.setattr(sample_size, "SMALL", 0)
    post = gnopt.laplace(NET, X[:samples], LABELS[:samples], "cross_entropy", approximation="sampled")
    precision = dense_gauss_newton(NET, X[:samples], "cross_entropy", "sum") + np.eye(len(K))
    assert_close(post.covariance(NEW), J @ np.linalg.inv(precision) @ J.mT, 1e-9)
    assert post.check(NEW) == 0
    assert post.log_evidence().error == 0


def test_a_variance_that_cancels_is_not_left_to_float32(monkeypatch, rng):
    monkeypatch.setattr(sample_size, "exact_method", lambda *_: None)
    features = rng.standard_normal((300, 2))
    post = gnopt.laplace(
        mlp(2, 1), features, features[:, 0], noise=1, prior_precision=2e-4, approximation="sampled"
    )
    rows = np.c_[features, np.ones(300)]
    expected = (rows @ np.linalg.inv(rows.T @ rows + 2e-4 * np.eye(3)) * rows).sum(axis=1)
    np.testing.assert_allclose(post.variance(features)[:, 0], expected, rtol=1e-3)


@pytest.mark.parametrize("samples", [30, 300])
def test_one_large_feature_does_not_swamp_the_others_in_float32(samples, monkeypatch, rng):
    monkeypatch.setattr(sample_size, "exact_method", lambda *_: None)
    features, new = np.split(0.3 * rng.standard_normal((samples + 20, 40)), [samples])
    features[:, 0] *= 3000 / np.linalg.norm(features[:, 0])
    options = {"noise": 1, "prior_precision": 1, "approximation": "sampled"}
    post = gnopt.laplace(mlp(40, 1), features, features[:, 0], **options)
    A = np.c_[features, np.ones(samples)]
    rows = np.c_[new, np.ones(20)]
    expected = (rows @ np.linalg.inv(A.T @ A + np.eye(41)) * rows).sum(axis=1)
    np.testing.assert_allclose(post.variance(new)[:, 0], expected, rtol=1e-3)


@pytest.mark.parametrize("scale", [1e6, 1e8])
def test_a_prior_that_rounding_swamps_is_refused(scale, few_rows, rng):
    """Only the prior limits a weight whose feature is always zero, so nothing cancels in its variance."""
    features = np.zeros((200, 120))
    features[:, :3] = scale * rng.standard_normal((200, 3))
    options = {"noise": 1, "prior_precision": 1, "approximation": "sampled"}
    post = gnopt.laplace(mlp(120, 1), features, features[:, 0], **options)
    for _ in range(2):
        with pytest.raises(gnopt.ConvergenceError, match="scale the features"):
            post.variance(np.eye(120)[5:7])


def test_too_little_memory_is_reported(few_rows):
    with pytest.warns(RuntimeWarning, match="too few.*max_bytes"):
        error = posterior(prior=0.1, max_bytes=1e5).check(NEW)
    assert error > 0.5
    with pytest.raises(gnopt.BudgetError, match="max_bytes"):
        posterior(max_bytes=100).variance(NEW)


@pytest.mark.parametrize("approximation", ["sampled", "kronecker", "diagonal"])
def test_check_measures_the_error(approximation, few_rows):
    post = posterior(approximation)
    errors = abs(post.variance(NEW) / variances(10) - 1)
    whole = post.check(NEW, count=errors.size)
    assert (float(whole), whole.worst) == pytest.approx((np.median(errors), errors.max()), abs=2e-4)
    assert 0.5 < post.check(NEW) / whole < 2
    assert pickle.loads(pickle.dumps(whole)).worst == whole.worst


@pytest.mark.parametrize(("samples", "outputs"), [(1000, 10), (6, 10), (10, 10), (1, 99), (99, 1)])
def test_the_checked_outputs_are_distinct_and_spread(samples, outputs):
    chosen = spread_outputs(samples, outputs, 48, seed=0)
    assert len(set(chosen)) == 48
    assert len(set(chosen // outputs)) == min(samples, 48)
    assert len(set(chosen % outputs)) == min(outputs, 48)


@pytest.mark.parametrize("rtol", [1e-2, 1e-4, 1e-9])
def test_exact_variances_by_a_sample_meet_their_tolerance(rtol, iterating):
    twice = np.r_[NEW[:3], NEW[:3]]  # The block's directions are then dependent.
    expected = np.tile(covariances(10)[:3], (2, 1, 1))
    scales = expected.diagonal(0, 1, 2) ** 0.5
    errors = posterior("full").covariance(twice, rtol=rtol) - expected
    assert (abs(errors) <= rtol * scales[:, None] * scales[:, :, None]).all()


@pytest.mark.parametrize("largest_weight", [2, np.inf])
def test_a_sample_bounds_the_energy_of_any_residual(largest_weight, rng):
    matrix = gnopt.gauss_newton(NET, X, "cross_entropy", reduction="sum")
    sample = row_sample.row_sample(matrix, 10.0, 500, 500, 0, largest_weight)
    residuals = np.c_[rng.standard_normal((len(K), 5)), K @ rng.standard_normal((len(K), 5))]
    energies = (residuals * np.linalg.solve(K + 10 * np.eye(len(K)), residuals)).sum(axis=0)
    _, bounds = sample.solve_and_bound(residuals)
    assert (energies <= bounds).all()
    assert (bounds[5:] < (residuals[:, 5:] ** 2).sum(axis=0) / 10 / 4).all()


@pytest.mark.parametrize("prior", [0.3, 1000])
def test_tuning_a_sample_from_either_side(prior, few_rows):
    tuned = posterior(prior=prior).tuned()
    best = posterior("full").tuned().prior_precision
    assert tuned.prior_precision == pytest.approx(best, rel=0.05)
    assert np.median(abs(tuned.variance(NEW) / variances(tuned.prior_precision) - 1)) < 0.06


@pytest.mark.parametrize("approximation", ["sampled", "full"])
def test_tuning_keeps_the_sample(approximation, few_rows, iterating, monkeypatch):
    post = posterior(approximation, prior=0.5)
    before = post.variance(NEW[:2])
    monkeypatch.setattr(iterative, "row_sample", None)
    monkeypatch.setattr(sampled, "row_sample", None)
    tuned = post.tuned()
    np.testing.assert_allclose(tuned.variance(NEW[:2]), variances(tuned.prior_precision)[:2], rtol=0.2)
    assert_close(post.variance(NEW[:2]), before, 1e-4)


def test_tuning_the_noise_maximises_the_evidence(tmp_path, rng):
    features = np.c_[X[:60], np.ones(60)]
    y = features @ rng.standard_normal(21) + 0.3 * rng.standard_normal(60)
    theta = np.linalg.lstsq(features, y)[0]
    net = mlp(20, 1).with_parameters(theta)

    def cost(logs):
        alpha, noise = np.exp(logs)
        volume = np.linalg.slogdet(features.T @ features / noise**2 / alpha + np.eye(21))[1]
        misfit = ((features @ theta - y) ** 2).sum() / noise**2
        return misfit + 120 * np.log(noise) + alpha * theta @ theta + volume

    best = np.exp(minimize(cost, [0, 0]).x)
    gnopt.laplace(net, X[:60], y).save(tmp_path / "posterior")
    given = gnopt.laplace(net, X[:60], y, noise=2)
    for tuned in (gnopt.load_posterior(tmp_path / "posterior").tuned(), given.tuned(noise=True)):
        assert (tuned.prior_precision, tuned.noise) == pytest.approx(best, rel=1e-4)
    assert given.tuned().noise == 2
    with pytest.raises(gnopt.InputError, match="True or False"):
        given.tuned(noise=0.3)
    with pytest.raises(gnopt.InputError, match="noise belongs"):
        posterior().tuned(noise=True)


def test_an_interpolating_network_keeps_its_noise(rng):
    y = rng.standard_normal(15)
    net = mlp(20, 1).with_parameters(np.linalg.lstsq(np.c_[X[:15], np.ones(15)], y)[0])
    post = gnopt.laplace(net, X[:15], y)
    assert post.tuned().noise == post.noise > 0.1


def test_a_sampled_posterior_saves_and_loads(few_rows, tmp_path):
    post = posterior(seed=3)
    post.save(tmp_path / "posterior")
    loaded = gnopt.load_posterior(tmp_path / "posterior")
    assert loaded.approximation == "sampled"
    assert_close(loaded.variance(NEW), post.variance(NEW), 1e-5)
    assert_close(pickle.loads(pickle.dumps(post)).variance(NEW), post.variance(NEW), 1e-5)


@pytest.mark.parametrize("kind", ["network", "module"])
def test_convolutional_networks(kind, few_rows, rng):
    images = rng.standard_normal((305, 1, 6, 6))
    labels = rng.integers(3, size=300)
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Dense(48, 3))
    if kind == "module":
        torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(1, 3, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(48, 3)]
        net = torch.nn.Sequential(*layers)
    arguments = (net, images[:300], labels, "cross_entropy")
    post = gnopt.laplace(*arguments, approximation="sampled")
    errors = abs(post.variance(images[300:]) / gnopt.laplace(*arguments).variance(images[300:]) - 1)
    assert 0 < np.median(errors) < 0.1
    assert post.check(images[300:]).worst == pytest.approx(errors.max(), abs=1e-3)
