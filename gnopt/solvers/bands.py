"""How the rows of a factor, or of a symmetric matrix, are dealt out to the ranks."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.parallel import Communicator

_LOWEST = 8
_ALONE = 1024
_SHARED = 256


class Bands:
    """Bands of rows go to ranks 0, 1, …, n − 1, n − 1, …, 1, 0, so that all get like shares of a triangle.

    A rank holds its rows as one array. Of a symmetric matrix, only the upper triangle need be filled.
    """

    def __init__(self, count: int, comm: Communicator | None = None, height: int | None = None) -> None:
        self.count, self.comm = count, comm or Communicator()
        turns = max(1, round(count / (2 * self.comm.size * _SHARED)))
        even = max(_LOWEST, -(-count // (2 * self.comm.size * turns)))
        self.height = _ALONE if self.comm.size == 1 else height or even

    def owners(self, rows: Indices) -> Indices:
        turn = rows // self.height % (2 * self.comm.size)
        return np.minimum(turn, 2 * self.comm.size - 1 - turn)

    @cached_property
    def mine(self) -> Indices:
        return np.flatnonzero(self.owners(np.arange(self.count)) == self.comm.rank)

    @cached_property
    def _bands(self) -> list[tuple[slice, int, slice]]:
        ends = [*range(0, self.count, self.height), self.count]
        owners, local = self.owners(np.array(ends)).tolist(), np.searchsorted(self.mine, ends).tolist()
        return [(slice(*ends[k : k + 2]), owners[k], slice(*local[k : k + 2])) for k in range(len(ends) - 1)]

    def __iter__(self) -> Iterator[tuple[slice, int, slice]]:
        """Each band's rows, its owner, and its place among this rank's rows, which may be empty."""
        return iter(self._bands)

    def joined(self, own: Array) -> Array:
        """All ranks' rows of a vector or a matrix, in order, on every rank."""
        if self.comm.size == 1:
            return own
        (whole := namespace(own).zeros((self.count, *own.shape[1:]), own.dtype))[self.mine] = own
        return self.comm.sum(whole)

    def principal(self, S: Array, indices: Indices) -> tuple[Array, "Bands"]:
        """The symmetric S on these distinct indices, dealt out anew."""
        xp, new = namespace(S), Bands(len(indices), self.comm)
        here = np.flatnonzero(self.owners(indices) == self.comm.rank)
        # An entry lies with the earlier of its two indices. Both halves below bring a diagonal one.
        known = S[np.searchsorted(self.mine, indices[here])][:, indices]
        known = xp.where(xp.asarray(indices[here, None]) <= xp.asarray(indices), known, 0)
        known[np.arange(len(here)), here] /= 2
        result = xp.empty((len(new.mine), len(indices)), S.dtype)
        for rows, _, local in new:
            band, inside = (
                xp.zeros_like(S, shape=(rows.stop - rows.start, len(indices))),
                slice(*np.searchsorted(here, [rows.start, rows.stop])),
            )
            band[:, here] = known[:, rows].T
            band[here[inside] - rows.start] += known[inside]
            result[local] = self.comm.sum(band)[: local.stop - local.start]
        return result, new
