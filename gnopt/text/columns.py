"""A table's columns as a network's inputs and targets."""

import itertools
import unicodedata
from dataclasses import dataclass

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.text.names import folded
from gnopt.text.numbers import MISSING, is_numeric
from gnopt.text.rows import Row
from gnopt.text.table import Table


@dataclass(frozen=True)
class Columns:
    """Some of a table's columns, not yet read. Labels become their places in ``classes``."""

    table: Table
    positions: list[int]
    classes: list[str] | None = None
    dtype = np.dtype(float)

    @property
    def names(self) -> list[str]:
        return [self.table.names[place] for place in self.positions]

    @property
    def shape(self) -> tuple[int, int]:
        return self.table.count, len(self.positions)

    def read(self, rows: slice, verify: bool = True) -> Array:
        """Only these rows. Counting the rows has already verified a compressed file."""
        first, stop, _ = rows.indices(self.table.count)
        values = np.empty((stop - first, len(self.positions)))
        filled = 0
        for chunk in self.table.chunks(first, stop):
            if self.classes:
                values[filled : filled + len(chunk), 0] = self._class_numbers(chunk, self.classes)
            else:
                values[filled : filled + len(chunk)] = self.table.numbers(chunk, self.positions)
            filled += len(chunk)
        if filled < len(values):
            raise InputError(f"{self.table.path} changed while it was being read")
        return values

    def _class_numbers(self, chunk: list[Row], classes: list[str]) -> list[int]:
        (column,) = self.positions
        places = {folded(name): place for place, name in enumerate(classes)}
        numbers = []
        for row in chunk:
            text = row.cells[column].strip()
            place = places.get(text)
            if place is None:
                place = places.get(folded(text))
            if place is None:
                cause = f"is {text!r}, which is not among {classes}" if text else "is empty"
                raise self.table.refusal(row, column, cause)
            numbers.append(place)
        return numbers


def other_columns(table: Table, taken: list[int]) -> list[int]:
    """The columns not taken. One without a name is left out if it is empty, or first: a row index."""
    unnamed = {column for column, name in enumerate(table.names) if not name}
    empty = unnamed - {0}
    for row in table.rows():
        if not empty:
            break
        empty = {column for column in empty if not row.cells[column].strip()}
    left_out = empty | (unnamed & {0}) | set(taken)
    return [column for column in range(len(table.names)) if column not in left_out]


def distinct_labels(table: Table, column: int) -> list[str] | None:
    """The labels in a column, in alphabetical order, or None if they are all numbers."""
    seen = set()
    spellings: dict[str, str] = {}
    for row in table.rows():
        if row.cells[column] in seen:
            continue
        seen.add(row.cells[column])
        text = unicodedata.normalize("NFC", row.cells[column].strip())
        if not text:
            raise table.refusal(row, column, "is empty")
        if table.is_repeated_header(row):
            raise InputError(f"{table.place(row)} repeats the header; remove it")
        if text.casefold() in MISSING:
            cause = f"is {text!r}, which marks a missing value unless it is listed in {table.section}.classes"
            raise table.refusal(row, column, cause)
        earlier = spellings.setdefault(folded(text), text)
        if earlier != text:
            raise table.refusal(row, column, f"is {text!r}, but {earlier!r} came before; spell them alike")
    if all(map(is_numeric, spellings)):
        return None
    return sorted(spellings.values(), key=str.casefold)


def require_paired_rows(inputs: Columns, targets: Columns) -> None:
    """Refuse two tables whose blank rows, or whose ids, show that their rows do not pair up."""
    files = f"{targets.table.path} and {inputs.table.path}"
    input_gaps = _gaps(inputs.table)
    target_gaps = _gaps(targets.table)
    if input_gaps and target_gaps and input_gaps != target_gaps:
        raise InputError(f"{files} have blank rows in different places, so their rows may not pair up")

    for target_column, name in enumerate(targets.table.names):
        if target_column in targets.positions or name not in inputs.table.names:
            continue
        input_column = inputs.table.names.index(name)
        first_difference = None
        # The hashes cancel only if both columns hold the same values, in whatever order.
        balance = 0
        for input_row, target_row in zip(inputs.table.rows(), targets.table.rows(), strict=False):
            input_id = input_row.cells[input_column].strip()
            target_id = target_row.cells[target_column].strip()
            if input_id != target_id:
                first_difference = first_difference or target_row
                balance += hash(input_id) - hash(target_id)
        if first_difference is not None and balance == 0:
            cause = (
                f"differs from {inputs.table.path}, which has the same ids in another order; sort both alike"
            )
            raise targets.table.refusal(first_difference, target_column, cause)


def _gaps(table: Table) -> list[int]:
    """The samples that follow blank rows."""
    pairs = enumerate(itertools.pairwise(table.rows()), 1)
    return [index for index, (above, row) in pairs if row.number > above.number + 1]
