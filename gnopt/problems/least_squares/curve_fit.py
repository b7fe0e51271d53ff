"""``curve_fit``: SciPy's interface for fitting a model to data, on ``least_squares``."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import OptimizeWarning

from gnopt.backend import Array
from gnopt.checks import positive_number
from gnopt.errors import ConvergenceError, InputError
from gnopt.matrices.explicit_jacobians import as_jacobian
from gnopt.problems.least_squares.arguments import (
    CallError,
    are_bounded,
    checked_bounds,
    checked_start,
    require_function,
    require_within_bounds,
)
from gnopt.problems.least_squares.curve_data import CurveData
from gnopt.problems.least_squares.fit import least_squares
from gnopt.problems.least_squares.kinks import past_kinks
from gnopt.problems.least_squares.normal_inverse import normal_inverse, set_infinite, with_few_rows
from gnopt.problems.least_squares.result import Fit
from gnopt.problems.least_squares.scipy_keywords import explain_no_effect

# The others would replace the residual, or pass arguments that the model does not take.
_PASSED_ON = set(inspect.signature(least_squares).parameters) - {"fun", "residual", "x0", "args", "kwargs"}
_EPSILON = float(np.finfo(np.float64).eps)


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Callable[..., Any] | str | None = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit ydata ≈ f(xdata, *p), and return ``(popt, pcov)``, with the arguments of SciPy's ``curve_fit``.

    Without ``p0``, f's signature gives the number of parameters, and each starts at 1 or inside its bounds.
    ``sigma`` is the deviation of ydata, as a number or for each point, or its covariance matrix.
    ``pcov`` is (JᵀJ)⁻¹ for the weighted residual, times χ²/(m − n) unless ``absolute_sigma``. The rows and
    columns of undetermined parameters are infinite, with an ``OptimizeWarning``.
    Other keywords go to ``least_squares``. ``full_output`` adds SciPy's ``infodict``, ``mesg`` and ``ier``,
    and ``infodict["fit"]`` is the whole ``Fit``. A fit that does not converge raises ``ConvergenceError``.
    """
    require_function(f, "f")
    if p0 is None:
        lower, upper = checked_bounds(bounds, (_parameter_count(f),))
        start = _feasible_start(lower, upper)
    else:
        start = checked_start(p0, "p0").ravel()
        lower, upper = checked_bounds(bounds, start.shape)
        require_within_bounds(start, lower, upper, "p0")
    data = CurveData(xdata, ydata, sigma, check_finite, nan_policy)

    is_lm = method == "lm" or (method is None and not are_bounded(lower, upper))
    # A single ydata may stand for many points.
    if is_lm and 1 < data.y.size < len(start):
        raise CallError(f"{data.y.size} points cannot determine {len(start)} parameters")
    is_transposed = kwargs.pop("col_deriv", False)
    if callable(jac):
        jac = data.jacobian(jac, is_transposed)
    residual = data.residual(f)
    options = _translated(kwargs)
    fit = least_squares(residual, start, jac, (lower, upper), method, **options)

    def refit(x: Array, low: Array, high: Array) -> Fit:
        return least_squares(residual, x, jac, (low, high), **options)

    fit = past_kinks(fit, residual, refit, lower, upper)
    if not fit.success:
        raise ConvergenceError(f"Optimal parameters not found: {fit.message}", _named(fit, f))

    covariance = _covariance(fit, absolute_sigma)
    if not np.isfinite(covariance).all():
        # Programs filter this warning by SciPy's words.
        warnings.warn("Covariance of the parameters could not be estimated", OptimizeWarning, stacklevel=2)
    if not full_output:
        return fit.x, covariance
    details = {"nfev": fit.nfev, "fvec": fit.fun, "fit": _named(fit, f)}
    if is_lm:
        details |= _minpack_factors(fit)
    return fit.x, covariance, details, fit.message, 1


def _parameter_names(f: Callable[..., Any]) -> list[str]:
    """Return the names of f's positional arguments after the first, as far as its signature shows them."""
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # Some functions that are written in C have no signature.
        return []
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return positional[1:]


def _parameter_count(f: Callable[..., Any]) -> int:
    count = len(_parameter_names(f))
    if not count:
        raise InputError("the signature of f does not show the number of parameters; pass p0")
    return count


def _named(fit: Fit, f: Callable[..., Any]) -> Fit:
    names = _parameter_names(f)[: fit.x.size]
    names += [f"p[{j}]" for j in range(len(names), fit.x.size)]
    return replace(fit, names=tuple(names))


def _feasible_start(lower: Array, upper: Array) -> Array:
    """Return SciPy's start: midway between two bounds, 1 inside a single bound, and 1 where there is none."""
    has_lower = np.isfinite(lower)
    has_upper = np.isfinite(upper)
    has_both = has_lower & has_upper
    start = np.ones(len(lower))
    start[has_lower] = lower[has_lower] + 1
    start[has_upper] = upper[has_upper] - 1
    start[has_both] = lower[has_both] / 2 + upper[has_both] / 2
    return start


def _translated(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords for ``least_squares``, with those of SciPy's ``leastsq`` put in its terms."""
    options = dict(keywords)
    if maxfev := options.pop("maxfev", None):  # Zero asks for the default.
        options.setdefault("max_nfev", maxfev)
    if (diag := options.pop("diag", None)) is not None:
        options.setdefault("x_scale", diag)  # These are its reciprocals, but it too is only checked.
    if options.pop("factor", None) is not None:
        explain_no_effect("factor")
    if epsfcn := options.pop("epsfcn", None):
        # It is the relative error of the model's values, which a step of its square root suits.
        options.setdefault("diff_step", max(positive_number(epsfcn, "epsfcn"), _EPSILON) ** 0.5)
    unknown = options.keys() - _PASSED_ON
    if unknown:
        raise CallError(f"curve_fit takes no keyword {min(unknown)!r}")
    return options


def _covariance(fit: Fit, absolute_sigma: bool) -> Array:
    """Return SciPy's covariance. Under a robust loss it is not the sandwich that ``fit.covariance`` is."""
    estimate = fit._estimate
    J = as_jacobian(estimate.J).to_dense()
    if estimate.loss.name != "linear":
        # JᵀJ stands for the Hessian of the cost, without the negative curvature of outliers.
        J = J * np.sqrt(np.maximum(estimate.loss.curvatures(estimate.r), _EPSILON))[:, None]
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        inverse = normal_inverse(with_few_rows(J), estimate.rounding, estimate.varies)
        factor = inverse.factor
        is_open = inverse.is_open
        if not absolute_sigma:
            degrees_of_freedom = len(J) - estimate.varies.sum()
            if degrees_of_freedom > 0:
                factor = factor * np.sqrt(2 * fit.cost / degrees_of_freedom)
            else:
                is_open = estimate.varies
        covariance = factor @ factor.T
    set_infinite(covariance, is_open)
    return covariance


def _minpack_factors(fit: Fit) -> dict[str, Array]:
    """Return the pivoted QR form of J as MINPACK stores it: Rᵀ in the first columns of ``fjac``, and Qᵀr."""
    J = as_jacobian(fit.jac).to_dense()
    Q, R, pivots = scipy.linalg.qr(J, mode="economic", pivoting=True)
    fjac = np.zeros(J.T.shape)
    fjac[:, : len(R)] = R.T
    return {"fjac": fjac, "ipvt": pivots, "qtf": Q.T @ fit.fun}
