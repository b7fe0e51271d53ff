"""The ids of users and items in a table of ratings: their numbers, and the spellings that are refused."""

import itertools
import re
import unicodedata
from decimal import Decimal

import numpy as np

from gnopt.backend import Array
from gnopt.cli.rating_table import RatingTable
from gnopt.parallel import Communicator
from gnopt.text.names import folded
from gnopt.text.rows import Row

_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
"""How a spreadsheet saves a number of twelve digits or more, by which distinct ids become one."""

_ROUND_ID = re.compile(r"\d(\.\d+)?e\+\d\d", re.ASCII)
"""How R writes a round number such as 100000, if its column is not of integers."""

_INVISIBLE = re.compile(r"[\x00\u00ad\u200b\u2060\ufeff]")
"""A NUL, a soft hyphen, spaces without width, and the byte-order mark that joining two files leaves."""

_UNKNOWN = -1

_Newcomer = tuple[str, str, int]
"""An id, the spelling under which it must be the only one, and its first line."""


class Ids:
    """Numbers the ids in one column, in the order in which they first appear. All ranks know them all."""

    def __init__(self, table: RatingTable, column: int, comm: Communicator) -> None:
        self._table = table
        self._column = column
        self._comm = comm
        self._spellings: dict[str, str] = {}
        self.numbers: dict[str, int] = {}

    def numbered(self, chunk: list[Row]) -> Array:
        """The number of each row's id. Collective: the ranks' chunks must follow one another in the file."""
        column = self._column
        cells = [row.cells[column] for row in chunk]
        numbers = np.fromiter(map(self.numbers.get, cells, itertools.repeat(_UNKNOWN)), np.int64, len(cells))
        unfamiliar = np.flatnonzero(numbers == _UNKNOWN).tolist()
        texts = [unicodedata.normalize("NFC", cells[place].strip()) for place in unfamiliar]

        newcomers = {}
        with self._comm.together():
            for place, text in zip(unfamiliar, texts, strict=True):
                if text not in self.numbers and text not in newcomers:
                    newcomers[text] = self._checked(text, chunk[place])
        for theirs in self._comm.gather(list(newcomers.values())):
            for newcomer in theirs:
                self._admit(*newcomer)
        numbers[unfamiliar] = [self.numbers[text] for text in texts]
        return numbers

    def _checked(self, text: str, row: Row) -> _Newcomer:
        cause = self._fault(text)
        if cause is not None:
            raise self._table.refusal(row, self._column, cause)
        if self._table.dialect.similar_ids == "keep":
            return text, text, row.line
        return text, _plain_spelling(text), row.line

    def _admit(self, text: str, spelling: str, line: int) -> None:
        earlier = self._spellings.setdefault(spelling, text)
        if earlier != text:
            cause = (
                f"is {text!r}, but {earlier!r} came before; spell them alike, "
                'or if they do differ, set factorization.similar_ids = "keep"'
            )
            raise self._table.refusal(Row(line, line, []), self._column, cause)
        self.numbers.setdefault(text, len(self.numbers))

    def _fault(self, text: str) -> str | None:
        """Why a new id is refused, as a clause, or None if it is sound."""
        if not text:
            return "id is empty"
        if text in self._table.dialect.missing_ids:
            return (
                f"is {text!r}, which marks a missing id; if it is an id, set factorization.missing_ids = []"
            )
        if _ROUNDED_ID.fullmatch(text):
            return f"is {text!r}, which a spreadsheet has rounded; export the ids as text"
        return None


def _plain_spelling(text: str) -> str:
    """An id without what typing or a data frame may change: case, spaces, a last period, ".0", 1e+05."""
    plain = " ".join(folded(_INVISIBLE.sub("", text)).split()).removesuffix(".")
    if _ROUND_ID.fullmatch(plain):
        return f"{Decimal(plain):f}"
    if plain.removesuffix(".0").isdigit():
        return plain.removesuffix(".0")
    return plain
