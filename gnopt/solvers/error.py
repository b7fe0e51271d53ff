"""How far an approximation is from its matrix: ‖E‖_F / ‖K + λI‖_F for the symmetric E = P − K − λI.

Gaussian probes see every entry, but take a product with K. Where that is dear, the error comes from columns.
A random sample of those alone would often be ten times too low, since a few columns may hold most of E. But
such a column is a row too, and so stands out in the other columns. The rows that stand out are therefore read
as columns in their turn. They count exactly, and the random sample stands only for the rest.
"""

import math
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches, to_host
from gnopt.solvers.approximation import (
    Approximation,
    checked_diagonal,
    first_nonzero,
    gaussian,
    peak,
    sampled_columns,
)

_SEED = np.random.SeedSequence(0, spawn_key=[1])
"""No ``seed=`` leads to this stream, so the probes are never the vectors from which P was built."""

_GAUSSIAN_PROBES = 16
_SAMPLED_COLUMNS = 32
_FOLLOWED_COLUMNS = 16
"""A column sees less of K than a Gaussian does, so more of them are taken."""

_MOST_ROUNDS = 8
_TELLING_SHARE = 0.05
"""Rows are followed until a round's columns hold less than this share of ‖E‖². On an inverse Laplacian, the
lowest of 60 estimates was a seventh of the truth with no round, 0.6 of it with one, and 0.9 with four."""

_LARGEST_EXACT_ORDER = 96
"""All the columns of so small a matrix cost little more than a sample of them."""

_PROBE_COPIES = 4
_LEAST_PIECE = 16
"""Measuring the error holds about this many copies of its columns. So they are taken in pieces whose copies
take no more memory than P does, but of at least this many columns."""


def measured_error(P: Approximation) -> float:
    """Return an estimate of the relative error. Collective.

    It takes a product, unless that costs more than some columns and more than the entries that built P.
    """
    K = P.matrix
    order = K.shape[0]
    if order <= _LARGEST_EXACT_ORDER:
        return _error_on(P, K.xp.eye(order), K.block(slice(None), slice(None)))

    rng = np.random.default_rng(_SEED)
    affordable = max((_SAMPLED_COLUMNS + _FOLLOWED_COLUMNS) * order, P.entries) * K.costs.entry
    if K.is_stored or K.costs.products(_GAUSSIAN_PROBES) < affordable:
        probes = gaussian(K, rng, order, _GAUSSIAN_PROBES)
        return _error_on(P, probes, K @ probes)
    return _error_from_columns(P, rng)


def _error_on(P: Approximation, probes: Array, images: Array) -> float:
    """Return ‖E·Z‖ / ‖(K + λI)·Z‖ for the probes Z, given K·Z."""
    norm = P.matrix.xp.linalg.norm
    exact = images + P.damping * probes
    scale = peak(exact)  # The squares in a norm could overflow.
    return float(norm((P.apply(probes) - exact) / scale)) / first_nonzero(float(norm(exact / scale)), 1.0)


class _RowSums(NamedTuple):
    """Each row's sum of squares over some weighted columns, on the host: ``misfit`` of E, ``size`` of K + λI.

    For the ``votes``, each column of E is scaled to norm 1, so that one bad spot cannot outshine the others.
    """

    misfit: Array
    size: Array
    votes: Array


def _error_from_columns(P: Approximation, rng: np.random.Generator) -> float:
    K = P.matrix
    is_read = np.isin(np.arange(K.shape[0]), P.suspects)  # The columns that count exactly.
    read = _row_sums(P, P.suspects, np.ones(len(P.suspects)))
    drawn, weights = sampled_columns(K, rng, _SAMPLED_COLUMNS)
    weights /= math.sqrt(len(drawn))
    is_other = ~is_read[drawn]
    sample = _row_sums(P, drawn[is_other], weights[is_other])

    def squared_norm(of_read: Array, of_sample: Array) -> float:
        # The columns that were read give their rows too, which so count twice there, and not in the sample.
        return float(of_read @ np.where(is_read, 1.0, 2.0) + of_sample[~is_read].sum())

    for _ in range(_MOST_ROUNDS):
        votes = read.votes + sample.votes
        votes[is_read] = 0
        votes[drawn] = 0
        count = min(_FOLLOWED_COLUMNS, int(np.count_nonzero(votes)))
        followed = K.comm.decide(np.argsort(-votes)[:count])
        new = _row_sums(P, followed, np.ones(len(followed)))
        read = _RowSums(*np.add(read, new))
        is_read[followed] = True
        misfit = squared_norm(read.misfit, sample.misfit)
        if K.comm.decide(new.misfit.sum() <= _TELLING_SHARE * misfit):
            break
    return math.sqrt(misfit / first_nonzero(squared_norm(read.size, sample.size), 1.0))


def _row_sums(P: Approximation, cols: Indices, weights: Array) -> _RowSums:
    K = P.matrix
    order = K.shape[0]
    # In units of the largest entry, no square overflows.
    factors = K.xp.asarray(weights / first_nonzero(float(checked_diagonal(K).max()) + P.damping, 1.0))
    numbers_per_row = P.total_nbytes // (8 * order)
    misfit, size, votes = np.zeros((3, order))
    for piece in batches(len(cols), max(_LEAST_PIECE, numbers_per_row // _PROBE_COPIES)):
        picked = cols[piece]
        probes = K.xp.zeros((order, len(picked)))
        probes[picked, np.arange(len(picked))] = 1
        exact = K.block(slice(None), picked) + P.damping * probes
        squares = ((P.apply(probes) - exact) * factors[piece]) ** 2
        totals = squares.sum(axis=0)
        misfit += to_host(squares.sum(axis=1))
        size += to_host(((exact * factors[piece]) ** 2).sum(axis=1))
        votes += to_host((squares / K.xp.where(totals > 0, totals, 1)).sum(axis=1))
    return _RowSums(misfit, size, votes)
