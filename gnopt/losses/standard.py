"""The losses that have names."""

import copy
from abc import abstractmethod
from typing import Any

import numpy as np

from gnopt.autodiff import logsumexp, sigmoid, sigmoid_derivative
from gnopt.backend import Array, namespace
from gnopt.checks import finite_array, one_of, real_array
from gnopt.errors import InputError
from gnopt.losses.base import Loss, refuse_any, require_probabilities
from gnopt.losses.roots import DiagonalRoot
from gnopt.losses.tokens import TokenCrossEntropy


class _StandardLoss(Loss):
    has_diagonal_root = True
    has_exact_root = True

    def gradient(self, outputs: Array, targets: Array) -> Array:
        # Tracing takes most of a small gradient's time, but a subclass may have another value.
        if name_of(self) is None:
            return super().gradient(outputs, targets)
        return self._gradient_by_formula(outputs, targets)

    @abstractmethod
    def _gradient_by_formula(self, outputs: Array, targets: Array) -> Array: ...

    def identity(self) -> str:
        # Files outlive changes to gnopt's own code, so its losses go by their names alone.
        return type(self).__name__ if name_of(self) else super().identity()


class Squared(_StandardLoss):
    """ℓ = ½‖f − y‖²."""

    def value(self, outputs: Array, targets: Array) -> Array:
        return (outputs - targets.astype(outputs.dtype, copy=False)) ** 2 / 2

    def _gradient_by_formula(self, outputs: Array, targets: Array) -> Array:
        return outputs - targets.astype(outputs.dtype, copy=False)

    def root(self, outputs: Array, targets: Array | None) -> DiagonalRoot:
        return DiagonalRoot(namespace(outputs).ones((1, 1), outputs.dtype))


class SquaredForAnyTargets(Squared):
    """Its Hessian is I, so that A = J. Batches may bring class labels, which ``Squared`` would refuse."""

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        return real_array(y, "y")


class BinaryCrossEntropy(_StandardLoss):
    """ℓ = Σ log(1 + eᶠ) − y·f over the logits f, for targets from 0 to 1."""

    def value(self, outputs: Array, targets: Array) -> Array:
        y = targets.astype(outputs.dtype, copy=False)
        return y * np.logaddexp(0, -outputs) + (1 - y) * np.logaddexp(0, outputs)

    def _gradient_by_formula(self, outputs: Array, targets: Array) -> Array:
        y = targets.astype(outputs.dtype, copy=False)
        # This is σ(f) − y, which would cancel where the logit is sure and right.
        return (1 - y) * sigmoid(outputs) - y * sigmoid(-outputs)

    def root(self, outputs: Array, targets: Array | None) -> DiagonalRoot:
        return DiagonalRoot(sigmoid_derivative(outputs) ** 0.5)

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        targets = finite_array(y, "y")
        refuse_any((targets < 0) | (targets > 1), targets, "binary targets lie from 0 to 1")
        return super().checked_targets(targets, shape)


class CrossEntropy(_StandardLoss):
    """ℓ = log Σ eᶠ − f[y] for logits f. Targets are class numbers, or rows of probabilities."""

    spreads_curvature = False

    def value(self, outputs: Array, targets: Array) -> Array:
        surprise = logsumexp(outputs, axis=1, keepdims=True) - outputs
        if targets.ndim == 2:
            return surprise * targets.astype(outputs.dtype, copy=False)
        return surprise[namespace(targets).arange(len(targets)), targets]

    def _gradient_by_formula(self, outputs: Array, targets: Array) -> Array:
        probabilities = _softmax(outputs)
        if targets.ndim == 2:
            y = targets.astype(outputs.dtype, copy=False)
            return probabilities * y.sum(axis=1, keepdims=True) - y
        is_label = targets == namespace(outputs).arange(outputs.shape[1])[:, None]
        return probabilities - is_label.T

    def root(self, outputs: Array, targets: Array | None) -> DiagonalRoot:
        probabilities = _softmax(outputs)
        return DiagonalRoot((probabilities.T**0.5).T, probabilities)

    def check_outputs(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or shape[1] < 2:
            raise InputError(
                f"cross_entropy needs outputs of shape (samples, 2 or more classes), not {shape}; "
                "for one logit, use binary_cross_entropy"
            )

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        targets = finite_array(y, "y")
        if targets.shape == shape:
            require_probabilities(targets, axis=1)
            return targets
        classes = shape[1]
        labels = super().checked_targets(targets, shape[:1])
        is_wrong = (labels < 0) | (labels >= classes) | (labels % 1 != 0)
        refuse_any(is_wrong, labels, f"labels are whole numbers from 0 to {classes - 1}")
        return labels.astype(np.intp)


def _softmax(outputs: Array) -> Array:
    """Return each row's probabilities. It works on the transpose, since CuPy's results lie by rows."""
    logits = outputs.T
    probabilities = namespace(logits).exp(logits - logits.max(axis=0))
    probabilities /= probabilities.sum(axis=0)
    return probabilities.T


LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
}


def as_loss(loss: str | Loss) -> Loss:
    """Return the loss with this name, or a copy of a loss object, which later changes cannot reach."""
    if isinstance(loss, Loss):
        return copy.deepcopy(loss)
    return LOSSES[one_of(loss, LOSSES, "loss")]


def name_of(loss: Loss) -> str | None:
    """Return the name of one of these losses, and None for any other, a subclass included."""
    if isinstance(loss, TokenCrossEntropy) and loss.is_named:
        return "cross_entropy"
    for name, standard in LOSSES.items():
        if type(loss) is type(standard):
            return name
    return None
