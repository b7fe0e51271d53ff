"""The Jacobian of a residual, from the best source that has not been found wanting."""

import logging
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from gnopt.autodiff.replay import with_entries
from gnopt.backend import Array, Sparse
from gnopt.checks import real_array, require_memory
from gnopt.errors import BudgetError, InputError
from gnopt.matrices.explicit_jacobians import (
    DenseJacobian,
    ExplicitJacobian,
    OperatorJacobian,
    SparseJacobian,
    as_jacobian,
)
from gnopt.matrices.from_jacobian import from_jacobian
from gnopt.problems.least_squares.agreement import JacobianCheck
from gnopt.problems.least_squares.colouring import Colouring
from gnopt.problems.least_squares.differences import QuickColumns, parameter_lines, roughness, searched_column
from gnopt.problems.least_squares.grouped_differences import default_steps, given_steps, grouped_slopes
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.traced import (
    MOST_DENSIFIED_COLUMNS,
    TracedJacobians,
    is_better_dense,
    is_small,
)

log = logging.getLogger(__name__)

MOST_DIFFERENCED_ENTRIES = 1 << 30
"""Differences compute every entry at every iteration. Beyond this many, a fit would take days."""

# J, its weighted and scaled forms, and the solver's copy or the singular vectors.
_COPIES = 5
_MOST_SINGLE_LINES = 8
# Whether a draft will do is seen from its SVD, which costs little only for few columns.
_MOST_DRAFTED_COLUMNS = 100


class Source(Enum):
    SUPPLIED = "supplied"
    TRACED = "traced"
    DIFFERENCES = "finite differences"
    SEARCHED_DIFFERENCES = "finite differences with searched steps"


# The relative error that passes the check. A supplied Jacobian may be an approximation on purpose.
_TOLERANCES = {Source.SUPPLIED: 1e-2, Source.TRACED: 1e-5, Source.DIFFERENCES: 1e-4}
_FALLBACKS = {Source.TRACED: Source.DIFFERENCES, Source.DIFFERENCES: Source.SEARCHED_DIFFERENCES}


class Draft(NamedTuple):
    """A cheaper J with about this relative ``error``: good for a step from afar, but never for a verdict."""

    J: DenseJacobian
    error: float


class Point(NamedTuple):
    """r and J at x, and the ``source`` of J. A is J with its rows weighted; ``norms`` are of A's columns.

    ``draft_error`` is zero unless J is a ``Draft``.
    """

    x: Array
    r: Array
    J: ExplicitJacobian
    source: Source
    weights: Array
    A: ExplicitJacobian
    norms: Array
    draft_error: float = 0.0


class Jacobians:
    """Gives J at any point. Three things change as a fit learns about its residual, and none changes back.

    ``source`` goes from tracing to differences, and then to differences whose steps are searched for.
    ``roughness``, the norm of the residual's erratic part, is zero until a fit gets stuck on it.
    ``gives_drafts`` is true until a draft has not been good enough.

    With ``differences`` the residual is never traced. Differences move many parameters at once if a trace or
    ``sparsity`` gives J's pattern, until J fails its check. ``relative_steps`` sets their steps.
    """

    def __init__(
        self,
        residual: Residual,
        jac: Callable[[Array], Any] | None,
        x0: Array,
        sparsity: Sparse | None = None,
        differences: bool = False,
        relative_steps: Array | None = None,
    ) -> None:
        self.source = Source.DIFFERENCES if differences else Source.TRACED
        if jac is not None:
            self.source = Source.SUPPLIED
        self.roughness = 0.0
        self.gives_drafts = len(x0) <= _MOST_DRAFTED_COLUMNS and jac is None and relative_steps is None
        self.evaluations = 0
        self._residual = residual
        self._jac = jac
        self._extents = np.where(x0 == 0, 1, abs(x0))
        self._traced = TracedJacobians(residual)
        self._quick_columns = QuickColumns(residual, len(x0))
        self._sparsity = sparsity
        self._relative_steps = relative_steps
        self._colouring: Colouring | None = None

    @property
    def are_differences(self) -> bool:
        return self.source in (Source.DIFFERENCES, Source.SEARCHED_DIFFERENCES)

    @property
    def rounding(self) -> float:
        """The relative error that rounding gives to J."""
        if self.are_differences:
            return 10 * self._residual.rounding ** (2 / 3)
        return self._residual.rounding

    def at(self, x: Array, r: Array) -> ExplicitJacobian:
        """Return J as an array if that is small enough, and otherwise as a sparse array or an operator."""
        self.evaluations += 1
        if self._jac is not None:
            return self._supplied(self._jac(x.reshape(self._residual.parameter_shape).copy()), len(r), len(x))
        if self.source is Source.TRACED:
            try:
                return self._traced.at(x, r)
            except MemoryError:
                raise
            except Exception as error:  # It ran on plain arrays, so tracing is what it cannot take.
                self._traced = TracedJacobians(self._residual)  # Nothing that it has learnt still holds.
                self.fall_back(f"the residual cannot be traced: {error}")
        return self._differenced(x, r)

    def draft_at(self, x: Array, r: Array) -> Draft | None:
        """Return forward differences for central ones, or central ones for a costly trace, or else None."""
        if not self.gives_drafts or len(r) < len(x) or not is_small(len(r), len(x)):
            return None
        if self.source is Source.DIFFERENCES and self._sparsity is None:
            column = self._quick_columns.forward
            error = self._residual.rounding ** (1 / 3)
        elif self.source is Source.TRACED and self._traced.costs_more_than(2 * len(x), x):
            column = self._quick_columns.central
            error = self._residual.rounding ** (2 / 3)
        else:
            return None
        try:
            columns = np.array([column(x, r, j) for j in range(len(x))])
        except Exception:  # A trace needs no points beside x. If differences do, ``at`` will raise.
            self.gives_drafts = False
            return None
        self.evaluations += 1
        return Draft(DenseJacobian(columns.T), error) if np.isfinite(columns).all() else None

    def estimated_residual(self, x: Array) -> Array:
        """Return r(x) for shaping a step, which the function itself will then judge."""
        r = self._traced.quick_value(x)
        return self._residual.tried(x) if r is None else r

    def wrong_column(self, point: Point) -> int | None:
        """Return a parameter whose column of J the residual contradicts, or None."""
        tolerance = max(_TOLERANCES[self.source], self.rounding)
        check = JacobianCheck(self._residual, point.x, point.r, point.J, tolerance, self.are_differences)
        return check.wrong_column()

    def fall_back_if_wrong(self, point: Point) -> bool:
        """Check J, which is from the present source, if there is a better one. Return whether it failed."""
        if self.source not in _FALLBACKS:
            return False
        column = self.wrong_column(point)
        if column is not None:
            self.fall_back(f"the {self.source.value} derivative by parameter {column} failed its check")
        return column is not None

    def fall_back(self, reason: str) -> None:
        if self.source is Source.TRACED:
            if self._traced.avoid_singular_points():
                log.info("taking limits at singular points, because %s", reason)
                return
            if self._traced.pattern is not None:
                self._sparsity = self._traced.pattern
        self._traced = TracedJacobians(self._residual)  # This frees the plan.
        self.source = _FALLBACKS[self.source]
        log.info("using %s, because %s", self.source.value, reason)

    def measure_roughness(self, point: Point, above: float) -> None:
        """Set ``roughness`` if it is above the given level, and stop trusting short steps."""
        lines = list(JacobianCheck(self._residual, point.x, point.r, point.J, tolerance=0).lines())
        # Along a joint direction the parameters' effects may cancel, and leave no slope to stand out from.
        for j in range(min(len(point.x), _MOST_SINGLE_LINES)):
            lines += parameter_lines(self._residual, point.x, j, self._extents[j])
        measured = max((roughness(self._residual, point.x, line) for line in lines), default=0.0)
        if measured > above:
            self.roughness = measured
            # Searched steps take one parameter at a time, which a large sparse problem cannot afford.
            is_affordable = len(point.r) * len(point.x) <= MOST_DIFFERENCED_ENTRIES
            if self.source is Source.DIFFERENCES and is_affordable:
                self.fall_back("the residual is rough")

    def _differenced(self, x: Array, r: Array) -> ExplicitJacobian:
        if self._sparsity is not None and self.source is Source.DIFFERENCES:
            return self._differenced_in_groups(self._sparsity, x, r)
        rows = len(r)
        count = len(x)
        job = f"a {rows:,} × {count:,} Jacobian by finite differences"
        if rows * count > MOST_DIFFERENCED_ENTRIES:
            advice = "pass jac, or jac_sparsity"
            if self._sparsity is not None:
                advice = "grouped differences failed their check, so jac_sparsity may lack entries; pass jac"
            raise BudgetError(f"{job} is past the limit of {MOST_DIFFERENCED_ENTRIES:,} entries; {advice}")
        require_memory(_COPIES * 8 * rows * count, job)

        columns = np.empty((count, rows))
        for j in range(count):
            columns[j] = self._column(x, r, j)
        dense = DenseJacobian(columns.T)
        if is_small(rows, count):
            return dense
        # A residual that does not involve a parameter has a difference of exactly zero.
        return dense.to_sparse() or dense

    def _column(self, x: Array, r: Array, j: int) -> Array:
        if self.source is Source.SEARCHED_DIFFERENCES:
            return searched_column(self._residual, x, r, j, self._extents[j])
        if self._relative_steps is None:
            return self._quick_columns.central(x, r, j)
        steps = given_steps(x, self._relative_steps) * (np.arange(len(x)) == j)
        return grouped_slopes(self._residual, x, r, steps, np.arange(len(r)), np.full(len(r), j))

    def _differenced_in_groups(self, sparsity: Sparse, x: Array, r: Array) -> ExplicitJacobian:
        if self._colouring is None:
            # The columns of one row all need a group of their own.
            fewest_groups = int(np.diff(sparsity.indptr).max())
            if len(r) * fewest_groups > MOST_DIFFERENCED_ENTRIES:
                raise BudgetError(
                    f"finite differences of {len(r):,} residuals, one of which has {fewest_groups:,} "
                    f"parameters, are past the limit of {MOST_DIFFERENCED_ENTRIES:,} entries; pass jac"
                )
            self._colouring = Colouring(sparsity.sorted_indices())
        if self._relative_steps is None:
            steps = default_steps(self._residual, x, self._extents)
        else:
            steps = given_steps(x, self._relative_steps)

        def group_entries(is_member: Array, rows: Array, columns: Array) -> Array:
            return grouped_slopes(self._residual, x, r, steps * is_member, rows, columns)

        J = with_entries(self._colouring.pattern, self._colouring.entries(group_entries))
        if is_better_dense(len(r), len(x), J.nnz):
            return DenseJacobian(J.toarray("F"))
        return SparseJacobian(J)

    def _supplied(self, given: Any, rows: int, count: int) -> ExplicitJacobian:
        full_shape = (self._residual.full_length, count)
        J = as_jacobian(_standard_form(given, full_shape))
        if self._residual.kept is not None and J.shape == full_shape:
            J = J.selected_rows(self._residual.kept)
        if J.shape != (rows, count):
            raise InputError(
                f"jac(x) has shape {J.shape}, but {rows} residuals and {count} parameters need {rows, count}"
            )
        if is_small(rows, count) and count <= MOST_DENSIFIED_COLUMNS:
            return DenseJacobian(J.to_dense())
        if isinstance(J, OperatorJacobian) and self.evaluations == 1:
            from_jacobian(J.values)  # This refuses an rmatvec that is missing, or is not the transpose.
        return J


def _standard_form(given: Any, shape: tuple[int, int]) -> Any:
    """Return what ``jac`` gave as a ``LinearOperator``, or as a copy in float64, in CSR form if sparse."""
    if hasattr(given, "matvec"):
        return aslinearoperator(given)
    if scipy.sparse.issparse(given):
        return scipy.sparse.csr_array(given, dtype=np.float64, copy=True)
    # A masked entry in a row that is kept must not pass for a number.
    if isinstance(given, np.ma.MaskedArray):
        given = np.where(np.ma.getmaskarray(given), np.nan, given.data)
    J = real_array(given, "jac(x)").astype(np.float64)
    # It may have the axes of the residual and of x, or be a vector if either has only one entry.
    if J.size == shape[0] * shape[1] and (J.ndim > 2 or min(shape) == 1):
        return J.reshape(shape)
    return J
