"""``least_squares``: the checks on its arguments, and the assembly of its parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Sparse
from gnopt.checks import one_of, positive_number, whole_number
from gnopt.errors import InputError
from gnopt.optimize.levenberg_marquardt import Iteration, State
from gnopt.problems.least_squares import arguments, report, scipy_keywords
from gnopt.problems.least_squares.broadcast import refuse_unless_exact, suspected_broadcasts
from gnopt.problems.least_squares.covariance import Estimate
from gnopt.problems.least_squares.custom_loss import custom_loss
from gnopt.problems.least_squares.descent import Descent, Ending
from gnopt.problems.least_squares.jacobians import Jacobians, Source
from gnopt.problems.least_squares.problem import LeastSquares
from gnopt.problems.least_squares.residual import Residual
from gnopt.problems.least_squares.result import Fit
from gnopt.problems.least_squares.robust import ROBUST_LOSSES, Loss
from gnopt.problems.least_squares.tolerances import DEFAULT_TOL, Tolerances

_DEFAULT_ITERATIONS = 1000


class _Derivatives(NamedTuple):
    """What the user has said about the Jacobian. ``differences`` rules out tracing."""

    jac: Callable[[Array], Any] | None
    sparsity: Sparse | None
    differences: bool
    relative_steps: Array | None


class _Stopping(NamedTuple):
    """When to end. ``loosened`` is that of ``Tolerances``, and ``max_trials`` is SciPy's ``max_nfev``."""

    tol: float
    loosened: Callable[[Array, Array, int], float] | None
    max_iterations: int
    max_trials: int | None


def least_squares(
    fun: Callable[..., Any] | None = None,
    x0: Any = None,
    jac: Callable[..., Any] | str | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    ftol: float | None = None,
    xtol: float | None = None,
    gtol: float | None = None,
    x_scale: Any = None,
    loss: Callable[[Array], Any] | str = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: Mapping[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: Callable[[Array, Iteration], Any] | None = None,
    workers: Any = None,
    *,
    residual: Callable[..., Any] | None = None,
    max_iterations: int | None = None,
    tol: float = DEFAULT_TOL,
) -> Fit:
    """Minimise ½‖fun(x, *args, **kwargs)‖² over x, from x0, within ``bounds=(lower, upper)``.

    The residual, ``fun`` or ``residual``, is plain NumPy, and returns an array or a list of numbers and
    arrays; masked entries are left out. Its Jacobian comes from ``jac`` (an m × n array, sparse matrix or
    operator), from tracing, or from finite differences if tracing fails or they contradict it.
    ``loss`` makes the cost ½Σ f_scale²·ρ((r/f_scale)²), for ρ one of ``"soft_l1"``, ``"huber"``, ``"cauchy"``
    and ``"arctan"``, or a function that gives ρ, ρ′ and ρ″. The fit has converged once a Gauss-Newton step
    would change the residual by less than ``tol``·‖r‖. It ends after ``max_iterations`` steps: 1,000 unless
    ``max_nfev`` sets the limit. ``callback(x, iteration)`` sees each accepted point, and stops the fit by
    returning True.

    The other arguments are SciPy's. ``ftol``, ``xtol`` and ``gtol`` can end a fit sooner, but only near a
    minimum. ``jac="2-point"``, ``jac="3-point"`` and ``diff_step`` ask for central differences, which
    ``jac_sparsity`` makes cheaper. ``max_nfev`` limits the points that are tried, and ``verbose`` is 1 for a
    summary and 2 for each iteration. ``method``, ``x_scale``, ``tr_solver``, ``tr_options`` and ``workers``
    have no effect, since steps are free of units and their solver is chosen from the Jacobian.
    """
    function = arguments.with_arguments(_the_residual(fun, residual), args, kwargs)
    if x0 is None:
        raise arguments.CallError("least_squares needs x0, the parameters to start from")
    start = arguments.checked_start(x0, "x0")
    lower, upper = arguments.checked_bounds(bounds, start.shape)
    arguments.require_within_bounds(start.ravel(), lower, upper, "x0")
    robust_loss = _checked_loss(loss, f_scale)
    tolerances = Tolerances(ftol, xtol, gtol)
    stopping = _checked_stopping(tol, tolerances, max_iterations, max_nfev)
    if callback is not None:
        arguments.require_function(callback, "callback")
    if verbose not in (0, 1, 2):
        raise InputError(f"verbose must be 0, 1 or 2, not {verbose!r}")
    scipy_keywords.check_method(method, lower, upper, loss, verbose)
    scipy_keywords.check_solver(tr_solver, tr_options, workers, verbose)

    def observe(state: State) -> bool:
        if stopping.loosened is not None:
            tolerances.visit(state.x, state.history[-1].value)
        if verbose == 2:
            report.print_iteration(state.history[-1])
        if callback is None:
            return False
        return bool(callback(state.x.reshape(start.shape).copy(), state.history[-1]))

    # Trial points overflow and leave the domain as a matter of course, and are then rejected.
    with np.errstate(all="ignore"):
        flat_residual = Residual(function, start, lower, upper)
        scipy_keywords.check_x_scale(x_scale, flat_residual, verbose)
        derivatives = _checked_derivatives(jac, args, kwargs, diff_step, jac_sparsity, flat_residual)
        problem, ending, history = _solve(
            flat_residual, start.ravel(), derivatives, robust_loss, stopping, observe
        )
    fit = _result(problem, ending, history, arguments.parameter_names(x0))
    if verbose:
        print(report.summary(fit))
    return fit


def _solve(
    residual: Residual,
    x0: Array,
    derivatives: _Derivatives,
    loss: Loss,
    stopping: _Stopping,
    observe: Callable[[State], bool],
) -> tuple[LeastSquares, Ending, list[Iteration]]:
    suspects = suspected_broadcasts(residual, x0)
    jacobians = Jacobians(
        residual,
        derivatives.jac,
        x0,
        derivatives.sparsity,
        derivatives.differences,
        derivatives.relative_steps,
    )
    problem = LeastSquares(residual, jacobians, loss, stopping.tol, stopping.loosened, stopping.max_trials)
    descent = Descent(problem, x0, stopping.max_iterations, observe)
    ending = descent.run()
    refuse_unless_exact(residual, ending.model.point.r, suspects)
    return problem, ending, descent.history


def _result(problem: LeastSquares, ending: Ending, history: list[Iteration], names: tuple[str, ...]) -> Fit:
    model = ending.model
    residual = problem.residual
    jacobians = problem.jacobians
    source = Source.DIFFERENCES if jacobians.are_differences else jacobians.source
    varies = residual.lower < residual.upper
    active_mask = (model.x >= residual.upper).astype(int)
    active_mask[model.x <= residual.lower] = -1
    # SciPy counts neither differences nor checks against max_nfev, and programs compare nfev with that limit.
    nfev = residual.evaluations if problem.max_trials is None else residual.trials
    return Fit(
        x=model.x.reshape(residual.parameter_shape),
        cost=model.value,
        status=ending.status,
        message=ending.message,
        derivatives=source.value,
        nfev=nfev,
        njev=jacobians.evaluations,
        history=history,
        active_mask=active_mask.reshape(residual.parameter_shape),
        names=names,
        _estimate=Estimate(
            model.point.r, model.point.J.values, problem.loss, jacobians.rounding, varies, model.free & varies
        ),
    )


def _the_residual(fun: Any, residual: Any) -> Callable[..., Any]:
    if residual is None:
        arguments.require_function(fun, "the residual, fun,")
        return fun
    if fun is not None:
        raise arguments.CallError("fun and residual are two names for one argument; give only one")
    arguments.require_function(residual, "residual")
    return residual


def _checked_loss(loss: Any, f_scale: float) -> Loss:
    scale = positive_number(f_scale, "f_scale")
    if callable(loss):
        return custom_loss(loss, scale)
    return Loss(one_of(loss, ROBUST_LOSSES, "loss"), scale)


def _checked_stopping(tol: float, tolerances: Tolerances, max_iterations: Any, max_nfev: Any) -> _Stopping:
    if max_nfev == np.inf:
        max_nfev = None
    if isinstance(max_nfev, float) and max_nfev.is_integer():  # SciPy takes 1e4.
        max_nfev = int(max_nfev)
    if max_nfev is not None:
        max_nfev = whole_number(max_nfev, "max_nfev")
    if max_iterations is None:
        max_iterations = max_nfev or _DEFAULT_ITERATIONS
    return _Stopping(
        tol=tolerances.tightened(positive_number(tol, "tol")),
        loosened=tolerances.loosened if tolerances.are_loose else None,
        max_iterations=whole_number(max_iterations, "max_iterations", 0),
        max_trials=max_nfev,
    )


def _checked_derivatives(
    jac: Any, args: Any, kwargs: Any, diff_step: Any, jac_sparsity: Any, residual: Residual
) -> _Derivatives:
    relative_steps = scipy_keywords.checked_diff_step(diff_step, residual.parameter_shape)
    sparsity = scipy_keywords.checked_sparsity(jac_sparsity, residual)
    if callable(jac):
        return _Derivatives(arguments.with_arguments(jac, args, kwargs), None, False, None)
    if jac is None:
        return _Derivatives(None, sparsity, relative_steps is not None, relative_steps)
    if not isinstance(jac, str):
        raise InputError(f"jac must be a function, or one of {scipy_keywords.SCHEMES}, not {jac!r}")
    if one_of(jac, scipy_keywords.SCHEMES, "jac") == "cs":
        # A complex step gives the derivative to rounding, as a trace does. Its length suits no differences.
        return _Derivatives(None, sparsity, False, None)
    return _Derivatives(None, sparsity, True, relative_steps)
