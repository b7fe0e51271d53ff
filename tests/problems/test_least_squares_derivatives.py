"""A fit and its standard errors are those of the function as plain NumPy runs it, whatever its trace says."""

import functools
import math
import types
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse

import gnopt
from gnopt import least_squares
from gnopt.problems.least_squares import kept_state, traced
from tests.problems.hard_fits import broyden_tridiagonal

T = np.linspace(0.1, 4, 40)
NOISE = np.random.default_rng(0).normal(0, 0.01, 40)
Y = 3 * np.exp(-1.3 * T) + 0.5 + NOISE


def decay(p):
    return p[0] * np.exp(-p[1] * T) + p[2] - Y


def assert_same_fit(fit, exact_residual, start, within=0.01):
    """Compare with SciPy's fit, by complex steps, of a residual that has no such trouble."""
    expected = scipy.optimize.least_squares(exact_residual, start, "cs", ftol=1e-14, xtol=1e-14, gtol=1e-14)
    rows, count = expected.jac.shape
    variances = np.linalg.inv(expected.jac.T @ expected.jac).diagonal() * 2 * expected.cost / (rows - count)
    assert fit.success, fit.message
    np.testing.assert_array_less(abs(fit.x - expected.x), within * np.sqrt(variances))
    np.testing.assert_allclose(fit.standard_errors, np.sqrt(variances), rtol=within)


def spoil_the_trace(monkeypatch, factors):
    """Make the tracer wrong: each column of its Jacobian is off by one of ``factors(x)``."""
    at = traced.TracedJacobians.at
    monkeypatch.setattr(
        traced.TracedJacobians, "at", lambda self, x, r: at(self, x, r).scaled_columns(1.0 * factors(x))
    )


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize(("column", "factor"), [(0, 1.01), (17, 0.99), (39, 0), (8, -1)])
def test_one_wrong_column_among_many_of_all_scales(monkeypatch, rng, column, factor, bounded):
    units = 10.0 ** rng.integers(-8, 9, 40)
    A = rng.standard_normal((120, 40))
    y = np.sinh(A @ rng.uniform(0.05, 0.1, 40)) + rng.normal(0, 0.01, 120)

    def residual(p):
        assert not bounded or (p >= 0).all()
        return np.sinh(A @ (p / units)) - y

    expected = least_squares(residual, np.zeros(40), bounds=(0 if bounded else -np.inf, np.inf))
    spoil_the_trace(monkeypatch, lambda x: np.where(np.arange(40) == column, factor, 1))
    fit = least_squares(residual, np.zeros(40), bounds=(0 if bounded else -np.inf, np.inf))
    assert (expected.derivatives, fit.derivatives, fit.success) == ("traced", "finite differences", True)
    np.testing.assert_allclose(fit.x, expected.x, rtol=1e-6)
    np.testing.assert_allclose(fit.standard_errors, expected.standard_errors, rtol=1e-5)


def test_a_trace_that_is_wrong_only_near_the_end(monkeypatch):
    spoil_the_trace(monkeypatch, lambda x: np.array([1, 1.02 if x[0] > 2 else 1, 1]))
    fit = least_squares(decay, [1, 1, 1])
    assert fit.derivatives == "finite differences"
    assert_same_fit(fit, decay, [1, 1, 1], 1e-4)


def test_a_wrong_trace_behind_a_heavy_row_and_a_kink(monkeypatch):
    spoil_the_trace(monkeypatch, lambda x: np.array([1, 1.02, 1, 1]))
    fit = least_squares(lambda p: [decay(p), 1e5 * (p[0] + p[1] - 4.3), abs(p[3])], [1, 1, 1, 0])
    assert fit.derivatives == "finite differences"


def give_operators(monkeypatch):
    """Have a Jacobian of 100 columns count as neither small nor sparse."""
    for limit in ("DENSE_ENTRIES", "MOST_DENSIFIED_COLUMNS", "_SPARSE_SHARE"):
        monkeypatch.setattr(traced, limit, 0)


def test_a_wrong_operator(monkeypatch):
    give_operators(monkeypatch)

    def residual(x):
        return [broyden_tridiagonal(x), x / 10]

    expected = least_squares(residual, -np.ones(100))
    spoil_the_trace(monkeypatch, lambda x: np.where(np.arange(100) == 71, 1.01, 1))
    fit = least_squares(residual, -np.ones(100))
    assert isinstance(expected.jac, scipy.sparse.linalg.LinearOperator)
    assert (fit.derivatives, fit.success) == ("finite differences", True)
    np.testing.assert_allclose(fit.standard_errors, expected.standard_errors, rtol=1e-6)


def test_an_operator_with_a_wrong_transpose(monkeypatch):
    give_operators(monkeypatch)
    transposed = traced._TracedOperator._rmatvec
    factors = np.where(np.arange(100) == 71, 1.01, 1)
    monkeypatch.setattr(traced._TracedOperator, "_rmatvec", lambda J, u: factors * transposed(J, u))
    assert least_squares(broyden_tridiagonal, -np.ones(100)).derivatives == "finite differences"

    supplied = scipy.sparse.linalg.LinearOperator((300, 300), np.cumsum, np.cumsum, dtype=float)
    with pytest.raises(gnopt.InputError, match="not the transpose"):
        least_squares(np.cumsum, np.ones(300), lambda x: supplied)


def with_fresh_noise():
    rng = np.random.default_rng(1)
    return lambda p: decay(p) + rng.normal(0, 1e-5, 40)


@pytest.mark.parametrize(
    "residual",
    [
        lambda p: decay(p).astype(np.float32),
        lambda p: decay(p.astype(np.float32)),
        lambda p: (1e9 + decay(p)) - 1e9,
        with_fresh_noise(),
    ],
    ids=["float32 result", "float32 parameters", "cancellation", "noise"],
)
def test_roughness_does_not_count_against_a_trace(residual):
    fit = least_squares(residual, [1, 1, 1])
    assert fit.derivatives == "traced"
    assert_same_fit(fit, decay, [1, 1, 1], 0.05)


@pytest.mark.parametrize(
    ("residual", "start"),
    [
        (lambda p: p[0] * np.maximum(T - p[1], 0) + p[2] - 2 * np.maximum(T - 2, 0) - NOISE, [1, T[9], 0]),
        (lambda p: [decay(p), 0.1 * abs(p - 1)], [1, 1, 1]),
        (lambda p: np.clip(p[0] * T, 0.5, p[1]) - np.clip(T, 0.5, 3) - NOISE, [1.2, 2.5]),
        (lambda p: np.where(p[0] < T, p[1], 0) - (T > 2), [2.05, 0.5]),
        (lambda p: p[0] * np.sin(p[1] * T) + p[2] - 1e6 - np.sin(900 * T), [1, 900.01, 1]),
        (lambda p: p[0] + p[1] * np.exp(-((T + 2.45e6 - p[2]) ** 2)) - 1e4, [1, 1, 2.45e6 + 2]),
    ],
    ids=["hinge", "penalty", "clip", "jump", "high frequency", "narrow peak"],
)
def test_kinks_and_fine_detail_do_not_count_against_a_trace(residual, start):
    assert least_squares(residual, start, max_iterations=30).derivatives == "traced"


def cubic_root(p):
    """The u for which u³ + p₁u = p₀t, by Cardano's formula."""
    half = p[0] * T / 2
    w = (half + np.sqrt(half**2 + p[1] ** 3 / 27)) ** (1 / 3)
    return w - p[1] / (3 * w)


ROOTS = cubic_root([2.0, 1.5]) + NOISE


def bisected(p, steps, top=4.0):
    low = np.zeros(40)
    high = top + low
    for _ in range(steps):
        middle = (low + high) / 2
        is_above = middle**3 + p[1] * middle > p[0] * T
        low = np.where(is_above, low, middle)
        high = np.where(is_above, middle, high)
    return (low + high) / 2


@pytest.mark.parametrize("steps", [11, 14, 20, 30, 60])
@pytest.mark.parametrize("top", [lambda p: 4.0, lambda p: 1 + p[0] * T], ids=["fixed", "moving"])
def test_bisection(steps, top):
    fit = least_squares(lambda p: bisected(p, steps, top(p)) - ROOTS, [1, 1])
    assert fit.derivatives == "finite differences"
    assert_same_fit(fit, lambda p: cubic_root(p) - ROOTS, [1, 1], {11: 0.3, 14: 0.1}.get(steps, 0.02))


@pytest.mark.parametrize("steps", [20, 30, 40])
def test_bisection_on_exact_data(steps):
    fit = least_squares(lambda p: bisected(p, steps) - cubic_root([2.0, 1.5]), [1, 1])
    assert fit.success
    np.testing.assert_allclose(fit.x, [2, 1.5], atol=30 * 2.0**-steps)


def newton(p, u, tolerance=1e-12):
    for _ in range(50):
        excess = u**3 + p[1] * u - p[0] * T
        if abs(excess).max() < tolerance:
            break
        u = u - excess / (3 * u**2 + p[1])
    return u


@pytest.mark.parametrize("tolerance", [1e-12, 1e-5])
def test_a_warm_start(tolerance):
    u = np.ones(40)

    def residual(p):
        nonlocal u
        u = newton(p, u, tolerance)
        return u - ROOTS

    assert_same_fit(least_squares(residual, [1, 1]), lambda p: cubic_root(p) - ROOTS, [1, 1], 0.02)


def test_a_warm_start_survives_a_point_outside_the_domain():
    u = np.ones(40)

    def residual(p):
        u[:] = newton([p[0], np.sqrt(p[1])], u)
        return u - ROOTS

    assert_same_fit(
        least_squares(residual, [1, 1e-4]), lambda p: cubic_root([p[0], p[1] ** 0.5]) - ROOTS, [1, 1]
    )


def cache_in_a_closure():
    cache = {}

    def residual(p):
        if "rate" not in cache or cache["rate"] != p[1]:
            cache.update(rate=p[1], shape=np.exp(-p[1] * T))
        return p[0] * cache["shape"] + p[2] - Y

    return residual


def cache_that_is_always_written():
    cache = OrderedDict(p=np.zeros(3), r=None)

    def residual(p):
        has_moved = not np.array_equal(p, cache["p"])
        cache["p"] = p.copy()
        if has_moved:
            cache["r"] = decay(p)
        return cache["r"]

    return residual


class Simulator:
    __slots__ = ("last",)

    def __init__(self):
        self.last = np.zeros(40)

    def __call__(self, p):
        self.last = decay(p) + 0 * self.last
        return self.last


def state_in_a_module():
    module = types.ModuleType("simulation")
    module.last = 0
    namespace = {"simulation": module, "decay": decay, "__name__": "script"}

    def residual(p):
        simulation.last = decay(p) + 0 * simulation.last  # noqa: F821
        return simulation.last  # noqa: F821

    return types.FunctionType(residual.__code__, namespace)


def memoised():
    shape = functools.cache(lambda rate: np.exp(-rate * T))
    return lambda p: p[0] * shape(p[1]) + p[2] - Y


def buffer_that_accumulates():
    buffer = np.zeros(40)

    def residual(p):
        total = buffer
        total[:] = -Y
        total += p[0] * np.exp(-p[1] * T)
        total += p[2]
        return buffer

    return residual


def branch_on_type():
    return lambda p: decay(p) if isinstance(p, np.ndarray) else decay(p) + 1e-5 * np.sin(1e3 * p[1])


def catches_the_refusal():
    def residual(p):
        try:
            rate = math.fabs(p[1])
        except TypeError:
            rate = 1.0
        return decay([p[0], rate, p[2]])

    return residual


def with_pandas():
    t = pd.Series(T)
    shuffled = pd.Series(Y)[::-1]
    return lambda p: p[0] * np.exp(-p[1] * t) + p[2] - shuffled


@pytest.mark.parametrize(
    "make",
    [
        cache_in_a_closure,
        cache_that_is_always_written,
        Simulator,
        state_in_a_module,
        memoised,
        buffer_that_accumulates,
        branch_on_type,
        catches_the_refusal,
        with_pandas,
    ],
)
def test_residuals_that_mislead_a_tracer(make):
    residual = make()
    fit = least_squares(residual, [1, 1, 1])
    assert_same_fit(fit, decay, [1, 1, 1], 1e-4)
    np.testing.assert_allclose(residual(np.array([2.0, 3, 4])), decay([2, 3, 4]))


def test_a_log_of_the_calls_holds_plain_arrays():
    seen = []
    fit = least_squares(lambda p: seen.append(p) or decay(p), [1, 1, 1])
    assert (fit.derivatives, len(seen)) == ("traced", fit.nfev)
    assert all(type(p) is np.ndarray for p in seen)


def test_the_modulus_of_an_impedance():
    observed = np.hypot(2, 0.7 * T) + NOISE
    fit = least_squares(lambda p: abs(p[0] + 1j * T * p[1]) - observed, [1, 1])
    assert fit.derivatives == "traced"
    assert_same_fit(fit, lambda p: np.sqrt(p[0] ** 2 + (T * p[1]) ** 2) - observed, [1, 1], 1e-4)


def test_a_complex_residual_is_fitted_as_its_error_advises():
    def misfit(p):
        return p[0] + 1j * T * p[1] - (2 + 0.7j * T)

    with pytest.raises(gnopt.InputError, match=r"complex.*\[r.real, r.imag\]"):
        least_squares(misfit, [1, 1])
    np.testing.assert_allclose(least_squares(lambda p: [misfit(p).real, misfit(p).imag], [1, 1]).x, [2, 0.7])


def test_a_check_does_not_raise_where_the_fit_never_goes():
    def residual(p):
        if p[2] > 0.505:
            raise RuntimeError("the simulation diverged")
        return decay(p)

    assert_same_fit(least_squares(residual, [3, 1.3, 0.49]), decay, [1, 1, 1])


def test_oversized_requests_are_refused():
    with pytest.raises(gnopt.BudgetError, match="200,000 × 200,000 Jacobian by finite differences"):
        least_squares(lambda x: np.array(x, float) - 1, np.zeros(200_000))
    fit = least_squares(lambda x: x - 1, np.ones(200_000))
    with pytest.raises(gnopt.BudgetError, match="standard errors of 200,000 parameters"):
        _ = fit.standard_errors


def test_the_search_for_state_stays_out_of_installed_packages():
    def residual(p):
        assert p[0] < 1e9  # Under pytest, this names pytest's own modules.
        return p - 1

    assert len(kept_state._reachable([residual])) < 50


@pytest.mark.parametrize("floats", [1, 2, 3, 7, 1003])
def test_differences_between_bounds_that_are_a_few_floats_apart(floats):
    def residual(x):
        return [math.exp(x[0]) - 3, math.sin(x[1]) - 0.5, float(x[1]) - math.pi / 6]

    fit = least_squares(residual, [1, 0], bounds=([1, -9], [1 + floats * np.spacing(1.0), 9]))
    assert fit.status == "converged"
    assert np.allclose(fit.x, [1, math.pi / 6])
