"""Running means of the batches' losses and gradient norms, against which steps are sized and judged."""

import math
from dataclasses import dataclass

MEMORY = 40
"""The steps that these means span. It is also the mean squares' memory, so ``norm`` tells what they hold."""

_STARTING_STEPS = 4
"""The starting loss is the mean of so many, over which the warm-up has hardly moved the parameters."""

_LOSS_PER_JITTER = 8
"""A squared error's mean is about √(batch size / 2) times its change from batch to batch: 8 for 128."""

_STALE_RATIO = 5
"""A gradient so many times below the usual norm hardly shows in the moments. With 10, a regression on
tiny targets, whose gradient falls by many orders, was still far off at its end."""

_STALE_STEPS = 4
"""So many such gradients in a row are no accident."""


@dataclass
class Trend:
    """``age`` counts the steps in the means. A mean gives a new term the weight 1/min(age, its memory).

    ``norm`` is the gradients' root mean square, and ``jitter`` the loss's mean change from step to step.
    ``starting_loss`` is the mean of the first ``starting_batches``.
    """

    age: int = 0
    count: int = 0
    norm: float = 0.0
    starting_norm: float = 0.0
    loss: float = 0.0
    starting_loss: float = 0.0
    starting_batches: int = _STARTING_STEPS
    last_loss: float = 0.0
    jitter: float = 0.0
    is_signed: bool = False
    small_gradients: int = 0

    def weight(self, memory: float) -> float:
        """Return the weight of the latest step in a mean over ``memory`` steps."""
        return 1 / min(self.age, memory)

    def loss_size(self) -> float:
        """Return about how much loss there is to lose. That of a signed loss shows only in its jitter."""
        if self.is_signed:
            return max(abs(self.loss), _LOSS_PER_JITTER * self.jitter)
        return self.loss

    def sure_gain(self) -> float:
        """Return how far the loss has fallen, beyond what the batches' noise could explain."""
        return max(self._at_least(self.starting_loss, self.starting_batches) - self.loss, 0)

    def _at_least(self, mean: float, batches: int) -> float:
        """Return a mean of so many batches' losses, less about two standard errors."""
        return mean - 2 * self.jitter / math.sqrt(batches)

    def add(self, norm: float, loss: float | None) -> None:
        """Take in one batch's gradient norm and loss."""
        self.count += 1
        self.age += 1
        # Moments that remember far larger gradients would stall the run for hundreds of steps.
        if 0 < _STALE_RATIO * norm < self.norm:
            self.small_gradients += 1
        else:
            self.small_gradients = 0
        if self.small_gradients >= _STALE_STEPS:
            self.age = 2

        weight = self.weight(MEMORY)
        if norm > 0:
            self.norm = math.sqrt((1 - weight) * self.norm**2 + weight * norm**2)
        if loss is not None:
            self.loss += weight * (loss - self.loss)
            if self.count > 1:
                self.jitter += weight * (abs(loss - self.last_loss) - self.jitter)
            self.last_loss = loss
            self.is_signed |= loss < 0
        if self.count <= _STARTING_STEPS:
            self.starting_norm = self.norm
            self.starting_loss = self.loss
        elif self.count <= MEMORY and self._tells_more_of_start():
            self.starting_loss = self.loss
            self.starting_batches = self.age

    def _tells_more_of_start(self) -> bool:
        """With uneven weights or few labels, the first batches may be so low that no gain would ever show."""
        return self._at_least(self.loss, self.age) > self._at_least(self.starting_loss, self.starting_batches)
