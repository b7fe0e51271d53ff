"""A table in memory, from a text file or from Python's usual containers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.checks import require_memory
from gnopt.errors import InputError
from gnopt.tensors import as_array
from gnopt.text.cells import CellCollector, Cells, without_unit
from gnopt.text.names import find_columns
from gnopt.text.numbers import NumberStyle

if TYPE_CHECKING:
    from gnopt.text.table import Table

_CELL_BYTES = 24
"""A number and a code, held twice while a column's chunks are joined."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Named columns of equal length. ``source`` and ``rows`` say where each cell came from.

    A file's rows are numbered as in a spreadsheet, and Python's from 0. ``section`` is that of the keys that
    say how the file is written, and is None without a file.
    """

    source: str
    names: list[str]
    columns: list[Cells]
    rows: Array
    section: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "Frame":
        return replace(self, columns=[cells[rows] for cells in self.columns], rows=self.rows[rows])

    def only(self, places: Sequence[int]) -> "Frame":
        names = [self.names[place] for place in places]
        return replace(self, names=names, columns=[self.columns[place] for place in places])

    def select(self, names: Sequence[str]) -> list[Cells]:
        """Return the columns of these names, in any letter case."""
        return [self.columns[place] for place in find_columns(names, self.names, self.source)]

    def mention(self, name: str, cells: Cells, is_meant: Array) -> str:
        """Return the start of a message about the cells of a column that ``is_meant`` picks out."""
        first, *others = np.flatnonzero(is_meant).tolist()
        text = cells.text(first)
        content = repr(text) if text else "empty"
        mention = f"{self.source}: row {self.rows[first]}, column {name!r} is {content}"
        if others:
            mention += f" (the first of {len(others) + 1:,} such cells)"
        return mention

    def advice(self, word: str) -> str | None:
        """Return what would make this word a number, if it only has other marks than the expected ones."""
        advice = NumberStyle(".", None).advice(without_unit(word), self.section or "")
        if advice is not None and self.section is None:
            return "convert the column to numbers, since a comma or a space in one can mean several things"
        return advice

    def refusal(self, name: str, cells: Cells, is_bad: Array, cause: str) -> InputError:
        """Return the error for these cells. ``cause`` gives way to any advice on the first one's marks."""
        advice = self.advice(cells.text(int(np.argmax(is_bad))))
        ending = f", {cause}" if advice is None else f"; {advice}"
        return InputError(self.mention(name, cells, is_bad) + ending)


def read_frame(table: "Table", positions: Sequence[int], count: int | None = None) -> Frame:
    """Return these columns of a file's first ``count`` rows, or of all, having checked them."""
    from gnopt.text.survey import Survey

    survey = Survey(table, positions)
    collectors = {position: CellCollector(table.style) for position in positions}
    rows: list[int] = []
    last_name = table.names[-1]
    for chunk in table.chunks(stop=count):
        require_memory(_CELL_BYTES * (len(rows) + len(chunk)) * len(positions), f"reading {table.path}")
        for row in chunk:
            # Its words would pass for categories. One cell rules out nearly every row.
            if row.cells[len(table.names) - 1].strip() == last_name and table.is_repeated_header(row):
                raise InputError(f"{table.place(row)} repeats the header; remove it")
        survey.add(chunk)
        for position, collector in collectors.items():
            collector.add([row.cells[position] for row in chunk])
        rows += [row.number for row in chunk]
    survey.finish()
    names = [table.names[position] for position in collectors]
    columns = [collector.cells() for collector in collectors.values()]
    return Frame(str(table.path), names, columns, np.array(rows, int), table.section)


def frame_to_predict(table: "Table", names: Sequence[str]) -> Frame:
    """Return these columns with every row of the file, even one of empty cells, so that results line up."""
    table.keeps_empty_rows = True
    return read_frame(table, find_columns(names, table.names, str(table.path)))


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def opened_table(path: Any, wanted: Sequence[str], dialect: Mapping[str, Any] | None) -> "Table":
    """Return the table in a file, for a Python program. ``wanted`` are names that help to find the header."""
    # Pydantic takes a tenth of a second to import, which a program without tables should not pay.
    from pydantic import ValidationError

    from gnopt.text.dialect import Dialect
    from gnopt.text.table import Table

    try:
        settings = Dialect.model_validate(dialect or {})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{'.'.join(['dialect', *map(str, problem['loc'])])}: {problem['msg']}") from None
    return Table(Path(path), settings, "dialect", wanted)


def new_frame(data: Any, names: Sequence[str], dialect: Mapping[str, Any] | None = None) -> Frame:
    """Return these columns of a file or of a container, for a prediction. An array has them in order."""
    if is_path(data):
        return frame_to_predict(opened_table(data, names, {"totals": "keep", **(dialect or {})}), names)
    return frame_in_memory(data, names)


def frame_in_memory(data: Any, wanted: Sequence[str] | None = None, source: str = "the data") -> Frame:
    """Return the ``wanted`` columns, or all, of a dictionary, a data frame, a list of rows or an array.

    An array's columns are the wanted ones if it has just so many, and are otherwise called 1, 2, …
    """
    if is_list_of_records(data):
        data = _columns_of_records(data, wanted)
    keys = column_names(data)
    if keys is None:
        data = _columns_of_array(data, wanted, source)
        keys = list(data)
    names = [str(key) for key in keys]
    places = find_columns(names if wanted is None else wanted, names, source)

    columns: list[Cells] = []
    for place in places:
        values = _values(data[keys[place]], names[place])
        if columns and len(values) != len(columns[0]):
            raise InputError(
                f"the column {names[place]!r} has {len(values):,} values, "
                f"but {names[places[0]]!r} has {len(columns[0]):,}"
            )
        columns.append(Cells.of(values))
    rows = np.arange(len(columns[0]) if columns else 0)
    return Frame(source, [names[place] for place in places], columns, rows)


def column_names(data: Any) -> list[Any] | None:
    """The keys of a dictionary, a data frame, one row of a frame, or a structured array; otherwise None."""
    if isinstance(data, Mapping):
        return list(data)
    if getattr(getattr(data, "dtype", None), "names", None):
        return list(data.dtype.names)
    if hasattr(data, "columns"):
        labels = list(data.columns)
        # pandas numbers the columns of a frame that has no names.
        if labels != list(range(len(labels))):
            return labels
    elif hasattr(data, "keys") and all(isinstance(label, str) for label in data.index):
        return list(data.index)
    return None


def is_list_of_records(data: Any) -> bool:
    """Whether this is a list of samples that have names, such as dictionaries or rows of a data frame."""
    return isinstance(data, list | tuple) and any(map(column_names, data))


def _columns_of_records(records: Sequence[Any], wanted: Sequence[str] | None) -> dict[str, list[Any]]:
    """Each record must have the ``wanted`` columns, or else those of the first."""
    names = wanted or [str(key) for key in column_names(records[0]) or []]
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for number, record in enumerate(records):
        keys = column_names(record) or []
        places = find_columns(names, [str(key) for key in keys], f"row {number} of the data")
        for name, place in zip(names, places, strict=True):
            columns[name].append(record[keys[place]])
    return columns


def _columns_of_array(data: Any, wanted: Sequence[str] | None, source: str) -> dict[str, Array]:
    array = _array(data, source)
    if array.ndim < 2:
        raise InputError(f"{source} must be a file, named columns, or an array with a row for each sample")
    array = array.reshape(len(array), np.prod(array.shape[1:]))
    names = [str(number) for number in range(1, array.shape[1] + 1)]
    if wanted is not None and not set(wanted) <= set(names):
        if len(wanted) != len(names):
            raise InputError(f"{source} has {len(names):,} columns, but needs {len(wanted):,}: {wanted}")
        names = list(wanted)
    return dict(zip(names, array.T, strict=True))


def _values(column: Any, name: str) -> Array:
    """Return a column as a vector. A single value makes one row."""
    values = np.atleast_1d(_array(column, f"the column {name!r}"))
    if values.ndim != 1:
        raise InputError(f"the column {name!r} has shape {values.shape}, not one value for each sample")
    return values


def _array(values: Any, name: str) -> Array:
    if isinstance(values, list | tuple):  # NumPy would make True a 1, and pad all words to the longest.
        return np.array(values, dtype=object)
    if isinstance(values, np.ndarray):
        return values
    return np.asanyarray(to_host(as_array(values, name)))
