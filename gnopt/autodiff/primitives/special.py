"""More of ``scipy.special``: error functions, integrals, distribution functions and the Voigt profile."""

import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import scipy.special

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.primitives.elementwise import (
    FADDEEVA_RADIUS,
    Partial,
    allow_complex,
    asymptotic_series,
    cos,
    elementwise,
    exp,
    gammaln,
    log,
    log1p,
    polygamma,
    scale,
    select,
    special,
)
from gnopt.autodiff.primitives.structure import real
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array, namespace, to_host

_ROOT_PI = math.sqrt(math.pi)
_ROOT_TWO = math.sqrt(2)

_VOIGT_TERMS = 9
"""Two more than w′ needs at ``FADDEEVA_RADIUS``, since the terms of higher derivatives fall more slowly."""

INCOMPLETE: set[str] = set()
"""The primitives that lack a partial derivative. A user's primitive may take the place of one."""


def with_orders(name: str, count: int, partial: Partial) -> Primitive:
    """Return SciPy's f(*orders, x), which is differentiated in x alone. It has ``count`` orders."""

    def by_order(*_: Array) -> NoReturn:
        raise refusal(
            f"{name} has a derivative rule only in its last argument; autodiff.primitive can add more"
        )

    INCOMPLETE.add(name)
    return _beyond_cupy(name, *[by_order] * count, partial)


def by_way_of_host(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return the same function for arrays on any device, from which they are fetched."""

    def compute(*operands: Array) -> Array:
        xp = namespace(*operands)
        if xp is np:
            return function(*operands)
        return xp.asarray(function(*map(to_host, operands)))

    return compute


def _beyond_cupy(name: str, *partials: Partial) -> Primitive:
    """Return the primitive for a function of ``scipy.special`` that CuPy may lack."""
    return elementwise(name, by_way_of_host(getattr(scipy.special, name)), *partials)


# Error functions


def _erfcx_partial(y: Array, x: Array) -> Array:
    """2xy − 2/√π, which cancels far from 0."""
    is_far = (abs(x) > FADDEEVA_RADIUS) & (x.real >= 0)
    series = asymptotic_series(-(select(is_far, x, 1) ** -2.0))
    return select(is_far, 2 / _ROOT_PI * series, 2 * x * y - 2 / _ROOT_PI)


def _dawsn_partial(y: Array, x: Array) -> Array:
    """1 − 2xy, which cancels far from 0."""
    is_far = abs(x) > FADDEEVA_RADIUS
    return select(is_far, -asymptotic_series(select(is_far, x, 1) ** -2.0), 1 - 2 * x * y)


erfcx = special("erfcx", _erfcx_partial)
dawsn = _beyond_cupy("dawsn", _dawsn_partial)
erfi = _beyond_cupy("erfi", lambda y, x: 2 / _ROOT_PI * exp(x * x))
erfinv = special("erfinv", lambda y, x: _ROOT_PI / 2 * exp(y * y))
erfcinv = special("erfcinv", lambda y, x: -_ROOT_PI / 2 * exp(y * y))
ndtri = special("ndtri", lambda y, x: _ROOT_TWO * _ROOT_PI * exp(y * y / 2))
log_ndtr = special("log_ndtr", lambda y, x: _ROOT_TWO / _ROOT_PI / erfcx(-x / _ROOT_TWO))
logit = special("logit", lambda y, x: 1 / (x * (1 - x)))
allow_complex(erfcx, erfi)

# Gamma and beta functions


def _digamma_gap(a: Array, b: Array) -> Array:
    return polygamma(a, order=0) - polygamma(a + b, order=0)


def _gamma_density(a: Array, x: Array) -> Array:
    return exp(scale(a - 1.0, log(x)) - x - gammaln(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return exp(scale(a - 1.0, log(x)) + scale(b - 1.0, log1p(-x)) - betaln(a, b))


betaln = special("betaln", lambda y, a, b: _digamma_gap(a, b), lambda y, a, b: _digamma_gap(b, a))
beta = special("beta", lambda y, a, b: y * _digamma_gap(a, b), lambda y, a, b: y * _digamma_gap(b, a))
gammainc = with_orders("gammainc", 1, lambda y, a, x: _gamma_density(a, x))
gammaincc = with_orders("gammaincc", 1, lambda y, a, x: -_gamma_density(a, x))
betainc = with_orders("betainc", 2, lambda y, a, b, x: _beta_density(a, b, x))

# Hypergeometric functions, and those whose slopes they give without cancellation at 0. Orders may be small
# integers, which would wrap around, so they are shifted by 1.0.

hyp1f1: Primitive = with_orders("hyp1f1", 2, lambda y, a, b, x: a / b * hyp1f1(a + 1.0, b + 1.0, x))
hyp2f1: Primitive = with_orders(
    "hyp2f1", 3, lambda y, a, b, c, x: a / c * b * hyp2f1(a + 1.0, b + 1.0, c + 1.0, x)
)
exprel = special("exprel", lambda y, x: hyp1f1(2.0, 3.0, x) / 2)
ellipk = special("ellipk", lambda y, m: math.pi / 8 * hyp2f1(1.5, 1.5, 2.0, m))
ellipe = _beyond_cupy("ellipe", lambda y, m: -math.pi / 8 * hyp2f1(0.5, 1.5, 2.0, m))

# Exponential and trigonometric integrals

expi = special("expi", lambda y, x: exp(x) / x)
exp1 = special("exp1", lambda y, x: -exp(-x) / x)
sine_integral = elementwise(
    "sine_integral", by_way_of_host(lambda x: scipy.special.sici(x)[0]), lambda y, x: np.sinc(x / math.pi)
)
cosine_integral = elementwise(
    "cosine_integral", by_way_of_host(lambda x: scipy.special.sici(x)[1]), lambda y, x: cos(x) / x
)
allow_complex(expi, exp1)

# Lambert's function

wrightomega = _beyond_cupy("wrightomega", lambda y, x: y / (1 + y))
lambertw = elementwise("_lambertw", by_way_of_host(scipy.special.lambertw), lambda y, *_: exp(-y) / (1 + y))
"""W(z, branch, tolerance). It has the name of the ufunc to which SciPy's function hands its arguments."""
lambertw.ufunc = vars(scipy.special._ufuncs).get(lambertw.name)
allow_complex(wrightomega, lambertw)

# The Voigt profile is the real part of F(u, σ) = w(u/σ√2)/σ√(2π) at u = x + iγ. F is holomorphic in u and,
# being a convolution with a Gaussian, it obeys the heat equation ∂F/∂σ = σ·F″.


def _complex_voigt(u: Array, sigma: Array) -> Array:
    with np.errstate(all="ignore"):
        width = _ROOT_TWO * np.asarray(sigma, np.result_type(np.real(u), sigma))
        profile = scipy.special.wofz(u / width) / (_ROOT_PI * width)
        if width.all():
            return profile
        return np.where(width == 0, np.divide(1j / math.pi, u), profile)  # Lorentz's profile.


def _voigt_derivative(u: Array, sigma: Array, profile: Array, *, order: int) -> Array:
    """By σ²F′ = i/π − uF and its derivatives. They cancel for |u| ≫ σ, where a series takes over."""
    xp = namespace(u, sigma, profile)
    u, sigma = xp.broadcast_arrays(xp.asarray(u), xp.asarray(sigma, profile.real.dtype))
    with np.errstate(all="ignore"):
        earlier = profile
        derivative = (1j / math.pi - u * profile) / sigma**2
        for n in range(1, order):
            earlier, derivative = derivative, -(u * derivative + n * earlier) / sigma**2
        is_far = (abs(u) > FADDEEVA_RADIUS * _ROOT_TWO * abs(sigma)) & (u.imag * sigma >= 0)
        derivative = xp.asarray(derivative)
        derivative[is_far] = _voigt_series(u[is_far], sigma[is_far], order)
    return derivative


def _voigt_series(u: Array, sigma: Array, order: int) -> Array:
    """Differentiate F = (i/π) Σₖ (2k − 1)!!·σ²ᵏ/u²ᵏ⁺¹ term by term."""
    ratio = (sigma / u) ** 2
    series: Array | float = 1
    for k in range(_VOIGT_TERMS, 0, -1):
        series = 1 + (2 * k + order) * (2 * k + order - 1) / (2 * k) * ratio * series
    return (-1) ** order * math.factorial(order) * 1j / math.pi * series / u ** (order + 1)


complex_voigt = elementwise(
    "complex_voigt",
    by_way_of_host(_complex_voigt),
    lambda y, u, sigma: voigt_derivative(u, sigma, y, order=1),
    lambda y, u, sigma: sigma * voigt_derivative(u, sigma, y, order=2),
)
voigt_derivative: Primitive = elementwise(
    "voigt_derivative",
    _voigt_derivative,
    lambda y, u, sigma, profile, *, order: voigt_derivative(u, sigma, profile, order=order + 1),
    lambda y, u, sigma, profile, *, order: sigma * voigt_derivative(u, sigma, profile, order=order + 2),
)
"""A derivative of F in u. Its third operand, F itself, only saves work and is not varied."""
allow_complex(complex_voigt, voigt_derivative)


def voigt_profile(x: Array, sigma: Array, gamma: Array) -> Array:
    return real(complex_voigt(x + 1j * gamma, sigma))
