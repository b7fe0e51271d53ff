"""The tangents of moves, in which each entry of the result is one entry of the operand."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.primitives import structure
from gnopt.autodiff.primitives.structure import Ranges, Shape, index_of, positions
from gnopt.autodiff.replay.lanes import (
    ABSENT,
    Columns,
    Lanes,
    add_lane,
    is_same_for_all_entries,
    padded,
    split_shape,
    with_axes,
)
from gnopt.autodiff.replay.patches import Patch, gathered, merged
from gnopt.autodiff.replay.tangents import (
    Tangent,
    on_dense_stacks,
)
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array


def _moved_patches(tape: Tape, tangent: Tangent, move: Callable[[Array], Array]) -> tuple[Patch, ...]:
    if not tangent.patches:
        return ()
    size = math.prod(tangent.shape)
    sources = move(positions(tangent.shape)).ravel()
    return (gathered(tape, merged(tape, tangent.patches), sources, size),)


def broadcast_to(tape: Tape, tangent: Tangent, shape: Shape) -> Tangent:
    if tangent.shape == shape:
        return tangent
    ndim = len(tangent.shape)
    lanes = tangent.lanes.copy()
    for columns, partials in lanes.items():
        if len(partials.shape) > ndim:  # The axis of lanes must stay in front.
            lanes[columns] = with_axes(tape, partials, ndim, padded(partials.shape[1:], len(shape)))
    return Tangent(shape, lanes, _moved_patches(tape, tangent, partial(np.broadcast_to, shape=shape)))


def of_broadcast(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    kept = len(tangent.shape) - operation.params["ndim"]
    aligned = tangent.shape[:kept] + padded(tangent.shape[kept:], len(operation.params["shape"]))
    if kept:
        tangent = reshaped(tape, tangent, aligned)
    return broadcast_to(tape, tangent, operation.shape)


def reshaped(tape: Tape, tangent: Tangent, shape: Shape) -> Tangent:
    old = tangent.shape
    if old == shape:
        return tangent
    keeps_long_axes = [length for length in old if length > 1] == [length for length in shape if length > 1]

    def shapes_for(own: Shape) -> tuple[Shape, Shape]:
        """Return the shape to which an array of a lane is broadcast, and that which it is then given."""
        if math.prod(own) == 1:
            return own, (1,) * len(shape)
        if not keeps_long_axes:
            return old, shape
        lengths = iter([mine for mine, length in zip(own, old, strict=True) if length > 1])
        return own, tuple([next(lengths) if length > 1 else 1 for length in shape])

    lanes: Lanes = {}
    for columns, partials in tangent.lanes.items():
        if columns.shape:
            before, after = shapes_for(padded(columns.shape, len(old)))
            tape.require_room(columns.width * math.prod(before))
            array = np.broadcast_to(columns.array(len(old)), (columns.width, *before))
            columns = Columns.of(array.reshape(columns.width, *after))
        if partials.shape:
            stack, own = split_shape(partials, len(old))
            before, after = shapes_for(own)
            partials = tape.reshape(
                tape.broadcast(tape.reshape(partials, stack + own), stack + before), stack + after
            )
            partials = with_axes(tape, partials, len(shape), after)
        add_lane(tape, lanes, columns, partials)
    return Tangent(shape, lanes, tangent.patches)


def of_permute(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    ndim = len(tangent.shape)
    move = partial(structure.permute.compute, **operation.params)
    lanes: Lanes = {}
    for columns, partials in tangent.lanes.items():
        if not is_same_for_all_entries(partials, ndim):
            stack, own = split_shape(partials, ndim)
            order = operation.params["order"]
            shape = stack + own[: ndim - len(order)] + tuple(own[axis] for axis in order)
            partials = tape.apply(
                structure.permute, [tape.reshape(partials, stack + own)], operation.params, shape
            )
        add_lane(tape, lanes, Columns.of(move(columns.array(ndim))), partials)
    return Tangent(operation.shape, lanes, _moved_patches(tape, tangent, move))


def _cut(ranges: Ranges, shape: Shape) -> tuple[Ranges, Shape]:
    """Return the ranges to take of an array that may be broadcast along some axes, and the shape of that."""
    count = min(len(ranges), len(shape))
    lengths = shape[len(shape) - count :]
    pairs = zip(ranges[len(ranges) - count :], lengths, strict=True)
    own = tuple([part if length > 1 else (0, 1, 1) for part, length in pairs])
    return own, shape[: len(shape) - count] + tuple([len(range(*part)) for part in own])


def extracted(tape: Tape, tangent: Tangent, ranges: Ranges, shape: Shape) -> Tangent:
    lanes: Lanes = {}
    for columns, partials in tangent.lanes.items():
        if columns.shape:
            array = columns.array(len(shape))
            array = array[index_of(_cut(ranges, array.shape)[0])]
            if array.max() == ABSENT:
                continue
            columns = Columns.of(array)
        own_ranges, own_shape = _cut(ranges, partials.shape)
        if math.prod(partials.shape) > 1:
            partials = tape.extract(partials, own_ranges, own_shape)
        add_lane(tape, lanes, columns, partials)
    return Tangent(shape, lanes, _moved_patches(tape, tangent, lambda rows: rows[index_of(ranges)]))


def of_entry(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    index = operation.params["index"]
    if len(tangent.shape) == 1 and not tangent.patches and list(tangent.lanes.values()) == [tape.one]:
        # The usual case, ``p[k]``, in a tenth of the time.
        (columns,) = tangent.lanes
        if columns.width == 1 and columns.shape:
            parameter = columns.array(1)[0, index[0]]
            return Tangent((), {} if parameter == ABSENT else {Columns(1, (), parameter.tobytes()): tape.one})
    ranges = tuple((position, position + 1, 1) for position in index)
    return reshaped(
        tape, extracted(tape, tangent, ranges, operation.shape + (1,) * len(index)), operation.shape
    )


def of_take(tape: Tape, operation: Operation, tangent: Tangent, indices: Node) -> Tangent:
    if indices.value is None:
        return on_dense_stacks(tape, operation, tangent, indices)
    move = partial(np.take, indices=indices.value, axis=-1)
    lanes: Lanes = {}
    for columns, partials in tangent.lanes.items():
        if columns.vary_along(-1):
            tape.require_room(columns.width * math.prod(operation.shape))
            array = move(columns.array(len(tangent.shape)))
            if array.max() == ABSENT:
                continue
            columns = Columns.of(array)
        if partials.shape[-1:] > (1,):
            partials = tape.apply(
                structure.take, [partials, indices], {}, partials.shape[:-1] + indices.shape
            )
        add_lane(tape, lanes, columns, partials)
    return Tangent(operation.shape, lanes, _moved_patches(tape, tangent, move))
