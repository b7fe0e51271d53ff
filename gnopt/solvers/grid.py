"""A triangle on a grid of ranks, for algorithms that go through it a panel at a time.

If a rank kept its whole rows, it would need the whole of each panel, and would receive n²/2 numbers however
many ranks there are. So the R ranks form a grid. Those of a grid row pool their bands, and divide the
columns. Of a panel's rows a rank then needs its own columns, and of a panel's columns its grid row's rows,
which is some n²/√R numbers in all.

Choi, Dongarra, Ostrouchov, Petitet, Walker and Whaley, "The design and implementation of the ScaLAPACK LU,
QR, and Cholesky factorization routines", 1996.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.parallel import Communicator
from gnopt.solvers.bands import Band, Bands
from gnopt.solvers.strips import Strip, Triangle

_FEWEST_RANKS = 8
"""Fewer ranks keep their whole rows, since the grid's own calls would cost about what it saves."""


def grid_width(ranks: int) -> int:
    """Return the ranks in a grid row, for the least traffic. A panel's rows travel twice, columns once."""
    if ranks < _FEWEST_RANKS:
        return 1
    divisors = [width for width in range(1, ranks + 1) if ranks % width == 0]
    return min(divisors, key=lambda width: 2 / width + width / ranks)


@contextmanager
def on_grid(T: Triangle) -> Iterator["GridTriangle"]:
    """Yield the triangle on the grid. It takes over T's strips. Collective."""
    comm = T.bands.comm
    width = grid_width(comm.size)
    grid_row, grid_column = divmod(comm.rank, width)
    with comm.split(grid_row, comm.size // width) as across, comm.split(grid_column, width) as down:
        yield GridTriangle(T, across, down)


class Tile(NamedTuple):
    """A band's ``entries`` in this rank's columns, from the one numbered ``first`` among those.

    ``place`` is where its rows are among the grid row's.
    """

    band: Band
    place: slice
    first: int
    entries: Array


class GridTriangle:
    """One rank's tiles of a triangle A, which lie in its ``rows`` and ``cols``.

    Its grid row is the ranks ``across``, which have the same rows. Those ``down`` have the same columns.
    A panel is given as a slice of A's rows, or of its columns. The methods that return arrays are collective.
    """

    def __init__(self, T: Triangle, across: Communicator, down: Communicator) -> None:
        self.bands = T.bands
        self.across = across
        self.down = down
        self._dtype = T.dtype
        self._xp = T.xp
        comm = T.bands.comm
        column_bands = Bands(T.bands.count, across)
        self._cols_of_ranks = [column_bands.rows_of(rank) for rank in range(across.size)]
        self.cols = column_bands.mine
        owners = T.bands.owners(np.arange(T.bands.count))
        self.rows = np.flatnonzero(owners // across.size == comm.rank // across.size)

        # The bands travel in turns, one from each rank, so that few copies are alive at once.
        turn_count = math.ceil(len(T.bands.all) / comm.size)
        self._turns = [self._pooled(T.strips) for _ in range(turn_count)]

    # From whole rows to tiles, and back

    def _pooled(self, strips: list[Strip]) -> list[Tile | None]:
        """Give up the first of the strips. Return a tile of each grid row rank's, where it has one."""
        parcels: list[tuple[Band, Array] | None] = [None] * self.across.size
        if strips:
            strip = strips.pop(0)
            parcels = [(strip.band, strip.columns(cols)) for cols in self._cols_of_ranks]
        return [parcel and self._tile(*parcel) for parcel in self.across.exchange(parcels)]

    def _tile(self, band: Band, entries: Array) -> Tile:
        start = _count_before(self.rows, band.rows.start)
        first = _count_before(self.cols, band.rows.start)
        return Tile(band, slice(start, start + band.height), first, entries)

    def by_bands(self) -> Triangle:
        """Return A with each band whole on its owner. The tiles are given up."""
        waiting = list(self.bands.own)
        strips = []
        while self._turns:
            pieces = self.across.exchange([tile and tile.entries for tile in self._turns.pop(0)])
            if waiting:
                band = waiting.pop(0)
                entries = self._xp.empty((band.height, self.bands.count - band.rows.start), self._dtype)
                strip = Strip(band, entries)
                for cols, piece in zip(self._cols_of_ranks, pieces, strict=True):
                    entries[:, strip.places(cols)] = piece
                strips.append(strip)
        return Triangle(self.bands, strips, self._dtype, self._xp)

    def _tiles(self, start: int, stop: int) -> list[Tile]:
        """Return the tiles in these rows of A."""
        tiles = [tile for tiles in self._turns for tile in tiles if tile is not None]
        return [tile for tile in tiles if start <= tile.band.rows.start < stop]

    # Panels

    def panels(self) -> list[slice]:
        return [panel.rows for panel in self.bands.panels(self.bands.count * self._dtype.itemsize)]

    def span(self, panel: slice) -> slice:
        """Return where a panel's columns are among this rank's."""
        return slice(_count_before(self.cols, panel.start), _count_before(self.cols, panel.stop))

    def panel_rows(self, panel: slice) -> Array:
        """Return the panel's rows in this rank's columns, from the panel's first column on."""
        start = self.span(panel).start
        rows = self._xp.zeros((panel.stop - panel.start, len(self.cols) - start), self._dtype)
        for tile in self._tiles(panel.start, panel.stop):
            rows[_shifted(tile.band.rows, panel.start), tile.first - start :] = tile.entries
        return self.down.sum(rows, copy=False)

    def set_panel_rows(self, panel: slice, rows: Array) -> None:
        """Overwrite what ``panel_rows`` returns."""
        start = self.span(panel).start
        for tile in self._tiles(panel.start, panel.stop):
            tile.entries[...] = rows[_shifted(tile.band.rows, panel.start), tile.first - start :]

    def cols_in(self, panel: slice) -> Indices:
        """Return this rank's columns within a panel, counted from the panel's first."""
        return self.cols[self.span(panel)] - panel.start

    def corner(self, panel: slice, panel_rows: Array) -> Array:
        """Return the whole square at the start of the ``panel_rows``."""
        cols = self.cols_in(panel)
        corner = self._xp.zeros((len(panel_rows), len(panel_rows)), self._dtype)
        corner[:, cols] = panel_rows[:, : len(cols)]
        return self.across.sum(corner, copy=False)

    def mirrored(self, panel: slice, later: Array) -> Array:
        """Return the transpose of the panel's rows, in the grid row's rows below the panel.

        ``later`` has the panel's rows in this rank's columns after the panel.
        """
        rows = self.rows[self.rows >= panel.stop]
        cols = self.cols[self.cols >= panel.stop]
        _, in_rows, in_cols = np.intersect1d(rows, cols, return_indices=True)
        columns = self._xp.zeros((len(rows), len(later)), self._dtype)
        columns[in_rows] = later[:, in_cols].T
        return self.across.sum(columns, copy=False)

    def taken_columns(self, panel: slice) -> Array:
        """Return the panel's columns in the grid row's rows above the panel, and leave zeros there."""
        span = self.span(panel)
        cols = self.cols_in(panel)
        columns = self._xp.zeros(
            (_count_before(self.rows, panel.start), panel.stop - panel.start), self._dtype
        )
        for tile in self._tiles(0, panel.start):
            own_columns = tile.entries[:, _shifted(span, tile.first)]
            columns[tile.place, cols] = own_columns
            own_columns[...] = 0
        return self.across.sum(columns, copy=False)

    def subtract(self, rows: slice, left: Array, right: Array) -> None:
        """Subtract left·right from the triangle in these rows of A.

        ``left`` has the grid row's share of those rows, and ``right`` the last of this rank's columns.
        """
        first_row = _count_before(self.rows, rows.start)
        first_col = len(self.cols) - right.shape[1]
        for tile in self._tiles(rows.start, rows.stop):
            start = max(first_col, tile.first)
            product = left[_shifted(tile.place, first_row)] @ right[:, start - first_col :]
            tile.entries[:, start - tile.first :] -= product


def _count_before(increasing: Indices, limit: int) -> int:
    return int(np.searchsorted(increasing, limit))


def _shifted(run: slice, origin: int) -> slice:
    return slice(run.start - origin, run.stop - origin)
