"""An uncompressed ``.npz`` file with a JSON header, whose arrays are divided between ranks.

The file has each array whole, so it shows no trace of the ranks that wrote it. An array goes to rank 0 and
on to the disk a chunk at a time. To load it, each rank reads it through, and keeps its own part. So no rank
holds more than its part and a chunk, and every rank tests every checksum.
"""

import errno
import itertools
import json
import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy

from gnopt.backend import Array, Indices, batches, to_host
from gnopt.errors import DamagedError, FormatError, InputError
from gnopt.parallel import Communicator
from gnopt.sharing import require_same_files, require_shared_folder
from gnopt.storage import is_present, parse_document, replacing

FORMAT = "gnopt-approximation"
VERSION = 1

_HEADER = f"{FORMAT}.json"
_HEADER_NAME_OFFSET = 30
"""A zip file has the name of its first member at this byte, so even a truncated one can be recognised."""

_CHUNK_NUMBERS = 1 << 19
"""4 MB: little beside an approximation that is worth saving, and enough to hide the cost of a message."""

_FLOATS = np.dtype("<f8")
_INTEGERS = np.dtype("<i8")

Shape: TypeAlias = tuple[int, ...]


class Divided(NamedTuple):
    """An array as consecutive ``chunks``, in which each rank has zeros for what belongs to the others."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Iterator[Array]


Arrays: TypeAlias = dict[str, Divided | Array | float]
"""What is to be saved, by name. Of whatever is not ``Divided``, rank 0's is taken."""


def by_rows(own: Array, own_rows: Indices, count: int) -> Divided:
    """Return the array of ``count`` rows of which this rank has the increasing ``own_rows``."""
    shape = (count, *own.shape[1:])
    dtype = _FLOATS if own.dtype.kind == "f" else _INTEGERS

    def chunks() -> Iterator[Array]:
        for run in _runs_of_rows(shape):
            chunk = np.zeros((run.stop - run.start, *shape[1:]), dtype)
            local = slice(*np.searchsorted(own_rows, [run.start, run.stop]))
            chunk[own_rows[local] - run.start] = to_host(own[local])
            yield chunk

    return Divided(shape, dtype, chunks())


def by_blocks(own: dict[int, Array], shapes: Sequence[Shape]) -> Divided:
    """Return blocks of these shapes, flattened and end to end. This rank has those numbered in ``own``."""

    def chunks() -> Iterator[Array]:
        pieces = []
        waiting_numbers = 0
        for number, shape in enumerate(shapes):
            block = own.get(number, np.broadcast_to(0.0, shape))
            for run in _runs_of_rows(shape):
                pieces.append(to_host(block[run]).ravel())
                waiting_numbers += pieces[-1].size
                if waiting_numbers >= _CHUNK_NUMBERS:
                    yield np.concatenate(pieces, dtype=_FLOATS)
                    pieces = []
                    waiting_numbers = 0
        if pieces:
            yield np.concatenate(pieces, dtype=_FLOATS)

    return Divided((sum(map(math.prod, shapes)),), _FLOATS, chunks())


def _runs_of_rows(shape: Shape) -> list[slice]:
    row_numbers = max(1, math.prod(shape[1:]))
    return batches(shape[0], _CHUNK_NUMBERS // row_numbers)


def is_archive(path: Path) -> bool:
    """Return whether this is a file that begins as an archive does, of any version, whole or not."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        file.seek(_HEADER_NAME_OFFSET)
        return file.read(len(_HEADER)) == _HEADER.encode()


# Writing


def write_archive(path: Path, header: dict[str, Any], arrays: Arrays, comm: Communicator) -> None:
    """Make the file appear whole, in place of nothing, an empty file or another archive. Collective."""
    comm.on_first(lambda: _require_replaceable(path))
    require_shared_folder(path.parent, comm)
    summed = {}
    for name, array in arrays.items():
        if not isinstance(array, Divided):
            array = _held_by_first_rank(array, comm)
        summed[name] = array._replace(chunks=(comm.sum(chunk, copy=False) for chunk in array.chunks))

    with comm.together():
        try:
            if comm.rank == 0:
                _write(path, header, summed)
        finally:
            # The other ranks only take part in the sums. So does rank 0 after a failure, or they would hang.
            for _ in itertools.chain(*(array.chunks for array in summed.values())):
                pass


def _require_replaceable(path: Path) -> None:
    if not is_present(path) or is_archive(path):
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file, such as {path / 'approximation.npz'}")
    if not path.is_file() or path.stat().st_size > 0:
        raise InputError(
            f"{path} exists, and is not a saved approximation; remove it, or choose another name"
        )


def _held_by_first_rank(value: Any, comm: Communicator) -> Divided:
    if np.ndim(value) == 0:
        value = np.array([value])
    own_count = len(value) if comm.rank == 0 else 0
    return by_rows(value[:own_count], np.arange(own_count), len(value))


def _write(path: Path, header: dict[str, Any], arrays: dict[str, Divided]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_HEADER, "w") as member:
            member.write(json.dumps({"format": FORMAT, "version": VERSION, **header}, indent=1).encode())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                shape = tuple(map(int, array.shape))
                npy.write_array_header_1_0(
                    member, {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                )
                for chunk in array.chunks:
                    member.write(chunk.reshape(-1).data)


# Reading


@contextmanager
def opened_archive(path: Path, comm: Communicator) -> Iterator["Archive"]:
    """Yield the archive, if the file is one, and of this version. Collective."""
    require_same_files([path], comm, "saved approximations")
    with comm.together():
        if path.is_dir():
            raise FormatError(f"{path} is a folder, but a saved approximation is one file")
        nbytes = path.stat().st_size
        if not is_archive(path):
            raise FormatError(f"{path} is not a {FORMAT} file, such as P.save writes")
        with reported_as_damage(path):
            members = zipfile.ZipFile(path)
    with members:
        yield Archive(path, nbytes, members, comm)


@contextmanager
def reported_as_damage(path: Path) -> Iterator[None]:
    """Turn whatever a parser makes of wrong bytes into an error that names the file."""
    try:
        yield
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        # A wrong offset is an invalid argument to ``seek``. Any other failure of the system is its own.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedError(f"{path} is truncated or damaged: {error}") from error


class Archive:
    """An open file of ``nbytes`` bytes. Each method is collective, and gives arrays on the host.

    An array must have the ``shape`` that is asked for, in which None stands for any length.
    """

    def __init__(self, path: Path, nbytes: int, members: zipfile.ZipFile, comm: Communicator) -> None:
        self.path = path
        self.nbytes = nbytes
        self._members = members
        self._comm = comm
        with comm.validating() as same, reported_as_damage(path):
            with self._opened(_HEADER) as member:
                self.header = parse_document(member.read(), str(path), FORMAT, VERSION)
            same["saved approximations"] = [info.CRC for info in members.infolist()]

    def number(self, name: str) -> float:
        return float(self.array(name, (1,))[0])

    def count(self, name: str) -> int:
        """Return how many there are of something that takes at least a byte of the file."""
        return int(self.indices(name, (1,), self.nbytes)[0])

    def array(self, name: str, shape: Sequence[int | None]) -> Array:
        with self._reading(name, _FLOATS, shape) as (member, found):
            return _read_block(member, found, _FLOATS)

    def indices(self, name: str, shape: Sequence[int | None], bound: int) -> Indices:
        """Return an array of integers from 0 up to, but not including, ``bound``."""
        with self._reading(name, _INTEGERS, shape) as (member, found):
            indices = _read_block(member, found, _INTEGERS)
            if indices.size and not 0 <= indices.min() <= indices.max() < bound:
                raise ValueError(f"{name} has an index outside range({bound})")
            return indices

    def rows(self, name: str, shape: Shape, own_rows: Indices) -> Array:
        """Return the increasing ``own_rows`` of an array."""
        with self._reading(name, _FLOATS, shape) as (member, _):
            own = np.empty((len(own_rows), *shape[1:]))
            for run in _runs_of_rows(shape):
                chunk = _read_block(member, (run.stop - run.start, *shape[1:]), _FLOATS)
                local = slice(*np.searchsorted(own_rows, [run.start, run.stop]))
                own[local] = chunk[own_rows[local] - run.start]
            return own

    def blocks(self, name: str, shapes: Sequence[Shape], own_numbers: Collection[int]) -> dict[int, Array]:
        """Return some of the blocks that ``by_blocks`` laid end to end, by their numbers."""
        own = {}
        with self._reading(name, _FLOATS, (sum(map(math.prod, shapes)),)) as (member, _):
            for number, shape in enumerate(shapes):
                if number in own_numbers:
                    own[number] = _read_block(member, shape, _FLOATS)
                else:  # A seek would skip the checksum.
                    for run in batches(math.prod(shape), _CHUNK_NUMBERS):
                        member.read((run.stop - run.start) * _FLOATS.itemsize)
        return own

    @contextmanager
    def _reading(
        self, name: str, dtype: np.dtype[Any], shape: Sequence[int | None]
    ) -> Iterator[tuple[IO[bytes], Shape]]:
        """Yield the array's bytes and its shape. Reading the last byte tests the checksum."""
        member_name = f"{name}.npy"
        with self._comm.together(), reported_as_damage(self.path), self._opened(member_name) as member:
            npy.read_magic(member)
            found, is_column_major, found_dtype = npy.read_array_header_1_0(member)
            has_shape = len(found) == len(shape) and all(
                wanted in (None, length) for wanted, length in zip(shape, found, strict=True)
            )
            bytes_left = self._members.getinfo(member_name).file_size - member.tell()
            fills_member = math.prod(found) * dtype.itemsize == bytes_left
            if found_dtype != dtype or is_column_major or not has_shape or not fills_member:
                raise ValueError(f"{name} has the wrong type, shape or length")
            yield member, found

    def _opened(self, name: str) -> IO[bytes]:
        info = self._members.getinfo(name)
        # Otherwise a small file could ask for any amount of memory.
        if info.compress_type != zipfile.ZIP_STORED or info.file_size > self.nbytes:
            raise ValueError(f"{name} is compressed, or claims more bytes than the file has")
        return self._members.open(info)


def _read_block(member: IO[bytes], shape: Shape, dtype: np.dtype[Any]) -> Array:
    block = np.empty(shape, dtype)
    flat = block.reshape(-1)
    for start in range(0, flat.size, _CHUNK_NUMBERS):
        chunk = flat[start : start + _CHUNK_NUMBERS]
        chunk[:] = np.frombuffer(member.read(chunk.nbytes), dtype, len(chunk))
    return block
