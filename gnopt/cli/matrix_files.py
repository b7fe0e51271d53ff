"""Sparse matrices from Matrix Market files and from SciPy's .npz, whose headers are checked first.

With ranks, each gets a matrix of the whole shape, with only some of the cells.
"""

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

from gnopt.backend import Array, Indices
from gnopt.checks import require_memory
from gnopt.cli.readers import StoredArray, stored_arrays
from gnopt.errors import FormatError
from gnopt.kernels.sparse_sweep import require_unpadded
from gnopt.parallel import Communicator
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


def read_matrix_market(path: Path, encoding: str, comm: Communicator) -> Any:
    """The matrix in coordinate form. Every cell of a dense one is stored. Ranks take turns at its blocks."""
    require_bounded_expansion(path)
    with opened(path) as file:
        header, header_lines = _header(text_blocks(file, encoding))
        rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header))
        if symmetry != "general" and rows != columns:
            raise ValueError(f"it is {symmetry}, but not square")
    if layout == "array":
        entries = rows * columns
    _require_room(path, (rows, columns), entries, comm)
    if layout == "array":
        entries = int(_column_lengths(rows, columns, symmetry).sum())

    # SciPy's reader stops without a word at the first character that is no part of a number, as in 4,5.
    # So it is only given lines that have been checked.
    checked = []
    own_counts = []
    count = 0
    with comm.together(), opened(path) as file:
        for lines in _entry_lines(text_blocks(file, encoding), header_lines, layout, field, comm):
            own_counts.append(len(lines))
            count += len(lines)
            if count > entries:
                raise ValueError(f"it has more than the {entries:,} entries that its header gives")
            checked.append("".join(lines).replace("\r", "\n").encode())
    counts = comm.sum(np.array(own_counts))
    if counts.sum() != entries:
        raise FormatError(
            f"{path} cannot be read: it has {counts.sum():,} entries, but its header gives {entries:,}"
        )

    # This rank's lines make a file of their own. Those of a dense matrix are read as one column.
    own_header = f"%%MatrixMarket matrix coordinate {field} {symmetry}\n{rows} {columns} {count}\n"
    if layout == "array":
        own_header = f"%%MatrixMarket matrix array {field} general\n{count} 1\n"
    own_file = b"".join([own_header.encode(), *checked, b"\n"])
    del checked
    with comm.together(), opened(path):  # SciPy's complaints are about this file.
        matrix = _parsed(own_file) if count or layout != "array" else np.zeros(0)
    if layout != "array":
        return matrix
    others_before = np.cumsum(counts - own_counts)
    places = np.arange(count) + np.repeat(others_before, own_counts)
    return _dense_cells(matrix.ravel(), places, (rows, columns), symmetry, comm)


def _parsed(own_file: bytes) -> Any:
    """SciPy names a bad entry by its line, which is another in the user's file. So the entry is quoted."""
    try:
        return scipy.io.mmread(io.BytesIO(own_file))
    except (ValueError, OverflowError) as error:
        complaint = re.match(r"Line (\d+): (.*)", str(error))
        if complaint is None:
            raise
        lines_before = int(complaint[1]) - 1
        entry = next(itertools.islice(io.BytesIO(own_file), lines_before, None)).decode()
        raise ValueError(f"in the entry {entry.strip()[:80]!r}: {complaint[2]}") from None


def _column_lengths(rows: int, columns: int, symmetry: str) -> Indices:
    """How many entries a dense file has for each column: the lowest, if symmetry gives the others."""
    if symmetry == "general":
        return np.full(columns, rows)
    return rows - np.arange(columns) - (symmetry == "skew-symmetric")


def _dense_cells(
    values: Array, places: Indices, shape: tuple[int, int], symmetry: str, comm: Communicator
) -> Any:
    """The cells for the values at these places in a dense file, with their mirror images if it has any."""
    ends = np.cumsum(_column_lengths(*shape, symmetry))
    columns = np.searchsorted(ends, places, "right")
    rows = shape[0] - (ends[columns] - places)
    parts = [(values, rows, columns)]
    if symmetry != "general":
        sign = -1 if symmetry == "skew-symmetric" else 1
        is_below = rows > columns
        parts.append((sign * values[is_below], columns[is_below], rows[is_below]))
    if symmetry == "skew-symmetric":
        diagonal = np.arange(shape[0])[comm.share(shape[0])]
        parts.append((np.zeros(len(diagonal), values.dtype), diagonal, diagonal))
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return scipy.sparse.coo_array((values, (rows, columns)), shape)


def read_sparse_npz(path: Path, comm: Communicator) -> Any:
    """What ``scipy.sparse.save_npz`` wrote, in coordinate form. Each rank takes a run of its entries."""
    arrays = stored_arrays(path)
    if not {"format", "shape", "data"} <= arrays.keys() or arrays["shape"].shape != (2,):
        raise FormatError(f"{path} cannot be read: it is not a matrix from scipy.sparse.save_npz")
    require_memory(sum(array.nbytes for array in arrays.values()) / comm.size, f"reading {path}")
    with comm.together(), opened(path) as file:
        rows, columns = (int(side) for side in arrays["shape"].read())
        _require_room(path, (rows, columns), math.prod(arrays["data"].shape), comm)
        matrix = None
        if comm.size > 1:
            matrix = _own_entries(file, arrays, (rows, columns), comm)
        is_whole = matrix is None
        if matrix is None:
            matrix = scipy.sparse.load_npz(file)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        require_unpadded(matrix, str(path))
    cells = matrix.tocoo()
    if not is_whole:
        return cells
    own = comm.share(cells.nnz)
    return scipy.sparse.coo_array((cells.data[own], (cells.row[own], cells.col[own])), cells.shape)


def _own_entries(
    file: Any, arrays: dict[str, StoredArray], shape: tuple[int, int], comm: Communicator
) -> Any:
    """Read only this rank's run of the entries. Return None for a format that does not list them singly."""
    with np.load(file) as archive:
        layout = archive["format"].astype(str).item()
    file.seek(0)
    if layout == "coo" and "row" in arrays:
        own = comm.share(max(math.prod(arrays[name].shape) for name in ("data", "row", "col")))
        places = (arrays["row"].read(own), arrays["col"].read(own))
        return scipy.sparse.coo_array((arrays["data"].read(own), places), shape)
    if layout not in ("csr", "csc"):
        return None
    starts = arrays["indptr"].read()
    if not starts.size or starts[0] != 0 or np.any(np.diff(starts) < 0):
        raise ValueError("its index pointer does not rise from 0")
    own = comm.share(int(starts[-1]))
    own_starts = np.clip(starts, own.start, own.stop) - own.start
    compressed = (arrays["data"].read(own), arrays["indices"].read(own), own_starts)
    return getattr(scipy.sparse, f"{layout}_array")(compressed, shape)


def _require_room(path: Path, shape: tuple[int, int], entries: int, comm: Communicator) -> None:
    needed = least_bytes(shape, entries, width=1, ranks=comm.size) + _ID_BYTES * sum(shape)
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


def _entry_lines(
    blocks: Iterator[str], header_lines: int, layout: str, field: str, comm: Communicator
) -> Iterator[list[str]]:
    """The entries in each block, or none if it is another rank's. Other lines must be blank or comments."""
    value = _INTEGER if "integer" in field else _REAL
    fields = [value] * _VALUES_OF_FIELD.get(field, 1)
    if layout == "coordinate":
        fields = [_INTEGER, _INTEGER, *fields]
    entry = re.compile(r"[ \t]*+" + r"[ \t]++".join(fields) + r"\s*+", re.ASCII)

    lines_before = 0
    for turn, block in enumerate(blocks):
        lines = split_lines(block)
        skipped = max(header_lines - lines_before, 0)
        body = lines[skipped:] if turn % comm.size == comm.rank else []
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
