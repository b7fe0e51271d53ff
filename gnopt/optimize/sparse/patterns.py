"""Patterns of sparse matrices, and parts of them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from gnopt.backend import Array, Indices, Sparse
from gnopt.kernels.sparse_schur import Compressed
from gnopt.matrices.explicit_jacobians import with_values


class BlockLabels(NamedTuple):
    """The block, from 0 to ``blocks`` − 1, of each column and each row. ``blocks`` itself stands for none."""

    blocks: int
    of_columns: Indices
    of_rows: Indices


def places_of(A: Sparse) -> Sparse:
    """Return A with each entry's place in ``A.data`` as its value, so that any part says where it is."""
    return with_values(A, np.arange(A.nnz))


def compressed(pattern: Sparse) -> Compressed:
    """Return the pattern in the types for which the kernels are compiled."""
    return Compressed(pattern.indptr.astype(np.intp, copy=False), pattern.indices.astype(np.uint32))


def major_indices(pattern: Sparse) -> Indices:
    """Return each entry's row if the rows are compressed, and its column if the columns are."""
    counts = np.diff(pattern.indptr)
    return np.repeat(np.arange(len(counts)), counts)


def symmetrized(pattern: Sparse) -> Sparse:
    """Return the graph of a square pattern, with each edge both ways, in compressed rows."""
    edges = with_values(pattern, np.ones(pattern.nnz))
    return scipy.sparse.csr_array(edges + edges.T)


def block_diagonal(bounds: Indices) -> Sparse:
    """Return the pattern of full square blocks between these bounds, in compressed rows."""
    sizes = np.diff(bounds)
    widths = np.repeat(sizes, sizes)
    starts = np.append(0, np.cumsum(widths))
    first_columns = np.repeat(bounds[:-1], sizes)
    columns = np.arange(starts[-1]) + np.repeat(first_columns - starts[:-1], widths)
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, starts), (bounds[-1], bounds[-1]))


def run_bounds(labels: Array) -> Indices:
    """Return where each run of equal labels starts, and where the last one ends."""
    return np.append(np.flatnonzero(np.diff(labels, prepend=np.nan)), len(labels))
