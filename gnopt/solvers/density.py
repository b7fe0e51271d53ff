"""The density of a symmetric matrix's eigenvalues, by stochastic Lanczos quadrature.

The mean of f(λ) over K's p eigenvalues is tr f(K)/p, which is the mean of uᵀ·f(K)·u over random unit vectors
u. Lanczos from each u gives one Gauss rule for that form, which serves for every f. The density at t is the
case in which f is a narrow Gaussian around t.

Two errors are measured. That of sampling is the spread between the probes. That of the quadrature is taken to
be the change from the rule of fewer steps, which is a leading part of the same Lanczos matrix.

Lin, Saad and Yang, "Approximating spectral densities of large matrices", 2016.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.checks import finite_array, positive_number, require_memory, whole_number
from gnopt.errors import InputError
from gnopt.estimates import Estimate, standard_error
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import as_matrix
from gnopt.matrices.probes import checked_probes, probe_groups, random_signs
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import first_nonzero
from gnopt.solvers.quadrature import Quadrature, gauss_quadrature, lanczos_steps
from gnopt.storage import PathLike

_LIVE_VECTORS = 4
"""For one probe, in float64: two of the recurrence, K's product, and a temporary."""

_SHORTER_SHARE = 3 / 4
"""The rule for comparison has this share of the steps: enough fewer to differ where the full one is wrong."""

_LEAST_SPREAD = 1e-4
"""Nodes within this share of their size are taken for one eigenvalue, which float32 products have blurred."""

_MARGIN_WIDTHS = 5
"""The grid reaches this many widths past the nodes, beyond which lies under 10⁻⁶ of a Gaussian."""

_POINTS_PER_WIDTH = 8
_MOST_POINTS = 20_000
"""The grid is fine enough for a smooth plot, unless that would take more points than any screen has."""

_PLOTTED_DEPTH = 1e-2
"""The plot reaches down to this share of the peak that a single eigenvalue makes."""


@dataclass(frozen=True, eq=False, repr=False)
class SpectralDensity:
    """The distribution of the ``order`` eigenvalues of K, in NumPy arrays.

    It is about the ``weights``, whose sum is 1, at the increasing ``nodes``. ``density`` is that smoothed by
    a Gaussian of standard deviation ``width``, at the points of ``grid``. Its integral is 1. ``error`` is one
    standard error of each of its values, plus an estimate of the quadrature's error.
    """

    order: int
    grid: Array
    width: float
    _rules: list[Quadrature]
    _shorter_rules: list[Quadrature]

    @property
    def nodes(self) -> Array:
        return self._pooled_rule.nodes

    @property
    def weights(self) -> Array:
        return self._pooled_rule.weights

    @property
    def density(self) -> Array:
        return self._density_and_error[0]

    @property
    def error(self) -> Array:
        return self._density_and_error[1]

    def mean(self, function: Callable[[Array], Array]) -> Estimate:
        """The mean of ``function`` over the eigenvalues, which is tr f(K)/p, as a float with an ``error``."""

        def values_at(nodes: Array) -> Array:
            values = finite_array(function(nodes.copy()), "function(nodes)")
            if values.shape != nodes.shape:
                raise InputError(
                    f"the function must act on each entry, but turned shape {nodes.shape} into {values.shape}"
                )
            return values

        value, error = self._integral(values_at)
        return Estimate(float(value), float(error))

    def smoothed(self, width: float | None = None, grid: Any = None) -> "SpectralDensity":
        """The same estimate with another Gaussian, or at other points. This needs no further products."""
        if width is None:
            width = self.width
        width = positive_number(width, "width")
        if grid is None:
            grid = _covering_grid(self._rules, width)
        grid = to_host(finite_array(grid, "grid")).astype(np.float64)
        if grid.ndim != 1:
            raise InputError(f"grid must be a vector, but has shape {grid.shape}")
        return SpectralDensity(self.order, grid, width, self._rules, self._shorter_rules)

    def plot(self, path: PathLike | None = None, *, axes: Any = None, label: str | None = None) -> Any:
        """Draw the density with its error on a logarithmic scale, and return Matplotlib's figure.

        It goes on the ``axes`` if they are given, and is saved if there is a ``path``.
        """
        from matplotlib.figure import Figure  # Takes a second to import.

        if axes is None:
            axes = Figure(figsize=(6.4, 4), layout="constrained").subplots()
        bottom = _PLOTTED_DEPTH * self._gaussian_height / self.order
        floor = bottom / 2  # Zeros have no logarithm, so they are drawn just out of sight.
        (line,) = axes.plot(self.grid, np.maximum(self.density, floor), label=label)
        lower = np.maximum(self.density - self.error, floor)
        upper = np.maximum(self.density + self.error, floor)
        axes.fill_between(self.grid, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
        axes.set(xlabel="eigenvalue", ylabel="density", yscale="log")
        axes.autoscale()  # An earlier plot on these axes has fixed their limits.
        axes.set_ylim(bottom=bottom)
        axes.grid(alpha=0.3)
        if path is not None:
            axes.figure.savefig(path, dpi=130)
        return axes.figure

    def __repr__(self) -> str:
        span = f"from {self.nodes[0]:.3g} to {self.nodes[-1]:.3g}"
        return f"<spectral density of order {self.order:,}, {span}, by {len(self._rules)} probes>"

    @cached_property
    def _pooled_rule(self) -> Quadrature:
        nodes = np.concatenate([rule.nodes for rule in self._rules])
        weights = np.concatenate([rule.weights for rule in self._rules]) / len(self._rules)
        increasing = np.argsort(nodes)
        return Quadrature(nodes[increasing], weights[increasing])

    @cached_property
    def _density_and_error(self) -> tuple[Array, Array]:
        def bumps(nodes: Array) -> Array:
            offsets = (nodes[:, None] - self.grid) / self.width
            return np.exp(-(offsets**2) / 2)

        # The height comes last, since its square in a standard error could overflow.
        density, error = self._integral(bumps)
        return self._gaussian_height * density, self._gaussian_height * error

    @property
    def _gaussian_height(self) -> float:
        return 1 / (self.width * math.sqrt(2 * math.pi))

    def _integral(self, function: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Return the probes' mean of Σ w·function(θ), and its error. The nodes lie along the first axis."""
        sums = np.array([rule.weights @ function(rule.nodes) for rule in self._rules])
        shorter_sums = np.array([rule.weights @ function(rule.nodes) for rule in self._shorter_rules])
        mean = sums.mean(axis=0)
        quadrature_error = abs(mean - shorter_sums.mean(axis=0))
        return mean, standard_error(sums) + quadrature_error


def spectral_density(K: Any, *, probes: int = 8, steps: int = 64, seed: int = 0) -> SpectralDensity:
    """The distribution of the eigenvalues of a symmetric K, which may be indefinite, with its measured error.

    It takes ``probes``·``steps`` products in K's dtype, and holds four vectors if K is huge, whatever the
    number of steps. It resolves 1/``steps`` of the spectrum's range. Its noise falls with √(``probes``·p).
    """
    K = as_matrix(K, copy=False)
    probes, seed = checked_probes(K, probes, seed)
    order = K.shape[0]
    with K.comm.validating() as same:
        steps = whole_number(steps, "steps", 2)
        same["numbers of steps"] = steps
        require_memory(_LIVE_VECTORS * 8 * order, f"a spectral density of order {order:,}", K.xp)
        # The eigenvectors of a Lanczos matrix, and LAPACK's work space.
        require_memory(2 * 8 * steps**2, f"a quadrature of {steps:,} steps")

    rules = []
    shorter_rules = []
    for numbers in probe_groups(K, probes):
        for alphas, betas in _lanczos_matrices(K, numbers, steps, seed):
            rules.append(_leading_rule(alphas, betas, steps))
            shorter_rules.append(_leading_rule(alphas, betas, int(_SHORTER_SHARE * steps)))
    rules, shorter_rules = K.comm.decide((rules, shorter_rules))

    width = _resolved_width(rules, steps)
    return SpectralDensity(order, _covering_grid(rules, width), width, rules, shorter_rules)


def _lanczos_matrices(K: Matrix, numbers: range, steps: int, seed: int) -> Array:
    """Return α and β for the probes of these numbers, shaped (probes, 2, steps), or with fewer steps."""
    starts = random_signs(K, numbers, seed).astype(np.float64)
    starts /= math.sqrt(K.shape[0])
    coefficients = itertools.islice(lanczos_steps(K, starts), steps)
    return np.array(list(progress_bar("spectral density", coefficients, steps))).T


def _leading_rule(alphas: Array, betas: Array, steps: int) -> Quadrature:
    """Return the rule of the first ``steps`` steps, or of fewer if a β of 0 ends the recurrence."""
    size = 1 + np.count_nonzero(betas[: steps - 1])
    return gauss_quadrature(alphas[:size], betas[: size - 1])


def _resolved_width(rules: list[Quadrature], steps: int) -> float:
    """Return the width of the narrowest Gaussian that a rule of this many steps integrates well.

    On [−1, 1], the Chebyshev coefficient of degree n of a Gaussian of width σ is about exp(−n²σ²/2). The rule
    is exact below n = 2·steps, so σ = 2/steps leaves e⁻⁸.
    """
    lowest, highest = _extent(rules)
    size = max(abs(lowest), abs(highest))
    spread = first_nonzero(max(highest - lowest, _LEAST_SPREAD * size), 1.0)
    return spread / steps


def _covering_grid(rules: list[Quadrature], width: float) -> Array:
    lowest, highest = _extent(rules)
    start = lowest - _MARGIN_WIDTHS * width
    stop = highest + _MARGIN_WIDTHS * width
    points = min(_POINTS_PER_WIDTH * (stop - start) / width, _MOST_POINTS)
    return np.linspace(start, stop, round(points))


def _extent(rules: list[Quadrature]) -> tuple[float, float]:
    """Return the lowest and the highest node."""
    return float(min(rule.nodes[0] for rule in rules)), float(max(rule.nodes[-1] for rule in rules))
