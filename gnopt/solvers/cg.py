"""Preconditioned conjugate gradients for many right-hand sides, each with its own recurrence.

Rank 0's directions and step lengths are used on every rank, so rounding cannot drive the ranks apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, dots, to_host
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation


class Step(NamedTuple):
    """One iteration, for the columns that are still ``active``, on the host.

    ``norms`` are the recurrence's ‖r‖ after the step, and ``energies`` its rᵀP⁻¹r before the step.
    """

    active: Indices
    lengths: Array
    energies: Array
    norms: Array


def iterate(K: Matrix, P: Approximation, x: Array, residual: Array, targets: Array) -> Iterator[Step]:
    """Improve x in place, given its residual for K + P.damping·I. Ends when each norm is at its target.

    A column also ends if rounding or a singular matrix leaves its direction without curvature.
    """
    xp, comm = K.xp, K.comm
    active = comm.decide(np.flatnonzero(column_norms(residual) > targets))
    r, direction, previous, steepest = residual[:, active], 0, np.ones(len(active)), 0.0
    while len(active):
        z = P.precondition(r)
        energies = _dots(r, z)
        direction = comm.broadcast(z + direction * xp.asarray(energies / previous))
        image = K.times(direction) + P.damping * direction
        pairs = (direction, image), (direction, direction), (image, image)
        energies, (curvatures, *squares) = comm.decide(
            (energies, to_host(xp.stack([dots(*pair, -2) for pair in pairs])))
        )
        sizes, gains = np.sqrt(squares)
        with np.errstate(all="ignore"):
            steepest = max(steepest, np.nanmax(gains / sizes, initial=0))
            if (curvatures / sizes**2 < -1e4 * K.rounding * steepest).any():
                raise InputError("K is not positive semidefinite: vᵀ(K + λI)v is negative for some v")
            sound = (curvatures / sizes**2 > 1e-20 * steepest) & (energies > 0)
            lengths = np.where(sound, energies / curvatures, 0)
        x[:, active if len(active) < x.shape[1] else slice(None)] += direction * (step := xp.asarray(lengths))
        r = r - image * step
        norms = comm.decide(column_norms(r))
        yield Step(active, lengths, energies, norms)
        going = np.flatnonzero(sound & (norms > targets[active]))
        if len(going) < len(active):
            active, r, direction = active[going], r[:, going], direction[:, going]
        previous = energies[going]


def column_norms(vectors: Array) -> Array:
    return np.sqrt(_dots(vectors, vectors))


def _dots(a: Array, b: Array) -> Array:
    """Without BLAS, whose idle threads would spin against those of K's product."""
    return to_host(dots(a, b, -2))
