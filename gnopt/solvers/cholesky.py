"""A Cholesky factorisation by bands of rows, which keeps its matrix in the factor's free triangle.

For each band k in turn, with the columns of L before it known,

    L_kk·L_kkᵀ = S_kk − Σ_{j<k} L_kj·L_kjᵀ,        L_ik = (S_ik − Σ_{j<k} L_ij·L_kjᵀ)·L_kk⁻ᵀ  for i > k.

S_kk and L_kk are called the band's corner. The upper triangle of S is only read, so a new damping needs no
second copy of S. Ranks divide the bands. On one rank, LAPACK takes a small matrix whole, and bands keep a
large one clear of a crash in OpenBLAS, whose threaded factorisation fails from about order 16,000.

Golub and Van Loan, "Matrix Computations", 2013, for the block algorithm.
Higham, "Accuracy and Stability of Numerical Algorithms", 2002, for its rounding.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gnopt.backend import Array, batches, cholesky, namespace, scipy_module
from gnopt.errors import InputError
from gnopt.solvers.approximation import peak
from gnopt.solvers.bands import Band, Bands
from gnopt.solvers.saved.archive import Archive, Arrays, by_rows
from gnopt.threads import serial_blas

_JITTERS = (0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4)
"""From about the rounding of float64 to beyond that of float32. A matrix that needs more is indefinite."""

FACTOR_ROUNDING = 16 * float(np.finfo(np.float64).eps)
"""The relative rounding of forming a matrix and factorising it. It is a few ε in practice; this has room."""

_PIVOT_ROUNDING = 1e-15
"""A pivot is wrong by up to about this share of its diagonal entry, times the order."""

_LARGEST_LAPACK_ORDER = 12_288
"""Well below the order at which OpenBLAS crashes."""

_LARGEST_SERIAL_ORDER = 1024
"""Threads save a smaller factorisation a few milliseconds, and then spin against those of K for longer."""

_MIRRORED_ROWS = 256
"""A transposition of so many rows stays in the cache."""

_LARGEST_DIRECT_INVERSE = 4096
"""Up to this order, the work on the zeros takes a GPU about a millisecond, and is not worth more launches."""

_ROUNDING_PROBES = 16
"""They give the sum within about a third, and only its order of magnitude matters."""

_ROUNDING_SEED = np.random.SeedSequence(0, spawn_key=[3])
"""No plain seed leads to this stream, so the probes are independent of any simulated data."""


class CholeskyState(NamedTuple):
    """All that a factorisation holds. ``packed`` has L from the diagonal down, and S above it."""

    packed: Array
    diagonal_of_s: Array
    scale: Array | float
    jitter: Array | float = 0.0


class IndefiniteError(InputError):
    """No jitter of the size of a rounding makes the matrix definite."""


class Cholesky:
    """LLᵀ = S + ``added``, a number times the identity or a matrix. It takes over the array S.

    S is this rank's rows of ``bands``, or else a whole matrix or a stack of them. Where rounding has made the
    sum indefinite, ``jitter``·I is added too: the least power of 100, times ``scale`` (by default S's largest
    diagonal entry), that works.
    """

    def __init__(
        self, S: Array, added: Array | float, scale: Array | float | None = None, bands: Bands | None = None
    ) -> None:
        self._take_over(S, bands)
        self._diagonal_of_s = self._bands.diagonal(S)
        self._scale = peak(self._diagonal_of_s) if scale is None else scale
        self.jitter = self._factorize_with_least_jitter(added)
        self._prepare_solves()

    def _take_over(self, S: Array, bands: Bands | None) -> None:
        self._packed = S  # L from the diagonal down, and S above it.
        self._xp = namespace(S)
        self._bands = (bands or Bands(S.shape[-1])).for_namespace(self._xp)
        self._comm = self._bands.comm
        self._on_diagonal = (..., np.arange(S.shape[-2]), self._bands.mine)

    def _prepare_solves(self) -> None:
        S = self._packed
        self._diagonal_of_l = self._bands.diagonal(S)
        # With ranks, a solve waits on each corner in turn, so they keep contiguous copies of theirs.
        self._corners: dict[int, Array] = {}
        if self._comm.size > 1:
            self._corners = {rows.start: S[local, rows].copy() for rows, _, local in self._bands}

    def refactored(self, added: Array | float) -> "Cholesky":
        """Return the factorisation of the same S with something else added."""
        S = self._packed.copy()
        S[self._on_diagonal] = self._diagonal_of_s[..., self._bands.mine]
        return Cholesky(S, added, self._scale, self._bands)

    def rescaled(self, scales: Array, added: float) -> "Cholesky":
        """Return the factorisation of D·S·D + ``added``·I for D = diag(scales). S is one matrix."""
        S = self._packed * scales
        S *= scales[self._bands.mine, None]
        S[self._on_diagonal] = (self._diagonal_of_s * scales**2)[self._bands.mine]
        return Cholesky(S, added, bands=self._bands)

    # Saving and loading

    @property
    def state(self) -> CholeskyState:
        return CholeskyState(self._packed, self._diagonal_of_s, self._scale, self.jitter)

    @classmethod
    def restored(cls, state: CholeskyState, bands: Bands | None = None) -> "Cholesky":
        """Return the factorisation that has this ``state``, without factorising again."""
        factor = cls.__new__(cls)
        factor._take_over(state.packed, bands)
        factor._diagonal_of_s = state.diagonal_of_s
        factor._scale = state.scale
        factor.jitter = state.jitter
        factor._prepare_solves()
        return factor

    def to_arrays(self) -> Arrays:
        """Return the arrays of the factorisation of one matrix, not of a stack."""
        return {
            "cholesky/factor": by_rows(self._packed, self._bands.mine, self._bands.count),
            "cholesky/diagonal": self._diagonal_of_s,
            "cholesky/scale": self._scale,
            "cholesky/jitter": self.jitter,
        }

    @classmethod
    def from_arrays(cls, archive: Archive, bands: Bands, xp: Any) -> "Cholesky":
        order = bands.count
        state = CholeskyState(
            packed=xp.asarray(archive.rows("cholesky/factor", (order, order), bands.mine)),
            diagonal_of_s=xp.asarray(archive.array("cholesky/diagonal", (order,))),
            scale=archive.number("cholesky/scale"),
            jitter=archive.number("cholesky/jitter"),
        )
        return cls.restored(state, bands)

    # What the factor tells

    @property
    def nbytes(self) -> int:
        parts = (self._packed, self._diagonal_of_s, self._diagonal_of_l, *self._corners.values())
        return sum(part.nbytes for part in parts)

    def logdet(self) -> float:
        return 2 * float(self._xp.log(self._diagonal_of_l).sum())

    def pivots(self) -> Array:
        """Return the squares of L's diagonal: the variance of each index given those before it."""
        return self._diagonal_of_l**2

    def is_singular(self) -> bool:
        """Return whether it took a jitter, or a pivot is no more than the rounding of its diagonal entry."""
        return bool(self.jitter > 0) or has_lost_pivot(self.pivots(), self._diagonal_of_s)

    def rounding_error(self) -> float:
        """Return ``estimated_rounding``. S is one matrix, not a stack."""
        return self._comm.decide(estimated_rounding(self.whiten, self._diagonal_of_s))

    # Solves and products

    def solve(self, b: Array) -> Array:
        """Return (LLᵀ)⁻¹·b."""
        return self.solve_whitened(self.whiten(b))

    def solve_by_products(self) -> Callable[[Array], Array]:
        """Return a ``solve`` that multiplies by L⁻¹ and L⁻ᵀ, at the price of forming L⁻¹ first.

        A GPU does a triangular solve step after step, several times as slowly as a product.
        """
        if self._comm.size > 1:
            return self.solve
        inverse = inverse_of_lower(self._packed)
        return lambda b: inverse.T @ (inverse @ b)

    def solve_whitened(self, x: Array) -> Array:
        """Return L⁻ᵀ·x. With ranks, x is overwritten."""
        L = self._packed
        if self._comm.size == 1:
            return solve_lower(L, x, transposed=True)
        for band in reversed(self._bands):
            below = slice(band.local.stop, None)
            from_later_rows = self._comm.sum(L[below, band.rows].T @ x[self._bands.mine[below]])
            piece = x[band.rows] - from_later_rows
            if band.owner == self._comm.rank:
                piece = solve_lower(self._corners[band.rows.start], piece, transposed=True)
            x[band.rows] = self._comm.broadcast(piece, band.owner)
        return x

    def whiten(self, b: Array) -> Array:
        """Return L⁻¹·b."""
        L = self._packed
        if self._comm.size == 1:
            return solve_lower(L, b)
        x = b.copy()
        own_b = b[self._bands.mine]
        for rows, owner, local in self._bands:
            if owner == self._comm.rank:
                x[rows] = solve_lower(self._corners[rows.start], own_b[local])
            x[rows] = self._comm.broadcast(x[rows], owner)
            own_b[local.stop :] -= L[local.stop :, rows] @ x[rows]
        return x

    def color(self, z: Array) -> Array:
        """Return L·z."""
        pieces = [self._rows_of_l(band) @ z[..., : band.rows.stop, :] for band in self._bands]
        return self._bands.joined(self._xp.concatenate(pieces, axis=-2))

    def product(self, vectors: Array) -> Array:
        """Return LLᵀ·V."""
        own_vectors = vectors[..., self._bands.mine, :]
        halfway = self._xp.zeros_like(vectors)  # Lᵀ·V
        for band in self._bands:
            halfway[..., : band.rows.stop, :] += self._rows_of_l(band).mT @ own_vectors[..., band.local, :]
        return self.color(self._comm.sum(halfway))

    def _rows_of_l(self, band: Band) -> Array:
        return self._xp.tril(self._packed[..., band.local, : band.rows.stop], band.rows.start)

    # The factorisation

    def _factorize_with_least_jitter(self, added: Array | float) -> Array | float:
        shift = 0.0
        matrix = None
        if np.ndim(added) == 0:
            shift = float(added)
        else:
            matrix = self._xp.asarray(added)

        own_diagonal = self._diagonal_of_s[..., self._bands.mine]

        def succeeds(jitter: Array | float) -> bool:
            self._packed[self._on_diagonal] = own_diagonal + jitter + shift
            return self._factorize(matrix)

        return least_jitter(succeeds, self._scale)

    def _factorize(self, added: Array | None) -> bool:
        """Write L, one band of columns after another, and return whether the matrix is positive definite."""
        packed = self._packed
        if added is None and self._suits_lapack():
            return self._factorize_in_place()

        # The corners of this rank that are still to come, each less what the columns so far explain of it.
        waiting = [
            (band, self._corner_of_sum(band, added)) for band in self._bands if band.owner == self._comm.rank
        ]
        for band in self._bands:
            # The owner factorises its corner and sends the band to all, who fill in their rows below it.
            if band.owner == self._comm.rank:
                band_rows = self._with_corner_factorized(band, waiting.pop(0)[1])
            else:
                height = band.rows.stop - band.rows.start
                band_rows = self._xp.empty((height, packed.shape[-1]), packed.dtype)
            band_rows = self._comm.broadcast(band_rows, band.owner)
            if self._xp.isnan(band_rows[..., 0, band.rows.start]).any():
                return False

            self._fill_below(band, band_rows, added)
            for later_band, corner in waiting:
                new_columns = packed[..., later_band.local, band.rows]
                corner -= new_columns @ new_columns.mT
        return True

    def _suits_lapack(self) -> bool:
        packed = self._packed
        is_whole = self._comm.size == 1 and self._xp is np and packed.ndim == 2
        return is_whole and packed.flags.c_contiguous and 0 < len(packed) <= _LARGEST_LAPACK_ORDER

    def _factorize_in_place(self) -> bool:
        """Mirror S below its diagonal, where LAPACK replaces it by L. That is twice as quick as bands."""
        packed = self._packed
        for rows in batches(len(packed), _MIRRORED_ROWS):
            corner = packed[rows, rows]
            np.copyto(corner, corner.T, where=np.tri(len(corner), k=-1, dtype=bool))
            packed[rows.stop :, rows] = packed[rows, rows.stop :].T
        potrf = scipy.linalg.get_lapack_funcs("potrf", [packed])
        with serial_blas() if len(packed) <= _LARGEST_SERIAL_ORDER else nullcontext():
            _, failure = potrf(packed.T, lower=False, overwrite_a=True, clean=False)
        return failure == 0 and not np.isnan(packed.diagonal()).any()

    def _corner_of_sum(self, band: Band, added: Array | None) -> Array:
        corner = self._packed[..., band.local, band.rows]
        if added is None:
            return corner.copy()
        return corner + added[..., band.rows, band.rows]

    def _with_corner_factorized(self, band: Band, corner: Array) -> Array:
        """Write L_kk into the band, or NaN to tell the other ranks of a failure. Return the band's rows."""
        band_rows = self._packed[..., band.local, :]
        lower = cholesky(corner.mT)  # Only the upper triangle of the corner is sure to be filled.
        in_triangle = self._xp.tri(band_rows.shape[-2], dtype=bool)
        self._xp.copyto(band_rows[..., band.rows], np.nan if lower is None else lower, where=in_triangle)
        return band_rows

    def _fill_below(self, band: Band, band_rows: Array, added: Array | None) -> None:
        """Write L_ik for this rank's rows i below band k, whose rows hold L_kj, L_kk and S_ki."""
        later_rows = self._bands.mine[band.local.stop :]
        if len(later_rows) == 0:
            return
        below = self._packed[..., band.local.stop :, :]
        earlier = slice(band.rows.start)
        panel = band_rows.take(self._xp.asarray(later_rows), axis=-1)
        if added is not None:
            panel += added[..., band.rows, band.rows.stop :]
        panel -= band_rows[..., earlier] @ below[..., earlier].mT
        below[..., band.rows] = solve_lower(band_rows[..., band.rows], panel).mT


def least_jitter(succeeds: Callable[[Array | float], bool], scale: Array | float) -> Array | float:
    """Return the least addition to the diagonal with which a factorisation ``succeeds``."""
    for share in _JITTERS:
        if succeeds(share * scale):
            return share * scale
    raise IndefiniteError("K is not positive semidefinite: a block of it has a negative eigenvalue")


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


def inverse_of_lower(lower: Array) -> Array:
    """Return L⁻¹, reading only the lower triangle of L.

    Of L = [[A, 0], [C, D]] it is [[A⁻¹, 0], [−D⁻¹·C·A⁻¹, D⁻¹]]. That saves most of the work on the zeros.
    """
    xp = namespace(lower)
    inverse = xp.zeros_like(lower)

    def fill(start: int, stop: int) -> None:
        whole = slice(start, stop)
        if stop - start <= _LARGEST_DIRECT_INVERSE:
            inverse[whole, whole] = solve_lower(lower[whole, whole], xp.eye(stop - start, dtype=lower.dtype))
            return
        middle = (start + stop) // 2
        fill(start, middle)
        fill(middle, stop)
        first = slice(start, middle)
        second = slice(middle, stop)
        inverse[second, first] = -(inverse[second, second] @ (lower[second, first] @ inverse[first, first]))

    fill(0, len(lower))
    return inverse


def solve_lower(lower: Array, b: Array, transposed: bool = False) -> Array:
    """Return L⁻¹·b or L⁻ᵀ·b, reading only the lower triangle. On a device, L and b may be stacks."""
    if b.size == 0:
        return b.copy()
    solve = scipy_module("linalg", lower).solve_triangular
    if lower.ndim == 2 and lower.flags.c_contiguous:  # Lᵀ is column-major, so LAPACK needs no copy of it.
        return solve(lower.T, b, int(not transposed), lower=False, check_finite=False)
    return solve(lower, b, int(transposed), lower=True, check_finite=False)
