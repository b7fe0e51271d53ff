"""Check a Jacobian against differences of the plain function, along a few random directions.

The Jacobian is contradicted when differences at two step lengths agree with each other far better than with
it. So roughness and kinks, which make differences disagree among themselves, do not count against it.
Long steps are tried first: at very short ones a bisection is flat, just as its trace claims.

A direction moves many parameters at once, each by enough to have the same effect, so that a right Jacobian
costs a few evaluations and no column can hide. Doubt is then narrowed down to a single column. Only there
can a wrong slope be told from a step that was too long for one parameter, such as a high frequency.

The margins and shares here are rules of thumb.
"""

import math
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache

import numpy as np
from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.kernels.agreement import agrees, norms_and_term_sizes, reaches
from gnopt.kernels.tall import sum_of_squares
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian, OperatorJacobian
from gnopt.problems.least_squares.differences import (
    Difference,
    Line,
    first_slopes,
    lines_within_bounds,
    parameter_lines,
    shrinking_differences,
)
from gnopt.problems.least_squares.residual import Residual

# How many times the uncertainty an error must be: over all entries, or in one, where chance plays more part.
_MARGIN = 3
_ENTRY_MARGIN = 100
# A parameter with less than this share of the others' effect gets a direction of its own.
_OWN_DIRECTION_SHARE = 1e-3
# If a direction settles nothing, up to this many of its parameters are worth checking in smaller groups.
_FEW_PARAMETERS = 32
# After this many comparisons a direction is no longer split, and its finding stands for all its parameters.
_MOST_COMPARISONS = 200
# An entry of r comes from many operations, so it is allowed this many roundings of its terms.
_ROUNDINGS_PER_ENTRY = 10
# A parameter moves by a random share of its reach, so that errors do not cancel, but by at least this.
_LEAST_SHARE = 0.5
# A disagreement in one column must show again when all the steps are scaled by this factor.
_REPEAT_SCALE = 0.8
# No entry of J·v is held to a size below this share of the largest, however small the typical one is.
_LEAST_ENTRY_SHARE = 1e-4
# A claimed change that r does not show at all is excused below this share of the intended effect,
# or below this many times the rounding of the difference.
_HIDDEN_EFFECT_SHARE = 0.1
_HIDDEN_ROUNDINGS = 1e3
# The two sides of the transpose test are long sums, so they are allowed at least this many roundings.
_ROUNDINGS_PER_PRODUCT = 100
# They are also random, and a random error seldom exceeds this many times its typical size.
_TRANSPOSE_MARGIN = 3


class _Finding(Enum):
    AGREES = auto()
    DISAGREES = auto()
    UNCLEAR = auto()


class JacobianCheck:
    """Compares J with the residual around x. ``tolerance`` is the relative error that J may have."""

    def __init__(
        self,
        residual: Residual,
        x: Array,
        r: Array,
        J: ExplicitJacobian,
        tolerance: float,
        is_differenced: bool = False,
    ) -> None:
        self._residual = residual
        self._x = x
        self._r = r
        self._J = J
        self._tolerance = tolerance
        if isinstance(J, DenseJacobian) and len(x) <= _FEW_PARAMETERS:
            self._norms, self._rounding_errors = norms_and_term_sizes(J.values, x)
        else:
            self._norms = J.column_norms()
            self._rounding_errors = J.term_sizes(x, self._norms)
        self._rounding_errors += abs(r)
        self._rounding_errors *= _ROUNDINGS_PER_ENTRY * residual.rounding
        # The change in r that a unit step in any one parameter should make.
        self._effect = max(math.sqrt(sum_of_squares(r)), _median(self._norms * abs(x))) or 1.0
        # A Jacobian from differences has the rounding errors of its own steps, ∛ε in ``quick_column``.
        self._own_step = residual.rounding ** (1 / 3) if is_differenced else np.inf
        self._comparisons = 0

    def wrong_column(self) -> int | None:
        """Return a parameter whose column differences contradict, or None."""
        # Most Jacobians pass at once where every parameter moves furthest, which leaves nothing to weigh.
        if all(map(self._agrees_at_once, self._lines_for(self._directions(least_size=1.0)))):
            return None
        for line in self.lines():
            column = self._wrong_column_along(line)
            if column is not None:
                return column
        return None

    def lines(self) -> Iterator[Line]:
        """Return lines along which every parameter has a visible effect, whatever its units."""
        relative, faint = self._directions(least_size=0.0)
        # A parameter that happens to be near zero is no guide to its own scale.
        absolute, _ = self._directions(least_size=1.0)
        return self._lines_for([relative, absolute, faint])

    def _directions(self, least_size: float) -> Array:
        """Return a random direction for all parameters, and one for those that it leaves faint."""
        moves = reaches(self._x, self._norms, self._effect, _OWN_DIRECTION_SHARE, least_size)
        return moves * _random_shares(len(self._x), seed=int(least_size))

    def _lines_for(self, directions: Iterable[Array]) -> Iterator[Line]:
        for direction in directions:
            if not np.count_nonzero(direction):
                continue
            if self._residual.is_bounded:
                yield from lines_within_bounds(self._residual, self._x, direction)
            else:
                yield Line(direction, is_one_sided=False)

    def _wrong_column_along(self, line: Line) -> int | None:
        """Return a wrong column among those that the line moves, by halving them, or None.

        Once the comparisons are used up, the first of a group that disagrees is named, and may be innocent.
        """
        moved = line.direction.nonzero()[0]
        if len(moved) == 1:
            return int(moved[0]) if self._is_wrong_alone(line, moved[0]) else None
        finding = self._compare(line, is_one_column=False)
        if finding is _Finding.AGREES:
            return None
        if self._comparisons > _MOST_COMPARISONS:
            return int(moved[0]) if finding is _Finding.DISAGREES else None
        if finding is _Finding.UNCLEAR and len(moved) > _FEW_PARAMETERS:
            return None
        for half in np.array_split(moved, 2):
            direction = np.zeros(len(self._x))
            direction[half] = line.direction[half]
            column = self._wrong_column_along(Line(direction, line.is_one_sided))
            if column is not None:
                return column
        return None

    def _is_wrong_alone(self, line: Line, j: int) -> bool:
        longer_lines = parameter_lines(self._residual, self._x, j, extent=abs(line.direction[j]))
        for candidate in [line, *longer_lines]:
            finding = self._compare(candidate, is_one_column=True)
            if finding is _Finding.AGREES:
                return False
            # With noise in only a few entries, two steps can agree by chance. Other steps will not repeat it.
            repeat = candidate._replace(direction=_REPEAT_SCALE * candidate.direction)
            if finding is _Finding.DISAGREES and self._compare(repeat, is_one_column=True) is finding:
                return True
        return False

    def _compare(self, line: Line, is_one_column: bool) -> _Finding:
        self._comparisons += 1
        claimed = self._J.apply(line.direction)
        if isinstance(self._J, OperatorJacobian) and not self._transpose_agrees(line.direction, claimed):
            return _Finding.DISAGREES
        sizes = abs(claimed) + _typical(abs(claimed)) + _LEAST_ENTRY_SHARE * abs(claimed).max()
        least_uncertainty = np.inf
        has_met_roughness = False
        for difference in shrinking_differences(self._residual, self._x, self._r, line):
            if self._agrees(difference.slope, claimed, difference.length):
                # Below the scale of some roughness, this may be only the tread of one stair.
                return _Finding.UNCLEAR if has_met_roughness else _Finding.AGREES
            rounding = self._rounding_errors / min(difference.length, self._own_step)
            tolerable = self._tolerance * sizes + rounding
            has_met_roughness |= bool(norm(difference.uncertainty) > least_uncertainty)
            least_uncertainty = min(least_uncertainty, float(norm(difference.uncertainty)))
            if not difference.coarse.any() and not difference.uncertainty.any():
                # Nothing changed. A faint effect may be lost in rounding inside the function; no other can.
                could_hide = max(_HIDDEN_EFFECT_SHARE * self._effect, _HIDDEN_ROUNDINGS * norm(rounding))
                return _Finding.UNCLEAR if norm(claimed) < could_hide else _Finding.DISAGREES
            if _contradicts(difference, claimed, tolerable, is_one_column):
                return _Finding.DISAGREES
        return _Finding.UNCLEAR

    def _agrees_at_once(self, line: Line) -> bool:
        claimed = self._J.apply(line.direction)
        if isinstance(self._J, OperatorJacobian) and not self._transpose_agrees(line.direction, claimed):
            return False
        slopes = first_slopes(self._residual, self._x, self._r, line)
        return any(self._agrees(slope, claimed, length) for length, slope in slopes)

    def _agrees(self, slope: Array, claimed: Array, length: float) -> bool:
        """An entry that is small only because its terms cancel is still held to the size of the others."""
        step = min(length, self._own_step)
        return bool(agrees(slope, claimed, self._tolerance, _LEAST_ENTRY_SHARE, self._rounding_errors, step))

    def _transpose_agrees(self, direction: Array, image: Array) -> bool:
        """Return whether (Jᵀu)·v = u·(Jv) for a random u. An operator's two products are separate code."""
        u = np.random.default_rng(1).standard_normal(len(image))
        terms = self._J.apply_transpose(u) * direction
        tolerance = max(self._tolerance, _ROUNDINGS_PER_PRODUCT * self._residual.rounding)
        mismatch = abs(terms.sum() - u @ image)
        return bool(mismatch <= _TRANSPOSE_MARGIN * tolerance * (norm(terms) + norm(image)))


@lru_cache(maxsize=2)
def _random_shares(count: int, seed: int) -> Array:
    """Return signed shares of the reaches of two directions. Seeding takes as long as a small check."""
    rng = np.random.default_rng(seed)
    return rng.uniform(_LEAST_SHARE, 1, (2, count)) * np.sign(rng.random((2, count)) - 0.5)


def _contradicts(difference: Difference, claimed: Array, tolerable: Array, is_one_column: bool) -> bool:
    """Return whether the claimed slope is off by far more than the difference is uncertain."""
    # The longer step suffers least from roughness, and its truncation error is within the uncertainty.
    excess = np.maximum(abs(difference.coarse - claimed) - tolerable, 0)
    # Doubt about a group only leads to a closer look. One column is condemned only by steps that suit it.
    is_admissible = difference.is_resolved or not is_one_column
    if is_admissible and norm(excess) > _MARGIN * norm(difference.uncertainty):
        return True
    # A few kinked or heavily weighted entries can dominate those norms, and hide an error in the rest.
    uncertainty = _ENTRY_MARGIN * (difference.uncertainty + _typical(difference.uncertainty))
    is_wrong = excess > uncertainty
    if is_one_column:
        is_wrong &= abs(difference.coarse) > uncertainty
    return bool(is_wrong.any())


def _typical(sizes: Array) -> float:
    """Return the middle one of the sizes that are not zero."""
    positive = sizes[sizes > 0]
    middle = len(positive) // 2
    return float(np.partition(positive, middle)[middle]) if len(positive) else 0.0


def _median(values: Array) -> float:
    """NumPy's own takes ten times as long for a few values."""
    ordered = np.sort(values)
    return (ordered.item(len(ordered) // 2) + ordered.item((len(ordered) - 1) // 2)) / 2
