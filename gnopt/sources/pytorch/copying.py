"""Copies of a module that hold other parameters, and noticing that the user's own has changed."""

import copy
import hashlib
import warnings
import weakref
import zlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from gnopt.backend import Array, on_device
from gnopt.errors import InputError
from gnopt.layout import Layout
from gnopt.storage import array_digest
from gnopt.tensors import as_array

_WATCHED_ENTRIES = 1 << 12
"""Of a tensor that was copied, about this many entries are watched. No change to it could reach the copy."""

_NUMPY_FLOATS = (torch.float32, torch.float64)

_PLAIN_TYPES = (bool, int, float, str, tuple, type(None))


def shared_tensor(array: Array) -> Any:
    """Return a tensor in the array's memory, to which nobody may write."""
    if on_device(array):
        return torch.from_dlpack(array)
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # PyTorch has no read-only tensors, and says so.
        return torch.from_numpy(array)


def tensors_in(flat: Array, layout: Layout) -> list[Any]:
    """Return ``layout.split(flat)`` as tensors in the array's memory."""
    if on_device(flat):  # Each hand-over makes one stream wait for another.
        return list(layout.split(shared_tensor(flat)).values())
    return [shared_tensor(piece) for piece in layout.split(flat).values()]


def copy_with(module: Any, trainable: Mapping[str, Any], shares_frozen: bool) -> Any:
    """Return a copy whose trainable parameters are these tensors, with all its floats in their dtype.

    If it ``shares_frozen``, a frozen parameter of that dtype stays in the original's memory.
    """
    dtype = next(iter(trainable.values())).dtype
    # ``deepcopy`` takes what its memo has for an object, so tied parameters stay tied.
    memo: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if name in trainable:
            memo[id(parameter)] = torch.nn.Parameter(trainable[name])
        else:
            values = _floats_as(parameter, dtype, is_copied=not shares_frozen)
            memo[id(parameter)] = torch.nn.Parameter(values, requires_grad=False)
    for tensor in _other_tensors(module):
        memo.setdefault(id(tensor), _floats_as(tensor, dtype, is_copied=True))

    try:
        copied = copy.deepcopy(module, memo)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"gnopt works on a copy of the module, but deepcopy fails: {error}") from error
    for name, parameter in copied.named_parameters():
        if not parameter.is_leaf:  # TorchScript ignores the memo, and its copies are in the originals' graph.
            parameter.detach_().requires_grad_(name in trainable)
            parameter.data = trainable.get(name, _floats_as(parameter, dtype, is_copied=False))
    return copied


def _floats_as(tensor: Any, dtype: Any, is_copied: bool) -> Any:
    # Unlike ``detach``, ``data`` has its own count of writes. ``Watch`` judges those, and not a kept graph.
    return tensor.data.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=is_copied)


def _other_tensors(module: Any) -> Iterator[Any]:
    """Yield the buffers, and the tensors that are plain attributes."""
    yield from module.buffers()
    for part in module.modules():
        yield from (value for value in vars(part).values() if isinstance(value, torch.Tensor))


def architecture_digest(module: Any) -> str:
    """Return a hash of all but the trainable values: classes, code, settings, frozen weights and buffers."""
    facts: list[Any] = [code_digest(module)]
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        values = None if tensor.requires_grad else array_digest(as_array(tensor))
        facts.append((name, tuple(tensor.shape), values))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def frozen_digest(module: Any, others: Container[str]) -> str:
    """Return a hash of the parameters and buffers but those ``others``. It does not depend on their dtype."""
    facts = []
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if name not in others:
            facts.append((name, array_digest(as_array(_floats_as(tensor, torch.float64, is_copied=False)))))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def code_digest(module: Any) -> str:
    """Return a hash of the classes, the code and the settings of the module's parts."""
    facts = []
    for name, part in module.named_modules():
        settings = {key: value for key, value in vars(part).items() if _is_setting(key, value)}
        code = getattr(vars(type(part)).get("forward"), "__code__", None)
        constants = [value for value in getattr(code, "co_consts", ()) if isinstance(value, int | float)]
        facts.append((name, type(part).__name__, settings, getattr(code, "co_names", ()), constants))
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _is_setting(key: str, value: Any) -> bool:
    is_plain = isinstance(value, _PLAIN_TYPES) and " at 0x" not in repr(value)
    return is_plain and not key.startswith("_") and key not in ("training", "name_or_path")


class Watch:
    """Tells whether a module's parameters or buffers have changed. It does not keep the module alive."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self._is_shared = {name: not value.requires_grad for name, value in module.named_parameters()}
        self._marks = self._marks_of(module)
        self._digests: dict[str, str] = {}

    def allow_rewriting(self) -> None:
        """Let a frozen parameter be overwritten with its own values, as ``load_state_dict`` does."""
        module = self._module()
        if module is not None:
            shared = [(name, value) for name, value in module.named_parameters() if self._is_shared.get(name)]
            self._digests = {name: array_digest(as_array(value)) for name, value in shared}

    def first_change(self, only_shared: bool) -> str | None:
        """Return the name of a changed tensor. Only frozen parameters are ``shared`` with the copies."""
        module = self._module()
        if module is None:
            return None
        marks = self._marks_of(module, only_shared)
        for name, mark in self._marks.items():
            if (self._is_shared.get(name) or not only_shared) and marks.get(name) != mark:
                if name not in marks or not self._has_its_values(module, name):
                    return name
                self._marks[name] = marks[name]
        return None

    def _has_its_values(self, module: Any, name: str) -> bool:
        if name not in self._digests:
            return False
        return array_digest(as_array(module.get_parameter(name))) == self._digests[name]

    def _marks_of(self, module: Any, only_shared: bool = False) -> dict[str, tuple[int, int]]:
        """Return each tensor's count of writes and a checksum. A write through ``.data`` is not counted."""
        marks = {}
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            is_shared = self._is_shared.get(name, False)
            if is_shared or not only_shared:
                writes = 0 if tensor.is_inference() else tensor._version
                marks[name] = (writes, _checksum(tensor, is_whole=is_shared))

        # A device's sums are fetched together, since each fetch waits for it.
        pending = [name for name, (_, total) in marks.items() if not isinstance(total, int)]
        if pending:
            device = marks[pending[0]][1].device
            totals = torch.stack([marks[name][1].to(device) for name in pending]).tolist()
            marks |= {name: (marks[name][0], total) for name, total in zip(pending, totals, strict=True)}
        return marks


def _checksum(tensor: Any, is_whole: bool) -> Any:
    """Return an integer, or a tensor of one, that depends on the tensor's bits and on no order of sums."""
    step = 1 if is_whole else 1 + tensor.numel() // _WATCHED_ENTRIES
    is_few = tensor.numel() <= step * _WATCHED_ENTRIES
    if is_few and tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in _NUMPY_FLOATS:
        # PyTorch's five steps below would take as long as a small module's layer.
        return zlib.crc32(tensor.numpy(force=True).reshape(-1)[::step].tobytes())
    entries = tensor.detach().to_dense().reshape(-1)[::step]
    integers = torch.int32 if entries.element_size() % 4 == 0 else torch.uint8
    return entries.contiguous().view(integers).sum(dtype=torch.int32)
