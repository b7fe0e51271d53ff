"""The A of K = AᵀA as one matrix, although each rank holds only its own rows."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from gnopt.backend import PANEL_ENTRIES, Array, batches, to_host
from gnopt.matrices.base import Matrix
from gnopt.matrices.jacobian import KroneckerFactors, StackedJacobian


class WholeJacobian:
    """The ranks' rows, one below the other in rank order. ``own`` is this rank's, ``K.jacobian``.

    Whatever is not named "own" is about all the rows, and is the same on every rank. Its use is collective.
    """

    def __init__(self, K: Matrix) -> None:
        assert K.jacobian is not None
        self.own = K.jacobian
        self._comm = K.comm

    @cached_property
    def row_count(self) -> int:
        return self._comm.total(self.own.shape[0])

    @cached_property
    def own_rows(self) -> slice:
        """Where this rank's rows are among all."""
        first = self._comm.offset(self.own.shape[0])
        return slice(first, first + self.own.shape[0])

    def apply_transpose(self, own_vectors: Array) -> Array:
        """Return Aᵀ·U, of shape (p, k), given this rank's rows of U."""
        return self._comm.sum_of(lambda: self.own.apply_transpose(own_vectors))

    def to_dense(self) -> Array:
        """Return A on the host."""
        no_rows = np.zeros((0, self.own.shape[1]))
        return self._comm.join_of(lambda: np.concatenate([no_rows, *self.own_dense_rows()]))

    def own_dense_rows(self) -> Iterator[Array]:
        """Yield this rank's rows on the host, a few at a time. This does not communicate."""
        panels = self.own.panels if isinstance(self.own, StackedJacobian) else [self.own]
        for panel in panels:
            for part in batches(panel.shape[0], PANEL_ENTRIES // max(panel.shape)):
                yield to_host(panel.rows(np.arange(part.start, part.stop)).to_dense())

    # The sums over rows that ``Jacobian`` describes

    def kronecker_factors(self, rows: int | None = None) -> list[KroneckerFactors]:
        """If ``rows`` is given, the sums may be estimated from at least so many independent rows."""
        draws = None
        if rows is not None and self.own.gains_from_a_sketch():
            distinct_samples = len(np.unique(self._comm.join_of(self.own.sample_hashes)))
            draws = math.ceil(rows / max(distinct_samples, 1))
        sides = self._comm.sum_all([side for layer in self.own.kronecker_factors(draws) for side in layer])
        return list(map(KroneckerFactors, sides[::2], sides[1::2]))

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> Sequence[Array]:
        return self._comm.sum_all(self.own.kronecker_diagonals(bases))

    def unit_blocks(self) -> list[Array]:
        # They are large, so each is summed where it lies.
        return [self._comm.sum(blocks, copy=False) for blocks in self.own.unit_blocks()]
