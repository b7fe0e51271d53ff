"""Compact arrays whose last axis runs over the samples of several panels, and from which rows are taken."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gnopt.backend import Array, Indices, namespace


class Span(NamedTuple):
    """Some consecutive ``panels`` of a run, and their ``samples``."""

    panels: slice
    samples: slice


class Stored(Protocol):
    def take(self, rows: Indices | slice, span: Span) -> Array:
        """Return some rows on some samples: a copy for indices, and maybe a view for a slice."""


class Joined:
    """The panels' arrays as one."""

    def __init__(self, pieces: Sequence[Array]) -> None:
        self._values = pieces[0] if len(pieces) == 1 else namespace(*pieces).concatenate(pieces, axis=-1)

    def take(self, rows: Indices | slice, span: Span) -> Array:
        return self._values[..., span.samples][rows]


class Bits:
    """The panels' boolean arrays as one, with eight samples to a byte. For the host."""

    def __init__(self, pieces: Sequence[Array]) -> None:
        self._bytes = np.packbits(np.concatenate(pieces, axis=-1), axis=-1)

    def take(self, rows: Indices | slice, span: Span) -> Array:
        first_byte, first_bit = divmod(span.samples.start, 8)
        count = span.samples.stop - 8 * first_byte
        covering = self._bytes[..., first_byte : first_byte + (count + 7) // 8][rows]
        return np.unpackbits(covering, axis=-1, count=count)[..., first_bit:].view(bool)


class Apart:
    """The panels' arrays as they are: views of the samples themselves, or ``WithoutZeros``."""

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = pieces

    def take(self, rows: Indices | slice, span: Span) -> Array:
        taken = [piece[rows] for piece in self._pieces[span.panels]]
        return namespace(*taken).concatenate(taken, axis=-1)


class WithoutZeros:
    """A matrix on the host, as a bit for each entry and the entries that are not zero, row by row."""

    def __init__(self, matrix: Array) -> None:
        matrix = np.ascontiguousarray(matrix)
        is_set = matrix != 0
        self._width = matrix.shape[1]
        self._bytes = np.packbits(is_set, axis=1)
        self._values = matrix.take(np.flatnonzero(is_set))
        self._starts = np.concatenate([[0], np.count_nonzero(is_set, axis=1).cumsum()])
        self.nbytes = self._bytes.nbytes + self._values.nbytes + self._starts.nbytes

    def __getitem__(self, rows: Indices) -> Array:
        is_set = np.unpackbits(self._bytes[rows], axis=1, count=self._width).view(bool)
        matrix = np.zeros(is_set.shape, self._values.dtype)
        matrix[is_set] = np.concatenate([self._values[self._starts[i] : self._starts[i + 1]] for i in rows])
        return matrix


def stored_bytes(piece: Array | WithoutZeros) -> int:
    """Return the bytes that one panel's array will take."""
    if is_for_bits(piece):
        return int(piece.nbytes) // 8
    return int(piece.nbytes)


def is_for_bits(piece: Array | WithoutZeros) -> bool:
    return isinstance(piece, np.ndarray) and piece.dtype == bool
