"""Calling a module so that PyTorch can differentiate it twice, in the precision of its parameters."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gnopt.curvature.arguments import Arguments
from gnopt.errors import InputError
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.substitutes import SUBSTITUTES

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

_ONE_AT_A_TIME = threading.RLock()
"""PyTorch's settings belong to the whole process. Its own threads keep the cores busy."""


_are_settings_held = False
"""Whether the thread that has that lock is within ``_process_settings``."""


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Have PyTorch record its graph and keep all digits, whatever the caller has set.

    Only the outermost use takes as long as a small layer, so a job of many steps enters it around them all.
    """
    with _ONE_AT_A_TIME, nullcontext() if _are_settings_held else _process_settings(), recording():
        yield


@contextmanager
def recording() -> Iterator[None]:
    """Have PyTorch record its graph, in the tensors' own types, whatever the caller has set."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _without_autocast("cpu"),
        _without_autocast("cuda"),
    ):
        yield


@contextmanager
def _process_settings() -> Iterator[None]:
    global _are_settings_held
    settings = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    precisions = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        # The fused kernels of attention have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), _uncompiled():
            _are_settings_held = True
            yield
    finally:
        _are_settings_held = False
        for setting, precision in zip(settings, precisions, strict=True):
            setting.fp32_precision = precision


def _without_autocast(device_type: str) -> AbstractContextManager[Any]:
    """Making PyTorch's context takes as long as a small layer, so that is done only if autocast is on."""
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def _uncompiled() -> AbstractContextManager[Any]:
    """What ``torch.compile`` makes has no second derivative either. Its compiler is slow to import."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


class Calls(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, it adjusts the few calls that would get in the way.

    ``rounds_to_float32`` says that a value which depends on the parameters had fewer digits than float64.
    """

    def __init__(self, dtype: Any, is_forward_mode: bool = False) -> None:
        super().__init__()
        self.rounds_to_float32 = False
        self._is_float64 = dtype == torch.float64
        self._is_forward_mode = is_forward_mode

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding:
            return self._embedding(*args, **kwargs)
        if function is torch.Tensor.register_hook and self._is_forward_mode:
            raise NotImplementedError("forward mode ignores a hook, which may alter the gradient")
        result = self._promoting(function, args, kwargs)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            if result.requires_grad and result.dtype != torch.float64:
                self.rounds_to_float32 = True
            if self._is_forward_mode and not torch.is_grad_enabled():  # Forward mode ignores ``no_grad``.
                return result.detach()
        return result

    def _promoting(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A module that was written for float32 may make tensors of that type, which meet float64 weights."""
        try:
            return _unfused(function, args, kwargs)
        except (RuntimeError, ValueError):
            if not self._is_float64:
                raise
            return _unfused(function, _promoted(args), _promoted(kwargs))

    def _embedding(
        self, input: Any, weight: Any, padding_idx: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        kwargs.pop("sparse", None)  # A sparse gradient cannot be differentiated again.
        rows = torch.nn.functional.embedding(input, weight, padding_idx, *args[:3], **kwargs)
        if self._is_forward_mode and padding_idx is not None:  # Reverse mode takes that row for a constant.
            return torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)
        return rows


def _unfused(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the function. Fused recurrent kernels hide their products, and have no second derivative."""
    if function in SUBSTITUTES:
        result = SUBSTITUTES[function](*args, **kwargs)
        if result is not None:
            return result
    if function not in _RECURRENT:
        return function(*args, **kwargs)
    backends = (torch.backends.mkldnn, torch.backends.cudnn)
    were_enabled = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        return function(*args, **kwargs)
    finally:
        for backend, was_enabled in zip(backends, were_enabled, strict=True):
            backend.enabled = was_enabled


def _promoted(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        return value.double()
    if type(value) in (tuple, list):
        return type(value)(map(_promoted, value))
    if type(value) is dict:
        return {key: _promoted(item) for key, item in value.items()}
    return value


def returned(
    module: Callable[..., Any], X: Arguments, device: Any, calls: Calls | None, is_spare: bool = False
) -> Any:
    """Return whatever the module returns. It may write to X, so it gets a copy unless that ``is_spare``."""
    values = X.constants | {
        key: shared_tensor(array).to(device, copy=not is_spare) for key, array in X.arrays.items()
    }
    positional = [values[place] for place in sorted(key for key in values if isinstance(key, int))]
    keywords = {key: value for key, value in values.items() if isinstance(key, str)}
    if X.container is not None:
        positional = [X.container(keywords or positional)]
        keywords = {}
    try:
        with calls or nullcontext():
            return module(*positional, **keywords)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        shapes = ", ".join(f"{array.shape} of {array.dtype}" for array in X.arrays.values())
        raise InputError(f"the module fails on a batch of shape {shapes}: {error}") from error


def outputs_in(result: Any, samples: int) -> Any:
    """Return the outputs in what a module returned: a tensor, alone or beside a loss, or its ``logits``."""
    outputs = getattr(result, "logits", result)
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    if isinstance(outputs, tuple | list):
        others = [item for item in outputs if item is not None and getattr(item, "ndim", None) != 0]
        if len(others) == 1:
            outputs = others[0]
    if not isinstance(outputs, torch.Tensor) or not outputs.is_floating_point():
        raise InputError(
            f"the module must return one tensor of floats, or something with logits, not "
            f"{type(result).__name__}; wrap it in a module that picks the outputs"
        )
    if samples == 1 and outputs.shape[:1] != (1,):  # A bare ``squeeze`` has taken the samples' axis too.
        outputs = outputs[None]
    if outputs.shape[:1] != (samples,):
        raise InputError(
            f"the module must return a row for each sample, but gives shape {tuple(outputs.shape)} "
            f"for {samples} samples"
        )
    return outputs
