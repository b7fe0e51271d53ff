"""Finding rows that summarise other rows: totals, means and subtotals, in any language or in none.

Such a row is known by its arithmetic. Rows of data also equal a sum now and then, as 3 does after 1 and 2, so
each match is weighed by the chance that it is a coincidence. A row that is marked, by a word such as "Total"
or by text in place of a row number, needs less evidence than one that looks like any other.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.text.numbers import is_numeric
from gnopt.text.rows import Row

_SUM_WORDS = (
    "(grand |sub-? ?|sous-)?totals?|totale|totaal|totalt|totaux|total général|total general|sum|summe|somme|"
    "suma|summa|soma|gesamt(summe|ergebnis)?|insgesamt|zwischensumme|i alt|yhteensä|razem|celkem|összesen|"
    "toplam|итого|всего|σύνολο|合计|合計|总计|總計|総計|小计|小計|합계|총계|소계|المجموع"
)
_STATISTIC_WORDS = (
    "all|overall|mean|average|avg|median|std|stdev|sd|count|mittelwert|durchschnitt|moyenne|promedio|média|"
    "gemiddelde|среднее|平均|평균"
)
_SUM_LABEL = re.compile(rf"\W*({_SUM_WORDS})\W*", re.IGNORECASE)
_STATISTIC_LABEL = re.compile(rf"\W*({_STATISTIC_WORDS})\W*", re.IGNORECASE)
_SUMMARY_PHRASE = re.compile(rf"\b({_SUM_WORDS}|{_STATISTIC_WORDS})\b", re.IGNORECASE)

_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)

_COINCIDENCE = 1e-5
"""The chance of a coincidence below which a row that looks like any other is taken for a summary."""

_LAST_ROW_COINCIDENCE = 2e-4
"""The last row is where a summary is expected. With these two, none of 1,691 real tables was refused."""

_MARKED_COINCIDENCE = 0.05
"""The same chance for a row that is marked, where the mark is most of the evidence."""

_WEAKEST_EVIDENCE = 0.1
"""A match that is likelier than this, such as a 3 among answers from 1 to 5, is no evidence at all."""

_FEWEST_TERMS = 3
"""Sums of two are everywhere in designed data: 1, 2, 3, with any columns in proportion."""

_SUMMARY_ROWS = 5
"""A total may be followed by a few other statistics."""

_MOST_SUBTOTALS = 3
"""If the first groups' sums prove nothing, later matches are chance too."""

_NEAR = 0.01
"""The relative distance from a sum or a mean at which a row is worth a closer look."""

_FINEST_DIGIT = 1e-6
"""Relative to a value. A sum that was taken in float32 is no better."""


class Summary(NamedTuple):
    """A row that is not a sample, and a clause that says why."""

    row: Row
    reason: str


@dataclass(frozen=True)
class _Group:
    """For each column of some rows: the sum, the sum of squares, and how many values are not zero."""

    count: int
    total: Array
    squares: Array
    terms: Array

    @classmethod
    def of(cls, values: Array) -> "_Group":
        return cls(len(values), values.sum(axis=0), (values**2).sum(axis=0), (values != 0).sum(axis=0))

    def with_rows(self, values: Array) -> "_Group":
        more = _Group.of(values)
        return _Group(
            self.count + more.count,
            self.total + more.total,
            self.squares + more.squares,
            self.terms + more.terms,
        )

    def without_row(self, values: Array) -> "_Group":
        return _Group(
            self.count - 1, self.total - values, self.squares - values**2, self.terms - (values != 0)
        )

    def coincidence(self, values: Array, fewest_terms: int) -> tuple[float, str]:
        """The chance that a row of data agrees so well with these rows' sum or mean, and which it is."""
        if self.count < fewest_terms:
            return 1.0, "sum"
        last_digits = np.array([_last_digit(value) for value in values.tolist()])
        mean = self.total / self.count
        deviation = np.sqrt(np.maximum(self.squares / self.count - mean**2, 0))

        # The terms may have been rounded after they were summed.
        sum_errors = abs(values - self.total)
        is_sum = (sum_errors <= last_digits * np.sqrt(self.count) / 2) & (self.terms >= fewest_terms)
        is_sum &= ~self._doubles_up_to(values, last_digits)
        mean_errors = abs(values - mean)
        is_mean = (mean_errors <= last_digits) & ~is_sum

        # A value of the data falls in so narrow a window with about this chance. The density is Student's
        # with two degrees of freedom, since real columns have heavy tails.
        window = np.maximum(2 * np.where(is_sum, sum_errors, mean_errors), last_digits)
        spread = np.maximum(deviation, last_digits)
        density = 1 / (2 * spread * (1 + (mean_errors / spread) ** 2) ** 1.5)
        chances = window * density

        # Zeros agree with each other all the time.
        is_filled = values != 0
        is_evidence = is_filled & (chances < _WEAKEST_EVIDENCE)
        chance = float(np.prod(chances[is_evidence & (is_sum | is_mean)]))
        if 2 * np.sum(is_sum & is_evidence) >= max(is_filled.sum(), 1):
            return chance, "sum"
        # The centre of a designed experiment has the mean of every input, so here no column may differ.
        if self.count >= 2 and np.all(is_sum | is_mean):
            return chance, "mean"
        return 1.0, "sum"

    def _doubles_up_to(self, values: Array, last_digits: Array) -> Array:
        """Which columns run 1, 2, 4, ..., where every term is about the sum of those before it.

        The squares below such a term v sum to (v² − 1)/3, in units of the first. So do three equal terms.
        """
        tolerance = 3 * last_digits**2
        return (self.terms > 3) & (abs(3 * self.squares - values**2) <= tolerance)


class SummaryFinder:
    """Sees a table a chunk at a time, in constant memory. ``text_columns`` are those that may hold a mark.

    ``sample`` has the first rows, which show what is usual in those columns.
    """

    def __init__(self, width: int, text_columns: list[int], sample: list[Row]) -> None:
        self._text_columns = text_columns
        self._sample = sample
        self._all = _Group.of(np.zeros((0, width)))
        self._first: tuple[Row, Array] | None = None
        self._last: deque[tuple[Row, Array]] = deque(maxlen=_SUMMARY_ROWS)
        # A chance match at the top would put the first search out of step, so the second never restarts.
        self._searches = [
            _SubtotalSearch(width, self._is_marked, self._has_marks, restarts=True),
            _SubtotalSearch(width, self._is_marked, self._has_marks, restarts=False),
        ]

        # Row numbers leave no room for a word, so any text there stands out.
        first_cells = [row.cells[0] for row in sample]
        numbers = sum(map(is_numeric, first_cells))
        self._is_numbered = 0 in text_columns and 2 * numbers > len(first_cells)

    def add(self, rows: list[Row], values: Array) -> Summary | None:
        """Take in the next rows, with their numbers in shape (rows, width). Return a subtotal among them."""
        values = np.nan_to_num(values, posinf=0, neginf=0)
        if self._first is None:
            self._first = (rows[0], values[0])
        self._last.extend(zip(rows[-_SUMMARY_ROWS:], values[-_SUMMARY_ROWS:], strict=True))
        self._all = self._all.with_rows(values)
        for search in self._searches:
            summary = search.add(rows, values)
            if summary is not None:
                return summary
        return None

    def finish(self) -> Summary | None:
        """Return a summary of the whole table among its last rows, or in its first."""
        if self._first is None:
            return None
        above = self._all
        found = None
        # Of several summaries the highest is reported, since the data ends before it.
        for row, values in reversed(self._last):
            above = above.without_row(values)
            found = self._summary_of(above, row, values, "the rows above it") or found
        first_row, first_values = self._first
        below = self._all.without_row(first_values)
        return (
            found or self._labelled_last_row() or self._summary_of(below, first_row, first_values, "the rest")
        )

    def _summary_of(self, group: _Group, row: Row, values: Array, group_name: str) -> Summary | None:
        if self._is_marked(row, only_if_new=True):
            chance, kind = group.coincidence(values, fewest_terms=2)
            threshold = _MARKED_COINCIDENCE
        else:
            chance, kind = group.coincidence(values, _FEWEST_TERMS)
            is_last = row is self._last[-1][0]
            threshold = _LAST_ROW_COINCIDENCE if is_last else _COINCIDENCE
        if chance < threshold:
            return Summary(row, f"is the {kind} of {group_name}")
        return None

    def _is_marked(self, row: Row, only_if_new: bool = False) -> bool:
        """With ``only_if_new``, a word that other rows have too, such as the grade "average", is no mark."""
        if self._is_numbered and not is_numeric(row.cells[0].strip()):
            return True
        for column in self._text_columns:
            text = row.cells[column].strip()
            if _SUMMARY_PHRASE.search(text) and not (only_if_new and text in self._usual(column, row)):
                return True
        return False

    def _has_marks(self, rows: list[Row]) -> bool:
        """Whether any row is marked. Cells that differ only in their digits, as ids do, are read once."""
        for column in self._text_columns:
            joined = "\0".join([row.cells[column] for row in rows])
            forms = set(joined.translate(_DIGITS_AS_ZEROS).split("\0"))
            if column == 0 and self._is_numbered and not all(is_numeric(form.strip()) for form in forms):
                return True
            if any(map(_SUMMARY_PHRASE.search, forms)):
                return True
        return False

    def _usual(self, column: int, row: Row) -> set[str]:
        """What the sample's other rows have in this column."""
        return {other.cells[column] for other in self._sample if other.number != row.number}

    def _labelled_last_row(self) -> Summary | None:
        """A last row that calls itself a total is none of the data, even if rows were dropped above it."""
        row = self._last[-1][0]
        for column in self._text_columns:
            text = row.cells[column].strip()
            usual = self._usual(column, row)
            is_total = _SUM_LABEL.fullmatch(text) and bool(usual - {text})
            # "Average" is also a grade, and "Total Recall" a film.
            is_statistic = column == 0 and _STATISTIC_LABEL.fullmatch(text) and usual and text not in usual
            is_among_numbers = column == 0 and self._is_numbered and _SUMMARY_PHRASE.search(text)
            if is_total or is_statistic or is_among_numbers:
                return Summary(row, f"is labelled {text!r}")
        return None


class _SubtotalSearch:
    """Follows a table from the top, for rows that summarise the group of rows above them.

    With ``restarts``, an unproven match begins a new group, and the evidence of successive groups adds up.
    """

    def __init__(
        self,
        width: int,
        is_marked: Callable[[Row], bool],
        has_marks: Callable[[list[Row]], bool],
        restarts: bool,
    ) -> None:
        self._has_marks = has_marks
        self._is_marked = is_marked
        self._restarts = restarts
        self._group = _Group.of(np.zeros((0, width)))
        self._matches: list[Row] = []
        self._chance_of_matches = 1.0

    def add(self, rows: list[Row], values: Array) -> Summary | None:
        """Take in the next rows, and return the first subtotal if they prove it."""
        if not rows or len(self._matches) == _MOST_SUBTOTALS:
            return None
        sums_above = self._group.total + np.cumsum(values, axis=0) - values
        counts_above = self._group.count + np.arange(len(values))
        means_above = sums_above / np.maximum(counts_above, 1)[:, None]
        is_near_sum = _mostly_near(values, sums_above)
        is_near_mean = _mostly_near(values, means_above)
        # A mean counts only if it is marked. Among ratings from 1 to 5, every 3 may be near one.
        near_means = [rows[index] for index in np.flatnonzero(is_near_mean).tolist()]
        if near_means and not self._has_marks(near_means):
            is_near_mean[:] = False

        for index in np.flatnonzero(is_near_sum | is_near_mean).tolist():
            row = rows[index]
            is_marked = self._is_marked(row)
            if not (is_marked or is_near_sum[index]):
                continue
            group = self._group.with_rows(values[:index])
            chance, kind = group.coincidence(values[index], fewest_terms=2)
            # Each row of the group had the same opportunity.
            chance *= group.count + 1
            if is_marked and chance < _MARKED_COINCIDENCE:
                return Summary(row, f"is the {kind} of the rows above it")
            if kind != "sum" or chance >= 1:
                continue
            has_enough_terms = bool(self._matches) or group.terms.max() >= _FEWEST_TERMS
            if has_enough_terms and self._chance_of_matches * chance < _COINCIDENCE:
                first_subtotal = self._matches[0] if self._matches else row
                return Summary(first_subtotal, "is the sum of the rows above it")
            if self._restarts:
                self._matches.append(row)
                self._chance_of_matches *= chance
                self._group = _Group.of(values[:0])
                return self.add(rows[index + 1 :], values[index + 1 :])
        self._group = self._group.with_rows(values)
        return None


def _mostly_near(values: Array, targets: Array) -> Array:
    """For each row, whether half or more of its values that are not zero are near their targets."""
    is_filled = values != 0
    is_near = is_filled & (abs(values - targets) <= _NEAR * abs(values))
    return 2 * is_near.sum(axis=1) >= np.maximum(is_filled.sum(axis=1), 1)


def _last_digit(value: float) -> float:
    """The place value of the last digit that a number needs: 0.01 for 2.25, and 1 for 300."""
    decimals = np.format_float_positional(value).partition(".")[2]
    return max(10.0 ** -len(decimals), _FINEST_DIGIT * abs(value))
