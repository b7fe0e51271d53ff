"""How ranks divide a factorisation: each owns whole rows of the matrix, and a range of its columns.

A *unit* is a row or a column, with its row of U or of V. A rank holds the cells of its rows, and the
parameters of its units. So U never travels, and all that is done for a unit is done by its owner alone. Only
two things take a message, both of the size of V: a rank's cells need all of V, and a sum over a column's
cells has a term from every rank. To keep those small, a large wide matrix is transposed.

The ranks exchange their cells once, to get there from whatever split the user had. Nothing that follows
depends on that split.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse, namespace, placed, scipy_module, sparse_to_host, to_host
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import canonical, with_values
from gnopt.parallel import Communicator
from gnopt.problems.factorization.cells import most_repeated_cell

_FEW_COLUMNS = 4096
"""A V of so few rows travels in well under a millisecond, so a transpose would gain nothing."""


class Sides(NamedTuple):
    """What this rank's cells touch: the rows of a grid for its own rows, and for all the columns."""

    left: Array
    right: Array


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's ``rows`` of a matrix of ``shape``, which is the user's unless it ``is_transposed``.

    ``cells`` has only those rows. ``row_starts`` is the ``indptr`` that the whole matrix would have. A *grid*
    has a row for each of this rank's units: its rows, and then its columns. Most methods are collective.
    """

    comm: Communicator
    shape: tuple[int, int]
    is_transposed: bool
    rows: Indices
    cells: Sparse
    row_starts: Array
    total_cells: int

    @property
    def columns(self) -> slice:
        return self.comm.share(self.shape[1])

    @property
    def units(self) -> int:
        return len(self.rows) + self.columns.stop - self.columns.start

    def total(self, terms: Array) -> float:
        """Return the sum of all ranks' terms."""
        return self.comm.total(float(terms.sum()))

    def all_columns(self, own: Array) -> Array:
        """Return an array with a row for every column, given those of this rank's columns."""
        return self._assembled(own, self.columns, self.shape[1])

    def own_columns(self, terms: Array) -> Array:
        """Return this rank's rows of the sum of the ranks' terms, which are overwritten."""
        return self.comm.sum(terms, copy=False)[self.columns]

    def sides(self, grid: Array) -> Sides:
        return Sides(grid[: len(self.rows)], self.all_columns(grid[len(self.rows) :]))

    def partner_sums(self, values: Array, partners: Sides) -> Array:
        """Return the grid of each unit's sum over its cells of value × the cell's partner."""
        T = with_values(self.cells, values, copy=False)
        return np.concatenate([T @ partners.right, self.own_columns(T.T @ partners.left)])

    def own_grid(self, whole: Array) -> Array:
        """Return this rank's grid, from one with every row and then every column."""
        left, right = np.split(whole, [self.shape[0]])
        return np.concatenate([left[self.rows], right[self.columns]])

    def cell_numbers(self) -> Indices:
        """Return the place of each of this rank's cells among all, counted row by row."""
        own_starts = to_host(self.cells.indptr)
        shifts = to_host(self.row_starts)[self.rows] - own_starts[:-1]
        return np.arange(self.cells.nnz) + np.repeat(shifts, np.diff(own_starts))

    # In the user's orientation and shape

    def users_grid(self, grid: Array) -> Array:
        """Return all ranks' grids as one, for the rows of the user's matrix and then for its columns."""
        own_left, right = self.sides(grid)
        left = self._assembled(own_left, self.rows, self.shape[0])
        if self.is_transposed:
            return np.concatenate([right, left])
        return np.concatenate([left, right])

    def users_matrix(self, values: Array) -> Sparse:
        """Return a matrix of the user's shape, with these values at this rank's cells."""
        xp = namespace(values)
        counts = xp.zeros(self.shape[0] + 1, self.cells.indptr.dtype)
        counts[self.rows + 1] = np.diff(self.cells.indptr)
        compressed = (values, self.cells.indices, np.cumsum(counts, dtype=counts.dtype))
        matrix = scipy_module("sparse", values).csr_array(compressed, self.shape)
        if self.is_transposed:
            return canonical(matrix.T, "ratings")
        return matrix

    def _assembled(self, own: Array, places: Indices | slice, length: int) -> Array:
        """Return every rank's rows in their places. Adding zeros is exact, and quicker than MPI's gather."""
        if self.comm.size == 1:
            return own
        whole = namespace(own).zeros((length, *own.shape[1:]))
        whole[places] = own
        return self.comm.sum(whole, copy=False)


class _Parcel(NamedTuple):
    """Cells in canonical form, with a weight for each, or None if all are 1."""

    cells: Sparse
    weights: Array | None

    def all_weights(self) -> Array:
        if self.weights is None:
            return np.ones_like(self.cells.data)
        return self.weights

    def transposed(self) -> "_Parcel":
        cells = canonical(self.cells.T, "ratings")
        if self.weights is None:
            return _Parcel(cells, None)
        weights = with_values(self.cells, self.weights, copy=False)
        return _Parcel(cells, canonical(weights.T, "weights").data)

    def split(self, row_sets: list[Indices]) -> list["_Parcel"]:
        """Return a parcel on the host for each set of rows."""
        cells = sparse_to_host(self.cells)
        if self.weights is None:
            return [_Parcel(cells[rows], None) for rows in row_sets]
        weights = with_values(cells, to_host(self.weights), copy=False)
        return [_Parcel(cells[rows], weights[rows].data) for rows in row_sets]


def divided(comm: Communicator, cells: Sparse, weights: Array | None) -> tuple[Share, Array]:
    """Return this rank's share and its cells' weights, given any cells in a matrix of the whole shape."""
    xp = namespace(cells)
    total_cells = comm.total(int(cells.nnz))
    if not total_cells:
        raise InputError("ratings has no observed cell")

    own = _Parcel(cells, weights)
    is_transposed = cells.shape[1] > max(cells.shape[0], _FEW_COLUMNS)
    if is_transposed:
        own = own.transposed()
    shape = own.cells.shape
    row_starts = comm.sum(own.cells.indptr.astype(np.int64))
    rows = np.arange(shape[0])
    if comm.size > 1:
        row_sets = _dealt_rows(np.diff(to_host(row_starts)), comm.size)
        rows = row_sets[comm.rank]
        parcels = comm.exchange(own.split(row_sets))
        with comm.together():
            own = _merged(parcels, rows, is_transposed)

    share = Share(comm, shape, is_transposed, rows, placed(own.cells, xp), row_starts, total_cells)
    return share, xp.asarray(own.all_weights())


def _dealt_rows(counts: Array, ranks: int) -> list[Indices]:
    """Return each rank's rows, given the number of cells in each row.

    Some steps take time by the cell and others by the row, and the ranks meet between them. So both must be
    even, however skewed the rows: they are dealt out from the longest down, to and fro along the ranks.
    """
    longest_first = np.argsort(-counts, kind="stable")
    period = 2 * ranks
    row_sets = []
    for rank in range(ranks):
        on_the_way_out = longest_first[rank::period]
        on_the_way_back = longest_first[period - 1 - rank :: period]
        row_sets.append(np.sort(np.concatenate([on_the_way_out, on_the_way_back])))
    return row_sets


def _merged(parcels: list[_Parcel], rows: Indices, is_transposed: bool) -> _Parcel:
    """Return all ranks' parcels for these rows as one, or refuse a cell that is in two."""
    # SciPy's sum merges sorted rows without sorting them again, but drops zeros. So it gets the cells'
    # numbers, from 1, in place of their values.
    numbered = []
    count = 0
    for cells, _ in parcels:
        numbered.append(with_values(cells, np.arange(count + 1, count + cells.nnz + 1), copy=False))
        count += cells.nnz
    union = _sum_by_halves(numbered)
    if union.nnz < count:
        raise _shared_cell_error([parcel.cells for parcel in parcels], rows, is_transposed)

    order = union.data - 1
    values = np.concatenate([parcel.cells.data for parcel in parcels])
    cells = with_values(union, values[order], copy=False)
    if all(parcel.weights is None for parcel in parcels):
        return _Parcel(cells, None)
    weights = np.concatenate([parcel.all_weights() for parcel in parcels])
    return _Parcel(cells, weights[order])


def _sum_by_halves(matrices: list[Sparse]) -> Sparse:
    """Added one by one, the first matrix's cells would be copied once for every other."""
    if len(matrices) == 1:
        return matrices[0]
    half = len(matrices) // 2
    return _sum_by_halves(matrices[:half]) + _sum_by_halves(matrices[half:])


def _shared_cell_error(of_ranks: list[Sparse], rows: Indices, is_transposed: bool) -> InputError:
    entries = [cells.tocoo() for cells in of_ranks]
    places = tuple(np.concatenate([part.coords[axis] for part in entries]) for axis in (0, 1))
    row, column = most_repeated_cell(scipy.sparse.coo_array((np.ones(len(places[0])), places)))
    givers = [rank for rank, part in enumerate(entries) if np.any((part.row == row) & (part.col == column))]
    row = int(rows[row])
    if is_transposed:
        row, column = column, row
    return InputError(
        f"ratings[{row}, {column}] is given by both rank {givers[0]} and rank {givers[1]}; "
        "each rank must pass only its own cells, in a matrix of the whole shape"
    )
