"""The reverse passes that give some rows of A. Row (n, c) is sample n's gradient for row c of its L."""

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.curvature.model import LinearizedBatch

_MOST_WASTE = 1.5
"""Rows share a sample's forward pass if the reverse passes then do at most this many times the work."""


class RowSeeds:
    """The ``samples`` to linearise for some rows of a panel, and the cotangents to carry back.

    Row r combines the rows of L of sample ``owners[r]`` by ``mixtures[r]``. The owners do not decrease.

    If the samples have about equally many of the rows, pass k carries back each sample's kth. Otherwise there
    is one pass, in which each row is a sample of its own.
    """

    def __init__(self, owners: Indices, mixtures: Array) -> None:
        self._mixtures = mixtures
        distinct, first_rows, self.sample_of_row = np.unique(owners, return_index=True, return_inverse=True)
        rows = np.arange(len(owners))
        turns = rows - first_rows[self.sample_of_row]

        # Each row has a pass, and a place among the linearised samples.
        if (1 + turns.max()) * len(distinct) <= _MOST_WASTE * len(rows):
            self.samples = distinct
            self._passes = turns
            self._places = self.sample_of_row
        else:
            self.samples = owners
            self._passes = np.zeros_like(rows)
            self._places = rows
        self._first_places = self._places[first_rows]

    def cotangents(self, linearized: LinearizedBatch) -> Array:
        """Return the mixed rows of L, shaped (passes, outputs, samples), or zeros where a sample has none."""
        shape = (1 + int(self._passes.max()), self._mixtures.shape[1], len(self.samples))
        placed = namespace(self._mixtures).zeros(shape, self._mixtures.dtype)
        placed.swapaxes(1, 2)[self._passes, self._places] = self._mixtures
        return linearized.root.apply_transpose(placed)

    def by_row(self, values: Array) -> Array:
        """Return values of shape (passes, samples, width) as (rows, width)."""
        return values[self._passes, self._places]

    def by_sample(self, values: Array) -> Array:
        """Return values of shape (samples, width) with each distinct sample's once."""
        return values[self._first_places]
