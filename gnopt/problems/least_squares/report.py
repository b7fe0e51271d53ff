"""A fit as text: its table of values and errors, and the lines that ``verbose`` prints."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gnopt.backend import Array
from gnopt.optimize.levenberg_marquardt import Iteration

if TYPE_CHECKING:
    from gnopt.problems.least_squares.result import Fit

# A table of more parameters than this shows only so many at each end.
_MOST_SHOWN = 30
_SHOWN_AT_EACH_END = 5
# Errors take about m·n² operations. This many, as for 10⁶ points and 10 parameters, take under a second.
_MOST_WORK_FOR_ERRORS = 2e8


def summary(fit: "Fit") -> str:
    """Return the verdict and the counts, on two lines."""
    return (
        f"{fit.status}: {fit.message}\n"
        f"cost {fit.cost:.6g}, residuals {len(fit.fun):,}, parameters {fit.x.size:,}, "
        f"iterations {len(fit.history) - 1:,}, derivatives {fit.derivatives}"
    )


def table(fit: "Fit") -> str:
    """Return the summary, and a line for each parameter with its value and its standard error."""
    count = fit.x.size
    shown = list(range(count))
    if count > _MOST_SHOWN:
        shown = shown[:_SHOWN_AT_EACH_END] + shown[-_SHOWN_AT_EACH_END:]

    columns = [
        ["parameter"] + [_name(fit, j) for j in shown],
        ["value"] + [f"{fit.x.flat[j]:.8g}" for j in shown],
    ]
    errors = _errors_if_cheap(fit)
    if errors is not None:
        columns.append(["standard error"] + [f"{errors[j]:.4g}" for j in shown])
    notes = [""] + [_note(fit, j) for j in shown]

    widths = [max(map(len, column)) for column in columns]
    lines = []
    for row, note in enumerate(notes):
        cells = [columns[0][row].ljust(widths[0])]
        cells += [column[row].rjust(width) for column, width in zip(columns[1:], widths[1:], strict=True)]
        lines.append("  ".join([*cells, note]).rstrip())
    if count > _MOST_SHOWN:
        lines.insert(1 + _SHOWN_AT_EACH_END, f"... {count - len(shown):,} more")
    if errors is None:
        lines.append("standard_errors_of(indices) gives the errors")
    return "\n".join([summary(fit), *lines])


def print_iteration(entry: Iteration) -> None:
    if entry.iteration == 0:
        print(f"{'iteration':>9}  {'cost':>13}  {'slope':>8}  {'damping':>8}  rejected")
    measures = f"{entry.value:13.6e}  {entry.slope:8.2e}  {entry.damping:8.2e}"
    print(f"{entry.iteration:9}  {measures}  {entry.rejected:8}")


def _errors_if_cheap(fit: "Fit") -> Array | None:
    count = fit.x.size
    work = max(len(fit.fun), count) * count**2
    # The entries of an operator take products of unknown cost, with code that may be the user's.
    if work > _MOST_WORK_FOR_ERRORS or isinstance(fit.jac, LinearOperator):
        return None
    try:
        with np.errstate(all="ignore"):
            return fit.standard_errors.ravel()
    except Exception:  # Printing must not fail. Asking for the errors raises this again.
        return None


def _name(fit: "Fit", j: int) -> str:
    if fit.names:
        return fit.names[j]
    place = np.unravel_index(j, fit.x.shape)
    return f"x[{', '.join(map(str, place))}]"


def _note(fit: "Fit", j: int) -> str:
    return {-1: "at its lower bound", 0: "", 1: "at its upper bound"}[fit.active_mask.flat[j]]
