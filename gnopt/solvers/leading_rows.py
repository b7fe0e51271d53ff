"""P = BᵀB + λI for the rows B of A with the largest leverage scores, without weights.

P is then no larger than K + λI, so the eigenvalues of P⁻¹(K + λI) start at 1. Their excess over 1 adds up to
about the leverage of the rows that were left out. Where that is little, as for a classifier once B has a few
rows for each effective dimension, only a few eigenvalues stand out, and a block of right-hand sides soon
deals with those. A weighted sample of the same size spreads all of them, and takes more iterations.
"""

import math

import numpy as np

from gnopt.matrices.base import Matrix
from gnopt.matrices.gram import GramMatrix
from gnopt.solvers import rows
from gnopt.solvers.approximation import Settings
from gnopt.solvers.rotated_rows import RotatedRows
from gnopt.solvers.woodbury import Woodbury, least_shift

_LEVERAGE_PROBES = 32
"""They give a score within a quarter. Unlike a draw, a ranking does not make up for a row that it misses."""

_LEAST_SHARE = 0.75
"""With this share of all the leverage, the leading rows of a classifier did as well as a weighted sample."""

_HIGHEST_FLOOR = 10
"""A pilot whose floor is more times λ than this says little about the leverages at λ."""

_HARMLESS_ROUNDING = 2
"""Float32 may raise P's shift to this many times λ. That costs less than float64 would."""


class LeadingRows(rows.SampledAfterPilot):
    """The leading rows by the scores of a pilot sample; or a weighted sample, if they leave out too much."""

    def build(self, K: Matrix, damping: float, settings: Settings) -> Woodbury:
        count = rows.sample_size(K, settings)
        pilot = self.pilot(K, damping, settings)
        if count >= rows.row_count(K) or pilot.P.floor > _HIGHEST_FLOOR * damping:
            return super().build(K, damping, settings)
        if not isinstance(K, GramMatrix) or not isinstance(pilot.source, GramMatrix):
            return super().build(K, damping, settings)

        # For z drawn from N(0, P⁻¹), the mean of (aᵀz)² is the leverage score aᵀP⁻¹a.
        source = RotatedRows(K, pilot.source)
        draws = pilot.P.inverse_draws(np.random.default_rng([settings.seed, 2]), _LEVERAGE_PROBES)
        leverages = K.comm.join(source.mean_squared_images(draws))
        leading = np.sort(np.argsort(-leverages, kind="stable")[:count])
        if not K.comm.decide(leverages[leading].sum() > _LEAST_SHARE * leverages.sum()):
            return super().build(K, damping, settings)

        B = rows.weighted_rows(K, leading, np.ones(count), source.rows)
        # The pilot's trace is an estimate of K's, which B's cannot exceed.
        rounding = least_shift(pilot.P.trace, pilot.source.dtype)
        if math.isfinite(rounding) and rounding <= _HARMLESS_ROUNDING * damping:
            B = B.scaled(np.ones(count, pilot.source.dtype))
        gram = B.gram()
        floor = max(0.0, least_shift(gram.trace(), B.dtype) - damping)
        return Woodbury.from_gram(K, B, gram, damping, rows.SAMPLED, floor)
