"""What each linear primitive does to a tangent. Every derivative rule comes down to these.

A map takes the tape, the operation, and its operands, each a ``Tangent`` or the ``Node`` of a factor.
Primitives count their axes from the end, so they apply to a stack of lanes as they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.primitives import elementwise, products, structure
from gnopt.autodiff.primitives.fourier import fourier
from gnopt.autodiff.primitives.structure import Ranges, Shape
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
    DENSE_SHARE,
    Tangent,
    added,
    as_patches,
    combined,
    dense_stack,
    densified,
    parameters_of,
)
from gnopt.autodiff.replay.tape import Node, Tape, joint_shape, slices
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array

_SHORT_SUM = 8
"""The terms of a sum up to this length become lanes of their own, which can merge with others. Those of a
longer one are stacked."""

_SMALL_MATRIX = 64
"""A map of each row, or each matrix, of a stack is formed as a matrix up to this order. That keeps the
stack's members apart, at the cost of as many lanes."""


def on_dense_stacks(tape: Tape, operation: Operation, *operands: Any) -> Tangent:
    """Apply any linear primitive, with every entry of its result taken to depend on every parameter."""
    assert operation.primitive is not None
    parameters = parameters_of(*[operand for operand in operands if isinstance(operand, Tangent)])
    nodes = [dense_stack(tape, a, parameters) if isinstance(a, Tangent) else a for a in operands]
    stack = tape.apply(operation.primitive, nodes, operation.params, (len(parameters), *operation.shape))
    return Tangent(operation.shape, {Columns.of(parameters): stack})


# Entry by entry


def _add(tape: Tape, _: Operation, a: Tangent, b: Tangent) -> Tangent:
    return added(tape, a, b)


def _scale(tape: Tape, operation: Operation, a: Any, b: Any) -> Tangent:
    if isinstance(b, Tangent):
        a, b = b, a
    return combined(tape, broadcast_to(tape, a, operation.shape), b, tape.multiply)


def _select(tape: Tape, operation: Operation, condition: Node, a: Any, b: Any) -> Tangent:
    """A branch that is dropped has partials of zero, even if they were not finite."""

    def where_true(partials: Node, mask: Node) -> Node:
        return tape.entrywise(np.where, (mask, partials, tape.zero))

    def where_false(partials: Node, mask: Node) -> Node:
        return tape.entrywise(np.where, (mask, tape.zero, partials))

    result = Tangent(operation.shape, {})
    for branch, keep in ((a, where_true), (b, where_false)):
        if isinstance(branch, Tangent):
            result = added(tape, result, combined(tape, branch, condition, keep))
    return result


def _part(function: Callable[..., Array], tape: Tape, _: Operation, tangent: Tangent) -> Tangent:
    """Take the real or the imaginary part, or the conjugate. The parameters are real."""
    return combined(tape, tangent, tape.one, lambda partials, _: tape.entrywise(function, (partials,)))


# Moves, in which each entry of the result is one entry of the operand


def _moved_patches(tape: Tape, tangent: Tangent, move: Callable[[Array], Array]) -> tuple[Patch, ...]:
    if not tangent.patches:
        return ()
    size = math.prod(tangent.shape)
    sources = move(np.arange(size).reshape(tangent.shape)).ravel()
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


def _broadcast(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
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


def _permute(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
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
            array = array[slices(_cut(ranges, array.shape)[0])]
            if array.max() == ABSENT:
                continue
            columns = Columns.of(array)
        own_ranges, own_shape = _cut(ranges, partials.shape)
        if math.prod(partials.shape) > 1:
            partials = tape.extract(partials, own_ranges, own_shape)
        add_lane(tape, lanes, columns, partials)
    return Tangent(shape, lanes, _moved_patches(tape, tangent, lambda rows: rows[slices(ranges)]))


def _entry(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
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


def _take(tape: Tape, operation: Operation, tangent: Tangent, indices: Node) -> Tangent:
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


# Sums, in which each entry of the operand goes to one entry of the result


def _sent(patches: tuple[Patch, ...], destinations: Array) -> tuple[Patch, ...]:
    """Return the patches with row k moved to ``destinations.flat[k]``."""
    flat = destinations.ravel()
    return tuple(Patch(flat[patch.rows], patch.columns, patch.partials) for patch in patches)


def _rows(shape: Shape) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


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
    return Tangent(shape, lanes, _sent(tangent.patches, np.broadcast_to(_rows(shape), tangent.shape)))


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[axis] = length
    return tuple(lengths)


def _into_lanes(array: Array, shape: Shape, axis: int) -> Array:
    """Broadcast an array to ``shape``, and join one of its axes to the first, which is that of the lanes."""
    moved = np.moveaxis(np.broadcast_to(array, shape), axis, 1)
    return moved.reshape(-1, *_with_length(shape[1:], axis, 1))


def _total(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    for axis in operation.params["axes"]:
        tangent = summed(tape, tangent, axis)
    return tangent


def _scatter(tape: Tape, operation: Operation, tangent: Tangent, indices: Node) -> Tangent:
    if indices.value is None or not (tangent.patches or any(columns.shape for columns in tangent.lanes)):
        return on_dense_stacks(tape, operation, tangent, indices)
    destinations = _rows(operation.shape)[..., indices.value]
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
        covers[slices(ranges)] += 1
    lane_entries = sum(group[0][1].width for group in groups) * covers.size
    is_wasteful = DENSE_SHARE * lane_entries > sum(piece.entries for piece, _ in pieces)
    if is_wasteful or covers.max() > 1 or any(piece.patches for piece, _ in pieces):
        rows = _rows(shape)
        patches: list[Patch] = []
        for piece, ranges in pieces:
            patches += _sent(as_patches(piece).patches, rows[slices(ranges)])
        return Tangent(shape, {}, tuple(patches))

    tape.require_room(lane_entries)
    lanes: Lanes = {}
    for group in groups:
        columns = group[0][1]
        stack = (columns.width, *shape)
        if columns.shape or len(group) < len(pieces) or not covers.all() or len({c for _, c in group}) > 1:
            array = np.full(stack, ABSENT, np.int32)
            for number, own in group:
                array[slices(pieces[number][1])] = own.array(len(shape))
            columns = Columns.of(array)
        partials = [pieces[number][0].lanes[own] for number, own in group]
        places = [pieces[number][1] for number, _ in group]
        add_lane(tape, lanes, columns, tape.assemble(partials, places, stack))
    return Tangent(shape, lanes)


def _assemble(tape: Tape, operation: Operation, *operands: Any) -> Tangent:
    pairs = zip(operands, operation.params["ranges"], strict=True)
    return assembled(tape, operation.shape, [pair for pair in pairs if isinstance(pair[0], Tangent)])


def _vector(tape: Tape, operation: Operation, *scalars: Any) -> Tangent:
    pieces: list[tuple[Tangent, Ranges]] = []
    for position, scalar in enumerate(scalars):
        if isinstance(scalar, Tangent):
            pieces.append((reshaped(tape, scalar, (*scalar.shape, 1)), ((position, position + 1, 1),)))
    return assembled(tape, operation.shape, pieces)


def _along_axis(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
    """Apply a primitive that mixes the entries along one axis, and keeps those along the others apart."""
    assert operation.primitive is not None
    axis = operation.params.get("axis", -1)
    length = tangent.shape[axis]
    if tangent.patches or any(columns.vary_along(axis) for columns in tangent.lanes):
        if length > _SMALL_MATRIX or length == math.prod(tangent.shape):
            return on_dense_stacks(tape, operation, tangent)
        # Along a short axis it is the product with its matrix, whose columns are the images of unit vectors.
        units = np.eye(length).reshape(length, length, *(1,) * (-axis - 1))
        matrix = operation.primitive(units, **operation.params).reshape(length, length).T
        before = math.prod(tangent.shape[:axis])
        stack = reshaped(tape, tangent, (before, length, math.prod(tangent.shape) // before // length))
        return reshaped(tape, matrix_product(tape, tape.constant(matrix), stack), tangent.shape)
    lanes = {}
    for columns, partials in tangent.lanes.items():
        whole = tape.broadcast(partials, (columns.width, *tangent.shape))
        lanes[columns] = tape.apply(
            operation.primitive, [whole], operation.params, (columns.width, *operation.shape)
        )
    return Tangent(operation.shape, lanes)


# Products of matrices


def matrix_product(tape: Tape, a: Any, b: Any) -> Tangent:
    """Return a @ b, where one is a tangent and the other a factor."""
    is_left = isinstance(a, Tangent)
    tangent: Tangent = a if is_left else b
    factor: Node = b if is_left else a
    inner = a.shape[-1]
    inner_axis = -1 if is_left else -2
    stack = joint_shape(a.shape[:-2], b.shape[:-2])
    shape = (*stack, a.shape[-2], b.shape[-1])
    tangent = broadcast_to(tape, tangent, stack + tangent.shape[-2:])

    # A lane whose columns vary along the sum becomes ``inner`` lanes, which may be more than the parameters.
    varying = Tangent(tangent.shape, {c: p for c, p in tangent.lanes.items() if c.vary_along(inner_axis)})
    if varying.lanes and len(parameters_of(varying)) < varying.width * inner:
        tangent = densified(tape, tangent)
    lanes: Lanes = {}
    others: Lanes = {}
    for columns, partials in tangent.lanes.items():
        if columns.vary_along(inner_axis):
            others[columns] = partials
            continue
        lane_axis, _ = split_shape(partials, len(shape))
        whole = tape.broadcast(partials, joint_shape(partials.shape, lane_axis + tangent.shape))
        operands = (whole, factor) if is_left else (factor, whole)
        lanes[columns] = tape.call(np.matmul, operands, whole.shape[: -len(shape)] + shape)
    result = Tangent(shape, lanes)
    if not others and not tangent.patches:
        return result

    # The rest is a sum of products, of shape (*stack, rows, inner, columns).
    rest = Tangent(tangent.shape, others, tangent.patches)
    if is_left:
        rest = reshaped(tape, rest, (*rest.shape, 1))
        factor = tape.reshape(factor, (*factor.shape[:-2], 1, *factor.shape[-2:]))
    else:
        rest = reshaped(tape, rest, (*stack, 1, *rest.shape[-2:]))
        factor = tape.reshape(factor, (*factor.shape, 1))
    rest = broadcast_to(tape, rest, (*shape[:-1], inner, shape[-1]))
    sums = summed(tape, combined(tape, rest, factor, tape.multiply), -2)
    return added(tape, result, reshaped(tape, sums, shape))


def _solve(tape: Tape, operation: Operation, matrices: Node, tangent: Tangent) -> Tangent:
    if matrices.shape[-1] > _SMALL_MATRIX or math.prod(tangent.shape) == matrices.shape[-1]:
        return on_dense_stacks(tape, operation, matrices, tangent)
    return matrix_product(tape, tape.call(np.linalg.inv, (matrices,), matrices.shape), tangent)


LINEAR_MAPS: dict[Primitive, Callable[..., Tangent]] = {
    elementwise.add: _add,
    elementwise.scale: _scale,
    elementwise.multiply: _scale,
    elementwise.select: _select,
    elementwise.imag: partial(_part, np.imag),
    elementwise.conjugate: partial(_part, np.conjugate),
    structure.real: partial(_part, np.real),
    # Partial derivatives keep their own precision.
    structure.cast: lambda tape, operation, tangent: tangent,
    structure.broadcast: _broadcast,
    structure.reshape: lambda tape, operation, tangent: reshaped(tape, tangent, operation.shape),
    structure.permute: _permute,
    structure.extract: lambda tape, op, tangent: extracted(tape, tangent, op.params["ranges"], op.shape),
    structure.entry: _entry,
    structure.take: _take,
    structure.total: _total,
    structure.scatter: _scatter,
    structure.assemble: _assemble,
    structure.vector: _vector,
    structure.cumsum: _along_axis,
    fourier: _along_axis,
    products.matmul: lambda tape, operation, a, b: matrix_product(tape, a, b),
    products.solve: _solve,
}
