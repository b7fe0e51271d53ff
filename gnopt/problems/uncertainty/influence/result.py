"""What an influence job gives when a plain array would not say all, and how the largest are picked."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.parallel import Communicator


@dataclass(frozen=True, eq=False)
class Influences:
    """The ``values`` of ``influence`` or ``self_influence``, with their measured relative ``error``.

    The error is 0 for exact values. After ``top=k``, ``values`` has k rows, from the largest magnitude down,
    and ``indices`` says which training sample each entry belongs to. Otherwise ``indices`` is None.
    """

    values: Array = field(repr=False)
    error: float
    indices: Array | None = field(default=None, repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype, copy=copy)


def largest_rows(own_table: Array, count: int, comm: Communicator) -> tuple[Array, Array]:
    """Return each column's ``count`` entries of the largest magnitude on any rank, and their rows.

    Both are on the host, and the same on every rank. Rows are numbered over all ranks.
    """
    table = to_host(own_table)
    own_rows = _largest_first(table, count)
    values = comm.join(np.take_along_axis(table, own_rows, axis=0))
    rows = comm.join(own_rows + comm.offset(len(table)))
    best = _largest_first(values, count)
    return np.take_along_axis(values, best, axis=0), np.take_along_axis(rows, best, axis=0)


def _largest_first(table: Array, count: int) -> Array:
    # A stable sort gives a tie to the earlier sample, at any number of ranks.
    return np.argsort(-abs(table), axis=0, kind="stable")[:count]
