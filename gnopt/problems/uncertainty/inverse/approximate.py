"""The inverse of an approximation P of K + λI that a ``Method`` builds, such as a Kronecker form."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.rows import Rows
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.inverse.dense_forms import by_dense_columns, factor_forms
from gnopt.problems.uncertainty.inverse.exact import ExactInverse
from gnopt.problems.uncertainty.inverse.layer_forms import LayerForms, RotatedForms
from gnopt.problems.uncertainty.inverse.single_precision import fitted_in_float32, is_safe
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.base import checked_build
from gnopt.solvers.direct import DIRECT
from gnopt.solvers.kronecker import RotatedDiagonal
from gnopt.solvers.logdet import LogDeterminant
from gnopt.solvers.methods import as_method
from gnopt.solvers.woodbury import Woodbury


class ApproximateInverse(Inverse):
    """P⁻¹ stands in for (K + λI)⁻¹. Only a comparison with ``exact`` tells its error."""

    is_exact = False

    @abstractmethod
    def approximation(self) -> Approximation:
        """Return P, at this λ."""

    def exact(self) -> ExactInverse:
        fits = DIRECT.nbytes(self.K, self.settings) <= DIRECT.budget(self.K, self.settings)
        return ExactInverse(self.given, self.damping, "full", self.settings, self.singular, is_reused=fits)

    def drawn(self, count: int, seed: int) -> Array:
        return self.approximation().sample(count, seed=seed, inverse=True)


@dataclass
class MethodInverse(ApproximateInverse):
    """P is what the method ``form`` builds."""

    _P: Approximation | None = None

    def approximation(self) -> Approximation:
        if self._P is None:
            self._P = checked_build(as_method(self.form), self.K, self.damping, self.settings)
        self._P = self._P.with_damping(self.damping)
        return self._P

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array:
        rows = self.K.comm.decide(rows)
        P = self.approximation()
        if isinstance(P, Woodbury) and P.is_exact:
            forms = P.row_forms(rows, size, rtol)
            if forms is not None:
                return self._symmetric(forms)
        forms = by_dense_columns(self.K, rows, size, lambda columns: factor_forms(P, columns, size))
        return self._symmetric(forms)

    def logdet(self, probes: int) -> LogDeterminant:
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


class LayerwiseInverse(MethodInverse):
    """P is a Kronecker or a diagonal form, which takes new samples' rows layer by layer."""

    def layer_forms(self, row_count: int, rtol: float) -> LayerForms:
        return self._rotated_forms

    @cached_property
    def _rotated_forms(self) -> LayerForms:
        P = self.approximation()
        assert isinstance(P, RotatedDiagonal)
        if self.float32_is_enough():
            return RotatedForms(P, np.dtype(np.float32))
        return RotatedForms(P, np.dtype(np.float64))


@dataclass
class Float32Inverse(LayerwiseInverse):
    """The same for a float32 model. P is fitted in float32, and again in float64 if that proves unsafe."""

    _is_widened: bool = False

    def approximation(self) -> Approximation:
        if not self._is_widened:
            if self._P is None:
                self._P = fitted_in_float32(as_method(self.form), self.given, self.damping, self.settings)
            if not is_safe(self._P, self.damping):
                self._P = None
                self._is_widened = True
        return super().approximation()

    def float32_is_enough(self) -> bool:
        self.approximation()
        return not self._is_widened
