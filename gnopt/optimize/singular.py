"""A damped Gauss-Newton step from the SVD of a small A."""

import numpy as np

from gnopt.backend import Array

_RANK_MARGIN = 10
"""A singular value counts towards the rank if it is this many times the error of A."""

_SVD_ERROR = 7e-16
"""It must also be above the SVD's own rounding, which is at most about this times √(the longer side)."""

_ROUNDING = 1e-16
"""A singular value under this share of the largest is rounding."""


class SingularSystem:
    """Through the SVD of a small A, which loses half as many digits as the normal equations do."""

    def __init__(self, A: Array) -> None:
        self.left, self.values, self.right = np.linalg.svd(A, full_matrices=False)

    def count_above(self, threshold: float) -> int:
        """Return how many singular values exceed the threshold."""
        return int(np.count_nonzero(self.values > threshold))

    def rank(self, rounding: float) -> int:
        """Return how many singular values stand out, if A's columns have norm 1 and this relative error."""
        longer_side = max(len(self.left), self.right.shape[1])
        error = max(_RANK_MARGIN * rounding, _SVD_ERROR * longer_side**0.5)
        return self.count_above(error * self.values.max(initial=1))

    def against(self, residual: Array, damping: float) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖v‖². Directions of mere rounding stay out."""
        is_above_rounding = self.values > _ROUNDING * self.values[:1]
        gains = self.values / (self.values**2 + damping) * is_above_rounding
        return -(gains * (residual @ self.left)) @ self.right
