"""Writing instructions, many at a time. The operands and results here are arrays of register numbers."""

from typing import NamedTuple

import numpy as np

from gnopt.autodiff.scalars.interpreter import Code
from gnopt.backend import Array, Indices

ZERO = np.array(0)
ONE = np.array(1)
"""The first two registers hold these numbers."""


class Unsuited(Exception):
    """The graph has an operation that no instructions stand for, or is better run on whole arrays."""


class Instructions(NamedTuple):
    codes: Array
    left: Indices
    right: Indices


class Writer:
    """Collects instructions, whose registers it numbers from ``first`` on, up to a ``limit``.

    The leading axis of every array runs over ``slots``, the operations that are being spelt out together.
    """

    def __init__(self, first: int, limit: int) -> None:
        self.slots: Indices = np.zeros(0, np.intp)
        self._next = first
        self._limit = limit
        self._written = [Instructions(np.zeros(0, np.uint8), self.slots, self.slots)]
        self._owners = [self.slots]

    def written(self) -> tuple[Instructions, Indices]:
        """Return all instructions in the order of their registers, and the slot that each one is for."""
        columns = zip(*self._written, strict=True)
        return Instructions(*map(np.concatenate, columns)), np.concatenate(self._owners)

    def require_room(self, count: int) -> None:
        if self._next + count > self._limit:
            raise Unsuited

    def apply(self, code: Code, *operands: Indices) -> Indices:
        """Return the results of one function of one or two operands, which are broadcast."""
        left, right = np.broadcast_arrays(operands[0], operands[-1])
        self.require_room(left.size)
        results = np.arange(self._next, self._next + left.size).reshape(left.shape)
        self._next += left.size
        self._written.append(
            Instructions(np.full(left.size, code, np.uint8), left.flatten(), right.flatten())
        )
        self._owners.append(self.slots.repeat(left.size // len(self.slots)))
        return results

    def running(self, code: Code, start: Indices, terms: Indices) -> Indices:
        """Return the running sums or products along the last axis, from ``start``."""
        self.require_room(terms.size)
        earlier = np.arange(self._next - 1, self._next - 1 + terms.size).reshape(terms.shape)
        earlier[..., :1] = start
        return self.apply(code, earlier, terms)

    def total(self, terms: Indices) -> Indices:
        """Return the sums along the last axis."""
        if terms.shape[-1] == 0:
            return np.full(terms.shape[:-1], ZERO)
        if terms.shape[-1] == 1:
            return terms[..., 0]
        return self.running(Code.add, terms[..., :1], terms[..., 1:])[..., -1]

    def select(self, condition: Indices, a: Indices, b: Indices) -> Indices:
        """Return ``where(condition, a, b)``, as a sum in which zero wins over the branch that is dropped."""
        is_false = self.apply(Code.logical_not, condition)
        is_true = self.apply(Code.logical_not, is_false)
        return self.apply(Code.add, self.apply(Code.scale, is_true, a), self.apply(Code.scale, is_false, b))
