"""The defaults: how large a step is, how long the moments remember, and how many samples make a batch.

A step size is RATE × the block's *scale* × the schedule × a shared cap × a coordinate's *boost*.
The scale is the starting weights' root mean square, and a boost is 1 unless its coordinate keeps drifting.

Steps of size η on gradients of mean square v keep the loss about Ση√v/4 above its minimum, whatever the
curvature, and the cap holds that sum to a multiple of the loss. So nothing depends on the units of the loss,
and a sharp or pretrained model gets smaller steps.
"""

import math
import statistics
from dataclasses import dataclass

from gnopt.optimize.eigenbasis.arrays import Settings
from gnopt.optimize.eigenbasis.trend import MEMORY, Trend

RATE = 0.2
"""Near the best on an MLP, LeNet, a small transformer and a regression alike."""

LONG_RUN = 2000
"""Noise adds up as the root of the number of steps, so beyond so many the rate falls by that root."""

WARM_UP = 0.03
"""The part of the run over which the step size rises, while the bases and the moments settle."""

WARM_UP_STEPS = (3, 200)
"""The fewest and the most steps of the warm-up. The moments have settled after twice their memory."""

NOISE_PER_LOSS = 5.0
"""The cap on Ση√v. An MLP and LeNet reach it only late in a run, and 2 tripled a regression's error."""

UNEARNED = 0.02
"""The cap counts no more of the loss than the run has surely gained, plus this part of it. A trained model
has little to gain, and noise would erase what it knows: with 1, tuning an MLP cost 1.5% more accuracy."""

BLIND_CAP = 0.5
"""What stands in for the cap if the loss is not given. With 0.25, a small ResNet fell behind Adam."""

MEAN_MEMORY = 20
"""Steps in the momentum. 20 with Nesterov's look-ahead beat 10 without it, on LeNet and the transformer."""

SQUARE_MEMORY = MEMORY
"""Steps in the mean squares. SOAP's usual 100 more than doubled a regression's error, and
was no better on an MLP or the transformer."""

MEMORIES_PER_RUN = 15
"""A short run shortens both memories, so that it spans at least so many of the momentum's."""

DAMPING = 1e-4
"""The damping over a block's mean √v. It keeps rounding errors from being normalised into steps. Heavy
damping did not help: 0.5 cost an MLP 0.2% of its accuracy."""

LEAST_DAMPING = 1e-12
"""For a block without any gradient, in units of the first gradient's norm."""

LARGEST_RATIO = 2.0
"""m/√v stays below this by itself, except just after a basis has turned under the mean squares."""

SHRINKAGE = (1.0, 4.0)
"""Over an uncapped run, the weights' distance from their start is multiplied by exp(−s), for s in this range.
After 2,000 steps an MLP's test loss was 0.4 with 1 and 0.29 with 4, and 10 was no more accurate."""

STEPS_PER_SHRINKAGE = 500
"""A longer run overfits more, so s grows by 1 with so many steps."""

STEADY = 10.0
"""Noise alone gives m²/v about half the weight of a step in m. At so many times that weight, a coordinate
is drifting, and its steps are too short. With 3.5, the transformer ended at 2.14 and not 2.04."""

QUIET = 0.2
"""Boosts grow only while Ση√v is below this part of the loss. The well-scaled MLP, LeNet and transformer
start near 0.5, and need none."""

GROWTH = 1.15
"""The factor on such a coordinate's boost: a thousandfold in 50 steps, as targets in the thousands need."""

DECAY = 0.998
"""The factor on any other's, down to 1. With 0.99, steps for large targets shrank again too soon."""

LARGEST_BOOST = 1e8
"""Keeps the steps finite on a loss that falls for ever."""

HELD_SHORT = 0.5
"""Below this factor, from the schedule or the caller, steps are short on purpose, and no boost grows."""

NEAR_ZERO = 0.01
"""Weights below this part of their usual size were made to start the layer's output at zero."""

LONE_SCALE = 0.1
"""The least scale of a model without any layer, which has no weights to go by."""

_BATCH_SAMPLES = 256
"""An MLP reached its accuracy soonest with so many, which spread the cost of a step."""

_BATCH_POSITIONS = 1024
"""The transformer did best with 16 sequences of 64 tokens."""

_FEWEST_SAMPLES = 8
"""Below this, batch normalisation is unreliable, and a step costs hardly less."""

_WANTED_STEPS = 900
"""The MLP's best runs, at a batch of 256, and LeNet's, at 128, both had about so many steps."""


@dataclass
class Stride:
    """One block's ``scale``, and its latest Σ boost·√v, which is zero until it has had a gradient."""

    scale: float
    noise: float = 0.0


def default_batch_size(samples: int, epochs: float, positions_per_sample: int = 1) -> int:
    """Return a power of two, or all the samples, that makes a step worth its cost and leaves enough steps.

    ``positions_per_sample`` counts a sample's separate predictions, such as the tokens of a sequence.
    """
    efficient = min(_BATCH_SAMPLES, _BATCH_POSITIONS / max(positions_per_sample, 1))
    leaving_enough_steps = samples * epochs / _WANTED_STEPS
    size = max(_FEWEST_SAMPLES, min(efficient, leaving_enough_steps))
    return min(samples, 2 ** int(math.log2(size)))


def layer_scale(weight_norm: float, shape: tuple[int, ...]) -> float:
    """Return the weights' root mean square, or for a layer that starts near zero, that of a usual start."""
    own = weight_norm / math.sqrt(math.prod(shape))
    usual = 1 / math.sqrt(3 * math.prod(shape[1:]))
    if own < NEAR_ZERO * usual:
        return usual
    return own


def entrywise_scale(layer_scales: list[float], own_scale: float) -> float:
    """Return the scale of gains and lone biases, whose starting values of 1 or 0 say nothing."""
    if layer_scales:
        return statistics.median(layer_scales)
    return max(own_scale, LONE_SCALE)


@dataclass(frozen=True)
class Schedule:
    """What follows from a run's length. Steps count from 1. A run without an end has a nominal length."""

    steps: int
    has_end: bool

    def peak_rate(self) -> float:
        """Return the largest step size over a block's scale."""
        return RATE * min(1, math.sqrt(LONG_RUN / self.steps))

    def factor(self, step: int) -> float:
        """Return a linear rise, and then a linear fall to almost zero, or without an end one as 1/√step."""
        return min(step / self._warm_up_steps(), self._decay(step))

    def is_at_speed(self, step: int) -> bool:
        """Return whether the warm-up is over, and the decay has not gone far."""
        return step >= self._warm_up_steps() and self._decay(step) >= HELD_SHORT

    def shrinkage(self, step: int) -> float:
        """Return the pull towards the starting weights, over the step's fraction of the peak rate."""
        if not self.has_end:
            return 0.0
        least, most = SHRINKAGE
        total = min(max(self.steps / STEPS_PER_SHRINKAGE, least), most)
        # The pull goes as the factor squared, whose mean is 1/3. By fading early it leaves no bias.
        return 3 * total * self.factor(step) / self.steps

    def memories(self) -> tuple[float, float]:
        """Return how many steps the mean and the mean square span."""
        mean_memory = min(MEAN_MEMORY, max(self.steps / MEMORIES_PER_RUN, 1))
        return mean_memory, mean_memory * SQUARE_MEMORY / MEAN_MEMORY

    def _warm_up_steps(self) -> float:
        fewest, most = WARM_UP_STEPS
        return min(max(WARM_UP * self.steps, fewest), most)

    def _decay(self, step: int) -> float:
        if self.has_end:
            return max(self.steps - step + 1, 1) / self.steps
        return min(1, math.sqrt(self.steps / step))


def entrywise_settings(mean_weight: float, square_weight: float, damping: float, may_grow: bool) -> Settings:
    """Return the numbers for a block's entrywise work."""
    return Settings(
        mean_weight=mean_weight,
        square_weight=square_weight,
        damping=damping + LEAST_DAMPING,
        largest_ratio=LARGEST_RATIO,
        steady=math.sqrt(STEADY * mean_weight),
        growth=GROWTH if may_grow else 1.0,
        decay=DECAY,
        largest_boost=LARGEST_BOOST,
    )


def noise_cap(noise: float, trend: Trend) -> float:
    """Return the factor, at most 1, on step sizes whose Ση√v is ``noise``."""
    size = trend.loss_size()
    allowed = NOISE_PER_LOSS * min(size, trend.sure_gain() + UNEARNED * size)
    if 0 < allowed < noise:
        return allowed / noise
    return 1.0
