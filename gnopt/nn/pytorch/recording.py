"""The operations that a module performs on one batch, as PyTorch's dispatcher sees them.

In inference mode the dispatcher shows whole layers, such as ``linear``. One that gnopt does not know is
broken into its parts, where PyTorch can do that.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gnopt.backend import Array, read_only
from gnopt.errors import InputError
from gnopt.nn.pytorch.operations import OPERATIONS, RESHAPES
from gnopt.nn.pytorch.program import Program, Step, Value

_BY_SHAPE_ALONE = "zeros_like ones_like full_like new_zeros new_ones new_full".split()
_BRANCHES = ("item", "is_nonzero", "_local_scalar_dense")


def as_array(tensor: Any) -> Array:
    plain = tensor.detach().cpu()
    return read_only((plain.float() if plain.dtype == torch.bfloat16 else plain).numpy().copy())


def record(module: Any, batch: Any) -> Program:
    recorder = _Recorder([batch, *module.parameters()])
    with ExitStack() as stack:
        for name, layer in module.named_modules():
            label = f"{name or 'the module'} ({type(layer).__name__})"
            stack.enter_context(
                layer.register_forward_pre_hook(lambda *_, label=label: recorder.layers.append(label))
            )
            stack.enter_context(layer.register_forward_hook(lambda *_: recorder.layers.__delitem__(-1)))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.inference_mode(), recorder:
            result = module(batch)
    if not isinstance(result, torch.Tensor):
        raise InputError(
            f"the module must return one tensor, not a {type(result).__name__}; wrap it in one that does"
        )
    if not isinstance(output := recorder.described(result), Value):
        raise InputError("the module's outputs do not come from its inputs by PyTorch's operations")
    return Program(recorder.steps, output)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Tensors that derive from the inputs or the parameters are numbered values. All others are constants."""

    def __init__(self, leaves: list[Any]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.layers: list[str] = []
        self._outermost: list[str] = []
        self._writes: Counter[int] = Counter()
        self._known: dict[int, tuple[Any, Value, int]] = {}
        for number, leaf in enumerate(leaves):
            self._know(leaf, Value(number))
        self._leaves = len(leaves)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, called = kwargs or {}, func.overloadpacket.__name__
        if called in _BY_SHAPE_ALONE or not any(
            id(leaf) in self._known for leaf in tree_leaves((args, kwargs))
        ):
            return func(*args, **kwargs)
        plain = called.removesuffix("_")
        name = next((n for n in (f"{plain}.{func._overloadname}", plain) if n in OPERATIONS), None)
        if name is None or "out" in kwargs:
            return self._in_parts(func, called, args, kwargs)
        given = [
            args[k] if k < len(args) else kwargs.get(argument.name, argument.default_value)
            for k, argument in enumerate(func._schema.arguments)
        ]
        arguments = self.described(given[:1] if name in (*RESHAPES, "expand", "to", "_to_copy") else given)
        if name == "batch_norm" and given[5]:  # Running it would change the module's statistics.
            raise self._refusal("batch_norm on the batch's own statistics couples the samples")
        result = func(*args, **kwargs)
        if name in ("to", "_to_copy") and not result.is_floating_point():
            raise self._refusal(f"a conversion to {result.dtype} has no derivative")
        if name in (*RESHAPES, "expand"):
            arguments += (tuple(result.shape),)
        self._writes[_storage(args[0]) if called != plain else 0] += 1
        for part, tensor in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            self._know(tensor, Value(self._leaves + len(self.steps), part))
        self.steps.append(Step(name, arguments, self._layer()))
        return result

    def described(self, argument: Any) -> Any:
        """A value, a NumPy constant, a tuple of arguments or a plain setting."""
        if isinstance(argument, list | tuple):
            return tuple(map(self.described, argument))
        if not isinstance(argument, torch.Tensor):
            return argument if isinstance(argument, int | float | str) else None
        _, value, writes = self._known.get(id(argument), (None, None, 0))
        if writes != self._writes[_storage(argument)] and argument.numel():
            raise self._refusal("a tensor is read after it was changed in place through another view")
        return as_array(argument) if value is None else value

    def _know(self, tensor: Any, value: Value) -> None:
        self._known[id(tensor)] = tensor, value, self._writes[_storage(tensor)]

    def _in_parts(self, func: Any, called: str, args: Any, kwargs: Any) -> Any:
        if called in _BRANCHES:
            raise self._refusal("Python reads a value that depends on the data; use torch.where instead")
        if called in ("copy_", "index_put_", "fill_"):
            raise self._refusal(
                "assignment to part of a tensor is not supported; use torch.cat or torch.where"
            )
        self._outermost.append(called)
        with self:
            result = NotImplemented if called == "detach" else func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise self._refusal(f"the operation {self._outermost[0]} is not supported")
        self._outermost.pop()
        return result

    def _layer(self) -> str:
        return self.layers[-1] if self.layers else "the module"

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"in {self._layer()}: {cause}")


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()
