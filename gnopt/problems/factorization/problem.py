"""A factorisation, as the optimiser sees it: f = Σ weight·loss(score, value) + ½Σ penalty·factor².

The sum is over the observed cells, and the score of cell (i, j) is U[i]·V[j] plus any offsets. Damped
Gauss-Newton steps move U and V together, as in Buchanan and Fitzgibbon, "Damped Newton algorithms for matrix
factorization with missing data", 2005. They come from conjugate gradients. The preconditioner is the k × k
block of each row and each column, which is what alternating least squares would solve with.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Sparse, namespace
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import VALUES, sweep, with_values
from gnopt.matrices.base import Costs
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import StackedJacobian
from gnopt.optimize.levenberg_marquardt import Outcome, State, minimize
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.optimize.systems import KrylovSystem
from gnopt.problems.factorization.cells import CELL_LOSSES
from gnopt.problems.factorization.jacobian import FactorJacobian, partner_sums
from gnopt.solvers.approximation import Settings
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

    cells: Sparse
    weights: Array
    loss: str
    biases: bool
    offset: float
    penalties: Array
    tol: float

    def under(self, penalties: Penalties, x: Array) -> "LowRank":
        """Return the problem with these penalties, for parameters of the size of x."""
        columns = x.size // sum(self.cells.shape)
        by_column = namespace(x).full(columns, penalties.factors, float)
        if self.biases:
            by_column[-1] = penalties.biases
        return replace(self, penalties=by_column)

    def grid(self, x: Array) -> Array:
        """Return U above V, of shape (m + n, k), with the offsets as the last column if there are any."""
        if self.loss == "poisson":
            x = np.exp(x)
        return x.reshape(sum(self.cells.shape), -1)

    def scores(self, grid: Array) -> Array:
        """Return the score of each observed cell."""
        left, right = np.split(grid, [self.cells.shape[0]])
        if self.biases:  # [u, 1, a]·[v, b, 1] = u·v + b + a
            left = np.hstack([left[:, :-1], np.ones_like(left[:, :1]), left[:, -1:]])
            right = np.hstack([right, np.ones_like(right[:, :1])])
        xp = namespace(grid)
        products = sweep(VALUES, self.cells, xp.ascontiguousarray(left), xp.ascontiguousarray(right))
        return products + self.offset

    def misfit(self, grid: Array) -> float:
        """Return the objective without its penalties."""
        losses = CELL_LOSSES[self.loss](self.scores(grid), self.cells.data).losses
        return float(np.sum(self.weights * losses))

    def value(self, x: Array) -> float:
        grid = self.grid(x)
        return self.misfit(grid) + float(np.sum(self.penalties * grid**2)) / 2

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """Return the objective's slope and its expected curvature in each score."""
        terms = CELL_LOSSES[self.loss](scores, self.cells.data)
        return self.weights * terms.slopes, self.weights * terms.curvatures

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
    problem = problem.under(penalties, state.x)
    first = problem.linearize(state.x, 0)
    if first is None:
        raise InputError("the loss or its gradient overflows; scale the values down")
    return minimize(problem, first, state, max_iterations, should_stop)


class FactorModel(LocalModel):
    """The quadratic model at x. ``slope`` is √(Σ gᵢ²/Kᵢᵢ ÷ 2f), the size of the gradient without units."""

    def __init__(self, problem: LowRank, x: Array) -> None:
        self._problem = problem
        self.x = x
        self.value = problem.value(x)
        grid = problem.grid(x)
        scores = problem.scores(grid)
        slopes, curvatures = problem.derivatives(scores)
        self._gradient, jacobian = _gradient_and_jacobian(problem, grid, slopes, curvatures)

        def origin() -> dict[str, str]:
            return {
                "factors": array_digest(x),
                "cells": array_digest(curvatures),
                "pattern": array_digest(problem.cells.indices),
            }

        costs = Costs(_PRODUCT_COST * problem.cells.nnz * grid.shape[1], _ENTRY_COST)
        self.matrix = GramMatrix(StackedJacobian([jacobian], x.size, np.float64, namespace(x)), costs, origin)

        diagonal = jacobian.gram_diagonal()
        self.curvature = _nonzero(_FIRST_CURVATURE * float(diagonal.mean()))
        scaled_gradient_squared = np.sum(self._gradient**2 / np.where(diagonal > 0, diagonal, 1))
        self.slope = float(scaled_gradient_squared / _nonzero(2 * self.value)) ** 0.5

        # Rounding in the scores reaches the value through the slopes, and at a perfect fit the curvatures.
        score_errors = _ROUNDING * (abs(scores) + abs(problem.offset))
        self._least_value = float(np.sum(curvatures * score_errors**2))
        self.noise = _ROUNDING * self.value + float(np.linalg.norm(slopes * score_errors)) + self._least_value
        self._system = KrylovSystem(
            self.matrix, "units", Settings(), looseness=min(_LOOSEST_SOLVE, self.slope)
        )

    def step(self, damping: float) -> Step:
        return self._system.descend(self._gradient, damping)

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


def _gradient_and_jacobian(
    problem: LowRank, grid: Array, slopes: Array, curvatures: Array
) -> tuple[Array, FactorJacobian]:
    """Return the gradient in x, and the A of K = AᵀA, from the slope and curvature in each cell's score."""
    # A score's derivative by one of its factors is the other factor, and by an offset it is 1.
    partners = grid.copy()
    if problem.biases:
        partners[:, -1] = 1
    is_logarithmic = problem.loss == "poisson"
    grid_by_x = grid if is_logarithmic else np.ones_like(grid)
    gradient = grid_by_x * (partner_sums(problem.cells, slopes, partners) + problem.penalties * grid)

    diagonal = problem.penalties * grid_by_x**2
    if is_logarithmic:  # The exponential's own curvature is all that holds a factor on its way to zero.
        diagonal += np.maximum(gradient, 0)
    roots = with_values(problem.cells, curvatures**0.5)
    return gradient.ravel(), FactorJacobian(roots, partners, grid_by_x, diagonal**0.5)


def _nonzero(scale: float) -> float:
    return 1.0 if scale == 0 else scale
