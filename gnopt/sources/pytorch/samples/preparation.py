"""From this rank's data to batches that suit the module, its loss and the memory budget."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array, tuned
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory, cut, regrouped
from gnopt.curvature.model import Model
from gnopt.curvature.snapshot import copy_for
from gnopt.curvature.streaming import BatchesInPlace, gathered, is_too_large
from gnopt.curvature.structure import Structure
from gnopt.errors import InputError
from gnopt.sources.losses import EXAMINED_SAMPLES
from gnopt.sources.pytorch.examination import examine
from gnopt.sources.pytorch.losses.conventions import Conventions
from gnopt.sources.pytorch.samples.data import Data
from gnopt.sources.pytorch.source import TorchSource

_BATCH_BYTES = 1 << 28
_BATCH_VECTORS = 8
"""A batch's graph takes up to the larger of those bytes and this many vectors of the parameters' length.
Each batch adds to a whole such vector, which should be a small part of its work."""

_BATCH_PARTS = 4
"""It takes at most this part of the memory budget, if there is one."""

_INPUT_COPIES = 4
"""Beside the graph, a batch's inputs are read, converted and handed to PyTorch, and may be in float64."""

_MOST_SAMPLES = 4096
"""With a quarter of this, the fixed cost of each batch was a third of a small perceptron's product."""

_FROZEN_ENTRIES = 1 << 20
_FEWEST_SAMPLES = 128
"""A frozen trunk keeps no graph, but is slow once its activations leave the cache. So each takes about that
many numbers, unless that leaves fewer than so many samples to share PyTorch's overhead."""


class Form:
    """Turns a user's batch into one that the module takes, with whatever its ``conventions`` add.

    Integers and booleans become ``integer_type``, unless that is None. With ``unpacks``, the module gets the
    one array of a dictionary, and not the dictionary.
    """

    def __init__(self, source: TorchSource, example: Batch, unpacks: bool, integer_type: Any) -> None:
        self._unpacks = unpacks
        self._integer_type = integer_type
        self.conventions = Conventions(source, self._converted(example))

    def __call__(self, given: Batch) -> Batch:
        return self.conventions.prepared(self._converted(given))

    def _converted(self, given: Batch) -> Batch:
        inputs = given.inputs
        if self._unpacks:
            inputs = Arguments(dict(enumerate(inputs.arrays.values())))
        return replace(given, inputs=inputs.mapped(self._with_type))

    def _with_type(self, array: Array) -> Array:
        if self._integer_type is None or array.dtype.kind == "f":
            return array
        return array.astype(self._integer_type)


def examined_form(source: TorchSource, example: Batch, module: Any) -> Form:
    """Examine the module in the first form in which it runs on the example, and return that form.

    Integers may be token numbers or features, and only the module knows. Nor does a signature say whether
    the one argument is a dictionary or the one array in it.

    ``module`` is the user's own, or None if the source has been examined before.
    """
    arrays = example.inputs.arrays.values()
    unpackings = [False]
    if example.inputs.container is not None and len(arrays) == 1:
        unpackings.append(True)
    integer_types: list[Any] = [None]
    if any(array.dtype.kind != "f" for array in arrays):
        integer_types += [np.int64, np.float64]  # An embedding takes no short integers, a dense layer none.

    failures = []
    for unpacks, integer_type in itertools.product(unpackings, integer_types):
        try:
            form = Form(source, example, unpacks, integer_type)
            inputs = form(example).inputs.astype(source.parameters.dtype)
            if module is None:
                source.measure(inputs)
            else:
                examine(source, inputs, module)
        except InputError as error:
            if error.__cause__ is None:  # The module ran, and was refused.
                raise
            failures.append(error)
        else:
            return form
    raise failures[0]


@dataclass(frozen=True)
class Preparation:
    """``model`` has the module's source and the loss, and ``form`` is from ``examined_form``."""

    model: Model
    source: TorchSource
    form: Form
    memory_budget: int

    def batches(self, data: Data, example: Batch) -> Batches:
        """Return this rank's samples: as a copy, in the user's own arrays, or in a temporary file."""
        model = self.model
        empty = self.prepared(example)[:0]
        whole = data.whole
        if whole is None:
            prepared = map(self.prepared, regrouped(data.own_pieces(), self.size_for))
            return gathered(prepared, partial(copy_for, model), empty, self.memory_budget)
        if len(whole) and is_too_large(whole, model.dtype.itemsize, self.memory_budget, model.xp):
            return BatchesInPlace(whole, self.size_for(whole), self.prepared, empty)
        return BatchesInMemory(list(map(self.prepared, cut(whole, self.size_for))), empty)

    def prepared(self, given: Batch) -> Batch:
        """Return a copy as the module takes it, with its targets as the loss wants them."""
        model = self.model
        batch = self._copy(given)
        output_shape = (len(batch), *self._structure(given).output_shape)
        model.loss.check_outputs(output_shape)
        return replace(batch, targets=self.form.conventions.targets_for(model.loss, batch, output_shape))

    def size_for(self, given: Batch) -> int:
        """Return how many samples of this shape make a batch."""
        model = self.model
        itemsize = model.dtype.itemsize
        for_a_core = max(_BATCH_BYTES, _BATCH_VECTORS * model.structure.size * itemsize)
        most_bytes = tuned(model.xp, host=for_a_core, device=max(for_a_core, self.memory_budget))
        if self.memory_budget > 0:
            most_bytes = min(most_bytes, self.memory_budget // _BATCH_PARTS)
        numbers = sum(math.prod(array.shape[1:]) for array in given.arrays)
        most = most_bytes // ((self._structure(given).activations + _INPUT_COPIES * numbers) * itemsize)
        passing = self.source.frozen_widths.get(self._structure(given).sample_shape, 1)
        cached = max(_FROZEN_ENTRIES // passing, _FEWEST_SAMPLES)
        return tuned(model.xp, host=min(most, cached, _MOST_SAMPLES), device=most)

    def counted(self, samples: Batches) -> float:
        """Return what the samples add to a mean's count."""
        count = 0.0
        for batch in samples:
            output_shape = self.source.structure(batch.inputs.shape[1:]).output_shape
            count += self.model.loss.count((len(batch), *output_shape), batch.targets)
        return count

    def _copy(self, given: Batch) -> Batch:
        with np.errstate(over="ignore"):
            return copy_for(self.model, self.form(given))

    def _structure(self, given: Batch) -> Structure:
        sample_shape = self.form(given[:1]).inputs.shape[1:]
        if sample_shape not in self.source.structures:
            self.source.measure(self._copy(given[:EXAMINED_SAMPLES]).inputs)
        return self.source.structure(sample_shape)
