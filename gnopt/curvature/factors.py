"""The factors of A's columns on a run of samples, and the sums over samples that are made of them.

For each sample, LᵀL is the loss's Hessian in the outputs (``losses.roots``), times the sample's weight and
the 1/N of a mean. A *plain* layer is a dense one, which uses each of its weights once for each sample.

Let a[j, n] be input j of a plain layer on sample n. Let G[i, c, n] be the *sensitivity* to its unit i of row
c of L·f, for the outputs f. Then the column of A for the weight from j to i is

    A[(n, c), (i, j)] = G[i, c, n]·a[j, n].

One reverse pass for each row of L gives every G, and A itself is never formed. From the factors:

    an entry of K     Σₙ a[j, n]·a′[t, n]·Σ_c G[i, c, n]·G′[k, c, n]     (``kernels.gram`` adds these up)
    the diagonal      (Σ_c G²)·(a²)ᵀ
    Kronecker factors Σ G·Gᵀ and a·aᵀ, as in K-FAC (Martens and Grosse, 2015)

A parameter that is shared, or in no layer, is treated as a unit of its own: its G is its whole column of A,
and its input is 1. So the same formulas serve for every group of ``Structure.groups``.
"""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches, dots, namespace
from gnopt.curvature.grid_rows import GridRows
from gnopt.curvature.model import LinearizedBatch
from gnopt.curvature.selection import Selection
from gnopt.curvature.shared_weights import summed_over_uses
from gnopt.kernels.cuda import gram as cuda
from gnopt.kernels.gram import Columns, add_block
from gnopt.kernels.products import product
from gnopt.matrices.jacobian import KroneckerFactors


class Factors:
    """The inputs and sensitivities of every group, for some directions in each sample's outputs.

    The directions, or ``seeds``, are shaped (c, outputs, samples). For all of A they are the rows of L.
    If only some ``groups`` will be asked for, the reverse pass stops at the lowest of those.
    """

    def __init__(
        self, linearized: LinearizedBatch, seeds: Array, groups: Container[int] | None = None
    ) -> None:
        self.linearized = linearized
        self.model = linearized.model
        self.structure = linearized.model.structure
        self.xp = linearized.model.xp
        self._seeds = seeds
        layers = [
            number for number in range(len(self.structure.layers)) if groups is None or number in groups
        ]
        self._kept = self._carry_back(seeds, layers)

    def _carry_back(self, seeds: Array, layers: list[int]) -> dict[int, Array]:
        """Return what is kept for these layers, shaped (c, samples, uses, units)."""
        return self.linearized.sensitivities(seeds, layers)

    # The factors themselves

    def inputs(self, group: int, chosen: Indices | None = None) -> Array:
        """Return a group's inputs, or the chosen ones, shaped (inputs, samples)."""
        if chosen is None:
            chosen = np.arange(self.structure.groups[group].shape[1])
        if not self.structure.is_plain(group):
            return self.xp.ones((len(chosen), self.linearized.samples), self.model.dtype)
        features = self._features(group)
        # The bias has no feature. It borrows the place of the last one, which is then filled with ones.
        rows = features[np.minimum(chosen, len(features) - 1)]
        rows[np.flatnonzero(chosen == len(features))] = 1
        return rows

    def sensitivities(self, group: int, units: Indices) -> Array:
        """Return G for some of a group's units, shaped (units, c, samples)."""
        return self._kept_for_units(group, units)

    def columns(self, selection: Selection) -> Columns:
        """Return the selected columns of A, in factored form."""
        sensitivities = self.sensitivities(selection.group, selection.units)
        return Columns(sensitivities, self.inputs(selection.group, selection.inputs), selection.starts)

    def all_sensitivities(self, group: int) -> Array:
        """Return G for all of a group's units, shaped (c, samples, units)."""
        if self.structure.is_plain(group):
            return self._kept_for_layer(group).swapaxes(1, 2)
        if group < len(self.structure.layers):
            whole = self._grid_rows(group).whole()
            return whole.reshape(*whole.shape[:2], -1).swapaxes(0, 1)
        return self._kept_for_units(group, np.arange(self.structure.free_count)).transpose(1, 2, 0)

    # Entries

    def add_block(self, out: Array, rows: list[Selection], cols: list[Selection]) -> None:
        """Add these samples' term of a block of K. If ``rows is cols``, only the upper triangle is added."""
        left = [self.columns(selection) for selection in rows]
        right = left if rows is cols else [self.columns(selection) for selection in cols]
        add_block(out, left, right)

    def entries_on_device(self, places: Indices, shapes: Indices, is_symmetric: Array) -> Array:
        """Return these samples' terms of many blocks, from one launch on a GPU.

        ``places`` has the group, unit and input of the rows and then the columns of each block in turn.
        """
        groups = np.flatnonzero(np.bincount(places[0]))
        renumbered = places.copy()
        renumbered[0] = np.searchsorted(groups, places[0])
        layers = []
        for group in groups.tolist():
            if self.structure.is_plain(group):
                sensitivities = self.xp.ascontiguousarray(self._kept_for_layer(group)).swapaxes(0, 1)
                inputs = self.xp.ascontiguousarray(self._features(group))
            else:
                own = places[0] == group
                units, renumbered[1, own] = np.unique(places[1, own], return_inverse=True)
                sensitivities = self.xp.ascontiguousarray(self._kept_for_units(group, units))
                inputs = self.xp.empty((0, 1))
            layers.append(cuda.Layer(sensitivities, inputs))
        return cuda.inner_products(layers, renumbered, shapes, is_symmetric)

    # The diagonal

    def diagonal(self, group: int) -> Array:
        """Return the group's part of the diagonal of AᵀA, shaped like its grid."""
        squares = self.squared_sensitivities(group)
        for_inputs_of_one = squares.sum(axis=1, keepdims=True)
        if not self.structure.is_plain(group):
            return for_inputs_of_one
        for_weights = product(squares, self.xp.square(self._features(group).T))
        has_bias = self.structure.groups[group].shape[1] > for_weights.shape[1]
        return self.xp.hstack([for_weights, for_inputs_of_one]) if has_bias else for_weights

    def squared_sensitivities(self, group: int, basis: Array | None = None) -> Array:
        """Return Σ_c G², shaped (units, samples). A plain layer's units may first be rotated to a basis."""
        if self.structure.is_plain(group):
            kept = self._kept_for_layer(group)
            return self._sum_of_squares(kept if basis is None else basis.T @ kept)
        units = np.arange(len(self.structure.groups[group]))
        column_length = self.model.sensitivities_per_unit * self.linearized.samples
        pieces = []
        for part in batches(len(units), self.model.work_entries // column_length):
            pieces.append(self._sum_of_squares(self._kept_for_units(group, units[part]).swapaxes(0, 1)))
        return self.xp.concatenate(pieces)

    # Forms of one layer's block

    def kronecker_factors(self, layer: int) -> KroneckerFactors:
        """Return the second moments of a layer's sensitivities and of its inputs, in float64.

        In float32 their eigenvectors would mix all directions below 10⁻⁷ of the largest.
        """
        if not self.structure.is_plain(layer):
            return self._shared_moments(layer)
        inputs = self._all_inputs(layer, np.float64)
        return KroneckerFactors(self._second_moment(layer), inputs @ inputs.T)

    def kronecker_diagonal(self, layer: int, basis: KroneckerFactors) -> Array:
        """Return the diagonal of the layer's block of AᵀA in the basis ``outputs ⊗ inputs``."""
        if not self.structure.is_plain(layer):
            rotated = self._grid_rows(layer).rotated(*basis)
            return self.xp.einsum("cnij,cnij->ij", *self._sides(rotated.swapaxes(0, 1)))
        squares = basis.inputs.T @ self._all_inputs(layer, self.model.dtype)
        squares *= squares
        return self.squared_sensitivities(layer, basis.outputs) @ squares.T

    def add_unit_blocks(self, out: Array, layer: int) -> None:
        """Add each unit's block of AᵀA to ``out``, which has shape (units, inputs, inputs)."""
        if not self.structure.is_plain(layer):
            left, right = self._rows_as_grids(layer)
            out += left.transpose(1, 2, 0) @ right.swapaxes(0, 1)
            return
        weights = self.squared_sensitivities(layer)
        inputs = self.inputs(layer)
        if len(inputs) ** 2 <= len(weights):
            # With few inputs and many units, one product with all pairs of inputs beats a loop over units.
            pairs = (inputs[:, None] * inputs).reshape(-1, self.linearized.samples)
            out += (weights @ pairs.T).reshape(out.shape)
            return
        for block, roots in zip(out, self.xp.sqrt(self.xp.maximum(weights, 0)), strict=True):
            weighted = inputs * roots
            block += weighted @ weighted.T

    # What is kept. Here that is G itself; ``wide_head`` keeps something else.

    def _sides(self, kept: Array) -> tuple[Array, Array]:
        """Return two arrays U and V such that Σ_c U[c, i]·V[c, k] is Σ_c G[i, c]·G[k, c]."""
        return kept, kept

    def _sum_of_squares(self, kept: Array) -> Array:
        return dots(*self._sides(kept), -3)

    def _second_moment(self, layer: int) -> Array:
        units = self.structure.layers[layer].units
        moment = self.xp.zeros((units, units))
        for left, right in zip(*self._sides(_in_float64(self._kept_for_layer(layer))), strict=True):
            moment += left @ right.T
        return moment

    def _shared_moments(self, layer: int) -> KroneckerFactors:
        return KroneckerFactors(*self._grid_rows(layer).moments(_in_float64))

    def _rows_as_grids(self, layer: int) -> tuple[Array, Array]:
        """Return the two sides of all of a shared layer's columns, each shaped (rows, units, inputs)."""
        shape = self.structure.layers[layer].shape
        left, right = self._sides(self._grid_rows(layer).whole().swapaxes(0, 1))
        return left.reshape(-1, *shape), right.reshape(-1, *shape)

    def _grid_rows(self, layer: int) -> GridRows:
        """Return all that is kept for a shared layer, with its inputs."""
        grid = self.structure.layers[layer]
        if grid.is_entrywise:
            columns = self._kept_for_units(layer, np.arange(grid.size))
            return GridRows(columns.T.reshape(self.linearized.samples, -1, *grid.shape))
        inputs = self.linearized.linearization.layer_inputs(layer).swapaxes(1, 2)
        if grid.shape[1] > grid.features:
            inputs = self.xp.concatenate([inputs, self.xp.ones_like(inputs[:, :1])], axis=1)
        return GridRows(self._kept[layer].transpose(1, 0, 3, 2), inputs)

    def _all_inputs(self, layer: int, dtype: Any) -> Array:
        """Return a plain layer's ``inputs`` in this dtype, from one copy."""
        features = self._features(layer)
        inputs = self.xp.empty((self.structure.layers[layer].shape[1], self.linearized.samples), dtype)
        inputs[: len(features)] = features
        inputs[len(features) :] = 1
        return inputs

    def _features(self, layer: int) -> Array:
        """Return a view of a plain layer's inputs, without the bias's, shaped (features, samples)."""
        return self.linearized.linearization.layer_inputs(layer)[:, 0].T

    def _kept_for_layer(self, layer: int) -> Array:
        """Return a view of all that is kept for a plain layer, shaped (c, units, samples)."""
        return self._kept[layer][:, :, 0].swapaxes(1, 2)

    def _kept_for_units(self, group: int, units: Indices) -> Array:
        """Return what is kept for some units of any group, shaped (units, c, samples)."""
        layers = self.structure.layers
        if group == len(layers):
            return self._free_columns(self.structure.free_parameters[units])
        if layers[group].is_plain:
            return self._kept_for_layer(group).swapaxes(0, 1)[units]
        return summed_over_uses(self.linearized.linearization, group, layers[group], self._kept[group], units)

    def _free_columns(self, parameters: Indices) -> Array:
        """Return whole columns of A by a forward pass for each, shaped (parameters, c, samples)."""
        entries_per_direction = max(self.structure.size, self.structure.widest * self.linearized.samples)
        pieces = []
        for part in batches(len(parameters), self.model.work_entries // entries_per_direction):
            count = part.stop - part.start
            directions = self.xp.zeros((count, self.structure.size), self.model.dtype)
            directions[np.arange(count), parameters[part]] = 1
            tangents = self.linearized.push_forward(directions)
            pieces.append(self.xp.einsum("con,kon->kcn", self._seeds, tangents))
        return self.xp.concatenate(pieces)


def _in_float64(array: Array) -> Array:
    return namespace(array).ascontiguousarray(array, np.float64)


def pairs_of_groups(rows: list[Selection], cols: list[Selection]) -> Iterator[tuple[int, int]]:
    """Yield the parts of a block that must be computed: for a symmetric one, only the upper ones."""
    for i in range(len(rows)):
        for j in range(i if rows is cols else 0, len(cols)):
            yield i, j
