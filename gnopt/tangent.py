"""The tangent kernel Θ = JJᵀ of a model, whose Gauss-Newton matrix under the squared loss is JᵀJ.

A product is J·(Jᵀ·U). An entry is the inner product of two rows of J, which is cheap where rows are kept in
factored form (``matrices.rows``). With ranks, each has the rows of its own samples: the rows for a block's
columns go to every rank, and each rank computes the block's rows that are its own.

Jacot, Gabriel and Hongler, "Neural tangent kernel: convergence and generalization in neural networks", 2018.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import PANEL_ENTRIES, Array, Indices, batches
from gnopt.curvature.matrix import GaussNewton
from gnopt.losses.standard import SquaredForAnyTargets
from gnopt.matrices.base import Costs, Matrix, Request
from gnopt.matrices.rows import Rows
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.models import gauss_newton

_LIVE_COPIES = 4
"""A block holds rows for each of its two sides, and stacking the panels' rows copies them. A product holds
about as many arrays of p × columns numbers."""

_TYPICAL_SIDE = 256
"""Solvers read blocks of about this side, whose entries share the cost of making their rows."""

_DIAGONAL_SIDE = 32
"""The diagonal is read from blocks, whose other entries are wasted, so they are small."""


def tangent_kernel(
    model: Any, data: Any, *, comm: Any = None, memory_budget: int | None = None
) -> "TangentKernel":
    """Θ = JJᵀ, of order samples × outputs, for the derivative J of the model's outputs by its parameters.

    Rows run sample by sample, with the output's index fastest. The arguments are those of ``gauss_newton``,
    and any labels in the data are ignored. With ``comm``, each rank passes its own samples, and Θ has those
    of all the ranks, in rank order.
    """
    K = gauss_newton(
        model, data, SquaredForAnyTargets(), reduction="sum", comm=comm, memory_budget=memory_budget
    )
    return TangentKernel(K)


class _Piece(NamedTuple):
    """Some rows of J, and their ``places`` along one side of a block."""

    places: slice
    rows: Rows


class TangentKernel(Matrix):
    """AAᵀ, for the A of K = AᵀA. Besides what K keeps, it works within about K's ``memory_budget``."""

    def __init__(self, K: GaussNewton) -> None:
        self._K = K
        self._whole = WholeJacobian(K)
        self._own_rows = self._whole.own_rows

        numbers = max(K.memory_budget // K.dtype.itemsize, PANEL_ENTRIES) // _LIVE_COPIES
        row_numbers = K.jacobian.row_numbers()
        # The ranks' budgets may differ, but they must take the same steps.
        self._rows_at_once = max(1, K.comm.decide(numbers // row_numbers))
        self._vectors_at_once = max(1, K.comm.decide(numbers // K.shape[0]))

        row_cost = K.costs.product / K.samples  # A row takes two passes over one sample.
        entry_cost = row_numbers + 2 * row_cost / min(self._rows_at_once, _TYPICAL_SIDE)
        super().__init__(self._whole.row_count, K.dtype, Costs(K.costs.product, entry_cost), K.xp, K.comm)
        self.rounding = K.rounding

    def _in_float64(self) -> "TangentKernel":
        return TangentKernel(self._K.in_float64())

    def _product(self, vectors: Array) -> Array:
        runs = batches(vectors.shape[1], self._vectors_at_once)
        return self.xp.hstack([self._product_with_few(vectors[:, run]) for run in runs])

    def _product_with_few(self, vectors: Array) -> Array:
        """Each factor takes one sum over the ranks. In the second, a rank's term is zero in others' rows."""
        own = self._whole.own
        shaped_like_result = self.xp.empty((own.shape[1], vectors.shape[1]), self.dtype)
        in_parameters = self.comm.sum_of(
            lambda: own.apply_transpose(vectors[self._own_rows]), like=shaped_like_result
        )

        def own_images() -> Array:
            images = self.xp.zeros(vectors.shape, self.dtype)
            images[self._own_rows] = own.apply(in_parameters)
            return images

        return self.comm.sum_of(own_images, like=vectors)

    def _diagonal(self) -> Array:
        return self.comm.join_of(self._own_diagonal)

    def _own_diagonal(self) -> Array:
        own = self._whole.own
        squared_norms = [self.xp.zeros(0, self.dtype)]  # A rank may have no samples.
        for run in batches(own.shape[0], self._rows_at_once):
            rows = own.rows(np.arange(run.start, run.stop))
            for part in batches(len(rows), _DIAGONAL_SIDE):
                few = rows[part]
                squared_norms.append(few.inner_products(few).diagonal().copy())
        return self.xp.concatenate(squared_norms)

    def _tiles(self, requests: Sequence[Request]) -> list[Array]:
        return [self._tile(rows, cols) for rows, cols in requests]

    def _tile(self, rows: Indices, cols: Indices) -> Array:
        if len(cols) > len(rows):  # Both routes do the least work with the shorter side across.
            return self._tile(cols, rows).T
        # J gives its rows in increasing order.
        down, row_places = np.unique(rows, return_inverse=True)
        across, col_places = np.unique(cols, return_inverse=True)

        # Costs, in passes over one sample. Products win if rows are too long to hold and samples are few.
        by_rows = len(across) + len(down) * math.ceil(len(across) / self._rows_at_once)
        by_products = len(across) * self._K.samples
        if by_products < by_rows:
            (tile,) = super()._tiles([(down, across)])
        else:
            tile = self._tile_from_rows(down, across)
        return tile[np.ix_(row_places, col_places)]

    def _tile_from_rows(self, down: Indices, across: Indices) -> Array:
        """Return the block at these increasing indices."""
        tile = self.xp.zeros((len(down), len(across)), self.dtype)
        for run in batches(len(across), self._rows_at_once):
            self._fill_own_rows(tile[:, run], down, across[run])
        return self.comm.sum(tile, copy=False)

    def _fill_own_rows(self, strip: Array, down: Indices, across: Indices) -> None:
        """Write this rank's rows of a block that has so few columns that their rows of J can be held."""
        with self.comm.together():
            own_across = [self._piece(across, places) for places in self._own_places(across)]
        of_ranks = self.comm.gather_large(own_across)
        all_across = [piece for pieces in of_ranks for piece in pieces]

        def fill(left: _Piece) -> None:
            for right in all_across:
                strip[left.places, right.places] = left.rows.inner_products(right.rows)

        is_on_diagonal = np.array_equal(down, across)
        with self.comm.together():
            for places in self._own_places(down):
                fill(own_across[0] if is_on_diagonal else self._piece(down, places))

    def _own_places(self, indices: Indices) -> list[slice]:
        """Return where this rank's rows are among increasing indices, in runs that are few enough to hold."""
        first, stop = np.searchsorted(indices, [self._own_rows.start, self._own_rows.stop]).tolist()
        runs = batches(stop - first, self._rows_at_once)
        return [slice(first + run.start, first + run.stop) for run in runs]

    def _piece(self, indices: Indices, places: slice) -> _Piece:
        return _Piece(places, self._whole.own.rows(indices[places] - self._own_rows.start))
