"""How one column of a table becomes some of a network's inputs. ``tables.learning`` chooses among these.

Each encoding is centred on its training rows, so features of zero stand for an average row. That is what a
gap, or a category that training never saw, gets. Such a cell is *unknown*, unless training saw gaps too.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.text.cells import Cells, is_gap, is_placeholder
from gnopt.text.dates import days
from gnopt.text.frames import Frame
from gnopt.text.names import NAMES_SHOWN, folded

_LARGEST_EXPONENT = 300.0
"""The square of its exponential still fits in float64."""

_QUADRATURE_POINTS = 7
"""They give the variance of a polynomial exactly, up to degree 6."""


@dataclass(frozen=True)
class Scale:
    """z = (t(x) − ``mean``)/``deviation``, where t is the identity unless ``log_from`` is given.

    Then t is the logarithm, continued below ``log_from`` by its tangent, so that any x has an image.
    A target that is restored from its logarithm is raised by ``log_shift``, to make a mean of a median.
    """

    mean: float
    deviation: float
    log_from: float | None = None
    log_shift: float = 0.0

    def __post_init__(self) -> None:
        is_positive = self.deviation > 0 and (self.log_from is None or self.log_from > 0)
        if not (is_positive and math.isfinite(self.mean + self.deviation + self.log_shift)):
            raise InputError(f"{self} cannot be inverted")

    def standardized(self, values: Array) -> Array:
        if self.log_from is not None:
            shortfall = np.minimum(values - self.log_from, 0)
            values = np.log(np.maximum(values, self.log_from)) + shortfall / self.log_from
        return (values - self.mean) / self.deviation

    def restored(self, scores: Array) -> Array:
        """Return x for these z. Under the logarithm it is always positive."""
        values = self.mean + self.deviation * scores
        if self.log_from is None:
            return values
        return np.exp(np.minimum(values + self.log_shift, _LARGEST_EXPONENT))

    def slope(self, scores: Array) -> Array:
        """Return the derivative of ``restored``."""
        if self.log_from is None:
            return np.full(np.shape(scores), self.deviation)
        return self.deviation * self.restored(scores)


class Encoding(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features."""

    @abstractmethod
    def features(self, cells: Cells) -> Array:
        """Return the features, of shape (rows, width)."""

    @abstractmethod
    def remarks(self, frame: Frame, name: str, cells: Cells) -> list[str]:
        """Return a sentence for each kind of cell that training did not prepare for; or refuse them."""

    @abstractmethod
    def is_unknown(self, cells: Cells) -> Array:
        """Return whether each cell is one that training did not prepare for."""

    @abstractmethod
    def alternatives(self) -> tuple[Array, Array]:
        """Return features that an unknown cell may stand for, of shape (m, width), and their m chances."""


@dataclass(frozen=True)
class Numbers(Encoding):
    """A standardised number, and then a flag for a gap if ``gap_share`` of the training rows had one.

    If training met stray words among the numbers, it ``forgives_words``, and takes them for gaps.
    Beyond ``tail_from`` standard deviations, an excess e counts as log(1 + e). A ``unit`` may follow each
    number.
    """

    kind = "numbers"
    scale: Scale
    gap_share: float
    forgives_words: bool
    tail_from: float | None
    unit: str = field(default="", kw_only=True)

    @property
    def width(self) -> int:
        return 1 + (self.gap_share > 0)

    def values(self, cells: Cells) -> Array:
        """Return the cells' numbers, with NaN for a gap."""
        if self.unit:
            return cells.numbers_before(self.unit)
        return cells.numbers

    def features(self, cells: Cells) -> Array:
        values = self.values(cells)
        is_missing = np.isnan(values)
        features = np.stack(self._of_values(values), axis=1)
        features[is_missing] = 0
        if self.gap_share > 0:
            return np.column_stack([features, is_missing - self.gap_share])
        return features

    def remarks(self, frame: Frame, name: str, cells: Cells) -> list[str]:
        is_missing = np.isnan(self.values(cells))
        is_stray = is_missing & ~cells.of_words(is_placeholder, False)
        has_other_marks = is_stray & cells.of_words(lambda word: frame.advice(word) is not None, False)
        is_refused = has_other_marks if self.forgives_words else is_stray
        if is_refused.any():
            raise frame.refusal(name, cells, is_refused, f"but the column holds {self._content}")
        if is_stray.any():
            return [f"{frame.mention(name, cells, is_stray)}, which is taken for a gap among {self._content}"]
        if is_missing.any() and self.gap_share == 0:
            return [_new_gap(frame.mention(name, cells, is_missing))]
        return []

    def is_unknown(self, cells: Cells) -> Array:
        return np.isnan(self.values(cells)) & (self.gap_share == 0)

    def alternatives(self) -> tuple[Array, Array]:
        """The column is taken to be normal, under its scale."""
        scores, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINTS)
        features = np.stack(self._of_values(self.scale.restored(scores)), axis=1)
        return features, weights / weights.sum()

    @property
    def _content(self) -> str:
        return f"numbers in {self.unit}" if self.unit else "numbers"

    def _of_values(self, values: Array) -> list[Array]:
        scores = self.scale.standardized(values)
        if self.tail_from is None:
            return [scores]
        excess = np.maximum(abs(scores) - self.tail_from, 0)
        return [np.clip(scores, -self.tail_from, self.tail_from) + np.sign(scores) * np.log1p(excess)]


@dataclass(frozen=True)
class Dates(Numbers):
    """A standardised count of days, then its sine and cosine over each of ``periods``, then any flag."""

    kind = "dates"
    date_format: str
    periods: list[float]

    @property
    def width(self) -> int:
        return super().width + 2 * len(self.periods)

    def values(self, cells: Cells) -> Array:
        return cells.of_words(lambda word: days(word, self.date_format), math.nan)

    @property
    def _content(self) -> str:
        return f"dates in the format {self.date_format!r}"

    def _of_values(self, values: Array) -> list[Array]:
        features = super()._of_values(values)
        for period in self.periods:
            phase = 2 * math.pi * values / period
            features += [np.sin(phase), np.cos(phase)]
        return features


@dataclass(frozen=True)
class Categories(Encoding):
    """For each of ``levels``, whether the cell has it, less the level's share of the training rows.

    A gap is the level "". The ``rare`` levels are known too, but have no feature of their own.
    """

    kind = "categories"
    levels: list[str]
    shares: list[float]
    rare: list[str]

    def __post_init__(self) -> None:
        if len(self.levels) != len(self.shares):
            raise InputError("each level needs one share")

    @staticmethod
    def level_of(word: str) -> str:
        """Letter case is ignored. "None" counts as a gap, since pandas reads it as one."""
        if is_gap(word) or folded(word) == "none":
            return ""
        return folded(word)

    @property
    def width(self) -> int:
        return len(self.levels)

    def features(self, cells: Cells) -> Array:
        places = self._places_of(cells)
        features = (places[:, None] == np.arange(self.width)) - np.array(self.shares)
        features[places < 0] = 0
        return features

    def remarks(self, frame: Frame, name: str, cells: Cells) -> list[str]:
        is_unknown = self.is_unknown(cells)
        is_missing = cells.of_words(lambda word: not self.level_of(word), False)
        remarks = []
        is_unseen = is_unknown & ~is_missing
        if is_unseen.any():
            unseen = sorted(cells[is_unseen].as_words().word_counts())
            remark = f"{frame.mention(name, cells, is_unseen)}, a category that training never saw"
            if len(unseen) > 1:
                remark += f" (one of {len(unseen):,}, such as {unseen[:NAMES_SHOWN]})"
            remarks.append(f"{remark}; it counts as an average of the known ones, such as {self.levels[:3]}")
        if (is_unknown & is_missing).any():
            remarks.append(_new_gap(frame.mention(name, cells, is_unknown & is_missing)))
        return remarks

    def is_unknown(self, cells: Cells) -> Array:
        return self._places_of(cells) < 0

    def alternatives(self) -> tuple[Array, Array]:
        """Each level, and then any rare one, as often as in training."""
        features = np.eye(self.width + 1, self.width) - np.array(self.shares)
        return features, np.array([*self.shares, max(0, 1 - sum(self.shares))])

    @cached_property
    def _places(self) -> dict[str, int]:
        places = dict.fromkeys(self.rare, self.width)
        return places | {level: place for place, level in enumerate(self.levels)}

    def _places_of(self, cells: Cells) -> Array:
        """Return each cell's place among the levels: one past the last if it is rare, and −1 if unseen."""
        return cells.as_words().of_words(lambda word: self._places.get(self.level_of(word), -1), -1)


def _new_gap(mention: str) -> str:
    return f"{mention}, but training saw no gap in that column; it counts as an average row's"


_KINDS: dict[str, Any] = {encoding.kind: encoding for encoding in (Numbers, Dates, Categories)}


def encoding_record(encoding: Any) -> dict[str, Any]:
    """Return the encoding as JSON content."""
    return {"kind": encoding.kind, **asdict(encoding)}


def recorded_encoding(record: dict[str, Any]) -> Encoding:
    """The inverse of ``encoding_record``."""
    fields = dict(record)
    if "scale" in fields:
        fields["scale"] = Scale(**fields["scale"])
    return _KINDS[fields.pop("kind")](**fields)
