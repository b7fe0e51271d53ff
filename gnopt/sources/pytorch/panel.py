"""The rows of A for one batch of a module, and the choice between the routes to its entries.

Work is counted in forward passes of the batch. A backward pass for one row of L costs about one, and gives
that row of every sample in any columns. One column of J costs at most one, and a product with K four. So a
few entries come from their columns, and a classifier's larger blocks from the rows of L. Those of a language
model, which has a row for each token of its vocabulary at each position, come from a product for each column.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gnopt.backend import Array, Indices, batches, is_device
from gnopt.curvature.batches import Batches
from gnopt.curvature.kept.links import LayerReader
from gnopt.curvature.model import LinearizedBatch, Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.row_seeds import RowSeeds
from gnopt.curvature.selection import SortedBlocks
from gnopt.curvature.sketch import sketched_rows
from gnopt.curvature.structure import Structure
from gnopt.errors import InputError
from gnopt.matrices.base import Request, unit_columns
from gnopt.matrices.rows import RowFactors, Rows
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.entries.dense_blocks import dense_layers_entries
from gnopt.sources.pytorch.entries.grids import Grid, RowsOnGrids
from gnopt.sources.pytorch.entries.reader import ModuleLayers
from gnopt.sources.pytorch.entries.sample_gradients import SampleGradients, by_parameter
from gnopt.sources.pytorch.examination import plain_grids
from gnopt.sources.pytorch.linearization import TorchLinearization
from gnopt.sources.pytorch.source import TorchSource
from gnopt.tensors import as_array

TANGENT_PASSES = 2
PRODUCT_PASSES = 4

_PASSES_ALONE = 4
"""Backward passes for each sample alone take about this many times as long as one for the batch."""

_WORK_FACTOR = 4
"""Directions go together until their arrays take this many times ``work_entries``. PyTorch's overhead for
each operation is far higher than NumPy's, and outweighs a cache miss."""

_WORTH_FACTORS = 20_000_000
"""Sorting a block by layer and unit takes about a millisecond, as do this many multiply-adds."""

_HELD_FACTOR = 64
"""The sensitivities of several passes are held while all that the passes compute is within this many times
``work_entries``. They are only a part of that: a third, for LeNet."""

_ALWAYS_HELD = 2
"""A product holds as many arrays of the outputs' size as so many columns do."""


class ModulePanel(Panel):
    """``model`` has the structure of this batch. The rows go sample by sample, with those of L fastest."""

    suits_threads = False

    def __init__(self, model: Model, data: Batches, number: int, grids: Sequence[Grid]) -> None:
        super().__init__(model, data, number)
        assert isinstance(model.source, TorchSource)
        self.source = model.source
        self._grids = grids
        self._starts = np.array([span.start for span in self.source.layout.spans.values()])
        self._gradients: SampleGradients | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_gradients": None}

    def keep(self, activations: bool, factors: bool = False) -> None:
        super().keep(activations)
        if not activations:
            self._gradients = None

    def keep_linearization(self, linearization: TorchLinearization) -> None:
        """Take over a forward pass that has been run on this batch."""
        self._linearized = LinearizedBatch(self.model, self.batch, linearization)

    # Products

    def gram_product(self, vectors: Array) -> Array:
        rows = self.xp.zeros(vectors.T.shape, self.dtype)
        self.add_gram_product(rows, vectors)
        return rows.T

    def add_gram_product(self, rows: Array, vectors: Array) -> None:
        """Add (AᵀA·V)ᵀ to the rows."""
        shortcuts = self.source.shortcuts
        if not self.keeps_activations and len(rows) == 1 and shortcuts.forward_mode:
            try:
                return self._add_by_forward_mode(rows, vectors[:, 0])
            except (InputError, NotImplementedError):
                shortcuts.forward_mode = False
        linearized = self.linearized()
        for part in self._passes(len(rows)):
            _add_pull_back(rows[part], linearized, linearized.push_forward(vectors.T[part]))

    def _add_by_forward_mode(self, row: Array, direction: Array) -> None:
        """For a single product, this saves recording a backward pass."""
        batch = self.batch
        linearization, tangent = self.source.linearize_along(self.model.inputs_of(batch), direction)
        linearized = LinearizedBatch(self.model, batch, linearization)
        _add_pull_back(row, linearized, tangent.reshape(1, self.samples, -1).swapaxes(1, 2))

    def _passes(self, directions: int, further_entries: int | None = None) -> list[slice]:
        """Each direction needs ``further_entries`` beside the graph, by default a parameter vector."""
        if further_entries is None:
            further_entries = self.shape[1]
        entries = self.samples * self.model.structure.activations // 2 + further_entries
        return batches(directions, _WORK_FACTOR * self.model.work_entries // max(entries, 1))

    # Entries

    def layers(self, linearized: LinearizedBatch) -> tuple[Structure, LayerReader]:
        reader = ModuleLayers(self._gradients_of(linearized), self.model.structure)
        return reader.structure, reader

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        indices = np.unique(np.concatenate([side for request in requests for side in request]))
        short_sides = np.unique(np.concatenate([min(request, key=len) for request in requests]))
        passes_by_products = PRODUCT_PASSES * len(short_sides)
        passes_by_rows = self.model.rows_per_sample

        shortcuts = self.source.shortcuts
        has_room = len(indices) <= _ALWAYS_HELD or self.has_room_for_columns(len(indices))
        if len(indices) < min(passes_by_products, passes_by_rows) and has_room and shortcuts.single_columns:
            try:
                return self.entries_by_tangents(requests, indices)
            except InputError:  # The rows of L need no second derivative.
                shortcuts.single_columns = False
        if passes_by_products < passes_by_rows:
            blocks = [self._block_by_products(rows, cols) for rows, cols in requests]
            return self.xp.concatenate([block.ravel() for block in blocks])
        return self._entries_by_rows(requests, indices)

    def _entries_by_rows(self, requests: Sequence[Request], indices: Indices) -> Array:
        linearized, gradients = self._with_gradients()
        multiply_adds = self.shape[0] * sum(len(rows) * len(cols) for rows, cols in requests)
        if multiply_adds > _WORTH_FACTORS and not is_device(self.xp):
            reader = ModuleLayers(gradients, self.model.structure)
            blocks = SortedBlocks(reader.structure, requests)
            if all(map(reader.is_dense_once, blocks.groups())):
                cotangents = (as_array(some) for _, some in self._cotangents(linearized, 0))
                return dense_layers_entries(reader, blocks, cotangents)

        places = []
        sums = []
        for request in requests:
            places.append([torch.as_tensor(np.searchsorted(indices, side)) for side in request])
            sums.append(self.source.tensors[0].new_zeros(tuple(map(len, request))))
        for _, columns in self._columns_by_rows(linearized, gradients, indices):
            transposed = columns.flatten(0, 1).T.contiguous()
            for block, (down, across) in zip(sums, places, strict=True):
                block.addmm_(transposed[down], transposed[across].T)
        return as_array(torch.cat([block.ravel() for block in sums]))

    def columns(self, indices: Indices) -> Array:
        if self.model.rows_per_sample > TANGENT_PASSES * len(indices):
            return self._columns_by_tangents(indices)
        by_sample = self.xp.empty((self.samples, self.model.rows_per_sample, len(indices)), self.dtype)
        for part, columns in self._columns_by_rows(*self._with_gradients(), indices):
            by_sample[:, part] = as_array(columns).swapaxes(0, 1)
        return by_sample.reshape(self.shape[0], len(indices))

    def add_gram_diagonal(self, diagonal: Array) -> None:
        """Add the squared norm of each column."""
        spans = list(self.source.layout.spans.values())
        if self.model.rows_per_sample > TANGENT_PASSES * self.shape[1]:
            self._add_squares_by_tangents(diagonal, np.arange(self.shape[1]))
            return

        linearized, gradients = self._with_gradients()
        numbers = [number for number in range(len(spans)) if not gradients.is_free(number)]
        free = [number for number in range(len(spans)) if gradients.is_free(number)]
        if free and self._prefers_tangents(sum(spans[k].stop - spans[k].start for k in free)):
            self._add_squares_by_tangents(diagonal, np.r_[tuple(spans[number] for number in free)])
            free = []

        pieces = [shared_tensor(diagonal[span]) for span in spans]
        for _, cotangents in self._cotangents(linearized, max(len(piece) for piece in pieces)):
            G = gradients.sensitivities(cotangents, numbers)
            for number in numbers:
                gradients.add_squares(pieces[number], G, len(cotangents), number)
            for of_sample in gradients.alone(cotangents, free):
                for number, gradient in zip(free, of_sample, strict=True):
                    pieces[number] += gradient.square().sum(0)

    def rows_on_grids(self, draws: int | None = None) -> Iterator[RowsOnGrids]:
        """Yield all the rows, some of L's at a time; or ``draws`` random combinations, if those are fewer."""
        linearized, gradients = self._with_gradients()
        count = self.model.rows_per_sample
        sketch = None
        if draws is not None and draws < count:
            count = draws
            sketch = sketched_rows(linearized, self.batch, draws)

        largest = max(grid.units * grid.features for grid in self._grids)
        passes = self._passes(count, largest)
        # The layers' inputs are gathered once for all the passes whose sensitivities are held together.
        of_a_pass = passes[0].stop * self.samples * self.model.structure.activations // 2
        for held in batches(len(passes), _HELD_FACTOR * self.model.work_entries // max(of_a_pass, 1)):
            stacks = []
            for part in passes[held]:
                seeds = linearized.rows_of_the_root(part) if sketch is None else sketch[part]
                stacks.append(shared_tensor(linearized.like_outputs(seeds)))
            yield RowsOnGrids(gradients, stacks, self._grids)

    def _columns_by_rows(
        self, linearized: LinearizedBatch, gradients: SampleGradients, indices: Indices
    ) -> Iterator[tuple[slice, Any]]:
        """Yield some rows of L, and these columns of A there, shaped (rows, samples, columns)."""
        wanted = by_parameter(self._starts, indices)
        free = {number: wanted.pop(number) for number in list(wanted) if gradients.is_free(number)}
        of_free = np.concatenate([indices[:0], *(members for members, _ in free.values())])
        by_tangents = None
        if free and self._prefers_tangents(len(of_free)):
            by_tangents = shared_tensor(self._columns_by_tangents(indices[of_free]))
            by_tangents = by_tangents.unflatten(0, (self.samples, -1)).transpose(0, 1)
        else:
            wanted |= free

        for part, cotangents in self._cotangents(linearized, self.samples * len(indices)):
            columns = gradients.columns(cotangents, wanted, len(indices))
            if by_tangents is not None:
                columns[..., of_free] = by_tangents[part]
            yield part, columns

    def _prefers_tangents(self, count: int) -> bool:
        """Return whether a J·v for each of so many free parameters is cheaper than passes for each sample."""
        return TANGENT_PASSES * count < _PASSES_ALONE * self.model.rows_per_sample

    def _columns_by_tangents(self, indices: Indices) -> Array:
        pieces = [self.xp.empty((self.shape[0], 0), self.dtype)]
        return self.xp.hstack(pieces + [images for _, images in self._unit_images(indices)])

    def _add_squares_by_tangents(self, diagonal: Array, indices: Indices) -> None:
        for part, images in self._unit_images(indices):
            diagonal[indices[part]] += (images**2).sum(axis=0)

    def _unit_images(self, indices: Indices) -> Iterator[tuple[slice, Array]]:
        """Yield some of the indices, and those columns of A."""
        linearized = self.linearized()
        for part in self._passes(len(indices)):
            directions = unit_columns(self.shape[1], indices[part], self.dtype, self.xp).T
            yield (
                part,
                linearized.root.apply(linearized.push_forward(directions)).T.reshape(self.shape[0], -1),
            )

    def _block_by_products(self, rows: Indices, cols: Indices) -> Array:
        if len(rows) < len(cols):
            return self._block_by_products(cols, rows).T
        linearized = self.linearized()
        strips = []
        for part in self._passes(len(cols)):
            directions = unit_columns(self.shape[1], cols[part], self.dtype, self.xp).T
            images = self.xp.zeros(directions.shape, self.dtype)
            _add_pull_back(images, linearized, linearized.push_forward(directions))
            strips.append(images[:, rows].T)
        return self.xp.hstack(strips)

    def _with_gradients(self) -> tuple[LinearizedBatch, SampleGradients]:
        linearized = self.linearized()
        gradients = self._gradients or self._gradients_of(linearized)
        if self.keeps_activations:
            self._gradients = gradients
        return linearized, gradients

    def _gradients_of(self, linearized: LinearizedBatch) -> SampleGradients:
        assert isinstance(linearized.linearization, TorchLinearization)
        return SampleGradients(self.source, linearized.linearization)

    def _cotangents(self, linearized: LinearizedBatch, entries: int) -> Iterator[tuple[slice, Any]]:
        """Yield some rows of L, and those of every sample as cotangents. Each needs room for ``entries``."""
        for part in self._passes(self.model.rows_per_sample, entries):
            yield part, shared_tensor(linearized.like_outputs(linearized.rows_of_the_root(part)))

    # Rows

    def _rows_at_once(self) -> int:
        entries = self.model.structure.activations + self.shape[1] - plain_entries(plain_grids(self.source))
        return _WORK_FACTOR * self.model.work_entries // entries

    def _numbers_for_a_row(self) -> int:
        return self.model.work_entries // max(self._rows_at_once(), 1) + 1

    def _rows(self, seeds: RowSeeds, linearized: LinearizedBatch) -> Rows:
        cotangents = shared_tensor(linearized.like_outputs(seeds.cotangents(linearized)))
        gradients = self._gradients_of(linearized)

        plain = plain_grids(self.source)
        on_grids = RowsOnGrids(gradients, [cotangents], plain)
        factors = []
        for grid in plain:
            sides = on_grids.in_factors(grid, slice(None))
            if sides is None or sides.right is None or not sides.has_rank_one:
                raise InputError("the module uses a layer more or less often on some batches than on others")
            sensitivities = seeds.by_row(as_array(sides.left[..., 0]).swapaxes(0, 1))
            inputs = seeds.by_sample(as_array(sides.right[..., 0]))
            factors.append(RowFactors(grid.indices(self.source.layout), sensitivities, inputs))

        in_factors = {number for grid in plain for number in grid.parameters}
        others = [number for number in range(len(self._starts)) if number not in in_factors]
        if others:
            spans = list(self.source.layout.spans.values())
            places = np.r_[tuple(spans[number] for number in others)]
            whole = seeds.by_row(as_array(gradients.joined(cotangents, others)))
            ones = self.xp.ones((1 + int(seeds.sample_of_row[-1]), 1), self.dtype)
            factors.append(RowFactors(places[:, None], whole, ones))
        return Rows(factors, seeds.sample_of_row, self.shape[1])


def plain_entries(grids: Sequence[Grid]) -> int:
    """Return how many numbers a row of A saves by holding these plain grids in factors."""
    return sum(grid.shape[0] * grid.shape[1] - sum(grid.shape) for grid in grids)


def _add_pull_back(rows: Array, linearized: LinearizedBatch, tangents: Array) -> None:
    """Add Jᵀ·LᵀL·t to a row for each tangent t."""
    assert isinstance(linearized.linearization, TorchLinearization)
    cotangents = linearized.like_outputs(linearized.root.hessian_product(tangents))
    linearized.linearization.add_pull_back(rows, cotangents)
