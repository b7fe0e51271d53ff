"""The plan by which a traced function's value and Jacobian are computed at any point on the same branches."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from gnopt.autodiff.graph import Graph, Structure
from gnopt.autodiff.primitives.structure import scatter, take
from gnopt.autodiff.replay.forward import differentiated
from gnopt.autodiff.replay.patches import merged
from gnopt.autodiff.replay.program import Program, in_blocks, is_worth_blocks, read_at_every_point
from gnopt.autodiff.replay.tangents import MOST_LANES, Tangent, as_patches, dense_stack, is_stack_of_columns
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array, Sparse

_LEAST_ROOM = 1 << 22
_LANES_OF_ROOM = 2 * MOST_LANES
"""A derivative may have that many entries, or this many for each entry of the largest traced array. One that
needs more is dense, and is better applied direction by direction, or in reverse."""


class Replayed(NamedTuple):
    """The function's value and Jacobian. They are right only if the trace's ``branches_hold``."""

    value: Array
    jacobian: Array | Sparse
    branches_hold: bool


Replay: TypeAlias = Callable[[Array], Replayed]
"""Off the trace's branches it may raise an error, and anywhere it may meet NumPy's floating-point errors."""


class PlanOnData:
    """The ``Replay`` of one trace."""

    def __init__(self, replay: Callable[[Array, list[Array], bool], Replayed], prepared: list[Array]) -> None:
        self._replay = replay
        self._prepared = prepared

    def __call__(self, x: Array) -> Replayed:
        return self._replay(x, self._prepared, False)

    def with_zero_winning(self, x: Array) -> Replayed:
        """Replay with 0·∞ = 0 in the chain rule."""
        return self._replay(x, self._prepared, True)


class JacobianPlan:
    """For the trace of a function from a vector to a vector, on the host, whose slots hold ``values``.

    It serves every trace with the same ``structure_of``, whatever its data, and holds none of those.

    ``is_dense(entries)`` says whether a Jacobian with at most so many nonzero entries is wanted as an array,
    which is then column-major. Otherwise it is in CSR form, with the very index arrays of ``pattern``.
    It may raise ``TooDense``, as the plan itself does, before any large array is made.
    """

    def __init__(self, graph: Graph, values: Sequence[Array], is_dense: Callable[[int], bool]) -> None:
        largest = max(
            [
                math.prod(step.shape)
                for slot, step in enumerate(graph.operations)
                if slot not in graph.constants
            ]
        )
        tape = Tape(max(_LEAST_ROOM, _LANES_OF_ROOM * largest))
        source = graph.inputs[0]
        leaves = {slot: tape.constant(graph.constants[slot]) for slot in _structural_slots(graph)}
        data = {
            slot: Node(None, (), graph.operations[slot].shape) for slot in graph.constants.keys() - leaves
        }
        x = Node(None, (), graph.operations[source].shape, varies=True)
        self.pattern: Sparse | None = None
        with np.errstate(all="ignore"):
            value, tangent, guards = differentiated(tape, graph, values, {source: x} | leaves | data)
            self._shape = (math.prod(value.shape), x.shape[0])
            self._places: list[Any] = []
            parts = (
                self._dense_parts(tape, tangent)
                if is_dense(tangent.entries)
                else self._entries(tape, tangent)
            )

        outputs = [*parts, value, *guards]
        prepared = read_at_every_point(tape, outputs)
        self._data_slots = list(data)
        self._setup = Program(tape.setup, list(data.values()), prepared)
        self._is_new_at_each_point = parts[0].varies
        if self._places and is_worth_blocks(self._shape[0]):
            self._program: Any = in_blocks(
                tape.nodes, [x, *prepared], guards, [*parts, value], self._shape[0]
            )
            self._replay = self._columns_in_blocks
        else:
            self._program = Program(tape.nodes, [x, *prepared], outputs)
            self._replay = self._columns if self._places else self._whole

    def on_data_of(self, graph: Graph) -> PlanOnData:
        """Return the replay of a trace that has this plan's structure."""
        with np.errstate(all="ignore"):
            prepared = self._setup([graph.constants[slot] for slot in self._data_slots])
        return PlanOnData(self._replay, prepared)

    def _entries(self, tape: Tape, tangent: Tangent) -> list[Node]:
        """Set the pattern, and return the node of its entries."""
        if tangent.is_zero:
            self.pattern = scipy.sparse.csr_array(self._shape, dtype=bool)
            return [tape.constant(np.zeros(0))]
        patch = merged(tape, as_patches(tangent).patches)
        index_type = scipy.sparse.get_index_dtype(maxval=max(len(patch.rows), *self._shape))
        indptr = np.searchsorted(patch.rows, np.arange(self._shape[0] + 1)).astype(index_type)
        is_entry = np.ones(len(patch.rows), bool)
        self.pattern = scipy.sparse.csr_array(
            (is_entry, patch.columns.astype(index_type), indptr), self._shape
        )
        return [patch.partials]

    def _dense_parts(self, tape: Tape, tangent: Tangent) -> list[Node]:
        """Return the node of Jᵀ; or if each lane is a column, as in a curve fit, those of the lanes."""
        count = self._shape[1]
        if tangent.width == count and is_stack_of_columns(tangent):
            stacks = [columns.array(0).tolist() for columns in tangent.lanes]
            if len(set().union(*stacks)) == count:
                # A number indexes several times as quickly as a list.
                self._places = [stack[0] if len(stack) == 1 else np.array(stack) for stack in stacks]
                return list(tangent.lanes.values())
        tape.most_entries = math.inf  # The caller has asked for a matrix of this size.
        return [dense_stack(tape, tangent, np.arange(count))]

    def _whole(self, x: Array, prepared: list[Array], zero_wins: bool) -> Replayed:
        entries, value, *guards = self._program([x, *prepared], zero_wins)
        if not self._is_new_at_each_point or entries.dtype != np.float64:
            entries = entries.astype(np.float64)
        if self.pattern is None:
            return Replayed(value, np.ascontiguousarray(entries).T, all(guards))
        return Replayed(value, with_entries(self.pattern, entries), all(guards))

    def _columns(self, x: Array, prepared: list[Array], zero_wins: bool) -> Replayed:
        arrays = self._program([x, *prepared], zero_wins)
        columns = np.empty(self._shape[::-1])
        for place, stack in zip(self._places, arrays, strict=False):
            columns[place] = stack
        value, *guards = arrays[len(self._places) :]
        return Replayed(value, columns.T, all(guards))

    def _columns_in_blocks(self, x: Array, prepared: list[Array], zero_wins: bool) -> Replayed:
        guards, blocks = self._program([x, *prepared], zero_wins)
        value = np.empty(self._shape[0])
        columns = np.empty(self._shape[::-1])
        for block, arrays in blocks:
            for place, stack in zip(self._places, arrays, strict=False):
                columns[place, block] = stack
            value[block] = arrays[-1]
        return Replayed(value, columns.T, all(guards))


def structure_of(graph: Graph) -> Structure:
    """Return all of a trace that its plan depends on."""
    structural = _structural_slots(graph)
    description: list[Hashable] = []
    for slot, value in graph.constants.items():
        if slot not in structural:
            description.append(value.dtype)
        elif isinstance(value, np.ndarray):
            description += value.dtype, value.tobytes()
        else:
            description.append(repr(value))  # As text, since 1 == 1.0 and 0.0 == -0.0.
    return Structure(graph, tuple(description))


def _structural_slots(graph: Graph) -> set[int]:
    """Return the constants that a plan builds in: Python's numbers, and indices. The others are data."""
    slots = {slot for slot, value in graph.constants.items() if not hasattr(value, "dtype")}
    for operation in graph.operations:
        if operation.primitive in (take, scatter) and operation.operands[1] in graph.constants:
            slots.add(operation.operands[1])
    return slots


def with_entries(pattern: Sparse, entries: Array) -> Sparse:
    """Return the CSR array with these entries and the pattern's own index arrays, which must be sorted."""
    matrix = scipy.sparse.csr_array((entries, pattern.indices, pattern.indptr), pattern.shape)
    # The constructor makes views of them.
    matrix.indices = pattern.indices
    matrix.indptr = pattern.indptr
    matrix.has_canonical_format = True
    return matrix
