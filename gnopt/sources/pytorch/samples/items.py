"""What one item of a user's data says: which parts are the module's arguments, and which are the targets.

An item is a batch, or one sample of a data set. It is an array alone, a dictionary, or a tuple of inputs and
then targets. The signature of ``forward`` settles what the item's form leaves open.
"""

import difflib
import inspect
import numbers
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import real_array
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch
from gnopt.errors import InputError

_LABELS = ("labels", "label")

_SIMILAR = 0.8
"""Names that ``difflib`` finds this alike, such as token_type_id and token_type_ids, are taken for a slip."""


def is_array(value: Any) -> bool:
    """Return whether this is an array, a tensor or a data frame."""
    return hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0


def first_leaf(value: Any) -> Any:
    """Return what nested lists and tuples begin with."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.bool_)


def _is_record(value: Any) -> bool:
    """Return whether this groups several values. A loader turns tuples into lists."""
    return isinstance(value, tuple) or (isinstance(value, list) and not _is_number(first_leaf(value)))


class Signature:
    """What a module's ``forward`` takes, apart from labels."""

    def __init__(self, module: Any) -> None:
        self.names = []
        self.required = []
        self.places: float = 0
        self.takes_any_name = False
        for name, parameter in _parameters(module).items():
            if parameter.kind == parameter.VAR_KEYWORD:
                self.takes_any_name = True
            elif parameter.kind == parameter.VAR_POSITIONAL:
                self.places = np.inf
            elif name not in _LABELS:
                self.names.append(name)
                self.places += parameter.kind != parameter.KEYWORD_ONLY
                if parameter.default is parameter.empty:
                    self.required.append(name)

    def takes(self, count: int) -> bool:
        """Return whether it can be called with so many arguments by position."""
        return len(self.required) <= count <= self.places


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except ValueError:  # A traced module's ``forward`` is built in.
        return inspect.signature(lambda *args, **kwargs: None).parameters


class ItemReader:
    """Turns items into batches, which may share the user's memory.

    If the items ``are_samples``, each makes a batch of one.
    """

    def __init__(self, signature: Signature, are_samples: bool) -> None:
        self._signature = signature
        self.are_samples = are_samples

    def of_batches(self) -> "ItemReader":
        """Return the reader for the same module whose items are batches."""
        return ItemReader(self._signature, are_samples=False)

    def batch(self, item: Any) -> Batch:
        if isinstance(item, Batch):  # It comes from a saved posterior.
            return item
        inputs, targets = self._split(item)
        arguments = self._by_name(inputs) if isinstance(inputs, Mapping) else self._by_place(inputs)
        if not arguments.arrays:
            raise InputError(f"the data hold no array that forward takes; it takes {self._signature.names}")
        if targets is not None:
            targets = self._array(targets, "y")
        batch = Batch(arguments, targets)
        if any(len(array) != len(batch) for array in batch.arrays):
            shapes = ", ".join(str(array.shape) for array in batch.arrays)
            raise InputError(
                f"a batch's arrays must each have a row for each sample, but have shapes {shapes}"
            )
        return batch

    def _split(self, item: Any) -> tuple[Any, Any]:
        """Return the inputs, as a dictionary or a sequence, and the targets or None."""
        if not _is_record(item):
            item = (item,)
        targets = []
        inputs = list(item)
        if self._ends_with_targets(inputs):
            targets.append(inputs.pop())
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            named = inputs[0]
            targets += [named[name] for name in _LABELS if named.get(name) is not None]
            if len(targets) > 1:
                raise InputError("a batch has its targets twice; give 'labels', 'label' or a last item alone")
            return named, next(iter(targets), None)
        if len(inputs) == 1 and _is_record(inputs[0]) and not _is_number(first_leaf(inputs[0])):
            return tuple(inputs[0]), next(iter(targets), None)
        if not self._signature.takes(len(inputs)):
            raise InputError(
                f"a batch of {len(item)} parts has {len(inputs)} inputs, but forward takes "
                f"({', '.join(self._signature.names)}); a batch is the inputs and then the targets"
            )
        return inputs, next(iter(targets), None)

    def _ends_with_targets(self, parts: list[Any]) -> bool:
        if len(parts) < 2:
            return False
        is_grouped = isinstance(parts[0], Mapping) or _is_record(parts[0])
        return is_grouped or len(parts) != len(self._signature.required)

    def _by_place(self, values: Sequence[Any]) -> Arguments:
        container = None
        if len(values) > 1 and self._signature.places == 1:
            container = tuple
        return self._arguments(dict(enumerate(values)), container)

    def _by_name(self, item: Mapping[Any, Any]) -> Arguments:
        signature = self._signature
        values = {name: value for name, value in item.items() if name not in _LABELS}
        if not all(isinstance(name, str) for name in values):
            raise InputError(f"the keys of a batch must be names, not {list(values)}")
        missing = [name for name in signature.required if name not in values]
        if len(missing) == len(signature.required) == 1:
            # The module takes the dictionary itself. A tokenizer's has methods of its own, such as ``to``.
            container = type(item) if isinstance(item, UserDict) else dict
            return self._arguments({k: v for k, v in values.items() if self._is_usable(v)}, container)
        if missing:
            raise InputError(f"forward needs {missing}, but a batch has only {list(item)}")

        taken = {}
        for name, value in values.items():
            if name in signature.names or (signature.takes_any_name and self._is_usable(value)):
                taken[name] = value
            elif self._is_usable(value):
                _require_no_slip(name, [unfilled for unfilled in signature.names if unfilled not in values])
        return self._arguments(taken, None)

    def _is_usable(self, value: Any) -> bool:
        """Return whether an entry holds numbers, and not a sample's text, name or other notes."""
        leaf = first_leaf(value)
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.dtype.kind in "biuf"
        return _is_number(leaf) or hasattr(leaf, "__array__")

    def _arguments(self, values: dict[Any, Any], container: type | None) -> Arguments:
        arrays = {}
        constants = {}
        for key in sorted(values):
            value = values[key]
            if value is None or isinstance(value, str) or (_is_number(value) and not self.are_samples):
                constants[key] = value
            else:
                arrays[key] = self._array(value, name_of(key, len(values)))
        return Arguments(arrays, constants, container)

    def _array(self, value: Any, name: str) -> Array:
        if self.are_samples:
            return real_array(value, name)[None]
        if isinstance(value, list) and value and hasattr(value[0], "is_cuda"):
            raise InputError(
                f"{name} is a list of tensors, which could be samples or, as a DataLoader makes of lists, "
                "columns; stack them in one tensor with a row for each sample"
            )
        array = real_array(value, name)
        if not array.ndim:
            raise InputError(
                f"{name} is a single number, but a batch has a row for each sample; pass a list of samples "
                "through a DataLoader"
            )
        return array


def name_of(key: int | str, count: int) -> str:
    """Return what a message calls one of ``count`` arguments."""
    if isinstance(key, str):
        return key
    return "X" if count == 1 else f"input {key}"


def _require_no_slip(name: str, unfilled: list[str]) -> None:
    """Leaving out an entry that was meant for an optional argument, such as a mask, would give another K."""
    similar = [other for other in unfilled if name.endswith(f"_{other}") or other.endswith(f"_{name}")]
    similar += difflib.get_close_matches(name, unfilled, cutoff=_SIMILAR)
    if similar:
        raise InputError(
            f"a batch has {name!r}, but forward takes {similar[0]!r}; rename or remove the entry"
        )
