"""How the fit of the linearised network depends on the damping λ, and the search for a λ that suits it."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
from scipy.optimize import brentq

from gnopt.backend import Array, to_host
from gnopt.matrices.base import Matrix
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.problems.uncertainty.inverse.approximate import ApproximateInverse
from gnopt.problems.uncertainty.inverse.base import Inverse
from gnopt.problems.uncertainty.inverse.exact import ExactInverse
from gnopt.problems.uncertainty.inverse.iterative import ITERATIVE_CONDITION
from gnopt.problems.uncertainty.inverse.row_sample import RowSample
from gnopt.problems.uncertainty.inverse.sampled import SampledInverse
from gnopt.solvers.quadrature import gauss_quadrature, lanczos_steps
from gnopt.solvers.singular import can_decompose

_EIGENVALUE_CONDITION = 1e13
"""The largest tr K/λ for K's computed eigenvalues, which are then wrong by about a thousandth of λ."""

_SINGULAR_CONDITION = 1e20
"""The same for A's singular values. Variances from them are then still right to 10⁻⁴."""

_PROBES = 16
_PROBE_TOLERANCE = 1e-3

_LANCZOS_STEPS = 16
"""At a λ that is ρ times or 1/ρ of λ₀, the quadrature's error falls like exp(−4·steps/√ρ)."""

_SHORTEST_STEP = math.log(2)
_LONGEST_STEP = math.log(100)
"""A solve costs more at a smaller λ, so the search must not jump far below its goal."""


class Spectrum(ABC):
    """Functions of K's eigenvalues s, for λ from ``least_damping`` up. All ranks get the same values.

    ``accuracy`` is the relative accuracy to which it is worth finding a λ. ``inverse`` has all that has been
    factorised so far, at some λ.
    """

    inverse: Inverse
    least_damping: float
    accuracy: float

    @abstractmethod
    def dimension(self, damping: float) -> float:
        """Return the effective number of parameters, γ = Σ s/(s + λ)."""

    @abstractmethod
    def refit_cost(self, damping: float, gradient: Array, parameters: Array) -> float:
        """Return the rise in the sum of squares if the linearised network is refitted with ½λ‖θ‖² added.

        For the gradient g of half that sum, the step is d = −(K + λI)⁻¹(g + λθ), and the rise 2gᵀd + dᵀKd.
        """

    def fixed_point(self, update: Callable[[float], float], start: float) -> float:
        """Return the λ = update(λ) that iteration from ``start`` leads to, or else ``least_damping``."""

        @functools.cache
        def drift(log_damping: float) -> float:
            updated = max(update(math.exp(log_damping)), np.finfo(float).tiny)
            return math.log(updated) - log_damping

        lowest = math.log(self.least_damping)
        here = max(math.log(start), lowest)
        while drift(here) != 0:
            length = np.clip(abs(drift(here)), _SHORTEST_STEP, _LONGEST_STEP)
            there = max(here + math.copysign(length, drift(here)), lowest)
            if there == here:
                return self.least_damping
            if drift(here) * drift(there) < 0:
                return math.exp(brentq(drift, here, there, xtol=self.accuracy))
            here = there
        return math.exp(here)


class KnownSpectrum(Spectrum):
    """From eigenvalues, and the eigenvectors as the columns of ``basis``. Those left out are zero."""

    accuracy = 1e-10

    def __init__(self, inverse: Inverse, values: Array, basis: Array, condition: float) -> None:
        self.inverse = inverse
        self._comm = inverse.K.comm
        self._values = self._comm.broadcast(np.maximum(to_host(values), 0))
        self._basis = basis
        self.least_damping = inverse.trace() / condition

    def dimension(self, damping: float) -> float:
        return float(np.sum(self._values / (self._values + damping)))

    def refit_cost(self, damping: float, gradient: Array, parameters: Array) -> float:
        slopes = to_host(gradient @ self._basis)
        position = to_host(parameters @ self._basis)
        step = -(slopes + damping * position) / (self._values + damping)
        return self._comm.decide(float(2 * slopes @ step + self._values @ step**2))


class ApproximateSpectrum(Spectrum):
    """From an approximation of K, which allows no refit. A block diagonal's γ is never below the true one."""

    accuracy = KnownSpectrum.accuracy

    def __init__(self, inverse: ApproximateInverse) -> None:
        self.inverse = inverse
        self._approximation = inverse.approximation()
        self.least_damping = inverse.trace() / _SINGULAR_CONDITION

    def dimension(self, damping: float) -> float:
        return self._approximation.with_damping(damping).effective_dimension()

    def refit_cost(self, damping: float, gradient: Array, parameters: Array) -> float:
        return 0.0


class SampledSpectrum(Spectrum):
    """From a sample of rows at λ₀, without factorising it again.

    Its hat matrix H has the eigenvalues h = s/(s + λ₀), so γ is the trace of a function of H. Lanczos
    quadrature gives nodes h and weights that serve for every λ.
    """

    accuracy = KnownSpectrum.accuracy

    def __init__(self, inverse: SampledInverse) -> None:
        sample = inverse.approximation()
        self.inverse = inverse
        self.least_damping = inverse.trace() / ITERATIVE_CONDITION
        steps = lanczos_steps(_HatMatrix(sample), sample.signs() / math.sqrt(sample.rank))
        alphas, betas = np.array(list(itertools.islice(steps, _LANCZOS_STEPS))).transpose(1, 2, 0)
        rules = [gauss_quadrature(alpha, beta[:-1]) for alpha, beta in zip(alphas, betas, strict=True)]
        nodes, weights = inverse.K.comm.decide(np.concatenate(rules, axis=1))
        self._fits = nodes.clip(0, 1)
        self._weights = weights * sample.rank / len(rules)

    def dimension(self, damping: float) -> float:
        fits = self._fits
        return float(np.sum(self._weights * fits / (fits + (1 - fits) * damping / self.inverse.damping)))

    def refit_cost(self, damping: float, gradient: Array, parameters: Array) -> float:
        return 0.0


class _HatMatrix(Matrix):
    def __init__(self, sample: RowSample) -> None:
        K = sample.matrix
        super().__init__(sample.rank, np.float64, K.costs, K.xp, K.comm)
        self._sample = sample

    def _product(self, vectors: Array) -> Array:
        return self._sample.hat_product(vectors)


class ProbedSpectrum(Spectrum):
    """From solves: γ is the mean of bᵀ(K + λI)⁻¹b over b = Aᵀz, for z of random signs (Hutchinson)."""

    inverse: ExactInverse
    accuracy = 0.1

    def __init__(self, inverse: ExactInverse) -> None:
        K = inverse.K
        A = WholeJacobian(K)
        inverse.factorize()
        self.inverse = inverse
        self.least_damping = inverse.trace() / ITERATIVE_CONDITION

        # Every rank draws all the signs and keeps its own, so that the number of ranks does not matter.
        # The stream is not the seed's own, from which the user may well have drawn the data.
        rng = np.random.default_rng(np.random.SeedSequence(inverse.settings.seed, spawn_key=[2]))
        bits = rng.integers(2, size=(A.row_count, _PROBES), dtype=np.int8)
        own_signs = K.xp.asarray(2.0 * bits[A.own_rows] - 1)
        self._probes = A.apply_transpose(own_signs)

    def dimension(self, damping: float) -> float:
        forms = self._at(damping).forms(self._probes, 1, _PROBE_TOLERANCE)
        return min(float(to_host(forms).mean()), self.inverse.K.shape[0])

    def refit_cost(self, damping: float, gradient: Array, parameters: Array) -> float:
        K = self.inverse.K
        pull = gradient + damping * parameters
        step = -self._at(damping).solved(pull[:, None], _PROBE_TOLERANCE)[:, 0]
        return K.comm.decide(float(2 * gradient @ step + step @ (K @ step)))

    def _at(self, damping: float) -> ExactInverse:
        if damping != self.inverse.damping:
            self.inverse = self.inverse.with_damping(damping)
        return self.inverse


def is_cheaply_known(inverse: Inverse) -> bool:
    """Return whether K's whole spectrum can be had without iterations."""
    return inverse.is_small or inverse.has_few_rows()


def true_spectra(inverse: Inverse) -> Iterator[Spectrum]:
    """Yield K's own spectrum in the cheapest way, and then in any way that reaches a smaller λ."""
    K = inverse.K
    if inverse.is_small:
        values, vectors = K.xp.linalg.eigh(K[:, :])
        yield KnownSpectrum(inverse, values, vectors, _EIGENVALUE_CONDITION)
    elif not inverse.has_few_rows():
        yield ProbedSpectrum(inverse.exact())

    if can_decompose(K, inverse.settings):
        singular = inverse.decomposition()
        yield KnownSpectrum(inverse, singular.values, singular.basis, _SINGULAR_CONDITION)
