"""Which of a model's parameters belong to which layers, and how large its work on one sample is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import Indices
from gnopt.curvature.layer_grid import LayerGrid, Stretch

ENTRYWISE_COST = 60
"""An activation's entrywise steps in a product take as long as this many multiply-adds inside BLAS."""


@dataclass(frozen=True, eq=False)
class Structure:
    """What a source tells about its model, for samples of one shape.

    ``size`` is the number of parameters. Those in none of the ``layers`` are *free*: each of their columns
    of A costs a forward pass.

    ``activations`` is how many numbers a linearisation keeps for one sample, and ``widest`` is the size of
    the largest single activation. Estimates will do, since they only decide how the work is divided.

    ``last_layer`` is the number of a plain layer of whose units the outputs are an entrywise function, if
    there is one and the source has ``Linearization.sensitivities_before_last_layer``.
    """

    size: int
    sample_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    activations: int
    widest: int
    layers: Sequence[LayerGrid] = ()
    last_layer: int | None = None

    @property
    def outputs(self) -> int:
        """The number of one sample's outputs."""
        return math.prod(self.output_shape)

    @property
    def product_cost(self) -> int:
        """The multiply-adds of K·v for one sample: in each of two passes, one for every use of a weight."""
        in_layers = sum(2 * layer.uses * layer.size for layer in self.layers)
        return in_layers + ENTRYWISE_COST * self.activations

    @property
    def free_count(self) -> int:
        return self.size - sum(layer.size for layer in self.layers)

    @cached_property
    def free_parameters(self) -> Indices:
        gaps = [part for group, part in self._stretches if group == len(self.layers)]
        return np.concatenate([np.arange(0), *(gap.start + np.arange(gap.length) for gap in gaps)])

    @cached_property
    def groups(self) -> list[Indices]:
        """The parameters in grids, in each of which a column of A is a row's factor times a column's.

        Group k is layer k, and a last group has any free parameters. A plain layer keeps its own grid of
        units × inputs. In any other group, each parameter counts as a unit of its own, whose input is 1.
        """
        groups = [layer.grid if layer.is_plain else layer.grid.reshape(-1, 1) for layer in self.layers]
        if len(self.free_parameters):
            groups.append(self.free_parameters[:, None])
        return groups

    def is_plain(self, group: int) -> bool:
        return group < len(self.layers) and self.layers[group].is_plain

    def locate(self, indices: Indices) -> Indices:
        """Return the group, the unit and the input of each of these parameters, as three rows."""
        groups, rows, columns = self.places_in_grids(indices)
        is_plain, grid_widths = self._group_table[:, groups]
        units = np.where(is_plain, rows, rows * grid_widths + columns)
        return np.stack([groups, units, np.where(is_plain, columns, 0)])

    def places_in_grids(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the group of each parameter, and its row and its column in that layer's own grid."""
        table = self._stretch_table
        found = np.searchsorted(table[1], indices, side="right") - 1
        groups, starts, _, offsets, widths, first_columns, is_transposed = table[:, found]
        slow, fast = np.divmod(indices - starts + offsets, widths)
        rows: Any = np.where(is_transposed, fast, slow)
        columns = first_columns + np.where(is_transposed, slow, fast)
        return groups, rows, columns

    @cached_property
    def _stretches(self) -> list[tuple[int, Stretch]]:
        """All the parameters in order, each stretch with its group. What the layers leave out is free."""
        in_layers = [(number, part) for number, layer in enumerate(self.layers) for part in layer.stretches()]
        in_layers.sort(key=lambda pair: pair[1].start)
        past_the_end = (len(self.layers), Stretch(self.size, 0))

        stretches = []
        covered = 0
        free_count = 0
        for group, stretch in [*in_layers, past_the_end]:
            gap = stretch.start - covered
            stretches += [(len(self.layers), Stretch(covered, gap, free_count)), (group, stretch)]
            free_count += gap
            covered = stretch.start + stretch.length
        return [(group, stretch) for group, stretch in stretches if stretch.length]

    @cached_property
    def _stretch_table(self) -> Indices:
        """A row for the groups of the stretches, and one for each of their fields."""
        return np.array([(group, *stretch) for group, stretch in self._stretches]).T.copy()

    @cached_property
    def _group_table(self) -> Indices:
        """Whether each group is plain, and the width of its layer's grid."""
        of_layers = [(layer.is_plain, layer.shape[1]) for layer in self.layers]
        return np.array([*of_layers, (False, 1)]).T
