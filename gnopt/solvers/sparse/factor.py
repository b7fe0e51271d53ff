"""A sparse Cholesky factor, as an approximation that is exact."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse, is_device
from gnopt.checks import require_memory
from gnopt.errors import InputError
from gnopt.kernels.sparse_cholesky import factorize_rows, solve_backward, solve_forward
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, gaussian, peak
from gnopt.solvers.base import Method
from gnopt.solvers.cholesky import estimated_rounding, has_lost_pivot, least_jitter
from gnopt.solvers.saved.archive import Archive, Arrays, reported_as_damage
from gnopt.solvers.sparse.analysis import Tree, pattern_of
from gnopt.threads import threaded_map


class Factor(NamedTuple):
    """L in compressed columns, each of which begins with its diagonal entry."""

    starts: Indices
    rows: Array
    values: Array


def factorized(triangle: Sparse, tree: Tree, damping: float) -> tuple[Factor, float]:
    """Return the factor of S + (λ + jitter)·I, given S's lower triangle, and the least jitter that works."""
    require_memory(tree.cost.nbytes, "the sparse factor")
    starts = np.append(0, np.cumsum(tree.counts))
    factor = Factor(starts, np.empty(starts[-1], np.uint32), np.empty(starts[-1]))
    rows = (*pattern_of(triangle), triangle.data)

    def succeeds(jitter: Any) -> bool:
        return factorize_rows(*rows, damping + jitter, tree.parents, *factor)

    return factor, float(least_jitter(succeeds, peak(triangle.diagonal())))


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
        factor, jitter = factorized(self._triangle, Tree.of(self._triangle), damping)
        return SparseDirect(
            self.matrix, damping, self.built_by, self._ordering, self._triangle, factor, jitter
        )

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
