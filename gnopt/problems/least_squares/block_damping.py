"""A damping of its own for each of many small fits that are stacked into one, and share few parameters.

A step can throw such a *block* into another valley while the cost as a whole falls. So each block's rows are
held against the linear model. A block whose rows belie it sits the step out, and is damped more in the next.
"""

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.optimize.sparse.patterns import BlockLabels

# A block fails if its rows' cost is above the forecast by half the step's effect, and by this many times the
# cost of the mean block. A lesser miss is put right by the next step.
_HARMLESS_MISS = 10
# It also fails if a parameter moves by this share of the largest size that it has had, and the part of the
# rows' change that is not linear is this share of the part that is.
_LONG_MOVE = 0.5
_LARGEST_BEND = 0.35
# A failed block's damping rises by this factor, and to at least this share of its step's own curvature.
_RISE = 4
_SHARE_OF_CURVATURE = 0.3
# Any other block's falls by this factor.
_CUT = 0.3


class BlockDamping:
    """At one point, whose parameters have these ``scales``, and have had sizes of up to ``extents``.

    ``earlier`` is that of the point before.
    """

    def __init__(
        self, labels: BlockLabels, scales: Array, extents: Array, earlier: "BlockDamping | None"
    ) -> None:
        self._labels = labels
        self._scales = scales
        self._long_moves = np.where(extents > 0, _LONG_MOVE * extents, np.inf)
        self._dampings = np.zeros(labels.blocks + 1)  # The last is for what is in no block, and stays zero.
        if earlier is not None and earlier._labels is labels:
            self._dampings = earlier._next_dampings
        self._next_dampings: Array = _CUT * self._dampings

    def of_parameters(self, damping: float) -> Array:
        """Return each parameter's damping, which is at least that of the whole fit."""
        return np.maximum(self._dampings, damping)[self._labels.of_columns]

    def failures(self, step: Array, damping: float, forecast: Array, change: Array, reached: Array) -> Array:
        """Mark the parameters of the blocks that fail in a step, and raise their damping for the next point.

        The step was to ``change`` the weighted residual to the ``forecast``, and took it to ``reached``.
        """
        count, of_columns, of_rows = self._labels

        def by_block(labels: Indices, values: Array) -> Array:
            return np.bincount(labels, values, count + 1)

        effects = by_block(of_rows, change**2)
        misses = by_block(of_rows, reached**2 - forecast**2)
        is_near_forecast = misses <= effects / 2 + _HARMLESS_MISS * (forecast**2).sum() / count
        is_straight = by_block(of_rows, (reached - forecast) ** 2) <= _LARGEST_BEND**2 * effects
        is_short = by_block(of_columns, abs(step) > self._long_moves) == 0
        squared_lengths = by_block(of_columns, (self._scales * step) ** 2)
        has_failed = ~(is_near_forecast & (is_straight | is_short)) & (squared_lengths > 0)
        has_failed[count] = False

        curvatures = effects[has_failed] / squared_lengths[has_failed]
        raised = _RISE * np.maximum(self._dampings[has_failed], damping)
        self._next_dampings = _CUT * self._dampings
        self._next_dampings[has_failed] = np.maximum(raised, _SHARE_OF_CURVATURE * curvatures)
        return has_failed[of_columns]
