"""A fit's rank and errors: from the SVD of its Jacobian where that is cheap, and otherwise from solves."""

from functools import cached_property

import numpy as np

from gnopt.backend import Array
from gnopt.errors import BudgetError
from gnopt.matrices.explicit_jacobians import DenseJacobian, OperatorJacobian, as_jacobian
from gnopt.problems.least_squares.covariance import MOST_PARAMETERS, Estimate, Statistics, statistics
from gnopt.problems.least_squares.large_errors import LargeErrors
from gnopt.problems.least_squares.steps import sparse_entries

# The SVD is taken if it needs about this many multiply-adds, which is a second's worth.
_CHEAP_SVD = 1e9
# This many take some ten seconds. They are spent under a robust loss, whose sandwich is then exact.
_AFFORDABLE_SVD = 2e10
# A Jacobian that is not sparse has only iterations to offer, which may not converge. Up to this many columns
# and entries, its SVD is the safer way.
_MOST_DENSE_COLUMNS = 5000
_MOST_DENSE_ENTRIES = 1 << 26


class Uncertainty:
    """Each part is computed when it is first needed, and kept."""

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate

    @cached_property
    def statistics(self) -> Statistics:
        with np.errstate(over="ignore", under="ignore"):
            return statistics(self._estimate)

    @property
    def rank(self) -> int:
        if self._large is None:
            return self.statistics.rank
        _, rank, is_exact = self._large.null_space
        if not is_exact:
            raise BudgetError(f"the rank is about {rank:,}, but J has no cheap factor to count it by")
        return rank

    @cached_property
    def standard_errors(self) -> Array:
        """Of all the flattened x."""
        varies = self._estimate.varies
        if self._large is not None:
            solves = int((varies & ~self._large.null_space.is_open).sum())
            if solves > MOST_PARAMETERS:
                raise BudgetError(
                    f"the standard errors of {solves:,} parameters take a solve each, which is past the "
                    f"limit of {MOST_PARAMETERS:,}; ask standard_errors_of for those that you need"
                )
        return self.standard_errors_of(np.arange(len(varies)))

    def standard_errors_of(self, indices: Array) -> Array:
        """Return the errors of the parameters at these flat indices."""
        if self._large is None:
            return np.sqrt(self.statistics.covariance.diagonal()[indices])
        with np.errstate(over="ignore", under="ignore"):
            return self._large.of(indices)

    @cached_property
    def _large(self) -> LargeErrors | None:
        """The errors by solves, or None where the SVD is the better way."""
        J = as_jacobian(self._estimate.J)
        rows, count = J.shape
        most_work = _CHEAP_SVD if self._estimate.loss.name == "linear" else _AFFORDABLE_SVD
        is_small = rows * count <= _MOST_DENSE_ENTRIES
        if is_small and max(rows, count) * count**2 <= most_work:
            return None
        if isinstance(J, OperatorJacobian):
            J = sparse_entries(J) or J
        is_at_hand = isinstance(J, DenseJacobian) or (isinstance(J, OperatorJacobian) and is_small)
        if is_at_hand and count <= _MOST_DENSE_COLUMNS:
            return None
        with np.errstate(over="ignore", under="ignore"):
            return LargeErrors(self._estimate, J)
