"""A damped Gauss-Newton step by conjugate gradients on K = AᵀA, for one A and several λ.

The v that minimises ‖r + Av‖² + λ‖v‖² solves (AᵀA + λI)v = −Aᵀr. That squares the condition number, so a
small A is left to ``singular``, and a sparse one to ``sparse``.

Nash and Sofer, "Assessing a search direction within a truncated-Newton method", 1990.
"""

from collections.abc import Callable

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.base import Matrix
from gnopt.optimize.problem import Step
from gnopt.solvers import cg
from gnopt.solvers.approximation import Approximation, Settings, peak
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.methods import as_method

_LOOSEST_RESIDUAL = 1e-3
"""A relative residual ends the iteration only from here down, since it says little of the decrease left."""

_FEWEST_ITERATIONS = 3
"""The gains of fewer iterations show no trend."""

_MOST_ITERATIONS = 250
"""Beyond this many, a new linearisation is worth more than a better solve."""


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
        P = self.preconditioner.with_damping(damping)
        self.preconditioner = P

        M = cg.DampedMatrix(self.K, damping)
        is_agreed = P.agrees_over(self.K.comm)
        return truncated_step(M, P.precondition, gradient, peak(gradient), self._looseness, is_agreed)


def truncated_step(
    M: cg.DampedMatrix,
    precondition: Callable[[Array], Array],
    gradient: Array,
    scale: float,
    looseness: float,
    is_agreed: bool = False,
) -> Step:
    """Iterate on M·v = −gradient until only the share ``looseness`` of the decrease is likely to be left.

    ``scale`` is the gradient's largest entry. Near a root that is so small that its square could underflow.
    ``is_agreed`` is as in ``cg.iterate``.
    """
    b = -gradient[:, None].astype(np.float64) / scale
    v = M.K.xp.zeros_like(b)
    target = min(_LOOSEST_RESIDUAL, looseness) * M.norms(b)

    decrease = 0.0
    for count, step in enumerate(cg.iterate(M, precondition, v, b, target, is_agreed=is_agreed), 1):
        gain = float(step.lengths[0] * step.energies[0] / 2)
        decrease += gain
        # Nash and Sofer's rule: stop when as many iterations again, at this gain, would add little.
        adds_little = count >= _FEWEST_ITERATIONS and count * gain <= looseness * decrease
        if adds_little or count >= _MOST_ITERATIONS:
            break

    length = M.norms(v)[0]
    undamped_decrease = decrease + M.damping * length**2 / 2
    return Step(scale * v[:, 0], scale**2 * undamped_decrease)
