"""The bytes and lines of a user's file, which may be gzipped, within limits on how far it may expand."""

import gzip
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gnopt.checks import format_bytes
from gnopt.errors import BudgetError, FormatError, GnoptError
from gnopt.memory import memory_limit

MAGIC_BYTES = 9
"""Enough of a file's start to tell its format. Safetensors needs the most."""

PIECE_BYTES = 1 << 22
"""A decompressor is asked for this much at a time, because it copies all that it is asked for."""

USUAL_EXPANSION = 100
"""Measurements compress 2 to 20 times. Only data that is nearly all the same compresses more than this."""

MOST_EXPANDED_TEXT = 500_000_000
"""Bytes. One-hot tables do compress unusually well, and gzip inflates this many in about a second."""

LONGEST_LINE = 1 << 24
"""Characters: enough for a million columns."""

_BLOCK_CHARACTERS = 1 << 16
"""Text is decoded and searched a block at a time, which costs less than a line at a time."""

_MEMORY_PER_CHARACTER = 8
"""A cell such as "0," is two characters, and reading it takes two float64."""

_DAMAGE = (
    ValueError,
    EOFError,
    KeyError,
    TypeError,
    OverflowError,
    NotImplementedError,
    RecursionError,
    struct.error,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
)
"""What the libraries, and the readers themselves, raise on a damaged file."""


def starts_safetensors(start: bytes) -> bool:
    """Whether a file's first nine bytes are a header's length, below 2³², and its opening brace.

    The length can spell any other format's magic number, but no other format goes on in this way.
    """
    return start[4:9] == b"\0\0\0\0{"


@contextmanager
def opened(path: Path, member: str | None = None) -> Iterator[Any]:
    """The uncompressed bytes of a file, or of a zip archive's member. Damage becomes a ``FormatError``."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(open(path, "rb"))
            start = file.peek(MAGIC_BYTES)
            if start.startswith(b"\x1f\x8b") and not starts_safetensors(start):
                file = stack.enter_context(gzip.open(file))
            if member is not None:
                file = stack.enter_context(zipfile.ZipFile(file).open(member))
            yield file
    except GnoptError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{path} cannot be read: {error}") from error


def require_bounded_expansion(path: Path) -> None:
    """Refuse a gzipped file of unknown length that expands past the limit. It is inflated, but not kept."""
    limit = min(MOST_EXPANDED_TEXT, memory_limit().bytes // _MEMORY_PER_CHARACTER)
    with opened(path) as file:
        if not isinstance(file, gzip.GzipFile):
            return
        assert isinstance(file.fileobj, io.BufferedReader)
        while file.read(PIECE_BYTES):
            expanded = file.tell()
            if expanded > limit and expanded > USUAL_EXPANSION * file.fileobj.tell():
                raise BudgetError(
                    f"{path} expands past the limit of {format_bytes(limit)} for a file that is compressed "
                    f"more than {USUAL_EXPANSION} times; if it is sound, decompress it first"
                )


def text_blocks(file: Any, encoding: str) -> Iterator[str]:
    """The text of a binary file in blocks of whole lines. A line that is too long is never held whole."""
    with io.TextIOWrapper(file, encoding, newline="") as text:
        while start := text.read(_BLOCK_CHARACTERS):
            rest_of_line = text.readline(LONGEST_LINE)
            if len(rest_of_line) == LONGEST_LINE:
                raise ValueError(f"a line is longer than the limit of {LONGEST_LINE:,} characters")
            yield start + rest_of_line


def split_lines(block: str) -> list[str]:
    """The lines with their ends. ``str.splitlines`` would also break at characters that a cell may hold."""
    return io.StringIO(block, newline="").readlines()
