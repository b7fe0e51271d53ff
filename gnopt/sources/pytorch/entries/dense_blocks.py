"""Blocks of K among dense layers that each sample uses once, without forming their columns of A.

Such a column is a unit's sensitivities times an input, so ``kernels.gram`` sums over the rows of L once for
each pair of units, and not for each entry. ``curvature.factors`` has the formulas.
"""

from collections.abc import Iterable

import numpy as np

from gnopt.backend import Array, batches
from gnopt.curvature.selection import Selection, SortedBlocks
from gnopt.kernels.gram import Columns, add_block
from gnopt.sources.pytorch.entries.reader import ModuleLayers
from gnopt.threads import threaded_accumulate

_RUN_SAMPLES = 512
"""A thread takes so many samples at a time, whose inputs for a tile then stay cached."""


def dense_layers_entries(
    reader: ModuleLayers, blocks: SortedBlocks, all_cotangents: Iterable[Array]
) -> Array:
    """Return the blocks' entries, on the host. The cotangents are the rows of L, a few at a time."""
    groups = sorted(blocks.groups())
    inputs = {group: reader.input_table(group, is_entrywise=False).values for group in groups}
    sample_count = len(inputs[groups[0]])
    dtype = inputs[groups[0]].dtype
    sensitivities: dict[int, Array] = {}

    def columns(selection: Selection, samples: slice) -> Columns:
        G = sensitivities[selection.group][:, samples, 0].transpose(2, 0, 1)[selection.units]
        features = inputs[selection.group][samples].T
        chosen = np.ones((len(selection.inputs), features.shape[1]), dtype)
        is_weight = selection.inputs < len(features)  # A bias has the input 1.
        chosen[is_weight] = features[selection.inputs[is_weight]]
        return Columns(np.ascontiguousarray(G), chosen, selection.starts)

    def add_run(sums: list[Array], samples: slice) -> None:
        for block, (down, across) in zip(sums, blocks.sides, strict=True):
            left = [columns(selection, samples) for selection in down.selections]
            right = left
            if down is not across:
                right = [columns(selection, samples) for selection in across.selections]
            add_block(block, left, right)

    def zeros() -> list[Array]:
        return [np.zeros(shape, dtype) for shape in blocks.shapes]

    totals = zeros()
    for cotangents in all_cotangents:
        sensitivities.update(zip(groups, reader.sensitivities(cotangents, groups), strict=True))
        terms = threaded_accumulate(add_run, batches(sample_count, _RUN_SAMPLES), zeros, np)
        for total, term in zip(totals, terms, strict=True):
            total += term
    return blocks.as_requested(totals)
