"""Random combinations of the rows of L, which give a sum over all its rows from fewer reverse passes.

For a vector z of random signs, the mean of Lᵀz·zᵀL is LᵀL. A sample's signs come from a hash of its inputs,
so they do not depend on the batches, the order, the ranks or the device.
"""

import math

import numpy as np

from gnopt.backend import Array, namespace, to_host
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch
from gnopt.curvature.model import LinearizedBatch

_SIGN_BIT = np.uint64(63)


def input_hashes(batch: Batch) -> Array:
    """Return 64 bits for each sample, on the host. They are the same in both precisions.

    Each is a random linear combination of the inputs' bits, modulo 2⁶⁴. That is too weak to identify data,
    but is quick, also on a GPU.
    """
    inputs = batch.inputs
    arrays = list(inputs.arrays.values()) if isinstance(inputs, Arguments) else [inputs]
    hashes = np.zeros(len(batch), np.uint64)
    for number, array in enumerate(arrays):
        table = array.reshape(len(batch), math.prod(array.shape[1:]))
        with np.errstate(over="ignore"):
            bits = table.astype(np.float32, copy=False).view(np.uint32)
        multipliers = namespace(array).asarray(_odd_numbers(table.shape[1], seed=1 + number))
        hashes += to_host((bits * multipliers).sum(axis=1))
    return hashes


def sketched_rows(linearized: LinearizedBatch, batch: Batch, draws: int) -> Array:
    """Return Lᵀz/√draws for so many draws of each sample's z, shaped (draws, outputs, samples)."""
    model = linearized.model
    multipliers = _odd_numbers(draws * model.rows_per_sample, seed=0).reshape(draws, -1, 1)
    # The top bit of a product with a random odd number is a universal hash (multiply-shift).
    bits = (multipliers * input_hashes(batch)) >> _SIGN_BIT
    signs = (2 * bits.astype(model.dtype) - 1) / draws**0.5
    return linearized.root.apply_transpose(model.xp.asarray(signs))


def _odd_numbers(count: int, seed: int) -> Array:
    return np.random.default_rng(seed).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)
