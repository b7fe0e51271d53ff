"""A sparse matrix from a Matrix Market file, a SciPy .npz, or lines of user, item and rating.

With ranks, each keeps only some of the cells. They take turns at the lines of a table: each converts and
checks only its own. The others it counts, or splits if they have quotes, as a quoted cell may span lines.
"""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices
from gnopt.checks import require_memory
from gnopt.cli.experiment import RatingsDialect
from gnopt.cli.matrix_files import is_matrix_market, read_matrix_market, read_sparse_npz
from gnopt.cli.rating_ids import Ids
from gnopt.cli.rating_table import RatingTable
from gnopt.cli.readers import holds_arrays
from gnopt.errors import FormatError, InputError
from gnopt.memory import collector_paused
from gnopt.parallel import Communicator
from gnopt.problems.factorization.fit import least_bytes
from gnopt.text.rows import Row
from gnopt.text.survey import Survey

_CHUNKS_BETWEEN_CHECKS = 100
"""How often the ratings that have been read so far are held against the memory."""


class Ratings(NamedTuple):
    """Row i of ``matrix`` is the user ``users[i]``, and column j the item ``items[j]``.

    With ranks, the matrix has the whole shape but only this rank's cells, and the ids are all there are.
    """

    matrix: Any
    users: list[str]
    items: list[str]


def read_ratings(
    path: Path, dialect: RatingsDialect | None = None, comm: Communicator | None = None
) -> Ratings:
    """The format is recognised from the content, which may be gzipped. Collective."""
    dialect = dialect or RatingsDialect()
    comm = comm or Communicator()
    if path.stat().st_size and holds_arrays(path):
        return _numbered(path, read_sparse_npz(path, comm), first=0, comm=comm)
    if is_matrix_market(path, dialect.encoding):
        return _numbered(path, read_matrix_market(path, dialect.encoding, comm), first=1, comm=comm)
    return _from_table(RatingTable(path, dialect), comm)


def _numbered(path: Path, matrix: Any, first: int, comm: Communicator) -> Ratings:
    """The ids are the numbers of the rows and columns, as the format counts them."""
    users = [str(first + row) for row in range(matrix.shape[0])]
    items = [str(first + column) for column in range(matrix.shape[1])]
    ratings = Ratings(matrix.tocoo(), users, items)
    entries = comm.offset(matrix.nnz) + np.arange(matrix.nnz)
    repeat = _first_repeat(ratings, entries, comm)
    if repeat is not None:
        raise FormatError(f"{path} cannot be read: {repeat.description}")
    return ratings


class _Lines(NamedTuple):
    """Some lines of a table: the place of each among all the ratings, and what it says."""

    entries: Indices
    rows: Indices
    columns: Indices
    values: Array


def _from_table(table: RatingTable, comm: Communicator) -> Ratings:
    # The last rows, and whether row names repeat, show only to a rank that reads every line.
    takes_turns = not (table.dialect.skip_last_rows or table.guessed_row_names)
    readers = comm if takes_turns else Communicator()
    users = Ids(table, table.columns[0], readers)
    items = Ids(table, table.columns[1], readers)
    survey = Survey(table, [table.columns[2]])
    chunks = table.chunks_in_turns(readers.rank, readers.size)
    parts = []
    count = 0
    with collector_paused():  # Rows have no cycles, and the search would take as long as the reading.
        for turn in itertools.count():
            with readers.together():
                chunk = next(chunks, None)
            if not readers.anywhere(chunk is not None):
                break
            chunk = chunk or []
            rows = users.numbered(chunk)
            columns = items.numbered(chunk)
            with readers.together():
                values = table.numbers(chunk, [table.columns[2]])
            survey = _surveyed_in_turn(survey, chunk, values, readers)

            entries = count + readers.offset(len(chunk)) + np.arange(len(chunk))
            lines = _Lines(entries, rows, columns, values[:, 0])
            if not takes_turns:
                lines = _Lines(*(array[comm.share(len(chunk))].copy() for array in lines))
            parts.append(lines)
            count += readers.total(len(chunk))
            if turn % _CHUNKS_BETWEEN_CHECKS == 0:
                needed = least_bytes((len(users.numbers), len(items.numbers)), count, 1, comm.size)
                require_memory(needed, f"factorising the first {count:,} ratings in {table.path}")
    if not count:
        raise InputError(f"{table.path}: no line has a user, an item and a number")

    entries, rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    del parts
    table.require_no_timestamps(values, entries, comm)
    survey.finish()
    matrix = scipy.sparse.coo_array((values, (rows, columns)), (len(users.numbers), len(items.numbers)))
    ratings = Ratings(matrix, list(users.numbers), list(items.numbers))
    first_value = comm.total(float(values[entries == 0].sum()))
    if first_value == count - 1:
        _require_no_size_line(table, ratings)
    repeat = _first_repeat(ratings, entries, comm)
    if repeat is not None:
        raise InputError(f"{table.place(table.row_at(repeat.entry))}: {repeat.description}")
    return ratings


def _surveyed_in_turn(survey: Survey, chunk: list[Row], values: Array, comm: Communicator) -> Survey:
    """A subtotal shows only against the rows above it, so the survey passes from each rank to the next."""
    for rank in range(comm.size):
        with comm.together():
            if chunk and rank == comm.rank:
                survey.add(chunk, values)
        survey = comm.decide(survey, rank)
    return survey


def _require_no_size_line(table: RatingTable, ratings: Ratings) -> None:
    """Refuse a first line that gives the rows and the columns. Its value is the number of lines after it."""
    if table.header is not None or table.dialect.columns:
        return
    for ids in (ratings.users, ratings.items):
        are_indices = all(name.isdecimal() and len(name) < 20 for name in ids)
        if not are_indices or int(ids[0]) < max(map(int, ids)):
            return
    raise InputError(
        f"{table.place(table.row_at(0))} looks like the size of the matrix; if it is, set "
        "factorization.skip_rows, and otherwise factorization.columns = [1, 2, 3]"
    )


class _Repeat(NamedTuple):
    """An entry whose cell came before, and a clause that names it."""

    entry: int
    description: str


def _first_repeat(ratings: Ratings, entries: Indices, comm: Communicator) -> _Repeat | None:
    """``entries`` are the places of this rank's cells among all. Every rank gets the same answer."""
    matrix = ratings.matrix
    rows = matrix.row.astype(np.int64)

    def to_judges(array: Array) -> Array:
        """Send a number for each cell to the rank that gets all the copies of that cell."""
        if comm.size == 1:
            return array
        judges = ((rows + matrix.col) % comm.size).astype(np.min_scalar_type(comm.size))
        ends = np.cumsum(np.bincount(judges, minlength=comm.size))
        return np.concatenate(comm.exchange(np.split(array[np.argsort(judges, kind="stable")], ends[:-1])))

    cells = to_judges(rows * len(ratings.items) + matrix.col)
    if not comm.anywhere(not np.diff(np.sort(cells)).all()):
        return None

    entries = to_judges(entries)
    order = np.lexsort((entries, cells))
    repeats = order[1:][np.diff(cells[order]) == 0]
    own_first = None
    if len(repeats):
        first = repeats[entries[repeats].argmin()]
        row, column = divmod(int(cells[first]), len(ratings.items))
        description = f"user {ratings.users[row]!r} has a duplicate rating of item {ratings.items[column]!r}"
        own_first = _Repeat(int(entries[first]), description)
    return min(repeat for repeat in comm.gather(own_first) if repeat is not None)
