"""K·V for a chain of dense layers, in a few products and with few temporary arrays.

A layer has the weight W, the inputs x and its activation's slope s, with a column for each sample. With dW
and db from v, the tangents go forwards, meet the loss's Hessian H, and come back as cotangents g:

    forwards     dx of the next layer = (dW·x + W·dx + db) ∘ s
    at the end   g = (H·dx) ∘ s
    backwards    g of the layer before = (Wᵀ·g) ∘ its s,    and K·v has g·xᵀ for W and Σₙ g for the bias.

Tangents and cotangents are shaped (directions, units, samples). ``cuda.chain`` does the same on a GPU.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.products import product, stacked_product

_WIDENING = 4
"""With this many units for each input, copying the operands side by side costs less than adding results."""


class Layer(NamedTuple):
    """``inputs`` are (features, samples). The ``slope`` is (units, samples) in C order, or None for 1.

    The two spans say where the weight and the bias, if it is a parameter, lie in the flat vector.
    """

    weight: Array
    inputs: Array
    slope: Array | None
    weight_span: slice
    bias_span: slice | None


def chain_product(layers: Sequence[Layer], directions: Array, curve: Callable[[Array], Array]) -> Array:
    """Return K·v for each row v of ``directions``, if the layers have all the parameters.

    ``curve`` turns the last layer's tangent t, which it may overwrite, into its cotangent s ∘ H·(s ∘ t).
    """
    tangent = _tangent(layers[0], directions, None)
    for before, layer in itertools.pairwise(layers):
        if before.slope is not None:
            tangent *= before.slope
        tangent = _tangent(layer, directions, tangent)
    return chain_pull_back(layers, curve(tangent), directions.shape[1])


def chain_pull_back(layers: Sequence[Layer], cotangent: Array, size: int) -> Array:
    """Return the gradient in the ``size`` parameters for each cotangent of the last layer's own results."""
    images = np.empty((len(cotangent), size), np.result_type(cotangent, layers[0].weight))
    for number in range(len(layers) - 1, 0, -1):
        _write_gradient(images, layers[number], cotangent)
        cotangent = stacked_product(layers[number].weight.T, cotangent)
        if layers[number - 1].slope is not None:
            cotangent *= layers[number - 1].slope
    _write_gradient(images, layers[0], cotangent)
    return images


def _tangent(layer: Layer, directions: Array, dx: Array | None) -> Array:
    """Return dW·x + W·dx + db."""
    units, features = layer.weight.shape
    dW = directions[:, layer.weight_span].reshape(-1, units, features)
    db = None if layer.bias_span is None else directions[:, layer.bias_span, None]
    if dx is not None and _WIDENING * features <= units:
        return _tangent_as_one_product(layer, dW, db, dx)
    tangent = product(dW.reshape(-1, features), layer.inputs).reshape(len(dW), units, -1)
    if dx is not None:
        tangent += stacked_product(layer.weight, dx)
    if db is not None:
        tangent += db
    return tangent


def _tangent_as_one_product(layer: Layer, dW: Array, db: Array | None, dx: Array) -> Array:
    """Return [dW, W, db]·[x; dx; 1]."""
    count, units, features = dW.shape
    weights = np.empty((count, units, 2 * features + 1), dW.dtype)
    weights[..., :features] = dW
    weights[..., features:-1] = layer.weight
    weights[..., -1:] = 0 if db is None else db
    inputs = np.empty((count, 2 * features + 1, dx.shape[-1]), dW.dtype)
    inputs[:, :features] = layer.inputs
    inputs[:, features:-1] = dx
    inputs[:, -1] = 1
    return stacked_product(weights, inputs)


def _write_gradient(images: Array, layer: Layer, cotangent: Array) -> None:
    """Write g·xᵀ and Σₙ g to the layer's entries of each row of ``images``."""
    count, _, samples = cotangent.shape
    rows = cotangent.reshape(-1, samples)
    if count == 1:  # Only then do the weight's entries lie together, so that a product can write them.
        product(rows, layer.inputs.T, images[0, layer.weight_span].reshape(layer.weight.shape))
    else:
        images[:, layer.weight_span] = product(rows, layer.inputs.T).reshape(count, -1)
    if layer.bias_span is not None:
        # BLAS adds along rows several times as fast as NumPy's sum.
        images[:, layer.bias_span] = (rows @ np.ones(samples, rows.dtype)).reshape(count, -1)
