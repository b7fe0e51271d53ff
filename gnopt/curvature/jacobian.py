"""A = LJ for a model on one rank's samples: a panel for each batch, whose terms are summed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, is_device
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory
from gnopt.curvature.factors import Factors
from gnopt.curvature.model import Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.selection import sort_side
from gnopt.curvature.snapshot import copy_for
from gnopt.kernels.cuda import gram as cuda
from gnopt.matrices.base import Costs, Request
from gnopt.matrices.jacobian import Jacobian, KroneckerFactors, StackedJacobian
from gnopt.threads import threaded_accumulate

_FACTOR_SHARE = 1 / 3
"""Factors take at most this share of the budget. Every product needs activations, but only entries these."""

ENTRYWISE_COST = 60
"""An activation's entrywise steps in a product take as long as this many multiply-adds inside BLAS."""

_PLAIN_ENTRY_COST = 1.5
"""For each sample, in a large block: one multiply-add, and a share of the coupling of the two units."""


class ModelJacobian(StackedJacobian[Panel]):
    """Panels keep their activations, and then their factors, as far as ``memory_budget`` bytes reach."""

    has_one_shape = True
    """Whether all samples of all ranks have the same shape, so that any of them can make a batch."""

    def __init__(self, model: Model, data: Batches, memory_budget: int) -> None:
        self.model = model
        self.data = data
        self.memory_budget = 0 if data.is_streamed else memory_budget
        super().__init__(self._new_panels(), model.structure.size, model.dtype, model.xp)
        self.has_even_rows = model.wide_head is not None and model.loss.spreads_curvature

    def _new_panels(self) -> list[Panel]:
        model = self.model
        kept_per_sample = model.structure.activations
        if self.data.empty.inputs.dtype != model.dtype:  # The linearisation holds converted inputs too.
            kept_per_sample += int(np.prod(model.structure.sample_shape))
        activation_bytes = kept_per_sample * model.dtype.itemsize
        factor_bytes = model.factor_entries * model.dtype.itemsize
        left_over = self.memory_budget - self.data.sample_count * activation_bytes
        room_for_factors = min(left_over, _FACTOR_SHARE * self.memory_budget)

        panels = []
        for number, span in enumerate(self.data.spans):
            keeps_activations = span.stop * activation_bytes <= self.memory_budget
            keeps_factors = span.stop * factor_bytes <= room_for_factors
            panels.append(Panel(model, self.data, number, keeps_activations, keeps_factors))
        return panels

    @property
    def most_rows(self) -> int:
        """The rows of A for one sample; the most of any rank's, if samples differ in shape."""
        return self.model.rows_per_sample

    def panel_for(self, runs: list[Batch]) -> Jacobian:
        """Return the rows for these batches of samples from any rank, which keep all that they compute."""
        batch = copy_for(self.model, Batch.joined(runs))
        data = BatchesInMemory([batch], batch[:0])
        return Panel(self.model, data, 0, keeps_activations=True, keeps_factors=True)

    def costs(self, sample_count: int) -> Costs:
        """Return those of K on so many samples."""
        structure = self.model.structure
        # A product is a forward and a reverse pass, each with a multiply-add for every use of a weight.
        in_layers = sum(2 * layer.uses * layer.grid.size for layer in structure.layers)
        product = in_layers + ENTRYWISE_COST * structure.activations

        # An entry of any parameter but a plain layer's is an inner product of whole columns.
        plain = sum(layer.grid.size for layer in structure.layers if layer.is_plain)
        share_of_others = (structure.size - plain) / structure.size
        entry = _PLAIN_ENTRY_COST + share_of_others * self.model.sensitivities_per_unit
        return Costs(sample_count * product, sample_count * entry)

    def astype(self, dtype: Any) -> "ModelJacobian":
        model = self.model.with_parameters(self.model.parameters.astype(dtype))
        return type(self)(model, self.data, self.memory_budget)

    def gram_product(self, vectors: Array) -> Array:
        if is_device(self.xp):
            return super().gram_product(vectors)
        vectors = np.asfortranarray(vectors)  # Every panel reads them a few columns at a time.

        def add_panel(sums: list[Array], panel: Panel) -> None:
            panel.add_gram_product(sums[0], vectors)

        def zeros() -> list[Array]:
            return [np.zeros(vectors.T.shape, self.dtype)]

        return threaded_accumulate(add_panel, self.panels, zeros, np)[0].T

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        model = self.model
        if model.wide_head is None and cuda.takes(self.xp, model.sensitivities_per_unit, self.dtype):
            return self._entries_on_device(requests)

        # ``down`` is a block's rows and ``across`` its columns, each sorted by group and unit.
        sides = []
        for rows, cols in requests:
            down = sort_side(model.structure, rows)
            across = down if rows is cols else sort_side(model.structure, cols)
            sides.append((down, across))

        def add_terms(blocks: list[Array], factors: Factors) -> None:
            for block, (down, across) in zip(blocks, sides, strict=True):
                factors.add_block(block, down.selections, across.selections)

        sorted_blocks = self._sum_over_samples(add_terms, [(len(rows), len(cols)) for rows, cols in requests])
        entries = []
        for block, (down, across) in zip(sorted_blocks, sides, strict=True):
            if down is across:  # Only the upper triangle was added.
                block = self.xp.where(self.xp.tri(len(block), dtype=bool), block.T, block)
            as_requested = block[down.positions].take(self.xp.asarray(across.positions), axis=1)
            entries.append(as_requested.ravel())
        return self.xp.concatenate(entries)

    def _entries_on_device(self, requests: Sequence[Request]) -> Array:
        indices = np.concatenate([side for request in requests for side in request])
        places = self.model.structure.places[:, indices]
        shapes = np.array([(len(rows), len(cols)) for rows, cols in requests])
        is_symmetric = np.array([rows is cols for rows, cols in requests])

        def add_terms(sums: list[Array], factors: Factors) -> None:
            sums[0] += factors.entries_on_device(places, shapes, is_symmetric)

        count = int(shapes.prod(axis=1).sum())
        return self._sum_over_samples(add_terms, [(count,)], whole_layers=True)[0]

    def row_numbers(self) -> int:
        return sum(units + inputs for units, inputs in (grid.shape for grid in self.model.structure.groups))

    def kronecker_grids(self) -> list[Indices]:
        return [layer.grid for layer in self.model.structure.layers]

    def kronecker_factors(self) -> list[KroneckerFactors]:
        grids = self.kronecker_grids()

        def add_terms(sums: list[Array], factors: Factors) -> None:
            for layer in range(len(grids)):
                terms = factors.kronecker_factors(layer)
                sums[2 * layer] += terms.outputs
                sums[2 * layer + 1] += terms.inputs

        shapes = [(side, side) for grid in grids for side in grid.shape]
        sums = self._sum_over_samples(add_terms, shapes, whole_layers=True)
        return list(map(KroneckerFactors, sums[::2], sums[1::2]))

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> list[Array]:
        def add_terms(sums: list[Array], factors: Factors) -> None:
            for layer, basis in enumerate(bases):
                sums[layer] += factors.kronecker_diagonal(layer, basis)

        shapes = [grid.shape for grid in self.kronecker_grids()]
        return self._sum_over_samples(add_terms, shapes, whole_layers=True)

    def unit_blocks(self) -> list[Array]:
        def add_terms(sums: list[Array], factors: Factors) -> None:
            for layer, blocks in enumerate(sums):
                factors.add_unit_blocks(blocks, layer)

        shapes = [(*grid.shape, grid.shape[1]) for grid in self.kronecker_grids()]
        return self._sum_over_samples(add_terms, shapes, whole_layers=True)

    def _sum_over_samples(
        self,
        add_terms: Callable[[list[Array], Factors], None],
        shapes: Sequence[tuple[int, ...]],
        whole_layers: bool = False,
    ) -> list[Array]:
        """Return arrays of these shapes, to which ``add_terms`` has added every run of samples."""

        def zeros() -> list[Array]:
            return [self.xp.zeros(shape, self.dtype) for shape in shapes]

        def add_panel(sums: list[Array], panel: Panel) -> None:
            for factors in panel.factors(whole_layers):
                add_terms(sums, factors)

        return threaded_accumulate(add_panel, self.panels, zeros, self.xp)
