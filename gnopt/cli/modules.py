"""The PyTorch module that an experiment's [model] section names, with its weights. This imports PyTorch."""

import pickle
import random
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnopt.backend import is_device
from gnopt.cli.experiment import Model, Train
from gnopt.cli.readers import read_arrays, read_metadata
from gnopt.cli.user_code import blamed, called
from gnopt.curvature.arguments import Arguments
from gnopt.errors import InputError
from gnopt.nn.preparation import Preparation
from gnopt.nn.saved import MODULE_FORMAT
from gnopt.parallel import Communicator
from gnopt.problems.module_file import TRAINED_FORMAT, ModuleFile, read_module_file
from gnopt.problems.training.module_learner import ModuleLearner
from gnopt.problems.training.request import Request
from gnopt.sources.pytorch.copying import code_digest, frozen_digest
from gnopt.sources.pytorch.running import Calls, outputs_in, returned
from gnopt.sources.pytorch.source import flat_copy, trainable_parameters
from gnopt.storage import is_of_format
from gnopt.tensors import as_array
from gnopt.text.names import NAMES_SHOWN

_LEGACY_START = b"\x80\x02\x8a\x0a"
"""A pickle of PyTorch's magic number begins so."""

_PROBE_SAMPLES = 5
"""Unlike 1 or 3, this is seldom a number of channels, for which a convolution would take the samples."""


@dataclass(frozen=True, eq=False)
class UserModule:
    """A module in evaluation mode, with what a command asks of a network."""

    module: Any

    @property
    def parameters(self) -> Any:
        return flat_copy(trainable_parameters(self.module))

    @property
    def dtype(self) -> np.dtype[Any]:
        is_double = any(parameter.dtype == torch.float64 for parameter in self.module.parameters())
        return np.dtype(np.float64 if is_double else np.float32)

    def __str__(self) -> str:
        count = sum(parameter.numel() for parameter in trainable_parameters(self.module).values())
        return f"{type(self.module).__name__}, a PyTorch module with {count:,} trainable parameters"

    def form_of_samples(self, found: tuple[int, ...]) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and dtype in which the module takes samples that a file has in this shape.

        It gets them as they are if it can: as floats, or else as token numbers. Failing that, an image gets
        a channel, or is flattened.
        """
        forms = [(found, self.dtype), (found, np.dtype(np.int64))]
        forms += [((1, *found), self.dtype), ((int(np.prod(found)),), self.dtype)]
        failures = []
        for shape, dtype in forms:
            try:
                self.output_shape(shape, dtype)
            except InputError as error:
                failures.append(error)
            else:
                return shape, dtype
        raise InputError(
            f"the module cannot take samples of shape {found}: {blamed(failures[0]) or failures[0]}"
        )

    def output_shape(self, sample_shape: tuple[int, ...], dtype: Any) -> tuple[int, ...]:
        """Return the shape of one sample's outputs."""
        zeros = Arguments({0: np.zeros((_PROBE_SAMPLES, *sample_shape), dtype)})
        first = next(self.module.parameters())
        with torch.no_grad():
            result = returned(self.module, zeros, first.device, Calls(first.dtype))
        return tuple(outputs_in(result, _PROBE_SAMPLES).shape[1:])


def built_module(model: Model, xp: Any = np, is_trained: bool = False) -> UserModule:
    """Call the user's function, and load any weights. ``is_trained`` says that gnopt train left those."""
    assert model.module is not None
    # Every rank and every command gets the same random start, and the same data if those are drawn.
    random.seed(model.seed)
    np.random.seed(model.seed % 2**32)  # noqa: NPY002
    torch.manual_seed(model.seed)
    module = called(model.module)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{model.module} must return a torch.nn.Module, not {type(module).__name__}")
    module.eval()
    if "dtype" in model.model_fields_set:
        module.to(getattr(torch, model.dtype))
    elif any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in module.parameters()):
        module.float()  # Trained weights would otherwise be rounded when they are loaded.
    if model.weights is not None:
        _load_weights(module, model.weights, is_trained)
    module.to("cuda" if is_device(xp) else "cpu")
    return UserModule(module)


def module_bytes(module: Any, preparation: Preparation) -> bytes:
    """Return the file of a trained module: its whole state dict, and how its inputs were prepared."""
    parameters = {name: as_array(value) for name, value in trainable_parameters(module).items()}
    others = {}
    for name, value in module.state_dict().items():
        if name not in parameters and isinstance(value, torch.Tensor):
            others[name] = as_array(value, name)
    run = {"format": TRAINED_FORMAT, "code": code_digest(module), "preparation": preparation.to_record()}
    return ModuleFile(parameters, run, others).to_bytes()


def mini_batch_sizes(module: Any, X: Any, y: Any, loss: Any, settings: Train) -> tuple[int, int]:
    """Return the steps of an epoch, and the bytes that the first of them keeps for its gradient."""
    unused: dict[str, Any] = dict.fromkeys(
        ["sample_weights", "validation", "checkpoint", "callback", "interrupt", "memory_budget"]
    )
    learner = ModuleLearner(
        Request(module, X, y, loss, comm=Communicator(), **settings.model_dump(), **unused)
    )
    kept_bytes = []

    def keep(tensor: Any) -> Any:
        kept_bytes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.gradients(0)
    return learner.steps_per_epoch, sum(kept_bytes)


def _load_weights(module: Any, path: Path, is_trained: bool) -> None:
    if not is_of_format(read_metadata(path).get("gnopt"), MODULE_FORMAT, str(path)):
        _load_state(module, _state_dict(path), path)
        return
    content = read_module_file(path)
    state = {name: torch.from_numpy(array) for name, array in (content.parameters | content.arrays).items()}
    if content.run.get("format") == TRAINED_FORMAT:
        if is_trained and content.run["code"] != code_digest(module):
            raise InputError(
                f"{path} was trained with another module; train this one in another output, name the file "
                "in model.weights, or give --untrained"
            )
        _load_state(module, state, path)
        return

    # A checkpoint has only what training changes, so the module must supply the rest.
    # Names with a slash in front are the optimiser's.
    trained = {name: tensor for name, tensor in state.items() if not name.startswith("/")}
    if content.run.get("frozen") != frozen_digest(module, trained):
        raise InputError(
            f"{path} holds only the trainable parameters, and belongs with other frozen weights or buffers "
            "than the module has"
        )
    # As in a trained model's file, buffers that are not persistent stay the module's own.
    names = content.parameters.keys() | module.state_dict().keys()
    trained = {name: tensor for name, tensor in trained.items() if name in names}
    _load_state(module, trained, path, is_whole=False)


def _state_dict(path: Path) -> Mapping[str, Any]:
    """Return the tensors in a file of arrays, or in one from ``torch.save``. No code in it is run."""
    if not _is_from_torch(path):
        return {name: torch.from_numpy(np.array(array)) for name, array in read_arrays(path).items()}
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and gnopt runs no code from a file of weights; "
            "save module.state_dict() instead"
        ) from None
    except Exception as error:  # PyTorch raises many kinds for a damaged file.
        raise InputError(f"{path} is damaged, or is not a state dict: {error}") from None
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict")
    return state


def _is_from_torch(path: Path) -> bool:
    """``torch.save`` writes a zip file with a pickle in it, and before version 1.6 a bare pickle."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    with open(path, "rb") as file:
        start = file.read(len(_LEGACY_START))
    return start == _LEGACY_START


def _load_state(module: Any, state: Mapping[str, Any], path: Path, is_whole: bool = True) -> None:
    """Load the state dict. A tied weight needs only one of its names, as safetensors saves it."""
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the module: {error}") from None
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in missing if id(own[name]) not in loaded]
    problems = []
    if missing and is_whole:
        problems.append(f"it lacks {missing[:NAMES_SHOWN]}")
    if unexpected:
        problems.append(f"the module has no {unexpected[:NAMES_SHOWN]}")
    if problems:
        raise InputError(f"{path} does not fit the module: {', and '.join(problems)}")
