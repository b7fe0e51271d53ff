"""When a run has diverged, and how cautiously it goes on.

One wild batch may be the data's fault, so it is only clipped. A second in a row, or anything that is not
finite, sends the run back to its restore point with half the step. If the batch after that is wild too, the
parameters were not to blame, and the run takes it as the new normal.
"""

import math
from dataclasses import dataclass

from gnopt.errors import ConvergenceError
from gnopt.optimize.eigenbasis.trend import Trend

_WILD_LOSS = 10
"""A loss is wild so many times its own size above both the starting loss and the running one."""

_WILD_NORM = 100
"""Gradient norms vary far more than losses do, so one is wild only at so many times the usual."""

_CLIPPED_NORM = 10
"""A gradient of so many times the usual norm doubles the mean squares. Larger ones are scaled down to it."""

_RECOVERY = math.sqrt(2)
"""The step regains this factor at each new restore point, so a lone accident is forgotten after two."""

_LEAST_TRUST = 2.0**-10
"""If a thousandth of the step still diverges, then the step is not the cause."""


@dataclass
class Guard:
    """``trust`` multiplies the step size. ``wild_batches`` counts those in a row."""

    trust: float = 1.0
    wild_batches: int = 0
    has_just_restored: bool = False

    def back_off(self, step: int, cause: str) -> None:
        """Note that the run went back to its restore point, and give up if that keeps happening."""
        self.trust /= 2
        self.wild_batches = 0
        self.has_just_restored = True
        if self.trust < _LEAST_TRUST:
            raise ConvergenceError(
                f"the loss or its gradient is {cause} at step {step}, and a thousandth of the step size did "
                "not help; look for NaN or huge values in the data, and for a log, root or division at zero"
            )

    def recover(self) -> None:
        """Note that the run has reached a new restore point."""
        self.trust = min(1.0, self.trust * _RECOVERY)


def is_finite(norm: float, loss: float | None) -> bool:
    return math.isfinite(norm) and (loss is None or math.isfinite(loss))


def is_wild(trend: Trend, norm: float, loss: float | None) -> bool:
    """Return whether a batch's gradient norm or loss is far above anything that the run has had."""
    if 0 < _WILD_NORM * max(trend.norm, trend.starting_norm) < norm:
        return True
    return loss is not None and loss > loss_ceiling(trend)


def loss_ceiling(trend: Trend) -> float:
    """Return the highest loss that is not wild."""
    size = max(abs(trend.starting_loss), trend.loss_size())
    if size == 0:
        return math.inf
    return max(trend.starting_loss, trend.loss) + _WILD_LOSS * size


def clipping(trend: Trend, norm: float) -> float:
    """Return the factor, at most 1, by which a gradient of this norm is scaled."""
    if 0 < _CLIPPED_NORM * trend.norm < norm:
        return _CLIPPED_NORM * trend.norm / norm
    return 1.0
