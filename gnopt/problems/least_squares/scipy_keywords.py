"""SciPy's keywords that choose a method or a Jacobian: their checks, and why some have no effect here."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import OptimizeWarning

from gnopt.backend import Array, Sparse
from gnopt.checks import one_of, real_array
from gnopt.errors import InputError
from gnopt.problems.least_squares.arguments import are_bounded, for_each_parameter, require_function
from gnopt.problems.least_squares.residual import Residual

log = logging.getLogger(__name__)

SCHEMES = ("2-point", "3-point", "cs")

_REASONS = {
    "method": "one Levenberg-Marquardt method serves small, large and bounded problems",
    "x_scale": "steps are scaled by J's columns, so a change of the parameters' units does not change them",
    "tr_solver": "the solver for each step is chosen by the size and the structure of J",
    "tr_options": "they are options of LSMR, which gnopt does not use",
    "workers": "a traced Jacobian takes no differences, and otherwise each step depends on those before it",
    "factor": "the first step is limited by its damping, and not by a radius",
}
# What these ask for, gnopt does by itself. Passing any of the others deserves a warning.
_BUILT_IN = ("method", "x_scale", "tr_solver")


def explain_no_effect(keyword: str, verbose: int = 0) -> None:
    message = f"{keyword} has no effect in gnopt: {_REASONS[keyword]}"
    if keyword not in _BUILT_IN:
        # The user's call is behind this function, a check and the public function.
        warnings.warn(message, OptimizeWarning, stacklevel=4)
    elif verbose:
        print(message)
    else:
        log.info(message)


def check_method(method: Any, lower: Array, upper: Array, loss: Any, verbose: int) -> None:
    """Refuse what SciPy refuses, so that a call which runs here runs there too."""
    if method is None:
        return
    if one_of(method, ("trf", "dogbox", "lm"), "method") == "lm":
        if are_bounded(lower, upper):
            raise InputError("method='lm' takes no bounds; leave method out")
        if loss != "linear":
            raise InputError("method='lm' takes no robust loss; leave method out")
    explain_no_effect("method", verbose)


def check_solver(tr_solver: Any, tr_options: Any, workers: Any, verbose: int) -> None:
    if tr_solver is not None:
        one_of(tr_solver, ("exact", "lsmr"), "tr_solver")
        explain_no_effect("tr_solver", verbose)
    if tr_options is not None and not isinstance(tr_options, Mapping):
        raise InputError(f"tr_options must be a dict, not {tr_options!r}")
    if tr_options:
        explain_no_effect("tr_options")
    if workers is not None:
        if not isinstance(workers, int):
            require_function(workers, "workers")
        explain_no_effect("workers")


def check_x_scale(x_scale: Any, residual: Residual, verbose: int) -> None:
    if x_scale is None:
        return
    if isinstance(x_scale, str):
        one_of(x_scale, ("jac",), "x_scale")
        return
    scales = _positive_for_each(x_scale, residual.parameter_shape, "x_scale")
    if residual.full_length < len(scales):
        message = "with fewer residuals than parameters, x_scale does not choose among the solutions here: "
        warnings.warn(message + _REASONS["x_scale"], OptimizeWarning, stacklevel=3)
    else:
        explain_no_effect("x_scale", verbose)


def checked_diff_step(diff_step: Any, shape: tuple[int, ...]) -> Array | None:
    if diff_step is None:
        return None
    return _positive_for_each(diff_step, shape, "diff_step")


def checked_sparsity(jac_sparsity: Any, residual: Residual) -> Sparse | None:
    """Return the pattern as a boolean CSR array, without the rows of masked residuals."""
    if jac_sparsity is None:
        return None
    if not scipy.sparse.issparse(jac_sparsity):
        jac_sparsity = np.atleast_2d(real_array(jac_sparsity, "jac_sparsity"))
    shape = (residual.full_length, len(residual.lower))
    if jac_sparsity.shape != shape:
        raise InputError(
            f"jac_sparsity has shape {jac_sparsity.shape}, "
            f"but {shape[0]} residuals and {shape[1]} parameters need {shape}"
        )
    pattern = scipy.sparse.csr_array(jac_sparsity) != 0
    if residual.kept is None:
        return pattern
    return pattern[residual.kept]


def _positive_for_each(value: Any, shape: tuple[int, ...], name: str) -> Array:
    entries = for_each_parameter(value, shape, name)
    if not ((entries > 0) & np.isfinite(entries)).all():
        raise InputError(f"every entry of {name} must be finite and above zero")
    return entries
