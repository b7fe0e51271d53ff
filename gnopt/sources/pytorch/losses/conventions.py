"""The conventions of ``transformers``, and of modules that are written like its models.

Its models take ``labels`` and return their own loss beside the logits. Whether that loss shifts the labels
varies from class to class, so it is found by running the module, and never from a name.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch
from gnopt.losses import CrossEntropy, Loss
from gnopt.losses.standard import as_loss
from gnopt.sources.losses import Example, fitted_loss, targets_for
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.losses.own_loss import Probe, keywords_of, labels_keyword, takes_any_keyword
from gnopt.sources.pytorch.source import TorchSource
from gnopt.tensors import as_array


class Conventions:
    """What a module needs beside the user's inputs, learnt from an ``example`` batch."""

    def __init__(self, source: TorchSource, example: Batch) -> None:
        module = source.module
        keywords = keywords_of(module)
        self._source = source
        self._keywords = list(keywords)
        self._constants: dict[int | str, Any] = {}
        self._decoder_inputs: Callable[[Any], Any] | None = None
        self._labels_keyword: str | None = None
        self._has_decoder = any(_config_says(part, "is_encoder_decoder") for part in module.modules())

        # A cache of keys and values would only hold memory.
        if _config_says(module, "use_cache") and ("use_cache" in keywords or takes_any_keyword(module)):
            self._constants["use_cache"] = False

        given = self._by_name(example.inputs)
        keyword = labels_keyword(module)
        if example.targets is None or keyword in given:
            return
        is_users_own = not type(module).__module__.startswith(("transformers.", "peft."))
        has_tokens = example.targets.ndim == 2 and example.targets.dtype.kind in "iu"
        if self._has_decoder and has_tokens and not {"decoder_input_ids", "decoder_inputs_embeds"} & {*given}:
            self._decoder_inputs = _decoder_inputs_maker(module)
            if self._decoder_inputs is None:
                self._labels_keyword = keyword
        elif keyword in keywords and is_users_own and Probe(source, example).needs_labels():
            self._labels_keyword = keyword

    def prepared(self, batch: Batch) -> Batch:
        """Return the batch with all the arguments that the module needs."""
        arrays = dict(batch.inputs.arrays)
        if self._decoder_inputs is not None:
            assert batch.targets is not None
            labels = shared_tensor(batch.targets.astype(np.int64))
            arrays["decoder_input_ids"] = as_array(self._decoder_inputs(labels))
        if self._labels_keyword is not None:
            assert batch.targets is not None
            is_float = batch.targets.dtype.kind == "f"
            arrays[self._labels_keyword] = batch.targets if is_float else batch.targets.astype(np.int64)
        constants = batch.inputs.constants | self._constants
        return replace(batch, inputs=replace(batch.inputs, arrays=arrays, constants=constants))

    def loss_for(self, loss: Any, example: Batch, reduction: str, needs_curvature: bool = True) -> Loss:
        """Return what the user's loss means for this module. The example has been ``prepared``.

        A named loss must agree with the module's own. An object or a function is the user's own choice.
        """
        if isinstance(loss, Loss) and type(loss) is not CrossEntropy:  # Nothing about it is left to find out.
            return as_loss(loss)
        probe = Probe(self._source, example)
        shown = Example(probe.outputs, probe.targets, probe.likely_axis(), probe.shifts, needs_curvature)
        fitted = fitted_loss(loss, shown)
        if isinstance(loss, str) and example.targets is not None:
            probe.require_same_loss(loss, fitted, reduction)
        return fitted

    def targets_for(self, loss: Loss, batch: Batch, output_shape: tuple[int, ...]) -> Array | None:
        """Return the targets as the loss wants them. Without labels, the positions under the mask count."""
        name = "decoder_attention_mask" if self._has_decoder else "attention_mask"
        mask = self._by_name(batch.inputs).get(name)
        return targets_for(loss, batch.targets, output_shape, namespace(self._source.parameters), mask)

    def _by_name(self, inputs: Arguments) -> dict[int | str, Any]:
        """Return the arguments, with those that are given by position under their names."""
        names: dict[int | str, str] = dict(enumerate(self._keywords))
        return {names.get(key, key): value for key, value in (inputs.constants | inputs.arrays).items()}


def _config_says(module: Any, setting: str) -> bool:
    return getattr(getattr(module, "config", None), setting, False) is True


def _decoder_inputs_maker(module: Any) -> Callable[[Any], Any] | None:
    """Return the model's own function from labels to its decoder's inputs, if the module takes those."""
    if "decoder_input_ids" not in keywords_of(module) and not takes_any_keyword(module):
        return None
    for part in module.modules():
        if hasattr(part, "prepare_decoder_input_ids_from_labels"):
            return part.prepare_decoder_input_ids_from_labels
    return None
