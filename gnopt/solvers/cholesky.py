"""What a Cholesky factor gives: solves, products, a determinant and an estimate of its own rounding.

``Cholesky`` is the factor in one process, from ``packed_cholesky``. ``divided_cholesky`` has that of ranks.

Higham, "Accuracy and Stability of Numerical Algorithms", 2002, for the rounding.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gnopt.backend import Array, namespace, on_device
from gnopt.solvers.packed_cholesky import (
    CholeskyState,
    diagonal_of,
    factorize_packed,
    panels_of,
    set_diagonal,
)
from gnopt.solvers.saved.archive import Arrays
from gnopt.solvers.triangular import inverse_of_lower, solve_lower

FACTOR_ROUNDING = 16 * float(np.finfo(np.float64).eps)
"""The relative rounding of forming a matrix and factorising it. It is a few ε in practice; this has room."""

_PIVOT_ROUNDING = 1e-15
"""A pivot is wrong by up to about this share of its diagonal entry, times the order."""

_ROUNDING_PROBES = 16
"""They give the sum within about a third, and only its order of magnitude matters."""

_ROUNDING_SEED = np.random.SeedSequence(0, spawn_key=[3])
"""No plain seed leads to this stream, so the probes are independent of any simulated data."""


class CholeskyFactor(ABC):
    """LLᵀ = S + what was added + ``jitter``·I, where the jitter makes up for rounding. S is kept too."""

    jitter: Array | float
    diagonal_of_s: Array
    _diagonal_of_l: Array

    @abstractmethod
    def refactored(self, added: Array | float) -> "CholeskyFactor":
        """Return the factorisation of the same S with something else added."""

    @abstractmethod
    def rescaled(self, scales: Array, added: float) -> "CholeskyFactor":
        """Return the factorisation of D·S·D + ``added``·I for D = diag(scales). S is one matrix."""

    @abstractmethod
    def to_arrays(self) -> Arrays:
        """Return what a file keeps. S is one matrix."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it holds on this rank."""

    @abstractmethod
    def whiten(self, b: Array) -> Array:
        """Return L⁻¹·b."""

    @abstractmethod
    def solve_whitened(self, x: Array) -> Array:
        """Return L⁻ᵀ·x."""

    @abstractmethod
    def solve_own_rows(self, own_b: Array) -> Array:
        """Return this rank's rows of (LLᵀ)⁻¹·b, given its rows of b."""

    @abstractmethod
    def quick_solver(self, tolerance: float) -> Callable[[Array], Array]:
        """Return a ``solve_own_rows`` for many calls, which may leave a residual of ``tolerance``·‖x‖."""

    @abstractmethod
    def color(self, z: Array) -> Array:
        """Return L·z."""

    @abstractmethod
    def product(self, vectors: Array) -> Array:
        """Return LLᵀ·V."""

    def solve(self, b: Array) -> Array:
        """Return (LLᵀ)⁻¹·b."""
        return self.solve_whitened(self.whiten(b))

    def group_forms(self, b: Array, size: int) -> Array:
        """Return Cᵀ(LLᵀ)⁻¹C for each ``size`` adjacent columns C, as (groups, size, size) in float64."""
        whitened = grouped(self.whiten(b), size)
        return whitened @ whitened.mT

    def logdet(self) -> float:
        return 2 * float(namespace(self._diagonal_of_l).log(self._diagonal_of_l).sum())

    def pivots(self) -> Array:
        """Return the squares of L's diagonal: the variance of each index given those before it."""
        return self._diagonal_of_l**2

    def is_singular(self) -> bool:
        """Return whether it took a jitter, or a pivot is no more than the rounding of its diagonal entry."""
        return bool(self.jitter > 0) or has_lost_pivot(self.pivots(), self.diagonal_of_s)

    def rounding_error(self) -> float:
        """Return ``estimated_rounding``. S is one matrix."""
        return estimated_rounding(self.whiten, self.diagonal_of_s)


class Cholesky(CholeskyFactor):
    """The factor of a whole matrix, or of each in a stack. The arguments are ``factorize_packed``'s."""

    def __init__(self, S: Array, added: Array | float, scale: Array | float | None = None) -> None:
        self._take_over(factorize_packed(S, added, scale))

    @classmethod
    def restored(cls, state: CholeskyState) -> "Cholesky":
        """Return the factorisation that has this ``state``, without factorising again."""
        factor = cls.__new__(cls)
        factor._take_over(state)
        return factor

    def _take_over(self, state: CholeskyState) -> None:
        self.state = state
        self.jitter = state.jitter
        self.diagonal_of_s = state.diagonal_of_s
        self._packed = state.packed
        self._diagonal_of_l = diagonal_of(state.packed)

    def refactored(self, added: Array | float) -> "Cholesky":
        S = self._packed.copy()
        set_diagonal(S, self.diagonal_of_s)
        return Cholesky(S, added, self.state.scale)

    def rescaled(self, scales: Array, added: float) -> "Cholesky":
        S = self._packed * scales
        S *= scales[:, None]
        set_diagonal(S, self.diagonal_of_s * scales**2)
        return Cholesky(S, added)

    def to_arrays(self) -> Arrays:
        return self.state.to_arrays(np.arange(len(self._packed)))

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes + self.diagonal_of_s.nbytes + self._diagonal_of_l.nbytes

    def whiten(self, b: Array) -> Array:
        return solve_lower(self._packed, b)

    def solve_whitened(self, x: Array) -> Array:
        return solve_lower(self._packed, x, transposed=True)

    def solve_own_rows(self, own_b: Array) -> Array:
        return self.solve(own_b)

    def quick_solver(self, tolerance: float) -> Callable[[Array], Array]:
        if not on_device(self._packed):
            return self.solve
        # A GPU does a triangular solve step after step, several times as slowly as a product.
        inverse = inverse_of_lower(self._packed)
        return lambda b: inverse.T @ (inverse @ b)

    def color(self, z: Array) -> Array:
        pieces = [self._rows_of_l(rows) @ z[..., : rows.stop, :] for rows in panels_of(self._packed)]
        return namespace(z).concatenate(pieces, axis=-2)

    def product(self, vectors: Array) -> Array:
        halfway = namespace(vectors).zeros_like(vectors)  # Lᵀ·V
        for rows in panels_of(self._packed):
            halfway[..., : rows.stop, :] += self._rows_of_l(rows).mT @ vectors[..., rows, :]
        return self.color(halfway)

    def _rows_of_l(self, rows: slice) -> Array:
        return namespace(self._packed).tril(self._packed[..., rows, : rows.stop], rows.start)


def grouped(columns: Array, size: int) -> Array:
    """Return the n × k columns as rows in float64, of shape (k / size, size, n)."""
    length, count = columns.shape
    return columns.T.astype(np.float64, copy=False).reshape(count // size, size, length)


def has_lost_pivot(pivots: Array, diagonal: Array) -> bool:
    """Return whether a pivot is no more than the rounding of its entry on S's diagonal."""
    return bool((pivots <= _PIVOT_ROUNDING * diagonal.shape[-1] * diagonal).any())


def estimated_rounding(whiten: Callable[[Array], Array], diagonal: Array) -> float:
    """Return an estimate of the relative error of LLᵀ in its worst direction, and so of its logdet's.

    Entry (i, j) is rounded by about ε·√(SᵢᵢSⱼⱼ), which moves both by up to ε·Σ Sᵢᵢ·((LLᵀ)⁻¹)ᵢᵢ. That sum
    is estimated from random probes. ``whiten`` applies L⁻¹, and ``diagonal`` is S's.
    """
    draws = np.random.default_rng(_ROUNDING_SEED).standard_normal((len(diagonal), _ROUNDING_PROBES))
    probes = namespace(diagonal).asarray(draws) * abs(diagonal[:, None]) ** 0.5
    amplification = float((whiten(probes) ** 2).sum()) / _ROUNDING_PROBES
    return FACTOR_ROUNDING * amplification
