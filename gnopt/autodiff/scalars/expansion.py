"""From a graph to instructions on single numbers.

A loop repeats a few kinds of operation, so those of a kind are spelt out together, in a few calls of NumPy.
To let the kinds come in any order, every entry of every slot first gets a provisional register. Each is then
told its *source*, which is an instruction, a leaf, or another provisional register. Last, the sources are
followed to their ends, and the instructions are sorted into the order of their operations.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.scalars.instructions import Instructions, Unsuited, Writer
from gnopt.autodiff.scalars.spelling import PICKING, Group, can_spell, spelt
from gnopt.backend import USUAL_HOST_TYPES, Array, Indices

FIRST_INPUT = 2
"""The registers before it are ``ZERO`` and ``ONE``."""

_BOOLEAN = {np.dtype(bool)}
_NUMERIC = {np.dtype(np.float64), np.dtype(np.int64)}


class Expansion(NamedTuple):
    """``leaves`` fill the first registers. The two rows of ``guarded`` name registers that must agree."""

    instructions: Instructions
    leaves: Array
    outputs: Indices
    guarded: Indices


def expanded(graph: Graph, values: Sequence[Array], most_registers: int) -> Expansion:
    """Return the instructions for a graph whose slots hold ``values``, or raise ``Unsuited``."""
    kinds = _by_kind(graph)
    leaf_slots = [*graph.inputs, *graph.constants]
    sizes = np.zeros(len(values), np.intp)
    sizes[leaf_slots] = [math.prod(graph.operations[slot].shape) for slot in leaf_slots]
    for slots in kinds:
        sizes[slots] = math.prod(graph.operations[slots[0]].shape)
    provisional_count = FIRST_INPUT + int(sizes.sum())
    writer = Writer(provisional_count, limit=most_registers)
    writer.require_room(0)
    leaves = _leaf_values([values[slot] for slot in leaf_slots])

    # The leaves come first, and the entries of each kind lie together.
    layout = np.concatenate([leaf_slots, *kinds])
    starts = np.empty_like(sizes)
    starts[layout] = FIRST_INPUT + np.cumsum(sizes[layout]) - sizes[layout]

    sources = [np.arange(len(leaves))]
    for slots in kinds:
        writer.slots = slots
        sources.append(_spelt_together(graph, values, starts, writer).ravel())
    instructions, owners = writer.written()

    order = np.argsort(owners, kind="stable")
    final_registers = _final_registers(np.concatenate(sources), len(leaves), order)

    def registers_of(slots: list[int]) -> Indices:
        offsets = starts[slots] - (np.cumsum(sizes[slots]) - sizes[slots])
        return final_registers[np.arange(sizes[slots].sum()) + offsets.repeat(sizes[slots])]

    codes, left, right = (column[order] for column in instructions)
    guards = [graph.operations[slot].operands for slot in graph.guards]
    found = registers_of([value for value, _ in guards])
    expected = registers_of([value for _, value in guards])
    return Expansion(
        Instructions(codes, final_registers[left], final_registers[right]),
        leaves,
        outputs=registers_of(graph.outputs),
        guarded=np.stack([found, expected]),
    )


def _by_kind(graph: Graph) -> list[Indices]:
    """Return the slots of the operations, in groups that can be spelt out together."""
    shapes = [operation.shape for operation in graph.operations]
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for slot, (primitive, operands, params, shape) in enumerate(graph.operations):
        if primitive is None:
            continue
        if primitive.elementwise and not shape:
            groups[primitive].append(slot)
        elif primitive.name in PICKING:
            groups[primitive, shape, shapes[operands[0]], *map(len, params.values())].append(slot)
        elif can_spell(primitive.name):
            groups[primitive, *params.values(), *map(shapes.__getitem__, operands)].append(slot)
        else:
            raise Unsuited
    return [np.array(slots) for slots in groups.values()]


def _spelt_together(graph: Graph, values: Sequence[Array], starts: Indices, writer: Writer) -> Indices:
    """Return the registers of the results of the operations in ``writer.slots``."""
    slots = writer.slots.tolist()
    operations = list(map(graph.operations.__getitem__, slots))
    primitive = operations[0].primitive
    assert primitive is not None
    dtypes = set(map(attrgetter("dtype"), map(values.__getitem__, slots)))
    # Registers are float64, so they would not round or wrap around as narrower types do.
    if not dtypes <= _NUMERIC | _BOOLEAN or not can_spell(primitive.name):
        raise Unsuited
    if primitive.elementwise and dtypes > _BOOLEAN:  # A group is either logical or arithmetic.
        raise Unsuited
    operands = np.fromiter(chain.from_iterable(map(attrgetter("operands"), operations)), np.intp)
    operand_starts = starts[operands].reshape(len(slots), -1)
    group = Group(graph, operations, operand_starts, dtypes == _BOOLEAN, writer)
    registers = spelt(primitive.name, group)
    # With any other number, all later registers would be mistaken for their neighbours.
    assert registers.size == len(slots) * math.prod(group.shape)
    return registers


def _leaf_values(leaves: list[Array]) -> Array:
    """Return 0, 1 and the entries of all leaves."""
    if not set(map(type, leaves)) <= USUAL_HOST_TYPES:  # On a device, or traced by an outer recording.
        raise Unsuited
    entries = np.concatenate([0.0, 1.0, *leaves], axis=None)
    if entries.dtype != np.float64:
        raise Unsuited
    return entries


def _final_registers(sources: Indices, leaf_count: int, order: Indices) -> Indices:
    """Return the register, on the finished tape, of each provisional one and then of each instruction."""
    provisional_count = len(sources)
    ends = np.concatenate([sources, provisional_count + np.arange(len(order))])
    # Each round doubles the number of links that have been followed.
    pending = np.arange(leaf_count, provisional_count)
    while len(pending):
        targets = ends[pending]
        pending = pending[(leaf_count <= targets) & (targets < provisional_count)]
        ends[pending] = ends[ends[pending]]
    numbers = np.arange(len(ends))
    numbers[provisional_count + order] = leaf_count + np.arange(len(order))
    return numbers[ends]
