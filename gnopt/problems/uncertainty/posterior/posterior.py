"""A Gaussian around a network's parameters, and what follows from it for predictions."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.backend import Array, batches
from gnopt.checks import positive_number, whole_number
from gnopt.curvature.matrix import GaussNewton
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.estimates import Estimate
from gnopt.losses import Loss, TokenCrossEntropy
from gnopt.losses.entrywise import WeightedBinaryCrossEntropy
from gnopt.pickling import PickledByValue
from gnopt.problems.uncertainty.check import VarianceError, spread_outputs, variance_error
from gnopt.problems.uncertainty.inverse.base import ENTRIES_AT_ONCE, Inverse
from gnopt.problems.uncertainty.inverse.layer_forms import Gaussians
from gnopt.problems.uncertainty.new_samples import for_one_pass, on_test_inputs, output_rows, require_finite
from gnopt.problems.uncertainty.posterior.probabilities import mean_probabilities
from gnopt.problems.uncertainty.posterior.saved import write_posterior
from gnopt.problems.uncertainty.posterior.scales import Residuals
from gnopt.problems.uncertainty.posterior.tuning import tuned_inverse
from gnopt.solvers.base import Method
from gnopt.solvers.cholesky import FACTOR_ROUNDING
from gnopt.solvers.logdet import reported_error
from gnopt.storage import PathLike
from gnopt.tensors import like, tensor_in

_COLUMNS_AT_ONCE = 1024

_CHECK_RTOL = 1e-4
"""The accuracy of the exact variances in ``check``, and so the least error that it can tell."""


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(PickledByValue):
    """N(θ, Λ⁻¹) with Λ = K/noise² + prior_precision·I, where ``matrix`` is K.

    Predictions are those of the network linearised at θ.
    """

    matrix: GaussNewton
    loss: str | Loss | Any
    prior_precision: float
    noise: float
    _inverse: Inverse
    """(K + λI)⁻¹ for λ = prior_precision·noise². Λ⁻¹ is noise² times this."""
    is_noise_estimated: bool = False

    @property
    def network(self) -> Any:
        return self.matrix.network

    @property
    def approximation(self) -> str | Method:
        return self._inverse.form

    @property
    def max_bytes(self) -> float | None:
        return self._inverse.settings.max_bytes

    @property
    def seed(self) -> int:
        return self._inverse.settings.seed

    def variance(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """diag(JΛ⁻¹Jᵀ) for each sample of X, of shape (n, outputs): the outputs' variance, without the noise.

        Unless K is approximated, each is within ``rtol`` of its true value, or else
        ``ConvergenceError`` is raised.
        """
        test = self._on_test_inputs(X)
        return like(self._gaussians(test, 1, rtol).covariances.reshape(test.samples, -1), tensor_in(X))

    def covariance(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """JΛ⁻¹Jᵀ for each sample of X, of shape (n, outputs, outputs)."""
        test = self._on_test_inputs(X)
        outputs = test.objective.model.structure.outputs
        return like(self._gaussians(test, outputs, rtol).covariances, tensor_in(X))

    def probabilities(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """The mean softmax, or sigmoid, of the logits' Gaussian, of shape (n, outputs), to about 10⁻³.

        With a softmax at each position of a sequence, the shape is that of the logits.
        """
        fitted = self.matrix.objective.model.loss
        is_binary = self.loss == "binary_cross_entropy" or isinstance(fitted, WeightedBinaryCrossEntropy)
        if not is_binary and self.loss != "cross_entropy" and not isinstance(fitted, TokenCrossEntropy):
            name = self.loss if isinstance(self.loss, str) else str(fitted).removeprefix("the loss ")
            raise InputError(f"the {name} loss has no class probabilities; use variance")
        test = self._on_test_inputs(X)
        output_shape = test.objective.model.structure.output_shape
        if is_binary:
            output_shape = (math.prod(output_shape),)
            logits = self._gaussians(test, 1, rtol)
        elif len(output_shape) > 1 and getattr(fitted, "axis", -1) != -1:
            raise InputError("probabilities needs the classes on the outputs' last axis; use variance")
        else:
            # A shift of all logits changes no probability. Only the prior limits its variance, which could
            # swamp that of their differences, so it is left out.
            logits = self._gaussians(test, output_shape[-1], rtol, centred=True)
        probabilities = mean_probabilities(logits, is_binary, self.seed)
        return like(probabilities.reshape(test.samples, *output_shape), tensor_in(X))

    @limited_by("count")
    def sample(self, count: int = 1, *, seed: int = 0) -> Array:
        """Parameter vectors drawn from the posterior, as the rows of a count × p matrix."""
        count = whole_number(count, "count")
        seed = whole_number(seed, "seed", 0)
        deviations = self._inverse.drawn(count, seed)
        return self._parameters + self.noise * deviations.T

    @limited_by("max_bytes")
    def log_evidence(self, *, probes: int = 32) -> Estimate:
        """log p(y | θ) − ½α‖θ‖² − ½·log det(Λ/α), for α the prior precision. ``logdet`` takes ``probes``.

        Its ``error`` covers the sampling, the rounding, and any ``approximation`` of K.
        """
        K = self.matrix.in_float64()
        loss = K.objective.value()
        log_likelihood = -loss / self.noise**2
        if self.loss == "squared":
            target_count = K.objective.target_count()
            log_likelihood -= target_count * math.log(2 * math.pi * self.noise**2) / 2

        determinant = self._inverse.logdet(probes)
        log_volume_ratio = determinant.value - K.shape[0] * math.log(self._inverse.damping)
        value = log_likelihood - (self.prior_precision * self._squared_norm + log_volume_ratio) / 2

        # Each output is a sum of terms of the sizes Jₙᵢθᵢ, whose rounding remains even if they cancel.
        term_squares = K.objective.inner_product(K.diagonal(), K.objective.parameters**2)
        output_rounding = FACTOR_ROUNDING * math.sqrt(term_squares)
        loss_rounding = output_rounding * (math.sqrt(2 * abs(loss)) + output_rounding)
        likelihood_error = reported_error(loss_rounding / self.noise**2, value, K.shape[0])
        return Estimate(value, determinant.error / 2 + likelihood_error)

    @limited_by("max_bytes")
    def tuned(self, *, noise: bool | None = None) -> "Posterior":
        """The posterior at the same θ with the highest evidence. It keeps what this one has factorised.

        The prior precision is tuned, and so is a noise that was estimated. ``noise=True`` tunes one that was
        given too, and ``noise=False`` keeps either. So does a network that nearly interpolates its targets.
        """
        with self.matrix.comm.validating() as same:
            if noise is not None and not isinstance(noise, bool | np.bool_):
                raise InputError(f"noise says whether to tune the noise, so is True or False, not {noise!r}")
            if noise and self.loss != "squared":
                raise InputError(f"noise belongs to the squared loss; {self.loss} has none")
            same["settings"] = noise
        if self._squared_norm == 0 or self._inverse.trace() == 0:
            raise InputError(
                "the evidence has no maximum, since the parameters or their effects are all zero"
            )
        tunes_noise = self.is_noise_estimated if noise is None else noise
        fit = Residuals(self.matrix.in_float64().objective) if tunes_noise else None
        inverse, best_noise = tuned_inverse(self._inverse, self._squared_norm, self.noise, fit)
        return replace(
            self,
            prior_precision=inverse.damping / best_noise**2,
            noise=best_noise,
            is_noise_estimated=self.is_noise_estimated or bool(tunes_noise),
            _inverse=inverse,
        )

    @limited_by("max_bytes")
    def check(self, X: Any, *, count: int = 64, seed: int = 0) -> VarianceError:
        """The median relative error of ``variance(X)``, as a float with the ``worst`` error beside it.

        It is measured on ``count`` of the variances, spread over X, by an exact solve for each.
        """
        with self.matrix.comm.validating() as same:
            count = whole_number(count, "count")
            seed = whole_number(seed, "seed", 0)
            same["settings"] = (count, seed)
        test = on_test_inputs(self.matrix, X)
        chosen = spread_outputs(test.samples, test.objective.model.structure.outputs, count, seed)
        rows = output_rows(test, chosen)
        variances = self._inverse.row_forms(rows, 1, _CHECK_RTOL)
        if self._inverse.is_exact:
            return variance_error(variances, variances)
        return variance_error(variances, self._inverse.exact().row_forms(rows, 1, _CHECK_RTOL))

    def save(self, path: PathLike) -> None:
        """Write one file for ``load_posterior``. It holds the weights and the training data, but no code."""
        names = ("loss", "prior_precision", "noise", "approximation", "seed", "is_noise_estimated")
        write_posterior(path, self.matrix, {name: getattr(self, name) for name in names})

    def __repr__(self) -> str:
        noise = f", noise {self.noise:.4g}" if self.loss == "squared" else ""
        form = self.approximation
        if isinstance(form, Method):
            form = form.name
        return (
            f"<{form} posterior of {self.matrix.shape[0]:,} parameters, prior precision "
            f"{self.prior_precision:.4g}{noise}>"
        )

    @property
    def _parameters(self) -> Array:
        return self.matrix.objective.parameters

    @property
    def _squared_norm(self) -> float:
        return float((self._parameters.astype(float) ** 2).sum())

    @limited_by("max_bytes")
    def _on_test_inputs(self, X: Any) -> GaussNewton:
        if self._inverse.float32_is_enough():
            return for_one_pass(self.matrix, X)
        return for_one_pass(self.matrix.in_float64(), X)

    @limited_by("max_bytes")
    def _gaussians(self, test: GaussNewton, size: int, rtol: float, centred: bool = False) -> Gaussians:
        """Return the outputs, and the covariance of each ``size``; if ``centred``, less their mean."""
        K = self.matrix
        with K.comm.validating() as same:
            rtol = positive_number(rtol, "rtol")
            same["tolerances"] = rtol
        by_layers = self._inverse.layer_forms(test.jacobian.shape[0], rtol)
        if by_layers is None:
            with K.comm.together():
                means = K.xp.concatenate([panel.outputs() for panel in test.jacobian.panels])
                require_finite(means)
            return Gaussians(means, self._covariances(test, size, rtol, centred))
        with K.comm.together():
            means, forms = by_layers.gaussians(test, size, centred)
        return Gaussians(means, self.noise**2 * K.comm.broadcast(forms))

    def _covariances(self, test: GaussNewton, size: int, rtol: float, centred: bool) -> Array:
        K = self.matrix
        outputs = test.objective.model.structure.outputs
        columns = min(ENTRIES_AT_ONCE // test.jacobian.row_numbers(), _COLUMNS_AT_ONCE)
        pieces = []
        for part in batches(test.samples, columns // outputs):
            rows = output_rows(test, np.arange(part.start * outputs, part.stop * outputs))
            if centred:
                rows = rows.centred(size)
            pieces.append(self._inverse.row_forms(rows, size, rtol))
        return self.noise**2 * K.xp.concatenate(pieces)
