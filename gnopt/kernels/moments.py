"""Adam's entrywise work in one pass over host memory, where array operations would take a dozen."""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel

NEGLIGIBLE = 1e-15
"""Gradients come scaled to a norm near 1. Smaller entries count as zero, since their squares, and the moments
of a dead unit, would become denormal numbers, on which a processor is many times slower."""


@kernel(fastmath={"reassoc", "contract", "nsz", "nnan"}, error_model="numpy", _nrt=False)
def normalize(z: Array, mean: Array, mean_square: Array, boost: Array, settings: Array) -> float:
    """Do ``Arrays.normalize`` on vectors. ``settings`` has their dtype, so float32 is never widened."""
    mean_weight, square_weight, damping, largest_ratio, steady, growth, decay, largest_boost = settings
    zero = np.float32(0)
    one = np.float32(1)
    negligible = np.float32(NEGLIGIBLE)
    noise = damping - damping
    for i in range(z.size):
        entry = z[i] if abs(z[i]) > negligible else zero
        old_mean = mean[i] if abs(mean[i]) > negligible else zero
        new_mean = old_mean + mean_weight * (entry - old_mean)
        square = mean_square[i] + square_weight * (entry * entry - mean_square[i])
        square = max(square, negligible * negligible)
        mean[i] = new_mean
        mean_square[i] = square

        root = np.sqrt(square)
        look_ahead = new_mean + mean_weight * (entry - new_mean)
        ratio = min(max(look_ahead / (root + damping), -largest_ratio), largest_ratio)
        is_steady = (abs(ratio) > steady) & (entry * old_mean > zero)
        change = growth if is_steady else decay
        new_boost = min(max(boost[i] * change, one), largest_boost)
        boost[i] = new_boost
        z[i] = new_boost * ratio
        noise += new_boost * root
    return noise
