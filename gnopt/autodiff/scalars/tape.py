"""The value and the Jacobian of a tape, at any point where its branches hold.

A Jacobian takes three steps. A kernel computes every value. The slopes of all instructions of one kind then
come from a single call of their primitive's own rule, on vectors. A second kernel applies the chain rule.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.replay import Replayed
from gnopt.autodiff.scalars import interpreter
from gnopt.autodiff.scalars.expansion import FIRST_INPUT, Expansion, expanded
from gnopt.autodiff.scalars.instructions import Unsuited
from gnopt.autodiff.scalars.interpreter import Code
from gnopt.autodiff.tracer import PRIMITIVES
from gnopt.backend import Array, Indices, batches

_FEWEST_OPERATIONS = 200
"""A shorter graph is quick enough on whole arrays, and does not repay loading the kernels."""

_REGISTERS_PER_OPERATION = 64
"""A register costs about a hundredth of an operation on arrays, so larger arrays are best left whole."""

_MOST_REGISTERS = 1 << 23
"""They take about a gigabyte. Beyond that a tape may only be a few times as long as its graph is already."""

_DIRECTIONS_AT_ONCE = 8
"""A register's tangents then fill one cache line."""

_CONSTANT_SLOPES = {Code.add, Code.subtract, Code.negative}
_TWO_OPERANDS = {Code.add, Code.subtract, Code.multiply, Code.divide, Code.scale, Code.power, Code.maximum}
_TWO_OPERANDS |= {Code.minimum, Code.remainder, Code.hypot, Code.arctan2}


class _Kind(NamedTuple):
    """The instructions with one code whose operand on one ``side`` has a tangent, and their operands."""

    code: Code
    side: int
    members: Indices
    operands: list[Indices]


class ScalarTape:
    """A function of one array, as instructions on single numbers. Where 0·∞ arises, its J has NaN."""

    def __init__(self, expansion: Expansion, input_size: int) -> None:
        self._instructions = expansion.instructions
        self._outputs = expansion.outputs
        self._guarded = expansion.guarded
        self._inputs = slice(FIRST_INPUT, FIRST_INPUT + input_size)
        self._leaf_count = len(expansion.leaves)
        count = len(self._instructions.codes)
        self._values = np.concatenate([expansion.leaves, np.zeros(count)])
        self._slopes = np.zeros((2, count))
        self._tangents = np.zeros((len(self._values), min(input_size, _DIRECTIONS_AT_ONCE)))

        kinds = self._moving_kinds()
        self._kinds = [kind for kind in kinds if kind.code not in _CONSTANT_SLOPES]
        self._find_slopes([kind for kind in kinds if kind.code in _CONSTANT_SLOPES])

    def value_at(self, x: Array) -> Array | None:
        """Return the flat output, or None where the function takes another branch."""
        return self._values[self._outputs] if self._run(x) else None

    def __call__(self, x: Array) -> Replayed:
        """Return the flat output, and J as (outputs, inputs)."""
        branches_hold = self._run(x)
        self._find_slopes(self._kinds)

        columns = np.empty((x.size, len(self._outputs)))
        width = self._tangents.shape[1]
        for part in batches(x.size, width):
            self._tangents[self._inputs] = np.eye(x.size, width, -part.start)
            interpreter.push_forward(*self._instructions, self._slopes, self._tangents)
            columns[part] = self._tangents[self._outputs, : part.stop - part.start].T
        return Replayed(self._values[self._outputs], columns.T, branches_hold)

    def _run(self, x: Array) -> bool:
        """Fill the registers, and return whether the branches hold."""
        self._values[self._inputs] = x.ravel()
        interpreter.evaluate(*self._instructions, self._values)
        found, expected = self._values[self._guarded]
        return np.array_equal(found, expected, equal_nan=True)

    def _moving_kinds(self) -> list[_Kind]:
        codes, left, right = self._instructions
        moves = np.zeros(len(self._values), bool)
        moves[self._inputs] = True
        interpreter.mark_moving(codes, left, right, self._values, moves)
        moving_codes = codes * moves[self._leaf_count :]  # No code is zero.
        kinds = []
        for number in np.flatnonzero(np.bincount(moving_codes)[1:]) + 1:
            code = Code(int(number))
            alike = np.flatnonzero(moving_codes == number)
            sides = [left, right] if code in _TWO_OPERANDS else [left]
            for side, registers in enumerate(sides):
                members = alike[moves[registers[alike]]]
                kinds.append(_Kind(code, side, members, [operand[members] for operand in sides]))
        return kinds

    def _find_slopes(self, kinds: list[_Kind]) -> None:
        """A slope is the tangent that the rule gives if that operand alone has a tangent, of 1."""
        results = self._values[self._leaf_count :]
        with np.errstate(all="ignore"):
            for code, side, members, operands in kinds:
                tangents: list[Array | None] = [None] * len(operands)
                tangents[side] = np.ones((1, len(members)))
                arguments = [self._values[registers] for registers in operands]
                slopes = PRIMITIVES[code.name].linearize(tangents, results[members], *arguments)
                self._slopes[side, members] = slopes


def scalar_tape(graph: Graph, values: Sequence[Array]) -> ScalarTape | None:
    """Return the tape of a trace with one input, or None unless it is long and its arrays are small."""
    length = len(graph.operations)
    x = values[graph.inputs[0]]
    if length < _FEWEST_OPERATIONS or x.dtype != np.float64 or not x.size:
        return None
    most_registers = min(_REGISTERS_PER_OPERATION * length, _MOST_REGISTERS + 4 * length)
    try:
        return ScalarTape(expanded(graph, values, most_registers), x.size)
    except Unsuited:
        return None
