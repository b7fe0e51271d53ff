"""What ``influence`` and ``self_influence`` share: their checked options, and the inverse of K + λI."""

from gnopt.backend import Array
from gnopt.checks import one_of, positive_number
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import InputError
from gnopt.problems.uncertainty.inverse import sample_size
from gnopt.problems.uncertainty.inverse.approximate import ApproximateInverse
from gnopt.problems.uncertainty.inverse.choice import FORMS, inverse_of
from gnopt.problems.uncertainty.inverse.row_sample import row_sample
from gnopt.problems.uncertainty.inverse.sampled import SampledInverse
from gnopt.solvers import auto
from gnopt.solvers.approximation import Settings
from gnopt.solvers.solve import solve

_SMALL_SAMPLE_PARTS = 3
"""A posterior's least sample is for variances within 2%. An influence, which is no sum of squares, stays far
from that at any size, so it starts from this part of it."""


class InfluenceJob:
    """``K`` is in float64, and ``inverse`` stands for (K + λI)⁻¹. Every method is collective."""

    def __init__(self, K: GaussNewton, damping: float, approximation: str, rtol: float, seed: int) -> None:
        with K.comm.validating() as same:
            damping = positive_number(damping, "damping", or_zero=True)
            approximation = one_of(approximation, FORMS, "approximation")
            if damping == 0 and approximation != "full":
                raise InputError(f"the {approximation} approximation needs a damping above 0")
            self.rtol = positive_number(rtol, "rtol")
            settings = Settings(seed=seed)
            same.update(dampings=damping, tolerances=self.rtol, approximations=approximation, seeds=seed)
        self.K = K.in_float64()
        self._given_objective = K.objective
        self.seed = seed
        self.inverse = inverse_of(self.K, damping, approximation, settings, is_reused=False)

    def expect(self, columns: int) -> None:
        """Factorise K + λI if so many columns repay that. They come in runs, so no one solve can tell."""
        if self.inverse.form == "full":
            inverse = self.inverse.exact()
            first = next(auto.candidates(self.K, inverse.damping, inverse.settings, columns))
            if first.method.is_exact:
                inverse.preconditioner = first.build(self.K, inverse.damping)

    def draw_small_sample(self) -> None:
        """Let a sample have only the rows that the effective dimension calls for, if it is the form."""
        inverse = self.inverse
        if isinstance(inverse, SampledInverse):
            fewest = sample_size.FEWEST_ROWS // _SMALL_SAMPLE_PARTS
            most = sample_size.most_rows(self.K, inverse.settings)
            # Debiasing would take a second factorisation, and the scatter is far larger than the bias.
            inverse.sample = row_sample(self.K, inverse.damping, fewest, most, self.seed)

    def influences(self, gradients: Array) -> Array:
        """Return −∇ℓᵢᵀ(K + λI)⁻¹·gradients/n, with a row for each of this rank's samples."""
        directions = self.solved(gradients)
        objective = self.K.objective
        if not self.inverse.is_exact:
            objective = self._given_objective  # It may be in float32.
        return -objective.sample_slopes(directions.astype(objective.model.dtype, copy=False)).astype(float)

    def solved(self, gradients: Array) -> Array:
        """Return (K + λI)⁻¹·gradients.

        A small residual alone can hide a large error along features that are small beside others. The error
        of an influence depends on the error's energy, so that is bounded too, which takes a damping above 0.
        """
        if isinstance(self.inverse, ApproximateInverse):
            # Float32's rounding is far below an approximation's error, and is measured with it.
            apply_inverse = self.inverse.approximation().inverse_for_iterations(is_rough=True)
            return self.K.comm.broadcast(apply_inverse(gradients))
        inverse = self.inverse.exact()
        if inverse.damping == 0:
            P = inverse.preconditioner
            return solve(self.K, gradients, damping=0, rtol=self.rtol, preconditioner=P).x
        return inverse.solved(gradients, self.rtol, residual_rtol=self.rtol)
