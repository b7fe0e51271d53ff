"""The arithmetic on a fit's parameters at each iteration.

With a few parameters, any NumPy call takes about as long as one of these whole loops.
"""

import math

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel


@kernel(error_model="numpy")
def extended_trail(trail: Array, x: Array, norms: Array, forgetting: float, largest_lag: float) -> Array:
    """Return the rows of ``trail`` (recent norms, highest norms, largest magnitudes) with x taken in."""
    extended = np.empty((3, len(x)))
    for j in range(len(x)):
        extended[0, j] = min(max(forgetting * trail[0, j], norms[j]), largest_lag * norms[j])
        extended[1, j] = max(trail[1, j], norms[j])
        extended[2, j] = max(trail[2, j], abs(x[j]))
    return extended


@kernel(error_model="numpy")
def raised_scales(norms: Array, x: Array, most: float) -> Array:
    """Return each norm times the factor, up to ``most``, by which norm·|x| falls short of the largest.

    A norm of zero gives 1.
    """
    largest_effect = 0.0
    for j in range(len(x)):
        largest_effect = max(largest_effect, norms[j] * abs(x[j]))
    scales = np.empty(len(x))
    for j in range(len(x)):
        effect = norms[j] * abs(x[j])
        scales[j] = norms[j]
        if effect > 0:
            scales[j] *= min(largest_effect / effect, most)
        if scales[j] == 0:
            scales[j] = 1
    return scales


@kernel(error_model="numpy", _nrt=False)
def has_leapt_and_faded(
    old_x: Array,
    x: Array,
    old_norms: Array,
    norms: Array,
    lower: Array,
    upper: Array,
    leap: float,
    faint: float,
) -> bool:
    """Return whether a parameter off its bounds moved ``leap`` times its size, and its norm became faint."""
    for j in range(len(x)):
        has_leapt = old_x[j] != 0 and abs(x[j] - old_x[j]) > leap * abs(old_x[j])
        if has_leapt and norms[j] < faint * old_norms[j] and lower[j] < x[j] < upper[j]:
            return True
    return False


@kernel(error_model="numpy", _nrt=False)
def has_shrunk(x: Array, start: Array, share: float) -> bool:
    """Return whether every |x[j]| is at most this share of |start[j]|."""
    is_within = True
    for j in range(len(x)):
        is_within &= abs(x[j]) <= share * abs(start[j])
    return is_within


@kernel(error_model="numpy", _nrt=False)
def is_modest(step: Array, x: Array, share: float) -> bool:
    """Return whether the step changes no parameter that has a size by more than this share of it."""
    is_within = True
    for j in range(len(x)):
        is_within &= x[j] == 0 or abs(step[j]) <= share * abs(x[j])
    return is_within


@kernel(error_model="numpy")
def unblocked(x: Array, direction: Array, sign: int, lower: Array, upper: Array) -> Array:
    """Mark the parameters that sign·direction does not push against a bound on which they are."""
    is_free = np.empty(len(x), np.bool_)
    for j in range(len(x)):
        push = sign * direction[j]
        is_free[j] = not ((x[j] <= lower[j] and push < 0) or (x[j] >= upper[j] and push > 0))
    return is_free


@kernel(error_model="numpy")
def moved_within(x: Array, step: Array, lower: Array, upper: Array) -> Array:
    """Return x + step. A step that reaches a bound lands exactly on it."""
    moved = np.empty(len(x))
    for j in range(len(x)):
        moved[j] = x[j] + step[j]
        if step[j] >= upper[j] - x[j]:
            moved[j] = upper[j]
        if step[j] <= lower[j] - x[j]:
            moved[j] = lower[j]
    return moved


@kernel(error_model="numpy", _nrt=False)
def scaled_norm(scales: Array, vector: Array) -> float:
    """Return ‖scales∘vector‖."""
    total = 0.0
    for j in range(len(vector)):
        total += (scales[j] * vector[j]) ** 2
    return math.sqrt(total)


@kernel(error_model="numpy")
def faint_leaps(step: Array, norms: Array, extents: Array, faint: float, leap: float) -> Array:
    """Mark the parameters with norm·extent below ``faint`` that move ``leap`` times their extent.

    None is marked if all are that faint.
    """
    is_leaping = np.zeros(len(step), np.bool_)
    has_effect = False
    for j in range(len(step)):
        has_effect |= norms[j] * extents[j] >= faint
    for j in range(len(step)):
        is_faint = norms[j] * extents[j] < faint
        is_leaping[j] = has_effect and is_faint and abs(step[j]) > leap * extents[j] > 0
    return is_leaping
