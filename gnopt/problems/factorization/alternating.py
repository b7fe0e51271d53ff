"""Sweeps of alternating least squares, which take a fit under the squared loss near its minimum.

With V fixed, the best row i of U solves (Σⱼ wᵢⱼ·vⱼvⱼᵀ + penalty·I)·u = Σⱼ wᵢⱼ·xᵢⱼ·vⱼ over its cells, and so
for V. A sweep costs a small part of a Gauss-Newton step, and at first gains as much. Later it crawls along
the valleys in which U and V must move together. So the sweeps end as soon as their gains stop shrinking fast.
"""

import math

import numpy as np

from gnopt.backend import Array, Sparse, namespace
from gnopt.kernels.sparse_sweep import with_values
from gnopt.problems.factorization.problem import LowRank
from gnopt.problems.factorization.start import Start

_LEAST_PENALTY = 1e-4
"""As a share of the penalty at which the factors vanish. Under a weaker one, a row with few cells is hardly
determined, and the sweeps did not lead to lower minima than damped steps alone."""

_MOST_SWEEPS = 20
_SLOW_RATE = 0.8
"""A sweep that gains this share of the previous one's gain is crawling."""

_LEAST_GAIN = 1e-4
"""After a sweep that gains less than this share, two or three Gauss-Newton steps finish the fit."""


def swept(problem: LowRank, start: Start) -> Array:
    """Return the parameters after the sweeps, or those of the start if the problem does not suit them."""
    x = start.x
    if problem.loss != "squared" or problem.penalties.min() <= _LEAST_PENALTY * start.strongest_penalty:
        return x
    value = problem.value(x)
    if not math.isfinite(value):
        return x

    cells = problem.cells
    weights = with_values(cells, problem.weights, copy=False)
    targets = with_values(cells, problem.weights * (cells.data - problem.offset), copy=False)
    by_columns = (weights.T, targets.T)
    gain = math.inf
    for _ in range(_MOST_SWEEPS):
        left = _best_rows(problem, weights, targets, _balanced_right(problem, x))
        right = _best_rows(problem, *by_columns, left)
        new_x = np.concatenate([left, right]).ravel()
        new_value = problem.value(new_x)
        if not new_value < value:
            break
        previous_gain = gain
        gain = value - new_value
        x = new_x
        value = new_value
        if gain < _LEAST_GAIN * value or gain > _SLOW_RATE * previous_gain:
            break
    return x


def _best_rows(problem: LowRank, weights: Sparse, targets: Sparse, fixed: Array) -> Array:
    """Return the rows of one side that minimise the objective, with those of the other ``fixed``."""
    xp = namespace(fixed)
    width = fixed.shape[1]
    partners = fixed.copy()
    if problem.biases:  # An offset's partner is 1, and the other side's offsets come off the values.
        partners[:, -1] = 1
    right_sides = targets @ partners
    if problem.biases:
        right_sides -= weights @ (partners * fixed[:, -1:])

    rows, cols = map(xp.asarray, np.triu_indices(width))
    triangles = weights @ (partners.take(rows, axis=1) * partners.take(cols, axis=1))
    grams = xp.empty((len(triangles), width, width))
    grams[:, rows, cols] = triangles
    grams[:, cols, rows] = triangles
    grams += xp.diag(problem.penalties)
    return xp.linalg.solve(grams, right_sides[:, :, None])[:, :, 0]


def _balanced_right(problem: LowRank, x: Array) -> Array:
    """Return the V of the pair of least norm with the same UVᵀ, which sweeps alone approach slowly."""
    xp = namespace(x)
    left, right = np.split(problem.grid(x).copy(), [problem.cells.shape[0]])
    factors = slice(left.shape[1] - problem.biases)
    left_triangle = xp.linalg.qr(left[:, factors], mode="r")
    right_basis, right_triangle = xp.linalg.qr(right[:, factors])
    _, values, rotation = xp.linalg.svd(left_triangle @ right_triangle.T)
    right[:, factors] = right_basis @ (rotation.T * values**0.5)
    return right
