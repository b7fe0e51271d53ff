"""Large collinear features and tiny priors, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.solvers.methods import METHODS
from tests.oracles import assert_close

RNG = np.random.default_rng(0)
LARGE, SMALL, Y = RNG.integers(-9, 10, (3, 40)).astype(float)
NET = nn.Sequential(nn.Dense(3, 1, bias=False)).with_parameters([0.0, 0.0, 0.25])
exactly = np.vectorize(Fraction, otypes=[object])


def features(scale):
    """Two columns in exact proportion and a small one, with test points on and off their plane."""
    X = np.c_[scale * LARGE, 3 * scale * LARGE, SMALL]
    return X, np.vstack([X[:2], np.eye(3)])


def exact_inverse(X, damping):
    """The inverse and the log-determinant of XᵀX + λI, by Gauss-Jordan elimination on fractions."""
    identity = exactly(np.eye(X.shape[1]))
    rows = np.hstack([exactly(X).T @ exactly(X) + Fraction(damping) * identity, identity])
    logdet = 0.0
    for k in range(len(rows)):
        logdet += math.log(rows[k, k])
        pivot_row = rows[k] / rows[k, k]
        rows = rows - np.outer(rows[:, k], pivot_row)
        rows[k] = pivot_row
    return rows[:, len(rows) :], logdet


def exact_variances(new, inverse):
    return (exactly(new) @ inverse * exactly(new)).sum(axis=1, keepdims=True).astype(float)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("power", "prior"), [(10, 1), (16, 1), (20, 1), (24, 1), (26, 1), (0, 1e-14)])
def test_variances_evidence_and_draws_are_right(power, prior, dtype):
    X, new = features(2.0**power)
    inverse, logdet = exact_inverse(X, prior)
    net = NET.with_parameters(NET.parameters.astype(dtype))
    post = gnopt.laplace(net, X, Y, prior_precision=prior, noise=1)
    np.testing.assert_allclose(post.variance(new), exact_variances(new, inverse), rtol=1e-4)

    misfit = np.sum((Y - SMALL / 4) ** 2) + 40 * math.log(2 * math.pi)
    truth = -(misfit + prior / 16 + logdet - 3 * math.log(prior)) / 2
    evidence = post.log_evidence()
    assert abs(evidence - truth) <= evidence.error + 1e-8 < 1e-3

    moves = new @ (post.sample(3000) - NET.parameters).T
    np.testing.assert_allclose(moves.var(axis=1, keepdims=True), exact_variances(new, inverse), rtol=0.1)


@pytest.mark.parametrize("decomposes", [True, False])
def test_beyond_float64_it_is_right_or_refused(decomposes, monkeypatch):
    if not decomposes:
        monkeypatch.setattr("gnopt.solvers.singular._MOST_ENTRIES", 0)
    refused = []
    for power in range(4, 64, 3):
        X, new = features(2.0**power)
        expected = exact_variances(new, exact_inverse(X, 1)[0])
        try:
            found = gnopt.laplace(NET, X, Y, prior_precision=1, noise=1).variance(new)
        except gnopt.ConvergenceError:
            refused.append(power)
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert min(refused) > (26 if decomposes else 13)


@pytest.mark.parametrize("method", ["auto", *sorted(set(METHODS) - {"kronecker", "units"})])
def test_the_error_of_a_logdet_covers_the_truth(method):
    answered = []
    for power in range(0, 48, 2):
        X = features(2.0**power)[0]
        for K in (gnopt.from_jacobian(X), X.T @ X):
            if isinstance(K, np.ndarray) and (method in ("rows", "sampled") or power > 18):
                continue
            try:
                found = gnopt.logdet(K, damping=1, method=method)
            except gnopt.InputError:
                continue
            answered.append(power)
            assert abs(found.value - exact_inverse(X, 1)[1]) <= 4 * found.error + 1e-8, power
    assert max(answered) >= 12


def test_tuning_counts_only_the_directions_that_the_data_determine():
    X = features(2.0**24)[0]
    precision = gnopt.laplace(NET, X, Y, prior_precision=1, noise=1).tuned().prior_precision
    dimension = 3 - precision * float(exact_inverse(X, precision)[0].trace())
    assert precision / 16 == pytest.approx(dimension, rel=1e-5)


def test_influence_along_a_small_feature():
    X, new = features(2.0**22)
    inverse = exact_inverse(X, 40 * 2.0**-4)[0]
    expected = (exactly(X * (Y - SMALL / 4)[:, None]) @ inverse @ exactly(new[:2]).T).astype(float)
    assert_close(gnopt.influence(NET, X, Y, new[:2], damping=2.0**-4)[..., 0], expected, 1e-5)


def test_probabilities_under_a_tiny_prior(rng):
    X = rng.standard_normal((200, 2))
    labels = rng.integers(3, size=200)
    net = nn.Sequential(nn.Dense(2, 3))
    usual, tiny = (gnopt.laplace(net, X, labels, "cross_entropy", prior_precision=a) for a in (1e-4, 1e-16))
    assert_close(tiny.probabilities(X[:5]), usual.probabilities(X[:5]), 1e-5)


@pytest.mark.parametrize("approximation", ["diagonal", "kronecker"])
@pytest.mark.parametrize("small", [2048, 0])
def test_the_error_of_an_approximate_evidence_covers_the_truth(approximation, small, rng, monkeypatch):
    net = nn.Sequential(nn.Dense(2, 4), nn.Tanh(), nn.Dense(4, 1))
    X = rng.standard_normal((40, 2))
    truth = gnopt.laplace(net, X, Y, noise=0.1).log_evidence()
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", small)
    found = gnopt.laplace(net, X, Y, noise=0.1, approximation=approximation).log_evidence()
    assert 1 < abs(found - truth) <= found.error + 1e-8


def test_an_eigenvalue_far_below_the_largest():
    X = features(2.0**28)[0]
    unexplained = SMALL @ SMALL - (SMALL @ LARGE) ** 2 / (LARGE @ LARGE)
    values = gnopt.eigenpairs(gnopt.from_jacobian(X), 3)[0]
    assert values[1:] == pytest.approx([unexplained, 0], abs=1e-3)
