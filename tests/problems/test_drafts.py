"""Cheaper Jacobians may steer a fit from afar, but its ending and its errors rest on the full one."""

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize

from gnopt import least_squares
from gnopt.autodiff.tracer import Tracer
from gnopt.problems.least_squares.jacobians import Jacobians

T = np.linspace(0.1, 4, 40)
SHOCKS = np.random.default_rng(0).standard_normal(150)
Y = 3 * np.exp(-1.3 * T) + 0.5 + 0.01 * SHOCKS[:40]


def decay(p, observed=Y):
    return p[0] * np.exp(-p[1] * T) + p[2] - observed


def decay_jacobian(p):
    return np.column_stack([np.exp(-p[1] * T), -p[0] * T * np.exp(-p[1] * T), np.ones_like(T)])


def threshold_series(p):
    y = 0.0
    series = []
    for shock in SHOCKS:
        y = (p[0] if y > 0 else p[2]) * y + p[1] * shock
        series.append(y)
    return np.array(series)


def test_forward_differences_save_evaluations_and_cost_no_accuracy(monkeypatch):
    fit = least_squares(decay, [1, 3, 1], "2-point")
    monkeypatch.setattr(Jacobians, "draft_at", lambda *_: None)
    central = least_squares(decay, [1, 3, 1], "2-point")
    exact = least_squares(decay, [1, 3, 1], decay_jacobian)
    assert fit.success
    assert fit.nfev <= central.nfev - 9
    np.testing.assert_allclose(fit.x, exact.x, rtol=1e-10)
    np.testing.assert_allclose(fit.standard_errors, exact.standard_errors, rtol=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"max_iterations": 2},
        {"max_nfev": 4},
        {"callback": lambda x, iteration: iteration.iteration == 2},
        {"tol": 0.5},
        {"ftol": 0.1},
        {"loss": "cauchy", "f_scale": 0.01},
        {"bounds": (0, [2, 5, 5])},
        {"args": (decay([3, 1.3, 0.5], 0),)},
    ],
)
def test_no_ending_leaves_a_forward_difference(options):
    fit = least_squares(decay, [1, 3, 1], "2-point", **options)
    expected = least_squares(decay, fit.x, lambda p, *_: decay_jacobian(p), **options | {"max_iterations": 0})
    # A forward difference is off by about 10⁻⁶.
    np.testing.assert_allclose(fit.jac, expected.jac, atol=1e-8)


def test_a_loop_whose_branches_flip_is_traced_at_the_start_and_the_end():
    observed = threshold_series([0.8, 1, 0.4]) + 0.05 * SHOCKS[::-1]
    kinds = []

    def residual(p):
        kinds.append(type(p))
        return threshold_series(p) - observed

    fit = least_squares(residual, [0.3, 0.5, 0.9])
    assert (fit.success, fit.derivatives) == (True, "traced")
    assert sum(issubclass(kind, Tracer) for kind in kinds) == 2
    expected = scipy.optimize.least_squares(residual, fit.x, "3-point", ftol=1e-14, xtol=1e-14, gtol=1e-14)
    np.testing.assert_allclose(fit.x, expected.x, rtol=1e-8)
    np.testing.assert_allclose(fit.jac, expected.jac, atol=1e-7)


def test_a_fit_through_an_integrator_does_not_linger_in_its_noise():
    def model(p):
        def rates(y, _):
            return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]

        return scipy.integrate.odeint(rates, [10.0, 5.0], np.linspace(0, 10, 75)).ravel()

    truth = np.array([1.1, 0.4, 0.4, 0.1])
    observed = model(truth) + 0.2 * SHOCKS
    fits = [least_squares(lambda p: model(p) - observed, share * truth) for share in np.linspace(0.9, 1.1, 8)]
    assert all(fit.success for fit in fits)
    # The integrator leaves noise of 3e-10 in the cost, which hides about 1e-4 of a standard error.
    assert (np.ptp([fit.x for fit in fits], axis=0) < 1e-3 * fits[0].standard_errors).all()
    # These steps could only be told from none by chance.
    smothered = [sum(iteration.damping > 1e3 for iteration in fit.history) for fit in fits]
    assert np.median(smothered) <= 3  # About one start in seven still lingers, and rounding decides which.
