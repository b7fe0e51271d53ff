"""The tangents of sums, in which each entry of an operand goes to one entry of the result."""

import math
from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.primitives import structure
from gnopt.autodiff.primitives.structure import Ranges, Shape, index_of, positions
from gnopt.autodiff.replay.lanes import (
    ABSENT,
    Columns,
    Lanes,
    add_lane,
    padded,
)
from gnopt.autodiff.replay.moves import extracted, reshaped
from gnopt.autodiff.replay.patches import Patch
from gnopt.autodiff.replay.tangents import (
    DENSE_SHARE,
    Tangent,
    as_patches,
    on_dense_stacks,
)
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array

_SHORT_SUM = 8
"""The terms of a sum up to this length become lanes of their own, which can merge with others. Those of a
longer one are stacked."""


def _sent(patches: tuple[Patch, ...], destinations: Array) -> tuple[Patch, ...]:
    """Return the patches with row k moved to ``destinations.flat[k]``."""
    flat = destinations.ravel()
    return tuple(Patch(flat[patch.rows], patch.columns, patch.partials) for patch in patches)


def summed(tape: Tape, tangent: Tangent, axis: int) -> Tangent:
    """Return the tangent of a sum along one axis, which is counted from the end and kept."""
    ndim = len(tangent.shape)
    length = tangent.shape[axis]
    if length == 1:
        return tangent
    shape = _with_length(tangent.shape, axis, 1)
    lanes: Lanes = {}
    for columns, partials in tangent.lanes.items():
        own = padded(partials.shape, ndim + 1)
        if not columns.vary_along(axis):
            if own[axis] == 1:
                total = tape.multiply(partials, tape.constant(float(length)))
            else:
                result_shape = _with_length(partials.shape, axis, 1)
                total = tape.apply(
                    structure.total, [tape.laid_out(partials)], {"axes": (axis,)}, result_shape
                )
            add_lane(tape, lanes, columns, total)
        elif length <= _SHORT_SUM:
            lane = Tangent(tangent.shape, {columns: partials})
            later_axes = tuple((0, count, 1) for count in tangent.shape[ndim + axis + 1 :])
            for k in range(length):
                for term in extracted(tape, lane, ((k, k + 1, 1), *later_axes), shape).lanes.items():
                    add_lane(tape, lanes, *term)
        else:
            array = columns.array(ndim)
            stacked_columns = Columns.of(_into_lanes(array, array.shape, axis))
            if math.prod(own) > 1:
                whole = (columns.width, *_with_length(own[1:], axis, length))
                stacked = (columns.width * length, *_with_length(own[1:], axis, 1))
                function = partial(_into_lanes, shape=whole, axis=axis)
                partials = tape.call(function, (partials,), stacked)
            add_lane(tape, lanes, stacked_columns, partials)
    if not tangent.patches:
        return Tangent(shape, lanes)
    return Tangent(shape, lanes, _sent(tangent.patches, np.broadcast_to(positions(shape), tangent.shape)))


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[axis] = length
    return tuple(lengths)


def _into_lanes(array: Array, shape: Shape, axis: int) -> Array:
    """Broadcast an array to ``shape``, and join one of its axes to the first, which is that of the lanes."""
    moved = np.moveaxis(np.broadcast_to(array, shape), axis, 1)
    return moved.reshape(-1, *_with_length(shape[1:], axis, 1))


def of_total(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    for axis in operation.params["axes"]:
        tangent = summed(tape, tangent, axis)
    return tangent


def of_scatter(tape: Tape, operation: Operation, tangent: Tangent, indices: Node) -> Tangent:
    if indices.value is None or not (tangent.patches or any(columns.shape for columns in tangent.lanes)):
        return on_dense_stacks(tape, operation, tangent, indices)
    destinations = positions(operation.shape)[..., indices.value]
    return Tangent(operation.shape, {}, _sent(as_patches(tangent).patches, destinations))


def assembled(tape: Tape, shape: Shape, pieces: list[tuple[Tangent, Ranges]]) -> Tangent:
    """Lanes of different pieces join if they have the same columns, and otherwise in the order they come."""
    by_columns: dict[Columns, list[int]] = {}
    for number, (piece, _) in enumerate(pieces):
        for columns in piece.lanes:
            by_columns.setdefault(columns, []).append(number)
    groups: list[list[tuple[int, Columns]]] = []
    leftovers: dict[tuple[int, int], list[tuple[int, Columns]]] = {}
    ranks: dict[tuple[int, int], int] = {}
    for columns, numbers in by_columns.items():
        if len(numbers) == len(pieces):
            groups.append([(number, columns) for number in numbers])
            continue
        for number in numbers:
            rank = ranks[number, columns.width] = ranks.get((number, columns.width), -1) + 1
            leftovers.setdefault((columns.width, rank), []).append((number, columns))
    groups += leftovers.values()

    covers = np.zeros(shape, np.int32)
    for _, ranges in pieces:
        covers[index_of(ranges)] += 1
    lane_entries = sum(group[0][1].width for group in groups) * covers.size
    is_wasteful = DENSE_SHARE * lane_entries > sum(piece.entries for piece, _ in pieces)
    if is_wasteful or covers.max() > 1 or any(piece.patches for piece, _ in pieces):
        rows = positions(shape)
        patches: list[Patch] = []
        for piece, ranges in pieces:
            patches += _sent(as_patches(piece).patches, rows[index_of(ranges)])
        return Tangent(shape, {}, tuple(patches))

    tape.require_room(lane_entries)
    lanes: Lanes = {}
    for group in groups:
        columns = group[0][1]
        stack = (columns.width, *shape)
        if columns.shape or len(group) < len(pieces) or not covers.all() or len({c for _, c in group}) > 1:
            array = np.full(stack, ABSENT, np.int32)
            for number, own in group:
                array[index_of(pieces[number][1])] = own.array(len(shape))
            columns = Columns.of(array)
        partials = [pieces[number][0].lanes[own] for number, own in group]
        places = [pieces[number][1] for number, _ in group]
        add_lane(tape, lanes, columns, tape.assemble(partials, places, stack))
    return Tangent(shape, lanes)


def of_assemble(tape: Tape, operation: Operation, *operands: Any) -> Tangent:
    pairs = zip(operands, operation.params["ranges"], strict=True)
    return assembled(tape, operation.shape, [pair for pair in pairs if isinstance(pair[0], Tangent)])


def of_vector(tape: Tape, operation: Operation, *scalars: Any) -> Tangent:
    pieces: list[tuple[Tangent, Ranges]] = []
    for position, scalar in enumerate(scalars):
        if isinstance(scalar, Tangent):
            pieces.append((reshaped(tape, scalar, (*scalar.shape, 1)), ((position, position + 1, 1),)))
    return assembled(tape, operation.shape, pieces)
