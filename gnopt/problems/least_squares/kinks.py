"""The minimum of a curve fit at a kink, as where the break of a broken line comes to rest on a data point.

No step leaves such a point, but its gradient is not zero, so the fit stalls. On either side of the kink the
cost is smooth. So one parameter is bounded to each side in turn, and the fit is run again. If both fits
converge on that bound, the cost rises both ways from the kink, whatever the other parameters do.
"""

from collections.abc import Callable
from dataclasses import replace

from gnopt.backend import Array
from gnopt.problems.least_squares.result import Fit
from gnopt.problems.least_squares.verdict import STUCK

Refit = Callable[[Array, Array, Array], Fit]
"""Fits from a start, within a lower and an upper bound."""

# A stalled fit is within rounding of its kink, so this share of the parameter is clear of it.
_CLEARANCE = 1e-8
# Each parameter may cost two fits at each kink.
_MOST_PARAMETERS = 20
_MOST_KINKS = 5
# A fit has left a kink behind if it ends below this share of the cost there.
_LOWER = 1 - 1e-6


def past_kinks(fit: Fit, refit: Refit, lower: Array, upper: Array) -> Fit:
    """Return a converged fit if this one has only stalled at a kink, or else the lowest that is found."""
    for _ in range(_MOST_KINKS):
        if fit.message != STUCK or len(fit.x) > _MOST_PARAMETERS:
            break
        found = _from_kink(fit, refit, lower, upper)
        if found is None:
            break
        fit = found
    return fit


def _from_kink(fit: Fit, refit: Refit, lower: Array, upper: Array) -> Fit | None:
    """Return the minimum at the kink, or a fit that goes on below it, or None if neither is found."""
    for j, value in enumerate(fit.x):
        clearance = _CLEARANCE * (abs(value) or 1)
        if not lower[j] < value - clearance < value + clearance < upper[j]:
            continue
        below = _with_entry(fit.x, j, value - clearance)
        above = _with_entry(fit.x, j, value + clearance)
        left = refit(below, lower, _with_entry(upper, j, below[j]))
        right = refit(above, _with_entry(lower, j, above[j]), upper)
        best = min(left, right, key=lambda side: side.cost)
        if left.success and right.success and left.x[j] == below[j] and right.x[j] == above[j]:
            message = f"the cost is at its minimum, at a kink in parameter {j}"
            return replace(best, message=message, active_mask=_with_entry(best.active_mask, j, 0))
        if best.cost < _LOWER * fit.cost and best.x[j] not in (below[j], above[j]):
            return refit(best.x, lower, upper)
    return None


def _with_entry(vector: Array, j: int, value: float) -> Array:
    changed = vector.copy()
    changed[j] = value
    return changed
