"""What the hierarchy costs, and the attempts in which it is built."""

import math

import numpy as np

from gnopt.backend import Indices
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Settings, checked_diagonal
from gnopt.solvers.base import Method
from gnopt.solvers.hierarchical.compression import (
    BOOKKEEPING,
    DEFAULT_NUMBERS,
    NUMBERS_PER_RANK,
    Compression,
    LimitMet,
    has_no_limit,
    padding,
)
from gnopt.solvers.hierarchical.coupling import Aim
from gnopt.solvers.hierarchical.distances import Distances
from gnopt.solvers.hierarchical.elimination import Hierarchical
from gnopt.solvers.hierarchical.survey import Survey, regression_stalls, surveyed
from gnopt.solvers.packed_cholesky import IndefiniteError

_THOROUGHNESSES = (1, 4, 16)
"""Samples can miss a coupling that few indices hold. If the largest do too, K has no geometry to go by."""

_INTERPOLATION_ATTEMPTS = ((1, 0.5), (2, 0.03))
"""A thoroughness, and a share of the error allowed. The second is for a model that came out indefinite."""

_INTERPOLATION_CAUTION = 2
"""An interpolation's error lies in few columns. On clustered points its estimate was low by this factor."""

_DEFAULT_RESIDUAL = 1e-2
"""Without a tolerance, a row's error is this share of λ, which about bounds the residual of ``P.solve``."""

# A rough count of the set-up, for each number that is stored: entries of K read, and further multiply-adds.
_ENTRIES_READ = 2.5
_PIVOTING_WORK = 6000


class HierarchicalMethod(Method):
    """Each skeleton grows until it meets the tolerance, reaches ``rank``, or fills its share of memory."""

    name = "hierarchical"
    has_rank = True

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        order = K.shape[0]
        numbers = order
        if settings.rank is not None:
            numbers = NUMBERS_PER_RANK * settings.rank
        elif has_no_limit(settings):
            numbers = DEFAULT_NUMBERS
        return 8 * min(numbers, order) * order

    def least_bytes(self, K: Matrix, settings: Settings) -> float:
        return 8 * (BOOKKEEPING + NUMBERS_PER_RANK) * K.shape[0] * padding(K)

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        return DEFAULT_NUMBERS * K.shape[0] * (_ENTRIES_READ * K.costs.entry + _PIVOTING_WORK)

    def build(self, K: Matrix, damping: float, settings: Settings) -> Hierarchical:
        layout: list[Indices] | Distances | None = K.ordering()
        if layout is None:  # A network has one, and its parameters have no near and far.
            rng = np.random.default_rng(settings.seed)
            survey = surveyed(K, damping, rng)
            layout = survey.distances
            if layout is not None:
                P = _ByCoupling(self, damping, settings, survey, layout).best(rng)
                if P is not None:
                    return P
        if layout is None:
            layout = Distances(K, checked_diagonal(K))
        return Hierarchical(K, damping, self, *Compression(K, damping, settings, layout, aim=None).run())


HIERARCHICAL = HierarchicalMethod()


class _ByCoupling:
    """The attempts to meet the tolerance with skeletons that explain only their nodes' coupling."""

    def __init__(
        self, method: Method, damping: float, settings: Settings, survey: Survey, distances: Distances
    ) -> None:
        self.K = distances.K
        self.method = method
        self.damping = damping
        self.settings = settings
        self.survey = survey
        self.distances = distances
        self.tol = _DEFAULT_RESIDUAL * damping * math.sqrt(self.K.shape[0]) / survey.norm
        if settings.tol is not None:
            self.tol = settings.tol
        self.error = self.tol * survey.norm / survey.largest_entry
        # A variance is known only to within a rounding, and so a coupling to within its root.
        self.accepted = max(self.tol, math.sqrt(self.K.rounding))

    def best(self, rng: np.random.Generator) -> Hierarchical | None:
        """Return the first approximation whose measured error is accepted, or else one that a limit ended."""
        stalls = regression_stalls(self.survey, self.accepted, rng)
        if stalls:
            interpolated = self._interpolated()
            if interpolated is not None:
                return interpolated

        for thoroughness in _THOROUGHNESSES:
            P, met_limit = self._built(Aim(self.error, thoroughness))
            if met_limit or P.meets(self.accepted):
                if self.settings.tol is None or stalls or P.meets(self.tol):
                    return P
                # Interpolations read several times as many entries. But they store a third as much, and
                # are good to a rounding of K's entries rather than to its root.
                interpolated = self._interpolated()
                if interpolated is not None and self.K.comm.decide(interpolated.error < P.error):
                    return interpolated
                return P
            del P  # Free it before the next is built.
        return None

    def _interpolated(self) -> Hierarchical | None:
        for thoroughness, error_share in _INTERPOLATION_ATTEMPTS:
            try:
                P, _ = self._built(Aim(error_share * self.error, thoroughness, interpolates=True))
            except LimitMet:
                return None
            except IndefiniteError:
                continue
            if P.meets(self.accepted / _INTERPOLATION_CAUTION):
                return P
            del P
        return None

    def _built(self, aim: Aim) -> tuple[Hierarchical, bool]:
        """Return the approximation, and whether a limit kept it from the aim."""
        compression = Compression(self.K, self.damping, self.settings, self.distances, aim)
        P = Hierarchical(self.K, self.damping, self.method, *compression.run())
        P.suspects = compression.suspects
        P.settings = self.settings
        return P, compression.met_limit
