"""What a module shows of its own loss when it is run with labels."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gnopt.backend import Array, namespace
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch
from gnopt.errors import InputError
from gnopt.losses import Loss, Squared
from gnopt.losses.tokens import TokenCrossEntropy
from gnopt.sources.pytorch.copying import copy_with, shared_tensor
from gnopt.sources.pytorch.running import Calls, exact_arithmetic, outputs_in, returned
from gnopt.sources.pytorch.source import TorchSource
from gnopt.tensors import as_array

_SAME_LOSS = 1e-4
"""How far two values of one loss may differ, relatively. Most modules compute theirs in float32."""

_ROUNDED_LOSS = 1e-6
"""And absolutely: in float32, the logarithm of a probability near 1 has an error of about 10⁻⁷."""


def keywords_of(module: Any) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a module's ``forward``, in order."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: value for name, value in _parameters(module).items() if value.kind not in variadic}


def takes_any_keyword(module: Any) -> bool:
    return any(value.kind is value.VAR_KEYWORD for value in _parameters(module).values())


def labels_keyword(module: Any) -> str | None:
    """Return the keyword by which a module takes labels, or passes them on to a part that does."""
    keywords = keywords_of(module)
    for name in ("labels", "targets"):
        if name in keywords:
            return name
    if takes_any_keyword(module) and _parts_with_labels(module):
        return "labels"
    return None


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (AttributeError, ValueError):  # TorchScript shows no signature, and its lists have no ``forward``.
        return {}


def _parts_with_labels(module: Any) -> list[Any]:
    """PyTorch's own layers take none, and reading a signature is slow."""
    parts = [part for part in module.modules() if part is not module and not _is_stock(part)]
    return [part for part in parts if "labels" in keywords_of(part)]


def _is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("torch.nn.modules.") and "forward" not in vars(part)


class Probe:
    """Runs the module on a few samples; a copy if it takes labels, given which some change their settings."""

    def __init__(self, source: TorchSource, example: Batch) -> None:
        self._xp = namespace(source.parameters)
        self._dtype = source.tensors[0].dtype
        self._device = source.device
        self._array_dtype = source.parameters.dtype
        self._inputs = example.inputs.astype(self._array_dtype)
        self.targets = None if example.targets is None else self._xp.asarray(example.targets)
        self._keyword = labels_keyword(source.module)
        self._module = source.module
        if self._keyword is not None or _parts_with_labels(source.module):
            with exact_arithmetic():
                values = source.layout.split(shared_tensor(source.parameters))
                self._module = copy_with(source.module, values, shares_frozen=True)
        self._inner_calls: list[tuple[Callable[..., Any], Any]] = []

    @cached_property
    def outputs(self) -> Array:
        return as_array(self._outputs_in(self._result).to(self._dtype))

    @cached_property
    def _result(self) -> Any:
        """What the module returns. Calls of its parts that could take labels are noted, outermost last."""
        parts = _parts_with_labels(self._module)
        forwards = [part.forward for part in parts]
        try:
            for part, forward in zip(parts, forwards, strict=True):
                part.forward = partial(self._noted, forward)  # PEFT calls ``forward``, which skips any hook.
            return self._run(self._module, self._inputs)
        finally:
            for part, forward in zip(parts, forwards, strict=True):
                part.forward = forward

    def _noted(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._inner_calls.append((partial(forward, *args, **kwargs), result))
        return result

    def needs_labels(self) -> bool:
        """Return whether the module gives the outputs for these labels only if it is given the labels."""
        try:
            with_labels = self._outputs_in(self._with_labels(self.targets))
        except InputError:
            return False
        try:
            return bool(self.outputs.shape != with_labels.shape)
        except InputError:
            return True

    # The layout of a language model's outputs

    def likely_axis(self) -> int | None:
        """Return the axis of the classes, for outputs with three axes, if the module suggests one."""
        if self.outputs.ndim != 3:
            return None
        strides = self.outputs.strides
        if strides[1] < strides[2]:  # They were transposed, as PyTorch's loss wants them.
            return 1
        results = [self._result, *(result for _, result in self._inner_calls)]
        if any(hasattr(result, "logits") for result in results):
            return -1
        for array in self._inputs.arrays.values():
            if array.dtype.kind in "iu" and array.shape == self.outputs.shape[:2]:  # Token numbers.
                return -1
        return None

    def shifts(self, loss: TokenCrossEntropy) -> bool:
        """Return whether the module, or a language model that it wraps, predicts label t + 1 at t."""
        if self.outputs.ndim != 3:
            return False
        positions = loss.positions(self.outputs.shape)
        count = math.prod(positions.shape)
        # Class 0 is avoided, since it is often the padding, which a module may leave out.
        labels = np.tile(1 + np.arange(count) % (positions.classes - 1), (len(self.outputs), 1))
        verdict = self._shows_shift(partial(self._with_labels, labels), loss, labels)
        if verdict is not None:
            return verdict

        for call, result in reversed(self._inner_calls):
            if np.shape(getattr(result, "logits", ())) == (*labels.shape, positions.classes):
                run = partial(self._run, call, Arguments({"labels": labels}))
                return bool(self._shows_shift(run, loss, labels)) and not self._are_next_tokens()
        return False

    def _shows_shift(self, run: Callable[[], Any], loss: TokenCrossEntropy, labels: Array) -> bool | None:
        """Return whether the loss that ``run`` returns is shifted, or None if it returns none."""
        try:
            result = run()
        except InputError:
            return None
        own = _loss_in(result)
        if own is None:
            return None
        slopes = self._slopes(own, result)
        if slopes is not None:
            is_used = loss.positions(self.outputs.shape).grouped(slopes).any(axis=(0, 2))
            return bool(is_used[:-1].any() and not is_used[-1])
        # Values tell less, since an untrained model may give every label the same.
        labels = self._xp.asarray(labels)
        plain, shifted = (self._mean(TokenCrossEntropy(loss.axis, shift), labels) for shift in (False, True))
        return abs(shifted - own.item()) < abs(plain - own.item())

    def _slopes(self, own: Any, result: Any) -> Array | None:
        """Return the derivative of the module's loss by the outputs beside it, if it was made from those."""
        try:
            outputs = self._outputs_in(result)
            with exact_arithmetic():
                (slopes,) = torch.autograd.grad(own, outputs)
        except (InputError, RuntimeError):
            return None
        return as_array(slopes) if slopes.shape == self.outputs.shape else None

    def _are_next_tokens(self) -> bool:
        """Return whether the user has shifted the labels already, as a loop around a wrapper may."""
        labels = self.targets
        if labels is None:
            return False
        for array in self._inputs.arrays.values():
            if array.shape == labels.shape and labels.ndim == 2:
                tokens = self._xp.asarray(array)
                is_free = labels < 0
                are_next = ((labels[:, :-1] == tokens[:, 1:]) | is_free[:, :-1]).all()
                if are_next and not ((labels == tokens) | is_free).all():
                    return True
        return False

    # The module's own loss

    def require_same_loss(self, name: str, loss: Loss, reduction: str) -> None:
        """Refuse a named loss if the module computes another."""
        loss.check_outputs(self.outputs.shape)
        targets = loss.checked_targets(self.targets, self.outputs.shape)
        own = None
        if not isinstance(loss, TokenCrossEntropy):
            targets = targets.astype(self.outputs.dtype)
        elif targets.shape == self.outputs.shape:
            # Few modules take probabilities, and ``transformers`` would guess another loss from them.
            likeliest = targets.argmax(axis=loss.axis)
            own = self._own_loss(likeliest)
            if own is not None:
                targets = likeliest
        if own is None:
            assert self.targets is not None
            own = self._own_loss(targets.reshape(self.targets.shape))
        count = loss.count(self.outputs.shape, targets)
        if own is None or not count:
            return

        mean = self._mean(loss, targets)
        values = [mean]
        if reduction == "sum":
            values.append(mean * count)
        if not isinstance(loss, TokenCrossEntropy):  # PyTorch averages over the outputs too, and has no ½.
            factor = 2 if isinstance(loss, Squared) else 1
            values += [factor * value for value in values] + [factor * mean / self.outputs[0].size]
        close = partial(math.isclose, own.item(), rel_tol=_SAME_LOSS, abs_tol=_ROUNDED_LOSS)
        if not any(map(close, values)):
            raise InputError(
                f"on the first samples the module's own loss is {own.item():.6g}, but {name} gives "
                f"{mean:.6g}; pass the loss that you mean as a PyTorch loss object or a function"
            )

    def _own_loss(self, labels: Array) -> Any:
        """Return the module's loss for these labels, or None if it does not compute one from such labels."""
        try:
            return _loss_in(self._with_labels(labels))
        except InputError:
            return None

    def _mean(self, loss: Loss, targets: Array) -> float:
        return float(loss.total(self.outputs, targets)) / max(loss.count(self.outputs.shape, targets), 1)

    def _with_labels(self, labels: Any) -> Any:
        if self._keyword is None:
            raise InputError("the module takes no labels")
        if labels.dtype.kind != "f":
            labels = labels.astype(np.int64)
        inputs = replace(self._inputs, arrays=self._inputs.arrays | {self._keyword: labels})
        return self._run(self._module, inputs.astype(self._array_dtype))

    def _run(self, function: Callable[..., Any], inputs: Arguments) -> Any:
        devices = [self._device] if self._device.type == "cuda" else []
        with exact_arithmetic(), torch.random.fork_rng(devices):
            return returned(function, inputs, self._device, Calls(self._dtype))

    def _outputs_in(self, result: Any) -> Any:
        return outputs_in(result, len(self._inputs))


def _loss_in(result: Any) -> Any:
    """Return the loss in what a module returned: its ``loss``, or a scalar that is alone or in a tuple."""
    if isinstance(result, Mapping):
        candidates = [result.get("loss")]
    elif isinstance(result, tuple | list):
        candidates = list(result)
    else:
        candidates = [getattr(result, "loss", result)]
    scalars = [value for value in candidates if isinstance(value, torch.Tensor) and value.ndim == 0]
    return scalars[0] if scalars else None
