"""Σ weight·loss(score, value) over the observed cells, plus ½Σ penalty·factor², for the optimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, xlogy

from gnopt.backend import Array, namespace
from gnopt.kernels.sparse_sweep import VALUES, sweep, with_values
from gnopt.matrices.base import Costs
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import StackedJacobian
from gnopt.optimize.problem import LocalModel, Step, Verdict
from gnopt.optimize.systems import KrylovSystem
from gnopt.problems.factorization.jacobian import FactorJacobian, spread
from gnopt.solvers.approximation import Settings
from gnopt.storage import array_digest

CELL_LOSSES: dict[str, Callable[[Array, Array], tuple[Array, Array, Array]]] = {
    "squared": lambda p, x: ((p - x) ** 2 / 2, p - x, np.ones_like(p)),
    "logistic": lambda p, x: (
        x * np.logaddexp(0, -p) + (1 - x) * np.logaddexp(0, p),
        expit(p) - x,
        expit(p) * expit(-p),
    ),
    "poisson": lambda p, x: (p - x + xlogy(x, x / p), 1 - x / p, 1 / p),
}
"""Each gives the loss of score p for value x, which is 0 at best, its slope, and its expected curvature."""


@dataclass(frozen=True, eq=False)
class LowRank:
    """x is the rows of U and then of V, each followed by its offset if there are ``biases``.

    Under the Poisson loss x holds their logarithms. ``penalties`` has one number for each column.
    """

    cells: Any
    weights: Array
    loss: str
    biases: bool
    offset: float
    penalties: Array
    tol: float

    def grid(self, x: Array) -> Array:
        return (np.exp(x) if self.loss == "poisson" else x).reshape(sum(self.cells.shape), -1)

    def scores(self, grid: Array) -> Array:
        left, right = np.split(grid, [self.cells.shape[0]])
        if self.biases:
            left = np.hstack([left[:, :-1], np.ones_like(left[:, :1]), left[:, -1:]])
            right = np.hstack([right, np.ones_like(right[:, :1])])
        return sweep(VALUES, self.cells, *map(namespace(grid).ascontiguousarray, (left, right))) + self.offset

    def misfit(self, grid: Array) -> float:
        return float(np.sum(self.weights * CELL_LOSSES[self.loss](self.scores(grid), self.cells.data)[0]))

    def value(self, x: Array) -> float:
        return self.misfit(grid := self.grid(x)) + float(np.sum(self.penalties * grid**2)) / 2

    def linearize(self, x: Array, iteration: int) -> "FactorModel | None":
        model = FactorModel(self, x)
        return model if np.isfinite(model.slope) else None


class FactorModel(LocalModel):
    """Steps come from conjugate gradients, preconditioned by the exact block of each row and column."""

    def __init__(self, problem: LowRank, x: Array) -> None:
        self._problem, self.x, self.value, grid = problem, x, problem.value(x), problem.grid(x)
        scores, partners = problem.scores(grid), grid.copy()
        _, slopes, curvatures = (
            problem.weights * part for part in CELL_LOSSES[problem.loss](scores, problem.cells.data)
        )
        if problem.biases:
            partners[:, -1] = 1
        chain = grid if problem.loss == "poisson" else np.ones_like(grid)
        gradient = chain * (spread(problem.cells, slopes, partners) + problem.penalties * grid)
        # The exponential's own curvature is all that holds a factor on its way to zero.
        own = problem.penalties * chain**2 + (np.maximum(gradient, 0) if problem.loss == "poisson" else 0)
        jacobian = FactorJacobian(with_values(problem.cells, curvatures**0.5), partners, chain, own**0.5)
        costs = Costs(60 * problem.cells.nnz * grid.shape[1], 100)
        self.matrix = GramMatrix(
            StackedJacobian([jacobian], x.size, np.float64, namespace(x)),
            costs,
            lambda: {
                "factors": array_digest(x),
                "cells": array_digest(curvatures),
                "pattern": array_digest(problem.cells.indices),
            },
        )
        self._gradient, diagonal = gradient.ravel(), jacobian.gram_diagonal()
        self.curvature = 100 * float(diagonal.mean()) or 1.0
        self.slope = (
            float(np.sum(self._gradient**2 / np.where(diagonal > 0, diagonal, 1)) / (2 * self.value or 1))
            ** 0.5
        )
        errors = 1e-15 * (abs(scores) + abs(problem.offset))
        self._floor = float(np.sum(curvatures * errors**2))
        self.noise = 1e-15 * self.value + float(np.linalg.norm(slopes * errors)) + self._floor
        self._system = KrylovSystem(self.matrix, "units", Settings(), looseness=min(0.1, self.slope))

    def step(self, damping: float) -> Step:
        return self._system.descend(self._gradient, damping)

    def verdict(self, stuck: bool) -> Verdict | None:
        if self.value <= self._floor:
            return Verdict(True, "the loss is zero to rounding")
        if self.slope <= self._problem.tol or (stuck and self.slope**2 * self.value <= 1e3 * self.noise):
            return Verdict(True, "the gradient is zero to the tolerance, or to rounding")
        return Verdict(False, "no step lowers the loss, though its gradient is not zero") if stuck else None
