"""A derivative that follows a kept plan is the one that the rules give, whatever has changed since."""

import gc
import weakref

import numpy as np
import pytest

from gnopt import autodiff
from gnopt.autodiff import plans
from tests.autodiff.functions import BINARY, ON_AXES, PRODUCTS, UNARY, joined

CALLS = plans._CALLS_WITHOUT_PLAN + 2

CASES = {name: (function, [(2, 3)]) for name, function in UNARY.items()}
CASES |= {name: (function, [(2, 1), (3,)]) for name, function in BINARY.items()}
CASES |= {f"{name} on an axis": (lambda x, f=f: f(x, 1), [(2, 3)]) for name, f in ON_AXES.items()}
CASES |= {name: (function, shapes(2, 3, 2)) for name, (function, shapes) in PRODUCTS.items()}


@pytest.fixture(autouse=True)
def no_plans_yet():
    plans._history.cache_clear()


@pytest.mark.parametrize("name", CASES)
def test_a_plan_from_another_point_gives_the_same_bits(name, monkeypatch):
    plain, x = joined(*CASES[name])

    def derivatives(x):
        matrix = autodiff.jacobian(plain)(x)
        second = autodiff.hvp(lambda x: np.sum(np.sin(plain(x))), x, np.cos(x))
        return matrix, second

    monkeypatch.setattr(plans, "_CALLS_WITHOUT_PLAN", np.inf)
    expected = derivatives(x)
    monkeypatch.setattr(plans, "_CALLS_WITHOUT_PLAN", 0)
    derivatives(0.9 * x[::-1])
    np.testing.assert_equal(derivatives(x), expected)


def test_the_rules_are_not_applied_again(monkeypatch):
    gradient = autodiff.grad(lambda x: np.sum(np.sin(x)))
    for _ in range(CALLS):
        gradient(np.ones(3))
    monkeypatch.delattr(plans, "chain_rule")
    monkeypatch.delattr(plans, "linearize")
    np.testing.assert_array_equal(gradient(np.arange(3.0)), np.cos(np.arange(3.0)))


def test_data_numbers_indices_dtypes_and_branches_may_change():
    def function(x, data, exponent, index):
        sign = 1 if x[0] > 1 else -1
        return sign * np.sum(data * x**exponent) + x[index]

    rng = np.random.default_rng(0)
    for _ in range(120):
        x = rng.uniform(0.5, 1.5, 3).astype(rng.choice([np.float32, np.float64]))
        data = rng.standard_normal(3).astype(x.dtype)
        exponent = int(rng.integers(2, 4))
        index = int(rng.integers(3))
        expected = np.sign(x[0] - 1) * data * exponent * x ** (exponent - 1) + np.eye(3)[index]
        found = autodiff.grad(function)(x, data, exponent, index)
        assert found.dtype == x.dtype
        np.testing.assert_allclose(found, expected, atol=100 * np.finfo(x.dtype).eps)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_singular_point_after_regular_ones():
    lasting_zero = autodiff.grad(lambda x: np.sum(np.where(x > 0.5, np.sqrt(x), 0)))
    passing_zero = autodiff.grad(lambda x: np.sum(np.cos(np.sqrt(x))))
    for _ in range(CALLS):
        lasting_zero(np.array([1.0, 4.0]))
        passing_zero(np.array([1.0, 4.0]))
    np.testing.assert_array_equal(lasting_zero(np.array([0.0, 4.0])), [0, 0.25])
    np.testing.assert_allclose(passing_zero(np.array([0.0, 4.0])), [np.nan, -np.sin(2) / 4])


def test_a_singular_determinant_after_regular_ones():
    cofactors = autodiff.grad(np.linalg.det)
    for _ in range(CALLS):
        cofactors(np.eye(2))
    np.testing.assert_allclose(cofactors(np.array([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]])


def test_a_users_rule_is_asked_each_time():
    scaled = autodiff.primitive(lambda x: slope * x, lambda y, x: slope, name="scaled by a variable")
    for slope in range(2, 2 + CALLS):
        assert autodiff.grad(scaled)(1.0) == slope


def test_a_constant_function_in_any_number_of_directions():
    for _ in range(CALLS):
        np.testing.assert_array_equal(autodiff.jacobian(lambda x: np.floor(x[:2]))(np.ones(3) / 2), 0)
        np.testing.assert_array_equal(autodiff.grad(lambda x: 2.0)(np.ones(3)), np.zeros(3), strict=True)


def test_no_data_are_kept():
    data = np.ones(5)
    data.flags.writeable = False  # So the trace holds this very array.
    for _ in range(CALLS):
        autodiff.hvp(lambda x, data=data: np.sum(np.sin(x * data)), data, data)
    reference = weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None
