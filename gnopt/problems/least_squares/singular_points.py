"""The entries of a replayed Jacobian in which the chain rule has met 0·∞.

``autodiff.singularities`` explains the two kinds of zero. A lasting one, like the t = 0 in (t/τ)^β, is there
at every point of a fit, and a second replay deals with it. A passing one needs the care of ``linearize``.
That may leave the entry undetermined, or give the slope of a kink that the function cancels again, as
Rodrigues's formula does at a zero rotation. The limit from a point nearby is then the last resort.
"""

import numpy as np

from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.replay import PlanOnData, Replay, with_entries
from gnopt.autodiff.singularities import point_nearby
from gnopt.backend import Array, Sparse
from gnopt.problems.least_squares.colouring import Colouring


class SingularPoints:
    """What one fit has learnt of them. It sets ``takes_limits`` once a J from ``linearize`` has failed."""

    def __init__(self) -> None:
        self.has_met_one = False
        self.takes_limits = False
        self._lasting = b""

    def mended(self, J: Array | Sparse, x: Array, replay: Replay) -> bool:
        """Mend J in place if further replays are enough for that, and return whether they were."""
        entries = _entries(J)
        is_singular = ~np.isfinite(entries)
        mended = replay.with_zero_winning if isinstance(replay, PlanOnData) else replay
        places = np.flatnonzero(is_singular).tobytes()
        if places != self._lasting:
            nearby = point_nearby(x, np.random.default_rng(0))
            value, J_nearby, branches_hold = replay(nearby)
            is_comparable = branches_hold and np.isfinite(value).all()
            if is_comparable and np.array_equal(is_singular, ~np.isfinite(_entries(J_nearby))):
                self._lasting = places
            else:
                self.has_met_one = True
                if not (is_comparable and self.takes_limits):
                    return False
                x = nearby
        np.copyto(entries, _entries(mended(x).jacobian), where=is_singular)
        return is_finite(J)


def is_finite(J: Array | Sparse) -> bool:
    """A sum of squares makes no array, and overflows only where there is no harm in a second look."""
    entries = _entries(J)
    return bool(np.vdot(entries, entries) < np.inf)


def mend_rows(J: Sparse, linear: LinearMap) -> None:
    """Compute again, from a derivative that takes care of 0·∞, the rows of J that are not finite."""
    is_singular = ~np.isfinite(with_entries(J, abs(J.data)) @ np.ones(J.shape[1]))
    singular_rows = np.flatnonzero(is_singular)

    def group_entries(is_member: Array, rows: Array, _: Array) -> Array:
        return linear.push_forward(is_member[None].astype(np.float64))[0, singular_rows[rows]]

    J.data[np.repeat(is_singular, np.diff(J.indptr))] = Colouring(J[singular_rows]).entries(group_entries)


def _entries(J: Array | Sparse) -> Array:
    """Return a view of the entries, in the order in which they lie in memory."""
    return J.T if isinstance(J, np.ndarray) else J.data
