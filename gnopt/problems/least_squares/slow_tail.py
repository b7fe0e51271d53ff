"""When a large fit whose cost has levelled off may be called converged, though a full step promises more.

The least cost may lie at infinity. A scene's point whose rays diverge moves away for ever, and the linear
model, which knows no horizon, goes on promising a decrease that no step delivers. Such parameters *run off*.
The fit has converged if the cost has levelled off, and a full step of all other parameters promises nothing.
It has stalled if more than a few run off, or if their rows are left far above the noise. That also goes for
parameters that have lost all effect.

Under a robust loss, or with a large residual, the steps may also shrink only slowly. A fit that has had many
of them ends once the minimum is within a small share of a standard error.
"""

from typing import TYPE_CHECKING

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import with_values
from gnopt.optimize.problem import Verdict
from gnopt.problems.least_squares.sandwich import noise_level

if TYPE_CHECKING:
    from gnopt.problems.least_squares.sparse_model import SparseModel

KEPT_VALUES = 4
"""The cost has levelled off if the steps between this many points have lowered it by next to nothing."""

# That is this many times ``tol``, as a share of the cost: by default, a hundred-thousandth.
_LEVEL = 1e4
# Once one parameter has run by the first factor, all that have run by the second are taken to run off.
_FAR = 1000
_NEAR = 10
# Some points of a scene are always too far to place. A larger share of the parameters shows a wrong valley.
_MOST_RUNNING = 0.05
# So do rows that are left at this many deviations of the noise. A scene's worst points are mismatches, and
# those of the Ladybug scene end at 10.
_MISFIT_OF_STACKED = 3
_MISFIT = 20
# A parameter has lost its effect once its column has shrunk to this share of its greatest norm.
_LOST = 1e-7
# A fit that converges at a rate of up to 2/3 meets the default ``tol`` within this many points.
_MANY_POINTS = 50
_SHARE_OF_STANDARD_ERROR = 0.01


def judge_tail(model: "SparseModel") -> Verdict | None:
    """Return why to end at this model, or None to go on."""
    share = _LEVEL * model.problem.tol
    if len(model.values) < KEPT_VALUES or model.values[0] - model.value > share * model.value:
        return None

    # A step v with ‖Av‖ = σ moves the parameters by one standard error, for noise of deviation σ.
    deviation = model.size / len(model.b) ** 0.5
    is_late = model.trail.points >= _MANY_POINTS

    if _have_run(model, _FAR).any():
        runs_off = _have_run(model, _NEAR)
        nothing = min(share**0.5 * model.size, deviation)
        have_others_settled = model.reducible_by(model.free & ~runs_off) <= nothing
        # If all of them promise nothing, the usual ending may be only a few steps away.
        if have_others_settled and (is_late or model.reducible > nothing):
            message = f"the cost has levelled off, while {runs_off.sum():,} parameters run off to infinity"
            if runs_off.mean() > _MOST_RUNNING or _are_misfitted(model, runs_off):
                return Verdict(False, f"{message}; try another start")
            return Verdict(True, message)

    if is_late and model.reducible <= min(_SHARE_OF_STANDARD_ERROR * deviation, share * model.size):
        return Verdict(True, "the steps shrink slowly, but the minimum is within 1% of a standard error")
    return None


def has_long_been_idle(model: "SparseModel") -> bool:
    """Return whether a fit that has had many steps has gained only rounding from the latest."""
    return model.trail.points >= _MANY_POINTS and model.values[0] - model.value <= model.noise


def has_stranded_parameters(model: "SparseModel") -> bool:
    """Return whether parameters have lost their effect on rows that are still fitted badly."""
    is_lost = model.norms < _LOST * model.trail.peak_norms
    # A parameter on a bound may rightly switch others off, as an amplitude of zero does.
    return bool(model.free.all() and is_lost.any() and _are_misfitted(model, is_lost))


def _are_misfitted(model: "SparseModel", parameters: Array) -> bool:
    """Return whether the rows of these parameters are far above the noise of all rows."""
    A = model.A.values
    is_theirs = with_values(A, np.ones(A.nnz)) @ parameters > 0
    if not is_theirs.any():
        return False
    misfit = np.sqrt(np.mean(model.b[is_theirs] ** 2))
    largest = _MISFIT_OF_STACKED if model.stacked else _MISFIT
    noise = noise_level(model.b, rank=min(A.shape[1], A.shape[0] // 2))
    return bool(misfit > largest * max(noise, model.residual_rounding))


def _have_run(model: "SparseModel", factor: float) -> Array:
    """Mark the parameters that have grown by this factor, and whose columns have shrunk by as much."""
    trail = model.trail
    has_grown = abs(model.x) > factor * abs(trail.start)
    has_not_returned = 2 * abs(model.x) > trail.extents
    return has_grown & has_not_returned & (factor * model.norms < trail.peak_norms)
