import math

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator

import gnopt
from experiments.benchmarks import nist_problems
from gnopt import autodiff, least_squares, nn
from tests.oracles import assert_close

T = np.linspace(0, 4, 40)
Y = 3 * np.exp(-1.3 * T) + 0.5 + np.random.default_rng(0).normal(0, 0.02, 40)
FIFTHS = np.arange(1, 21) / 5
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "cs"}


def decay(p, t=T, y=Y):
    return p[0] * np.exp(-p[1] * t) + p[2] - y


def opaque(function):
    """The same function in a form that cannot be traced."""
    return lambda p: function(np.array(p, float))


def converged(fit):
    assert (fit.success, fit.status) == (True, "converged"), fit.message
    return fit.x


@pytest.mark.skipif(not nist_problems.FOLDER, reason="set NIST_STRD to the folder of NIST's .dat files")
@pytest.mark.parametrize("wrap", [lambda function: function, opaque], ids=["traced", "differences"])
def test_nist_with_default_settings(wrap):
    jacobians = 0
    for name in nist_problems.MODELS:
        case = nist_problems.problem(name)
        for start in case.starts:
            fit = least_squares(wrap(case.residual), start)
            assert nist_problems.digits(converged(fit), case.certified) >= 6, name
            assert nist_problems.digits(fit.standard_errors, case.standard_errors) >= (
                2 if name == "Lanczos1" else 4
            ), name
            assert (fit.derivatives == "traced") == (wrap is not opaque), name
            jacobians += fit.njev
    assert jacobians < 2742


@pytest.mark.parametrize("wrap", [lambda function: function, opaque], ids=["traced", "differences"])
class TestHardCases:
    @pytest.mark.parametrize(
        ("residual", "start", "answer"),
        [
            (lambda b: b - 7, [1e-12], [7]),
            (lambda b: b - 7, [0], [7]),
            (lambda b: 1e-6 * (b - 7), [1], [7]),
            (lambda p: [1e-8 * p[0] - 1, 1e8 * p[1] - 1], [1, 1], [1e8, 1e-8]),
            (np.log, [10], [1]),
            (lambda b: np.exp(b) - 2, [50], [math.log(2)]),
            (lambda b: b - 1e-8, [1e10], [1e-8]),
            (lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1], [1, 1]),
            (lambda b: b * b - 4 if b[0] > 0 else b - 4, [-3], [2]),
        ],
    )
    def test_the_answer_at_any_scale(self, wrap, residual, start, answer):
        np.testing.assert_allclose(converged(least_squares(wrap(residual), start)), answer, rtol=1e-9)

    def test_a_start_at_the_minimum(self, wrap):
        fit = least_squares(wrap(lambda b: [b - 1, b + 1]), 0)
        assert (converged(fit), fit.njev, fit.cost) == (0, 1, 1)

    def test_parameters_that_cannot_be_told_apart(self, wrap):
        fit = least_squares(wrap(lambda p: (p[0] + p[1]) * T - 2 * T), [0.3, 5])
        assert (converged(fit).sum(), fit.rank) == (pytest.approx(2), 1)
        assert np.isinf(fit.standard_errors).all()

    def test_the_others_keep_their_errors(self, wrap):
        fit = least_squares(wrap(lambda p: decay([p[0] * p[1], p[2], p[3]])), [1, 2, 1, 0, 5])
        converged(fit)
        assert np.isinf(fit.standard_errors[[0, 1, 4]]).all()
        assert_close(fit.standard_errors[2:4], least_squares(decay, [1, 1, 0]).standard_errors[1:], 1e-6)

    @pytest.mark.parametrize(
        ("residual", "start", "cost"),
        [
            (lambda x: x**2 + 1, [1], 0.5),
            (lambda x: x, [1, -2], 0),
            (
                lambda x: [
                    x[0] + 10 * x[1],
                    5**0.5 * (x[2] - x[3]),
                    (x[1] - 2 * x[2]) ** 2,
                    10**0.5 * (x[0] - x[3]) ** 2,
                ],
                [3, -1, 0, 1],
                0,
            ),
            (
                lambda x: 2 + 2 * np.arange(1, 11) - np.exp(np.outer(x, np.arange(1, 11))).sum(axis=0),
                [0.3, 0.4],
                124.362 / 2,
            ),
            (
                lambda x, t=FIFTHS: (
                    (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2
                ),
                [25, 5, -5, -1],
                85822.2 / 2,
            ),
        ],
        ids=["singular", "origin", "Powell", "Jennrich-Sampson", "Brown-Dennis"],
    )
    def test_singular_jacobians_and_large_residuals(self, wrap, residual, start, cost):
        fit = least_squares(wrap(residual), start)
        converged(fit)
        assert fit.cost == pytest.approx(cost, rel=1e-5, abs=1e-30)

    @pytest.mark.parametrize(
        ("residual", "start", "bounds"),
        [
            (lambda p: [p[0] * p[1] - 1, p[2] - 1], [0, 0, 0], (-5, 5)),
            (lambda p: [p[0] ** 2 - 1, p[1]], [0, 0], ([-5, 0], 5)),
            (lambda p: p[0] * np.exp(-((T - p[1]) ** 2)) - np.exp(-((T - 2) ** 2)), [1, 100], (-999, 999)),
            (
                lambda p: (
                    np.exp(-p[0] * T / 4) - np.exp(-p[1] * T / 4) - p[2] * (np.exp(-T / 4) - np.exp(-2.5 * T))
                ),
                [0, 1000, 2000],
                (-np.inf, np.inf),
            ),
            (lambda p: np.sqrt(p) * T - 2 * T, [0], (0, 9)),
            (
                lambda p: p[0] * np.exp(-((T + 2.45e6 - p[1]) ** 2) / p[2]) - np.exp(-((T - 2) ** 2)),
                [0.8, 2.45e6 + 1.8, 0.6],
                (0, 1e7),
            ),
            (lambda p: p[0] + p[1] * (1.7e9 + 100 * T) - T, [0, 0], (-np.inf, np.inf)),
        ],
        ids=["saddle", "maximum", "peak far away", "Box", "steep bound", "Julian date", "Unix time"],
    )
    def test_awkward_starts_reach_the_root(self, wrap, residual, start, bounds):
        fit = least_squares(wrap(residual), start, bounds=bounds)
        converged(fit)
        assert fit.cost < 1e-13

    @pytest.mark.parametrize(
        "residual", [lambda p: p * 0 + 1, lambda p: 1 + np.exp(-p)], ids=["constant", "asymptote"]
    )
    def test_no_success_where_there_is_no_minimum(self, wrap, residual):
        assert not least_squares(wrap(residual), [0]).success

    def test_a_minimum_on_a_bound_where_the_slope_is_infinite(self, wrap):
        fit = least_squares(wrap(lambda p: np.sqrt(p[0]) * T + p[1] + 2 * T), [1, 1], bounds=([0, -9], 9))
        assert_close(converged(fit), [0, -4], 1e-7)

    @pytest.mark.parametrize(
        "rounded", [lambda p: (decay(p) + Y).astype(np.float32) - Y, lambda p: (1e9 + decay(p)) - 1e9]
    )
    def test_rounding_hidden_in_the_residual(self, wrap, rounded):
        fit, exact = least_squares(wrap(rounded), [1, 1, 1]), least_squares(decay, [1, 1, 1])
        assert fit.success or fit.derivatives == "finite differences"
        assert (abs(fit.x - exact.x) < (0.05 if fit.success else 0.5) * exact.standard_errors).all()

    def test_equal_bounds_fix_a_parameter(self, wrap):
        fit = least_squares(wrap(decay), [1, 1, 0.5], bounds=([0, 0, 0.5], [9, 9, 0.5]))
        assert_close(
            fit.standard_errors, [*least_squares(lambda p: decay([*p, 0.5]), [1, 1]).standard_errors, 0], 1e-6
        )


@given(units=st.lists(st.integers(-30, 30), min_size=4, max_size=4))
def test_units_change_nothing(units):
    scales, reference = 2.0 ** np.array(units), least_squares(decay, [1, 1, 1])
    fit = least_squares(lambda p: scales[3] * decay(p / scales[:3]), scales[:3])
    assert fit.njev == reference.njev
    assert_close(fit.x / scales[:3], reference.x)
    assert_close(fit.standard_errors / scales[:3], reference.standard_errors)


def test_a_linear_model_has_the_textbook_covariance(rng):
    A, y = rng.standard_normal((30, 4)), rng.standard_normal(30)
    fit = least_squares(lambda p, A, *, y: A @ p.ravel() - y, np.zeros((2, 2)), args=(A,), kwargs={"y": y})
    x, squares, *_ = np.linalg.lstsq(A, y)
    assert_close(converged(fit), x.reshape(2, 2), 1e-8)
    assert_close(fit.covariance, squares[0] / 26 * np.linalg.inv(A.T @ A))
    assert fit.cost == pytest.approx(squares[0] / 2)


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_scalars_in_a_container_are_traced(container):
    fit = least_squares(lambda p: container([p[0] ** 2 - 4, p[0] * p[1] - 6]), [1, 1])
    assert fit.derivatives == "traced"
    assert_close(fit.jac, [[4, 0], [3, 2]], 1e-14)


def test_pythons_own_math_falls_back_to_differences():
    fit = least_squares(lambda p: [math.log(p[0]), math.sqrt(p[1]) - 0.1], [10, 5])
    assert fit.derivatives == "finite differences"
    assert_close(converged(fit), [1, 0.01])


def test_a_residual_that_writes_to_its_argument_or_reuses_a_buffer():
    buffer = np.zeros(40)

    def residual(p):
        p[2] += 1
        np.add(decay(p), 0, out=buffer)
        return buffer

    assert_close(
        converged(least_squares(residual, [1, 1, 0])), least_squares(decay, [1, 1, 1]).x - [0, 0, 1], 1e-7
    )


def test_a_network_in_a_differential_equation():
    net, x = nn.Sequential(nn.Dense(1, 1, bias=False)), np.array([[1.0], [2.0]])

    def residual(w):
        u = lambda x: (net.with_parameters(w)(x) * x).sum()  # noqa: E731
        return autodiff.hvp(u, x, np.ones_like(x)) - 2

    fit = least_squares(residual, [5])
    assert (converged(fit), fit.jac.T @ fit.jac) == (pytest.approx(1), pytest.approx(4 * len(x)))


def test_an_unknown_physical_constant():
    net, x = nn.Sequential(nn.Dense(1, 8), nn.Tanh(), nn.Dense(8, 1)), np.linspace(0, 1, 30)[:, None]

    def residual(p):
        u = net.with_parameters(p[1:])
        return [u.derivative(x, 0) + p[0] * u(x), 10 * (u(x[[0, -1]]) - np.exp(-2 * x[[0, -1]]))]

    fit = least_squares(residual, np.r_[0.5, net.parameters], max_iterations=60)
    assert (fit.derivatives, fit.x[0]) == ("traced", pytest.approx(2, abs=1e-4))


@pytest.mark.parametrize("wrap", [lambda function: function, opaque], ids=["traced", "differences"])
@given(
    lower=st.lists(st.sampled_from([-np.inf, 0, 0.6, 1]), min_size=3, max_size=3),
    upper=st.lists(st.sampled_from([1.2, 2, np.inf]), min_size=3, max_size=3),
)
def test_bounds_agree_with_scipy_and_are_never_crossed(wrap, lower, upper):
    def guarded(p):
        assert (p >= lower).all()
        assert (p <= upper).all()
        return decay(p)

    fit = least_squares(wrap(guarded), [1, 1, 1], bounds=(lower, upper))
    assert_close(
        converged(fit), scipy.optimize.least_squares(decay, [1.1] * 3, bounds=(lower, upper), **TIGHT).x, 1e-6
    )


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses_agree_with_scipy(loss):
    options = {"args": (T, Y + 3 * (np.arange(40) % 9 == 4)), "loss": loss, "f_scale": 0.1}
    fit, expected = (
        least_squares(decay, [2.5, 1, 0.4], **options),
        scipy.optimize.least_squares(decay, [2.5, 1, 0.4], **options, **TIGHT),
    )
    assert_close(converged(fit), expected.x, 1e-6)
    assert fit.cost == pytest.approx(expected.cost)


@pytest.mark.parametrize("size", [10, 1500])
@pytest.mark.parametrize("kind", ["dense", "sparse", "operator", "traced"])
def test_every_kind_of_jacobian(kind, size, monkeypatch):
    """Broyden's tridiagonal system, with further rows so that it has no root."""
    monkeypatch.setattr("gnopt.problems.least_squares.traced.DENSE_ENTRIES", 10_000)

    def residual(x):
        padded = np.pad(x, 1)
        return np.concatenate([(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1, x / 10])

    def jac(x):
        band = scipy.sparse.diags_array(
            [3 - 4 * x, [-1.0] * (size - 1), [-2.0] * (size - 1)], offsets=[0, -1, 1]
        )
        J = scipy.sparse.vstack([band, scipy.sparse.eye_array(size) / 10])
        return {"dense": J.toarray, "operator": lambda: aslinearoperator(J)}.get(kind, lambda: J)()

    fit = least_squares(residual, -np.ones(size), None if kind == "traced" else jac)
    x = converged(fit)
    assert fit.derivatives == ("traced" if kind == "traced" else "supplied")
    assert abs(jac(x).T @ residual(x)).max() < 1e-7
    assert fit.njev < 20


def test_an_ill_conditioned_sparse_system():
    t = np.linspace(0, 1, 3002)[1:-1]
    second = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(3000, 3000))
    fit = least_squares(
        lambda x: second @ x + t[0] ** 2 * (x + t + 1) ** 3 / 2,
        t * (t - 1),
        lambda x: second + scipy.sparse.diags_array(1.5 * t[0] ** 2 * (x + t + 1) ** 2),
    )
    assert_close(converged(fit), 2 / (2 - t) - t - 1, 1e-6)
    assert fit.njev < 30


@pytest.mark.parametrize("spoil", [np.negative, lambda J: J * [1, 1, 0], lambda J: 2 * J, lambda J: J[::-1]])
def test_a_wrong_jacobian_is_never_a_success(spoil):
    fit = least_squares(decay, [1, 1, 1], lambda p: spoil(autodiff.jacobian(decay)(p)))
    assert not fit.success


def test_the_history_the_callback_and_the_limit():
    seen = []
    stopped = least_squares(
        decay, [1, 1, 1], callback=lambda x, entry: seen.append((x, entry)) or entry.iteration == 2
    )
    limited = least_squares(decay, [1, 1, 1], max_iterations=2)
    assert (stopped.status, limited.status, limited.success) == ("max_iterations", "max_iterations", False)
    assert [entry for _, entry in seen] == stopped.history
    assert [entry.value for entry in limited.history] == pytest.approx(
        [decay(x) @ decay(x) / 2 for x, _ in seen]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"residual": np.log, "x0": [-1]}, r"residual\(x0\)\[0\] is nan"),
        ({"residual": lambda p: np.sqrt(p) + np.sqrt(-p) + 1, "x0": [0]}, "Jacobian is not finite"),
        ({"residual": lambda p: None}, "the residual must be"),
        ({"residual": lambda p: p * 1j}, "complex"),
        ({"residual": lambda p: p[:0]}, "empty"),
        ({"residual": lambda p: p[p > 0.5], "x0": [1, 2]}, "length changed"),
        ({"x0": [1, np.nan, 1]}, r"x0\[1\] is nan"),
        ({"bounds": (0, [2, 0.5, 2])}, r"x0\[1\] is 1.0, which is outside"),
        ({"bounds": [(0, 2)] * 3}, r"bounds must be \(lower, upper\)"),
        ({"jac": lambda p: np.ones((3, 40))}, r"jac\(x\) has shape \(3, 40\)"),
        ({"loss": "hubert"}, "did you mean 'huber'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(gnopt.InputError, match=message):
        least_squares(**{"residual": decay, "x0": [1, 1, 1]} | change)
