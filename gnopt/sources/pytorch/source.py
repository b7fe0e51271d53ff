"""A module at fixed parameters, as a ``Source``."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.autograd import forward_ad

from gnopt.backend import Array, namespace, read_only
from gnopt.checks import finite_array
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.source import Activation, Source
from gnopt.curvature.structure import Structure
from gnopt.errors import InputError
from gnopt.layout import Layout
from gnopt.sources.pytorch.copying import Watch, architecture_digest, copy_with, shared_tensor
from gnopt.sources.pytorch.linearization import Shortcuts, TorchLinearization
from gnopt.sources.pytorch.running import Calls, exact_arithmetic, outputs_in, returned
from gnopt.tensors import as_array

_KEPT_PER_SAVED = 2
"""The graph of the backward pass keeps about as much again as that of the forward pass."""

_ACTIVATIONS = {"tanh": "tanh", "sigmoid": "sigmoid", "relu": "relu", "gelu": "GELU"}
"""By the names of PyTorch's functions."""


class TorchSource(Source):
    """A private copy of a module. Its parameters are the trainable ones, in order, with tied ones once.

    They are views of the flat ``parameters``. Frozen ones share the memory of the user's, so a change to
    those is refused. Batches are ``Arguments``, and may differ in shape.

    ``structures`` has the sizes for each shape of sample that ``measure`` has seen, and ``frozen_widths``
    the size of a sample's largest activation before any trainable parameter. ``examine`` keeps the
    batch that it ``examined``, and sets ``grids`` and ``work``, the multiply-adds of one sample's forward
    pass. ``has_own_rows`` is for ``plain_grids``, and shared with all copies. If the source
    ``follows_module``, it stands for the user's module as that is now, so that any change to it is refused.
    """

    def __init__(self, module: Any) -> None:
        trainable = trainable_parameters(module)
        self.layout = Layout({name: tuple(value.shape) for name, value in trainable.items()})
        first_names = {id(value): name for name, value in trainable.items()}
        every_name = module.named_parameters(remove_duplicate=False)
        further_names = [(name, value) for name, value in every_name if name not in trainable]
        self._aliases = {name: first_names[id(value)] for name, value in further_names if value.requires_grad}
        self.device = next(iter(trainable.values())).device
        self.shortcuts = Shortcuts()
        self.structures: dict[Any, Structure] = {}
        self.frozen_widths: dict[Any, int] = {}
        self.grids: list[Any] = []
        self.has_own_rows: dict[int, bool] = {}
        self.work = 0.0
        self.examined: Arguments | None = None
        self.watch: Watch | None = Watch(module)
        self.follows_module = True
        self._hold(module, flat_copy(trainable))

    def _hold(self, module: Any, parameters: Array) -> None:
        self.parameters = read_only(parameters)
        with exact_arithmetic():
            self.module = copy_with(module, self.layout.split(shared_tensor(parameters)), shares_frozen=True)
        by_name = dict(self.module.named_parameters())
        self.tensors = [by_name[name] for name in self.layout.shapes]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watch": None, "module": self.model, "tensors": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(self.module, self.parameters)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    # The protocol

    @property
    def model(self) -> Any:
        with exact_arithmetic():
            named = zip(self.layout.shapes, self.tensors, strict=True)
            values = {name: tensor.detach().clone() for name, tensor in named}
            return copy_with(self.module, values, shares_frozen=False)

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.layout.shapes

    @property
    def parameter_aliases(self) -> dict[str, str]:
        return self._aliases

    def with_parameters(self, parameters: Array) -> Self:
        source = copy.copy(self)
        source.follows_module = False
        source._hold(self.module, parameters)
        return source

    def linearize(self, X: Any) -> TorchLinearization:
        with exact_arithmetic():
            return self.linearization_of(X, self.run(X))

    def outputs(self, X: Any) -> Array:
        with exact_arithmetic(), torch.no_grad():
            return as_array(self.run(X).to(self.tensors[0].dtype))

    def structure(self, sample_shape: tuple[int, ...]) -> Structure:
        return self.structures[sample_shape]

    def identity(self, sample_shape: tuple[int, ...]) -> dict[str, str]:
        return {"architecture": architecture_digest(self.module)}

    def example(self, sample_shape: tuple[int, ...]) -> Any:
        assert self.examined is not None
        return self.examined.astype(self.parameters.dtype)

    def activations(self, X: Any) -> list[Activation]:
        calls = _ActivationCalls(self.tensors[0].dtype)
        with exact_arithmetic():
            outputs = self.run(X, calls)
        return [
            Activation(function, as_array(arguments), result is outputs)
            for function, arguments, result in calls.activations
            if arguments.shape[:1] == (len(X),)
        ]

    # Further steps

    def for_other_samples(self) -> Self:
        """Return a source with this very module, whose notes on new shapes do not reach this one."""
        source = copy.copy(self)
        source.structures = dict(self.structures)
        source.frozen_widths = dict(self.frozen_widths)
        return source

    def run(self, X: Arguments, calls: Calls | None = None) -> Any:
        """Return the outputs as a tensor. The caller has entered ``exact_arithmetic``."""
        calls = calls or Calls(self.tensors[0].dtype)
        return outputs_in(returned(self.module, X, self.device, calls), len(X))

    def require_unchanged(self) -> None:
        """Refuse to go on if the user's module is no longer the one that this stands for."""
        if self.watch is None:
            return
        changed = self.watch.first_change(only_shared=not self.follows_module)
        if changed is not None:
            raise InputError(f"the module's {changed} has changed since K was made; make K again")

    def measure(self, X: Arguments) -> Array:
        """Return the outputs, and note the ``structure`` for samples of this shape. It keeps no graph."""
        if X.shape[1:] in self.structures:
            return self.outputs(X)
        of_parameters = {tensor.untyped_storage().data_ptr() for tensor in self.module.parameters()}
        sizes = []

        def count(saved: Any) -> None:
            if saved.is_sparse or saved.untyped_storage().data_ptr() not in of_parameters:
                sizes.append(saved.numel())

        with exact_arithmetic(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: None):
            calls = _FrozenSizes(self.tensors[0].dtype, len(X))
            outputs = self.run(X, calls)
        self.frozen_widths[X.shape[1:]] = calls.widest
        sizes.append(outputs.numel())
        self.structures[X.shape[1:]] = Structure(
            size=self.layout.size,
            sample_shape=X.shape[1:],
            output_shape=tuple(outputs.shape[1:]),
            activations=1 + _KEPT_PER_SAVED * sum(sizes) // len(X),
            widest=1 + max(sizes) // len(X),
        )
        return as_array(outputs.to(self.tensors[0].dtype))

    def linearize_along(self, X: Arguments, direction: Array) -> tuple[TorchLinearization, Array]:
        """Return the linearisation and J·v, by forward mode, which not every operation has."""
        dtype = self.tensors[0].dtype
        pieces = self.layout.split(shared_tensor(direction))
        with exact_arithmetic(), forward_ad.dual_level():
            duals = dict(zip(pieces, map(forward_ad.make_dual, self.tensors, pieces.values()), strict=True))
            module = partial(_call_with, self.module, duals)
            result = returned(module, X, self.device, Calls(dtype, is_forward_mode=True))
            outputs, tangent = forward_ad.unpack_dual(outputs_in(result, len(X)))
            if tangent is None:
                tangent = torch.zeros_like(outputs)
            return self.linearization_of(X, outputs), as_array(tangent.to(dtype))

    def linearization_of(self, X: Arguments, outputs: Any) -> TorchLinearization:
        return TorchLinearization(X, outputs, self.tensors, self.layout, self.shortcuts)


def _call_with(module: Any, parameters: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch.func.functional_call(module, parameters, args, kwargs)


class _ActivationCalls(Calls):
    """Also notes each activation function's name, arguments and result."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.activations: list[tuple[str, Any, Any]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "").rstrip("_")
        if name not in _ACTIVATIONS or not args or not args[0].requires_grad:
            return super().__torch_function__(function, types, args, kwargs)
        arguments = args[0].detach().clone()  # The activation may overwrite them.
        result = super().__torch_function__(function, types, args, kwargs)
        self.activations.append((_ACTIVATIONS[name], arguments, result))
        return result


class _FrozenSizes(Calls):
    """Also notes the most numbers for each sample in any result that depends on no trainable parameter."""

    def __init__(self, dtype: Any, samples: int) -> None:
        super().__init__(dtype)
        self.widest = 1
        self._samples = samples

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        is_frozen = isinstance(result, torch.Tensor) and not result.requires_grad and not result.is_nested
        if is_frozen and result.shape[:1] == (self._samples,):
            self.widest = max(self.widest, result.numel() // self._samples)
        return result


def trainable_parameters(module: Any) -> dict[str, Any]:
    for name, value in module.named_parameters():
        if torch.nn.parameter.is_lazy(value):
            raise InputError(f"{name} has no shape yet; run the module once on a batch")
    trainable = {name: value for name, value in module.named_parameters() if value.requires_grad}
    if not sum(value.numel() for value in trainable.values()):
        raise InputError("the module has no trainable parameters")
    devices = {value.device for value in module.parameters()}
    if len(devices) > 1 or devices.pop().type not in ("cpu", "cuda"):
        raise InputError("the module's parameters must all be on the CPU, or all on one CUDA device")
    for name, value in trainable.items():
        if not value.is_floating_point():
            raise InputError(f"{name} is {value.dtype}, but parameters must be real")
        finite_array(as_array(value, name), name)
    return trainable


def flat_copy(trainable: dict[str, Any]) -> Array:
    """Return the values end to end: in float64 if any is, and otherwise in float32."""
    is_double = any(value.dtype == torch.float64 for value in trainable.values())
    dtype = np.float64 if is_double else np.float32
    arrays = [as_array(value).ravel() for value in trainable.values()]
    return namespace(*arrays).concatenate(arrays, dtype=dtype)
