"""The columns of A for a layer that is used several times on a sample, as a convolution is.

The column of weight (i, j) is Σᵤ sensitivity[u, i]·input[u, j] over the uses u. The sum keeps it from being a
product of two factors, so the whole column is formed.
"""

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.curvature.layer_grid import LayerGrid
from gnopt.curvature.source import Linearization


def summed_over_uses(
    linearization: Linearization, number: int, layer: LayerGrid, sensitivities: Array, parameters: Indices
) -> Array:
    """Return the columns of some of a layer's parameters, shaped (parameters, k, samples).

    ``parameters`` are positions in the flattened grid. ``sensitivities`` is (k, samples, uses, units).
    """
    xp = namespace(sensitivities)
    units, inputs = np.divmod(parameters, layer.shape[1])
    if layer.is_entrywise:
        values = linearization.layer_inputs(number, units)
        values[:, :, np.flatnonzero(inputs == layer.features)] = 1
        return xp.einsum("knup,nup->pkn", sensitivities[..., units], values)

    features, feature_of = np.unique(inputs, return_inverse=True)
    # The bias has no feature. It borrows the place of the last one, which is then filled with ones.
    values = linearization.layer_inputs(number, np.minimum(features, layer.features - 1)).swapaxes(1, 2)
    values[:, np.flatnonzero(features == layer.features)] = 1

    if np.array_equal(parameters, np.arange(layer.size)):
        # For each sample: (k·units × uses) times (uses × inputs), in one product.
        passes, samples, uses, _ = sensitivities.shape
        stacked = sensitivities.transpose(1, 0, 3, 2).reshape(samples, -1, uses)
        return (stacked @ values.swapaxes(1, 2)).reshape(samples, passes, -1).T

    columns = xp.empty((len(parameters), *sensitivities.shape[:2]), sensitivities.dtype)
    for unit in np.unique(units).tolist():
        own = np.flatnonzero(units == unit)
        wants_all = np.array_equal(feature_of[own], np.arange(len(features)))
        own_values = values if wants_all else values[:, feature_of[own]]
        # For each sample: (parameters × uses) times (uses × k).
        by_sample = own_values @ sensitivities[..., unit].transpose(1, 2, 0)
        columns[own] = by_sample.transpose(1, 2, 0)
    return columns
