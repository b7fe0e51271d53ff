"""Run a linear graph backwards, for all rows of its Jacobian at once."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gnopt.autodiff.layer_rows.outer_products import (
    OuterProducts,
    add_outer_products,
    add_product,
    as_bias,
    quick_index,
)
from gnopt.autodiff.layer_rows.passes import Pass, Passes, compact, split_along, split_by_source
from gnopt.autodiff.layer_rows.weights import as_run, before_broadcast, flat_indices, selections, size_of
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.primitives.elementwise import add, conjugate, imag
from gnopt.autodiff.primitives.products import matmul
from gnopt.autodiff.primitives.structure import (
    Region,
    assemble,
    broadcast,
    cast,
    extract,
    permute,
    real,
    reshape,
    scatter,
    take,
    total,
)
from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.threads import serial_blas_if_small

_ENTRYWISE = {cast, real, imag, conjugate}
_MOVING = {reshape, permute, extract, assemble, total, scatter}
"""The transposes of these only move or repeat entries, so they can carry owners as they carry values."""

_FREE_ENTRIES = 1 << 23
"""The cotangents of one slot may have this many entries, or as many as J."""

_MOST_PASSES = 64
_FEWEST_ROWS_A_PASS = 8
"""More passes than that, if they serve fewer rows than this, are slower than blocks."""

_MOST_MATRICES = 64
"""A stack of weights is taken matrix by matrix, in Python, only up to this length."""

_PRODUCT_SPEEDUP = 32
"""About this many multiply-adds in BLAS take as long as one entry of an elementwise operation."""

_DEEPEST_NESTING = 2
"""A sweep may start several others, so without a limit their number could grow exponentially."""


class _NoGainError(Exception):
    """The rows overlap so much that a pass for each is the better way."""


class _Block(NamedTuple):
    """A dense cotangent: ``values[k]`` is that of row ``rows[k]``. Rows rise, and are counted from 1."""

    rows: Array
    values: Array


class _Place(NamedTuple):
    """Where a matrix of this shape lies, in row-major order, among a slot's entries."""

    start: int
    height: int
    width: int


def layer_rows(linear: LinearMap) -> Array | None:
    """Return the matrix of a derivative in float64, or None where a pass for each row would be better.

    That includes a point with an infinite slope, which needs the care of ``LinearMap``'s own passes.
    """
    graph = linear.graph
    is_empty = any(size_of(graph.operations[slot]) == 0 for slot in graph.inputs + graph.outputs)
    if linear.witness is not None or graph.outputs[0] in graph.constants or is_empty:
        return None
    try:
        with np.errstate(all="ignore"):
            return _Sweep(linear, graph.outputs[0], nesting=0).jacobian()
    except _NoGainError:
        return None


class _Sweep:
    """The Jacobian of the slot ``source``. Its cotangents wait at each slot in three forms.

    Passes are the usual one. Outer products arise at a matrix product whose operand all samples share, and
    blocks wherever else many rows need the same entries. What reaches entries of the input is added to J.
    """

    def __init__(self, linear: LinearMap, source: int, nesting: int) -> None:
        self._linear = linear
        self._graph = linear.graph
        self._operations = linear.graph.operations
        self._source = source
        self._nesting = nesting
        (self._input,) = linear.graph.inputs
        self._selections = selections(linear.graph)
        self._work = self._work_below()

        self._passes: dict[int, Passes] = defaultdict(Passes)
        self._products: dict[int, dict[_Place, list[OuterProducts]]] = defaultdict(lambda: defaultdict(list))
        self._blocks: dict[int, dict[bytes, _Block]] = defaultdict(dict)

        rows = size_of(self._operations[source])
        count = size_of(self._operations[self._input])
        require_memory(8 * rows * count, f"a dense Jacobian of {rows:,} × {count:,}")
        # Row 0 takes the entries that have no owner, which saves leaving them out.
        self._J = np.zeros((1 + rows, count))

    def jacobian(self) -> Array:
        owners = np.asarray(1 + flat_indices(self._operations[self._source]))
        self._send_pass(self._source, Pass(owners, np.ones(owners.shape)))
        for slot in range(self._source, self._input, -1):
            if slot in self._passes:
                for waiting in self._passes.pop(slot).by_owners.values():
                    self._carry_pass(slot, waiting)
            if slot in self._products:
                self._send_block(slot, self._block_of_products(slot))
            if slot in self._blocks:
                self._carry_blocks(slot, list(self._blocks.pop(slot).values()))
        for place, uses in self._products[self._input].items():
            add_outer_products(_columns(self._J, place), uses)
        return self._J[1:]

    # Passes

    def _send_pass(self, slot: int, sent: Pass) -> None:
        values = self._real_if_due(slot, sent.values)
        if slot in self._selections:
            self._add_to_jacobian(self._selections[slot], sent.owners, values.real)
            return
        whole = Pass(_stretched(sent.owners, values.shape), values)
        passes = self._passes[slot]
        if len(passes.by_owners) < max(_MOST_PASSES, len(self._J) / _FEWEST_ROWS_A_PASS):
            passes.add(whole)
            self._require_room(len(passes.by_owners) * values.size)
        else:
            self._send_block(slot, self._as_block(slot, whole))

    def _add_to_jacobian(self, columns: Array, owners: Array, values: Array) -> None:
        bias = as_bias(columns, owners, values)
        if bias is None:
            entries = owners * self._J.shape[1] + columns
            np.add.at(self._J.reshape(-1), entries.ravel(), values.ravel())
        else:
            start, products = bias
            self._products[self._input][_Place(start, 1, products.right.shape[1])].append(products)

    def _carry_pass(self, slot: int, whole: Pass) -> None:
        """Send a pass through this slot's operation, to each operand that is a tangent."""
        primitive, _, _, shape = self._operations[slot]
        assert primitive is not None
        for position, operand in self._tangent_operands(slot):
            operand_shape = self._operations[operand].shape
            only_adds_axes = primitive is broadcast and math.prod(operand_shape[1:]) == whole.values.size
            if primitive in (add, reshape) and operand_shape == shape:  # These change nothing.
                self._send_pass(operand, whole)
            elif (primitive.elementwise or primitive in _ENTRYWISE) and operand_shape == shape:
                self._send_parts(slot, position, [whole])
            elif primitive in _MOVING or only_adds_axes:
                owners = self._transposed(slot, position, whole.owners[None])[0, ...]
                # Only these two can leave an operand with no entry that this pass needs.
                if primitive not in (assemble, scatter) or owners.any():
                    self._send_parts(slot, position, [Pass(owners, whole.values)])
            elif primitive in (broadcast, take):
                self._carry_through_copies(slot, whole)
            elif primitive is matmul:
                self._carry_through_product(slot, position, whole)
            else:
                self._carry_block(slot, position, self._as_block(slot, whole))

    def _send_parts(self, slot: int, position: int, parts: list[Pass]) -> None:
        """Send passes whose owners are already the operand's, and whose values are still this slot's."""
        operand = self._operations[slot].operands[position]
        for owners, values in parts:
            self._send_pass(operand, Pass(owners, self._transposed(slot, position, values[None])[0, ...]))

    def _carry_through_copies(self, slot: int, whole: Pass) -> None:
        primitive, (operand, *others), params, _ = self._operations[slot]
        assert primitive is not None
        originals = flat_indices(self._operations[operand])
        indices = [self._graph.constants[other] for other in others]
        sources = primitive(originals[None], *indices, **params)[0]
        parts = split_by_source(whole, sources, originals.shape)
        if parts is None:
            self._send_block(operand, self._block_of_pass(whole, sources, originals.shape))
        else:
            self._send_parts(slot, 0, parts)

    def _carry_through_product(self, slot: int, position: int, whole: Pass) -> None:
        operand = self._operations[slot].operands[position]
        weight = before_broadcast(self._graph, operand)
        is_short_stack = math.prod(self._operations[weight].shape[1:-2]) <= _MOST_MATRICES
        parts = None
        if not (weight in self._selections and is_short_stack):
            # The transpose sums over the columns for a left operand, and over the rows for a right one.
            parts = split_along(whole, axis=-1 - position)
        if parts is not None:
            depth = self._operations[operand].shape[-1 - position]
            with serial_blas_if_small(whole.values.size * depth):
                self._send_parts(slot, position, parts)
        elif is_short_stack:
            self._send_products(slot, position, weight, whole)
        else:
            self._carry_block(slot, position, self._as_block(slot, whole))

    # Outer products

    def _send_products(self, slot: int, position: int, weight: int, whole: Pass) -> None:
        """Send the cotangent of W in Z = W·X or Z = X·W, as an outer product for each sample in X."""
        inputs = self._graph.constants[self._operations[slot].operands[1 - position]]
        stack = whole.values.shape[:-2]
        inputs = _stretched(inputs, stack + inputs.shape[-2:])
        weight_stack = self._operations[weight].shape[1:-2]
        weight_stack = (1,) * (len(stack) - len(weight_stack)) + weight_stack

        def by_sample(array: Array, member: tuple[int, ...]) -> Array:
            """Return a row for each sample that meets this member of the stack of weights."""
            array = array[
                tuple(i if n > 1 else slice(None) for i, n in zip(member, weight_stack, strict=True))
            ]
            if position == 0:
                array = array.swapaxes(-1, -2)
            return array.reshape(-1, array.shape[-1])

        parts = split_along(whole, axis=position - 2, at_any_cost=True)
        assert parts is not None
        self._require_room(len(parts) * whole.values.size)
        for number, member in enumerate(np.ndindex(weight_stack)):
            destination, place, is_transposed = self._place_of(weight, number)
            X = by_sample(inputs, member)
            for part in parts:
                G = by_sample(part.values, member)
                owners = by_sample(_stretched(part.owners, part.values.shape), member)[:, 0]
                if (position == 0) != is_transposed:
                    products = OuterProducts(owners, G, X)
                else:
                    products = OuterProducts(owners, X, G)
                self._products[destination][place].append(products)

    def _place_of(self, weight: int, number: int) -> tuple[int, _Place, bool]:
        """Return the slot and the place of a stack's matrix, and whether it lies there transposed."""
        height, width = self._operations[weight].shape[-2:]
        if weight in self._selections:
            indices = self._selections[weight].reshape(-1, height, width)[number]
            if run := as_run(indices):
                return self._input, _Place(run.start, height, width), False
            if run := as_run(indices.T):
                return self._input, _Place(run.start, width, height), True
        return weight, _Place(number * height * width, height, width), False

    def _block_of_products(self, slot: int) -> _Block:
        places = self._products.pop(slot)
        rows = np.unique(np.concatenate([[0], *(use.owners for uses in places.values() for use in uses)]))
        values = self._new_values(len(rows), size_of(self._operations[slot]), self._dtype_of(slot))
        for place, uses in places.items():
            renumbered = [use._replace(owners=np.searchsorted(rows, use.owners)) for use in uses]
            add_outer_products(_columns(values, place), renumbered)
        return _Block(rows[1:], values[1:].reshape(len(rows) - 1, *self._operations[slot].shape[1:]))

    # Blocks

    def _block_of_pass(self, whole: Pass, sources: Array, shape: tuple[int, ...]) -> _Block:
        """Return the cotangent of an array of this shape, whose entries ``sources`` the pass has."""
        rows = np.union1d([0], compact(whole.owners))
        values = self._new_values(len(rows), math.prod(shape), whole.values.dtype)
        entries = np.searchsorted(rows, compact(whole.owners)) * values.shape[1] + sources
        np.add.at(values.reshape(-1), entries.ravel(), whole.values.ravel())
        return _Block(rows[1:], values[1:].reshape(len(rows) - 1, *shape))

    def _as_block(self, slot: int, whole: Pass) -> _Block:
        entries = flat_indices(self._operations[slot])
        return self._block_of_pass(whole, entries, entries.shape)

    def _carry_block(self, slot: int, position: int, block: _Block) -> None:
        operand = self._operations[slot].operands[position]
        self._require_room(len(block.rows) * size_of(self._operations[operand]))
        self._send_block(operand, _Block(block.rows, self._transposed(slot, position, block.values)))

    def _send_block(self, slot: int, block: _Block) -> None:
        rows = block.rows
        values = self._real_if_due(slot, block.values)
        if slot in self._selections and (run := as_run(self._selections[slot])):
            self._J[quick_index(rows), run] += values.real.reshape(len(rows), -1)
            return
        blocks = self._blocks[slot]
        if rows.tobytes() in blocks:
            values = values + blocks[rows.tobytes()].values
        blocks[rows.tobytes()] = _Block(rows, values)
        self._require_room(sum(waiting.values.size for waiting in blocks.values()))

    def _carry_blocks(self, slot: int, blocks: list[_Block]) -> None:
        """Carry blocks further back, or multiply them by this slot's own Jacobian if that is cheaper."""
        rows = sum(len(block.rows) for block in blocks)
        entries = size_of(self._operations[slot]) * self._J.shape[1]
        cost_of_carrying = rows * self._work[slot]
        cost_of_product = self._work[slot] + entries + rows * (self._J.shape[1] + entries / _PRODUCT_SPEEDUP)
        can_nest = self._nesting < _DEEPEST_NESTING and slot not in self._linear.complex_slots
        if can_nest and cost_of_product < cost_of_carrying:
            self._require_room(entries / 4)
            inner = _Sweep(self._linear, slot, self._nesting + 1).jacobian()
            for block in blocks:
                add_product(self._J, block.rows, block.values.reshape(len(block.rows), -1), inner)
            return
        for position, _ in self._tangent_operands(slot):
            for block in blocks:
                self._carry_block(slot, position, block)

    def _work_below(self) -> dict[int, int]:
        """Return for each tangent that is not empty how many entries lie on its dearest path to the input."""
        work = {}
        for slot, operation in enumerate(self._operations):
            if slot in self._graph.constants or size_of(operation) == 0:
                continue
            work[slot] = size_of(operation)
            if slot not in self._selections:
                work[slot] += max((work.get(operand, 0) for operand in operation.operands), default=0)
        return work

    # What all forms share

    def _tangent_operands(self, slot: int) -> list[tuple[int, int]]:
        """Return the position and the slot of each operand that is a tangent, and not empty."""
        return [
            (position, operand)
            for position, operand in enumerate(self._operations[slot].operands)
            if operand in self._work
        ]

    def _transposed(self, slot: int, position: int, cotangents: Array) -> Array:
        """Return the cotangents of one operand. Both have a leading axis of directions."""
        primitive, operands, params, _ = self._operations[slot]
        assert primitive is not None
        assert primitive.transpose is not None
        arguments = [self._graph.constants.get(operand, self._operations[operand]) for operand in operands]
        term = primitive.transpose(cotangents, position, arguments, **params)
        if not isinstance(term, Region):
            return term
        shape = self._operations[operands[position]].shape[1:]
        whole_axes = tuple((0, length, 1) for length in shape[: len(shape) - len(term.ranges)])
        return assemble(term.values, ranges=(whole_axes + term.ranges,), shape=shape)

    def _dtype_of(self, slot: int) -> type:
        return complex if slot in self._linear.complex_slots else float

    def _real_if_due(self, slot: int, values: Array) -> Array:
        """The cotangent of a real value is the real part of what arrives there."""
        values = np.asarray(values)
        return values if slot in self._linear.complex_slots else values.real

    def _new_values(self, rows: int, size: int, dtype: DTypeLike) -> Array:
        self._require_room(rows * size)
        return np.zeros((rows, size), dtype)

    def _require_room(self, entries: float) -> None:
        if entries > max(_FREE_ENTRIES, self._J.size):
            raise _NoGainError


def _columns(matrix: Array, place: _Place) -> Array:
    return matrix[:, place.start : place.start + place.height * place.width]


def _stretched(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)
