"""What each column of a table is, judged from the training rows: numbers, dates, categories, or of no use."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gnopt.backend import Array
from gnopt.nn.encodings import Categories, Dates, Encoding, Numbers, Scale
from gnopt.text.cells import Cells, is_placeholder, unit_of
from gnopt.text.dates import best_formats, days
from gnopt.text.frames import Frame
from gnopt.text.names import folded

_MOST_CODES = 10
"""A column with words and at most this many different numbers is a list of codes, such as 1, 2, 3 and 4+."""

_STRAY_SHARE = 0.02
"""Words in under this share of a column are slips, however few different numbers it has."""

_MOST_LEVELS = 200
"""Features for one column. Each costs 8 bytes a row, and the levels past these hold few of the rows."""

_FEWEST_FOR_IDS = 10
"""With fewer different words than this, it may be chance that most occur only once."""

_SKEWED = 1.0
"""A positive column of more skewness is taken on a logarithmic scale, if that halves the skewness. That
raised R² by 0.02 on the concrete, through its age, and by 0.01 to 0.03 on the Ames prices."""

_HEAVY_TAILED = 4.0
"""A kurtosis. A normal column has 3, and drawing in its tails would only bend straight lines."""

_TAIL_FROM = 2.0
"""Standard deviations. One huge house that sold cheaply costs Ames 0.05 of its R², or 0.03 with this."""

_YEAR = 365.2425
_WEEK = 7.0
_DAY = 1.0

_ID_NAME = re.compile(r"(.*[\W_])?(?i:id|index|key|row|rownames|nr|no)\.?|.*[a-z](Id|ID)|Unnamed: \d+|#|X")
"""A column of whole numbers that are all different is an id only if it is called one. It could be a year."""


@dataclass(frozen=True)
class Choices:
    """The user's say in a preparation. The fields are those of ``train_table``."""

    target_columns: Sequence[str]
    input_columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    classes: Sequence[str] = ()
    loss: str | None = None
    date_format: str | None = None
    logarithms: bool = True

    def is_text(self, name: str) -> bool:
        return folded(name) in map(folded, self.text_columns)


def learnt_encoding(frame: Frame, place: int, choices: Choices) -> Encoding | str:
    """Return the encoding of a column, or else the reason to leave it out."""
    name = frame.names[place]
    cells = frame.columns[place]
    if choices.is_text(name):
        return _as_categories(cells, is_listed=True)
    if holds_numbers(frame, name, cells):
        numbers = cells.numbers
        if not choices.input_columns and _is_id(name, numbers):
            return "an id"
        return _of_values(numbers, cells, choices.logarithms)

    dates = _as_dates(frame, name, cells, choices.date_format)
    return dates or _as_measures(cells, choices.logarithms) or _as_categories(cells, is_listed=False)


def holds_numbers(frame: Frame, name: str, cells: Cells) -> bool:
    """Return whether a column is of numbers, but for gaps and strays. Numbers in other marks are refused."""
    words = _telling_words(cells)
    word_count = words.total()
    number_count = int(cells.is_number.sum())
    marked = {word for word in words if frame.advice(word) is not None}
    marked_count = sum(words[word] for word in marked)
    if marked and 2 * (number_count + marked_count) > number_count + word_count:
        error = frame.refusal(name, cells, cells.of_words(marked.__contains__, False), "")
        raise type(error)(f"{error}; if it is a category, list the column in text_columns")

    if number_count <= word_count:
        return False
    distinct = len(np.unique(cells.numbers[cells.is_number]))
    is_measured = distinct > min(_MOST_CODES, number_count / 2)
    return is_measured or word_count <= _STRAY_SHARE * len(cells)


def _telling_words(cells: Cells) -> Counter[str]:
    """Return the counts of the words that are more than marks of a gap."""
    return Counter({word: count for word, count in cells.word_counts().items() if not is_placeholder(word)})


def _is_id(name: str, numbers: Array) -> bool:
    is_whole = bool((numbers % 1 == 0).all())
    return _ID_NAME.fullmatch(name) is not None and is_whole and len(np.unique(numbers)) == len(numbers)


def _of_values(values: Array, cells: Cells, logarithms: bool) -> Numbers | str:
    """Return the encoding of the ``values`` that were read from these cells, where NaN is a gap."""
    is_missing = np.isnan(values)
    present = values[~is_missing]
    if not is_missing.any() and present.min() == present.max():
        return "constant"
    has_strays = bool(_telling_words(cells[is_missing]))
    tail_from = _TAIL_FROM if logarithms and _moment(present, 4) > _HEAVY_TAILED else None
    return Numbers(learnt_scale(present, logarithms), float(is_missing.mean()), has_strays, tail_from)


def learnt_scale(values: Array, logarithms: bool) -> Scale:
    """Return the scale that standardises these values, which may be logarithmic if that is allowed."""
    least = float(values.min())
    if least == values.max():
        return Scale(least, abs(least) or 1.0)
    if logarithms and least > 0:
        skewness = _moment(values, 3)
        if skewness > _SKEWED and abs(_moment(np.log(values), 3)) < skewness / 2:
            return replace(_plain_scale(np.log(values)), log_from=least)
    return _plain_scale(values)


def _plain_scale(values: Array) -> Scale:
    size = float(abs(values).max())  # Dividing by it keeps the squares from overflowing or vanishing.
    return Scale(size * float(np.mean(values / size)), size * float(np.std(values / size)))


def _moment(values: Array, power: int) -> float:
    """Return the skewness for a power of 3, and the kurtosis for 4."""
    if values.min() == values.max():
        return 0.0
    return float(np.mean(_plain_scale(values).standardized(values) ** power))


def _as_measures(cells: Cells, logarithms: bool) -> Numbers | str | None:
    """Return None unless the column holds many different numbers, all before one unit, such as 12 kg."""
    words = _telling_words(cells)
    units = {unit_of(word) for word in words}
    if len(words) <= _MOST_CODES or len(units) > 1 or "" in units:
        return None
    (unit,) = units
    encoding = _of_values(cells.numbers_before(unit), cells, logarithms)
    if isinstance(encoding, str):
        return encoding
    return replace(encoding, unit=unit)


def _as_dates(frame: Frame, name: str, cells: Cells, given_format: str | None) -> Dates | str | None:
    """Return None unless the column holds dates."""
    counts = _telling_words(cells)
    if 2 * counts.total() <= counts.total() + cells.is_number.sum():
        return None
    formats = best_formats(list(counts), given_format)
    if not formats:
        return None
    values = cells.of_words(lambda word: days(word, formats[0]), math.nan)
    if len(formats) > 1:
        others = cells.of_words(lambda word: days(word, formats[1]), math.nan)
        differs = (values != others) & ~(np.isnan(values) & np.isnan(others))
        cause = f'which is ambiguous; set date_format to "{formats[0]}" or to "{formats[1]}"'
        raise frame.refusal(name, cells, differs, cause)

    trend = _of_values(values, cells, logarithms=False)
    if isinstance(trend, str):
        return trend
    periods = _periods(values[~np.isnan(values)])
    return Dates(trend.scale, trend.gap_share, trend.forgives_words, None, formats[0], periods)


def _periods(dates: Array) -> list[float]:
    """Return the cycles that these dates go through at least twice, and sample at least twice in each."""
    moments = np.unique(dates)
    if len(moments) < 2:
        return []
    span = moments[-1] - moments[0]
    step = np.diff(moments).min()
    return [period for period in (_YEAR, _WEEK, _DAY) if 2 * step <= period <= span / 2]


def _as_categories(cells: Cells, is_listed: bool) -> Categories | str:
    counts: Counter[str] = Counter()
    for word, count in cells.as_words().word_counts().items():
        counts[Categories.level_of(word)] += count
    if len(counts) == 1:
        return "empty" if "" in counts else "constant"

    # A level that occurs once could only help to fit the noise of its row.
    by_frequency = sorted(counts, key=lambda level: (-counts[level], level))
    levels = [level for level in by_frequency[:_MOST_LEVELS] if counts[level] > 1]
    singles = sum(count == 1 for count in counts.values())
    is_mostly_single = singles >= _FEWEST_FOR_IDS and 2 * singles > len(cells) - counts[""]
    if not levels or (is_mostly_single and not is_listed):
        return "ids or free text"
    shares = [counts[level] / len(cells) for level in levels]
    return Categories(levels, shares, by_frequency[len(levels) :])
