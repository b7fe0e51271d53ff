"""The tangents of products and solves with matrices, and of linear maps along one axis."""

import math
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.replay.lanes import (
    Lanes,
    split_shape,
)
from gnopt.autodiff.replay.moves import broadcast_to, reshaped
from gnopt.autodiff.replay.sums import summed
from gnopt.autodiff.replay.tangents import (
    Tangent,
    added,
    combined,
    densified,
    on_dense_stacks,
    parameters_of,
)
from gnopt.autodiff.replay.tape import Node, Tape, joint_shape

_SMALL_MATRIX = 64
"""A map of each row, or each matrix, of a stack is formed as a matrix up to this order. That keeps the
stack's members apart, at the cost of as many lanes."""


def along_axis(tape: Tape, operation: Operation, tangent: Tangent) -> Tangent:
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


def of_solve(tape: Tape, operation: Operation, matrices: Node, tangent: Tangent) -> Tangent:
    if matrices.shape[-1] > _SMALL_MATRIX or math.prod(tangent.shape) == matrices.shape[-1]:
        return on_dense_stacks(tape, operation, matrices, tangent)
    return matrix_product(tape, tape.call(np.linalg.inv, (matrices,), matrices.shape), tangent)
