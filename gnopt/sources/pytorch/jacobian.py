"""A = LJ for a module on one rank's samples: a panel for each batch, taken in turn.

PyTorch has threads of its own, and a large module's vectors are too long for each thread to have its sums.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gnopt.backend import Array, Indices
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.model import Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.snapshot import copy_for
from gnopt.curvature.structure import ENTRYWISE_COST
from gnopt.errors import BudgetError, InputError
from gnopt.matrices.base import TILE, Costs, Request
from gnopt.matrices.jacobian import Jacobian, KroneckerFactors
from gnopt.matrices.rows import Rows
from gnopt.memory import default_memory_budget
from gnopt.sources.pytorch.copying import shared_tensor
from gnopt.sources.pytorch.entries.grids import RowsOnGrids
from gnopt.sources.pytorch.examination import plain_grids
from gnopt.sources.pytorch.panel import PRODUCT_PASSES, TANGENT_PASSES, ModulePanel, plain_entries
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.sources.pytorch.source import TorchSource

_MANY_ROWS = 16
"""With more rows of L, all alike in weight, a small sample of A's rows cannot stand for them."""

_MOST_ROWS_FOR_ENTRIES = 2048
"""With more rows of L, their passes cost as much as a product for each column of a block of 512."""

_MOST_PASSES = 100_000
"""A sum over all the rows of L is refused if it takes more passes through each batch than this."""


class ModuleJacobian(ModelJacobian):
    """Panels keep their graphs as far as ``memory_budget`` bytes reach."""

    panels: list[ModulePanel]  # type: ignore[assignment]

    def __init__(self, model: Model, data: Batches, memory_budget: int) -> None:
        assert isinstance(model.source, TorchSource)
        self.source = model.source
        self._grids = self.source.grids
        super().__init__(model, data, memory_budget)
        # These come from what all ranks know, so that all choose alike.
        structures = self.source.structures.values()
        self._most_rows = max(model.loss.root_rows(structure.output_shape) for structure in structures)
        self.has_one_shape = len(structures) == 1
        self.has_entries = self._most_rows <= _MOST_ROWS_FOR_ENTRIES
        self.has_even_rows = self._most_rows > _MANY_ROWS and model.loss.spreads_curvature

    def _new_panels(self) -> list[Panel]:
        panels: list[Panel] = []
        for number, sample_shape in enumerate(self.data.sample_shapes):
            model = replace(self.model, structure=self.source.structure(sample_shape))
            panels.append(ModulePanel(model, self.data, number, self._grids))
        return panels

    def _activation_bytes(self) -> list[int]:
        return [
            panel.samples * panel.model.structure.activations * self.dtype.itemsize for panel in self.panels
        ]

    def _keep_within(self, budget: int) -> None:
        for panel, total in zip(self.panels, itertools.accumulate(self._activation_bytes()), strict=True):
            panel.keep(total <= budget)

    @property
    def most_rows(self) -> int:
        return self._most_rows

    def panel_for(self, runs: list[Batch]) -> Jacobian:
        """The batches may differ in shape, and keep their graphs only as far as the budget reaches."""
        self.source.require_unchanged()
        copies = [copy_for(self.model, run) for run in runs]
        return ModuleJacobian(self.model, BatchesInMemory(copies, self.data.empty), self.memory_budget)

    def costs(self, sample_count: int) -> Costs:
        product = PRODUCT_PASSES * self.source.work + ENTRYWISE_COST * self.model.structure.activations
        # For each row of L, an entry takes a multiply-add and its share of a backward pass.
        entry = self._most_rows * (1 + product / PRODUCT_PASSES / TILE**2)
        return Costs(sample_count * product, sample_count * entry)

    def current_panels(self) -> list[ModulePanel]:
        """Return the panels, unless the user's module has changed."""
        self.source.require_unchanged()
        return self.panels

    def require_sound_outputs(self, data: Batches) -> None:
        """Refuse outputs that are not finite, or that the loss cannot take with the targets in ``data``.

        The first batches keep this pass's graphs for the first product. The others wait until there is one,
        since a job such as training by mini-batches never asks for any.
        """
        room = default_memory_budget(self.xp)
        totals = itertools.accumulate(self._activation_bytes())
        for panel, batch, total in zip(self.panels, data, totals, strict=True):
            linearization = None
            if panel.keeps_activations and total <= room:
                linearization = self.source.linearize(self.model.inputs_of(batch))
                outputs = linearization.outputs
            else:
                outputs = self.model.outputs(batch)
            if not self.xp.isfinite(outputs).all():
                raise InputError(f"the network's outputs on X are not all finite in {self.dtype}")
            self.model.loss.check_batch(outputs, batch.targets)
            if linearization is not None:
                panel.keep_linearization(linearization)

    # Products and entries

    def gram_product(self, vectors: Array) -> Array:
        rows = self.xp.zeros(vectors.T.shape, self.dtype)
        vectors = self.xp.asfortranarray(vectors)
        with exact_arithmetic():
            for panel in self.current_panels():
                panel.add_gram_product(rows, vectors)
        return rows.T

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        self.source.require_unchanged()
        return super().gram_entries(requests)

    def _entries_of(self, panels: Sequence[Panel], requests: Sequence[Request], asked: Indices) -> Array:
        entries = self._zeros(sum(len(rows) * len(cols) for rows, cols in requests))
        with exact_arithmetic():
            for panel in panels:
                entries += panel.gram_entries(requests)
        return entries

    def gram_diagonal(self) -> Array:
        self._require_few_passes(min(self._most_rows, TANGENT_PASSES * self.shape[1]), "K's diagonal")
        diagonal = self.xp.zeros(self.shape[1], self.dtype)
        for panel in self.current_panels():
            panel.add_gram_diagonal(diagonal)
        return diagonal

    def rows(self, indices: Indices) -> Rows:
        self.source.require_unchanged()
        return super().rows(indices)

    def row_numbers(self) -> int:
        return self.shape[1] + 1 - plain_entries(plain_grids(self.source))

    def _total(self, term: Callable[[Any], Array], items: Sequence[Any], shape: tuple[int, ...]) -> Array:
        self.source.require_unchanged()
        total = self.xp.zeros(shape, self.dtype, order="F")
        for item in items:
            total += term(item)
        return total

    def _stack(self, piece: Callable[[Panel], Array], width: int) -> Array:
        if not width or not self.panels:
            return super()._stack(piece, width)
        return self.xp.concatenate([piece(panel) for panel in self.current_panels()])

    # Forms of each layer's block

    def kronecker_shapes(self) -> list[tuple[int, ...]]:
        if self._most_rows > _MOST_PASSES:
            return []
        return [grid.shape for grid in self._grids]

    def kronecker_grids(self) -> list[Indices]:
        if not self.kronecker_shapes():
            return []
        return [grid.indices(self.source.layout) for grid in self._grids]

    def unit_grids(self) -> list[Indices]:
        return self.kronecker_grids()

    def _reverse_work(self) -> float:
        return self.source.work

    def kronecker_factors(self, draws: int | None = None) -> list[KroneckerFactors]:
        shapes = self.kronecker_shapes()
        factors = [KroneckerFactors(*(self.xp.zeros((side, side)) for side in shape)) for shape in shapes]
        for rows in self._rows_on_grids(draws):
            for grid, sums in zip(self._grids, factors, strict=True):
                for piece in rows.pieces(grid):
                    for total, term in zip(sums, piece.moments(lambda side: side.double()), strict=True):
                        shared_tensor(total).add_(term)
        return factors

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> list[Array]:
        bases = [basis.astype(self.dtype) for basis in bases]
        diagonals = [self.xp.zeros(shape) for shape in self.kronecker_shapes()]
        for rows in self._rows_on_grids():
            for grid, basis, total in zip(self._grids, bases, diagonals, strict=True):
                for piece in rows.pieces(grid):
                    shared_tensor(total).add_(piece.rotated_squares(*map(shared_tensor, basis)))
        return diagonals

    def unit_blocks(self) -> list[Array]:
        blocks = [self._zeros(units, inputs, inputs) for units, inputs in self.kronecker_shapes()]
        for rows in self._rows_on_grids():
            for grid, total in zip(self._grids, blocks, strict=True):
                rows.add_unit_blocks(shared_tensor(total), grid)
        return blocks

    def _rows_on_grids(self, draws: int | None = None) -> Iterator[RowsOnGrids]:
        if self.kronecker_shapes():
            for panel in self.current_panels():
                yield from panel.rows_on_grids(draws)

    def _zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, self.dtype)

    def _require_few_passes(self, passes: int, job: str) -> None:
        if passes > _MOST_PASSES:
            raise BudgetError(
                f"{job} takes {passes:,} passes through the data, as a sample has {self._most_rows:,} "
                'outputs; gnopt.fisher(module, data, loss, kind="sampled") estimates K with one'
            )
