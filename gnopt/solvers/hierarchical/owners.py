"""Which rank holds each node, and the sending of nodes' values between ranks.

While the skeletons are chosen, the ranks meet at every level anyway, to read K. So each level is divided by
itself. A sweep of the finished tree should seldom wait for another rank. So its levels are grouped in a few
*tiers*, and within a tier each rank has whole subtrees: a node has its parent's owner, unless it is at the
top of its tier. The tiers are chosen last, when the work of every node is known.
"""

import heapq
import itertools
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from gnopt.backend import Indices
from gnopt.parallel import Communicator

Value = TypeVar("Value")

_MOST_SUBTREES_PER_RANK = 64
"""So many balance the ranks even if all the work lies in a quarter of the tree."""

_LEAST_SAVING = 0.01
"""A further tier takes a solve two more MPI calls, and must save this share of the cost."""

_MEMORY_WEIGHT = 0.5
"""Of the fullest rank's memory in the cost. With none, the nodes near the root piled up on one rank, and with
twice as much, a sweep of a classifier's tree on two ranks would take 6% longer."""


class Owners:
    """Assigns jobs to ranks, so as to balance the work of each batch, and then the memory of all batches."""

    def __init__(self, rank_count: int) -> None:
        self.held = np.zeros(rank_count, np.int64)

    def assign(self, works: Sequence[int]) -> list[int]:
        """Return an owner for each job of a batch."""
        shares, totals = _shared_out(works, len(self.held))
        return self.take(totals)[shares].tolist()

    def take(self, totals: Indices) -> Indices:
        """Return the rank for each share of a batch. The one that holds the least takes the most."""
        ranks = np.empty_like(self.held)
        ranks[np.argsort(-totals, kind="stable")] = np.argsort(self.held, kind="stable")
        self.held[ranks] += totals
        return ranks


def _shared_out(works: Sequence[int], count: int) -> tuple[Indices, Indices]:
    """Return each job's share, and each share's total. The largest job that is left joins the least share."""
    shares = np.zeros(len(works), np.intp)
    totals = np.zeros(count, np.int64)
    least_first = [(0, share) for share in range(count)]
    for job in sorted(range(len(works)), key=works.__getitem__, reverse=True):
        total, share = least_first[0]
        shares[job] = share
        totals[share] += works[job]
        heapq.heapreplace(least_first, (total + works[job], share))
    return shares, totals


# The finished tree. ``works`` and ``owners`` have a list for each level, from the leaves up.


def subtree_owners(works: list[list[int]], rank_count: int) -> list[list[int]]:
    """Return an owner for each node, in at most 2 + ⌈log₂ rank_count⌉ tiers."""
    if rank_count == 1 or not works:
        return [[0] * len(of_level) for of_level in works]
    assigner = Owners(rank_count)
    owners: list[list[int]] = [[] for _ in works]
    # The upper tiers have few subtrees, and so the most uneven shares. The lower ones make up for those.
    for tier in reversed(_cheapest_tiers(works, rank_count)):
        of_subtrees = assigner.assign(_subtree_works(works, tier))
        for height in tier:
            depth = tier[-1] - height
            owners[height] = [of_subtrees[number >> depth] for number in range(len(works[height]))]
    return owners


def _cheapest_tiers(works: list[list[int]], rank_count: int) -> list[range]:
    """Begin with a tier for each upper level, and join those neighbours whose joining costs the least."""

    @cache
    def totals_of(tier: range) -> Indices:
        return _shared_out(_subtree_works(works, tier), rank_count)[1]

    def cost(tiers: list[range]) -> float:
        """Return a sweep's time, as each tier waits for its busiest rank, plus the fullest rank's memory."""
        assigner = Owners(rank_count)
        time = 0
        for tier in reversed(tiers):
            assigner.take(totals_of(tier))
            time += totals_of(tier).max()
        return float(time + _MEMORY_WEIGHT * assigner.held.max())

    most_tiers = 2 + (rank_count - 1).bit_length()
    most_subtrees = _MOST_SUBTREES_PER_RANK * rank_count
    tiers = _tiers_up_to([height for height, level in enumerate(works) if len(level) <= most_subtrees])
    while len(tiers) > 1:
        tops = [tier[-1] for tier in tiers]
        choices = [_tiers_up_to([top for top in tops if top != dropped]) for dropped in tops[:-1]]
        fewer = min(choices, key=cost)
        if len(tiers) <= most_tiers and cost(tiers) < (1 - _LEAST_SAVING) * cost(fewer):
            break
        tiers = fewer
    return tiers


def _tiers_up_to(tops: list[int]) -> list[range]:
    """Return the heights in each tier, given the greatest of each."""
    return [range(below + 1, top + 1) for below, top in itertools.pairwise([-1, *tops])]


def _subtree_works(works: list[list[int]], tier: range) -> list[int]:
    """Return the work of each node at the top of the tier, with that of its descendants in the tier."""
    totals = np.zeros(len(works[tier[-1]]), np.int64)
    for height in tier:
        ancestors = np.arange(len(works[height])) >> (tier[-1] - height)
        np.add.at(totals, ancestors, works[height])
    return totals.tolist()


def renamed(
    owners: list[list[int]], holders: list[list[int]], works: list[list[int]], rank_count: int
) -> list[list[int]]:
    """Return the owners with the ranks permuted, so that the most work stays with its present holders."""
    staying = np.zeros((rank_count, rank_count), np.int64)
    for new, present, work in zip(owners, holders, works, strict=True):
        np.add.at(staying, (new, present), work)
    _, names = linear_sum_assignment(staying, maximize=True)
    return [names[of_level].tolist() for of_level in owners]


def tiers_of(owners: list[list[int]]) -> list[range]:
    """Return the heights in each tier. One ends where a node's owner is not its parent's."""
    tops = []
    for height, of_level in enumerate(owners):
        is_root = height + 1 == len(owners)
        if is_root or of_level != for_children(owners[height + 1], len(of_level)):
            tops.append(height)
    return _tiers_up_to(tops)


def for_children(owners: list[int], child_count: int) -> list[int]:
    """Return, for each node of the level below, its parent's owner."""
    return [owners[number // 2] for number in range(child_count)]


# Sending


def sent(comm: Communicator, values: dict[int, Value], receivers: list[int]) -> dict[int, Value]:
    """Send a value for each of this rank's nodes to that node's receiver. Return those that arrive here."""
    parcels: list[dict[int, Value]] = [{} for _ in range(comm.size)]
    for number, value in values.items():
        parcels[receivers[number]][number] = value
    arrived: dict[int, Value] = {}
    for parcel in comm.exchange(parcels):
        arrived.update(parcel)
    return arrived


def by_parent(values: dict[int, Value]) -> dict[int, list[Value]]:
    """Return the nodes' values in order, under their parents' numbers."""
    of_children: dict[int, list[Value]] = {}
    for number in sorted(values):
        of_children.setdefault(number // 2, []).append(values[number])
    return of_children


def to_parents(comm: Communicator, values: dict[int, Value], owners: list[int]) -> dict[int, list[Value]]:
    """Send a value for each of this rank's nodes to its parent's owner. Return the children's, in order."""
    return by_parent(sent(comm, values, for_children(owners, 2 * len(owners))))
