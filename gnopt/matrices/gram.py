"""K = AᵀA, where each rank holds some of the rows of A."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.base import Costs, Matrix, Request
from gnopt.matrices.jacobian import Jacobian, StackedJacobian
from gnopt.parallel import Communicator
from gnopt.storage import row_keys


class GramMatrix(Matrix):
    """The sum over ranks of AᵀA.

    ``origin()`` gives hashes of what A was made from, which are the same at any number of ranks.
    """

    jacobian: StackedJacobian[Any]
    layout: dict[str, tuple[int, ...]]
    memory_budget: int | None = None

    def __init__(
        self,
        jacobian: StackedJacobian[Any],
        costs: Costs,
        origin: Callable[[], dict[str, str]],
        layout: dict[str, tuple[int, ...]] | None = None,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(jacobian.shape[1], jacobian.dtype, costs, jacobian.xp, comm)
        self.jacobian = jacobian
        self.has_entries = jacobian.has_entries
        self.origin = origin
        self.layout = layout or {}

    def _product(self, vectors: Array) -> Array:
        return self.comm.sum_of(lambda: self.jacobian.gram_product(vectors), like=vectors)

    def _diagonal(self) -> Array:
        return self.comm.sum_of(self.jacobian.gram_diagonal)

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        # All the tiles lie end to end in one vector, so that the ranks need only one sum.
        entries = self.comm.sum_of(lambda: self.jacobian.gram_entries(requests))
        tiles = []
        start = 0
        for rows, cols in requests:
            stop = start + len(rows) * len(cols)
            tiles.append(entries[start:stop].reshape(len(rows), len(cols)))
            start = stop
        return tiles

    def rough_twin(self) -> "GramMatrix | None":
        """Return K under float32 arithmetic, for a solver's iterations; or None if that is no quicker."""
        if self.dtype == np.float32:
            return self
        return None

    def _in_float64(self) -> "GramMatrix":
        twin = self._copy_with_dtype(np.float64)
        twin.jacobian = self.jacobian.astype(np.float64)
        return twin

    # What a store needs in order to resume at another number of ranks

    def sample_keys(self) -> Array:
        """A 64-bit key for each piece of A on all ranks, by which a later job orders the rows alike."""
        probe = self.xp.asarray(np.random.default_rng(0).standard_normal((self.shape[0], 1), self.dtype))

        def own_keys() -> Array:
            keys = [row_keys(panel.apply(probe).T)[0] for panel in self.jacobian.panels]
            return np.array(keys, np.uint64)

        # Summed, each key depends on those before it, so that panels in another order get other keys.
        return np.cumsum(self.comm.join_of(own_keys))

    def panels_in_order(self, keys: Array) -> dict[int, Callable[[], Jacobian]]:
        """What makes each of this rank's panels of a store, by number, for some order of ``sample_keys``."""
        panels = self.jacobian.panels
        first = self.comm.offset(len(panels))
        return {first + k: partial(panels.__getitem__, k) for k in range(len(panels))}
