"""J from a trace of the residual, which is replayed for as long as it can be trusted.

A replay is trusted if the trace's branches hold, and if it gives the value that the plain function gave. It
does not if the residual keeps state, is random, or reads weights that a callback has changed. The residual is
then traced again, and a new plan is made only if the new trace has another structure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.linalg import norm
from scipy.sparse.linalg import LinearOperator

from gnopt.autodiff.graph import Graph, Structure
from gnopt.autodiff.layer_rows import has_layers, layer_rows
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.plans import derivative_of
from gnopt.autodiff.primitives.products import dense, matmul
from gnopt.autodiff.replay import JacobianPlan, Replay, TooDense, structure_of
from gnopt.autodiff.replay.forgetting import LONG_VECTOR, forgetful
from gnopt.autodiff.scalars import ScalarTape, scalar_tape
from gnopt.autodiff.snapshots import snapshot
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import dense_matrix
from gnopt.backend import Array, Sparse
from gnopt.errors import TracingError
from gnopt.matrices.explicit_jacobians import (
    DenseJacobian,
    ExplicitJacobian,
    OperatorJacobian,
    SparseJacobian,
    as_jacobian,
)
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.singular_points import SingularPoints, is_finite, mend_rows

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

_MOST_NETWORK_ENTRIES = 1 << 28
_MOST_NETWORK_SIDE = 10_000
"""A network's J costs little more than its memory, so is formed up to 2 GB if its Gram matrix fits."""

_MOST_MISSES = 3
"""After so many replays in a row that could not be trusted, or plans that served once, no more are tried."""

_TRACE_OF_A_LOOP = 24
"""Tracing a long loop and making its tape takes as long as about this many plain evaluations. It was 17 for
steps on small arrays, and 50 to 150 for steps on scalars."""

_KEPT_PLANS = 32
_MOST_KEPT_ENTRIES = 1 << 20
_MOST_KEPT_OPERATIONS = 1 << 10
"""A small fit would spend half of its time on its plan, so plans are kept for later fits. These limit the
memory that they take: in number, and in the entries of J and the operations of each."""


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
        self._structure: Structure | None = None
        self._replay: Replay | None = None
        self._has_one_pattern = True
        self._missed_replays = 0
        self._unused_plans = 0
        self._is_too_dense = False
        self._singular_points = SingularPoints()

    @property
    def pattern(self) -> Sparse | None:
        """Where a sparse J can have entries at any point, if the traces so far tell that."""
        return self._plan.pattern if self._plan is not None and self._has_one_pattern else None

    def at(self, x: Array, r: Array) -> ExplicitJacobian:
        if self._replay is not None and self._missed_replays < _MOST_MISSES:
            J = self._replayed(self._replay, x, r)
            if J is not None:
                self._missed_replays = 0
                self._unused_plans = 0
                return self._finite(J, x)
            self._missed_replays += 1

        self._replay = None
        graph, values = self._trace(x)
        if graph.operations[graph.outputs[0]].shape != r.shape:
            raise TracingError("it gives other values when it is traced")
        if is_better_dense(len(r), len(x), entries=0):
            self._replay = scalar_tape(graph, values)
        if self._replay is not None:
            self._missed_replays = 0  # A tape costs so much less than a trace that it is always worth a try.
        else:
            self._find_plan(graph, values, (len(r), len(x)))
            if self._plan is None:
                return _without_plan(graph, values)
            self._replay = self._plan.on_data_of(graph)
        del values  # On long data they take more memory than J.
        value, J, _ = self._replay(x)
        _require_finite(value)
        return self._finite(J, x)

    def quick_value(self, x: Array) -> Array | None:
        """Return r(x) from the tape of a loop, which is far quicker than the loop, if one holds at x."""
        return self._replay.value_at(x) if isinstance(self._replay, ScalarTape) else None

    def costs_more_than(self, evaluations: int, x: Array) -> bool:
        """Return whether J at x needs a new trace of a long loop, and so many plain calls would be sooner."""
        is_loop = isinstance(self._replay, ScalarTape)
        return is_loop and evaluations <= _TRACE_OF_A_LOOP and self.quick_value(x) is None

    def avoid_singular_points(self) -> bool:
        """Take limits at singular points from now on. Return whether that could make a difference."""
        is_news = self._singular_points.has_met_one and not self._singular_points.takes_limits
        self._singular_points.takes_limits = True
        return is_news

    def _trace(self, x: Array) -> tuple[Graph, list[Array]]:
        function: Callable[[Array], Array] = self._residual.traceable
        if self._residual.full_length >= LONG_VECTOR and len(x) <= _FEW_COLUMNS:
            function = forgetful(function)
        with self._residual.without_leaks():
            return trace(function, snapshot(x))

    def _replayed(self, replay: Replay, x: Array, r: Array) -> Array | Sparse | None:
        """Return J from a replay, or None if the function does something else at this point."""
        try:
            value, J, branches_hold = replay(x)
        except MemoryError:
            raise
        except Exception:  # The branch that was traced may not be defined here.
            return None
        if not branches_hold:
            return None
        if not np.count_nonzero(value != r):
            return J
        mismatch = norm(value - r) / (_ROUNDINGS * self._residual.rounding)
        if mismatch <= norm(r):
            return J
        # Near a root, r is far smaller than the terms that it is the sum of.
        effects = np.sqrt(as_jacobian(J).gram_diagonal()) * abs(x)
        return J if mismatch <= norm(effects[np.isfinite(effects)]) else None

    def _find_plan(self, graph: Graph, values: Sequence[Array], shape: tuple[int, int]) -> None:
        """Set the plan for a fresh trace, or None if it is better without."""
        if self._is_too_dense:
            return
        structure = structure_of(graph)
        self._has_one_pattern &= self._structure is None and not graph.guards
        if structure == self._structure:
            return
        self._structure = structure
        old_pattern = None if self._plan is None else self._plan.pattern
        self._plan = None
        # Only a sparse J repays a plan that is used once.
        if old_pattern is None and self._unused_plans >= _MOST_MISSES:
            return
        self._unused_plans += 1
        try:
            self._plan = _plan_for(structure, graph, values, shape)
        except TooDense:
            self._is_too_dense = True
            return
        if old_pattern is not None:
            self._plan.adopt_pattern(old_pattern)

    def _finite(self, J: Array | Sparse, x: Array) -> ExplicitJacobian:
        """Return J from a replay, with the entries mended in which that has met 0·∞."""
        assert self._replay is not None
        if is_finite(J) or self._singular_points.mended(J, x, self._replay):
            return DenseJacobian(J) if isinstance(J, np.ndarray) else SparseJacobian(J)
        if isinstance(J, np.ndarray):
            return _without_plan(*self._trace(x))
        mend_rows(J, derivative_of(*self._trace(x)))
        return SparseJacobian(J)


@dataclass
class _KeptPlan:
    plan: JacobianPlan | None = None


@lru_cache(maxsize=_KEPT_PLANS)
def _kept_plan(structure: Structure) -> _KeptPlan:
    return _KeptPlan()


def _plan_for(
    structure: Structure, graph: Graph, values: Sequence[Array], shape: tuple[int, int]
) -> JacobianPlan:
    """Return a plan for a fresh trace, or raise ``TooDense`` if J is better found without one."""
    rows, count = shape

    def is_dense(entries: int) -> bool:
        if entries <= _SPARSE_SHARE * rows * count:
            return is_better_dense(rows, count, entries)
        if not is_small(rows, count) or (count > _FEW_COLUMNS and _is_of_a_network(graph, values)):
            raise TooDense
        return True

    is_light = rows * count <= _MOST_KEPT_ENTRIES and len(graph.operations) <= _MOST_KEPT_OPERATIONS
    # A user's primitive may hold anything alive.
    is_kept = is_light and count <= _FEW_COLUMNS and structure.has_fixed_rules
    kept = _kept_plan(structure) if is_kept else _KeptPlan()
    if kept.plan is None:
        kept.plan = JacobianPlan(graph, values, is_dense)
    return kept.plan


def _is_of_a_network(graph: Graph, values: Sequence[Array]) -> bool:
    """Return whether J is better found from layers. Only a traced matrix in a product can be one."""
    for primitive, operands, _, _ in graph.operations:
        if primitive in (matmul, dense):
            factors = [graph.operations[slot].shape for slot in operands if slot not in graph.constants]
            if any(len(factor) == 2 and min(factor) > 1 for factor in factors):
                return has_layers(derivative_of(graph, values))
    return False


def _require_finite(value: Array) -> None:
    if not np.isfinite(value).all():
        raise TracingError("it gives other values when it is traced")


def _without_plan(graph: Graph, values: Sequence[Array]) -> ExplicitJacobian:
    x = values[graph.inputs[0]]
    value = values[graph.outputs[0]]
    _require_finite(value)
    linear = derivative_of(graph, values)
    rows = len(value)
    count = len(x)
    if (
        rows * count <= _MOST_NETWORK_ENTRIES
        and min(rows, count) <= _MOST_NETWORK_SIDE
        and has_layers(linear)
    ):
        J = layer_rows(linear)
        if J is not None:
            return DenseJacobian(J)
    if is_small(rows, count):
        return DenseJacobian(dense_matrix(linear, x, value).astype(np.float64, copy=False))
    return OperatorJacobian(_TracedOperator(linear, (rows, count)))


class _TracedOperator(LinearOperator):  # type: ignore[misc]
    """J as products with a trace's derivative."""

    def __init__(self, linear: LinearMap, shape: tuple[int, int]) -> None:
        super().__init__(np.float64, shape)
        self._linear = linear

    def _matvec(self, vector: Array) -> Array:
        return self._linear.push_forward(vector.reshape(1, -1))[0]

    def _rmatvec(self, vector: Array) -> Array:
        return self._linear.pull_back(vector.reshape(1, -1))[0][0]
