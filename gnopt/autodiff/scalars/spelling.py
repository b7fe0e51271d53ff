"""How each primitive that has no instruction of its own is spelt in instructions.

A rule is given a ``Group`` of like operations, and returns the registers of their results, with a leading
axis for the group. A primitive that only moves entries needs no instruction: it moves the register numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.primitives.structure import index_of
from gnopt.autodiff.scalars.instructions import ONE, ZERO, Unsuited, Writer
from gnopt.autodiff.scalars.interpreter import Code
from gnopt.backend import Indices

PICKING = {"entry", "slice"}
"""These are grouped whatever their params, since a loop has other ones in each step."""

_MOST_SCATTERED = 256
"""The terms of a scatter are added one by one, in Python. For more, a replay on whole arrays is quicker."""

_SUMS = {"matmul", "scatter", "sum", "cumsum"}

_ON_TRUTH_VALUES = {
    "bitwise_and": Code.logical_and,
    "bitwise_or": Code.logical_or,
    "invert": Code.logical_not,
}


@dataclass
class Group:
    """Operations with one primitive and the same shapes. ``starts`` has each operand's first register."""

    graph: Graph
    operations: list[Operation]
    starts: Indices  # (operations, operands)
    is_boolean: bool
    writer: Writer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operations[0].shape

    @property
    def params(self) -> dict[str, Any]:
        return self.operations[0].params

    def operand_shape(self, position: int) -> tuple[int, ...]:
        return self.graph.operations[self.operations[0].operands[position]].shape

    def operand(self, position: int, ndim: int = 0) -> Indices:
        """Return an operand's registers, with at least ``ndim`` axes behind that of the group."""
        shape = self.operand_shape(position)
        size = math.prod(shape)
        self.writer.require_room(size * len(self.operations))
        registers = self.starts[:, position, None] + np.arange(size)
        return registers.reshape(len(registers), *[1] * (ndim - len(shape)), *shape)

    def aligned_operands(self) -> list[Indices]:
        """Return all operands, ready to be broadcast to the result's shape."""
        return [self.operand(position, len(self.shape)) for position in range(self.starts.shape[1])]


def can_spell(name: str) -> bool:
    return name in _RULES or name in Code.__members__ or name in _ON_TRUTH_VALUES


def spelt(name: str, group: Group) -> Indices:
    """Return the registers of the results of a group of operations, whose primitive has this name."""
    if group.is_boolean and name in _SUMS:  # NumPy's sum of truth values, as a truth value, is their "or".
        raise Unsuited
    if name in _RULES:
        return _RULES[name](group)
    code = _ON_TRUTH_VALUES.get(name) or Code[name]
    # The sum of two truth values is not their arithmetic sum, and nor is ``&`` of two integers logical.
    if group.is_boolean != (code >= Code.equal):
        raise Unsuited
    return group.writer.apply(code, *group.aligned_operands())


# Moving entries


def _moved(group: Group) -> Indices:
    """Params count axes from the end, so the primitive itself passes over the axis of the group."""
    primitive = group.operations[0].primitive
    assert primitive is not None
    return primitive.compute(group.operand(0), **group.params)


def _cast(group: Group) -> Indices:
    if group.params["dtype"] != "float64":
        raise Unsuited
    return group.operand(0)


def _vector(group: Group) -> Indices:
    """Inside another derivative the operands are tangents, which have axes of their own."""
    stack = group.shape[:-1]
    offsets = np.arange(math.prod(stack))[:, None]
    return (group.starts[:, None, :] + offsets).reshape(len(group.operations), *group.shape)


def _picked(group: Group, indices: list[Indices]) -> Indices:
    """Return the entries at one index for each axis, without listing all those of a large operand."""
    shape = group.operand_shape(0)
    if len(indices) != len(shape):
        raise Unsuited
    positions = np.zeros((len(group.operations), *[1] * len(group.shape)), np.intp)
    for index, length in zip(indices, shape, strict=True):
        positions = positions * length + index
    return (positions.T + group.starts[:, 0]).T


def _entry(group: Group) -> Indices:
    indices = np.array([operation.params["index"] for operation in group.operations])
    return _picked(group, list(indices.T))


def _slice(group: Group) -> Indices:
    ranges = np.array([operation.params["ranges"] for operation in group.operations], np.intp)
    ranges = ranges.reshape(len(ranges), -1, 3)
    indices = []
    for axis, counter in zip(range(ranges.shape[1]), np.indices(group.shape, sparse=True), strict=False):
        start, _, step = ranges[:, axis].T.reshape(3, -1, *[1] * len(group.shape))
        indices.append(start + step * counter)
    return _picked(group, indices)


def _constant_indices(group: Group) -> Indices:
    """Return each operation's second operand, which must be a constant."""
    indices = [group.graph.constants.get(operation.operands[1]) for operation in group.operations]
    if any(index is None for index in indices):
        raise Unsuited
    return np.array(indices, np.intp)


def _take(group: Group) -> Indices:
    return _picked(group, [_constant_indices(group)])


def _scatter(group: Group) -> Indices:
    if len(group.shape) != 1 or group.operand_shape(0)[0] > _MOST_SCATTERED:
        raise Unsuited
    result = np.full((len(group.operations), *group.shape), ZERO)
    rows = np.arange(len(result))
    for terms, places in zip(group.operand(0).T, _constant_indices(group).T, strict=True):
        result[rows, places] = group.writer.apply(Code.add, result[rows, places], terms)
    return result


def _assemble(group: Group) -> Indices:
    result = np.full((len(group.operations), *group.shape), ZERO)
    for position, ranges in enumerate(group.params["ranges"]):
        region = result[index_of(ranges)]
        piece = group.operand(position, len(group.shape))
        if np.count_nonzero(region):  # An earlier piece lies here too.
            piece = group.writer.apply(Code.add, region, piece)
        region[...] = piece
    return result


# Sums and linear algebra


def _sum(group: Group) -> Indices:
    axes = group.params["axes"]
    terms = np.moveaxis(group.operand(0), axes, range(-len(axes), 0))
    kept = terms.ndim - len(axes)
    return group.writer.total(terms.reshape(*terms.shape[:kept], math.prod(terms.shape[kept:])))


def _cumsum(group: Group) -> Indices:
    axis = group.params["axis"]
    direction = -1 if group.params["reverse"] else 1
    terms = group.operand(0).swapaxes(axis, -1)[..., ::direction]
    return group.writer.running(Code.add, ZERO, terms)[..., ::direction].swapaxes(axis, -1)


def _matmul(group: Group) -> Indices:
    a, b = group.aligned_operands()
    terms = group.writer.apply(Code.multiply, a[..., :, None, :], b.mT[..., None, :, :])
    return group.writer.total(terms)


def _triangular(writer: Writer, matrix: Indices) -> tuple[list[Indices], Indices]:
    """Return the rows after Gaussian elimination, each from its diagonal on, and the sign of their order.

    The pivots are chosen by instructions too, so that they suit every point at which the tape is run.
    """
    rows = list(np.moveaxis(matrix, -2, 0))
    sign = np.full(rows[0][..., :1].shape, ONE)
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            sizes = [writer.apply(Code.absolute, row[..., :1]) for row in (rows[i], rows[k])]
            is_larger = writer.apply(Code.greater, *sizes)
            pivot_row = writer.select(is_larger, rows[i], rows[k])
            rows[i] = writer.select(is_larger, rows[k], rows[i])
            rows[k] = pivot_row
            sign = writer.select(is_larger, writer.apply(Code.negative, sign), sign)
        for i in range(k + 1, len(rows)):
            multiplier = writer.apply(Code.divide, rows[i][..., :1], rows[k][..., :1])
            removed = writer.apply(Code.multiply, multiplier, rows[k][..., 1:])
            rows[i] = writer.apply(Code.subtract, rows[i][..., 1:], removed)
    return rows, sign


def _solve(group: Group) -> Indices:
    writer = group.writer
    stack = (len(group.operations), *group.shape[:-2])
    sides = [np.broadcast_to(side, stack + side.shape[-2:]) for side in group.aligned_operands()]
    rows, _ = _triangular(writer, np.concatenate(sides, axis=-1))
    solved: list[Indices] = []
    for row in reversed(rows):
        rest = row[..., len(solved) + 1 :]
        for column, known in enumerate(solved, start=1):
            rest = writer.apply(Code.subtract, rest, writer.apply(Code.multiply, row[..., [column]], known))
        solved.insert(0, writer.apply(Code.divide, rest, row[..., :1]))
    return np.stack(solved, axis=-2)


def _determinant(group: Group) -> Indices:
    rows, product = _triangular(group.writer, group.operand(0))
    for row in rows:
        product = group.writer.apply(Code.multiply, product, row[..., :1])
    return product


def _select(group: Group) -> Indices:
    return group.writer.select(*group.aligned_operands())


_RULES: dict[str, Callable[[Group], Indices]] = {
    "reshape": _moved,
    "broadcast": _moved,
    "permute": _moved,
    "cast": _cast,
    "guard": lambda group: group.operand(0),
    "vector": _vector,
    "entry": _entry,
    "slice": _slice,
    "take": _take,
    "scatter": _scatter,
    "assemble": _assemble,
    "sum": _sum,
    "cumsum": _cumsum,
    "matmul": _matmul,
    "solve": _solve,
    "det": _determinant,
    "select": _select,
}
