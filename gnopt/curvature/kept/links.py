"""Whether the steps from a layer to the next keep its results apart, found by carrying probes back.

If result i feeds only input f(i), with the slope s[i], then a cotangent g of the inputs comes back as
s[i]·g[f(i)]. So ones give the slopes, and the inputs' own numbers give f. A third probe tests the claim. Its
entries are powers of two, which change no rounding, so it must agree to the last bit.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gnopt.backend import Array, Indices, to_host
from gnopt.curvature.input_table import InputTable
from gnopt.curvature.source import OUTPUTS
from gnopt.curvature.structure import Structure

UNKNOWN = -1
"""What a result feeds if its slopes have all been zero. Any input will then do."""

_SCALES = np.outer([1, -1], 2.0 ** np.arange(8)).ravel()


class LayerReader(Protocol):
    """The methods of a ``Linearization`` that read its layers."""

    def sensitivities(self, cotangents: Array, layers: list[int]) -> list[Array]: ...

    def input_table(self, layer: int, is_entrywise: bool) -> InputTable: ...

    def next_layer(self, layer: int) -> int | None: ...

    def sensitivities_from_next(self, cotangents: Array, layer: int) -> Array: ...


class Link(NamedTuple):
    """``feeds`` is f, of shape (units, uses). ``slopes`` is (units, uses, samples), maybe as booleans."""

    following: int
    feeds: Indices
    slopes: Array


def read_link(reader: LayerReader, structure: Structure, number: int, outputs: Array, xp: Any) -> Link | None:
    """Return a layer's link on the batch with these outputs, if it has one.

    A plain layer has one only if each unit feeds the input of the same number. No other links to the outputs.
    """
    layer = structure.layers[number]
    following = reader.next_layer(number)
    if following is None or (following == OUTPUTS and not layer.is_plain):
        return None
    width = structure.outputs if following == OUTPUTS else structure.layers[following].features
    if layer.is_plain and width != layer.units:
        return None

    samples = len(outputs)
    # Each sample's scales are those of the one before, moved by one place, which saves drawing them all.
    draws = np.random.default_rng(0).choice(_SCALES, width + samples - 1).astype(outputs.dtype)
    scales = xp.asarray(sliding_window_view(draws, samples).copy())
    ones = xp.ones_like(scales)
    numbers = xp.arange(1, width + 1, dtype=outputs.dtype)[:, None] * ones
    with np.errstate(all="ignore"):
        probes = xp.stack([ones, numbers, scales]).swapaxes(1, 2)
        carried = reader.sensitivities_from_next(probes, number)
        slopes, numbered, scaled = carried.transpose(0, 3, 2, 1).reshape(len(probes), -1, samples)
        feeds = _feeds(slopes, numbered, width, xp)
        # Only a slope so small that it has lost digits may miss.
        underflow = np.finfo(outputs.dtype).tiny * _SCALES.max()
        is_apart = (abs(scaled - slopes * scales[feeds]) <= underflow).all()

    is_in_order = ((feeds == np.arange(len(feeds))) | (feeds == UNKNOWN)).all()
    if not is_apart or (layer.is_plain and not is_in_order):
        return None
    mask = slopes == 1
    if (mask | (slopes == 0)).all():
        slopes = mask
    shape = (layer.units, layer.uses)
    return Link(following, feeds.reshape(shape), xp.ascontiguousarray(slopes).reshape(*shape, samples))


def _feeds(slopes: Array, numbered: Array, width: int, xp: Any) -> Indices:
    """Return the input that each result feeds, as read on the sample where its slope is steepest."""
    steepest = (xp.arange(len(slopes)), abs(slopes).argmax(axis=1))
    ratios = np.rint(to_host(numbered[steepest] / slopes[steepest]))
    is_known = (ratios >= 1) & (ratios <= width)
    return np.where(is_known, ratios - 1, UNKNOWN).astype(np.intp)


def merge_feeds(known: Indices, new: Indices) -> bool:
    """Fill in what another batch has shown, and return True, unless the two disagree."""
    if ((known != new) & (known != UNKNOWN) & (new != UNKNOWN)).any():
        return False
    np.maximum(known, new, out=known)
    return True
