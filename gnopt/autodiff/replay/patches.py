"""Patches: the part of a derivative that is a list of entries, as a sparse matrix in coordinate form is.

They suit what lanes do not: entries that depend on very different numbers of parameters, as after a
scatter or beside a dense row. Moving a patch costs nothing at a replay, since only its rows change.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from gnopt.autodiff.primitives.structure import Shape, scatter
from gnopt.autodiff.replay.lanes import ABSENT
from gnopt.autodiff.replay.tape import Node, Tape, is_thin, joint_shape
from gnopt.backend import Array


class Patch(NamedTuple):
    """∂y.flat[rows]/∂x[columns] = partials, for three arrays that broadcast to the shape of the first two.

    If it ``is_sorted`` they are vectors, in row-major order, with no entry twice and none absent.
    """

    rows: Array
    columns: Array
    partials: Node
    is_sorted: bool = False

    @property
    def shape(self) -> Shape:
        return joint_shape(self.rows.shape, self.columns.shape)


def entry_count(patches: Sequence[Patch]) -> int:
    return sum(math.prod(patch.shape) for patch in patches)


def positions_in_matrix(patches: Sequence[Patch], row_step: int, column_step: int) -> Array:
    """Return row·row_step + column·column_step for all entries in turn, or ``ABSENT``."""
    pieces = []
    for patch in patches:
        positions = patch.rows * row_step + patch.columns.astype(np.int64) * column_step
        if patch.columns.min(initial=0) == ABSENT:
            positions = np.where(patch.columns == ABSENT, ABSENT, positions)
        pieces.append(positions.ravel(_order(patch.shape)))
    return np.concatenate(pieces)


def _order(shape: Shape) -> Literal["C", "F"]:
    """Return the order in which a patch's entries take their turns: that in which its partials lie."""
    return "F" if is_thin(shape) else "C"


def summed_into(tape: Tape, patches: Sequence[Patch], places: Array, length: int) -> Node:
    """Return a vector into which all entries in turn are added, at their ``places``, which it overwrites."""
    shapes = [patch.shape for patch in patches]
    places[places == ABSENT] = length
    function = partial(_summed_into, shapes, places, length)
    return tape.call(function, tuple(patch.partials for patch in patches), (length,))


def merged(tape: Tape, patches: Sequence[Patch]) -> Patch:
    """Return the sum of the patches as one that is sorted."""
    if len(patches) == 1 and patches[0].is_sorted:
        return patches[0]
    tape.require_room(entry_count(patches))
    width = 1 + max(int(patch.columns.max(initial=0)) for patch in patches)
    positions = positions_in_matrix(patches, width, 1)
    # Each lane is in order already, and a stable sort merges such runs quickly.
    order = np.argsort(positions, kind="stable")
    ascending = positions[order]
    is_new = ascending != ABSENT
    is_new[1:] &= ascending[1:] != ascending[:-1]
    distinct = ascending[is_new]
    # The two long arrays are used again, since fresh memory costs more than this arithmetic.
    ranks = np.cumsum(is_new, out=ascending)
    ranks -= 1
    places = positions
    places[order] = ranks
    rows = distinct // width
    partials = summed_into(tape, patches, places, len(distinct))
    return Patch(rows, distinct - rows * width, partials, is_sorted=True)


def gathered(tape: Tape, patch: Patch, sources: Array, size: int) -> Patch:
    """Return the patch of ``y.flat[sources]``, from a sorted one of an array y of this size."""
    lengths = np.bincount(patch.rows, minlength=size)
    starts = np.cumsum(lengths) - lengths
    counts = lengths[sources]
    tape.require_room(counts.sum())
    rows = np.repeat(np.arange(len(sources)), counts)
    shifts = starts[sources] - (np.cumsum(counts) - counts)
    picks = np.arange(len(rows)) + shifts[rows]
    return Patch(rows, patch.columns[picks], entries_at(tape, patch.partials, picks), is_sorted=True)


def factor_at_rows(tape: Tape, factor: Node, shape: Shape, rows: Array) -> Node:
    """Return these entries of a factor that is broadcast to ``shape``."""
    size = math.prod(factor.shape)
    if size == 1:
        return tape.reshape(factor, ())
    if size < math.prod(shape):
        rows = np.broadcast_to(np.arange(size).reshape(factor.shape), shape).ravel()[rows]
    return entries_at(tape, factor, rows)


def entries_at(tape: Tape, node: Node, positions: Array) -> Node:
    return tape.call(np.take, (node, tape.constant(positions)), positions.shape)


def _summed_into(shapes: list[Shape], places: Array, length: int, *pieces: Array) -> Array:
    entries = np.empty(len(places), np.result_type(np.float64, *pieces))
    end = 0
    for shape, piece in zip(shapes, pieces, strict=True):
        start = end
        end += math.prod(shape)
        entries[start:end].reshape(shape, order=_order(shape))[...] = piece
    # One more bin takes the absent entries.
    if entries.dtype.kind == "c":
        return scatter(entries, places, length=length + 1)[:length]
    return np.bincount(places, entries, length + 1)[:length].astype(np.float64, copy=False)
