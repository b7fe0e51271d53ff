"""Choose the skeletons, level by level. All ranks ask for the same blocks; one keeps and works on each."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, tuned
from gnopt.matrices.base import Matrix
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import Settings, checked_diagonal
from gnopt.solvers.hierarchical.coupling import Aim, CouplingCompression
from gnopt.solvers.hierarchical.distances import Distances
from gnopt.solvers.hierarchical.front import BlockReader, Front, for_each_node
from gnopt.solvers.hierarchical.information import OutsideSample
from gnopt.solvers.hierarchical.ordering import leaves
from gnopt.solvers.hierarchical.owners import Owners, renamed, sent, subtree_owners, to_parents
from gnopt.solvers.hierarchical.reach import suspects
from gnopt.solvers.hierarchical.tree import PADDING, Level, Node, Split, Tree, regressed, stacked
from gnopt.solvers.pivoting import pivoted_cholesky

DEFAULT_NUMBERS = 960
"""The budget, in float64 numbers for each index, when the user sets no option. It allows ranks near 300."""

NUMBERS_PER_RANK = 3
"""A node of at most 2k indices and rank k stores at most 3k numbers for each index that it eliminates."""

BOOKKEEPING = 16
"""The numbers for each index that are set aside for lists of indices and for diagonals."""

_LARGEST_LEAF = 128
"""A leaf's whole block is read and may be stored, so larger leaves cost more. Smaller ones add levels."""

_LARGEST_OUTSIDE_SAMPLE = 768
"""Every node factorises the block of this sample, at a cost that grows with the cube of its size."""

_SAMPLE_BETWEEN_UNITS = 32
"""Where A's rows are even, units couple weakly, and larger samples saved few iterations or none."""

_DAMPING_SHARE = 1e-3
"""Without a tolerance, a remaining variance is negligible below this share of λ."""

_NOISE_MARGIN = 100
_LEAST_NOISE = 1e-13
"""It is always negligible within this many roundings of its diagonal entry, or this share of it."""


class LimitMet(Exception):
    """The rank or the memory stopped an interpolation, which is of no use unless it is accurate."""


class _SplitLevel(NamedTuple):
    """All the ``nodes`` of a level, the ``holders`` that split them, and this rank's ``splits``."""

    nodes: list[Node]
    holders: list[int]
    splits: dict[int, Split]


def has_no_limit(settings: Settings) -> bool:
    return settings.tol is None and settings.rank is None and settings.max_bytes is None


def padding(K: Matrix) -> float:
    """Return the factor by which stacking the nodes may raise their memory."""
    return tuned(K.xp, host=1, device=PADDING)


class Compression:
    """One pass from the leaves to the root. It keeps count of the memory left and of the entries read.

    With an ``aim``, a skeleton explains its node's coupling to the outside. Without one it explains the
    node's own block, which bounds that coupling with no sampling, but has low rank far less often.
    ``layout`` is K's own ordering, or distances, which an aim needs. ``met_limit`` says that the rank or the
    memory kept a skeleton from the aim. ``suspects`` are the columns in which samples may have missed most.
    """

    def __init__(
        self,
        K: Matrix,
        damping: float,
        settings: Settings,
        layout: list[Indices] | Distances,
        aim: Aim | None,
    ) -> None:
        self.K = K
        self.damping = damping
        self.largest_rank = settings.rank_or(K.shape[0])
        self.rng = np.random.default_rng(settings.seed)
        self.owners = Owners(K.comm.size)
        self.numbers_left = _affordable_numbers(K, settings)
        self.reader = BlockReader(K)
        self.diagonal = checked_diagonal(K)
        self.negligible = _negligible_variances(K, self.diagonal, damping, settings.tol)
        self.interpolates = aim is not None and aim.interpolates
        self.met_limit = False
        self.suspects = np.zeros(0, np.intp)
        self.outside: OutsideSample | None = None
        self.largest_sample = _LARGEST_OUTSIDE_SAMPLE
        if isinstance(layout, list) and K.jacobian is not None and K.jacobian.has_even_rows:
            self.largest_sample = _SAMPLE_BETWEEN_UNITS
            if has_no_limit(settings):
                # Nodes up to a whole unit then lose nothing. Beyond that, twice the rank saves a quarter of
                # the iterations, and takes three times as long to build.
                half_a_unit = math.ceil(max(map(len, layout)) / 2)
                self.largest_rank = max(half_a_unit, DEFAULT_NUMBERS // NUMBERS_PER_RANK)

        leaf_size = min(_LARGEST_LEAF, 2 * self._rank_limit(K.shape[0]))
        self.leaves = leaves(layout, self.diagonal, leaf_size, self.rng)
        self.by_coupling = None
        if aim is not None and isinstance(layout, Distances) and len(self.leaves) > 1:
            self.by_coupling = CouplingCompression(
                self.reader, layout, self.leaves, aim, self.numbers_left, self.rng
            )

    def run(self) -> tuple[Tree, list[list[Array]]]:
        """Return the tree, and the Schur complements of each of its stacks, level by level."""
        levels, schur_complements = _in_subtrees(self._split_levels(), self.K)
        zeros = np.flatnonzero(self.diagonal == 0)
        scale = float(self.diagonal.max())
        return Tree(levels, zeros, scale, self.reader.entries, self.interpolates), schur_complements

    def _split_levels(self) -> list[_SplitLevel]:
        K = self.K
        levels = []
        front = self._first_front()
        if self.by_coupling is not None:
            self.suspects = suspects(front, self.diagonal, K.comm)
        with progress_bar("hierarchy", total=K.shape[0]) as bar:
            while front.sets:
                nodes, splits = self._split(front)
                levels.append(_SplitLevel(nodes, front.owners, splits))
                self.numbers_left -= sum(node.stored_numbers for node in nodes)
                bar.update(sum(len(node.rest) for node in nodes))
                if len(nodes) == 1:
                    break
                front = self._parents(front, nodes)
                if self.by_coupling is not None and len(front.sets) > 1:  # The root needs no weights.
                    self.by_coupling.move_up(splits, front.owners)
                if self.outside is not None:
                    self.outside.move_up(nodes, front.owners)
        return levels

    def _rank_limit(self, indices_left: int) -> int:
        """Return the largest rank at which the memory that is left would do for all these indices."""
        affordable = int(self.numbers_left / (NUMBERS_PER_RANK * max(indices_left, 1)))
        return max(1, min(self.largest_rank, affordable))

    # From one level to the next

    def _first_front(self) -> Front:
        owners = self.owners.assign([len(leaf) ** 2 for leaf in self.leaves])
        requests = {number: (leaf, leaf) for number, leaf in enumerate(self.leaves)}
        return Front(self.leaves, owners, self.reader.for_owners(requests, owners))

    def _parents(self, front: Front, nodes: list[Node]) -> Front:
        """Return the skeletons merged in pairs. Only the block between the two of a pair is new."""
        sets = []
        requests = {}
        for number, first in enumerate(range(0, len(nodes), 2)):
            skeletons = [node.skeleton for node in nodes[first : first + 2]]
            sets.append(np.concatenate(skeletons))
            if len(skeletons) == 2:  # An odd node out moves up alone.
                requests[number] = (skeletons[0], skeletons[1])
        owners = self.owners.assign([len(indices) ** 2 for indices in sets])

        def of_skeleton(number: int) -> Array:
            kept = nodes[number].order[: len(nodes[number].skeleton)]
            # Each whole block is freed as soon as it has been cut down.
            return front.blocks.pop(number).take(kept, axis=0).take(kept, axis=1)

        comm = self.K.comm
        of_children = to_parents(comm, for_each_node(comm, of_skeleton, front.blocks), owners)
        between = self.reader.for_owners(requests, owners)

        def joined(number: int) -> Array:
            children = of_children[number]
            if len(children) == 1:
                return children[0]
            coupling = between[number]
            return np.block([[children[0], coupling], [coupling.T, children[1]]])

        blocks = for_each_node(comm, joined, of_children)
        return Front(sets, owners, blocks)

    # Choosing the skeletons of one level

    def _split(self, front: Front) -> tuple[list[Node], dict[int, Split]]:
        """Split each node into skeleton and rest. Return all the nodes, and the splits of this rank's.

        The pivots are the largest couplings, or else the largest variances. Where those cannot meet the
        tolerance within the limit on the rank, they are chosen instead for what they tell about a sample of
        the indices outside the node. That takes a third fewer iterations than either.
        """
        is_root = len(front.sets) == 1
        limit = self._rank_limit(sum(len(indices) for indices in front.sets))

        def by_variance(number: int) -> Split | None:
            indices = front.sets[number]
            block = front.blocks[number]
            negligible = self.negligible[indices]
            if is_root:  # Nothing is outside it, so it needs no skeleton.
                negligible = np.full(len(block), np.inf)
            order, factor = pivoted_cholesky(block, negligible)
            if factor.shape[1] > limit:
                return None
            return regressed(indices, block, order, factor)

        if self.by_coupling is None or is_root:
            splits = self._for_each(by_variance, list(front.blocks))
        else:
            splits = self.by_coupling.split(front, limit)
        numbers = range(len(front.sets))
        nodes = self._nodes_of_all_ranks(splits)
        unfinished = [number for number in numbers if number not in nodes]
        if unfinished and self.interpolates:
            raise LimitMet
        if unfinished:
            self.met_limit = True
            informative = self._split_by_information(front, unfinished, limit)
            splits.update(informative)
            nodes.update(self._nodes_of_all_ranks(informative))
        return [nodes[number] for number in numbers], splits

    def _nodes_of_all_ranks(self, splits: dict[int, Split]) -> dict[int, Node]:
        """Every rank needs the nodes' indices, since it adds its samples' terms to their parents' blocks."""
        return self.K.comm.merge({number: split.node for number, split in splits.items()})

    def _split_by_information(self, front: Front, numbers: list[int], limit: int) -> dict[int, Split]:
        if self.outside is None or self.outside.is_stale(front):
            size = min(2 * limit, self.largest_sample)
            self.outside = OutsideSample(self.reader, front, size, self.damping, self.rng)
        self.outside.read(front, numbers)
        split = partial(self.outside.split, front, negligible=self.negligible, rank=limit)
        return self._for_each(split, [number for number in numbers if number in front.blocks])

    def _for_each(self, split: Callable[[int], Split | None], numbers: list[int]) -> dict[int, Split]:
        """Return the splits that succeed, of these nodes of this rank, which its threads share."""
        results = for_each_node(self.K.comm, split, numbers)
        return {number: result for number, result in results.items() if result is not None}


def _in_subtrees(split_levels: list[_SplitLevel], K: Matrix) -> tuple[list[Level], list[list[Array]]]:
    """Move the splits to the ranks that will keep them. Return the levels, and their stacks' S."""
    comm = K.comm
    works = [[node.work for node in level.nodes] for level in split_levels]
    holders = [level.holders for level in split_levels]
    all_owners = renamed(subtree_owners(works, comm.size), holders, works, comm.size)

    levels = []
    schur_complements = []
    for (nodes, _, splits), owners in zip(split_levels, all_owners, strict=True):
        stacks = stacked(sent(comm, splits, owners), K.shape[0], K.xp)
        splits.clear()  # Free those that have left, before the next level's arrive.
        levels.append(Level(nodes, owners, [stack for stack, _ in stacks]))
        schur_complements.append([S for _, S in stacks])
    return levels, schur_complements


def _affordable_numbers(K: Matrix, settings: Settings) -> float:
    """Return how many numbers the nodes' matrices may take together."""
    order = K.shape[0]
    numbers = settings.budget(K) / padding(K) / 8
    if has_no_limit(settings):
        numbers = min(numbers, DEFAULT_NUMBERS * order)
    return numbers - BOOKKEEPING * order


def _negligible_variances(K: Matrix, diagonal: Array, damping: float, tol: float | None) -> Array:
    """Return, for each index, the variance that a skeleton may leave unexplained."""
    tolerated = _DAMPING_SHARE * damping
    if tol is not None:
        tolerated = tol**2 * (diagonal.mean() + damping)
    noise = max(_NOISE_MARGIN * K.rounding, _LEAST_NOISE) * diagonal
    return np.maximum(tolerated, noise)
