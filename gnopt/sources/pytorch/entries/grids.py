"""A module's weight matrices as grids of units × inputs, and the forms of their blocks that solvers use.

On a grid, a row of A is a matrix D. For a plain product it is known in factors, summed over the tokens or
positions. Otherwise, as for a grouped convolution or an embedding, D itself is formed.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gnopt.backend import Indices
from gnopt.curvature.grid_rows import GridRows
from gnopt.layout import Layout
from gnopt.sources.pytorch.entries.layers import Convolution, Dense, Embedding, Entrywise
from gnopt.sources.pytorch.entries.sample_gradients import SampleGradients
from gnopt.sources.pytorch.entries.uses import Use

_LONGEST_SIDE = 8192
"""A factor of this side takes 537 MB. A larger grid, such as a vocabulary's, keeps K's diagonal instead."""


class Grid(NamedTuple):
    """The numbers of a ``weight`` and of any ``bias``, which is one more input.

    The weight is stored units × features, or the other way round if it ``is_transposed``. If the grid
    ``is_plain``, it is used once on each sample, so that D has rank one.
    """

    weight: int
    bias: int | None
    units: int
    features: int
    is_transposed: bool
    is_plain: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.units, self.features + (self.bias is not None)

    @property
    def parameters(self) -> list[int]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def indices(self, layout: Layout) -> Indices:
        spans = list(layout.spans.values())
        pieces = [np.arange(spans[number].start, spans[number].stop) for number in self.parameters]
        return np.hstack(self.arranged(pieces))

    def arranged(self, pieces: Sequence[Any]) -> list[Any]:
        """Return the weight's and any bias's flat values as matrices with a row for each unit."""
        lead = pieces[0].shape[:-1]
        if self.is_transposed:
            weight = pieces[0].reshape(*lead, self.features, self.units).mT
        else:
            weight = pieces[0].reshape(*lead, self.units, self.features)
        return [weight, *(bias[..., None] for bias in pieces[1:])]


def grids_of(uses: list[list[Use] | None], shapes: Sequence[tuple[int, ...]], samples: int) -> list[Grid]:
    """Return a grid for each weight of a product or an embedding, from the uses on so many samples."""
    biases = {}
    for number, own in enumerate(uses):
        if own and len(shapes[number]) == 1 and all(_is_bias(use) for use in own):
            biases[frozenset(use.node for use in own)] = number

    grids = []
    for number, own in enumerate(uses):
        if not own or not any(isinstance(use.layer, Dense | Convolution | Embedding) for use in own):
            continue
        size = math.prod(shapes[number])
        first = own[0]
        grid = Grid(number, None, shapes[number][0], size // shapes[number][0], False, False)
        if _has_sides(first, size):
            units = first.view.shape[0]
            is_plain = len(own) == 1 and isinstance(first.layer, Dense) and first.layer.rows == samples
            grid = Grid(number, None, units, size // units, not first.view.is_contiguous(), is_plain)
            bias = biases.get(frozenset(use.node for use in own))
            if bias is not None and shapes[bias] == (units,):
                grid = grid._replace(bias=bias)
        if max(grid.shape) <= _LONGEST_SIDE:
            grids.append(grid)
    return grids


def _is_bias(use: Use) -> bool:
    return isinstance(use.layer, Entrywise) and use.layer.factor is None


def _has_sides(use: Use, size: int) -> bool:
    """Return whether the use is a plain product with all of a weight of this size."""
    layer = use.layer
    if isinstance(layer, Convolution):
        is_whole = use.view.numel() == size and use.view.is_contiguous()
        return is_whole and layer.groups == 1 and not layer.is_transposed
    return isinstance(layer, Dense) and use.view.numel() == size


class RowsOnGrids:
    """The rows of A on these grids, for some stacks of cotangents, each of which takes one backward pass."""

    def __init__(self, gradients: SampleGradients, stacks: Sequence[Any], grids: Sequence[Grid]) -> None:
        numbers = [number for grid in grids for number in grid.parameters]
        self._gradients = gradients
        self._cotangents = torch.cat(list(stacks))
        self._passes = [(len(stack), gradients.sensitivities(stack, numbers)) for stack in stacks]

    def add_unit_blocks(self, out: Any, grid: Grid) -> None:
        """Add Σ D[i]ᵀ·D[i] to ``out[i]`` for each unit i."""
        for rows in self.pieces(grid):
            if rows.right is not None and rows.has_rank_one:
                by_unit = rows.left.square().sum((1, 3)).sqrt().T[:, :, None] * rows.right[..., 0]
            else:
                by_unit = rows.whole().flatten(0, 1).transpose(0, 1)
            out.baddbmm_(by_unit.mT, by_unit)

    def pieces(self, grid: Grid) -> Iterator[GridRows]:
        """Yield the rows of successive runs of the samples."""
        gradients = self._gradients
        count = len(self._cotangents)
        if any(map(gradients.is_free, grid.parameters)):
            for pieces in gradients.alone(self._cotangents, grid.parameters):
                yield GridRows(torch.cat(grid.arranged(pieces), dim=-1)[None])
            return

        first = self.in_factors(grid, slice(1))
        entries = count * math.prod(grid.shape)
        if first is not None and first.right is not None:
            in_factors = first.left.numel() + first.right.numel()
            entries = in_factors if first.has_rank_one else max(entries, in_factors)
        for samples in gradients.runs(entries):
            yield self.in_factors(grid, samples) or self._whole(grid, samples)

    def in_factors(self, grid: Grid, samples: slice) -> GridRows | None:
        """Return D in factors, if this batch uses the grid only in plain products."""
        gradients = self._gradients
        uses = gradients.uses[grid.weight]
        _, any_G = self._passes[0]
        if all(gradients.is_idle(any_G, number) for number in grid.parameters):
            count, length = self._cotangents[:, samples].shape[:2]
            zeros = gradients.source.tensors[grid.weight].new_zeros
            return GridRows(zeros(length, count, grid.shape[0], 1), zeros(length, grid.shape[1], 1))
        if not uses or not all(use.node in any_G and _fits(grid, use) for use in uses):
            return None
        if grid.bias is not None:
            of_bias = gradients.uses[grid.bias] or []
            if {use.node for use in of_bias} != {use.node for use in uses}:
                return None

        lefts = []
        rights = []
        for use in uses:
            layer = use.layer
            assert isinstance(layer, Dense | Convolution)
            owners = gradients.owners(use)
            of_passes = [layer.sensitivities_by_use(G[use.node], owners, samples) for _, G in self._passes]
            lefts.append(_joined(of_passes, axis=1))
            rights.append(layer.inputs_by_use(any_G[use.node], owners, samples))
        right = _joined(rights, axis=2)
        if grid.bias is not None:
            right = torch.cat([right, torch.ones_like(right[:, :1])], dim=1)
        return GridRows(_joined(lefts, axis=3), right)

    def _whole(self, grid: Grid, samples: slice) -> GridRows:
        of_passes = []
        for count, G in self._passes:
            pieces = [self._gradients.whole(G, count, number, samples) for number in grid.parameters]
            of_passes.append(torch.cat(grid.arranged(pieces), dim=-1).transpose(0, 1))
        return GridRows(_joined(of_passes, axis=1))


def _fits(grid: Grid, use: Use) -> bool:
    is_oriented = use.view.shape[0] == grid.units and use.view.is_contiguous() != grid.is_transposed
    return _has_sides(use, grid.units * grid.features) and is_oriented


def _joined(tensors: list[Any], axis: int) -> Any:
    """Concatenate them, without copying a single one."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors, dim=axis)
