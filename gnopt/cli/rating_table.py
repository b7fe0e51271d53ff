"""A table of which three columns are a user, an item and a rating.

Unlike other tables it needs no header, and may have comments and further cells that no header names.
"""

import itertools
import re
from pathlib import Path

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.cli.experiment import RatingsDialect
from gnopt.errors import InputError
from gnopt.parallel import Communicator
from gnopt.text.numbers import MISSING, NumberStyle, is_numeric
from gnopt.text.rows import Row, filled_width
from gnopt.text.table import Table, could_be_one_number, usual_width

_ROLE_WORDS = {
    "user": ["user", "customer", "row"],
    "item": ["item", "movie", "film", "book", "product", "song", "col", "column"],
    "rating": ["rating", "value", "count", "score", "star"],
}
"""The best words first. Each may end in "s" or "id"."""

_TIME_NAME = re.compile(r"timestamp|date|unixtime|^ts$|^year$|^(created|rated)at$")
_NOT_A_NAME = re.compile(r"^\W*\d|\s[\d.]+$|^(#.*!|#?n/?a|nan|null|none|-?inf(inity)?|[-?])$", re.IGNORECASE)
"""A cell that starts or ends with a number, or is a spreadsheet's error or the mark of a missing value."""

_TIME_RANGES = [(3e8, 4e9), (3e11, 4e12), (3e14, 4e15), (3e17, 4e18), (19700101, 21000101)]
"""From 1979 to 2096 in seconds, milliseconds, microseconds and nanoseconds; and dates such as 20240131."""

_RATINGS_BELOW = 1e4
"""Counts that reach the size of a timestamp also take values in between, and ratings do not."""

_LONGEST_FRACTION = 2
"""Digits. A longer number after the rating is rather a year or a timestamp."""

_COLUMNS_HINT = "factorization.columns can list the user's, the item's and the rating's, by name or number"


class RatingTable(Table):
    """``columns`` are the places of the user, the item and the rating."""

    fewest_columns = 3
    has_comments = True
    dialect: RatingsDialect

    def __init__(self, path: Path, dialect: RatingsDialect) -> None:
        super().__init__(path, dialect, "factorization", dialect.columns)
        if not self.sample:
            raise InputError(f"{path}: no line has a user, an item and a number")
        if not dialect.states_marks:
            self.style = NumberStyle(".", None, allows_clear_commas=True)
        if self.header is None:
            # Further cells are optional, so only those that every line has are columns.
            narrowest = min(filled_width(row.cells) for row in self.sample)
            self.names = [str(number) for number in range(1, max(narrowest, 3) + 1)]
        self.columns = self.positions(dialect.columns, "columns") or self._found_columns()

    def place(self, row: Row) -> str:
        return f"{self.path}: line {row.line}"

    def refusal(self, row: Row, column: int, cause: str) -> InputError:
        role = list(_ROLE_WORDS)[self.columns.index(column)]
        message = f"{self.place(row)} is not a user, an item and a number: its {role} {cause}"
        rating = self.columns[2]
        ratings = [other.cells[rating] for other in self.sample if rating < len(other.cells)]
        if not np.isfinite(self.style.values(ratings)).any():
            message += "; near the top, no line has all three"
        return InputError(message)

    def require_no_timestamps(self, ratings: Array, entries: Indices, comm: Communicator) -> None:
        """Refuse times in the ratings' place: in every line, or in a few that lack their rating.

        ``entries`` are the places of this rank's ratings among all.
        """
        is_time = _look_like_times(ratings)
        if self.dialect.columns or not comm.anywhere(bool(is_time.any())):
            return
        if not comm.anywhere(bool(np.any(abs(ratings[~is_time]) >= _RATINGS_BELOW))):
            first_times = comm.join(entries[is_time][:1])
            row = self.row_at(int(first_times.min()))
            text = row.cells[self.columns[2]].strip()
            cause = f"is {text!r}, which looks like a timestamp; if it is right, {_COLUMNS_HINT}"
            raise self.refusal(row, self.columns[2], cause)

    def row_at(self, index: int) -> Row:
        """The row of a rating, counted from 0."""
        return next(itertools.islice(self.rows(), index, None))

    def _check_width(self, row: Row) -> None:
        """Further cells are ignored, unless a decimal comma may have made them. Absent ones are empty."""
        width = len(self.names)
        row.cells.extend([""] * (width - len(row.cells)))
        if filled_width(row.cells) <= width or self.file.separator != ",":
            return
        whole, fraction = row.cells[self.columns[2] : self.columns[2] + 2]
        if self.dialect.columns or not could_be_one_number(whole, fraction):
            return
        if not _look_like_times(np.array(float(fraction))):
            raise self._split_rating(row, whole, fraction)

    def _split_rating(self, row: Row, whole: str, fraction: str) -> InputError:
        return InputError(
            f"{self.place(row)} has {whole},{fraction} for its rating, which looks like a decimal comma "
            "between commas, and needs quotes or another separator; "
            f"if those are two columns, {_COLUMNS_HINT}"
        )

    def _may_have_decimal_commas(self, rows: list[Row]) -> bool:
        """Not if the second column repeats, as users do, and the last has more than halves' 0 and 5."""
        second_repeats = len({row.cells[1] for row in rows}) < len(rows) - 1
        last_digits = {row.cells[filled_width(row.cells) - 1] for row in rows}
        if second_repeats and not last_digits <= {"0", "5", "00", "50"}:
            return False
        return super()._may_have_decimal_commas(rows)

    def _has_row_names(self) -> bool:
        """A header that names the rating, but not the timestamp or remark after it, is one cell short too."""
        if self.dialect.row_names is None:
            rating_column = _named_roles(self.names).get("rating", 2)
            shifted_ratings = self._sampled(rating_column + 1)
            are_remarks = not any(map(is_numeric, shifted_ratings))
            if not self.dialect.columns and (are_remarks or _are_times(shifted_ratings)):
                return False
        return super()._has_row_names()

    def _find_header(self, wanted: object) -> Row | None:
        """Among the lines before the first rating, the one that names the most roles, or else the first."""
        sample = self.file.sample
        if not sample or self.dialect.header is False:
            return None
        if self.dialect.header:
            return sample[0]
        width = usual_width(sample)
        candidates = []
        for row in sample:
            if _is_header(row.cells):
                candidates.append(row)
            elif _is_entry(row.cells, width):
                break
        listed = {name.casefold() for name in self.dialect.columns}

        def likeness_to_header(row: Row) -> tuple[int, bool, int]:
            listed_names = len(listed & {cell.casefold() for cell in row.cells})
            is_wide = filled_width(row.cells) >= width - 1
            named_roles = len(_named_roles(row.cells))
            return listed_names, is_wide, named_roles

        return max(candidates, key=likeness_to_header, default=None)

    def _preamble_end(self) -> int:
        """Without a header, only lines of one cell are surely titles."""
        if self.header is not None:
            return self.header.number
        titles = itertools.takewhile(lambda row: filled_width(row.cells) == 1, self.file.sample)
        return max((row.number for row in titles), default=0)

    def _found_columns(self) -> list[int]:
        """By name. Of just three columns, those of unknown names take the other roles in order."""
        if self.header is None:
            return self._unnamed_columns()
        roles = _named_roles(self.names)
        named = [column for column, name in enumerate(self.names) if name]
        if len(roles) == 3:
            return [roles[role] for role in _ROLE_WORDS]
        if len(named) != 3:
            raise InputError(
                f"{self.place(self.header)}: the columns {self.names} are ambiguous; "
                f"name three of them user, item and rating, or else {_COLUMNS_HINT}"
            )

        spare = [column for column in named if column not in roles.values()]
        columns = [roles[role] if role in roles else spare.pop(0) for role in _ROLE_WORDS]
        self._require_no_time_columns(self.header, columns, roles)
        first_cells = {row.cells[0] for row in self.sample}
        if self.dialect.header is None and not roles and self.names[0] in first_cells - {""}:
            raise InputError(
                f"{self.place(self.header)} is not a user, an item and a number, though its first cell is "
                "a user's id; if it holds the columns' names, set factorization.header = true"
            )
        if "rating" not in roles:
            self._require_rating_last(columns)
        return columns

    def _require_no_time_columns(self, header: Row, columns: list[int], roles: dict[str, int]) -> None:
        """Refuse a column that is named as a date or a timestamp. ``roles`` are those found by name."""
        rating_name = self.names[columns[2]]
        if _TIME_NAME.search(_letters(rating_name)):
            raise InputError(
                f"{self.place(header)} names no rating, and {rating_name!r} is a date or a timestamp; "
                f"if it is the rating, {_COLUMNS_HINT}"
            )
        for role, column in zip(("user", "item"), columns, strict=False):
            name = self.names[column]
            # "candidate" has a date in its name, so the cells must agree.
            if role not in roles and _TIME_NAME.search(_letters(name)) and _are_times(self._sampled(column)):
                raise InputError(
                    f"{self.place(header)} names no {role}, and {name!r} is a date or a timestamp; "
                    f"if it is the {role}, {_COLUMNS_HINT}"
                )

    def _unnamed_columns(self) -> list[int]:
        """The first three, unless a comment names the columns, or something speaks against them."""
        width = len(self.names)
        for cells in self.file.comments():
            roles = _named_roles(cells)
            if len(cells) == width and len(roles) == 3:
                return [roles[role] for role in _ROLE_WORDS]

        first = self.sample[0]
        is_pandas_header = first.cells == [str(number) for number in range(width)]
        later_users = self._sampled(0)[1:]
        if self.dialect.header is None and is_pandas_header and later_users and "0" not in later_users:
            raise InputError(
                f"{self.place(first)} may be the numbers that pandas gives to columns without names; "
                "set factorization.header to true if so, and to false if it is a rating"
            )

        columns = [0, 1, 2]
        self._require_rating_last(columns)
        fourth_cells = self._sampled(3)
        if width == 3 or _are_times(fourth_cells):
            return columns
        are_fractions = all(map(could_be_one_number, self._sampled(2), fourth_cells))
        if self.file.separator == "," and are_fractions and max(map(len, fourth_cells)) <= _LONGEST_FRACTION:
            raise self._split_rating(first, first.cells[2], first.cells[3])
        if len(self.sample) > 2 and _are_line_numbers(self._sampled(0)) and is_numeric(fourth_cells[0]):
            raise InputError(
                f"{self.place(first)}: the first column counts the lines, so it may be an index and "
                f"not the user; {_COLUMNS_HINT}"
            )
        return columns

    def _require_rating_last(self, columns: list[int]) -> None:
        """Refuse columns that were taken by their order, if an id has fractions and the rating has none."""

        def has_fractions(column: int) -> bool:
            values = NumberStyle(".", None, allows_clear_commas=True).values(self._sampled(column))
            return bool(np.isfinite(values).all() and np.any(values != np.round(values)))

        if not has_fractions(columns[2]) and (has_fractions(columns[0]) or has_fractions(columns[1])):
            raise InputError(
                f"{self.place(self.sample[0])}: the order of the columns is ambiguous, since an id has "
                f"fractions and the rating has none; {_COLUMNS_HINT}"
            )

    def _sampled(self, column: int) -> list[str]:
        """The column's cells in the first rows."""
        return [row.cells[column] for row in self.sample if column < len(row.cells)]


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _named_roles(names: list[str]) -> dict[str, int]:
    """The column of each role that these names give."""
    plain_names = [_letters(name) for name in names]
    roles = {}
    for role, words in _ROLE_WORDS.items():
        for word, ending in itertools.product(words, ("", "s", "id")):
            if word + ending in plain_names:
                roles[role] = plain_names.index(word + ending)
                break
    return roles


def _is_header(cells: list[str]) -> bool:
    """Three or more names, none like a number or the mark of a missing one; or pandas' numbers for none."""
    names = [cell for cell in cells if cell]
    if len(names) < 3:
        return False
    if not cells[0] and names == [str(number) for number in range(len(names))]:
        return True
    return len(_named_roles(cells)) == 3 or not any(map(_NOT_A_NAME.search, names))


def _is_entry(cells: list[str], width: int) -> bool:
    """Whether a number, or the mark of a missing one, comes after two ids, within the data's width."""
    return any(is_numeric(cell) or cell.casefold() in MISSING - {""} for cell in cells[2:width])


def _are_line_numbers(cells: list[str]) -> bool:
    """Whether they count up from 0 or from 1."""
    numbers = [str(number) for number in range(len(cells) + 1)]
    return cells in (numbers[:-1], numbers[1:])


def _look_like_times(values: Array) -> Array:
    is_time = np.zeros(values.shape, bool)
    for earliest, latest in _TIME_RANGES:
        is_time |= (earliest <= values) & (values <= latest)
    return is_time


def _are_times(cells: list[str]) -> bool:
    return bool(cells) and bool(_look_like_times(NumberStyle(".", None).values(cells)).all())
