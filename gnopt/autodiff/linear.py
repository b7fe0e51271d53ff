"""The derivative of a graph at a point: again a graph, linear in its inputs, which can be transposed.

Each primitive y = f(x₁, …, xₘ) has one rule, for its tangent ẏ = Σₖ ∂f/∂xₖ·ẋₖ. ``chain_rule`` applies those
rules along a graph, and records only what they do to the tangents. Whatever depends on the point alone, such
as the cos x in the rule for sin x, is computed once and kept as a constant *factor*. The record is a product
J = Lₙ⋯L₁ of a few kinds of linear operation: sums, slices, and products with a factor.

Forward mode runs that record. Reverse mode runs Jᵀ = L₁ᵀ⋯Lₙᵀ, so only the linear primitives need a transpose,
and no primitive needs a second derivative rule. The rules are written in primitives, so an outer recording
can trace all of this, which gives every higher order.

This follows Radul, Paszke, Frostig, Johnson and Maclaurin, "You Only Linearize Once: Tangents Transpose to
Gradients" (2023).

A complex value is a pair of real ones, so every map is linear over the reals. Transposes are taken under the
pairing Re Σ g·t, without conjugates: multiplying by a complex factor is its own transpose, and the cotangent
of a real value is the real part of what arrives there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gnopt.autodiff import singularities
from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.primitives.elementwise import multiply, scale
from gnopt.autodiff.primitives.structure import Region, assemble, real
from gnopt.autodiff.tracer import Primitive, Recording, Tracer, concrete, is_complex
from gnopt.backend import Array, namespace
from gnopt.errors import TracingError

_PRODUCTS = {scale, *singularities.PRODUCTS}


@dataclass(frozen=True, eq=False)
class LinearMap:
    """The Jacobian J of a graph's output at one point, applied without repeating the forward pass.

    Every tangent and cotangent has a leading axis that holds many directions at once.
    ``tangent_slots`` maps each slot of the forward graph that has a tangent to its slot in ``graph``.
    There is a ``witness`` only if some factor is not finite; ``singularities`` explains it.
    """

    graph: Graph
    tangent_slots: dict[int, int]
    complex_slots: set[int]
    witness: "LinearMap | None" = None

    def push_forward(self, *tangents: Array) -> Array:
        """Return J·t, shaped (directions, *output.shape), from one tangent for each input."""
        output = self.graph.outputs[0]
        if output in self.graph.constants:
            return _zeros(tangents[0], self.graph.operations[output].shape[1:])
        if self.witness is None:
            return self.graph(*tangents)[0]
        with np.errstate(all="ignore"):
            witnessed = self.witness.push_forward(*map(concrete, tangents))
            return singularities.undetermined_as_nan(self.graph(*tangents)[0], witnessed)

    def pull_back(self, cotangent: Array) -> list[Array]:
        """Return Jᵀ·g for each input, shaped (directions, *input.shape)."""
        return self._carry_back(cotangent, self.graph.outputs[0], self.graph.inputs)

    def sensitivities(self, cotangent: Array, source: int, targets: Sequence[int]) -> list[Array]:
        """Carry a cotangent from one slot of the forward graph back to others, and no further."""
        slots = self.tangent_slots
        if source not in slots:  # A piecewise constant step, such as a sign, comes before it.
            return [_zeros(cotangent, self.graph.operations[slots[target]].shape[1:]) for target in targets]
        return self._carry_back(cotangent, slots[source], [slots[target] for target in targets])

    def _carry_back(self, seed: Array, source: int, targets: Sequence[int]) -> list[Array]:
        if self.witness is None:
            return self._transpose(seed, source, targets)
        with np.errstate(all="ignore"):
            results = self._transpose(seed, source, targets)
            witnessed = self.witness._transpose(concrete(seed), source, targets)
            return list(map(singularities.undetermined_as_nan, results, witnessed))

    def _transpose(self, seed: Array, source: int, targets: Sequence[int]) -> list[Array]:
        """Run the operations backwards from ``source``, each as its transpose, as far as the targets."""
        operations = self.graph.operations
        constants = self.graph.constants
        needed = self.graph.dependents(targets)
        found: dict[int, Array | None] = dict.fromkeys(targets)
        pending = {source: _Sum(seed)}
        for slot in range(source, -1, -1):
            if slot not in pending:
                continue
            primitive, operands, params, shape = operations[slot]
            cotangent = pending.pop(slot).total(shape[1:])
            if self.complex_slots and slot not in self.complex_slots and is_complex(cotangent):
                cotangent = real(cotangent)
            if slot in found:
                found[slot] = cotangent
            # A transpose sees the factors themselves, but of a tangent only the operation, for its shape.
            arguments = [constants[other] if other in constants else operations[other] for other in operands]
            for position, operand in enumerate(operands):
                if operand not in needed:
                    continue
                if primitive is None or primitive.transpose is None:
                    raise TracingError(f"{primitive} was applied to a tangent, but is not linear")
                term = primitive.transpose(cotangent, position, arguments, **params)
                pending.setdefault(operand, _Sum()).add(term)
        results = []
        for slot in targets:
            result = found[slot]
            if result is None:  # The source does not depend on this target.
                result = _zeros(seed, operations[slot].shape[1:])
            results.append(result)
        return results


def linearize(
    graph: Graph, values: Sequence[Array], inputs: Sequence[int] | None = None, *, finite_data: bool = False
) -> LinearMap:
    """Return the derivative of ``graph``, whose slots hold ``values``, in these inputs (by default all).

    ``finite_data`` says that the inputs and constants are known to be finite, which saves a pass over them.
    """
    inputs = inputs or graph.inputs
    with np.errstate(all="ignore"):
        linear = chain_rule(graph, values, inputs)
        slots = factor_slots(linear.graph, {scale} if finite_data else _PRODUCTS)
        factors = [linear.graph.constants[slot] for slot in slots]
        if not singularities.all_finite(factors, graph, values):
            plain_values = [concrete(value) for value in values]
            witness = _witness(graph, plain_values, inputs)
            return replace(linear, graph=singularities.careful(linear.graph), witness=witness)
    # Traced factors are being recorded, and may not be finite when that record is replayed.
    if not any(isinstance(factor, Tracer) for factor in factors):
        use_plain_products(linear.graph)
    return linear


def chain_rule(graph: Graph, values: Sequence[Array], inputs: Sequence[int]) -> LinearMap:
    """Record what each operation's rule does to the tangents, whether or not its factors are finite."""
    recording = Recording(of_tangents=True)
    tangents = {slot: recording.new_input(_no_directions(values[slot])) for slot in inputs}
    for slot in sorted(graph.live_slots(graph.outputs)):
        primitive, operands, params, _ = graph.operations[slot]
        if primitive is None or tangents.keys().isdisjoint(operands):
            continue
        incoming = [tangents.get(operand) for operand in operands]
        arguments = [values[operand] for operand in operands]
        tangent = primitive.linearize(incoming, values[slot], *arguments, **params)
        if tangent is not None:
            tangents[slot] = tangent
    output = graph.outputs[0]
    result = tangents[output] if output in tangents else _no_directions(values[output])
    derivative, _ = recording.finish([result])
    tangent_slots = {slot: tangent.place()[1] for slot, tangent in tangents.items()}
    return LinearMap(derivative, tangent_slots, recording.complex_slots)


def _witness(graph: Graph, values: Sequence[Array], inputs: Sequence[int]) -> LinearMap:
    here = chain_rule(graph, values, inputs)
    nearby = chain_rule(graph, singularities.nearby_values(graph, values, inputs, here.tangent_slots), inputs)
    kinks = singularities.roots_of_stationary_values(graph, values, here.graph, here.tangent_slots)
    factors = singularities.witness_factors(here.graph, nearby.graph, kinks)
    return replace(here, graph=singularities.careful(replace(here.graph, constants=factors)))


def factor_slots(derivative: Graph, products: set[Primitive] = _PRODUCTS) -> list[int]:
    """Return the slots of the constants by which these primitives multiply tangents."""
    slots = []
    for operation in derivative.operations:
        if operation.primitive in products:
            for operand in operation.operands[:2]:
                if operand in derivative.constants:
                    slots.append(operand)
    return slots


def use_plain_products(derivative: Graph) -> None:
    """Where every factor is finite, 0·∞ cannot arise, and ``multiply`` is faster than ``scale``."""
    for slot, operation in enumerate(derivative.operations):
        if operation.primitive is scale:
            derivative.operations[slot] = Operation(multiply, *operation[1:])


class _Sum:
    """The terms of one cotangent. Regions are added together at the end, so that n entries cost O(n)."""

    def __init__(self, dense: Array | None = None) -> None:
        self.dense = dense
        self.regions: list[Region] = []

    def add(self, term: Array | Region) -> None:
        if isinstance(term, Region):
            self.regions.append(term)
        elif self.dense is None:
            self.dense = term
        else:
            self.dense = self.dense + term

    def total(self, shape: tuple[int, ...]) -> Array:
        if self.regions:
            whole = tuple((0, length, 1) for length in shape)
            ranges = tuple(whole[: len(shape) - len(part.ranges)] + part.ranges for part in self.regions)
            self.add(assemble(*[part.values for part in self.regions], ranges=ranges, shape=shape))
        assert self.dense is not None
        return self.dense


def _no_directions(value: Array) -> Array:
    """Return a tangent with no directions. It costs nothing to compute with, but has a shape and a dtype."""
    plain = concrete(value)
    xp = namespace(plain)
    array = xp.asarray(plain)
    return xp.zeros((0, *array.shape), array.dtype)


def _zeros(like: Array, shape: tuple[int, ...]) -> Array:
    """Return zeros of this shape for each of the directions that ``like`` has."""
    return namespace(concrete(like)).zeros((like.shape[0], *shape), like.dtype)
