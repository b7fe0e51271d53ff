"""J from a trace of the residual, which is replayed for as long as it can be trusted.

A replay is trusted if the trace's branches hold, and if it gives the value that the plain function gave. One
that is not shows a residual that branches on x, keeps state or is random. From then on the residual is traced
at every point, and the plan serves only for as long as those traces are the same as its own.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.plans import derivative_of
from gnopt.autodiff.primitives.guard import guard
from gnopt.autodiff.replay import JacobianPlan, TooDense
from gnopt.autodiff.replay.plan import with_entries
from gnopt.autodiff.tracer import snapshot, trace
from gnopt.autodiff.transforms import dense_matrix
from gnopt.backend import Array, Sparse
from gnopt.errors import TracingError
from gnopt.matrices.explicit_jacobians import (
    DenseJacobian,
    ExplicitJacobian,
    OperatorJacobian,
    SparseJacobian,
)
from gnopt.problems.least_squares.colouring import Colouring
from gnopt.problems.least_squares.kept_state import without_leaks
from gnopt.problems.least_squares.residual import Residual

DENSE_ENTRIES = 1 << 25
"""A Jacobian with more entries than this is not formed, unless it has only a few columns."""

_FEW_COLUMNS = 32

MOST_DENSIFIED_COLUMNS = 200
"""With more columns, a sparse factorisation or products beat the SVD of the dense form."""

_MOST_DENSIFIED_ENTRIES = 1 << 18
"""An SVD of more entries takes over 10 ms, which a sparse factorisation beats even with few columns."""

_SPARSE_SHARE = 0.2
"""With a larger share of its entries, BLAS on the dense form beats sparse products."""

_ROUNDINGS = 1e3
"""A replay adds in its own order, so may differ from r by this many roundings of its terms."""


def is_small(rows: int, count: int) -> bool:
    """Return whether a Jacobian of this shape can be held as an array."""
    return count <= _FEW_COLUMNS or (rows * count <= DENSE_ENTRIES and min(rows, count) <= 2000)


def is_better_dense(rows: int, count: int, entries: int) -> bool:
    """Return whether to hold a Jacobian with so many nonzero entries as an array."""
    if count <= _FEW_COLUMNS or (count <= MOST_DENSIFIED_COLUMNS and rows * count <= _MOST_DENSIFIED_ENTRIES):
        return True
    return is_small(rows, count) and entries > _SPARSE_SHARE * rows * count


class TracedJacobians:
    """Gives J at any point: dense if that is better, sparse if it is sparse, and otherwise as an operator."""

    def __init__(self, residual: Residual) -> None:
        self._residual = residual
        self._plan: JacobianPlan | None = None
        self._planned_graph: Graph | None = None
        self._is_replayable = True
        self._is_worth_planning = True

    @property
    def pattern(self) -> Sparse | None:
        """Where a sparse J can have entries at any point, if the traces so far tell that."""
        if self._plan is None or self._plan.has_branches or not self._is_replayable:
            return None
        return self._plan.pattern

    def at(self, x: Array, r: Array) -> ExplicitJacobian:
        if self._plan is not None and self._is_replayable:
            J = self._replayed(self._plan, x, r)
            if J is not None:
                return self._finite(J, x)
            self._is_replayable = False

        graph, values = self._trace(x)
        if values[graph.outputs[0]].shape != r.shape or not np.isfinite(values[graph.outputs[0]]).all():
            raise TracingError("it gives other values when it is traced")
        if self._planned_graph is None or not _are_the_same(graph, self._planned_graph):
            self._make_plan(graph, values, (len(r), len(x)))
        if self._plan is None:
            return _without_plan(graph, values)
        del values  # On long data they take more memory than J.
        return self._finite(self._plan(x).jacobian, x)

    def _trace(self, x: Array) -> tuple[Graph, list[Array]]:
        with without_leaks(self._residual.function):
            return trace(self._residual.traceable, snapshot(x))

    def _replayed(self, plan: JacobianPlan, x: Array, r: Array) -> Array | Sparse | None:
        """Return J from the plan, or None if the function does something else at this point."""
        try:
            value, J, branches_hold = plan(x)
        except MemoryError:
            raise
        except Exception:  # The branch that was traced may not be defined here.
            return None
        if not branches_hold:
            return None
        if not np.count_nonzero(value != r):
            return J
        term_sizes = np.nan_to_num(abs(J) @ abs(x), posinf=0) + abs(r)
        tolerance = _ROUNDINGS * self._residual.rounding
        return J if (abs(value - r) <= tolerance * (term_sizes + np.median(term_sizes))).all() else None

    def _make_plan(self, graph: Graph, values: Sequence[Array], shape: tuple[int, int]) -> None:
        def is_dense(entries: int) -> bool:
            if is_better_dense(*shape, entries):
                return True
            if entries > _SPARSE_SHARE * shape[0] * shape[1]:
                raise TooDense
            return False

        old = self._plan
        self._plan = None
        self._planned_graph = None
        # Only a sparse J repays a plan that is used once.
        if old is not None and old.pattern is None:
            self._is_worth_planning = False
        if not self._is_worth_planning:
            return
        try:
            self._plan = JacobianPlan(graph, values, is_dense)
        except TooDense:
            self._is_worth_planning = False
            return
        self._planned_graph = graph
        if old is not None and _are_the_same_pattern(old.pattern, self._plan.pattern):
            self._plan.pattern = old.pattern

    def _finite(self, J: Array | Sparse, x: Array) -> ExplicitJacobian:
        """Return J, with the care of ``linearize`` for the entries in which a replay has met 0·∞."""
        if isinstance(J, np.ndarray):
            return DenseJacobian(J) if _is_finite(J.T) else _without_plan(*self._trace(x))
        if _is_finite(J.data):
            return SparseJacobian(J)
        linear = derivative_of(*self._trace(x))
        lengths = np.diff(J.indptr)
        is_singular_row = ~np.isfinite(with_entries(J, abs(J.data)) @ np.ones(len(x)))
        singular_rows = np.flatnonzero(is_singular_row)

        def group_entries(is_member: Array, rows: Array, _: Array) -> Array:
            return linear.push_forward(is_member[None].astype(np.float64))[0, singular_rows[rows]]

        J.data[np.repeat(is_singular_row, lengths)] = Colouring(J[singular_rows]).entries(group_entries)
        return SparseJacobian(J)


def _is_finite(entries: Array) -> bool:
    """A sum of squares makes no array, and may only overflow where there is no harm in a second look."""
    return bool(np.vdot(entries, entries) < np.inf)


def _without_plan(graph: Graph, values: Sequence[Array]) -> ExplicitJacobian:
    x = values[graph.inputs[0]]
    value = values[graph.outputs[0]]
    linear = derivative_of(graph, values)
    if is_small(len(value), len(x)):
        return DenseJacobian(np.asfortranarray(dense_matrix(linear, x, value), np.float64))
    return OperatorJacobian(_TracedOperator(linear, (len(value), len(x))))


def _are_the_same(graph: Graph, other: Graph) -> bool:
    """Return whether two traces differ at most in what their guards expect."""
    if graph.operations != other.operations or graph.outputs != other.outputs:
        return False
    used = {slot for step in graph.operations if step.primitive is not guard for slot in step.operands}
    for slot in used.union(graph.outputs).intersection(graph.constants):
        if not np.array_equal(graph.constants[slot], other.constants.get(slot), equal_nan=True):
            return False
    return True


def _are_the_same_pattern(a: Sparse | None, b: Sparse | None) -> bool:
    if a is None or b is None:
        return False
    return np.array_equal(a.indptr, b.indptr) and np.array_equal(a.indices, b.indices)


class _TracedOperator(LinearOperator):  # type: ignore[misc]
    """J as products with a trace's derivative."""

    def __init__(self, linear: LinearMap, shape: tuple[int, int]) -> None:
        super().__init__(np.float64, shape)
        self._linear = linear

    def _matvec(self, vector: Array) -> Array:
        return self._linear.push_forward(vector.reshape(1, -1))[0]

    def _rmatvec(self, vector: Array) -> Array:
        return self._linear.pull_back(vector.reshape(1, -1))[0][0]
