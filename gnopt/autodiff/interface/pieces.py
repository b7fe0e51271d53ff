"""An array that has been written to, as the values that were written and a table of where they went."""

from typing import Any

import numpy as np

from gnopt.autodiff.interface import indexing
from gnopt.autodiff.interface.shapes import concatenate, reshape
from gnopt.autodiff.primitives import structure
from gnopt.autodiff.primitives.structure import positions
from gnopt.autodiff.tracer import Tracer
from gnopt.backend import Array, Indices

_FEW_PIECES = 32
"""What is gathered from more pieces than this becomes a piece itself. A loop that reads all that it has
written so far then joins a few pieces in each step, and not all of them."""

_SHORT_PIECE = 32
"""A piece of up to this many entries is gathered whole, which is quicker than an operation that cuts it."""


class Pieces:
    """For each row-major position of an array: the piece that holds its entry, and the position in that.

    The first piece is the array as it began.
    """

    def __init__(self, contents: Tracer) -> None:
        self._pieces: list[Any] = [contents]
        self._flattened: dict[int, Any] = {}
        self._offset_at = positions(contents.shape).ravel()
        self._piece_at = np.zeros_like(self._offset_at)

    def add(self, places: Indices, piece: Tracer) -> None:
        """Note that these positions now hold the piece, which has their shape and will not change."""
        if places.ndim:
            # Only for a vector does NumPy promise that the last of repeated positions wins.
            places = places.ravel()
            self._offset_at[places] = np.arange(len(places))
        else:
            self._offset_at[places] = 0
        self._piece_at[places] = len(self._pieces)
        self._pieces.append(piece)

    def entry(self, place: int) -> Any:
        """Return a new tracer of the entry at one position."""
        number = self._piece_at.item(place)
        piece = self._pieces[number]
        if not piece.shape:
            return piece.pinned()
        return indexing.read_entry(self._flat(number), (self._offset_at.item(place),))

    def gathered(self, places: Indices) -> Any:
        """Return a new tracer of the entries at these positions, of which there is at least one."""
        if not places.ndim:
            return self.entry(int(places))
        flat_places = places.ravel()
        numbers = self._piece_at[flat_places]
        offsets = self._offset_at[flat_places]
        if not np.count_nonzero(numbers != numbers[0]):
            return _in_shape(_taken(self._flat(numbers.item(0)), offsets), places.shape)

        distinct = np.unique(numbers)
        joined = self._joined(distinct, numbers, offsets)
        if len(distinct) > _FEW_PIECES or len(flat_places) == len(self._piece_at):
            self.add(flat_places, joined)
        return _in_shape(joined, places.shape)

    def _joined(self, distinct: Indices, numbers: Indices, offsets: Indices) -> Any:
        """Return the vector whose k-th entry is that at ``offsets[k]`` in the piece ``numbers[k]``."""
        order = np.argsort(numbers, kind="stable")
        ends = np.searchsorted(numbers[order], distinct, side="right").tolist()
        # The pieces are laid end to end in a pool, with the scalars last, since one operation joins those.
        parts = []
        scalars: list[Tracer] = []
        starts = []
        is_scalar = []
        length = 0
        for number, first, end in zip(distinct.tolist(), [0, *ends], ends, strict=False):
            piece = self._pieces[number]
            is_scalar.append(not piece.shape)
            if not piece.shape:
                starts.append(len(scalars))
                scalars.append(piece)
                continue
            part = self._flat(number)
            if len(part) > _SHORT_PIECE:
                wanted = order[first:end]
                part = _taken(part, offsets[wanted])
                offsets[wanted] = np.arange(len(wanted))
            starts.append(length)
            parts.append(part)
            length += len(part)
        if scalars:
            parts.append(structure.vector(*scalars))
        pool = parts[0] if len(parts) == 1 else concatenate(parts)
        pool_starts = np.array(starts) + length * np.array(is_scalar)
        return _taken(pool, pool_starts[np.searchsorted(distinct, numbers)] + offsets)

    def _flat(self, number: int) -> Any:
        """Return a piece as a vector. A large one is flattened once, however often it is read."""
        piece = self._pieces[number]
        if len(piece.shape) == 1:
            return piece
        if number not in self._flattened:
            self._flattened[number] = reshape(piece, -1)
        return self._flattened[number]


def _taken(vector: Array, offsets: Indices) -> Any:
    """Return ``vector[offsets]``, such that its transpose costs only the span of the offsets."""
    first = offsets.item(0)
    last = offsets.item(-1)
    step = offsets.item(1) - first if len(offsets) > 1 else 1
    if step and not np.count_nonzero(offsets[1:] - offsets[:-1] != step):
        if step == 1 and len(offsets) == len(vector):
            return vector
        return structure.extract(vector, ranges=((first, last + (1 if step > 0 else -1), step),))
    lowest = int(offsets.min())
    end = int(offsets.max()) + 1
    if end - lowest < len(vector):
        vector = structure.extract(vector, ranges=((lowest, end, 1),))
    return structure.take(vector, offsets - lowest)


def _in_shape(vector: Any, shape: tuple[int, ...]) -> Any:
    if vector.shape == shape:
        return vector.pinned()
    return structure.reshape(vector, ndim=1, shape=shape)
