"""Fitting a float32 model's Kronecker or diagonal form in float32, where that is safe.

Such a form's values are sums of squares, and its bases come from sums in float64. Rounding to float32 only
mixes a share ε of each direction into the others. That moves a variance by at most about ε·√κ, for the form's
condition number κ, and mostly by far less.
"""

import numpy as np

from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.kronecker import DIAGONAL, RotatedDiagonal

_LARGEST_CONDITION = 1e8
"""Then ε·√κ is 10⁻³."""

_LARGEST_VALUE = 1e20
"""Between this and its reciprocal, the terms of the sums are far from overflow and underflow."""


def fitted_in_float32(method: Method, K: Matrix, damping: float, settings: Settings) -> Approximation:
    """Return the method's approximation from a float32 K. Check it with ``is_safe``. Collective."""
    with np.errstate(all="ignore"):
        P = checked_build(method, K, damping, settings)
    P.matrix = K.in_float64()
    return P


def is_safe(P: Approximation, damping: float) -> bool:
    """Return whether float32 serves for this form at this λ. All ranks have the same values, and so agree."""
    assert isinstance(P, RotatedDiagonal)
    least = float(P.values.min()) + damping
    greatest = float(P.values.max()) + damping
    is_in_range = least >= 1 / _LARGEST_VALUE and greatest <= _LARGEST_VALUE
    return is_in_range and (P.built_by is DIAGONAL or greatest <= _LARGEST_CONDITION * least)
