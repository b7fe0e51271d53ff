"""``least_squares`` with SciPy's arguments and fields, and how a fit prints."""

import doctest
import inspect
import pickle
from collections import namedtuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from scipy.optimize import OptimizeWarning

import gnopt
from gnopt import least_squares
from tests.problems.hard_fits import brown_dennis, broyden_tridiagonal, wood

T = np.linspace(0, 4, 40)
Y = 3 * np.exp(-1.3 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 40)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(p, t=T, y=Y):
    return p[0] * np.exp(-p[1] * t) + p[2] - y


def cauchy(z):
    return np.array([np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2])


@pytest.fixture
def docstring_examples(monkeypatch):
    """Return a function that runs the examples of a SciPy function on gnopt, and gives their names."""
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: None)
    seeded = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: seeded(0 if seed is None else seed))

    def run(name):
        names = {}
        for example in doctest.DocTestParser().get_examples(getattr(scipy.optimize, name).__doc__):
            exec(example.source.replace("from scipy.optimize import", "from gnopt import"), names)
        assert names[name] is getattr(gnopt, name)
        return names

    yield run
    plt.close("all")


def test_the_examples_of_scipys_least_squares(docstring_examples):
    names = docstring_examples("least_squares")
    assert all(value.success for name, value in names.items() if name.startswith("res_"))
    np.testing.assert_allclose(names["res_2"].x, [1.22437075, 1.5])
    assert names["res_3"].optimality < 1e-10
    assert names["z"] == pytest.approx(0.5 + 0.5j)


def test_the_examples_of_scipys_curve_fit(docstring_examples):
    with pytest.warns(OptimizeWarning, match="Covariance"):  # One example has a redundant parameter.
        names = docstring_examples("curve_fit")
    np.testing.assert_allclose(names["popt"], [500000, 0.01, 15], rtol=1e-6)


@pytest.mark.parametrize("name", ["least_squares", "curve_fit"])
def test_the_arguments_are_in_scipys_order(name):
    expected = list(inspect.signature(getattr(scipy.optimize, name)).parameters)
    assert list(inspect.signature(getattr(gnopt, name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lm"},
        {"method": "dogbox", "bounds": scipy.optimize.Bounds([0, 1.5, 0], [2.5, 9, 9]), "x_scale": [1, 2, 3]},
        {"loss": cauchy, "f_scale": 0.03, "x_scale": "jac", "tr_solver": "exact", "tr_options": {}},
        {"jac": "cs", "max_nfev": 1e4},
    ],
    ids=["lm", "bounds", "loss", "cs"],
)
def test_the_fields_are_scipys(options):
    call = {"fun": decay, "x0": [1, 2, 1]} | options
    expected = scipy.optimize.least_squares(**call, **TIGHT)
    fit = least_squares(**call)
    assert set(fit) == set(expected)
    for field in ("x", "cost", "fun", "grad", "optimality", "active_mask", "success"):
        np.testing.assert_allclose(fit[field], expected[field], atol=1e-6, err_msg=field)


def test_a_fit_reads_as_a_dict_but_stays_one_object():
    fit = least_squares(decay, [1, 1, 1])
    assert dict(fit)["cost"] == dict(fit.items())["cost"] == fit.get("cost") == fit.cost
    assert "covariance" not in fit
    assert np.array([fit, fit])[1] is fit
    assert pd.DataFrame({"fit": [fit, fit]})["fit"][1] is fit
    assert "converged" in str(pd.DataFrame({"fit": [fit, fit]}))


def test_the_gradient_under_a_robust_loss_away_from_the_minimum():
    options = {"loss": "cauchy", "f_scale": 0.1}
    expected = scipy.optimize.least_squares(decay, [1, 2, 1], "cs", max_nfev=1, **options)
    fit = least_squares(decay, [1, 2, 1], max_iterations=0, **options)
    np.testing.assert_allclose(fit.grad, expected.grad)
    assert fit.optimality == pytest.approx(expected.optimality)


def test_a_loss_function_has_the_errors_of_its_named_twin_and_pickles():
    fit = pickle.loads(pickle.dumps(least_squares(decay, [1, 1, 1], loss=lambda z: cauchy(z), f_scale=0.05)))
    named = least_squares(decay, [1, 1, 1], loss="cauchy", f_scale=0.05)
    np.testing.assert_allclose(fit.covariance, named.covariance, rtol=1e-6)


@pytest.mark.parametrize("name", ["ftol", "xtol", "gtol"])
def test_a_loose_tolerance_ends_sooner_but_near_the_minimum(name):
    full = least_squares(brown_dennis, [25, 5, -5, -1])
    loose = least_squares(brown_dennis, [25, 5, -5, -1], **{name: 1e3})
    assert loose.success
    assert len(loose.history) < len(full.history)
    assert loose.cost == pytest.approx(full.cost, rel=1e-3)


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize("factor", [1, 100])
def test_a_loose_tolerance_does_not_end_beside_a_saddle(copies, factor):
    start = factor * np.repeat([[-3], [-1], [-3], [-1]], copies, axis=1)
    assert least_squares(wood, start, ftol=1e-4).cost < 1e-20


def test_tight_tolerances_lose_no_accuracy():
    fit = least_squares(decay, [1, 1, 1], **TIGHT)
    assert fit.success
    assert fit.optimality <= least_squares(decay, [1, 1, 1]).optimality


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_max_nfev_limits_the_points_that_are_tried(limit):
    fit = least_squares(brown_dennis, [25, 5, -5, -1], max_nfev=limit)
    assert (fit.status, fit.nfev) == ("max_iterations", limit)
    assert "max_nfev" in fit.message


@pytest.mark.parametrize("options", [{"jac": "2-point"}, {"jac": "3-point"}, {"diff_step": 1e-4}], ids=str)
def test_differences_on_request_never_trace(options):
    seen = []
    fit = least_squares(lambda p: seen.append(p) or decay(p), [1, 1, 1], **options)
    assert (fit.success, fit.derivatives) == (True, "finite differences")
    assert {type(p) for p in seen} == {np.ndarray}
    np.testing.assert_allclose(fit.x, least_squares(decay, [1, 1, 1]).x, rtol=1e-6)


def test_diff_step_is_the_relative_step():
    seen = []
    least_squares(lambda p: seen.append(p) or decay(p), [2, 1, 1], diff_step=[1e-3, 1e-4, 1e-4])
    assert any(np.allclose(p, [2.002, 1, 1], rtol=1e-12) for p in seen)


def test_a_pattern_saves_differences_and_a_wrong_one_makes_no_false_success():
    pattern = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(300, 300))
    fit = least_squares(broyden_tridiagonal, -np.ones(300), "3-point", jac_sparsity=pattern)
    assert fit.success
    assert fit.nfev < 300

    lacking = np.ones((40, 3))
    lacking[:20, 2] = 0
    fit = least_squares(decay, [1, 1, 1], "3-point", jac_sparsity=lacking)
    np.testing.assert_allclose(fit.x, least_squares(decay, [1, 1, 1]).x, rtol=1e-6)


@pytest.mark.parametrize("options", [{"workers": map}, {"tr_options": {"atol": 1e-3}}], ids=lambda o: str(*o))
def test_a_keyword_without_effect_says_why(options):
    with pytest.warns(OptimizeWarning, match="has no effect in gnopt: ") as caught:
        assert least_squares(decay, [1, 1, 1], **options).success
    assert caught[0].filename == __file__


def test_verbose(capsys):
    lengths = []
    for verbose in (0, 1, 2):
        fit = least_squares(decay, [1, 1, 1], verbose=verbose)
        lengths.append(len(capsys.readouterr().out.splitlines()))
    assert lengths == [0, 2, 3 + len(fit.history)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": decay}, "give only one"),
        ({"x0": None}, "needs x0"),
        ({"method": "newton"}, "unknown method"),
        ({"method": "lm", "loss": "huber"}, "no robust loss"),
        ({"jac": "4-point"}, "unknown jac"),
        ({"ftol": -1}, "ftol must be"),
        ({"x_scale": [1, 0, 1]}, "x_scale must be finite and above zero"),
        ({"diff_step": [1, 1]}, "diff_step must be a number or an array of shape"),
        ({"max_nfev": 0}, "max_nfev must be"),
        ({"jac_sparsity": np.ones((3, 40))}, r"jac_sparsity has shape \(3, 40\)"),
        ({"loss": np.log1p}, r"loss\(z\) has shape \(40,\)"),
        ({"verbose": 3}, "verbose must be"),
    ],
)
def test_bad_keywords_are_named(change, message):
    with pytest.raises(gnopt.InputError, match=message):
        least_squares(**{"fun": decay, "x0": [1, 1, 1]} | change)


@pytest.mark.parametrize(
    "x0", [namedtuple("Start", "height rate floor")(1, 1, 1), pd.Series({"height": 1, "rate": 1, "floor": 1})]
)
def test_a_fit_prints_its_names_values_and_errors(x0):
    fit = least_squares(decay, x0)
    names, values, errors = zip(*(line.split() for line in str(fit).splitlines()[-3:]), strict=True)
    assert names == ("height", "rate", "floor")
    np.testing.assert_allclose(np.array(values, float), fit.x, rtol=1e-7)
    np.testing.assert_allclose(np.array(errors, float), fit.standard_errors, rtol=1e-3)


def test_a_large_fit_prints_briefly_and_without_its_errors():
    fit = least_squares(lambda x: x - 2, np.zeros((50, 20)), lambda x: scipy.sparse.eye_array(1000), (0, 1))
    lines = repr(fit).splitlines()
    assert len(lines) < 20
    assert lines[-2].split() == ["x[49,", "19]", "1", "at", "its", "upper", "bound"]
    assert "standard_errors_of" in lines[-1]


def test_standard_errors_of_selects_as_numpy_does():
    fit = least_squares(lambda p: np.polyval(p.ravel(), T) - Y, np.zeros((2, 2)))
    errors = fit.standard_errors
    for indices in [2, -1, [3, 0, 3], [], slice(None, None, -2), range(2), [[0], [-3]], [True, False] * 2]:
        np.testing.assert_allclose(fit.standard_errors_of(indices), errors.ravel()[indices], strict=True)
    for indices in [np.eye(2, dtype=bool), (1, 0), np.s_[:, 1]]:
        np.testing.assert_allclose(fit.standard_errors_of(indices), errors[indices], strict=True)
    for indices in [4, [-5], 1.0, [True], "a", None, (0, 0, 0)]:
        with pytest.raises(gnopt.InputError, match="indices"):
            fit.standard_errors_of(indices)
