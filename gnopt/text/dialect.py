"""The settings that say how a text file is written, with the checks of their values."""

import io
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _spelled_plainly(word: Any) -> Any:
    if not isinstance(word, str):
        return word
    return word.strip().lower().replace("-", "_")


def _known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError(f"unknown text encoding {name!r}") from None
    if name.lower() in ("utf-8", "utf8"):
        return "utf-8-sig"  # The same, with or without a byte-order mark.
    return name


def _known_separator(separator: str) -> str:
    if (len(separator) != 1 and separator != "::") or separator in '"\r\n':
        raise ValueError(f'{separator!r} is neither one character, such as ";" or "\\t", nor "::"')
    return separator


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"it is {str(value).lower()}, but should be a number")
    return value


Word = BeforeValidator(_spelled_plainly)
Number = BeforeValidator(_not_boolean)
Whole = Annotated[int, Field(ge=0), Number]
RefuseOrKeep = Annotated[Literal["refuse", "keep"], Word]


class Section(BaseModel):
    """Some settings. The fields are the keys of an experiment file, which docs/command-line.md describes."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Dialect(Section):
    """How a text file is written. What is None is found from the file."""

    separator: Annotated[str, AfterValidator(_known_separator)] | None = None
    decimal: Literal[".", ","] = "."
    thousands: Literal[".", ",", " ", "'"] | None = None
    header: bool | None = None
    row_names: bool | None = None
    skip_rows: Whole = 0
    skip_last_rows: Whole = 0
    totals: RefuseOrKeep = "refuse"
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8-sig"

    @property
    def states_marks(self) -> bool:
        """Whether the settings say what a point in a number means."""
        return bool(self.model_fields_set & {"decimal", "thousands"})

    @property
    def decimal_mark(self) -> str:
        """Where points group thousands, the decimal mark is a comma."""
        if self.thousands == ".":
            return ","
        return self.decimal

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        if "decimal" in self.model_fields_set and self.decimal == self.thousands:
            raise ValueError(f"decimal and thousands are both {self.decimal!r}")
        return self
