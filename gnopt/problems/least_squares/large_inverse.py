"""Solves with a Jacobian that is too large for an SVD, and what they tell of its null space.

For a random z, the v that best fits Av ≈ Az misses z by a random vector of A's null space. A few of those
show which parameters the data leave open. As many as are independent give the null space's dimension.

A large null space is counted otherwise. With a small shift δ, log det(AᵀA + δI) holds a term log δ for each
of its dimensions, and the other terms hardly change with δ.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.errors import ConvergenceError
from gnopt.matrices.explicit_jacobians import ExplicitJacobian, SparseJacobian
from gnopt.optimize.sparse.iteration import ConjugateGradients, Task
from gnopt.optimize.sparse.system import SparseSolver, SparseSystem
from gnopt.problems.least_squares.scales import or_one

# As for an SVD: singular values within this many roundings of J are none, and a parameter is open if the
# null space holds this share of its squared unit vector.
_RANK_MARGIN = 10
_NULL_SHARE = 1e-10
# The share of a solve's decrease that may be left. A variance is right to about this.
_TOLERANCE = 1e-10
_MOST_ITERATIONS = 20_000
# Each pass over a null vector removes the error of the one before. It is done when it changes by this little.
_MOST_PASSES = 8
_SETTLED = 1e-7
# One random null vector could miss a parameter by chance. Up to the second many are drawn for the rank.
_FEWEST_PROBES = 3
_MOST_PROBES = 24
# The lesser of the two shifts that count a large null space, in multiples of the least that rounding allows.
_COUNTING_SHIFT = 1e3


class NullSpace(NamedTuple):
    """``is_open`` marks the parameters that it moves. The ``rank`` is A's, and may be only an estimate."""

    is_open: Array
    rank: int
    is_rank_exact: bool


class LargeInverse:
    """The pseudo-inverse of A's ``columns``, a mask. ``rounding`` is the relative error of A.

    A sparse A is in canonical form, and needs the ``solver`` of its pattern.
    """

    def __init__(
        self, A: ExplicitJacobian, columns: Array, rounding: float, solver: SparseSolver | None
    ) -> None:
        self.A = A
        norms = A.column_norms()
        self._columns = columns
        self._moves = columns & (norms > 0)
        self._norms = or_one(norms)
        self._shifts = (_RANK_MARGIN * rounding * self._norms) ** 2
        self._solver = solver
        self._system = None
        if isinstance(A, SparseJacobian) and solver is not None:
            self._system = SparseSystem(solver, A.values, norms, columns, _MOST_ITERATIONS)

    def fit(self, b: Array) -> Array:
        """Return a v that minimises ‖b − Av‖."""
        if self._system is None:
            return self._iterated(-b, np.zeros(len(self._norms)))
        return self._checked(self._system.solve(-b, self._shifts, _TOLERANCE))

    def projected(self, b: Array) -> Array:
        """Return the part of b in A's range."""
        return self.A.apply(self.fit(b))

    def sensitivity(self, j: int) -> Array:
        """Return A(AᵀA)⁻¹eⱼ, the derivative of the fit's entry j by b. That parameter must not be open."""
        unit = np.zeros(len(self._norms))
        unit[j] = self._norms[j]  # In the parameter's own units, the squares could overflow.
        if self._system is None:
            v = self._iterated(np.zeros(self.A.shape[0]), unit)
        else:
            v = self._checked(self._system.solve_normal(unit, self._shifts, _TOLERANCE))
        return self.A.apply(v) / self._norms[j]

    @cached_property
    def null_space(self) -> NullSpace:
        rng = np.random.default_rng(0)
        probes: list[Array] = []
        vectors = []
        dimension = 0
        while len(probes) < _FEWEST_PROBES or dimension == len(probes) < _MOST_PROBES:
            probes.append(rng.standard_normal(len(self._norms)) * self._moves)
            vectors.append(self._null_part(probes[-1]))
            dimension = int(np.linalg.matrix_rank(np.array(vectors), tol=100 * _NULL_SHARE**0.5))

        is_exact = dimension < len(probes)
        if not is_exact:
            counted = self._counted_dimension()
            is_exact = counted is not None
            # Otherwise it is the trace of the projector on the null space, by Hutchinson's estimate.
            dimension = max(dimension, counted or round(np.vdot(probes, vectors) / len(probes)))
        has_null_component = np.mean(np.square(vectors), axis=0) > _NULL_SHARE
        is_open = self._columns & (has_null_component | ~self._moves)
        return NullSpace(is_open, min(int(self._moves.sum()) - dimension, self.A.shape[0]), is_exact)

    def _null_part(self, z: Array) -> Array:
        """Return z's part in the null space, where both are in the units that give the columns norm 1."""
        for _ in range(_MOST_PASSES):
            explained = self._norms * self.fit(self.A.apply(z / self._norms))
            z = z - explained
            if min(abs(explained).max(), abs(z).max()) < _SETTLED:
                break
        return z

    def _counted_dimension(self) -> int | None:
        if self._system is None or self._solver is None:
            return None
        shifts = _COUNTING_SHIFT * self._solver.normal.least_shift * self._norms**2
        lesser = self._system.log_determinant(shifts)
        greater = self._system.log_determinant(math.e * shifts)
        if lesser is None or greater is None:
            return None
        return round(greater - lesser)

    def _iterated(self, b: Array, pull: Array) -> Array:
        def precondition(gradient: Array) -> Array:
            return self._moves * gradient / self._norms**2

        task = Task(b, pull, self._shifts, _TOLERANCE)
        iteration = ConjugateGradients(self.A, self._norms, task, precondition, is_close=False)
        if not iteration.converges_by(_MOST_ITERATIONS):
            raise _unconverged()
        return iteration.v

    def _checked(self, v: Array) -> Array:
        if self._system is not None and not self._system.has_converged:
            raise _unconverged()
        return v


def _unconverged() -> ConvergenceError:
    return ConvergenceError(
        f"a solve for the standard errors did not converge in {_MOST_ITERATIONS:,} iterations; the Jacobian "
        "is too ill-conditioned for them, and is not sparse or has a factor that does not fit the memory"
    )
