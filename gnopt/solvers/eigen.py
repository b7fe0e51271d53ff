"""The largest eigenpairs of a symmetric matrix, by block Lanczos with thick restarts.

An orthonormal basis Q grows by blocks. The eigenpairs (θ, y) of QᵀKQ give the Ritz pairs (θ, Qy), and the
residuals Kv − θv of those that have not converged are the next block. A full basis is cut back to its best
Ritz vectors. The first block is as wide as the number of pairs, so that repeated eigenvalues are found as
often as they occur. Where a block's product is no cheaper than its columns', ``arpack`` is tried first.

Wu and Simon, "Thick-restart Lanczos method for large symmetric eigenvalue problems", 2000.
"""

from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace, to_host
from gnopt.checks import positive_number, require_memory, whole_number
from gnopt.device import limited_by
from gnopt.errors import ConvergenceError, InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import as_matrix
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import Settings, gaussian, peak
from gnopt.solvers.arpack import RESIDUAL_FLOOR, certified_pairs, suits_single_vectors
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.rows import row_count
from gnopt.solvers.singular import can_decompose, decompose
from gnopt.tensors import like
from gnopt.threads import serial_blas

_RESOLVED_SHARE = 1e-11
"""An eigenvalue this far below the largest has few right digits, unless it comes from A's singular values."""

_VECTORS_PER_PAIR = 6
_FEWEST_VECTORS = 48
"""The basis holds this many. A larger one takes fewer iterations, but each orthogonalisation costs more."""

_LEAST_SQUARED_LENGTH = 1e-10
"""Unit vectors that are orthogonalised by their Gram matrix are off by a rounding over its least eigenvalue.
Down to here, a second pass mends that."""

_SQUARED_LENGTH_FOR_ONE_PASS = 0.1
"""From here up, the first pass has lost at most one digit."""

_ALWAYS_DENSE = 256
"""Up to this order, a dense decomposition takes milliseconds."""

_LARGEST_DENSE = 6000
_PATIENCE = 300
"""Clustered eigenvalues can take thousands of iterations. Up to that order, the dense route is quicker, and
takes over after this many."""


@limited_by("k")
def eigenpairs(
    K: Any, k: int, *, rtol: float = 1e-8, max_iterations: int = 5000, seed: int = 0
) -> tuple[Array, Array]:
    """The k largest eigenvalues, largest first, and their orthonormal eigenvectors as a p × k matrix.

    Each pair (θ, v) has ‖Kv − θv‖ ≤ max(rtol·|θ|, 10⁻¹³·‖K‖). K must be symmetric, but may be indefinite.
    """
    given = K
    K = as_matrix(K, copy=False).in_float64()
    order = K.shape[0]
    with K.comm.validating() as same:
        if whole_number(k, "k") > order:
            raise InputError(f"k is {k}, but a matrix of order {order} has only {order} eigenpairs")
        rtol = positive_number(rtol, "rtol")
        max_iterations = whole_number(max_iterations, "max_iterations")
        rng = np.random.default_rng(whole_number(seed, "seed", 0))
        same["settings"] = (k, rtol, max_iterations, seed)
    values, vectors = _largest_pairs(K, k, rtol, max_iterations, rng)

    is_lost_in_rounding = float(values[-1]) < _RESOLVED_SHARE * float(values[0])
    if is_lost_in_rounding and can_decompose(K, Settings()) and k <= row_count(K):
        singular = decompose(K, 0.0)
        values = singular.values[:k]
        vectors = singular.basis[:, :k]
    return like(values, given), like(vectors, given)


def _largest_pairs(
    K: Matrix, k: int, rtol: float, max_iterations: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the pairs by Lanczos, or from the dense matrix where that is quicker."""
    order = K.shape[0]
    capacity = max(_VECTORS_PER_PAIR * k, _FEWEST_VECTORS)
    # The basis, its images, and a copy of either while it grows.
    require_memory(3 * 8 * order * min(order, 2 * capacity), f"finding {k:,} eigenpairs", K.xp)

    if order > max(2 * capacity, _ALWAYS_DENSE):
        if order > _LARGEST_DENSE or max_iterations <= _PATIENCE:
            return _iterated_pairs(K, k, capacity, rtol, max_iterations, rng)
        with suppress(ConvergenceError):
            return _iterated_pairs(K, k, capacity, rtol, _PATIENCE, rng)

    values, vectors = _descending_eigenpairs(DampedMatrix(K, 0.0), K.dense_entries())
    return values[:k], vectors[:, :k]


def _iterated_pairs(
    K: Matrix, k: int, capacity: int, rtol: float, max_iterations: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the pairs by ARPACK if that suits K and succeeds, and otherwise by block Lanczos."""
    if suits_single_vectors(K):
        pairs = certified_pairs(K, k, rtol, max_iterations * k, rng)
        if pairs is not None:
            return pairs
    # BLAS's idle threads would spin against K's own, which made a small module's products four times as slow.
    with serial_blas() if K.has_own_threads else nullcontext():
        return _lanczos(K, k, capacity, rtol, max_iterations, rng)


def _lanczos(
    K: Matrix, k: int, capacity: int, rtol: float, max_iterations: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the k largest pairs, from a basis of at most ``capacity`` vectors."""
    xp = K.xp
    M = DampedMatrix(K, 0.0)
    # The vectors are rows here, so that the first ``size`` of them lie together in memory.
    basis = xp.empty((capacity, K.shape[0]))
    images = xp.empty_like(basis)  # K times each
    projected = xp.zeros((capacity, capacity))  # QᵀKQ
    size = 0
    block = gaussian(K, rng, K.shape[0], k).T

    for _ in progress_bar("eigenpairs", iter(range(max_iterations))):
        new = slice(size, size + len(block))
        basis[new] = M.agreed(_orthonormalized(block, basis[:size]))
        images[new] = K.times(basis[new].T).T
        size = new.stop
        projected[new, :size] = images[new] @ basis[:size].T
        projected[: new.start, new] = projected[new, : new.start].T

        ritz_values, rotation = _descending_eigenpairs(M, projected[:size, :size])
        values = ritz_values[:k]
        vectors = rotation[:, :k].T @ basis[:size]
        scale = peak(ritz_values)
        residuals = rotation[:, :k].T @ images[:size]
        residuals -= values[:, None] * vectors
        residuals /= scale

        norms = M.norms(residuals.T)
        tolerances = np.maximum(rtol * abs(to_host(values)) / scale, RESIDUAL_FLOOR)
        unconverged = np.flatnonzero(norms > tolerances)
        if len(unconverged) == 0:
            return values, M.agreed(vectors.T)

        block = residuals[unconverged]
        if size + len(block) > capacity:
            best = rotation[:, : capacity // 2].T
            basis[: len(best)] = best @ basis[:size]
            images[: len(best)] = best @ images[:size]
            size = len(best)
            projected[:size, :size] = images[:size] @ basis[:size].T

    raise ConvergenceError(
        f"{len(unconverged)} of {k} eigenpairs miss rtol={rtol:g} after {max_iterations} iterations",
        (values, vectors.T),
    )


def _orthonormalized(block: Array, basis: Array) -> Array:
    """Return orthonormal rows that are orthogonal to those of the basis, and with them span the block's."""
    xp = namespace(block)
    block = block / xp.linalg.norm(block, axis=1, keepdims=True)
    for _ in range(2):  # One pass of Gram-Schmidt loses orthogonality to rounding, and two are enough.
        block -= (block @ basis.T) @ basis
        squared_lengths, directions = xp.linalg.eigh(block @ block.T)
        least = float(squared_lengths[0])
        if least > _LEAST_SQUARED_LENGTH:  # Products take a tenth of the time of Householder's reflections.
            block = (directions / xp.sqrt(squared_lengths)).T @ block
        else:
            block = xp.linalg.qr(block.T)[0].T
        if least > _SQUARED_LENGTH_FOR_ONE_PASS:
            break
    return block


def _descending_eigenpairs(M: DampedMatrix, matrix: Array) -> tuple[Array, Array]:
    """Return all the eigenpairs of a nearly symmetric matrix, largest first, and the same on every rank."""
    values, vectors = M.K.xp.linalg.eigh((matrix + matrix.T) / 2)
    return M.agreed(values[::-1].copy()), M.agreed(vectors[:, ::-1].copy())
