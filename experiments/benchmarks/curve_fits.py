"""Curve fits beside SciPy's, all at their defaults: python curve_fits.py [POINTS ...]

A first fit includes tracing a residual that gnopt has not seen. Later ones are the least of several.
"""

import sys

import numpy as np
import scipy.optimize
from workloads import timed

import gnopt

# The tools take turns for about this long, so that a busy machine slows all alike.
SECONDS = 0.3


def peak(t, height, centre, width):
    return height * np.exp(-(((t - centre) / width) ** 2))


def decay(t, a, rate, offset):
    return a * np.exp(-rate * t) + offset


def logistic(t, low, high, rate, middle):
    return low + (high - low) / (1 + np.exp(-rate * (t - middle)))


def oscillation(t, a, rate, frequency, phase, offset):
    return a * np.exp(-rate * t) * np.cos(frequency * t + phase) + offset


def lorentzians(t, a, centre_a, width_a, b, centre_b, width_b, offset):
    return a / (1 + ((t - centre_a) / width_a) ** 2) + b / (1 + ((t - centre_b) / width_b) ** 2) + offset


def three_peaks(t, offset, *p):
    return offset + peak(t, *p[:3]) + peak(t, *p[3:6]) + peak(t, *p[6:])


TRUTHS = {
    decay: [3, 1.3, 0.5],
    logistic: [0.5, 4, 3, 2],
    oscillation: [2, 0.4, 3, 0.5, 0.3],
    lorentzians: [3, 1.2, 0.3, 2, 2.8, 0.4, 0.5],
    three_peaks: [0.3, 3, 0.8, 0.3, 2, 2, 0.4, 4, 3.2, 0.3],
}


def race(model, points):
    rng = np.random.default_rng(0)
    truth = np.array(TRUTHS[model])
    t = np.linspace(0, 4, points)
    observed = model(t, *truth) + rng.normal(0, 0.05, points)
    start = truth * rng.uniform(0.9, 1.1, len(truth))

    def residual(p):
        return model(t, *p) - observed

    tools = {
        "gnopt": lambda: gnopt.least_squares(residual, start).x,
        "SciPy": lambda: scipy.optimize.least_squares(residual, start).x,
        "gnopt's curve_fit": lambda: gnopt.curve_fit(model, t, observed, start)[0],
        "SciPy's curve_fit": lambda: scipy.optimize.curve_fit(model, t, observed, start)[0],
    }
    times = {name: [] for name in tools}
    while sum(map(sum, times.values())) < SECONDS:
        results = []
        for name, tool in tools.items():
            x, seconds = timed(tool)
            results.append(x)
            times[name].append(seconds)
        np.testing.assert_allclose(results[1:], [results[0]] * 3, rtol=1e-4)

    own, peer, own_curve_fit, peer_curve_fit = map(min, times.values())
    first = times["SciPy"][0] / times["gnopt"][0]
    print(
        f"| {model.__name__} | {len(truth)} | {points:,} | {1000 * own:,.2f} | {1000 * peer:,.2f} |",
        f"{peer / own:.2f} | {first:.2f} | {peer_curve_fit / own_curve_fit:.2f} |",
        flush=True,
    )


# Both libraries load their own code on another model, short and long.
for count in (30, 100_000):
    times = np.linspace(1, 2, count)
    for library in (gnopt, scipy.optimize):
        library.curve_fit(lambda t, a, b: a * t**b, times, times**2 + np.sin(50 * times) / 10, method="trf")

print("| Model | Parameters | Points | gnopt, ms | SciPy, ms | Ratio | In a first fit | For `curve_fit` |")
print("|---|---|---|---|---|---|---|---|")
for points in map(int, sys.argv[1:] or [50, 1000, 30_000, 1_000_000]):
    for model in TRUTHS:
        race(model, points)
