"""Forward mode along a trace, with all parameters at once, written to a tape instead of being computed.

A primitive's own rule is recorded on tangents with no directions. In that record, what does not depend on a
tangent is a factor, and goes to the tape. The rest is linear, and goes through ``linear_maps``.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.incidents import beyond_doubt
from gnopt.autodiff.primitives import products
from gnopt.autodiff.primitives.determinant import determinant
from gnopt.autodiff.primitives.guard import guard
from gnopt.autodiff.primitives.structure import Shape, shape_of
from gnopt.autodiff.replay.lanes import Columns, padded
from gnopt.autodiff.replay.linear_maps import LINEAR_MAPS
from gnopt.autodiff.replay.moves import broadcast_to
from gnopt.autodiff.replay.sums import summed
from gnopt.autodiff.replay.tangents import (
    MOST_LANES,
    Tangent,
    added,
    combined,
    dense_stack,
    on_dense_stacks,
    parameters_of,
    tidied,
)
from gnopt.autodiff.replay.tape import Node, Tape, joint_shape
from gnopt.autodiff.tracer import Primitive, Recording, dtype_of
from gnopt.backend import Array

_OWN_DERIVATIVES = LINEAR_MAPS.keys() - {products.matmul, products.solve}
"""Unless they are entrywise, these are linear in all their operands that can have a tangent."""

_INEXACT = set(np.typecodes["AllFloat"])
"""Truth values and integers have no tangents."""

_LONG_GRAPH = 500
_SHORT = 256
"""In a graph of more operations, nearly every value soon depends on each of a few parameters. If its arrays
are this short on average, the calls cost more than their entries, and one stack for all parameters wins."""


def differentiated(
    tape: Tape, graph: Graph, values: Sequence[Array], leaves: dict[int, Node]
) -> tuple[list[Node], list[Tangent], list[Node]]:
    """Write a graph of one vector to the tape, given the node of each leaf.

    Return its outputs, their tangents, and for each guard whether it holds.
    """
    operations = graph.operations
    source = graph.inputs[0]
    (count,) = operations[source].shape
    if _is_long_loop(graph) and count <= MOST_LANES:
        seed = {Columns.of(np.arange(count)): tape.constant(np.eye(count))}
    else:
        seed = {Columns(1, (count,) * (count > 1), np.arange(count, dtype=np.int32).tobytes()): tape.one}
    nodes = leaves.copy()
    tangents = {source: Tangent((count,), seed)}
    guards = []
    kinds = list(map(_kind, values))

    differentiable = graph.live_slots(graph.outputs)
    for slot in sorted(differentiable | graph.live_slots(graph.guards)):
        operation = operations[slot]
        primitive, operands, params, shape = operation
        if primitive is None:
            continue
        arguments = [nodes[operand] for operand in operands]
        if primitive is guard:
            guards.append(tape.call(_holds, tuple(arguments), ()))
            nodes[slot] = arguments[0]
            continue
        node = nodes[slot] = tape.apply(primitive, arguments, params, shape)

        incoming = [tangents.get(operand) for operand in operands]
        if slot not in differentiable or not any(incoming) or 0 in shape or kinds[slot] not in _INEXACT:
            continue
        if primitive.elementwise:
            incoming = [tangent and broadcast_to(tape, tangent, shape) for tangent in incoming]
        moving = tuple([tangent is not None for tangent in incoming])

        tangent: Tangent | None
        if not primitive.has_fixed_rule:
            tangent = _by_rule_at_each_point(tape, operation, incoming, [node, *arguments])
        elif primitive.elementwise:
            own_kinds = tuple([kinds[own] for own in (slot, *operands)])
            rule = _entrywise_rule(primitive, tuple(params.items()), moving, own_kinds)
            tangent = _followed(tape, rule, [node, *arguments, *filter(None, incoming)], shape)
        elif primitive in _OWN_DERIVATIVES:
            mixed = [tangent or argument for tangent, argument in zip(incoming, arguments, strict=True)]
            tangent = LINEAR_MAPS[primitive](tape, operation, *mixed)
        else:
            rule = _recorded_rule(primitive, params, moving, [values[own] for own in (slot, *operands)])
            tangent = _followed(tape, rule, [node, *arguments, *filter(None, incoming)])
        if tangent is not None and not tangent.is_zero:
            tangents[slot] = tidied(tape, tangent)
    results = [tangents.get(slot, Tangent(operations[slot].shape, {})) for slot in graph.outputs]
    return [nodes[slot] for slot in graph.outputs], results, guards


def _is_long_loop(graph: Graph) -> bool:
    steps = len(graph.operations)
    return steps > _LONG_GRAPH and sum(math.prod(step.shape) for step in graph.operations) < _SHORT * steps


def _holds(value: Array, expected: Array) -> bool:
    return np.array_equal(value, expected, equal_nan=True)


def _followed(
    tape: Tape, rule: Graph, inputs: list[Any], entrywise_shape: Shape | None = None
) -> Tangent | None:
    """Return what a recorded rule makes of nodes and tangents.

    An entrywise rule was recorded on scalars, and is given the shape that its tangents have here.
    """
    found = inputs.copy()  # A rule's inputs are its first slots.
    for slot in range(len(inputs), len(rule.operations)):
        primitive, operands, params, shape = rule.operations[slot]
        if primitive is None:
            found.append(tape.constant(rule.constants[slot]))
            continue
        arguments = [found[operand] for operand in operands]
        tangents = [argument for argument in arguments if type(argument) is Tangent]
        if not tangents:
            if entrywise_shape is not None:
                shape = joint_shape(*[node.shape for node in arguments])
            found.append(tape.apply(primitive, arguments, params, shape))
            continue
        shape = shape[1:] if entrywise_shape is None else entrywise_shape
        if 0 in shape or all(tangent.is_zero for tangent in tangents):
            found.append(Tangent(shape, {}))
        else:
            linear_map = LINEAR_MAPS.get(primitive, on_dense_stacks)
            found.append(linear_map(tape, Operation(primitive, (), params, shape), *arguments))
    return found[rule.outputs[0]] if rule.outputs else None


def _recorded_rule(
    primitive: Primitive, params: dict[str, Any], moving: tuple[bool, ...], samples: Sequence[Array]
) -> Graph:
    """Return the graph from the output, the operands and the ``moving`` ones' tangents to the output's."""
    recording = Recording()
    traced = [recording.new_input(sample) for sample in samples]
    output, *operands = [2 if _kind(a) == 2 else b for a, b in zip(samples, traced, strict=True)]
    tangents = []
    for is_moving, sample in zip(moving, samples[1:], strict=True):
        no_directions = np.zeros((0, *shape_of(sample)), dtype_of(sample))
        tangents.append(recording.new_input(no_directions) if is_moving else None)
    with beyond_doubt():
        result = primitive.linearize(tangents, output, *operands, **params)
    return recording.finish([] if result is None else [result])[0]


def _kind(sample: Any) -> Hashable:
    """Return all that an entrywise rule can tell about an operand: its type, or that it is the 2 of x²."""
    if type(sample) in (int, float) and sample == 2:
        return 2
    return dtype_of(sample).char


@lru_cache(maxsize=1024)
def _entrywise_rule(
    primitive: Primitive, params: tuple[Any, ...], moving: tuple[bool, ...], kinds: tuple[Any, ...]
) -> Graph:
    """Return the rule as it is on scalars, which serves for all shapes."""
    samples = [np.ones((), kind) if isinstance(kind, str) else kind for kind in kinds]
    return _recorded_rule(primitive, dict(params), moving, samples)


def _by_rule_at_each_point(
    tape: Tape, operation: Operation, incoming: list[Any], nodes: list[Node]
) -> Tangent:
    """Return the tangent from a rule that may branch, or read anything, and so has to run at every replay."""
    assert operation.primitive is not None
    moving = [position for position, tangent in enumerate(incoming) if tangent is not None]
    if operation.primitive.elementwise:
        result = Tangent(operation.shape, {})
        for position in moving:
            slope = tape.call(partial(_slope, operation, position), tuple(nodes), operation.shape)
            result = added(tape, result, combined(tape, incoming[position], slope, tape.multiply))
        return result
    if operation.primitive is determinant and math.prod(operation.shape) > incoming[0].shape[-1] ** 2:
        # Each determinant of a long stack depends on its own matrix alone.
        slopes = tape.call(partial(_slopes_of_stack, operation), tuple(nodes), incoming[0].shape)
        terms = combined(tape, incoming[0], slopes, tape.multiply)
        return summed(tape, summed(tape, terms, -1), -2)
    parameters = parameters_of(*filter(None, incoming))
    stacks = [dense_stack(tape, incoming[position], parameters) for position in moving]
    shape = (len(parameters), *operation.shape)
    stack = tape.call(partial(_pushed, operation, moving), (*stacks, *nodes), shape)
    return Tangent(operation.shape, {Columns.of(parameters): stack})


def _slope(operation: Operation, position: int, output: Array, *operands: Array) -> Array:
    unit = np.ones((1, *operation.shape), dtype_of(output))
    return _pushed(operation, [position], unit, output, *operands)[0]


def _slopes_of_stack(operation: Operation, output: Array, matrices: Array) -> Array:
    """Return the derivative of a function of each matrix by each of its entries."""
    entries = math.prod(matrices.shape[-2:])
    units = np.eye(entries).reshape(entries, *padded(matrices.shape[-2:], matrices.ndim))
    slopes = _pushed(operation, [0], np.broadcast_to(units, (entries, *matrices.shape)), output, matrices)
    return np.moveaxis(slopes, 0, -1).reshape(matrices.shape)


def _pushed(operation: Operation, moving: list[int], *arrays: Array) -> Array:
    """Apply a rule to the ``moving`` operands' tangents, the output and the operands, in that order."""
    assert operation.primitive is not None
    output, *operands = arrays[len(moving) :]
    tangents: list[Array | None] = [None] * len(operands)
    for position, stack in zip(moving, arrays, strict=False):
        tangents[position] = stack.astype(np.result_type(stack, operands[position]), copy=False)
    result = operation.primitive.linearize(tangents, output, *operands, **operation.params)
    return np.zeros((len(arrays[0]), *operation.shape)) if result is None else result
