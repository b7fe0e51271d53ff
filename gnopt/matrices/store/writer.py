"""Write a store. Each block has one writer and is renamed into place, so a kill never leaves half of one."""

import base64
import fcntl
import io
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from gnopt.backend import PANEL_ENTRIES, Array, batches, to_host
from gnopt.checks import require_bytes
from gnopt.errors import DamagedError, FormatError, InputError
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian
from gnopt.matrices.store.manifest import (
    BLOCK_NAME,
    CLAIM,
    FORMAT,
    MANIFEST,
    VERSION,
    Block,
    Manifest,
    Panel,
)
from gnopt.matrices.store.reader import open_jacobian
from gnopt.progress import progress_bar
from gnopt.storage import PathLike, differences, read_document, write_bytes, write_document
from gnopt.threads import threaded_map

_OURS = re.compile(rf"\.?({BLOCK_NAME}|{re.escape(MANIFEST)})(\.[0-9a-f]{{32}}\.tmp)?")


def write_jacobian(K: GramMatrix, folder: PathLike) -> Manifest:
    """Write A, for K = AᵀA, as column blocks that ``open_jacobian`` maps into memory. Collective.

    Rows that are identically zero are left out. A sound store of the same K is kept as it is; a different
    store, or a user's file, is never overwritten. The result tells the shape, blocks and bytes.
    """
    if not isinstance(K, GramMatrix):
        raise InputError(
            f"K must come from gauss_newton, from_jacobian or open_jacobian, not be a {type(K).__name__}"
        )
    folder, comm, origin = Path(folder), K.comm, K.origin()
    comm.require_same(folders=str(folder))
    with ExitStack() as held:
        with comm.together():
            if comm.rank == 0:
                held.enter_context(_claimed(folder, origin))
        if not _is_sound(K, folder):
            _write(K, folder, origin)
        with comm.together():
            return Manifest.read(folder)


def _write(K: GramMatrix, folder: Path, origin: dict[str, str]) -> None:
    comm, panels, width = K.comm, K.jacobian.panels, K.shape[0]
    probes = K.xp.asarray(np.random.default_rng(0).standard_normal((width, 2), K.dtype))
    with comm.together():
        kept = threaded_map(lambda panel: to_host(panel.apply(probes).any(axis=1)), panels, K.xp)
    counts, sizes = zip(*comm.gather((len(panels), sum(int(mask.sum()) for mask in kept))), strict=True)
    with comm.together():
        if comm.rank == 0:
            for path in sorted(folder.iterdir(), reverse=True):  # The manifest goes first.
                if _OURS.fullmatch(path.name):
                    path.unlink()
            needed = sum(sizes) * width * K.dtype.itemsize
            require_bytes(needed, shutil.disk_usage(folder).free, "the store", f"the free space in {folder}")
    with comm.together():
        if not (folder / CLAIM).exists():
            raise InputError(f"{folder} is not on a file system that all ranks share")
        first = sum(counts[: comm.rank])
        work = progress_bar("write Jacobian", list(zip(panels, kept, strict=True)))
        written = [_write_panel(panel, mask, folder, first + k) for k, (panel, mask) in enumerate(work)]
    everyones = [panel for theirs in comm.gather(written) for panel in theirs]
    shape, zero_columns = (sum(panel.rows for panel in everyones), width), int((K.diagonal() == 0).sum())
    with comm.together():
        if comm.rank == 0:
            Manifest(shape, K.dtype.name, K.layout, origin, zero_columns, everyones).write(folder)


def _write_panel(panel: Jacobian, kept: Array, folder: Path, number: int) -> Panel:
    def write_block(cols: slice) -> Block:
        values = to_host(panel.columns(np.arange(cols.start, cols.stop)))
        buffer, name = io.BytesIO(), f"block-{number:05}-{cols.start:08}.npy"
        np.save(buffer, np.asfortranarray(values if kept.all() else values.T.compress(kept, axis=1).T))
        write_bytes(folder / name, content := buffer.getbuffer())
        return Block(
            file=name, columns=(cols.start, cols.stop), bytes=len(content), crc32=zlib.crc32(content)
        )

    blocks = (
        threaded_map(write_block, batches(panel.shape[1], PANEL_ENTRIES // len(kept)), panel.xp)
        if kept.any()
        else []
    )
    return Panel(rows=len(kept), kept=base64.b64encode(np.packbits(kept).tobytes()).decode(), blocks=blocks)


def _is_sound(K: GramMatrix, folder: Path) -> bool:
    try:
        stored = open_jacobian(folder, comm=K.comm)
        with K.comm.together():
            threaded_map(lambda panel: panel.verify(), stored.jacobian.panels)
    except FormatError:
        return False
    return True


@contextmanager
def _claimed(folder: Path, origin: dict[str, str]) -> Iterator[None]:
    """Hold the folder's lock, having made sure that whatever is there belongs to this same matrix."""
    folder.mkdir(parents=True, exist_ok=True)
    _require_ours(folder, origin)
    with open(folder / ".lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing to {folder}") from None
        _require_ours(folder, origin)
        write_document(folder / CLAIM, FORMAT, VERSION, {"origin": origin})
        yield


def _require_ours(folder: Path, origin: dict[str, str]) -> None:
    names = [path.name for path in folder.iterdir() if _OURS.fullmatch(path.name)]
    claim = read_document(folder / CLAIM, FORMAT, VERSION) if (folder / CLAIM).exists() else None
    if MANIFEST in names:
        # A manifest that is cut short may be replaced, but not one of another program or version.
        with suppress(DamagedError) if claim else nullcontext():
            claim = read_document(folder / MANIFEST, FORMAT, VERSION)
    if names and claim is None:
        raise InputError(f"{folder} holds {names[0]}, which is not part of a store; choose another folder")
    if names and claim is not None and (changed := differences(claim.get("origin", {}), origin)):
        raise InputError(f"{folder} holds a store with other {changed}; remove it, or choose another folder")
