"""A user's ``loss(outputs, targets)``, written in PyTorch, as a sum over the samples.

The function may return each sample's terms, their sum, or a mean. A mean is multiplied by the number by which
it divided, and that number is the batch's ``count``. So one division by the count of all the data is left,
and K does not depend on the batching. The function always runs in float64.
"""

import copy
from typing import Any

import numpy as np
import torch

from gnopt.autodiff import logsumexp
from gnopt.autodiff.fingerprint import fingerprint
from gnopt.autodiff.tracer import Tracer, concrete
from gnopt.backend import Array, namespace
from gnopt.checks import finite_array
from gnopt.errors import InputError
from gnopt.losses import Loss, Root
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.losses.divisions import Divisions
from gnopt.sources.pytorch.losses.hessian import LossHessian
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.tensors import as_array

_ROUNDING = {False: 1e-14, True: 1e-6}
"""The error of a value or a second derivative, relative to a typical one: in float64, and in float32."""

_AGREEMENT = {False: 1e-10, True: 1e-4}
"""How far two routes to one sum may differ, likewise."""

_NORMALISED = 1e-3
"""How far the logarithm of the sum of probabilities may be from 0. A float32 sum of 10⁵ terms passes."""

_NUDGE = 1e-3
"""A point this near the targets is within the bend of a robust loss, yet off any kink at the targets."""


class FunctionLoss(Loss):
    """The function, examined on a model's ``outputs`` and the ``targets`` for a few samples."""

    has_exact_root = True
    spreads_curvature = False

    def __init__(self, function: Any, outputs: Array, targets: Array | None) -> None:
        self.needs_targets = targets is not None
        self._name = getattr(function, "__name__", type(function).__name__)
        self._device = shared_tensor(outputs).device
        self._function = function
        if isinstance(function, torch.nn.Module):
            self._function = copy.deepcopy(function).requires_grad_(False).to(self._device, torch.float64)
        self._is_mean = False
        self._divisor: int | None = None
        """Which of the function's divisions makes its mean. With None, it divides by the samples."""
        self._softmax_axis: int | None = None
        self._rounds_to_float32 = False
        self._typical_curvature = 0.0

        if targets is not None:
            targets = self.checked_targets(targets, outputs.shape)
        with exact_arithmetic():
            self._find_reduction(_as_tensor(outputs), _as_tensor(targets))
            self._find_curvature(outputs, targets)
        self.check_batch(outputs, targets)

    def __str__(self) -> str:
        return f"the loss {self._name}"

    # The protocol

    def value(self, outputs: Array, targets: Array) -> Array:
        if isinstance(outputs, Tracer):
            return self._expansion(outputs, targets)
        values = [self.total(outputs[k : k + 1], targets[k : k + 1]) for k in range(len(outputs))]
        return namespace(outputs).stack(values)

    def total(self, outputs: Array, targets: Array, weights: Array | None = None) -> Any:
        if weights is not None or isinstance(outputs, Tracer):
            return super().total(outputs, targets, weights)
        with exact_arithmetic():
            return as_array(self._sum(_as_tensor(outputs), _as_tensor(targets)))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        with exact_arithmetic():
            return self._hessian(outputs, targets).gradient()

    def root(self, outputs: Array, targets: Array | None) -> Root:
        with exact_arithmetic():
            self._require_additive(_as_tensor(outputs), _as_tensor(targets))
            return self._hessian(outputs, targets).root()

    def checked_root(self, outputs: Array, targets: Array | None) -> Root:
        return self.root(outputs, targets)

    def count(self, output_shape: tuple[int, ...], targets: Array | None) -> float:
        if self._divisor is None or not output_shape[0]:
            return output_shape[0]
        # A mean's divisor depends only on the targets, so any outputs will do.
        with exact_arithmetic():
            outputs = torch.zeros(output_shape, dtype=torch.float64, device=self._device)
            return self._sum_and_count(outputs, _as_tensor(targets))[1]

    def check_batch(self, outputs: Array, targets: Array | None) -> None:
        self.root(outputs, targets)

    def checked_targets(self, y: Any, shape: tuple[int, ...]) -> Array:
        targets = finite_array(y, "y")
        if targets.shape[:1] != shape[:1]:
            raise InputError(f"y has shape {targets.shape}, but there are {shape[0]:,} samples")
        return targets

    def identity(self) -> str:
        return f"function {fingerprint(self._function).digest}"

    # Calling it

    def _call(self, outputs: Any, targets: Any) -> tuple[Any, list[float]]:
        """Return the function's result, and the numbers by which it divided to make scalars."""
        if self._softmax_axis is not None:
            outputs = outputs.log_softmax(self._softmax_axis)
        arguments = (outputs.clone(), None if targets is None else targets.clone())  # It may write to them.
        calls = Divisions()
        try:
            with calls:
                result = self._function(*arguments)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            if targets is None:
                raise InputError(f"{self} fails without targets ({error}); give y") from error
            shapes = f"outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)}"
            raise InputError(f"{self} fails on {shapes}: {error}") from error
        if not isinstance(result, torch.Tensor) or (result.numel() > 1 and result.numel() % len(outputs)):
            raise InputError(f"{self} must return a tensor with one value, or with a row for each sample")
        self._rounds_to_float32 |= calls.rounds_to_float32
        return result.double(), calls.divisors

    def _sum_and_count(self, outputs: Any, targets: Any) -> tuple[Any, float]:
        if len(outputs) == 1:  # Many functions ``squeeze``, which would take a lone sample's axis too.
            twice, count_of_two = self._sum_and_count(_doubled(outputs), _doubled(targets))
            return twice / 2, count_of_two / 2
        result, divisors = self._call(outputs, targets)
        if not self._is_mean:
            return result.sum(), len(outputs)
        count: float = len(outputs)
        if self._divisor is not None:
            count = divisors[self._divisor] if self._divisor < len(divisors) else 0
        if not count:  # The mean of nothing is NaN.
            return 0 * outputs.sum(), 0
        return count * result.sum(), count

    def _sum(self, outputs: Any, targets: Any) -> Any:
        return self._sum_and_count(outputs, targets)[0]

    def _hessian(self, outputs: Array, targets: Array | None) -> LossHessian:
        point = _as_tensor(outputs).requires_grad_()
        total = self._sum(point, _as_tensor(targets))
        noise = _ROUNDING[self._rounds_to_float32] * self._typical_curvature
        return LossHessian(total, point, outputs.dtype, _AGREEMENT[self._rounds_to_float32], noise, str(self))

    def _expansion(self, outputs: Any, targets: Array) -> Any:
        """gnopt's tracer cannot follow PyTorch. It gets Taylor's quadratic, which has the same Hessian."""
        point = concrete(outputs)
        xp = namespace(point)
        samples, size = len(point), point[0].size
        identities = xp.broadcast_to(xp.eye(size, dtype=point.dtype)[:, :, None], (size, size, samples))
        hessians = self.root(point, targets).hessian_product(identities).T
        steps = (outputs - point).reshape(samples, size)
        slopes = (
            self.gradient(point, targets).reshape(samples, size) + (hessians @ steps[:, :, None])[:, :, 0] / 2
        )
        return self.value(point, targets).astype(point.dtype) + np.sum(slopes * steps, axis=1)

    # Examining it

    def _find_reduction(self, outputs: Any, targets: Any) -> None:
        """Giving each sample twice doubles a sum, and leaves a mean as it is."""
        outputs = torch.cat([outputs, _moved(outputs)])
        targets = _doubled(targets)
        if self._call(outputs, targets)[0].requires_grad:
            raise InputError(f"{self} depends on parameters other than through the outputs")
        outputs.requires_grad_()
        once, divisors = self._call(outputs, targets)
        twice, doubled_divisors = self._call(_doubled(outputs), _doubled(targets))
        if not once.isfinite().all():
            raise InputError(f"{self} is not finite on the first samples")
        if once.numel() == 1:
            self._is_mean = bool(abs(twice - once) < abs(twice - 2 * once))
            self.is_averaged = self._is_mean

        candidates: list[int | None] = [None]
        if self._is_mean:
            pairs = enumerate(zip(divisors, doubled_divisors, strict=False))
            candidates += [number for number, (one, two) in pairs if np.isclose(two, 2 * one)]
        # The last division is the likeliest, and the samples' number the last resort.
        for candidate in reversed(candidates):
            self._divisor = candidate
            if self._is_additive(outputs, targets, 1):
                break
        self._require_additive(outputs, targets)

    def _is_additive(self, outputs: Any, targets: Any, cut: int) -> bool:
        """Return whether the sum is that of the samples before the cut, plus that of the others."""
        parts = []
        for part in (slice(cut), slice(cut, None)):
            parts.append(self._sum(outputs[part], None if targets is None else targets[part]).item())
        whole = self._sum(outputs, targets).item()
        # A term near zero is a difference of numbers of the outputs' size.
        rounding = _ROUNDING[self._rounds_to_float32] * abs(outputs).sum().item()
        allowed = _AGREEMENT[self._rounds_to_float32] * sum(map(abs, parts)) + rounding
        return not abs(whole - sum(parts)) > allowed  # Outputs that overflow are refused elsewhere.

    def _require_additive(self, outputs: Any, targets: Any) -> None:
        cuts = {1, len(outputs) // 2} if len(outputs) > 1 else set()
        if not all(self._is_additive(outputs, targets, cut) for cut in cuts):
            raise InputError(
                f"{self} couples the samples of a batch, so K would depend on the batching; it must be a "
                "sum or a mean of terms that each depend on one sample"
            )

    def _find_curvature(self, outputs: Array, targets: Array | None) -> None:
        """A piecewise loss, such as Huber's, may be straight at these outputs and curved elsewhere."""
        moved = as_array(_moved(_as_tensor(outputs)))
        points = [outputs, moved]
        if targets is not None and targets.size == outputs.size:
            points.append(targets.reshape(outputs.shape).astype(float) * (1 - _NUDGE) + _NUDGE * moved)
        hessians = [self._hessian(point, targets) for point in points]
        sizes = [hessian.size() for hessian in hessians]
        self._typical_curvature = max(sizes[:2])
        self.has_diagonal_root = all(hessian.diagonal() is not None for hessian in hessians)
        if any(sizes):
            return

        axes = [axis for axis in (1, -1) if outputs.ndim > 1 and are_log_probabilities(outputs, axis)]
        if not axes or self._softmax_axis is not None:
            raise InputError(f"{self} has no curvature in the outputs, so K would be zero")
        # As for ``NLLLoss``: a second ``log_softmax`` changes no value, and has the curvature of the first.
        self._softmax_axis = axes[0]
        self._find_curvature(outputs, targets)


class FunctionForSteps(FunctionLoss):
    """A function of which only the gradient is wanted. It need not be convex, and may couple the samples."""

    def check_batch(self, outputs: Array, targets: Array | None) -> None:
        return None

    def _find_curvature(self, outputs: Array, targets: Array | None) -> None:
        return None

    def _require_additive(self, outputs: Any, targets: Any) -> None:
        return None

    def sum_and_count(self, outputs: Any, targets: Any, weights: Any) -> tuple[Any, float]:
        """Return Σ weight·ℓ in the graph of the outputs, and the batch's count. All three are tensors."""
        if weights is None:
            return self._sum_and_count(outputs, targets)
        singles = map(self._sum_and_count, outputs.split(1), targets.split(1))
        values, counts = zip(*singles, strict=True)
        return (torch.stack(values) * weights).sum(), sum(counts)


def are_log_probabilities(outputs: Array, axis: int) -> bool:
    return bool((abs(logsumexp(outputs, axis=axis)) <= _NORMALISED).all())


def _as_tensor(array: Array | None) -> Any:
    """Floats become float64, and integers int64, which PyTorch wants of labels."""
    if array is None:
        return None
    dtype = {"f": np.float64, "b": bool}.get(array.dtype.kind, np.int64)
    return shared_tensor(array.astype(dtype, copy=False))


def _doubled(tensor: Any) -> Any:
    return None if tensor is None else torch.cat([tensor, tensor])


def _moved(outputs: Any) -> Any:
    """Return other outputs, which are still positive, or still below 1, if these are."""
    noise = torch.rand(outputs.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (outputs + noise.to(outputs.device)) / 2
