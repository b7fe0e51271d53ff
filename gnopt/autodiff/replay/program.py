"""The calls of a tape that some results need, ready to be run many times."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from gnopt.autodiff.primitives.elementwise import scale
from gnopt.autodiff.replay.tape import CHAIN_PRODUCT, Node, Tape
from gnopt.backend import Array, batches

BLOCK = 1 << 14
"""Long vectors are worked on in blocks of this many entries, a few of which fit a core's second cache."""


class Program:
    """Computes ``outputs`` from ``inputs``. Each array is dropped after its last use."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        # Going backwards, an array is first met at its last use, and gives up its register where it is made.
        registers = {node: register for register, node in enumerate(inputs)}
        self._start: list[Any] = [None] * len(inputs)
        vacant: list[int] = []

        def register_of(node: Node) -> int:
            register = registers.get(node)
            if register is None:
                if vacant and node.function is not None:
                    register = vacant.pop()
                else:
                    register = len(self._start)
                    self._start.append(node.value)
                registers[node] = register
            return register

        self._outputs = list(map(register_of, outputs))
        self._steps: list[tuple[Any, int, int, Any, int]] = []
        for node in reversed(nodes):
            target = registers.get(node)
            if target is None or target < len(inputs):
                continue
            vacant.append(target)
            first, *others = map(register_of, node.operands)
            second = others[0] if len(others) == 1 else others
            self._steps.append((node.function, len(others), first, second, target))
        self._steps.reverse()

    def __call__(self, inputs: Sequence[Array], zero_wins: bool = False) -> list[Array]:
        """With ``zero_wins``, 0·∞ is 0 in the products of the chain rule."""
        steps = self._careful_steps if zero_wins else self._steps
        values = self._start.copy()
        values[: len(inputs)] = inputs
        for function, others, first, second, target in steps:
            if others == 1:
                values[target] = function(values[first], values[second])
            elif others == 0:
                values[target] = function(values[first])
            else:
                values[target] = function(values[first], *[values[register] for register in second])
        return [values[register] for register in self._outputs]

    @cached_property
    def _careful_steps(self) -> list[Any]:
        return [(scale if function is CHAIN_PRODUCT else function, *rest) for function, *rest in self._steps]


def read_at_every_point(tape: Tape, outputs: Sequence[Node]) -> list[Node]:
    """Return the data, and the results of the tape's setup, from which the rest computes these outputs."""
    needed = dict.fromkeys(outputs)
    for node in reversed(tape.nodes):
        if node in needed:
            for operand in node.operands:
                needed[operand] = None
    return [node for node in needed if not node.varies and node.value is None]


class BlockProgram:
    """Computes the arrays ``whole``, and those ``by_row`` block by block.

    The last axis of the latter has ``rows`` entries, or is broadcast. The entrywise calls that lead to them,
    and to nothing else, are run on one block at a time, so that no long array is made.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        whole: Sequence[Node],
        by_row: Sequence[Node],
        rows: int,
    ) -> None:
        needed_whole = set(whole)
        needed_by_row = set(by_row)
        blocked = []
        for node in reversed(nodes):
            if node in needed_whole or node in needed_by_row:
                is_blocked = node not in needed_whole and node.is_entrywise and node.shape[-1:] == (rows,)
                (needed_by_row if is_blocked else needed_whole).update(node.operands)
                if is_blocked:
                    blocked.append(node)
        blocked.reverse()
        sources = list(needed_by_row.difference(blocked))
        self._rows = rows
        self._are_long = [source.shape[-1:] == (rows,) for source in sources]
        self._before = Program(nodes, inputs, [*sources, *whole])
        self._on_block = Program(blocked, sources, by_row)

    def __call__(
        self, inputs: Sequence[Array], zero_wins: bool
    ) -> tuple[list[Array], Iterator[tuple[slice, list[Array]]]]:
        """Return the whole arrays, and an iterator over each block of rows with its part of the others."""
        arrays = self._before(inputs, zero_wins)
        count = len(self._are_long)
        return arrays[count:], self._blocks(arrays[:count], zero_wins)

    def _blocks(self, sources: list[Array], zero_wins: bool) -> Iterator[tuple[slice, list[Array]]]:
        for block in batches(self._rows, BLOCK):
            parts = [
                a[..., block] if is_long else a for a, is_long in zip(sources, self._are_long, strict=True)
            ]
            yield block, self._on_block(parts, zero_wins)
