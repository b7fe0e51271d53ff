"""Indexing, views and assignment for traced arrays, with the meaning that they have in NumPy."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gnopt.autodiff.incidents import note_escape, note_suspicion
from gnopt.autodiff.interface import indexing
from gnopt.autodiff.interface.calls import call_function
from gnopt.autodiff.interface.memory import Memory
from gnopt.autodiff.interface.registry import FUNCTIONS
from gnopt.autodiff.interface.shapes import broadcast_to, operand
from gnopt.autodiff.primitives.structure import cast, name_of, real, shape_of
from gnopt.autodiff.tracer import Operand, Recording, Tracer, concrete, is_complex
from gnopt.backend import Array, Indices

VIEW_FUNCTIONS = {np.reshape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d}
VIEW_FUNCTIONS |= {np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.flip, np.broadcast_to}
VIEW_FUNCTIONS |= {np.diag, np.diagonal, np.split, np.array_split, np.flipud, np.fliplr}
"""The functions whose result may share its entries with the argument."""

_NEVER_READ = -1
"""The version of a view whose entries have not been needed yet."""


class MutableTracer(Tracer):
    """A tracer that can be written to, and whose views see those writes.

    It gets a ``Memory`` once it is viewed or written to. ``_skeleton`` then says which entries of that memory
    it shows, and ``_version`` when it last read them. Without axes or a memory it is an immutable scalar.

    After a write, indexing goes straight to the memory, and a new view is read only when it is used. So
    ``y[i] = f(y[i - 1])`` never puts the whole of y together.
    """

    _memory: Memory | None = None
    _skeleton: Array
    _version = 0
    _index: tuple[Any, ...] | None = None
    """What gives this view from the whole array, if that is known."""
    _known_positions: Indices | None = None

    def place(self) -> tuple[Recording, int]:
        memory = self._memory
        if memory is not None and memory.version != self._version:
            self._place = memory.read(self._skeleton, self._index).place()
            self._version = memory.version
        return self._place

    @property
    def _is_scalar(self) -> bool:
        return not self.shape and self._memory is None

    @property
    def _is_outdated(self) -> bool:
        return self._memory is not None and self._memory.version != self._version

    @property
    def _positions(self) -> Indices:
        """The row-major position of each entry within the memory."""
        if self._known_positions is None:
            self._known_positions = self._own_memory().positions_of(self._skeleton)
        return self._known_positions

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    # Reading and assigning entries

    def __getitem__(self, index: Any) -> Any:
        entry = indexing.of_one_entry(index, self._shape)
        if entry is not None and self._is_outdated:
            return self._own_memory().pieces.entry(self._positions.item(entry))
        if entry is not None:
            return indexing.read_entry(self, entry)

        index = indexing.plain_index(index)
        if self._is_outdated:
            selected = self._from_memory(index)
            if selected is not None:
                return selected
        selected = indexing.read(self, index)
        if not indexing.is_basic(index):
            return selected
        if not selected.shape and ... not in index:  # One entry is a scalar.
            return selected
        return self._as_view(selected, lambda skeleton: skeleton[index])

    def _from_memory(self, index: tuple[Any, ...]) -> Any:
        """Return ``self[index]`` without reading the other entries, or None if that would gain nothing."""
        memory = self._own_memory()
        selection = self._skeleton[index]
        if memory.is_shared_with(selection):
            view = self._unread_view(selection)
            if self._skeleton is memory.skeleton:
                view._index = index
            return view
        if not selection.size or memory.is_large(selection):
            return None
        return memory.pieces.gathered(np.asarray(self._positions[index]))

    def __len__(self) -> int:
        if not self._shape:
            return len(concrete(self))  # This raises NumPy's own error.
        return self._shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._is_scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        memory = self._own_memory()
        if not self._skeleton.flags.writeable:
            raise ValueError("assignment destination is read-only")
        places = self._positions[indexing.plain_index(index)]
        value = operand(value)
        extra_axes = len(shape_of(value)) - places.ndim
        if extra_axes > 0:
            value = np.squeeze(value, tuple(range(extra_axes)))
        if shape_of(value) != places.shape:
            value = broadcast_to(value, places.shape)
        if not isinstance(value, Tracer) or value.dtype != self.dtype:
            value = converted(value, self.dtype)
        memory.write(places, value)

    # Sharing memory

    def _as_copy(self, copied: Any, order: str) -> Operand:
        """Return a copy as a scalar if this is one, and otherwise as an array with this layout."""
        if not self._is_scalar:
            copied._own_memory(order)
        return copied

    def _own_memory(self, order: str = "K") -> Memory:
        """Return the memory, which is made at the first call."""
        if self._memory is None:
            self._memory = Memory(self.pinned(), order)
            self._skeleton = self._memory.skeleton
        return self._memory

    def _as_view(self, result: Any, select: Callable[[Any], Any]) -> Any:
        """Tie a result, or each of a list, to this array if ``select`` gives a view of its skeleton."""
        if self._is_scalar:  # A scalar must stay one, and nothing is a view of it.
            memory = self.pinned()._own_memory()
            selection = select(np.bool_())
        else:
            memory = self._own_memory()
            selection = select(self._skeleton)
        if isinstance(result, list):
            return [_tied(piece, memory, part) for piece, part in zip(result, selection, strict=True)]
        return _tied(result, memory, selection)

    def _unread_view(self, selection: Array) -> "MutableTracer":
        """Return the view that shows this view of the skeleton. Nothing is recorded until it is used."""
        view: MutableTracer = Tracer.array_type(*self._place)
        view._shape = selection.shape
        view._dtype = self._dtype
        view._memory = self._memory
        view._skeleton = selection
        view._version = _NEVER_READ
        return view

    def _view_without_operation(self, select: Callable[[Any], Any]) -> "MutableTracer | None":
        """Return the view that ``select`` gives, if it shows the same as this one or can be read later."""
        memory = self._own_memory()
        selection = select(self._skeleton)
        if not memory.is_shared_with(selection):
            return None
        if self._is_outdated:
            return self._unread_view(selection)
        if selection.shape == self.shape and selection.strides == self._skeleton.strides:
            return _tied(self, memory, selection)
        return None

    def _view_if_possible(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of a function that gives a view of its array whenever it can."""

        def select(skeleton: Array) -> Any:
            def plain(value: Any) -> Any:
                return skeleton if value is self else concrete(value)

            return function(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})

        result = None
        settings = [*args[1:], *kwargs.values()]
        if args and args[0] is self and not self._is_scalar and all(map(_is_plain_setting, settings)):
            result = self._view_without_operation(select)
        if result is None:
            result = self._as_view(call_function(function, args, kwargs), select)
        memory = self._memory
        if function in (np.reshape, np.ravel) and memory is not None and memory.skeleton.squeeze().ndim > 1:
            # The skeleton has the layout of the tracer's own values, which is not always NumPy's.
            memory.hazard = result._own_memory().hazard = _note_unknown_layout
        return result

    def _real_or_imaginary_part(self, function: Any) -> Operand:
        """Return the real or the imaginary part. NumPy's are views, into every other number."""
        if function is np.real and not is_complex(self):
            return self
        if self.dtype.kind == "f":  # Its imaginary part is a constant, from which no cotangent comes back.
            function = np.zeros_like
        part: MutableTracer = FUNCTIONS[function](self)
        if not self._is_scalar:
            self._own_memory().hazard = part._own_memory().hazard = _note_shared_part
        return part


def _tied(result: MutableTracer, memory: Memory, selection: Any) -> MutableTracer:
    """Return the result as what ``selection`` is of the memory's skeleton: a view, a copy or a scalar."""
    tied: MutableTracer = result.pinned()
    if memory.is_shared_with(selection):
        tied._memory = memory
        tied._skeleton = selection
        tied._version = memory.version
    elif isinstance(selection, np.ndarray) and not selection.shape:
        tied._own_memory()
    return tied


def _is_plain_setting(setting: Any) -> bool:
    """Return whether this is a shape, axes or the usual order, which no rule would refuse or guard."""
    if type(setting) is tuple:
        return all(type(part) is int for part in setting)
    return type(setting) is int or (type(setting) is str and setting == "C")


def converted(value: Operand, dtype: np.dtype[Any]) -> Array:
    """Return the value in another dtype. Like NumPy, a real one drops the imaginary part."""
    if is_complex(value) and dtype.kind == "f":
        value = real(value)
    return cast(value, dtype=name_of(dtype))


def _note_unknown_layout() -> None:
    note_suspicion("writes to an array whose layout decides whether reshaping copies it")


def _note_shared_part() -> None:
    note_escape("writes to a complex array whose real or imaginary part it has taken")
