"""Skeletons that explain a node's coupling to the outside, as far as samples of that outside show.

The model keeps a node's own block exactly, so all its error is the coupling that T leaves,
K_ro − T·K_so for the outside o. That has low rank even where the block itself has full rank, as for a rough
kernel. A skeleton is fitted to one sample of the outside, and checked on a new one. If it fails, the two are
joined, and it is fitted again.

Samples would miss the coupling of an index that has few others within its reach. A node with such an index
reads its neighbours whole instead, and its skeleton is fitted to random combinations of all those columns.
"""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches
from gnopt.solvers.hierarchical.distances import Distances
from gnopt.solvers.hierarchical.front import BlockReader, Front, for_each_node
from gnopt.solvers.hierarchical.neighbours import Neighbours, Outside, Sample
from gnopt.solvers.hierarchical.reach import least_reach
from gnopt.solvers.hierarchical.splits import Task, by_interpolation, by_regression, rounding_of
from gnopt.solvers.hierarchical.tree import Split
from gnopt.solvers.hierarchical.weights import Weights

_SMALLEST_SAMPLE = 64
"""Enough to reach the near edge of each neighbour on a line. With half as many, rings often missed theirs."""

_INDICES_PER_SAMPLE = 12
"""A larger node samples one outside index for this many of its own. That may be fewer than its rank, since T
comes from the node's block, and the sample only chooses the pivots. Twice as many saved 2% of the memory."""

_MOST_ROUNDS = 6
"""The sample doubles in each round, so the last is larger than the node itself."""

_DRAWS_WITHIN_REACH = 16
"""A sample is trusted if, drawn from the node itself, it would put this many within every index's reach."""

_SMALL_NODE = 256
_LARGEST_SHORTFALL = 4
"""A small node whose sample is not trusted reads its neighbours whole. That costs a larger node so much more
that it first takes a sample of up to this many times the size."""

_THOROUGH = 16
"""From this thoroughness on, all nodes read their neighbours whole."""

_COMBINATIONS = 96
"""Of all the neighbours' columns. They give the norm of what a skeleton leaves to about a tenth."""

_NARROWEST_STRIP = 512
"""Neighbours are read in strips of at least this many columns, so that small nodes need only one."""

_REGRESSION_MARGIN = 3
_INTERPOLATION_MARGIN = 30
"""A skeleton does better on the sample that chose it. So there it must leave this much less, in squares.
An interpolation fits its whole T to the sample, and so flatters itself more."""

_SAMPLE_SHARE = 1 / 4
_FEWEST_ENTRIES_AT_ONCE = 1 << 19
_MOST_ENTRIES_AT_ONCE = 1 << 23
"""Nodes are sampled in groups, whose samples hold this share of the numbers that P may store, within these
bounds. Smaller groups would leave threads and ranks idle."""


class Aim(NamedTuple):
    """The model's ``error`` in the Frobenius norm, in units of K's largest entry.

    ``thoroughness`` multiplies the size of every sample, and divides the square of the error.
    ``interpolates`` chooses between the two ways of ``splits``.
    """

    error: float
    thoroughness: int = 1
    interpolates: bool = False


class _Fit(NamedTuple):
    """A node's ``coupling`` to its samples so far, with weighted columns, and the ``split`` fitted to it.

    The split is None if the limit on the rank is too low. A fit that ``is_final`` needs no further sample.
    """

    coupling: Array
    split: Split | None
    is_final: bool


class CouplingCompression:
    """Splits the nodes of each level in turn, for a P that may store ``affordable_numbers``."""

    def __init__(
        self,
        reader: BlockReader,
        distances: Distances,
        leaves: list[Indices],
        aim: Aim,
        affordable_numbers: float,
        rng: np.random.Generator,
    ) -> None:
        self.reader = reader
        self.comm = reader.K.comm
        self.diagonal = distances.diagonal
        self.scale = self.diagonal.max()  # In these units no square overflows.
        self.rounding = rounding_of(reader.K, self.diagonal / self.scale)
        self.thoroughness = aim.thoroughness
        self.interpolates = aim.interpolates
        self.entries_at_once = int(
            np.clip(_SAMPLE_SHARE * affordable_numbers, _FEWEST_ENTRIES_AT_ONCE, _MOST_ENTRIES_AT_ONCE)
        )
        self.rng = rng
        self.neighbours = Neighbours(distances, leaves)
        # The levels below the root share the error equally. Each node's rows have their mirror in columns.
        self.squared_error_per_level = aim.error**2 / (2 * self.neighbours.height_of_root * aim.thoroughness)

        self.in_leaf_order = np.concatenate(leaves)
        self.height = 0
        self.shortfalls: dict[int, float] = {}
        self.weights = Weights(len(self.diagonal), self.comm)

    def split(self, front: Front, limit: int) -> dict[int, Split]:
        """Return the splits of those of this rank's nodes for which a rank of ``limit`` is enough."""
        # In the leaves' order, neighbouring indices lie near each other, so stratified samples leave no gaps.
        indices = self.in_leaf_order[np.isin(self.in_leaf_order, np.concatenate(front.sets), kind="table")]
        sizes = [len(own) for own in front.sets]
        bounds = np.cumsum([0, *sizes])
        strip = max(_NARROWEST_STRIP, *sizes)
        self.shortfalls = self._shortfalls(front)
        splits = {}
        for numbers in self._groups(front, list(range(len(sizes))), strip):
            outsides = {k: self.neighbours.outside(self.height, k, indices, bounds) for k in numbers}
            short_ranged = {k: outsides.pop(k) for k in numbers if self._reads_neighbours(k, sizes[k])}
            splits.update(self._splits_by_samples(front, outsides, limit, round_number=0, earlier={}))
            splits.update(self._splits_by_neighbours(front, short_ranged, limit))
        return {number: split for number, split in splits.items() if split is not None}

    def move_up(self, splits: dict[int, Split], owners_of_parents: list[int]) -> None:
        """Go on to the next level, given the splits of all of this rank's nodes."""
        self.weights.move_up(splits, owners_of_parents)
        self.height += 1

    def _groups(self, front: Front, numbers: list[int], width: int) -> list[list[int]]:
        """Return the nodes in groups for which there is room to read ``width`` columns of each."""
        tallest = max(1, *map(len, front.sets))
        group_size = max(1, self.entries_at_once // (tallest * width))
        return [numbers[run] for run in batches(len(numbers), group_size)]

    def _shortfalls(self, front: Front) -> dict[int, float]:
        """Return the factor, 1 or more, by which each node's sample must grow in order to be trusted."""

        def shortfall(number: int) -> float:
            own = front.sets[number]
            draws_per_index = min(1, self._sample_size(len(own)) / max(1, len(own)))
            draws = draws_per_index * least_reach(front.blocks[number], self.diagonal[own])
            return max(1, _DRAWS_WITHIN_REACH / draws) if draws else np.inf

        return self.comm.merge(for_each_node(self.comm, shortfall, front.blocks))

    def _reads_neighbours(self, number: int, size: int) -> bool:
        tolerated = 1 if size <= _SMALL_NODE else _LARGEST_SHORTFALL
        return self.shortfalls[number] > tolerated or self.thoroughness >= _THOROUGH

    def _splits_by_neighbours(
        self, front: Front, outsides: dict[int, Outside], limit: int
    ) -> dict[int, Split | None]:
        """Fit these nodes to all of their neighbours, read in strips as wide as there is room for."""
        if not outsides:
            return {}
        far_count = self.thoroughness * _SMALLEST_SAMPLE
        samples = {k: outside.with_all_neighbours(far_count, self.rng) for k, outside in outsides.items()}
        tallest = max(map(len, front.sets))
        count = _COMBINATIONS + self._sample_size(tallest) - _SMALLEST_SAMPLE
        combined = {k: np.zeros((len(front.sets[k]), count)) for k in samples if k in front.blocks}
        widest = max(len(sample.indices) for sample in samples.values())
        strip = max(_NARROWEST_STRIP, tallest, self.entries_at_once // (len(samples) * tallest + count))
        for run in batches(widest, strip):
            # These keep the Frobenius norm of any combination of the rows, on average.
            mixing = self.rng.standard_normal((run.stop - run.start, count)) / np.sqrt(count)
            strips = {k: Sample(s.indices[run], s.weights[run], False) for k, s in samples.items()}
            for number, coupling in self._couplings(front, strips).items():
                combined[number] += coupling @ mixing[: coupling.shape[1]]
        return for_each_node(self.comm, lambda k: self._fitted(front, k, combined[k], limit).split, combined)

    def _splits_by_samples(
        self,
        front: Front,
        outsides: dict[int, Outside],
        limit: int,
        round_number: int,
        earlier: dict[int, _Fit],
    ) -> dict[int, Split | None]:
        """Take these nodes through this round and all later ones. ``earlier`` has the last round's fits.

        The samples grow, so the groups shrink. Each is finished before the next one is begun.
        """
        if not outsides:
            return {}
        growth = self.thoroughness * 2 ** max(0, round_number - 1)  # As many as all earlier rounds had.
        counts = {
            k: int(growth * self.shortfalls[k] * self._sample_size(len(front.sets[k]))) for k in outsides
        }
        splits = {}
        for numbers in self._groups(front, list(outsides), 2 * max(counts.values())):
            samples = {k: outsides[k].sample(counts[k], self.rng) for k in numbers}
            fits = self._round(front, samples, earlier, limit)
            splits.update({k: fit.split for k, fit in fits.items()})
            if round_number + 1 < _MOST_ROUNDS:
                fits = {k: fit for k, fit in fits.items() if not fit.is_final}
                unfinished = {k: outsides[k] for k in sorted(self.comm.merge(dict.fromkeys(fits)))}
                splits.update(self._splits_by_samples(front, unfinished, limit, round_number + 1, fits))
        return splits

    def _round(
        self, front: Front, samples: dict[int, Sample], fits: dict[int, _Fit], limit: int
    ) -> dict[int, _Fit]:
        """Check each node's fit on its new sample, and fit it again if it fails or has no fit yet.

        The old fits are taken out of ``fits``, to free their memory.
        """
        couplings = self._couplings(front, samples)

        def next_fit(number: int) -> _Fit:
            coupling = couplings[number]
            is_whole = samples[number].is_whole
            earlier = fits.pop(number, None)
            if earlier is not None:
                assert earlier.split is not None
                if self._squared_error(earlier.split, coupling) <= self._allowed(front):
                    return earlier._replace(is_final=True)
                if not is_whole:
                    coupling = np.hstack([earlier.coupling, coupling]) / np.sqrt(2)
            fit = self._fitted(front, number, coupling, limit)
            return fit._replace(is_final=fit.is_final or is_whole)

        return for_each_node(self.comm, next_fit, couplings)

    def _couplings(self, front: Front, samples: dict[int, Sample]) -> dict[int, Array]:
        """Return the blocks between this rank's nodes and their samples, with weighted columns."""
        requests = {number: (front.sets[number], sample.indices) for number, sample in samples.items()}
        blocks = self.reader.for_owners(requests, front.owners)
        for number, block in blocks.items():
            sample = samples[number]
            block *= np.sqrt(sample.weights * self.weights.of_index[sample.indices]) / self.scale
        return blocks

    def _fitted(self, front: Front, number: int, coupling: Array, limit: int) -> _Fit:
        allowed = self._allowed(front)
        own = front.sets[number]
        block = front.blocks[number]
        weights = self.weights.of_index[own]
        task = Task(own, block, coupling, weights, allowed, limit, self.rounding[own], self.scale)
        if self.interpolates:
            split = by_interpolation(task._replace(allowed=allowed / _INTERPOLATION_MARGIN))
        else:
            split = by_regression(task._replace(allowed=allowed / _REGRESSION_MARGIN))
        if self._squared_error(split, coupling) <= allowed:
            return _Fit(coupling, split, is_final=False)
        if len(split.node.skeleton) == limit:
            return _Fit(coupling, None, is_final=True)
        return _Fit(coupling, split, is_final=True)  # Rounding ended it, so no sample would help.

    def _sample_size(self, node_size: int) -> int:
        """Return the size of a node's first sample. An interpolation needs more columns than its rank."""
        if self.interpolates:
            return max(_SMALLEST_SAMPLE, node_size)
        return max(_SMALLEST_SAMPLE, node_size // _INDICES_PER_SAMPLE)

    def _allowed(self, front: Front) -> float:
        """Return the square of the error that each node of the level may make."""
        return self.squared_error_per_level / len(front.sets)

    def _squared_error(self, split: Split, coupling: Array) -> float:
        node = split.node
        rank = len(node.skeleton)
        left = coupling[node.order[rank:]] - split.regression @ coupling[node.order[:rank]]
        return float(self.weights.of_index[node.rest] @ (left**2).sum(axis=1))
