"""Finding a layer whose units no longer pass any gradient.

Behind such a layer the gradient is zero to rounding wherever the parameters are, so a flat objective is no
sign of a minimum there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.objective import Objective

_TANH_TAIL = 5.3
"""Beyond this, tanh has under 10⁻⁴ of its steepest slope. The sigmoid is a tanh of half its argument."""

_GELU_TAIL = 4.3
"""The same for the normal distribution function, the gate of a GELU, which is then either 0 or linear."""

_IS_FLAT: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda z: abs(z) > _TANH_TAIL,
    "sigmoid": lambda z: abs(z) > 2 * _TANH_TAIL,
    "GELU": lambda z: abs(z) > _GELU_TAIL,
    "relu": lambda z: z <= 0,
}

_SATURATED_SHARE = 0.9
"""A unit that is flat on this share of the samples is a step, with at most a few samples on its edge."""

_LARGE_FEATURE = 100.0
"""Starting weights are of order 1, so features of this size saturate most units from the first step."""


class _Layer(NamedTuple):
    """One use of an activation function, with each unit's share of the samples on which it is flat."""

    function: str
    is_output: bool
    flat_shares: Array


def saturation(objective: Objective) -> str | None:
    """Return a sentence that describes the model's first saturated layer, or None. Collective.

    A trained network may well saturate some of its units, so a layer counts only if all of them are. With
    unscaled features half of them are enough, since the scale put them there, and not the targets.
    """
    own_largest = max((_largest_feature(batch.inputs) for batch in objective.data), default=0.0)
    largest_feature = objective.comm.largest(own_largest)
    is_unscaled = largest_feature > _LARGE_FEATURE

    for function, is_output, flat_shares in _layers(objective):
        # A ReLU is flat on many samples by design, and so is the last sigmoid of a good classifier.
        if function in ("relu", "GELU") or is_output:
            is_stuck = flat_shares == 1
            if function == "relu" and is_unscaled:  # A unit that is always on is linear, and never bends.
                is_stuck |= flat_shares == 0
            needed: float = is_stuck.size
        else:
            is_stuck = flat_shares >= _SATURATED_SHARE
            needed = is_stuck.size / 2 if is_unscaled else is_stuck.size
        if is_stuck.sum() < needed:
            continue

        state = "saturated"
        if function == "relu":
            state = (
                "dead (saturated at zero)" if flat_shares.all() else "saturated (always off, or always on)"
            )
        finding = f"{is_stuck.sum():,} of a layer's {is_stuck.size:,} {function} units are {state}"
        if is_unscaled:
            return f"{finding}, as the features reach {largest_feature:.3g}; scale them to about 1"
        return f"{finding}; start from other parameters, or check the scale of the features and targets"
    return None


def _largest_feature(inputs: Array | Arguments) -> float:
    """Token numbers and masks do not count."""
    arrays = inputs.arrays.values() if isinstance(inputs, Arguments) else [inputs]
    return max((float(abs(array).max()) for array in arrays if array.dtype.kind == "f"), default=0.0)


def _layers(objective: Objective) -> list[_Layer]:
    model = objective.model
    if not objective.jacobian.has_one_shape:  # The units then differ from batch to batch.
        return []
    with objective.comm.together(), np.errstate(all="ignore"):
        # A fixed batch tells the layers even to a rank that has no samples.
        layers = model.source.activations(model.source.example(model.structure.sample_shape))
        counts = [np.zeros(layer.arguments.shape[1:]) for layer in layers]
        for batch in objective.data if layers else []:
            for count, layer in zip(counts, model.source.activations(model.inputs_of(batch)), strict=True):
                count += to_host(_IS_FLAT[layer.function](layer.arguments).sum(axis=0))
    if not layers:
        return []
    totals = objective.comm.sum(np.concatenate([count.ravel() for count in counts]))
    by_layer = np.split(totals, np.cumsum([count.size for count in counts])[:-1])
    return [
        _Layer(layer.function, layer.is_output, total / objective.sample_count)
        for layer, total in zip(layers, by_layer, strict=True)
    ]
