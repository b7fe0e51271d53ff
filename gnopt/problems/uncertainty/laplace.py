"""The Laplace approximation: a Gaussian around a network's parameters, with the full Gauss-Newton matrix."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from gnopt.autodiff import logsumexp, sigmoid
from gnopt.backend import Array, batches, eigh, to_host
from gnopt.checks import one_of, positive_number, whole_number
from gnopt.device import limited_by, use_device
from gnopt.errors import FormatError, InputError
from gnopt.nn.curvature.gauss_newton import GaussNewton, gauss_newton
from gnopt.nn.network import Network
from gnopt.nn.saved import network_bytes, read_network
from gnopt.parallel import communicator
from gnopt.problems.uncertainty.influence import on_test_data, output_gradients
from gnopt.problems.uncertainty.inverse import ENTRIES_AT_ONCE, Inverse, curvature_draws
from gnopt.solvers.approximation import Settings, gaussian
from gnopt.storage import PathLike, array_digest, write_bytes

FORMAT, VERSION = "gnopt-posterior", 1
_DRAWS = 4096


class Estimate(float):
    """A number with one standard ``error``, which is 0 if it is exact."""

    error: float

    def __new__(cls, value: float, error: float = 0.0) -> Self:
        (estimate := super().__new__(cls, value)).error = error
        return estimate

    @property
    def value(self) -> float:
        return float(self)


def laplace(
    net: Network,
    X: Any,
    y: Any,
    loss: str = "squared",
    *,
    prior_precision: float = 1.0,
    noise: float = 1.0,
    approximation: str = "full",
    sample_weights: Any = None,
    max_bytes: float | None = None,
    comm: Any = None,
    memory_budget: int | None = None,
    seed: int = 0,
) -> "Posterior":
    """The posterior N(θ, Λ⁻¹) around the network's parameters θ, with Λ = K/noise² + prior_precision·I.

    K is summed over the samples, and the prior is N(0, I/prior_precision). ``noise`` is the standard
    deviation of the targets under the squared loss. An ``approximation`` of ``"diagonal"`` or ``"kronecker"``
    replaces K by that form. With ``comm``, each rank passes its own samples, and all later calls are
    collective.
    """
    K = gauss_newton(
        net, X, loss, reduction="sum", sample_weights=sample_weights, comm=comm, memory_budget=memory_budget
    )
    with K.comm.together():
        if positive_number(noise, "noise") != 1 and loss != "squared":
            raise InputError(f"noise belongs to the squared loss; {loss} has none")
        one_of(approximation, ("full", "diagonal", "kronecker"), "approximation")
        Settings(max_bytes=max_bytes, seed=seed)
        settings = (
            positive_number(prior_precision, "prior_precision"),
            float(noise),
            approximation,
            max_bytes,
            int(seed),
        )
        y = K.checked_targets(y).copy()
    K.comm.require_same(settings=settings)
    return Posterior(K, y, loss, *settings)


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Predictions are those of the network linearised at θ. ``matrix`` is K."""

    matrix: GaussNewton
    _y: Array
    loss: str
    prior_precision: float
    noise: float
    approximation: str
    max_bytes: float | None
    seed: int

    @property
    def network(self) -> Network:
        return self.matrix.network

    def variance(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """diag(JΛ⁻¹Jᵀ) for each sample of X, of shape (n, outputs): the outputs' variance, without the noise.

        Each is within ``rtol`` of its true value.
        """
        return self._covariances(X, 1, rtol).reshape(len(X), -1)

    def covariance(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """JΛ⁻¹Jᵀ for each sample of X, of shape (n, outputs, outputs)."""
        return self._covariances(X, self.matrix.jacobian.model.anatomy.outputs, rtol)

    def probabilities(self, X: Any, *, rtol: float = 1e-4) -> Array:
        """The mean softmax, or sigmoid, of the logits' Gaussian, of shape (n, outputs), to about 10⁻³."""
        from scipy.stats.qmc import Sobol  # Takes half a second to import.

        if self.loss == "squared":
            raise InputError("the squared loss has no class probabilities; use variance")
        xp, logits = self.matrix.xp, self.network(X).reshape(len(X), -1, 1)
        is_binary, pieces = self.loss == "binary_cross_entropy", []
        points = Sobol(1 if is_binary else logits.shape[1], rng=self.seed).random(_DRAWS)
        draws = xp.asarray(ndtri(points.T + 2.0**-31))
        if is_binary:
            roots = self.variance(X, rtol=rtol)[:, :, None] ** 0.5
        else:
            values, vectors = eigh(self.covariance(X, rtol=rtol))
            roots = vectors * abs(values[:, None]) ** 0.5 @ vectors.mT
        for part in batches(len(logits), (1 << 22) // (_DRAWS * logits.shape[1])):
            f = logits[part] + roots[part] @ draws
            pieces.append(
                (sigmoid(f) if is_binary else xp.exp(f - logsumexp(f, 1, keepdims=True))).mean(axis=2)
            )
        return xp.concatenate(pieces)

    @limited_by("count")
    def sample(self, count: int = 1, *, seed: int = 0) -> Array:
        """Parameter vectors drawn from the posterior, as the rows of a count × p matrix."""
        inverse, rng = self._inverse, np.random.default_rng(whole_number(seed, "seed", 0))
        if self.approximation != "full":
            deviations = inverse.trusted().sample(count, seed=seed, inverse=True)
        else:
            K, count = inverse.K, whole_number(count, "count")
            draws = curvature_draws(K, rng, count) + inverse.damping**0.5 * gaussian(
                K, rng, K.shape[0], count
            )
            deviations = inverse.solved(draws, 1e-6)
        return self.network.parameters + self.noise * deviations.T

    def log_evidence(self, *, probes: int = 32) -> Estimate:
        """log p(y | θ) − ½α‖θ‖² − ½·log det(Λ/α), for α the prior precision. ``logdet`` takes ``probes``."""
        K, inverse = self.matrix.in_float64(), self._inverse
        likelihood, determinant = -K.loss(self._y) / self.noise**2, inverse.logdet(probes)
        if self.loss == "squared":
            count = sum(K.comm.gather(sum(samples.total_weight() for samples in K.jacobian.samples)))
            likelihood -= count * K.jacobian.model.anatomy.outputs * math.log(2 * math.pi * self.noise**2) / 2
        complexity = (
            self.prior_precision * self._size + determinant.value - K.shape[0] * math.log(inverse.damping)
        )
        return Estimate(likelihood - complexity / 2, determinant.error / 2)

    def tuned(self) -> "Posterior":
        """The posterior at the same θ with the prior precision α of the highest evidence.

        There α‖θ‖² = tr K(K + α·noise²·I)⁻¹, which beyond 2,048 parameters is estimated from 16 probes.
        """
        damping = self._inverse.balanced_damping(self._size / self.noise**2)
        return replace(self, prior_precision=damping / self.noise**2)

    def save(self, path: PathLike) -> None:
        """Write one file for ``load_posterior``. It holds the network and the training data."""
        K, shape = self.matrix, self.matrix.jacobian.model.anatomy.sample_shape
        own = K.all_samples()
        arrays = {"X": own.X, "y": self._y} | ({} if own.weights is None else {"weights": own.weights})
        parcels = K.comm.exchange(
            [None if rank else {k: to_host(a) for k, a in arrays.items()} for rank in range(K.comm.size)]
        )
        with K.comm.together():
            if K.comm.rank == 0:
                data = {
                    f"/{name}": np.concatenate([parcel[name] for parcel in parcels if parcel])
                    for name in arrays
                }
                settings = {
                    name: getattr(self, name)
                    for name in ("loss", "prior_precision", "noise", "approximation", "seed")
                }
                digests = {name: array_digest(array) for name, array in data.items()}
                content = {"format": FORMAT, "version": VERSION, "settings": settings, "sha256": digests}
                write_bytes(path, network_bytes(self.network, shape, content, data))

    def __repr__(self) -> str:
        return (
            f"<{self.approximation} posterior of {self.matrix.shape[0]:,} parameters, prior precision "
            f"{self.prior_precision:.4g}>"
        )

    @cached_property
    def _inverse(self) -> Inverse:
        """Λ⁻¹ is noise² times this."""
        damping = self.prior_precision * self.noise**2
        return Inverse(self.matrix.in_float64(), damping, self.approximation, self.max_bytes, self.seed)

    @property
    def _size(self) -> float:
        return float((self.network.parameters.astype(float) ** 2).sum())

    @limited_by("max_bytes")
    def _covariances(self, X: Any, size: int, rtol: float) -> Array:
        K = self.matrix
        with K.comm.together():
            test, rtol = on_test_data(K, X), positive_number(rtol, "rtol")
        K.comm.require_same_arrays("test data", *(samples.X for samples in test.jacobian.samples))
        columns = min(ENTRIES_AT_ONCE // K.shape[0], 1024)
        parts = batches(test.samples, columns // K.jacobian.model.anatomy.outputs)
        gradients = (K.comm.broadcast(output_gradients(test, part.start, part.stop)) for part in parts)
        return self.noise**2 * K.xp.concatenate([self._inverse.forms(B, size, rtol) for B in gradients])


def load_posterior(path: PathLike, *, device: str = "cpu", comm: Any = None, **limits: Any) -> Posterior:
    """Read what ``Posterior.save`` wrote. ``limits`` are ``max_bytes`` and ``memory_budget``."""
    ranks, xp = communicator(comm), use_device(device)
    with ranks.together():
        net, content, data = read_network(path)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise FormatError(f"{path} holds a network, but no posterior")
        if content.get("version") != VERSION:
            raise FormatError(
                f"{path} has unknown {FORMAT} version {content.get('version')!r}; this gnopt "
                f"reads version {VERSION}"
            )
        if content.get("sha256") != {name: array_digest(array) for name, array in data.items()}:
            raise FormatError(f"{path} has been altered: its data do not match their checksums")
    own = {name: xp.asarray(array[ranks.share(len(array))]) for name, array in data.items()}
    return laplace(
        net,
        own["/X"],
        own["/y"],
        sample_weights=own.get("/weights"),
        comm=ranks,
        **content["settings"],
        **limits,
    )
