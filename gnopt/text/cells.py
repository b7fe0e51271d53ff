"""A column's cells as numbers and words, in the same form whether they come from a file or from Python."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.text.names import folded
from gnopt.text.numbers import MISSING, NumberStyle

_GAPS = MISSING | {"<na>", "nat", "#na", "n.a.", "\\n", "#value!", "#div/0!", "#ref!", "#num!", "#null!"}
"""What programs write for a missing value, in lower case. None of these is a class, unless it is listed."""

_PLACEHOLDERS = {"none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", "..", "..."}
"""Among numbers or dates these mark a gap too, but among words they may mean something."""

_UNITS = "$€£¥₹% \N{NO-BREAK SPACE}"
"""A spreadsheet writes these beside a number that it shows as money or as a percentage."""

_MEASURE = re.compile(r"([+-]?\d{1,30}(?:\.\d{1,30})?) ?([^\d\s.,][^\d\s]{0,9})")
"""A number and a short word, such as 12 kg or 3.5m²."""

_NO_WORD = -1


def is_gap(word: str) -> bool:
    return folded(word) in _GAPS


def is_placeholder(word: str) -> bool:
    """Return whether this word stands for a missing number or date."""
    return is_gap(word) or folded(word) in _PLACEHOLDERS


def without_unit(word: str) -> str:
    """Return -5 for −$5, and 12 for 12 %."""
    signed = word.replace("\N{MINUS SIGN}", "-")
    if signed.startswith("-"):
        return "-" + signed[1:].strip(_UNITS)
    return signed.strip(_UNITS)


def unit_of(word: str) -> str:
    """Return kg for 12 kg, and the empty word for anything that is no measure."""
    measure = _MEASURE.fullmatch(word)
    return measure[2] if measure else ""


@dataclass(frozen=True, eq=False)
class Cells:
    """Cell i is the finite number ``numbers[i]``, or else that is NaN and the cell is ``words[codes[i]]``.

    An empty cell is the empty word. A table's words repeat, so whatever is asked of them is asked once each.
    """

    numbers: Array
    codes: Array
    words: list[str]

    @classmethod
    def of(cls, values: Any) -> "Cells":
        """Return the cells of a one-dimensional array of any dtype, which may be masked."""
        if values.dtype.kind in "iuf":
            numbers = np.ma.filled(values.astype(float), np.nan)
            is_finite = np.isfinite(numbers)
            codes = np.where(is_finite, _NO_WORD, 0).astype(np.int32)
            return cls(np.where(is_finite, numbers, np.nan), codes, [""])
        if values.dtype.kind in "MS":  # As lists, dates could turn into counts of nanoseconds.
            values = values.astype(str)
        collector = CellCollector(NumberStyle(".", None))
        collector.add(["" if value is None else str(value) for value in values.tolist()])
        return collector.cells()

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "Cells":
        return Cells(self.numbers[rows], self.codes[rows], self.words)

    @property
    def is_number(self) -> Array:
        return self.codes == _NO_WORD

    def of_words(self, function: Callable[[str], Any], for_numbers: Any) -> Array:
        """Return ``function`` of each cell that is a word, and ``for_numbers`` for the others."""
        results = np.full(len(self.words) + 1, for_numbers)  # The code of a number picks the last.
        used = np.unique(self.codes[~self.is_number]).tolist()
        results[used] = [function(self.words[code]) for code in used]
        return results[self.codes]

    def numbers_before(self, unit: str) -> Array:
        """Return the numbers, with those that are followed by this unit. Any other word gives NaN."""

        def amount(word: str) -> float:
            return float(word.removesuffix(unit)) if unit_of(word) == unit else math.nan

        return np.where(self.is_number, self.numbers, self.of_words(amount, math.nan))

    def as_words(self) -> "Cells":
        """Return the cells with each number as a word, spelt in one way: 3, 3.0 and 03 are all "3"."""
        distinct, places = np.unique(self.numbers[self.is_number], return_inverse=True)
        codes = self.codes.copy()
        codes[self.is_number] = len(self.words) + places
        spelt = [np.format_float_positional(number, trim="-") for number in distinct]
        return Cells(np.full(len(self), np.nan), codes, self.words + spelt)

    def word_counts(self) -> Counter[str]:
        """Return how often each word occurs."""
        codes, counts = np.unique(self.codes[~self.is_number], return_counts=True)
        counter: Counter[str] = Counter()
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            counter[self.words[code]] += count
        return counter

    def text(self, row: int) -> str:
        cell = self[[row]].as_words()
        return cell.words[cell.codes[0]]


class CellCollector:
    """Is given a column's texts a chunk at a time, and keeps each distinct word once."""

    def __init__(self, style: NumberStyle) -> None:
        self._style = style
        self._numbers = [np.zeros(0)]
        self._codes = [np.zeros(0, np.int32)]
        self._word_codes: dict[str, int] = {}

    def add(self, texts: Sequence[str]) -> None:
        numbers = self._style.values(texts)
        codes = np.full(len(texts), _NO_WORD, np.int32)
        others = np.flatnonzero(~np.isfinite(numbers)).tolist()
        meanings = {text: self._meaning(text) for text in dict.fromkeys(texts[row] for row in others)}
        numbers[others] = [meanings[texts[row]][0] for row in others]
        codes[others] = [meanings[texts[row]][1] for row in others]
        self._numbers.append(numbers)
        self._codes.append(codes)

    def cells(self) -> Cells:
        return Cells(np.concatenate(self._numbers), np.concatenate(self._codes), list(self._word_codes))

    def _meaning(self, text: str) -> tuple[float, int]:
        """Return the number and the code of a text that is no plain number."""
        word = text.strip()
        number = self._style.value(without_unit(word))
        if math.isfinite(number):
            return number, _NO_WORD
        return math.nan, self._word_codes.setdefault(word, len(self._word_codes))
