"""Distances between indices, from K's entries alone.

K's entries are inner products of some vectors, so |K_ij| / √(K_ii·K_jj) is the cosine of an angle between
indices i and j. Minus its logarithm serves as a distance, for which no coordinates are needed.

That fails where cosines stop falling: a kernel may have compact support, underflow, or decay to a constant.
Two indices whose cosine is at this *floor* are *out of sight* of each other. Their distance is then taken
from their places in K, if K is banded, and otherwise along a chain of landmarks that see one another.

De Silva and Tenenbaum, "Global versus local methods in nonlinear dimensionality reduction", 2003.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack
from scipy.sparse.csgraph import connected_components, shortest_path

from gnopt.backend import Array, Indices, Sparse, to_host
from gnopt.matrices.base import Matrix, Request

_FLOOR_MARGIN = 16
"""A cosine within this many roundings of the least is at the floor."""

_HARMLESS_SHARE = 0.02
"""If no more of the pairs than this are out of sight, they are simply the farthest."""

_BAND_MARGIN = 4
"""K is banded if what an index sees lies within this many times as many places as it sees indices."""

_MOST_LANDMARKS = 4096
"""Each costs a column of K, and the table of their distances takes 134 MB."""

_LANDMARKS_PER_VIEW = 3
"""About this many landmarks lie within sight of an index, once every index sees two."""

_LANDMARKS_PER_SEED = 8
"""A batch starts one new patch of landmarks for this many so far. On a line, a patch grows by only two in
each batch. Patches that meet overlap, so with more of them the landmarks would be more too."""

_ENTRIES_AT_ONCE = 1 << 20
"""The rows of a batch of landmarks take at most 8 MB."""

_SHORTEST_EDGE = 1e-12
"""It keeps two landmarks that coincide joined."""


class Distances:
    """−log of the cosine, for a K of which every index sees nearly every other.

    ``places`` ranks the indices, so that those which distances cannot tell apart still stay near their like.
    """

    def __init__(self, K: Matrix, diagonal: Array, floor: float = float(np.finfo(float).tiny)) -> None:
        self.K = K
        self.diagonal = diagonal
        self.floor = floor
        self.horizon = -np.log(floor)
        self.places = np.arange(len(diagonal))

    def between(self, requests: Sequence[Request]) -> list[Array]:
        """Return the distances from some rows to some columns, none of whose diagonal is zero. Collective."""
        results = []
        for (rows, cols), block in zip(requests, self.K.blocks(requests), strict=True):
            seen = cosines(to_host(block), self.diagonal[rows], self.diagonal[cols])
            distances = -np.log(np.maximum(seen, self.floor))
            is_out_of_sight = seen <= self.floor
            if is_out_of_sight.any():
                distances += is_out_of_sight * self._beyond_horizon(rows, cols)
            results.append(distances)
        return results

    def farthest(self, lengths: Array) -> int:
        """Return the place of the greatest length, passing over a few outliers whose lengths are unknown."""
        is_known = lengths != self.horizon
        if is_known.mean() > 1 / 2:
            return int(np.where(is_known, lengths, -np.inf).argmax())
        return int(lengths.argmax())

    def _beyond_horizon(self, rows: Indices, cols: Indices) -> Array:
        return np.zeros((len(rows), len(cols)))


class BandDistances(Distances):
    """For a banded K, as of a time series in its own order. The band may wrap around."""

    def _beyond_horizon(self, rows: Indices, cols: Indices) -> Array:
        return _gaps(rows, cols, len(self.diagonal))


class LandmarkDistances(Distances):
    """Each index lies in the cell of its nearest landmark, and cells are joined in a graph."""

    def __init__(self, K: Matrix, diagonal: Array, floor: float, cover: "_Cover") -> None:
        super().__init__(K, diagonal, floor)
        self._cells = cover.cells
        graph = cover.graph()
        self._table = shortest_path(graph, method="D", directed=False)
        self._table[np.isinf(self._table)] = 2 * len(self._table) * self.horizon  # Longer than any path.
        components = connected_components(graph, directed=False)[1]
        self.places = np.argsort(np.lexsort((cover.lengths, cover.cells, components[cover.cells])))

    def _beyond_horizon(self, rows: Indices, cols: Indices) -> Array:
        return self._table[np.ix_(self._cells[rows], self._cells[cols])]


def cosines(block: Array, row_diagonal: Array, col_diagonal: Array) -> Array:
    """Return |K_ij| / √(K_ii·K_jj) on a block."""
    return abs(block) / np.sqrt(row_diagonal[:, None]) / np.sqrt(col_diagonal)


def distances_for(K: Matrix, diagonal: Array, cols: Indices, columns: Array) -> Distances | None:
    """Return the distances that suit these sampled ``columns`` of K, or None if none do. Collective."""
    rows = np.flatnonzero(diagonal)
    is_used = diagonal[cols] > 0
    if not is_used.any():
        return None
    cols = cols[is_used]
    seen = cosines(columns[np.ix_(rows, is_used)], diagonal[rows], diagonal[cols])
    floor = seen.min() * (1 + _FLOOR_MARGIN * K.rounding) + np.finfo(float).tiny
    is_in_sight = seen > floor
    share_in_sight = is_in_sight.mean()
    if share_in_sight > 1 - _HARMLESS_SHARE or floor >= 1:
        return Distances(K, diagonal)

    most_in_sight = is_in_sight.sum(axis=0).max()
    if most_in_sight <= 1:  # Each column sees only itself, and so says nothing of where others might.
        return None
    if _gaps(rows, cols, len(diagonal))[is_in_sight].max() <= _BAND_MARGIN * most_in_sight < len(rows) / 4:
        return BandDistances(K, diagonal, floor)
    if _LANDMARKS_PER_VIEW / share_in_sight > _MOST_LANDMARKS:
        return None
    return _by_landmarks(K, diagonal, floor)


def _gaps(rows: Indices, cols: Indices, order: int) -> Array:
    """Return how far apart the indices are on a circle."""
    gaps = abs(rows[:, None] - cols)
    return np.minimum(gaps, order - gaps)


def _by_landmarks(K: Matrix, diagonal: Array, floor: float) -> Distances | None:
    """Add landmarks until every index is one or sees two. Return None if that takes too many.

    They come in batches, since each read of K is a pass over the data, and a meeting of the ranks.
    """
    indices = np.flatnonzero(diagonal)
    largest_batch = max(1, _ENTRIES_AT_ONCE // len(indices))
    cover = _Cover(diagonal)
    while not cover.is_complete():
        candidates = K.comm.decide(cover.candidates()[:largest_batch])
        among = cosines(to_host(K.block(candidates, candidates)), diagonal[candidates], diagonal[candidates])
        landmarks = candidates[_out_of_mutual_sight(among > floor)]
        if cover.count + len(landmarks) > _MOST_LANDMARKS:
            return None
        rows = cosines(to_host(K.block(landmarks, indices)), diagonal[landmarks], diagonal[indices])
        for landmark, seen in zip(landmarks, rows, strict=True):
            is_in_sight = seen > floor
            cover.add(landmark, indices[is_in_sight], abs(np.log(seen[is_in_sight])))
    return LandmarkDistances(K, diagonal, floor, cover)


def _out_of_mutual_sight(sees: Array) -> list[int]:
    """Return the places of those candidates that see none of the ones kept before them."""
    kept: list[int] = []
    for place, row in enumerate(sees):
        if not row[kept].any():
            kept.append(place)
    return kept


class _Cover:
    """The number of each index's nearest landmark so far, in ``cells``, and its distance, in ``lengths``."""

    def __init__(self, diagonal: Array) -> None:
        self.cells = np.zeros(len(diagonal), np.intp)
        self.lengths = np.full(len(diagonal), np.inf)
        self._sightings = np.where(diagonal > 0, 0, 2)  # A zero column needs no landmark.
        self._edges: list[Sparse] = []  # A row of the graph for each landmark.

    @property
    def count(self) -> int:
        return len(self._edges)

    def is_complete(self) -> bool:
        return bool(self._sightings.min() >= 2)

    def candidates(self) -> Indices:
        """Return each cell's farthest index that sees just one landmark, and then a few that see none.

        The former make the graph grow without gaps. The latter are seeds, from which it grows elsewhere.
        """
        frontier = np.flatnonzero(self._sightings == 1)
        farthest_first = frontier[np.argsort(-self.lengths[frontier], kind="stable")]
        _, first_of_each_cell = np.unique(self.cells[farthest_first], return_index=True)

        unseen = np.flatnonzero(self._sightings == 0)
        seed_count = 1 + self.count // _LANDMARKS_PER_SEED
        seeds = unseen[:: 1 + len(unseen) // seed_count]
        return np.concatenate([farthest_first[np.sort(first_of_each_cell)], seeds])

    def add(self, landmark: int, in_sight: Indices, lengths: Array) -> None:
        """Add a landmark, which sees these indices at these distances."""
        number = self.count
        # An edge is the shortest way to an earlier landmark through an index of its cell.
        edges = np.full(_MOST_LANDMARKS, np.inf)
        np.minimum.at(edges, self.cells[in_sight], lengths + self.lengths[in_sight])
        # In a sparse row, zero stands for no edge.
        self._edges.append(csr_array(np.where(np.isinf(edges), 0, edges + _SHORTEST_EDGE)[None]))

        is_nearer = lengths < self.lengths[in_sight]
        self.cells[in_sight[is_nearer]] = number
        self.lengths[in_sight[is_nearer]] = lengths[is_nearer]
        self._sightings[in_sight] += 1
        self._sightings[landmark] = 2

    def graph(self) -> Sparse:
        return vstack(self._edges, format="csr")[:, : self.count]
