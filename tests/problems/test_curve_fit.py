"""``curve_fit`` against SciPy's."""

import functools

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from scipy.optimize import Bounds, OptimizeWarning

import gnopt
from gnopt import curve_fit

X = np.linspace(0, 4, 30)
Y = 2.5 * np.exp(-1.3 * X) + 0.5 + np.random.default_rng(0).normal(0, 0.05, 30)
SIGMA = 0.05 + 0.02 * X
CORRELATED = np.outer(SIGMA, SIGMA) * 0.6 ** abs(np.subtract.outer(np.arange(30), np.arange(30)))
X_WITH_GAP = np.where(np.arange(30) == 4, np.nan, X)
Y_WITH_GAP = np.where(np.arange(30) == 9, np.nan, Y)
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


def decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def decay_jacobian(x, a, b, c):
    return np.column_stack([np.exp(-b * x), -a * x * np.exp(-b * x), np.ones_like(x)])


def of_two_rows(x, a, b, c):
    return a * np.exp(-b * x[0]) + c * x[1]


CALLS = {
    "plain": {},
    "lists": {"xdata": list(X), "ydata": list(Y), "p0": (2, 1, 0)},
    "integers": {"xdata": np.arange(30), "ydata": np.rint(40 * Y).astype(int), "p0": [90, 0.1, 20]},
    "float32": {"xdata": X.astype(np.float32), "ydata": Y.astype(np.float32)},
    "series": {"xdata": pd.Series(X, index=X + 7), "ydata": pd.Series(Y), "sigma": pd.Series(SIGMA)},
    "rows": {"f": of_two_rows, "xdata": (X, np.cos(X))},
    "dict": {"f": of_two_rows, "xdata": {0: X, 1: np.cos(X)}},
    "frame": {"f": of_two_rows, "xdata": pd.DataFrame({0: X, 1: np.cos(X)})},
    "no xdata": {"f": lambda _, *p: decay(X, *p), "xdata": None, "p0": [1, 1, 1]},
    "partial": {"f": functools.partial(decay, c=0.5)},
    "constant": {"f": lambda x, a: a, "p0": 3},
    "listed values": {"f": lambda x, a, b: [a * t + b for t in x]},
    "one sigma": {"sigma": 0.3, "absolute_sigma": True},
    "sigmas": {"sigma": SIGMA},
    "absolute sigmas": {"sigma": list(SIGMA), "absolute_sigma": True},
    "covariance": {"sigma": CORRELATED, "absolute_sigma": True},
    "active bounds": {"bounds": (0, [3, 1, 0.5]), "method": "dogbox"},
    "one-sided bounds": {"bounds": Bounds([2, -np.inf, -np.inf], [np.inf, 3, np.inf])},
    "gaps": {"xdata": X_WITH_GAP, "ydata": Y_WITH_GAP, "sigma": CORRELATED, "nan_policy": "omit"},
    "gaps in rows": {"f": of_two_rows, "xdata": [X, X_WITH_GAP], "sigma": SIGMA, "nan_policy": "omit"},
    "jac": {"jac": decay_jacobian, "sigma": SIGMA},
    "jac and covariance": {"jac": decay_jacobian, "sigma": CORRELATED, "method": "trf"},
    "col_deriv": {"jac": lambda *arguments: decay_jacobian(*arguments).T, "col_deriv": True},
    "robust": {"method": "trf", "loss": "soft_l1", "f_scale": 0.05},
    "leastsq's keywords": {"maxfev": 500, "diag": [1, 2, 3]},
}


@pytest.mark.parametrize("name", CALLS)
def test_the_answer_is_scipys(name):
    call = {"f": decay, "xdata": X, "ydata": Y} | CALLS[name]
    expected, expected_covariance = scipy.optimize.curve_fit(**call, **TIGHT)
    popt, pcov, details, _, _ = curve_fit(**call, full_output=True)
    np.testing.assert_allclose(popt, expected, rtol=1e-5)
    np.testing.assert_allclose(pcov, expected_covariance, rtol=1e-3)
    assert details["fit"].derivatives == ("supplied" if "jac" in call else "traced")


def test_long_data_and_very_different_units(rng):
    x = np.linspace(0, 1, 9000)
    y = 3 * x + 2 + rng.normal(size=9000)
    units = np.array([1e-12, 1e12])
    popt, pcov = curve_fit(lambda x, a, b: a * units[0] * x + b * units[1], x, y)
    expected, expected_covariance = np.polyfit(x, y, 1, cov=True)
    np.testing.assert_allclose(popt * units, expected, rtol=1e-7)
    np.testing.assert_allclose(pcov * np.outer(units, units), expected_covariance, rtol=1e-7)


def test_the_full_output():
    _, _, expected, _, _ = scipy.optimize.curve_fit(decay, X, Y, sigma=SIGMA, full_output=True, **TIGHT)
    popt, _, details, message, flag = curve_fit(decay, X, Y, sigma=SIGMA, full_output=True)
    assert (flag, message) == (1, details["fit"].message)
    assert details.keys() >= expected.keys()
    np.testing.assert_allclose(details["fvec"], expected["fvec"], atol=1e-5)
    R = np.triu(details["fjac"].T[:3])
    J = (decay_jacobian(X, *popt) / SIGMA[:, None])[:, details["ipvt"]]
    np.testing.assert_allclose(R.T @ R, J.T @ J)
    assert [line.split()[0] for line in str(details["fit"]).splitlines()[-3:]] == ["a", "b", "c"]


def test_missing_points_are_left_out_whatever_xdata_is():
    expected = curve_fit(decay, np.delete(X, 9), np.delete(Y, 9))
    masked = np.ma.array(np.nan_to_num(Y_WITH_GAP, nan=1e6), mask=np.isnan(Y_WITH_GAP))
    for found in [
        curve_fit(decay, X, masked),
        curve_fit(decay, pd.Series(X), pd.Series(Y_WITH_GAP), nan_policy="omit"),
        curve_fit(lambda x, *p: decay(x["t"], *p), {"t": X}, Y_WITH_GAP, [1, 1, 1], nan_policy="omit"),
    ]:
        np.testing.assert_allclose(found[0], expected[0], rtol=1e-7)
        np.testing.assert_allclose(found[1], expected[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "points", "is_open"),
    [
        (lambda x, a, b, c, d: decay(x, a * d, b, c), slice(None), [True, False, False, True]),
        (lambda x, a, b, c, unused: decay(x, a, b, c), slice(None), [False, False, False, True]),
        (decay, [0, 8, 29], [True] * 3),
    ],
    ids=["redundant", "unused", "no freedom"],
)
def test_an_undetermined_covariance_is_infinite(f, points, is_open):
    with pytest.warns(OptimizeWarning, match="Covariance of the parameters could not be estimated") as caught:
        _, pcov = curve_fit(f, X[points], Y[points])
    assert list(np.isinf(pcov.diagonal())) == is_open
    assert caught[0].filename == __file__


def test_no_convergence_is_a_runtime_error_that_keeps_the_fit():
    with pytest.raises(RuntimeError, match="Optimal parameters not found") as caught:
        curve_fit(decay, X, Y, maxfev=2)
    assert isinstance(caught.value, gnopt.GnoptError)
    assert caught.value.solution.status == "max_iterations"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ydata": Y_WITH_GAP}, r"ydata\[9\] is nan"),
        ({"xdata": X_WITH_GAP, "nan_policy": "raise"}, "xdata contains NaN"),
        ({"nan_policy": "propagate"}, "unknown nan_policy"),
        ({"xdata": [], "ydata": []}, "ydata is empty"),
        ({"ydata": Y * 1j}, "complex"),
        ({"ydata": Y[:-1]}, r"shape \(30,\), but ydata has shape \(29,\)"),
        ({"ydata": Y[:, None]}, r"ydata has shape \(30, 1\)"),
        ({"xdata": X[:2], "ydata": Y[:2]}, "2 points cannot determine 3"),
        ({"f": lambda x, *p: x}, "pass p0"),
        ({"p0": [1, 1, 9], "bounds": (0, 5)}, r"p0\[2\] is 9.0, which is outside"),
        ({"bounds": (1, 0)}, "no value is within"),
        ({"bounds": (0, 5), "method": "lm"}, "takes no bounds"),
        ({"sigma": SIGMA[1:]}, "sigma has shape"),
        ({"sigma": X}, "sigma is 0.0"),
        ({"sigma": np.ma.masked_greater(SIGMA, 0.1)}, "sigma is nan"),
        ({"sigma": -CORRELATED}, "positive definite"),
        ({"args": (1,)}, "no keyword 'args'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(gnopt.InputError, match=message):
        curve_fit(**{"f": decay, "xdata": X, "ydata": Y} | change)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_broken_line_whose_best_break_is_at_a_data_point(jac):
    x = np.arange(12.0)
    y = abs(x - 5) + np.random.default_rng(0).normal(0, 0.05, 12)
    y[5] -= 1

    def broken_line(x, level, left, right, corner):
        return level + left * np.minimum(x - corner, 0) + right * np.maximum(x - corner, 0)

    popt, pcov = curve_fit(broken_line, x, y, [0, -1, 1, 4.3], jac=jac, max_nfev=np.inf)
    design = np.column_stack([np.ones(12), np.minimum(x - 5, 0), np.maximum(x - 5, 0)])
    np.testing.assert_allclose(popt, [*np.linalg.lstsq(design, y)[0], 5], rtol=1e-6)
    assert np.isfinite(pcov).all()
