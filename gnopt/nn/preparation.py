"""What was done to raw data before a network saw it, kept so that later data is treated alike."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import finite_array, positive_number
from gnopt.errors import FormatError, InputError
from gnopt.text.names import find_columns


@dataclass(frozen=True)
class Preparation:
    """How raw values become a network's inputs, and what its outputs stand for. None means not recorded.

    The inputs are a table's ``input_columns``, in that order, divided by ``divide_by``. The outputs are its
    ``target_columns``, or the scores of the labels in ``classes``.
    """

    divide_by: float | None = None
    input_columns: list[str] | None = None
    target_columns: list[str] | None = None
    classes: list[str] | None = None

    def __post_init__(self) -> None:
        if self.divide_by is not None:
            object.__setattr__(self, "divide_by", positive_number(self.divide_by, "divide_by"))
        for key in ("input_columns", "target_columns", "classes"):
            names = getattr(self, key)
            if names is None:
                continue
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise InputError(f"{key} must be a list of names, not {names!r}")
            object.__setattr__(self, key, list(names))

    def inputs(self, data: Any, sample_shape: tuple[int, ...] | None, dtype: Any) -> Array:
        """The network's inputs, of shape (n, *sample_shape), from an array or from columns with names."""
        names = _column_names(data)
        if names is not None and self.input_columns is not None:
            values = _stacked_columns(data, names, self.input_columns)
        elif _is_list_of_records(data) and self.input_columns is not None:
            rows = [_stacked_columns(row, _column_names(row) or [], self.input_columns) for row in data]
            values = np.concatenate(rows)
        elif isinstance(data, Mapping):
            raise InputError("this network has no record of its columns' names; give it an array")
        else:
            values = finite_array(data, "the data")
        if sample_shape is not None:
            if values.ndim == 0 or not can_reshape(values.shape[1:], sample_shape):
                raise InputError(
                    f"this network takes samples of shape {sample_shape}, "
                    f"but the data has shape {values.shape}"
                )
            values = values.reshape(len(values), *sample_shape)
        if self.divide_by in (None, 1):
            return values.astype(dtype, copy=False)
        return np.divide(values, self.divide_by, dtype=dtype)

    def to_record(self) -> dict[str, Any]:
        """The recorded fields, as JSON content."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    @classmethod
    def from_record(cls, record: Any, source: str) -> "Preparation":
        """The inverse of ``to_record``. ``source`` names the file in errors."""
        try:
            return cls(**record)
        except (TypeError, InputError) as error:
            raise FormatError(f"{source} has a damaged record of its data's preparation: {error}") from error


def can_reshape(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether samples can be flattened, unflattened, or given axes of length one, to have the wanted shape.

    Any other reshaping, such as from channels last to channels first, would scramble them.
    """
    if math.prod(found) != math.prod(wanted):
        return False
    found_sides = [side for side in found if side != 1]
    wanted_sides = [side for side in wanted if side != 1]
    return found_sides == wanted_sides or len(found_sides) == 1 or len(wanted_sides) == 1


def _column_names(data: Any) -> list[Any] | None:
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


def _is_list_of_records(data: Any) -> bool:
    """Whether this is a list of samples that have names, such as dictionaries or rows of a data frame."""
    return isinstance(data, list | tuple) and any(map(_column_names, data))


def _stacked_columns(data: Any, keys: list[Any], wanted: list[str]) -> Array:
    """The wanted columns side by side. Single numbers make one sample."""
    places = find_columns(wanted, [str(key) for key in keys], "the data")
    columns: list[Array] = []
    for name, place in zip(wanted, places, strict=True):
        column = np.atleast_1d(finite_array(data[keys[place]], name))
        if column.ndim != 1:
            raise InputError(f"the column {name!r} has shape {column.shape}, not one value for each sample")
        if columns and len(column) != len(columns[0]):
            raise InputError(
                f"the column {name!r} has {len(column):,} values, but {wanted[0]!r} has {len(columns[0]):,}"
            )
        columns.append(column)
    return np.stack(columns, axis=1)
