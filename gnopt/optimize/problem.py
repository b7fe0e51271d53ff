"""What the loop asks of a problem."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from gnopt.backend import Array

# The first damping, relative to the curvature: Marquardt's usual choice.
_FIRST_DAMPING = 1e-3
# The least factors for the damping after an accepted step: Nielsen's if a step was rejected first, and a
# bolder one if none was.
_CUT_AFTER_REJECTION = 1 / 3
_CUT = 1 / 10


class Step(NamedTuple):
    """The solution ``velocity`` of (K + λD²)v = −g, and the decrease that the model predicts for it."""

    velocity: Array
    predicted: float


class Verdict(NamedTuple):
    """Why a descent ends: as "converged" if ``converged``, and else as "stalled".

    If the tests came upon a lower point, as beside a saddle, the descent goes on from that ``better`` one.
    """

    converged: bool
    message: str
    better: Array | None = None


class LocalModel(ABC):
    """The objective near ``x``: value + gᵀv + ½vᵀKv, with a scaling D of the parameters.

    ``noise`` is the rounding error of ``value``. ``slope`` is a measure of the gradient without units, which
    is zero at a minimum. ``curvature`` is the size of K in the scaling D, to which the first damping is tied.
    With ranks, these numbers are the same on all.
    """

    x: Array
    value: float
    noise: float
    slope: float
    curvature: float = 1.0

    @property
    def first_damping(self) -> float:
        """The damping of a descent that starts here."""
        return _FIRST_DAMPING * self.curvature

    @abstractmethod
    def step(self, damping: float) -> Step:
        """Another damping reuses the factorisation."""

    @abstractmethod
    def verdict(self, stuck: bool) -> Verdict | None:
        """Why to end here, or None to go on. If no step makes progress (``stuck``), there is no going on."""

    def bent(self, velocity: Array, damping: float) -> Array | None:
        """v + a/2, for the acceleration a along the model's geodesic; None if it bends too much to trust."""
        return velocity

    def is_fluke(self, x: Array, gain: float) -> bool:
        """Whether a step to x that had this gain ratio should be rejected, though it lowers the objective."""
        return False

    def damping_factor(self, gain: float, was_rejected: bool) -> float:
        """The factor for the damping after a step from here that had this gain ratio (at most 1)."""
        return max(self.least_damping_factor(was_rejected), 1 - (2 * gain - 1) ** 3)

    def least_damping_factor(self, was_rejected: bool) -> float:
        """The factor after a step that did all that was predicted."""
        return _CUT_AFTER_REJECTION if was_rejected else _CUT

    def least_retry_damping(self, velocity: Array) -> float:
        """The least damping that is worth trying once this step has been rejected."""
        return 0.0

    def moved(self, step: Array) -> Array:
        """The point x + step, made feasible."""
        return self.x + step


class Problem(Protocol):
    def value(self, x: Array) -> float:
        """The objective, which may be NaN or infinite."""

    def linearize(self, x: Array, iteration: int) -> LocalModel | None:
        """The model at the point that this iteration reached, or None if its derivatives are not finite."""
