"""The model for a Jacobian with few columns, as a curve fit has.

One pass over J gives A = QR and c = Qᵀb. Since ‖b + Av‖² = ‖c + Rv‖² + a constant, all else is done on the
small triangle R, at a cost that is free of the number of rows. Neither Q nor the weighted A is ever formed.
"""

import math
from functools import cached_property

import numpy as np

from gnopt.backend import Array, batches
from gnopt.kernels.tall import reduce_rows
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian
from gnopt.problems.least_squares.dense_model import DenseModel
from gnopt.problems.least_squares.model import FAINT, Measures
from gnopt.problems.least_squares.scales import or_one
from gnopt.threads import threaded_map

# With more columns, LAPACK's blocked SVD of A is as quick as the kernel's two unblocked QRs for a bent step.
_MOST_COLUMNS = 100
# Runs of this many rows are reduced apart, which shares them among threads and keeps long sums accurate.
_RUN_ROWS = 1 << 14
# A singular value is clearly more than the error of J if it is this many times as large.
_RANK_MARGIN = 1e3
_NO_WEIGHTS = np.empty(0)


def is_tall(J: ExplicitJacobian) -> bool:
    """Return whether J is an array with few columns, and at least as many rows."""
    rows, count = J.shape
    return isinstance(J, DenseJacobian) and count <= min(rows, _MOST_COLUMNS)


class TallJacobian:
    """A = diag(weights)·J at x, with its ``triangle`` R and Qᵀb as ``projected_b``.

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
        self.triangle = reduced[:count, :count]
        self.projected_b = reduced[:count, count]
        self._norms = np.sqrt(reduced[count, :count])
        size = math.sqrt(reduced[count, count])
        gradient = reduced[count + 1, :count]
        self.measures = Measures(gradient, size, math.sqrt(squared_errors), math.sqrt(squared_products))

    def column_norms(self) -> Array:
        return self._norms

    def apply(self, vector: Array) -> Array:
        """Return A·vector."""
        product = self._J.dot(vector)
        if self._weights is not _NO_WEIGHTS:
            product *= self._weights
        return product

    def projected(self, vector: Array) -> Array:
        """Return Qᵀ·vector. The reflections are made again, since keeping them would take J's memory."""
        count = self.shape[1]
        return self._reduced(vector)[0][:count, count]

    def _reduced(self, b: Array) -> tuple[Array, float, float]:
        rows, count = self.shape
        arguments = (self._J, self._weights, b, self._x, self._rounding)
        if rows <= _RUN_ROWS:
            return reduce_rows(*arguments, 0, rows)

        runs = list(batches(rows, _RUN_ROWS))
        parts = threaded_map(lambda run: reduce_rows(*arguments, run.start, run.stop), runs)
        reduced, squared_errors, squared_products = (sum(sums) for sums in zip(*parts, strict=True))
        stacked = np.vstack([part[0][:count] for part in parts])
        triangles = np.asfortranarray(stacked[:, :count])
        merged = reduce_rows(triangles, _NO_WEIGHTS, stacked[:, count].copy(), self._x, 0.0, 0, len(stacked))
        reduced[:count] = merged[0][:count]
        return reduced, squared_errors, squared_products


class TallModel(DenseModel):
    """Its ``A`` is a ``TallJacobian``."""

    @property
    def factor(self) -> Array:
        return self.A.triangle

    def projected(self, vector: Array) -> Array:
        return self.A.projected_b if vector is self.b else self.A.projected(vector)

    @cached_property
    def is_regular(self) -> bool:
        # Dividing the columns by their peak norms instead shrinks no singular value by more than this factor.
        shrinkage = min((self._scales / or_one(self.trail.peak_norms)).tolist())
        threshold = max(FAINT, _RANK_MARGIN * self.problem.jacobians.rounding)
        return self._system(self.free).count_above(threshold / min(shrinkage, 1)) == len(self.x)

    def _measures(self) -> Measures:
        return self.A.measures

    def _predicted_decrease(self, velocity: Array) -> float:
        change = self.A.triangle.dot(velocity)
        return -float(change.dot(self.A.projected_b) + change.dot(change) / 2)
