"""A sparse Cholesky factor, as an approximation that is exact."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse, is_device
from gnopt.checks import require_memory
from gnopt.errors import InputError
from gnopt.kernels.sparse_cholesky import solve_backward, solve_forward
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, gaussian, peak
from gnopt.solvers.base import Method
from gnopt.solvers.cholesky import estimated_rounding, has_lost_pivot
from gnopt.solvers.packed_cholesky import least_jitter
from gnopt.solvers.saved.archive import Archive, Arrays, reported_as_damage
from gnopt.solvers.sparse.analysis import ENTRY_BYTES, inverse_of, ordered_triangle
from gnopt.solvers.sparse.ldl import LIBRARY_ENTRY_BYTES, Parts, SparseLDL
from gnopt.threads import threaded_map


class Factor(NamedTuple):
    """L in compressed columns, each of which begins with its diagonal entry."""

    starts: Indices
    rows: Array
    values: Array


def factorized(S: Sparse, damping: float, entries: float) -> tuple[Indices, Sparse, Factor, float]:
    """Return what ``SparseDirect`` holds of S + (λ + jitter)·I, with the least jitter that works.

    S is symmetric, in compressed rows, and its factor is expected to have about this many entries.
    """
    require_memory((LIBRARY_ENTRY_BYTES + ENTRY_BYTES) * entries, "computing the sparse factor")
    diagonal = S.diagonal()
    # The ones keep each entry of the diagonal stored, at the end of its column.
    upper = (scipy.sparse.tril(S, -1, "csr") + scipy.sparse.eye_array(len(diagonal), format="csr")).T
    upper.sort_indices()
    found: list[Parts] = []

    def succeeds(jitter: Any) -> bool:
        upper.data[upper.indptr[1:] - 1] = diagonal + (damping + jitter)
        parts = SparseLDL().factorize(upper)
        if parts is not None:
            found.append(parts)
        return parts is not None

    jitter = float(least_jitter(succeeds, peak(diagonal)))
    ordering = found[0].ordering.astype(np.intp)
    return ordering, ordered_triangle(S, ordering), _cholesky_form(found[0]), jitter


def _cholesky_form(parts: Parts) -> Factor:
    """Return (I + lower)·√pivots."""
    lower = parts.lower
    columns = np.arange(len(parts.pivots))
    starts = lower.indptr + np.arange(len(columns) + 1)
    rows = np.insert(lower.indices.astype(np.uint32), lower.indptr[:-1], columns)
    values = np.insert(lower.data, lower.indptr[:-1], 1)
    values *= np.repeat(np.sqrt(parts.pivots), np.diff(starts))
    return Factor(starts, rows, values)


class SparseDirect(Approximation):
    """P = K + λI, with P[ordering][:, ordering] = LLᵀ. K's ``triangle`` in that order serves another λ."""

    def __init__(
        self,
        K: Matrix,
        damping: float,
        built_by: Method,
        ordering: Indices,
        triangle: Sparse,
        factor: Factor,
        jitter: float,
    ) -> None:
        super().__init__(K, damping, built_by)
        self._ordering = ordering
        self._triangle = triangle
        self._factor = factor
        self._jitter = jitter
        self._diagonal_of_l = factor.values[factor.starts[:-1]]
        self.is_singular = jitter > 0 or has_lost_pivot(self._diagonal_of_l**2, triangle.diagonal())
        self.is_exact = not self.is_singular

    def apply(self, vectors: Array) -> Array:
        return self._in_own_order(self._lower @ (self._lower.T @ vectors[self._ordering]))

    def apply_inverse(self, vectors: Array) -> Array:
        whitened = self._solved(solve_forward, vectors[self._ordering])
        return self._in_own_order(self._solved(solve_backward, whitened))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self._in_own_order(self._lower @ gaussian(self.matrix, rng, self.shape[0], count))

    def redamped(self, damping: float) -> "SparseDirect":
        places = inverse_of(self._ordering)
        ordered = self._triangle + scipy.sparse.tril(self._triangle, -1).T
        S = scipy.sparse.csr_array(ordered)[places][:, places]
        held = factorized(S, damping, len(self._factor.values))
        return SparseDirect(self.matrix, damping, self.built_by, *held)

    def logdet(self) -> float:
        return 2 * float(np.log(self._diagonal_of_l).sum())

    def rounding_error(self) -> float:
        return self.matrix.comm.decide(self._rounding_error)

    @cached_property
    def _rounding_error(self) -> float:
        return estimated_rounding(lambda b: self._solved(solve_forward, b), self._triangle.diagonal())

    @property
    def nbytes(self) -> int:
        triangle = self._triangle
        parts = (*self._factor, triangle.indptr, triangle.indices, triangle.data, self._ordering)
        return sum(part.nbytes for part in parts)

    @property
    def _lower(self) -> Sparse:
        starts, rows, values = self._factor
        return scipy.sparse.csc_array((values, rows, starts), self.shape)

    def _solved(self, solve: Any, vectors: Array) -> Array:
        """Return the columns after one of the triangular solves, which may overwrite them."""
        columns = np.asfortranarray(vectors)
        threaded_map(lambda column: solve(*self._factor, column), list(columns.T))
        return columns

    def _in_own_order(self, vectors: Array) -> Array:
        """Return the rows in K's order, from that of the elimination."""
        result = np.empty_like(vectors)
        result[self._ordering] = vectors
        return result

    # Saving and loading

    def to_arrays(self) -> Arrays:
        return {
            "sparse/ordering": self._ordering,
            "sparse/matrix/counts": np.diff(self._triangle.indptr),
            "sparse/matrix/indices": self._triangle.indices,
            "sparse/matrix/values": self._triangle.data,
            "sparse/factor/counts": np.diff(self._factor.starts),
            "sparse/factor/indices": self._factor.rows,
            "sparse/factor/values": self._factor.values,
            "sparse/jitter": self._jitter,
        }

    @classmethod
    def from_arrays(cls, archive: Archive, K: Matrix, damping: float, built_by: Method) -> "SparseDirect":
        if is_device(K.xp):
            raise InputError(f"{archive.path} holds a sparse factor, which works only on the CPU")
        order = K.shape[0]
        ordering = archive.indices("sparse/ordering", (order,), order)
        starts, columns, values = _compressed(archive, "sparse/matrix", order)
        triangle = scipy.sparse.csr_array((values, columns, starts), K.shape)
        starts, rows, values = _compressed(archive, "sparse/factor", order)

        # The kernels follow these indices without testing them.
        with reported_as_damage(archive.path):
            if np.bincount(ordering).max() > 1 or scipy.sparse.triu(triangle, 1).nnz:
                raise ValueError("the ordering repeats an index, or the matrix is not a lower triangle")
            if not (np.diff(starts) > 0).all():
                raise ValueError("a column of the factor has no diagonal entry")
        factor = Factor(starts, rows.astype(np.uint32), values)
        return cls(K, damping, built_by, ordering, triangle, factor, archive.number("sparse/jitter"))


def _compressed(archive: Archive, name: str, order: int) -> tuple[Indices, Indices, Array]:
    """Return the starts, indices and values of a saved matrix."""
    starts = np.append(0, np.cumsum(archive.indices(f"{name}/counts", (order,), order + 1)))
    shape = (int(starts[-1]),)
    return starts, archive.indices(f"{name}/indices", shape, order), archive.array(f"{name}/values", shape)
