"""The runs that one rank keeps, and their terms of K's entries."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.curvature.kept.links import merge_feeds
from gnopt.curvature.kept.plan import Form, Plan, Room
from gnopt.curvature.kept.reading import Piece, Reading
from gnopt.curvature.kept.run import Part, Run
from gnopt.curvature.model import Model
from gnopt.curvature.panel import Panel
from gnopt.curvature.selection import SortedBlocks
from gnopt.curvature.source import OUTPUTS
from gnopt.kernels.gram import add_block
from gnopt.matrices.base import Request
from gnopt.threads import serial_blas, threaded_accumulate, threaded_map

_RUN_SAMPLES = 2048
"""With so many, the Python calls of an entry take less time than its arithmetic."""

_RUN_PARTS = 16
"""A run is held twice while it is joined, so it takes at most this part of the budget, or one panel."""

_MOST_SHARED = 256
"""The columns of a shared layer are formed one by one. For more, its reverse passes are quicker."""

_WORK_FACTOR = 4
"""The columns of one block on one panel may take this many times ``work_entries``."""


class KeptRuns:
    """As many of the panels as ``budget`` bytes reach, from the first on. They take ``nbytes``.

    The activations leave ``spare`` bytes. Before any more are taken, ``make_room`` is called with the total.
    """

    def __init__(
        self, model: Model, panels: Sequence[Panel], budget: int, spare: int, make_room: Callable[[int], None]
    ) -> None:
        self.nbytes = 0
        self._model = model
        self._panels = panels
        self._plans: dict[Hashable, Plan] = {}
        self._runs: dict[Plan, list[Run]] = {}
        self._members: dict[Plan, list[Panel]] = {}
        samples = sum(panel.samples for panel in panels)
        self._room = Room(budget / samples, spare / samples)

        waiting = list(panels)
        while waiting:
            first = Reading(waiting[0])
            if first.signature not in self._plans:
                self._plans[first.signature] = first.plan(self._room)
            plan = self._plans[first.signature]
            group = self._group(waiting, plan, budget)
            del waiting[: len(group)]

            expected = self.nbytes + int(plan.bytes_per_sample * sum(panel.samples for panel in group))
            if plan.forms and expected <= budget:
                make_room(expected)
                self._add_run(plan, first, group, budget)
        make_room(self.nbytes)

    def _group(self, waiting: list[Panel], plan: Plan, budget: int) -> list[Panel]:
        """Return the first panels, as many as make a run."""
        most_samples = min(_RUN_SAMPLES, budget / _RUN_PARTS / max(plan.bytes_per_sample, 1))
        group = waiting[:1]
        samples = group[0].samples
        for panel in waiting[1:]:
            samples += panel.samples
            has_its_shape = panel.model.structure.sample_shape == plan.structure.sample_shape
            if not has_its_shape or (plan.forms and samples > most_samples):
                break
            group.append(panel)
        return group

    def _add_run(self, plan: Plan, first: Reading, group: list[Panel], budget: int) -> None:
        def piece_of(panel: Panel) -> Piece | None:
            reading = first if panel is group[0] else Reading(panel)
            return reading.piece(plan) if reading.signature == first.signature else None

        if group[0].suits_threads:
            read = threaded_map(piece_of, group, self._model.xp)
        else:
            read = list(map(piece_of, group))

        pieces = []
        for panel, piece in zip(group, read, strict=True):
            if piece is None or self.nbytes + piece.nbytes > budget:
                continue
            if all(merge_feeds(plan.feeds[number], feeds) for number, feeds in piece.feeds.items()):
                pieces.append(piece)
                self.nbytes += piece.nbytes
                self._members.setdefault(plan, []).append(panel)
        if pieces:
            self._runs.setdefault(plan, []).append(Run(group[0].model, plan, pieces))

    def gram_entries(self, requests: Sequence[Request], asked: Indices) -> tuple[Array, list[Panel]]:
        """Return the kept panels' term, and the other panels. ``asked`` has each index once."""
        model = self._model
        entries = model.xp.zeros(sum(len(rows) * len(cols) for rows, cols in requests), model.dtype)
        longest = max(len(rows) + len(cols) for rows, cols in requests)
        served = set()
        for plan, runs in self._runs.items():
            most_samples = self._samples_at_once(plan, longest)
            if most_samples and _serves(plan, asked):
                parts = [part for run in runs for part in run.parts(most_samples)]
                entries += _entries(SortedBlocks(plan.structure, requests), parts, model.dtype, model.xp)
                served.update(self._members[plan])
        return entries, [panel for panel in self._panels if panel not in served]

    def _samples_at_once(self, plan: Plan, columns: int) -> int:
        """Return on how many samples so many columns may be formed, or 0 if even a panel is too large."""
        rows = self._members[plan][0].model.rows_per_sample
        entered = [
            plan.structure.layers[number].units for number in plan.following.values() if number != OUTPUTS
        ]
        per_sample = columns * rows + min(columns, rows) * max(entered, default=0)
        work_entries = self._model.work_entries
        if per_sample * max(panel.samples for panel in self._members[plan]) > _WORK_FACTOR * work_entries:
            return 0
        return max(work_entries // per_sample, 1)


def _serves(plan: Plan, asked: Indices) -> bool:
    groups, counts = np.unique(plan.structure.locate(asked)[0], return_counts=True)
    one_by_one = 0
    for group, count in zip(groups.tolist(), counts.tolist(), strict=True):
        if group not in plan.forms:
            return False
        if not plan.structure.is_plain(group) and plan.forms[group] is not Form.COLUMNS:
            one_by_one += count
    return one_by_one <= _MOST_SHARED


def _entries(blocks: SortedBlocks, parts: list[Part], dtype: Any, xp: Any) -> Array:
    def zeros() -> list[Array]:
        return [xp.zeros(shape, dtype) for shape in blocks.shapes]

    def add_part(sums: list[Array], part: Part) -> None:
        for block, (down, across) in zip(sums, blocks.sides, strict=True):
            left = list(map(part.columns, down.selections))
            right = left if down is across else list(map(part.columns, across.selections))
            add_block(block, left, right)

    # The products of a single part are so small that waking BLAS's threads would take longer.
    with serial_blas() if len(parts) == 1 else nullcontext():
        return blocks.as_requested(threaded_accumulate(add_part, parts, zeros, xp))
