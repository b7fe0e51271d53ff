"""(K + λI)⁻¹B by conjugate gradients, with a certificate of its accuracy.

For any x with residual r = b − (K + λI)x, the error e of x has the energy eᵀ(K + λI)e ≤ ‖r‖²/λ, and bᵀx + xᵀr
falls short of bᵀ(K + λI)⁻¹b by exactly that energy. So the residual certifies the result, and the solves need
only half of its digits. A sample of A's rows, where it pays, preconditions them and gives a tighter bound.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gnopt.backend import Array, batches
from gnopt.errors import ConvergenceError
from gnopt.problems.uncertainty.inverse import sample_size
from gnopt.problems.uncertainty.inverse.base import ENTRIES_AT_ONCE, Inverse
from gnopt.problems.uncertainty.inverse.row_sample import RowSample, reusable, row_sample
from gnopt.problems.uncertainty.inverse.sample_solve import solved_by_sample
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.solve import solve

ITERATIVE_CONDITION = 1e11
"""The largest tr K/λ at which conjugate gradients still reach a relative residual of 10⁻⁴ in float64."""

_REFINEMENTS = 5
_TIGHTEST_REFINEMENT = 1e-6

_FEWEST_FOR_SOLVES = 1000
"""So many rows cost next to nothing, and few iterations are left however small the effective dimension."""

_LARGEST_SOLVING_WEIGHT = 6
"""Heavier rows loosen the bound on the error. On a classifier, this limit saved two steps of nine."""


@dataclass
class IterativeInverse(Inverse):
    """The part of an exact inverse that iterates, with what it keeps from one solve for the next."""

    preconditioner: Approximation | None = None
    sample: RowSample | None = None
    is_sample_useless: bool = False

    def with_damping(self, damping: float) -> Self:
        kept = self.preconditioner
        if kept is not None and kept.built_by.has_rank:  # Its rank was chosen for the old λ.
            kept = None
        is_sample_useless = self.is_sample_useless and damping <= self.damping
        return replace(self, damping=damping, preconditioner=kept, is_sample_useless=is_sample_useless)

    def _certified(self, B: Array, tolerance: float) -> tuple[Array, Array]:
        """Return X and its residual, refined until the energy of each column's error is within bounds."""
        sample = self._sample_for_solves(B.shape[1])
        if sample is not None:
            found = solved_by_sample(sample, self.given, B, tolerance)
            if found is not None:
                return found
            self._give_up_sample()
        x, _ = self._iterated(B, tolerance**0.5 / 10)
        return self._refined(B, x, tolerance)

    def _certified_with_residual(self, B: Array, tolerance: float, residual_rtol: float) -> Array:
        """Return such an X, whose relative residual is also within ``residual_rtol`` if rounding allows."""
        x, worst_residual = self._iterated(B, min(residual_rtol, tolerance**0.5 / 10))
        # So small a residual is often a certificate by its norm alone, which saves a product in float64.
        energies, squared_norms = DampedMatrix(self.K, self.damping).dots((x, B), (B, B))
        if (worst_residual**2 * squared_norms / self.damping <= tolerance * energies).all():
            return x
        return self._refined(B, x, tolerance)[0]

    def _refined(self, B: Array, x: Array, tolerance: float) -> tuple[Array, Array]:
        """Return what ``_certified`` does, from a first solution x, by ``solve``."""
        K = self.K
        M = DampedMatrix(K, self.damping)
        residual = K.xp.zeros_like(B)
        unsure = np.arange(B.shape[1])
        for _ in range(_REFINEMENTS):
            residual[:, unsure] = M.residual(B[:, unsure], x[:, unsure])
            energies, squared_residuals = M.dots((x, B + residual), (residual, residual))
            allowed = tolerance * abs(energies)
            error_bounds = squared_residuals / self.damping
            unsure = np.flatnonzero(error_bounds > allowed)
            if not len(unsure):
                return x, residual
            # The bound is quadratic in the residual. Aim at half of what it allows.
            reduction = np.sqrt(allowed[unsure] / error_bounds[unsure]).min() / 2
            x[:, unsure] += self._iterated(residual[:, unsure], max(reduction, _TIGHTEST_REFINEMENT))[0]
        raise self.rounding_failure(tolerance)

    def _iterated(self, B: Array, rtol: float) -> tuple[Array, float]:
        """Return X by ``solve``, and the worst relative residual."""
        pieces = []
        worst_residual = 0.0
        for part in batches(B.shape[1], ENTRIES_AT_ONCE // len(B)):
            try:
                solution = solve(
                    self.K,
                    B[:, part],
                    damping=self.damping,
                    rtol=rtol,
                    preconditioner=self.preconditioner,
                    max_bytes=self.settings.max_bytes,
                    seed=self.settings.seed,
                )
            except ConvergenceError as miss:  # The certificate may hold all the same, and has the last word.
                solution = miss.solution
            if not solution.preconditioner.built_by.is_identity:
                self.preconditioner = solution.preconditioner
            pieces.append(solution.x)
            worst_residual = max(worst_residual, solution.residual)
        return self.K.xp.hstack(pieces), worst_residual

    def _sample_for_solves(self, columns: int) -> RowSample | None:
        """Return a sample that preconditions so many solves, unless another way is likely to be quicker."""
        if self.sample is None or self.sample.damping != self.damping:
            if self.preconditioner is not None or self.is_sample_useless:
                return None
            most = sample_size.rows_for_solves(self.K, self.damping, self.settings, columns)
            if most == 0:
                return None
            self.sample = reusable(self.sample, self.damping, most)
            if self.sample is None:  # A rejected one has been freed by now.
                self.sample = row_sample(
                    self.given,
                    self.damping,
                    _FEWEST_FOR_SOLVES,
                    most,
                    self.settings.seed,
                    _LARGEST_SOLVING_WEIGHT,
                )
        if self.sample.is_too_small:
            self._give_up_sample()
        return self.sample

    def _give_up_sample(self) -> None:
        self.sample = None
        self.is_sample_useless = True
