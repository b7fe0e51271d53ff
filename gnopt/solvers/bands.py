"""How the rows of a factor, or of a symmetric matrix, are divided between the ranks."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, is_device, namespace
from gnopt.parallel import Communicator

_SERIAL_HEIGHT = 1024
"""One rank has no load to balance, so its bands are high enough for BLAS to run at full speed."""

_DEVICE_HEIGHT = 8192
"""On a GPU each band costs dozens of launches and a wait. Two copies of a band's corner must fit."""

_PARALLEL_HEIGHT = 256
"""About this many rows a band. Lower bands balance the ranks better, but each costs a message."""

_LEAST_HEIGHT = 8
"""A small matrix is not worth a message for every row or two."""


class Band(NamedTuple):
    """Consecutive ``rows``, and their place among this rank's rows. ``local`` is empty on other ranks."""

    rows: slice
    owner: int
    local: slice


class Bands:
    """Bands of rows go to ranks 0, 1, …, n − 1, n − 1, …, 1, 0, so that all get like shares of a triangle.

    A rank holds its rows as one array. Of a symmetric matrix, only the upper triangle need be filled.
    """

    def __init__(self, count: int, comm: Communicator | None = None, height: int | None = None) -> None:
        self.count = count
        self.comm = comm or Communicator()
        if self.comm.size == 1:
            self.height = _SERIAL_HEIGHT
        elif height is None:
            self.height = _balanced_height(count, self.comm.size)
        else:
            self.height = height

    def for_namespace(self, xp: Any) -> "Bands":
        """Return bands that give each rank the same rows, and are higher if one rank has a GPU to fill."""
        if self.comm.size > 1 or not is_device(xp):
            return self
        bands = Bands(self.count, self.comm)
        bands.height = _DEVICE_HEIGHT
        return bands

    def owners(self, rows: Indices) -> Indices:
        """Return the rank that owns each of these rows."""
        cycle = 2 * self.comm.size
        place_in_cycle = rows // self.height % cycle
        return np.minimum(place_in_cycle, cycle - 1 - place_in_cycle)

    @cached_property
    def mine(self) -> Indices:
        """The rows that this rank owns."""
        return np.flatnonzero(self.owners(np.arange(self.count)) == self.comm.rank)

    @cached_property
    def _bands(self) -> list[Band]:
        bands = []
        edges = [*range(0, self.count, self.height), self.count]
        for start, stop in itertools.pairwise(edges):
            owner = int(self.owners(np.array(start)))
            local = np.searchsorted(self.mine, [start, stop]).tolist()
            bands.append(Band(slice(start, stop), owner, slice(*local)))
        return bands

    def __iter__(self) -> Iterator[Band]:
        return iter(self._bands)

    def __reversed__(self) -> Iterator[Band]:
        return reversed(self._bands)

    def joined(self, own: Array) -> Array:
        """Return all ranks' rows of a vector or a matrix, in order, on every rank."""
        if self.comm.size == 1:
            return own
        whole = namespace(own).zeros((self.count, *own.shape[1:]), own.dtype)
        whole[self.mine] = own
        return self.comm.sum(whole)

    def diagonal(self, S: Array) -> Array:
        """Return the whole diagonal of a matrix, or of each in a stack, from this rank's rows S."""
        if self.comm.size == 1:  # On a GPU, two arrays of indices take six launches.
            return S.diagonal(0, -2, -1).copy()
        return self.joined(S[np.arange(len(S)), self.mine])

    def principal(self, S: Array, indices: Indices) -> tuple[Array, "Bands"]:
        """Return this rank's rows of the symmetric S on these distinct indices, and their new bands."""
        xp = namespace(S)
        # Only the upper triangle is filled, so an entry is in the row of the smaller of its two indices.
        here = np.flatnonzero(self.owners(indices) == self.comm.rank)
        known = S[np.searchsorted(self.mine, indices[here])][:, indices]
        is_filled = xp.asarray(indices[here, None]) <= xp.asarray(indices)
        new_bands = Bands(len(indices), self.comm)
        if self.comm.size == 1:
            return xp.where(is_filled, known, known.T), new_bands

        known = xp.where(is_filled, known, 0)
        # The result is the known entries plus their transpose, which counts the diagonal twice.
        known[np.arange(len(here)), here] /= 2

        result = xp.empty((len(new_bands.mine), len(indices)), S.dtype)
        for rows, owner, local in new_bands:
            band = xp.zeros_like(S, shape=(rows.stop - rows.start, len(indices)))
            band[:, here] = known[:, rows].T
            in_band = slice(*np.searchsorted(here, [rows.start, rows.stop]))
            band[here[in_band] - rows.start] += known[in_band]
            band = self.comm.sum(band)
            if owner == self.comm.rank:
                result[local] = band
        return result, new_bands


def _balanced_height(count: int, ranks: int) -> int:
    """Return a height near the preferred one at which the bands fill whole cycles over the ranks."""
    cycles = max(1, round(count / (2 * ranks * _PARALLEL_HEIGHT)))
    return max(_LEAST_HEIGHT, math.ceil(count / (2 * ranks * cycles)))
