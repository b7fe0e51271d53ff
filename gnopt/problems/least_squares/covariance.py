"""The covariance of fitted parameters.

With the SVD J = UΣVᵀ, the coordinates ΣVᵀx have orthonormal columns U. A covariance C is found in those,
and then carried back to x. For least squares, C = s²I. For a robust loss with influence function ψ, it is
Huber's sandwich B⁻¹MB⁻¹, with the bread B = Uᵀdiag(ψ′)U and the meat M = Uᵀdiag(ψ²)U.

The sandwich needs many residuals within ``f_scale``. With a scale far below the noise there are hardly any,
besides those that the fit passes through, and a loss that levels off has a local minimum at every turn. The
error is then taken in two nearly independent parts: the known distance to a fit at a suitable scale, and the
error of that fit, for which the sandwich holds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.errors import BudgetError
from gnopt.matrices.explicit_jacobians import DenseJacobian, as_jacobian
from gnopt.problems.least_squares.normal_inverse import normal_inverse, set_infinite, with_few_rows
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.scales import or_one

MOST_PARAMETERS = 20_000
"""The covariance of this many takes 3.2 GB, and an SVD of hours."""

# J, its scaled copy, the singular vectors, LAPACK's workspace and the result.
_COPIES = 6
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
# The bread is kept above this share of the reweighted normal matrix, which it usually comes near.
_LEAST_CURVATURE = 0.2


class Statistics(NamedTuple):
    rank: int
    covariance: Array


class Estimate(NamedTuple):
    """What the statistics of a fit are made from. ``rounding`` is the relative error of J.

    ``J`` is in the form that users get: an array, a sparse array or a ``LinearOperator``.
    ``varies`` marks the parameters that equal bounds do not fix, and ``free`` those that no bound holds.
    """

    r: Array
    J: Any
    loss: Loss
    rounding: float
    varies: Array
    free: Array


def statistics(estimate: Estimate) -> Statistics:
    """Return the rank of J, and a covariance that is infinite for parameters that the data leave open."""
    rows, count = estimate.J.shape
    job = f"the covariance of {count:,} parameters"
    require_memory(_COPIES * 8 * count * max(rows, count), job)
    if count > MOST_PARAMETERS:
        raise BudgetError(f"{job} is past the limit of {MOST_PARAMETERS:,} parameters")

    J = as_jacobian(estimate.J).to_dense()
    is_robust = estimate.loss.name != "linear"
    # Only the sandwich needs a row of U for each residual.
    inverse = normal_inverse(J if is_robust else with_few_rows(J), estimate.rounding, estimate.varies)
    rank = inverse.rank
    if is_robust and rank not in (0, rows):
        normalized = J / or_one(DenseJacobian(J).column_norms())
        covariance = _robust_covariance(estimate, normalized, inverse.left, inverse.factor)
    else:
        variance = estimate.r @ estimate.r / max(rows - rank, 1)
        covariance = variance * inverse.factor @ inverse.factor.T

    # With as many residuals as the rank, none is left to show the noise.
    set_infinite(covariance, estimate.varies if rows == rank else inverse.is_open)
    return Statistics(rank, covariance)


def standard_errors_of(estimate: Estimate, indices: Array, whole: Callable[[], Statistics]) -> Array:
    """Return the errors of the parameters at these flat indices, which are distinct and in order.

    ``whole`` gives the fit's statistics, which it computes only once.
    """
    return np.sqrt(whole().covariance.diagonal()[indices])


def _robust_covariance(estimate: Estimate, J: Array, U: Array, to_parameters: Array) -> Array:
    loss = estimate.loss
    if loss.scale >= _LEAST_SCALES[loss.name] * _noise_level(estimate.r, U.shape[1]):
        return to_parameters @ _sandwich(U, estimate.r, loss) @ to_parameters.T

    movable = U if estimate.free.all() else scipy.linalg.orth(J[:, estimate.free])
    reference_r, reference_loss = _reference_fit(movable, estimate.r)
    covariance = to_parameters @ _sandwich(U, reference_r, reference_loss) @ to_parameters.T
    # That fit's scale is itself estimated, which Student's t allows for.
    student = scipy.special.stdtrit(len(U) - U.shape[1], 0.975) / _NORMAL_95
    covariance *= max(student, _LEAST_ALLOWANCE) ** 2
    distances = to_parameters @ (U.T @ (estimate.r - reference_r))
    widening = _widening(distances, np.sqrt(covariance.diagonal()))
    return covariance + np.outer(widening, widening)


def _sandwich(U: Array, r: Array, loss: Loss) -> Array:
    """Return B⁻¹MB⁻¹, with corrections that matter only for few residuals or for rows of high leverage."""
    rows, rank = U.shape
    weights = loss.weights(r)
    curvatures = loss.curvatures(r)
    squared_influences = (weights * r) ** 2
    leverages = (U * U).sum(axis=1)

    # A fit follows a row of high leverage so closely that its own residual says little about its noise.
    pooled_share = np.minimum((leverages / _HIGH_LEVERAGE) ** 2, _MOST_POOLED)
    pooled_meat = squared_influences.sum() / (rows - rank)
    own_meat = squared_influences / np.maximum(1 - leverages, 1 - _MOST_POOLED)
    meat = _gram(U, pooled_share * pooled_meat + (1 - pooled_share) * own_meat)
    bread = _gram(U, pooled_share * curvatures.mean() + (1 - pooled_share) * curvatures)

    # ψ′ is negative for outliers, and by chance the bread can be all but singular.
    reweighted = _gram(U, pooled_share * weights.mean() + (1 - pooled_share) * weights)
    ratios, vectors = scipy.linalg.eigh(bread, reweighted + 1e-14 * np.eye(rank))
    ratios = np.maximum(ratios, _LEAST_CURVATURE)
    inverse_bread = (vectors / ratios) @ vectors.T

    # Huber's correction for the scatter of ψ′.
    mean_curvature = max(curvatures.mean(), _LEAST_CURVATURE * weights.mean())
    correction = 1 + rank / rows * curvatures.var() / mean_curvature**2
    return correction**2 * inverse_bread @ meat @ inverse_bread


def _reference_fit(U: Array, r: Array) -> tuple[Array, Loss]:
    """Return the residual of the linearised fit under a loss whose scale suits the noise, and that loss."""
    for _ in range(_REFERENCE_ITERATIONS):
        noise = max(_noise_level(r, U.shape[1]), 1e-12 * abs(r).max())
        loss = Loss("cauchy", _REFERENCE_SCALE * noise)
        weights = loss.weights(r)
        step = np.linalg.lstsq(_gram(U, weights), U.T @ (weights * r))[0]
        r = r - U @ step
        if np.linalg.norm(step) < 0.01 * noise:
            break
    return r, loss


def _widening(distances: Array, deviations: Array) -> Array:
    """Return the w for which ±1.96·√(deviation² + w²) holds 95% of the errors N(distance, deviation²)."""
    # The square of such an error, in deviations, is a noncentral χ². Far out, only one of its tails counts.
    shifts = abs(distances) / or_one(deviations)
    near = np.minimum(shifts, 5)
    half_widths = deviations * (np.sqrt(scipy.special.chndtrix(0.95, 1, near**2)) + shifts - near)
    added_variances = (half_widths / _NORMAL_95) ** 2 - deviations**2
    return np.sign(distances) * np.sqrt(np.maximum(added_variances, 0))


def _noise_level(r: Array, rank: int) -> float:
    """Return the deviation of the noise without outliers. A fit can make ``rank`` residuals zero."""
    return float(np.median(np.sort(abs(r))[rank:])) / _NORMAL_MEDIAN


def _gram(U: Array, row_weights: Array) -> Array:
    return U.T @ (row_weights[:, None] * U)
