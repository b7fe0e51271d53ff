"""Skeletons of a fixed size, chosen for what they tell about a sample of the indices outside their node.

One sample serves several levels. A parent's indices are its children's skeletons, whose couplings to the
sample are known by then, so they are handed up the tree and not read again.
"""

import numpy as np

from gnopt.backend import Array
from gnopt.solvers.cholesky import Cholesky
from gnopt.solvers.hierarchical.front import BlockReader, Front
from gnopt.solvers.hierarchical.owners import to_parents
from gnopt.solvers.hierarchical.tree import Node, Split, regressed
from gnopt.solvers.pivoting import informative_cholesky

_SURVIVING_SHARE = 0.4
"""Skeletons are a more telling sample than the indices that they replace, so it is drawn anew below this."""


class OutsideSample:
    """A sample of a front's indices, and its couplings to this rank's nodes. All ranks read and move it."""

    def __init__(
        self, reader: BlockReader, front: Front, size: int, damping: float, rng: np.random.Generator
    ) -> None:
        indices = np.concatenate(front.sets)
        self._reader = reader
        self._damping = damping
        self._drawn_from = len(indices)
        self._sample = rng.choice(indices, min(size, len(indices)), replace=False)
        (self._block,) = reader.for_all([(self._sample, self._sample)])
        self._couplings: dict[int, Array] = {}
        self._known: set[int] = set()  # The nodes, on any rank, whose couplings are held.

    def is_stale(self, front: Front) -> bool:
        """Return whether most of the indices from which the sample was drawn have been eliminated."""
        return sum(map(len, front.sets)) < _SURVIVING_SHARE * self._drawn_from

    def read(self, front: Front, numbers: list[int]) -> None:
        """Read the couplings of those of these nodes that did not inherit theirs."""
        requests = {
            number: (self._sample, front.sets[number]) for number in numbers if number not in self._known
        }
        self._couplings.update(self._reader.for_owners(requests, front.owners))
        self._known.update(numbers)

    def split(self, front: Front, number: int, negligible: Array, rank: int) -> Split:
        """Return the split of one of this rank's nodes, with a skeleton of at most ``rank`` indices."""
        indices = front.sets[number]
        block = front.blocks[number]
        outside = np.flatnonzero(~np.isin(self._sample, indices))
        coupling = self._couplings[number][outside]
        if len(outside):
            coupling = Cholesky(self._block[np.ix_(outside, outside)], self._damping).whiten(coupling)
        order, factor = informative_cholesky(block, negligible[indices], coupling, self._damping, rank)
        return regressed(indices, block, order, factor)

    def move_up(self, nodes: list[Node], owners: list[int]) -> None:
        """Hand the couplings of the skeletons of ``nodes`` to their parents, which have these ``owners``."""
        with_unknown_child = {number // 2 for number in range(len(nodes)) if number not in self._known}
        self._known = set(range(len(owners))) - with_unknown_child

        of_skeletons = {}
        for number in list(self._couplings):  # Each is freed as soon as it has been cut down.
            coupling = self._couplings.pop(number)
            if number // 2 in self._known:
                of_skeletons[number] = coupling[:, nodes[number].order[: len(nodes[number].skeleton)]]
        of_children = to_parents(self._reader.K.comm, of_skeletons, owners)
        self._couplings = {number: np.hstack(children) for number, children in of_children.items()}
