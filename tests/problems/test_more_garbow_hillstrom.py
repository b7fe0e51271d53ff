"""The 35 problems of Moré, Garbow and Hillstrom, from 1, 10 and 100 times their starts: no false success."""

import numpy as np
import pytest

import gnopt
from tests.problems.hard_fits import MORE_GARBOW_HILLSTROM, far_start, gulf, why_no_minimum

# Starts on or beside a plateau, a saddle or a valley to infinity, where false successes are most likely.
QUICK = {
    ("Beale", 10),
    ("Bard", 10),
    ("Box", 10),
    ("Gaussian", 100),
    ("Kowalik-Osborne", 10),
    ("Osborne 1", 100),
}
# From these starts a fit may end without a minimum. Every other one must succeed.
MAY_FAIL = {("Jennrich-Sampson", 100), ("Gulf", 100), ("Biggs", 100), ("Osborne 2", 10), ("Osborne 2", 100)}
CASES = [
    pytest.param(name, factor, marks=() if (name, factor) in QUICK else pytest.mark.slow)
    for name in MORE_GARBOW_HILLSTROM
    for factor in (1, 10, 100)
]


def fitted(name, factor, **options):
    """Return the fit, or None where the cost overflows at the start."""
    residual, start, _ = MORE_GARBOW_HILLSTROM[name]
    x0 = far_start(start, factor)
    with np.errstate(over="ignore"):
        if np.isinf(np.sum(np.hstack(residual(x0)) ** 2)):
            with pytest.raises(gnopt.InputError, match="finite"):
                gnopt.least_squares(residual, x0, **options)
            return None
    return gnopt.least_squares(residual, x0, **options)


@pytest.mark.parametrize(("name", "factor"), CASES)
@pytest.mark.parametrize(
    ("options", "rtol"),
    [({}, 1e-5), ({"jac": "3-point"}, 1e-5), ({"ftol": 0.1, "xtol": 0.1, "gtol": 0.1}, 1e-3)],
    ids=["traced", "differences", "loose"],
)
def test_a_success_is_a_minimum(name, factor, options, rtol):
    residual, _, minima = MORE_GARBOW_HILLSTROM[name]
    fit = fitted(name, factor, **options)
    if fit is not None and fit.success:
        assert why_no_minimum(residual, fit.x, minima, rtol) is None
    else:
        assert (name, factor) in MAY_FAIL


def test_there_are_35():
    assert len(MORE_GARBOW_HILLSTROM) == 35


@pytest.mark.parametrize(
    ("residual", "x", "reason"),
    [
        (lambda x: [x[0] - 1, 1], [1.1], "SciPy goes on"),
        (lambda x: [x[0] * x[1] - 1, x[0] - x[1], 0.1 * x], [0, 0], "SciPy goes on"),
        (lambda x: [x[0] - 1, np.exp(-x[1]) - 0.5], [1, 100], "plateau"),
        (gulf, [17.1895813, 7.80146648e12, 0.123189419], "valley to infinity"),
    ],
    ids=["slope", "saddle", "plateau", "valley"],
)
def test_the_judge_sees_what_is_no_minimum(residual, x, reason):
    assert reason in why_no_minimum(residual, np.array(x, float), [0])
