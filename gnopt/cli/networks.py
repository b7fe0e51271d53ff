"""The network that an experiment's [model] section describes, and its size before it is built."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gnopt import nn
from gnopt.checks import one_of, require_memory
from gnopt.cli.experiment import Model
from gnopt.cli.readers import read_arrays
from gnopt.errors import InputError
from gnopt.tables.training import perceptron

_COPIES_WHILE_BUILDING = 3
"""The layers' own arrays, the flat vector, and its copy in the chosen dtype."""


class _Syntax(NamedTuple):
    """``make`` takes the words that follow a layer's name, and ``usage`` shows them in an error."""

    make: Callable[..., nn.Layer]
    usage: str


def _dense(inputs: str, outputs: str, *options: str) -> nn.Layer:
    if options not in ((), ("no_bias",)):
        raise ValueError(options)
    return nn.Dense(int(inputs), int(outputs), bias=not options)


def _conv(inputs: str, outputs: str, window: str, stride: str = "1", padding: str = "0") -> nn.Layer:
    return nn.Conv2d(int(inputs), int(outputs), int(window), int(stride), int(padding))


def _max_pool(*sizes: str) -> nn.Layer:
    return nn.MaxPool2d(*map(int, sizes))


def _avg_pool(*sizes: str) -> nn.Layer:
    return nn.AvgPool2d(*map(int, sizes))


def _leaky_relu(slope: str = "0.01") -> nn.Layer:
    return nn.LeakyReLU(float(slope))


def _layer_norm(first_side: str, *other_sides: str) -> nn.Layer:
    return nn.LayerNorm(tuple(int(side) for side in (first_side, *other_sides)))


_LAYERS = {
    "dense": _Syntax(_dense, "dense INPUTS OUTPUTS [no_bias]"),
    "conv": _Syntax(_conv, "conv INPUTS OUTPUTS WINDOW [STRIDE [PADDING]]"),
    "max_pool": _Syntax(_max_pool, "max_pool WINDOW [STRIDE [PADDING]]"),
    "avg_pool": _Syntax(_avg_pool, "avg_pool WINDOW [STRIDE [PADDING]]"),
    "layer_norm": _Syntax(_layer_norm, "layer_norm SIDE ..."),
    "flatten": _Syntax(nn.Flatten, "flatten"),
    "gelu": _Syntax(nn.GELU, "gelu"),
    "relu": _Syntax(nn.ReLU, "relu"),
    "leaky_relu": _Syntax(_leaky_relu, "leaky_relu [SLOPE]"),
    "tanh": _Syntax(nn.Tanh, "tanh"),
    "sigmoid": _Syntax(nn.Sigmoid, "sigmoid"),
}


def built_network(model: Model) -> nn.Network:
    """The network on the host, with the named weights or else a random start."""
    net: nn.Network
    if model.layers is not None:
        count = listed_parameters(model)
        require_memory(_COPIES_WHILE_BUILDING * 8 * count, f"building a network of {count:,} parameters")
        net = nn.Sequential(*map(_layer_or_branch, model.layers), seed=model.seed)
        if model.weights is not None:
            # What gnopt stores beside a network, such as its error bars, has a name with a leading slash.
            arrays = {name: array for name, array in read_arrays(model.weights).items() if name[:1] != "/"}
            try:
                # An unnamed array, as in an .npy file, is the flat vector of all the parameters.
                net = net.with_parameters(arrays.get("", arrays))
            except InputError as error:
                raise InputError(f"{model.weights}: {error}") from None
    elif model.weights is not None:
        net = nn.load(model.weights)
    else:
        raise InputError(
            "give model.hidden, model.layers, model.module, or a network that gnopt saved as model.weights"
        )
    return net.with_parameters(net.parameters.astype(model.dtype, copy=False))


def with_widths(model: Model, inputs: int, outputs: int) -> Model:
    """The model with the layers that ``model.hidden`` stands for, between these widths."""
    if model.hidden is None:
        return model
    layers = []
    for layer in perceptron(inputs, model.hidden, outputs, model.activation):
        if isinstance(layer, nn.Dense):
            layers.append(f"dense {layer.in_features} {layer.out_features}")
        else:
            layers.append(model.activation)
    return model.model_copy(update={"layers": layers})


def listed_parameters(model: Model) -> int:
    """How many parameters ``model.layers`` have. Nothing of that size is made."""
    count = 0
    for entry in model.layers or []:
        branch = entry if isinstance(entry, list) else [entry]
        count += sum(_parameter_count(_layer(text)) for text in branch)
    return count


def _parameter_count(layer: nn.Layer) -> int:
    if isinstance(layer, nn.Dense):
        return layer.out_features * (layer.in_features + layer.bias)
    if isinstance(layer, nn.Conv2d):
        return layer.out_channels * (layer.in_channels * layer.kernel_size**2 + layer.bias)
    if isinstance(layer, nn.LayerNorm):
        return 2 * math.prod(layer.shape)
    return 0


def _layer_or_branch(entry: str | list[str]) -> nn.Layer:
    if isinstance(entry, list):
        return nn.Residual(*map(_layer, entry))
    return _layer(entry)


def _layer(text: str) -> nn.Layer:
    name, *arguments = text.lower().replace(",", " ").split() or [""]
    syntax = _LAYERS[one_of(name, _LAYERS, "layer")]
    try:
        return syntax.make(*arguments)
    except (TypeError, ValueError):
        raise InputError(f"the layer {text!r} is not of the form {syntax.usage!r}") from None
