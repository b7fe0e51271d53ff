"""Derivatives of a residual from its values alone.

``quick_column`` takes the step that suits a function which is smooth down to rounding. That step is far too
short if an inner iteration or a noisy simulation makes the function rough. ``shrinking_differences`` assumes
nothing: it takes ever shorter steps, and judges each difference by how well the next one confirms it. Their
disagreement falls as h² while truncation dominates, and grows as 1/h once roughness does.

A rough function is often a staircase: the result of a bisection is constant between small jumps. A step must
span many *stairs* to see the slope, since within one, on its *tread*, the slope is zero.
The margins and shares here are rules of thumb.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.kernels.agreement import add_change
from gnopt.problems.least_squares.residual import Residual

# The first step is this share of its direction: within most domains, yet many stairs of a bisection.
_LONGEST = 0.04
# Far from any simple fraction, so that steps do not fall in with the stairs of a quantised function.
_SHRINKAGE = 0.2317
# A central difference may be shortened to this share to fit the bounds. Nearer a bound it is one-sided.
_LEAST_ROOM = 0.03
# Two steps that agree to this relative error have at least the sign and the size of the slope right.
_RESOLVED_ERROR = 0.3
# Truncation falls as steps shrink. So an uncertainty this many times the least so far is due to roughness.
_ROUGH_GROWTH = 2
# Steps end at this share of their direction. At ε/h, rounding then leaves about seven digits in float64.
_SHORTEST = 1e-9

# For ``searched_column``, which must find a slope even on a very narrow feature, so may go shorter.
_SHORTEST_SEARCHED = 1e-12
# The search ends at this relative error, since the extrapolated slope is good to about its square.
_SETTLED_ERROR = 1e-5
# An error that is all roughness grows by 1/_SHRINKAGE, or 4.3, at each step. This is nearly as much.
_ALL_ROUGH_GROWTH = 3

# For ``quick_column``. A parameter at zero is taken to be this small, since a step that is too short grows.
_SIZE_AT_ZERO = 1e-6
# A step is too long if the slope changes over it by this many times more than on the parameter's own scale.
_BEND_MARGIN = 1e3
# It is then divided by this, until it is below this share of the first step.
_STEP_CUT = 30
_LEAST_STEP_SHARE = 1e-6
# A step is too short if it changes r by less than this share of ∛ε·‖r‖, the change that it was meant to make.
_LOST_SHARE = 0.01
# It is then multiplied by up to the first of these, unless its limits allow less than the second.
_STEP_GROWTH = 100
_LEAST_STEP_GROWTH = 2


class Line(NamedTuple):
    """The points x + h·direction, which are within the bounds for h > 0, and unless one-sided for h < 0."""

    direction: Array
    is_one_sided: bool


class Difference(NamedTuple):
    """Slopes of r along a line, from differences with a step of ``length`` and with a longer one.

    ``coarse`` is from the longer step, and ``slope`` is extrapolated from both (Richardson).
    ``uncertainty`` is how far the two disagree in each entry, in their slope or by showing a kink.
    """

    length: float
    slope: Array
    coarse: Array
    uncertainty: Array

    @property
    def relative_error(self) -> float:
        """The uncertainty relative to the slope."""
        if not self.uncertainty.any():
            return 0.0
        return float(norm(self.uncertainty) / norm(self.coarse))

    @property
    def is_resolved(self) -> bool:
        """Whether the steps are short enough for the function's features, and long for its roughness."""
        return self.relative_error < _RESOLVED_ERROR


def lines_within_bounds(residual: Residual, x: Array, direction: Array) -> list[Line]:
    """Split a direction into a part with room on both sides of x, and a part that points off the bounds."""
    above = residual.upper - x
    below = x - residual.lower
    reach = abs(direction)
    # The longest step may use half of the room. A one-sided difference takes two such steps.
    central_room = np.minimum(above, below) / (2 * _LONGEST)
    has_room = central_room >= _LEAST_ROOM * reach
    central = np.where(has_room, np.sign(direction) * np.minimum(reach, central_room), 0)

    inward_room = np.maximum(above, below) / (4 * _LONGEST)
    inward = np.where(above >= below, 1, -1) * np.minimum(reach, inward_room)
    one_sided = np.where(has_room, 0, inward)
    return [line for line in (Line(central, False), Line(one_sided, True)) if line.direction.any()]


def parameter_lines(residual: Residual, x: Array, j: int, extent: float) -> list[Line]:
    """Return the line along x[j], a parameter of about the size ``extent``; none if its bounds fix it."""
    direction = np.zeros(len(x))
    # One parameter alone can start with a longer step, since one that is too long for it spoils no other.
    direction[j] = max(abs(x[j]), extent) / _SHRINKAGE
    return lines_within_bounds(residual, x, direction)


def shrinking_differences(
    residual: Residual, x: Array, r: Array, line: Line, shortest: float = _SHORTEST
) -> Iterator[Difference]:
    """Yield differences with ever shorter steps, up to the first that roughness clearly dominates."""
    length = _LONGEST
    coarse, coarse_bend = _slope_and_bend(residual, x, r, line, length)
    least_uncertainty = np.inf
    while length > shortest:
        length *= _SHRINKAGE
        fine, fine_bend = _slope_and_bend(residual, x, r, line, length)
        # A smooth function's bend shrinks with the step. What does not is a kink, or roughness.
        unexplained_bend = abs(fine_bend - _SHRINKAGE * coarse_bend)
        # No kink can put the coarse slope off by more than its whole bend, which is the less noisy measure.
        uncertainty = abs(fine - coarse) + np.minimum(unexplained_bend, abs(coarse_bend))
        if np.isfinite(uncertainty).all():
            # Both slopes are off by c·h², for their own h, and this combination cancels c.
            slope = (fine - _SHRINKAGE**2 * coarse) / (1 - _SHRINKAGE**2)
            difference = Difference(length, slope, coarse, uncertainty)
            yield difference
            # Still shorter steps would find the flat tread of one stair, and take that for the slope.
            if norm(uncertainty) > _ROUGH_GROWTH * least_uncertainty or not fine.any():
                return
            if difference.is_resolved:
                least_uncertainty = min(least_uncertainty, float(norm(uncertainty)))
        coarse = fine
        coarse_bend = fine_bend


def first_slopes(residual: Residual, x: Array, r: Array, line: Line) -> Iterator[tuple[float, Array]]:
    """Yield only the length and the slope of the first two ``shrinking_differences``, in little memory."""
    # Pairs of a multiple of the step, and the weight of the change in r there.
    stencil = [(1, 2), (2, -0.5)] if line.is_one_sided else [(1, 0.5), (-1, -0.5)]

    def slope_over(length: float) -> Array:
        slope = np.zeros(len(r))
        for multiple, weight in stencil:
            add_change(slope, weight / length, residual.probed(x + multiple * length * line.direction), r)
        return slope

    coarse = slope_over(_LONGEST)
    for length in (_SHRINKAGE * _LONGEST, _SHRINKAGE**2 * _LONGEST):
        fine = slope_over(length)
        # This is Richardson's extrapolation, in place.
        add_change(coarse, 1 / (1 - _SHRINKAGE**2), fine, coarse)
        yield length, coarse
        coarse = fine


def _slope_and_bend(residual: Residual, x: Array, r: Array, line: Line, length: float) -> tuple[Array, Array]:
    """Return the slope to second order, and the change in the slope over one step."""
    step = length * line.direction
    ahead = residual.probed(x + step) - r
    if line.is_one_sided:
        further = residual.probed(x + 2 * step) - r
        return (4 * ahead - further) / (2 * length), (further - 2 * ahead) / length
    behind = residual.probed(x - step) - r
    return (ahead - behind) / (2 * length), (ahead + behind) / length


def searched_column(residual: Residual, x: Array, r: Array, j: int, extent: float) -> Array:
    """Return ∂r/∂x[j] from the most certain of a sequence of shrinking differences."""
    for line in parameter_lines(residual, x, j, extent):
        differences = []
        for difference in shrinking_differences(residual, x, r, line, shortest=_SHORTEST_SEARCHED):
            differences.append(difference)
            if difference.relative_error < _SETTLED_ERROR:
                break
        if differences:
            best = min(differences, key=lambda difference: difference.relative_error)
            last = differences[-1]
            # If a shorter step is much worse, the best one's error is roughness too, which extrapolation
            # would only magnify.
            is_much_worse = last.relative_error > _ALL_ROUGH_GROWTH * best.relative_error
            is_rough = last.length < best.length and is_much_worse
            return (best.coarse if is_rough else best.slope) / line.direction[j]
    return quick_column(residual, x, r, j)


def roughness(residual: Residual, x: Array, line: Line) -> float:
    """Return the norm of the erratic part of r along a line through x, or zero if none shows."""
    # A fit gets stuck right at an isolated jump or kink. Only roughness is also found beside it.
    beside = x + _LONGEST * line.direction
    r = residual.probed(beside)
    shorter_line = Line(line.direction / 2, line.is_one_sided)  # Less room is left from there.
    differences = list(shrinking_differences(residual, beside, r, shorter_line))
    resolved = [norm(difference.uncertainty) for difference in differences if difference.is_resolved]
    if not resolved or norm(differences[-1].uncertainty) <= _ROUGH_GROWTH * min(resolved):
        return 0.0
    # Independent errors of size σ give an uncertainty of about σ/length.
    return float(norm(differences[-1].uncertainty)) * differences[-1].length


def forward_column(residual: Residual, x: Array, r: Array, j: int) -> Array | None:
    """Return ∂r/∂x[j] to first order from the first step of ``quick_column``, or None if that is no use."""
    step = (x[j] + _first_step(residual, x, j)) - x[j]
    change = _change(residual, x, r, j, step)
    faint_change = residual.rounding ** (1 / 3) * norm(r)
    return change / step if _LOST_SHARE * faint_change < norm(change) < np.inf else None


def quick_column(residual: Residual, x: Array, r: Array, j: int, forward: Array | None = None) -> Array:
    """Return ∂r/∂x[j] to second order, one-sided at a bound or at the edge of the function's domain.

    The step is relative to x[j], and grows if the change that it makes is lost in rounding. It shrinks
    if the two sides disagree, as for the position of a narrow peak far from the origin.
    ``forward``, the ``forward_column`` at this point, saves an evaluation.
    """
    change = partial(_change, residual, x, r, j)
    relative = residual.rounding ** (1 / 3)
    longest = _longest_step(residual, x, j)
    step = _first_step(residual, x, j)
    shortest = _LEAST_STEP_SHARE * step
    faint_change = relative * norm(r)
    while True:
        step = (x[j] + step) - x[j]  # The step that floating point really takes.
        if not step:  # The bounds fix x[j], at least to rounding.
            return np.zeros_like(r)
        ahead = change(step) if forward is None else step * forward
        forward = None
        behind = change(-step)
        if not np.isfinite(ahead).all():
            slope = (change(-2 * step) - 4 * behind) / (2 * step)
        elif not np.isfinite(behind).all():
            slope = (4 * ahead - change(2 * step)) / (2 * step)
        else:
            slope = (ahead - behind) / (2 * step)
            tolerable_bend = _BEND_MARGIN * relative * step * norm(slope) + faint_change
            if step > shortest and norm(ahead + behind) > tolerable_bend:
                step /= _STEP_CUT
                longest = step
                continue
        longer = min(_STEP_GROWTH * step, relative * max(1, abs(x[j])), longest)
        is_lost_in_rounding = step * norm(slope) < _LOST_SHARE * faint_change
        if longer < _LEAST_STEP_GROWTH * step or not is_lost_in_rounding:
            return slope
        step = longer


def _first_step(residual: Residual, x: Array, j: int) -> float:
    """Return the step that balances the truncation error, h², against the rounding error, ε/h."""
    return min(residual.rounding ** (1 / 3) * (abs(x[j]) or _SIZE_AT_ZERO), _longest_step(residual, x, j))


def _longest_step(residual: Residual, x: Array, j: int) -> float:
    """A one-sided difference takes two steps, which must fit the bounds even if they are rounded up."""
    return max(residual.upper[j] - x[j], x[j] - residual.lower[j]) / 3


def _change(residual: Residual, x: Array, r: Array, j: int, step: float) -> Array:
    """Return the change in r for a step in x[j], or NaN outside the bounds."""
    moved = x.copy()
    moved[j] += step
    if residual.lower[j] <= moved[j] <= residual.upper[j]:
        return residual.tried(moved) - r
    return np.full_like(r, np.nan)


class QuickColumns:
    """Gives ``quick_column``, and half of one in advance.

    A forward difference cannot show that its step is too long. So it is taken only for a parameter whose last
    central difference had no need to change its step.
    """

    def __init__(self, residual: Residual, count: int) -> None:
        self._residual = residual
        self._has_fitting_step = np.zeros(count, bool)
        self._x: Array | None = None
        self._forward: dict[int, Array] = {}

    def forward(self, x: Array, r: Array, j: int) -> Array:
        """Return ∂r/∂x[j] to first order at least."""
        column = forward_column(self._residual, x, r, j) if self._has_fitting_step[j] else None
        if column is None:
            return self.central(x, r, j)
        if x is not self._x:
            self._x = x
            self._forward = {}
        self._forward[j] = column
        return column

    def central(self, x: Array, r: Array, j: int) -> Array:
        """Return ∂r/∂x[j] to second order."""
        forward = self._forward.pop(j, None)
        if x is not self._x:
            forward = None
        before = self._residual.evaluations
        column = quick_column(self._residual, x, r, j, forward)
        self._has_fitting_step[j] = self._residual.evaluations - before <= 2
        return column
