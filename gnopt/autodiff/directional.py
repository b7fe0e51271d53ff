"""Mixed directional derivatives of high order, from a graph that is derived once and kept.

Nested calls of ``jvp`` trace every level again, and carry 2ᵏ arrays through each operation for order k. Here
the graph of f is differentiated k times, and repeated operations are merged after each time. What is left
carries each distinct derivative once, as Taylor arithmetic does: k + 1 arrays if the directions are the same.

The function is still traced at each point, so its branches and data are the present ones. The kept graph
takes that trace's values, and holds no array of the user's. It is made of primitives, so it can be traced.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.incidents import beyond_doubt, collecting_doubts
from gnopt.autodiff.linear import chain_rule, use_plain_products
from gnopt.autodiff.primitives.elementwise import add, multiply, scale
from gnopt.autodiff.primitives.products import matmul
from gnopt.autodiff.primitives.structure import (
    assemble,
    broadcast,
    cast,
    extract,
    name_of,
    permute,
    reshape,
    shape_of,
    take,
    total,
)
from gnopt.autodiff.snapshots import snapshot
from gnopt.autodiff.tracer import Recording, Tracer, concrete, dtype_of
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import jvp
from gnopt.autodiff.type_tests import may_test_types
from gnopt.backend import Array, is_number, on_device

_KEPT_GRAPHS = 64
"""A residual needs one for each network, set of points and kind of derivative."""

_WITHOUT_DIRECTIONS = {assemble, broadcast, cast, extract, matmul, permute, reshape, take, total}
"""These linear primitives, and the elementwise ones, also take a tangent that has no axis of directions."""

_COMMUTING = {add, multiply, scale}


class Trace(NamedTuple):
    """A function's graph, and the value of each slot."""

    graph: Graph
    values: list[Array]


def sure_trace(function: Callable[[Array], Array], x: Array) -> Trace | None:
    """Return the function's trace at x, or None if it is not one from which a graph may be kept."""
    if on_device(concrete(x)) or may_test_types(function):
        return None
    try:
        with collecting_doubts() as doubts:
            graph, values = trace(function, x if isinstance(x, Tracer) else snapshot(x))
    except Exception:  # ``jvp`` will meet the same error, and can tell whether tracing is its cause.
        return None
    if doubts or not all(primitive.has_fixed_rule for primitive, *_ in graph.operations if primitive):
        return None
    return Trace(graph, values)


def directional_derivative(
    function: Callable[[Array], Array], x: Array, traced: Trace | None, directions: Sequence[Array]
) -> Array:
    """Return the derivative of ``function`` at x along each of the directions in turn, which are like x.

    ``traced`` is what ``sure_trace`` gave there. Give a direction that repeats as the same array.
    """
    derivative = traced and _from_kept_graph(*traced, directions)
    if derivative is None:
        return _nested(function, x, directions)
    return derivative


def _nested(function: Callable[[Array], Array], x: Array, directions: Sequence[Array]) -> Array:
    """The general way, which verifies a doubtful trace, and takes care at an infinite slope."""
    if not directions:
        return function(x)
    return jvp(lambda point: _nested(function, point, directions[:-1]), x, directions[-1])[1]


def _from_kept_graph(graph: Graph, values: Sequence[Array], directions: Sequence[Array]) -> Array | None:
    distinct = list({id(direction): direction for direction in directions}.values())
    identities = [id(direction) for direction in distinct]
    order = tuple(identities.index(id(direction)) for direction in directions)
    kept = _kept_for((_structure(graph), directions[0].dtype, order))
    with np.errstate(all="ignore"), beyond_doubt():
        if not kept.graphs:
            kept.graphs.append(_derived(graph, values, distinct, order))
        if kept.graphs[0] is None:
            return None
        (derivative,) = kept.graphs[0](*values, *distinct)
    if not np.isfinite(concrete(derivative)).all():
        return None
    # A copy, since the result may be a view of a direction or of a weight.
    return cast(derivative, dtype=name_of(dtype_of(values[graph.outputs[0]])))


@dataclass
class _Kept:
    """Empty at first. Then it holds the derivative's graph, or None if there can be none."""

    graphs: list[Graph | None] = field(default_factory=list)


@lru_cache(maxsize=_KEPT_GRAPHS)
def _kept_for(structure: Hashable) -> _Kept:
    return _Kept()


def _structure(graph: Graph) -> Hashable:
    """Return all that the rules can tell apart: the operations, the numbers, and the arrays' dtypes."""
    operations = [
        (primitive, operands, repr(params), shape) for primitive, operands, params, shape in graph.operations
    ]
    leaves = [repr(value) if is_number(value) else value.dtype for value in graph.constants.values()]
    return tuple(operations), tuple(leaves), tuple(graph.outputs)


def _derived(
    graph: Graph, values: Sequence[Array], directions: Sequence[Array], order: Sequence[int]
) -> Graph | None:
    """Return the graph from the value of every slot, and then the directions, to the derivative."""
    # Its first output is the derivative so far. The others keep track of where the given slots have gone.
    arrays = [slot for slot, value in graph.constants.items() if not is_number(value)]
    numbers = {slot: value for slot, value in graph.constants.items() if is_number(value)}
    leaves = graph.inputs + arrays
    derived = Graph(graph.operations, leaves, numbers, graph.outputs + list(range(len(values))), guards=[])
    inputs = [concrete(values[slot]) for slot in leaves]

    for which in order:
        recording = Recording()
        traced_inputs = [recording.new_input(value) for value in inputs]
        traced_directions = [recording.new_input(direction) for direction in directions]
        traced = _traced_values(derived, traced_inputs + traced_directions)
        linear = chain_rule(derived, traced, inputs=derived.inputs[:1]).graph
        if not _takes_one_tangent(linear):
            return None
        tangent = _traced_values(linear, [traced_directions[which]])[linear.outputs[0]]
        recorded, _ = recording.finish([tangent, *(traced[slot] for slot in derived.outputs[1:])])
        derived, _ = _with_sorted_operands(recorded).simplified()

    given = derived.outputs[1:] + derived.inputs[len(leaves) :]
    operations = list(derived.operations)
    for slot in given:
        operations[slot] = Operation(None, (), {}, operations[slot].shape)
    result = Graph(operations, given, derived.constants, derived.outputs[:1], guards=[])
    # Then 0·∞ shows as NaN, which sends that point the nested way.
    use_plain_products(result)
    return result


def _traced_values(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Return the value of every slot. Inputs that the graph does not have are ignored."""
    leaves = graph.constants | dict(zip(graph.inputs, inputs, strict=False))
    values: list[Array] = []
    for slot, (primitive, operands, params, _) in enumerate(graph.operations):
        if primitive is None:
            values.append(leaves[slot])
        elif primitive is reshape and _changes_nothing(shape_of(values[operands[0]]), **params):
            values.append(values[operands[0]])  # It would be carried to every order.
        else:
            values.append(primitive(*(values[operand] for operand in operands), **params))
    return values


def _changes_nothing(old_shape: tuple[int, ...], ndim: int, shape: tuple[int, ...]) -> bool:
    return old_shape == shape and ndim == len(shape)


def _takes_one_tangent(linear: Graph) -> bool:
    """Return whether a linear graph is not zero, and can run on a tangent without an axis of directions."""
    primitives = {operation.primitive for operation in linear.operations if operation.primitive}
    is_zero = linear.outputs[0] in linear.constants
    return not is_zero and all(primitive.elementwise for primitive in primitives - _WITHOUT_DIRECTIONS)


def _with_sorted_operands(graph: Graph) -> Graph:
    """Write b·a as a·b, so that the two are merged. The product rule gives both."""
    graph, _ = graph.simplified()
    for slot, operation in enumerate(graph.operations):
        if operation.primitive in _COMMUTING:
            graph.operations[slot] = operation._replace(operands=tuple(sorted(operation.operands)))
    return graph
