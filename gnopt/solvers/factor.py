"""A matrix B of r ≪ p rows in factored form, divided between the ranks, with its products and BBᵀ."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array, batches, is_device, tuned
from gnopt.kernels.cuda.rows import FactoredRows
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import RowFactors, Rows
from gnopt.solvers.bands import Bands, Panel
from gnopt.solvers.saved.archive import Archive, Arrays, by_rows
from gnopt.solvers.strips import Triangle
from gnopt.threads import serial_blas, thread_count, threaded_map

_HOST_COLUMNS = 256
_DEVICE_COLUMNS = 4096
"""How many columns of BBᵀ are computed at once: enough pieces for the threads, or few launches."""

_LEAST_THREAD_WORK = 5e6
"""Handing a thread fewer multiply-adds than this takes as long as doing them."""


@dataclass(frozen=True, eq=False)
class Factor:
    """B, of which this rank holds the rows ``bands.mine``. ``own`` is None if those are none."""

    bands: Bands
    own: Rows | None
    width: int
    dtype: np.dtype[Any]
    xp: Any

    @classmethod
    def of(cls, K: Matrix, bands: Bands, own: Rows | None) -> "Factor":
        """Return the factor of rows that have K's width, dtype and device."""
        return cls(bands, own, K.shape[0], K.dtype, K.xp)

    def in_float64(self) -> "Factor":
        return self.scaled(np.ones(self.bands.count))

    def scaled(self, weights: Array) -> "Factor":
        """Return diag(weights)·B, in the dtype of the weights, which are on the host."""
        own = self.own
        if own is not None:
            own = own.scaled(self.xp.asarray(weights[self.bands.mine]))
        return replace(self, own=own, dtype=weights.dtype)

    @property
    def nbytes(self) -> int:
        if self.own is None:
            return 0
        return self.own.nbytes

    def apply(self, vectors: Array) -> Array:
        """Return this rank's rows of B·V. This does not communicate."""
        if self.own is None:
            return vectors[:0]
        pieces = self._for_pieces(lambda rows, run: rows.apply(vectors), vectors.shape[1])
        if len(pieces) == 1:  # Joining it would be one more launch on a GPU.
            return pieces[0]
        return self.xp.concatenate(pieces)

    def apply_transpose(self, own_vectors: Array) -> Array:
        """Return Bᵀ·U, of shape (p, k), given this rank's rows of U."""
        comm = self.bands.comm
        columns = own_vectors.shape[1]
        if self.own is None:
            return comm.sum(self.xp.zeros((self.width, columns), self.dtype), copy=False)
        total, *others = self._for_pieces(lambda rows, run: rows.apply_transpose(own_vectors[run]), columns)
        for term in others:
            total += term
        return comm.sum(total, copy=False)

    def inner_products(self, rows: Rows) -> Array:
        """Return B·Cᵀ, of shape (r, k), for k rows C in B's dtype that are the same on every rank."""
        own = self.own
        products = self.xp.empty((len(self.bands.mine), len(rows)), self.dtype)
        if own is not None and own.has_grids_of(rows):

            def fill(run: slice) -> None:
                products[run] = own[run].inner_products(rows)

            height = tuned(self.xp, host=_HOST_COLUMNS, device=_DEVICE_COLUMNS)
            threaded_map(fill, batches(len(own), height), self.xp)
        elif own is not None:  # On inputs of another shape, a layer may be used more or less often.
            products = own.apply(rows.to_dense().T)
        return self.bands.joined(products)

    def _for_pieces(self, product: Callable[[Rows, slice], Array], columns: int) -> list[Array]:
        """Return the product with each thread's run of this rank's rows.

        BLAS's own threads stay idle, since they would go on spinning against those of K's next product.
        """
        own = self.own
        assert own is not None
        if is_device(self.xp):
            return [product(own, slice(None))]
        threads = min(thread_count(), int(len(own) * self.width * columns / _LEAST_THREAD_WORK))
        if threads <= 1:
            with serial_blas():
                return [product(own, slice(None))]
        runs = batches(len(own), math.ceil(len(own) / threads))
        return threaded_map(lambda run: product(own[run], run), runs)

    def fused(self) -> FactoredRows | None:
        """Return B for one vector at a time in a few launches, if it lies whole on one GPU."""
        own = self.own
        if own is None or not is_device(self.xp) or self.bands.comm.size > 1:
            return None
        if sum(factor.grid.size for factor in own.factors) < self.width:
            return None
        return FactoredRows(own.factors, own.samples)

    def gram(self) -> Triangle:
        """Return this rank's rows of the upper triangle of BBᵀ."""
        comm = self.bands.comm
        own = self.own
        gram = Triangle.zeros(self.bands, self.dtype, self.xp)

        if comm.size == 1 and own is not None:
            whole = gram.strips[0].entries

            def fill(cols: slice) -> None:
                whole[: cols.stop, cols] = own[: cols.stop].inner_products(own[cols])

            width = tuned(self.xp, host=_HOST_COLUMNS, device=_DEVICE_COLUMNS)
            tallest_first = batches(self.bands.count, width)[::-1]
            threaded_map(fill, tallest_first, self.xp)
            return gram

        # Each panel of B passes from its owners to all, so no rank ever holds the whole.
        row_bytes = comm.largest(self.nbytes / max(len(self.bands.mine), 1))
        for panel in self.bands.panels(row_bytes):
            panel_rows = self._gathered(panel)
            if own is not None and panel.local.stop > 0:
                gram.set_columns(panel.rows, own[: panel.local.stop].inner_products(panel_rows))
            del panel_rows  # Free it before the next arrives.
        return gram

    def _gathered(self, panel: Panel) -> Rows:
        """Return the panel's rows on every rank, for inner products only."""
        comm = self.bands.comm
        own_bands = {}
        for band in panel.bands:
            if self.own is not None and band.owner == comm.rank:
                rows = self.own[band.local]
                # Inner products need no grids, whose p indices would outweigh a low band.
                factors = [factor._replace(grid=factor.grid[:0]) for factor in rows.factors]
                own_bands[band.rows.start] = replace(rows, factors=factors)
        of_ranks = comm.gather_large(own_bands)
        return Rows.stack([of_ranks[band.owner][band.rows.start] for band in panel.bands])

    def to_arrays(self) -> Arrays:
        """Return all the ranks' rows, still in factored form. Collective."""
        mine = self.bands.mine
        own = self.own
        grids = self.bands.comm.decide(own and [factor.grid for factor in own.factors])  # Rank 0 has rows.
        if own is None:
            empty = [
                RowFactors(grid, np.zeros((0, len(grid))), np.zeros((0, grid.shape[1]))) for grid in grids
            ]
            own = Rows(empty, mine, self.width)

        # A sample's inputs are saved for its first row on each rank, and serve the rows that follow.
        starts_own_sample = np.diff(own.samples, prepend=-1)
        samples = np.cumsum(self.bands.joined(starts_own_sample)) - 1
        own_samples = samples[mine[starts_own_sample == 1]]
        arrays: Arrays = {"samples": samples, "grids": len(grids)}
        for number, (grid, outputs, inputs) in enumerate(own.factors):
            arrays[f"{number}/grid"] = grid
            arrays[f"{number}/outputs"] = by_rows(outputs, mine, self.bands.count)
            arrays[f"{number}/inputs"] = by_rows(inputs, own_samples, samples[-1] + 1)
        return arrays

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix) -> "Factor":
        order = K.shape[0]
        samples = archive.indices("samples", (None,), archive.nbytes)
        bands = Bands(len(samples), K.comm)
        own_samples, sample_of_own_row = np.unique(samples[bands.mine], return_inverse=True)
        factors = []
        for number in range(archive.count("grids")):
            grid = archive.indices(f"{number}/grid", (None, None), order)
            units, features = grid.shape
            outputs = archive.rows(f"{number}/outputs", (len(samples), units), bands.mine)
            inputs = archive.rows(f"{number}/inputs", (samples.max(initial=0) + 1, features), own_samples)
            factors.append(RowFactors(grid, K.xp.asarray(outputs), K.xp.asarray(inputs)))
        if len(bands.mine) == 0:
            return cls.of(K, bands, None)
        return cls.of(K, bands, Rows(factors, sample_of_own_row, order))
