"""The special functions that are not ufuncs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.registry import implements, twin
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives import bessel
from gnopt.autodiff.tracer import holds_traced
from gnopt.backend import Array


def _spherical(name: str) -> Callable[..., Array]:
    @twin(getattr(scipy.special, name))
    def function(n: Any, z: Any, derivative: bool = False) -> Array:
        """SciPy's spherical Bessel function of the order n, for a z that may be traced."""
        if holds_traced(n):
            raise refusal(f"{name} has no derivative rule in its order")
        return getattr(bessel, name)(operand(z), np.asarray(n, int), derivative)

    return function


spherical_jn = _spherical("spherical_jn")
spherical_yn = _spherical("spherical_yn")
spherical_in = _spherical("spherical_in")
spherical_kn = _spherical("spherical_kn")


@implements(np.i0)
def _i0(x: Array) -> Array:
    return bessel.i0(x)
