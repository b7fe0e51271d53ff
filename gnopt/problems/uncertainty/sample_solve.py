"""(K + λI)X = B to a certified energy of the error, by block conjugate gradients with a sample of A's rows.

Each step has a block of directions D with DᵀMD = I, for M = K + λI, and every column moves along all of them:

    X ← X + D·DᵀR,    R ← R − MD·DᵀR.

The sample preconditions the steps, and bounds the error as it does so. On a classifier, that bound is a
hundredth of ‖r‖²/λ. The steps are in float32 where K allows, and the true residual in float64 confirms them.

O'Leary, "The block conjugate gradient algorithm and related methods", 1980.
"""

import math

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.errors import InputError
from gnopt.problems.uncertainty.row_sample import RowSample
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.mixed_precision import rough_matrix

_ROUNDS = 4
_ROUGH_ROUNDS = 2
"""One round nearly always does. If two have not, float32 may be the cause."""

_MOST_STEPS = 50
"""A sample that is large enough cuts the energy by a factor of 2 to 10 in each step."""

_TARGET_MARGIN = 0.9
"""The recurrence aims a little below the tolerance, so that its drift does not cost another round."""

_LEAST_INDEPENDENCE = 1e-4
"""A combination of unit directions with less energy than this is left to a later step, as it may be noise."""


def solved_by_sample(P: RowSample, B: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Return X and its residual, or None if some column's error may exceed ``tolerance`` of its energy."""
    K = P.matrix
    M = DampedMatrix(K, P.damping)
    rough = rough_matrix(K, M, B.shape[1]) or M
    x = K.xp.zeros_like(B)
    residual = B.copy()
    energies = np.zeros(B.shape[1])
    unsure = np.arange(B.shape[1])
    for number in range(_ROUNDS):
        operator = rough if number < _ROUGH_ROUNDS else M
        recurrence = residual[:, unsure]
        try:
            correction, bounds = _iterate(operator, P, recurrence, energies[unsure], tolerance)
        except InputError:  # Float32 may overflow. If that is K's own fault, float64 will say so later.
            continue
        x[:, unsure] += M.agreed(correction)
        residual[:, unsure] = M.residual(B[:, unsure], x[:, unsure])
        energies = M.dot(x, B + residual)

        # The root of the error's energy is a norm of the residual, so the triangle inequality holds.
        drifts = M.norms(residual[:, unsure] - recurrence)
        true_bounds = (np.sqrt(bounds) + drifts / math.sqrt(P.damping)) ** 2
        unsure = unsure[~(true_bounds <= tolerance * energies[unsure])]
        if not len(unsure):
            return x, residual
    return None


def _iterate(
    M: DampedMatrix, P: RowSample, residual: Array, energies: Array, tolerance: float
) -> tuple[Array, Array]:
    """Return about M⁻¹·residual, and a bound on each column's error. ``residual`` becomes what is left of it.

    ``energies`` are those of the solutions that this is to correct.
    """
    xp = M.K.xp
    x = xp.zeros_like(residual)
    energies = energies.copy()
    bounds = np.full(len(energies), np.inf)
    active = np.arange(len(energies))
    directions = images = residual[:, :0]
    for step in range(_MOST_STEPS + 1):
        preconditioned, bounds[active] = P.solve_and_bound(residual[:, active])
        is_unfinished = bounds[active] > _TARGET_MARGIN * tolerance * energies[active]
        active = active[is_unfinished]
        if not len(active) or step == _MOST_STEPS:
            break
        preconditioned = preconditioned[:, np.flatnonzero(is_unfinished)]
        directions = M.agreed(preconditioned - directions @ (images.T @ preconditioned))
        images = M.times(directions)
        mixing = xp.asarray(M.K.comm.decide(_orthonormalizer(to_host(directions.T @ images))))
        directions = directions @ mixing
        images = images @ mixing

        lengths = M.agreed(directions.T @ residual[:, active])
        x[:, active] += directions @ lengths
        residual[:, active] -= images @ lengths
        energies[active] += to_host(lengths**2).sum(axis=0)
    return x, bounds


def _orthonormalizer(gram: Array) -> Array:
    """Return W with Wᵀ·gram·W = I, which leaves out the combinations that nearly vanish."""
    scales = np.maximum(gram.diagonal(), np.finfo(float).tiny) ** -0.5
    values, vectors = np.linalg.eigh((gram + gram.T) / 2 * scales * scales[:, None])
    is_kept = values > _LEAST_INDEPENDENCE
    return scales[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])
