"""A factorisation, as the optimiser sees it: f = Σ weight·loss(score, value) + ½Σ penalty·factor².

The sum is over the observed cells, and the score of cell (i, j) is U[i]·V[j] plus any offsets. Damped
Gauss-Newton steps move U and V together, as in Buchanan and Fitzgibbon, "Damped Newton algorithms for matrix
factorization with missing data", 2005. They come from conjugate gradients. The preconditioner is the k × k
block of each row and each column, which is what alternating least squares would solve with.

With ranks, x and every grid hold only this rank's units (see share.py), and every number is a sum over all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import VALUES, sweep
from gnopt.matrices.base import Costs
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import StackedJacobian
from gnopt.optimize.levenberg_marquardt import Outcome, State, minimize
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.problems.factorization.cells import CELL_LOSSES
from gnopt.problems.factorization.jacobian import FactorJacobian
from gnopt.problems.factorization.share import Share, Sides
from gnopt.problems.factorization.steps import DividedCurvature
from gnopt.storage import array_digest

_ROUNDING = 1e-15
"""The relative error of a score or of the objective: a few roundings in float64."""

_STUCK_MARGIN = 1e3
"""Where no step helps, a point is a minimum if the promised decrease is within this many rounding errors."""

_LOOSEST_SOLVE = 0.1
"""A step may leave this share of its decrease. Near the minimum it leaves less, to converge superlinearly."""

_FIRST_CURVATURE = 100
"""The first damping is in proportion to this many mean diagonal entries, as the start is only rough."""

# The costs by which solvers plan: of a product for each cell and column of the grid, and of an entry.
_PRODUCT_COST = 60
_ENTRY_COST = 100


class Penalties(NamedTuple):
    factors: float
    biases: float

    @classmethod
    def of(cls, factors: float, biases: float | None) -> "Penalties":
        """Unless the biases have a penalty of their own, they have the factors'."""
        return cls(factors, factors if biases is None else biases)


@dataclass(frozen=True, eq=False)
class LowRank:
    """x is the rows of U and then of V, each followed by its offset if there are ``biases``.

    Under the Poisson loss x holds their logarithms. ``penalties`` has one number for each column of the grid.
    """

    share: Share
    weights: Array
    loss: str
    biases: bool
    offset: float
    penalties: Array
    tol: float

    def under(self, penalties: Penalties) -> "LowRank":
        """Return the problem with these penalties."""
        by_column = namespace(self.penalties).full(len(self.penalties), penalties.factors, float)
        if self.biases:
            by_column[-1] = penalties.biases
        return replace(self, penalties=by_column)

    def grid(self, x: Array) -> Array:
        """Return U above V, of shape (units, k), with the offsets as the last column if there are any."""
        if self.loss == "poisson":
            x = np.exp(x)
        return x.reshape(self.share.units, len(self.penalties))

    def partners(self, factors: Array) -> Array:
        """Return a score's derivatives by the other side's factors, which are these, and by its offset."""
        if not self.biases:
            return factors
        partners = factors.copy()
        partners[:, -1] = 1
        return partners

    def scores(self, factors: Sides) -> Array:
        """Return the score of each of this rank's cells."""
        left, right = factors
        if self.biases:  # [u, 1, a]·[v, b, 1] = u·v + b + a
            left = np.hstack([left[:, :-1], np.ones_like(left[:, :1]), left[:, -1:]])
            right = np.hstack([right, np.ones_like(right[:, :1])])
        xp = namespace(left)
        products = sweep(VALUES, self.share.cells, xp.ascontiguousarray(left), xp.ascontiguousarray(right))
        return products + self.offset

    def misfit(self, grid: Array) -> float:
        """Return the objective without its penalties."""
        scores = self.scores(self.share.sides(grid))
        losses = CELL_LOSSES[self.loss](scores, self.share.cells.data).losses
        return self.share.total(self.weights * losses)

    def penalty(self, grid: Array) -> float:
        return self.share.total(self.penalties * grid**2) / 2

    def value(self, x: Array) -> float:
        grid = self.grid(x)
        return self.misfit(grid) + self.penalty(grid)

    def linearize(self, x: Array, iteration: int) -> "FactorModel | None":
        model = FactorModel(self, x)
        return model if np.isfinite(model.slope) else None


def descend(
    problem: LowRank,
    penalties: Penalties,
    state: State,
    max_iterations: int,
    should_stop: Callable[[State], bool] = lambda state: False,
) -> Outcome:
    """Minimise the problem under these penalties, from ``state``, which is updated."""
    problem = problem.under(penalties)
    first = problem.linearize(state.x, 0)
    if first is None:
        raise InputError("the loss or its gradient overflows; scale the values down")
    return minimize(problem, first, state, max_iterations, should_stop)


class FactorModel(LocalModel):
    """The quadratic model at x. ``slope`` is √(Σ gᵢ²/Kᵢᵢ ÷ 2f), the size of the gradient without units."""

    def __init__(self, problem: LowRank, x: Array) -> None:
        self._problem = problem
        self.x = x
        share = problem.share
        grid = problem.grid(x)
        factors = share.sides(grid)
        scores = problem.scores(factors)
        terms = CELL_LOSSES[problem.loss](scores, share.cells.data)
        self.value = share.total(problem.weights * terms.losses) + problem.penalty(grid)
        slopes = problem.weights * terms.slopes
        curvatures = problem.weights * terms.curvatures
        del terms
        self._gradient, self._K = _gradient_and_curvature(problem, grid, factors, slopes, curvatures)

        diagonal = self._K.own_diagonal()
        mean_diagonal = share.total(diagonal) / (sum(share.shape) * grid.shape[1])
        self.curvature = _nonzero(_FIRST_CURVATURE * mean_diagonal)
        scaled_gradient_squared = share.total(self._gradient**2 / np.where(diagonal > 0, diagonal, 1))
        self.slope = math.sqrt(abs(scaled_gradient_squared / _nonzero(2 * self.value)))

        # Rounding in the scores reaches the value through the slopes, and at a perfect fit the curvatures.
        score_errors = _ROUNDING * (abs(scores) + abs(problem.offset))
        self._least_value = share.total(curvatures * score_errors**2)
        through_slopes = math.sqrt(share.total((slopes * score_errors) ** 2))
        self.noise = _ROUNDING * self.value + through_slopes + self._least_value

    def step(self, damping: float) -> Step:
        return self._K.descend(self._gradient, damping, looseness=min(_LOOSEST_SOLVE, self.slope))

    def users_matrix(self, factors: Array) -> GramMatrix:
        """Return K for whole vectors in the user's order, given ``factors``, the whole grid in that order."""
        problem = self._problem
        share = problem.share
        comm = share.comm
        roots = share.users_matrix(self._K.curvatures**0.5)
        penalty_roots = share.users_grid(self._K.penalties**0.5)
        slopes = _slopes_by_x(problem, factors)
        own = FactorJacobian(
            roots, problem.partners(factors), slopes, penalty_roots, comm.share(factors.size)
        )

        def origin() -> dict[str, str]:
            arrays = {"cells": roots.data, "pattern": roots.indices}
            of_ranks = {name: comm.gather(array_digest(array)) for name, array in arrays.items()}
            digests = {name: array_digest(np.array(theirs)) for name, theirs in of_ranks.items()}
            return {"factors": array_digest(factors), **digests}

        costs = Costs(_PRODUCT_COST * share.total_cells * factors.shape[1], _ENTRY_COST)
        jacobian = StackedJacobian([own], factors.size, np.float64, own.xp)
        return GramMatrix(jacobian, costs, origin, comm=comm)

    def verdict(self, stuck: bool) -> Verdict | None:
        if self.value <= self._least_value:
            return Verdict(True, "the loss is zero to rounding")
        promised_decrease = self.slope**2 * self.value
        is_lost_in_rounding = stuck and promised_decrease <= _STUCK_MARGIN * self.noise
        if self.slope <= self._problem.tol or is_lost_in_rounding:
            return Verdict(True, "the gradient is zero to the tolerance, or to rounding")
        if stuck:
            return Verdict(False, "no step lowers the loss, though its gradient is not zero")
        return None


def _gradient_and_curvature(
    problem: LowRank, grid: Array, factors: Sides, slopes: Array, curvatures: Array
) -> tuple[Array, DividedCurvature]:
    """Return the gradient in x, and K, from the slope and curvature in each cell's score."""
    partners = Sides(*map(problem.partners, factors))
    grid_by_x = _slopes_by_x(problem, grid)
    gradient = grid_by_x * (problem.share.partner_sums(slopes, partners) + problem.penalties * grid)

    diagonal = problem.penalties * grid_by_x**2
    if problem.loss == "poisson":
        # The exponential's own curvature is all that holds a factor on its way to zero.
        diagonal += np.maximum(gradient, 0)
    return gradient.ravel(), DividedCurvature(problem.share, curvatures, partners, grid_by_x, diagonal)


def _slopes_by_x(problem: LowRank, grid: Array) -> Array:
    """Return the derivative of each entry of the grid by its parameter."""
    if problem.loss == "poisson":
        return grid
    return np.ones_like(grid)


def _nonzero(scale: float) -> float:
    return 1.0 if scale == 0 else scale
