"""The plan by which a traced function's value and Jacobian are computed at any point on the same branches."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from gnopt.autodiff.graph import Graph, Structure
from gnopt.autodiff.primitives.structure import assemble, reshape, scatter, take
from gnopt.autodiff.replay.forms import DenseForm, Replayed, SparseForm
from gnopt.autodiff.replay.forward import differentiated
from gnopt.autodiff.replay.program import Program
from gnopt.autodiff.replay.tangents import MOST_LANES
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array, Sparse

_LEAST_ROOM = 1 << 22
_LANES_OF_ROOM = 2 * MOST_LANES
"""A derivative may have that many entries, or this many for each entry of the largest traced array. One that
needs more is dense, and is better applied direction by direction, or in reverse."""


Replay: TypeAlias = Callable[[Array], Replayed]
"""Off the trace's branches it may raise an error, and anywhere it may meet NumPy's floating-point errors."""


class PlanOnData:
    """The ``Replay`` of one trace."""

    def __init__(self, form: DenseForm | SparseForm, prepared: list[Array]) -> None:
        self._form = form
        self._prepared = prepared

    def __call__(self, x: Array) -> Replayed:
        return self._form([x, *self._prepared], zero_wins=False)

    def with_zero_winning(self, x: Array) -> Replayed:
        """Replay with 0·∞ = 0 in the chain rule."""
        return self._form([x, *self._prepared], zero_wins=True)


class JacobianPlan:
    """For the trace of a function from a vector to a vector, on the host, whose slots hold ``values``.

    It serves every trace with the same ``structure_of``, whatever its data, and holds none of those.

    ``is_dense(entries)`` says whether a Jacobian with at most so many nonzero entries is wanted as an array,
    which is then column-major. Otherwise it is in CSR form, with the very index arrays of ``pattern``.
    It may raise ``TooDense``, as the plan itself does, before any large array is made.
    """

    def __init__(self, graph: Graph, values: Sequence[Array], is_dense: Callable[[int], bool]) -> None:
        shapes = [operation.shape for operation in graph.operations]
        largest = max([math.prod(shape) for slot, shape in enumerate(shapes) if slot not in graph.constants])
        tape = Tape(max(_LEAST_ROOM, _LANES_OF_ROOM * largest))
        source = graph.inputs[0]
        leaves = {slot: tape.constant(graph.constants[slot]) for slot in _structural_slots(graph)}
        data = {slot: Node(None, (), shapes[slot]) for slot in graph.constants.keys() - leaves}
        x = Node(None, (), shapes[source], varies=True)

        by_terms = replace(graph, outputs=_terms(graph))
        with np.errstate(all="ignore"):
            terms, tangents, guards = differentiated(tape, by_terms, values, {source: x} | leaves | data)
            form = DenseForm if is_dense(sum([tangent.entries for tangent in tangents])) else SparseForm
            self._form = form(tape, x, terms, tangents, guards)
        self._data_slots = list(data)
        self._setup = Program(tape.setup, list(data.values()), self._form.prepared)

    @property
    def pattern(self) -> Sparse | None:
        return self._form.pattern if isinstance(self._form, SparseForm) else None

    def adopt_pattern(self, other: Sparse) -> None:
        """Use the index arrays of another pattern if it is the same, so that their analysis stays valid."""
        if not isinstance(self._form, SparseForm):
            return
        own = self._form.pattern
        if np.array_equal(own.indptr, other.indptr) and np.array_equal(own.indices, other.indices):
            self._form.pattern = other

    def on_data_of(self, graph: Graph) -> PlanOnData:
        """Return the replay of a trace that has this plan's structure."""
        with np.errstate(all="ignore"):
            prepared = self._setup([graph.constants[slot] for slot in self._data_slots])
        return PlanOnData(self._form, prepared)


def _terms(graph: Graph) -> list[int]:
    """Return the slots that, flattened and joined, make up the output. Their tangents need not be joined."""
    slot = _unreshaped(graph, graph.outputs[0])
    primitive, operands, params, shape = graph.operations[slot]
    if primitive is assemble and len(shape) == 1:
        ends = list(accumulate(math.prod(graph.operations[operand].shape) for operand in operands))
        in_turn = tuple(((start, end, 1),) for start, end in pairwise([0, *ends]))
        if params["ranges"] == in_turn and ends[-1] == shape[0] and len(operands) > 1:
            return [_unreshaped(graph, operand) for operand in operands]
    return [slot]


def _unreshaped(graph: Graph, slot: int) -> int:
    while graph.operations[slot].primitive is reshape:
        (slot,) = graph.operations[slot].operands
    return slot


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
