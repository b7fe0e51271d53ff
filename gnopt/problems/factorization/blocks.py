"""The k × k block Σ weight·partner·partnerᵀ of each unit. Only its upper triangle is summed over cells."""

import numpy as np

from gnopt.backend import Array, namespace


def outer_triangles(partners: Array) -> Array:
    """Return the upper triangle of each row's outer product with itself, of shape (units, k(k + 1)/2)."""
    rows, cols = map(namespace(partners).asarray, np.triu_indices(partners.shape[1]))
    return partners.take(rows, axis=1) * partners.take(cols, axis=1)


def symmetric_blocks(triangles: Array, width: int) -> Array:
    """Return the blocks with these upper triangles, of shape (units, width, width)."""
    xp = namespace(triangles)
    rows, cols = map(xp.asarray, np.triu_indices(width))
    blocks = xp.empty((len(triangles), width, width))
    blocks[:, rows, cols] = triangles
    blocks[:, cols, rows] = triangles
    return blocks


def parameter_blocks(triangles: Array, slopes: Array, penalties: Array) -> Array:
    """Return K's blocks, given the factors' ``slopes`` by their parameters and the diagonal ``penalties``."""
    width = slopes.shape[1]
    blocks = symmetric_blocks(triangles, width)
    blocks *= slopes[:, None] * slopes[:, :, None]
    blocks[:, np.arange(width), np.arange(width)] += penalties
    return blocks
