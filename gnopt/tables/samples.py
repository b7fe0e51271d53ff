"""A table's rows as a network's inputs and targets, with a preparation that is learnt or given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.nn.encodings import Encoding, Numbers
from gnopt.nn.preparation import Preparation
from gnopt.tables.learning import Choices, holds_numbers, learnt_encoding, learnt_scale
from gnopt.text.cells import Cells, is_gap
from gnopt.text.frames import Frame
from gnopt.text.names import NAMES_SHOWN, find_columns, folded

FEWEST_ROWS = 5
"""One for each fold of the search."""

_MOST_CLASSES = 1000
"""A target with more different words is far likelier to be the wrong column than a classification."""


@dataclass(frozen=True, eq=False)
class Samples:
    """The ``frame``'s rows that have targets. ``y`` holds standardised targets, or the classes' numbers.

    ``notes`` tell the user what was left out or filled in.
    """

    frame: Frame
    X: Array
    y: Array
    preparation: Preparation
    loss: str
    notes: list[str]

    @property
    def targets(self) -> Array:
        """A regression's targets in their own units, of shape (rows, targets)."""
        columns = self.frame.select(self.preparation.target_columns or [])
        return np.stack([cells.numbers for cells in columns], axis=1)

    @property
    def output_count(self) -> int:
        if self.loss == "cross_entropy":
            return len(self.preparation.classes or [])
        return self.y.shape[1]


def used_places(names: Sequence[str], choices: Choices, source: str) -> list[int]:
    """Return the places of the inputs, which are the listed ones or else all the rest, and of the targets."""
    targets = find_columns(choices.target_columns, names, source)
    taken = targets + find_columns(choices.ignore_columns, names, source)
    listed = find_columns(choices.input_columns, names, source)
    find_columns(choices.text_columns, names, source)  # A misspelt one would otherwise do nothing.
    both = set(listed) & set(taken)
    if both:
        raise InputError(f"input_columns has {names[min(both)]!r}, which is a target or is ignored")
    # A column without a name holds row numbers, or nothing, and could not be found again.
    others = [name for place, name in enumerate(names) if name and place not in taken]
    return (listed or find_columns(others, names, source)) + targets


def learnt_samples(frame: Frame, choices: Choices, dtype: Any, raw: Preparation | None = None) -> Samples:
    """Return the samples, with the preparation that their rows call for. The frame has only used columns.

    If ``raw`` is given, only the columns' names and the classes are added to it.
    """
    if not choices.target_columns:
        raise InputError("target_columns must name the column to predict")
    if len(frame) == 0:
        raise InputError(f"{frame.source} has no rows of data")
    target_places = find_columns(choices.target_columns, frame.names, frame.source)
    targets = [frame.names[place] for place in target_places]
    loss = choices.loss or _loss_for(frame, targets, choices)
    notes: list[str] = []
    classes = None
    if loss != "squared":
        classes = _classes(frame, targets, choices.classes, loss, notes)
    preparation = replace(raw or Preparation(), target_columns=targets, classes=classes)

    frame, y = _with_targets(frame, preparation, notes)
    if len(frame) < FEWEST_ROWS:
        raise InputError(
            f"{frame.source} has {len(frame)} rows with a value of {targets}, but {FEWEST_ROWS} are needed"
        )
    places = [place for place in range(len(frame.names)) if place not in target_places]
    if raw is None:
        encodings = _learnt_encodings(frame, places, choices, notes)
        preparation = replace(preparation, input_columns=list(encodings), encodings=list(encodings.values()))
        if classes is None:
            scales = [learnt_scale(values, choices.logarithms) for values in y.T]
            preparation = replace(preparation, target_scales=scales)
    else:
        preparation = replace(preparation, input_columns=[frame.names[place] for place in places])
    if not preparation.input_columns:
        raise InputError("; ".join([f"{frame.source} has no column to predict from", *notes]))
    return _samples(frame, y, preparation, loss, dtype, notes)


def prepared_samples(frame: Frame, preparation: Preparation, loss: str, dtype: Any) -> Samples:
    """Return further samples, under a preparation that has been learnt."""
    notes: list[str] = []
    frame, y = _with_targets(frame, preparation, notes)
    if len(frame) == 0:
        raise InputError(f"{frame.source} has no row with a value for {preparation.target_columns}")
    return _samples(frame, y, preparation, loss, dtype, notes)


def _samples(
    frame: Frame, y: Array, preparation: Preparation, loss: str, dtype: Any, notes: list[str]
) -> Samples:
    notes = notes + preparation.remarks(frame)
    if preparation.target_scales is not None:
        scores = [
            scale.standardized(values) for scale, values in zip(preparation.target_scales, y.T, strict=True)
        ]
        y = np.stack(scores, axis=1)
    if loss == "cross_entropy":
        y = y[:, 0].astype(int)
    return Samples(frame, preparation.features(frame, dtype), y, preparation, loss, notes)


def _learnt_encodings(
    frame: Frame, places: list[int], choices: Choices, notes: list[str]
) -> dict[str, Encoding]:
    """Return the encoding of each column that is of use. The others are noted."""
    encodings = {}
    left_out = []
    for place in places:
        encoding = learnt_encoding(frame, place, choices)
        if isinstance(encoding, str):
            left_out.append(f"{frame.names[place]!r} ({encoding})")
        else:
            encodings[frame.names[place]] = encoding
    if left_out:
        notes.append(f"columns left out: {_listing(left_out)}")

    numeric = {name: encoding for name, encoding in encodings.items() if isinstance(encoding, Numbers)}
    with_gaps = [repr(name) for name, encoding in numeric.items() if encoding.gap_share > 0]
    if with_gaps:
        notes.append(f"gaps are filled with the mean, and flagged, in {_listing(with_gaps)}")
    return encodings


def _listing(items: list[str]) -> str:
    listing = ", ".join(items[:NAMES_SHOWN])
    if len(items) > NAMES_SHOWN:
        listing += f" and {len(items) - NAMES_SHOWN:,} more"
    return listing


def _loss_for(frame: Frame, targets: list[str], choices: Choices) -> str:
    if choices.classes or any(map(choices.is_text, targets)):
        return "cross_entropy"
    for name, cells in zip(targets, frame.select(targets), strict=True):
        if not holds_numbers(frame, name, cells):
            return "cross_entropy"
    return "squared"


def _classes(
    frame: Frame, targets: list[str], listed: Sequence[str], loss: str, notes: list[str]
) -> list[str]:
    """Return the listed classes, or else those of the target column: numbers by size, then words."""
    if len(targets) > 1:
        raise InputError(
            f"a classifier has one target column, but there are {len(targets)}: {targets}; "
            "several targets must all be numbers, under the squared loss"
        )
    (cells,) = frame.select(targets)
    classes = list(listed) or _found_classes(cells, notes)
    if len({_label(name) for name in classes}) < len(classes):
        raise InputError(f"classes must list each class once, but is {classes}")

    summary = (
        f"{frame.source}: the target {targets[0]!r} has {len(classes):,} classes, {classes[:NAMES_SHOWN]}"
    )
    if len(classes) < 2:
        raise InputError(f"{summary}, so there is nothing to predict")
    if loss == "binary_cross_entropy" and len(classes) > 2:
        raise InputError(f"{summary}, but binary_cross_entropy is for two")
    if not listed and len(classes) > min(_MOST_CLASSES, max(len(cells) / 2, NAMES_SHOWN)):
        raise InputError(f"{summary}, which looks like free text; if they are classes, list them in classes")
    return classes


def _found_classes(cells: Cells, notes: list[str]) -> list[str]:
    """Spellings that differ only in letter case are one class, under the commonest of them."""
    spellings: dict[str, str] = {}
    for word, _ in cells.word_counts().most_common():
        if is_gap(word):
            continue
        commonest = spellings.setdefault(folded(word), word)
        if commonest != word:
            notes.append(f"the class {word!r} is taken for {commonest!r}")
    numbers = Cells.of(np.unique(cells.numbers[cells.is_number]))
    return [*numbers.as_words().word_counts(), *sorted(spellings.values(), key=str.casefold)]


def _label(name: str) -> str:
    """Return a class's name in the form in which cells are compared with it."""
    return folded(Cells.of(np.array([name])).text(0))


def _with_targets(frame: Frame, preparation: Preparation, notes: list[str]) -> tuple[Frame, Array]:
    """Return the rows that have all their targets, and those, of shape (rows, targets). Others are noted."""
    names = preparation.target_columns or []
    columns = []
    for name, cells in zip(names, frame.select(names), strict=True):
        if preparation.classes is None:
            values = _target_numbers(frame, name, cells)
        else:
            values = _class_numbers(frame, name, cells, preparation.classes)
        if np.isnan(values).any():
            notes.append(
                f"{frame.mention(name, cells, np.isnan(values))}; a row without a target is left out"
            )
        columns.append(values)
    y = np.stack(columns, axis=1)
    is_whole = ~np.isnan(y).any(axis=1)
    return frame[is_whole], y[is_whole]


def _target_numbers(frame: Frame, name: str, cells: Cells) -> Array:
    is_word = ~cells.is_number & ~cells.of_words(is_gap, False)
    if is_word.any() and not holds_numbers(frame, name, cells):
        raise frame.refusal(name, cells, is_word, "but the squared loss needs numbers")
    return cells.numbers


def _class_numbers(frame: Frame, name: str, cells: Cells, classes: list[str]) -> Array:
    """Return each cell's place among the classes, or NaN for a gap."""
    places = {_label(label): place for place, label in enumerate(classes)}
    words = cells.as_words()
    numbers = words.of_words(lambda word: places.get(folded(word), np.nan), np.nan)
    is_unknown = np.isnan(numbers) & ~words.of_words(is_gap, False)
    if is_unknown.any():
        raise frame.refusal(
            name, cells, is_unknown, f"which is not among the classes {classes[:NAMES_SHOWN]}"
        )
    return numbers
