"""Sweeps of alternating least squares, which take a fit under the squared loss near its minimum.

With V fixed, the best row i of U solves (Σⱼ wᵢⱼ·vⱼvⱼᵀ + penalty·I)·u = Σⱼ wᵢⱼ·xᵢⱼ·vⱼ over its cells, and so
for V. A sweep costs a small part of a Gauss-Newton step, and at first gains as much. Later it crawls along
the valleys in which U and V must move together. So the sweeps end as soon as their gains stop shrinking fast.
"""

import math
from collections.abc import Callable

import numpy as np

from gnopt.backend import Array, Sparse, namespace, to_host
from gnopt.kernels.sparse_sweep import with_values
from gnopt.problems.factorization.blocks import outer_triangles, symmetric_blocks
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

    share = problem.share
    cells = share.cells
    weights = with_values(cells, problem.weights, copy=False)
    targets = with_values(cells, problem.weights * (cells.data - problem.offset), copy=False)
    gain = math.inf
    for _ in range(_MOST_SWEEPS):
        fixed = share.all_columns(_balanced_right(problem, x))
        left = _best_rows(problem, weights, targets, fixed, completed=lambda sums: sums)
        right = _best_rows(problem, weights.T, targets.T, left, completed=share.own_columns)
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


def _best_rows(
    problem: LowRank, weights: Sparse, targets: Sparse, fixed: Array, completed: Callable[[Array], Array]
) -> Array:
    """Return this rank's rows of one side that minimise the objective, with those of the other ``fixed``.

    ``completed`` turns sums over this rank's cells into its own units' sums over all their cells.
    """
    xp = namespace(fixed)
    partners = problem.partners(fixed)
    right_sides = targets @ partners
    if problem.biases:  # The other side's offsets come off the values.
        right_sides -= weights @ (partners * fixed[:, -1:])
    right_sides = completed(right_sides)
    triangles = completed(weights @ outer_triangles(partners))

    with problem.share.comm.together():
        grams = symmetric_blocks(triangles, fixed.shape[1])
        grams += xp.diag(problem.penalties)
        return xp.linalg.solve(grams, right_sides[:, :, None])[:, :, 0]


def _balanced_right(problem: LowRank, x: Array) -> Array:
    """Return this rank's rows of V, in the pair of least norm with the same UVᵀ.

    Sweeps alone approach that pair slowly. With UᵀU = RᵀR, VᵀV = SᵀS and RSᵀ = P·diag(s)·Qᵀ, its V is
    V·Rᵀ·P·diag(s)^−½. So the ranks need only add up two k × k matrices.
    """
    xp = namespace(x)
    comm = problem.share.comm
    left, right = np.split(problem.grid(x).copy(), [len(problem.share.rows)])
    factors = slice(left.shape[1] - problem.biases)
    grams = comm.sum(xp.stack([side[:, factors].T @ side[:, factors] for side in (left, right)]))
    squares, bases = np.linalg.eigh(to_host(grams))
    left_root, right_root = np.sqrt(np.maximum(squares, 0))[:, :, None] * bases.mT

    rotation, values, _ = np.linalg.svd(left_root @ right_root.T)
    least_value = max(np.finfo(float).eps * values[0], np.finfo(float).tiny)
    mixing = left_root.T @ rotation / np.sqrt(np.maximum(values, least_value))
    # A singular vector's sign is left to rounding, which must not show in the result.
    largest_entries = mixing[abs(mixing).argmax(axis=0), np.arange(len(mixing))]
    mixing *= np.sign(largest_entries)
    right[:, factors] = right[:, factors] @ xp.asarray(comm.broadcast(mixing))
    return right
