"""A computation as an explicit list of operations, each of which fills the slot at its own position."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from gnopt.backend import Array, is_number

if TYPE_CHECKING:
    from gnopt.autodiff.tracer import Primitive


class Operation(NamedTuple):
    """``primitive(*operands, **params)``. With no primitive it is a leaf: an input or a constant."""

    primitive: "Primitive | None"
    operands: tuple[int, ...]
    params: dict[str, Any]
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """Operations in the order they ran. Inputs, constants, outputs and guards are named by slot.

    A guard is an operation that nothing reads, but that fails if a replay would take another branch.
    """

    operations: list[Operation]
    inputs: list[int]
    constants: dict[int, Array]
    outputs: list[int]
    guards: list[int]

    def __call__(self, *inputs: Array) -> list[Array]:
        """Return the outputs for new inputs. Each value is freed after its last use."""
        values = self.constants.copy()
        values.update(zip(self.inputs, inputs, strict=True))
        value_at = values.__getitem__
        for slot, last_used in self._schedule.items():
            primitive, operands, params, _ = self.operations[slot]
            assert primitive is not None
            values[slot] = primitive(*map(value_at, operands), **params)
            for operand in last_used:
                del values[operand]
        return [values[slot] for slot in self.outputs]

    def with_constants(self, constants: dict[int, Array]) -> "Graph":
        """Return the same operations on other constants. They run in the same order, which is found once."""
        graph = Graph(self.operations, self.inputs, constants, self.outputs, self.guards)
        vars(graph)["_schedule"] = self._schedule
        return graph

    def live_slots(self, roots: Sequence[int]) -> set[int]:
        """Return the roots and every slot that they depend on."""
        live = set(roots)
        for slot in range(max(live, default=-1), -1, -1):
            if slot in live:
                live.update(self.operations[slot].operands)
        return live

    def dependents(self, sources: Sequence[int]) -> set[int]:
        """Return the sources and every slot that depends on them."""
        found = set(sources)
        for slot, operation in enumerate(self.operations):
            if not found.isdisjoint(operation.operands):
                found.add(slot)
        return found

    def simplified(self) -> tuple["Graph", list[int]]:
        """Return the same function without dead or repeated operations, and the old slot of each new one."""
        live = self.live_slots([*self.inputs, *self.outputs, *self.guards])
        operations: list[Operation] = []
        old_slots: list[int] = []
        new_slots: dict[int, int] = {}
        slots_by_key: dict[Hashable, int] = {}
        for slot in sorted(live):
            primitive, operands, params, shape = self.operations[slot]
            operands = tuple([new_slots[operand] for operand in operands])
            key = self._leaf_key(slot) if primitive is None else (primitive, operands, repr(params))
            if key not in slots_by_key:
                slots_by_key[key] = len(operations)
                operations.append(Operation(primitive, operands, params, shape))
                old_slots.append(slot)
            new_slots[slot] = slots_by_key[key]
        graph = Graph(
            operations,
            inputs=[new_slots[slot] for slot in self.inputs],
            constants={new_slots[slot]: value for slot, value in self.constants.items() if slot in live},
            outputs=[new_slots[slot] for slot in self.outputs],
            guards=[new_slots[slot] for slot in self.guards],
        )
        return graph, old_slots

    def _leaf_key(self, slot: int) -> Hashable:
        """Return what two leaves share if they can be merged: equal numbers, or the very same array."""
        if slot not in self.constants:
            return slot
        value = self.constants[slot]
        if is_number(value):
            # As text, since 1 == 1.0 and 0.0 == -0.0, though they give different results.
            return f"{type(value)} {value!r}"
        return ("array", id(value))

    @cached_property
    def _schedule(self) -> dict[int, list[int]]:
        """The operations to run, in order, each with the slots that are not needed after it."""
        live = sorted(self.live_slots([*self.outputs, *self.guards]))
        schedule: dict[int, list[int]] = {slot: [] for slot in live if self.operations[slot].primitive}
        last_uses = {}
        for slot in schedule:
            for operand in self.operations[slot].operands:
                last_uses[operand] = slot
        for operand in last_uses.keys() - self.outputs:
            schedule[last_uses[operand]].append(operand)
        return schedule


class Structure:
    """What traces share if one plan serves them all: their operations, and a description of their leaves.

    It holds none of a trace's arrays, and is the key under which a plan is kept.
    """

    def __init__(self, graph: Graph, leaves: Hashable) -> None:
        self._parts = (graph.operations, graph.inputs, graph.outputs, graph.guards, leaves)
        primitives, operands, _, shapes = zip(*graph.operations, strict=True)
        self._hash = hash((primitives, operands, shapes, leaves))  # The params may not be hashable.
        self.has_fixed_rules = all(primitive.has_fixed_rule for primitive in set(primitives) - {None})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._parts == other._parts
