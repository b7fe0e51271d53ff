"""(K + λI)X = B to a certified energy of the error, with a sample of A's rows as the preconditioner.

The sample also bounds the error. On a classifier, its bound is a hundredth of ‖r‖²/λ, which saves a third
of the iterations. They run in float32 where K can, and the bound is of the true residual, in float64.
"""

import itertools
from contextlib import suppress

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.problems.uncertainty.row_sample import RowSample
from gnopt.solvers import cg
from gnopt.solvers.mixed_precision import rough_matrix

_ROUNDS = 4
_ROUGH_ROUNDS = 2
"""One round nearly always does. If two have not, float32 may be the cause."""

_MOST_STEPS = 50
"""A sample that is large enough cuts the energy by a factor of 2 to 10 in each step."""

_BOUND_OVER_GAIN = 3
"""The bound after a step was one to four times the energy that the step had removed."""


def solved_by_sample(P: RowSample, B: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Return X and its residual, or None if some column's error may exceed ``tolerance`` of its energy."""
    K = P.matrix
    M = cg.DampedMatrix(K, P.damping)
    rough = rough_matrix(K, M, B.shape[1]) or M
    x = K.xp.zeros_like(B)
    residual = B.copy()
    energies = np.zeros(B.shape[1])
    unsure = np.arange(B.shape[1])
    for number in range(_ROUNDS):
        is_rough = number < _ROUGH_ROUNDS
        operator = rough if is_rough else M
        x[:, unsure] += _correction(operator, P, is_rough, residual[:, unsure], energies[unsure], tolerance)
        x = M.agreed(x)
        residual[:, unsure] = M.residual(B[:, unsure], x[:, unsure])
        energies = M.dot(x, B + residual)
        is_sure = P.error_bounds(residual[:, unsure]) <= tolerance * energies[unsure]
        unsure = unsure[~is_sure]
        if not len(unsure):
            return x, residual
    return None


def _correction(
    M: cg.DampedMatrix, P: RowSample, is_rough: bool, residual: Array, energies: Array, tolerance: float
) -> Array:
    """Return M⁻¹·residual, as closely as solutions with these ``energies`` so far are likely to need."""
    correction = M.K.xp.zeros_like(residual)
    targets = np.zeros(residual.shape[1])
    energies = energies.copy()
    steps = cg.iterate(M, P.inverse_for_iterations(is_rough), correction, residual, targets)
    with suppress(
        InputError
    ):  # Float32 may overflow. If that is K's own fault, the residual will say so.
        for step in itertools.islice(steps, _MOST_STEPS):
            gains = step.lengths * step.energies
            energies[step.active] += gains
            is_done = _BOUND_OVER_GAIN * gains <= tolerance * energies[step.active]
            targets[step.active[is_done]] = np.inf
    return correction
