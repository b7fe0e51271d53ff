"""The Jacobian of a low-rank model: a row for each observed cell, then one for each parameter's penalty."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, namespace, scipy_module, to_host
from gnopt.kernels.sparse_sweep import VALUES, row_of_each, sweep, with_values
from gnopt.matrices.base import Request
from gnopt.matrices.jacobian import Jacobian


class FactorJacobian(Jacobian):
    """The parameters are an (m + n) × k grid: the matrix's rows, then its columns.

    A change (dU, dV) changes cell (i, j) by dU[i]·partners[m + j] + partners[i]·dV[j]. Each cell is weighted
    by ``roots``, a sparse matrix, and each parameter by ``slopes``. ``penalties`` is the diagonal below.
    """

    def __init__(self, roots: Any, partners: Array, slopes: Array, penalties: Array) -> None:
        super().__init__((roots.nnz + partners.size, partners.size), np.float64, namespace(partners))
        self._roots, self._partners, self._slopes, self._penalties = roots, partners, slopes, penalties
        self._left, self._right = np.split(partners, [roots.shape[0]])

    def apply(self, vectors: Array) -> Array:
        images = self.xp.empty((vectors.shape[1], self.shape[0]))
        for image, v in zip(images, vectors.T, strict=True):
            rows, cols = np.split(v.reshape(self._slopes.shape) * self._slopes, [len(self._left)])
            pair = np.hstack([rows, self._left]), np.hstack([self._right, cols])
            image[:] = np.concatenate(
                [sweep(VALUES, self._roots, *pair, self._roots.data), self._penalties.ravel() * v]
            )
        return images.T

    def apply_transpose(self, vectors: Array) -> Array:
        cells, own = np.split(vectors, [self._roots.nnz])
        pulled = [
            (self._slopes * spread(self._roots, self._roots.data * u, self._partners)).ravel()
            for u in cells.T
        ]
        return self.xp.stack(pulled).T + self._penalties.reshape(-1, 1) * own

    def columns(self, indices: Indices) -> Array:
        return self._sparse_columns(indices).toarray()

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        blocks = (self._sparse_columns(rows).T @ self._sparse_columns(cols) for rows, cols in requests)
        return np.concatenate([block.toarray().ravel() for block in blocks])

    def gram_diagonal(self) -> Array:
        squares = spread(self._roots, self._roots.data**2, self._partners**2)
        return (squares * self._slopes**2 + self._penalties**2).ravel()

    def unit_grids(self) -> list[Indices]:
        return [np.arange(self.shape[1]).reshape(self._partners.shape)]

    def unit_blocks(self) -> list[Array]:
        partners, rank = self._partners, self._partners.shape[1]
        blocks = np.stack(
            [spread(self._roots, self._roots.data**2, partners * partners[:, [a]]) for a in range(rank)], 1
        )
        blocks *= self._slopes[:, None] * self._slopes[:, :, None]
        blocks[:, np.arange(rank), np.arange(rank)] += self._penalties**2
        return [blocks]

    @cached_property
    def _incidence(self) -> Any:
        """For each row and each column of the matrix, its cells, each with the number of its partner."""
        rows, cols, cells = (
            to_host(row_of_each(self._roots)),
            to_host(self._roots.indices) + len(self._left),
            np.arange(self._roots.nnz),
        )
        places = np.concatenate([rows, cols]), np.tile(cells, 2)
        return scipy.sparse.csr_array(
            (np.concatenate([cols, rows]), places), (len(self._partners), len(cells))
        )

    def _sparse_columns(self, indices: Indices) -> Any:
        units, sides = np.divmod(indices, self._partners.shape[1])
        met, every = self._incidence[units].tocoo(), np.arange(len(indices))
        values = (
            self._roots.data[met.col]
            * self._partners[met.data, sides[met.row]]
            * self._slopes.ravel()[indices[met.row]]
        )
        places = np.concatenate([met.col, self._roots.nnz + indices]), np.concatenate([met.row, every])
        return scipy_module("sparse", values).csc_array(
            (np.concatenate([values, self._penalties.ravel()[indices]]), tuple(map(self.xp.asarray, places))),
            (self.shape[0], len(indices)),
        )


def spread(pattern: Any, values: Array, partners: Array) -> Array:
    """For each row and then each column, the sum over its cells of the value times the cell's partner."""
    T, m = with_values(pattern, values, copy=False), pattern.shape[0]
    return np.concatenate([T @ partners[m:], T.T @ partners[:m]])
