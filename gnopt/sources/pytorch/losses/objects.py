"""PyTorch's usual losses as gnopt's, with their own scaling. Any other callable is differentiated."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from gnopt.backend import Array, to_host
from gnopt.checks import finite_array
from gnopt.errors import InputError
from gnopt.losses import Loss, TokenCrossEntropy
from gnopt.losses.base import refuse_any
from gnopt.losses.entrywise import SquaredError, WeightedBinaryCrossEntropy
from gnopt.losses.tokens import IGNORED
from gnopt.sources.losses import Example
from gnopt.sources.pytorch.losses.function import FunctionForSteps, FunctionLoss, are_log_probabilities

_CLASS_OF_FUNCTION = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


class TorchCrossEntropy(TokenCrossEntropy):
    """PyTorch lets probabilities have any sum, and counts each position of theirs, whatever the weights."""

    def _count_of_probabilities(self, probabilities: Array) -> int:
        samples, positions, _ = probabilities.shape
        return int(samples * (positions - self.shift))

    def _check_probabilities(self, targets: Array) -> None:
        refuse_any(targets < 0, targets, "probabilities cannot be negative")


def translated_loss(loss: Any, example: Example) -> Loss:
    """Return a loss object of PyTorch's, or a function that is written in PyTorch, as a ``Loss``."""
    if isinstance(loss, type):
        raise InputError(f"loss is the class {loss.__name__}; pass an object of it")
    for function, kind in _CLASS_OF_FUNCTION.items():
        if loss is function:
            loss = kind()

    is_averaged = getattr(loss, "reduction", None) == "mean"
    if _is_plain(loss, nn.CrossEntropyLoss) or _is_plain(loss, nn.NLLLoss):
        return _cross_entropy(loss, is_averaged, example)
    if _is_plain(loss, nn.MSELoss):
        return SquaredError(is_averaged)
    if _is_plain(loss, nn.BCEWithLogitsLoss):
        return WeightedBinaryCrossEntropy(is_averaged, _weights(loss, "weight"), _weights(loss, "pos_weight"))
    if example.needs_curvature:
        return FunctionLoss(loss, example.outputs, example.targets)
    return FunctionForSteps(loss, example.outputs, example.targets)


def _is_plain(loss: Any, kind: Any) -> bool:
    """Return whether the loss computes what this class of PyTorch's does, as a mean or as a sum."""
    if not isinstance(loss, kind) or loss.reduction not in ("mean", "sum"):
        return False
    has_hooks = loss._forward_hooks or loss._forward_pre_hooks
    is_inherited = (
        type(loss).__call__ is kind.__call__ and getattr(loss.forward, "__func__", None) is kind.forward
    )
    return is_inherited and not has_hooks


def _cross_entropy(loss: Any, is_averaged: bool, example: Example) -> Loss:
    """A softmax of log-probabilities gives them back, so ``NLLLoss`` is the cross-entropy of its inputs.

    Its own Hessian is zero. That of the cross-entropy gives the K of the logits before ``log_softmax``.
    """
    class_weights = None if loss.weight is None else _weights(loss, "weight")
    smoothing = float(getattr(loss, "label_smoothing", 0))
    if not 0 <= smoothing <= 1:
        raise InputError(f"label_smoothing must lie from 0 to 1, not {smoothing}")
    settings = TorchCrossEntropy(
        ignore_index=loss.ignore_index,
        class_weights=class_weights,
        label_smoothing=smoothing,
        is_averaged=is_averaged,
    )
    translated = example.laid_out(settings, usual_axis=1)
    if isinstance(loss, nn.NLLLoss) and not are_log_probabilities(example.outputs, translated.axis):
        raise InputError(
            "NLLLoss is linear in the outputs, so K would be zero, and they are not log-probabilities; "
            "end the model with log_softmax, or use CrossEntropyLoss"
        )

    is_usual = loss.ignore_index == IGNORED and class_weights is None and not smoothing
    has_labels = example.targets is not None and example.targets.shape != example.outputs.shape
    has_evident_axis = example.outputs.ndim != 3 or example.likely_axis is not None
    translated.is_named = is_usual and has_labels and has_evident_axis
    return translated


def _weights(loss: Any, name: str) -> Array:
    tensor = getattr(loss, name)
    if tensor is None:
        return np.ones(())
    weights = to_host(finite_array(tensor.to(torch.float64), f"the loss's {name}")).copy()
    refuse_any(weights < 0, weights, "a negative one makes the loss not convex", f"the loss's {name}")
    return weights
