"""``from_torch``: translate a module once, and check the translation against PyTorch."""

from typing import Any

import numpy as np

from gnopt.autodiff import vjp
from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.nn.network import Network
from gnopt.nn.pytorch.program import Program

_CHECKED_SAMPLES = 8


class TorchNetwork(Network):
    """A translated module, with its buffers and the further names of its tied weights."""

    def __init__(
        self,
        name: str,
        program: Program,
        named: dict[str, Array],
        others: dict[str, Any],
        sample_shape: tuple[int, ...],
    ) -> None:
        super().__init__(named)
        self._name, self._program, self._others, self.sample_shape = name, program, others, sample_shape

    def apply(self, x: Array, parameters: dict[str, Array]) -> Array:
        self.require_sample_shape(x)
        return self._program(x, *parameters.values())

    def other_state(self) -> dict[str, Any]:
        return self._others

    def __repr__(self) -> str:
        return f"<{self._name} from PyTorch, with {self.layout.size:,} parameters>"


def from_torch(module: Any, example_input: Any) -> Network:
    """The network that computes ``module(X)`` for any number of samples like ``example_input``'s.

    The parameters are copied, in the module's dtype and under its names and order. If only some are frozen,
    the result is ``only`` the others. Outputs and derivatives are checked against PyTorch's. An operation
    that gnopt lacks, or a layer that is random or couples the samples, is refused by name.
    """
    try:
        import torch
    except ImportError:
        raise InputError("from_torch needs PyTorch; install gnopt's 'torch' extra") from None
    from gnopt.nn.pytorch.recording import as_array, record

    if not isinstance(module, torch.nn.Module) or not (parameters := dict(module.named_parameters())):
        raise InputError(f"module must be a torch.nn.Module with parameters, not {type(module).__name__}")
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule | torch.nn.DataParallel) or hasattr(layer, "_orig_mod"):
            raise InputError(
                f"{name or 'the module'} is a {type(layer).__name__}; pass the plain module that it wraps"
            )
        is_random = isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p
        if layer.training and (is_random or getattr(layer, "track_running_stats", False)):
            raise InputError(f"{name} ({type(layer).__name__}) is in training mode; call module.eval() first")
    example = (
        example_input[0] if isinstance(example_input, tuple) and len(example_input) == 1 else example_input
    )
    if isinstance(example, tuple) or (example := torch.as_tensor(example)).ndim < 2 or not len(example):
        raise InputError("example_input must be one batch of samples, with a first axis that runs over them")
    if not example.is_floating_point():
        raise InputError(
            f"example_input is {example.dtype}, but gnopt's networks take floats; an embedding is "
            "not supported"
        )
    example = example.detach().to(next(iter(parameters.values())))

    def batch(size: int) -> Any:
        return example[torch.arange(size) % len(example)]

    try:
        program = record(module, batch(2)).generalized(record(module, batch(3)))
    except RuntimeError as error:
        raise InputError(
            f"the module does not run on a batch of samples like example_input's: {error}"
        ) from error
    firsts = {id(value): name for name, value in parameters.items()}
    state = module.state_dict(keep_vars=True).items()
    others = {
        name: firsts.get(id(value)) or as_array(value) for name, value in state if name not in parameters
    }
    named = {name: as_array(value) for name, value in parameters.items()}
    net = TorchNetwork(type(module).__name__, program, named, others, tuple(example.shape[1:]))
    _require_agreement(net, module, batch(_CHECKED_SAMPLES))
    trainable = [name for name, value in parameters.items() if value.requires_grad]
    return net.only(*trainable) if 0 < len(trainable) < len(parameters) else net


def _require_agreement(net: Network, module: Any, batch: Any) -> None:
    """Noise on all samples but the first keeps an example of zeros from hiding a difference."""
    import torch

    from gnopt.nn.pytorch.recording import as_array

    rng = np.random.default_rng(0)
    batch[1:] += torch.as_tensor(rng.random(batch[1:].shape) / 10).to(batch)
    leaves = {name: value.detach().clone().requires_grad_() for name, value in module.named_parameters()}
    with torch.enable_grad():
        outputs = torch.func.functional_call(module, leaves, batch.clone())
        seed = torch.as_tensor(rng.standard_normal(outputs.shape)).to(outputs)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), seed, materialize_grads=True)
    x = as_array(batch).astype(net.dtype)
    own, pull_back = vjp(lambda p: net.apply(x, net.layout.split(p)), net.parameters)
    tolerance = 1e-7 if batch.dtype == torch.float64 else max(1e-2, 20 * torch.finfo(batch.dtype).eps)
    if not _agree(own, as_array(outputs), tolerance):
        raise InputError(
            "the translated outputs differ from PyTorch's; does the module compute outside PyTorch?"
        )
    if not _agree(
        pull_back(as_array(seed)),
        net.layout.join(dict(zip(leaves, map(as_array, gradients), strict=True))),
        tolerance,
    ):
        raise InputError(
            "PyTorch's gradient is not that of the module's outputs, as after no_grad or a custom backward"
        )


def _agree(own: Array, theirs: Array, tolerance: float) -> bool:
    return bool(
        own.shape == theirs.shape and np.linalg.norm(own - theirs) <= tolerance * np.linalg.norm(theirs)
    )
