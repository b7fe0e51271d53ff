"""Conjugate gradients inside iterative refinement, so that the residual which is reported is the true one.

The residual that the recurrence updates drifts from b − Mx by rounding. So when a round of conjugate
gradients ends, the true residual is computed, and a new round starts from it for as long as that helps.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gnopt.backend import Array, by_columns
from gnopt.progress import progress_bar
from gnopt.solvers import block_cg, cg, mixed_precision
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.mixed_precision import RoughMatrix
from gnopt.solvers.switching import Candidate, should_switch

_TARGET_MARGIN = 0.95
"""The recurrence aims a little below the tolerance, so that a slight drift does not cost another round."""

_DEEPEST_REDUCTION = 1e-15
"""A round that has cut the residual by this factor has reached the rounding of float64."""

_USEFUL_ROUND = 0.9
"""A round that leaves more than this share of the true residual shows that rounding allows no more."""

_PATIENCE = 100
_PATIENCE_PER_UNKNOWN = 5
"""A round ends after so many iterations without a new lowest residual. With an inexact preconditioner the
residual can plateau for p iterations even without rounding, so it then gets a few times p more."""


class Refinement:
    """The best x so far for M·x = b, of shape (p, k). Preconditioners may take turns to improve it.

    ``history`` has the recurrence's worst relative residual at the start and after each iteration.
    If M has a ``rough`` form, the rounds of a suitable preconditioner use that for as long as it serves.
    So it is with blocks, for many columns.
    """

    def __init__(
        self,
        M: cg.DampedMatrix,
        b: Array,
        rtol: float,
        max_iterations: int,
        rough: RoughMatrix | None = None,
    ) -> None:
        xp = M.K.xp
        self.M = M
        self._rough = rough
        self._rtol = rtol
        self._max_iterations = max_iterations
        self._uses_blocks = block_cg.pays(M, b.shape[1])
        if self._uses_blocks:
            b = by_columns(b)

        # Each column is divided by a power of 2, which is exact, so that no square overflows or underflows.
        peaks = xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
        self._scales = xp.exp2(xp.floor(xp.log2(peaks)))
        self._b = b / self._scales
        norms = M.norms(self._b)
        self._b_norms = np.where(norms > 0, norms, 1)

        self._x = xp.zeros_like(b)
        self._residual = self._copied(self._b)
        self._relative_residuals = norms / self._b_norms
        self.history = [self.worst_residual]

    @property
    def worst_residual(self) -> float:
        """The largest true ‖b − Mx‖/‖b‖ among the columns."""
        return float(self._relative_residuals.max(initial=0))

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    @property
    def is_finished(self) -> bool:
        """Whether x meets the tolerance, or no iterations are left."""
        return self.worst_residual <= self._rtol or self.iterations >= self._max_iterations

    def solution(self) -> Array:
        return self._x * self._scales

    def scout(self) -> "Refinement | None":
        """Return a refinement of one mixture of the columns, if they are so many that a trial is dear."""
        if not self._uses_blocks:
            return None
        weights = np.random.default_rng(0).standard_normal(len(self._b_norms)) / self._b_norms
        mixture = self.M.agreed(self._b @ weights[:, None])
        return Refinement(self.M, mixture, self._rtol, self._max_iterations, self._rough)

    def run(self, P: Approximation, fallback: Candidate | None = None) -> None:
        """Improve x with P until it is finished, or stalls, or the ``fallback`` promises to be quicker."""
        while not self.is_finished:
            rough = self._rough
            if rough is not None and not rough.suits(P, is_trial=fallback is not None):
                rough = None
            residual_before = self.worst_residual
            x, wants_switch = self._one_round(P, fallback, rough)
            self._keep_improved_columns(x)
            if wants_switch:
                return
            if self.worst_residual > _USEFUL_ROUND * residual_before:
                if rough is not None:
                    self._rough = None
                elif self._uses_blocks:
                    self._uses_blocks = False
                else:
                    return

    def _copied(self, vectors: Array) -> Array:
        """A block's products read each column whole. A GPU's recurrence needs rows."""
        if self._uses_blocks:
            return vectors.copy(order="F")
        return vectors.copy()

    def _keep_improved_columns(self, x: Array) -> None:
        x = self.M.agreed(x)
        if not (x != self._x).any():  # As after a trial whose residual only rose. This saves a product.
            return
        residual = self.M.residual(self._b, x)
        relative_residuals = self.M.norms(residual) / self._b_norms
        improved = np.flatnonzero(relative_residuals < self._relative_residuals)
        self._x[:, improved] = x[:, improved]
        self._residual[:, improved] = residual[:, improved]
        self._relative_residuals[improved] = relative_residuals[improved]

    def _one_round(
        self, P: Approximation, fallback: Candidate | None, rough: RoughMatrix | None
    ) -> tuple[Array, bool]:
        """Run conjugate gradients from x. Return each column's best iterate, and whether to switch."""
        patience = _PATIENCE
        if not P.built_by.is_exact:
            patience += _PATIENCE_PER_UNKNOWN * P.shape[0]

        # The residual's norm does not fall steadily, so the last iterate need not be the best.
        x = self._copied(self._x)
        best_x = self._copied(self._x)
        best_residuals = self._relative_residuals.copy()
        progress = [self.worst_residual]
        iterations_without_gain = 0

        with progress_bar(f"solve ({P.method})") as bar:
            for step in self._steps(P, x, rough):
                for record in step.earlier:  # A GPU has gone past these iterates.
                    self.history.append(float((record.norms / self._b_norms[step.active]).max()))
                    progress.append(progress[-1])
                residuals = step.norms / self._b_norms[step.active]
                improved = step.active[residuals < best_residuals[step.active]]
                if len(improved) == x.shape[1]:  # Indexing would copy x twice.
                    best_x[...] = x
                elif len(improved):
                    best_x[:, improved] = x[:, improved]
                best_residuals[step.active] = np.minimum(best_residuals[step.active], residuals)

                self.history.append(float(residuals.max()))
                progress.append(float(best_residuals.max()))
                bar.set_postfix_str(f"residual {self.history[-1]:.1e}", refresh=False)
                bar.update(1 + len(step.earlier))

                iterations_without_gain += 1 + len(step.earlier)
                if len(improved):
                    iterations_without_gain = 0
                if self.iterations >= self._max_iterations or iterations_without_gain > patience:
                    break
                if fallback is not None and should_switch(P, fallback, progress, self._rtol):
                    return best_x, True
        return best_x, False

    def _steps(self, P: Approximation, x: Array, rough: RoughMatrix | None) -> Iterator[cg.Step]:
        precondition = P.inverse_for_iterations(is_rough=rough is not None)
        targets = self._targets()
        steps_left = self._max_iterations - self.iterations
        recurrence: Callable[..., Iterator[cg.Step]] = block_cg.iterate
        if not self._uses_blocks or P.built_by.is_exact:
            recurrence = partial(cg.iterate, is_agreed=P.agrees_over(self.M.K.comm))
        if rough is None:
            return recurrence(self.M, precondition, x, self._residual, targets, steps_left)
        return mixed_precision.iterate(
            recurrence, rough, precondition, x, self._b, self._residual, targets, steps_left
        )

    def _targets(self) -> Array:
        """Return the ‖r‖ at which each column ends this round. It is infinite for one that has converged."""
        reachable = np.maximum(self._rtol, _DEEPEST_REDUCTION * self._relative_residuals)
        is_unfinished = self._relative_residuals > self._rtol
        return np.where(is_unfinished, _TARGET_MARGIN * reachable, np.inf) * self._b_norms
