"""Bessel functions, differentiated in their argument.

The slopes are written in the neighbouring orders, as in 2J′ᵥ = Jᵥ₋₁ − Jᵥ₊₁. Nothing is divided by x, so they
hold at 0 too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from gnopt.autodiff.primitives.elementwise import allow_complex, elementwise, scale, select, sign, special
from gnopt.autodiff.primitives.special import by_way_of_host, with_orders
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array

_HANKEL_RADIUS = 1000
_HANKEL_TERMS = 5
"""At this multiple of 1 + v², a scaled function's recurrence has lost three digits or more, and Hankel's
expansion with so many terms is exact to rounding."""


def _oscillating(name: str) -> Primitive:
    primitive: Primitive = with_orders(
        name, 1, lambda y, v, x: (primitive(v - 1.0, x) - primitive(v + 1.0, x)) / 2
    )
    return primitive


def _mean_of_neighbours(function: Primitive, v: Any, x: Array) -> Array:
    return (function(v - 1.0, x) + function(v + 1.0, x)) / 2


def _scaled_slope(by_recurrence: Array, y: Array, v: Any, x: Array, *, sign_of_terms: Any) -> Array:
    """Far from 0 the scaling cancels the growth. There y ∝ Σₖ tₖ/√x with tₖ ∝ x⁻ᵏ, which gives y′/y."""
    v = v * 1.0
    is_far = abs(x) > _HANKEL_RADIUS * (1 + v * v)
    x = select(is_far, x, 1)
    term: Array | float = 1.0
    series = term
    slopes = term / 2
    for k in range(1, _HANKEL_TERMS + 1):
        term = term * sign_of_terms * (4 * v * v - (2 * k - 1) ** 2) / (8 * k * x)
        series = series + term
        slopes = slopes + (k + 0.5) * term
    return select(is_far, -y * slopes / (x * series), by_recurrence)


def _scaled_i_slope(neighbours: Array, y: Array, v: Any, x: Array) -> Array:
    """The slope of exp(−|x|)·Iᵥ(x), whose expansion is in |x|."""
    return _scaled_slope(neighbours - sign(x) * y, y, v, x, sign_of_terms=-sign(x))


def _scaled_k_slope(neighbours: Array, y: Array, v: Any, x: Array) -> Array:
    """The slope of exp(x)·Kᵥ(x)."""
    return _scaled_slope(y - neighbours, y, v, x, sign_of_terms=1)


jv = _oscillating("jv")
yv = _oscillating("yv")
hankel1 = _oscillating("hankel1")
hankel2 = _oscillating("hankel2")
iv: Primitive = with_orders("iv", 1, lambda y, v, x: _mean_of_neighbours(iv, v, x))
kv: Primitive = with_orders("kv", 1, lambda y, v, x: -_mean_of_neighbours(kv, v, x))
ive: Primitive = with_orders(
    "ive", 1, lambda y, v, x: _scaled_i_slope(_mean_of_neighbours(ive, v, x), y, v, x)
)
kve: Primitive = with_orders(
    "kve", 1, lambda y, v, x: _scaled_k_slope(_mean_of_neighbours(kve, v, x), y, v, x)
)
allow_complex(jv, yv, hankel1, hankel2, iv, kv, kve)

# SciPy rounds the order of these two towards zero.
yn: Primitive = with_orders(
    "yn", 1, lambda y, n, x: (yv(np.trunc(n) - 1.0, x) - yv(np.trunc(n) + 1.0, x)) / 2
)
kn: Primitive = with_orders("kn", 1, lambda y, n, x: -_mean_of_neighbours(kv, np.trunc(n), x))

j0: Primitive = special("j0", lambda y, x: -j1(x))
j1: Primitive = special("j1", lambda y, x: (j0(x) - jv(2.0, x)) / 2)
y0: Primitive = special("y0", lambda y, x: -y1(x))
y1: Primitive = special("y1", lambda y, x: y0(x) - y / x)
i0: Primitive = special("i0", lambda y, x: i1(x))
i1: Primitive = special("i1", lambda y, x: (i0(x) + iv(2.0, x)) / 2)
k0: Primitive = special("k0", lambda y, x: -k1(x))
k1: Primitive = special("k1", lambda y, x: -k0(x) - y / x)
i0e: Primitive = special("i0e", lambda y, x: _scaled_i_slope(i1e(x), y, 0, x))
i1e: Primitive = special("i1e", lambda y, x: _scaled_i_slope(_mean_of_neighbours(ive, 1, x), y, 1, x))
k0e: Primitive = special("k0e", lambda y, x: _scaled_k_slope(k1e(x), y, 0, x))
k1e: Primitive = special("k1e", lambda y, x: _scaled_k_slope(k0e(x) + y / x, y, 1, x))


def _spherical(name: str, sign_below: int, sign_above: int) -> Callable[..., Array]:
    """Return f(x, n, derivative), for which (2n + 1)·f′ₙ = ±n·fₙ₋₁ ± (n + 1)·fₙ₊₁."""
    function = getattr(scipy.special, name)

    def slope(x: Array, n: Array) -> Array:
        below = scale(sign_below * n, primitive(x, abs(n - 1)))  # Order −1 does not exist, and has weight 0.
        above = sign_above * (n + 1) * primitive(x, n + 1)
        return (below + above) / (2 * n + 1)

    primitive = elementwise(name, by_way_of_host(lambda x, n: function(n, x)), lambda y, x, n: slope(x, n))
    allow_complex(primitive)
    return lambda x, n, derivative: slope(x, n) if derivative else primitive(x, n)


spherical_jn = _spherical("spherical_jn", 1, -1)
spherical_yn = _spherical("spherical_yn", 1, -1)
spherical_in = _spherical("spherical_in", 1, 1)
spherical_kn = _spherical("spherical_kn", -1, -1)
