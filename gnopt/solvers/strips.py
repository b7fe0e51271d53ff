"""The upper triangle of a matrix whose rows ranks divide. Each of a rank's bands is one array, a strip."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace, to_host
from gnopt.solvers.bands import Band, Bands


class Strip(NamedTuple):
    """``entries`` has the band's columns from its first row on, so it starts with a square."""

    band: Band
    entries: Array

    @property
    def cols(self) -> slice:
        return slice(self.band.rows.start, None)

    @property
    def square(self) -> Array:
        return self.entries[:, : self.band.height]

    def places(self, cols: Indices) -> Indices:
        """Return where those of the matrix's columns that it has are in ``entries``."""
        first = self.band.rows.start
        return cols[cols >= first] - first

    def columns(self, cols: Indices) -> Array:
        """Return a copy of those of the matrix's columns that it has."""
        return self.entries.take(self.places(cols), axis=1)


@dataclass(frozen=True, eq=False)
class Triangle:
    """This rank's strips of a matrix T. One rank has a single strip, which is the whole square array.

    Where T stands for a symmetric matrix, the entries below the diagonal may be anything.
    """

    bands: Bands
    strips: list[Strip]
    dtype: np.dtype[Any]
    xp: Any

    @classmethod
    def zeros(cls, bands: Bands, dtype: np.dtype[Any], xp: Any) -> "Triangle":
        strips = [
            Strip(band, xp.zeros((band.height, bands.count - band.rows.start), dtype)) for band in bands.own
        ]
        return cls(bands, strips, dtype, xp)

    @classmethod
    def of_rows(cls, bands: Bands, own_rows: Array) -> "Triangle":
        """Return the triangle of this rank's whole rows. One rank takes over their array."""
        strips = []
        for band in bands.own:
            entries = own_rows[band.local, band.rows.start :]
            if bands.comm.size > 1:  # A view would keep the other triangle alive.
                entries = entries.copy()
            strips.append(Strip(band, entries))
        return cls(bands, strips, own_rows.dtype, namespace(own_rows))

    @property
    def nbytes(self) -> int:
        return sum(strip.entries.nbytes for strip in self.strips)

    def diagonal(self) -> Array:
        """Return the whole diagonal, on every rank."""
        own = self.xp.empty(len(self.bands.mine), self.dtype)
        for strip in self.strips:
            own[strip.band.local] = strip.entries.diagonal()
        return self.bands.joined(own)

    def trace(self) -> float:
        """Return the sum of the diagonal, on every rank."""
        return float(to_host(self.diagonal()).sum(dtype=np.float64))

    def set_columns(self, cols: slice, own_rows: Array) -> None:
        """Write a panel's columns, given this rank's rows of them down to the panel's last."""
        for band, entries in self.strips:
            offset = band.rows.start
            if offset < cols.stop:
                start = max(cols.start, offset)
                entries[:, start - offset : cols.stop - offset] = own_rows[band.local, start - cols.start :]

    def with_diagonal(self, diagonal: Array) -> "Triangle":
        """Return a copy that has this whole diagonal."""
        strips = []
        for band, entries in self.strips:
            entries = entries.copy()
            on_diagonal = np.arange(band.height)
            entries[on_diagonal, on_diagonal] = diagonal[band.rows]
            strips.append(Strip(band, entries))
        return Triangle(self.bands, strips, self.dtype, self.xp)

    def own_transposed_rows(self) -> Array:
        """Return this rank's whole rows of Tᵀ. Collective."""
        comm = self.bands.comm
        parcels = []
        for rank in range(comm.size):
            cols = self.bands.rows_of(rank)
            parcels.append([(strip.band.rows, strip.columns(cols)) for strip in self.strips])

        own = self.xp.zeros((len(self.bands.mine), self.bands.count), self.dtype)
        for parcel in comm.exchange(parcels):
            for rows, columns in parcel:
                own[len(own) - columns.shape[1] :, rows] = columns.T
        return own

    def scaled(self, scales: Array) -> "Triangle":
        """Return D·T·D for D = diag(scales)."""
        strips = []
        for strip in self.strips:
            entries = strip.entries * scales[strip.cols]
            entries *= scales[strip.band.rows, None]
            strips.append(Strip(strip.band, entries))
        return Triangle(self.bands, strips, self.dtype, self.xp)

    def own_product(self, vectors: Array) -> Array:
        """Return this rank's rows of T·V."""
        own = self.xp.empty((len(self.bands.mine), vectors.shape[1]), vectors.dtype)
        for strip in self.strips:
            own[strip.band.local] = strip.entries @ vectors[strip.cols]
        return own

    def own_transposed_product(self, own_vectors: Array) -> Array:
        """Return this rank's term of Tᵀ·V, given its rows of V."""
        term = self.xp.zeros((self.bands.count, own_vectors.shape[1]), own_vectors.dtype)
        for strip in self.strips:
            term[strip.cols] += strip.entries.T @ own_vectors[strip.band.local]
        return term

    def principal(self, indices: Indices) -> "Triangle":
        """Return the symmetric matrix on these distinct indices, in their order. Collective."""
        xp = self.xp
        # An entry is in the row of the smaller of its two indices. The result is those plus their transpose.
        places = np.flatnonzero(self.bands.owners(indices) == self.bands.comm.rank)
        own_indices = indices[places]
        known = xp.zeros((len(places), len(indices)), self.dtype)
        for band, entries in self.strips:
            in_band = np.flatnonzero((band.rows.start <= own_indices) & (own_indices < band.rows.stop))
            rows = entries[own_indices[in_band] - band.rows.start]
            known[in_band] = rows[:, np.maximum(indices - band.rows.start, 0)]
        known = xp.where(xp.asarray(own_indices[:, None]) <= xp.asarray(indices), known, 0)
        known[np.arange(len(places)), places] /= 2

        bands = Bands(len(indices), self.bands.comm)
        return Triangle.of_rows(bands, _plus_transpose(known, places, bands))


def _plus_transpose(known: Array, places: Indices, bands: Bands) -> Array:
    """Return this rank's rows of X + Xᵀ, where each rank knows the rows of X at some ``places``."""
    comm = bands.comm
    if comm.size == 1:
        return known + known.T
    owners = bands.owners(np.arange(bands.count))
    parcels = []
    for rank in range(comm.size):
        their_rows = np.flatnonzero(owners[places] == rank)
        their_cols = np.flatnonzero(owners == rank)
        parcels.append((places, known[their_rows], known[:, their_cols]))

    result = namespace(known).zeros((len(bands.mine), bands.count), known.dtype)
    for senders_places, rows, columns in comm.exchange(parcels):
        own_places = senders_places[owners[senders_places] == comm.rank]
        result[np.searchsorted(bands.mine, own_places)] += rows
        result[:, senders_places] += columns.T
    return result
