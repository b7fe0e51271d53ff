"""Networks that are built by listing their layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.autodiff.transforms import jvp
from gnopt.backend import Array, namespace
from gnopt.checks import require_memory, whole_number
from gnopt.errors import InputError
from gnopt.layout import Layout
from gnopt.nn.layers import Layer
from gnopt.nn.network import Network, unit_vector

MAX_NESTING = 64
"""Each level takes a few of Python's 1,000 stack frames to apply, and about ten to copy or pickle."""

_BYTES_TO_BUILD = 17
"""Each parameter is held twice in float64: in its layer's array and in the flat vector, beside a mask."""


@dataclass(frozen=True, eq=False)
class LayerActivations:
    """One layer's part in a forward pass: ``values`` is ``layer.apply(inputs, parameters)``."""

    layer: Layer
    parameters: dict[str, Array]
    inputs: Array
    values: Array

    @property
    def nonzeros(self) -> int:
        """How many of the activations are not zero."""
        return int(namespace(self.values).count_nonzero(self.values))

    def perturbed_gradient(self, row: int, column: int, reduced: bool = False) -> Array:
        """The derivative of ``values`` by this layer's parameter at (row, column), shaped like ``values``.

        Only unit ``row`` is not zero. With ``reduced``, it alone is returned.
        """
        layout = Layout({name: value.shape for name, value in self.parameters.items()})
        flat = layout.join(self.parameters)
        direction = unit_vector(flat, layout.index("", row, column))
        full = jvp(lambda p: self.layer.apply(self.inputs, layout.split(p)), flat, direction)[1]
        return self.layer.unit(full, row) if reduced else full


class Sequential(Network):
    """Layers applied in turn. A layer object that is listed twice shares its parameters.

    ``seed`` fixes the starting values, which are float64.
    """

    def __init__(self, *layers: Layer, seed: int = 0) -> None:
        rng = np.random.default_rng(whole_number(seed, "seed", 0))
        first_positions: dict[int, int] = {}
        for position, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise InputError(f"layer {position} must be a layer such as nn.ReLU(), not {layer!r}")
            first_positions.setdefault(id(layer), position)

        self.nesting = 1 + _nesting_of(layers)
        if self.nesting > MAX_NESTING:
            raise InputError(
                f"networks are nested more than {MAX_NESTING} deep, which is the limit; "
                "list the layers in one Sequential, which may have any length"
            )
        count = sum(layers[position].parameter_count() for position in first_positions.values())
        require_memory(_BYTES_TO_BUILD * count, f"building a network of {count:,} parameters")

        self.layers = layers
        # For each position, the layer's own name for each of its parameters, and the network's name for it.
        self.parameter_names: list[dict[str, str]] = []
        named: dict[str, Array] = {}
        for position, layer in enumerate(layers):
            first = first_positions[id(layer)]
            if first < position:
                self.parameter_names.append(self.parameter_names[first])
            else:
                values = layer.initial_parameters(rng)
                named |= {f"{position}.{name}": value for name, value in values.items()}
                self.parameter_names.append({name: f"{position}.{name}" for name in values})
        super().__init__(named)
        self.sample_shape = layers[0].sample_shape if layers else None
        if layers and isinstance(layers[0], Network):
            # The inputs are still the first network's, but the outputs are no longer.
            self.preparation = replace(
                layers[0].preparation, target_columns=None, classes=None, target_scales=None
            )

    def apply(self, x: Array, parameters: dict[str, Array]) -> Array:
        for position in range(len(self.layers)):
            x = self._step(position, x, parameters).values
        return x

    def has_own_code(self) -> bool:
        return super().has_own_code() or any(layer.has_own_code() for layer in self.layers)

    def aliases(self) -> dict[str, str]:
        aliases = {}
        for position, (layer, names) in enumerate(zip(self.layers, self.parameter_names, strict=True)):
            first_names = {name: name for name in names}
            if isinstance(layer, Network):
                first_names |= layer.aliases()
            for name, first in first_names.items():
                if first in names and names[first] != f"{position}.{name}":
                    aliases[f"{position}.{name}"] = names[first]
        return aliases

    def activations(self, X: Any) -> list[LayerActivations]:
        """Each layer's activations for X, with their count of non-zeros and their perturbed gradients."""
        x = self._inputs(X)
        parameters = self.beside(X).named_parameters()
        steps = []
        for position in range(len(self.layers)):
            step = self._step(position, x, parameters)
            steps.append(step)
            x = step.values
        return steps

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"

    def _step(self, position: int, x: Array, parameters: dict[str, Array]) -> LayerActivations:
        layer = self.layers[position]
        own = {name: parameters[full] for name, full in self.parameter_names[position].items()}
        try:
            y = layer.apply(x, own)
        except InputError as error:
            raise InputError(f"X does not fit layer {position}: {error}") from None
        if y.dtype != x.dtype:  # A user's layer may hold float64 constants.
            y = y.astype(x.dtype)
        return LayerActivations(layer, own, x, y)


class Residual(Sequential):
    """y = x + layers(x). Inside a ``Sequential``, its starting values come from that network's seed."""

    def __init__(self, *layers: Layer, seed: int = 0) -> None:
        super().__init__(*layers, seed=seed)
        self._start = self.parameters

    def initial_parameters(self, rng: np.random.Generator) -> dict[str, Array]:
        if self.parameters is not self._start:  # It has been given other values, which it keeps.
            return self.named_parameters()
        return Sequential(*self.layers, seed=int(rng.integers(1 << 62))).named_parameters()

    def apply(self, x: Array, parameters: dict[str, Array]) -> Array:
        branch = super().apply(x, parameters)
        if branch.shape != x.shape:
            raise InputError(
                f"a residual branch turns samples of shape {x.shape[1:]} into {branch.shape[1:]}"
            )
        return x + branch


def _nesting_of(layers: Sequence[Layer]) -> int:
    """Return the most levels inside any of the layers, counting the layers that a user's layer holds."""
    deepest = 0
    seen = set()
    pending = [(layer, 0) for layer in layers]
    while pending:
        layer, level = pending.pop()
        deepest = max(deepest, level + layer.nesting)
        if isinstance(layer, Network) or id(layer) in seen:
            continue
        seen.add(id(layer))
        for held in vars(layer).values():
            members = held if isinstance(held, list | tuple) else [held]
            pending.extend((member, level + 1) for member in members if isinstance(member, Layer))
    return deepest
