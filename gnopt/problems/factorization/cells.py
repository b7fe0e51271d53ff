"""The observed cells of a user's matrix, their weights, and the losses that compare a score with a cell."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import expit, xlogy

from gnopt.backend import Array, Sparse, is_sparse, namespace, placed, scipy_module, to_host
from gnopt.checks import finite_sparse, real_array
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import at_cells, canonical, row_of_each
from gnopt.kernels.windows import require_shape


class CellTerms(NamedTuple):
    """For each cell: its loss, which is 0 at best, with its slope and expected curvature in the score."""

    losses: Array
    slopes: Array
    curvatures: Array


def _squared(scores: Array, values: Array) -> CellTerms:
    errors = scores - values
    return CellTerms(errors**2 / 2, errors, np.ones_like(scores))


def _logistic(logits: Array, values: Array) -> CellTerms:
    losses = values * np.logaddexp(0, -logits) + (1 - values) * np.logaddexp(0, logits)
    chances = expit(logits)
    return CellTerms(losses, chances - values, chances * expit(-logits))


def _poisson(means: Array, counts: Array) -> CellTerms:
    losses = means - counts + xlogy(counts, counts / means)
    return CellTerms(losses, 1 - counts / means, 1 / means)


CELL_LOSSES: dict[str, Callable[[Array, Array], CellTerms]] = {
    "squared": _squared,
    "logistic": _logistic,
    "poisson": _poisson,
}


def observed_cells(ratings: Any, loss: str) -> Sparse:
    """Return the stored cells of a sparse matrix, or an array's besides NaN, as CSR in float64."""
    if not is_sparse(ratings):
        ratings = _known_entries(ratings)
    entries = finite_sparse(ratings, "ratings")
    sparse = scipy_module("sparse", entries)
    in_float64 = sparse.coo_array((entries.data.astype(float), entries.coords), entries.shape)
    cells = canonical(in_float64, "ratings")
    if cells.nnz < entries.nnz:  # The conversion has added up repeated cells.
        row, column = most_repeated_cell(entries)
        raise InputError(f"ratings[{row}, {column}] is given more than once")

    if loss == "poisson":
        _refuse_any(cells, cells.data < 0, "under the poisson loss, counts cannot be negative")
    if loss == "logistic":
        is_outside = (cells.data < 0) | (cells.data > 1)
        _refuse_any(cells, is_outside, "under the logistic loss, values lie from 0 to 1")
    return cells


def cell_weights(weights: Any, cells: Sparse) -> Array | None:
    """Return the weight of each observed cell, in the order of ``cells.data``, if there are any weights."""
    if weights is None:
        return None
    matrix = placed(canonical(weights, "weights"), namespace(cells), "weights")
    require_shape(matrix.shape, cells.shape, "weights")
    of_cells = at_cells(matrix, cells).astype(float)
    if not (np.isfinite(of_cells) & (of_cells >= 0)).all():
        raise InputError("the weights of the observed cells must be finite and not negative")
    return of_cells


def _known_entries(ratings: Any) -> Sparse:
    """Return the entries of an array that are neither NaN nor masked."""
    if np.ma.isMaskedArray(ratings):
        ratings = np.ma.filled(ratings.astype(float), np.nan)
    dense = real_array(ratings, "ratings")
    if dense.ndim != 2:
        raise InputError(f"ratings must be a matrix, but has shape {dense.shape}")
    places = np.nonzero(~np.isnan(dense))
    return scipy_module("sparse", dense).coo_array((dense[places].astype(float), places), dense.shape)


def most_repeated_cell(entries: Sparse) -> tuple[int, int]:
    """Return the row and the column that a matrix in coordinate form has most often."""
    places = tuple(to_host(axis) for axis in entries.coords)
    counts = scipy.sparse.csr_array((np.ones(entries.nnz), places), entries.shape)
    return divmod(int(counts.argmax()), entries.shape[1])


def _refuse_any(cells: Sparse, is_wrong: Array, rule: str) -> None:
    if is_wrong.any():
        k = int(is_wrong.argmax())
        raise InputError(f"ratings[{row_of_each(cells)[k]}, {cells.indices[k]}] is {cells.data[k]:g}; {rule}")
