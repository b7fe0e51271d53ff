"""Sparse matrices from Matrix Market files and from SciPy's .npz, whose headers are checked first."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from gnopt.checks import require_memory
from gnopt.cli.readers import stored_arrays
from gnopt.errors import FormatError
from gnopt.problems.factorization.fit import least_bytes
from gnopt.text.streams import opened, require_bounded_expansion, split_lines, text_blocks

_BANNER = "%matrixmarket"
_BANNER_BYTES = 4096
"""A banner below a title is still found, so that such a file is refused and not taken for plain ratings."""

_INTEGER = r"[+-]?+\d++"
_REAL = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"
_VALUES_OF_FIELD = {"pattern": 0, "complex": 2}

_ID_BYTES = 70
"""A row's or a column's number, as a Python string in a list."""


def is_matrix_market(path: Path, encoding: str) -> bool:
    with opened(path) as file:
        start = file.read(_BANNER_BYTES)
    return _BANNER in start.decode(encoding, "replace").lower()


def read_matrix_market(path: Path, encoding: str) -> Any:
    """The matrix in coordinate form. Every cell of a dense one is stored."""
    require_bounded_expansion(path)
    with opened(path) as file:
        header, header_lines = _header(text_blocks(file, encoding))
        rows, columns, entries, layout, field, _ = scipy.io.mminfo(io.BytesIO(header))
    if layout == "array":
        entries = rows * columns
    _require_room(path, (rows, columns), entries)

    # SciPy's reader stops without a word at the first character that is no part of a number, as in 4,5.
    # So it is only given lines that have been checked.
    checked = io.BytesIO()
    checked.write(header)
    with opened(path) as file:
        count = 0
        for lines in _entry_lines(text_blocks(file, encoding), header_lines, layout, field):
            count += len(lines)
            if count > entries:
                raise ValueError(f"it has more than the {entries:,} entries that its header gives")
            checked.write("".join(lines).replace("\r", "\n").encode())
        checked.write(b"\n")
        checked.seek(0)
        matrix = scipy.io.mmread(checked)
    if scipy.sparse.issparse(matrix):
        return matrix
    cells = np.indices(matrix.shape).reshape(2, -1)
    return scipy.sparse.coo_array((matrix.ravel(), tuple(cells)), matrix.shape)


def read_sparse_npz(path: Path) -> Any:
    """What ``scipy.sparse.save_npz`` wrote, in its own sparse format."""
    arrays = stored_arrays(path)
    if not {"format", "shape", "data"} <= arrays.keys() or arrays["shape"].shape != (2,):
        raise FormatError(f"{path} cannot be read: it is not a matrix from scipy.sparse.save_npz")
    require_memory(sum(array.nbytes for array in arrays.values()), f"reading {path}")
    with opened(path) as file:
        rows, columns = (int(side) for side in arrays["shape"].read())
        _require_room(path, (rows, columns), math.prod(arrays["data"].shape))
        matrix = scipy.sparse.load_npz(file)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    return matrix


def _require_room(path: Path, shape: tuple[int, int], entries: int) -> None:
    needed = least_bytes(shape, entries, width=1) + _ID_BYTES * sum(shape)
    require_memory(needed, f"the {shape[0]:,} x {shape[1]:,} matrix of {entries:,} entries in {path}")


def _header(blocks: Iterator[str]) -> tuple[bytes, int]:
    """The banner and the line of sizes, and the number of that line."""
    banner = None
    for number, line in enumerate(itertools.chain.from_iterable(map(split_lines, blocks)), 1):
        if banner is None and line.strip():
            if _BANNER not in line.lower():
                raise ValueError("its first line is not the banner %%MatrixMarket; remove what comes before")
            banner = " ".join(["%%MatrixMarket", *line.split()[1:]])
        elif not _is_comment(line):
            return f"{banner}\n{line.strip()}\n".encode(), number
    raise ValueError("it ends before the line that gives its sizes")


def _entry_lines(blocks: Iterator[str], header_lines: int, layout: str, field: str) -> Iterator[list[str]]:
    """The entries in each block. Any other line after the header must be blank or a comment."""
    value = _INTEGER if "integer" in field else _REAL
    fields = [value] * _VALUES_OF_FIELD.get(field, 1)
    if layout == "coordinate":
        fields = [_INTEGER, _INTEGER, *fields]
    entry = re.compile(r"[ \t]*+" + r"[ \t]++".join(fields) + r"\s*+", re.ASCII)

    lines_before = 0
    for block in blocks:
        lines = split_lines(block)
        skipped = max(header_lines - lines_before, 0)
        body = lines[skipped:]
        entries = list(filter(entry.fullmatch, body))
        if len(entries) < len(body):
            for number, line in enumerate(body, lines_before + skipped + 1):
                if not (entry.fullmatch(line) or _is_comment(line)):
                    raise ValueError(
                        f"line {number} is {line.strip()[:80]!r}, "
                        f"which is not an entry of a matrix in {layout} layout with {field} values"
                    )
        lines_before += len(lines)
        yield entries


def _is_comment(line: str) -> bool:
    """A blank line counts as one."""
    return not line.strip() or line.lstrip().startswith("%")
