"""The losses, each with a square root L of its Hessian in one sample's outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from gnopt.autodiff import logsumexp
from gnopt.autodiff.primitives.elementwise import sigmoid_derivative
from gnopt.backend import Array, namespace, to_host
from gnopt.checks import finite_array, one_of
from gnopt.errors import InputError


@dataclass(frozen=True, eq=False)
class Root:
    """L = diag(w)(I − 1pᵀ) for each sample, or diag(w) without p. Arrays are shaped (…, outputs, samples)."""

    weights: Array
    probabilities: Array = None

    def apply(self, tangents: Array) -> Array:
        """L·t."""
        if self.probabilities is not None:
            tangents = tangents - (self.probabilities * tangents).sum(axis=-2, keepdims=True)
        return self.weights * tangents

    def apply_transpose(self, cotangents: Array) -> Array:
        """Lᵀ·u."""
        weighted = self.weights * cotangents
        if self.probabilities is not None:
            weighted -= self.probabilities * weighted.sum(axis=-2, keepdims=True)
        return weighted

    def curve(self, tangents: Array) -> Array:
        """LᵀL·t."""
        if self.probabilities is None:
            return self.weights**2 * tangents
        return self.apply_transpose(self.apply(tangents))

    def hessian_diagonal(self) -> Array:
        """The diagonal of LᵀL. For the likeliest class, 1 − p is summed from the others, for accuracy."""
        if (p := self.probabilities) is None:
            return self.weights**2
        xp, sure = namespace(p), p > 0.75
        return self.weights**2 * xp.where(sure, xp.where(sure, 0, p).sum(axis=0), 1 - p)


class Loss(ABC):
    """A loss ℓ(f, y) of one sample's outputs f and target y."""

    def total(self, outputs: Array, targets: Array, weights: Array = None) -> Array:
        """Σ weight·ℓ over the samples, for outputs that may be traced, and checked targets."""
        terms = self._terms(outputs, targets)
        return np.sum(terms if weights is None else terms.reshape(len(weights), -1) * weights[:, None])

    @abstractmethod
    def _terms(self, outputs: Array, targets: Array) -> Array:
        """A row for each sample, which adds up to its ℓ."""

    @abstractmethod
    def root(self, outputs: Array, scale: Any) -> Root:
        """L with LᵀL = scale·∇²ℓ, for outputs of shape (outputs, samples), and one scale or one each."""

    def check_outputs(self, shape: tuple[int, ...]) -> None:
        """Refuse outputs of a shape to which this loss gives no meaning."""
        return None

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        """The targets for outputs of this shape. They are never broadcast."""
        targets = finite_array(y, "y")
        if shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*shape, 1):
            raise InputError(f"y has shape {targets.shape}, but the outputs have shape {shape}")
        return targets.reshape(shape)


class Squared(Loss):
    """ℓ = ½‖f − y‖²."""

    def _terms(self, outputs: Array, targets: Array) -> Array:
        return (outputs - targets.astype(outputs.dtype, copy=False)) ** 2 / 2

    def root(self, outputs: Array, scale: Any) -> Root:
        return Root(namespace(outputs).asarray(scale**0.5, outputs.dtype).reshape(1, -1))


class BinaryCrossEntropy(Loss):
    """ℓ = Σ log(1 + eᶠ) − y·f over the logits f, for targets from 0 to 1."""

    def _terms(self, outputs: Array, targets: Array) -> Array:
        y = targets.astype(outputs.dtype, copy=False)
        return y * np.logaddexp(0, -outputs) + (1 - y) * np.logaddexp(0, outputs)

    def root(self, outputs: Array, scale: Any) -> Root:
        return Root((scale * sigmoid_derivative(outputs)) ** 0.5)

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        targets = finite_array(y, "y")
        _refuse_any((targets < 0) | (targets > 1), targets, "binary targets lie from 0 to 1")
        return super().checked_targets(targets, shape)


class CrossEntropy(Loss):
    """ℓ = log Σ eᶠ − f[y] for logits f. Targets are class numbers, or rows of probabilities."""

    def _terms(self, outputs: Array, targets: Array) -> Array:
        surprise = logsumexp(outputs, axis=1, keepdims=True) - outputs
        if targets.ndim == 2:
            return surprise * targets.astype(outputs.dtype, copy=False)
        return surprise[np.arange(len(targets)), targets]

    def root(self, outputs: Array, scale: Any) -> Root:
        p = namespace(outputs).exp(outputs - outputs.max(axis=0))
        p /= p.sum(axis=0)
        return Root((scale * p) ** 0.5, p)

    def check_outputs(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or shape[1] < 2:
            raise InputError(
                f"cross_entropy needs outputs of shape (samples, 2 or more classes), not {shape}; "
                "for one logit, use binary_cross_entropy"
            )

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        targets = finite_array(y, "y")
        if targets.shape == shape:
            _refuse_any(targets < 0, targets, "probabilities cannot be negative")
            sums = targets.sum(axis=1)
            _refuse_any(abs(sums - 1) > 1e-4, sums, "each row of probabilities must sum to 1", "the sum of y")
            return targets
        labels = super().checked_targets(targets, shape[:1])
        wrong = (labels < 0) | (labels >= shape[1]) | (labels % 1 != 0)
        _refuse_any(wrong, labels, f"labels are whole numbers from 0 to {shape[1] - 1}")
        return labels.astype(np.intp)


LOSSES = {"squared": Squared(), "cross_entropy": CrossEntropy(), "binary_cross_entropy": BinaryCrossEntropy()}


def loss_named(name: str) -> Loss:
    return LOSSES[one_of(name, LOSSES, "loss")]


def _refuse_any(wrong: Array, values: Array, rule: str, name: str = "y") -> None:
    if wrong.any():
        place = np.unravel_index(int(wrong.argmax()), wrong.shape)
        raise InputError(f"{name}[{', '.join(map(str, place))}] is {to_host(values[place])}; {rule}")
