"""Primitives that act entry by entry, with broadcasting. Each is given by its partial derivatives.

A partial derivative is a function of the output y and then the operands, so ``lambda y, x: y`` is the rule
for exp. A holomorphic function has the same rule for complex values as for real ones.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from gnopt.autodiff.primitives.structure import cast, linear, name_of, shape_of, stretch
from gnopt.autodiff.tracer import Operand, Primitive, Tangents, concrete, dtype_of, is_complex
from gnopt.backend import Array, is_device, is_number, keeps_layout, namespace, scipy_module
from gnopt.checks import working_dtype

Partial: TypeAlias = Callable[..., Operand]
"""``partial(y, *x, **params)``, the derivative of y by one operand."""

_SATURATED_SLOPE = 1 / 64
"""Down to here, 1 − tanh² x has lost at most six bits."""

FADDEEVA_RADIUS = 30
_FADDEEVA_TERMS = 7
"""At that radius the formula has lost three digits, and a series of this length is exact to rounding."""


def elementwise(name: str, compute: Callable[..., Array], *partials: Partial) -> Primitive:
    """Return the primitive y = compute(*x) with ∂y/∂xₖ = partials[k](y, *x).

    With no partials it is piecewise constant.
    """

    def linearize(tangents: Tangents, output: Array, *operands: Array, **params: Any) -> Array | None:
        terms = []
        for tangent, partial in zip(tangents, partials, strict=False):
            if tangent is None:
                continue
            term = stretch(tangent, shape_of(output))
            slope = partial(output, *operands, **params)
            is_one = type(slope) is int and slope == 1
            terms.append(term if is_one else scale(term, slope))
        return reduce(add, terms) if terms else None

    return Primitive(name, compute, linearize, elementwise=True)


def pointwise(name: str, compute: Callable[..., Array], *partials: Partial) -> Primitive:
    """Return the same for a ``compute`` that holds no arrays, and so may see its operands transposed."""
    primitive = elementwise(name, keeps_layout(compute), *partials)
    primitive.on_host = compute
    return primitive


def _ufunc(name: str, *partials: Partial) -> Primitive:
    """Return the primitive for NumPy's or CuPy's function of this name."""
    primitive = pointwise(name, lambda *operands: getattr(namespace(*operands), name)(*operands), *partials)
    primitive.on_host = getattr(np, name)
    return primitive


def special(name: str, *partials: Partial) -> Primitive:
    """Return the primitive for the function of this name in ``scipy.special``."""
    return pointwise(name, lambda *x: getattr(scipy_module("special", *x), name)(*x), *partials)


def allow_complex(*primitives: Primitive) -> None:
    for primitive in primitives:
        primitive.takes_complex = True


# Values and partial derivatives that take more than a line


def _scale(a: Array, b: Any) -> Array:
    xp = namespace(a, b)
    if getattr(a, "size", 1) == 0:  # Every tangent is recorded with no directions.
        return xp.multiply(a, b)
    if type(b) in (int, float) and 0 < abs(b) < math.inf:  # 0·∞ cannot arise.
        return xp.multiply(a, b)
    with np.errstate(invalid="ignore"):
        product = xp.multiply(a, b)
    if xp.count_nonzero(xp.isnan(product)):
        return xp.where((a == 0) | (b == 0), 0, product)
    return product


def indicator(condition: Array | bool, like: Array) -> Array:
    """Return 1 where the condition holds and 0 elsewhere, in the dtype of ``like``."""
    return cast(condition, dtype=name_of(dtype_of(like)))


def _slope_of_extreme(y: Array, mine: Array, other: Array) -> Array:
    """Return the slope of a maximum or minimum y in one operand: 1 where it wins, ½ at a tie."""
    wins = indicator(equal(y, mine), y)
    ties = indicator(equal(mine, other), y)
    return wins * (1 - 0.5 * ties)


def _power_by_base(y: Array, x: Array, exponent: Array) -> Array:
    if is_number(exponent) and exponent == 2:
        return 2 * x
    if dtype_of(exponent).kind in "bu":  # Taking 1 from these would fail, or wrap around.
        exponent = cast(exponent, dtype=dtype_of(y).name)
    return scale(exponent, power(x, exponent - 1))


def _power_by_exponent(y: Array, x: Array, _: Array) -> Array:
    return scale(y, log(cast(x, dtype=dtype_of(y).name)))


def _sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + namespace(x).exp(-x))


def _sigmoid_slope(x: Array) -> Array:
    decay = namespace(x).exp(-abs(x))
    return decay / (1 + decay) ** 2


def _tanh_slope(x: Array, y: Array) -> Array:
    """1 − y² for y = tanh x, but 1/cosh² x, which is several times as dear, where that would cancel."""
    xp = namespace(x)
    with np.errstate(over="ignore"):
        if is_device(xp) or np.ndim(x) == 0:
            return (1 / xp.cosh(x)) ** 2
        slope = 1 - y * y
        is_saturated = slope < _SATURATED_SLOPE
        if is_saturated.any():
            slope[is_saturated] = (1 / np.cosh(x[is_saturated])) ** 2
    return slope


def _tanh_partial(y: Array, x: Array) -> Array:
    if is_complex(x):
        return 1 / cos(1j * x) / cos(1j * x)
    return tanh_derivative(x, y)


def _tan_partial(y: Array, x: Array) -> Array:
    """Far from the real axis y nears ±i, and 1 + y² would cancel."""
    if is_complex(x):
        return 1 / cos(x) / cos(x)
    return 1 + y * y


def _inverse_partial(
    for_reals: Callable[[Array], Array], slope_of_inverse: Callable[[Array], Array]
) -> Partial:
    """Return the rule for an inverse function y = f⁻¹(x): ``for_reals(x)``, or 1/f′(y) for complex x.

    The formula in y is right on either side of every branch cut.
    """

    def partial(y: Array, x: Array) -> Array:
        if is_complex(x):
            return 1 / slope_of_inverse(y)
        return for_reals(x)

    return partial


def _over_squared_radius(numerator: Array, a: Array, b: Array) -> Array:
    """numerator/(a² + b²), without the squares, which could overflow or vanish."""
    radius = hypot(a, b)
    return numerator / radius / radius


def asymptotic_series(inverse_square: Array) -> Array:
    """Return Σₖ (2k − 1)!!/(2z²)ᵏ from k = 1, which is how the error functions behave far from 0."""
    series: Any = 0
    for k in range(_FADDEEVA_TERMS, 0, -1):
        series = (k - 0.5) * inverse_square * (1 + series)
    return series


def _faddeeva_partial(w: Array, z: Array) -> Array:
    """w′ = 2i/√π − 2zw. Far from 0 that cancels, and the asymptotic series takes over."""
    is_far = (abs(z) > FADDEEVA_RADIUS) & (imag(z) >= 0)
    series = asymptotic_series(select(is_far, z, 1) ** -2.0)
    constant = 2j / math.sqrt(math.pi)
    return select(is_far, -constant * series, constant - 2 * z * w)


def unit_draws(shape: tuple[int, ...], seed: int) -> Array:
    """Return uniform values in (0, 1) from PCG64's raw bits, which NumPy keeps the same in every release."""
    bits = np.random.PCG64(seed).random_raw(math.prod(shape)).reshape(shape)
    # The top 52 bits choose one of 2⁵² equal intervals, and its midpoint is never 0 or 1.
    return np.asarray(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def _draws(like: Array, shape: tuple[int, ...], seed: int) -> Array:
    return namespace(concrete(like)).asarray(unit_draws(shape, seed), working_dtype(dtype_of(like)))


def _select(condition: Array, a: Array, b: Array) -> Array:
    xp = namespace(condition, a, b)
    return xp.where(xp.asarray(condition), a, b)


def _select_tangents(tangents: Tangents, output: Array, condition: Array, *_: Array) -> Array:
    branches = [0 if tangent is None else stretch(tangent, shape_of(output)) for tangent in tangents[1:]]
    return select(condition, *branches)


def _select_transpose(g: Array, position: int, operands: list[Any]) -> Array:
    condition = operands[0]
    if position == 1:
        return select(condition, g, 0)
    return select(condition, 0, g)


def _nan_to_num(x: Array, *, nan: float, posinf: float | None, neginf: float | None) -> Array:
    xp = namespace(x)
    if xp.isfinite(x).all():  # The usual case, for a fifth of the passes.
        return xp.positive(x)
    return xp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def _polygamma(x: Array, *, order: int) -> Array:
    values = scipy_module("special", x).polygamma(namespace(x).asarray(order), x)
    return values.astype(working_dtype(dtype_of(x)))


# Piecewise constant functions

sign = _ufunc("sign")
rint = _ufunc("rint")
floor = _ufunc("floor")
ceil = _ufunc("ceil")
trunc = _ufunc("trunc")
floor_divide = _ufunc("floor_divide")
equal = _ufunc("equal")
not_equal = _ufunc("not_equal")
less = _ufunc("less")
less_equal = _ufunc("less_equal")
greater = _ufunc("greater")
greater_equal = _ufunc("greater_equal")
isfinite = _ufunc("isfinite")
isnan = _ufunc("isnan")
isinf = _ufunc("isinf")
invert = _ufunc("invert")
bitwise_and = _ufunc("bitwise_and")
bitwise_or = _ufunc("bitwise_or")
bitwise_xor = _ufunc("bitwise_xor")
logical_and = _ufunc("logical_and")
logical_or = _ufunc("logical_or")
logical_not = _ufunc("logical_not")
allow_complex(rint, equal, not_equal, less, less_equal, greater, greater_equal, isfinite, isnan, isinf)

# Arithmetic

add: Primitive = _ufunc("add", lambda *_: 1, lambda *_: 1)
subtract = _ufunc("subtract", lambda *_: 1, lambda *_: -1)
negative = _ufunc("negative", lambda *_: -1)
multiply = _ufunc("multiply", lambda y, a, b: b, lambda y, a, b: a)
divide: Primitive = _ufunc("divide", lambda y, a, b: divide(indicator(True, y), b), lambda y, a, b: -y / b)
power: Primitive = _ufunc("power", _power_by_base, _power_by_exponent)
maximum = _ufunc("maximum", _slope_of_extreme, lambda y, a, b: _slope_of_extreme(y, b, a))
minimum = _ufunc("minimum", _slope_of_extreme, lambda y, a, b: _slope_of_extreme(y, b, a))
hypot: Primitive = _ufunc("hypot", lambda y, a, b: scale(a, 1 / y), lambda y, a, b: scale(b, 1 / y))
arctan2 = _ufunc(
    "arctan2", lambda y, a, b: _over_squared_radius(b, a, b), lambda y, a, b: _over_squared_radius(-a, a, b)
)
logaddexp = _ufunc("logaddexp", lambda y, a, b: sigmoid(a - b), lambda y, a, b: sigmoid(b - a))
remainder = _ufunc("remainder", lambda *_: 1, lambda y, a, b: -floor_divide(a, b))
fmod = _ufunc("fmod", lambda *_: 1, lambda y, a, b: rint((y - a) / b))
copysign: Primitive = _ufunc("copysign", lambda y, a, b: sign(a) * sign(y), lambda *_: 0.0)

scale: Primitive = pointwise("scale", _scale, lambda y, a, b: b, lambda y, a, b: a)
"""A product in which zero beats infinity and NaN, so that a dropped branch cannot spoil a derivative."""

select: Primitive = Primitive(
    "select", keeps_layout(_select), _select_tangents, _select_transpose, elementwise=True
)
"""``where(condition, a, b)``."""

nan_to_num = elementwise("nan_to_num", _nan_to_num, lambda y, x, **_: indicator(isfinite(x), y))
"""x, with constants in place of NaN and infinity.

A ``select`` would hold its mask at points nearby. This lets ``singularities`` tell a missing datum, which has
slope 0, from the 0/0 of x/|x| at the origin, which is gone at the next point and leaves the slope unknown.
"""

allow_complex(add, subtract, negative, multiply, divide, power, scale, select)

# Besides ``select``, only these are ever applied to tangents.
add.transpose = lambda g, *_: g
scale.transpose = lambda g, position, operands: scale(g, operands[1 - position])
multiply.transpose = lambda g, position, operands: multiply(g, operands[1 - position])

# Elementary functions

absolute = _ufunc("absolute", lambda y, x: sign(x))
square = _ufunc("square", lambda y, x: 2 * x)
sqrt = _ufunc("sqrt", lambda y, x: 0.5 / y)
cbrt = _ufunc("cbrt", lambda y, x: 1 / (3 * y * y))
exp = _ufunc("exp", lambda y, x: y)
exp2 = _ufunc("exp2", lambda y, x: math.log(2) * y)
expm1 = _ufunc("expm1", lambda y, x: exp(x))
log: Primitive = _ufunc("log", lambda y, x: 1 / x)
log2 = _ufunc("log2", lambda y, x: math.log2(math.e) / x)
log10 = _ufunc("log10", lambda y, x: math.log10(math.e) / x)
log1p = _ufunc("log1p", lambda y, x: 1 / (1 + x))
sin: Primitive = _ufunc("sin", lambda y, x: cos(x))
cos: Primitive = _ufunc("cos", lambda y, x: -sin(x))
tan = _ufunc("tan", _tan_partial)
arcsin = _ufunc("arcsin", _inverse_partial(lambda x: 1 / sqrt((1 - x) * (1 + x)), cos))
arccos = _ufunc("arccos", _inverse_partial(lambda x: -1 / sqrt((1 - x) * (1 + x)), lambda y: -sin(y)))
arctan = _ufunc("arctan", lambda y, x: 1 / (1 + x * x))
sinh: Primitive = _ufunc("sinh", lambda y, x: cosh(x))
cosh: Primitive = _ufunc("cosh", lambda y, x: sinh(x))
tanh: Primitive = _ufunc("tanh", _tanh_partial)
arcsinh = _ufunc("arcsinh", _inverse_partial(lambda x: 1 / hypot(x, 1), cosh))
arccosh = _ufunc("arccosh", _inverse_partial(lambda x: 1 / sqrt(x - 1) / sqrt(x + 1), sinh))
arctanh = _ufunc("arctanh", lambda y, x: 1 / ((1 - x) * (1 + x)))
allow_complex(square, sqrt, exp, exp2, expm1, log, log2, log10, log1p)
allow_complex(sin, cos, tan, arcsin, arccos, arctan, sinh, cosh, tanh, arcsinh, arccosh, arctanh)

# Special functions

erf = special("erf", lambda y, x: 2 / math.sqrt(math.pi) * exp(-x * x))
erfc = special("erfc", lambda y, x: -2 / math.sqrt(math.pi) * exp(-x * x))
wofz = special("wofz", _faddeeva_partial)
ndtr = special("ndtr", lambda y, x: exp(-x * x / 2) / math.sqrt(2 * math.pi))
gammaln = special("gammaln", lambda y, x: polygamma(x, order=0))
gamma = special("gamma", lambda y, x: y * polygamma(x, order=0))
polygamma: Primitive = elementwise(
    "polygamma", _polygamma, lambda y, x, *, order: polygamma(x, order=order + 1)
)
allow_complex(erf, erfc, wofz)

# Activations, and other functions that NumPy lacks

sigmoid: Primitive = pointwise("sigmoid", _sigmoid, lambda y, x: sigmoid_derivative(x))
"""σ(x) = 1/(1 + e⁻ˣ)."""

sigmoid_derivative: Primitive = pointwise("sigmoid_derivative", _sigmoid_slope, lambda y, x: -y * tanh(x / 2))
"""σ(x)·σ(−x), accurate in both tails."""

tanh_derivative: Primitive = pointwise("tanh_derivative", _tanh_slope, lambda slope, x, y: -2 * slope * y)
"""1/cosh² x, accurate in both tails. Its second operand, tanh x, only saves work and is not varied."""

relu = pointwise("relu", lambda x: namespace(x).maximum(x, 0), lambda y, x: indicator(greater(x, 0), y))
"""max(x, 0), with slope 0 at 0."""

leaky_relu = pointwise(
    "leaky_relu",
    lambda x, *, slope: namespace(x).where(x > 0, x, slope * x),
    lambda y, x, *, slope: select(greater(x, 0), indicator(True, y), slope),
)
"""x above zero, and ``slope``·x elsewhere."""

round_straight_through = elementwise("round_straight_through", lambda x: namespace(x).rint(x), lambda *_: 1)
"""The nearest integer, differentiated as if it were x."""

uniform = elementwise(
    "uniform",
    lambda a, b, *, shape, seed: a + (b - a) * _draws(a + b, shape, seed),
    lambda y, a, b, *, shape, seed: 1 - _draws(y, shape, seed),
    lambda y, a, b, *, shape, seed: _draws(y, shape, seed),
)
"""a + (b − a)·u, for a seeded draw u from (0, 1)."""
uniform.has_fixed_rule = False  # A plan would keep the draws.

# Parts of complex numbers. ``autodiff.linear`` gives the pairing under which these are the transposes.

imag: Primitive = linear("imag", lambda z: z.imag, lambda g, _: multiply(g, -1j))
"""The imaginary part. That of a real value is constant."""
imag.linearize = lambda tangents, _, z: imag(tangents[0]) if is_complex(z) else None

conjugate: Primitive = linear("conjugate", lambda z: namespace(z).conjugate(z), lambda g, _: conjugate(g))
"""The complex conjugate."""
