"""Columns of a sparse Jacobian in groups that share no row, so that one direction gives a whole group.

This follows Curtis, Powell and Reid, "On the estimation of sparse Jacobian matrices", 1974.
"""

from collections.abc import Callable

import numpy as np

from gnopt.backend import Array, Sparse
from gnopt.kernels.compiling import kernel

_COLOURS_AT_ONCE = 63
"""The colours that a row has met are kept as the bits of one signed integer."""


class Colouring:
    """``colours`` has the group of each column of a CSR ``pattern``, or −1 for a column with no entries."""

    def __init__(self, pattern: Sparse) -> None:
        self.pattern = pattern
        by_column = pattern.tocsc()
        self.colours = _greedy_colours(by_column)
        self.count = int(self.colours.max()) + 1
        self._rows = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr))
        colour_of_entry = self.colours[pattern.indices]
        ends = np.cumsum(np.bincount(colour_of_entry, minlength=self.count))
        self._entries_by_colour = np.split(np.argsort(colour_of_entry, kind="stable"), ends)[:-1]

    def entries(self, group_entries: Callable[[Array, Array, Array], Array]) -> Array:
        """Return all entries in the pattern's order. ``group_entries(is_member, rows, columns)`` gives those
        of one group, whose columns ``is_member`` marks."""
        entries = np.empty(self.pattern.nnz)
        for colour, places in enumerate(self._entries_by_colour):
            is_member = self.colours == colour
            entries[places] = group_entries(is_member, self._rows[places], self.pattern.indices[places])
        return entries


def _greedy_colours(by_column: Sparse) -> Array:
    """Give each column in turn the first colour that none of its rows has met."""
    starts = by_column.indptr.astype(np.int64)
    rows = by_column.indices.astype(np.int64)
    colours = np.full(by_column.shape[1], -1)
    waiting = np.flatnonzero(np.diff(starts))
    first_colour = 0
    while len(waiting):
        _colour_some(starts, rows, waiting, first_colour, np.zeros(by_column.shape[0], np.int64), colours)
        waiting = waiting[colours[waiting] < 0]
        first_colour += _COLOURS_AT_ONCE
    return colours


@kernel(_nrt=False)
def _colour_some(starts: Array, rows: Array, waiting: Array, first: int, met: Array, colours: Array) -> None:
    """Colour the waiting columns for which one of the colours from ``first`` on is free."""
    for column in waiting:
        taken = 0
        for k in range(starts[column], starts[column + 1]):
            taken |= met[rows[k]]
        bit = 0
        while bit < _COLOURS_AT_ONCE and (taken >> bit) & 1:
            bit += 1
        if bit < _COLOURS_AT_ONCE:
            colours[column] = first + bit
            for k in range(starts[column], starts[column + 1]):
                met[rows[k]] |= 1 << bit
