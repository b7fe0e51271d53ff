"""What ``least_squares`` returns."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
from scipy.sparse.linalg import LinearOperator

from gnopt.backend import Array
from gnopt.checks import require_memory
from gnopt.errors import InputError
from gnopt.matrices.explicit_jacobians import OperatorJacobian, as_jacobian
from gnopt.optimize.levenberg_marquardt import Iteration, Status
from gnopt.problems.least_squares.covariance import Estimate
from gnopt.problems.least_squares.report import table
from gnopt.problems.least_squares.uncertainty import Uncertainty

_SCIPY_FIELDS = (
    "x", "cost", "fun", "jac", "grad", "optimality", "active_mask",
    "nfev", "njev", "status", "message", "success",
)  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """``x`` is shaped like x0, and ``cost`` is ½‖r‖², or ½Σρ under a robust loss.

    ``derivatives`` is ``"traced"``, ``"supplied"`` or ``"finite differences"``. ``nfev`` and ``njev`` count
    the evaluations of the residual and of its Jacobian. A fit does not hold its residual function.
    ``active_mask`` is −1 for a parameter on its lower bound, 1 on its upper bound, and otherwise 0.
    A fit prints as a table, with the parameters' ``names`` if it has them. SciPy's fields are also keys.
    """

    x: Array
    cost: float
    status: Status
    message: str
    derivatives: str
    nfev: int
    njev: int
    history: list[Iteration]
    active_mask: Array
    _estimate: Estimate
    names: tuple[str, ...] = ()

    @property
    def success(self) -> bool:
        return self.status == "converged"

    @property
    def fun(self) -> Array:
        """The flattened residual at x, without its masked entries."""
        return self._estimate.r

    @property
    def jac(self) -> Any:
        """The Jacobian of ``fun`` at x: an array, a sparse array or a ``LinearOperator``."""
        return self._estimate.J

    @property
    def grad(self) -> Array:
        """The gradient of the cost at x, shaped like x."""
        influences = self._estimate.loss.weights(self.fun) * self.fun
        return as_jacobian(self.jac).apply_transpose(influences).reshape(self.x.shape)

    @property
    def optimality(self) -> float:
        """The largest magnitude in ``grad``, over the parameters that no bound holds."""
        return float(abs(self.grad.ravel()[self._estimate.free]).max(initial=0))

    @property
    def rank(self) -> int:
        """The numerical rank of J at x, whatever the units of the parameters."""
        return self._uncertainty.rank

    @property
    def covariance(self) -> Array:
        """Of the flattened x: s²(JᵀJ)⁻¹, or a sandwich under a robust loss. Infinite where J is silent."""
        return self._uncertainty.statistics.covariance.copy()

    @property
    def standard_errors(self) -> Array:
        """The square roots of the covariance's diagonal, shaped like x."""
        return self._uncertainty.standard_errors.reshape(self.x.shape).copy()

    def standard_errors_of(self, indices: Any) -> Array:
        """Return ``standard_errors.ravel()[indices]``, also where the whole covariance would not fit.

        ``indices`` is an integer, a slice, an array or list of integers, or a mask. A mask that is shaped
        like x, or a tuple with an index for each of x's axes, selects as it does from x.
        """
        positions = _positions(indices, self.x.shape)
        if not positions.size:
            return np.zeros(positions.shape)
        distinct, places = np.unique(positions, return_inverse=True)
        errors = self._uncertainty.standard_errors_of(distinct)
        return errors[places.reshape(positions.shape)]

    def __repr__(self) -> str:
        return table(self)

    # A whole Mapping has a length, and so would turn np.array(fits) into an array of keys.
    def __getitem__(self, key: str) -> Any:
        if key not in _SCIPY_FIELDS:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(_SCIPY_FIELDS)

    def keys(self) -> tuple[str, ...]:
        return _SCIPY_FIELDS

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in _SCIPY_FIELDS else default

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self._estimate)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state.pop("_uncertainty", None)  # It may hold a factorisation, which cannot leave this process.
        if isinstance(self.jac, LinearOperator):
            state["_estimate"] = self._estimate._replace(J=_PortableOperator(self.jac))
        return state


class _SelectionError(InputError, IndexError):
    """Indices that NumPy would refuse with ``IndexError``."""


def _positions(indices: Any, shape: tuple[int, ...]) -> Array:
    """Return the positions in the flattened x that ``indices`` select."""
    if indices is None or isinstance(indices, bool | np.bool_):  # NumPy would add an axis.
        raise _SelectionError(f"indices must be integers, a slice or a mask, not {indices!r}")
    if isinstance(indices, tuple) and len(shape) == 1 and all(map(np.isscalar, indices)):
        indices = list(indices)
    positions = np.arange(np.prod(shape))
    try:
        is_shaped_mask = np.shape(indices) == shape and np.asarray(indices).dtype == bool
    except ValueError:  # It is ragged, as a tuple of a slice and a list is.
        is_shaped_mask = False
    if is_shaped_mask or isinstance(indices, tuple):
        positions = positions.reshape(shape)
    try:
        return np.asarray(positions[indices])
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        raise _SelectionError(f"indices do not select from {positions.size:,} parameters: {error}") from None


class _PortableOperator:
    """Unpickles as the operator that it holds, though that is made of closures, which pickle refuses."""

    def __init__(self, operator: LinearOperator) -> None:
        self._operator = operator

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (cloudpickle.dumps(self._operator),)
        except (TypeError, pickle.PicklingError):
            # It holds something of this process alone, such as a factorisation. Its entries will do as well.
            rows, count = self._operator.shape
            require_memory(3 * 8 * rows * count, "pickling the entries of this Jacobian")
            return np.asarray, (OperatorJacobian(self._operator).to_dense(),)
