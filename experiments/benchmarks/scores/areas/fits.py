"""Nonlinear least squares beside SciPy's, to the same cost."""

import numpy as np
import scipy.optimize

import gnopt
from scores.contest import Contest, require_close
from scores.rows import row


@row("least_squares", ["curve"], dtypes=("float64",))
def curve(case):
    (points,) = case.draw("points", small=[(50, 300)], large=[(30_000, 60_000)])
    t = np.linspace(0, 4, points)

    def model(b):
        return b[0] * np.exp(-b[1] * t) + b[2] * np.exp(-((t - b[3]) ** 2) / b[4] ** 2)

    truth = case.generator("truth").uniform(1, 2, 5)
    observed = model(truth) + 0.05 * case.normal("noise", points)
    start = 1.2 * truth

    def residual(b):
        return model(b) - observed

    peers = {
        "SciPy's trf": lambda: scipy.optimize.least_squares(residual, start).cost,
        "MINPACK": lambda: scipy.optimize.least_squares(residual, start, method="lm").cost,
    }

    def check(own, peer):
        require_close(own, peer, 1e-6)

    return Contest(lambda: gnopt.least_squares(residual, start).cost, peers, check, f"{points:,} points")
