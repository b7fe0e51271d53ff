"""Write a store. Each block has one writer and is renamed into place, so a kill never leaves half of one.

A block's name ends in a seal: its checksum, mixed with a hash of the plan and of its place. So a later job
can tell the sound blocks of this very store from all others, with no record that a kill could have cut short.
"""

import base64
import io
import shutil
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gnopt.backend import Array, batches, to_host
from gnopt.checks import require_bytes
from gnopt.errors import FormatError, InputError
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian
from gnopt.matrices.store.claim import Plan, claimed, store_files
from gnopt.matrices.store.manifest import MANIFEST, Block, Manifest, Panel
from gnopt.matrices.store.reader import open_jacobian
from gnopt.memory import default_memory_budget
from gnopt.parallel import Communicator
from gnopt.progress import progress_bar
from gnopt.sharing import shared_folder
from gnopt.storage import (
    PathLike,
    array_digest,
    differences,
    is_present,
    may_be_retraced,
    sync_folder,
    write_bytes,
)
from gnopt.threads import threaded_map

BLOCK_BYTES = (1 << 20, 1 << 26)
"""The least and the most for a block. Smaller ones make too many files, and a kill loses larger ones."""

_BLOCKS_IN_BUDGET = 32
"""Within those bounds, a block takes this part of K's memory budget, since each thread holds a few."""

_IN_FLIGHT = 3
"""The disk takes this many blocks while the next is computed."""


def write_jacobian(K: GramMatrix, folder: PathLike) -> Manifest:
    """Write A, for K = AᵀA, as column blocks that ``open_jacobian`` maps into memory. Collective.

    Rows that are identically zero are left out. Sound blocks of the same K are kept, so the call resumes an
    interrupted one, at any number of ranks, and mends a damaged store. A different store, or a user's file,
    is never overwritten. The result tells the shape, blocks and bytes.
    """
    if not isinstance(K, GramMatrix):
        raise InputError(
            f"K must come from gauss_newton, from_jacobian or open_jacobian, not be a {type(K).__name__}"
        )
    folder = Path(folder)
    comm = K.comm
    retraced = _retraced_store(K, folder)
    if retraced is not None:
        return retraced
    with shared_folder(folder, comm), ExitStack() as held:
        plan = Plan(K.origin(), K.sample_keys(), block_bytes(K.memory_budget) // K.dtype.itemsize)
        with comm.together():
            if comm.rank == 0:
                plan = held.enter_context(claimed(folder, plan))
        if not _is_sound(K, folder):
            _write(K, folder, comm.decide(plan))
        return comm.on_first(lambda: Manifest.read(folder))


def block_bytes(memory_budget: int | None) -> int:
    """Return the size at which to cut blocks."""
    if memory_budget is None:
        memory_budget = default_memory_budget()
    return int(np.clip(memory_budget // _BLOCKS_IN_BUDGET, *BLOCK_BYTES))


def _write(K: GramMatrix, folder: Path, plan: Plan) -> None:
    panel_makers = K.panels_in_order(plan.keys)
    with K.comm.together():
        writers = _panel_writers(K, folder, plan, panel_makers)
    _make_room(K, folder, writers)
    _write_missing_blocks(K.comm, folder, writers)

    by_number = K.comm.merge({writer.number: writer.panel() for writer in writers})
    panels = [by_number[number] for number in sorted(by_number)]
    shape = (sum(panel.rows for panel in panels), K.shape[0])
    zero_columns = int((K.diagonal() == 0).sum())
    aliases = dict(K.aliases)
    K.comm.on_first(
        lambda: Manifest(
            shape, K.dtype.name, K.layout, plan.origin, zero_columns, panels, aliases=aliases
        ).write(folder)
    )


def _panel_writers(
    K: GramMatrix, folder: Path, plan: Plan, panel_makers: dict[int, Callable[[], Jacobian]]
) -> list["_PanelWriter"]:
    """Return a writer for each of this rank's panels, which knows the blocks that are there already."""
    files_by_stem = defaultdict(list)
    for path in store_files(folder):
        stem, _, _seal = path.name.rpartition("-")
        files_by_stem[stem].append(path)
    plan_hash = zlib.crc32(repr((sorted(plan.origin.items()), array_digest(plan.keys))).encode())
    probes = K.xp.asarray(np.random.default_rng(0).standard_normal((K.shape[0], 2), K.dtype))

    def writer_of(number: int) -> _PanelWriter:
        make_panel = panel_makers[number]
        # A row whose products with random vectors are exactly zero is itself zero.
        is_kept = to_host(make_panel().apply(probes).any(axis=1))
        spans = batches(K.shape[0], plan.block_entries // len(is_kept))
        writer = _PanelWriter(number, make_panel, is_kept, spans, plan_hash)
        writer.find_sound_blocks(files_by_stem)
        return writer

    return threaded_map(writer_of, list(panel_makers), K.xp)


def _make_room(K: GramMatrix, folder: Path, writers: list["_PanelWriter"]) -> None:
    """Remove what is not sound, and refuse a disk that could not take the rest."""
    own_files = [block.file for writer in writers for block in writer.blocks.values()]
    sound_files = set().union(*K.comm.gather(own_files))
    own_entries = sum(writer.missing_entries() for writer in writers)
    needed = K.comm.total(own_entries) * K.dtype.itemsize

    def clear() -> None:
        for path in store_files(folder):
            if path.name not in sound_files:
                path.unlink()
        require_bytes(needed, shutil.disk_usage(folder).free, "the store", f"the free space in {folder}")

    K.comm.on_first(clear)


def _write_missing_blocks(comm: Communicator, folder: Path, writers: list["_PanelWriter"]) -> None:
    unfinished = [writer for writer in writers if writer.missing()]
    turns = int(comm.largest(len(unfinished)))
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_IN_FLIGHT) as disk:

        def submit(writer: _PanelWriter) -> None:
            for span, values in writer.computed_blocks():
                if len(pending) == _IN_FLIGHT:
                    pending.popleft().result()
                pending.append(disk.submit(writer.write_block, folder, span, values))

        # The ranks meet after each panel, so that a failure on one soon stops them all.
        for turn in progress_bar("write Jacobian", range(turns)):
            with comm.together():
                if turn < len(unfinished):
                    submit(unfinished[turn])
        with comm.together():
            for future in pending:
                future.result()
            sync_folder(folder)


class _PanelWriter:
    """Writes a panel, one block for each span of columns. ``blocks`` has the sound ones by first column."""

    def __init__(
        self,
        number: int,
        make_panel: Callable[[], Jacobian],
        is_kept: Array,
        spans: list[slice],
        plan_hash: int,
    ) -> None:
        self.number = number
        self.blocks: dict[int, Block] = {}
        self._make_panel = make_panel
        self._is_kept = is_kept
        self._spans = spans if is_kept.any() else []
        self._panel_hash = zlib.crc32(is_kept.tobytes(), plan_hash)

    def find_sound_blocks(self, files_by_stem: dict[str, list[Path]]) -> None:
        """Add to ``blocks`` each file whose content gives the seal that its name has."""
        for span in self._spans:
            for path in files_by_stem.get(self._stem(span), []):
                block = self._described(span, [path.read_bytes()])
                if block.file == path.name:
                    self.blocks[span.start] = block

    def missing(self) -> list[slice]:
        return [span for span in self._spans if span.start not in self.blocks]

    def missing_entries(self) -> int:
        columns = sum(span.stop - span.start for span in self.missing())
        return int(self._is_kept.sum()) * columns

    def computed_blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the span of each missing block, and its kept rows in column-major order."""
        panel = self._make_panel()
        for span in self.missing():
            transposed = to_host(panel.columns(np.arange(span.start, span.stop)).T)
            if not self._is_kept.all():
                transposed = transposed.compress(self._is_kept, axis=1)
            transposed = np.ascontiguousarray(transposed)
            yield span, transposed.T

    def write_block(self, folder: Path, span: slice, values: Array) -> None:
        """Write a .npy file from the values' own memory. ``np.save`` would not tell the checksum first."""
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
        content: list[bytes | memoryview] = [header.getvalue(), values.T.data]
        block = self._described(span, content)
        write_bytes(folder / block.file, content)
        self.blocks[span.start] = block

    def panel(self) -> Panel:
        """Return the manifest's entry, once every block is written."""
        kept = base64.b64encode(np.packbits(self._is_kept).tobytes()).decode()
        return Panel(len(self._is_kept), kept, [self.blocks[span.start] for span in self._spans])

    def _stem(self, span: slice) -> str:
        return f"block-{self.number:05}-{span.start:08}"

    def _described(self, span: slice, content: list[bytes | memoryview]) -> Block:
        """Return the block, with its sealed name, whose file has these pieces."""
        checksum = 0
        size = 0
        for piece in content:
            checksum = zlib.crc32(piece, checksum)
            size += memoryview(piece).nbytes
        place_hash = zlib.crc32(f"{self._stem(span)}-{span.stop}".encode(), self._panel_hash)
        seal = checksum ^ place_hash
        return Block(f"{self._stem(span)}-{seal:08x}.npy", (span.start, span.stop), size, checksum)


def _retraced_store(K: GramMatrix, folder: Path) -> Manifest | None:
    """The manifest, if the folder holds this K whole, under release 0.1.0's hash of its architecture."""
    if not K.comm.on_first(lambda: is_present(folder / MANIFEST)):
        return None
    try:
        manifest = K.comm.on_first(lambda: Manifest.read(folder))
        if not may_be_retraced(differences(manifest.origin, K.origin()), manifest.graph_version):
            return None
        open_jacobian(folder, expect=K, comm=K.comm)  # Its products read, and so verify, every block.
    except FormatError:
        return None
    return manifest


def _is_sound(K: GramMatrix, folder: Path) -> bool:
    """Return whether the folder holds a finished store, each block of which matches its checksum."""
    # If the other nodes looked for a manifest that is yet to be written, NFS would remember its absence.
    if not K.comm.on_first(lambda: is_present(folder / MANIFEST)):
        return False
    try:
        stored = open_jacobian(folder, comm=K.comm)
        with K.comm.together():
            threaded_map(lambda panel: panel.verify(), stored.jacobian.panels)
    except FormatError:
        return False
    return True
