"""A trace that does not keep all its long vectors.

A recording holds the value of every slot, which on long data is several times the memory of the Jacobian.
A plan needs only their types. So they are dropped soon after use, and computed again if they are asked for.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.backend import Array

LONG_VECTOR = 1 << 17
"""A megabyte of float64."""

_LATEST = 2
"""Most values are read once. Of those that have been read, a formula seldom goes back to more than this."""


def forgetful(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return the same function of a traced x, whose recording then holds ``_RecentValues``."""

    def run(x: Any) -> Array:
        recording, _ = x.place()
        recording.values = _RecentValues(recording.values, recording.operations)
        return function(x)

    return run


class _RecentValues(list[Array]):
    """Indexing gives a slot's value. Iterating gives, for one that is dropped, zeros that take no memory."""

    def __init__(self, values: list[Array], operations: list[Operation]) -> None:
        super().__init__(values)
        self._operations = operations
        self._latest: deque[int] = deque()
        self._dropped: set[int] = set()
        self._recomputed = 0

    def append(self, value: Array) -> None:
        super().append(value)
        for operand in self._operations[len(self) - 1].operands:
            self._note_use(operand)

    def __getitem__(self, slot: Any) -> Any:
        pending = [slot] if slot in self._dropped else []
        while pending:
            primitive, operands, params, _ = self._operations[pending[-1]]
            missing = self._dropped.intersection(operands)
            if missing:
                pending.append(min(missing))
                continue
            assert primitive is not None
            found = pending.pop()
            self[found] = primitive(*map(super().__getitem__, operands), **params)
            self._dropped.remove(found)
            self._recomputed += 1
            for operand in operands:
                self._note_use(operand)
        return super().__getitem__(slot)

    def _note_use(self, slot: int) -> None:
        """Count a slot among the latest if it could be dropped, and drop the oldest of those."""
        primitive, _, _, shape = self._operations[slot]
        if primitive is None or not (primitive.elementwise and primitive.has_fixed_rule):
            return
        # A function that keeps going back to old values must not take quadratic time.
        if len(shape) != 1 or shape[0] < LONG_VECTOR or self._recomputed > len(self):
            return
        if slot in self._latest or slot in self._dropped:
            return
        self._latest.append(slot)
        if len(self._latest) > _LATEST:
            oldest = self._latest.popleft()
            value = super().__getitem__(oldest)
            self[oldest] = np.broadcast_to(np.zeros((), value.dtype), value.shape)
            self._dropped.add(oldest)
