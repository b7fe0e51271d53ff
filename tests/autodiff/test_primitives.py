"""Every primitive against finite differences to second order, and against its own transpose."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gnopt import autodiff
from gnopt.autodiff.custom import _BUILT_IN
from gnopt.autodiff.interface.algebra import COMPOSED_UFUNCS
from gnopt.autodiff.tracing import trace
from tests.autodiff.functions import BINARY, ON_AXES, PRODUCTS, UNARY, joined
from tests.autodiff.scientific import SCIENTIFIC

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
PAIRS = arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3).map(
    lambda s: s.input_shapes
)
SOLID = arrays.array_shapes(min_dims=2, max_dims=3, max_side=3)
SIDE = st.integers(0, 3)


def check(function, *shapes):
    plain, x = joined(function, shapes)

    def curved(x):
        """Gives linear functions a second derivative too."""
        return np.sin(plain(x))

    np.testing.assert_allclose(autodiff.vjp(plain, x)[0], plain(x), rtol=1e-12, atol=1e-14, strict=True)
    autodiff.check_derivatives(curved, x, order=2)
    rng = np.random.default_rng(1)
    v, g = rng.standard_normal(x.shape), rng.standard_normal(np.shape(plain(x)))

    def derivatives(x):
        y, pullback = autodiff.vjp(curved, x)
        second = autodiff.hvp(lambda x: np.sum(curved(x) * g.astype(x.dtype)), x, v)
        return y, autodiff.jvp(curved, x, v)[1], pullback(g), second, autodiff.jacobian(curved)(x)

    double = derivatives(x)
    np.testing.assert_allclose(double[4] @ v, double[1], atol=1e-10)
    for found, expected in zip(derivatives(x.astype(np.float32)), double, strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=2e-4 * (1 + abs(expected).max(initial=0)))


@pytest.mark.parametrize("name", UNARY)
@settings(max_examples=4)
@given(shape=SHAPES)
def test_unary(name, shape):
    check(UNARY[name], shape)


@pytest.mark.parametrize("name", BINARY)
@settings(max_examples=6)
@given(shapes=PAIRS)
def test_binary_with_broadcasting(name, shapes):
    check(BINARY[name], *shapes)


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_empty_and_zero_dimensional(name):
    for shapes in [((), ()), ((0, 2), ()), ((2, 1), (2,))]:
        check(UNARY[name], shapes[0]) if name in UNARY else check(BINARY[name], *shapes)


@pytest.mark.parametrize("name", ON_AXES)
@settings(max_examples=4)
@given(shape=SOLID, axis=st.integers(-2, 1))
def test_along_axes(name, shape, axis):
    check(lambda x: ON_AXES[name](x, axis), shape)


@pytest.mark.parametrize("name", ["max", "min", "logsumexp", "prod", "mean"])
def test_reductions_of_empty_and_zero_dimensional_arrays(name):
    check(lambda x: ON_AXES[name](x, None), ())
    check(lambda x: ON_AXES[name](x, 1), (0, 2))


@pytest.mark.parametrize("name", PRODUCTS)
@settings(max_examples=6)
@given(m=SIDE, k=SIDE, n=SIDE)
def test_products(name, m, k, n):
    check(PRODUCTS[name][0], *PRODUCTS[name][1](m, k, n))


@given(arrays.basic_indices((4, 3), allow_newaxis=True))
def test_slices(index):
    check(lambda x: x[index], (4, 3))


def scalars_joined(x):
    """Its derivatives are tested with the loops."""
    y = np.zeros_like(x)
    y[0] = x[1]
    y[1] = x[0]
    return y


def test_no_primitive_is_left_out():
    cases = [(function, [(2,)]) for function in UNARY.values()] + [
        (function, [(2,)] * 2) for function in BINARY.values()
    ]
    cases += [(lambda x, function=function: function(x, 0), [(2, 2)]) for function in ON_AXES.values()]
    cases += [(function, shapes(2, 2, 2)) for function, shapes in PRODUCTS.values()]
    cases += [(scalars_joined, [(2,)])]
    cases += [(function, [(6,)]) for function in SCIENTIFIC.values()]
    used = set()
    for case in cases:
        function, x = joined(*case)
        both = lambda x, f=function: np.sum(f(x)) + np.sum(autodiff.grad(lambda x: np.sum(f(x) ** 2))(x))  # noqa: E731
        used |= {
            operation.primitive.name for operation in trace(both, x)[0].operations if operation.primitive
        }
    # A straight-through slope is wrong on purpose, and has a test of its own.
    assert _BUILT_IN - used - (COMPOSED_UFUNCS.keys() - {"matmul"}) == {"round_straight_through"}
