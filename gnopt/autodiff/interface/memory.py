"""The entries that a traced array shares with its views.

Whether a result is a view, and of which entries, is left to NumPy: each operation is repeated on a
*skeleton*, an uninitialised array of bytes with the same shape and layout. A view of the skeleton that shares
its bytes is a view, its offset and strides say of what, and its flags say whether it may be written to.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.autodiff.interface import indexing
from gnopt.autodiff.interface.pieces import Pieces
from gnopt.autodiff.primitives.structure import positions
from gnopt.autodiff.tracer import Tracer, concrete
from gnopt.backend import Array, Indices

_LARGE_SHARE = 1 / 4
"""A view with this share of the entries is cut from the whole array, which costs a fixed multiple of its
own size. Other views can then be cut from that too, as those of a stencil are."""


class Memory:
    """The contents of one array, which change as it or its views are written to.

    A slot of a recording never changes. So a write only adds to the ``Pieces`` and raises ``version``, and
    a read puts together what it needs. Neither costs more than the entries that it touches.

    ``hazard`` is set once the tracer cannot be sure who else would see a write, and notes that doubt.
    """

    def __init__(self, contents: Tracer, order: str = "K") -> None:
        values = concrete(contents)
        if isinstance(values, np.ndarray):
            self.skeleton = np.empty_like(values, dtype=bool, order=order)  # type: ignore[call-overload]
        else:
            self.skeleton = np.empty(contents.shape, bool)
        self.version = 0
        self.hazard: Callable[[], None] | None = None
        self._whole = contents
        self._version_of_whole = 0

    @cached_property
    def pieces(self) -> Pieces:
        """Where each entry was last written. Most arrays are only read, and never need this."""
        return Pieces(self._whole)

    def is_shared_with(self, selection: object) -> bool:
        """Return whether the result of an operation on the skeleton is a view of it."""
        return isinstance(selection, np.ndarray) and np.may_share_memory(selection, self.skeleton)

    def positions_of(self, view: Array) -> Indices:
        """Return the row-major position, within the whole array, of each entry of a view of the skeleton."""
        table = self._position_at_each_address
        offset = _address(view) - _address(self.skeleton)
        strides = [stride * table.itemsize for stride in view.strides]
        return np.ndarray(view.shape, table.dtype, table.data, offset * table.itemsize, strides)

    def write(self, places: Indices, values: Array) -> None:
        """Put values at these row-major positions, of the same shape. Of repeated ones, the last wins."""
        if self.hazard is not None:
            self.hazard()
        if not isinstance(values, Tracer):
            values = self._whole.constant_beside(values)
        self.pieces.add(places, values.pinned())
        self.version += 1

    def read(self, view: Array, index: tuple[Any, ...] | None = None) -> Any:
        """Return what the skeleton, or a view of it, holds now. That is ``skeleton[index]``, if given."""
        if view is self.skeleton:
            return self._read_whole()
        if index is not None and self.is_large(view):
            return indexing.read(self._read_whole(), index)
        return self.pieces.gathered(self.positions_of(view))

    def is_large(self, selection: Array) -> bool:
        return bool(selection.size >= _LARGE_SHARE * self.skeleton.size)

    def _read_whole(self) -> Tracer:
        if self._version_of_whole != self.version and self.skeleton.size:
            self._whole = self.pieces.gathered(positions(self.skeleton.shape))
            self._version_of_whole = self.version
        return self._whole

    @cached_property
    def _position_at_each_address(self) -> Indices:
        table = np.empty_like(self.skeleton, dtype=np.intp)
        table[...] = positions(table.shape)
        return table.ravel(order="K")


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]
