"""The derivative of one array by all parameters, and its three forms: lanes, patches and one dense stack."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.primitives.structure import Shape
from gnopt.autodiff.replay.lanes import ABSENT, Columns, Lanes, add_lane
from gnopt.autodiff.replay.patches import (
    Patch,
    entry_count,
    factor_at_rows,
    merged,
    positions_in_matrix,
    summed_into,
)
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array

MOST_LANES = 32
"""Each stack of lanes costs a call for each operation, and lanes that overlap multiply without bound."""

_WIDEST_STENCIL = 256
"""On a large array this many are still quicker than a patch, so long as few of them overlap."""

DENSE_SHARE = 0.25
"""With this share of its entries, a dense stack is quicker than a patch, which has to gather its factors."""


class Tangent(NamedTuple):
    """∂y/∂x for an array y of this ``shape``: the sum of its lanes and its patches."""

    shape: Shape
    lanes: Lanes
    patches: tuple[Patch, ...] = ()

    @property
    def is_zero(self) -> bool:
        return not self.lanes and not self.patches

    @property
    def width(self) -> int:
        return sum([columns.width for columns in self.lanes])

    @property
    def entries(self) -> int:
        """The number of partial derivatives that it holds, which may be more than are distinct."""
        return self.width * math.prod(self.shape) + entry_count(self.patches)


def added(tape: Tape, a: Tangent, b: Tangent) -> Tangent:
    lanes = a.lanes.copy()
    for columns, partials in b.lanes.items():
        add_lane(tape, lanes, columns, partials)
    if len(a.patches) == len(b.patches) == 1:
        left = a.patches[0]
        right = b.patches[0]
        if left.rows is right.rows and left.columns is right.columns:
            patch = left._replace(partials=tape.add(left.partials, right.partials))
            return Tangent(a.shape, lanes, (patch,))
    return Tangent(a.shape, lanes, a.patches + b.patches)


def combined(tape: Tape, tangent: Tangent, factor: Node, combine: Callable[[Node, Node], Node]) -> Tangent:
    """Return the tangent with each partial derivative combined with the factor of its entry."""
    lanes = {columns: combine(partials, factor) for columns, partials in tangent.lanes.items()}
    if not tangent.patches:
        return Tangent(tangent.shape, lanes)
    patch = merged(tape, tangent.patches)
    partials = combine(patch.partials, factor_at_rows(tape, factor, tangent.shape, patch.rows))
    return Tangent(tangent.shape, lanes, (patch._replace(partials=partials),))


def as_patches(tangent: Tangent) -> Tangent:
    """Return the same tangent with no lanes."""
    if not tangent.lanes:
        return tangent
    rows = np.arange(math.prod(tangent.shape)).reshape(tangent.shape)
    ndim = len(tangent.shape)
    patches = [Patch(rows, columns.array(ndim), partials) for columns, partials in tangent.lanes.items()]
    return Tangent(tangent.shape, {}, (*patches, *tangent.patches))


def parameters_of(*tangents: Tangent) -> Array:
    """Return, in order, the parameters on which some entry depends."""
    pieces = [np.array([ABSENT])]
    for tangent in tangents:
        pieces += [np.frombuffer(columns.content, np.int32) for columns in tangent.lanes]
        pieces += [patch.columns for patch in tangent.patches]
    occurrences = np.bincount(np.concatenate(pieces, axis=None) - ABSENT)
    return np.flatnonzero(occurrences[1:])


def dense_stack(tape: Tape, tangent: Tangent, parameters: Array) -> Node:
    """Return the derivatives by these parameters, among which are all of the tangent's, along a new axis."""
    shape = (len(parameters), *tangent.shape)
    tape.require_room(math.prod(shape))
    same = Columns.of(parameters)
    if list(tangent.lanes) == [same] and not tangent.patches:
        return tape.broadcast(tangent.lanes[same], shape)
    if is_stack_of_columns(tangent):
        places = [np.searchsorted(parameters, columns.array(0)) for columns in tangent.lanes]
        return tape.call(
            partial(_stacked, shape, places), tuple(tangent.lanes.values()) or (tape.zero,), shape
        )
    patches = []
    for patch in as_patches(tangent).patches:
        renumbered = np.where(patch.columns == ABSENT, ABSENT, np.searchsorted(parameters, patch.columns))
        patches.append(patch._replace(columns=renumbered))
    positions = positions_in_matrix(patches, 1, math.prod(tangent.shape))
    return tape.reshape(summed_into(tape, patches, positions, math.prod(shape)), shape)


def densified(tape: Tape, tangent: Tangent) -> Tangent:
    """Return the same tangent as one stack, with a lane for each of its parameters."""
    parameters = parameters_of(tangent)
    if not len(parameters):
        return Tangent(tangent.shape, {})
    return Tangent(tangent.shape, {Columns.of(parameters): dense_stack(tape, tangent, parameters)})


def on_dense_stacks(tape: Tape, operation: Operation, *operands: Any) -> Tangent:
    """Apply any linear primitive, with every entry of its result taken to depend on every parameter."""
    assert operation.primitive is not None
    parameters = parameters_of(*[operand for operand in operands if isinstance(operand, Tangent)])
    nodes = [dense_stack(tape, a, parameters) if isinstance(a, Tangent) else a for a in operands]
    stack = tape.apply(operation.primitive, nodes, operation.params, (len(parameters), *operation.shape))
    return Tangent(operation.shape, {Columns.of(parameters): stack})


def is_stack_of_columns(tangent: Tangent) -> bool:
    """Return whether each lane has one parameter for all entries, and no stack has a parameter twice."""
    if tangent.patches or any(columns.shape for columns in tangent.lanes):
        return False
    for columns in tangent.lanes:
        parameters = columns.array(0).tolist()
        if ABSENT in parameters or len(set(parameters)) < columns.width:
            return False
    return True


def tidied(tape: Tape, tangent: Tangent) -> Tangent:
    """Return the tangent in a form that is cheap to go on with."""
    if not tangent.patches and tangent.width <= MOST_LANES:
        return tangent
    if len(tangent.lanes) <= MOST_LANES and is_stack_of_columns(tangent):
        return tangent
    if not tangent.lanes and len(tangent.patches) == 1 and tangent.patches[0].is_sorted:
        return tangent
    if not tangent.patches and _are_distinct_lanes(tangent):
        return tangent
    dense_entries = len(parameters_of(tangent)) * math.prod(tangent.shape)
    if tangent.entries >= DENSE_SHARE * dense_entries:
        return densified(tape, tangent)
    if tangent.width > MOST_LANES:
        tangent = as_patches(tangent)
    return tangent._replace(patches=(merged(tape, tangent.patches),))


def _are_distinct_lanes(tangent: Tangent) -> bool:
    """Return whether many lanes are those of a wide stencil, to judge by an entry in the middle."""
    if tangent.width > min(_WIDEST_STENCIL, math.prod(tangent.shape)):
        return False
    parameters = set()
    for columns in tangent.lanes:
        middle: list[Any] = [length // 2 for length in columns.shape]
        parameters.update(columns.array(len(middle))[(slice(None), *middle)].tolist())
    return 2 * len(parameters) > tangent.width


def _stacked(shape: Shape, places: Sequence[Array], *stacks: Array) -> Array:
    result = np.zeros(shape, np.result_type(np.float64, *stacks))
    for place, stack in zip(places, stacks, strict=False):
        if len(place) == 1:  # A slice is a view, where an index array would copy twice.
            result[place[0] : place[0] + 1] += stack
        else:
            result[place] += stack
    return result
