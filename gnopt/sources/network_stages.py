"""A network as a list of *stages*, for one pass forward and one back at parameters that keep changing.

Tracing a small network takes as long as its arithmetic, and holds the GIL. So the commonest layers have
stages with their derivatives written out, and only the others are traced.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gnopt.autodiff.linear import chain_rule, linearize, use_plain_products
from gnopt.autodiff.tracing import trace
from gnopt.backend import Array, namespace, on_device, read_only
from gnopt.kernels.convolution import convolution_shapes
from gnopt.kernels.pooled_convolution import PooledConvolution
from gnopt.kernels.products import product
from gnopt.kernels.windows import pair
from gnopt.nn import Conv2d, Dense, Flatten, MaxPool2d, ReLU, Sequential, Sigmoid, Tanh
from gnopt.nn.layers import Layer
from gnopt.nn.network import Network, Partial

Named = dict[str, Array]

PullBack = Callable[[Array], tuple[Array | None, Named]]
"""From the cotangent of a stage's outputs to that of its inputs, and to its parameters' gradients."""


class Wants(NamedTuple):
    """Whether a stage will be pulled back through at all, and whether as far as its inputs."""

    gradients: bool
    dx: bool


Stage = Callable[[Layer, Array, Named, Wants], tuple[Array, PullBack]]
"""From a layer, its inputs and its parameters to its outputs, and the way back."""


class _Placed(NamedTuple):
    """A layer, with the network's name for each of its own."""

    layer: Layer
    names: dict[str, str]


_INCREASING = (ReLU, Tanh, Sigmoid)
"""Such a function of a window's maximum is the maximum of its values, and takes a quarter of the work."""


class Stages:
    """A network's layers, without its trained parameters. Several threads may use them at once."""

    def __init__(self, network: Network, is_on_device: bool) -> None:
        self._trained = set(network.layout.shapes)
        self._frozen: Named = {}
        if isinstance(network, Partial) and _is_plain_sequence(network.whole()):
            network = network.whole()
            self._frozen = network.named_parameters()
        layers = _in_turn(network, {name: name for name in network.layout.shapes})
        self._steps: list[tuple[Stage, _Placed]] = []
        while layers:
            first = layers.pop(0)
            if not is_on_device and _takes_pooling_from(first.layer, layers):
                self._steps.append((_pooled_convolution, first))
            else:
                self._steps.append((_STAGES.get(type(first.layer), _traced), first))
        # Nothing is carried back beyond the first layer that is trained.
        is_trained = [not self._trained.isdisjoint(placed.names.values()) for _, placed in self._steps]
        self._first_trained = is_trained.index(True)

    def outputs(self, x: Array, parameters: Named) -> Array:
        outputs, _ = self._forward(x, parameters, first_trained=len(self._steps))
        return outputs

    def linearize(self, x: Array, parameters: Named) -> tuple[Array, Callable[[Array], Named]]:
        """Return the outputs, and the function from their cotangent to new arrays of the gradients."""
        outputs, pull_backs = self._forward(x, parameters, self._first_trained)
        return outputs, lambda cotangent: self._backward(cotangent, pull_backs)

    def _forward(self, x: Array, parameters: Named, first_trained: int) -> tuple[Array, list[PullBack]]:
        parameters = self._frozen | parameters
        pull_backs = []
        for number, (stage, (layer, names)) in enumerate(self._steps):
            wants = Wants(gradients=number >= first_trained, dx=number > first_trained)
            x, pull_back = stage(layer, x, {own: parameters[name] for own, name in names.items()}, wants)
            if wants.gradients:
                pull_backs.append(pull_back)
        return x, pull_backs

    def _backward(self, cotangent: Any, pull_backs: list[PullBack]) -> Named:
        gradients: Named = {}
        for number in reversed(range(self._first_trained, len(self._steps))):
            cotangent, terms = pull_backs.pop()(cotangent)
            _, placed = self._steps[number]
            for own, name in placed.names.items():
                if name in gradients:  # The layer is listed twice.
                    gradients[name] = gradients[name] + terms[own]
                elif name in self._trained:
                    gradients[name] = terms[own]
        return gradients


def _is_plain_sequence(layer: Layer) -> bool:
    return type(layer).apply is Sequential.apply


def _in_turn(layer: Layer, names: dict[str, str]) -> list[_Placed]:
    """Return the layers that make up this one, through any nested sequences."""
    if not _is_plain_sequence(layer):
        return [_Placed(layer, names)]
    assert isinstance(layer, Sequential)
    found = []
    for inner, inner_names in zip(layer.layers, layer.parameter_names, strict=True):
        found += _in_turn(inner, {own: names[name] for own, name in inner_names.items()})
    return found


def _takes_pooling_from(layer: Layer, later: list[_Placed]) -> bool:
    """If this is a convolution that is pooled in windows of 2 × 2, remove that pooling from ``later``."""
    if type(layer) is not Conv2d:
        return False
    for position, (following, _) in enumerate(later):
        if type(following) is MaxPool2d and _halves(following):
            del later[position]
            return True
        if type(following) not in _INCREASING:
            break
    return False


def _halves(pooling: MaxPool2d) -> bool:
    size = pair(pooling.kernel_size, "kernel_size")
    stride = size if pooling.stride is None else pair(pooling.stride, "stride")
    return size == stride == (2, 2) and pair(pooling.padding, "padding", 0) == (0, 0)


# The stages


def _dense(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    weight = parameters["weight"]
    rows = x.reshape(-1, x.shape[-1])
    y = product(rows, weight.T)
    if "bias" in parameters:
        y += parameters["bias"]

    def pull_back(g: Array) -> tuple[Array | None, Named]:
        g = g.reshape(y.shape)
        dx = product(g, weight).reshape(x.shape) if wants.dx else None
        return dx, {"weight": product(g.T, rows), "bias": g.sum(axis=0)}

    return y.reshape(*x.shape[:-1], len(weight)), pull_back


def _relu(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    xp = namespace(x)
    y = xp.maximum(x, 0)
    return y, lambda g: (g * (y > 0), {})


def _tanh(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    y = namespace(x).tanh(x)
    return y, lambda g: (g * (1 - y * y), {})


def _flatten(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    def pull_back(g: Array) -> tuple[Array | None, Named]:
        dx = namespace(x).empty_like(x)  # In the layout of x, as the earlier stages want it.
        dx[...] = g.reshape(x.shape)
        return dx, {}

    return x.reshape(len(x), math.prod(x.shape[1:])), pull_back


def _pooled_convolution(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    assert isinstance(layer, Conv2d)
    weight = parameters["weight"]
    _, window = convolution_shapes(x.shape, weight.shape, layer.stride, layer.padding)
    step = PooledConvolution(x, weight, parameters.get("bias"), window)

    def pull_back(g: Array) -> tuple[Array | None, Named]:
        dx, dweight, dbias = step.pull_back(g, wants.dx)
        return dx, {"weight": dweight, "bias": dbias}

    return step.outputs, pull_back


def _traced(layer: Layer, x: Array, parameters: Named, wants: Wants) -> tuple[Array, PullBack]:
    """Any layer at all, by the autodiff. Inputs that need no cotangent stay plain, as in a plain pass."""
    x = read_only(namespace(x).ascontiguousarray(x).view())

    def apply(*arrays: Array) -> Array:
        inputs = arrays[-1] if wants.dx else x
        y = layer.apply(inputs, dict(zip(parameters, arrays, strict=False)))
        return y if y.dtype == x.dtype else y.astype(x.dtype)  # A user's layer may hold float64 constants.

    varied = [*parameters.values(), x] if wants.dx else list(parameters.values())
    if not wants.gradients:
        return apply(*varied), _no_way_back
    graph, values = trace(apply, *varied)
    if on_device(x) and _is_regular(layer):  # The search for singular points would wait for the device.
        derivative = chain_rule(graph, values, graph.inputs)
        use_plain_products(derivative.graph)
    else:
        derivative = linearize(graph, values, finite_data=True)

    def pull_back(g: Array) -> tuple[Array | None, Named]:
        pieces = [piece[0].astype(x.dtype, copy=False) for piece in derivative.pull_back(g[None])]
        dx = pieces.pop() if wants.dx else None
        return dx, {name: piece.copy() for name, piece in zip(parameters, pieces, strict=True)}

    return values[graph.outputs[0]], pull_back


def _is_regular(layer: Layer) -> bool:
    """Return whether the slopes are finite wherever the values are, as they are for gnopt's own layers."""
    if isinstance(layer, Sequential) and not layer.has_own_code():
        return all(map(_is_regular, layer.layers))
    return not (isinstance(layer, Network) or layer.has_own_code())


def _no_way_back(g: Array) -> tuple[Array | None, Named]:
    raise AssertionError("no gradients were wanted of this stage")


_STAGES: dict[type, Stage] = {Dense: _dense, ReLU: _relu, Tanh: _tanh, Flatten: _flatten}
