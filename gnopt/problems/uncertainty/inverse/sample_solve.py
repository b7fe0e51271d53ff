"""(K + λI)X = B to a certified energy of the error, by block conjugate gradients with a sample of A's rows.

Each step has a block of directions D with DᵀMD = I, for M = K + λI, and every column moves along all of them:

    X ← X + D·DᵀR,    R ← R − MD·DᵀR.

The sample preconditions the steps, and bounds the error as it does so. On a classifier, that bound is a
hundredth of ‖r‖²/λ. The steps are in float32 where K allows, and the true residual in float64 confirms them.

``solvers/block_cg`` takes about as many steps, but preconditions a basis of the residuals. The bound is for
the residuals themselves, so there it would cost a second pass over the sample in each step. That iteration
also keeps finished columns in its block, and does not run on a GPU.

O'Leary, "The block conjugate gradient algorithm and related methods", 1980.
"""

from contextlib import suppress

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.problems.uncertainty.inverse.row_sample import RowSample
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.mixed_precision import rough_matrix
from gnopt.threads import serial_blas

_ROUNDS = 4
_ROUGH_ROUNDS = 2
"""One round nearly always does. If two have not, float32 may be the cause."""

_MOST_STEPS = 50
"""A sample that is large enough cuts the energy by a factor of 2 to 10 in each step."""

_TARGET_MARGIN = 0.9
"""The recurrence aims a little below the tolerance, so that its drift does not cost another round."""

_LEAST_INDEPENDENCE = 1e-4
"""A combination of unit directions with less energy than this is left to a later step, as it may be noise."""


def solved_by_sample(P: RowSample, given: Matrix, B: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Return X and its residual, or None if some column's error may exceed ``tolerance`` of its energy.

    ``given`` is K in the model's own dtype.
    """
    K = P.matrix
    M = DampedMatrix(K, P.damping)
    rough = rough_matrix(given, M, B.shape[1]) or M
    x = K.xp.zeros_like(B)
    residual = B.copy()
    energies = np.zeros(B.shape[1])
    unsure = np.arange(B.shape[1])
    for number in range(_ROUNDS):
        operator = rough if number < _ROUGH_ROUNDS else M
        # Float32 may overflow. If that is K's own fault, float64 will say so later.
        with suppress(InputError):
            x[:, unsure] += M.agreed(_iterate(operator, P, residual[:, unsure], energies[unsure], tolerance))
        residual[:, unsure] = M.residual(B[:, unsure], x[:, unsure])
        energies = M.dot(x, B + residual)
        _, bounds = P.solve_and_bound(residual[:, unsure])
        unsure = unsure[~(bounds <= tolerance * energies[unsure])]
        if not len(unsure):
            return x, residual
    return None


def _iterate(M: DampedMatrix, P: RowSample, residual: Array, energies: Array, tolerance: float) -> Array:
    """Return M⁻¹·residual, as closely as the solutions need, which have these ``energies`` so far.

    Both arrays are overwritten. Vectors are held as rows, which products with K and P read contiguously.
    """
    xp = M.K.xp
    residuals = xp.ascontiguousarray(residual.T)
    x = xp.zeros_like(residuals)
    active = np.arange(len(energies))
    directions = images = residuals[:0]
    for _ in range(_MOST_STEPS):
        preconditioned, bounds = P.solve_and_bound(residuals.T)
        unfinished = np.flatnonzero(bounds > _TARGET_MARGIN * tolerance * energies[active])
        if not len(unfinished):
            break
        preconditioned = preconditioned.T
        if len(unfinished) < len(active):
            active = active[unfinished]
            residuals = residuals[unfinished]
            preconditioned = preconditioned[unfinished]

        # BLAS's own threads would go on spinning against those of the next product.
        with serial_blas():
            directions = M.agreed(preconditioned - (preconditioned @ images.T) @ directions)
        images = M.times(directions.T).T
        with serial_blas():
            mixing = _orthonormalizer(to_host(directions @ images.T))
            lengths = to_host(residuals @ directions.T) @ mixing
            mixing, lengths = map(xp.asarray, M.K.comm.decide((mixing, lengths)))
            directions = mixing.T @ directions
            images = mixing.T @ images
            x[active] += lengths @ directions
            residuals -= lengths @ images
        energies[active] += to_host(lengths**2).sum(axis=1)
    return x.T


def _orthonormalizer(gram: Array) -> Array:
    """Return W with Wᵀ·gram·W = I, which leaves out the combinations that nearly vanish."""
    scales = np.maximum(gram.diagonal(), np.finfo(float).tiny) ** -0.5
    values, vectors = np.linalg.eigh((gram + gram.T) / 2 * scales * scales[:, None])
    is_kept = values > _LEAST_INDEPENDENCE
    return scales[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])
