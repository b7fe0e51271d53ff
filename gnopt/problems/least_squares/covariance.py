"""The covariance of fitted parameters.

With the SVD J = UΣVᵀ, the coordinates ΣVᵀx have orthonormal columns U. A covariance C is found in those,
and then carried back to x. For least squares, C = s²I. For a robust loss with influence function ψ, it is
Huber's sandwich B⁻¹MB⁻¹, with the bread B = Uᵀdiag(ψ′)U and the meat M = Uᵀdiag(ψ²)U.

``sandwich`` has the weights of the rows, and what is done if ``f_scale`` is far below the noise.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.errors import BudgetError
from gnopt.matrices.explicit_jacobians import DenseJacobian, as_jacobian
from gnopt.problems.least_squares.normal_inverse import normal_inverse, set_infinite, with_few_rows
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.sandwich import (
    LEAST_CURVATURE,
    allowance,
    reference_fit,
    row_weights,
    suits_the_noise,
    widening,
)
from gnopt.problems.least_squares.scales import or_one

MOST_PARAMETERS = 20_000
"""The covariance of this many takes 3.2 GB, and an SVD of hours."""

# J, its scaled copy, the singular vectors, LAPACK's workspace and the result.
_COPIES = 6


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


def _robust_covariance(estimate: Estimate, J: Array, U: Array, to_parameters: Array) -> Array:
    rows, rank = U.shape
    if suits_the_noise(estimate.loss, estimate.r, rank):
        return to_parameters @ _sandwich(U, estimate.r, estimate.loss) @ to_parameters.T

    movable = U if estimate.free.all() else scipy.linalg.orth(J[:, estimate.free])

    def fitted(r: Array, weights: Array) -> Array:
        return movable @ np.linalg.lstsq(_gram(movable, weights), movable.T @ (weights * r))[0]

    reference_r, reference_loss = reference_fit(fitted, estimate.r, movable.shape[1])
    covariance = to_parameters @ _sandwich(U, reference_r, reference_loss) @ to_parameters.T
    covariance *= allowance(rows - rank) ** 2
    distances = to_parameters @ (U.T @ (estimate.r - reference_r))
    added = widening(distances, np.sqrt(covariance.diagonal()))
    return covariance + np.outer(added, added)


def _sandwich(U: Array, r: Array, loss: Loss) -> Array:
    """Return B⁻¹MB⁻¹."""
    rank = U.shape[1]
    weights = row_weights(loss, r, (U * U).sum(axis=1), rank)
    reweighted = _gram(U, weights.reweighted) + 1e-14 * np.eye(rank)
    ratios, vectors = scipy.linalg.eigh(_gram(U, weights.bread), reweighted)
    inverse_bread = (vectors / np.maximum(ratios, LEAST_CURVATURE)) @ vectors.T
    return inverse_bread @ _gram(U, weights.meat) @ inverse_bread


def _gram(U: Array, weights: Array) -> Array:
    return U.T @ (weights[:, None] * U)
