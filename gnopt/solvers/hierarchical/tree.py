"""The tree's nodes, which every rank knows, and their matrices, which only each node's owner holds.

A node's *number* is its place in its level. Node k's children are 2k and 2k + 1 of the level below.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, is_device
from gnopt.solvers.approximation import first_nonzero
from gnopt.solvers.triangular import solve_lower

PADDING = 1.25
"""On a device, a stack may take this many times the memory of its nodes, in return for fewer launches."""


class Node(NamedTuple):
    """K's indices in a node, as ``skeleton`` and ``rest``. ``order`` sorts them so from how they arrived."""

    order: Indices
    skeleton: Indices
    rest: Indices

    @property
    def stored_numbers(self) -> int:
        """The entries of its Schur complement, its regression and its gain."""
        return len(self.rest) * (len(self.rest) + 2 * len(self.skeleton))

    @property
    def work(self) -> int:
        """The numbers that a sweep reads for it: its matrices, and its rows of a vector."""
        return self.stored_numbers + len(self.order)


class Split(NamedTuple):
    """A node with its T and S on the host. ``scale`` is the largest variance of its indices, or 1.

    ``covariance`` is that of the skeleton with the error x_r − T·x_s. A true regression has none.
    """

    node: Node
    regression: Array
    schur_complement: Array
    scale: float
    covariance: Array | None = None


def largest_variance(block: Array) -> float:
    return first_nonzero(float(block.diagonal().max(initial=0)), 1.0)


def regressed(indices: Indices, block: Array, order: Indices, factor: Array) -> Split:
    """Return the node's T and S, from a partial Cholesky factor [L_s; L_r] whose pivots are the skeleton."""
    rank = factor.shape[1]
    rest = order[rank:]
    of_skeleton = factor[:rank]
    of_rest = factor[rank:]
    regression = solve_lower(of_skeleton, of_rest.T, transposed=True).T  # L_r·L_s⁻¹
    schur_complement = block[np.ix_(rest, rest)] - of_rest @ of_rest.T
    node = Node(order, indices[order[:rank]], indices[rest])
    return Split(node, regression, schur_complement, largest_variance(block))


@dataclass(frozen=True, eq=False)
class Stack:
    """Nodes of one level that each operation takes together, along a first axis.

    On the host a stack is one node, without that axis. On a device, smaller nodes are padded with one further
    index, p, which is coupled to nothing.
    """

    numbers: list[int]
    skeleton: Array
    rest: Array
    regression: Array
    scale: Array | float
    covariance: Array | None

    @property
    def nbytes(self) -> int:
        parts = (self.skeleton, self.rest, self.regression, self.covariance)
        return sum(part.nbytes for part in parts if part is not None)


class Level(NamedTuple):
    """All the ``nodes`` of one height with their ``owners``, and the ``stacks`` of this rank's nodes."""

    nodes: list[Node]
    owners: list[int]
    stacks: list[Stack]


class Tree(NamedTuple):
    """``levels`` go from the leaves up. ``zeros`` are K's zero columns, and ``scale`` its largest variance.

    ``entries`` counts the entries of K that were read. ``is_interpolated`` says that the splits are
    interpolations, and so have covariances.
    """

    levels: list[Level]
    zeros: Indices
    scale: float
    entries: int
    is_interpolated: bool


# Stacks


def stacked(splits: dict[int, Split], order: int, xp: Any) -> list[tuple[Stack, Array]]:
    """Return the nodes as stacks, each with its Schur complements. ``order`` is K's."""
    if is_device(xp):
        return [_padded(group, splits, order, xp) for group in _groups_of_like_shape(splits)]
    return [
        (Stack([number], node.skeleton, node.rest, regression, scale, covariance), schur_complement)
        for number, (node, regression, schur_complement, scale, covariance) in splits.items()
    ]


def _groups_of_like_shape(splits: dict[int, Split]) -> list[list[int]]:
    shapes = {number: split.regression.shape for number, split in splits.items()}
    groups: list[list[int]] = []
    for number in sorted(shapes, key=shapes.__getitem__):
        if groups and _can_stack([shapes[member] for member in [*groups[-1], number]]):
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


def _can_stack(shapes: list[tuple[int, ...]]) -> bool:
    """Return whether regressions of these shapes can be padded to one shape with little waste."""
    rests, ranks = np.transpose(shapes)
    if rests.any() and not rests.all():  # A node without a rest is skipped, and so cannot join others.
        return False

    def numbers(rest: Array, rank: Array) -> Array:
        return rest * (rest + 2 * rank) + rest + rank

    padded_numbers = len(shapes) * numbers(rests.max(), ranks.max())
    return bool(padded_numbers <= PADDING * numbers(rests, ranks).sum())


def _padded(numbers: list[int], splits: dict[int, Split], order: int, xp: Any) -> tuple[Stack, Array]:
    members = [splits[number] for number in numbers]
    count = len(members)
    rest, rank = np.max([split.regression.shape for split in members], axis=0)
    scales = np.array([[split.scale] for split in members])
    skeletons = np.full((count, rank), order)
    rests = np.full((count, rest), order)
    regressions = np.zeros((count, rest, rank))
    covariances = np.zeros((count, rank, rest))
    schur_complements = scales[:, :, None] * np.eye(rest)  # The padding must stay definite.

    for k, split in enumerate(members):
        own_rest, own_rank = split.regression.shape
        skeletons[k, :own_rank] = split.node.skeleton
        rests[k, :own_rest] = split.node.rest
        regressions[k, :own_rest, :own_rank] = split.regression
        schur_complements[k, :own_rest, :own_rest] = split.schur_complement
        if split.covariance is not None:
            covariances[k, :own_rank, :own_rest] = split.covariance
    covariance = None
    if members[0].covariance is not None:
        covariance = xp.asarray(covariances)
    skeletons, rests, regressions, scales = map(xp.asarray, (skeletons, rests, regressions, scales))
    stack = Stack(numbers, skeletons, rests, regressions, scales, covariance)
    return stack, xp.asarray(schur_complements)
