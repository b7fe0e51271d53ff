"""What a sparse Cholesky factor will cost, before any of it is stored.

Eliminating an index couples all its neighbours, and the new entries are called *fill*. A set of s indices
that cuts K's graph in two ends as a dense triangle. On a plane mesh s is about √p, and the factor is cheap.
In space it is p^⅔, and on a random graph a share of p, where even finding an order takes quadratic time.

So there are two stages. A breadth-first search *guesses* s, at the price of a few products. Only if that
looks affordable is the order found, by SuperLU's multiple minimum degree, and the fill counted.
QDLDL tells nothing before it has stored its factor. Its own order is of the same kind, with about that fill.

Liu, "Modification of the minimum-degree algorithm by multiple elimination", 1985.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spilu

from gnopt.backend import Array, Indices, Sparse
from gnopt.kernels.sparse_cholesky import count_columns, separator_size

ENTRY_BYTES = 12
"""A value and its row."""

_HUB_DEGREE = 10
"""An index with this many times the mean number of neighbours, and over √p, is a *hub*, as an intercept is.
Hubs go last, unexamined, since minimum degree would go through all their neighbours again at each step."""

_INDIRECT_COST = 8
"""A multiply-add on a scattered entry takes as long as this many in a dense matrix product."""

_SEPARATOR_WORK = 1 / 6
"""Times s³ multiply-adds, for the dense triangle alone. Regular grids take thirty times as many, but the
search overrates s on an irregular mesh. A low guess wastes an ordering, and a high one many iterations."""

_PLANE_SEPARATOR = 3
"""Times √p. A five-point mesh has 1, and one with a wider stencil or several unknowns at a node has more."""


class Cost(NamedTuple):
    """The bytes of a factor, and its work in the units of ``Costs``."""

    nbytes: float
    work: float


class Tree(NamedTuple):
    """The parent of each column of the factor in the elimination tree, and its number of entries."""

    parents: Indices
    counts: Indices

    @classmethod
    def of(cls, triangle: Sparse, most_bytes: float = math.inf) -> "Tree":
        """Return the tree of a lower triangle. The counts fall short if they pass ``most_bytes``."""
        return cls(*count_columns(*pattern_of(triangle), most_bytes / ENTRY_BYTES))

    @property
    def cost(self) -> Cost:
        counts = self.counts.astype(float)
        return Cost(ENTRY_BYTES * counts.sum(), _INDIRECT_COST * np.square(counts).sum() / 2)


class Analysis:
    """The stages for one symmetric matrix in compressed rows. Each is done once, when it is first needed."""

    def __init__(self, values: Sparse) -> None:
        self.values = values
        order = values.shape[0]
        is_hub = np.diff(values.indptr) > max(_HUB_DEGREE * values.nnz / order, math.sqrt(order))
        self._hubs = np.flatnonzero(is_hub)
        self._others = np.flatnonzero(~is_hub)
        self._graph = values
        if len(self._hubs):
            self._graph = values[self._others][:, self._others]

    @cached_property
    def separator(self) -> float:
        """Roughly how many indices it takes to cut the graph in two."""
        return float(separator_size(*pattern_of(self._graph)) + len(self._hubs))

    @property
    def is_plane(self) -> bool:
        """Whether the graph is as easily cut as a plane mesh, so that its fill is moderate at any size."""
        return self.separator <= _PLANE_SEPARATOR * math.sqrt(self.values.shape[0])

    @property
    def guess(self) -> Cost:
        """The cost of the dense triangle at the factor's end, which for a mesh is less than the whole."""
        size = self.separator
        return Cost(ENTRY_BYTES * size**2 / 2, _INDIRECT_COST * _SEPARATOR_WORK * size**3)

    @cached_property
    def ordering(self) -> Indices:
        """The indices in the order of their elimination."""
        return np.concatenate([self._others[_minimum_degree(self._graph)], self._hubs])

    @cached_property
    def triangle(self) -> Sparse:
        """The lower triangle of the matrix in that order, in compressed rows."""
        return ordered_triangle(self.values, self.ordering)


def ordered_triangle(values: Sparse, ordering: Indices) -> Sparse:
    """Return the lower triangle of a symmetric matrix in this order. Both are in compressed rows."""
    places = inverse_of(ordering)
    by_rows = values[ordering]
    return _lower_triangle(by_rows.data, places[by_rows.indices], by_rows.indptr)


def pattern_of(matrix: Sparse) -> tuple[Indices, Indices]:
    """Return a compressed matrix's starts and indices in one type, so that kernels are compiled once."""
    return matrix.indptr.astype(np.intp, copy=False), matrix.indices.astype(np.intp, copy=False)


def inverse_of(permutation: Indices) -> Indices:
    """Return the place of each index in the permutation."""
    inverse = np.empty(len(permutation), np.intp)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def _lower_triangle(values: Array, columns: Indices, starts: Indices) -> Sparse:
    """Return the entries of these compressed rows up to the diagonal. SciPy's ``tril`` would sort them."""
    order = len(starts) - 1
    rows = np.repeat(np.arange(order), np.diff(starts))
    kept = np.flatnonzero(columns <= rows)
    return scipy.sparse.csr_array(
        (values[kept], columns[kept], np.searchsorted(kept, starts)), (order, order)
    )


def _minimum_degree(graph: Sparse) -> Indices:
    """Return SuperLU's order. SciPy gives it only with a factor, so one is made that drops every entry."""
    order = graph.shape[0]
    edges = _lower_triangle(np.full(graph.nnz, np.finfo(float).eps), graph.indices, graph.indptr)
    nearly_identity = (edges + scipy.sparse.eye_array(order, format="csr")).T
    factor = spilu(
        nearly_identity,
        drop_tol=0.5,
        fill_factor=1,
        drop_rule="basic",
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True, "Equil": False},
    )
    return inverse_of(factor.perm_c)
