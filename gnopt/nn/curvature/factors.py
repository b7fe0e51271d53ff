"""The factors of A's columns on one chunk of samples: each layer's inputs and its units' sensitivities.

The column of the weight from input j to unit i is ``sensitivity[i, c, n] · input[j, n]`` over samples n and
rows c of L. One reverse pass for each row of L gives every sensitivity, and A itself is never formed.
"""

import itertools
from collections.abc import Callable

import numpy as np

from gnopt.backend import Array, Indices, batches, dots
from gnopt.kernels.cuda import gram as cuda
from gnopt.kernels.gram import Columns, add_inner_products
from gnopt.kernels.thin import product
from gnopt.matrices.jacobian import KroneckerFactors
from gnopt.nn.curvature.linearization import Linearization
from gnopt.nn.curvature.selection import Selection
from gnopt.nn.curvature.shared import columns_of_use


class Factors:
    """Sensitivities to the outputs' directions ``seeds``, of shape (c, outputs, samples): the rows of L."""

    def __init__(self, linear: Linearization, seeds: Array) -> None:
        self.linear, self.xp, self.groups = linear, linear.xp, linear.anatomy.groups
        self.seeds = seeds
        slots = [slot for group in self.groups for slot in group.slots]
        self._carried = dict(zip(slots, linear.sensitivities(seeds, slots), strict=True))

    def inputs(self, number: int, chosen: Indices | None = None) -> Array:
        """A group's inputs, shaped (inputs, samples). The input to a bias, or to a whole column, is 1."""
        group, linear = self.groups[number], self.linear
        chosen = np.arange(group.factored_grid.shape[1]) if chosen is None else chosen
        if group.kind != "plain":
            return self.xp.ones((len(chosen), linear.samples), linear.dtype)
        features = linear.inputs[group.slots[0]].T
        rows = features[np.minimum(chosen, len(features) - 1)]
        rows[np.flatnonzero(chosen == len(features))] = 1
        return rows

    def sensitivities(self, number: int, units: Indices) -> Array:
        """The sensitivities of some of a group's units, shaped (units, c, samples)."""
        return self._kept(number, units)

    def columns(self, selection: Selection) -> Columns:
        """The selected columns of A."""
        return self._columns(selection, self.sensitivities)

    def squares(self, number: int, basis: Array = None) -> Array:
        """Σ_c sensitivity², shaped (units, samples). A plain layer's units may be rotated to a basis."""
        if self.groups[number].kind == "plain":
            carried = self._all_kept(number)
            return self._contract(carried if basis is None else basis.T @ carried)
        units = np.arange(self.groups[number].grid.size)
        parts = batches(len(units), self.linear.entries // (self.linear.anatomy.depth * self.linear.samples))
        return self.xp.concatenate(
            [self._contract(self._kept(number, units[p]).swapaxes(0, 1)) for p in parts]
        )

    def diagonal(self, number: int) -> Array:
        """The group's part of diag(AᵀA) = (Σ_c sensitivity²)·(input²)ᵀ, shaped like its grid."""
        group, squares = self.groups[number], self.squares(number)
        totals = squares.sum(axis=1, keepdims=True)
        if group.kind != "plain":
            return totals
        weights = product(squares, self.xp.square(self.linear.inputs[group.slots[0]]))
        return self.xp.hstack([weights, totals])[:, : group.grid.shape[1]]

    def kronecker_factors(self, number: int) -> KroneckerFactors:
        """The second moments of a layer's sensitivities and inputs; if it is shared, of its gradients."""
        if self.groups[number].kind == "plain":
            inputs = self.inputs(number)
            return KroneckerFactors(self._second_moment(number), inputs @ inputs.T)
        sides = self._gradients(number)
        return KroneckerFactors(*(self.xp.tensordot(*sides, [(0, other)] * 2) for other in (2, 1)))

    def kronecker_diagonal(self, number: int, basis: KroneckerFactors) -> Array:
        """The diagonal of the layer's block of AᵀA in the basis ``outputs ⊗ inputs``."""
        if self.groups[number].kind == "plain":
            return self.squares(number, basis.outputs) @ (self.inputs(number).T @ basis.inputs) ** 2
        left, right = (basis.outputs.T @ side @ basis.inputs for side in self._gradients(number))
        return (left * right).sum(axis=0)

    def add_unit_blocks(self, out: Array, number: int) -> None:
        """Add each unit's block of AᵀA to ``out``, of shape (units, inputs, inputs)."""
        if self.groups[number].kind != "plain":
            left, right = self._gradients(number)
            out += left.transpose(1, 2, 0) @ right.swapaxes(0, 1)
            return
        weights, inputs = self.squares(number), self.inputs(number)
        if len(inputs) ** 2 <= len(weights):
            out += (weights @ (inputs[:, None] * inputs).reshape(-1, inputs.shape[1]).T).reshape(out.shape)
            return
        for block, root in zip(out, self.xp.sqrt(self.xp.maximum(weights, 0)), strict=True):
            block += (scaled := inputs * root) @ scaled.T

    def add_block(self, out: Array, rows: list[Selection], cols: list[Selection]) -> None:
        """Add this chunk's term of a block. If ``rows is cols``, only the upper triangle is reliable."""
        left = [self._columns(selection, self._left) for selection in rows]
        right = (
            [self._columns(selection, self._right) for selection in cols]
            if self._two_sided(rows, cols)
            else left
        )
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(cols)):
            if rows is not cols or i <= j:
                self._add_pair(out[down.span, across.span], down, left[i], across, right[j])

    def gathered_entries(self, places: Indices, shapes: Indices, symmetric: Array) -> Array:
        """This chunk's terms of many blocks in one launch, for columns as in ``Anatomy.places``."""
        xp, layers, columns = self.xp, [], places.copy()
        columns[0] = np.searchsorted(numbers := np.flatnonzero(np.bincount(places[0])), places[0])
        for number in numbers.tolist():
            if self.groups[number].kind == "plain":
                carried = xp.ascontiguousarray(self._all_kept(number)).swapaxes(0, 1)
                inputs = xp.ascontiguousarray(self.linear.inputs[self.groups[number].slots[0]].T)
            else:
                mine = places[0] == number
                units, columns[1, mine] = np.unique(places[1, mine], return_inverse=True)
                carried, inputs = xp.ascontiguousarray(self._kept(number, units)), xp.empty((0, 1))
            layers.append(cuda.Layer(carried, inputs))
        return cuda.inner_products(layers, columns, shapes, symmetric)

    def _two_sided(self, rows: list[Selection], cols: list[Selection]) -> bool:
        return rows is not cols

    def _add_pair(
        self, out: Array, down: Selection, left: Columns, across: Selection, right: Columns
    ) -> None:
        add_inner_products(out, left, right, upper_only=down is across)

    def _left(self, number: int, units: Indices) -> Array:
        return self._kept(number, units)

    _right = _left

    def _halves(self, carried: Array) -> tuple[Array, Array]:
        """The two arrays whose product, summed over the first axis, couples a pair of units."""
        return carried, carried

    def _contract(self, carried: Array) -> Array:
        return dots(*self._halves(carried), -3)

    def _gradients(self, number: int) -> list[Array]:
        """The two halves of all of a shared layer's columns, each shaped (rows, units, inputs)."""
        grid = self.groups[number].grid
        halves = self._halves(self._kept(number, np.arange(grid.size)).transpose(1, 2, 0))
        return [half.reshape(-1, *grid.shape) for half in halves]

    def _second_moment(self, number: int) -> Array:
        return sum(left @ right.T for left, right in zip(*self._halves(self._all_kept(number)), strict=True))

    def _columns(self, selection: Selection, sensitivities: Callable[[int, Indices], Array]) -> Columns:
        inputs = self.inputs(selection.group, selection.inputs)
        return Columns(sensitivities(selection.group, selection.units), inputs, selection.starts)

    def _all_kept(self, number: int) -> Array:
        return self._carried[self.groups[number].slots[0]].swapaxes(1, 2)

    def _kept(self, number: int, units: Indices) -> Array:
        kind = self.groups[number].kind
        if kind == "plain":
            return self._all_kept(number).swapaxes(0, 1)[units]
        return (self._summed_over_uses if kind == "shared" else self._pushed_forward)(number, units)

    def _summed_over_uses(self, number: int, parameters: Indices) -> Array:
        """Whole columns of a shared layer: the sum over uses and positions of sensitivity × input."""
        group, operations = self.groups[number], self.linear.anatomy.graph.operations
        pairs, weight = (
            np.divmod(parameters, group.grid.shape[1]),
            operations[operations[group.slots[0]].operands[1]],
        )
        return sum(
            columns_of_use(
                operations[slot], weight.shape, self.linear.inputs[slot], self._carried[slot], *pairs
            )
            for slot in group.slots
        )

    def _pushed_forward(self, number: int, parameters: Indices) -> Array:
        """Whole columns of any parameters, by one tangent pass each."""
        anatomy, pieces = self.linear.anatomy, []
        indices = self.groups[number].grid[parameters, 0]
        for part in batches(
            len(indices), self.linear.entries // max(anatomy.size, anatomy.widest * self.linear.samples)
        ):
            directions = self.xp.zeros((len(indices[part]), anatomy.size), self.linear.dtype)
            directions[np.arange(len(directions)), indices[part]] = 1
            pieces.append(self.xp.einsum("con,kon->kcn", self.seeds, self.linear.push_forward(directions)))
        return self.xp.concatenate(pieces)
