"""Approximations from rows of A, where K = AᵀA: ``"rows"`` takes all, and ``"sampled"`` an importance sample.

A sample B of r rows, weighted so that BᵀB is K on average, matches K + μI within a small factor once μ is
so large that the effective dimension tr K(K + μI)⁻¹ is about r/2, provided that row a is drawn in
proportion to its ridge leverage score aᵀ(K + μI)⁻¹a. A pilot sample, drawn by row norms, estimates those
scores. No entry of K is read.

Alaoui and Mahoney, "Fast randomized kernel ridge regression with statistical guarantees", 2015.
Cohen, Lee, Musco, Musco, Peng and Sidford, "Uniform sampling for matrix approximation", 2015.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, to_host
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix, without_overflow
from gnopt.matrices.rows import Rows
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.parallel import Communicator
from gnopt.solvers.approximation import Settings, gaussian
from gnopt.solvers.bands import Bands
from gnopt.solvers.base import Method
from gnopt.solvers.divided_cholesky import pivots_of
from gnopt.solvers.factor import Factor
from gnopt.solvers.strips import Triangle
from gnopt.solvers.woodbury import Woodbury, affordable_rank, least_shift, woodbury_bytes

SETUP_PRODUCTS = 10
"""By default, a sample has as many rows as take the work of this many products of K to factorise."""

_FEWEST_ROWS = 256
"""So small a Gram matrix costs next to nothing, however cheap K's products are."""

_NORM_PROBES = 4
_LEVERAGE_PROBES = 8
"""Scores are estimated from random probes. Sampling needs them only within a small factor."""

_NORM_SHARE = 0.1
_SCORE_POWER = 0.8
"""A row whose score happens to come out far too low gets a huge weight if it is drawn, and so makes an
outlier in P⁻¹K. Mixing in the norms and flattening the scores hedges against that. On a classifier, it cut
the iterations from 63 to 52."""

_FLOOR_ROWS_SHARE = 1 / 16
"""The floor is a mean over this share of the sample, small enough for the pivots to be nearly level."""

# Allowances in the counts of work, as multiply-adds, for what is not a matrix product.
_GRAM_ENTRY_OVERHEAD = 100
_RESAMPLING_OVERHEAD = 500
_SCORING_PRODUCTS = 3


class _FromRows(Method):
    def unmet_need(self, K: Matrix) -> str | None:
        if K.jacobian is None:
            return "the rows of a Jacobian, but K is not known to be a product AᵀA"
        return None


class AllRows(_FromRows):
    """K + λI exactly, through the Gram matrix AAᵀ of all the rows."""

    name = "rows"
    is_exact = True

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        return woodbury_bytes(row_count(K), row_numbers(K))

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        count = row_count(K)
        work = _gram_work(K, count)
        if not K.has_entries:  # Then each row takes a product to read.
            work += count * K.costs.product
        return work

    def build(self, K: Matrix, damping: float, settings: Settings) -> Woodbury:
        count = row_count(K)
        B = weighted_rows(K, np.arange(count), np.ones(count))
        return Woodbury.from_gram(K, B, B.gram(), damping, self)


class Pilot(NamedTuple):
    """A smaller sample ``P``, and the estimated ``squared_norms`` of this rank's rows of ``source``."""

    P: Woodbury
    squared_norms: Array
    source: Matrix


class SampledRows(_FromRows):
    """A sample of ``sample_size`` rows, drawn by the leverage scores that a pilot sample gives.

    Given ``single``, which is K in float32, it works in float32 as far as that is safe.
    """

    name = "sampled"
    has_rank = True

    def __init__(self, single: Matrix | None = None) -> None:
        self._single = single

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        count = min(row_count(K), _wanted_size(K, settings, SETUP_PRODUCTS))
        return woodbury_bytes(count, row_numbers(K))

    def least_bytes(self, K: Matrix, settings: Settings) -> float:
        return woodbury_bytes(1, row_numbers(K))

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        # The rows are scored twice, and the pilot is counted as half of the sample's work.
        return 2 * _SCORING_PRODUCTS * K.costs.product + 1.5 * _gram_work(K, sample_size(K, settings))

    def build(self, K: Matrix, damping: float, settings: Settings) -> Woodbury:
        count = sample_size(K, settings)
        rng = np.random.default_rng([settings.seed, 1])
        if count >= row_count(K):
            return _sample(K, K, damping, np.ones(WholeJacobian(K).own.shape[0]), count, rng)

        # For z drawn from N(0, P⁻¹), the mean of (aᵀz)² is the leverage score aᵀP⁻¹a.
        pilot = self.pilot(K, damping, settings)
        leverages = _row_scores(pilot.source, pilot.P.inverse_draws(rng, _LEVERAGE_PROBES))
        scores = _hedged(K.comm, leverages, pilot.squared_norms)
        source = pilot.source
        del pilot
        return _sample(K, source, damping, scores, count, rng)

    def pilot(self, K: Matrix, damping: float, settings: Settings) -> Pilot:
        """Return a sample of half the size, drawn by the squared norms of the rows."""
        if self._single is not None:
            with suppress(InputError):  # If an overflow is K's own fault, float64 will say so.
                return _pilot(K, self._single, damping, settings)
        return _pilot(K, K, damping, settings)


class SampledAfterPilot(SampledRows):
    """The same, from a pilot sample that has been drawn already."""

    def __init__(self, pilot: Pilot) -> None:
        super().__init__()
        self._pilot = pilot

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        count = sample_size(K, settings)
        return _SCORING_PRODUCTS * K.costs.product + _gram_work(K, count) + _RESAMPLING_OVERHEAD * count**2

    def pilot(self, K: Matrix, damping: float, settings: Settings) -> Pilot:
        return self._pilot


ALL_ROWS = AllRows()
SAMPLED = SampledRows()


# Sizes


def row_count(K: Matrix) -> int:
    """Return how many rows A has on all ranks together."""
    return WholeJacobian(K).row_count


def row_numbers(K: Matrix) -> int:
    """Return how many numbers one row of A takes in factored form."""
    return WholeJacobian(K).own.row_numbers()


def sample_size(K: Matrix, settings: Settings, products: float = SETUP_PRODUCTS) -> int:
    """Return ``settings.rank``, or as many rows as take this many products' work; but no more than fit."""
    affordable = affordable_rank(settings.budget(K), row_numbers(K))
    return max(1, min(_wanted_size(K, settings, products), affordable))


def _wanted_size(K: Matrix, settings: Settings, products: float) -> int:
    if settings.rank is not None:
        return settings.rank
    count = _FEWEST_ROWS
    while _gram_work(K, count) < products * K.costs.product:
        count += count // 8
    return count


def _gram_work(K: Matrix, count: int) -> float:
    """Return the multiply-adds to form the Gram matrix of ``count`` rows, and to factorise it."""
    return count**2 * (row_numbers(K) / 2 + _GRAM_ENTRY_OVERHEAD) + count**3 / 3


# Sampling


def _pilot(K: Matrix, source: Matrix, damping: float, settings: Settings) -> Pilot:
    rng = np.random.default_rng([settings.seed, 0])
    squared_norms = _row_scores(source, gaussian(K, rng, K.shape[0], _NORM_PROBES))
    P = _sample(K, source, damping, squared_norms, math.ceil(sample_size(K, settings) / 2), rng)
    return Pilot(P, squared_norms, source)


def _row_scores(K: Matrix, probes: Array) -> Array:
    """Return ‖aᵀ·probes‖² for each of this rank's rows a, on the host."""
    with K.comm.together(), np.errstate(all="ignore"):
        scores = WholeJacobian(K).own.squared_images(probes.astype(K.dtype, copy=False))
        return without_overflow(to_host(scores)).astype(np.float64)


def _hedged(comm: Communicator, leverages: Array, squared_norms: Array) -> Array:
    """Return the scores to draw by, from two noisy estimates of how much each row matters."""
    totals = comm.sum(np.array([leverages.sum(), squared_norms.sum()]))
    if not totals.all():
        return squared_norms
    mixed = (1 - _NORM_SHARE) * leverages / totals[0] + _NORM_SHARE * squared_norms / totals[1]
    return mixed**_SCORE_POWER


def _sample(
    K: Matrix, source: Matrix, damping: float, scores: Array, count: int, rng: np.random.Generator
) -> Woodbury:
    """Return the approximation from ``count`` rows of ``source``, drawn in proportion to their scores.

    ``source`` is K, or K in float32. P then stays in float32, unless its rounding would swamp P's shift.
    """
    chosen, chances = drawn_rows(K, scores, count, rng)
    B = weighted_rows(source, chosen, chances**-0.5)
    if B.dtype == np.float32:
        gram = B.gram()
        rounding = least_shift(gram.trace(), B.dtype)
        if math.isfinite(rounding):
            # A floor grows with the shift that it is measured at, so the rounding must not stand in for λ.
            floor = _floor(gram, chances, damping, rng)
            if damping + floor >= rounding:
                return Woodbury.from_gram(K, B, gram, damping, SAMPLED, floor)
        del gram
        B = weighted_rows(K, chosen, chances**-0.5)
    gram = B.gram()
    return Woodbury.from_gram(K, B, gram, damping, SAMPLED, _floor(gram, chances, damping, rng))


def drawn_rows(K: Matrix, scores: Array, count: int, rng: np.random.Generator) -> tuple[Indices, Array]:
    """Return ``count`` rows, numbered over all ranks, and their chances, given this rank's rows' scores."""
    return _systematic_sample(K, _inclusion_chances(K.comm, scores, count), count, rng)


def _inclusion_chances(comm: Communicator, scores: Array, count: int) -> Array:
    """Return probabilities in proportion to the scores, up to 1, that add up to ``count`` over all ranks.

    A row whose share would exceed 1 is certain, and the other rows share what is left, until none exceeds 1.
    """
    is_certain = np.zeros(len(scores), bool)
    previous_certain_count = -1
    while True:
        own_totals = np.array([is_certain.sum(), scores[~is_certain].sum(), (scores > 0).sum()])
        certain_count, other_scores, nonzero_count = comm.sum(own_totals)
        if nonzero_count <= count:
            return (scores > 0).astype(float)
        chances = np.where(is_certain, 1, scores / other_scores * (count - certain_count))
        if certain_count == previous_certain_count:
            return chances
        is_certain = chances >= 1
        previous_certain_count = certain_count


def _systematic_sample(
    K: Matrix, own_chances: Array, count: int, rng: np.random.Generator
) -> tuple[Indices, Array]:
    """Return the rows that are drawn, numbered over all ranks, and their chances.

    The chances are laid end to end from a random start, and a row is drawn if its interval holds a whole
    number. That gives exactly the expected number of rows, spread evenly over the samples.
    """
    comm = K.comm
    first_row = WholeJacobian(K).own_rows.start
    chances_of_earlier_ranks = comm.gather(own_chances.sum())[: comm.rank]
    start = sum(chances_of_earlier_ranks, start=rng.random())
    interval_ends = np.cumsum(own_chances) + start
    drawn = np.flatnonzero(np.diff(np.floor(interval_ends), prepend=np.floor(start)))

    counts = comm.gather(len(drawn))
    chosen = comm.join(drawn + first_row, counts)[:count]
    chances = comm.join(own_chances[drawn], counts)[:count]
    if len(chosen) == 0:  # A is zero, and any one row stands for it.
        return np.zeros(1, np.intp), np.ones(1)
    return chosen, chances


def _floor(gram: Triangle, chances: Array, damping: float, rng: np.random.Generator) -> float:
    """Return the μ at which the effective dimension is about half the sample.

    That is what half of the sample leaves unexplained of a further row: the last Cholesky pivots of the Gram
    matrix of the certain rows and a random half of the others.
    """
    uncertain = rng.permutation(np.flatnonzero(chances < 1))
    if len(uncertain) < 2:
        return 0.0
    half = np.concatenate([np.flatnonzero(chances == 1), uncertain[: len(uncertain) // 2]])
    pivots = to_host(pivots_of(gram.principal(half), damping))
    last_count = max(1, int(_FLOOR_ROWS_SHARE * len(uncertain)))
    return max(0.0, float(pivots[-last_count:].mean()) - damping)


def weighted_rows(
    K: Matrix, indices: Indices, weights: Array, own_rows: Callable[[Indices], Rows] | None = None
) -> Factor:
    """Return these rows of A, numbered over all ranks, times their weights.

    Each is computed by the rank that has its sample, and sent to the rank that owns its band of B.
    ``own_rows`` may stand in for the ``rows`` of this rank's Jacobian.
    """
    A = WholeJacobian(K)
    own_rows = own_rows or A.own.rows
    comm = K.comm
    bands = Bands(len(indices), comm)
    local_indices = indices - A.own_rows.start
    computed_here = np.flatnonzero((local_indices >= 0) & (local_indices < A.own.shape[0]))

    parcels: list[Rows | None] = [None] * comm.size
    with comm.together():
        for rank in range(comm.size):
            share = computed_here[bands.owners(computed_here) == rank]
            if len(share):
                parcels[rank] = own_rows(local_indices[share]).scaled(K.xp.asarray(weights[share], K.dtype))

    received = [parcel for parcel in comm.exchange(parcels) if parcel is not None]
    if not received:
        return Factor.of(K, bands, None)
    return Factor.of(K, bands, Rows.stack(received))
