"""Sweeps of vectors x up and down a tree that ranks divide.

A rank keeps only the rows of its own nodes up to date. A node meets its parent only in the rows of its
skeleton, so those are all that passes between two tiers, in one sum. A last sum collects the leaves' rows.
With t tiers, a sweep up and down again so makes 2t − 1 calls.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.parallel import Communicator
from gnopt.solvers.hierarchical.owners import for_children, tiers_of
from gnopt.solvers.hierarchical.tree import Level, Tree


class _Crossing(NamedTuple):
    """The ``rows`` that change owner between two levels, and the places in them of this rank's own."""

    rows: Indices
    own_below: Indices
    own_above: Indices


class Sweeps:
    """Each sweep yields the heights in turn. The caller then applies this rank's nodes of that level to x."""

    def __init__(self, tree: Tree, comm: Communicator) -> None:
        levels = tree.levels
        self._comm = comm
        self._heights = range(len(levels))
        self._crossings: dict[int, _Crossing] = {}  # By the height of the lower level.
        for tier in tiers_of([level.owners for level in levels])[:-1]:
            top = tier[-1]
            self._crossings[top] = _crossing(levels[top], levels[top + 1], comm.rank)
        self._own_rows = _own_rows(tree, comm.rank)

    def up(self, x: Array) -> Iterator[int]:
        for height in self._heights:
            yield height
            if height in self._crossings:
                rows, own_below, _ = self._crossings[height]
                x[rows] = self._from_owners(x[rows], own_below)

    def down(self, x: Array) -> Iterator[int]:
        for height in reversed(self._heights):
            if height in self._crossings:
                rows, _, own_above = self._crossings[height]
                x[rows] = self._from_owners(x[rows], own_above)
            yield height

    def collected(self, x: Array) -> Array:
        """Return all the rows of x after a sweep down, the same on every rank."""
        if self._comm.size == 1:
            return x
        return self._from_owners(x, self._own_rows)

    def _from_owners(self, x: Array, own_rows: Indices) -> Array:
        """Return each row of x as it is on the one rank that names it among its own."""
        own_term = namespace(x).zeros(x.shape)
        own_term[own_rows] = x[own_rows]
        return self._comm.sum(own_term, copy=False)


def _crossing(level: Level, above: Level, rank: int) -> _Crossing:
    owners_below = np.array(level.owners)
    owners_above = np.array(for_children(above.owners, len(level.nodes)))
    numbers = np.flatnonzero(owners_below != owners_above)
    skeletons = [level.nodes[number].skeleton for number in numbers]
    node_of_row = np.repeat(numbers, [len(skeleton) for skeleton in skeletons])
    return _Crossing(
        rows=np.concatenate(skeletons),
        own_below=np.flatnonzero(owners_below[node_of_row] == rank),
        own_above=np.flatnonzero(owners_above[node_of_row] == rank),
    )


def _own_rows(tree: Tree, rank: int) -> Indices:
    """Return the indices in this rank's leaves. K's zero columns are in no leaf, and go to rank 0."""
    pieces = [np.zeros(0, np.intp)]
    if rank == 0:
        pieces.append(tree.zeros)
    for leaves in tree.levels[:1]:
        for node, owner in zip(leaves.nodes, leaves.owners, strict=True):
            if owner == rank:
                pieces += [node.skeleton, node.rest]
    return np.concatenate(pieces)
