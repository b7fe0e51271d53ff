"""The tree's nodes, which every rank knows, and their matrices, which only each node's owner holds."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.parallel import Communicator

Value = TypeVar("Value")

PADDING = 1.25
"""On a device, a stack may take this many times the memory of its nodes."""


class Node(NamedTuple):
    """``order`` sorts the node's indices into skeleton and rest."""

    order: Indices
    skeleton: Indices
    rest: Indices


class Split(NamedTuple):
    """A node with its T and S on the host. ``scale`` is the largest variance of its indices."""

    node: Node
    regression: Array
    remainder: Array
    scale: float


@dataclass(frozen=True, eq=False)
class Stack:
    """Nodes of one level that each operation takes together. On the host, one node, without that axis.

    Padding points to one further index, which is coupled to nothing. ``remainder`` is S at first. Once the
    nodes are eliminated, it is D's factorisation, which still holds S.
    """

    numbers: list[int]
    skeleton: Array
    rest: Array
    regression: Array
    remainder: Any
    scale: Any
    gain: Array = None

    @property
    def nbytes(self) -> int:
        parts = (self.skeleton, self.rest, self.regression, self.remainder, self.gain)
        return sum(part.nbytes for part in parts if part is not None)


class Level(NamedTuple):
    """Node k's children are 2k and 2k + 1 of the level below. ``stacks`` has this rank's nodes."""

    nodes: list[Node]
    owners: list[int]
    stacks: list[Stack]


class Tree(NamedTuple):
    """Levels from the leaves up. ``zeros`` are K's zero columns, and ``scale`` its largest variance."""

    levels: list[Level]
    zeros: Indices
    scale: float
    entries: int


def assigned(sizes: Sequence[int], held: Array) -> list[int]:
    """An owner for each node of a level, which is added to ``held``: the largest goes to the idlest rank."""
    idlest, owners = sorted((0, load, rank) for rank, load in enumerate(held)), [0] * len(sizes)
    for number in np.argsort(sizes, kind="stable")[::-1]:
        work, load, owners[number] = idlest[0]
        heapq.heapreplace(idlest, (work + sizes[number] ** 2, load, owners[number]))
        held[owners[number]] += sizes[number] ** 2
    return owners


def to_parents(comm: Communicator, values: dict[int, Value], owners: list[int]) -> dict[int, list[Value]]:
    """Send a value for each of this rank's nodes to its parent's owner, which gets them in order."""
    parcels: list[dict[int, Value]] = [{} for _ in range(comm.size)]
    for number, value in values.items():
        parcels[owners[number // 2]][number] = value
    arrived = {number: value for parcel in comm.exchange(parcels) for number, value in parcel.items()}
    return {k // 2: [arrived[j] for j in (k, k + 1) if j in arrived] for k in sorted(arrived) if k % 2 == 0}


def stacked(splits: dict[int, Split], order: int, xp: Any) -> list[Stack]:
    """On a device, nodes of like size are padded to one shape, so that a level takes a few launches."""
    if xp is np:
        return [Stack([k], *node[1:], T, S, scale or 1.0) for k, (node, T, S, scale) in splits.items()]
    groups: list[list[int]] = []
    for number in sorted(splits, key=lambda k: splits[k].regression.shape):
        joined = [*groups[-1], number] if groups else []
        rest, rank = np.reshape([splits[k].regression.shape for k in joined], (-1, 2)).T
        if (
            joined
            and len(joined) * _numbers(rest.max(), rank.max()) <= PADDING * _numbers(rest, rank).sum()
            and rest.all() == rest.any()
        ):
            groups[-1] = joined
        else:
            groups.append([number])
    return [_padded(group, [splits[k] for k in group], order, xp) for group in groups]


def _numbers(rest: Any, rank: Any) -> Any:
    return rest * (rest + 2 * rank) + rest + rank


def _padded(numbers: list[int], splits: list[Split], order: int, xp: Any) -> Stack:
    (rest, rank), count = np.max([split.regression.shape for split in splits], axis=0), len(splits)
    scales = np.array([[split.scale or 1.0] for split in splits])
    skeletons, rests = np.full((count, rank), order), np.full((count, rest), order)
    T, S = np.zeros((count, rest, rank)), scales[:, :, None] * np.eye(rest)
    for k, (node, regression, remainder, _) in enumerate(splits):
        r, s = regression.shape
        skeletons[k, :s], rests[k, :r], T[k, :r, :s], S[k, :r, :r] = (
            node.skeleton,
            node.rest,
            regression,
            remainder,
        )
    return Stack(numbers, *map(xp.asarray, (skeletons, rests, T, S, scales)))
