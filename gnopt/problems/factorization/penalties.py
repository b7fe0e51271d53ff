"""Choosing the penalties that best predict held-out cells.

The search follows the regularisation path down from the penalty at which the factors vanish. Each trial is a
short fit that starts from the one before, as in Mazumder, Hastie and Tibshirani, "Spectral regularization
algorithms for learning large incomplete matrices", 2010.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.optimize.levenberg_marquardt import State
from gnopt.problems.factorization.problem import LowRank, Penalties, descend
from gnopt.problems.factorization.share import Share
from gnopt.problems.factorization.start import Start

_CELLS_PER_HELD_OUT = 10

_LONGEST_DRAW = 1_000_003
"""The choice of held-out cells repeats after so many, so that no rank draws for all cells. It is a prime, and
so does not fall on the same columns in every row of a full matrix."""

_TRIAL_ITERATIONS = 8
"""A trial starts near its answer, and only has to be ranked against the others."""

_PUSH = 0.1
"""A factor that a strong penalty has emptied is at a saddle. Mixing in this share of the start frees it."""

# The penalty falls in short steps, so as not to pass over the best. It takes long ones while the held-out
# error still halves, or once it is faint beside the strongest: both are signs of data with little noise.
_SHORT_STEP = 1.5
_LONG_STEP = 10
_FAINT_SHARE = 1e-3
_LEAST_SHARE = 1e-12

# Short fits are a little erratic, so the search ends only after this many trials in turn are clearly worse.
_PATIENCE = 2
_CLEARLY_WORSE = 1.001

_MOST_BIAS_HALVINGS = 4


class Trial(NamedTuple):
    """The loss on the held-out cells, of the parameters x that these penalties gave."""

    error: float
    penalties: Penalties
    x: Array


def chosen_penalties(
    problem: LowRank, start: Start, of_biases: float | None, rng: np.random.Generator
) -> tuple[Penalties, Array]:
    """Return the best penalties, and an x from which to fit with them. ``of_biases`` may fix that one."""
    search = _Search(problem, start, rng)
    best = search.along_the_path(of_biases)
    if problem.biases and of_biases is None:
        best = search.with_lower_bias_penalty(best)
    return best.penalties, search.pushed(best.x)


def held_out_cells(share: Share, rng: np.random.Generator) -> Array:
    """Return whether each of this rank's cells is held out. Any rank would say the same of a cell."""
    period = min(share.total_cells, _LONGEST_DRAW)
    is_held_out = rng.permutation(period) % _CELLS_PER_HELD_OUT == 0
    return is_held_out[share.cell_numbers() % period]


class _Search:
    """The problem twice: with weight on only the cells that trials fit, and on only those that judge them."""

    def __init__(self, problem: LowRank, start: Start, rng: np.random.Generator) -> None:
        is_held_out = namespace(start.x).asarray(held_out_cells(problem.share, rng))
        self._fitted = replace(problem, weights=problem.weights * ~is_held_out)
        self._held_out = replace(problem, weights=problem.weights * is_held_out)
        self._start = start

    def along_the_path(self, of_biases: float | None) -> Trial:
        """Lower the penalty until the held-out error rises, and return the best trial."""
        strongest = self._start.strongest_penalty
        best = Trial(np.inf, Penalties(strongest, strongest), self._start.x)
        latest = best
        penalty = strongest
        times_worse = 0
        while times_worse < _PATIENCE and penalty > _LEAST_SHARE * strongest:
            latest = self._trial(Penalties.of(penalty, of_biases), latest.x)
            if latest.error > _CLEARLY_WORSE * best.error:
                times_worse += 1
            else:
                times_worse = 0

            has_halved = np.isfinite(best.error) and latest.error < best.error / 2
            if has_halved or penalty < _FAINT_SHARE * strongest:
                penalty /= _LONG_STEP
            else:
                penalty /= _SHORT_STEP
            if latest.error <= best.error:
                best = latest
        return best

    def with_lower_bias_penalty(self, best: Trial) -> Trial:
        """Halve the biases' penalty for as long as that helps."""
        for _ in range(_MOST_BIAS_HALVINGS):
            halved = Penalties(best.penalties.factors, best.penalties.biases / 2)
            trial = self._trial(halved, best.x)
            if not trial.error < best.error:
                break
            best = trial
        return best

    def pushed(self, x: Array) -> Array:
        return (1 - _PUSH) * x + _PUSH * self._start.x

    def _trial(self, penalties: Penalties, x: Array) -> Trial:
        outcome = descend(self._fitted, penalties, State(self.pushed(x)), _TRIAL_ITERATIONS)
        x = outcome.model.x
        return Trial(self._held_out.misfit(self._held_out.grid(x)), penalties, x)
