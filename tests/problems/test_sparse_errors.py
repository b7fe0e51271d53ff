"""Ranks and standard errors from solves with a large Jacobian, against those from its SVD."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import gnopt
from gnopt.matrices.explicit_jacobians import as_jacobian
from gnopt.optimize.sparse import normal
from gnopt.problems.least_squares import large_inverse, uncertainty
from gnopt.problems.least_squares.covariance import Estimate, statistics
from gnopt.problems.least_squares.large_errors import LargeErrors
from gnopt.problems.least_squares.robust import Loss
from tests.problems import sparse_patterns as patterns
from tests.problems.sparse_patterns import PATTERNS

ROUNDING = np.finfo(float).eps


def estimate_for(J, loss=None, fixed=(), rounding=ROUNDING):
    rng = np.random.default_rng(1)
    J = scipy.sparse.csr_array(J @ scipy.sparse.diags_array(10 ** rng.uniform(-3, 3, J.shape[1])))
    varies = ~np.isin(np.arange(J.shape[1]), fixed)
    return Estimate(rng.standard_t(3, J.shape[0]), J, loss or Loss("linear", 1.0), rounding, varies, varies)


def assert_agrees(estimate, rtol=1e-6, form=lambda J: J):
    count = estimate.J.shape[1]
    indices = np.r_[:3, 3 : count : count // 4, count - 1]
    expected = statistics(estimate)
    found = LargeErrors(estimate, as_jacobian(form(estimate.J)))
    assert found.null_space.rank == expected.rank
    assert_allclose(found.of(indices), np.sqrt(expected.covariance.diagonal())[indices], rtol)
    return found.of(indices)


def with_gauge_freedom():
    """A determined slope, and levels of which only the differences are."""
    return patterns.with_dense_column(patterns.differences(12, 15), np.random.default_rng(0))


@pytest.mark.parametrize(
    "name",
    [
        "shared focal length",
        "points seen once",
        "crossed effects",
        "dense row",
        "empty lines",
        "underdetermined",
        "square mesh",
        "singular square mesh",
    ],
)
def test_errors_and_rank_are_those_of_the_svd(name):
    assert_agrees(estimate_for(PATTERNS[name](np.random.default_rng(0))))


@pytest.mark.parametrize("form", [lambda J: J, aslinearoperator, lambda J: J.toarray()])
def test_only_what_the_gauge_leaves_alone_is_determined(form):
    errors = assert_agrees(estimate_for(with_gauge_freedom()), form=form)
    assert np.isfinite(errors[0])
    assert np.isinf(errors[1:]).all()


def test_a_fixed_parameter_fixes_the_gauge():
    errors = assert_agrees(estimate_for(with_gauge_freedom(), fixed=[1]))
    assert errors[1] == 0
    assert np.isfinite(errors).all()


def test_the_noise_of_differences_does_not_fix_the_gauge():
    J = with_gauge_freedom()
    J.data *= 1 + 3e-11 * np.random.default_rng(0).standard_normal(J.nnz)
    assert np.isinf(assert_agrees(estimate_for(J, rounding=4e-10))[1:]).all()


def test_a_weak_anchor_does_fix_it():
    J = with_gauge_freedom()
    anchored = scipy.sparse.vstack([J, 1e-7 * scipy.sparse.eye_array(1, J.shape[1], k=5)])
    assert np.isfinite(assert_agrees(estimate_for(anchored), rtol=1e-4)).all()


@pytest.mark.parametrize("loss", [Loss("huber", 1.5), Loss("cauchy", 2.0), Loss("arctan", 0.3)])
@pytest.mark.parametrize("rows", [600, 4000])
def test_robust_errors_are_those_of_the_sandwich(loss, rows):
    J = patterns.random_graph(np.random.default_rng(0), rows, count=100)
    assert_agrees(estimate_for(J, loss), rtol=0.03)


def test_iterations_that_do_not_converge_give_no_errors(monkeypatch):
    monkeypatch.setattr(normal, "memory_share", lambda: 1000)
    monkeypatch.setattr(large_inverse, "_MOST_ITERATIONS", 50)
    estimate = estimate_for(patterns.differences(3000))
    for J in (estimate.J, aslinearoperator(estimate.J)):
        with pytest.raises(gnopt.ConvergenceError, match="standard errors"):
            LargeErrors(estimate, as_jacobian(J))


def test_a_fit_with_thirty_thousand_means():
    data = np.random.default_rng(0).standard_normal((30_000, 3))
    fit = gnopt.least_squares(lambda x: x[:, None] - data, np.zeros(len(data)))
    expected = np.sqrt(data.var(axis=1, ddof=1).mean() / 3)
    assert_allclose(fit.standard_errors_of([0, -1]), expected)
    assert fit.rank == len(data)
    assert_allclose(pickle.loads(pickle.dumps(fit)).standard_errors_of(7), expected)
    with pytest.raises(gnopt.BudgetError, match="standard_errors_of"):
        _ = fit.standard_errors


def test_all_errors_of_a_sparse_fit(monkeypatch):
    monkeypatch.setattr(uncertainty, "_CHEAP_SVD", 0)
    J = scipy.sparse.csr_array(patterns.random_graph(np.random.default_rng(0), 1500, 210))
    b = np.random.default_rng(1).standard_normal(1500)
    fit = gnopt.least_squares(lambda x: J @ x - b, np.zeros(210), lambda x: J)
    assert_allclose(fit.standard_errors, np.sqrt(fit.covariance.diagonal()))
