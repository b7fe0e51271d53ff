"""A derivative is that of the function as plain NumPy runs it, or it is refused."""

import functools
import numbers
import pickle
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gnopt
from gnopt import autodiff, nn
from gnopt.autodiff import grad, hvp, jacobian, lineage
from tests.oracles import assert_close

X = np.array([1.0, 3.0])


def differences(function, x, step=1e-6):
    def value(point):
        return np.array(function(point), float)

    return np.stack([value(x + step * e) - value(x - step * e) for e in np.eye(len(x))], -1) / (2 * step)


def aliased_mask(x):
    k = np.ones(2, bool)
    j = k
    j &= x < 2
    return (x * k).sum()


def viewed_diagonal(x):
    A = np.outer(x, x)
    d = np.diagonal(A)
    A *= 2
    return d.sum()


def ravel_copies(x):
    y = np.outer(x, x)[:, 0]
    y.ravel()[0] = 0
    return y.sum()


def array_with_no_axes(x):
    total = np.zeros_like(x[0])
    alias = total
    alias += x[0] * x[1]
    return total


def split_views(x):
    y = x * 1
    first, _ = np.split(y, 2)
    first *= 5
    return y.sum()


def number_into_a_mask(x):
    mask = x > 2
    mask[0] = x[0]
    return (mask * x).sum()


def by_instance(x):
    is_plain = isinstance(x, np.ndarray) and isinstance(x[0], np.floating) and isinstance(x[0], numbers.Real)
    return x[0] * x[1] if is_plain and np.isscalar(x[0]) and not np.iterable(x[0]) else x[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (aliased_mask, [1, 0]),
        (viewed_diagonal, [4, 12]),
        (array_with_no_axes, [3, 1]),
        (split_views, [5, 1]),
        (number_into_a_mask, [1, 1]),
        (by_instance, [3, 1]),
        (lambda x: np.einsum("ij,ij->", x[:, None], np.ones((2, 3))), [3, 3]),
        (lambda x: np.einsum("ij,jk->", x[:, None], np.ones((4, 3))), [12, 12]),
        (lambda x: np.sum(x ** np.array([0, 2], np.uint8)), [0, 6]),
    ],
)
def test_followed_exactly_in_one_run(function, expected):
    runs = []
    assert grad(lambda x: runs.append(1) or function(x))(X).tolist() == expected
    assert_close(differences(function, X), expected, 1e-6)
    assert len(runs) == 1


def test_a_write_to_a_copy_that_could_have_been_a_view():
    assert grad(ravel_copies)(X).tolist() == [5, 1]


def through_asarray(x):
    y = x * 1
    z = np.asarray(y)
    z /= z.sum()
    return y[0]


def hides_the_nans(x):
    total = np.zeros(2)
    alias = total
    total += x
    return np.sum(x * np.where(alias > 2, 5, 1))


def overwrites_the_alias(x):
    total = np.zeros(2)
    alias = total
    total += x
    alias[0] = 0
    return total


def catches_the_refusal(x):
    try:
        return float(x[0]) * x[1]
    except TypeError:
        return x[1]


def writes_through_a_part(x):
    z = x + 1j
    z.real[0] = 0
    return abs(z).sum()


def assigns_to_flat(x):
    y = x * 1
    y.flat = 5
    return y * x


def bisection(x, halvings=60):
    low, high = 0.0, 4.0
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if middle**3 < x[1] else (low, middle)
    return low + x[0]


def is_array(value):
    return type(value) is np.ndarray


class Model:
    def predict(self, x):
        return x[0] * x[1] if is_array(x) else 3 * x[0]

    def __call__(self, x):
        return self.predict(x)


S = pd.Series([1.0, 2, 3])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (through_asarray, "object array"),
        (hides_the_nans, "another name"),
        (overwrites_the_alias, "another name"),
        (catches_the_refusal, "caught this error"),
        (writes_through_a_part, "imaginary part"),
        (bisection, "equal, or nearly so"),
        (lambda x: bisection(x, 24) + 1e4 * x[0], "equal, or nearly so"),
        (lambda x: x[1] if 3 * x[0] == x[1] else (3 * x[0] - x[1]) / np.log(3 * x[0] / x[1]), "equal"),
        (lambda x: autodiff.relu(x - 1) - autodiff.relu(1 - x) + x, "relu of zero"),
        (lambda x: x[0] if pd.api.types.is_scalar(x[0]) else x[1], "type of a traced value"),
        (assigns_to_flat, "flat"),
        (Model(), "type of a traced value"),
        (functools.partial(Model.predict, Model()), "type of a traced value"),
        (lambda x: x[1] if hasattr(x[0], "__len__") else x[0], "type of a traced value"),
        (lambda x: x[1] if isinstance(x[0], Iterable) else x[0], "type of a traced value"),
        (lambda x: x @ scipy.sparse.coo_array(np.ones(2)), "sparse array"),
        (lambda x: (x[0] * S).std(), "Series"),
        (lambda x: (S * x[0]).std(), "Series"),
        (lambda x: x[0] * S - x[1] * S[::-1], "Series"),
        (lambda x: (x[0] * pd.Series([1, np.nan, 3])).sum(), "Series"),
        (lambda x: (x[0] * S).iloc[0], "iloc"),
        (lambda x: (pd.DataFrame({"a": S, "b": S}) * x[0]).sum(), "DataFrame"),
        (lambda x: (x * np.ma.array([1.0, 2], mask=[0, 1])).sum(), "MaskedArray"),
        (lambda x: float(f"{x[0]:.17g}") * x[1], "traced"),
        (lambda x: pickle.loads(pickle.dumps(x)).sum(), "pickled"),
        (lambda x: functools.cache(np.sin)(x[0]), "cache"),
        (lambda x: 1 if x[0] == 1 else np.log(x[0]) / (x[0] - 1), "equal, or nearly so"),
        (lambda x: np.sum(np.sign(x - 1) * np.log1p(abs(x - 1))), "of zero"),
        (lambda x: 7.0 + x[1] if np.allclose(x, X, 1e-9, 0) else 7 * x[0] + x[1], "close"),
    ],
)
def test_refused_with_its_cause(function, cause):
    function(X.copy())
    with pytest.raises(gnopt.TracingError, match=cause):
        jacobian(function)(X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]]),
        lambda x: np.sum(np.asarray(x) / 7) - 4 / 7,
        lambda x: np.sum((x[0] * S - x[1]) ** 2),
        lambda x: S * x[0] + np.exp(x[1] / S),
        lambda x: (np.ma.array([1.0, 2], mask=[0, 1]) * x).sum(),
        lambda x: x * x if type(x) is not list else 0,
        lambda x: np.where(x == x.max(), x * x, x),
        lambda x: np.exp(-((np.asarray(x) * 1e4 - [1e4 + 1, 3e4 - 1]) ** 2)) * 1e-4 + x,
    ],
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_doubtful_trace_that_is_right_is_kept(function, dtype):
    assert_close(jacobian(function)(X.astype(dtype)), differences(function, X, 1e-8), 1e-2)


def test_a_random_function_is_refused_only_if_values_escape(rng):
    assert grad(lambda x: np.sum(abs(x - 1)) + rng.normal())(X).tolist() == [0, 1]
    assert grad(lambda x: np.sum(np.asarray(x) + np.array([x[0], 0])) + rng.normal())(X).tolist() == [2, 1]
    with pytest.raises(gnopt.TracingError, match="from call to call"):
        grad(lambda x: through_asarray(x) + rng.normal())(X)


def test_a_point_beside_a_root_at_the_origin():
    found = jacobian(lambda p: np.array([np.exp(p[0]) - 1 + p[1], p[0] - p[1]]))([3e-17, 1e-16])
    assert_close(found, [[1, 1], [1, -1]])


def test_a_surrogate_slope_is_no_contradiction():
    def function(x):
        return np.sum(np.asarray(x)) + np.sum(autodiff.round_straight_through(x))

    assert grad(function)(X).tolist() == [2, 2]


def test_views_that_numpy_protects_are_protected():
    def function(x):
        np.broadcast_to(x, (2, 2))[0] = 0

    with pytest.raises(ValueError, match="read-only"):
        grad(function)(X)


def test_a_kink_hidden_in_a_smooth_function_has_no_silent_second_derivative():
    for second in (lambda f: hvp(f, np.zeros(2), X), lambda f: gnopt.hessian(f, np.zeros(2)) @ X):
        with pytest.raises(gnopt.TracingError, match="absolute of zero"):
            second(lambda x: np.sum(abs(x) ** 2))
        assert second(lambda x: np.sum(abs(x) + x**2)).tolist() == [2, 6]


def test_a_users_function_is_not_taken_for_the_rule_with_its_name():
    numba = pytest.importorskip("numba")

    @numba.vectorize(["float64(float64)"])
    def relu(x):
        return 3 * x

    with pytest.raises(gnopt.TracingError, match="relu has no derivative rule"):
        jacobian(relu)(X)


def test_a_primitive_may_write_to_its_argument_and_reuse_its_result():
    buffer = np.empty(2)

    def squares(x):
        x *= x
        buffer[:] = x
        return buffer

    square = autodiff.primitive(squares, lambda y, x: 2 * x)
    assert grad(lambda x: np.sum(square(x) * square(2 * x)))(X).tolist() == (16 * X**3).tolist()


def test_layers_and_lineage_are_held_to_the_same_rule(tmp_path):
    class Normalising(nn.Layer):
        def apply(self, x, parameters):
            y = x * 1
            alias = np.asarray(y)
            alias *= 2
            return y

    with pytest.raises(gnopt.TracingError, match="object array"):
        gnopt.gauss_newton(nn.Sequential(nn.Dense(2, 2), Normalising()), np.ones((4, 2)))
    with pytest.raises(gnopt.TracingError, match="object array"):
        nn.save(nn.Sequential(nn.Dense(2, 2), Normalising()), tmp_path / "net")
    with pytest.raises(gnopt.TracingError, match="object array"):
        lineage.record(through_asarray, x=X)
    with pytest.raises(gnopt.TracingError, match="nearly so"):
        lineage.record(bisection, x=X)
