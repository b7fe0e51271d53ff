"""Finding columns by their names, however those are spelt."""

import difflib
import unicodedata
from collections.abc import Sequence

from gnopt.errors import InputError

NAMES_SHOWN = 12
"""A message lists no more names than this, so that it stays one line."""


def folded(name: str) -> str:
    """A name without its letter case, its outer spaces, and the differences in how Unicode can spell it."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_columns(wanted: Sequence[str], names: Sequence[str], source: str) -> list[int]:
    """The place among ``names`` of each wanted column. Letter case matters only where it tells two apart."""
    exact_places: dict[str, list[int]] = {}
    folded_places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        exact_places.setdefault(name, []).append(place)
        folded_places.setdefault(folded(name), []).append(place)

    found: dict[int, str] = {}
    places = []
    for name in wanted:
        matches = exact_places.get(name) or folded_places.get(folded(name), [])
        if len(matches) > 1:
            raise InputError(f"{source} has {len(matches)} columns called {name!r}; rename one")
        if not matches:
            raise InputError(f"{source} has no column {name!r}; {_suggestion(name, names)}")
        if found.setdefault(matches[0], name) != name:
            raise InputError(f"{source} has only one column for both {found[matches[0]]!r} and {name!r}")
        places.append(matches[0])
    return places


def _suggestion(name: str, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"its columns are {list(names[:NAMES_SHOWN])}"
