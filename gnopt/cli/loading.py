"""From an experiment's settings to its network and this rank's share of the data."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gnopt import nn
from gnopt.backend import Array
from gnopt.checks import finite_array, one_of
from gnopt.cli.experiment import Data, Experiment, Model
from gnopt.cli.readers import StoredArray, read_arrays, stored_array
from gnopt.errors import InputError
from gnopt.nn.curvature.gauss_newton import GaussNewton, gauss_newton
from gnopt.nn.losses import loss_named
from gnopt.nn.saved import sample_shape
from gnopt.parallel import Communicator

_LAYERS: dict[str, tuple[Any, str]] = {
    "dense": (
        lambda inputs, outputs, *more: nn.Dense(
            int(inputs), int(outputs), {(): True, ("no_bias",): False}[more]
        ),
        "dense INPUTS OUTPUTS [no_bias]",
    ),
    "conv": (
        lambda inputs, outputs, window, stride=1, padding=0: nn.Conv2d(
            int(inputs), int(outputs), int(window), int(stride), int(padding)
        ),
        "conv INPUTS OUTPUTS WINDOW [STRIDE [PADDING]]",
    ),
    "max_pool": (lambda *numbers: nn.MaxPool2d(*map(int, numbers)), "max_pool WINDOW [STRIDE [PADDING]]"),
    "avg_pool": (lambda *numbers: nn.AvgPool2d(*map(int, numbers)), "avg_pool WINDOW [STRIDE [PADDING]]"),
    "layer_norm": (lambda first, *more: nn.LayerNorm(tuple(map(int, (first, *more)))), "layer_norm SIDE ..."),
    "flatten": (nn.Flatten, "flatten"),
    "gelu": (nn.GELU, "gelu"),
    "relu": (nn.ReLU, "relu"),
    "leaky_relu": (lambda slope="0.01": nn.LeakyReLU(float(slope)), "leaky_relu [SLOPE]"),
    "tanh": (nn.Tanh, "tanh"),
    "sigmoid": (nn.Sigmoid, "sigmoid"),
}


@dataclass(frozen=True, eq=False)
class Loaded:
    experiment: Experiment
    comm: Communicator
    net: nn.Network
    X: Array
    targets: Array

    @property
    def y(self) -> Array:
        if self.targets is None:
            raise InputError("the key data.targets is missing, and the loss's gradient needs it")
        return self.targets

    def validation(self) -> tuple[Array, Array] | None:
        if (data := self.experiment.validation) is None:
            return None
        if data.targets is None:
            raise InputError("the key validation.targets is missing")
        if "divide_by" not in data.model_fields_set:
            data = data.model_copy(update={"divide_by": self.experiment.data.divide_by})
        return read_share(data, self.net, self.experiment.model.loss, self.comm, "validation")

    def matrix(self) -> GaussNewton:
        model = self.experiment.model
        return gauss_newton(
            self.net,
            self.X,
            model.loss,
            reduction=model.reduction,
            comm=self.comm,
            memory_budget=model.memory_budget,
        )


def load(experiment: Experiment, comm: Communicator, xp: Any) -> Loaded:
    """The network goes to the device. The samples follow it when K copies them."""
    net = built_network(experiment.model).beside(xp.empty(0))
    return Loaded(experiment, comm, net, *read_share(experiment.data, net, experiment.model.loss, comm))


def read_share(
    data: Data, net: nn.Network, loss: str, comm: Communicator, section: str = "data"
) -> tuple[Array, Array]:
    """This rank's inputs, and its targets or None."""
    with comm.together():
        inputs, count, shape = inputs_of(data, net, section)
        share, is_last = comm.share(count), comm.rank == comm.size - 1
        X = finite_array(inputs.read(share, is_last), str(data.inputs), share.start).reshape(
            share.stop - share.start, *shape
        )
        X = np.divide(X, data.divide_by, dtype=net.dtype)
        if data.targets is None or data.targets == "inputs":
            return X, None if data.targets is None else X
        targets = stored_array(data.targets, data.targets_name, f"{section}.targets_name")
        if targets.shape[:1] != inputs.shape[:1]:
            raise InputError(
                f"{data.targets} has shape {targets.shape}, but {data.inputs} has {inputs.shape[0]:,} samples"
            )
        outputs = (len(X), *net(np.zeros((1, *shape))).shape[1:])
        try:
            loss_named(loss).check_outputs(outputs)
            return X, loss_named(loss).checked_targets(targets.read(share, is_last), outputs)
        except InputError as error:
            counting = f", counting from row {share.start:,}" if share.start else ""
            raise InputError(f"{data.targets}{counting}: {error}") from None


def inputs_of(data: Data, net: nn.Network, section: str = "data") -> tuple[StoredArray, int, tuple[int, ...]]:
    """The unread inputs, how many of them to use, and the shape that the first layer needs of each."""
    inputs = stored_array(data.inputs, data.inputs_name, f"{section}.inputs_name")
    available, *found = inputs.shape or (0,)
    if (data.samples or 1) > available:
        raise InputError(
            f"{data.inputs} has {available:,} samples, but {data.samples or 1:,} or more are needed"
        )
    try:
        shape = sample_shape(net)
    except InputError:
        starts_with_images = isinstance(net, nn.Sequential) and isinstance(net.layers[0], nn.Conv2d)
        shape = (1, *found) if starts_with_images and len(found) == 2 else tuple(found)
    if math.prod(found) != math.prod(shape):
        raise InputError(f"{data.inputs} has samples of shape {tuple(found)}, but the network takes {shape}")
    return inputs, data.samples or available, shape


def built_network(model: Model) -> nn.Network:
    net: nn.Network
    if model.layers is not None:
        net = nn.Sequential(*map(_layer, model.layers), seed=model.seed)
        if model.weights is not None:
            arrays = read_arrays(model.weights)
            try:
                net = net.with_parameters(arrays.get("", arrays))
            except InputError as error:
                raise InputError(f"{model.weights}: {error}") from None
    elif model.weights is not None:
        net = nn.load(model.weights)
    else:
        raise InputError("give model.layers, or a network that gnopt saved as model.weights")
    return net.with_parameters(net.parameters.astype(model.dtype))


def _layer(text: str | list[str]) -> nn.Layer:
    if isinstance(text, list):
        return nn.Residual(*map(_layer, text))
    name, *arguments = text.lower().replace(",", " ").split() or [""]
    make, usage = _LAYERS[one_of(name, _LAYERS, "layer")]
    try:
        return make(*arguments)
    except (TypeError, ValueError, KeyError):
        raise InputError(f"the layer {text!r} is not of the form {usage!r}") from None
