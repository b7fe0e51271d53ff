"""The checks that take a whole table: for totals, for points that group thousands, and of its row names."""

from collections.abc import Sequence

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.text.numbers import PointEvidence, is_continental
from gnopt.text.rows import Row
from gnopt.text.table import Table
from gnopt.text.totals import Summary, SummaryFinder


def check_table(table: Table, columns: Sequence[int], count: int | None) -> None:
    """Survey these columns, in the first ``count`` rows or in all."""
    survey = Survey(table, columns)
    for chunk in table.chunks(stop=count):
        survey.add(chunk)
    survey.finish()


class Survey:
    """Is given each chunk of a table in turn. ``columns`` are those that are used, of numbers or labels."""

    def __init__(self, table: Table, columns: Sequence[int]) -> None:
        self._table = table
        sample = [row for row in table.sample if len(row.cells) >= len(table.names)]
        has_numbers = np.isfinite(table.values(sample, columns)).any(axis=0)
        self._has_numbers = has_numbers
        self._numeric = [columns[place] for place in np.flatnonzero(has_numbers).tolist()]
        text_columns = sorted(set(range(len(table.names))) - set(self._numeric))
        self._finder = SummaryFinder(len(self._numeric), text_columns, sample)
        self._row_name_hashes: list[Array] = []

        # The columns whose points are in doubt. None is, if the settings say what a point means.
        self._open: dict[int, PointEvidence] = {}
        if not table.dialect.states_marks:
            self._open = {column: PointEvidence() for column in self._numeric}
        self._has_decimal_points = False

    def add(self, chunk: list[Row], values: Array | None = None) -> None:
        """``values`` are the chunk's in all the columns, if the caller has them anyway."""
        table = self._table
        if table.dialect.totals == "refuse":
            numbers = table.values(chunk, self._numeric) if values is None else values[:, self._has_numbers]
            with np.errstate(all="ignore"):
                self._refuse_summary(self._finder.add(chunk, numbers))
        if table.guessed_row_names:
            self._row_name_hashes.append(np.array([hash(row.cells[0]) for row in chunk]))
        for column, evidence in list(self._open.items()):
            evidence.add({row.cells[column] for row in chunk})
            if not evidence.is_open:
                self._has_decimal_points |= evidence.has_decimal_point
                del self._open[column]

    def finish(self) -> None:
        if self._row_name_hashes:
            hashes = np.sort(np.concatenate(self._row_name_hashes))
            if not np.diff(hashes).all():
                raise self._table.short_header("the first cells repeat, which row names never do")
        self._refuse_doubtful_points()
        with np.errstate(all="ignore"):
            self._refuse_summary(self._finder.finish())

    def _refuse_summary(self, summary: Summary | None) -> None:
        if summary is None:
            return
        table = self._table
        hint = table.footer_hint(summary.row) or "; remove such rows"
        raise InputError(
            f"{table.place(summary.row)} {summary.reason}, so it seems to be a total and not data{hint}; "
            f'if it is data, set {table.section}.totals = "keep"'
        )

    def _refuse_doubtful_points(self) -> None:
        table = self._table
        suspects = {column: evidence for column, evidence in self._open.items() if evidence.has_grouped}
        if not suspects:
            return
        has_continental_numbers = any(is_continental(cell) for row in table.sample for cell in row.cells)
        file_is_continental = table.file.separator == ";" or has_continental_numbers
        for column, evidence in suspects.items():
            if evidence.is_doubtful(self._has_decimal_points, file_is_continental):
                row = next(row for row in table.rows() if PointEvidence.looks_grouped(row.cells[column]))
                raise table.refusal(
                    row,
                    column,
                    f"is {row.cells[column].strip()!r}, which is ambiguous; if its point groups thousands, "
                    f'set {table.section}.thousands = ".", and otherwise {table.section}.decimal = "."',
                )
