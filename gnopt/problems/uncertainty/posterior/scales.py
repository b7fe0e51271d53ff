"""Estimates of the noise σ and of the prior precision α, for the squared loss.

They follow the conditions for the highest evidence in MacKay's framework. With m targets, a sum of squared
residuals S, the damping λ = ασ² and the effective number of parameters γ = tr K(K + λI)⁻¹, these are

    σ² = S/(m − γ)    and    α = γ/‖θ‖².

They assume that θ was trained with that very λ, and that the network is linear in θ. Neither need hold, and
three changes keep the intervals for new targets honest:

- S is no less than what the linearised network would leave under the prior. A network that interpolates has
  no residuals, and yet its targets are noisy.
- The prior is wider than the evidence asks, since θ may not have been shrunk at all.
- A network that is not linear in θ has also chosen its features to suit the noise, and so has used up more
  than γ degrees of freedom: m − γ becomes m·(1 − γ/m)ᵏ with k > 1.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.curvature.objective import Objective
from gnopt.problems.uncertainty.inverse.approximate import MethodInverse
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.posterior.spectrum import (
    ApproximateSpectrum,
    Spectrum,
    is_cheaply_known,
    true_spectra,
)
from gnopt.solvers.methods import as_method

DEFAULT_PRIOR_PRECISION = 1.0

_PRIOR_WIDENING = 4
"""Twice the standard deviation. Without it, a linear fit to 30 samples of pure noise covers 91%."""

_SEARCH_COST = 1.5
"""k = 1 + this·(γ/p)³: only a network that uses nearly all of its p parameters overfits much more than a
linear one. It is empirical. On tanh and ReLU networks of 25 to 73 parameters, trained on 60 to 300 samples,
the worst setting was covered 86% with k = 1, and 91% with a power of 2 or 4 in this rule."""

_LARGE_PARAMETERS = 5.0
"""A root mean square of θ that the default prior rules out: five of its standard deviations."""

_SMALL_TARGETS = 0.01
"""Below this root mean square, the default prior allows outputs over a hundred times the targets."""

_NEGLIGIBLE_SHARE = 0.1
"""While an upper bound on γ is under this share of m, using it changes σ by at most 5%."""

_MOST_NARROWING = 1e3
"""Where λ is too small to compute with, α is raised by up to this factor, and σ makes up the rest."""


class Scales(NamedTuple):
    noise: float
    prior_precision: float


class Residuals:
    """The fit of a model to its targets. The objective is in float64, and is a sum of squared losses."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.parameters = objective.parameters
        self.squared_norm = objective.inner_product(self.parameters, self.parameters)

        squares = 2 * objective.value_of_zero_outputs()

        # A weight counts as that many repeats of its sample.
        self.count = objective.target_count()
        # Weights below 1 make each residual count for less, but leave as many of them free to vary.
        self.independent_count = max(self.count, objective.target_count(is_weighted=False))
        self.target_size = math.sqrt(squares / self.count) if self.count else 0.0

    @cached_property
    def sum_of_squares(self) -> float:
        return 2 * self._objective.value()

    @cached_property
    def gradient(self) -> Array:
        return self._objective.gradient()

    @cached_property
    def is_linear(self) -> bool:
        """Whether the loss is quadratic along θ, as it is if the outputs are linear in the parameters."""
        with np.errstate(all="ignore"):
            losses = [self._objective.with_parameters(t * self.parameters).value() for t in (0.5, 1, 1.5, 2)]
            third_difference = np.diff(losses, 3)[0]
        return bool(abs(third_difference) <= 1e-10 * max(losses))

    def contradicts_default_prior(self) -> bool:
        """Return whether the default prior is at odds with the scale of the parameters or of the targets."""
        parameter_size = math.sqrt(self.squared_norm / len(self.parameters))
        return parameter_size > _LARGE_PARAMETERS or 0 < self.target_size < _SMALL_TARGETS

    def noise_variance(self, dimension: float, refit_cost: float) -> float:
        """Return σ², with at least half a residual left free, and no less than the targets' rounding."""
        free_share = max(self.independent_count - dimension, 0.5) / self.independent_count
        exponent = 1.0
        if not self.is_linear:
            exponent += _SEARCH_COST * (dimension / len(self.parameters)) ** 3
        misfit = self.sum_of_squares + max(refit_cost, 0)
        rounding = float(np.finfo(float).eps) * (self.target_size or 1.0)
        return max(misfit / (self.count * free_share**exponent), rounding**2)

    def prior_precision(self, dimension: float) -> float:
        if dimension <= 0 or self.squared_norm == 0:  # Nothing tells the scale of the parameters.
            return DEFAULT_PRIOR_PRECISION
        return dimension / (_PRIOR_WIDENING * self.squared_norm)


def estimated_scales(inverse: Inverse, fit: Residuals, noise: float | None) -> Scales:
    """Return the σ and α that agree with each other. A ``noise`` that is given is kept. Collective."""
    if inverse.trace() == 0:
        return Scales(noise or math.sqrt(fit.noise_variance(0, 0)), DEFAULT_PRIOR_PRECISION)

    for spectrum in _spectra(inverse):
        damping = _consistent_damping(spectrum, fit, noise, inverse.trace())
        is_rough = (
            isinstance(spectrum, ApproximateSpectrum)
            and spectrum.dimension(damping) > _NEGLIGIBLE_SHARE * fit.independent_count
        )
        if damping > spectrum.least_damping and not is_rough:
            break

    _, variance, precision = _estimates(spectrum, fit, noise, damping)
    if noise is None:
        variance = max(variance, spectrum.least_damping / (_MOST_NARROWING * precision))
    precision = max(precision, spectrum.least_damping / variance)
    return Scales(noise or math.sqrt(variance), precision)


def _spectra(inverse: Inverse) -> Iterator[Spectrum]:
    # An approximation was chosen to avoid solves, so it gets the first try wherever they would be needed.
    # Only a block diagonal is sure not to understate γ, and with it the noise.
    if isinstance(inverse, MethodInverse):
        is_block_diagonal = as_method(inverse.form).is_block_diagonal
        if is_block_diagonal and not is_cheaply_known(inverse):
            yield ApproximateSpectrum(inverse)
    yield from true_spectra(inverse)


def _consistent_damping(spectrum: Spectrum, fit: Residuals, noise: float | None, trace: float) -> float:
    """Return the largest λ that equals ασ². Smaller ones, such as 0 for an interpolating network, overfit."""

    def update(damping: float) -> float:
        dimension, variance, precision = _estimates(spectrum, fit, noise, damping)
        if noise is not None:
            return precision * variance
        # With under one residual left free nothing measures the noise, so λ may fall no further.
        free = max(fit.independent_count - dimension, np.finfo(float).eps)
        return max(precision * variance, damping / free if free < 1 < fit.independent_count else 0)

    # At λ = tr K, γ is under 1.
    return spectrum.fixed_point(update, start=trace)


def _estimates(
    spectrum: Spectrum, fit: Residuals, noise: float | None, damping: float
) -> tuple[float, float, float]:
    """Return γ, σ² and α at this λ."""
    dimension = spectrum.dimension(damping)
    if noise is None:
        refit_cost = spectrum.refit_cost(damping, fit.gradient, fit.parameters)
        variance = fit.noise_variance(dimension, refit_cost)
    else:
        variance = noise**2
    return dimension, variance, fit.prior_precision(dimension)
