"""Look along the directions in which the Jacobian is flat, where it cannot tell a minimum from anything else.

Such a direction may lead down, as from a saddle. It may lead up, as from the minimum of x² + 1. It may be
flat for good, as when only the sum of two parameters matters, and then any point along it is a minimum. Or
it is flat only here, as when a sigmoid is saturated at the data. That is a plateau, and no answer.

A parameter is *faint* if it has next to no effect alone, and *idle* if it is faint or has none in some
combination. A direction is *lost* if it had an effect earlier in the fit. The numbers are rules of thumb.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.fitting import scaled_norm
from gnopt.kernels.tall import sum_of_squares
from gnopt.problems.least_squares.scales import or_one

if TYPE_CHECKING:
    from gnopt.problems.least_squares.model import ResidualModel

# These bound the cost of a verdict on a large problem: in directions, and in parameters that need Jacobians.
_MOST_DIRECTIONS = 20
_MOST_RESCALED = 4
# A short step moves no parameter by more than this share of its reach.
_SHORT_STEP = 0.01
# Each correction gains about two digits, for a step of 1%.
_VALLEY_CORRECTIONS = 8
# Their damping, which keeps them out of directions whose singular value is below its square root.
_VALLEY_DAMPING = 1e-6
# A parameter is faint if doubling it would change the residual by less than this share.
# So is a combination of columns of norm 1, if its singular value is below this.
_FAINT = 1e-6
# A direction is lost once its effect has fallen to this share of the greatest that it had.
_LOST = 1e-7
# Costs are taken to differ only by more than this many times their noise, and to be equal within this many.
_CLEAR_CHANGE = 100
_NO_CHANGE = 10
# A lower point must also gain this share of the cost, or going on from it would not be worth while.
_LEAST_GAIN = 1e-9
# A parameter is idle if more than this share of its unit vector's squared norm lies in faint combinations.
_IDLE_SHARE = 0.01
# A singular value shows a higher rank only if it is this many times the rounding of J.
_RANK_MARGIN = 1e3
# This damping is about ε², so it spares every singular value above rounding, yet avoids a division by zero.
_NO_DAMPING = 1e-30

# Faint parameters are taken to be linear if steps with this effect, 30 times that of doubling them or more,
# each do what J says, to within this share.
_LINEAR_EFFECT = 60 * _FAINT
_NONLINEAR_SHARE = 0.01
# A faint parameter is tried at these relative changes: most of the way to zero, a nudge, and doubled.
_FAINT_CHANGES = (-0.99, -0.9, -0.5, 0.01, 1)
# All faint parameters together take random steps of these relative lengths, so many times each.
_RANDOM_LENGTHS = (0.01, 1.0)
_RANDOM_ROUNDS = 8
# A lost direction is tried both ways at these multiples of a short step, in case a whole one overshoots.
_LOST_LENGTHS = (1, -1, 1e-3, -1e-3)
# A parameter that has never had an effect is multiplied by these, to see whether it can have one.
_WAKING_FACTORS = (0.01, 0.25, 0.5, 2)

RESCALINGS = (0.1, 10, 0.01, 100, 1e-4)
"""Factors that bring a rate, a width or a position that is far off back into the range of the data."""


def lower_point(model: "ResidualModel") -> Array | None:
    """Return a clearly lower point in a direction about which J says little or nothing, if there is one."""
    lowest = None
    lowest_value = model.value * (1 - _LEAST_GAIN) - _CLEAR_CHANGE * model.noise
    for step in _exploring_steps(model):
        x = model.moved(step)
        value = model.problem.probed_value(x)
        if value + _NO_CHANGE * _added_rounding(model, step) < lowest_value:
            lowest = x
            lowest_value = value
    return lowest


def _added_rounding(model: "ResidualModel", step: Array) -> float:
    """Return the cost's error after a step so long that its terms cancel, as in a null direction of J."""
    error = model.problem.residual.rounding * scaled_norm(model.norms, step)
    return error * (error + model.size / len(model.point.r) ** 0.5)


def is_on_a_plateau(model: "ResidualModel") -> bool:
    """Return whether the cost is flat along a direction that has an effect elsewhere."""
    if model.is_regular:
        return False
    # A parameter on a bound may rightly switch others off, as an amplitude of zero does.
    if model.free.all():
        never_active = np.flatnonzero(model.trail.peak_norms == 0)[:_MOST_DIRECTIONS].tolist()
        dormant = [_unit(model, j) for j in never_active if _matters_further_off(model, j)]
        if any(_is_flat(model, direction, _reach(model)) for direction in dormant + lost_directions(model)):
            return True
    # The fit may have started on the plateau, and so never have seen the direction have an effect.
    # Parameters that still have an effect, only not a distinct one, move within their own range.
    has_effect = (model.norms > _LOST * model.trail.peak_norms) & (model.trail.extents > 0)
    reach = np.where(has_effect, model.trail.extents, _reach(model))
    is_flat = any(_is_flat(model, direction, reach) for direction in _null_directions(model))
    return is_flat and _has_higher_rank_elsewhere(model)


def lost_directions(model: "ResidualModel") -> list[Array]:
    """Return the directions that once had an effect on the residual and now have none; all, if none had."""
    if model.is_regular or not model.is_dense or not model.free.all():
        return []
    peak_norms = model.trail.peak_norms
    system = model.decomposed(peak_norms, model.free)
    present_rank = int((system.values > _LOST).sum())
    best_rank = model.trail.best_rank
    if best_rank == 0:
        best_rank = len(system.right)
    # The right singular vectors are in falling order, so those between the two ranks are the lost ones.
    combinations = system.right[present_rank:best_rank] / or_one(peak_norms)
    parameters = np.flatnonzero(model.norms < _LOST * peak_norms).tolist()
    return [*combinations, *(_unit(model, j) for j in parameters)]


def idle_parameters(model: "ResidualModel") -> Array:
    """Return a few parameters that have next to no effect, alone or in some combination."""
    is_idle = faint_parameters(model)
    if model.is_dense:
        faint_combinations = model.normalized.right[model.normalized.values < _FAINT]
        is_idle[model.free] |= (faint_combinations**2).sum(axis=0) > _IDLE_SHARE
    return np.flatnonzero(is_idle)[:_MOST_RESCALED]


def rescaled(model: "ResidualModel", j: int, factor: float) -> Array:
    """Return x with one parameter multiplied by ``factor``, as far as its bounds allow."""
    return model.moved((factor - 1) * (model.x[j] or 1) * _unit(model, j))


def _exploring_steps(model: "ResidualModel") -> Iterator[Array]:
    """Yield trial steps, long and short, in the directions about which J says little or nothing."""
    is_faint = faint_parameters(model)
    if np.count_nonzero(is_faint) and not _are_only_near_zero(model, is_faint):
        yield from _faint_steps(model, is_faint)
    if model.is_regular:
        return

    for direction in lost_directions(model)[:_MOST_DIRECTIONS]:
        for length in _LOST_LENGTHS:
            yield length * _short_step(direction, _reach(model))

    # Singular values that are too small to count in the rank may still be real.
    if model.is_dense and model.rank(model.normalized) < len(model.normalized.values):
        yield _in_parameters(model, model.normalized.against(model.projected(model.b), _NO_DAMPING))


def _faint_steps(model: "ResidualModel", is_faint: Array) -> Iterator[Array]:
    sizes = np.where(model.x == 0, 1, model.x)
    for j in np.flatnonzero(is_faint)[:_MOST_DIRECTIONS].tolist():
        for share in _FAINT_CHANGES:
            yield share * sizes[j] * _unit(model, j)

    # At a saddle such as that of a·b at zero, only moving several parameters together has an effect.
    rng = np.random.default_rng(0)
    for length in _RANDOM_LENGTHS * _RANDOM_ROUNDS:
        yield length * is_faint * rng.standard_normal(len(sizes)) * sizes


def _are_only_near_zero(model: "ResidualModel", is_faint: Array) -> bool:
    """Return whether r is linear in these parameters far beyond their sizes, so that J tells all about them.

    An offset that happens to be tiny is faint, but hides nothing, and each look at it costs an evaluation.
    """
    if not model.norms[is_faint].all():
        return False
    effect = _LINEAR_EFFECT * model.size
    shares = np.random.default_rng(0).uniform(0.5, 1, len(model.x))
    step = is_faint * shares * effect / or_one(model.norms)
    for signed_step in (step, -step):
        change = model.point.weights * (model.problem.residual.probed(model.x + signed_step) - model.point.r)
        if not sum_of_squares(change - model.A.apply(signed_step)) ** 0.5 <= _NONLINEAR_SHARE * effect:
            return False
    return True


def _null_directions(model: "ResidualModel") -> list[Array]:
    """Return directions in J's numerical null space, if J is small enough to have an SVD."""
    if not model.is_dense:
        return []
    null_vectors = model.normalized.right[model.rank(model.normalized) :]
    return [_in_parameters(model, vector) for vector in null_vectors[:_MOST_DIRECTIONS]]


def _is_flat(model: "ResidualModel", direction: Array, reach: Array) -> bool:
    """Return whether a short step along the direction, one way or the other, leaves the cost no higher."""
    step = _short_step(direction, reach)
    rise = min(_floor_of_valley(model, step), _floor_of_valley(model, -step)) - model.value
    return rise <= _NO_CHANGE * model.noise


def _floor_of_valley(model: "ResidualModel", step: Array) -> float:
    """Return the lowest cost near x + step. A straight step climbs the wall of a valley that curves."""
    problem = model.problem
    lowest = problem.probed_value(model.moved(step))
    if not model.is_dense:
        return lowest
    along = (step * or_one(model.norms))[model.free]
    along /= np.linalg.norm(along)
    for _ in range(_VALLEY_CORRECTIONS):
        if not np.isfinite(lowest):
            break
        # Undo the change in r, but neither by going back along the step nor by a leap in a flat direction.
        change = model.point.weights * (problem.residual.probed(model.moved(step)) - model.point.r)
        correction = model.normalized.against(model.projected(change), _VALLEY_DAMPING)
        step = step + _in_parameters(model, correction - (correction @ along) * along)
        value = problem.probed_value(model.moved(step))
        if not value < lowest:
            break
        lowest = value
    return lowest


def _has_higher_rank_elsewhere(model: "ResidualModel") -> bool:
    """Return whether rescaling idle parameters raises J's rank, so that it is deficient only here."""
    rank = model.rank(model.normalized)
    clear = max(_FAINT, _RANK_MARGIN * model.problem.jacobians.rounding)
    idle = idle_parameters(model)
    points = [rescaled(model, j, factor) for j in idle for factor in RESCALINGS]
    # Parameters that have run off together, as a and b do when a·b is fixed, must come back together.
    is_idle = np.isin(np.arange(len(model.x)), idle)
    points += [model.moved(is_idle * (near - model.x)) for near in (model.trail.start, np.sign(model.x))]
    for x in points:
        if np.isfinite(model.problem.probed_value(x)):
            other = model.problem.afresh().linearize(x, 0)
            if other is not None and other.decomposed(other.norms, model.free).count_above(clear) > rank:
                return True
    return False


def _matters_further_off(model: "ResidualModel", j: int) -> bool:
    """Return whether a large change of this parameter changes the cost."""
    values = (model.problem.probed_value(rescaled(model, j, factor)) for factor in _WAKING_FACTORS)
    return any(_CLEAR_CHANGE * model.noise < abs(value - model.value) < np.inf for value in values)


def faint_parameters(model: "ResidualModel") -> Array:
    """Mark the parameters that have next to no effect on their own."""
    sizes = abs(model.x)
    if np.count_nonzero(sizes) < len(sizes):
        sizes = np.where(sizes == 0, _reach(model), sizes)
    return model.free & (sizes * model.norms <= _FAINT * model.size)


def _reach(model: "ResidualModel") -> Array:
    """Return a large change of each parameter: its own size, plus what could once have removed r."""
    peak_norms = model.trail.peak_norms
    return abs(model.x) + np.where(peak_norms > 0, model.size / peak_norms, 1)


def _short_step(direction: Array, reach: Array) -> Array:
    """Return the step along a direction that moves no parameter by more than a small share of its reach."""
    return _SHORT_STEP * direction / abs(direction / reach).max()


def _in_parameters(model: "ResidualModel", normalized_step: Array) -> Array:
    """Convert a step in the coordinates of ``model.normalized`` to one in x."""
    step = np.zeros(len(model.x))
    step[model.free] = normalized_step
    return step / or_one(model.norms)


def _unit(model: "ResidualModel", j: int) -> Array:
    return np.eye(1, len(model.x), j)[0]
