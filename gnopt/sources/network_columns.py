"""One column of a network's Jacobian, by a forward pass that starts where its parameter is used.

A weight of a dense layer or of a convolution changes one unit, by its input. So its tangent starts at the
layer's result. Any other parameter's starts at its own array. What does not depend on the start is skipped.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.primitives.elementwise import add
from gnopt.autodiff.primitives.products import dense
from gnopt.backend import Array, namespace
from gnopt.nn.network import Network
from gnopt.sources.network_layers import GraphLayer, inputs_by_use


@dataclass(frozen=True, eq=False)
class NetworkColumns:
    """For one batch: its ``operations``, the ``inputs`` of its layers, and its ``derivative``."""

    network: Network
    layers: list[GraphLayer]
    operations: list[Operation]
    inputs: dict[int, Array]
    derivative: LinearMap

    def column(self, index: int, group: int, unit: int, column: int) -> Array:
        """Return J's column, of shape (1, *outputs), for a flat index and its place in its group's grid."""
        if group < len(self.layers) and not self.layers[group].parameters.is_entrywise:
            starts = self._starts_at_results(self.layers[group], unit, column)
        else:
            starts = self._start_at_array(index)
        return _pushed_from(
            self.derivative.graph, starts, self.network.dtype, namespace(self.network.parameters)
        )

    def _starts_at_results(self, layer: GraphLayer, unit: int, column: int) -> dict[int, Array]:
        tangent_slots = self.derivative.tangent_slots
        starts = {}
        for slot in tangent_slots.keys() & layer.slots:
            starts[tangent_slots[slot]] = _tangent_of_result(
                self.operations[slot], layer, self.inputs[slot], unit, column
            )
        return starts

    def _start_at_array(self, index: int) -> dict[int, Array]:
        layout = self.network.layout
        name = layout.name_at(index)
        tangent = namespace(self.network.parameters).zeros((1, *layout.shapes[name]), self.network.dtype)
        tangent.reshape(-1)[index - layout.spans[name].start] = 1
        return {self.derivative.graph.inputs[list(layout.shapes).index(name)]: tangent}


def _tangent_of_result(operation: Operation, layer: GraphLayer, x: Array, unit: int, column: int) -> Array:
    """Return the derivative of one use of a layer, with the input x, by one parameter of its grid."""
    xp = namespace(x)
    grid = layer.parameters
    inputs = xp.ones((len(x), math.prod(operation.shape[1:]) // grid.units), x.dtype)
    if column < grid.features:
        inputs = inputs_by_use(operation, layer, x, np.array([column]))[:, :, 0]

    if operation.primitive is dense:  # Its results lie in memory unit by unit.
        by_unit = xp.zeros((grid.units, inputs.size), x.dtype)
        by_unit[unit] = inputs.ravel()
        return by_unit.T.reshape(1, *operation.shape)
    by_sample = xp.zeros((len(x), grid.units, inputs.shape[1]), x.dtype)
    by_sample[:, unit] = inputs
    return by_sample.reshape(1, *operation.shape)


def _pushed_from(derivative: Graph, starts: dict[int, Array], dtype: Any, xp: Any) -> Array:
    """Return the output of a linear graph with zero inputs, if these tangents are added at some slots."""
    operations = derivative.operations
    output = derivative.outputs[0]
    moving = sorted(derivative.dependents(list(starts)) & derivative.live_slots([output]))
    last_users = {operand: slot for slot in moving for operand in operations[slot].operands}
    values: dict[int, Array] = {}

    def value_of(slot: int) -> Array:
        if slot in values:
            return values[slot]
        if slot in derivative.constants:
            return derivative.constants[slot]
        return xp.zeros((1, *operations[slot].shape[1:]), dtype)

    for slot in moving:
        primitive, operands, params, shape = operations[slot]
        terms = [starts[slot]] if slot in starts else []
        incoming = [values[operand] for operand in operands if operand in values]
        if primitive is add and all(term.shape[1:] == shape[1:] for term in incoming):
            terms += incoming
        elif primitive is not None and incoming:
            terms.append(primitive(*map(value_of, operands), **params))
        values[slot] = sum(terms[1:], terms[0])
        for operand in operands:
            if last_users[operand] == slot:
                values.pop(operand, None)
    return values[output] if output in values else xp.zeros((1, *operations[output].shape[1:]), dtype)
