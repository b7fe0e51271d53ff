"""(K + λI)⁻¹ for many right-hand sides, to an accuracy that is checked.

There are three routes, tried in this order:

1. A Cholesky factor of K + λI, if its estimated rounding error is within the tolerance.
2. The singular values of A, under the same condition. They resolve a far smaller λ.
3. Conjugate gradients. For any x with residual r = b − (K + λI)x, the error e of x has the energy
   eᵀ(K + λI)e ≤ ‖r‖²/λ, and bᵀx + xᵀr falls short of bᵀ(K + λI)⁻¹b by exactly that energy. So the residual
   certifies the result, and the solves need only half of its digits. A sample of A's rows, where it pays,
   both preconditions them and gives a tighter bound.
"""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gnopt.backend import Array, batches, to_host
from gnopt.checks import require_memory
from gnopt.errors import ConvergenceError
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.problems.uncertainty import sample_size
from gnopt.problems.uncertainty.layer_forms import LayerForms, RotatedForms, WhitenedForms
from gnopt.problems.uncertainty.row_sample import RowSample, row_sample
from gnopt.problems.uncertainty.sample_solve import solved_by_sample
from gnopt.problems.uncertainty.single_precision import fitted_in_float32, is_safe
from gnopt.solvers.approximation import Approximation, Settings, gaussian
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.direct import DIRECT, Direct
from gnopt.solvers.kronecker import RotatedDiagonal
from gnopt.solvers.logdet import SMALL, LogDeterminant, logdet
from gnopt.solvers.methods import as_method
from gnopt.solvers.rows import row_count
from gnopt.solvers.singular import Singular, can_decompose, decompose
from gnopt.solvers.solve import solve
from gnopt.solvers.woodbury import Woodbury

ENTRIES_AT_ONCE = 1 << 24

ITERATIVE_CONDITION = 1e11
"""The largest tr K/λ at which conjugate gradients still reach a relative residual of 10⁻⁴ in float64."""

_REFINEMENTS = 5
_TIGHTEST_REFINEMENT = 1e-6

_WHITENING_COPIES = 4
"""The factor, and up to three arrays of its size while it is inverted and laid out by layers."""

_PRODUCTS_PER_SOLVE = 10
"""Even a well preconditioned solve takes about so many."""

_FEWEST_FOR_SOLVES = 1000
"""So many rows cost next to nothing, and few iterations are left however small the effective dimension."""

_LARGEST_SOLVING_WEIGHT = 6
"""Heavier rows loosen the bound on the error. On a classifier, this limit saved two steps of nine."""

_SAMPLE_ROUNDING = 1e-3
"""The most that rounding may add to the error of a sample's variances, which is several times this."""


@dataclass
class Inverse:
    """Unless it ``is_exact``, the approximation ``form`` stands in for K + λI. Every method is collective.

    The ranks must pass the same columns, and they get the same results.

    ``preconditioner``, ``singular`` and ``sample`` are built at the first need. Unless the inverse
    ``is_reused``, a factorisation may not repay its cost, and the choice is left to ``solve``.

    ``narrow`` is K in float32, for as long as a Kronecker or diagonal form is computed in that.
    """

    K: Matrix
    damping: float
    form: str | Method
    settings: Settings
    is_reused: bool = True
    preconditioner: Approximation | None = None
    singular: Singular | None = None
    sample: RowSample | None = None
    is_sample_useless: bool = False
    given: Matrix | None = None
    """K in the model's own dtype. A module cannot be narrowed to float32 again from float64."""
    narrow: Matrix | None = None

    def with_damping(self, damping: float) -> "Inverse":
        """Return the inverse for another λ, with whatever factor does not depend on λ for its quality."""
        kept = self.preconditioner
        if kept is not None and self.form == "full" and kept.built_by.has_rank:
            kept = None
        is_sample_useless = self.is_sample_useless and damping <= self.damping
        return replace(self, damping=damping, preconditioner=kept, is_sample_useless=is_sample_useless)

    def exact(self) -> "Inverse":
        """Return the inverse of the true K + λI, with whatever of this one's helps it."""
        if self.is_exact:
            return self
        fits = DIRECT.nbytes(self.K, self.settings) <= DIRECT.budget(self.K, self.settings)
        return replace(self, form="full", preconditioner=None, is_reused=fits, narrow=None)

    @property
    def is_exact(self) -> bool:
        return self.form == "full" or self._exact_method is not None

    @cached_property
    def _exact_method(self) -> Method | None:
        """The factorisation that takes a sample's place, if it is no larger."""
        if self.form != "sampled":
            return None
        return sample_size.exact_method(self.K, self.settings)

    def factorize(self) -> None:
        """Build the exact factorisation that takes a sample's place, if there is one."""
        if self._exact_method is not None:
            self._built(self._exact_method)

    @property
    def is_small(self) -> bool:
        """Whether K is cheap to form and factorise."""
        return self.K.shape[0] <= SMALL

    def has_few_rows(self) -> bool:
        """Return whether A has so few rows that its singular values are cheap, however wide it is."""
        return row_count(self.K) <= SMALL and can_decompose(self.K, self.settings)

    def trace(self) -> float:
        return float(to_host(self.K.diagonal()).sum())

    def decomposition(self) -> Singular:
        """Return K + λI through the singular values of A."""
        if self.singular is None:
            self.singular = decompose(self.K, self.damping)
        return Singular(self.K, self.damping, self.singular.values, self.singular.basis)

    def approximation(self) -> Approximation:
        """Return the approximation that ``form`` names."""
        if self.form == "sampled":
            return self.debiased_sample()
        method = as_method(self.form)
        if self.narrow is not None:
            if self.preconditioner is None:
                self.preconditioner = fitted_in_float32(method, self.narrow, self.damping, self.settings)
            if not is_safe(self.preconditioner, self.damping):
                self.preconditioner = None
                self.narrow = None
        return self._built(method)

    def float32_is_enough(self) -> bool:
        """Return whether new samples' rows may be computed in float32."""
        if self.narrow is not None:
            self.approximation()
        return self.narrow is not None

    def layer_forms(self, row_count: int, rtol: float) -> LayerForms | None:
        """Return the inverse in a form that takes so many rows quicker than ``row_forms``, if it has one."""
        if self.form in ("kronecker", "diagonal"):
            return self._rotated_forms
        if self.is_exact and self._whitening_pays(row_count):
            if not isinstance(self.preconditioner, Direct):
                self.preconditioner = checked_build(DIRECT, self.K, self.damping, self.settings)
            if isinstance(self._trusted(rtol), Direct):
                return self._whitened_forms
        return None

    @cached_property
    def _rotated_forms(self) -> LayerForms:
        P = self.approximation()
        assert isinstance(P, RotatedDiagonal)
        return RotatedForms(P, np.dtype(np.float64 if self.narrow is None else np.float32))

    @cached_property
    def _whitened_forms(self) -> LayerForms:
        assert isinstance(self.preconditioner, Direct)
        return WhitenedForms(self.preconditioner)

    def _whitening_pays(self, row_count: int) -> bool:
        """Return whether inverting a Cholesky factor of K fits, and costs less than these rows otherwise."""
        K = self.K
        order = K.shape[0]
        self.factorize()
        has_cholesky = isinstance(self.preconditioner, Direct) or (self.form == "full" and self.is_small)
        if _WHITENING_COPIES * DIRECT.nbytes(K, self.settings) > self.settings.budget(K, replicated=True):
            return False
        if has_cholesky:
            return self.is_small or row_count >= order
        work = DIRECT.setup_work(K, self.settings) + order**3 / 2
        return self.form == "full" and work <= row_count * _PRODUCTS_PER_SOLVE * K.costs.product

    def debiased_sample(self) -> RowSample:
        """Return the sample that stands for K + λI. It is drawn anew only if a lower λ needs more rows."""
        if self.sample is not None and self.sample.damping == self.damping:
            return self.sample
        most = sample_size.most_rows(self.K, self.settings)
        sample = self._sample_within(sample_size.FEWEST_ROWS, most)
        if sample.is_too_small:
            message = (
                f"the {sample.rank:,} rows that fit are too few for K's effective dimension, so variances "
                "will be too large; measure them with check(), and raise max_bytes or the prior precision"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.sample = sample.debiased()
        return self.sample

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

        x, worst_residual = self._iterated(B, min(residual_rtol, tolerance**0.5 / 10))
        # So small a residual is often a certificate by its norm alone, which saves a product in float64.
        energies, squared_norms = DampedMatrix(self.K, self.damping).dots((x, B), (B, B))
        if (worst_residual**2 * squared_norms / self.damping <= tolerance * energies).all():
            return x
        return self._refined(B, x, tolerance)[0]

    def drawn(self, count: int, seed: int, tolerance: float) -> Array:
        """Return columns from N(0, (K + λI)⁻¹), each with an error of energy under ``tolerance``."""
        K = self.K
        A = WholeJacobian(K)
        order = K.shape[0]
        rng = np.random.default_rng(seed)
        # Aᵀz + √λ·z' is drawn from N(0, K + λI). Each rank draws z for its own rows.
        own_rng = rng.spawn(K.comm.size)[K.comm.rank]
        draws = A.apply_transpose(gaussian(K, own_rng, A.own.shape[0], count))
        draws += self.damping**0.5 * gaussian(K, rng, order, count)

        factor = self._trusted(tolerance**0.5)
        if factor is not None:
            return factor.solve(draws)
        # A draw's own energy is about p.
        return self._certified(draws, tolerance / order)[0]

    def forms(self, B: Array, size: int, rtol: float) -> Array:
        """Return Cᵀ(K + λI)⁻¹C for each ``size`` adjacent columns C of B, of shape (groups, size, size).

        Entry (i, j) is right to ``rtol`` of the geometric mean of entries (i, i) and (j, j).
        """

        def products(left: Array, right: Array) -> Array:
            grouped_left = left.T.reshape(-1, size, len(left))
            grouped_right = right.T.reshape(-1, size, len(right))
            return grouped_left @ grouped_right.mT

        factor = self._trusted(rtol)
        if factor is None:
            x, residual = self._certified(B, rtol)
            result = products(B, x) + products(x, residual)
        elif isinstance(factor, Direct | Singular):
            whitened = factor.whiten(B)
            result = products(whitened, whitened)
        else:
            result = products(B, factor.solve(B))
        return self.K.comm.broadcast((result + result.mT) / 2)

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array:
        """Return ``forms`` for the transpose of these rows, in whose groups all rows share a sample."""
        K = self.K
        rows = K.comm.decide(rows)
        self.factorize()
        P = self.preconditioner
        result = None
        if self.form == "sampled" and not self.is_exact:
            result = self.debiased_sample().row_forms(rows, size, _SAMPLE_ROUNDING)
            if result is None:
                raise self._rounding_failure(_SAMPLE_ROUNDING)
        elif isinstance(P, Woodbury) and P.is_exact and P.damping == self.damping:
            result = P.row_forms(rows, size, rtol)
        if result is not None:
            return K.comm.broadcast((result + result.mT) / 2)

        # They are held as a dense array, and twice more in a solve.
        require_memory(3 * 8 * K.shape[0] * size, f"the gradients of {size:,} outputs", K.xp)
        pieces = []
        for groups in batches(len(rows) // size, ENTRIES_AT_ONCE // (K.shape[0] * size)):
            gradients = rows[groups.start * size : groups.stop * size].to_dense().T
            pieces.append(self.forms(gradients, size, rtol))
        return K.xp.concatenate(pieces)

    def logdet(self, probes: int) -> LogDeterminant:
        """Return log det(K + λI), with an error that includes that of the approximation, if there is one."""
        # Weights that suit a sample's inverse do not suit its determinant, so it only preconditions.
        if self.form in ("full", "sampled"):
            return self._full_logdet(probes)

        P = self.approximation()
        value = P.agreed_logdet()
        if self.is_small or self.has_few_rows():
            true = self.exact().logdet(probes)
            return LogDeterminant(value, abs(value - true.value) + true.error, P.method)

        # For its trace, a K of rank one has the least determinant, and a multiple of I the greatest.
        order = self.K.shape[0]
        least = order * math.log(self.damping) + math.log1p(self.trace() / self.damping)
        greatest = order * math.log(self.damping + self.trace() / order)
        if P.built_by.is_block_diagonal:
            greatest = value
        return LogDeterminant(value, max(abs(value - least), abs(greatest - value)), P.method)

    def _full_logdet(self, probes: int) -> LogDeterminant:
        self.factorize()
        preconditioner = self.preconditioner or self.sample
        if self.form == "sampled" and not self.is_exact:
            preconditioner = self.debiased_sample()
        elif self.is_small:
            preconditioner = self._built(DIRECT)
        elif self.singular is not None:
            preconditioner = self.decomposition()
        return logdet(
            self.K,
            damping=self.damping,
            preconditioner=preconditioner,
            probes=probes,
            max_bytes=self.settings.max_bytes,
            seed=self.settings.seed,
        )

    def _built(self, method: Method) -> Approximation:
        if self.preconditioner is None:
            self.preconditioner = checked_build(method, self.K, self.damping, self.settings)
        self.preconditioner = self.preconditioner.with_damping(self.damping)
        return self.preconditioner

    def _trusted(self, tolerance: float, wanted: float = 1.0) -> Approximation | None:
        """Return a factorisation whose relative error is within ``tolerance``, or None to iterate instead.

        The Cholesky factor is passed over unless it also meets ``wanted``.
        """
        if not self.is_exact:
            return self.approximation()

        self.factorize()
        wants_cholesky = self.form == "full" and self.is_small and self.is_reused
        has_cholesky = wants_cholesky or isinstance(self.preconditioner, Direct)
        if has_cholesky:
            cholesky = self._built(DIRECT)
            if cholesky.is_exact and cholesky.rounding_error() <= min(tolerance, wanted):
                return cholesky

        if not can_decompose(self.K, self.settings):
            return None
        if has_cholesky or self.singular is not None or self.trace() > ITERATIVE_CONDITION * self.damping:
            singular = self.decomposition()
            if singular.rounding_error() > tolerance:
                raise self._rounding_failure(tolerance)
            return singular
        return None

    def _certified(self, B: Array, tolerance: float) -> tuple[Array, Array]:
        """Return X and its residual, refined until the energy of each column's error is within bounds."""
        sample = self._sample_for_solves(B.shape[1])
        if sample is not None:
            found = solved_by_sample(sample, self.given or self.K, B, tolerance)
            if found is not None:
                return found
            self._give_up_sample()
        x, _ = self._iterated(B, tolerance**0.5 / 10)
        return self._refined(B, x, tolerance)

    def _refined(self, B: Array, x: Array, tolerance: float) -> tuple[Array, Array]:
        """Do the same from a first solution x, by ``solve``."""
        K = self.K
        M = DampedMatrix(K, self.damping)
        residual = K.xp.zeros_like(B)
        unsure = np.arange(B.shape[1])
        for _ in range(_REFINEMENTS):
            residual[:, unsure] = M.residual(B[:, unsure], x[:, unsure])
            energies, squared_residuals = M.dots((x, B + residual), (residual, residual))
            allowed = tolerance * abs(energies)
            error_bounds = squared_residuals / self.damping
            unsure = np.flatnonzero(error_bounds > allowed)
            if not len(unsure):
                return x, residual
            # The bound is quadratic in the residual. Aim at half of what it allows.
            reduction = np.sqrt(allowed[unsure] / error_bounds[unsure]).min() / 2
            x[:, unsure] += self._iterated(residual[:, unsure], max(reduction, _TIGHTEST_REFINEMENT))[0]
        raise self._rounding_failure(tolerance)

    def _sample_for_solves(self, columns: int) -> RowSample | None:
        """Return a sample that preconditions so many solves, unless another way is likely to be quicker."""
        if self.sample is None or self.sample.damping != self.damping:
            if self.preconditioner is not None or self.is_sample_useless:
                return None
            most = sample_size.rows_for_solves(self.K, self.damping, self.settings, columns)
            if most == 0:
                return None
            self.sample = self._sample_within(_FEWEST_FOR_SOLVES, most, _LARGEST_SOLVING_WEIGHT)
        if self.sample.is_too_small:
            self._give_up_sample()
        return self.sample

    def _give_up_sample(self) -> None:
        self.sample = None
        self.is_sample_useless = True

    def _sample_within(self, fewest: int, most: int, largest_weight: float = np.inf) -> RowSample:
        """Return the kept sample at this λ, unless it is too small and a new one could be larger."""
        if self.sample is not None:
            self.sample = self.sample.redamped(self.damping)
            if self.sample.rank >= most or not self.sample.is_too_small:
                return self.sample
            self.sample = None  # Free it before the next is drawn.
        return row_sample(
            self.given or self.K, self.damping, fewest, most, self.settings.seed, largest_weight
        )

    def _iterated(self, B: Array, rtol: float) -> tuple[Array, float]:
        """Return X by ``solve``, and the worst relative residual."""
        pieces = []
        worst_residual = 0.0
        for part in batches(B.shape[1], ENTRIES_AT_ONCE // len(B)):
            try:
                solution = solve(
                    self.K,
                    B[:, part],
                    damping=self.damping,
                    rtol=rtol,
                    preconditioner=self.preconditioner,
                    max_bytes=self.settings.max_bytes,
                    seed=self.settings.seed,
                )
            except ConvergenceError as miss:  # The certificate may hold all the same, and has the last word.
                solution = miss.solution
            if not solution.preconditioner.built_by.is_identity:
                self.preconditioner = solution.preconditioner
            pieces.append(solution.x)
            worst_residual = max(worst_residual, solution.residual)
        return self.K.xp.hstack(pieces), worst_residual

    def _rounding_failure(self, tolerance: float) -> ConvergenceError:
        return ConvergenceError(
            f"rounding keeps the result from rtol={tolerance:g}, as K has trace {self.trace():.3g} beside a "
            f"damping of {self.damping:.3g}; scale the features, drop collinear ones, or raise rtol or the "
            "prior precision"
        )
