"""Loops that write into arrays have the right derivatives, and record work in proportion to their length."""

import math

import numpy as np
import pytest

from gnopt import autodiff
from gnopt.autodiff.tracing import trace
from gnopt.backend import to_host
from tests.autodiff.loops import WRITING_LOOPS, complex_step_jacobian

POINT = np.array([0.6, -0.3, 0.8])


@pytest.mark.parametrize("name", WRITING_LOOPS)
def test_derivatives_of_loops(name):
    def f(p):
        return WRITING_LOOPS[name](p, 45)

    expected = complex_step_jacobian(f, POINT)
    value, pullback = autodiff.vjp(f, POINT)
    weights = np.cos(np.arange(value.size)).reshape(value.shape)
    np.testing.assert_allclose(value, f(POINT), rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(autodiff.jacobian(f)(POINT), expected, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(autodiff.jvp(f, POINT, POINT)[1], expected @ POINT, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(pullback(weights), np.tensordot(weights, expected, value.ndim), rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["recurrence", "rows", "window", "through_views", "appended"])
def test_loops_keep_their_device_and_precision(xp, name, dtype):
    def f(p):
        return WRITING_LOOPS[name](p, 6)

    J = autodiff.jacobian(f)(xp.asarray(POINT, dtype))
    assert isinstance(J, xp.ndarray)
    assert J.dtype == f(POINT.astype(dtype)).dtype
    np.testing.assert_allclose(to_host(J), complex_step_jacobian(f, POINT), atol=1e-5)


@pytest.mark.parametrize("name", ["recurrence", "rows", "window"])
def test_second_derivatives_of_loops(name):
    gradient = autodiff.grad(lambda p: np.sum(WRITING_LOOPS[name](p, 12) ** 2))
    direction = np.array([1.0, 2.0, -1.0])
    expected = (gradient(POINT + 1e-6 * direction) - gradient(POINT - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(autodiff.jvp(gradient, POINT, direction)[1], expected, rtol=1e-6)


def recorded_work(function):
    """Return the number of entries and operands in the trace of a function."""
    graph, _ = trace(function, POINT)
    return sum(math.prod(operation.shape) + len(operation.operands) for operation in graph.operations)


@pytest.mark.parametrize("name", sorted(WRITING_LOOPS.keys() - {"history"}))
def test_work_is_linear_in_the_length(name):
    loop = WRITING_LOOPS[name]
    for function in (loop, lambda p, n: autodiff.grad(lambda q: np.sum(loop(q, n)))(p)):
        short = recorded_work(lambda p, function=function: function(p, 40))
        long = recorded_work(lambda p, function=function: function(p, 160))
        assert long < 4.6 * short


def test_reading_all_earlier_entries_joins_few_pieces():
    graph, _ = trace(lambda p: WRITING_LOOPS["history"](p, 300), POINT)
    assert sum(len(operation.operands) for operation in graph.operations) < 50 * 300


@pytest.mark.parametrize("seed", range(25))
def test_random_reads_and_writes_of_a_large_array(seed):
    def f(p):
        rng = np.random.default_rng(seed)
        y = np.sin(p[0] * np.arange(108.0)).reshape(9, 12) * p[1]
        views = [y, y.T, y[::-1, 2:], y[1:, ::-2]]

        def index(view):
            row, column = (int(rng.integers(-length, length)) for length in view.shape)
            rows = rng.integers(0, len(view), 4)
            choices = [(row, column), row, (..., column), (rows, column), (slice(row, None, -2), column)]
            choices += [(slice(2), slice(1, 4)), (rows, rows % 3), (row, column, ...), (row, slice(0))]
            return choices[rng.integers(len(choices))]

        total = p[2]
        for _ in range(25):
            source, target = (views[k] for k in rng.integers(0, 4, 2))
            read = source[index(source)]
            where = index(target)
            target[where] = [np.cos(total), 0.25, target[where] * p[2]][rng.integers(3)]
            total = 0.5 * total + 0.1 * np.sum(read * np.cos(np.arange(read.size)).reshape(read.shape))
        return y + total

    np.testing.assert_allclose(autodiff.jacobian(f)(POINT), complex_step_jacobian(f, POINT), atol=1e-11)


def test_a_constant_with_nan_is_kept_once_until_it_changes():
    for length in (5, 5000):
        data = np.full(length, np.nan)

        def f(p, data=data):
            first = p[0] * data + p[1] * data
            data[0] = 1
            return first + p[2] * data

        assert len(trace(f, POINT)[0].constants) == 2


def test_equal_numbers_of_other_types_or_signs_stay_apart():
    def f(p):
        return np.stack([np.arctan2(p[0] * 0.0, -1), np.arctan2(p[0] * -0.0, -1)])

    np.testing.assert_array_equal(autodiff.vjp(f, POINT)[0], [np.pi, -np.pi])
    graph, values = trace(lambda p: (p * np.float64(2)).sum() * 0 + p * 2.0, POINT.astype(np.float32))
    assert values[graph.operations[graph.outputs[0]].operands[1]].dtype == np.float32


def test_a_loop_of_take_and_add_at_records_only_the_entries_that_it_touches():
    def assembled(x):
        forces = np.zeros_like(x)
        for k in range(len(x) - 1):
            nodes = [k, k + 1, k]
            np.add.at(forces, nodes, np.take(x, nodes) ** 2)
        return forces

    x = np.linspace(1, 2, 300)
    graph, values = trace(assembled, x)
    np.testing.assert_allclose(values[graph.outputs[0]], assembled(x))
    assert sum(np.size(value) for value in values if getattr(value, "base", None) is None) < 100 * len(x)
    np.testing.assert_allclose(autodiff.grad(lambda x: assembled(x).sum())(x), 2 * assembled(x) / x)
