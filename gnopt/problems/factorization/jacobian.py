"""The Jacobian of a low-rank model: a row for each observed cell, then one for each parameter's penalty."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse, namespace, scipy_module, to_host
from gnopt.kernels.sparse_sweep import VALUES, row_of_each, sweep, with_values
from gnopt.matrices.base import Request
from gnopt.matrices.jacobian import Jacobian, sparse_gram_entries
from gnopt.problems.factorization.blocks import outer_triangles, parameter_blocks


class FactorJacobian(Jacobian):
    """The parameters are an (m + n) × k grid, whose units are the matrix's rows and then its columns.

    A change (dU, dV) changes the score of cell (i, j) by dU[i]·partners[m + j] + partners[i]·dV[j].
    ``roots`` is a sparse matrix with the square root of each cell's curvature, which weights its row.
    ``slopes`` is the derivative of each factor's entry by its parameter, which weights its column.
    ``penalty_roots`` is the diagonal of the rows below the cells'. Those two are grids, like ``partners``.
    A rank has the rows of its own cells, and those of the penalties of the parameters ``penalized``.
    """

    def __init__(
        self, roots: Sparse, partners: Array, slopes: Array, penalty_roots: Array, penalized: slice
    ) -> None:
        rows = roots.nnz + penalized.stop - penalized.start
        super().__init__((rows, partners.size), np.float64, namespace(partners))
        self._roots = roots
        self._partners = partners
        self._slopes = slopes
        self._penalized = penalized
        self._penalty_roots = self.xp.zeros(partners.size)
        self._penalty_roots[penalized] = penalty_roots.ravel()[penalized]

    def apply(self, vectors: Array) -> Array:
        m = self._roots.shape[0]
        cells = self._roots.nnz
        images = self.xp.empty((vectors.shape[1], self.shape[0]))
        for image, v in zip(images, vectors.T, strict=True):
            change = v.reshape(self._slopes.shape) * self._slopes
            # dU·Vᵀ + U·dVᵀ = [dU U]·[V dV]ᵀ, which takes one sweep over the cells.
            left = np.hstack([change[:m], self._partners[:m]])
            right = np.hstack([self._partners[m:], change[m:]])
            image[:cells] = sweep(VALUES, self._roots, left, right, self._roots.data)
            image[cells:] = (self._penalty_roots * v)[self._penalized]
        return images.T

    def apply_transpose(self, vectors: Array) -> Array:
        cells = self._roots.nnz
        from_cells = []
        for u in vectors[:cells].T:
            sums = partner_sums(self._roots, self._roots.data * u, self._partners)
            from_cells.append((self._slopes * sums).ravel())
        images = self.xp.stack(from_cells).T
        images[self._penalized] += self._penalty_roots[self._penalized, None] * vectors[cells:]
        return images

    def columns(self, indices: Indices) -> Array:
        return self._sparse_columns(indices).toarray()

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        return sparse_gram_entries(self._sparse_columns, requests)

    def gram_diagonal(self) -> Array:
        squares = partner_sums(self._roots, self._roots.data**2, self._partners**2)
        return (squares * self._slopes**2).ravel() + self._penalty_roots**2

    def unit_grids(self) -> list[Indices]:
        return [np.arange(self.shape[1]).reshape(self._partners.shape)]

    def unit_blocks(self) -> list[Array]:
        """A unit's block is Σ curvature·partner·partnerᵀ over its cells, plus its penalties."""
        triangles = partner_sums(self._roots, self._roots.data**2, outer_triangles(self._partners))
        penalties = self._penalty_roots.reshape(self._slopes.shape) ** 2
        return [parameter_blocks(triangles, self._slopes, penalties)]

    @cached_property
    def _partner_units(self) -> Sparse:
        """A units × cells matrix on the host. For each cell of a unit, it holds the cell's other unit."""
        row_units = to_host(row_of_each(self._roots))
        column_units = to_host(self._roots.indices) + self._roots.shape[0]
        units = np.concatenate([row_units, column_units])
        other_units = np.concatenate([column_units, row_units])
        cells = np.tile(np.arange(self._roots.nnz), 2)
        return scipy.sparse.csr_array((other_units, (units, cells)), (len(self._partners), self._roots.nnz))

    def _sparse_columns(self, indices: Indices) -> Sparse:
        """Return ``A[:, indices]``. A column has an entry for each cell of its unit, and its penalty."""
        units, components = np.divmod(indices, self._partners.shape[1])
        found = self._partner_units[units].tocoo()
        columns = found.row
        cells = found.col
        partners = self._partners[found.data, components[columns]]
        cell_entries = self._roots.data[cells] * partners * self._slopes.ravel()[indices[columns]]

        with_penalty = np.flatnonzero((self._penalized.start <= indices) & (indices < self._penalized.stop))
        penalty_rows = self._roots.nnz + indices[with_penalty] - self._penalized.start
        entries = np.concatenate([cell_entries, self._penalty_roots[indices[with_penalty]]])
        entry_rows = self.xp.asarray(np.concatenate([cells, penalty_rows]))
        entry_columns = self.xp.asarray(np.concatenate([columns, with_penalty]))
        shape = (self.shape[0], len(indices))
        return scipy_module("sparse", entries).csc_array((entries, (entry_rows, entry_columns)), shape)


def partner_sums(pattern: Sparse, values: Array, partners: Array) -> Array:
    """Return, for each row and then each column, the sum over its cells of value × the cell's partner."""
    T = with_values(pattern, values, copy=False)
    m = pattern.shape[0]
    return np.concatenate([T @ partners[m:], T.T @ partners[:m]])
