"""Standard errors from solves with a large Jacobian, one parameter at a time.

Parameter j of a linear fit is yᵀb, for its *sensitivity* y = J(JᵀJ)⁻¹eⱼ. So its variance is s²‖y‖². Under a
robust loss, y = JB⁻¹eⱼ for the bread B, and the variance is Σ meatᵢ·yᵢ², as in ``covariance``.

That B is a function of a matrix, since its eigenvalues are kept away from zero. With A = √ρ′·J, the
projector P on its range, and T = P·diag(ψ′/ρ′)·P, it gives √ρ′·y = f(T)·A(AᵀA)⁻¹eⱼ, for
f(t) = 1/max(t, least). Lanczos's method computes this from a few products with T. The rows' leverages, which
the sandwich's corrections need, are estimated from random vectors.
"""

from functools import cached_property

import numpy as np
import scipy.linalg
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import ExplicitJacobian, SparseJacobian
from gnopt.optimize.sparse.system import SparseSolver, canonical
from gnopt.problems.least_squares.covariance import Estimate
from gnopt.problems.least_squares.large_inverse import LargeInverse
from gnopt.problems.least_squares.robust import Loss
from gnopt.problems.least_squares.sandwich import (
    LEAST_CURVATURE,
    allowance,
    reference_fit,
    row_weights,
    suits_the_noise,
    widening,
)

# Each leverage is then right to about an eighth of itself, which averages out over the rows.
_LEVERAGE_PROBES = 128
# T's eigenvalues lie in a short interval, so Lanczos's method settles to this share well within these steps.
_SETTLED = 1e-3
_MOST_LANCZOS_STEPS = 40
# A loss may give a row no weight at all, and one cannot divide by that.
_LEAST_WEIGHT = 1e-14


class LargeErrors:
    """``J`` is the estimate's Jacobian, in the form in which it is quickest to solve with."""

    def __init__(self, estimate: Estimate, J: ExplicitJacobian) -> None:
        self._estimate = estimate
        self._solver = None
        if isinstance(J, SparseJacobian):
            J = SparseJacobian(canonical(J.values))
            self._solver = SparseSolver(J.values)
        self._J = J
        self._inverse = LargeInverse(J, estimate.varies, estimate.rounding, self._solver)
        self.null_space = self._inverse.null_space

    def of(self, indices: Array) -> Array:
        """Return the errors of the parameters at these flat indices."""
        estimate = self._estimate
        degrees_of_freedom = len(estimate.r) - self.null_space.rank
        errors = np.where(estimate.varies[indices], np.inf, 0)
        # With as many residuals as the rank, none is left to show the noise.
        is_finite = estimate.varies[indices] & ~self.null_space.is_open[indices] & (degrees_of_freedom > 0)
        if not is_finite.any():
            return errors

        determined = indices[is_finite]
        if estimate.loss.name == "linear":
            deviation = norm(estimate.r) / degrees_of_freedom**0.5
            errors[is_finite] = [deviation * norm(self._inverse.sensitivity(j)) for j in determined]
        elif suits_the_noise(estimate.loss, estimate.r, self.null_space.rank):
            errors[is_finite] = self._sandwich_errors(determined, estimate.r, estimate.loss)
        else:
            reference_r, reference_loss = self._reference
            distances = self._inverse.fit(estimate.r - reference_r)[determined]
            deviations = self._sandwich_errors(determined, reference_r, reference_loss)
            deviations *= allowance(degrees_of_freedom)
            errors[is_finite] = np.hypot(deviations, widening(distances, deviations))
        return errors

    def _sandwich_errors(self, indices: Array, r: Array, loss: Loss) -> Array:
        weights = row_weights(loss, r, self._leverages, self.null_space.rank)
        reweighted = np.maximum(weights.reweighted, _LEAST_WEIGHT)
        inverse = self._weighted_inverse(reweighted, self._estimate.varies)
        ratios = weights.bread / reweighted
        root_meat = np.sqrt(weights.meat / reweighted)
        return np.array([norm(root_meat * _through_bread(inverse, ratios, j)) for j in indices])

    @cached_property
    def _leverages(self) -> Array:
        """The diagonal of the projector on J's range. It is the mean square of a projected random vector."""
        rng = np.random.default_rng(0)
        inside = np.zeros(self._J.shape[0])
        outside = np.zeros(self._J.shape[0])
        for _ in range(_LEVERAGE_PROBES):
            z = rng.choice([-1.0, 1.0], len(inside))
            projected = self._inverse.projected(z)
            inside += projected**2
            outside += (z - projected) ** 2
        return inside / (inside + outside)

    @cached_property
    def _reference(self) -> tuple[Array, Loss]:
        estimate = self._estimate

        def fitted(r: Array, weights: Array) -> Array:
            return self._J.apply(self._weighted_inverse(weights, estimate.free).fit(np.sqrt(weights) * r))

        held = int((estimate.varies & ~estimate.free).sum())
        return reference_fit(fitted, estimate.r, max(self.null_space.rank - held, 0))

    def _weighted_inverse(self, weights: Array, columns: Array) -> LargeInverse:
        A = self._J.scaled_rows(np.sqrt(weights))
        return LargeInverse(A, columns, self._estimate.rounding, self._solver)


def _through_bread(inverse: LargeInverse, ratios: Array, j: int) -> Array:
    """Return f(T)·A(AᵀA)⁻¹eⱼ, where T holds these ratios ψ′/ρ′."""
    start = inverse.sensitivity(j)
    basis = start[None] / norm(start)
    result = np.zeros(len(start))
    for _ in range(_MOST_LANCZOS_STEPS):
        values, vectors = scipy.linalg.eigh(basis * ratios @ basis.T)
        previous = result
        result = vectors @ (vectors[0] / np.maximum(values, LEAST_CURVATURE)) @ basis
        if norm(result - previous) <= _SETTLED * norm(result):
            break
        following = inverse.projected(ratios * basis[-1])
        following -= basis @ following @ basis
        if norm(following) <= _SETTLED**2:
            break
        basis = np.vstack([basis, following / norm(following)])
    return norm(start) * result
