"""A source under a loss: all that is needed to turn a batch into rows of the weighted Jacobian A = LJ."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, namespace, panel_entries, read_only, tuned
from gnopt.curvature.batches import Batch
from gnopt.curvature.source import Linearization, Source
from gnopt.curvature.structure import Structure
from gnopt.errors import InputError
from gnopt.losses import CrossEntropy, Loss
from gnopt.losses.standard import name_of
from gnopt.matrices.base import unit_columns

_MANY_OUTPUTS = 16
"""Up to here a reverse pass for each output is cheap, and entries take fewer steps than for a wide head."""

_HEAD_ARRAYS = 3
"""A wide head keeps its slopes, its Hessian's diagonal and a rank-one term, each as large as the outputs."""

_DEVICE_BYTES_PER_ENTRY = 64
"""On a GPU, one step may hold a number for every so many bytes of the budget: eight arrays of float64."""


def work_entries(xp: Any, memory_budget: int) -> int:
    """Return how many numbers a temporary array may hold."""
    for_a_core = panel_entries(np)
    return tuned(xp, host=for_a_core, device=max(for_a_core, memory_budget // _DEVICE_BYTES_PER_ENTRY))


@dataclass(frozen=True, eq=False)
class Model:
    """``scale`` multiplies each sample's loss. ``work_entries`` limits the size of a temporary array."""

    source: Source
    structure: Structure
    loss: Loss
    scale: float
    work_entries: int
    is_mean: bool = False
    """Whether ``scale`` is one over the loss's ``count``."""

    @property
    def parameters(self) -> Array:
        return self.source.parameters

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parameters.dtype

    @property
    def xp(self) -> Any:
        return namespace(self.parameters)

    def with_parameters(self, parameters: Array) -> "Model":
        """Return the model at other parameters, which nobody may write to afterwards."""
        source = self.source.with_parameters(read_only(parameters))
        structure = self.structure
        if parameters.dtype != self.dtype:  # A cast that only one dtype needs may hide a layer.
            structure = source.structure(structure.sample_shape)
        return replace(self, source=source, structure=structure)

    def reduced(self, reduction: str, count: float, samples: int) -> "Model":
        """Return the model under a reduction, given the loss's count and the samples on all ranks."""
        if not count > 0:
            raise InputError("no target counts: every label is left out, or has a weight of 0")
        is_mean = reduction == "mean" and self.loss.is_averaged
        model = replace(self, scale=1 / count if is_mean else 1, is_mean=is_mean)
        is_plain = len(self.structure.output_shape) == 1 and count == samples and self.loss.is_averaged
        if is_plain and name_of(self.loss) == "cross_entropy":  # Then K does not depend on the labels.
            return replace(model, loss=CrossEntropy())
        return model

    def outputs(self, batch: Batch) -> Array:
        """Return the outputs, from a plain forward pass."""
        with np.errstate(all="ignore"):
            return self.source.outputs(self.inputs_of(batch))

    def inputs_of(self, batch: Batch) -> Any:
        """Return the batch's inputs in the model's dtype."""
        return read_only(batch.inputs.astype(self.dtype, copy=False))

    @property
    def rows_per_sample(self) -> int:
        """How many rows L has."""
        return self.loss.root_rows(self.structure.output_shape)

    @cached_property
    def wide_head(self) -> int | None:
        """The number of the last layer, if its outputs are so many that ``WideHeadFactors`` pay."""
        structure = self.structure
        if structure.last_layer is None or not self.loss.has_diagonal_root or structure.free_count:
            return None
        is_only_layer = len(structure.layers) == 1
        widens = structure.outputs > structure.layers[structure.last_layer].shape[1]
        if structure.outputs > _MANY_OUTPUTS and (is_only_layer or widens):
            return structure.last_layer
        return None

    @property
    def sensitivities_per_unit(self) -> int:
        """One for each row of L; or, below a wide head, two for each of the head's inputs."""
        if self.wide_head is None:
            return self.rows_per_sample
        return 2 * self.structure.layers[self.wide_head].features

    @cached_property
    def factor_entries(self) -> int:
        """How many numbers the sensitivities of one sample take."""
        outputs = self.structure.outputs
        layers = [layer for number, layer in enumerate(self.structure.layers) if number != self.wide_head]
        units = sum(layer.uses * layer.units for layer in layers)
        at_the_outputs = outputs * (self.rows_per_sample if self.wide_head is None else _HEAD_ARRAYS)
        return self.sensitivities_per_unit * units + at_the_outputs


class LinearizedBatch:
    """J and L on one batch, so that A = LJ. L includes the model's scale and the samples' weights.

    The source has a row for each sample. Here, arrays in the outputs' space are transposed, to the shape
    (directions, outputs, samples), since the sums that give K's entries run along the samples.
    """

    def __init__(self, model: Model, batch: Batch, linearization: Linearization | None = None) -> None:
        self.model = model
        self.samples = len(batch)
        weights = model.xp.ones(1) if batch.weights is None else batch.weights
        targets = batch.targets if model.loss.needs_targets else None
        with np.errstate(all="ignore"):
            self.linearization = linearization or model.source.linearize(model.inputs_of(batch))
            self.outputs = self.linearization.outputs
            root = model.loss.checked_root(self.outputs, targets)
            self.root = root.scaled(model.xp.sqrt(model.scale * weights).astype(model.dtype))

    def push_forward(self, directions: Array) -> Array:
        """Return J·v for each row v of ``directions``."""
        tangents = self.linearization.push_forward(directions)
        return tangents.reshape(len(directions), self.samples, -1).swapaxes(1, 2)

    def columns(self, parameters: Indices) -> Array:
        """Return these columns of J."""
        tangents = self.linearization.columns(parameters)
        if tangents is None:
            model = self.model
            return self.push_forward(unit_columns(model.structure.size, parameters, model.dtype, model.xp).T)
        return tangents.reshape(len(parameters), self.samples, -1).swapaxes(1, 2)

    def rows_of_the_root(self, rows: slice) -> Array:
        """Return some rows of each sample's L, shaped (rows, outputs, samples)."""
        model = self.model
        chosen = np.arange(*rows.indices(model.rows_per_sample))
        unit_vectors = unit_columns(model.rows_per_sample, chosen, model.dtype, model.xp).T
        return self.root.apply_transpose(unit_vectors[:, :, None].repeat(self.samples, axis=2))

    def pull_back(self, cotangents: Array) -> Array:
        """Return Jᵀ·g for each g, as rows."""
        return self.linearization.pull_back(self.like_outputs(cotangents))

    def gram_product(self, directions: Array) -> Array:
        """Return AᵀA·v for each row v of ``directions``, as rows."""
        fused = self.linearization.fused_product(directions, self.root)
        if fused is not None:
            return fused
        return self.pull_back(self.root.hessian_product(self.push_forward(directions)))

    def sensitivities(self, cotangents: Array, layers: list[int]) -> dict[int, Array]:
        """Return the cotangents carried back to each layer's units, shaped (k, samples, uses, units)."""
        if not layers:
            return {}
        carried = self.linearization.sensitivities(self.like_outputs(cotangents), layers)
        return dict(zip(layers, carried, strict=True))

    def like_outputs(self, cotangents: Array) -> Array:
        """Return the cotangents with a row for each sample, as the source takes them."""
        return cotangents.swapaxes(1, 2).reshape(len(cotangents), *self.outputs.shape)
