"""A tape gives the value and the Jacobian of its function at other points than the traced one, or says no."""

import numpy as np
import pytest
import scipy.special

import gnopt
from gnopt import autodiff
from gnopt.autodiff.scalars import scalar_tape
from gnopt.autodiff.scalars.interpreter import Code
from gnopt.autodiff.tracer import PRIMITIVES
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import as_float
from gnopt.errors import TracingError
from tests.autodiff.loops import WRITING_LOOPS, complex_step_jacobian
from tests.autodiff.programs import FOLLOWED, compiled, generate

TRACED_AT = np.array([0.6, -0.3, 0.8])
ELSEWHERE = np.array([0.5, -0.4, 0.9])


def tape_of(function, x=TRACED_AT):
    def lengthened(p):
        unused = p.sum()
        for _ in range(200):
            unused = unused * 1
        return as_float(function(p), "the result")

    with np.errstate(all="ignore"):
        return scalar_tape(*trace(lengthened, x))


def assert_is_right(function, oracle=complex_step_jacobian):
    value, J, branches_hold = tape_of(function)(ELSEWHERE)
    assert branches_hold
    np.testing.assert_allclose(value, np.ravel(function(ELSEWHERE)), rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(J, oracle(function, ELSEWHERE).reshape(-1, 3), rtol=1e-7, atol=1e-8)


def differences(f, x):
    return np.stack([f(x + 1e-6 * unit) - f(x - 1e-6 * unit) for unit in np.eye(len(x))], axis=-1) / 2e-6


@pytest.mark.parametrize("name", WRITING_LOOPS)
def test_loops(name):
    assert_is_right(lambda p: WRITING_LOOPS[name](p, 40))


@pytest.mark.parametrize("name", Code.__members__)
def test_every_instruction(name):
    is_binary = getattr(vars(np).get(name), "nin", 1) == 2 or name == "scale"

    def f(p):
        operands = [abs(p), p[::-1]] if is_binary else [p * p if "log" in name or name == "sqrt" else p]
        return PRIMITIVES[name](*operands) * p[0]

    assert_is_right(f, differences)


def matrices(p):
    """Each has another order of pivots, and one has a zero in its corner."""
    return np.sin(np.arange(4 * 9).reshape(4, 3, 3) ** 2 * p) * p[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda p: np.linalg.solve(matrices(p), p[:, None] * np.arange(1, 3)),
        lambda p: np.linalg.inv(matrices(p)[0]) @ p,
        lambda p: np.linalg.det(matrices(p)),
        lambda p: matrices(p) @ matrices(p)[1].T,
        lambda p: np.cumsum(matrices(p), axis=1) + matrices(p).sum(axis=(0, 2)),
        lambda p: np.pad(matrices(p)[::-2, 1:, 0], 1) + p[:0].sum(),
        lambda p: np.array([np.array([p[0], 2.0]) * p[1], [p[2], np.exp(p[0])]]),
    ],
)
def test_operations_on_small_arrays(function):
    assert_is_right(function)


def test_more_parameters_than_directions_at_once():
    x = np.linspace(1, 2, 19)
    J = tape_of(np.cumsum, x)(x).jacobian
    np.testing.assert_array_equal(J, np.tri(19))


def test_dropped_branches_and_lasting_zeros_leave_no_nan():
    with np.errstate(invalid="ignore"):
        assert_is_right(lambda p: np.where((p > 0) & ~(p > 5), np.sqrt(p), p**2), differences)
    assert_is_right(lambda p: np.sqrt(p[0] * np.arange(3.0)), differences)
    assert np.isnan(tape_of(lambda p: np.cos(np.sqrt(p)))(np.zeros(3)).jacobian).any()


def test_another_branch_is_noticed():
    tape = tape_of(lambda p: p * max(p[0], p[2]))
    assert tape(ELSEWHERE).branches_hold
    assert not tape(ELSEWHERE[::-1]).branches_hold
    np.testing.assert_array_equal(tape.value_at(ELSEWHERE), ELSEWHERE * 0.9)
    assert tape.value_at(ELSEWHERE[::-1]) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda p: p.astype(np.float32) * 3,
        lambda p: (p * 1j).real,
        lambda p: ((p > 0) + (p > -1)) * p,
        lambda p: scipy.special.wofz(p).real,
        lambda p: p[0] * np.ones(100_000),
    ],
)
def test_unsuited_graphs_have_no_tape(function):
    assert tape_of(function) is None


def test_the_jacobian_of_a_loop_is_still_verified_and_careful():
    def loop(p, last):
        y = np.array([p[0], p[1]])
        for _ in range(100):
            y = y + 0.01 * np.array([y[1], -p[2] * y[0]])
        return last(np.stack(y), p)

    def smooth(p):
        return loop(p, lambda y, _: y)

    np.testing.assert_allclose(autodiff.jacobian(smooth)(TRACED_AT), complex_step_jacobian(smooth, TRACED_AT))
    with pytest.raises(TracingError, match="equal"):
        autodiff.jacobian(loop)(TRACED_AT, lambda y, p: 0.6 * y if p[0] == 0.6 else p[0] * y)
    J = autodiff.jacobian(loop)(TRACED_AT, lambda y, p: y + np.sqrt((p[0] - 0.6) ** 2))
    np.testing.assert_allclose(J, complex_step_jacobian(smooth, TRACED_AT))


@pytest.mark.parametrize("has_threshold", [False, True])
def test_a_fit_through_a_loop_is_traced_again_only_on_other_branches(has_threshold):
    traces = []

    def model(p):
        y = np.zeros_like(p, shape=80)
        for i in range(1, 80):
            y[i] = p[0] * y[i - 1] + p[1] * np.sin(i / 5) + p[2]
            if has_threshold and y[i] < 0:
                y[i] *= 0.5
        return y

    def residual(p):
        traces.append(type(p) is not np.ndarray)
        return model(p) - model(TRACED_AT * [1, 1, 0.1])

    fit = gnopt.least_squares(residual, [0.3, -1.0, 0.5])
    np.testing.assert_allclose(fit.x, TRACED_AT * [1, 1, 0.1], rtol=1e-8)
    np.testing.assert_allclose(fit.jac, differences(model, fit.x), atol=1e-7)
    assert (sum(traces) > 1) == has_threshold


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_random_programs(count):
    taped = 0
    for seed in range(count):
        source, x = generate(seed, FOLLOWED)
        f = compiled(source)
        # The programs end with a complex factor, which this weighing leaves out.
        f.__globals__["weighed"] = lambda a, k: np.sum(
            a * np.cos(k + np.arange(np.size(a))).reshape(np.shape(a))
        )
        if np.iscomplexobj(f(x.copy())):
            continue
        nearby = x * 1.001
        try:
            value, slope = autodiff.jvp(f, nearby, np.cos(7 * x))
            tape = tape_of(f, x)
        except TracingError:
            continue
        if tape is not None and tape(nearby).branches_hold:
            taped += 1
            np.testing.assert_allclose(tape(nearby).value, [value], rtol=1e-9, atol=1e-9, err_msg=source)
            found = tape(nearby).jacobian @ np.cos(7 * x).ravel()
            np.testing.assert_allclose(found, [slope], atol=1e-8, err_msg=source)
    assert taped > count / 3


@pytest.mark.parametrize("name", WRITING_LOOPS)
def test_the_jacobian_of_a_loop_s_jacobian(name):
    """The inner derivative's operations have a leading axis of directions."""
    inner = autodiff.jacobian(lambda p: WRITING_LOOPS[name](p, 12))
    expected = differences(inner, TRACED_AT)
    np.testing.assert_allclose(autodiff.jacobian(inner)(TRACED_AT), expected, rtol=1e-5, atol=1e-6)


def test_a_product_of_masks_is_a_truth_value():
    def f(p):
        for _ in range(100):
            p = np.sin(p) * ((p > -9) @ (p > -9))
        return p

    np.testing.assert_allclose(autodiff.jacobian(f)(TRACED_AT), differences(f, TRACED_AT), atol=1e-8)
