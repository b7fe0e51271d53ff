"""A solver method that is written outside the package works wherever a built-in one does."""

import pickle

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.extensions.block_jacobi import BlockJacobi
from tests.oracles import assert_close, dense_gauss_newton, dense_jacobian, mlp

NET = mlp(4, 6, 3, activation=nn.Tanh)
X, Y = np.split(np.random.default_rng(0).standard_normal((60, 7)), [4], axis=1)
K = gnopt.gauss_newton(NET, X)
DENSE = dense_gauss_newton(NET, X)
IDENTITY = np.eye(len(DENSE))
IN_A_BLOCK = np.equal.outer(np.arange(len(DENSE)) // 8, np.arange(len(DENSE)) // 8)
SUMMED = len(X) * DENSE


def test_solve(rng):
    b = rng.standard_normal((len(DENSE), 2))
    solution = gnopt.solve(K, b, damping=0.01, method=BlockJacobi(8), rtol=1e-11)
    assert_close(solution.x, np.linalg.solve(DENSE + 0.01 * IDENTITY, b), 1e-8)
    assert (solution.method, solution.reason) == ("block_jacobi", "it was asked for")
    assert gnopt.solve(K, b, damping=0.01, method=BlockJacobi(len(DENSE))).iterations == 1

    P = pickle.loads(pickle.dumps(solution)).preconditioner
    again = gnopt.solve(K, b, damping=0.5, preconditioner=P, rtol=1e-11)
    assert_close(again.x, np.linalg.solve(DENSE + 0.5 * IDENTITY, b), 1e-8)


def test_approximate():
    P = gnopt.approximate(K, damping=0.01, method=BlockJacobi(8))
    damped = DENSE + 0.01 * IDENTITY
    assert_close(P @ IDENTITY, damped * IN_A_BLOCK)
    assert_close(P.solve(damped * IN_A_BLOCK), IDENTITY)
    assert P.error == pytest.approx(np.linalg.norm(damped * ~IN_A_BLOCK) / np.linalg.norm(damped))


def test_logdet():
    found = gnopt.logdet(K, damping=0.01, method=BlockJacobi(8), probes=400)
    assert found.method == "block_jacobi"
    assert abs(found.value - np.linalg.slogdet(DENSE + 0.01 * IDENTITY)[1]) < 3 * found.error < 3


def test_a_method_that_says_it_is_exact_needs_no_probes():
    class OneBlock(BlockJacobi):
        is_exact = True

    found = gnopt.logdet(K, damping=0.01, method=OneBlock(len(DENSE)))
    assert found[:2] == (pytest.approx(np.linalg.slogdet(DENSE + 0.01 * IDENTITY)[1], rel=1e-12), 0)


def test_train():
    dampings = []

    class Recorded(BlockJacobi):
        def build(self, K, damping, settings):
            dampings.append(damping)
            return super().build(K, damping, settings)

    run = gnopt.train(mlp(4, 3), X, Y, weight_decay=0.1, method=Recorded(4))
    inputs = np.column_stack([X, np.ones(len(X))])
    ridge = np.linalg.solve(inputs.T @ inputs + 0.1 * len(X) * np.eye(5), inputs.T @ Y)
    assert run.success
    assert dampings
    assert_close(run.network(X), inputs @ ridge, 1e-6)


def test_laplace(tmp_path):
    post = gnopt.laplace(NET, X, Y, prior_precision=2, noise=0.5, approximation=BlockJacobi(8))
    covariance = np.linalg.inv(SUMMED * IN_A_BLOCK / 0.25 + 2 * IDENTITY)
    J = dense_jacobian(NET, X[:5])
    assert_close(post.covariance(X[:5]), J @ covariance @ J.mT)
    assert_close(np.cov(post.sample(20_000).T), covariance, 0.06)
    assert "block_jacobi posterior" in repr(post)

    evidence = post.log_evidence()
    full = gnopt.laplace(NET, X, Y, prior_precision=2, noise=0.5)
    assert evidence.error == pytest.approx(abs(evidence - full.log_evidence()))

    precision = post.tuned().prior_precision
    values = np.linalg.eigvalsh(SUMMED * IN_A_BLOCK)
    dimension = np.sum(values / (values + precision * 0.25))
    assert precision * NET.parameters @ NET.parameters == pytest.approx(dimension, rel=1e-6)

    with pytest.raises(gnopt.InputError, match="holds no code"):
        post.save(tmp_path / "posterior")


@pytest.mark.parametrize("is_block_diagonal", [True, False])
def test_a_large_posterior_estimates_its_noise_and_bounds_its_evidence(is_block_diagonal, monkeypatch):
    full = gnopt.laplace(NET, X, Y)
    true_evidence = full.log_evidence()
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
    method = BlockJacobi(8)
    method.is_block_diagonal = is_block_diagonal
    assert gnopt.laplace(NET, X, Y, approximation=method).noise == pytest.approx(full.noise, rel=0.1)

    scales = {"noise": full.noise, "prior_precision": full.prior_precision}
    evidence = gnopt.laplace(NET, X, Y, approximation=method, **scales).log_evidence()
    assert abs(evidence - true_evidence) <= evidence.error


def test_what_a_method_needs_is_checked_before_it_is_built():
    class OnlyForJacobians(BlockJacobi):
        def unmet_need(self, K):
            return "a Jacobian" if K.jacobian is None else None

    with pytest.raises(gnopt.InputError, match="the block_jacobi method needs a Jacobian"):
        gnopt.approximate(DENSE, damping=1, method=OnlyForJacobians(8))
    with pytest.raises(gnopt.BudgetError, match="the block_jacobi method needs 3.67 kB, but max_bytes"):
        gnopt.approximate(K, damping=1, method=BlockJacobi(8), max_bytes=1000)
    with pytest.raises(gnopt.InputError, match="not its class"):
        gnopt.approximate(K, damping=1, method=BlockJacobi)
