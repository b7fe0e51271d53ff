"""A network's derivatives by its inputs. Those at the same points share one forward pass."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from gnopt.autodiff.directional import Trace, directional_derivative, sure_trace
from gnopt.backend import Array, read_only
from gnopt.threads import serial_blas_if_small

if TYPE_CHECKING:
    from gnopt.nn.network import Network

_MOST_KEPT_ENTRIES = 1 << 22
"""A forward pass is kept for as long as its network lives, so only if it takes at most 32 MB."""

_LATEST_PASSES: WeakKeyDictionary["Network", tuple[Array, Trace]] = WeakKeyDictionary()
"""Each network's parameters and forward pass when a derivative was last taken."""

_DIRECTIONS: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()
"""The directions that are in use. A trace merges the steps of ∂f/∂x and ∂²f/∂x² only if they share one."""


def by_features(network: "Network", x: Array, features: Sequence[int]) -> Array:
    """Return the outputs' derivative by each of these columns of x in turn."""
    # In a fixed order, the derivatives of one residual share as many of their steps as they can.
    directions = [_along_feature(x, feature) for feature in sorted(features)]
    with serial_blas_if_small(len(x) * network.layout.size):
        traced = _recalled_pass(network, x) or _new_pass(network, x)
        return directional_derivative(network, x, traced, directions)


def recalled_outputs(network: "Network", x: Array) -> Array | None:
    """Return a copy of the outputs, if the network's latest derivative was taken at x."""
    traced = _recalled_pass(network, x)
    if traced is None:
        return None
    return np.copy(traced.values[traced.graph.outputs[0]])


def _new_pass(network: "Network", x: Array) -> Trace | None:
    traced = sure_trace(network, x)
    if traced is not None and _can_be_kept(network, x):
        entries = sum(math.prod(operation.shape) for operation in traced.graph.operations)
        if entries <= _MOST_KEPT_ENTRIES:
            _LATEST_PASSES[network] = (network.parameters, traced)
    return traced


def _can_be_kept(network: "Network", x: Array) -> bool:
    """gnopt's own layers never change, whereas a user's may have settings that do."""
    return type(x) is np.ndarray and not network.has_own_code()


def _recalled_pass(network: "Network", x: Array) -> Trace | None:
    if not _can_be_kept(network, x) or network not in _LATEST_PASSES:
        return None
    parameters, traced = _LATEST_PASSES[network]
    if parameters is network.parameters and np.array_equal(traced.values[traced.graph.inputs[0]], x):
        return traced
    return None


def _along_feature(x: Array, feature: int) -> Array:
    """Return a read-only array on the host, shaped like x, with ones in this column and zeros elsewhere."""
    key = (x.shape, x.dtype, feature)
    direction = _DIRECTIONS.get(key)
    if direction is None:
        direction = np.zeros(x.shape, x.dtype)
        direction[:, feature] = 1
        _DIRECTIONS[key] = read_only(direction)
    return direction
