"""All that a fit remembers of the points it has passed through."""

import math
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.fitting import extended_trail

# A scale follows its column's norm down by this factor a step, and stays within this multiple of it.
_FORGETTING = 0.9
_LARGEST_LAG = 1e6


class Bend(NamedTuple):
    """A step of this scaled ``length`` had an acceleration of ``sharpness`` times that."""

    sharpness: float
    length: float


UNMEASURED = Bend(sharpness=math.inf, length=0.0)


class Trail(NamedTuple):
    """``sizes`` has the rows ``scales``, ``peak_norms`` and ``extents``, with an entry for each parameter.

    ``best_rank`` is the highest clear rank of J, over so many ``points``.
    ``restrained`` marks the parameters whose leaps had to be damped in the last step, if any had.
    ``bend`` is the latest that was measured.
    """

    start: Array
    sizes: Array
    best_rank: int
    points: int
    restrained: Array | None
    bend: Bend

    @classmethod
    def starting_at(cls, x0: Array) -> "Trail":
        return cls(x0, np.zeros((3, len(x0))), best_rank=0, points=0, restrained=None, bend=UNMEASURED)

    def through(
        self, x: Array, norms: Array, restrained: Array | None = None, bend: Bend = UNMEASURED
    ) -> "Trail":
        """Return the trail once it has reached x, where J's columns have these norms."""
        sizes = extended_trail(self.sizes, x, norms, _FORGETTING, _LARGEST_LAG)
        return Trail(self.start, sizes, self.best_rank, self.points + 1, restrained, bend)

    @property
    def scales(self) -> Array:
        """The recent norms of J's columns."""
        return self.sizes[0]

    @property
    def peak_norms(self) -> Array:
        """The highest norms yet."""
        return self.sizes[1]

    @property
    def extents(self) -> Array:
        """The largest magnitudes that the parameters have had."""
        return self.sizes[2]
