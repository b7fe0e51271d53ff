"""A sparse matrix from a Matrix Market file, a SciPy .npz, or lines of user, item and rating."""

import re
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.cli.experiment import RatingsDialect
from gnopt.cli.matrix_files import is_matrix_market, read_matrix_market, read_sparse_npz
from gnopt.cli.rating_table import RatingTable
from gnopt.cli.readers import holds_arrays
from gnopt.errors import FormatError, InputError
from gnopt.kernels.sparse_sweep import require_unpadded
from gnopt.problems.factorization.fit import least_bytes
from gnopt.text.names import folded
from gnopt.text.rows import Row
from gnopt.text.survey import Survey

_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
"""How a spreadsheet saves a number of twelve digits or more, by which distinct ids become one."""

_ROUND_ID = re.compile(r"\d(\.\d+)?e\+\d\d", re.ASCII)
"""How R writes a round number such as 100000, if its column is not of integers."""

_INVISIBLE = re.compile(r"[\x00\u00ad\u200b\u2060\ufeff]")
"""A NUL, a soft hyphen, spaces without width, and the byte-order mark that joining two files leaves."""

_CHUNKS_BETWEEN_CHECKS = 100
"""How often the ratings that have been read so far are held against the memory."""


class Ratings(NamedTuple):
    """Row i of ``matrix`` is the user ``users[i]``, and column j the item ``items[j]``."""

    matrix: Any
    users: list[str]
    items: list[str]


def read_ratings(path: Path, dialect: RatingsDialect | None = None) -> Ratings:
    """The format is recognised from the content, which may be gzipped."""
    dialect = dialect or RatingsDialect()
    if path.stat().st_size and holds_arrays(path):
        return _numbered(path, read_sparse_npz(path), first=0)
    if is_matrix_market(path, dialect.encoding):
        return _numbered(path, read_matrix_market(path, dialect.encoding), first=1)
    return _from_table(RatingTable(path, dialect))


def _numbered(path: Path, matrix: Any, first: int) -> Ratings:
    """The ids are the numbers of the rows and columns, as the format counts them."""
    require_unpadded(matrix, str(path))
    users = [str(first + row) for row in range(matrix.shape[0])]
    items = [str(first + column) for column in range(matrix.shape[1])]
    ratings = Ratings(matrix.tocoo(), users, items)
    repeat = _first_repeat(ratings)
    if repeat is not None:
        raise FormatError(f"{path} cannot be read: {repeat.description}")
    return ratings


class _Repeat(NamedTuple):
    """An entry whose cell came before, and a clause that names it."""

    entry: int
    description: str


class _Ids:
    """Numbers the ids in one column, in the order in which they first appear."""

    def __init__(self, table: RatingTable, column: int) -> None:
        self._table = table
        self._column = column
        self._spellings: dict[str, str] = {}
        self.numbers: dict[str, int] = {}

    def numbered(self, chunk: list[Row]) -> Array:
        numbers = []
        for row in chunk:
            number = self.numbers.get(row.cells[self._column])
            if number is None:
                number = self._number_of_unfamiliar(row)
            numbers.append(number)
        return np.array(numbers)

    def _number_of_unfamiliar(self, row: Row) -> int:
        text = unicodedata.normalize("NFC", row.cells[self._column].strip())
        if text in self.numbers:
            return self.numbers[text]
        cause = self._fault(text)
        if cause is not None:
            raise self._table.refusal(row, self._column, cause)
        self.numbers[text] = len(self.numbers)
        return self.numbers[text]

    def _fault(self, text: str) -> str | None:
        """Why a new id is refused, as a clause, or None if it is sound."""
        if not text:
            return "id is empty"
        if text in self._table.dialect.missing_ids:
            return (
                f"is {text!r}, which marks a missing id; if it is an id, set factorization.missing_ids = []"
            )
        if _ROUNDED_ID.fullmatch(text):
            return f"is {text!r}, which a spreadsheet has rounded; export the ids as text"
        if self._table.dialect.similar_ids == "refuse":
            earlier = self._spellings.setdefault(_plain_spelling(text), text)
            if earlier != text:
                return (
                    f"is {text!r}, but {earlier!r} came before; spell them alike, "
                    'or if they do differ, set factorization.similar_ids = "keep"'
                )
        return None


def _plain_spelling(text: str) -> str:
    """An id without what typing or a data frame may change: case, spaces, a last period, ".0", 1e+05."""
    plain = " ".join(folded(_INVISIBLE.sub("", text)).split()).removesuffix(".")
    if _ROUND_ID.fullmatch(plain):
        return f"{Decimal(plain):f}"
    if plain.removesuffix(".0").isdigit():
        return plain.removesuffix(".0")
    return plain


def _from_table(table: RatingTable) -> Ratings:
    user_column, item_column, rating_column = table.columns
    users = _Ids(table, user_column)
    items = _Ids(table, item_column)
    survey = Survey(table, [rating_column])
    row_parts = []
    column_parts = []
    value_parts = []
    count = 0
    for index, chunk in enumerate(table.chunks()):
        row_parts.append(users.numbered(chunk))
        column_parts.append(items.numbered(chunk))
        value_parts.append(table.numbers(chunk, [rating_column])[:, 0])
        survey.add(chunk)
        count += len(chunk)
        if index % _CHUNKS_BETWEEN_CHECKS == 0:
            needed = least_bytes((len(users.numbers), len(items.numbers)), count, width=1)
            require_memory(needed, f"factorising the first {count:,} ratings in {table.path}")
    if not count:
        raise InputError(f"{table.path}: no line has a user, an item and a number")

    values = np.concatenate(value_parts)
    table.require_no_timestamps(values)
    survey.finish()
    matrix = scipy.sparse.coo_array((values, (np.concatenate(row_parts), np.concatenate(column_parts))))
    ratings = Ratings(matrix, list(users.numbers), list(items.numbers))
    _require_no_size_line(table, ratings)
    repeat = _first_repeat(ratings)
    if repeat is not None:
        raise InputError(f"{table.place(table.row_at(repeat.entry))}: {repeat.description}")
    return ratings


def _require_no_size_line(table: RatingTable, ratings: Ratings) -> None:
    """Refuse a first line that gives the rows, the columns and the number of lines after it."""
    if table.header is not None or table.dialect.columns:
        return
    if ratings.matrix.data[0] != ratings.matrix.nnz - 1:
        return
    for ids in (ratings.users, ratings.items):
        are_indices = all(name.isdecimal() and len(name) < 20 for name in ids)
        if not are_indices or int(ids[0]) < max(map(int, ids)):
            return
    raise InputError(
        f"{table.place(table.row_at(0))} looks like the size of the matrix; if it is, set "
        "factorization.skip_rows, and otherwise factorization.columns = [1, 2, 3]"
    )


def _first_repeat(ratings: Ratings) -> _Repeat | None:
    matrix = ratings.matrix
    cells = matrix.row.astype(np.int64) * len(ratings.items) + matrix.col
    if np.diff(np.sort(cells)).all():
        return None
    is_first = np.zeros(len(cells), bool)
    is_first[np.unique(cells, return_index=True)[1]] = True
    index = int(is_first.argmin())
    user = ratings.users[matrix.row[index]]
    item = ratings.items[matrix.col[index]]
    return _Repeat(index, f"user {user!r} has a duplicate rating of item {item!r}")
