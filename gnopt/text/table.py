"""A table in a text file, as people save it: its header and its rows."""

import bisect
import itertools
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.text.dialect import Dialect
from gnopt.text.names import find_columns, folded
from gnopt.text.numbers import MISSING, NumberStyle, is_numeric
from gnopt.text.rows import DelimitedFile, Row, filled_width, stripped

_WHOLE = re.compile(r"\s*[+-]?\d+\s*", re.ASCII)

_LONGEST_FOOTER = 10
"""Rows. A bad row that is further from the end is not taken for the start of a footer."""

_CHUNK_ROWS = 2048
_CHUNK_CELLS = 1 << 17
"""A chunk is large enough to repay NumPy's overhead, and takes under 10 MB."""

_CHUNKS_IN_A_TURN = 16
"""The ranks meet after each turn, for a few milliseconds. One of so many chunks takes ten times as long."""


class Table:
    """Only the header and a sample are kept. Each use reads the file again, a chunk at a time.

    ``wanted`` are names that help to find the header, and ``section`` is that of the keys in messages.
    """

    fewest_columns = 2
    has_comments = False
    keeps_empty_rows = False
    """Whether a row with a separator for each column, but no content, is a row of gaps."""

    def __init__(self, path: Path, dialect: Dialect, section: str, wanted: Sequence[str]) -> None:
        self.path = path
        self.dialect = dialect
        self.section = section
        self.style = NumberStyle(dialect.decimal_mark, dialect.thousands)
        self.file = DelimitedFile(path, dialect, section, self.fewest_columns, self.has_comments)

        self.header = self._find_header(wanted)
        self._last_preamble_row = self._preamble_end()
        self.sample = [row for row in self.file.sample if row.number > self._last_preamble_row]
        self.guessed_row_names = False
        self._count: int | None = None
        if self.header is None:
            width = max((filled_width(row.cells) for row in self.sample), default=0)
            self.names = [str(number) for number in range(1, width + 1)]
        else:
            cells = self.header.cells[: filled_width(self.header.cells)]
            self.names = [unicodedata.normalize("NFC", cell) for cell in cells]
            if self._has_row_names():
                self.names.insert(0, "")
                self.guessed_row_names = dialect.row_names is None

    def rows(self) -> Iterator[Row]:
        """The rows of data. Each has a cell for each name."""
        return itertools.chain.from_iterable(self.chunks())

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[list[Row]]:
        """The rows from ``start`` up to ``stop``, in lists that are small enough to convert at once."""
        rows = self._data_rows()
        if self.dialect.skip_last_rows:
            rows = _without_last(rows, self.dialect.skip_last_rows)
        rows = itertools.islice(rows, start, stop)

        count = 0
        while chunk := list(itertools.islice(rows, self._rows_per_chunk)):
            count += len(chunk)
            yield self._of_checked_width(chunk)
        if start == 0 and stop is None:
            self._count = count

    def chunks_in_turns(self, rank: int, ranks: int) -> Iterator[list[Row]]:
        """One rank's chunks, if the ranks take turns at runs of the file's rows. A chunk may be empty.

        The ranks' k-th chunks follow one another in the file. Several ranks cannot skip the last rows.
        """
        if ranks == 1:
            yield from self.chunks()
            return
        assert not self.dialect.skip_last_rows
        length = _CHUNKS_IN_A_TURN * self._rows_per_chunk
        starts = itertools.count(1 + length * rank, length * ranks)
        rows = self._data_rows(range(start, start + length) for start in starts)
        waiting: list[Row] = []
        for last_number in itertools.count(length * ranks, length * ranks):
            waiting += itertools.islice(rows, length - len(waiting))
            if not waiting:
                return
            # If some of the run's rows were blank, those of a later run have made up the length.
            count = bisect.bisect_right(waiting, last_number, key=lambda row: row.number)
            yield self._of_checked_width(waiting[:count])
            del waiting[:count]

    def _data_rows(self, runs: Iterator[range] | None = None) -> Iterator[Row]:
        width = len(self.names)
        # In one column, pandas writes a missing value as a quoted blank.
        rows = self.file.rows(width if self.keeps_empty_rows or width == 1 else None, runs)
        return itertools.dropwhile(lambda row: row.number <= self._last_preamble_row, rows)

    @property
    def _rows_per_chunk(self) -> int:
        return min(_CHUNK_ROWS, _CHUNK_CELLS // max(len(self.names), 1) + 1)

    def _of_checked_width(self, chunk: list[Row]) -> list[Row]:
        width = len(self.names)
        for row in chunk:
            if len(row.cells) != width:
                self._check_width(row)
        return chunk

    @property
    def count(self) -> int:
        """The number of rows of data. Any pass over all of them finds it."""
        if self._count is None:
            return sum(map(len, self.chunks()))
        return self._count

    def positions(self, names: Sequence[str], key: str) -> list[int]:
        """The columns of these names, which the setting ``key`` lists."""
        try:
            return find_columns(names, self.names, str(self.path))
        except InputError as error:
            raise InputError(f"{self.section}.{key}: {error}") from None

    def numbers(self, chunk: list[Row], columns: Sequence[int]) -> Array:
        """The numbers in these columns, in shape (rows, columns). Any other cell is an error."""
        values = self.values(chunk, columns)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            index, place = np.argwhere(~is_finite)[0]
            raise self._not_a_number(chunk[index], columns[place])
        return values

    def place(self, row: Row) -> str:
        """The file and the row, for a message."""
        if row.line == row.number:
            return f"{self.path}: row {row.number}"
        return f"{self.path}: row {row.number} (line {row.line})"

    def refusal(self, row: Row, column: int, cause: str) -> InputError:
        """The error for one cell. ``cause`` goes on from the column's name."""
        name_or_number = self.names[column] or column + 1
        return InputError(f"{self.place(row)}, column {name_or_number!r} {cause}")

    def is_repeated_header(self, row: Row) -> bool:
        """Whether the row spells the header again, as where files were joined."""
        if self.header is None:
            return False
        cells = [folded(cell).lstrip("\ufeff") for cell in row.cells if cell.strip()]
        return cells == [folded(cell) for cell in self.header.cells if cell]

    def values(self, chunk: list[Row], columns: Sequence[int]) -> Array:
        """Like ``numbers``, with NaN for any other cell."""
        cells = [row.cells[column] for row in chunk for column in columns]
        return self.style.values(cells).reshape(len(chunk), len(columns))

    def _not_a_number(self, row: Row, column: int) -> InputError:
        text = row.cells[column].strip()
        if self.is_repeated_header(row):
            return InputError(f"{self.place(row)} repeats the header; remove it")
        advice = self.style.advice(text, self.section)
        if advice is not None:
            return self.refusal(row, column, f"is {text!r}; {advice}")
        cause = f"is {text!r}, which is not a finite number" if text else "is empty"
        if is_wordy(stripped(row).cells):
            if row.number == next(self.rows()).number:
                cause += f"; if the names are in this row, set {self.section}.skip_rows"
            else:
                cause += self.footer_hint(row)
        return self.refusal(row, column, cause)

    def footer_hint(self, row: Row) -> str:
        """The setting that would leave out this row, if it is one of the last few."""
        later_rows = itertools.dropwhile(lambda other: other.number < row.number, self.file.rows())
        remaining = sum(1 for _ in itertools.islice(later_rows, _LONGEST_FOOTER + 1))
        if not 0 < remaining <= min(_LONGEST_FOOTER, len(self.sample) // 2):
            return ""
        return f"; if the data ends before this row, set {self.section}.skip_last_rows = {remaining}"

    def _check_width(self, row: Row) -> None:
        """Refuse a row that lacks cells, or has something beyond the last column."""
        width = len(self.names)
        if len(row.cells) >= width >= filled_width(row.cells):
            return
        if self.is_repeated_header(row):
            raise InputError(f"{self.place(row)} repeats the header; remove it")
        found = len(row.cells)
        hint = ""
        if found > width:
            found = filled_width(row.cells)
            if self.file.separator == ",":
                hint = "; with decimal commas, the numbers need quotes or another separator"
        if self.header is None:
            hint += f"; if it is a title, set {self.section}.skip_rows"
        if found < width:
            hint += self.footer_hint(row)
        raise InputError(f"{self.place(row)} has {found} cells, but there are {width} columns{hint}")

    def _preamble_end(self) -> int:
        """The number of the last row before the data."""
        return self.header.number if self.header else 0

    def _find_header(self, wanted: Sequence[str]) -> Row | None:
        """The row that has the wanted names, or else the first that is about as wide as the data."""
        sample = self.file.sample
        if not sample:
            raise InputError(f"{self.path} has no rows")
        if self.dialect.header is False:
            return None
        if self.dialect.header:
            return sample[0]

        wanted_names = {folded(name) for name in wanted}
        for row in sample:
            if wanted_names and wanted_names <= set(map(folded, row.cells)) and not _is_data(row.cells):
                return row

        width = usual_width(sample)
        index = next(k for k, row in enumerate(sample) if filled_width(row.cells) >= width)
        if index > 0 and not is_wordy(sample[index].cells):
            # R leaves the column of row names out of its header.
            above = sample[index - 1]
            if filled_width(above.cells) == width - 1 and not _is_data(above.cells):
                return above
        if _is_data(sample[index].cells):
            raise InputError(
                f"{self.place(sample[index])} holds numbers, not names; set {self.section}.header to false "
                "if there are no names, or to true if they are in the first row, "
                f"and {self.section}.separator if that is unusual"
            )
        return sample[index]

    def _has_row_names(self) -> bool:
        """Whether each row starts with a name that has no place in the header, as R writes them."""
        if self.dialect.row_names is not None:
            return self.dialect.row_names
        rows = self.sample[: len(self.sample) - self.dialect.skip_last_rows]
        if not rows:
            rows = self.sample[:1]
        width = len(self.names) + 1
        if not rows or usual_width(rows) != width or any(len(row.cells) < width for row in rows[:-1]):
            return False
        if self.header is None or len(self.header.cells) >= len(rows[0].cells):
            return False  # The header has a place for the last column, and only leaves it blank.
        first_cells = [row.cells[0] for row in rows]
        if len(set(first_cells)) < len(rows):
            return False
        if all(map(self.file.starts_with_quote, rows)):
            return True
        has_fractions = any(is_numeric(cell) and not _WHOLE.fullmatch(cell) for cell in first_cells)
        if has_fractions:
            return False
        if self._may_have_decimal_commas(rows):
            raise self.short_header("with decimal commas, the numbers need quotes or another separator")
        return True

    def _may_have_decimal_commas(self, rows: list[Row]) -> bool:
        """Whether the extra cell of each row could be the fraction of the number before it."""
        if self.file.separator != ",":
            return False
        if any("." in cell and is_numeric(cell) for row in rows for cell in row.cells):
            return False
        return all(any(map(could_be_one_number, row.cells, row.cells[1:])) for row in rows)

    def short_header(self, doubt: str) -> InputError:
        """The error for a header that may or may not leave out a column of row names."""
        return InputError(
            f"{self.place(self.sample[0])} has one cell more than the header; {doubt}; "
            f"set {self.section}.row_names to say whether each row starts with its name"
        )


def usual_width(rows: list[Row]) -> int:
    """The commonest filled width. In a tie the later rows win, since titles come first."""
    return Counter(filled_width(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def could_be_one_number(left: str, right: str) -> bool:
    """Whether two cells could be the halves of a number with a decimal comma."""
    return _WHOLE.fullmatch(left) is not None and right.strip().isdigit()


def is_wordy(cells: list[str]) -> bool:
    """Whether no cell is a number, or the mark of a missing one."""
    return not any(is_numeric(cell) or cell.casefold() in MISSING for cell in cells if cell)


def _is_data(cells: list[str]) -> bool:
    """Whether half or more of the cells that are not missing are numbers."""
    numbers = sum(map(is_numeric, cells))
    present = sum(cell.casefold() not in MISSING for cell in cells)
    return 2 * numbers >= present


def _without_last(rows: Iterable[Row], count: int) -> Iterator[Row]:
    held: deque[Row] = deque()
    for row in rows:
        held.append(row)
        if len(held) > count:
            yield held.popleft()
