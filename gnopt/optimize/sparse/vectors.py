"""Sums over long vectors without BLAS.

Between sparse products BLAS's threads have little to do, but once woken they spin. NumPy and SciPy each have
such a pool, and on two cores their contest made a whole bundle adjustment twice as slow.
"""

import math

import numpy as np

from gnopt.backend import Array, dots


def dot(a: Array, b: Array) -> np.float64:
    """Return aᵀb as NumPy's number, with which a division by zero raises nothing."""
    return np.float64(dots(a, b, -1))


def length(a: Array) -> float:
    return math.sqrt(dot(a, a))
