"""Tables for a spreadsheet to open, in which text stays text."""

import csv
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from gnopt.text.numbers import is_numeric

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
"""A spreadsheet evaluates a cell that starts with one of these, whether or not it is in quotes."""

_OTHER_SEPARATORS = ";\t\r\n"
"""A spreadsheet that expects another separator than the comma starts a new cell after one of these."""


def csv_bytes(columns: Mapping[str, Any]) -> bytes:
    """Return a CSV file in UTF-8 of these columns. Numbers keep all their digits."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return text.getvalue().encode()


def inert(text: str) -> str:
    """Return the text with an apostrophe before whatever a spreadsheet could take for a formula."""
    if is_numeric(text):
        return text
    pieces = []
    starts_cell = True
    for character in text:
        if starts_cell and character in _FORMULA_STARTS:
            pieces.append("'")
        pieces.append(character)
        is_skipped = character.isspace() or character == '"'
        starts_cell = character in _OTHER_SEPARATORS or (starts_cell and is_skipped)
    return "".join(pieces)


def _cells(column: Any) -> list[Any]:
    values = np.asarray(column)
    if values.dtype.kind in "iuf":
        return values.tolist()
    safe = {word: inert(word) for word in set(values.tolist())}
    return [safe[word] for word in values.tolist()]
