"""One side of a requested block of K, sorted so that parameters with a common factor are adjacent."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.curvature.structure import Structure
from gnopt.matrices.base import Request


@dataclass(frozen=True, eq=False)
class Selection:
    """The requested parameters of one group, sorted by unit. They fill ``span`` of the sorted side.

    Those of ``units[k]`` run from ``starts[k]`` to ``starts[k + 1]``. ``inputs`` has the input of each.
    """

    group: int
    span: slice
    units: Indices
    starts: Indices
    inputs: Indices

    def unit_of_each(self) -> Indices:
        return np.repeat(self.units, np.diff(self.starts))


@dataclass(frozen=True, eq=False)
class SortedSide:
    """A selection for each group that is asked for. The k-th index asked for is ``positions[k]`` in them."""

    selections: list[Selection]
    positions: Indices


def sort_side(structure: Structure, indices: Indices) -> SortedSide:
    """Sort some parameters' flat indices by group, and within a group by unit."""
    groups, units, inputs = structure.locate(indices)
    order = np.lexsort((units, groups))
    distinct_groups, group_starts = np.unique(groups[order], return_index=True)
    spans = itertools.starmap(slice, itertools.pairwise([*group_starts, len(order)]))

    selections = []
    for group, span in zip(distinct_groups, spans, strict=True):
        members = order[span]
        distinct_units, unit_starts = np.unique(units[members], return_index=True)
        starts = np.append(unit_starts, len(members))
        selections.append(Selection(int(group), span, distinct_units, starts, inputs[members]))
    return SortedSide(selections, np.argsort(order))


class SortedBlocks:
    """The ``shapes`` of some requested blocks, and for each its two sorted ``sides``: down and across."""

    def __init__(self, structure: Structure, requests: Sequence[Request]) -> None:
        self.shapes = [(len(rows), len(cols)) for rows, cols in requests]
        self.sides = []
        for rows, cols in requests:
            down = sort_side(structure, rows)
            across = down if rows is cols else sort_side(structure, cols)
            self.sides.append((down, across))

    def groups(self) -> set[int]:
        return {selection.group for pair in self.sides for side in pair for selection in side.selections}

    def as_requested(self, sorted_blocks: list[Array]) -> Array:
        """Return the entries, block after block and row after row. A symmetric one has its upper triangle."""
        xp = namespace(*sorted_blocks)
        entries = []
        for block, (down, across) in zip(sorted_blocks, self.sides, strict=True):
            if down is across:
                block = xp.where(xp.tri(len(block), dtype=bool), block.T, block)
            entries.append(block[down.positions].take(xp.asarray(across.positions), axis=1).ravel())
        return xp.concatenate(entries)
