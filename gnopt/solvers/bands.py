"""How the rows of a factor, or of a symmetric matrix, are divided between the ranks."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches, namespace
from gnopt.parallel import Communicator

_PREFERRED_HEIGHT = 256
"""About this many rows a band. Lower bands balance the ranks better, but slow BLAS down."""

_LEAST_HEIGHT = 8
"""A small matrix is not worth dividing any further."""

_PANEL_HEIGHT = 512
"""Higher panels take fewer calls, but the work on a panel's corner is not divided."""

_PANEL_BYTES = 1 << 26
"""A rank may hold the whole of a panel. At this size, its calls' latency no longer counts."""


class Band(NamedTuple):
    """Consecutive ``rows``, and their place among this rank's rows. ``local`` is empty on other ranks."""

    rows: slice
    owner: int
    local: slice

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start


class Panel(NamedTuple):
    """Consecutive ``bands`` that travel in one call. ``rows`` and ``local`` are those of all together."""

    bands: list[Band]
    rows: slice
    local: slice


class Bands:
    """Bands of rows go to ranks 0, 1, …, n − 1, n − 1, …, 1, 0, so that all get like shares of a triangle.

    A single rank has all the rows in one band.
    """

    def __init__(self, count: int, comm: Communicator, height: int | None = None) -> None:
        self.count = count
        self.comm = comm
        if comm.size == 1:
            self.height = max(1, count)
        elif height is None:
            self.height = _balanced_height(count, comm.size)
        else:
            self.height = height

    def owners(self, rows: Indices) -> Indices:
        """Return the rank that owns each of these rows."""
        cycle = 2 * self.comm.size
        place_in_cycle = rows // self.height % cycle
        return np.minimum(place_in_cycle, cycle - 1 - place_in_cycle)

    def rows_of(self, rank: int) -> Indices:
        """Return the rows that a rank owns."""
        return np.flatnonzero(self.owners(np.arange(self.count)) == rank)

    @cached_property
    def mine(self) -> Indices:
        """The rows that this rank owns."""
        return self.rows_of(self.comm.rank)

    @cached_property
    def all(self) -> list[Band]:
        """Every rank's bands, from the top down."""
        bands = []
        for start in range(0, self.count, self.height):
            rows = slice(start, min(start + self.height, self.count))
            owner = int(self.owners(np.array(start)))
            local = np.searchsorted(self.mine, [rows.start, rows.stop]).tolist()
            bands.append(Band(rows, owner, slice(*local)))
        return bands

    @cached_property
    def own(self) -> list[Band]:
        """The bands that this rank owns."""
        return [band for band in self.all if band.owner == self.comm.rank]

    def panels(self, row_bytes: float) -> Iterator[Panel]:
        """Yield all the bands in panels, for rows of this size. Their number does not grow with the ranks."""
        height = min(_PANEL_HEIGHT, int(_PANEL_BYTES / max(row_bytes, 1)))
        for run in batches(len(self.all), max(1, height // self.height)):
            bands = self.all[run]
            rows = slice(bands[0].rows.start, bands[-1].rows.stop)
            yield Panel(bands, rows, slice(bands[0].local.start, bands[-1].local.stop))

    def joined(self, own: Array) -> Array:
        """Return all ranks' rows of a vector or a matrix, in order, on every rank."""
        if self.comm.size == 1:
            return own
        whole = namespace(own).zeros((self.count, *own.shape[1:]), own.dtype)
        whole[self.mine] = own
        return self.comm.sum(whole, copy=False)


def _balanced_height(count: int, ranks: int) -> int:
    """Return a height near the preferred one at which the bands fill whole cycles over the ranks."""
    cycles = max(1, round(count / (2 * ranks * _PREFERRED_HEIGHT)))
    return max(_LEAST_HEIGHT, math.ceil(count / (2 * ranks * cycles)))
