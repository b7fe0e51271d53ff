"""A damped Gauss-Newton step from the SVD of a small A."""

import numpy as np
from scipy.linalg.lapack import dgesdd

from gnopt.backend import Array
from gnopt.kernels.fitting import damped_solution

_RANK_MARGIN = 10
"""A singular value counts towards the rank if it is this many times the error of A."""

_ROUNDING = 1e-16
"""A singular value under this share of the largest is rounding."""

_TINY_ENTRIES = 400
"""Up to this size, the checks around NumPy's SVD take a good part of its time."""


class SingularSystem:
    """Through the SVD of a small A, which loses half as many digits as the normal equations do."""

    def __init__(self, A: Array) -> None:
        self.left, self.values, self.right = _svd(A)

    def count_above(self, threshold: float) -> int:
        """Return how many singular values exceed the threshold."""
        count = len(self.values)
        while count and not self.values[count - 1] > threshold:
            count -= 1
        return count

    def rank(self, rounding: float) -> int:
        """Return how many singular values stand out, if A's columns have norm 1 and this relative error."""
        if not len(self.values):
            return 0
        return self.count_above(_RANK_MARGIN * rounding * max(1.0, self.values.item(0)))

    def against(self, residual: Array, damping: float) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖v‖². Directions of mere rounding stay out."""
        return damped_solution(self.values, self.right, residual.dot(self.left), float(damping), _ROUNDING)


def _svd(A: Array) -> tuple[Array, Array, Array]:
    """Return U, σ and Vᵀ. A larger A stays with NumPy, whose threads SciPy's would compete with."""
    if 0 < A.size <= _TINY_ENTRIES:
        left, values, right, has_failed = dgesdd(A, 1, 0)  # With the singular vectors, in their thin form.
        if not has_failed:
            return left, values, right
    return np.linalg.svd(A, full_matrices=False)
