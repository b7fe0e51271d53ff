"""Arrays from users' files: .npy, .npz, safetensors and IDX, each of which may be compressed with gzip.

The format is recognised from the content, so a file's name does not matter. Nothing is ever unpickled, and a
header is held against the size of its file, and against the memory, before anything is allocated.
"""

import gzip
import io
import json
import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import format_bytes, require_memory
from gnopt.errors import InputError
from gnopt.text.streams import (
    MAGIC_BYTES,
    PIECE_BYTES,
    USUAL_EXPANSION,
    opened,
    require_bounded_expansion,
    starts_safetensors,
)

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"
_IDX_MAGIC = b"\0\0"
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "U8": "u1",
    "I8": "i1",
    "U16": "<u2",
    "I16": "<i2",
    "U32": "<u4",
    "I32": "<i4",
    "U64": "<u8",
    "I64": "<i8",
    "F16": "<f2",
    "BF16": "<u2",
    "F32": "<f4",
    "F64": "<f8",
}

_LONGEST_NPY_HEADER = 10_000
"""Bytes: NumPy's own limit, which it applies only after reading the header."""

_LONGEST_SAFETENSORS_HEADER = 100_000_000
"""Bytes: the format's own limit."""

_MOST_HEADER_VALUES = 2_000_000
"""A tensor takes about seven JSON values, and parsing takes up to a few hundred bytes for each."""

COPIES_IN_USE = 3
"""Weights, targets and right-hand sides are held as they were read, as converted, and as they are used."""


@dataclass(frozen=True)
class StoredArray:
    """An array that starts ``offset`` bytes into a file, or into an archive's ``member``.

    ``dtype`` is that of the stored entries. ``end`` is the length of the uncompressed file or member.
    """

    path: Path
    member: str | None
    offset: int
    end: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_column_major: bool = False
    is_bfloat16: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice = slice(None), verify: bool = True) -> Array:
        """Only these rows. With ``verify``, a compressed file is run to its end, where its checksum is."""
        row_count = self.shape[0] if self.shape else 1
        row_entries = math.prod(self.shape[1:])
        first, stop, _ = rows.indices(row_count)
        share_bytes = (stop - first) * row_entries * self.dtype.itemsize
        require_memory(share_bytes, f"reading {self.path}")

        # Some rows of a column-major array are a separate run of bytes in each column.
        run_count = 1
        entries_per_row_in_run = row_entries
        if self.is_column_major and 0 < stop - first < row_count:
            run_count = row_entries
            entries_per_row_in_run = 1
        row_bytes = entries_per_row_in_run * self.dtype.itemsize
        runs = np.empty((run_count, (stop - first) * row_bytes), np.uint8)
        with opened(self.path, self.member) as file:
            for index, run in enumerate(runs):
                _advance(file, self.offset + (index * row_count + first) * row_bytes)
                self._fill(run, file)
            if verify:
                _advance(file, self.end)
                if file.tell() != self.end or file.read(1):
                    raise ValueError(
                        f"its header gives the shape {self.shape}, which does not match its size"
                    )

        values = runs.reshape(-1).view(self.dtype)
        if self.is_bfloat16:
            # A bfloat16 is the upper half of the float32 of the same value.
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        if not self.shape:
            return values.reshape(())
        shape = (stop - first, *self.shape[1:])
        return values.reshape(shape, order="F" if self.is_column_major else "C")

    def _fill(self, run: Array, file: Any) -> None:
        for start in range(0, len(run), PIECE_BYTES):
            piece = run[start : start + PIECE_BYTES]
            if file.readinto(piece.data) < len(piece):
                raise ValueError(f"its header gives the shape {self.shape}, which its bytes do not fill")


def holds_arrays(path: Path) -> bool:
    """Whether the file is empty or begins like one of the binary formats, rather than like text."""
    with opened(path) as file:
        start = file.read(MAGIC_BYTES)
    return not start or starts_safetensors(start) or start.startswith((_NPY_MAGIC, _ZIP_MAGIC, _IDX_MAGIC))


def stored_array(path: Path, name: str | None, setting: str) -> StoredArray:
    """The array called ``name``, or the file's only one. ``setting`` is the key that gives the name."""
    arrays = stored_arrays(path)
    if name is None and len(arrays) == 1:
        return next(iter(arrays.values()))
    if name not in arrays:
        raise InputError(f"{path} holds the arrays {sorted(arrays)}; set {setting} to one of those names")
    return arrays[name]


def read_array(path: Path, name: str | None, setting: str) -> Array:
    """All of ``stored_array``."""
    array = stored_array(path, name, setting)
    require_memory(COPIES_IN_USE * array.nbytes, f"reading {path}")
    return array.read()


def read_arrays(path: Path) -> dict[str, Array]:
    """All the arrays in a file of weights, by name."""
    arrays = stored_arrays(path)
    require_memory(COPIES_IN_USE * sum(array.nbytes for array in arrays.values()), f"reading {path}")
    return {name: array.read() for name, array in arrays.items()}


def read_metadata(path: Path) -> dict[str, str]:
    """The metadata of a safetensors file. The other formats have none."""
    with opened(path) as file:
        if not starts_safetensors(file.read(MAGIC_BYTES)):
            return {}
        file.seek(0)
        return dict(_safetensors_header(file).get("__metadata__") or {})


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The unread arrays in a file, by name. A format that holds one array gives it the name ``""``."""
    with opened(path) as file:
        start = file.read(MAGIC_BYTES)
        file.seek(0)
        if not start:
            raise ValueError("it is empty")
        if starts_safetensors(start):
            arrays = _safetensors(path, file)
        elif start.startswith(_NPY_MAGIC):
            arrays = {"": _npy(path, None, file)}
        elif start.startswith(_ZIP_MAGIC):
            arrays = _npz(path, file)
        elif start.startswith(_IDX_MAGIC) and len(start) > 3 and start[2] in _IDX_TYPES:
            arrays = {"": _idx(path, file)}
        else:
            raise ValueError("it is not an .npy, .npz, safetensors or IDX file")
        for array in arrays.values():
            _require_credible(array, isinstance(file, gzip.GzipFile) or array.member is not None)
    return arrays


def _require_credible(array: StoredArray, is_compressed: bool) -> None:
    """Refuse a header that claims more than its file can hold."""
    if not all(isinstance(side, int) and side >= 0 for side in array.shape):
        raise ValueError(f"its header gives the shape {array.shape}, which no array has")
    file_bytes = array.path.stat().st_size
    if not is_compressed and array.end > file_bytes:
        raise ValueError(
            f"its header gives the shape {array.shape}, which needs {format_bytes(array.end)}, "
            f"but the limit is the file's size, {format_bytes(file_bytes)}"
        )
    # Even a few rows of such a file cost the time to inflate all of it.
    if array.end > USUAL_EXPANSION * file_bytes:
        require_memory(array.end, f"{array.path} expands more than {USUAL_EXPANSION} times, and so")


def _advance(file: Any, place: int) -> None:
    """Go on to this place. An archive's member is read up to it, so that its checksum holds."""
    if not isinstance(file, zipfile.ZipExtFile):
        file.seek(place)
        return
    while file.read(min(PIECE_BYTES, place - file.tell())):
        pass


def _idx(path: Path, file: Any) -> StoredArray:
    type_code, axis_count = struct.unpack(">2xBB", file.read(4))
    shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
    dtype = np.dtype(_IDX_TYPES[type_code])
    offset = file.tell()
    return StoredArray(path, None, offset, offset + math.prod(shape) * dtype.itemsize, dtype, shape)


def _npy(path: Path, member: str | None, file: Any) -> StoredArray:
    version = np.lib.format.read_magic(file)
    magic_bytes = file.tell()
    length_bytes = 2 if version == (1, 0) else 4
    length = file.read(length_bytes)
    header_bytes = int.from_bytes(length, "little")
    if header_bytes > _LONGEST_NPY_HEADER:
        raise ValueError(f"its header is longer than the limit of {_LONGEST_NPY_HEADER:,} bytes")

    header = io.BytesIO(length + file.read(header_bytes))
    if version == (1, 0):
        shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, is_column_major, dtype = np.lib.format.read_array_header_2_0(header)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled")
    offset = magic_bytes + length_bytes + header_bytes
    end = offset + math.prod(shape) * dtype.itemsize
    return StoredArray(path, member, offset, end, dtype, shape, is_column_major)


def _npz(path: Path, file: Any) -> dict[str, StoredArray]:
    # A zip archive's directory is at its end, so all of a gzipped one is inflated to find it.
    require_bounded_expansion(path)
    archive = zipfile.ZipFile(file)
    arrays = {}
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            raise ValueError(
                "it is a zip archive, but not an .npz; export PyTorch's files as safetensors, "
                "and a workbook as CSV"
            )
        # Python inflates the other methods without a bound on the result.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("NumPy did not compress it; the limit is zip's methods 'stored' and 'deflated'")
        with archive.open(member) as content:
            arrays[member.filename.removesuffix(".npy")] = _npy(path, member.filename, content)
    return arrays


def _safetensors_header(file: Any) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_SAFETENSORS_HEADER:
        raise ValueError(
            f"its header is longer than the limit of {format_bytes(_LONGEST_SAFETENSORS_HEADER)}"
        )
    text = file.read(length)
    if text.count(b",") > _MOST_HEADER_VALUES:
        raise ValueError(f"its header has more values than the limit of {_MOST_HEADER_VALUES:,}")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its header is nested past the format's limit of 3 levels") from None


def _safetensors(path: Path, file: Any) -> dict[str, StoredArray]:
    header = _safetensors_header(file)
    header.pop("__metadata__", None)
    offset = file.tell()
    data_bytes = max((entry["data_offsets"][-1] for entry in header.values()), default=0)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name} has the dtype {entry['dtype']}; save the arrays as float32")
        first, stop = entry["data_offsets"]
        array = StoredArray(
            path,
            None,
            offset + first,
            offset + data_bytes,
            np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]),
            tuple(int(side) for side in entry["shape"]),
            is_bfloat16=entry["dtype"] == "BF16",
        )
        if first < 0 or stop - first != array.nbytes:
            raise ValueError(
                f"its header gives {name} the shape {array.shape}, which does not match its size, "
                f"{format_bytes(stop - first)}"
            )
        arrays[name] = array
    return arrays
