"""Forward mode along a trace, with all parameters at once, written to a tape instead of being computed.

A primitive's own rule is recorded on tangents with no directions. In that record, what does not depend on a
tangent is a factor, and goes to the tape. The rest is linear, and goes through ``linear_maps``.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.incidents import beyond_doubt
from gnopt.autodiff.primitives import products, structure
from gnopt.autodiff.primitives.guard import guard
from gnopt.autodiff.primitives.structure import shape_of
from gnopt.autodiff.replay.lanes import Columns
from gnopt.autodiff.replay.linear_maps import LINEAR_MAPS, broadcast_to, on_dense_stacks
from gnopt.autodiff.replay.tangents import (
    DENSE_SHARE,
    MOST_LANES,
    Tangent,
    added,
    as_patches,
    combined,
    dense_stack,
    parameters_of,
    tidied,
)
from gnopt.autodiff.replay.tape import Node, Tape, joint_shape
from gnopt.autodiff.tracer import Primitive, Recording, dtype_of
from gnopt.backend import Array

_OWN_DERIVATIVES = LINEAR_MAPS.keys() - {products.matmul, products.solve}
"""Unless they are entrywise, these are linear in all their operands that can have a tangent."""

_LONG_GRAPH = 500
"""In a graph of more operations, nearly every value soon depends on each of a few parameters. One stack of
lanes for them all then saves a call for each parameter and operation."""


def differentiated(
    tape: Tape, graph: Graph, values: Sequence[Array], leaves: dict[int, Node]
) -> tuple[Node, Tangent, list[Node]]:
    """Write a graph of one vector to the tape, given the node of each leaf.

    Return its output, that one's tangent, and for each guard whether it holds.
    """
    operations = graph.operations
    source = graph.inputs[0]
    (count,) = operations[source].shape
    if len(operations) > _LONG_GRAPH and count <= MOST_LANES:
        seed = {Columns.of(np.arange(count)): tape.constant(np.eye(count))}
    else:
        seed = {Columns(1, (count,) * (count > 1), np.arange(count, dtype=np.int32).tobytes()): tape.one}
    nodes = leaves.copy()
    tangents = {source: Tangent((count,), seed)}
    guards = []

    differentiable = graph.live_slots(graph.outputs)
    final_moves = _final_moves(graph) if count > MOST_LANES else set()
    for slot in sorted(differentiable | graph.live_slots(graph.guards) if graph.guards else differentiable):
        operation = operations[slot]
        primitive = operation.primitive
        if primitive is None:
            continue
        operands = [nodes[operand] for operand in operation.operands]
        if primitive is guard:
            guards.append(tape.call(_holds, tuple(operands), ()))
            nodes[slot] = operands[0]
            continue
        nodes[slot] = tape.apply(primitive, operands, operation.params, operation.shape)

        incoming = [tangents.get(operand) for operand in operation.operands]
        if slot not in differentiable or not any(incoming) or 0 in operation.shape:
            continue
        if dtype_of(values[slot]).kind not in "fc":
            continue
        if slot in final_moves:
            incoming = [tangent and _for_final_move(tangent, count) for tangent in incoming]
        samples = [values[slot], *[values[operand] for operand in operation.operands]]
        tangent = _tangent(tape, operation, incoming, [nodes[slot], *operands], samples)
        if tangent is not None and not tangent.is_zero:
            tangents[slot] = tangent if slot in final_moves else tidied(tape, tangent)
    output = graph.outputs[0]
    return nodes[output], tangents.get(output, Tangent(operations[output].shape, {})), guards


def _holds(value: Array, expected: Array) -> bool:
    return np.array_equal(value, expected, equal_nan=True)


def _final_moves(graph: Graph) -> set[int]:
    """Return the slots that only flatten and join the parts of the output."""
    moves = set()
    pending = list(graph.outputs)
    while pending:
        slot = pending.pop()
        operation = graph.operations[slot]
        if slot not in moves and operation.primitive in (structure.reshape, structure.assemble):
            moves.add(slot)
            pending += operation.operands
    return moves


def _for_final_move(tangent: Tangent, count: int) -> Tangent:
    """A sparse matrix is made of patches anyway, and those move without a copy."""
    return as_patches(tangent) if tangent.width < DENSE_SHARE * count else tangent


def _tangent(
    tape: Tape, operation: Operation, incoming: list[Any], nodes: list[Node], samples: list[Array]
) -> Tangent | None:
    """Return the tangent of an operation. ``nodes`` and ``samples`` are of its output and operands."""
    primitive = operation.primitive
    assert primitive is not None
    if not primitive.elementwise and primitive in _OWN_DERIVATIVES:
        operands = [tangent or node for tangent, node in zip(incoming, nodes[1:], strict=True)]
        return LINEAR_MAPS[primitive](tape, operation, *operands)
    if primitive.elementwise:
        incoming = [tangent and broadcast_to(tape, tangent, operation.shape) for tangent in incoming]
    if not primitive.has_fixed_rule:
        return _by_rule_at_each_point(tape, operation, incoming, nodes)

    moving = tuple([tangent is not None for tangent in incoming])
    if primitive.elementwise:
        kinds = tuple(map(_kind, samples))
        rule = _entrywise_rule(primitive, tuple(operation.params.items()), moving, kinds)
    else:
        rule = _recorded_rule(primitive, operation.params, moving, samples)
    return _followed(tape, rule, [*nodes, *filter(None, incoming)], is_entrywise=primitive.elementwise)


def _followed(tape: Tape, rule: Graph, inputs: list[Any], is_entrywise: bool) -> Tangent | None:
    """Return what a recorded rule makes of nodes and tangents."""
    found: list[Any] = [None] * len(rule.operations)
    for slot, given in zip(rule.inputs, inputs, strict=True):
        found[slot] = given
    for slot, value in rule.constants.items():
        found[slot] = tape.constant(value)
    for slot, operation in enumerate(rule.operations):
        primitive = operation.primitive
        if primitive is None:
            continue
        operands = [found[operand] for operand in operation.operands]
        tangent = next((operand for operand in operands if type(operand) is Tangent), None)
        if tangent is None:
            # An entrywise rule was recorded on scalars, so its shapes are those that its operands have here.
            shape = joint_shape(*[node.shape for node in operands]) if is_entrywise else operation.shape
            found[slot] = tape.apply(primitive, operands, operation.params, shape)
            continue
        shape = tangent.shape if is_entrywise else operation.shape[1:]
        if 0 in shape or all(operand.is_zero for operand in operands if type(operand) is Tangent):
            found[slot] = Tangent(shape, {})
        else:
            linear_map = LINEAR_MAPS.get(primitive, on_dense_stacks)
            found[slot] = linear_map(tape, Operation(primitive, (), operation.params, shape), *operands)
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


def _kind(sample: Array) -> Hashable:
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
    parameters = parameters_of(*filter(None, incoming))
    stacks = [dense_stack(tape, incoming[position], parameters) for position in moving]
    shape = (len(parameters), *operation.shape)
    stack = tape.call(partial(_pushed, operation, moving), (*stacks, *nodes), shape)
    return Tangent(operation.shape, {Columns.of(parameters): stack})


def _slope(operation: Operation, position: int, output: Array, *operands: Array) -> Array:
    unit = np.ones((1, *operation.shape), dtype_of(output))
    return _pushed(operation, [position], unit, output, *operands)[0]


def _pushed(operation: Operation, moving: list[int], *arrays: Array) -> Array:
    """Apply a rule to the ``moving`` operands' tangents, the output and the operands, in that order."""
    assert operation.primitive is not None
    output, *operands = arrays[len(moving) :]
    tangents: list[Array | None] = [None] * len(operands)
    for position, stack in zip(moving, arrays, strict=False):
        tangents[position] = stack.astype(np.result_type(stack, operands[position]), copy=False)
    result = operation.primitive.linearize(tangents, output, *operands, **operation.params)
    return np.zeros((len(arrays[0]), *operation.shape)) if result is None else result
