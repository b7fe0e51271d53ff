"""Adam's entrywise work in one pass over host memory, where array operations would take a dozen."""

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel

NEGLIGIBLE = 1e-15
"""Gradients come scaled to a norm near 1. Smaller entries count as zero, since their squares, and the moments
of a dead unit, would become denormal numbers, on which a processor is many times slower."""


@kernel(fastmath={"reassoc", "contract", "nsz", "nnan"}, error_model="numpy", _nrt=False)
def normalize(z: Array, mean: Array, mean_square: Array, settings: Array) -> tuple[float, float]:
    """Do ``Arrays.normalize`` on vectors. ``settings`` has their dtype, so float32 is never widened."""
    mean_weight = settings[0]
    square_weight = settings[1]
    damping = settings[2]
    limit = settings[3]
    zero = limit - limit
    negligible = np.float32(NEGLIGIBLE)
    root_sum = zero
    descent = zero
    for i in range(z.size):
        entry = z[i] if abs(z[i]) > negligible else zero
        old_mean = mean[i] if abs(mean[i]) > negligible else zero
        square = mean_square[i] + square_weight * (entry * entry - mean_square[i])
        square = max(square, negligible * negligible)
        new_mean = old_mean + mean_weight * (entry - old_mean)
        mean[i] = new_mean
        mean_square[i] = square

        root = np.sqrt(square)
        inverse = np.float32(1) / (root + damping)
        root_sum += root
        descent += entry * old_mean * inverse
        look_ahead = new_mean + mean_weight * (entry - new_mean)
        z[i] = min(max(look_ahead * inverse, -limit), limit)
    return root_sum, descent
