"""Partial Cholesky factorisations that choose their pivots. They run on the host.

Think of the block as a covariance. Taking a pivot conditions on that index, and the diagonal of the Schur
complement is the variance that remains of each other index. The functions return the indices with the k
pivots first, and their m × k factor in that order.

Harbrecht, Peters and Schneider, "On the low-rank approximation by the pivoted Cholesky decomposition", 2012.
"""

import numpy as np
from scipy.linalg.lapack import dpstrf

from gnopt.backend import Array, Indices, dots
from gnopt.kernels.skeleton import pivot_on_coupling
from gnopt.solvers.triangular import solve_lower

_SMALLEST_PIVOT = 1e-8
"""Relative to its own diagonal entry. A variance that has shrunk further has lost half of its digits."""

_MOST_GROWTH = 1e3
"""A regression may multiply the rounding of a block by this much, which leaves room for a tol of 10⁻⁸."""

_NOISE_COLUMNS = 16
"""They estimate that growth to within about a third for each index."""

_TIE_BREAK = 1e-6
"""This share of its variance is added to what an index explains, so that if none explains any, the largest
variance is taken."""

_CANDIDATES = 128
"""Their blocks fit in a core's cache, and a round takes dozens of them."""

_STALE_GAIN_SHARE = 0.5
"""A round ends when its best candidate gains less than this share of what the best other index did before
the round, which has since fallen too."""


def pivoted_cholesky(block: Array, negligible: Array) -> tuple[Indices, Array]:
    """Pivot until each index i has a remaining variance of at most ``negligible[i]``, which is positive."""
    if not (block.diagonal() > negligible).any():
        return np.arange(len(block)), np.zeros((len(block), 0))
    # LAPACK takes one tolerance for all indices, so each is measured in units of its own.
    units = np.sqrt(negligible)
    scaled = block / units / units[:, None]
    factor, one_based_order, rank, _ = dpstrf(scaled.T, tol=1, lower=True, overwrite_a=True)
    order = one_based_order.astype(np.intp) - 1
    return order, np.tril(factor[:, :rank]) * units[order, None]


def informative_cholesky(
    block: Array, negligible: Array, outside: Array, damping: float, rank: int
) -> tuple[Indices, Array]:
    """Take up to ``rank`` pivots, each of which explains the most of what is left of ``outside``.

    Column i of ``outside`` is the covariance of index i with some whitened other indices. Given the pivots
    so far, index i explains ‖outside[:, i]‖² / (block[i, i] + damping) of them.

    The pivots come in rounds. Each is greedy among the best few candidates, and only then updates the other
    indices, by matrix products.
    """
    outside = np.array(outside, order="C")
    variances = block.diagonal().copy()
    least_variances = np.maximum(negligible, _SMALLEST_PIVOT * variances)
    F = np.zeros((rank, len(block)))  # With its first rows, what is left of the block is block − FᵀF.
    pivots = np.zeros(0, np.intp)

    while len(pivots) < rank:
        gains = _gains(dots(outside, outside, 0), variances, least_variances, damping)
        by_gain = np.argsort(-gains, kind="stable")
        candidates = by_gain[:_CANDIDATES]
        least_gain = _STALE_GAIN_SHARE * gains[by_gain[_CANDIDATES:]].max(initial=0)

        so_far = F[: len(pivots)]
        explained = so_far[:, candidates]
        among_candidates = block[np.ix_(candidates, candidates)] - explained.T @ explained
        np.fill_diagonal(among_candidates, variances[candidates])
        chosen, L = _greedy_pivots(
            among_candidates,
            outside[:, candidates],
            least_variances[candidates],
            damping,
            least_gain,
            rank - len(pivots),
        )
        if len(chosen) == 0:
            break

        new = candidates[chosen]
        rows = solve_lower(L, block[new] - explained[:, chosen].T @ so_far)
        rows[:, new] = L.T
        outside -= solve_lower(L, outside[:, new].T).T @ rows
        variances -= dots(rows, rows, 0)
        variances[new] = 0
        F[len(pivots) : len(pivots) + len(new)] = rows
        pivots = np.append(pivots, new)
    return _pivots_first(pivots, F)


def _greedy_pivots(
    block: Array, outside: Array, least_variances: Array, damping: float, least_gain: float, rank: int
) -> tuple[Indices, Array]:
    """Return up to ``rank`` pivots that gain at least ``least_gain``, and their block's Cholesky factor."""
    rank = min(rank, len(block))
    gram = outside.T @ outside
    variances = block.diagonal().copy()
    couplings = gram.diagonal().copy()  # ‖outside[:, i]‖², given the pivots.
    # With the first j rows of these two, what is left after j steps is block − FᵀF and gram − FᵀG − GᵀF.
    F = np.zeros((rank, len(block)))
    G = np.zeros((rank, len(block)))

    pivots: list[int] = []
    for j in range(rank):
        gains = _gains(couplings, variances, least_variances, damping)
        i = int(gains.argmax())
        if gains[i] < least_gain:
            break
        gram_row = gram[i] - G[:j, i] @ F[:j] - F[:j, i] @ G[:j]
        deviation = variances[i] ** 0.5
        F[j] = (block[i] - F[:j, i] @ F[:j]) / deviation
        G[j] = (gram_row - couplings[i] / (2 * deviation) * F[j]) / deviation
        variances -= F[j] ** 2
        couplings -= 2 * F[j] * G[j]
        variances[i] = 0
        pivots.append(i)
    return np.array(pivots, np.intp), np.tril(F[: len(pivots), pivots].T)


def _gains(couplings: Array, variances: Array, least_variances: Array, damping: float) -> Array:
    """Return how much each index would explain as the next pivot, or −1 if it may not be one."""
    is_allowed = variances > least_variances
    explained = np.maximum(couplings, 0) + _TIE_BREAK * variances
    return np.divide(explained, variances + damping, out=np.full(len(variances), -1.0), where=is_allowed)


def coupling_cholesky(
    block: Array, rounding: Array, coupling: Array, weights: Array, allowed: float, rank: int
) -> tuple[Indices, Array]:
    """Take up to ``rank`` pivots, until little is left of ``coupling``.

    Row i of ``coupling`` is the covariance of index i with other indices. Given the pivots, the sum of
    weights[i]·‖coupling[i]‖² should be at most ``allowed``. ``rounding`` is that of the diagonal.
    """
    rank = min(rank, len(block))
    factor = np.zeros((len(block), rank))
    pivots = np.empty(rank, np.intp)
    noise = np.random.default_rng(0).standard_normal((len(block), _NOISE_COLUMNS))
    noise *= np.sqrt(rounding / _NOISE_COLUMNS)[:, None]
    allowed_rounding = _MOST_GROWTH * (weights @ rounding)
    count = pivot_on_coupling(
        block, coupling.copy(), noise, weights, allowed, allowed_rounding, factor, pivots
    )
    return _pivots_first(pivots[:count], factor.T)


def _pivots_first(pivots: Indices, F: Array) -> tuple[Indices, Array]:
    """Return the order of the indices, and the factor in it, from the first rows of its transpose F."""
    is_other = np.ones(F.shape[1], bool)
    is_other[pivots] = False
    order = np.concatenate([pivots, np.flatnonzero(is_other)])
    return order, np.tril(F[: len(pivots), order].T)
