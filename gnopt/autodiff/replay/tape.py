"""Calls on arrays, written down to be run later, and simplified as they are written.

A call on constants is made at once. One that also reads the function's data, but not x, is set aside, to be
made once for each set of data. A call that is repeated is written once, and products with 1 and −1 and
reshapes of reshapes are left out. Whatever no result needs is dropped when the tape becomes a ``Program``.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gnopt.autodiff.primitives import elementwise, structure
from gnopt.autodiff.primitives.structure import Ranges, Shape, index_of
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array, is_number

_OPERATORS: dict[Primitive, Callable[..., Any]] = {
    elementwise.add: operator.add,
    elementwise.subtract: operator.sub,
    elementwise.negative: operator.neg,
    elementwise.multiply: operator.mul,
    elementwise.divide: operator.truediv,
}
"""On scalars, an operator takes a tenth of the time of its ufunc."""

_COMPLEX_PARTS = {structure.real, elementwise.imag, elementwise.conjugate}

CHAIN_PRODUCT = partial(operator.mul)
"""A partial derivative times a factor, which a program can tell from the function's own products."""

_FLOAT64 = np.dtype(np.float64)

_LONG = 1 << 17
"""Arithmetic on data of this size is done again at each point, to spare the memory of its result."""

_LEAST_FOR_LAYOUT = 1 << 10
_SHORT_AXIS = 16
"""NumPy's inner loop follows the last axis in memory. If that is shorter than this, as in an n × 3 array, its
overhead makes a product with broadcasting several times as slow as it is with the long axis last."""


class TooDense(Exception):
    """The derivative has more entries than it is worth holding."""


class Node:
    """The result of ``function(*operands)``. With no function it is x, data, or the constant ``value``.

    It ``varies`` if it has to be computed at every point.
    """

    __slots__ = ("function", "is_entrywise", "operands", "shape", "value", "varies")

    def __init__(
        self,
        function: Callable[..., Any] | None,
        operands: tuple["Node", ...],
        shape: Shape,
        value: Any = None,
        varies: bool = False,
        is_entrywise: bool = False,
    ) -> None:
        self.function = function
        self.operands = operands
        self.shape = shape
        self.value = value
        self.varies = varies
        self.is_entrywise = is_entrywise


class Tape:
    """``nodes`` are the calls that vary, in order, and ``setup`` those on data alone.

    No array may have more than ``most_entries``.
    """

    def __init__(self, most_entries: float) -> None:
        self.nodes: list[Node] = []
        self.setup: list[Node] = []
        self.most_entries = most_entries
        self._known: dict[Hashable, Node] = {}
        self._unreshaped: dict[Node, Node] = {}
        self.zero = self.constant(0.0)
        self.one = self.constant(np.float64(1))

    def require_room(self, entries: float) -> None:
        if entries > self.most_entries:
            raise TooDense

    def constant(self, value: Any) -> Node:
        # A number is given as text, since 0.0 == -0.0.
        key: Any = (type(value), repr(value)) if is_number(value) else id(value)
        if key not in self._known:
            self._known[key] = Node(None, (), getattr(value, "shape", ()), value)
        return self._known[key]

    def call(
        self,
        function: Callable[..., Any],
        operands: tuple[Node, ...],
        shape: Shape,
        name: Hashable = None,
        is_entrywise: bool = False,
        varies: bool = False,
    ) -> Node:
        """Return the node of ``function(*operands)``. Functions with the same ``name`` count as the same."""
        key = (name or function, operands)
        node = self._known.get(key)
        if node is not None:
            return node
        if math.prod(shape) > self.most_entries:
            raise TooDense
        is_constant = not varies
        for operand in operands:
            if operand.value is None:
                is_constant = False
                varies = varies or operand.varies
        if is_constant:
            node = Node(None, (), shape, function(*[operand.value for operand in operands]))
        else:
            node = Node(function, operands, shape, None, varies, is_entrywise)
            (self.nodes if varies else self.setup).append(node)
        self._known[key] = node
        return node

    def apply(
        self, primitive: Primitive, operands: Sequence[Node], params: dict[str, Any], shape: Shape
    ) -> Node:
        """Return the node of a primitive's result, which has this shape."""
        if primitive is structure.reshape:
            return self.reshape(operands[0], shape)
        if primitive is structure.entry and not shape:
            return self.call(
                operator.itemgetter(params["index"]), (operands[0],), (), ("entry", params["index"])
            )
        if primitive is structure.extract:
            return self.extract(operands[0], params["ranges"], shape)
        if primitive is structure.assemble:
            return self.assemble(operands, params["ranges"], shape)
        if primitive is structure.take and is_thin(shape):
            return self.call(_taken, tuple(operands), shape)
        function = _OPERATORS.get(primitive) or primitive.on_host or primitive.compute
        name = None
        if params:
            function = partial(function, **params)
            name = (primitive, repr(params))
        if not primitive.has_fixed_rule:  # A user's function may read anything, or mix the entries.
            return self.call(function, tuple(operands), shape, name, varies=True)
        if primitive.elementwise or primitive in _COMPLEX_PARTS:
            return self.entrywise(function, tuple(operands), shape, name)
        return self.call(function, tuple(operands), shape, name)

    def entrywise(
        self,
        function: Callable[..., Any],
        operands: tuple[Node, ...],
        shape: Shape | None = None,
        name: Hashable = None,
    ) -> Node:
        """Return the node of a function that acts entry by entry, with broadcasting."""
        if shape is None:
            shape = joint_shape(*[operand.shape for operand in operands])
        size = math.prod(shape)
        if size < _LEAST_FOR_LAYOUT:
            return self.call(function, operands, shape, name, True)
        if shape[-1] < _SHORT_AXIS:
            operands = tuple(map(self.laid_out, operands))
        is_repeated = size >= _LONG and function in (CHAIN_PRODUCT, _widened, *_OPERATORS.values())
        return self.call(function, operands, shape, name, True, is_repeated)

    def laid_out(self, node: Node) -> Node:
        """Return the same array, in the layout on which NumPy is fastest."""
        if not is_thin(node.shape):
            return node
        return self.call(_with_long_axis_last, (node,), node.shape)

    def multiply(self, partials: Node, factor: Node) -> Node:
        """Return the product, in double precision as all partial derivatives are."""
        if type(factor.value) in (int, float) and abs(factor.value) == 1:
            return partials if factor.value == 1 else self.negative(partials)
        if type(partials.value) is np.float64 and abs(partials.value) == 1:
            widened = self.entrywise(_widened, (factor,), factor.shape)
            return widened if partials.value == 1 else self.negative(widened)
        return self.entrywise(CHAIN_PRODUCT, (partials, factor), joint_shape(partials.shape, factor.shape))

    def negative(self, a: Node) -> Node:
        if a.function is operator.neg:
            return a.operands[0]
        return self.entrywise(operator.neg, (a,), a.shape)

    def add(self, a: Node, b: Node) -> Node:
        if b.function is operator.neg:
            return self.entrywise(operator.sub, (a, b.operands[0]))
        if a.function is operator.neg:
            return self.entrywise(operator.sub, (b, a.operands[0]))
        return self.entrywise(operator.add, (a, b))

    def reshape(self, node: Node, shape: Shape) -> Node:
        node = self._unreshaped.get(node, node)
        if node.shape == shape:
            return node
        if not shape:  # A scalar is quicker to compute with than an array with no axes.
            function: Callable[..., Any] = operator.itemgetter((0,) * len(node.shape))
        elif node.shape:
            function = operator.methodcaller("reshape", shape)
        else:
            function = partial(np.full, shape)
        reshaped = self.call(function, (node,), shape, ("reshape", shape))
        self._unreshaped[reshaped] = node
        return reshaped

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if math.prod(node.shape) == math.prod(shape):
            return self.reshape(node, shape)
        function = partial(structure.broadcast.compute, ndim=len(node.shape), shape=shape)
        return self.call(function, (node,), shape, ("broadcast", shape))

    def extract(self, node: Node, ranges: Ranges, shape: Shape) -> Node:
        if not ranges:
            return node
        return self.call(operator.itemgetter(index_of(ranges)), (node,), shape, ("extract", ranges))

    def assemble(self, pieces: Sequence[Node], ranges: Sequence[Ranges], shape: Shape) -> Node:
        """Return the sum of pieces, each broadcast into its ranges of a zero array."""
        function = partial(_assembled, shape, list(map(index_of, ranges)))
        return self.call(function, tuple(pieces), shape, ("assemble", tuple(ranges), shape))


@lru_cache(maxsize=1024)
def joint_shape(*shapes: Shape) -> Shape:
    """Return the shape to which these broadcast."""
    distinct = set(shapes) - {()}
    if len(distinct) == 1:
        return distinct.pop()
    return np.broadcast_shapes(*shapes)


def is_thin(shape: Shape) -> bool:
    """Return whether a large array has a long axis and a short last one."""
    return math.prod(shape) >= _LEAST_FOR_LAYOUT and shape[-1] < _SHORT_AXIS < max(shape) < math.prod(shape)


def _zeros(shape: Shape, dtype: Any) -> Array:
    if not is_thin(shape):
        return np.zeros(shape, dtype)
    axis = shape.index(max(shape))
    return np.moveaxis(np.zeros((*shape[:axis], *shape[axis + 1 :], shape[axis]), dtype), -1, axis)


def _with_long_axis_last(array: Array) -> Array:
    axis = array.shape.index(max(array.shape))
    if array.strides[axis] <= array.itemsize:
        return array
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, axis, -1)), -1, axis)


def _widened(factor: Array) -> Array:
    """Masks would add as truth values, and small integers would overflow."""
    return factor if getattr(factor, "dtype", None) is _FLOAT64 else np.float64(1) * factor


def _taken(array: Array, indices: Array) -> Array:
    """Unlike ``take``, indexing leaves the other axes last in memory."""
    return array[..., indices]


def _assembled(shape: Shape, places: list[tuple[Any, ...]], *pieces: Array) -> Array:
    result = _zeros(shape, np.result_type(*pieces))
    for piece, place in zip(pieces, places, strict=True):
        result[place] += piece
    return result
