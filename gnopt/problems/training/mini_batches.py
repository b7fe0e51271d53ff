"""Which samples each step takes.

The samples of all ranks are numbered in rank order, and cut into *strata* of as many neighbours as an epoch
has steps. Each epoch shuffles every stratum, and a mini-batch takes one sample from each. So the batches do
not depend on the number of ranks, a rank's share of every batch is in proportion to its samples, and data
that are sorted by class still give batches of all classes.
"""

import math
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.parallel import Communicator


class MiniBatches:
    """Batches of at most ``batch_size`` over all ranks, of which this has ``own_count`` samples.

    Their sizes differ by one at most. Only making this is collective. Indices are arrays of ``xp``.
    """

    def __init__(self, own_count: int, batch_size: int, seed: int, comm: Communicator, xp: Any = np) -> None:
        self.sample_count = comm.total(own_count)
        self.steps_per_epoch = math.ceil(self.sample_count / batch_size)
        self._first = comm.offset(own_count)
        self._own_count = own_count
        self._seed = seed
        self._xp = xp
        self._epoch: int | None = None

    def at(self, step: int) -> tuple[Array, int]:
        """Return the increasing indices of a step's samples among this rank's, and the whole batch's size."""
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        return self._indices[self._bounds[number] : self._bounds[number + 1]], int(self._sizes[number])

    def _shuffle(self, epoch: int) -> None:
        strata_count = math.ceil(self.sample_count / self.steps_per_epoch)
        strata = np.arange(strata_count * self.steps_per_epoch).reshape(strata_count, -1)
        by_step = np.random.default_rng([self._seed, epoch]).permuted(strata, axis=1).T
        self._sizes = (by_step < self.sample_count).sum(axis=1)  # The last stratum may have gaps.

        by_step -= self._first
        is_own = (by_step >= 0) & (by_step < self._own_count)
        self._bounds = [0, *is_own.sum(axis=1).cumsum().tolist()]
        self._indices = self._xp.asarray(by_step[is_own])  # A device gets a whole epoch's at once.
        self._epoch = epoch
