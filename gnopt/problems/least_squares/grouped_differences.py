"""Differences that move many parameters at once, each by a step of its own.

No two of the parameters may affect the same residual.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.problems.least_squares.residual import Residual


def grouped_slopes(
    residual: Residual, x: Array, r: Array, steps: Array, rows: Array, columns: Array
) -> Array:
    """Return ∂r[rows]/∂x[columns] to second order, from these steps, which are zero outside the group.

    A difference is one-sided at a bound, or at the edge of the function's domain.
    """
    above = residual.upper - x
    below = x - residual.lower
    # A one-sided difference takes two steps, which must fit the bounds even if they are rounded up.
    steps = np.minimum(steps, np.maximum(above, below) / 3)
    steps = np.where(above < 2 * steps, -steps, steps)
    steps = (x + steps) - x  # The steps that floating point really takes.
    is_central = np.minimum(above, below) > 2 * abs(steps)

    def change(multiples: Array | float) -> Array:
        moved = np.clip(x + multiples * steps, residual.lower, residual.upper)
        return (residual.tried(moved) - r)[rows]

    ahead = change(1)
    other = change(np.where(is_central, -1, 2))
    differences = np.where(is_central[columns], ahead - other, 4 * ahead - other)
    if not np.isfinite(differences).all():
        forwards = 4 * ahead - change(2)
        backwards = change(-2 * is_central) - 4 * other
        one_sided = np.where(np.isfinite(ahead) | ~is_central[columns], forwards, backwards)
        differences = np.where(np.isfinite(differences), differences, one_sided)
    lengths = 2 * steps[columns]
    # The bounds may fix a parameter.
    return np.divide(differences, lengths, out=np.zeros(len(rows)), where=lengths != 0)


def default_steps(residual: Residual, x: Array, extents: Array) -> Array:
    """Return steps that balance the truncation error, h², against the rounding error, ε/h.

    ``extents`` are the parameters' sizes at the start, which keep the step of one that passes zero in scale.
    """
    return residual.rounding ** (1 / 3) * np.maximum(abs(x), np.minimum(extents, 1))


def given_steps(x: Array, relative_steps: Array) -> Array:
    """Return the steps that SciPy's ``diff_step`` stands for."""
    return relative_steps * np.where(x == 0, 1, abs(x))
