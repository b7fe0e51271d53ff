import copy
import math
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import gnopt
from gnopt import autodiff
from gnopt.autodiff import grad, hvp, jacobian, jvp, vjp
from gnopt.autodiff.tracing import trace
from tests.oracles import assert_close, complex_step


def both_modes(function, x):
    """The gradient of the sum by reverse mode, which forward mode must equal."""
    x = np.asarray(x, float)
    reverse = grad(lambda x: np.sum(function(x)))(x)
    forward = [np.sum(jvp(function, x, unit.reshape(x.shape))[1]) for unit in np.eye(x.size)]
    np.testing.assert_allclose(np.ravel(reverse), forward, equal_nan=False)
    return reverse.tolist()


class TestHardPoints:
    def test_abs_at_zero(self):
        assert both_modes(abs, [0, -2]) == [0, -1]

    def test_products_with_zeros(self):
        assert both_modes(np.prod, [0, 2, 3]) == [6, 0, 0]
        assert both_modes(np.prod, [0, 0, 3]) == [0, 0, 0]
        assert jacobian(grad(np.prod))([0, 0, 3]).tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]

    def test_ties_are_shared(self):
        assert both_modes(lambda x: np.maximum(x, x), 1) == both_modes(lambda x: np.minimum(x, x), 1) == 1
        assert both_modes(np.max, [2, 1, 2]) == both_modes(np.min, [0, 1, 0]) == [0.5, 0, 0.5]
        assert both_modes(autodiff.relu, [0, 1]) == [0, 1]

    def test_round(self):
        assert both_modes(np.round, 1.3) == 0
        assert jvp(autodiff.round_straight_through, 1.3, 2) == (1, 2)
        assert both_modes(autodiff.round_straight_through, 1.3) == 1

    def test_a_strided_slice(self):
        assert both_modes(lambda x: x[::-2], np.ones(4)) == [0, 1, 0, 1]

    def test_powers(self):
        assert both_modes(lambda x: x**2, -3) == both_modes(lambda x: x**2.0, -3) == -6
        assert both_modes(lambda b: 0**b, [0.5, 2]) == [0, 0]
        assert both_modes(lambda x: x**0, [0, -2]) == [0, 0]
        assert both_modes(lambda p: p[0] ** p[1], [0, 2]) == [0, 0]
        assert grad(grad(lambda x: x**1))(0.0) == 0

    @pytest.mark.parametrize(("function", "slope", "curvature"), [(np.sqrt, 0.5, -0.25), (np.log, 1, -1)])
    def test_a_dropped_branch_leaves_no_nan(self, function, slope, curvature):
        def guarded(x):
            return np.where(x > 0, function(x), 0)

        with np.errstate(all="ignore"):
            assert both_modes(guarded, [0, 1, -1]) == [0, slope, 0]
            assert hvp(lambda x: guarded(x).sum(), [0, 1, -1], np.ones(3)).tolist() == [0, curvature, 0]

    def test_a_uniform_draw(self):
        u = autodiff.uniform(0, 1, 1000, seed=5)
        assert_close(jacobian(lambda p: autodiff.uniform(p[0], p[1], 1000, seed=5))([2, 7]), np.c_[1 - u, u])
        assert abs(u.mean() - 0.5) < 0.03
        assert (u != autodiff.uniform(0, 1, 1000, seed=6)).all()

    def test_matmul_makes_no_three_dimensional_temporary(self):
        a = np.ones((200, 200))
        tracemalloc.start()
        gradient = grad(lambda a: np.sum(a @ a))(a)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (gradient == 400).all()
        assert peak < 15 * a.nbytes

    @pytest.mark.parametrize(
        ("function", "name"),
        [
            (np.linalg.eigvals, "numpy.linalg.eigvals"),
            (scipy.special.zetac, "zetac"),
            (lambda x: float(x[0]), "turned into a float"),
            (lambda x: math.sin(x[0]), "turned into a float"),
            (lambda x: np.asarray(x, float), "float array"),
            (lambda x: np.zeros(2).__setitem__(0, x[0]), "float array"),
            (lambda x: np.zeros(2).__setitem__(slice(None), x), "float array"),
            (lambda x: x.astype(int), "astype"),
            (lambda x: np.multiply(x, 2, out=np.zeros(2)), "out="),
            (lambda x: np.exp(np.array([x[0], 1.0])), "object array"),
            (lambda x: x.tolist(), "tolist"),
            (lambda x: np.sum(x, where=x > 0), "numpy.sum"),
        ],
    )
    def test_what_has_no_rule_is_named(self, function, name):
        with pytest.raises(gnopt.TracingError, match=name):
            jacobian(function)(np.ones(2))


def test_nesting_keeps_perturbations_apart():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert jvp(lambda x: x * jvp(lambda y: x * y, x, 1.0)[1], 3.0, 1.0)[1] == 6
    assert grad(lambda x: vjp(lambda y: y * y * x, x)[1](x))(2.0) == 24


def test_any_order_in_any_mix():
    function = lambda x: np.exp(2 * x)  # noqa: E731
    for transform in (grad, jacobian, lambda f: lambda x: jvp(f, x, 1.0)[1], grad, jacobian):
        function = transform(function)
    assert function(0.0) == pytest.approx(32)


@pytest.mark.parametrize("outputs", [2, 40])
def test_a_jacobians_shape_in_either_mode(outputs, rng, monkeypatch):
    monkeypatch.setattr("gnopt.autodiff.transforms._TANGENT_BYTES", 1000)
    W, x = rng.standard_normal((outputs, 2)), rng.standard_normal((2, 3))
    expected = complex_step(lambda p: np.tanh(W @ p.reshape(2, 3))[:, :2], x.ravel()).reshape(
        outputs, 2, 2, 3
    )
    assert_close(jacobian(lambda x: np.tanh(W @ x)[:, :2])(x), expected)


def filled(x):
    out = np.zeros_like(x)
    view = out[1:]
    out[0] = x[1] * x[2]
    view += x[:2] ** 2
    out[2] *= out[0]
    return out


def sorted_in_place(x):
    y, z = x.copy(), copy.copy(x)
    y.sort()
    z[0] = y[0] * z.astype(z.dtype, copy=False)[1]
    return np.outer(y, z).flatten("F") * (x.real[0] > 0).astype(int)


def accumulates(x):
    total = np.zeros(3, x.dtype)
    total += x
    total *= x
    return total


def test_a_plain_buffer_never_passes_for_a_constant_and_keeps_its_values():
    buffer = np.ones(2)

    def aliased(x):
        other = buffer
        other += x
        return buffer.sum() + x.sum()

    with pytest.raises(gnopt.TracingError, match="read after"):
        grad(aliased)(np.ones(2))
    assert buffer.tolist() == [2, 2]


def reuses_a_buffer(x):
    buffer, total = np.ones(3), 0
    for k in range(3):
        buffer[k] += k
        total = total + buffer * x
    return total


@pytest.mark.parametrize(
    "function",
    [
        filled,
        sorted_in_place,
        accumulates,
        reuses_a_buffer,
        lambda x: [x[0] * x[1], 2.0, np.sin(x[2])],
        lambda x: np.exp(np.array([x[0], x[1] * x[2]])),
        lambda x: np.asarray(x) ** 2,
        lambda x: sum(a * b for a, b in zip(x, x[::-1], strict=True)),
        lambda x: np.polyval(x, [1, 2]),
        lambda x: np.ones(2),
    ],
)
def test_ordinary_numpy_habits(function):
    x = np.array([0.3, -1.2, 2.0])
    assert_close(jacobian(function)(x), complex_step(lambda x: np.asarray(function(x), complex), x))


def test_branches_follow_the_point_and_a_stale_graph_refuses_to_replay():
    def branching(x):
        return x * x if x > 0 else -x

    assert [grad(branching)(x) for x in (3.0, -3.0)] == [6, -1]
    graph, _ = trace(branching, np.array(3.0))
    assert graph(np.array(2.0)) == [4]
    with pytest.raises(gnopt.TracingError, match="branched"):
        graph(np.array(-2.0))


def test_a_pullback_does_not_repeat_the_forward_pass_or_see_later_changes():
    calls, x, weights = [], np.array([1.0, 2.0]), np.array([3.0, 4.0])
    y, pullback = vjp(lambda x: calls.append(1) or np.exp(0 * x) * x * x * weights, x)
    x[:] = weights[:] = y[:] = 0
    assert [pullback(g).tolist() for g in np.eye(2)] == [[6, 0], [0, 16]]
    assert len(calls) == 1


def test_dead_and_repeated_operations_go_and_buffers_are_freed():
    def wasteful(x):
        np.cos(x)
        for _ in range(30):
            x = np.sin(x) + np.sin(x)
        return x

    graph, x = trace(wasteful, np.ones(1))[0].simplified()[0], np.ones(100_000)
    assert len(graph.operations) == 61
    tracemalloc.start()
    graph(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_wrong_shapes_are_named():
    with pytest.raises(gnopt.InputError, match="scalar result"):
        grad(np.sin)(np.ones(2))
    with pytest.raises(gnopt.InputError, match=r"v has shape \(3,\)"):
        jvp(np.sin, np.ones(2), np.ones(3))


class TestOwnPrimitives:
    def test_by_partials(self):
        erfi = autodiff.primitive(
            lambda x: scipy.special.erfi(np.asarray(x, float)), lambda y, x: 2 / np.pi**0.5 * np.exp(x * x)
        )
        autodiff.check_derivatives(erfi, [0.3, 0.8], order=3)

    def test_a_ufunc_is_then_traced_everywhere(self):
        autodiff.primitive(scipy.special.spence, lambda y, x: np.log(x) / (1 - x))
        autodiff.check_derivatives(scipy.special.spence, [0.3, 0.8], order=3)

    def test_by_a_jvp(self, rng):
        def rule(dx, y, a, b):
            return y * np.trace(np.linalg.solve(a, dx[0])) + y / b * dx[1]

        det = autodiff.primitive(lambda a, b: np.linalg.det(a) * b, jvp=rule)
        a = rng.standard_normal((3, 3)) + 3 * np.eye(3)
        autodiff.check_derivatives(lambda a: det(a, 2.0) + det(a @ a, a[0, 0]), a)
        assert_close(jacobian(lambda a: det(a, 1.0))(a), np.linalg.det(a) * np.linalg.inv(a).T)

    def test_a_linear_map(self, rng):
        A = scipy.sparse.random_array((5, 3), density=0.6, rng=rng)
        times = autodiff.linear_primitive(lambda x: A @ x, lambda g: A.T @ g)
        assert_close(jacobian(times)(np.ones(3)), A.toarray())
        autodiff.check_derivatives(lambda x: np.sin(times(x)), np.ones(3), order=3)

    def test_a_built_in_cannot_be_replaced(self):
        autodiff.primitive(np.sin, lambda y, x: 7.0)
        assert grad(np.sin)(0.0) == 1

    def test_the_checker_finds_wrong_rules(self):
        wrong_slope = autodiff.primitive(lambda x: np.exp(x), lambda y, x: 1.0001 * y)
        wrong_curvature = autodiff.primitive(lambda x: np.exp(x), lambda y, x: wrong_slope(x))
        wrong_transpose = autodiff.linear_primitive(np.cumsum, np.cumsum)
        autodiff.check_derivatives(wrong_curvature, [0.5, 1], order=1)
        for function, message in [
            (wrong_slope, "of the function"),
            (wrong_curvature, "of the jvp"),
            (wrong_transpose, "reverse mode"),
        ]:
            with pytest.raises(gnopt.DerivativeError, match=message):
                autodiff.check_derivatives(function, [0.5, 1])


def test_a_graph_does_not_depend_on_which_ids_are_reused():
    def function(x):
        for _ in range(20):
            x = x + np.ones(2)
        return x

    assert len(trace(function, np.ones(2))[0].constants) == 20
