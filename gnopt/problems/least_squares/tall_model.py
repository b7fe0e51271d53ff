"""The model for a Jacobian with few columns, as a curve fit has.

One pass over J gives A = QR and c = Qᵀb. Since ‖b + Av‖² = ‖c + Rv‖² + a constant, all else is done on the
small triangle R, at a cost that is free of the number of rows. Neither Q nor the weighted A is ever formed.
A step takes only a further QR, of R under the damping. The SVD is left for an R that is nearly singular, and
for steps that a bound holds.

Near a minimum, Gauss-Newton gains a fixed number of digits a step: one or two on noisy data, and half a digit
under a robust loss. So the last steps add a secant estimate of the rest of the Hessian, which is dropped
whenever a step is rejected or steepens the slope.
"""

import math
from collections.abc import Callable

import numpy as np

from gnopt.backend import Array, batches
from gnopt.kernels.fitting import is_modest, scaled_norm
from gnopt.kernels.secant import secant_step, updated_secant
from gnopt.kernels.tall import conditioning, damped_step, predicted_decrease, reduce_excess, reduce_rows
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian
from gnopt.optimize.problem import Step
from gnopt.problems.least_squares.dense_model import DenseModel
from gnopt.problems.least_squares.model import FAINT, Measures, ResidualModel
from gnopt.threads import threaded_map

# With more columns, LAPACK's blocked SVD of A is as quick as the kernel's unblocked QR.
_MOST_COLUMNS = 100
# Runs of this many rows are reduced apart, which shares them among threads and keeps long sums accurate.
_RUN_ROWS = 1 << 14
# A singular value is clearly more than the error of J if it is this many times as large.
_RANK_MARGIN = 1e3
# Secants are taken from this slope on. Sooner, they would measure the part of r that is about to go.
_SECANT_SLOPE = 0.1
# They end where the gradient is within this many times its rounding.
_SECANT_MARGIN = 1e3
# The first step is tried with this damping, and if that fails with the usual one. From a fair start,
# this saves an iteration in one curve fit out of three.
_BOLD_DAMPING = 1e-5
# A smaller bend than this changes a step by less than the Gauss-Newton model itself errs.
_LEAST_BEND = 0.02
# A bend is foreseen only for a step of at most this share of the one on which it was measured, and below this
# slope. At higher slopes, in the long valleys of NIST's problems, that took up to ten times the iterations.
_SHORTER = 0.5
_NEAR_SLOPE = 0.3
# After a step that bent by less than the first, the damping falls by the second. Deep cuts after less
# straight steps, or after a rejection, saved nothing on curve fits and cost iterations on NIST's problems.
_STRAIGHT = 1e-6
_STRAIGHT_CUT = 1e-6
# The usual bound on a bend keeps parameters from running off. Raising it to this for a modest step from a
# well-conditioned point saves about an iteration in seven.
_LARGEST_MODEST_BEND = 1.2
# A modest step changes no parameter by more than this share.
_MODEST_SHARE = 0.5
# The bound is raised only at so many points. Raising it at all of them made fits from far starts less sure.
_FIRST_POINTS = 4
# The kernels take an empty array for weights that are all 1.
_NO_WEIGHTS = np.empty(0)


def is_tall(J: ExplicitJacobian) -> bool:
    """Return whether J is an array with few columns, and at least as many rows."""
    rows, count = J.shape
    return isinstance(J, DenseJacobian) and count <= min(rows, _MOST_COLUMNS)


class TallJacobian:
    """A = diag(weights)·J at x. The array ``reduced`` is (n + 2) × (n + 1), with the rows:

    - [R | Qᵀb], which are n;
    - the squared norms of the columns of [A | b];
    - the inner products of those columns with b, which start with the gradient.

    Without a robust loss, ``weights`` is the number 1.
    """

    def __init__(self, J: Array, weights: Array | float, r: Array, x: Array, rounding: float) -> None:
        self.shape = J.shape
        self._J = J
        self._weights = _NO_WEIGHTS
        b = r
        if not isinstance(weights, float):
            self._weights = weights
            b = weights * r
        self._x = x
        self._rounding = rounding

        reduced, squared_errors, squared_products = self._reduced(b)
        count = len(x)
        self.reduced = reduced
        self._norms = np.sqrt(reduced[count, :count])
        size = math.sqrt(reduced[count, count])
        gradient = reduced[count + 1, :count]
        self.measures = Measures(gradient, size, math.sqrt(squared_errors), math.sqrt(squared_products))

    def release(self) -> None:
        """Let go of the long arrays. Only ``reduced`` and the measures can be used from then on."""
        del self._J, self._weights

    def column_norms(self) -> Array:
        return self._norms

    def apply(self, vector: Array) -> Array:
        """Return A·vector."""
        product = self._J.dot(vector)
        if self._weights is not _NO_WEIGHTS:
            product *= self._weights
        return product

    def reduced_with(self, vector: Array) -> Array:
        """Return ``reduced`` for another b. Q is found anew, since keeping it takes as much room as J."""
        return self._reduced(vector)[0]

    def reduced_excess(self, r: Array, nearby: Array, probe: Array) -> tuple[Array, float]:
        """Return ``reduced`` for b = weights∘(nearby − r) − A·probe, and ‖b‖. R must be well conditioned."""
        return reduce_excess(self._J, self._weights, self.reduced, r, nearby, probe)

    def _reduced(self, b: Array) -> tuple[Array, float, float]:
        rows, count = self.shape
        arguments = (self._J, self._weights, b, self._x, self._rounding)
        if rows <= _RUN_ROWS:
            return reduce_rows(*arguments, 0, rows)

        # The runs' triangles are stacked and reduced once more. Their last two rows are sums, and just add.
        runs = list(batches(rows, _RUN_ROWS))
        parts = threaded_map(lambda run: reduce_rows(*arguments, run.start, run.stop), runs)
        arrays, squared_errors, squared_products = zip(*parts, strict=True)
        stacked = np.vstack([array[:count] for array in arrays])
        triangles = np.asfortranarray(stacked[:, :count])
        merged = reduce_rows(triangles, _NO_WEIGHTS, stacked[:, count].copy(), self._x, 0.0, 0, len(stacked))
        reduced = np.sum(arrays, axis=0)
        reduced[:count] = merged[0][:count]
        return reduced, sum(squared_errors), sum(squared_products)


class TallModel(DenseModel):
    """Its ``A`` is a ``TallJacobian``. ``_secant`` is the estimate of Σ rᵢ∇²rᵢ, while there is one."""

    _secant: Array | None = None

    def step(self, damping: float) -> Step:
        if self._steps:  # A step was rejected.
            self._secant = None
        if self._secant is not None:
            velocity, predicted = secant_step(self.A.reduced, self._secant, self._scales, damping)
            if predicted > 0 and self._stays_within_bounds(velocity):
                self._steps += 1
                return Step(velocity, predicted)
            self._secant = None
        return super().step(damping)

    def bent(self, velocity: Array, damping: float) -> Array | None:
        if self._steps == 1 and self._is_surely_straight(velocity):
            return velocity
        return super().bent(velocity, damping)

    def least_damping_factor(self, was_rejected: bool) -> float:
        """Where the residual is linear, as for a polynomial, damping only delays the answer."""
        is_measured_here = self.bend is not self.trail.bend
        if is_measured_here and self.bend.sharpness < _STRAIGHT and not was_rejected and self._has_full_rank:
            return _STRAIGHT_CUT
        return super().least_damping_factor(was_rejected)

    def release(self) -> bool:
        if len(self.b) <= _RUN_ROWS:
            return False
        self.A.release()
        self.point = self.point._replace(J=None, weights=None)  # type: ignore[arg-type]
        del self.b
        return True

    @property
    def first_damping(self) -> float:
        return _BOLD_DAMPING

    def least_retry_damping(self, velocity: Array) -> float:
        return super().first_damping if self.trail.points == 1 else 0.0

    @property
    def factor(self) -> Array:
        count = len(self.x)
        return self.A.reduced[:count, :count]

    def projected(self, vector: Array) -> Array:
        count = len(self.x)
        return self._reduced_with(vector)[:count, count]

    @property
    def is_regular(self) -> bool:
        if not self._is_well_conditioned:
            return False
        return bool(conditioning(self.A.reduced, self.trail.peak_norms)[0] > self._least_clear_value)

    @property
    def _has_full_rank(self) -> bool:
        """Otherwise only the damping keeps steps out of the directions that are mere rounding."""
        if self._is_well_conditioned:
            return True
        system = self._system(self.free)
        return self.rank(system) == len(system.values)

    def _measures(self) -> Measures:
        return self.A.measures

    def _examine(self) -> None:
        least_value, reducible = conditioning(self.A.reduced, self._scales)
        self._least_clear_value = max(FAINT, _RANK_MARGIN * self.problem.jacobians.rounding)
        is_held = self.free is not self.problem.residual.everywhere
        self._is_well_conditioned = least_value > self._least_clear_value and not is_held
        if self._is_well_conditioned:
            self._note_rank(len(self.x))
            self.slope = reducible / (self.size or 1)
            self._learn_from(self.problem.latest)
        else:
            super()._examine()

    def _learn_from(self, old: ResidualModel | None) -> None:
        """Update the secant estimate with the step that led here, if the fit is closing in on a minimum."""
        if not isinstance(old, TallModel) or not self.slope < old.slope < _SECANT_SLOPE or self.roughness:
            return
        self._secant = old._secant
        gradient_rounding = self.problem.jacobians.rounding * self.size + self.residual_rounding
        if old.slope * old.size > _SECANT_MARGIN * gradient_rounding:
            if self._secant is None:
                self._secant = np.zeros((len(self.x), len(self.x)))
            self._secant = updated_secant(self._secant, old.A.reduced, self.A.reduced, old.x, self.x)

    def _is_surely_straight(self, velocity: Array) -> bool:
        """Return whether a step is so short that its bend, which is in proportion, is not worth measuring."""
        if self.slope > _NEAR_SLOPE or not self.bend.length:
            return False
        share = scaled_norm(self._scales, velocity) / self.bend.length
        return share <= _SHORTER and share * self.bend.sharpness <= _LEAST_BEND

    def _may_bend_further(self, velocity: Array) -> bool:
        if self.trail.points > _FIRST_POINTS or not self._is_well_conditioned:
            return False
        return self.bend.sharpness <= _LARGEST_MODEST_BEND and is_modest(velocity, self.x, _MODEST_SHARE)

    def _stays_within_bounds(self, velocity: Array) -> bool:
        residual = self.problem.residual
        return not residual.is_bounded or bool((self.moved(velocity) == self.x + velocity).all())

    def _against(self, residual: Array, damping: float, free: Array) -> Array:
        if self._is_well_conditioned and free is self.free:
            return damped_step(self._reduced_with(residual), self._scales, damping)
        return super()._against(residual, damping, free)

    def _excess(self, nearby: Array, probe: Array, damping: float) -> tuple[float, Callable[[], Array]]:
        if not self._is_well_conditioned or self._moving is not self.free:
            return super()._excess(nearby, probe, damping)
        reduced, excess = self.A.reduced_excess(self.point.r, nearby, probe)
        return excess, lambda: damped_step(reduced, self._scales, damping)

    def _predicted_decrease(self, velocity: Array) -> float:
        return predicted_decrease(self.A.reduced, velocity)

    def _reduced_with(self, vector: Array) -> Array:
        return self.A.reduced if vector is self.b else self.A.reduced_with(vector)
