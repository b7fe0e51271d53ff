"""Which rank takes the step of each block, and how its results reach the others.

Every rank has the whole gradient, but only a block's owner rotates it and keeps its moments up to date. The
results travel in one sum, to which the other ranks add zeros, however many blocks and ranks there are.
"""

import math
from collections.abc import Sequence

import numpy as np

from gnopt.backend import Array
from gnopt.optimize.eigenbasis.arrays import Arrays
from gnopt.parallel import Communicator
from gnopt.tensors import as_array, like


class Owners:
    """Deals out blocks of these ``sizes``: the largest first, each to the rank that has the least so far."""

    def __init__(self, sizes: Sequence[int], arrays: Arrays, comm: Communicator) -> None:
        self._arrays = arrays
        self._comm = comm
        self._own_positions = set()
        loads = np.zeros(comm.size)
        for position in np.argsort(np.negative(sizes), kind="stable").tolist():
            owner = loads.argmin()
            loads[owner] += sizes[position]
            if owner == comm.rank:
                self._own_positions.add(position)

    def is_own(self, position: int) -> bool:
        return position in self._own_positions

    def agreed_numbers(self, of_first: list[float], by_block: list[float]) -> list[float]:
        """Return rank 0's numbers ``of_first``, followed by each block's number as its owner has it."""
        if self._comm.size == 1:
            return of_first + by_block
        is_own = [self._comm.rank == 0] * len(of_first) + list(map(self.is_own, range(len(by_block))))
        numbers: list[float] = self._comm.sum(np.where(is_own, of_first + by_block, 0.0)).tolist()
        return numbers

    def spread(self, by_block: Sequence[Sequence[Array]]) -> None:
        """Overwrite each block's arrays with its owner's."""
        if self._comm.size == 1:
            return
        places = []
        length = 0
        for position, arrays in enumerate(by_block):
            for array in arrays:
                size = math.prod(array.shape)
                places.append((position, array, slice(length, length + size)))
                length += size

        message = self._arrays.zeros(length)
        for position, array, place in places:
            if self.is_own(position):
                message[place] = array.reshape(-1)
        message = like(self._comm.sum(as_array(message), copy=False), message)
        for position, array, place in places:
            if not self.is_own(position):
                array[...] = message[place].reshape(array.shape)
