"""Cholesky factorisations of many matrices with one pattern: dense and banded by LAPACK, sparse by QDLDL.

A matrix is given by its upper triangle in compressed columns, with sorted indices and all of its diagonal.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from scipy.linalg import blas, lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from gnopt.backend import Array, Indices, Sparse
from gnopt.matrices.explicit_jacobians import with_values
from gnopt.optimize.sparse.patterns import major_indices, symmetrized
from gnopt.solvers.sparse.analysis import Analysis, Tree, inverse_of
from gnopt.solvers.sparse.ldl import LIBRARY_ENTRY_BYTES, SparseLDL
from gnopt.threads import serial_blas

_DENSE_SPEED = 16
"""LAPACK does this many multiply-adds in the time of one on scattered entries."""

_BAND_SPEED = 8
"""The same in a band of some hundreds."""

_FULL_ENOUGH = 3
"""A triangle or band with at most this many places for each entry is factorised as it stands."""

_SMALL_WORK = 1e6
"""A dense factorisation that takes this little is over before a sparse one has found its order."""

_SEARCH_WORK = 150
"""For each entry, to make the graph, search it for a separator and order it as a band."""

_DENSEST_ORDERED = 0.05
"""A fuller triangle fills in anyway, and its minimum degree order takes as long as its dense factor."""

_THREADED_WORK = 1e8
_THREADED_WIDTH = 500
"""BLAS's threads pay from this work on, in a matrix or band this wide. Below, they spin and hinder ours."""

_SPARSE_ENTRY_WORK = 10
"""QDLDL's work for each entry of the factor, besides the multiply-adds: it walks the elimination tree."""

_SMALL_ORDER = 15_000
_SMALL_ENTRIES = 200_000
"""Up to this size, counting the fill of a plane graph would take as long as several factorisations."""


class Cholesky(ABC):
    """``work`` is that of a factorisation, and ``entries`` are those of the factor."""

    work: float
    entries: float
    entry_bytes = 8

    @abstractmethod
    def factorize(self, values: Array) -> Array | None:
        """Factorise the matrix with these values. Return the pivots, or None if it is not definite."""

    @abstractmethod
    def solve(self, b: Array) -> Array:
        """Return the solution for the matrix that was factorised last."""

    def _blas_threads(self, width: int) -> AbstractContextManager[object]:
        is_large = self.work >= _THREADED_WORK and width >= _THREADED_WIDTH
        return nullcontext() if is_large else serial_blas()


class DenseCholesky(Cholesky):
    def __init__(self, triangle: Sparse) -> None:
        self._triangle = triangle
        order = triangle.shape[0]
        self.work = order**3 / 6 / _DENSE_SPEED
        self.entries = order**2

    def factorize(self, values: Array) -> Array | None:
        self._factor = with_values(self._triangle, values).toarray(order="F")
        with self._blas_threads(len(self._factor)):
            self._factor, failure = lapack.dpotrf(self._factor, clean=False, overwrite_a=True)
        return None if failure else self._factor.diagonal() ** 2

    def solve(self, b: Array) -> Array:
        if not len(b):
            return b
        return blas.dtrsv(self._factor, blas.dtrsv(self._factor, b, trans=True))


class BandedCholesky(Cholesky):
    """Of the matrix with its indices in this ``ordering``."""

    def __init__(self, triangle: Sparse, ordering: Indices) -> None:
        order = len(ordering)
        self._ordering = ordering
        self._positions = inverse_of(ordering)
        rows = self._positions[triangle.indices]
        columns = self._positions[major_indices(triangle)]
        distances = abs(rows - columns)
        self._width = int(distances.max()) + 1
        self._places = np.minimum(rows, columns) * self._width + distances
        self.entries = order * self._width
        self.work = self.entries * (1 + self._width / 2 / _BAND_SPEED)

    def factorize(self, values: Array) -> Array | None:
        self._factor = np.zeros((len(self._ordering), self._width))
        self._factor.ravel()[self._places] = values
        with self._blas_threads(self._width):
            self._factor, failure = lapack.dpbtrf(self._factor.T, lower=True, overwrite_ab=True)
        return None if failure else self._factor[0] ** 2

    def solve(self, b: Array) -> Array:
        return lapack.dpbtrs(self._factor, b[self._ordering], lower=True)[0][self._positions]


class SparseCholesky(Cholesky):
    """``counts`` are the entries expected in each column of the factor. The first factor corrects them."""

    entry_bytes = LIBRARY_ENTRY_BYTES

    def __init__(self, triangle: Sparse, counts: Array) -> None:
        self._triangle = triangle
        self._ldl = SparseLDL()
        self._expect(counts)

    def factorize(self, values: Array) -> Array | None:
        parts = self._ldl.factorize(with_values(self._triangle, values))
        if parts is None:
            return None
        self._expect(np.diff(parts.lower.indptr) + 1)
        return parts.pivots

    def solve(self, b: Array) -> Array:
        return self._ldl.solve(b)

    def _expect(self, counts: Array) -> None:
        self.entries = float(counts.sum())
        self.work = float(np.square(counts, dtype=float).sum() / 2 + _SPARSE_ENTRY_WORK * self.entries)


def choice_of_cholesky(triangle: Sparse, most_bytes: float) -> Iterator[float | Cholesky]:
    """Yield the least work that a factorisation may take, and at last the quickest that fits, if any does.

    Each takes longer to find than the one before, and a caller who has that may no longer want it.
    """
    order = triangle.shape[0]
    dense = DenseCholesky(triangle)
    candidates: list[Cholesky] = [dense]
    full_entries = _FULL_ENOUGH * triangle.nnz
    bandwidth = (np.arange(order) - triangle.indices[triangle.indptr[:-1]]).max(initial=0)
    if order and order * bandwidth <= full_entries:
        candidates.append(BandedCholesky(triangle, np.arange(order)))
    elif dense.work > _SMALL_WORK and dense.entries / 2 > full_entries:
        yield _SEARCH_WORK * triangle.nnz
        graph = symmetrized(triangle)
        analysis = Analysis(graph)
        if order <= _SMALL_ORDER and triangle.nnz <= _SMALL_ENTRIES and analysis.is_plane:
            candidates = [SparseCholesky(triangle, np.diff(triangle.indptr))]
        elif analysis.guess.nbytes <= most_bytes:
            yield max(analysis.separator**3 / 6 / _BAND_SPEED, _SEARCH_WORK * triangle.nnz)
            band = BandedCholesky(triangle, reverse_cuthill_mckee(graph, symmetric_mode=True))
            candidates.append(band)
            if band.entries > full_entries and triangle.nnz < _DENSEST_ORDERED * dense.entries / 2:
                candidates.append(SparseCholesky(triangle, Tree.of(analysis.triangle, most_bytes).counts))

    fitting = [each for each in candidates if each.entries * each.entry_bytes <= most_bytes]
    if fitting:
        yield min(fitting, key=lambda each: each.work)
