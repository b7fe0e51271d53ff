"""log det(K + λI), from a preconditioner P and a stochastic estimate of what P misses.

    log det(K + λI) = log det P + tr log W,        W = P^-½·(K + λI)·P^-½.

The trace is p times the mean of uᵀ·log(W)·u over random unit vectors u, and each such form is a Gauss
quadrature from Lanczos's tridiagonal matrix. Conjugate gradients on a z drawn from N(0, P) give the Lanczos
coefficients of W for the u along P^-½·z, so no root of P is needed. An exact P needs no correction.

Ubaru, Chen and Saad, "Fast estimation of tr(f(A)) via stochastic Lanczos quadrature", 2017.
Gardner, Pleiss, Bindel, Weinberger and Wilson, "GPyTorch: blackbox matrix-matrix Gaussian process inference
with GPU acceleration", 2018.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.checks import whole_number
from gnopt.device import limited_by
from gnopt.errors import ConvergenceError, InputError
from gnopt.estimates import standard_error
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import as_matrix
from gnopt.progress import progress_bar
from gnopt.solvers import auto, cg
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.direct import DIRECT
from gnopt.solvers.methods import checked_preconditioner, checked_problem
from gnopt.solvers.quadrature import gauss_quadrature
from gnopt.solvers.singular import Singular, can_decompose, decompose
from gnopt.solvers.sparse.method import SPARSE, Plan, SparseIfCheaper

SMALL = 2048
"""Up to this order, K takes at most 34 MB, and an exact answer is worth factorising it."""

_EXACT_DIGITS = 1e-10
"""A value with ten right digits is called exact."""

_ACCEPTED_ROUNDING = 1e-3
"""Up to here a factor's rounding is only reported, since A's singular values cost twenty times as much."""

_MOST_ROUNDING = 0.5
"""The estimate of the rounding is of first order, and bounds nothing once it nears 1."""

_LANCZOS_CONDITION = 1e14
"""A Ritz value this far below the largest is rounding, and so is its logarithm."""

_ENERGY_REDUCTION = 1e-7
_TOLERATED_BIAS = 1e-3
"""A quadrature's error is a bias that falls like the residual's energy, and the trace multiplies it by p. So
the energy is cut by the first factor, or by the second over p, which leaves a bias far below the noise."""

_MOST_STEPS = 5000
"""The eigenvectors of a tridiagonal matrix of this order already take 200 MB."""

_SINGULAR = "K + λI is singular to working precision; raise the damping, or scale the features"


class LogDeterminant(NamedTuple):
    """``error`` is one standard error of ``value`` plus a bound on its rounding; 0 if the value is exact."""

    value: float
    error: float
    method: str


@limited_by("max_bytes")
def logdet(
    K: Any,
    *,
    damping: float,
    method: str | Method = "auto",
    preconditioner: Approximation | None = None,
    probes: int = 32,
    max_bytes: float | None = None,
    seed: int = 0,
) -> LogDeterminant:
    """log det(K + λI) for λ = ``damping``: exact where that is cheap, and otherwise with a standard error.

    The error falls with the square root of ``probes``, and with the quality of the preconditioner.
    """
    K = as_matrix(K, copy=False)
    K, damping, method, settings = checked_problem(K, damping, method, max_bytes=max_bytes, seed=seed)
    with K.comm.validating() as same:
        same["numbers of probes"] = whole_number(probes, "probes", 2)
    order = K.shape[0]
    if preconditioner is not None:
        P = checked_preconditioner(preconditioner, K, damping, method)
    elif isinstance(method, auto.Automatic):
        P = _automatic_preconditioner(K, damping, settings, probes)
    else:
        P = checked_build(method, K, damping, settings)

    is_of_this_matrix = P.matrix is K  # One that was given may come from another.
    if is_of_this_matrix and _is_spoiled_by_rounding(P) and can_decompose(K, settings):
        P = decompose(K, damping)

    rounding = P.rounding_error()
    if is_of_this_matrix and P.is_singular:
        raise InputError(
            "K + λI is singular to working precision, or K is not semidefinite; raise the damping"
        )
    if rounding > _MOST_ROUNDING:
        raise InputError(_SINGULAR)

    value = P.agreed_logdet()
    if is_of_this_matrix and P.is_exact:
        return LogDeterminant(value, reported_error(rounding, value, order), P.method)

    M = cg.DampedMatrix(K, damping)
    draws = P.sample(probes, seed=seed + 1)
    corrections = order * M.agreed(_quadratures(M, P, draws))
    sampling_error = standard_error(corrections)
    # Rounding in the sum of p logarithms limits the accuracy, however well the probes agree.
    error = sampling_error + rounding + _EXACT_DIGITS * order
    return LogDeterminant(float(value + corrections.mean()), float(error), P.method)


def reported_error(rounding: float, value: float, order: int) -> float:
    """Return a bound on the rounding of a sum of ``order`` logarithms, or 0 if that counts as exact."""
    if rounding > _EXACT_DIGITS * max(abs(value), order):
        return rounding
    return 0.0


def _automatic_preconditioner(K: Matrix, damping: float, settings: Settings, probes: int) -> Approximation:
    budget = DIRECT.budget(K, replace(settings, is_automatic=True))
    if K.shape[0] <= SMALL and DIRECT.nbytes(K, settings) <= budget:
        exact: Method = DIRECT
        if SPARSE.unmet_need(K) is None:
            exact = SparseIfCheaper(Plan(K, settings), DIRECT.setup_work(K, settings), DIRECT)
        return checked_build(exact, K, damping, settings)
    # A quadrature needs about half the digits of a solve, and so half its iterations.
    return auto.first_preconditioner(K, damping, settings, columns=probes // 2)


def _is_spoiled_by_rounding(P: Approximation) -> bool:
    """Return whether P was meant to be exact, but has lost so much that A's singular values would help."""
    if not P.built_by.is_exact or P.damping == 0 or isinstance(P, Singular):
        return False
    return not (P.is_exact and P.rounding_error() <= _ACCEPTED_ROUNDING)


def _quadratures(M: cg.DampedMatrix, P: Approximation, draws: Array) -> Array:
    """Return uᵀ·log(W)·u for the unit vector u along P^-½·z, for each column z of ``draws``."""
    order, count = draws.shape
    reduction = min(_ENERGY_REDUCTION, _TOLERATED_BIAS / order)
    lengths: list[list[float]] = [[] for _ in range(count)]
    energies: list[list[float]] = [[] for _ in range(count)]
    targets = np.zeros(count)
    x = M.K.xp.zeros_like(draws)
    steps = cg.iterate(M, P.precondition, x, draws, targets, is_agreed=P.agrees_over(M.K.comm))

    for step in progress_bar("log-determinant", steps):
        for column, length, energy in zip(step.active, step.lengths, step.energies, strict=True):
            if energies[column] and energy <= reduction * energies[column][0]:
                targets[column] = np.inf  # This ends the column's iteration.
            elif length > 0:
                lengths[column].append(length)
                energies[column].append(energy)
            else:
                raise InputError(_SINGULAR)
            if len(lengths[column]) > _MOST_STEPS:
                raise ConvergenceError(
                    f"Lanczos did not converge in {_MOST_STEPS} steps with {P.method}; try another method"
                )
    return np.array([_log_quadrature(np.array(lengths[k]), np.array(energies[k])) for k in range(count)])


def _log_quadrature(lengths: Array, energies: Array) -> float:
    """Return e₁ᵀ·log(T)·e₁, for the Lanczos matrix T that these steps of conjugate gradients imply."""
    ratios = energies[1:] / energies[:-1]
    diagonal = 1 / lengths + np.append(0, ratios / lengths[:-1])
    off_diagonal = np.sqrt(ratios) / lengths[:-1]
    ritz_values, weights = gauss_quadrature(diagonal, off_diagonal)
    if ritz_values[0] * _LANCZOS_CONDITION < ritz_values[-1]:
        raise InputError(_SINGULAR)
    return float(weights @ np.log(ritz_values))
