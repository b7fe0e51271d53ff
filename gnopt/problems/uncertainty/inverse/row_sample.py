"""A sample of A's rows, weighted so that its *inverse* P⁻¹ = (BᵀB + λI)⁻¹ is (K + λI)⁻¹ on average.

Row a is drawn with a chance π in proportion to its leverage q = aᵀ(K − aaᵀ + λI)⁻¹a, or with certainty. The
usual weight w = 1/π makes BᵀB unbiased. But inversion is convex, so variances would then come out too large.
By Sherman and Morrison, a row of weight w lowers the inverse in proportion to w/(1 + wq). To match the true
row's 1/(1 + q) on average,

    π·w/(1 + wq) = 1/(1 + q),    so    1/w = π − (1 − π)·q.

That needs π > q/(1 + q), and so more rows than the effective dimension γ = Σ q/(1 + q). Ever larger pilot
samples estimate the leverages and γ, until the last is large enough to draw the final sample by.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from gnopt.backend import Array, Indices, dots, to_host
from gnopt.curvature.matrix import GaussNewton
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.solvers.approximation import gaussian
from gnopt.solvers.cholesky import CholeskyFactor
from gnopt.solvers.divided_cholesky import factorized
from gnopt.solvers.factor import Factor
from gnopt.solvers.rotated_rows import RotatedRows
from gnopt.solvers.rows import SAMPLED, drawn_rows, weighted_rows
from gnopt.solvers.woodbury import Woodbury, least_shift
from gnopt.threads import serial_blas

_OVERSAMPLING = 2.5
"""Rows for each dimension that a pilot shows. On a classifier, the median error was then about 0.5%."""

_LEAST_OVERSAMPLING = 1.3
"""With fewer rows than this for each dimension that they show, most of them lie outside the others' span."""

_PILOT_SHARE = 0.4
_LEAST_PILOT_SHARE = 0.3
"""A pilot of this share of the sample has a row for each dimension, at 6% of the work. One that is a little
smaller is not drawn again."""

_FIRST_PILOT = 3000
"""Factorising fewer rows takes less time than scoring the rows of a large model by them."""

_NORM_PROBES = 4
_NORM_POWER = 0.6
"""Large rows are often parallel, and small ones need not be, so leverages vary less than squared norms."""

_LEVERAGE_PROBES = 16
_SCORE_POWER = 0.9
"""Flattening hedges against a leverage that comes out far too low."""

_SIGN_PROBES = 64
"""They give each sampled row's share of the fit within 0.06, and cost little beside the factorisation."""

_SIGN_SEED = np.random.SeedSequence(0, spawn_key=[4])
"""No ``seed=`` leads to this stream."""

_LARGEST_FIT = 0.98
"""A row's share of its own fit is an estimate, and 1 would make its leverage infinite."""

_LARGEST_CORRECTION = 3
"""A row whose chance is too low for its leverage has no unbiased weight. It gets this many times 1/π."""

_FLOAT32_CONDITION = 1e7
"""The largest ‖B‖_F²/λ in float32. The rounding of the Gram matrix then stays below λ."""

_SURE_FLOAT32_CONDITION = 1e5
"""Up to this, float32 moved a variance by at most 5·10⁻⁴, even with all of ‖B‖_F² in one feature."""

_RECOMPUTED_ROWS = 4
"""The rounding of the factorisation shows in most rows alike, so a few of them tell."""

_CLEAR_MARGIN = 30
"""Once those are this far within the tolerance, later rows are not recomputed, which would add a tenth."""


class Draw(NamedTuple):
    """The ``rows`` of a sample, numbered over all ranks, with their ``chances`` and ``weights``."""

    rows: Indices
    chances: Array
    weights: Array


class RowSample(Woodbury):
    """P = BᵀB + λI, where B is the rows of ``draw``, each times the root of its weight."""

    _is_debiased = False
    _is_float32_confirmed = False

    def __init__(
        self,
        K: Matrix,
        B: Factor,
        draw: Draw,
        damping: float,
        trace: float,
        factorize: Callable[[float], CholeskyFactor],
    ) -> None:
        super().__init__(K, B, damping, SAMPLED, 0.0, trace, factorize)
        self._drawn = draw

    def _least_shift(self) -> float:
        if self._B.dtype == np.float32:
            return self.trace / _FLOAT32_CONDITION
        return least_shift(self.trace, self._B.dtype)

    def hat_product(self, vectors: Array) -> Array:
        """Return H·V for the hat matrix H = BP⁻¹Bᵀ = I − λ(BBᵀ + λI)⁻¹, of order r."""
        return vectors - self.shift * self._core.solve(vectors.astype(self._B.dtype))

    def signs(self) -> Array:
        """Return columns of r random signs, which probe H."""
        bits = np.random.default_rng(_SIGN_SEED).integers(2, size=(self.rank, _SIGN_PROBES))
        return self.matrix.xp.asarray(2.0 * bits - 1)

    @cached_property
    def _fits(self) -> Array:
        """An estimate of H's diagonal, which is wq/(1 + wq): each row's share in its own fit."""
        signs = self.signs()
        return self.matrix.comm.broadcast(to_host((self.hat_product(signs) * signs).mean(axis=1)))

    @property
    def is_too_small(self) -> bool:
        """Whether it has too few rows to stand for those that were left out."""
        is_uncertain = self._drawn.chances < 1
        return bool(_LEAST_OVERSAMPLING * self._fits[is_uncertain].sum() > is_uncertain.sum())

    def leverages(self, source: RotatedRows, rng: np.random.Generator) -> Array:
        """Return an estimate of q for each of this rank's rows of A."""
        # For z drawn from N(0, P⁻¹), the mean of (aᵀz)² is aᵀP⁻¹a. For a row in B, that is q/(1 + wq).
        leverages = source.mean_squared_images(self.inverse_draws(rng, _LEVERAGE_PROBES))
        own = WholeJacobian(self.matrix).own_rows
        rows = self._drawn.rows
        is_own = (own.start <= rows) & (rows < own.stop)
        leverages[rows[is_own] - own.start] /= 1 - self._fits[is_own].clip(0, _LARGEST_FIT)
        return leverages

    def redamped(self, damping: float) -> "RowSample":
        if self.trace > _FLOAT32_CONDITION * damping:
            self._widen()
        return RowSample(self.matrix, self._B, self._drawn, damping, self.trace, self._core.refactored)

    def debiased(self) -> "RowSample":
        """Return the same rows with the unbiased weights, for their leverages within this sample."""
        if self._is_debiased:
            return self
        rows, chances, weights = self._drawn
        fits = self._fits.clip(0, _LARGEST_FIT)
        leverages = fits / (1 - fits) / weights
        unbiased = 1 / np.maximum(chances - (1 - chances) * leverages, chances / _LARGEST_CORRECTION)

        growth = unbiased / weights
        trace = self.matrix.comm.decide(float(to_host(self._core.diagonal_of_s) @ growth))
        if trace > _FLOAT32_CONDITION * self.damping:
            self._widen()
        scales = np.sqrt(growth).astype(self._B.dtype)
        factorize = partial(self._core.rescaled, self.matrix.xp.asarray(scales))
        draw = Draw(rows, chances, unbiased)
        sample = RowSample(self.matrix, self._B.scaled(scales), draw, self.damping, trace, factorize)
        sample._is_debiased = True
        if sample.shift > self.damping:  # In float32, the factorisation may have taken a jitter.
            sample._widen()
        return sample

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array | None:
        """As for any ``Woodbury``, and again in float64 if the float32 factorisation misses ``rtol``."""
        forms = super().row_forms(rows, size, rtol)
        if forms is None or self._B.dtype == np.float64:
            return forms
        if self._is_float32_confirmed or self.trace <= _SURE_FLOAT32_CONDITION * self.damping:
            return forms

        rounding = self._measured_rounding(rows, forms)
        if rounding <= rtol:
            self._is_float32_confirmed = len(rows) >= _RECOMPUTED_ROWS and rounding <= rtol / _CLEAR_MARGIN
            return forms
        self._widen()
        return super().row_forms(rows, size, rtol)

    def _measured_rounding(self, rows: Rows, forms: Array) -> float:
        """Return the worst relative error of a few of the forms' diagonal entries, by a better formula.

        cᵀP⁻¹c is the least ‖c − Bᵀy‖²/λ + ‖y‖², so an error in y counts there only by its square.
        """
        xp = self.matrix.xp
        chosen = np.unique(np.linspace(0, len(rows) - 1, _RECOMPUTED_ROWS).astype(int))
        columns = xp.concatenate([rows[i : i + 1].to_dense() for i in chosen]).T
        own_y, remainders = self._fit(columns)
        squared_y = self.matrix.comm.sum(dots(own_y, own_y, 0))
        better = to_host(dots(remainders, remainders, 0) / self.damping + squared_y)
        found = to_host(forms.diagonal(0, 1, 2)).ravel()[chosen]
        errors = abs(found - better) / np.where(better > 0, better, 1)
        return self.matrix.comm.decide(float(errors.max()))

    def _fit(self, vectors: Array) -> tuple[Array, Array]:
        """Return this rank's rows of the Y of the least ‖V − BᵀY‖²/λ + ‖Y‖², in B's dtype, and V − BᵀY."""
        images = self._B.apply(vectors.astype(self._B.dtype))
        with serial_blas():  # BLAS's own threads would go on spinning against those of the next product.
            coefficients = self._core.solve_own_rows(images)
        return coefficients, vectors - self._B.apply_transpose(coefficients)

    def solve_and_bound(self, residuals: Array) -> tuple[Array, Array]:
        """Return P⁻¹·R roughly, and for each column r, on the host, a number no less than rᵀ(K + λI)⁻¹r.

        That is the least value of ‖r − Aᵀy‖²/λ + ‖y‖², so any y gives a bound. The sample's own best y is
        far tighter than y = 0, since most of a residual lies along K's large eigenvalues.
        """
        comm = self.matrix.comm
        own_y, remainders = self._fit(residuals)
        own_weights = self._drawn.weights[self._B.bands.mine, None]
        own_squared_y = (own_weights * to_host(own_y).astype(np.float64) ** 2).sum(axis=0)
        own_remainders = remainders[comm.share(len(remainders))]
        own_bounds = to_host(dots(own_remainders, own_remainders, 0)) / self.damping + own_squared_y
        return remainders / self.shift, comm.sum(own_bounds, copy=False)


def row_sample(
    K: Matrix, damping: float, fewest: int, most: int, seed: int, largest_weight: float = np.inf
) -> RowSample:
    """Return as many rows as K's effective dimension calls for, within these limits.

    Each has the weight 1/π, up to ``largest_weight``.
    """
    given = cast(GaussNewton, K)
    K = given.in_float64()
    # The stream is not the seed's own, from which the user may well have drawn the data.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[5]))
    source = RotatedRows(K, cast(GaussNewton, given.rough_twin() or K))
    scores = source.mean_squared_images(gaussian(K, rng, K.shape[0], _NORM_PROBES)) ** _NORM_POWER

    pilot_size = min(_FIRST_PILOT, math.ceil(_PILOT_SHARE * most))
    while True:
        leverages = _sample(K, source, damping, scores, pilot_size, rng).leverages(source, rng)
        scores = leverages**_SCORE_POWER
        dimension = K.comm.total(float((leverages / (1 + leverages)).sum()))
        size = min(max(math.ceil(_OVERSAMPLING * dimension), fewest), most)
        if pilot_size >= _LEAST_PILOT_SHARE * size:
            return _sample(K, source, damping, scores, size, rng, largest_weight)
        pilot_size = min(2 * pilot_size, math.ceil(_PILOT_SHARE * size))


def reusable(sample: RowSample | None, damping: float, most: int) -> RowSample | None:
    """Return a kept sample at this λ, unless it is too small and a new one of ``most`` rows is larger."""
    if sample is None:
        return None
    sample = sample.redamped(damping)
    if sample.rank < most and sample.is_too_small:
        return None
    return sample


def _sample(
    K: Matrix,
    source: RotatedRows,
    damping: float,
    scores: Array,
    count: int,
    rng: np.random.Generator,
    largest_weight: float = np.inf,
) -> RowSample:
    """Return ``count`` rows drawn by their scores, in float32 if that is safe."""
    rows, chances = drawn_rows(K, scores, count, rng)
    draw = Draw(rows, chances, np.minimum(1 / chances, largest_weight))
    B = weighted_rows(K, rows, draw.weights**0.5, source.rows)
    with np.errstate(all="ignore"):
        single = B.scaled(np.ones(len(rows), np.float32))
        gram = single.gram()
        trace = gram.trace()
    if 0 < trace <= _FLOAT32_CONDITION * damping:
        B = single
    else:
        del single, gram
        gram = B.gram()
        trace = gram.trace()
    return RowSample(K, B, draw, damping, trace, partial(factorized, gram))
