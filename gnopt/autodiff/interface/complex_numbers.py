"""NumPy's functions that are not holomorphic, written in the real and imaginary parts."""

import math
from collections.abc import Callable

import numpy as np

from gnopt.autodiff.interface.registry import FUNCTIONS, implements
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives.elementwise import conjugate, imag, scale
from gnopt.autodiff.primitives.structure import real
from gnopt.autodiff.tracer import is_complex
from gnopt.backend import Array


def squared_modulus(z: Array) -> Array:
    """|z|², which unlike |z| is smooth at 0."""
    if is_complex(z):
        return real(z) ** 2 + imag(z) ** 2
    return z * z


def _modulus(z: Array) -> Array:
    return np.hypot(real(z), imag(z))


def _sign(z: Array) -> Array:
    """z/|z|, and 0 at 0."""
    modulus = _modulus(z)
    return scale(z, 1 / np.where(modulus == 0, np.inf, modulus))


COMPLEX_UFUNCS: dict[str, Callable[..., Array]] = {
    "absolute": _modulus,
    "conjugate": conjugate,
    "sign": _sign,
}
"""The ufuncs that have other rules for a complex operand than for a real one."""

FUNCTIONS[np.real] = real
FUNCTIONS[np.imag] = imag
FUNCTIONS[np.iscomplexobj] = is_complex
FUNCTIONS[np.isrealobj] = lambda x: not is_complex(x)


@implements(np.angle)
def _angle(z: Array, deg: bool = False) -> Array:
    radians = np.arctan2(imag(z), real(z))
    return np.degrees(radians) if deg else radians


@implements(np.unwrap)
def _unwrap(p: Array, *, axis: int = -1, period: float = 2 * math.pi) -> Array:
    phase = np.moveaxis(operand(p), axis, 0)
    turns = np.cumsum(np.rint(np.diff(phase, axis=0) / period), axis=0)
    unwrapped = np.concatenate([phase[:1], phase[1:] - period * turns])
    return np.moveaxis(unwrapped, 0, axis)
