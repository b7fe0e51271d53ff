"""The ways to find a damped Gauss-Newton step, for one A and several λ.

The v that minimises ‖r + Av‖² + λ‖v‖² solves (AᵀA + λI)v = −Aᵀr. Forming AᵀA squares the condition number, so
a small or a sparse A is factorised itself. Any other is left to conjugate gradients.

Björck, "Numerical Methods for Least Squares Problems", 1996.
Nash and Sofer, "Assessing a search direction within a truncated-Newton method", 1990.
"""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import SuperLU, splu

from gnopt.backend import Array, Sparse
from gnopt.matrices.base import Matrix
from gnopt.optimize.problem import Step
from gnopt.solvers import cg
from gnopt.solvers.approximation import Approximation, Settings, peak
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.methods import as_method

_CHEAP_OPERATIONS = 1e10
"""A sparse factorisation is used if it takes about this many operations or fewer: some seconds."""

_SMALLEST_ROOT = 1e-15
"""The least √λ. A's columns have norms near 1, so a smaller diagonal would be lost in rounding."""

_LOOSEST_RESIDUAL = 1e-3
"""A relative residual ends the iteration only from here down, since it says little of the decrease left."""

_FEWEST_ITERATIONS = 3
"""The gains of fewer iterations show no trend."""

_MOST_ITERATIONS = 250
"""Beyond this many, a new linearisation is worth more than a better solve."""


class SparseSystem:
    """Through a sparse LU of [[√λI, A], [Aᵀ, −√λI]], whose condition number is A's and not its square."""

    def __init__(self, A: Sparse) -> None:
        self._A = A
        self._factor: SuperLU | None = None
        self._factored_damping: float | None = None

    @staticmethod
    def is_cheap(A: Sparse) -> bool:
        """Return whether the LU is cheap in a banded ordering. SuperLU's own ordering seldom does worse."""
        pattern = scipy.sparse.block_array([[None, A], [A.T, None]], format="csr")
        new_position = np.argsort(reverse_cuthill_mckee(pattern, symmetric_mode=True))
        rows, columns = pattern.nonzero()
        bandwidths = np.zeros(len(new_position))
        np.maximum.at(bandwidths, new_position[rows], new_position[rows] - new_position[columns])
        # Eliminating a row takes about the square of its bandwidth.
        return bool(bandwidths @ bandwidths <= _CHEAP_OPERATIONS)

    def against(self, residual: Array, damping: float) -> Array:
        """Return the v that minimises ‖residual + Av‖² + λ‖v‖²."""
        height, width = self._A.shape
        if self._factor is None or damping != self._factored_damping:
            root = max(damping**0.5, _SMALLEST_ROOT)
            upper = [root * scipy.sparse.eye_array(height), self._A]
            lower = [self._A.T, -root * scipy.sparse.eye_array(width)]
            self._factor = splu(scipy.sparse.block_array([upper, lower], format="csc"))
            self._factored_damping = damping
        solution = self._factor.solve(np.concatenate([-residual, np.zeros(width)]))
        return solution[height:]


class KrylovSystem:
    """By conjugate gradients on K, cut short once they add little. An exact preconditioner needs one step.

    ``looseness`` is the share of the model's decrease that may be left; callers lower it near the end.
    The ``preconditioner`` is built for the first step, and refactorised for each other damping.
    """

    def __init__(self, K: Matrix, method: str | Method, settings: Settings, looseness: float) -> None:
        self.K = K.in_float64()
        self.method = as_method(method)
        self.preconditioner: Approximation | None = None
        self._settings = settings
        self._looseness = looseness

    def descend(self, gradient: Array, damping: float) -> Step:
        """Return the step for this gradient. Its prediction is for the model without damping."""
        if self.preconditioner is None:
            self.preconditioner = checked_build(self.method, self.K, damping, self._settings)
        self.preconditioner = self.preconditioner.with_damping(damping)

        M = cg.DampedMatrix(self.K, damping)
        scale = peak(gradient)  # Near a root the gradient is so small that its square could underflow.
        b = -gradient[:, None].astype(np.float64) / scale
        v = self.K.xp.zeros_like(b)
        target = min(_LOOSEST_RESIDUAL, self._looseness) * M.norms(b)

        decrease = 0.0
        for count, step in enumerate(cg.iterate(M, self.preconditioner.precondition, v, b, target), 1):
            gain = float(step.lengths[0] * step.energies[0] / 2)
            decrease += gain
            # Nash and Sofer's rule: stop when as many iterations again, at this gain, would add little.
            adds_little = count >= _FEWEST_ITERATIONS and count * gain <= self._looseness * decrease
            if adds_little or count >= _MOST_ITERATIONS:
                break

        length = M.norms(v)[0]
        undamped_decrease = decrease + damping * length**2 / 2
        return Step(scale * v[:, 0], scale**2 * undamped_decrease)
