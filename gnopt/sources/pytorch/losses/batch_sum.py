"""A ``Loss`` on one batch as a tensor in the module's graph, so that one backward pass gives the gradient.

The usual losses go to PyTorch's fused kernels, which on a language model's logits are several times as fast
as NumPy. Any other is computed by the ``Loss`` itself.
"""

from typing import Any

import torch
import torch.nn.functional as F

from gnopt.backend import Array, namespace
from gnopt.losses import BinaryCrossEntropy, Loss, Squared, TokenCrossEntropy
from gnopt.losses.entrywise import SquaredError, WeightedBinaryCrossEntropy
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.losses.function import FunctionForSteps
from gnopt.sources.pytorch.losses.objects import TorchCrossEntropy
from gnopt.tensors import as_array


def sum_and_count(loss: Loss, outputs: Any, targets: Array, weights: Array | None) -> tuple[Any, float]:
    """Return Σ weight·ℓ over a batch, and what the batch adds to a mean's count. The targets are checked."""
    if isinstance(loss, FunctionForSteps):
        return loss.sum_and_count(outputs, _beside(outputs, targets), _beside(outputs, weights))

    count = loss.count(tuple(outputs.shape), targets)
    if weights is None:
        total = _fused(loss, outputs, targets, "sum")
    else:
        total = _fused(loss, outputs, targets, "none")
        if total is not None:
            total = total.reshape(len(outputs), -1).sum(dim=1) @ _beside(outputs, weights)
    if total is None:
        total = _ByArrays.apply(outputs, loss, targets, weights)
    return total, count


def _fused(loss: Any, outputs: Any, targets: Array, reduction: str) -> Any:
    """Return the loss by a kernel of PyTorch's, or None if there is none. A subclass may be another loss."""
    kind = type(loss)
    if kind in (TokenCrossEntropy, TorchCrossEntropy) and targets.shape != outputs.shape:
        return _cross_entropy(loss, outputs, _beside(outputs, targets), reduction)
    if kind not in (Squared, SquaredError, BinaryCrossEntropy, WeightedBinaryCrossEntropy):
        return None

    y = _beside(outputs, targets).to(outputs.dtype)
    if kind is SquaredError:
        return F.mse_loss(outputs, y, reduction=reduction)
    if kind is Squared:
        return F.mse_loss(outputs, y, reduction=reduction) / 2
    if kind is BinaryCrossEntropy:
        return F.binary_cross_entropy_with_logits(outputs, y, reduction=reduction)
    weights = _beside(outputs, loss.weights)
    positive = _beside(outputs, loss.positive_weights)
    return F.binary_cross_entropy_with_logits(outputs, y, weights, reduction=reduction, pos_weight=positive)


def _cross_entropy(loss: TokenCrossEntropy, outputs: Any, labels: Any, reduction: str) -> Any:
    logits = outputs
    if outputs.ndim > 2:
        labels = labels.flatten(1)
        if loss.shift:  # Moving the labels spares a copy of the logits.
            labels = F.pad(labels[:, 1:], (0, 1), value=loss.ignore_index)
        labels = labels.flatten()
        logits = loss.positions(outputs.shape).grouped(outputs).flatten(0, 1)
    return F.cross_entropy(
        logits,
        labels,
        _beside(outputs, loss.class_weights),
        ignore_index=loss.ignore_index,
        reduction=reduction,
        label_smoothing=loss.label_smoothing,
    )


def _beside(outputs: Any, array: Array | None) -> Any:
    """Return a tensor on the outputs' device. Floats take their type, and integers become int64."""
    if array is None:
        return None
    dtypes = {"f": outputs.dtype, "b": torch.bool}
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return shared_tensor(native).to(outputs.device, dtypes.get(array.dtype.kind, torch.int64))


class _ByArrays(torch.autograd.Function):  # type: ignore[misc]
    """Σ weight·ℓ by the loss's own ``total`` and ``gradient``."""

    @staticmethod
    def forward(context: Any, outputs: Any, loss: Loss, targets: Array, weights: Array | None) -> Any:
        values = as_array(outputs)
        xp = namespace(values)
        targets = xp.asarray(targets)
        if weights is not None:
            weights = xp.asarray(weights)
        context.arguments = (loss, values, targets, weights)
        return outputs.new_tensor(float(loss.total(values, targets, weights)))

    @staticmethod
    def backward(context: Any, factor: Any) -> tuple[Any, None, None, None]:
        loss, values, targets, weights = context.arguments
        slopes = loss.gradient(values, targets).reshape(len(values), -1)
        if weights is not None:
            slopes = slopes * weights[:, None]
        return factor * _beside(factor, slopes.reshape(values.shape)), None, None, None
