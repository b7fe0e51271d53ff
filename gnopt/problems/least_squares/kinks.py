"""The minimum of a curve fit at a kink, as where the break of a broken line comes to rest on a data point.

No step leaves such a point, but its gradient is not zero, so the fit stalls. On either side of the kink the
cost is smooth. So the kinked parameter is bounded to each side in turn, and the fit is run again. If both
fits converge on that bound, the cost rises both ways from the kink, whatever the other parameters do.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.result import Fit
from gnopt.problems.least_squares.scales import or_one
from gnopt.problems.least_squares.verdict import STUCK

Refit = Callable[[Array, Array, Array], Fit]
"""Fits from a start, within a lower and an upper bound."""

# A stalled fit is within about 10⁻¹¹ of its kink, so this share of the parameter is clear of it.
_CLEARANCE = 1e-8
# Over so short a step, the slopes of a smooth residual differ by about 10⁻⁸, for rounding and for curvature.
_LEAST_TURN = 1e-5
# Each kink costs up to three fits.
_MOST_KINKS = 5
# A fit has left a kink behind if it ends below this share of the cost there.
_LOWER = 1 - 1e-6


def past_kinks(fit: Fit, function: Callable[[Array], Any], refit: Refit, lower: Array, upper: Array) -> Fit:
    """Return a converged fit if this one has only stalled at a kink, or else the lowest that is found."""
    for _ in range(_MOST_KINKS):
        if fit.message != STUCK:
            break
        with np.errstate(all="ignore"):
            found = _from_kink(fit, Residual(function, fit.x, lower, upper), refit)
        if found is None:
            break
        fit = found
    return fit


def _from_kink(fit: Fit, residual: Residual, refit: Refit) -> Fit | None:
    """Return the minimum at the kink, or a fit that goes on below it, or None if neither is found."""
    lower = residual.lower
    upper = residual.upper
    clearances = _CLEARANCE * or_one(abs(fit.x))
    below = fit.x - clearances
    above = fit.x + clearances
    turns = np.zeros(len(fit.x))
    for j in np.flatnonzero((lower < below) & (above < upper)).tolist():
        turns[j] = _turn(residual, fit, _with_entry(fit.x, j, below[j]), _with_entry(fit.x, j, above[j]))
    j = int(turns.argmax())
    if turns[j] < _LEAST_TURN:
        return None

    left = refit(_with_entry(fit.x, j, below[j]), lower, _with_entry(upper, j, below[j]))
    right = refit(_with_entry(fit.x, j, above[j]), _with_entry(lower, j, above[j]), upper)
    best = min(left, right, key=lambda side: side.cost)
    if left.success and right.success and left.x[j] == below[j] and right.x[j] == above[j]:
        message = f"the cost is at its minimum, at a kink in parameter {j}"
        return replace(best, message=message, active_mask=_with_entry(best.active_mask, j, 0))
    if best.cost < _LOWER * fit.cost and best.x[j] not in (below[j], above[j]):
        return refit(best.x, lower, upper)
    return None


def _turn(residual: Residual, fit: Fit, before: Array, after: Array) -> float:
    """Return by what share the residual's slopes differ on the two sides of the fit, or zero if unknown."""
    incoming = fit.fun - residual.probed(before)
    outgoing = residual.probed(after) - fit.fun
    return float(np.nan_to_num(norm(outgoing - incoming) / (norm(outgoing) + norm(incoming))))


def _with_entry(vector: Array, j: int, value: float) -> Array:
    changed = vector.copy()
    changed[j] = value
    return changed
