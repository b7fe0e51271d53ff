"""Where a factorisation starts: along the leading singular vectors of the observed cells.

At zero factors, the loss falls fastest along the singular vectors of T, the matrix of the cells' weighted
residuals. A penalty above T's largest singular value keeps the factors at zero, so that value is also where
the search for a penalty begins. The vectors come from the randomised subspace iteration of Halko, Martinsson
and Tropp, "Finding structure with randomness", 2011.
"""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import with_values
from gnopt.parallel import Communicator
from gnopt.problems.factorization.problem import LowRank
from gnopt.problems.factorization.share import Share, Sides

# That paper advises 5 to 10 extra vectors, and a few iterations where the singular values fall slowly.
_EXTRA_VECTORS = 8
_ITERATIONS = 6

_LEAST_SINGULAR_SHARE = 1e-6
"""A column of zeros is a saddle, which no step leaves. So each gets this share of the largest value."""

_POISSON_SCATTER = 0.3
"""The deviation of the starting logarithms. Columns that started equal would stay equal."""


class Start(NamedTuple):
    """This rank's parameters, and the penalty above which the factors would vanish."""

    x: Array
    strongest_penalty: float


def starting_point(problem: LowRank, rank: int, rng: np.random.Generator) -> Start:
    share = problem.share
    cells = share.cells
    xp = namespace(cells)
    mean_at_zero = {"squared": problem.offset, "logistic": 0.5, "poisson": 0}[problem.loss]
    vectors, values = _leading_svd(share, problem.weights * (cells.data - mean_at_zero), rank, rng)

    if problem.loss == "poisson":
        # Singular vectors have both signs, so these factors start near the constant that fits the mean.
        mean = share.total(cells.data) / share.total_cells
        squared_entry = (mean if mean > 0 else 1) / rank
        scatter = share.own_grid(rng.normal(0, _POISSON_SCATTER, (sum(share.shape), rank)))
        logarithms = np.log(squared_entry) / 2 + scatter.ravel()
        return Start(xp.asarray(logarithms), float(values[0] / (squared_entry * rank)))

    mean_weight = share.total(problem.weights) / share.total_cells
    lengths = np.sqrt(values[:rank] / mean_weight + _LEAST_SINGULAR_SHARE * values[0])
    grid = vectors[:, :rank] * lengths * _has_cells(share)
    if problem.biases:
        grid = xp.pad(grid, ((0, 0), (0, 1)))
    return Start(grid.ravel(), float(values[0]))


def _leading_svd(share: Share, entries: Array, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the grid of U above V, and s, for T ≈ U·diag(s)·Vᵀ. There are at least ``rank`` values."""
    comm = share.comm
    T = with_values(share.cells, entries, copy=False)
    width = min(rank + _EXTRA_VECTORS, *share.shape)
    probes = namespace(T).asarray(rng.standard_normal((share.shape[1], width)))
    right = probes
    for _ in range(_ITERATIONS):
        left, _ = _divided_qr(comm, T @ right)
        right = comm.sum(T.T @ left, copy=False)

    basis, triangle = _divided_qr(comm, right[share.columns])
    if not np.isfinite(triangle).all():
        raise InputError("the loss or its gradient overflows; scale the values down")
    right_rotation, values, left_rotation = map(comm.broadcast, np.linalg.svd(triangle))
    left = left @ left_rotation.T
    right = basis @ right_rotation
    # A singular vector's sign depends on how the rows were divided, which must not show in the result.
    overlaps = comm.sum(probes[share.columns, 0] @ right)
    return np.concatenate([left, right]) * np.where(overlaps < 0, -1, 1), values


def _divided_qr(comm: Communicator, own_rows: Array) -> tuple[Array, Array]:
    """Return this rank's rows of Q, and R, for a tall matrix. R is that of the ranks' own triangles."""
    basis, triangle = np.linalg.qr(own_rows)
    if comm.size == 1:
        return basis, triangle
    heights = comm.gather(len(triangle))
    mixing, triangle = map(comm.broadcast, np.linalg.qr(comm.join(triangle, heights)))
    first = sum(heights[: comm.rank])
    return basis @ mixing[first : first + heights[comm.rank]], triangle


def _has_cells(share: Share) -> Array:
    """Return whether each unit has an observed cell, as a grid of one column."""
    xp = namespace(share.cells)
    ones = Sides(*(xp.ones((length, 1)) for length in share.cells.shape))
    return share.partner_sums(xp.ones(share.cells.nnz), ones) > 0
