"""A fit traces its residual once, unless the residual does something else; and differences use a pattern."""

import numpy as np
import pytest
import scipy.sparse

from gnopt import least_squares
from gnopt.autodiff import jacobian
from gnopt.autodiff.tracer import Tracer
from gnopt.problems.least_squares import traced
from gnopt.problems.least_squares.colouring import Colouring
from gnopt.problems.least_squares.jacobians import Jacobians, Source
from gnopt.problems.least_squares.residual import Residual
from tests.problems.hard_fits import broyden_tridiagonal

SPARSE = 300
TRIDIAGONAL = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(SPARSE, SPARSE)).tocsr() != 0


def jacobians_of(function, x, lower=-np.inf, upper=np.inf, **options):
    residual = Residual(function, x, np.full(len(x), lower), np.full(len(x), upper))
    jacobians = Jacobians(residual, None, x, **options)

    def at(point):
        with np.errstate(all="ignore"):
            J = jacobians.at(point, residual(point))
        assert jacobians.source is (Source.DIFFERENCES if options else Source.TRACED)
        return J

    return at


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made."""
    made = []
    make = traced.JacobianPlan
    monkeypatch.setattr(traced, "JacobianPlan", lambda *arguments: made.append(make(*arguments)) or made[-1])
    traced._kept_plan.cache_clear()
    return made


@pytest.mark.parametrize("count", [5, SPARSE])
def test_a_fit_traces_once(count):
    kinds = []

    def residual(x):
        return kinds.append(isinstance(x, Tracer)) or broyden_tridiagonal(x)

    fit = least_squares(residual, -np.ones(count))
    assert fit.success
    assert fit.njev > 3
    assert scipy.sparse.issparse(fit.jac) == (count == SPARSE)
    assert sum(kinds) <= 2  # One more may look for a mistaken broadcast.


@pytest.mark.parametrize("count", [5, SPARSE])
def test_weights_that_change_are_noticed_and_need_no_new_plan(count, rng, plans):
    weights = np.ones(count)

    def residual(x):
        return weights * broyden_tridiagonal(x)

    at = jacobians_of(residual, np.ones(count))
    for x in rng.standard_normal((6, count)):
        weights[2] *= 1.000001
        np.testing.assert_allclose(at(x).to_dense(), jacobian(residual)(x), rtol=1e-12)
    assert len(plans) == 1


@pytest.mark.parametrize("count", [5, SPARSE])
@pytest.mark.parametrize(
    "residual",
    [
        lambda x: np.sort(x) ** 2,
        lambda x: x[x.argmax()] * x,
        lambda x: x**3 if x[0] > 0 else np.roll(x, 1),
        lambda x: np.interp(x, np.linspace(-1, 1, len(x)), x**2),
    ],
)
def test_branches_and_indices_that_change(residual, count, rng, plans):
    at = jacobians_of(residual, np.ones(count))
    for x in rng.standard_normal((8, count)):
        np.testing.assert_allclose(at(x).to_dense(), jacobian(residual)(x), atol=1e-11)
    assert count == SPARSE or len(plans) <= 3


def test_guards_that_fail_with_the_same_answer_need_no_new_plan(rng, plans):
    at = jacobians_of(lambda x: np.sort(x) ** 2, np.ones(SPARSE))
    first, *later = [at(np.arange(SPARSE) + rng.random(SPARSE)).values for _ in range(5)]
    assert len(plans) == 1
    assert all(J.indices is first.indices for J in later)


def test_a_later_fit_reuses_the_plan_but_not_the_data(rng, plans):
    for slope in (2, 3):
        t = rng.random(20)
        fit = least_squares(lambda p, t, y: np.exp(p[0] * t) - y, [1], args=(t, np.exp(slope * t)))
        assert (fit.x[0], fit.derivatives) == (pytest.approx(slope), "traced")
    assert len(plans) == 1


@pytest.mark.parametrize("count", [5, SPARSE])
def test_a_zero_that_lasts_beats_an_infinite_slope(count, rng):
    t = np.arange(count) % 4.0
    x = rng.uniform(1, 2, count)
    J = jacobians_of(lambda x: np.sqrt(x * t) + np.roll(x, 1), x)(x)
    np.testing.assert_allclose(J.to_dense(), np.diag(np.sqrt(t / x) / 2) + np.roll(np.eye(count), 1, axis=0))


@pytest.mark.parametrize("count", [5, SPARSE])
def test_a_zero_that_passes_is_not_taken_for_one_that_lasts(count):
    t = np.arange(count) % 4.0
    at = jacobians_of(lambda x: np.sqrt(x * t) + np.cos(np.sqrt(np.roll(x, 1))), np.ones(count))
    x = np.ones(count)
    assert np.isfinite(at(x).to_dense()).all()
    x[-1] = 0
    assert np.isnan(at(x).to_dense()[0, -1])


@pytest.mark.parametrize("count", [1, 100])
def test_rotations_that_start_at_zero(count, rng):
    points = rng.standard_normal((count, 4, 3))
    truth = rng.normal(0, 0.3, (count, 1, 3))

    def rotated(vectors):
        angle = np.linalg.norm(vectors, axis=-1, keepdims=True)
        axis = np.nan_to_num(vectors / angle)
        along = np.sum(points * axis, axis=-1, keepdims=True) * axis
        return along + np.cos(angle) * (points - along) + np.sin(angle) * np.cross(axis, points)

    seen = rotated(truth)
    fit = least_squares(lambda vectors: rotated(vectors) - seen, np.zeros_like(truth))
    assert fit.derivatives == "traced"
    np.testing.assert_allclose(fit.x, truth, atol=1e-9)


def test_masked_rows_of_a_sparse_jacobian():
    def residual(x):
        return [broyden_tridiagonal(x), np.ma.masked_invalid([1.0, np.nan]), x[:2]]

    x = np.linspace(1, 2, SPARSE)
    expected = np.vstack([jacobian(broyden_tridiagonal)(x), np.zeros(SPARSE), np.eye(2, SPARSE)])
    np.testing.assert_allclose(jacobians_of(residual, x)(x).values.toarray(), expected)


@pytest.mark.parametrize("density", [0, 0.02, 0.5])
def test_columns_of_one_colour_share_no_row(density, rng):
    pattern = scipy.sparse.csr_array(rng.random((80, 150)) < density)
    colouring = Colouring(pattern)
    members = colouring.colours[:, None] == np.arange(colouring.count)
    assert (pattern @ members.astype(int)).max(initial=0) <= 1
    np.testing.assert_array_equal(members.any(axis=1), pattern.sum(axis=0) > 0)


@pytest.mark.parametrize("options", [{}, {"relative_steps": np.full(SPARSE, 1e-5)}])
def test_grouped_differences_keep_within_bounds(options, rng):
    calls = []

    def residual(x):
        calls.append(x)
        return np.exp(broyden_tridiagonal(x))

    x = np.clip(rng.normal(0.5, 0.5, SPARSE), 0, 1)
    J = jacobians_of(residual, x, 0, 1, sparsity=TRIDIAGONAL, differences=True, **options)(x)
    assert len(calls) == 1 + 2 * 3
    assert 0 <= np.min(calls) <= np.max(calls) <= 1
    np.testing.assert_allclose(J.to_dense(), jacobian(residual)(x), rtol=1e-6, atol=1e-7)


def test_a_pattern_that_lacks_entries_is_dropped():
    def residual(x):
        return np.append(broyden_tridiagonal(x), x / 10)

    diagonals = scipy.sparse.vstack([scipy.sparse.eye_array(40)] * 2)
    fit = least_squares(residual, -np.ones(40), "2-point", jac_sparsity=diagonals)
    np.testing.assert_allclose(fit.x, least_squares(residual, -np.ones(40)).x, rtol=1e-6)
