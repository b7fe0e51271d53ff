"""Dates in cells, as days since the start of 1970. A time of day is the fraction, in the cell's own zone."""

import itertools
import math
from collections.abc import Sequence
from datetime import datetime, timedelta

ISO = "iso"
"""The name that stands for ISO 8601, as in 2024-03-31 or 2024-03-31T18:30, in place of a format."""

_DAYS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d.%m.%y"),
    *("%Y/%m/%d", "%Y-%m-%d", "%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %Y", "%B %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_FORMATS = [day + time for day, time in itertools.product(_DAYS, _TIMES)]

_EPOCH = datetime(1970, 1, 1)

_TRIAL_WORDS = 5
"""A format is tried on all of a column's words only if it reads one of the first few."""


def days(word: str, date_format: str) -> float:
    """Return the date in this format of ``strptime`` or in ISO 8601, or NaN if it is in neither."""
    try:
        moment = datetime.fromisoformat(word)
    except ValueError:
        try:
            moment = datetime.strptime(word, date_format)
        except ValueError:
            return math.nan
    return (moment.replace(tzinfo=None) - _EPOCH) / timedelta(days=1)


def best_formats(words: Sequence[str], given: str | None) -> list[str]:
    """Return the formats that read most of the words, if that is over half. Any two give different dates.

    Of those that read equally many, only the ``given`` one is returned, if it is among them.
    """
    candidates = [ISO, *_FORMATS] if given is None else [ISO, given, *_FORMATS]
    readings: dict[str, list[float]] = {}
    for date_format in candidates:
        if all(math.isnan(days(word, date_format)) for word in words[:_TRIAL_WORDS]):
            continue
        dates = [days(word, date_format) for word in words]
        dates = [date for date in dates if not math.isnan(date)]
        if 2 * len(dates) > len(words) and dates not in readings.values():
            readings[date_format] = dates
        if ISO in readings:  # Every other format reads ISO 8601 too, and would only repeat the work.
            return [ISO]
    most = max(map(len, readings.values()), default=0)
    best = [date_format for date_format, dates in readings.items() if len(dates) == most]
    if given is not None and given in best:
        return [given]
    return best
