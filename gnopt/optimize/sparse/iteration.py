"""Preconditioned conjugate gradients for the v that minimises ‖b + Av‖² + Σ shiftⱼ·vⱼ² − 2·pullᵀv.

The residual b + Av is what is updated, and AᵀA is never formed. So the result is as accurate as A's own
condition allows, even if the preconditioner is a factor of AᵀA that has lost its small eigenvalues.

Björck, Elfving and Strakoš, "Stability of conjugate gradient and Lanczos methods for linear least squares
problems", 1998. Nash and Sofer, "Assessing a search direction within a truncated-Newton method", 1990.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import ExplicitJacobian
from gnopt.optimize.sparse.vectors import dot, length

_ROUNDING = 4 * np.finfo(float).eps
"""The error of a product with A's transpose, for columns and a vector of norm 1."""


class Task(NamedTuple):
    """A step has no ``pull``. With no b, the solution is (AᵀA + shifts)⁻¹·pull.

    ``tolerance`` is the share of the objective's decrease that may be left. ``error`` is the relative error
    of A's entries, where that is above rounding.
    """

    b: Array
    pull: Array
    shifts: Array
    tolerance: float
    error: float = 0.0


class ConjugateGradients:
    """``v`` is the solution after ``count`` iterations. ``norms`` are those of A's columns.

    If the preconditioner ``is_close`` to the inverse, the decrease that it foretells is believed. Otherwise
    the gains must also have died down.
    """

    def __init__(
        self,
        A: ExplicitJacobian,
        norms: Array,
        task: Task,
        precondition: Callable[[Array], Array],
        is_close: bool,
    ) -> None:
        self.v = np.zeros(len(norms))
        self.count = 0
        self._A = A
        self._norms = norms
        self._task = task
        self._precondition = precondition
        self._is_close = is_close
        self._residual = task.b.copy()
        self._least_residual = _ROUNDING * length(task.b)
        self._decrease = 0.0
        self._direction, self._energy = self._preconditioned_descent()

    def converges_by(self, most_iterations: float) -> bool:
        """Iterate until the solution is good enough, or ``count`` reaches this. Return whether it is."""
        while self.count < most_iterations:
            if self._advance():
                return True
        return False

    def _advance(self) -> bool:
        """Take one step, and return whether that is the last."""
        direction = self._direction
        change = self._A.apply(direction)
        shifted = self._task.shifts * direction
        slope = dot(self._task.pull, direction) - dot(self._residual, change) - dot(self.v, shifted)
        # Rounding leaves a slope even in A's null space, where a step would be without bound.
        residual_norm = length(self._residual)
        slope_rounding = max(_ROUNDING, self._task.error) * residual_norm * length(self._norms * direction)
        if not slope > slope_rounding or residual_norm < self._least_residual:
            return True

        step_size = slope / (dot(change, change) + dot(direction, shifted))
        self.v += step_size * direction
        self._residual += step_size * change
        gain = step_size * slope
        self._decrease += gain
        self.count += 1

        descent, energy = self._preconditioned_descent()
        self._direction = descent + energy / self._energy * direction
        self._energy = energy
        allowed = self._task.tolerance * self._decrease
        # Nash and Sofer's rule: as many iterations again, at this gain, would add little.
        return bool(energy <= allowed and (self._is_close or self.count * gain <= allowed))

    def _preconditioned_descent(self) -> tuple[Array, float]:
        """Return −M⁻¹g for the gradient g, and gᵀM⁻¹g, which is the decrease that is left if M is exact."""
        gradient = self._A.apply_transpose(self._residual) + self._task.shifts * self.v - self._task.pull
        descent = -self._precondition(gradient)
        return descent, -dot(gradient, descent)
