"""SciPy's ``ftol``, ``xtol`` and ``gtol``, as changes to gnopt's ``tol``.

In SciPy a small decrease, step or gradient is a success by itself, though a fit that crawls along a valley
or over a plateau has all three. Here each of them only loosens ``tol``, the share of ‖r‖ that a full
Gauss-Newton step may still remove. So the fit must be near a minimum, and pass every other check.

A descent also slows down beside a saddle, as on Wood's function, where a step gains 10⁻⁷ of a cost that
later falls to zero. So a loose tolerance needs a sign of a minimum as well. Where J has an SVD, the cost
must curve upward along its weakest directions. With many parameters, the decreases must have kept shrinking.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.checks import positive_number
from gnopt.problems.least_squares.scales import or_one

if TYPE_CHECKING:
    from gnopt.problems.least_squares.model import ResidualModel

DEFAULT_TOL = 1e-9

# SciPy's defaults are 1e-8, and 1.49e-8 in curve_fit. Whoever passes those, or less, wants full accuracy.
_SCIPY_DEFAULT = 1.5e-8
# However loose the tolerances, a full step may lower the cost by only the square of this share,
_LOOSEST_TOL = 0.01
# and may move the parameters by only this share of their standard errors, in the root mean square.
_SHARE_OF_STANDARD_ERROR = 0.1
# Each probed direction costs an evaluation. Among more than a few parameters, two show too little alone.
_PROBED_DIRECTIONS = 2
_FEW_PARAMETERS = 20
# The true curvature must be this share of the model's. The decrease that is left is then at most doubled.
_LEAST_CURVATURE = 0.5
# Beside Wood's saddle, the third small decrease in a row is the first that grows.
_SHRINKING_DECREASES = 3


class Tolerances:
    """None, for any of the three, leaves that test out. ``visit`` must see each accepted point."""

    def __init__(self, ftol: Any, xtol: Any, gtol: Any) -> None:
        self._ftol = _checked(ftol, "ftol")
        self._xtol = _checked(xtol, "xtol")
        self._gtol = _checked(gtol, "gtol")
        self._latest_x: Array | None = None
        self._latest_step = math.inf
        self._costs: list[float] = []

    @property
    def are_loose(self) -> bool:
        return max(self._ftol, self._xtol, self._gtol) > _SCIPY_DEFAULT

    def tightened(self, tol: float) -> float:
        """Return ``tol``, or less if one of SciPy's tolerances asks for more than gnopt's default gives."""
        # ftol bounds the cost, which is the square of what tol bounds.
        asked = [math.sqrt(self._ftol), self._xtol, self._gtol]
        return min([tol] + [tolerance for tolerance in asked if 0 < tolerance < DEFAULT_TOL])

    def visit(self, x: Array, cost: float) -> None:
        self._costs.append(cost)
        if self._latest_x is not None:
            self._latest_step = float(norm(x - self._latest_x))
        self._latest_x = x.copy()

    def loosened(self, x: Array, gradient: Array, rows: int) -> float:
        """Return the ``tol`` that suffices at x, or zero if SciPy's tolerances do not loosen it there."""
        if len(x) > _FEW_PARAMETERS and not self._is_settling():
            return 0.0
        # With noise σ ≈ ‖r‖/√m, a step of one standard error in each of n directions changes r by σ√n.
        loosest = min(_LOOSEST_TOL, _SHARE_OF_STANDARD_ERROR * math.sqrt(len(x) / rows))
        if self._xtol > _SCIPY_DEFAULT and self._latest_step < self._xtol * (self._xtol + norm(x)):
            return loosest
        if self._gtol > _SCIPY_DEFAULT and abs(gradient).max() < self._gtol:
            return loosest
        # ftol bounds the decrease of the cost, and for method="lm" gtol bounds the cosine of r with J.
        shares = [0.0]
        if self._ftol > _SCIPY_DEFAULT:
            shares.append(math.sqrt(self._ftol))
        if self._gtol > _SCIPY_DEFAULT:
            shares.append(self._gtol)
        return min(max(shares), loosest)

    def _is_settling(self) -> bool:
        """Return whether the latest decreases of the cost were all small, and each less than the last."""
        decreases = -np.diff(self._costs[-_SHRINKING_DECREASES - 1 :])
        if len(decreases) < _SHRINKING_DECREASES or decreases[0] > _LOOSEST_TOL**2 * self._costs[-1]:
            return False
        return bool((np.diff(decreases) < 0).all())


def curves_upward(model: "ResidualModel") -> bool:
    """Return whether the cost curves about as the model says, along the directions where that is least sure.

    The model leaves out Σ rᵢ∇²rᵢ, which can outweigh JᵀJ only where J is weak.
    """
    if not model.is_dense:  # There is no SVD to show those directions.
        return True
    system = model.normalized
    change = _LOOSEST_TOL * model.size
    for k in range(model.rank(system))[-_PROBED_DIRECTIONS:]:
        # This step changes b by ``change``, and so adds half its square to the model's cost.
        step = np.zeros(len(model.x))
        step[model.free] = change * system.right[k] / system.values[k]
        x = model.moved(step / or_one(model.norms))
        rise = model.problem.probed_value(x) - model.value - model.gradient @ (x - model.x)
        if not _LEAST_CURVATURE * change**2 / 2 <= rise < np.inf:
            return False
    return True


def _checked(tolerance: Any, name: str) -> float:
    """Return zero for a test that is left out, since nothing is below that."""
    if tolerance is None:
        return 0.0
    return positive_number(tolerance, name, or_zero=True)
