"""A = LJ for a model on one rank's samples: a panel for each batch, whose terms are summed."""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, by_columns, is_device
from gnopt.curvature.batches import Batch, Batches, BatchesInMemory
from gnopt.curvature.factors import Factors
from gnopt.curvature.kept.store import KeptRuns
from gnopt.curvature.model import Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.selection import SortedBlocks
from gnopt.curvature.sketch import input_hashes
from gnopt.curvature.snapshot import copy_for
from gnopt.kernels.cuda import gram as cuda
from gnopt.matrices.base import Costs, Request, unit_columns
from gnopt.matrices.jacobian import Jacobian, KroneckerFactors, StackedJacobian
from gnopt.threads import thread_count, threaded_accumulate, threaded_map, threaded_sum

_FACTOR_SHARE = 1 / 3
"""Factors take at most this share of the budget. Every product needs activations, but only entries these."""

_PLAIN_ENTRY_COST = 1.5
"""For each sample, in a large block: one multiply-add, and a share of the coupling of the two units."""

_REVERSE_SHARE = 1 / 4
"""The part of a product that one reverse pass to the layers' units takes."""

_MOST_PRODUCTS = 32
"""Rows of K come from one product at a time. More of them are quicker as a block."""

_GATHERING_COST = 100
"""For each sample, to gather the factors of one column, however few entries it is then used for."""

_COLUMNS_FOR_A_THREAD = 16
"""With so many, it hardly matters that each thread has to linearise a batch that is not kept."""

_LEAST_SKETCH_SAVING = 50_000
"""Hashing a sample takes as long as about so many multiply-adds, which a sketch must save."""

_FEW_INDICES = 256
_FEW_PARTS = 4
"""A request for up to so many indices, and at most this part of all, is taken for one of many such."""


class ModelJacobian(StackedJacobian[Panel]):
    """Panels keep their activations, and then their factors, as far as ``memory_budget`` bytes reach.

    The first request for a few entries makes the ``KeptRuns``, which come before both in the budget.
    """

    has_one_shape = True
    """Whether all samples of all ranks have the same shape, so that any of them can make a batch."""

    def __init__(self, model: Model, data: Batches, memory_budget: int) -> None:
        self.model = model
        self.data = data
        self.memory_budget = 0 if data.is_streamed else memory_budget
        super().__init__(self._new_panels(), model.structure.size, model.dtype, model.xp)
        self.has_even_rows = model.wide_head is not None and model.loss.spreads_curvature
        self._kept: KeptRuns | None = None
        self._keep_within(self.memory_budget)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def _new_panels(self) -> list[Panel]:
        return [Panel(self.model, self.data, number) for number in range(len(self.data))]

    def _activation_bytes(self) -> list[int]:
        """Return what each panel's linearisation takes."""
        model = self.model
        kept_per_sample = model.structure.activations
        if self.data.empty.inputs.dtype != model.dtype:  # The linearisation holds converted inputs too.
            kept_per_sample += int(np.prod(model.structure.sample_shape))
        return [samples * kept_per_sample * model.dtype.itemsize for samples in self.data.sizes]

    def _keep_within(self, budget: int) -> None:
        """Tell the panels what to keep, so that it takes at most so many bytes."""
        activation_bytes = self._activation_bytes()
        factor_bytes = self.model.factor_entries * self.model.dtype.itemsize
        room_for_factors = min(budget - sum(activation_bytes), _FACTOR_SHARE * self.memory_budget)
        totals = itertools.accumulate(activation_bytes)
        for panel, span, total in zip(self.panels, self.data.spans, totals, strict=True):
            panel.keep(total <= budget, span.stop * factor_bytes <= room_for_factors)

    @property
    def most_rows(self) -> int:
        """The rows of A for one sample; the most of any rank's, if samples differ in shape."""
        return self.model.rows_per_sample

    def panel_for(self, runs: list[Batch]) -> Jacobian:
        """Return the rows for these batches of samples from any rank, which keep all that they compute."""
        batch = copy_for(self.model, Batch.joined(runs))
        data = BatchesInMemory([batch], batch[:0])
        panel = Panel(self.model, data, 0)
        panel.keep(activations=True, factors=True)
        return panel

    def costs(self, sample_count: int) -> Costs:
        """Return those of K on so many samples."""
        structure = self.model.structure
        # An entry of any parameter but a plain layer's is an inner product of whole columns.
        plain = sum(layer.size for layer in structure.layers if layer.is_plain)
        share_of_others = (structure.size - plain) / structure.size
        entry = _PLAIN_ENTRY_COST + share_of_others * self.model.sensitivities_per_unit
        return Costs(sample_count * structure.product_cost, sample_count * entry)

    def astype(self, dtype: Any) -> "ModelJacobian":
        model = self.model.with_parameters(self.model.parameters.astype(dtype))
        return type(self)(model, self.data, self.memory_budget)

    def gram_product(self, vectors: Array) -> Array:
        if is_device(self.xp):
            return super().gram_product(vectors)
        vectors = by_columns(vectors)  # Every panel reads them a few columns at a time.
        threads = thread_count()
        if 1 < threads < len(self.panels) and vectors.shape[1] >= _COLUMNS_FOR_A_THREAD * threads:
            return self._product_by_columns(vectors, threads)

        def add_panel(sums: list[Array], panel: Panel) -> None:
            panel.add_gram_product(sums[0], vectors)

        def zeros() -> list[Array]:
            return [np.zeros(vectors.T.shape, self.dtype)]

        return threaded_accumulate(add_panel, self.panels, zeros, np)[0].T

    def _product_by_columns(self, vectors: Array, threads: int) -> Array:
        """Give each thread some columns, which keeps all busy however the panels divide between them.

        They go through the panels in step, each one panel ahead of the last, so no two share a panel at once.
        """
        rows = np.zeros(vectors.T.shape, self.dtype)
        runs = batches(len(rows), math.ceil(len(rows) / threads))

        def add_panel(step: int, thread: int) -> None:
            panel = self.panels[(step + thread) % len(self.panels)]
            panel.add_gram_product(rows[runs[thread]], vectors[:, runs[thread]])

        for step in range(len(self.panels)):
            threaded_map(partial(add_panel, step), range(len(runs)))
        return rows.T

    # Entries

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        if self._are_cheaper_by_products(requests):
            return self._entries_by_products(requests)
        asked = np.unique(np.concatenate([side for request in requests for side in request]))
        are_few = len(asked) <= min(_FEW_INDICES, max(self.shape[1] // _FEW_PARTS, 2))
        if self._prefers_kept_factors() or (self._keeps_all_factors() and not are_few):
            return self._entries_of(self.panels, requests, asked)

        if self._kept is None and are_few and self.memory_budget and self.panels:
            self._kept = self._new_kept_runs()
        if self._kept is None:
            return self._entries_of(self.panels, requests, asked)
        entries, others = self._kept.gram_entries(requests, asked)
        if others:
            entries += self._entries_of(others, requests, asked)
        return entries

    def _keeps_all_factors(self) -> bool:
        return all(panel.keeps_factors for panel in self.panels)

    def _prefers_kept_factors(self) -> bool:
        """Return whether the panels' own factors serve even one entry best.

        A plain layer's need only be read, a wide head's bypass the outputs, and a GPU's take one launch.
        """
        structure = self.model.structure
        are_plain = not structure.free_count and all(layer.is_plain for layer in structure.layers)
        are_better = are_plain or self.model.wide_head is not None or is_device(self.xp)
        return are_better and self._keeps_all_factors()

    def _new_kept_runs(self) -> KeptRuns:
        budget = self.memory_budget
        spare = max(budget - sum(self._activation_bytes()), 0)
        return KeptRuns(
            self.model, self.panels, budget, spare, lambda taken: self._keep_within(budget - taken)
        )

    def _are_cheaper_by_products(self, requests: Sequence[Request]) -> bool:
        """Return whether the blocks are a few long rows or columns of K."""
        products = len(_short_sides(requests))
        longest = max(len(side) for request in requests for side in request)
        if products > _MOST_PRODUCTS or longest <= _FEW_INDICES:
            return False
        costs = self.costs(1)
        by_factors = 0.0
        if self._kept is None and not self._keeps_all_factors():
            by_factors = self.model.sensitivities_per_unit * _REVERSE_SHARE * costs.product
        for rows, cols in requests:
            by_factors += len(rows) * len(cols) * costs.entry + (len(rows) + len(cols)) * _GATHERING_COST
        return products * costs.product < by_factors

    def _entries_by_products(self, requests: Sequence[Request]) -> Array:
        blocks = [self.xp.empty((len(rows), len(cols)), self.dtype) for rows, cols in requests]
        for index in _short_sides(requests):
            column = self.gram_product(unit_columns(self.shape[1], index[None], self.dtype, self.xp))[:, 0]
            for block, (rows, cols) in zip(blocks, requests, strict=True):
                if len(rows) <= len(cols):
                    block[np.flatnonzero(rows == index)] = column[cols]
                else:
                    block.T[np.flatnonzero(cols == index)] = column[rows]
        return self.xp.concatenate([block.ravel() for block in blocks])

    def _entries_of(self, panels: Sequence[Panel], requests: Sequence[Request], asked: Indices) -> Array:
        """Return some panels' term. A forward pass for an index costs as much as a reverse one for a row."""
        model = self.model
        is_dearer_in_reverse = len(asked) < model.sensitivities_per_unit and not self._prefers_kept_factors()
        if is_dearer_in_reverse and all(panel.has_room_for_columns(len(asked)) for panel in panels):
            zero = self.xp.zeros(sum(len(rows) * len(cols) for rows, cols in requests), self.dtype)
            return threaded_sum(lambda panel: panel.entries_by_tangents(requests, asked), panels, zero)
        if model.wide_head is None and cuda.takes(self.xp, model.sensitivities_per_unit, self.dtype):
            return self._entries_on_device(panels, requests)

        blocks = SortedBlocks(model.structure, requests)

        def add_terms(sums: list[Array], factors: Factors) -> None:
            for block, (down, across) in zip(sums, blocks.sides, strict=True):
                factors.add_block(block, down.selections, across.selections)

        sums = self._sum_over_samples(add_terms, blocks.shapes, panels=panels, groups=blocks.groups())
        return blocks.as_requested(sums)

    def _entries_on_device(self, panels: Sequence[Panel], requests: Sequence[Request]) -> Array:
        indices = np.concatenate([side for request in requests for side in request])
        places = self.model.structure.locate(indices)
        shapes = np.array([(len(rows), len(cols)) for rows, cols in requests])
        is_symmetric = np.array([rows is cols for rows, cols in requests])

        def add_terms(sums: list[Array], factors: Factors) -> None:
            sums[0] += factors.entries_on_device(places, shapes, is_symmetric)

        count = int(shapes.prod(axis=1).sum())
        return self._sum_over_samples(add_terms, [(count,)], whole_layers=True, panels=panels)[0]

    # Forms of each layer's block

    def row_numbers(self) -> int:
        return sum(units + inputs for units, inputs in (grid.shape for grid in self.model.structure.groups))

    def kronecker_grids(self) -> list[Indices]:
        return [layer.grid for layer in self.model.structure.layers]

    def gains_from_a_sketch(self) -> bool:
        of_moments = sum(units**2 for units, _ in self.kronecker_shapes())
        saved = (self.most_rows - 1) * (of_moments + self._reverse_work())
        return self.model.wide_head is None and saved > _LEAST_SKETCH_SAVING

    def _reverse_work(self) -> float:
        """Return roughly the multiply-adds of a reverse pass for one sample."""
        return sum(layer.uses * layer.size for layer in self.model.structure.layers)

    def sample_hashes(self) -> Array:
        return np.concatenate([np.zeros(0, np.uint64), *map(input_hashes, self.data)])

    def kronecker_factors(self, draws: int | None = None) -> list[KroneckerFactors]:
        shapes = self.kronecker_shapes()

        def add_panel(sums: list[Array], panel: Panel) -> None:
            for factors in panel.factors_for_one_use(draws):
                for layer in range(len(shapes)):
                    terms = factors.kronecker_factors(layer)
                    sums[2 * layer] += terms.outputs
                    sums[2 * layer + 1] += terms.inputs

        def zeros() -> list[Array]:
            return [self.xp.zeros((side, side)) for shape in shapes for side in shape]

        sums = threaded_accumulate(add_panel, self.panels, zeros, self.xp)
        return list(map(KroneckerFactors, sums[::2], sums[1::2]))

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> list[Array]:
        bases = [basis.astype(self.dtype) for basis in bases]

        def add_panel(sums: list[Array], panel: Panel) -> None:
            for factors in panel.factors_for_one_use():
                for layer, basis in enumerate(bases):
                    sums[layer] += factors.kronecker_diagonal(layer, basis)

        def zeros() -> list[Array]:
            return [self.xp.zeros(shape) for shape in self.kronecker_shapes()]

        return threaded_accumulate(add_panel, self.panels, zeros, self.xp)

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
        panels: Sequence[Panel] | None = None,
        groups: Container[int] | None = None,
    ) -> list[Array]:
        """Return arrays of these shapes, to which ``add_terms`` has added the panels, by default all."""

        def zeros() -> list[Array]:
            return [self.xp.zeros(shape, self.dtype) for shape in shapes]

        def add_panel(sums: list[Array], panel: Panel) -> None:
            for factors in panel.factors(whole_layers, groups):
                add_terms(sums, factors)

        return threaded_accumulate(add_panel, self.panels if panels is None else panels, zeros, self.xp)


def _short_sides(requests: Sequence[Request]) -> Indices:
    """Return each index that is on the shorter side of a block, or among its rows if it is square."""
    return np.unique(np.concatenate([min(request, key=len) for request in requests]))
