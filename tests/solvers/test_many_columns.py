"""Solves with many right-hand sides, which iterate as a block, against dense algebra."""

import numpy as np
import pytest

import gnopt
from gnopt.solvers import block_cg, mixed_precision
from tests.oracles import assert_close, dense_gauss_newton, mlp

X = np.random.default_rng(0).standard_normal((600, 30))
NET = mlp(30, 12, 4)
NET = NET.with_parameters(4 * NET.parameters)  # It is then sure of most samples.
K = gnopt.gauss_newton(NET, X, "cross_entropy")
DENSE = dense_gauss_newton(NET, X, "cross_entropy")
B = np.random.default_rng(1).standard_normal((len(DENSE), 12))


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(block_cg, "_LEAST_WORK", 0)
    monkeypatch.setattr("gnopt.solvers.auto._exact_candidates", lambda *_: [])


@pytest.fixture(params=["float32", "float64"])
def precision(request, monkeypatch):
    if request.param == "float32":
        monkeypatch.setattr(mixed_precision, "_LEAST_HOST_WORK", 0)


def checked_solve(b, damping=1e-2, rtol=1e-6, **options):
    solution = gnopt.solve(K, b, damping=damping, rtol=rtol, **options)
    residuals = np.linalg.norm(b - DENSE @ solution.x - damping * solution.x, axis=0)
    assert (residuals <= 1.01 * rtol * np.linalg.norm(b, axis=0)).all()
    return solution


@pytest.mark.parametrize("options", [{"method": "cg"}, {"method": "sampled", "rank": 150}])
def test_a_block_needs_fewer_iterations_than_one_column(options, precision):
    assert checked_solve(B, **options).iterations < 0.75 * checked_solve(B[:, 0], **options).iterations


@pytest.mark.parametrize("rtol", [1e-4, 1e-11])
def test_columns_may_be_zero_repeated_dependent_or_of_any_size(rtol, precision):
    eigenvector = np.linalg.eigh(DENSE)[1][:, -1]
    nearly_repeated = B[:, 2] + 1e-7 * B[:, 9]
    others = [0 * B[:, 0], B[:, 0], B[:, 1] - B[:, 2], nearly_repeated, 1e-100 * B[:, 7], 1e100 * B[:, 8]]
    awkward = np.column_stack([B[:, :6], eigenvector, *others])
    checked_solve(awkward, rtol=rtol)
    together = checked_solve(awkward, rtol=rtol, method="cg")
    assert together.iterations < checked_solve(B[:, 0], rtol=rtol, method="cg").iterations


def test_one_column_makes_the_trial_of_plain_iterations(precision):
    assert checked_solve(B, damping=1e3).method == "cg"
    solution = checked_solve(B, damping=1e-3)
    assert solution.reason.startswith("cg was too slow")
    again = checked_solve(B, damping=1e-3, preconditioner=solution.preconditioner)
    assert solution.iterations == again.iterations


def test_an_indefinite_matrix_is_still_refused(monkeypatch):
    monkeypatch.setattr(block_cg, "_BLOCK_PRODUCTS", 0)
    with pytest.raises(gnopt.InputError, match="not positive semidefinite"):
        gnopt.solve(np.diag(np.linspace(-1, 1, len(B))), B, damping=1e-3, method="cg")


def test_the_leading_rows_never_exceed_k_and_beat_a_weighted_sample(precision, monkeypatch):
    leading = checked_solve(B, damping=1e-3, rank=900)
    assert (leading.method, leading.preconditioner.rank) == ("sampled", 900)
    left_out = DENSE + 1e-3 * np.eye(len(B)) - leading.preconditioner @ np.eye(len(B))
    assert np.linalg.eigvalsh(left_out)[0] > -1e-5

    monkeypatch.setattr("gnopt.solvers.leading_rows._LEAST_SHARE", 1)
    assert leading.iterations < checked_solve(B, damping=1e-3, rank=900).iterations


def test_threads_may_share_a_product_by_its_columns(monkeypatch):
    monkeypatch.setattr("gnopt.curvature.jacobian.thread_count", lambda: 2)
    repeated = gnopt.gauss_newton(NET, np.tile(X, (20, 1)), "cross_entropy")
    assert len(repeated.jacobian.panels) > 2
    assert_close(repeated @ np.eye(len(B), 33), DENSE[:, :33])
