"""The inverse of the true K + λI, to an accuracy that is checked.

There are three routes, tried in this order:

1. A Cholesky factor of K + λI, if its estimated rounding error is within the tolerance.
2. The singular values of A, under the same condition. They resolve a far smaller λ.
3. Conjugate gradients, which are in ``iterative``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.rows import Rows
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.problems.uncertainty.inverse.dense_forms import by_dense_columns, column_products, factor_forms
from gnopt.problems.uncertainty.inverse.iterative import ITERATIVE_CONDITION, IterativeInverse
from gnopt.problems.uncertainty.inverse.layer_forms import LayerForms, WhitenedForms
from gnopt.solvers.approximation import Approximation, gaussian
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.direct import DIRECT, Direct
from gnopt.solvers.logdet import LogDeterminant
from gnopt.solvers.singular import can_decompose
from gnopt.solvers.woodbury import Woodbury

_WHITENING_COPIES = 4
"""The factor, and up to three arrays of its size while it is inverted and laid out by layers."""

_PRODUCTS_PER_SOLVE = 10
"""Even a well preconditioned solve takes about so many."""

_DRAW_TOLERANCE = 1e-4
"""The squared error of a draw, measured in posterior standard deviations, in the worst direction."""


@dataclass
class ExactInverse(IterativeInverse):
    """Unless it ``is_reused``, a factorisation may not repay its cost, so ``solve`` makes the choice."""

    is_exact = True

    is_reused: bool = True

    def exact(self) -> "ExactInverse":
        return self

    def factorize(self) -> None:
        """Build the factorisation that was chosen in advance. Only a ``FactorizedInverse`` has one."""

    def solved(self, B: Array, tolerance: float, residual_rtol: float = 1.0) -> Array:
        """Return X ≈ (K + λI)⁻¹B. Each column's error has at most ``tolerance`` of that column's energy.

        As far as rounding allows, the relative residual is also within ``residual_rtol``.
        """
        # The energy of the error is quadratic in the factor's.
        factor = self._trusted(tolerance**0.5, wanted=residual_rtol)
        if factor is not None:
            return factor.solve(B)
        if residual_rtol >= 1:
            return self._certified(B, tolerance)[0]
        return self._certified_with_residual(B, tolerance, residual_rtol)

    def drawn(self, count: int, seed: int) -> Array:
        K = self.K
        A = WholeJacobian(K)
        order = K.shape[0]
        rng = np.random.default_rng(seed)
        # Aᵀz + √λ·z' is drawn from N(0, K + λI). Each rank draws z for its own rows.
        own_rng = rng.spawn(K.comm.size)[K.comm.rank]
        draws = A.apply_transpose(gaussian(K, own_rng, A.own.shape[0], count))
        draws += self.damping**0.5 * gaussian(K, rng, order, count)

        factor = self._trusted(_DRAW_TOLERANCE**0.5)
        if factor is not None:
            return factor.solve(draws)
        # A draw's own energy is about p.
        return self._certified(draws, _DRAW_TOLERANCE / order)[0]

    def forms(self, B: Array, size: int, rtol: float) -> Array:
        """Return ``row_forms`` for the transpose of B."""
        factor = self._trusted(rtol)
        if factor is not None:
            return self._symmetric(factor_forms(factor, B, size))
        x, residual = self._certified(B, rtol)
        return self._symmetric(column_products(B, x, size) + column_products(x, residual, size))

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array:
        rows = self.K.comm.decide(rows)
        self.factorize()
        P = self.preconditioner
        if isinstance(P, Woodbury) and P.is_exact and P.damping == self.damping:
            forms = P.row_forms(rows, size, rtol)
            if forms is not None:
                return self._symmetric(forms)
        return by_dense_columns(self.K, rows, size, lambda columns: self.forms(columns, size, rtol))

    def layer_forms(self, row_count: int, rtol: float) -> LayerForms | None:
        if not self._whitening_pays(row_count):
            return None
        if not isinstance(self.preconditioner, Direct):
            self.preconditioner = checked_build(DIRECT, self.K, self.damping, self.settings)
        if isinstance(self._trusted(rtol), Direct):
            return self._whitened_forms
        return None

    def logdet(self, probes: int) -> LogDeterminant:
        self.factorize()
        if self.is_small:
            return self._true_logdet(self._built(DIRECT), probes)
        if self.singular is not None:
            return self._true_logdet(self.decomposition(), probes)
        return self._true_logdet(self.preconditioner or self.sample, probes)

    def _trusted(self, tolerance: float, wanted: float = 1.0) -> Approximation | None:
        """Return a factorisation whose relative error is within ``tolerance``, or None to iterate instead.

        The Cholesky factor is passed over unless it also meets ``wanted``.
        """
        self.factorize()
        has_cholesky = self._has_cholesky()
        if has_cholesky:
            cholesky = self._built(DIRECT)
            if cholesky.is_exact and cholesky.rounding_error() <= min(tolerance, wanted):
                return cholesky

        if not can_decompose(self.K, self.settings):
            return None
        if has_cholesky or self.singular is not None or self.trace() > ITERATIVE_CONDITION * self.damping:
            singular = self.decomposition()
            if singular.rounding_error() > tolerance:
                raise self.rounding_failure(tolerance)
            return singular
        return None

    def _built(self, method: Method) -> Approximation:
        if self.preconditioner is None:
            self.preconditioner = checked_build(method, self.K, self.damping, self.settings)
        self.preconditioner = self.preconditioner.with_damping(self.damping)
        return self.preconditioner

    def _has_cholesky(self) -> bool:
        """Return whether there is a Cholesky factor of K + λI, or one is so cheap that there will be."""
        return isinstance(self.preconditioner, Direct) or (self.is_small and self.is_reused)

    def _whitening_pays(self, row_count: int) -> bool:
        """Return whether inverting a Cholesky factor of K fits, and costs less than these rows otherwise."""
        K = self.K
        self.factorize()
        if _WHITENING_COPIES * DIRECT.nbytes(K, self.settings) > self.settings.budget(K, replicated=True):
            return False
        if self._has_cholesky():
            return self.is_small or row_count >= K.shape[0]
        return self._cholesky_pays(row_count)

    def _cholesky_pays(self, row_count: int) -> bool:
        """Return whether making a Cholesky factor, and inverting it, costs less than a solve for each row."""
        K = self.K
        work = DIRECT.setup_work(K, self.settings) + K.shape[0] ** 3 / 2
        return work <= row_count * _PRODUCTS_PER_SOLVE * K.costs.product

    @cached_property
    def _whitened_forms(self) -> LayerForms:
        assert isinstance(self.preconditioner, Direct)
        return WhitenedForms(self.preconditioner)


@dataclass(kw_only=True)
class FactorizedInverse(ExactInverse):
    """What ``"sampled"`` comes to where an exact factorisation by ``method`` is no larger than a sample."""

    method: Method

    def factorize(self) -> None:
        self._built(self.method)

    def with_damping(self, damping: float) -> Self:
        return replace(self, damping=damping)

    def _has_cholesky(self) -> bool:
        return isinstance(self.preconditioner, Direct)

    def _cholesky_pays(self, row_count: int) -> bool:
        return False
