"""K from a store. Only one block for each thread is mapped at a time, unless the whole store is small."""

import mmap
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches, to_host
from gnopt.device import use_device
from gnopt.errors import FormatError, InputError
from gnopt.matrices.base import Costs, Request
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian, StackedJacobian
from gnopt.matrices.rows import Rows
from gnopt.matrices.store.manifest import MANIFEST, Block, Manifest, Panel
from gnopt.parallel import communicator
from gnopt.sharing import require_same_files
from gnopt.storage import SAME_FUNCTION_RTOL, PathLike, differences, is_present, may_be_retraced

_SMALLEST_SCALE = 0.01
"""As a share of the longest column. One that is zero in theory holds rounding errors, not to be magnified."""

_PRODUCT_COST = 30
"""For each stored entry: about twice that of an array in memory, since each block is mapped again."""

_SMALL_STORE_BYTES = 1 << 25
"""A store of up to this size stays in memory, since its blocks take longer to map than to multiply by."""

_LEAST_GATHERED_ENTRIES = 1 << 18
"""Entries are gathered about a block at a time, but no fewer than this, so that BLAS gets enough to do."""


def open_jacobian(
    folder: PathLike, *, expect: GramMatrix | None = None, comm: Any = None, device: str | None = None
) -> GramMatrix:
    """K = AᵀA from the blocks that ``write_jacobian`` wrote. Each block's checksum is tested on first use.

    ``expect`` refuses a store that was not written from that matrix's network, weights, data and loss.
    With ``comm``, the ranks divide the rows between them. ``device`` is ``"cpu"`` or ``"cuda"``; by default,
    where ``expect`` is.
    """
    folder = Path(folder).absolute()
    ranks = communicator(comm)
    xp = getattr(expect, "xp", np) if device is None else use_device(device)
    require_same_files([folder / MANIFEST], ranks, "stores")
    with ranks.validating() as same:
        if expect is not None and not isinstance(expect, GramMatrix):
            raise InputError(
                f"expect must be a matrix that write_jacobian accepts, not {type(expect).__name__}"
            )
        manifest = Manifest.read(folder)
        own_panels = manifest.panels[ranks.share(len(manifest.panels))]
        is_small = manifest.nbytes <= _SMALL_STORE_BYTES
        panels = [StoredPanel(folder, panel, manifest, xp, is_small) for panel in own_panels]
        same["stores"] = (manifest.origin, zlib.crc32(repr(manifest.blocks).encode()))

    rows = manifest.kept_rows
    width = manifest.shape[1]
    jacobian = StackedJacobian(panels, width, manifest.dtype, xp)
    costs = Costs(product=_PRODUCT_COST * rows * width + width, entry=rows + 1)
    stored = GramMatrix(jacobian, costs, lambda: manifest.origin, manifest.layout, ranks)
    stored.aliases = manifest.aliases
    if expect is None:
        return stored

    changed = differences(manifest.origin, expect.origin())
    is_retraced = may_be_retraced(changed, manifest.graph_version) and _has_same_products(stored, expect)
    if changed and not is_retraced:
        raise FormatError(f"the store in {folder} is stale: it was written with other {changed}")
    return stored


def _has_same_products(stored: GramMatrix, expect: GramMatrix) -> bool:
    """Whether D⁻¹KD⁻¹ is the same for both on random vectors, where D holds the lengths of A's columns."""
    if stored.shape != expect.shape or stored.dtype != expect.dtype or stored.layout != expect.layout:
        return False
    lengths = np.sqrt(to_host(expect.diagonal()))[:, None]
    safe_to_divide_by = np.finfo(stored.dtype).tiny ** 0.25  # Even if K is zero.
    scales = np.maximum(lengths, _SMALLEST_SCALE * lengths.max()) + safe_to_divide_by
    probes = np.random.default_rng(0).standard_normal((len(scales), 2), stored.dtype) / scales
    theirs = to_host(stored @ stored.xp.asarray(probes)) / scales
    ours = to_host(expect @ expect.xp.asarray(probes)) / scales
    return bool(abs(theirs - ours).max() <= SAME_FUNCTION_RTOL * abs(ours).max())


class _Verified(NamedTuple):
    """A file's ``stamp`` when its checksum was tested, and where its array lies.

    A new stamp brings another test. ``values`` is the array itself, if the store is small.
    """

    stamp: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    values: Array | None


class StoredPanel(Jacobian):
    """A range of rows. ``kept`` lists those that are stored, and the others read as zero."""

    def __init__(
        self, folder: Path, panel: Panel, manifest: Manifest, xp: Any, is_small: bool = False
    ) -> None:
        super().__init__((panel.rows, manifest.shape[1]), manifest.dtype, xp)
        self.kept = panel.kept_rows()
        self._paths = {block.file: folder / block.file for block in panel.blocks}
        self._blocks = panel.blocks
        self._stored_dtype = self.dtype
        largest_block = max((block.bytes for block in panel.blocks), default=0)
        self._gathered_entries = max(_LEAST_GATHERED_ENTRIES, largest_block // 8)
        self._verified: dict[str, _Verified] = {}
        self._is_small = is_small
        for block in self._blocks:
            self._stamp(block)  # A missing or truncated file is refused at once.

    def apply(self, vectors: Array) -> Array:
        result = self.xp.zeros((self.shape[0], vectors.shape[1]), self.dtype)
        result[self.kept] = sum(self._placed(block) @ vectors[block.span] for block in self._blocks)
        return result

    def apply_transpose(self, vectors: Array) -> Array:
        result = self.xp.zeros((self.shape[1], vectors.shape[1]), self.dtype)
        kept = vectors[self.kept]
        for block in self._blocks:
            result[block.span] = self._placed(block).T @ kept
        return result

    def gram_product(self, vectors: Array) -> Array:
        if len(self._blocks) != 1:
            return super().gram_product(vectors)
        values = self._placed(self._blocks[0])  # It is mapped once for both products.
        return values.T @ (values @ vectors)

    def columns(self, indices: Indices) -> Array:
        result = self.xp.zeros((self.shape[0], len(indices)), self.dtype)
        result[self.kept] = self.gathered(slice(0, len(self.kept)), indices)
        return result

    def rows(self, indices: Indices) -> Rows:
        result = np.zeros((len(indices), self.shape[1]), self.dtype)
        _, wanted, stored = np.intersect1d(indices, self.kept, return_indices=True)
        for block in self._blocks:
            result[wanted, block.span] = self._mapped(block)[stored]
        return Rows.from_dense(self.xp.asarray(result))

    def gram_diagonal(self) -> Array:
        result = self.xp.zeros(self.shape[1], self.dtype)
        for block in self._blocks:
            result[block.span] = self.xp.square(self._placed(block), dtype=self.dtype).sum(axis=0)
        return result

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        entries = []
        for rows, cols in requests:
            total = self.xp.zeros((len(rows), len(cols)), self.dtype)
            for run in batches(len(self.kept), self._gathered_entries // max(total.shape)):
                both = self.gathered(run, rows if rows is cols else np.concatenate([rows, cols]))
                total += both[:, : len(rows)].T @ both[:, -len(cols) :]
            entries.append(total.ravel())
        return self.xp.concatenate(entries)

    def verify(self) -> None:
        """Test every block now."""
        for block in self._blocks:
            self._mapped(block)

    def gathered(self, run: slice, indices: Indices) -> Array:
        """Some columns of a run of the kept rows."""
        if len(self._blocks) == 1:  # It has all the columns, so they need no sorting out.
            return self.xp.asarray(self._mapped(self._blocks[0]).T[indices, run], self.dtype).T
        result = np.empty((len(indices), run.stop - run.start), self.dtype)
        for block in self._blocks:
            first, stop = block.columns
            inside = (first <= indices) & (indices < stop)
            if inside.any():
                result[inside] = self._mapped(block).T[indices[inside] - first, run]
        return self.xp.asarray(result).T

    def _placed(self, block: Block) -> Array:
        return self.xp.asarray(self._mapped(block))

    def _mapped(self, block: Block) -> Array:
        """Return the block's values, mapped into the host's memory, once its file has passed its tests."""
        stamp = self._stamp(block)
        known = self._verified.get(block.file)
        if known is None or known.stamp != stamp:
            known = self._verified[block.file] = self._tested(block, stamp)
        if known.values is not None:
            return known.values
        # ``np.load`` would parse the header again, which takes longer than reading a few columns.
        with open(self._paths[block.file], "rb", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), block.bytes, access=mmap.ACCESS_READ)
        return np.ndarray(known.shape, self._stored_dtype, memory, known.offset, known.strides)

    def _tested(self, block: Block, stamp: tuple[int, ...]) -> _Verified:
        path = self._paths[block.file]
        if zlib.crc32(np.memmap(path, mode="r").data) != block.crc32:
            raise FormatError(
                f"{path} has been altered: it does not match its checksum; write the store again"
            )
        values = np.load(path, mmap_mode="r")
        first, stop = block.columns
        if values.shape != (len(self.kept), stop - first) or values.dtype != self._stored_dtype:
            raise FormatError(
                f"{path} holds {values.dtype} of shape {values.shape}, which its manifest contradicts"
            )
        in_memory = np.array(values) if self._is_small else None
        return _Verified(stamp, values.offset, values.shape, values.strides, in_memory)

    def _stamp(self, block: Block) -> tuple[int, ...]:
        """Return numbers that change whenever the block's file does."""
        path = self._paths[block.file]
        try:
            status = os.stat(path)
        except FileNotFoundError:
            if not is_present(path):  # Another node may only just have made it.
                raise FormatError(f"{path} is missing; write the store again") from None
            status = os.stat(path)
        if status.st_size != block.bytes:
            raise FormatError(f"{path} is truncated; write the store again")
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns
