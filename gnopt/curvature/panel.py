"""The rows of A for one batch: a few hundred samples, as many as one thread can work on in its cache."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, eigh
from gnopt.curvature.batches import Batch, Batches
from gnopt.curvature.factors import Factors
from gnopt.curvature.kept.links import LayerReader
from gnopt.curvature.model import LinearizedBatch, Model
from gnopt.curvature.row_seeds import RowSeeds
from gnopt.curvature.selection import sort_side
from gnopt.curvature.sketch import sketched_rows
from gnopt.curvature.structure import Structure
from gnopt.curvature.wide_head import WideHeadFactors
from gnopt.matrices.base import Request, unit_columns
from gnopt.matrices.jacobian import Jacobian
from gnopt.matrices.rows import RowFactors, Rows

_LIVE_TANGENTS = 8
"""``work_entries`` must hold this many of a pass's widest tangent, as several are alive at once."""

_WHOLE_COLUMNS = 4
"""Whole columns of J may take this many times ``work_entries``."""

_MOST_ROTATED_ROWS = 32
"""With more rows a sample, the eigenvectors take longer than the passes that score the rows."""


class Panel(Jacobian):
    """The rows for batch ``number`` of ``data``, sample by sample, with the rows of L fastest.

    It keeps its linearisation, and its factors, only as far as it is told to ``keep`` them.
    """

    suits_threads = True
    """Whether several panels may be worked on at once."""

    def __init__(self, model: Model, data: Batches, number: int) -> None:
        self.samples = data.sizes[number]
        super().__init__((self.samples * model.rows_per_sample, model.structure.size), model.dtype, model.xp)
        self.model = model
        self._data = data
        self._number = number
        self.keeps_activations = False
        self.keeps_factors = False
        self._linearized: LinearizedBatch | None = None
        self._factors: list[Factors] = []

    def __getstate__(self) -> dict[str, Any]:
        # The activations and sensitivities are far larger than the samples from which they follow.
        return vars(self) | {"_linearized": None, "_factors": []}

    def keep(self, activations: bool, factors: bool = False) -> None:
        """Say what to keep from here on, and free the rest."""
        self.keeps_activations = activations
        self.keeps_factors = factors
        if not activations:
            self._linearized = None
        if not factors:
            self._factors = []

    @property
    def batch(self) -> Batch:
        return self._data[self._number]

    def linearized(self) -> LinearizedBatch:
        linearized = self._linearized or LinearizedBatch(self.model, self.batch)
        if self.keeps_activations:
            self._linearized = linearized
        return linearized

    def outputs(self) -> Array:
        """Return the outputs: from the linearisation if that will be kept, and else from a plain pass."""
        if self.keeps_activations:
            return self.linearized().outputs
        return self.model.outputs(self.batch)

    # Products, which need no factors

    def apply(self, vectors: Array) -> Array:
        linearized = self.linearized()
        images = [linearized.root.apply(tangents) for tangents in self.tangents(linearized, vectors)]
        return self.xp.concatenate(images).T.reshape(self.shape[0], -1)

    def apply_transpose(self, vectors: Array) -> Array:
        linearized = self.linearized()
        by_direction = vectors.reshape(self.samples, -1, vectors.shape[1]).T
        rows = []
        for part in self._passes(vectors.shape[1]):
            cotangents = linearized.root.apply_transpose(self.xp.ascontiguousarray(by_direction[part]))
            rows.append(linearized.pull_back(cotangents))
        return self.xp.concatenate(rows).T

    def gram_product(self, vectors: Array) -> Array:
        linearized = self.linearized()
        rows = [linearized.gram_product(vectors.T[part]) for part in self._passes(vectors.shape[1])]
        if len(rows) == 1:  # Joining it to nothing would be a copy.
            return rows[0].T
        return self.xp.concatenate(rows).T

    def add_gram_product(self, rows: Array, vectors: Array) -> None:
        """Add (AᵀA·V)ᵀ to the rows."""
        linearized = self.linearized()
        for part in self._passes(len(rows)):
            rows[part] += linearized.gram_product(vectors.T[part])

    def tangents(self, linearized: LinearizedBatch, vectors: Array) -> Iterator[Array]:
        """Yield J·V for a few columns of V at a time, shaped (columns, outputs, samples)."""
        for part in self._passes(vectors.shape[1]):
            yield linearized.push_forward(vectors.T[part])

    def _passes(self, directions: int) -> list[slice]:
        """Return the directions that go through the model together, so that their tangents stay cached."""
        widest_tangent = self.samples * self.model.structure.widest
        return batches(directions, self.model.work_entries // _LIVE_TANGENTS // widest_tangent)

    # A few entries

    def layers(self, linearized: LinearizedBatch) -> tuple[Structure, LayerReader]:
        """Return the structure with this batch's layers, and what reads them."""
        return self.model.structure, linearized.linearization

    def entries_by_tangents(self, requests: Sequence[Request], asked: Indices) -> Array:
        """Return ``gram_entries`` from a forward pass for each of the ``asked`` indices, which are sorted."""
        linearized = self.linearized()
        columns = linearized.root.apply(linearized.columns(asked)).reshape(len(asked), -1)
        blocks = []
        for rows, cols in requests:
            left = columns[np.searchsorted(asked, rows)]
            right = left if rows is cols else columns[np.searchsorted(asked, cols)]
            blocks.append((left @ right.T).ravel())
        return self.xp.concatenate(blocks)

    def has_room_for_columns(self, count: int) -> bool:
        return count * self.samples * self.model.structure.outputs <= _WHOLE_COLUMNS * self.model.work_entries

    # Columns, the diagonal and rows, from the factors

    def factors(self, whole_layers: bool = False, groups: Container[int] | None = None) -> Iterable[Factors]:
        """Return the factors of successive runs of the samples, each small enough to hold.

        With ``whole_layers``, each run also has room for all the columns of a shared layer. Factors that
        are not kept have only these ``groups``, if any are given.
        """
        if whole_layers:
            entries = self.model.sensitivities_per_unit * self._largest_shared_layer()
            if entries > self.model.factor_entries:
                return self._new_factors(entries)
        if self.keeps_factors and not self._factors:
            self._factors = list(self._new_factors(self.model.factor_entries))
        return self._factors or self._new_factors(self.model.factor_entries, groups)

    def factors_for_one_use(self, draws: int | None = None) -> Iterable[Factors]:
        """Return ``factors`` for whole layers, and keep no new ones.

        With ``draws``, so many random combinations of the rows of L stand for them all, if that saves work.
        """
        model = self.model
        entries = max(model.factor_entries, model.sensitivities_per_unit * self._largest_shared_layer())
        if draws is None or draws >= model.rows_per_sample or model.wide_head is not None:
            return self.factors(whole_layers=True) if self._factors else self._new_factors(entries)
        runs = self._linearized_runs(math.ceil(entries * draws / model.rows_per_sample))
        return (Factors(run, sketched_rows(run, self.batch[part], draws)) for part, run in runs)

    def _largest_shared_layer(self) -> int:
        return max((layer.size for layer in self.model.structure.layers if not layer.is_plain), default=0)

    def columns(self, indices: Indices) -> Array:
        side = sort_side(self.model.structure, indices)
        destinations = np.argsort(side.positions)
        transposed = self.xp.empty((len(indices), self.shape[0]), self.dtype)
        first_row = 0
        for factors in self.factors(groups={selection.group for selection in side.selections}):
            for selection in side.selections:
                factors.columns(selection).write(transposed, destinations[selection.span], first_row)
            first_row += factors.linearized.samples * self.model.rows_per_sample
        return transposed.T

    def gram_diagonal(self) -> Array:
        diagonal = self.xp.zeros(self.shape[1], self.dtype)
        # K asks for its diagonal only once, so that is no reason to keep the factors.
        for factors in self._factors or self._new_factors(self.model.factor_entries):
            for group, grid in enumerate(self.model.structure.groups):
                diagonal[grid] += factors.diagonal(group)
        return diagonal

    def rows(self, indices: Indices, rotations: Array | None = None) -> Rows:
        """``A[indices]``; or the same once each sample's L is multiplied by its matrix in ``rotations``."""
        pieces = []
        for part in batches(len(indices), self._rows_at_once()):
            samples, rows = np.divmod(indices[part], self.model.rows_per_sample)
            if rotations is None:
                mixtures = unit_columns(self.model.rows_per_sample, rows, self.dtype, self.xp)
            else:
                mixtures = rotations[samples, rows].T.astype(self.dtype)
            seeds = RowSeeds(samples, mixtures.T)
            pieces.append(self._rows(seeds, self._linearized_on(seeds.samples)))
        return Rows.stack(pieces)

    def rotations(self) -> Array | None:
        """Return for each sample the matrix whose rows are the eigenvectors of LLᵀ, or None for I."""
        if not 1 < self.model.rows_per_sample <= _MOST_ROTATED_ROWS or self.model.loss.spreads_curvature:
            return None
        roots = self.linearized().rows_of_the_root(slice(None)).transpose(2, 0, 1)
        _, vectors = eigh(roots @ roots.mT)
        return vectors.mT

    def _rows_at_once(self) -> int:
        return self.model.work_entries // self.model.structure.activations

    def _rows(self, seeds: RowSeeds, linearized: LinearizedBatch) -> Rows:
        factors = Factors(linearized, seeds.cotangents(linearized))
        parts = []
        for group, grid in enumerate(self.model.structure.groups):
            sensitivities = factors.all_sensitivities(group)
            inputs = factors.inputs(group).T
            parts.append(RowFactors(grid, seeds.by_row(sensitivities), seeds.by_sample(inputs)))
        return Rows(parts, seeds.sample_of_row, self.shape[1])

    def _linearized_on(self, samples: Indices) -> LinearizedBatch:
        if np.array_equal(samples, np.arange(self.samples)):
            return self.linearized()
        return LinearizedBatch(self.model, self.batch[samples])

    def whole_rows(self) -> Iterator[tuple[Rows, Array]]:
        """Yield all the rows of successive runs of the samples, with those samples' outputs."""
        count = self.model.rows_per_sample
        for _, linearized in self._linearized_runs(count * self._numbers_for_a_row()):
            owners, rows = np.divmod(np.arange(linearized.samples * count), count)
            seeds = RowSeeds(owners, unit_columns(count, rows, self.dtype, self.xp).T)
            yield self._rows(seeds, linearized), linearized.outputs

    def _numbers_for_a_row(self) -> int:
        """Return the size of its seed, of its sensitivities and of the row itself."""
        structure = self.model.structure
        sensitivities = sum(layer.uses * layer.units for layer in structure.layers)
        return structure.outputs + sensitivities + sum(len(grid) for grid in structure.groups)

    def _new_factors(
        self, entries_per_sample: int, groups: Container[int] | None = None
    ) -> Iterator[Factors]:
        for _, linearized in self._linearized_runs(entries_per_sample):
            if self.model.wide_head is None:
                yield Factors(linearized, linearized.rows_of_the_root(slice(None)), groups)
            else:
                yield WideHeadFactors(linearized, self.model.wide_head, groups)

    def _linearized_runs(self, entries_per_sample: int) -> Iterator[tuple[slice, LinearizedBatch]]:
        """Yield runs of the samples for which so many numbers each can be held, and their linearisations."""
        runs = batches(self.samples, self.model.work_entries // entries_per_sample)
        for run in runs:
            yield run, self.linearized() if len(runs) == 1 else LinearizedBatch(self.model, self.batch[run])
