"""The derivative of a graph that has been seen before, without applying each operation's rule again.

An optimiser differentiates one function at many points. The function is run and traced at each of them, so
its branches and its data are always the present ones. But if it ran the same operations on the same shapes,
the rules would record the same linear graph, and only the factors would differ. A *plan* keeps that linear
graph, with one graph that computes the factors from the trace's values, and one for the transpose.

A plan does the same arithmetic as ``linearize``, in the same order, and keeps none of the user's arrays.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gnopt.autodiff import singularities
from gnopt.autodiff.graph import Graph, Structure
from gnopt.autodiff.incidents import beyond_doubt
from gnopt.autodiff.linear import LinearMap, chain_rule, factor_slots, linearize, use_plain_products
from gnopt.autodiff.tracer import Recording, Tracer, concrete
from gnopt.backend import Array, is_number, on_device

_CALLS_WITHOUT_PLAN = 2
"""Making a plan adds half to the time of a derivative, which a function that is used once would not repay."""

_KEPT_STRUCTURES = 32
_MOST_OPERATIONS = 1 << 14
"""A plan takes about 1.5 kB for each operation, so these two limit the memory that is kept."""


def derivative_of(graph: Graph, values: Sequence[Array]) -> LinearMap:
    """Return the derivative of a fresh trace, whose slots hold ``values``."""
    plan = _plan_for(graph, values)
    if plan is not None:
        derivative = plan.derivative_at(graph, values)
        if derivative is not None:
            return derivative
    simplified, old_slots = graph.simplified()
    return linearize(simplified, [values[slot] for slot in old_slots])


class _Plan:
    """What the rules make of one structure, at whatever point."""

    def __init__(self, graph: Graph, values: Sequence[Array]) -> None:
        self._transposed: Graph | None = None

        # The rules see a tracer in place of each array, so what they compute from the arrays is recorded.
        recording = Recording()
        numbers = {slot for slot, value in graph.constants.items() if is_number(value)}
        self._array_slots = [slot for slot in range(len(values)) if slot not in numbers]
        traced = list(values)
        for slot in self._array_slots:
            traced[slot] = recording.new_input(concrete(values[slot]))
        graph, old_slots = graph.with_constants({slot: traced[slot] for slot in graph.constants}).simplified()
        with np.errstate(all="ignore"), beyond_doubt():
            linear = chain_rule(graph, [traced[slot] for slot in old_slots], graph.inputs)
        self._constants_from_values, _ = recording.finish(list(linear.graph.constants.values()))

        self._factor_slots = factor_slots(linear.graph)
        if self._traced_constants(values, linear.graph).isdisjoint(self._factor_slots):
            use_plain_products(linear.graph)
        # The constants are named by their slots, and each point brings its own.
        placeholders = dict.fromkeys(linear.graph.constants, np.empty(0))
        self._linear = replace(linear, graph=linear.graph.with_constants(placeholders))

    def derivative_at(self, graph: Graph, values: Sequence[Array]) -> LinearMap | None:
        """Return the derivative, or None at a singular point, which needs the care of ``linearize``."""
        linear = self._linear
        with np.errstate(all="ignore"):
            computed = self._constants_from_values(*[values[slot] for slot in self._array_slots])
        constants = dict(zip(linear.graph.constants, computed, strict=True))
        if not singularities.all_finite([constants[slot] for slot in self._factor_slots], graph, values):
            return None
        here = linear.graph.with_constants(constants)
        return _PlannedMap(here, linear.tangent_slots, linear.complex_slots, plan=self)

    def pull_back(self, cotangent: Array, constants: dict[int, Array]) -> list[Array]:
        if self._transposed is None:
            self._transposed = self._record_transpose(cotangent, constants)
        return self._transposed(cotangent, *constants.values())

    def _traced_constants(self, values: Sequence[Array], linear_graph: Graph) -> set[int]:
        """Return the slots of the constants that an outer recording will trace."""
        program = self._constants_from_values
        inputs = zip(program.inputs, self._array_slots, strict=True)
        traced = program.dependents([place for place, slot in inputs if isinstance(values[slot], Tracer)])
        outputs = zip(program.outputs, linear_graph.constants, strict=True)
        return {slot for place, slot in outputs if place in traced}

    def _record_transpose(self, cotangent: Array, constants: dict[int, Array]) -> Graph:
        """Return the graph from a cotangent and the constants to Jᵀ·g. It takes any number of directions."""
        recording = Recording()
        no_directions = recording.new_input(concrete(cotangent)[:0])
        traced = {slot: recording.new_input(concrete(value)) for slot, value in constants.items()}
        linear = replace(self._linear, graph=self._linear.graph.with_constants(traced))
        return recording.finish(linear.pull_back(no_directions))[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class _PlannedMap(LinearMap):
    plan: _Plan

    def pull_back(self, cotangent: Array) -> list[Array]:
        if self.graph.outputs[0] in self.graph.constants:  # Zeros would be recorded with their directions.
            return super().pull_back(cotangent)
        return self.plan.pull_back(cotangent, self.graph.constants)


@dataclass
class _History:
    """How often one structure has been differentiated, and its plan once it has one."""

    calls: int = 0
    plan: _Plan | None = None


@lru_cache(maxsize=_KEPT_STRUCTURES)
def _history(structure: Structure) -> _History:
    return _History()


def _plan_for(graph: Graph, values: Sequence[Array]) -> _Plan | None:
    """Return the plan for this trace's structure, if it has come up often enough and can have one."""
    if len(graph.operations) > _MOST_OPERATIONS or on_device(concrete(values[graph.inputs[0]])):
        return None
    structure = Structure(graph, _description_of_leaves(graph, values))
    if not structure.has_fixed_rules:
        return None
    history = _history(structure)
    history.calls += 1
    if history.plan is None and history.calls > _CALLS_WITHOUT_PLAN:
        history.plan = _Plan(graph, values)
    return history.plan


def _description_of_leaves(graph: Graph, values: Sequence[Array]) -> Hashable:
    """Return all that the rules can tell apart besides the operations: numbers, and the types of arrays."""
    description: list[object] = []
    for slot in graph.inputs:
        description += type(values[slot]), values[slot].dtype
    for value in graph.constants.values():
        # A number is given as text, since 0.0 == -0.0.
        description += type(value), repr(value) if is_number(value) else value.dtype
    return tuple(description)
