"""What was done to raw data before a network saw it, kept so that later data is treated alike."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace, to_host
from gnopt.checks import finite_array, positive_number, require_memory
from gnopt.errors import FormatError, InputError
from gnopt.nn.encodings import Encoding, Scale, encoding_record, recorded_encoding
from gnopt.text.cells import Cells
from gnopt.text.frames import Frame, column_names, is_list_of_records, is_path, new_frame
from gnopt.text.names import find_columns


class UnknownCells(NamedTuple):
    """A column's ``rows`` that training did not prepare for, and the place of its ``features`` among all."""

    encoding: Encoding
    features: slice
    rows: Indices


@dataclass(frozen=True)
class Preparation:
    """How raw values become a network's inputs, and what its outputs stand for. None means not recorded.

    The inputs are a table's ``input_columns``, in that order, divided by ``divide_by``. The outputs are its
    ``target_columns``, or the scores of the labels in ``classes``.

    ``gnopt.train_table`` learns the rest: ``encodings`` turn each input column into features, and the outputs
    are the targets under ``target_scales``.
    """

    divide_by: float | None = None
    input_columns: list[str] | None = None
    target_columns: list[str] | None = None
    classes: list[str] | None = None
    encodings: list[Encoding] | None = None
    target_scales: list[Scale] | None = None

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
        if self.encodings is not None and len(self.encodings) != len(self.input_columns or []):
            raise InputError("each of input_columns needs one encoding")
        if self.target_scales is not None and len(self.target_scales) != len(self.target_columns or []):
            raise InputError("each of target_columns needs one scale")

    def inputs(self, data: Any, sample_shape: tuple[int, ...] | None, dtype: Any) -> Array:
        """The network's inputs, of shape (n, *sample_shape), from an array, named columns or a CSV file."""
        if self.input_columns is not None and (self.encodings is not None or is_path(data)):
            frame = new_frame(data, self.input_columns)
            for remark in self.remarks(frame):
                warnings.warn(remark, stacklevel=3)
            return _shaped(self.features(frame, dtype), sample_shape)

        names = column_names(data)
        if names is not None and self.input_columns is not None:
            values = _stacked_columns(data, names, self.input_columns)
        elif is_list_of_records(data) and self.input_columns is not None:
            rows = [_stacked_columns(row, column_names(row) or [], self.input_columns) for row in data]
            values = np.concatenate(rows)
        elif isinstance(data, Mapping) or is_path(data):
            raise InputError("this network has no record of its columns' names; give it an array")
        else:
            values = finite_array(data, "the data")
        return self._divided(_shaped(values, sample_shape), dtype)

    def features(self, frame: Frame, dtype: Any) -> Array:
        """The inputs for a table, of shape (rows, features). Without encodings, only numbers will do."""
        if self.encodings is None:
            columns = frame.select(self.input_columns or [])
            for name, cells in zip(self.input_columns or [], columns, strict=True):
                if not cells.is_number.all():
                    raise frame.refusal(name, cells, ~cells.is_number, "which is not a finite number")
            return self._divided(np.stack([cells.numbers for cells in columns], axis=1), dtype)

        width = sum(encoding.width for encoding in self.encodings)
        job = f"encoding {len(frame):,} rows as {width:,} features"
        require_memory(len(frame) * width * np.dtype(dtype).itemsize, job)
        features = np.empty((len(frame), width), dtype)
        for encoding, place, cells in self._encoded_columns(frame):
            features[:, place] = encoding.features(cells)
        return features

    def unknown_cells(self, frame: Frame) -> list[UnknownCells]:
        """The cells that training did not prepare for, for each column that has any."""
        unknown = []
        for encoding, place, cells in self._encoded_columns(frame):
            rows = np.flatnonzero(encoding.is_unknown(cells))
            if len(rows):
                unknown.append(UnknownCells(encoding, place, rows))
        return unknown

    def _encoded_columns(self, frame: Frame) -> Iterator[tuple[Encoding, slice, Cells]]:
        """Each column's encoding, the place of its features among all, and its cells."""
        if self.encodings is None:
            return
        start = 0
        for encoding, cells in zip(self.encodings, frame.select(self.input_columns or []), strict=True):
            yield encoding, slice(start, start + encoding.width), cells
            start += encoding.width

    def remarks(self, frame: Frame) -> list[str]:
        """Sentences on the cells that training did not prepare for. Those without a meaning are refused."""
        if self.encodings is None or self.input_columns is None:
            return []
        remarks = []
        columns = frame.select(self.input_columns)
        for name, encoding, cells in zip(self.input_columns, self.encodings, columns, strict=True):
            remarks += encoding.remarks(frame, name, cells)
        return remarks

    def targets(self, outputs: Array) -> Array:
        """The network's outputs in the targets' own units."""
        if self.target_scales is None:
            return outputs
        scores = to_host(outputs).astype(float).T
        columns = [scale.restored(z) for scale, z in zip(self.target_scales, scores, strict=True)]
        return namespace(outputs).asarray(np.stack(columns, axis=1))

    def _divided(self, values: Array, dtype: Any) -> Array:
        if self.divide_by in (None, 1):
            return values.astype(dtype, copy=False)
        return np.divide(values, self.divide_by, dtype=dtype)

    def to_record(self) -> dict[str, Any]:
        """The recorded fields, as JSON content."""
        record = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.encodings is not None:
            record["encodings"] = [encoding_record(encoding) for encoding in self.encodings]
        if self.target_scales is not None:
            record["target_scales"] = [asdict(scale) for scale in self.target_scales]
        return {key: value for key, value in record.items() if value is not None}

    @classmethod
    def from_record(cls, record: Any, source: str) -> "Preparation":
        """The inverse of ``to_record``. ``source`` names the file in errors."""
        try:
            values = dict(record)
            if "encodings" in values:
                values["encodings"] = [recorded_encoding(entry) for entry in values["encodings"]]
            if "target_scales" in values:
                values["target_scales"] = [Scale(**entry) for entry in values["target_scales"]]
            return cls(**values)
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{source} has a damaged record of its data's preparation: {error}") from error


def _shaped(values: Array, sample_shape: tuple[int, ...] | None) -> Array:
    if sample_shape is None:
        return values
    if values.ndim == 0 or not can_reshape(values.shape[1:], sample_shape):
        raise InputError(
            f"this network takes samples of shape {sample_shape}, but the data has shape {values.shape}"
        )
    return values.reshape(len(values), *sample_shape)


def can_reshape(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether samples can be flattened, unflattened, or given axes of length one, to have the wanted shape.

    Any other reshaping, such as from channels last to channels first, would scramble them.
    """
    if math.prod(found) != math.prod(wanted):
        return False
    found_sides = [side for side in found if side != 1]
    wanted_sides = [side for side in wanted if side != 1]
    return found_sides == wanted_sides or len(found_sides) == 1 or len(wanted_sides) == 1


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
