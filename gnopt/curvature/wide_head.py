"""Factors for a model whose last layer, its *head*, has many outputs, as an autoencoder's has.

The usual factors keep a sensitivity for each unit and each output, which is too many here. But the outputs
are an entrywise function, with slopes D, of W·h, where W is the head's weight and h its few inputs. So:

- The head's own units couple through C = D·LᵀL·D, which is diagonal, or diagonal minus rank one.
- A lower unit acts on the outputs only through h. Let m be its effect on h. Then two lower units couple
  through mᵀ·(WᵀCW)·m′, and a lower unit couples to head unit i through (CW)[i]·m.

So a lower unit keeps m and WᵀCW·m: twice as many numbers as h has, instead of one for each output.
"""

from collections.abc import Container

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.curvature.factors import Factors, pairs_of_groups
from gnopt.curvature.model import LinearizedBatch
from gnopt.curvature.selection import Selection
from gnopt.errors import InputError
from gnopt.kernels.gram import Columns, add_inner_products
from gnopt.losses import DiagonalRoot
from gnopt.losses.standard import name_of
from gnopt.matrices.jacobian import KroneckerFactors


class WideHeadFactors(Factors):
    """Gives the same results as ``Factors`` does for the rows of L."""

    def __init__(self, linearized: LinearizedBatch, head: int, groups: Container[int] | None = None) -> None:
        model = linearized.model
        layer = model.structure.layers[head]
        root = _diagonal_root(linearized)
        self._head = head
        self._width = layer.features
        self._weight = layer.weight(model.parameters)

        ones = model.xp.ones((1, layer.units, linearized.samples), model.dtype)
        self._slopes = linearized.sensitivities(ones, [head])[head][0, :, 0].T
        # C has this diagonal. Off the diagonal it is −rrᵀ for this r, or zero if there is none.
        self._diagonal = root.hessian_diagonal() * self._slopes**2
        self._rank_one = None
        if root.probabilities is not None:
            self._rank_one = root.weights * root.probabilities**0.5 * self._slopes
        super().__init__(linearized, ones, groups)

    def _carry_back(self, seeds: Array, layers: list[int]) -> dict[int, Array]:
        """Carry back the rows of I, which give m, and then the rows of WᵀCW."""
        lower = [number for number in layers if number != self._head]
        if not lower:
            return {}
        identity = self.xp.eye(self._width, dtype=self.model.dtype)
        identities = identity[:, :, None].repeat(self.linearized.samples, axis=2)
        curvatures = self.xp.stack(
            [self._weight.T @ self._times_c(column[:, None]) for column in self._weight.T]
        )
        cotangents = self.xp.concatenate([identities, curvatures]).swapaxes(1, 2)
        carried = self.linearized.linearization.sensitivities_before_last_layer(cotangents, lower)
        return dict(zip(lower, carried, strict=True))

    def _sides(self, kept: Array) -> tuple[Array, Array]:
        return kept[: self._width], kept[self._width :]

    def _times_c(self, tangent: Array) -> Array:
        if self._rank_one is None:
            return self._diagonal * tangent
        return self._slopes * self.linearized.root.hessian_product(self._slopes * tangent)

    def sensitivities(self, group: int, units: Indices) -> Array:
        if group == self._head:
            tangents = self.xp.zeros((len(units), *self._slopes.shape), self.model.dtype)
            tangents[np.arange(len(units)), units] = self._slopes[units]
        else:
            effects = self._kept_for_units(group, units)[:, : self._width]
            tangents = self._slopes * (self._weight @ effects)
        return self.linearized.root.apply(tangents)

    def squared_sensitivities(self, group: int, basis: Array | None = None) -> Array:
        if group != self._head:
            return super().squared_sensitivities(group, basis)
        if basis is None:
            return self._diagonal
        if self._rank_one is None:
            return (basis**2).T @ self._diagonal
        return (basis**2).T @ (self._diagonal + self._rank_one**2) - (basis.T @ self._rank_one) ** 2

    def _second_moment(self, layer: int) -> Array:
        if layer != self._head:
            return super()._second_moment(layer)
        units = np.arange(len(self._diagonal))
        moment = self.xp.zeros((len(units), len(units)))
        if self._rank_one is not None:
            moment -= self._rank_one @ self._rank_one.T
        moment[units, units] = self._diagonal.sum(axis=1)
        return moment

    def _shared_moments(self, layer: int) -> KroneckerFactors:
        left, right = (side.astype(float, copy=False) for side in self._rows_as_grids(layer))
        of_outputs = self.xp.tensordot(left, right, [(0, 2), (0, 2)])
        of_inputs = self.xp.tensordot(left, right, [(0, 1), (0, 1)])
        return KroneckerFactors(of_outputs, of_inputs)

    def add_block(self, out: Array, rows: list[Selection], cols: list[Selection]) -> None:
        for i, j in pairs_of_groups(rows, cols):
            down, across = rows[i], cols[j]
            part = out[down.span, across.span]
            if down.group == across.group == self._head:
                self._add_block_of_the_head(part, down, across)
                continue
            left = self._kept_columns(down)
            right = left if down is across else self._kept_columns(across)
            if down.group == self._head:
                add_inner_products(part, left, self._effects(right))
            elif across.group == self._head:
                add_inner_products(part, self._effects(left), right)
            else:
                curved = right._replace(sensitivities=right.sensitivities[:, self._width :])
                add_inner_products(part, self._effects(left), curved, upper_only=down is across)

    def _kept_columns(self, selection: Selection) -> Columns:
        """Return columns that have, in place of G, what a lower unit keeps, or (CW)[i] for the head."""
        if selection.group != self._head:
            kept = self._kept_for_units(selection.group, selection.units)
        else:
            kept = self._rows_of_cw(selection.units)
        return Columns(kept, self.inputs(selection.group, selection.inputs), selection.starts)

    def _effects(self, columns: Columns) -> Columns:
        return columns._replace(sensitivities=columns.sensitivities[:, : self._width])

    def _rows_of_cw(self, units: Indices) -> Array:
        """Return (CW)[units], shaped (units, h, samples)."""
        own_weights = self._weight[units][:, :, None]
        rows = self._diagonal[units][:, None] * own_weights
        if self._rank_one is not None:
            own = self._rank_one[units][:, None]
            rows -= own * (self._weight.T @ self._rank_one - own * own_weights)
        return rows

    def _add_block_of_the_head(self, out: Array, down: Selection, across: Selection) -> None:
        """Add Σₙ C[i, k]·a[j]·a[t]: C's diagonal where i is k, and elsewhere any rank-one term."""
        _, in_down, in_across = np.intersect1d(
            down.units, across.units, assume_unique=True, return_indices=True
        )
        if self._rank_one is None and len(in_down) == 0:
            return
        left = self.inputs(self._head, down.inputs)
        right = left if down is across else self.inputs(self._head, across.inputs)
        apart = None
        if self._rank_one is not None:
            scaled_left = self._rank_one[down.unit_of_each()] * left
            scaled_right = self._rank_one[across.unit_of_each()] * right
            apart = scaled_left @ scaled_right.T
        for i, k in zip(in_down, in_across, strict=True):
            rows = slice(down.starts[i], down.starts[i + 1])
            cols = slice(across.starts[k], across.starts[k + 1])
            out[rows, cols] += (self._diagonal[down.units[i]] * left[rows]) @ right[cols].T
            if apart is not None:
                apart[rows, cols] = 0
        if apart is not None:
            out -= apart


def _diagonal_root(linearized: LinearizedBatch) -> DiagonalRoot:
    """Return the batch's root, if it makes C diagonal, or diagonal minus rank one."""
    root = linearized.root
    loss = linearized.model.loss
    is_built_in = name_of(loss) is not None
    if isinstance(root, DiagonalRoot) and (is_built_in or root.is_diagonal_or_softmax()):
        return root
    raise InputError(
        f"{type(loss).__name__}'s root is neither diagonal nor a softmax's; set has_diagonal_root = False"
    )
