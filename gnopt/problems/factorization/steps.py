"""A damped Gauss-Newton step, by conjugate gradients on vectors that the ranks divide between them.

Each rank holds only its own units' entries of every vector, so no work on the parameters is repeated. An
iteration makes four MPI calls: two of the size of V in the product, and two for inner products. The
preconditioner is each unit's own block of K, and needs none.
"""

from functools import cached_property

import numpy as np

from gnopt.backend import Array, dots, namespace, to_host
from gnopt.kernels.sparse_sweep import VALUES, sweep
from gnopt.matrices.base import Costs, Matrix, without_overflow
from gnopt.optimize.problem import Step
from gnopt.optimize.systems import truncated_step
from gnopt.problems.factorization.blocks import outer_triangles, parameter_blocks
from gnopt.problems.factorization.share import Share, Sides
from gnopt.solvers import cg
from gnopt.solvers.approximation import first_nonzero
from gnopt.solvers.kronecker import eigh_in_pieces


class DividedCurvature(Matrix):
    """K, for vectors and images of only this rank's parameters. It is no matrix to hand to other solvers.

    ``curvatures`` has a number for each cell. A score's derivative by one of its factors is in ``partners``.
    ``slopes`` is the grid of the factors' derivatives by their parameters, and ``penalties`` that of what
    K has on its diagonal besides the cells' terms.
    """

    def __init__(
        self, share: Share, curvatures: Array, partners: Sides, slopes: Array, penalties: Array
    ) -> None:
        super().__init__(slopes.size, np.float64, Costs(0, 0), namespace(slopes), share.comm)
        self.share = share
        self.curvatures = curvatures
        self.partners = partners
        self.slopes = slopes
        self.penalties = penalties

    def descend(self, gradient: Array, damping: float, looseness: float) -> Step:
        """Return this rank's entries of the step, which may leave the share ``looseness`` of its decrease."""
        values, vectors = self._block_spectra
        damped_values = values + damping

        def precondition(residual: Array) -> Array:
            in_basis = residual.reshape(damped_values.shape) @ vectors
            return ((in_basis / damped_values) @ vectors.mT).reshape(-1, 1)

        own_peak = float(abs(gradient).max()) if gradient.size else 0.0
        peak = first_nonzero(self.comm.largest(own_peak), 1.0)
        return truncated_step(_DividedDampedMatrix(self, damping), precondition, gradient, peak, looseness)

    def own_product(self, vector: Array) -> Array:
        """Return K·v, of shape (own parameters, 1) like v."""
        width = self.slopes.shape[1]
        grid = vector.reshape(self.slopes.shape)
        change = self.share.sides(grid * self.slopes)
        # dU·Vᵀ + U·dVᵀ = [U dU]·[dV V]ᵀ, which takes one sweep over the cells.
        left, right = self._doubled_partners
        left[:, width:] = change.left
        right[:, :width] = change.right
        terms = sweep(VALUES, self.share.cells, left, right, self.curvatures)
        image = self.slopes * self.share.partner_sums(terms, self.partners) + self.penalties * grid
        return image.reshape(-1, 1)

    def _product(self, vectors: Array) -> Array:
        return self.xp.hstack([self.own_product(vector) for vector in vectors.T])

    def own_diagonal(self) -> Array:
        squares = Sides(self.partners.left**2, self.partners.right**2)
        return (self.share.partner_sums(self.curvatures, squares) * self.slopes**2 + self.penalties).ravel()

    @cached_property
    def _doubled_partners(self) -> Sides:
        """[U U] and [V V], of which each product overwrites a half."""
        return Sides(*(np.hstack([side, side]) for side in self.partners))

    @cached_property
    def _block_spectra(self) -> tuple[Array, Array]:
        """The eigenvalues, of shape (units, 1, k), and eigenvectors of the blocks. They serve any damping."""
        triangles = self.share.partner_sums(self.curvatures, Sides(*map(outer_triangles, self.partners)))
        with self.comm.together():
            values, vectors = eigh_in_pieces(self, parameter_blocks(triangles, self.slopes, self.penalties))
        return self.xp.maximum(values, 0)[:, None], vectors


class _DividedDampedMatrix(cg.DampedMatrix):
    """K + λI, with inner products that add up the ranks' parts."""

    K: DividedCurvature

    def undamped(self, vectors: Array) -> Array:
        return self.K.own_product(vectors)

    def times(self, vectors: Array) -> Array:
        # An overflow is left to show in the inner products, where every rank sees it.
        return self.K.own_product(vectors) + self.damping * vectors

    def agreed(self, vectors: Array) -> Array:
        return vectors

    def dots(self, *pairs: tuple[Array, Array]) -> Array:
        own_parts = self.K.xp.stack([dots(a, b, -2) for a, b in pairs])
        return without_overflow(self.K.comm.sum(to_host(own_parts)))

    def dot(self, a: Array, b: Array) -> Array:
        return self.dots((a, b))[0]

    def dot_of_agreed(self, a: Array, b: Array) -> Array:
        return self.dot(a, b)  # Each rank has other entries.
