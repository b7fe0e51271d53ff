"""A module's posterior on disk: its trainable parameters, its buffers, its batches and its settings.

The file has no code, so the user brings a module. Hashes of code would refuse it after any upgrade of
PyTorch, and yet miss a changed operator. So it is held to what it computes: the loss, and the curvature along
a random direction, over all the samples. Importing this file imports PyTorch.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import FormatError, InputError
from gnopt.problems.module_file import ModuleFile
from gnopt.problems.uncertainty.posterior.likelihood import described, rebuilt
from gnopt.sources.pytorch.copying import copy_with, frozen_digest
from gnopt.sources.pytorch.source import TorchSource
from gnopt.storage import PathLike, write_bytes
from gnopt.tensors import as_array
from gnopt.text.names import NAMES_SHOWN

_CONTAINERS = {"": None, "dict": dict, "tuple": tuple}

_COPIES_WHILE_WRITING = 3
"""Rank 0 holds the samples as it received them, and twice more while safetensors makes the file's bytes."""

_BUFFER = "/buffers/"


def write_module_posterior(path: PathLike, K: GaussNewton, heading: dict[str, Any]) -> None:
    """Collect every rank's batches on rank 0, which writes the file. ``heading`` has the ``settings``."""
    comm = K.comm
    source = K.objective.model.source
    assert isinstance(source, TorchSource)
    data = K.objective.data
    with comm.together():
        _layout_of(data.empty, [])
    total_bytes = comm.total(sum(batch.nbytes for batch in data)) + source.parameters.nbytes
    comm.on_first(lambda: require_memory(_COPIES_WHILE_WRITING * total_bytes, "saving the posterior"))
    behaviour = behaviour_of(K)
    own = [batch.on_host() for batch in data]
    parcels = comm.exchange([own] + [[]] * (comm.size - 1))

    def write() -> None:
        module = source.module
        arrays = {_BUFFER + name: as_array(value, name) for name, value in module.named_buffers()}
        layouts = []
        for number, batch in enumerate(batch for parcel in parcels for batch in parcel):
            names = [f"/{number}/{place}" for place in range(len(batch.arrays))]
            arrays |= zip(names, batch.arrays, strict=True)
            layouts.append(_layout_of(batch, names))
        run = heading | {
            "settings": heading["settings"] | {"loss": described(heading["settings"]["loss"])},
            "batches": layouts,
            "training": [name for name, part in module.named_modules() if part.training],
            "frozen": _digest_of_frozen(module, source.layout.shapes),
            "behaviour": behaviour,
        }
        write_bytes(path, ModuleFile(source.layout.split(source.parameters), run, arrays).to_bytes())

    comm.on_first(write)


def behaviour_of(K: GaussNewton) -> list[float]:
    """Return the loss and vᵀKv for a fixed v, in float64. Collective."""
    K = K.in_float64()
    direction = K.xp.asarray(np.random.default_rng(0).standard_normal(K.shape[0]))
    return [K.objective.value(), K.objective.inner_product(direction, K @ direction)]


class Restored(NamedTuple):
    """The arguments of ``laplace`` from a file, and the ``behaviour`` that its K must show."""

    module: Any
    batches: list[Batch]
    weights: Array | None
    settings: dict[str, Any]
    behaviour: list[float]

    def require_same_behaviour(self, K: GaussNewton, path: PathLike) -> None:
        rtol = math.sqrt(K.rounding)  # Sums in another order, or on a device, keep at least half the digits.
        for name, saved, found in zip(("loss", "curvature"), self.behaviour, behaviour_of(K), strict=True):
            # An exact fit leaves only rounding in the loss, so that is measured beside 1 for each sample.
            floor = K.samples * K.rounding * (name == "loss")
            if not abs(found - saved) <= rtol * abs(saved) + floor:
                raise InputError(
                    f"{path} is the posterior of another architecture or loss: with its weights, this module "
                    f"gives a {name} of {found:.9g} on its samples, and not {saved:.9g}"
                )


def restored(content: ModuleFile, module: Any, loss: Any, path: PathLike) -> Restored:
    """Return what the file holds, with its weights in a copy of the module. ``loss`` is None unless given."""
    try:
        settings = dict(content.run["settings"])
        if (settings["loss"] is None) == (loss is None):
            wanted = "pass it as loss=, since a file holds no code" if loss is None else "leave out loss="
            kind = "a loss of your own" if loss is None else "its loss"
            raise InputError(f"{path} was saved with {kind}; {wanted}")
        settings["loss"] = rebuilt(settings["loss"]) if loss is None else loss
        stored = [_batch_from(layout, content.arrays) for layout in content.run["batches"]]
        weights = None
        if stored[0].weights is not None:
            weights = np.concatenate([np.asarray(batch.weights) for batch in stored])
        batches = [Batch(batch.inputs, batch.targets) for batch in stored]
        return Restored(
            _with_weights(module, content, path), batches, weights, settings, content.run["behaviour"]
        )
    except (LookupError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error!r}") from error


def _with_weights(module: Any, content: ModuleFile, path: PathLike) -> Any:
    """Return a copy of the module with the saved parameters, buffers and modes."""
    buffers = {}
    for name, array in content.arrays.items():
        if name.startswith(_BUFFER):
            buffers[name.removeprefix(_BUFFER)] = array
    _require_same_shapes(content.parameters, dict(module.named_parameters()), path)
    _require_same_shapes(buffers, dict(module.named_buffers()), path)

    device = next(module.parameters()).device
    trainable = {name: torch.from_numpy(array).to(device) for name, array in content.parameters.items()}
    with torch.inference_mode(False), torch.no_grad():
        copied = copy_with(module, trainable, shares_frozen=False)
        for name, array in buffers.items():
            copied.get_buffer(name).copy_(torch.from_numpy(array))
    in_training = set(content.run["training"])
    for name, part in copied.named_modules():
        part.training = name in in_training

    if [name for name, _ in copied.named_parameters() if name in trainable] != list(trainable):
        raise InputError(
            f"{path} is the posterior of another architecture, with its parameters in another order"
        )
    if _digest_of_frozen(copied, trainable) != content.run["frozen"]:
        raise InputError(
            f"{path} is the posterior of a module with other frozen weights, or of another architecture; "
            "it holds only the trainable weights, so the module must bring the rest"
        )
    return copied


def _require_same_shapes(saved: dict[str, Array], found: dict[str, Any], path: PathLike) -> None:
    missing = [name for name in saved if name not in found]
    if missing:
        raise InputError(
            f"{path} is the posterior of another architecture: the module has no {missing[:NAMES_SHOWN]}"
        )
    for name, array in saved.items():
        if tuple(found[name].shape) != array.shape:
            raise InputError(
                f"{path} is the posterior of another architecture: its {name} has shape {array.shape}, "
                f"but the module's has {tuple(found[name].shape)}"
            )


def _digest_of_frozen(module: Any, trainable: Any) -> str:
    return frozen_digest(module, {*trainable, *dict(module.named_buffers())})


def _layout_of(batch: Batch, names: list[str]) -> dict[str, Any]:
    """Return JSON content that tells which argument each of the batch's ``arrays`` is."""
    inputs = batch.inputs
    container = getattr(inputs.container, "__name__", "")
    if _CONTAINERS.get(container) is not inputs.container:
        raise InputError(f"a file holds no code, so it cannot hold batches of type {container}; pass dicts")
    # Pairs keep a position apart from a keyword, as the keys of a JSON object would not.
    constants = [[key, np.asarray(value).item()] for key, value in inputs.constants.items()]
    return {"keys": list(inputs.arrays), "arrays": names, "constants": constants, "container": container}


def _batch_from(layout: dict[str, Any], arrays: dict[str, Array]) -> Batch:
    values = [arrays[name] for name in layout["arrays"]]
    count = len(layout["keys"])
    by_key = dict(zip(layout["keys"], values[:count], strict=True))
    inputs = Arguments(by_key, dict(layout["constants"]), _CONTAINERS[layout["container"]])
    return Batch(inputs, *values[count:])
