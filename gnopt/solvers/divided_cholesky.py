"""A Cholesky factorisation that ranks divide, held as the inverse factor U = L⁻ᵀ.

A triangular solve passes from rank to rank, with a call for each band. But (LLᵀ)⁻¹ = UUᵀ is two products.
If each rank has some rows of U and the same rows of b, then y = Uᵀb is one sum over the ranks, and its own
rows of Uy need no call at all.

Such a solve is as accurate as a triangular one in the norm of LLᵀ, but its residual can be larger, by up to
the root of the condition number. The Woodbury identity needs a small residual, which one step of iterative
refinement gives, for two more sums.

L itself is not kept. What needs it takes it from S instead, since LLᵀ = S + μI and L = (S + μI)·U.

Druinsky and Toledo, "How accurate is inv(A)*b?", 2012.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.solvers.approximation import peak
from gnopt.solvers.bands import Bands
from gnopt.solvers.cholesky import Cholesky, CholeskyFactor, grouped
from gnopt.solvers.grid_cholesky import inverse_of_upper, upper_factor
from gnopt.solvers.packed_cholesky import CholeskyState, least_jitter
from gnopt.solvers.saved.archive import Archive, Arrays
from gnopt.solvers.strips import Triangle

_RESIDUAL_PROBES = 16
"""So many underestimate a norm by half about once in a thousand times, at worst."""


class DividedCholesky(CholeskyFactor):
    """LLᵀ = S + (``added`` + ``jitter``)·I. Its methods are collective.

    S is given as its ``diagonal``, and a triangle with zeros from the diagonal down, which is only read.
    """

    def __init__(self, above_diagonal: Triangle, diagonal: Array, added: float, scale: float) -> None:
        self._above_diagonal = above_diagonal
        self._bands = above_diagonal.bands
        self._comm = self._bands.comm
        self._scale = scale
        self.diagonal_of_s = diagonal
        R, self.jitter = _factor_with_least_jitter(above_diagonal, diagonal, added, scale)
        self._diagonal_of_sum = diagonal + self.jitter + added
        self._diagonal_of_l = R.diagonal()
        self._inverse = inverse_of_upper(R)

    def refactored(self, added: Array | float) -> "DividedCholesky":
        return DividedCholesky(self._above_diagonal, self.diagonal_of_s, float(added), self._scale)

    def rescaled(self, scales: Array, added: float) -> "DividedCholesky":
        diagonal = self.diagonal_of_s * scales**2
        return DividedCholesky(self._above_diagonal.scaled(scales), diagonal, added, peak(diagonal))

    def to_arrays(self) -> Arrays:
        """A file has L, whatever the ranks, so this factorises again."""
        S = self._above_diagonal
        R = upper_factor(S.with_diagonal(self._diagonal_of_sum))
        assert R is not None
        packed = R.own_transposed_rows()
        for strip in S.strips:
            packed[strip.band.local, strip.cols] += strip.entries
        return CholeskyState(packed, self.diagonal_of_s, self._scale, self.jitter).to_arrays(self._bands.mine)

    @property
    def nbytes(self) -> int:
        return self._inverse.nbytes + self._above_diagonal.nbytes + 3 * self.diagonal_of_s.nbytes

    def rounding_error(self) -> float:
        return self._comm.decide(super().rounding_error())

    def solve(self, b: Array) -> Array:
        return self._bands.joined(self.solve_own_rows(b[self._bands.mine]))

    def solve_own_rows(self, own_b: Array) -> Array:
        own_x = self._unrefined(own_b)
        return own_x + self._unrefined(own_b - self._own_product(own_x))

    def group_forms(self, b: Array, size: int) -> Array:
        """A whitened b would do for the forms themselves, but the Woodbury identity cancels their digits."""
        own_b = b[self._bands.mine]
        own_x = self.solve_own_rows(own_b)
        forms = self._comm.sum(grouped(own_b, size) @ grouped(own_x, size).mT, copy=False)
        return (forms + forms.mT) / 2

    def quick_solver(self, tolerance: float) -> Callable[[Array], Array]:
        if self._unrefined_residual <= tolerance:
            return self._unrefined
        return self.solve_own_rows

    def _unrefined(self, own_b: Array) -> Array:
        """Return this rank's rows of UUᵀ·b, in one sum."""
        return self._inverse.own_product(self._whiten_own_rows(own_b))

    @cached_property
    def _unrefined_residual(self) -> float:
        """An estimate of ‖C − C·UUᵀ·C‖_F for C = LLᵀ, which bounds the residual of ``_unrefined`` over ‖x‖.

        Its square is the mean of the squared residuals for b = Cz, where z is standard normal.
        """
        S = self._above_diagonal
        draws = np.random.default_rng(0).standard_normal((self._bands.count, _RESIDUAL_PROBES))
        own_b = self._own_product(S.xp.asarray(draws[self._bands.mine], S.dtype))
        own_residual = own_b - self._own_product(self._unrefined(own_b))
        own_squares = to_host(own_residual).astype(np.float64) ** 2
        return math.sqrt(self._comm.total(float(own_squares.sum())) / _RESIDUAL_PROBES)

    def _own_product(self, own_x: Array) -> Array:
        """Return this rank's rows of LLᵀ·x, given its rows of x, in one sum."""
        S = self._above_diagonal
        mine = self._bands.mine
        terms = S.xp.zeros((2, self._bands.count, own_x.shape[1]), own_x.dtype)
        terms[0, mine] = own_x
        terms[1] = S.own_transposed_product(own_x)
        x, from_below_diagonal = self._comm.sum(terms, copy=False)
        return S.own_product(x) + from_below_diagonal[mine] + self._diagonal_of_sum[mine, None] * own_x

    def whiten(self, b: Array) -> Array:
        return self._whiten_own_rows(b[self._bands.mine])

    def _whiten_own_rows(self, own_b: Array) -> Array:
        return self._comm.sum(self._inverse.own_transposed_product(own_b), copy=False)

    def solve_whitened(self, x: Array) -> Array:
        return self._bands.joined(self._inverse.own_product(x))

    def color(self, z: Array) -> Array:
        return self.product(self.solve_whitened(z))

    def product(self, vectors: Array) -> Array:
        mine = self._bands.mine
        own_term = self._above_diagonal.own_transposed_product(vectors[mine])
        own_term[mine] += self._above_diagonal.own_product(vectors)
        return self._comm.sum(own_term, copy=False) + self._diagonal_of_sum[:, None] * vectors


def factorized(S: Triangle, added: float) -> CholeskyFactor:
    """Return LLᵀ = S + ``added``·I, on any number of ranks. It takes over the symmetric S."""
    if S.bands.comm.size == 1:
        return Cholesky(S.strips[0].entries, added)
    diagonal = S.diagonal()
    return DividedCholesky(_above_diagonal(S), diagonal, added, peak(diagonal))


def pivots_of(S: Triangle, added: float) -> Array:
    """Return ``factorized(S, added).pivots()``, for which ranks need no inverse."""
    if S.bands.comm.size == 1:
        return factorized(S, added).pivots()
    diagonal = S.diagonal()
    R, _ = _factor_with_least_jitter(S, diagonal, added, peak(diagonal))
    return R.diagonal() ** 2


def loaded_cholesky(archive: Archive, added: float, bands: Bands, xp: Any) -> CholeskyFactor:
    """Return the saved factorisation of S + ``added``·I. Ranks need U, and so factorise again."""
    state = CholeskyState.from_arrays(archive, bands.count, bands.mine, xp)
    if bands.comm.size == 1:
        return Cholesky.restored(state)
    S = _above_diagonal(Triangle.of_rows(bands, state.packed))
    diagonal, scale, jitter = state.diagonal_of_s, float(state.scale), float(state.jitter)
    del state  # This frees the whole rows.
    factor = DividedCholesky(S, diagonal, added + jitter, scale)
    factor.jitter += jitter
    return factor


def _factor_with_least_jitter(
    S: Triangle, diagonal: Array, added: float, scale: float
) -> tuple[Triangle, Array | float]:
    """Return Lᵀ and the jitter, for the S that has this diagonal. S stays as it is."""
    attempts = []

    def succeeds(jitter: Array | float) -> bool:
        attempts.append(upper_factor(S.with_diagonal(diagonal + jitter + added)))
        return attempts[-1] is not None

    jitter = least_jitter(succeeds, scale)
    return cast(Triangle, attempts[-1]), jitter


def _above_diagonal(S: Triangle) -> Triangle:
    """Zero the triangle from its diagonal down, in place."""
    for strip in S.strips:
        strip.square[...] = S.xp.triu(strip.square, 1)
    return S
