"""The parts of Huber's sandwich B⁻¹MB⁻¹ that do not depend on how J is held.

The sandwich needs many residuals within ``f_scale``. With a scale far below the noise there are hardly any,
besides those that the fit passes through, and a loss that levels off has a local minimum at every turn. The
error is then taken in two nearly independent parts: the known distance to a fit at a suitable scale, and the
error of that fit, for which the sandwich holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from gnopt.backend import Array
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.scales import or_one

_NORMAL_95 = 1.959964
# The median of |r| for normal noise of deviation 1.
_NORMAL_MEDIAN = 0.67449
# Cauchy's loss at this many deviations is 95% efficient on normal noise, and all but ignores gross outliers.
_REFERENCE_SCALE = 2.385
_REFERENCE_ITERATIONS = 30
# Short of full efficiency, its error is slightly correlated with the distance to it, adding this much.
_LEAST_ALLOWANCE = 1.05
# The least f_scale, in deviations of the noise, at which the sandwich covered in simulations.
_LEAST_SCALES = {"soft_l1": 0.5, "huber": 0.7, "cauchy": 1.0, "arctan": 1.5}
# A loss that the user gives may level off as sharply as any of those.
_LEAST_SCALES["custom"] = max(_LEAST_SCALES.values())
# A row's ψ² and ψ′ are pooled with those of all rows, most from this leverage on. In simulations, less
# pooling made intervals too wide on 25 points, and more made them too narrow for uneven noise on 100.
_HIGH_LEVERAGE = 0.1
_MOST_POOLED = 0.85

LEAST_CURVATURE = 0.2
"""ψ′ is negative for outliers, and by chance the bread can be all but singular. So it is kept above this
share of the reweighted normal matrix, which it usually comes near."""


class RowWeights(NamedTuple):
    """The w of Jᵀdiag(w)J for the meat (ψ²), the bread (ψ′) and the reweighted normal matrix (ρ′)."""

    meat: Array
    bread: Array
    reweighted: Array


def row_weights(loss: Loss, r: Array, leverages: Array, rank: int) -> RowWeights:
    """Return them with corrections that matter only for few residuals or for rows of high leverage."""
    rows = len(r)
    weights = loss.weights(r)
    curvatures = loss.curvatures(r)
    squared_influences = (weights * r) ** 2

    # A fit follows a row of high leverage so closely that its own residual says little about its noise.
    pooled_share = np.minimum((leverages / _HIGH_LEVERAGE) ** 2, _MOST_POOLED)
    pooled_meat = squared_influences.sum() / (rows - rank)
    own_meat = squared_influences / np.maximum(1 - leverages, 1 - _MOST_POOLED)

    # Huber's correction for the scatter of ψ′.
    mean_curvature = max(curvatures.mean(), LEAST_CURVATURE * weights.mean())
    correction = 1 + rank / rows * curvatures.var() / mean_curvature**2
    return RowWeights(
        meat=correction**2 * (pooled_share * pooled_meat + (1 - pooled_share) * own_meat),
        bread=pooled_share * curvatures.mean() + (1 - pooled_share) * curvatures,
        reweighted=pooled_share * weights.mean() + (1 - pooled_share) * weights,
    )


def suits_the_noise(loss: Loss, r: Array, rank: int) -> bool:
    """Return whether the loss's scale is large enough for the sandwich to hold."""
    return loss.scale >= _LEAST_SCALES[loss.name] * noise_level(r, rank)


def reference_fit(fitted: Callable[[Array, Array], Array], r: Array, rank: int) -> tuple[Array, Loss]:
    """Return the residual of the linearised fit under a loss whose scale suits the noise, and that loss.

    ``fitted(r, weights)`` is the part of r that weighted least squares on J's free columns explains.
    """
    for _ in range(_REFERENCE_ITERATIONS):
        noise = max(noise_level(r, rank), 1e-12 * abs(r).max())
        loss = Loss("cauchy", _REFERENCE_SCALE * noise)
        change = fitted(r, loss.weights(r))
        r = r - change
        if np.linalg.norm(change) < 0.01 * noise:
            break
    return r, loss


def allowance(degrees_of_freedom: int) -> float:
    """Return the factor for the reference fit's errors. Its scale is estimated, as Student's t allows for."""
    return max(scipy.special.stdtrit(degrees_of_freedom, 0.975) / _NORMAL_95, _LEAST_ALLOWANCE)


def widening(distances: Array, deviations: Array) -> Array:
    """Return the w for which ±1.96·√(deviation² + w²) holds 95% of the errors N(distance, deviation²)."""
    # The square of such an error, in deviations, is a noncentral χ². Far out, only one of its tails counts.
    shifts = abs(distances) / or_one(deviations)
    near = np.minimum(shifts, 5)
    half_widths = deviations * (np.sqrt(scipy.special.chndtrix(0.95, 1, near**2)) + shifts - near)
    added_variances = (half_widths / _NORMAL_95) ** 2 - deviations**2
    return np.sign(distances) * np.sqrt(np.maximum(added_variances, 0))


def noise_level(r: Array, rank: int) -> float:
    """Return the deviation of the noise without outliers. A fit can make ``rank`` residuals zero."""
    return float(np.median(np.sort(abs(r))[rank:])) / _NORMAL_MEDIAN
