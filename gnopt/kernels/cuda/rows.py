"""One vector times rows in factored form, as a preconditioner needs it in every iteration on a GPU.

In each layer, a row of B is the outer product of its own outputs g and its sample's inputs x, laid out on the
layer's grid of parameters (``matrices.rows``). With W the part of v on that grid,

    (B·v)[row] = Σ over layers of gᵀ(W·x),        Bᵀ·u on the grid = Σ over samples of (Σ u[row]·g)·xᵀ.

Each takes one cuBLAS product a layer, and two kernels for all the layers together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.kernels.cuda.launch import WARP, blocks_for, launch


class _Layer(NamedTuple):
    """The two spans are its parts of the array of all grids, and of the array of all (samples, units)."""

    outputs: Array
    inputs: Array
    grid_span: slice
    sample_span: slice

    def grid(self, grids: Array) -> Array:
        return grids[self.grid_span].reshape(-1, self.inputs.shape[1])

    def by_sample(self, values: Array) -> Array:
        return values[self.sample_span].reshape(len(self.inputs), -1)


class FactoredRows:
    """B, from each layer's grid, outputs and inputs, and each row's sample. Each parameter is in one grid.

    It holds addresses on the device, so it must not be copied or saved.
    """

    def __init__(self, factors: Sequence[tuple[Indices, Array, Array]], samples: Indices) -> None:
        self._xp = xp = namespace(factors[0][1])
        self._dtype = factors[0][1].dtype
        self._layers = []
        self._order = 0
        self._entries_by_sample = 0
        for grid, outputs, inputs in factors:
            grid_span = slice(self._order, self._order + grid.size)
            sample_span = slice(self._entries_by_sample, self._entries_by_sample + len(inputs) * len(grid))
            self._layers.append(_Layer(xp.ascontiguousarray(outputs), inputs, grid_span, sample_span))
            self._order = grid_span.stop
            self._entries_by_sample = sample_span.stop

        table = [_table_row(layer) for layer in self._layers]
        self._table = xp.asarray(np.array(table, np.int64))
        self._places = xp.asarray(np.concatenate([grid.ravel() for grid, _, _ in factors]), np.int64)
        self._samples = xp.asarray(samples, np.int64)
        self._first_rows = xp.asarray(np.searchsorted(samples, np.arange(samples[-1] + 2)), np.int64)

    def apply(self, v: Array) -> Array:
        """Return B·v in B's dtype, of shape (r, 1), for v of shape (p, 1)."""
        xp = self._xp
        v = xp.ascontiguousarray(v, np.float64)
        grids = xp.empty(self._order, self._dtype)
        self._launch("to_grids", self._order, v, self._places, self._order, grids)

        images = xp.empty(self._entries_by_sample, self._dtype)
        for layer in self._layers:
            xp.matmul(layer.inputs, layer.grid(grids).T, out=layer.by_sample(images))

        rows = len(self._samples)
        result = xp.empty((rows, 1), self._dtype)
        table = (self._table, len(self._layers))
        self._launch("sum_over_units", WARP * rows, *table, images, self._samples, rows, result)
        return result

    def remainder(self, v: Array, u: Array, divisor: float) -> Array:
        """Return (v − Bᵀ·u)/divisor in float64, shaped like v."""
        xp = self._xp
        v = xp.ascontiguousarray(v, np.float64)
        u = xp.ascontiguousarray(u, self._dtype)
        samples = len(self._first_rows) - 1
        sums = xp.empty(self._entries_by_sample, self._dtype)
        table = (self._table, len(self._layers))
        self._launch("sum_over_rows", WARP * samples, *table, u, self._first_rows, samples, sums)

        grids = xp.empty(self._order, self._dtype)
        for layer in self._layers:
            xp.matmul(layer.by_sample(sums).T, layer.inputs, out=layer.grid(grids))

        result = xp.empty(v.shape)
        self._launch(
            "subtract_grids", self._order, v, grids, self._places, self._order, float(divisor), result
        )
        return result

    def _launch(self, kernel: str, threads: int, *arguments: Any) -> None:
        launch(f"rows.{kernel}", blocks_for(threads), *arguments, REAL=self._dtype)


def _table_row(layer: _Layer) -> tuple[int, int, int]:
    """Return a ``Layer`` of rows.cu."""
    outputs: Any = layer.outputs
    return outputs.data.ptr, outputs.shape[1], layer.sample_span.start
