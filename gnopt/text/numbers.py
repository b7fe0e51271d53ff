"""Numbers from the text of cells, and the evidence on whether the point in 1.200 groups thousands."""

import math
import re
from collections.abc import Sequence

import numpy as np

from gnopt.backend import Array

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
"""The usual marks of a missing value, in lower case."""

_NUMBER = re.compile(r"[+-]?(\d++[.,]?\d*+|[.,]\d++)([eE][+-]?\d++)?", re.ASCII)
_NUMBER_CHARACTERS = re.compile(r"[0-9eE+\-. ]*")
"""``float`` also takes "nan", "1_0" and other scripts' digits, but of these characters only true numbers."""

_CLEAR_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", re.ASCII)
"""A comma that cannot group thousands, as in 3,5 or 0,125."""

_UNGROUPED = re.compile(r"[+-]?(0|[1-9]\d{0,2})", re.ASCII)
"""A whole number below 1000."""

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+", re.ASCII)
"""A number whose points could group thousands, as in 12.500."""

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"

_USUAL_MARKS = [(".", ","), (",", "."), (".", " "), (",", " "), (".", "'")]
"""Pairs of a decimal mark and a mark between thousands."""


def is_numeric(text: str) -> bool:
    """Whether this is a number with either decimal mark."""
    return _NUMBER.fullmatch(text) is not None


class NumberStyle:
    """A decimal mark, and perhaps a mark between thousands.

    With ``allows_clear_commas``, a comma that cannot group thousands, as in 3,5, is a decimal mark too.
    """

    def __init__(self, decimal: str, thousands: str | None, allows_clear_commas: bool = False) -> None:
        self.decimal = decimal
        self._allows_clear_commas = allows_clear_commas
        self._thousands = thousands or ""
        if thousands == " ":
            self._thousands = _SPACES
        self._grouping = None
        if thousands:
            marks = re.escape(self._thousands)
            self._grouping = re.compile(rf"[+-]?[1-9]\d{{0,2}}([{marks}]\d{{3}})+([{decimal}]\d*)?", re.ASCII)

    def value(self, cell: str) -> float:
        """The number in a cell, or NaN if it has none."""
        text = cell.strip()
        if self._grouping is not None and self._grouping.fullmatch(text):
            text = "".join(character for character in text if character not in self._thousands)
        other_mark = "," if self.decimal == "." else "."
        if other_mark in text:
            is_allowed = self._allows_clear_commas and _CLEAR_DECIMAL_COMMA.fullmatch(text)
            if not is_allowed:
                return math.nan
        if not is_numeric(text):
            return math.nan
        return float(text.replace(",", "."))

    def values(self, cells: Sequence[str]) -> Array:
        """``value`` of each cell. Plain numbers, which are the rule, are converted without a look at each."""
        if self.decimal == "." and _NUMBER_CHARACTERS.fullmatch("".join(cells)):
            try:
                return np.fromiter(map(float, cells), float, len(cells))
            except ValueError:
                pass  # Some cell is empty or malformed, and the slow way finds which.
        distinct_values = {cell: self.value(cell) for cell in set(cells)}
        return np.fromiter(map(distinct_values.__getitem__, cells), float, len(cells))

    def advice(self, text: str, section: str) -> str | None:
        """The setting under which this text would be a number, if there is one."""
        options = []
        for decimal in ".,":
            if math.isfinite(NumberStyle(decimal, None).value(text)):
                options.append(f'if that is a decimal mark, set {section}.decimal = "{decimal}"')
        for decimal, thousands in _USUAL_MARKS:
            style = NumberStyle(decimal, thousands)
            if any(mark in text for mark in style._thousands) and math.isfinite(style.value(text)):
                option = f'if it groups thousands, set {section}.thousands = "{thousands}"'
                if thousands == " " and "," in text:
                    option += ' and decimal = ","'
                options.append(option)
                break
        return "; ".join(options) or None


class PointEvidence:
    """What one column shows of its points.

    A column is open to doubt while each number is either below 1000 and whole, or looks like 12.500.
    """

    def __init__(self) -> None:
        self.is_open = True
        self.has_decimal_point = False
        self.has_grouped = False
        self._whole_cells: set[str] = set()
        self._has_final_zero = False

    @staticmethod
    def looks_grouped(cell: str) -> bool:
        return _GROUPED.fullmatch(cell.strip()) is not None

    def add(self, cells: set[str]) -> None:
        """Take in some of the column's cells."""
        for cell in cells - self._whole_cells:
            text = cell.strip()
            if _GROUPED.fullmatch(text):
                self.has_grouped = True
                self._has_final_zero |= text.endswith("0")
            elif _UNGROUPED.fullmatch(text):
                self._whole_cells.add(text)
            elif is_numeric(text) and "," not in text:
                self.is_open = False
                self.has_decimal_point |= "." in text

    def is_doubtful(self, file_has_decimal_points: bool, file_is_continental: bool) -> bool:
        """Whether these points may well group thousands.

        A file is continental if it has semicolons or decimal commas, as where points do group thousands.
        """
        if not (self.is_open and self.has_grouped):
            return False
        # No program writes decimals both padded, as 1.200, and unpadded, as 950.
        if self._whole_cells and self._has_final_zero:
            return True
        if file_has_decimal_points:
            return False
        has_large_whole = any(abs(int(text)) >= 10 for text in self._whole_cells)
        return has_large_whole or file_is_continental


def is_continental(text: str) -> bool:
    """Whether this number has a decimal comma, or several points."""
    is_grouped_twice = text.count(".") > 1 and _GROUPED.fullmatch(text) is not None
    return is_grouped_twice or _CLEAR_DECIMAL_COMMA.fullmatch(text) is not None
