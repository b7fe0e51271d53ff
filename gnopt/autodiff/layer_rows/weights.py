"""Which tangents of a linear graph are only entries of its input, as a layer's weights and biases are."""

import math

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.primitives.products import matmul
from gnopt.autodiff.primitives.structure import broadcast, cast, extract, permute, reshape, take
from gnopt.backend import Array

_SELECTING = {reshape, permute, extract, broadcast, take}

_FEWEST_PARAMETERS = 50
"""With fewer parameters or residuals, a pass for each takes no longer than keeping track of owners."""

_FEWEST_SAMPLES = 16
_LEAST_SHARE = 1 / 32
"""A layer takes that many samples, and holds this share of the parameters. A camera's rotation does not."""


def has_layers(linear: LinearMap) -> bool:
    """Return whether a large share of the input is one matrix that multiplies many samples."""
    graph = linear.graph
    count = size_of(graph.operations[graph.inputs[0]])
    if min(count, size_of(graph.operations[graph.outputs[0]])) < _FEWEST_PARAMETERS:
        return False
    for operation in graph.operations:
        if operation.primitive is not matmul:
            continue
        position = int(operation.operands[0] in graph.constants)
        weight = graph.operations[before_broadcast(graph, operation.operands[position])]
        units = operation.shape[position - 2]
        is_one_matrix = size_of(weight) == math.prod(weight.shape[-2:])
        is_large = _LEAST_SHARE * count <= size_of(weight) <= count
        if is_one_matrix and is_large and size_of(operation) >= _FEWEST_SAMPLES * units:
            return True
    return False


def selections(graph: Graph) -> dict[int, Array]:
    """Return the slots that only select entries of the input, each with its entries' flat indices there."""
    (start,) = graph.inputs
    indices = {start: flat_indices(graph.operations[start])}
    for slot, (primitive, operands, params, _) in enumerate(graph.operations):
        if primitive is None or operands[0] not in indices:
            continue
        if primitive is cast:
            indices[slot] = indices[operands[0]]
        elif primitive in _SELECTING:
            others = [graph.constants[operand] for operand in operands[1:]]
            indices[slot] = primitive(indices[operands[0]][None], *others, **params)[0]
    return indices


def before_broadcast(graph: Graph, slot: int) -> int:
    """Return the slot of the matrices that this slot repeats along a stack, or else this slot."""
    operation = graph.operations[slot]
    if operation.primitive is broadcast:
        source = operation.operands[0]
        if graph.operations[source].shape[1:][-2:] == operation.shape[-2:]:
            return source
    return slot


def as_run(indices: Array) -> slice | None:
    """Return the slice of these indices, if in row-major order they count up by one."""
    start = int(indices.flat[0])
    stop = start + indices.size
    if indices.flat[-1] == stop - 1 and np.array_equal(indices.ravel(), np.arange(start, stop)):
        return slice(start, stop)
    return None


def size_of(tangent: Operation) -> int:
    """Return how many entries one direction of a tangent has."""
    return math.prod(tangent.shape[1:])


def flat_indices(tangent: Operation) -> Array:
    """Return 0, 1, 2, … in the shape of one direction of a tangent."""
    return np.arange(size_of(tangent)).reshape(tangent.shape[1:])
