"""The prior precision α and the noise σ of the highest evidence, at fixed parameters θ.

With λ = ασ², γ = tr K(K + λI)⁻¹, m targets and a sum of squared residuals S, the evidence is stationary where

    α = γ/‖θ‖²    and    σ² = S/(m − γ).

It is concave in log α and log σ, so there is only one such place.

MacKay, "Bayesian interpolation", 1992.
"""

import math
from collections.abc import Iterable

from gnopt.errors import ConvergenceError
from gnopt.problems.uncertainty.inverse.approximate import MethodInverse
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.inverse.sampled import SampledInverse
from gnopt.problems.uncertainty.posterior.scales import Residuals
from gnopt.problems.uncertainty.posterior.spectrum import (
    ApproximateSpectrum,
    SampledSpectrum,
    Spectrum,
    true_spectra,
)

_INTERPOLATING_SHARE = 0.5
"""A network that spends more than this share of its targets on parameters leaves residuals that depend on
how long it was trained, and say little of the noise. The evidence would take them at face value."""

_LEAST_SAMPLED_SHARE = 0.25
"""Below this share of the λ that it was drawn for, a sample may lack the rows that γ would count."""


def tuned_inverse(
    inverse: Inverse, squared_norm: float, noise: float, fit: Residuals | None
) -> tuple[Inverse, float]:
    """Return the inverse at the best λ, and σ. That is ``noise``, unless it is to be tuned to the ``fit``."""
    for spectrum in _spectra(inverse):
        damping, best_noise = _best(spectrum, squared_norm, noise, fit)
        if damping <= spectrum.least_damping:
            continue
        if isinstance(spectrum, SampledSpectrum) and damping < _LEAST_SAMPLED_SHARE * inverse.damping:
            return tuned_inverse(inverse.with_damping(damping), squared_norm, noise, fit)
        return spectrum.inverse.with_damping(damping), best_noise
    raise ConvergenceError(
        "the best prior precision is lost in the rounding of K; scale the features, or raise the noise"
    )


def _spectra(inverse: Inverse) -> Iterable[Spectrum]:
    if isinstance(inverse, SampledInverse):
        return [SampledSpectrum(inverse)]
    if isinstance(inverse, MethodInverse):
        return [ApproximateSpectrum(inverse)]
    return true_spectra(inverse)


def _best(
    spectrum: Spectrum, squared_norm: float, noise: float, fit: Residuals | None
) -> tuple[float, float]:
    """Return λ and σ."""
    start = spectrum.inverse.damping

    def at_given_noise(damping: float) -> float:
        return noise**2 * spectrum.dimension(damping) / squared_norm

    if fit is None:
        return spectrum.fixed_point(at_given_noise, start), noise

    most_dimensions = _INTERPOLATING_SHARE * fit.count

    def at_best_noise(damping: float) -> float:
        dimension = spectrum.dimension(damping)
        variance = fit.sum_of_squares / (fit.count - min(dimension, most_dimensions))
        return variance * dimension / squared_norm

    if fit.count > 0 and fit.sum_of_squares > 0:
        damping = spectrum.fixed_point(at_best_noise, start)
        dimension = spectrum.dimension(damping)
        if damping > spectrum.least_damping and dimension <= most_dimensions:
            return damping, math.sqrt(fit.sum_of_squares / (fit.count - dimension))
    return spectrum.fixed_point(at_given_noise, start), noise
