"""The mean softmax or sigmoid of Gaussian logits, by quasi-random draws."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from gnopt.autodiff import sigmoid
from gnopt.backend import Array, batches, eigh, namespace, read_only, tuned
from gnopt.problems.uncertainty.inverse.layer_forms import Gaussians
from gnopt.threads import threaded_map

_DRAWS = 4096

_CACHED_LOGITS = 1 << 18
_LOGITS_ON_A_DEVICE = 1 << 22
"""So many are drawn at once. On the host they then stay in a core's cache through all the steps."""

_HALF_SOBOL_STEP = 2.0**-31
"""Sobol points are multiples of 2⁻³⁰ and may be 0, whose normal quantile is infinite."""


def mean_probabilities(logits: Gaussians, is_binary: bool, seed: int) -> Array:
    """Return them in float64, with a row for each covariance. The draws are in the dtype of the means."""
    xp = namespace(logits.means)
    groups, classes, _ = logits.covariances.shape
    means = logits.means.reshape(groups, classes, 1)
    draws = xp.asarray(_normal_draws(classes, seed), means.dtype)
    values, vectors = eigh(logits.covariances)
    roots = vectors * abs(values[:, None]) ** 0.5 @ vectors.mT
    # The draws' last row is ones, so that the product adds the means too.
    transforms = xp.concatenate([roots.astype(means.dtype), means], axis=2)

    def mean_over_draws(part: slice) -> Array:
        drawn = (transforms[part].reshape(-1, classes + 1) @ draws).reshape(-1, classes, _DRAWS)
        if is_binary:
            return sigmoid(drawn).mean(axis=2).astype(float)
        drawn -= drawn.max(axis=1, keepdims=True)
        xp.exp(drawn, out=drawn)
        sums = (drawn @ (1 / drawn.sum(axis=1))[:, :, None])[:, :, 0].astype(float)
        return sums / sums.sum(axis=1, keepdims=True)

    at_once = tuned(xp, host=_CACHED_LOGITS, device=_LOGITS_ON_A_DEVICE)
    return xp.concatenate(threaded_map(mean_over_draws, batches(groups, at_once // (_DRAWS * classes)), xp))


@lru_cache(maxsize=1)
def _normal_draws(classes: int, seed: int) -> Array:
    """Return standard normal columns, with a row of ones below them."""
    from scipy.stats.qmc import Sobol  # Takes half a second to import.

    points = Sobol(classes, rng=seed).random(_DRAWS)
    return read_only(np.vstack([ndtri(points.T + _HALF_SOBOL_STEP), np.ones(_DRAWS)]))
