"""Where each named parameter lies in the flat vector."""

import bisect
import difflib
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, namespace, side_by_side
from gnopt.checks import finite_array, working_dtype
from gnopt.errors import InputError


class Position(NamedTuple):
    """One parameter. ``row`` is its unit, and ``column`` its input; a bias is the column after the weights.

    ``layer`` is a position in the network, or a dotted name such as ``"0.2"`` inside a nested one.
    """

    layer: int | str
    row: int
    column: int


class Layout:
    """Named arrays, flattened row-major and joined in order."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self._starts = [0, *itertools.accumulate(map(math.prod, shapes.values()))]
        self.size = self._starts[-1]
        self.spans: dict[str, slice] = {}
        for name, (start, stop) in zip(shapes, itertools.pairwise(self._starts), strict=True):
            self.spans[name] = slice(start, stop)

    def split(self, flat: Array) -> dict[str, Array]:
        """Each named array of ``flat``, keeping any leading axes."""
        lead = flat.shape[:-1]
        return {
            name: flat[..., self.spans[name]].reshape(lead + shape) for name, shape in self.shapes.items()
        }

    def join(self, named: Mapping[str, Any]) -> Array:
        """The flat vector of exactly these names and shapes."""
        self._require_names(named)
        arrays = side_by_side([finite_array(named[name], name) for name in self.shapes])
        for array, (name, shape) in zip(arrays, self.shapes.items(), strict=True):
            if array.shape != shape:
                raise InputError(f"{name} has shape {array.shape}, but the network needs {shape}")
        if not arrays:
            return np.zeros(0)
        dtype = np.result_type(*(working_dtype(array.dtype) for array in arrays))
        return namespace(*arrays).concatenate([array.astype(dtype, copy=False).ravel() for array in arrays])

    def name_at(self, index: int) -> str:
        """The name of the array that holds a flat index, counted from the start."""
        return list(self.shapes)[bisect.bisect_right(self._starts, index) - 1]

    def locate(self, index: int) -> Position:
        """The layer, row and column of a flat index."""
        index = self.checked(index)
        name = self.name_at(index)
        layer = _layer_of(name)
        row, column = divmod(index - self.spans[name].start, self._width(name))
        column += self._first_columns(layer)[name]
        if layer.isdigit():
            return Position(int(layer), row, column)
        return Position(layer, row, column)

    def index(self, layer: int | str, row: int, column: int) -> int:
        """The flat index of a layer, row and column."""
        for name, first in self._first_columns(str(layer)).items():
            width = self._width(name)
            span = self.spans[name]
            if first <= column < first + width and 0 <= row * width < span.stop - span.start:
                return span.start + row * width + column - first
        raise IndexError(f"layer {layer} has no parameter at row {row}, column {column}")

    def checked(self, index: int) -> int:
        """A flat index, counted from the start."""
        if not -self.size <= operator.index(index) < self.size:
            raise IndexError(f"index {index} is out of bounds for {self.size} parameters")
        return int(index) % self.size

    def _require_names(self, named: Mapping[str, Any]) -> None:
        missing = [name for name in self.shapes if name not in named]
        unexpected = [name for name in named if name not in self.shapes]
        problems = []
        if missing:
            problems.append(f"missing {missing}")
        if unexpected:
            problems.append(f"unexpected {unexpected}")
        if problems:
            raise InputError(f"the parameters do not fit the network: {' and '.join(problems)}")

    def _width(self, name: str) -> int:
        """The entries of this array for each unit: the inputs of a weight, and 1 for a bias."""
        return math.prod(self.shapes[name][1:])

    def _first_columns(self, layer: str) -> dict[str, int]:
        """The column at which each of a layer's arrays starts, when they lie side by side."""
        first_columns = {}
        column = 0
        for name in self.shapes:
            if _layer_of(name) == layer:
                first_columns[name] = column
                column += self._width(name)
        return first_columns


class Names:
    """The parameters that each name selects: ``a.b.weight`` is selected by ``a`` and by ``a.b`` too.

    ``aliases`` maps each further name of a tied parameter to its name among ``parameters``.
    """

    def __init__(self, parameters: Iterable[str], aliases: Mapping[str, str]) -> None:
        names_of = {parameter: [parameter] for parameter in parameters}
        for alias, parameter in aliases.items():
            if parameter in names_of:  # Otherwise it is frozen.
                names_of[parameter].append(alias)

        self._members: dict[str, list[str]] = {}
        for parameter, names in names_of.items():
            for owner in dict.fromkeys(owner for name in names for owner in _prefixes(name)):
                self._members.setdefault(owner, []).append(parameter)

    def selected_by(self, name: str) -> list[str]:
        """Return the parameters of this name, or inside the layer of this name, each once and in order."""
        if name in self._members:
            return self._members[name]
        # A name is often given without the modules around it, and is then not close by spelling.
        close = [known for known in self._members if known.endswith(f".{name}")]
        close += difflib.get_close_matches(name, self._members, n=1)
        if close:
            raise InputError(f"unknown layer or parameter {name!r}; did you mean {close[0]!r}?")
        outermost = ", ".join(repr(known) for known in self._members if "." not in known)
        raise InputError(
            f"unknown layer or parameter {name!r}; choose from {outermost} or what is inside them. "
            "Only trainable parameters count"
        )


def _prefixes(name: str) -> list[str]:
    """Return ``["0", "0.2", "0.2.weight"]`` for ``"0.2.weight"``."""
    return list(itertools.accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}"))


def _layer_of(name: str) -> str:
    """Return ``"0.2"`` for ``"0.2.weight"``."""
    return name.rpartition(".")[0]
