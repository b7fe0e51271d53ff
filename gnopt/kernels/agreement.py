"""The arithmetic of checking a Jacobian against differences, with no temporary arrays."""

import math

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel


@kernel()
def norms_and_term_sizes(J: Array, x: Array) -> tuple[Array, Array]:
    """Return the norms of J's columns and |J|·|x|, in one pass that suits few columns in either layout."""
    norms = np.zeros(len(x))
    term_sizes = np.zeros(J.shape[0])
    for i in range(J.shape[0]):
        for j in range(len(x)):
            norms[j] += J[i, j] ** 2
            term_sizes[i] += abs(J[i, j] * x[j])
    for j in range(len(x)):
        norms[j] = math.sqrt(norms[j])
    return norms, term_sizes


@kernel(error_model="numpy")
def reaches(x: Array, norms: Array, effect: float, own_share: float, least_size: float) -> Array:
    """Return how far two directions move each parameter, so that columns of these norms have this effect.

    The first moves none by more than its size, which is taken as at least ``least_size``, and as 1 at zero.
    The second moves only those that then have less than ``own_share`` of the effect.
    """
    found = np.zeros((2, len(x)))
    for j in range(len(x)):
        size = max(abs(x[j]), least_size) if x[j] != 0 else 1.0
        found[0, j] = min(effect / norms[j], size)
        if found[0, j] * norms[j] < own_share * effect:
            found[1, j] = found[0, j]
    return found


@kernel(_nrt=False)
def add_change(total: Array, weight: float, new: Array, old: Array) -> None:
    """Add weight·(new − old) to the total."""
    for i in range(len(total)):
        total[i] += weight * (new[i] - old[i])


@kernel(error_model="numpy", _nrt=False)
def agrees(
    slope: Array, claimed: Array, tolerance: float, least_share: float, errors: Array, step: float
) -> bool:
    """Return whether |slope − claimed| ≤ tolerance·(|claimed| + typical + least_share·largest) + errors/step.

    ``typical`` and ``largest`` are the median and the maximum of the |claimed| that are not zero.
    """
    largest = 0.0
    for i in range(len(claimed)):
        largest = max(largest, abs(claimed[i]))
    # The median is at least some number if no more than half the entries are below that, so none are sorted.
    least_typical = 0.0
    for i in range(len(claimed)):
        excess = abs(slope[i] - claimed[i]) - errors[i] / step - tolerance * abs(claimed[i])
        if np.isnan(excess):
            return False
        least_typical = max(least_typical, excess / tolerance - least_share * largest)
    nonzero = 0
    smaller = 0
    for i in range(len(claimed)):
        nonzero += claimed[i] != 0
        smaller += (claimed[i] != 0) & (abs(claimed[i]) < least_typical)
    return least_typical == 0 or (nonzero > 0 and smaller <= nonzero // 2)
