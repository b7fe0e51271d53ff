"""A copy of a module that is run as a plain PyTorch loop would run it, in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from gnopt.backend import Array, to_host
from gnopt.curvature.batches import Batch
from gnopt.sources.pytorch.copying import copy_with
from gnopt.sources.pytorch.losses.batch_sum import sum_and_count
from gnopt.sources.pytorch.running import exact_arithmetic, outputs_in, recording, returned
from gnopt.sources.pytorch.samples.preparation import examined_form
from gnopt.sources.pytorch.source import TorchSource, trainable_parameters


class Trainee:
    """``module`` is the copy, and ``trainable`` its parameters by name. It shares nothing with the user's.

    A module that is given in evaluation mode is put in training mode. One that is in training mode keeps its
    parts' modes, since a part in evaluation mode is then the user's choice. ``learn_conventions`` comes next.
    """

    def __init__(self, module: Any) -> None:
        given = trainable_parameters(module)
        self.dtype = torch.float32
        if any(value.dtype == torch.float64 for value in given.values()):
            self.dtype = torch.float64
        self.module = self._copy(module, given)
        if not module.training:
            self.module.train()
        by_name = dict(self.module.named_parameters())
        self.trainable = {name: by_name[name] for name in given}
        self.device = next(iter(given.values())).device

    def _copy(self, module: Any, trainable: dict[str, Any]) -> Any:
        with recording():
            # ``to`` keeps the order of a channels-last weight.
            values = {name: value.detach().to(self.dtype, copy=True) for name, value in trainable.items()}
            copied = copy_with(module, values, shares_frozen=False)
        for part in copied.modules():
            if isinstance(part, torch.nn.RNNBase):  # cuDNN wants the weights in one block, and moves them.
                part.flatten_parameters()
        return copied

    def learn_conventions(self, example: Batch, loss: Any) -> None:
        """Find how the module takes its batches and what the ``loss`` means for it, as is done for K."""
        with self.evaluating():
            source = TorchSource(self.module)
        with exact_arithmetic():
            self._form = examined_form(source, example, None)
            formed = self._form(example)
            self.loss = self._form.conventions.loss_for(loss, formed, "mean", needs_curvature=False)
        self.layout = source.layout
        self._array_dtype = source.parameters.dtype
        self._output_shape = source.structure(formed.inputs.shape[1:]).output_shape
        self.loss.check_outputs((len(example), *self._output_shape))
        # A sample has a label for each of its tokens or pixels.
        assert example.targets is not None
        self.positions = 1
        if len(self._output_shape) > 1 and example.targets.dtype.kind in "iu":
            self.positions = example.targets[0].size

    def check_targets(self, samples: Batch) -> None:
        """Refuse targets that do not suit the loss, for samples of the example's shape."""
        if len(samples):
            self.loss.checked_targets(samples.targets, (len(samples), *self._output_shape))

    def parts_in_evaluation_mode(self) -> list[str]:
        return [name for name, part in self.module.named_modules() if not part.training]

    def snapshot(self) -> Any:
        """Return a copy of the module, in evaluation mode."""
        return self._copy(self.module, self.trainable).eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self.module.modules()]
        self.module.eval()
        try:
            with recording():  # What a module caches in inference mode would be of no use to later steps.
                yield
        finally:
            self.module.train()  # A part's own ``train`` may do more than set the flag.
            for part, was_training in modes:
                part.training = was_training

    def sum_and_count(self, batch: Batch, is_spare: bool) -> tuple[Any, float]:
        """Return Σ weight·ℓ as a tensor, and the count. The module may write to a batch that ``is_spare``."""
        inputs = self._form(batch).inputs.astype(self._array_dtype, copy=False)
        inputs = inputs.mapped(lambda array: array if array.flags.c_contiguous else array.copy(order="C"))
        with self._allowing_a_lone_sample(len(batch)):
            outputs = outputs_in(returned(self.module, inputs, self.device, None, is_spare), len(batch))
        targets = self.loss.checked_targets(batch.targets, tuple(outputs.shape))
        return sum_and_count(self.loss, outputs, targets, batch.weights)

    @contextmanager
    def _allowing_a_lone_sample(self, samples: int) -> Iterator[None]:
        """One value has no variance, so a normalisation that gets just one uses its running statistics."""
        if samples > 1:
            yield
            return

        def choose_mode(part: Any, arguments: tuple[Any, ...]) -> None:
            part.training = arguments[0].numel() > part.num_features

        parts = [part for part in self.module.modules() if isinstance(part, _BatchNorm) and part.training]
        hooks = [part.register_forward_pre_hook(choose_mode) for part in parts]
        try:
            yield
        finally:
            for part, hook in zip(parts, hooks, strict=True):
                hook.remove()
                part.training = True

    def take_gradients(self) -> list[Any]:
        """Return what backward passes have left, as dense tensors or None, and clear it."""
        gradients = []
        for parameter in self.trainable.values():
            gradient = parameter.grad
            parameter.grad = None
            if gradient is not None and gradient.is_sparse:
                gradient = gradient.to_dense()
            gradients.append(gradient)
        return gradients

    def buffers(self) -> dict[str, Any]:
        """Return the dense, real buffers by name. A module may replace one, so none should be kept."""
        named = self.module.named_buffers()
        dense = [(name, value) for name, value in named if value.layout == torch.strided]
        return {name: value for name, value in dense if not value.is_complex()}

    def load_buffers(self, values: dict[str, Array]) -> None:
        for name, buffer in self.buffers().items():
            if name in values and values[name].shape == buffer.shape:  # A cache may have grown since.
                buffer.detach().copy_(torch.tensor(to_host(values[name])))
