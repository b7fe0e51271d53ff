"""The model for a dense Jacobian whose SVD would be too slow to take at every point."""

from functools import cached_property
from typing import Any

from numpy.linalg import norm

from gnopt.backend import Array
from gnopt.kernels.fitting import has_shrunk
from gnopt.matrices.explicit_jacobians import DenseJacobian, ExplicitJacobian
from gnopt.optimize.gram import GramSystem, suits_gram
from gnopt.problems.least_squares.dense_model import DenseModel
from gnopt.problems.least_squares.large_model import is_large
from gnopt.problems.least_squares.model import FAINT

# This stands in for no damping, where there is no SVD. It leaves out singular values below about 10⁻¹⁰.
_SLIGHTEST_DAMPING = 1e-20
# Once x has shrunk by this factor, it may be nearing a root at the origin, which only the true slope shows.
_NEAR_ORIGIN = 1e-16
# The rank costs a factorisation, and changes most at the start. So it is found only at these points.
_RANKED_POINTS = (1, 8, 64, 512)


def is_large_array(A: ExplicitJacobian) -> bool:
    """Return whether A is for a ``GramModel``."""
    return isinstance(A, DenseJacobian) and suits_gram(A.shape)


class GramModel(DenseModel):
    """Its ``slope`` is only a lower bound. The SVD is taken for a verdict alone, where it is affordable."""

    @cached_property
    def reducible(self) -> float:
        if self.is_dense:
            return self._reducible_within(self.normalized)
        full_step = self._against(self.b, _SLIGHTEST_DAMPING, self.free)
        return max(self.steepest(self.norms), float(norm(self.A.apply(full_step))))

    def _examine(self) -> None:
        self.is_dense = not is_large(self.A)
        self.slope = self.steepest(self.norms) / (self.size or 1)
        if has_shrunk(self.x, self.trail.start, _NEAR_ORIGIN) and self.trail.start.any():
            self.slope = self.reducible / (self.size or 1)

        # A partial factor that has failed would most likely fail again, so it is tried ever more seldom.
        previous = self.problem.latest
        is_power_of_two = self.trail.points.bit_count() == 1
        self._has_low_rank = is_power_of_two or not isinstance(previous, GramModel) or previous.has_low_rank

        is_rank_due = self.trail.points in _RANKED_POINTS and self.trail.best_rank < min(self.A.shape)
        if self.is_dense and self.free.any() and (is_rank_due or self.trail.best_rank == 0):
            self._note_rank(self._system(self.free).clear_rank(FAINT))

    @property
    def has_low_rank(self) -> bool:
        """Whether partial factors have served for all steps from here."""
        return self._has_low_rank and all(system.has_low_rank for system in self._systems.values())

    def _new_system(self, free: Array) -> Any:
        A = self.A.values if free.all() else self.A.values[:, free]
        return GramSystem(A, self._scales[free], self.norms[free], self._has_low_rank)
