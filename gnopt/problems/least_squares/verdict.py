"""When a fit may be called converged. No test depends on the units of the residual or of a parameter.

1. A residual that is zero to rounding is a root.
2. Otherwise the fit goes on until a full step would remove nothing, or until no step makes progress.
3. It still goes on if a lower point lies in a direction about which J says nothing, as beside a saddle.
4. It has stalled if J promises a decrease that no step delivers, or if it is on a plateau.
5. What remains is a minimum, provided that J is right. ``descent`` checks that last.

``Verdict(True, …)`` is reported as "converged" and ``Verdict(False, …)`` as "stalled", unless it carries a
lower point to go on from. The optimiser says that it is *stuck* if no damping gives an acceptable step, or if
several steps in a row have lowered neither the cost nor the slope.

The tests compare these numbers of ``ResidualModel``, where b is the weighted residual:

- ``size``: ‖b‖.
- ``reducible``: the norm of b's projection on J's columns, which is what a full step would remove.
- ``slope``: that as a share of ‖b‖. For a large J it is a lower bound, which is cheaper.
- ``residual_rounding``, ``value_rounding``: the rounding errors of ‖b‖ and of the cost.
- ``roughness``: the norm of b's erratic part, as from an inner iteration; zero unless it has been measured.
"""

from typing import TYPE_CHECKING

import numpy as np

from gnopt.kernels.fitting import has_shrunk
from gnopt.optimize.problem import Verdict
from gnopt.problems.least_squares.plateaus import is_on_a_plateau, lost_directions, lower_point
from gnopt.problems.least_squares.scales import or_one
from gnopt.problems.least_squares.tolerances import curves_upward

if TYPE_CHECKING:
    from gnopt.problems.least_squares.model import ResidualModel

ROOT = "the residual is zero to rounding"
PLATEAU = "the fit is on a plateau or a saddle, where a parameter has no effect; try another start"
STUCK = "no step lowers the cost, though its gradient is not zero; the residual may be rough, or jac wrong"

# Estimates of rounding are first-order, and see only the residual's result. A quantity within this many of
# them cannot be told from zero.
_ROUNDING_MARGIN = 100
# A decrease below this share of ‖b‖² is put down to rounding inside the residual, which its result hides.
_HIDDEN_ROUNDING = 1e-10
# The origin is reached when x has shrunk by about ε², and a full step still promises most of the residual.
_SHRUNK_TO_ORIGIN = 1e-32
_MOSTLY_REDUCIBLE = 0.9
# Near a root at the origin, r is about J·x, so ‖b‖ is within this factor of the size of those terms.
_ORIGIN_MARGIN = 10
# A parameter that has grown by this factor since the start may be running off to infinity.
_RUN_OFF = 1e3
# A minimum that is missed by less than this share of a standard error is as good as found.
_SHARE_OF_STANDARD_ERROR = 0.05
# A random error seldom exceeds this many times its typical size.
_ROUGHNESS_MARGIN = 3


def judge(model: "ResidualModel", stuck: bool) -> Verdict | None:
    """Return why to end at this model, or None to go on. ``stuck`` says that no step makes progress."""
    if _is_a_root(model):
        if _is_blind(model):
            return Verdict(False, PLATEAU)
        return Verdict(True, ROOT)

    problem = model.problem
    verdict = _judge_within(model, problem.tol, stuck)
    if verdict is not None or problem.loosened is None:
        return verdict
    # A looser tolerance may end a fit sooner, but not as a failure, nor beside a saddle.
    verdict = _judge_within(model, problem.loosened(model.x, model.gradient, len(model.b)), stuck)
    if verdict is None or verdict.better is not None:
        return verdict
    return verdict if verdict.converged and curves_upward(model) else None


def _judge_within(model: "ResidualModel", tol: float, stuck: bool) -> Verdict | None:
    negligible = max(tol * model.size, model.residual_rounding)
    # The slope is at hand, whereas ``reducible`` may cost a decomposition or a solve.
    if not stuck and model.slope * model.size > negligible:
        return None
    if model.reducible <= negligible:
        reason: str | None = "the residual is orthogonal to the Jacobian's columns"
    elif stuck:
        reason = _why_no_step_could_help(model)
    else:
        return None

    better = lower_point(model)
    if better is not None:
        return Verdict(False, PLATEAU, better)
    if reason is None:
        return Verdict(False, STUCK)
    # At a singular root, differences lose sight of the slope before the residual reaches rounding.
    # This ratio is 1 for an exact J.
    loss_of_accuracy = model.problem.jacobians.rounding / model.problem.residual.rounding
    is_near_zero = model.size <= _ROUNDING_MARGIN * model.residual_rounding * loss_of_accuracy
    if is_near_zero and not _has_run_off(model):
        return Verdict(True, "the residual is zero to the accuracy of the Jacobian")
    if is_on_a_plateau(model):
        return Verdict(False, PLATEAU)
    return Verdict(True, reason)


def _is_a_root(model: "ResidualModel") -> bool:
    # Rounding shrinks with x, so a root at the origin would be chased until the cost underflows.
    if model.slope > _MOSTLY_REDUCIBLE and has_shrunk(model.x, model.trail.start, _SHRUNK_TO_ORIGIN):
        return bool(model.size <= _ORIGIN_MARGIN * np.linalg.norm(model.norms * model.x))
    return model.size <= model.residual_rounding


def _is_blind(model: "ResidualModel") -> bool:
    """Return whether b vanishes only with all of A, as when a loss gives no weight to any point."""
    return model.size == 0 and not model.norms.any() and bool(model.point.r.any())


def _has_run_off(model: "ResidualModel") -> bool:
    """Rounding grows with x, so that far along a valley to infinity any residual would pass for zero."""
    return bool((abs(model.x) > _RUN_OFF * or_one(abs(model.trail.start))).any())


def _why_no_step_could_help(model: "ResidualModel") -> str | None:
    """Return why a point that no step improves is a minimum, or None if it may not be one."""
    promised_decrease = model.reducible**2
    if promised_decrease <= max(_ROUNDING_MARGIN * model.value_rounding, _HIDDEN_ROUNDING * model.size**2):
        return "the cost is at its minimum to rounding"

    # Where the Jacobian is singular, as for r = x² + 1, only the gradient shows a minimum.
    # Its column vanishes there, so the gradient is measured against the largest norm that the column had.
    steepest = model.steepest(model.trail.peak_norms)
    has_no_gradient = steepest**2 <= _ROUNDING_MARGIN**2 * model.value_rounding
    if has_no_gradient and lost_directions(model):
        return "the cost is at its minimum to rounding"

    # With m rows the noise is σ ≈ ‖b‖/√m, and the covariance is σ²(AᵀA)⁻¹. So a step v with ‖Av‖ = σ moves
    # the parameters by one standard error.
    rows, count = model.A.shape
    if model.is_dense and model.reducible <= _SHARE_OF_STANDARD_ERROR * model.size / rows**0.5:
        return "the residual is too rough to go on, but the minimum is within 5% of a standard error"

    # This share of any erratic error lies along J's columns, and looks like something to remove.
    if model.reducible <= _ROUGHNESS_MARGIN * model.roughness * min(1, count / rows) ** 0.5:
        return "the cost is at its minimum to within the roughness of the residual"
    return None
