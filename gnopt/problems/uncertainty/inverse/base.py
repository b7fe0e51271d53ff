"""What a posterior and an influence job ask of (K + λI)⁻¹, whether it is exact or approximated."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from gnopt.backend import Array, to_host
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import ConvergenceError
from gnopt.matrices.rows import Rows
from gnopt.problems.uncertainty.inverse.layer_forms import LayerForms
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.base import Method
from gnopt.solvers.logdet import SMALL, LogDeterminant, logdet
from gnopt.solvers.rows import row_count
from gnopt.solvers.singular import Singular, can_decompose, decompose

if TYPE_CHECKING:
    from gnopt.problems.uncertainty.inverse.exact import ExactInverse


ENTRIES_AT_ONCE = 1 << 24
"""The most numbers in a block of right-hand sides: 128 MiB, of which a solve holds several copies."""


@dataclass
class Inverse(ABC):
    """(K + λI)⁻¹, or what stands in for it. Its factors are built at the first need, and then kept.

    Every method is collective. The ranks must pass the same columns, and they get the same results.
    """

    is_exact: ClassVar[bool]

    given: GaussNewton
    """K in the model's own dtype. A module cannot be narrowed to float32 again from float64."""
    damping: float
    form: str | Method
    """The ``approximation`` that the user named."""
    settings: Settings
    singular: Singular | None = None

    # What each kind gives

    @abstractmethod
    def exact(self) -> "ExactInverse":
        """Return the inverse of the true K + λI, with whatever of this one's helps it."""

    @abstractmethod
    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array:
        """Return C(K + λI)⁻¹Cᵀ for each ``size`` adjacent rows C of a sample, shaped (groups, size, size).

        If the inverse is exact, entry (i, j) is right to ``rtol`` of the geometric mean of (i, i) and (j, j).
        """

    @abstractmethod
    def drawn(self, count: int, seed: int) -> Array:
        """Return ``count`` columns drawn from N(0, (K + λI)⁻¹)."""

    @abstractmethod
    def logdet(self, probes: int) -> LogDeterminant:
        """Return log det(K + λI), with an error that includes that of the approximation, if there is one."""

    def with_damping(self, damping: float) -> Self:
        """Return the inverse for another λ, with whatever factor does not depend on λ for its quality."""
        return replace(self, damping=damping)

    def layer_forms(self, row_count: int, rtol: float) -> LayerForms | None:
        """Return the inverse in a form that takes so many rows quicker than ``row_forms``, if it has one."""
        return None

    def float32_is_enough(self) -> bool:
        """Return whether new samples' rows may be computed in float32."""
        return False

    # What concerns the true K

    @property
    def K(self) -> GaussNewton:
        """K in float64."""
        return self.given.in_float64()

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

    def rounding_failure(self, tolerance: float) -> ConvergenceError:
        return ConvergenceError(
            f"rounding keeps the result from rtol={tolerance:g}, as K has trace {self.trace():.3g} beside a "
            f"damping of {self.damping:.3g}; scale the features, drop collinear ones, or raise rtol or the "
            "prior precision"
        )

    def _true_logdet(self, preconditioner: Approximation | None, probes: int) -> LogDeterminant:
        return logdet(
            self.K,
            damping=self.damping,
            preconditioner=preconditioner,
            probes=probes,
            max_bytes=self.settings.max_bytes,
            seed=self.settings.seed,
        )

    def _symmetric(self, forms: Array) -> Array:
        """Return rank 0's forms, without the asymmetry that rounding leaves."""
        return self.K.comm.broadcast((forms + forms.mT) / 2)
