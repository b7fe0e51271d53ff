"""The checks that a path means the same to every rank, which one on node-local scratch does not.

Host names and kinds of file system prove nothing: ranks of one host may have other mounts or working folders.
So a folder to write in is tested with a new file, and files to read are compared.
"""

import errno
import hashlib
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from gnopt.errors import InputError
from gnopt.parallel import Communicator
from gnopt.storage import PathLike, created_folder, is_present, refresh, scratch_file

PATIENCE_SECONDS = 3.0
"""How long a rank waits for a file that rank 0 has. NFS needs no wait, but other caches only expire."""

_POLLING_SECONDS = 0.05
"""Short beside that, and no burden on a file server."""

_HEAD_BYTES = 1 << 16
"""So much of a file goes into its stamp: one read, which has the header and the first samples."""


@contextmanager
def shared_folder(folder: Path, comm: Communicator) -> Iterator[None]:
    """Make the folder if need be, and require that it is shared. An error takes new, empty folders away."""
    with ExitStack() as made:
        with comm.together():
            if comm.rank == 0:
                made.enter_context(created_folder(folder))
        require_shared_folder(folder, comm)
        yield


def require_shared_folder(folder: Path, comm: Communicator) -> None:
    """Raise on all ranks unless each finds a file that rank 0 makes in the folder. Three MPI calls."""
    if comm.size == 1:
        return
    # No rank has looked for this name before, so none can remember its absence, or find an old copy.
    name = f".gnopt-{uuid.uuid4().hex}.tmp"
    with ExitStack() as made:
        with comm.together():
            if comm.rank == 0:
                made.enter_context(scratch_file(folder / name))
        name, first = comm.decide((name, _Viewer.of(folder, comm)))
        with comm.together():
            if not _appears(folder / name):
                own = _Viewer.of(folder, comm).beside(first)
                raise _not_shared(folder, f"{own} does not see what {first} writes there")


def require_same_files(paths: Sequence[PathLike], comm: Communicator, plural: str = "files") -> None:
    """Raise on all ranks unless each file has the same content for all. ``plural`` is for the message.

    Files on a shared file system take two MPI calls, and are not read through. Equal copies pass too. So
    does a file that no rank can read, which is left to its reader to explain.
    """
    files = [Path(path) for path in paths]
    if comm.size == 1:
        for file in files:
            is_present(file)  # Another node may have only just written it.
        return
    stamps = [_stamp(file) for file in files]
    first_stamps = comm.decide(stamps)
    for number, (file, first_stamp) in enumerate(zip(files, first_stamps, strict=True)):
        if stamps[number].failure and not first_stamp.failure and _appears(file):
            stamps[number] = _stamp(file)
    if comm.anywhere(stamps != first_stamps):
        for file, stamp in zip(files, stamps, strict=True):
            _require_equal_copies(file, stamp, comm, plural)


class _Viewer(NamedTuple):
    """A rank, and the absolute path that it looks at."""

    rank: int
    host: str
    path: str

    @classmethod
    def of(cls, path: Path, comm: Communicator) -> "_Viewer":
        return cls(comm.rank, socket.gethostname(), os.path.abspath(path))

    def __str__(self) -> str:
        return f"rank {self.rank} on host {self.host}"

    def beside(self, other: "_Viewer") -> str:
        """Return this rank in words, with both paths if they are what differs."""
        if self.path == other.path:
            return str(self)
        return f"{self} (for which it is {self.path}, not {other.path})"


class _Stamp(NamedTuple):
    """The ``identity`` of a file, on which the clients of one file server agree, or why it cannot be read."""

    identity: tuple[int | bytes, ...] = ()
    failure: str = ""


def _stamp(path: Path) -> _Stamp:
    try:
        refresh(path.absolute().parent)
        if is_present(path) and not path.is_file():  # To read a pipe would use it up.
            return _Stamp(failure="Not a regular file")
        with open(path, "rb") as file:  # NFS renews a file's attributes when it is opened.
            status = os.fstat(file.fileno())
            file_system = os.fstatvfs(file.fileno()).f_fsid
            head = hashlib.sha256(file.read(_HEAD_BYTES)).digest()
    except OSError as error:
        return _Stamp(failure=os.strerror(error.errno or errno.EIO))
    return _Stamp((file_system, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, head))


def _require_equal_copies(path: Path, stamp: _Stamp, comm: Communicator, plural: str) -> None:
    """Compare the whole content of the ranks' files. One rank reads each copy."""
    viewers: dict[_Stamp, _Viewer] = {}
    for their_stamp, viewer in comm.gather((stamp, _Viewer.of(path, comm))):
        viewers.setdefault(their_stamp, viewer)
    readers = [viewer for their_stamp, viewer in viewers.items() if not their_stamp.failure]
    if len(viewers) == 1 or not readers:
        return
    first = readers[0]
    for their_stamp, viewer in viewers.items():
        if their_stamp.failure:
            finding = f"{first} can read it, but {viewer.beside(first)} cannot: {their_stamp.failure}"
            raise _not_shared(path, finding)

    digest = None
    with comm.together():
        if viewers[stamp].rank == comm.rank:
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
    digests = comm.gather(digest)
    for viewer in readers:
        if digests[viewer.rank] != digests[first.rank]:
            raise _not_shared(path, f"{first} and {viewer.beside(first)} have different {plural} there")


def _appears(path: Path) -> bool:
    """Return whether the path exists, or soon does."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not is_present(path):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLLING_SECONDS)
    except PermissionError:  # Such as another user's scratch folder of the same name.
        return False
    return True


def _not_shared(path: Path, finding: str) -> InputError:
    return InputError(
        f"{path} is not on a file system that all ranks share: {finding}; "
        "use a shared folder, not node-local scratch"
    )
