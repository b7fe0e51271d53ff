"""A loss as the negative log-likelihood of a posterior, and its description in a file."""

import copy
import sys
from typing import Any

from gnopt.errors import FormatError
from gnopt.losses.standard import LOSSES, Squared
from gnopt.models import is_module

_SETTINGS = ("ignore_index", "label_smoothing", "beta", "delta", "log_input", "full", "eps", "log_target")
_WEIGHTS = ("weight", "pos_weight")
"""The arguments of PyTorch's loss objects, which keep them as attributes of the same names."""


def _pytorch_name(loss: Any) -> str | None:
    """Return the name of one of PyTorch's own loss objects, and None for any other loss, or a subclass."""
    name = type(loss).__name__
    if (
        is_module(loss)
        and name.endswith("Loss")
        and type(loss) is getattr(sys.modules["torch"].nn, name, None)
    ):
        return name
    return None


def as_likelihood(loss: Any) -> Any:
    """Return the loss as a sum over the targets. PyTorch's objects would take a mean, or leave out the ½."""
    name = _pytorch_name(loss)
    if name == "MSELoss" or ("torch" in sys.modules and loss is sys.modules["torch"].nn.functional.mse_loss):
        return Squared()
    if name is None:
        return loss
    summed = copy.deepcopy(loss)
    summed.reduction = "sum"
    return summed


def described(loss: Any) -> Any:
    """Return JSON content from which ``rebuilt`` makes the loss, or None if that would take code."""
    if isinstance(loss, str):
        return loss
    name = _pytorch_name(loss)
    if name is None:
        return None
    settings = {key: getattr(loss, key) for key in _SETTINGS if hasattr(loss, key)}
    weights = {key: getattr(loss, key).tolist() for key in _WEIGHTS if getattr(loss, key, None) is not None}
    return {"pytorch": name, "settings": settings, "weights": weights}


def rebuilt(description: Any) -> Any:
    if isinstance(description, str):
        return LOSSES[description]
    torch = sys.modules["torch"]
    name = description["pytorch"]
    if not name.endswith("Loss") or not hasattr(torch.nn, name):
        raise FormatError(f"PyTorch has no loss called {name!r}")
    loss = getattr(torch.nn, name)(reduction="sum")
    for key in _SETTINGS:
        if key in description["settings"]:
            setattr(loss, key, description["settings"][key])
    for key in _WEIGHTS:
        if key in description["weights"]:
            setattr(loss, key, torch.tensor(description["weights"][key], dtype=torch.float64))
    return loss
