"""The inverse of a sample of A's rows, as a stand-in for (K + λI)⁻¹. ``row_sample`` has the weights."""

import warnings
from dataclasses import dataclass, replace

from gnopt.backend import Array
from gnopt.matrices.rows import Rows
from gnopt.problems.uncertainty.inverse import sample_size
from gnopt.problems.uncertainty.inverse.approximate import ApproximateInverse
from gnopt.problems.uncertainty.inverse.exact import ExactInverse
from gnopt.problems.uncertainty.inverse.row_sample import RowSample, reusable, row_sample
from gnopt.solvers.logdet import LogDeterminant

_SAMPLE_ROUNDING = 1e-3
"""The most that rounding may add to the error of a sample's variances, which is several times this."""


@dataclass
class SampledInverse(ApproximateInverse):
    """The ``sample`` may be for another λ. It is drawn anew only if a lower λ needs more rows."""

    sample: RowSample | None = None

    def approximation(self) -> RowSample:
        if self.sample is not None and self.sample.damping == self.damping:
            return self.sample
        most = sample_size.most_rows(self.K, self.settings)
        sample = reusable(self.sample, self.damping, most)
        self.sample = None  # A rejected one is freed before the next is drawn.
        if sample is None:
            sample = row_sample(self.given, self.damping, sample_size.FEWEST_ROWS, most, self.settings.seed)
        if sample.is_too_small:
            message = (
                f"the {sample.rank:,} rows that fit are too few for K's effective dimension, so variances "
                "will be too large; measure them with check(), and raise max_bytes or the prior precision"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        sample = sample.debiased()
        # A λ that rounding would swamp is raised until the sample can be factorised, which shrinks variances.
        if sample.shift > (1 + _SAMPLE_ROUNDING) * self.damping:
            raise self.rounding_failure(_SAMPLE_ROUNDING)
        self.sample = sample
        return self.sample

    def exact(self) -> ExactInverse:
        return replace(super().exact(), sample=self.sample)

    def row_forms(self, rows: Rows, size: int, rtol: float) -> Array:
        forms = self.approximation().row_forms(self.K.comm.decide(rows), size, _SAMPLE_ROUNDING)
        if forms is None:
            raise self.rounding_failure(_SAMPLE_ROUNDING)
        return self._symmetric(forms)

    def logdet(self, probes: int) -> LogDeterminant:
        # Weights that suit a sample's inverse do not suit its determinant, so it only preconditions.
        return self._true_logdet(self.approximation(), probes)
