"""``least_squares``: the checks on its arguments, and the statistics of its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.checks import finite_array, one_of, positive_number, real_array, require_memory, whole_number
from gnopt.errors import InputError
from gnopt.optimize.levenberg_marquardt import Iteration, State, Status, minimize
from gnopt.problems.least_squares.model import LeastSquares, ResidualModel
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.robust import ROBUST_LOSSES


@dataclass(frozen=True, eq=False)
class Fit:
    """``x`` is shaped like x0, and ``cost`` is ½‖r‖², or ½Σρ under a robust loss.

    ``derivatives`` is ``"traced"``, ``"supplied"`` or ``"finite differences"``. ``nfev`` and ``njev`` count
    the evaluations of the residual and of its Jacobian; ``fun`` and ``jac`` are those two at x.
    """

    x: Array
    cost: float
    status: Status
    message: str
    derivatives: str
    nfev: int
    njev: int
    history: list[Iteration] = field(repr=False)
    fun: Array = field(repr=False)
    jac: Any = field(repr=False)
    _model: ResidualModel = field(repr=False)

    @property
    def success(self) -> bool:
        return self.status == "converged"

    @property
    def rank(self) -> int:
        """The numerical rank of J at x, whatever the units of the parameters."""
        return self._statistics[0]

    @property
    def covariance(self) -> Array:
        """s²(JᵀJ)⁻¹ for the flattened x, with s² = 2·cost/(m − rank); infinite where J leaves it open."""
        return self._statistics[1].copy()

    @property
    def standard_errors(self) -> Array:
        """The square roots of the covariance's diagonal, shaped like x."""
        return np.sqrt(self._statistics[1].diagonal()).reshape(self.x.shape)

    @cached_property
    def _statistics(self) -> tuple[int, Array]:
        model, (rows, count) = self._model, self.jac.shape
        require_memory(32 * count * max(rows, count), f"the covariance of {count:,} parameters")
        norms = np.linalg.norm(model.A @ np.eye(count), axis=0) if not model.is_dense else model.norms
        varies = model.problem.residual.lower < model.problem.residual.upper
        system = model.decomposed(norms, varies)
        directions = np.zeros((rank := model.rank(system), count))
        directions[:, varies] = system.right[:rank]
        root = directions / system.values[:rank, None] / np.where(norms > 0, norms, 1)
        covariance = root.T @ root * (2 * self.cost / max(rows - rank, 1))
        unknown = varies & ((1 - (directions**2).sum(axis=0) > 1e-10) | (rows == rank))
        covariance[unknown] = covariance[:, unknown] = np.inf
        return rank, covariance


def least_squares(
    residual: Callable[..., Any],
    x0: Any,
    jac: Callable[..., Any] | None = None,
    bounds: Any = (-np.inf, np.inf),
    *,
    loss: str = "linear",
    f_scale: float = 1.0,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    max_iterations: int = 1000,
    tol: float = 1e-9,
    callback: Callable[[Array, Iteration], Any] | None = None,
) -> Fit:
    """Minimise ½‖residual(x, *args, **kwargs)‖² over x, from x0, within ``bounds=(lower, upper)``.

    The residual is plain NumPy, and returns an array or a list of numbers and arrays. Its Jacobian comes
    from ``jac`` (an m × n array, sparse matrix or operator), from tracing, or else from finite differences.
    ``loss`` makes the cost ½Σ f_scale²·ρ((r/f_scale)²), for ρ one of ``"soft_l1"``, ``"huber"``, ``"cauchy"``
    and ``"arctan"``. The fit has converged once a Gauss-Newton step would change the residual by less than
    ``tol``·‖r‖. ``callback(x, iteration)`` sees each accepted point, and stops the fit by returning True.
    """
    for name, function in {"residual": residual, "jac": jac, "callback": callback}.items():
        if not callable(function) and (function is not None or name == "residual"):
            raise InputError(f"{name} must be a function, not {function!r}")
    if namespace(x0) is not np:
        raise InputError(
            "x0 is on the GPU, but least_squares takes only NumPy arrays; train fits networks there"
        )
    start = np.atleast_1d(finite_array(x0, "x0")).astype(np.float64)
    if not start.size:
        raise InputError("x0 has no parameters")

    def bound(function: Callable[..., Any]) -> Callable[[Array], Any]:
        return lambda x: function(x, *(args if isinstance(args, tuple | list) else [args]), **kwargs or {})

    evaluate, x = (
        Residual(bound(residual), bound(jac) if jac else None, start, *_bounds(bounds, start)),
        start.ravel(),
    )
    problem = LeastSquares(
        evaluate,
        x,
        one_of(loss, ROBUST_LOSSES, "loss"),
        positive_number(f_scale, "f_scale"),
        positive_number(tol, "tol"),
    )
    whole_number(max_iterations, "max_iterations", 0)

    def observe(state: State) -> bool:
        return bool(callback and callback(state.x.reshape(start.shape).copy(), state.history[-1]))

    with np.errstate(all="ignore"):
        if not finite_array(evaluate(x), "residual(x0)").size:
            raise InputError("the residual is empty")
        if (first := problem.linearize(x, 0)) is None or not np.isfinite(first.value):
            raise InputError("the cost or the Jacobian is not finite at x0; start elsewhere")
        model, status, message = minimize(problem, first, state := State(x), max_iterations, observe)
    assert isinstance(model, ResidualModel)
    counts = evaluate.source, evaluate.evaluations, evaluate.jacobians
    return Fit(
        model.x.reshape(start.shape),
        model.value,
        status,
        message,
        *counts,
        state.history,
        model.r,
        model.J,
        model,
    )


def _bounds(bounds: Any, start: Array) -> tuple[Array, Array]:
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    try:
        lower, upper = (
            np.broadcast_to(real_array(side, "a bound"), start.shape).astype(float).ravel() for side in pair
        )
    except (TypeError, ValueError):
        raise InputError(
            f"bounds must be (lower, upper), each a number or an array of shape {start.shape}"
        ) from None
    if not (inside := (lower <= start.ravel()) & (start.ravel() <= upper)).all():
        j = inside.argmin()
        raise InputError(
            f"x0[{j}] is {start.ravel()[j]}, which is outside its bounds, {lower[j]} to {upper[j]}"
        )
    return lower, upper
