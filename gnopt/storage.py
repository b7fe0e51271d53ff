"""Files that appear whole or not at all, carry a format version, and can be identified by content."""

import errno
import filecmp
import hashlib
import json
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open

from gnopt.backend import Array, to_host
from gnopt.errors import DamagedError, FormatError, InputError

PathLike: TypeAlias = str | os.PathLike[str]
Content: TypeAlias = bytes | Iterable[bytes | memoryview]


def write_bytes(path: PathLike, content: Content, replace: bool = True) -> None:
    """Make ``path`` appear once the whole content is on the disk. Unless ``replace``, it may not change."""
    path = Path(path)
    with staged(path, content) as temporary:
        if not replace and is_present(path) and not filecmp.cmp(temporary, path, shallow=False):
            raise InputError(f"{path} exists, and holds something else; remove it, or choose another name")
        with _naming_in_errors(path):
            temporary.replace(path)


@contextmanager
def staged(path: Path, content: Content) -> Iterator[Path]:
    """Yield a hidden file that has the content, to be renamed to ``path``. Else it is removed."""
    with _temporary_name(path) as temporary:
        with _written_to_disk(temporary, path) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        yield temporary


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of ``path`` only if the block ends without an error."""
    with _temporary_name(path) as temporary:
        with _written_to_disk(temporary, path) as file:
            yield file
        with _naming_in_errors(path):
            temporary.replace(path)


@contextmanager
def _temporary_name(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _written_to_disk(temporary: Path, path: Path) -> Iterator[BinaryIO]:
    with _naming_in_errors(path), _created_like(temporary, path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # The next block reuses these pages, so a store fills no memory.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _created_like(new: Path, earlier: Path) -> Iterator[BinaryIO]:
    """Open a new file for writing, which nobody may read who may not read the one that it will replace."""
    if not earlier.is_file():
        with open(new, "xb") as file:
            yield file
        return
    status = earlier.stat()
    mode = status.st_mode & 0o777
    with open(new, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            os.fchown(file.fileno(), -1, status.st_gid)
        except OSError:  # The file stays in another group, which gets only what everybody had.
            others_as_group = (mode & stat.S_IRWXO) << 3
            mode &= ~stat.S_IRWXG | others_as_group
        with suppress(OSError):  # Not every file system has modes.
            os.fchmod(file.fileno(), mode)
        yield file


@contextmanager
def _naming_in_errors(path: Path) -> Iterator[None]:
    """Make an error name the user's file, and not the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def is_present(path: Path) -> bool:
    """Whether the path exists, even if another node has only just made it.

    NFS remembers a failed look-up for up to a minute, unless the client sees that the folder has changed.
    """
    if path.exists():
        return True
    folder = path.absolute().parent
    if not is_present(folder):
        return False
    refresh(folder)
    return path.exists()


def refresh(folder: Path) -> None:
    """Make an NFS client ask the server whether the folder has changed, as it does on opening one."""
    with suppress(OSError), os.scandir(folder) as entries:
        next(entries, None)


@contextmanager
def created_folder(folder: Path) -> Iterator[None]:
    """Make the folder, with its parents. If the block fails, the new ones go again where they are empty."""
    new_folders = [path for path in (folder, *folder.parents) if not is_present(path)]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
        raise


@contextmanager
def scratch_file(path: Path) -> Iterator[None]:
    """Keep an empty file at this new path for as long as the block runs. An error names its folder."""
    with _naming_in_errors(path.parent):
        path.touch(exist_ok=False)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def sync_folder(folder: PathLike) -> None:
    """Put the names in a folder on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some file systems sync only files.
            raise
    finally:
        os.close(descriptor)


def write_document(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write ``content`` as JSON, marked with its format and version."""
    document = {"format": kind, "version": version, **content}
    write_bytes(path, json.dumps(document, indent=1).encode() + b"\n")


def read_document(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """Read what ``write_document`` wrote, refusing another format or version."""
    return parse_document(Path(path).read_bytes(), str(path), kind, version)


MOST_JSON_NESTING = 100
"""gnopt's own documents stay below 10 levels, and Python's parser fails near 1,000."""

MOST_JSON_CONTAINERS = 3_000_000
"""Lists and objects, which take about 100 bytes each. A network's graph has about four for each operation."""

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse_json(text: str | bytes, source: str) -> Any:
    """The content of a JSON text that is within the limits on size and nesting."""
    try:
        if isinstance(text, bytes):
            text = text.decode("utf-8-sig")
        excess = _exceeded_json_limit(text)
        if not excess:
            return json.loads(text)
    except ValueError as error:
        raise DamagedError(f"{source} is truncated or damaged: {error}") from error
    raise FormatError(f"{source} {excess}")


def _exceeded_json_limit(text: str) -> str | None:
    """A clause that names the limit, judged from the brackets alone, before any object is built."""
    if text.count("[") + text.count("{") <= MOST_JSON_NESTING:
        return None
    outside_strings = _JSON_STRING.sub("", text).encode()
    if outside_strings.count(b"[") + outside_strings.count(b"{") > MOST_JSON_CONTAINERS:
        return f"has more lists and objects than the limit of {MOST_JSON_CONTAINERS:,}"
    characters = np.frombuffer(outside_strings, np.uint8)
    opens = (characters == ord("[")) | (characters == ord("{"))
    closes = (characters == ord("]")) | (characters == ord("}"))
    steps = opens[opens | closes].astype(np.int8) * 2 - 1
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MOST_JSON_NESTING:
        return f"is nested past the limit of {MOST_JSON_NESTING} levels"
    return None


def parse_document(text: str | bytes, source: str, kind: str, *versions: int) -> dict[str, Any]:
    """The content of a JSON document of this format, at one of ``versions``. Errors name ``source``."""
    document = parse_json(text, source)
    if not isinstance(document, dict) or document.pop("format", None) != kind:
        raise FormatError(f"{source} is not a {kind} file")
    found = document.pop("version", None)
    if found not in versions:
        known = " and ".join(map(str, versions))
        raise FormatError(f"{source} has unknown {kind} version {found!r}; this gnopt reads version {known}")
    return document


def is_of_format(text: str | None, kind: str, source: str) -> bool:
    """Whether the text is a JSON document of this format, at any version."""
    document = parse_json(text or "null", source)
    return isinstance(document, dict) and document.get("format") == kind


def read_text(path: PathLike) -> str | None:
    """The document in a safetensors file, if gnopt wrote it."""
    with _opened_tensors(path) as file:
        return (file.metadata() or {}).get("gnopt")


def read_tensors(path: PathLike) -> tuple[str | None, dict[str, Array]]:
    """The document in a safetensors file that gnopt wrote, and its tensors. Another file gives neither."""
    with _opened_tensors(path) as file:
        text = (file.metadata() or {}).get("gnopt")
        if text is None:
            return None, {}
        names = file.keys()
        return text, {name: file.get_tensor(name) for name in names}


@contextmanager
def _opened_tensors(path: PathLike) -> Iterator[Any]:
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder; name the safetensors file in it")
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise FormatError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def array_digest(array: Array) -> str:
    """The SHA-256 of an array's dtype, shape and values in row-major order."""
    host = np.ascontiguousarray(to_host(array))
    digest = hashlib.sha256(f"{host.dtype.str}{host.shape}".encode())
    digest.update(host.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def row_set_digest(array: Array) -> int:
    """The sum of the SHA-256 of each row: the same for any order, and additive over shards."""
    return sum(int.from_bytes(hashlib.sha256(row.tobytes()).digest()) for row in to_host(array))


def row_keys(array: Array) -> Array:
    """64 bits of each row's SHA-256."""
    keys = [hashlib.sha256(row.tobytes()).digest()[:8] for row in to_host(array)]
    return np.frombuffer(b"".join(keys), "<u8")


GRAPH_VERSION = 2
"""Stores and checkpoints record this. Release 0.1.0, which did not, counts as 1.

It traced some PyTorch modules to other graphs, so it may hash the same architecture differently.
"""

SAME_FUNCTION_RTOL = 2e-5
"""How far two graphs of one function may differ. Even in a float64 network, some steps may be in float32."""


def may_be_retraced(changed: str, graph_version: Any) -> bool:
    """Whether a file with these ``differences`` may be of the same network. Its numbers must decide."""
    return changed == "architecture" and graph_version == 1


def differences(stored: dict[str, str], wanted: dict[str, str]) -> str:
    """What differs between two origins, in words; empty if nothing does."""
    # Files of release 0.1.0 know a user's primitives only by their names, in the architecture.
    names = [name for name in stored | wanted if name in stored or name != "primitives"]
    return " and ".join(name for name in names if stored.get(name) != wanted.get(name))
