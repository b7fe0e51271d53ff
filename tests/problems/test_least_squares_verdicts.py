"""A fit is called converged at a minimum, and only there; a residual is taken for what its author meant."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import gnopt
from gnopt import least_squares, nn
from gnopt.problems.least_squares import traced
from tests.problems.hard_fits import (
    CURVES,
    STANDARD,
    boundary_value,
    broyden_tridiagonal,
    powell_badly_scaled,
)

T = np.linspace(0, 4, 30)
Y = 2 * T + 1 + np.random.default_rng(0).normal(0, 0.1, 30)
COLUMN = T[:, None]

plain_and_traced = pytest.mark.parametrize(
    "wrap",
    [lambda function: function, lambda function: lambda p: function(np.array(p, float))],
    ids=["traced", "differences"],
)


def line(p):
    return p[0] * T + p[1]


# From 100 times the start, the first overflows, the next two run off to infinity, and the last is slow.
OUT_OF_REACH = {"Jennrich-Sampson", "Gulf", "Biggs", "Chebyquad"}


@pytest.mark.parametrize("factor", [pytest.param(k, marks=pytest.mark.slow) for k in (1, 10)] + [100])
def test_the_standard_problems_end_at_known_minima(factor):
    for name, (residual, start, minima) in STANDARD.items():
        if factor < 100 or name not in OUT_OF_REACH:
            fit = least_squares(residual, factor * np.array(start, float))
            assert (fit.status, fit.derivatives) == ("converged", "traced"), name
            assert any(2 * fit.cost == pytest.approx(least, rel=1e-5, abs=1e-18) for least in minima), name


@plain_and_traced
@pytest.mark.parametrize("start", [[0, 100], [0, 40], [0, 1000]])
def test_powells_badly_scaled_problem(wrap, start):
    fit = least_squares(wrap(powell_badly_scaled), start)
    assert fit.success
    np.testing.assert_allclose(np.sort(fit.x), [1.098159e-5, 9.106146], rtol=1e-6)


@plain_and_traced
@pytest.mark.parametrize(
    ("name", "start", "upper"),
    [
        ("logistic", [3, 1, 950], np.inf),
        ("logistic", [3, 0.6, 440], np.inf),
        ("logistic", [3, 1, 950], [4, 9, 2000]),
        ("tanh", [1, 0.4, 845, 1], np.inf),
    ],
)
def test_a_sigmoid_that_starts_saturated(wrap, name, start, upper):
    curve, truth = CURVES[name]
    fit = least_squares(wrap(lambda p: curve(p) - curve(truth)), start, bounds=(0, upper))
    assert fit.success
    np.testing.assert_allclose(fit.x, truth, rtol=1e-7)


@plain_and_traced
def test_a_peak_that_covers_one_point_is_no_success(wrap):
    curve, truth = CURVES["peak"]
    fit = least_squares(wrap(lambda p: curve(p) - curve(truth)), [3, 840, 8, 1], max_iterations=100)
    assert fit.success == np.allclose(abs(fit.x), truth)


@pytest.mark.parametrize("limit", [49, 50, 51])
def test_the_checks_on_the_way_do_not_show(limit):
    fit = least_squares(lambda p: np.exp(p) - 1, [100], max_iterations=limit)
    assert [entry.iteration for entry in fit.history] == list(range(limit + 1))
    assert fit.message == f"the limit of {limit} iterations was reached"


def test_broydens_system_with_thousands_of_unknowns():
    fit = least_squares(broyden_tridiagonal, -np.ones(3000))
    assert (fit.status, fit.derivatives) == ("converged", "traced")
    assert abs(broyden_tridiagonal(fit.x)).max() < 1e-13


def test_an_ill_conditioned_operator(monkeypatch):
    monkeypatch.setattr(traced, "DENSE_ENTRIES", 1000)
    t = np.linspace(0, 1, 402)[1:-1]
    fit = least_squares(boundary_value, t * (t - 1))
    assert fit.success
    np.testing.assert_allclose(fit.x, 2 / (2 - t) - t - 1, atol=1e-5)


@plain_and_traced
@pytest.mark.parametrize(
    "residual",
    [
        lambda p: p[0] * COLUMN + p[1] - Y,
        lambda p: line(p) - Y[:, None],
        lambda p: (p[0] * COLUMN + p[1] - Y) / (1 + T),
        lambda p: (p[0] * COLUMN + p[1] - Y) / (1 + COLUMN),
        lambda p: (line(p) - Y[:, None]) / (1 + T),
        lambda p: (p[0] * COLUMN + p[1]) / Y - 1,
        lambda p: [p[1] - 1, 10 * (p[0] * COLUMN - Y)],
        lambda p: p[0] * COLUMN + p[1] * np.sin(T) - Y,
        lambda p: p[0] * COLUMN + p[1] - np.ma.masked_greater(Y, 8),
        lambda p: p[0] * COLUMN[:2] + p[1] - Y[:2],
        lambda p: abs(p[0] * COLUMN + p[1] - Y),
        lambda p: (line(p) - Y[:, None]) ** 2,
        lambda p: (p[0] * COLUMN + p[1] - Y) ** 2,
    ],
)
def test_an_accidental_broadcast_is_refused(wrap, residual):
    with pytest.raises(gnopt.InputError, match=r"broadcast of a \(\d+, 1\) array against a \(\d+,\) array"):
        least_squares(wrap(residual), [0, 0])


@pytest.mark.parametrize(
    "bend",
    [np.tanh, lambda r: np.log1p(r**2), lambda r: abs(r) / (1 + T), lambda r: r * (1 + T) / (1 + COLUMN)],
)
def test_a_broadcast_under_any_traced_function_is_refused(bend):
    with pytest.raises(gnopt.InputError, match="is the broadcast"):
        least_squares(lambda p: [p[0] - 2, bend(p[0] * COLUMN + p[1] - Y)], [1, 0])


@plain_and_traced
def test_the_magnitude_of_a_square_images_misfit_is_fitted(wrap, rng):
    observed = 3 * COLUMN - T + rng.normal(0, 0.01, (30, 30))
    fit = least_squares(wrap(lambda p: abs(p[0] * COLUMN - T + p[1] - observed)), [1, 1])
    np.testing.assert_allclose(fit.x, [3, 0], atol=0.01)


@plain_and_traced
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("model", [lambda k: np.cos(np.sqrt(k) * T / 2), lambda k: np.sqrt(k) * T])
def test_a_fit_can_start_at_the_edge_of_the_domain(wrap, sign, model):
    fit = least_squares(wrap(lambda p: p[1] + model(sign * p[0]) - 2 - model(1.44)), [0, 1])
    assert fit.success
    np.testing.assert_allclose(fit.x, [sign * 1.44, 2], rtol=1e-6)


def test_a_broadcast_in_a_differential_equation_is_refused():
    net = nn.Sequential(nn.Dense(1, 4), nn.Tanh(), nn.Dense(4, 1))

    def equations(p):
        u = net.with_parameters(p)
        return [u(COLUMN[:1]), u.derivative(COLUMN, 0) - np.cos(T)]

    with pytest.raises(gnopt.InputError, match=r"term 1 of the residual has shape \(30, 30\)"):
        least_squares(equations, net.parameters)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(
    "image",
    [
        lambda p: p[0] * np.exp(-((COLUMN - p[1]) ** 2) - (T - p[2]) ** 2),
        lambda p: p[0] * COLUMN + p[1] * T + p[2],
        lambda p: (p[0] + p[1] * COLUMN) * np.sin(T) + p[2],
        lambda p: p[0] * np.exp(-p[1] * COLUMN) + p[2] + 0 * T,
    ],
    ids=["spot", "plane", "separable", "stripes"],
)
def test_a_square_image_is_fitted(image, noise, rng):
    observed = image([3, 2, 1.5]) + rng.normal(0, noise, (30, 30))
    fit = least_squares(lambda p: image(p) - observed, [2, 1.5, 1])
    assert fit.success
    np.testing.assert_allclose(fit.x, [3, 2, 1.5], atol=0.02)


def test_all_pairs_can_be_fitted_when_flattened():
    fit = least_squares(lambda p: (p[0] * COLUMN + p[1] - Y).ravel(), [1, 1])
    np.testing.assert_allclose(fit.x, [0, Y.mean()], atol=1e-8)


IS_BAD = np.arange(30) % 4 == 1
MASKED = np.ma.array(np.where(IS_BAD, np.nan, Y), mask=IS_BAD)
DESIGN = np.c_[T, np.ones(30)]


@pytest.mark.parametrize(
    ("residual", "jac"),
    [
        (lambda p: line(p) - MASKED, None),
        (lambda p: MASKED - line(p), None),
        (lambda p: np.ma.array(line(p) - Y - 99 * IS_BAD, mask=IS_BAD), None),
        (lambda p: [(line(p) - MASKED)[:10].reshape(2, 5), *(line(p) - MASKED)[10:]], None),
        (lambda p: line(p) - MASKED, lambda p: DESIGN),
        (lambda p: line(p) - MASKED, lambda p: DESIGN[~IS_BAD]),
        (lambda p: line(p) - MASKED, lambda p: scipy.sparse.coo_array(DESIGN)),
        (lambda p: line(p) - MASKED, lambda p: aslinearoperator(DESIGN)),
    ],
)
def test_masked_entries_are_left_out(residual, jac):
    fit = least_squares(residual, [0, 0], jac)
    expected, covariance = np.polyfit(T[~IS_BAD], Y[~IS_BAD], 1, cov=True)
    assert (fit.success, len(fit.fun)) == (True, 22)
    np.testing.assert_allclose(fit.x, expected, rtol=1e-7)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-6)


def test_a_mask_cannot_hide_points_outside_the_domain():
    def residual(p):
        return np.ma.log(T + p[0]) - np.log(T + 0.01)

    np.testing.assert_allclose(least_squares(residual, [5]).x, [0.01])
    with pytest.raises(gnopt.InputError, match="masked at x0 but not elsewhere"):
        least_squares(residual, [-1e-3])
    with pytest.raises(gnopt.InputError, match="all of it is masked"):
        least_squares(residual, [-9])


def operator_with(held):
    band = scipy.sparse.diags_array([np.full(250, 2.0), np.ones(249)], offsets=[0, 1])
    J = scipy.sparse.vstack([band, scipy.sparse.eye_array(250)]).tocsr()
    operator = LinearOperator(J.shape, lambda v: (held, J @ v)[1], lambda u: J.T @ u, dtype=float)
    return least_squares(lambda x: J @ x - np.sin(np.arange(500)), np.zeros(250), lambda x: operator)


@pytest.mark.parametrize(
    "make",
    [
        lambda: least_squares(lambda p: line(p) - Y, [0, 0], loss="huber", f_scale=0.1),
        lambda: least_squares(lambda x: [broyden_tridiagonal(x), x / 10], -np.ones(100)),
        lambda: operator_with(None),
        lambda: operator_with(threading.Lock()),
    ],
    ids=["closure", "traced operator", "operator of lambdas", "operator that cannot travel"],
)
def test_a_fit_pickles(make, monkeypatch):
    monkeypatch.setattr(traced, "DENSE_ENTRIES", 1000)
    fit = make()
    copy = pickle.loads(pickle.dumps(fit))
    assert (copy.success, copy.history) == (True, fit.history)
    np.testing.assert_allclose(copy.jac @ fit.x, fit.jac @ fit.x)
    np.testing.assert_allclose(copy.standard_errors, fit.standard_errors)


@pytest.mark.slow
def test_a_large_fit_returns_from_a_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fit = pool.submit(least_squares, broyden_tridiagonal, -np.ones(3000)).result()
    assert fit.success
    np.testing.assert_allclose((fit.jac @ np.ones(3000))[1:-1], -4 * fit.x[1:-1])


def test_a_loss_that_rejects_every_point_gives_no_root():
    def biweight(z):
        inside = np.maximum(1 - z, 0)
        return np.array([(1 - inside**3) / 3, inside**2, -2 * inside])

    assert least_squares(lambda p: line(p) - Y, [-5, -5], loss=biweight).status == "stalled"
    assert least_squares(lambda p: line(p) - Y, [2, 1], loss=biweight).success
