"""Rows of cells from a text file. Python's ``csv`` splits them; this module only chooses the separator."""

import csv
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gnopt.errors import InputError
from gnopt.text.dialect import Dialect
from gnopt.text.numbers import is_numeric
from gnopt.text.streams import LONGEST_LINE, opened, require_bounded_expansion, split_lines, text_blocks

_SEPARATORS = ("\t", ";", "|", ",", "::")
_UNIT_SEPARATOR = "\x1f"
"""It stands in for "::", since ``csv`` splits at a single character."""

_COMMENT = re.compile(r" *[%#]+(\s|$)")

_MOST_COLUMNS = 1_000_000
"""A colour image of 512 by 512 pixels has fewer."""

_MOST_EMPTY_LINES = 100_000
"""Blank lines and comments among the first rows are held in memory with them."""

_SAMPLED_LINES = 200
_SAMPLED_CHARACTERS = 1 << 20
"""The separator and the header are found from a sample, which ends at either limit."""

_FEWEST_SAMPLED_LINES = 3
"""However wide the table, the sample reaches past a title and the header."""


@dataclass(slots=True)
class Row:
    """``number`` counts rows as a spreadsheet does. ``line`` is larger after a cell with a line break."""

    number: int
    line: int
    cells: list[str]


class _Score(NamedTuple):
    """How well a separator splits the sample. Fields are compared in turn; larger is better."""

    equally_wide_rows: int
    minus_leftover_separators: int


_UNFIT = _Score(0, 0)


class DelimitedFile:
    """Only the first rows are kept, as ``sample``, with their cells stripped. ``rows`` reads the file again.

    A separator must give ``fewest_columns``. With ``has_comments``, lines that start with # or % are blank.
    """

    def __init__(
        self, path: Path, dialect: Dialect, section: str, fewest_columns: int, has_comments: bool
    ) -> None:
        self.path = path
        self._dialect = dialect
        self._section = section
        self._has_comments = has_comments
        require_bounded_expansion(path)
        self.first_lines = self._first_lines()
        self._require_few_columns()
        self.separator = dialect.separator or self._likeliest_separator(fewest_columns)
        self.sample = [stripped(row) for row in self._trial_rows(self.separator)]

    def rows(self, empty_width: int | None = None, runs: Iterator[range] | None = None) -> Iterator[Row]:
        """The rows that are not blank, and those that have exactly ``empty_width`` cells.

        With ``runs``, an endless series of rising ranges, only the rows with those numbers are given.
        """
        return self._split(self._blocks(), self.separator, strict=True, empty_width=empty_width, runs=runs)

    def starts_with_quote(self, row: Row) -> bool:
        """Whether the first cell of a row of the sample is quoted."""
        return self.first_lines[row.line - 1].startswith('"')

    def comments(self) -> list[list[str]]:
        """The cells of the comments among the first lines."""
        comments = []
        for line in filter(_COMMENT.match, self.first_lines):
            text = _COMMENT.sub("", line, 1)
            comments.append([cell.strip() for cell in text.split(self.separator)])
        return comments

    def _blocks(self) -> Iterator[str]:
        with opened(self.path) as file:
            try:
                yield from text_blocks(file, self._dialect.encoding)
            except UnicodeError:
                raise InputError(
                    f"{self.path} is not text in {self._dialect.encoding}; "
                    f'set {self._section}.encoding, as to "cp1252" or "utf-16"'
                ) from None

    def _split(
        self,
        blocks: Iterable[str],
        separator: str,
        strict: bool,
        empty_width: int | None = None,
        runs: Iterator[range] | None = None,
    ) -> Iterator[Row]:
        """The rows in these blocks of text. Unless ``strict``, a quote may be left open."""
        runs = runs or iter([range(1, sys.maxsize)])
        run = next(runs)
        number = 0
        first_line = 1  # Of the row that is being read.
        unread_lines = 0

        def passes_over(block: str) -> bool:
            """Count a block's rows without splitting them, if each is a line and none is wanted."""
            nonlocal number, first_line, unread_lines
            is_between_rows = first_line == unread_lines + reader.line_num + 1
            if number >= run.start or not is_between_rows or '"' in block:
                return False
            count = block.count("\n")
            if "\r" in block:
                count += block.count("\r") - block.count("\r\n")
            if number + count + 1 >= run.start:  # The file's last line may have no end.
                return False
            number += count
            first_line += count
            unread_lines += count
            return True

        def batches_of_lines() -> Iterator[list[str]]:
            # Quoted line breaks could join any number of lines into one row, so the row has a limit too.
            row_characters = 0
            for block in itertools.filterfalse(passes_over, blocks):
                line_before = first_line
                yield self._prepared_lines(block, separator)
                if first_line > line_before:
                    row_characters = 0
                else:
                    row_characters += len(block)
                if row_characters > LONGEST_LINE:
                    raise csv.Error(f"its row is longer than the limit of {LONGEST_LINE:,} characters")

        lines = itertools.chain.from_iterable(batches_of_lines())
        delimiter = _UNIT_SEPARATOR if separator == "::" else separator
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        skipped = self._dialect.skip_rows
        try:
            for cells in reader:
                number += 1
                if number == run.stop:
                    run = next(runs)
                if number >= run.start and number > skipped:
                    # The first cell nearly always decides, and saves joining them all.
                    is_filled = cells and (cells[0].strip() or "".join(cells).strip())
                    if is_filled or len(cells) == empty_width:
                        yield Row(number, first_line, cells)
                first_line = unread_lines + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}: line {first_line} cannot be read, as when a quote is not closed: {error}"
            ) from None

    def _prepared_lines(self, block: str, separator: str) -> list[str]:
        if separator == "::":
            block = block.replace(separator, _UNIT_SEPARATOR)
        lines = split_lines(block)
        if self._has_comments and ("#" in block or "%" in block):
            return ["\n" if _COMMENT.match(line) else line for line in lines]
        return lines

    def _first_lines(self) -> list[str]:
        """The skipped lines, and enough of the next to show the layout."""
        lines: list[str] = []
        sampled = 0
        characters = 0
        for line in itertools.chain.from_iterable(map(split_lines, self._blocks())):
            lines.append(line)
            if len(lines) <= self._dialect.skip_rows:
                continue
            characters += len(line)
            if line.strip() and not (self._has_comments and _COMMENT.match(line)):
                sampled += 1
            is_large = characters > _SAMPLED_CHARACTERS and sampled >= _FEWEST_SAMPLED_LINES
            if sampled == _SAMPLED_LINES or is_large:
                break
            if len(lines) - sampled - self._dialect.skip_rows > _MOST_EMPTY_LINES:
                raise InputError(
                    f"{self.path} starts with more blank lines and comments than the limit of "
                    f"{_MOST_EMPTY_LINES:,}"
                )
        return lines

    def _require_few_columns(self) -> None:
        """Separators are counted before any line is split, as each cell then takes time and memory."""
        marks = [self._dialect.separator] if self._dialect.separator else _SEPARATORS
        for number, line in enumerate(self.first_lines, 1):
            separators = max(line.count(mark) for mark in marks)
            gaps = len(line.split(maxsplit=_MOST_COLUMNS)) - 1
            if number > self._dialect.skip_rows and max(separators, gaps) >= _MOST_COLUMNS:
                raise InputError(
                    f"{self.path}: line {number} has more cells than the limit of {_MOST_COLUMNS:,}; "
                    "save so wide a table as an .npy"
                )

    def _trial_rows(self, separator: str) -> list[Row]:
        """The first rows. The sample may end inside a quote, so this is not strict."""
        return list(self._split(["".join(self.first_lines)], separator, strict=False))

    def _likeliest_separator(self, fewest_columns: int) -> str:
        present = [mark for mark in _SEPARATORS if any(mark in line for line in self.first_lines)]
        scores = {separator: self._score(separator, fewest_columns) for separator in present}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is not None and scores[best] > _UNFIT:
            return best
        # Spaces also occur inside names and labels, so they need more columns, and numbers, to be believed.
        splits_at_spaces = self._score(" ", fewest_columns=3) > _UNFIT
        if splits_at_spaces and any(map(is_numeric, self._trial_rows(" ")[-1].cells)):
            return " "
        return "\t"  # The table has one column.

    def _score(self, separator: str, fewest_columns: int) -> _Score:
        try:
            rows = [row.cells for row in self._trial_rows(separator)]
        except InputError:
            return _UNFIT  # With the wrong separator, a wide row is one cell that is too long.
        widths = Counter(len(cells) for cells in rows if len(cells) >= fewest_columns)
        if not widths or 2 * widths.total() < len(rows):
            return _UNFIT
        cells = list(itertools.chain.from_iterable(rows))
        if separator == self._dialect.decimal_mark and separator not in "".join(cells):
            return _UNFIT  # Between such separators, decimal commas would have needed quotes.
        words = "".join(cell for cell in set(cells) if not is_numeric(cell.strip()))
        leftovers = sum(words.count(other) for other in _SEPARATORS)
        return _Score(max(widths.values()), -leftovers)


def stripped(row: Row) -> Row:
    """The row without the spaces around its cells."""
    return Row(row.number, row.line, [cell.strip() for cell in row.cells])


def filled_width(cells: list[str]) -> int:
    """The number of cells, without the blank ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
