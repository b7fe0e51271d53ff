"""Fits whose residual is a Python loop, beside SciPy's ``least_squares``, in CPU time (the least of 3).

python experiments/benchmarks/loop_fits.py [part of a name ...]
"""

import sys
import time
from functools import partial

import numpy as np
import scipy.integrate
import scipy.optimize

import gnopt

SHOCKS = np.random.default_rng(1).standard_normal(2000)


def lotka_volterra_rates(state, p):
    prey, predators = state
    return np.array([p[0] * prey - p[1] * prey * predators, p[3] * prey * predators - p[2] * predators])


def lotka_volterra(p, steps):
    """Runge-Kutta steps on a small array, with the states gathered in a list."""
    h = 10 / steps
    y = np.array([10.0, 5.0])
    states = []
    for _ in range(steps):
        k1 = lotka_volterra_rates(y, p)
        k2 = lotka_volterra_rates(y + h / 2 * k1, p)
        k3 = lotka_volterra_rates(y + h / 2 * k2, p)
        k4 = lotka_volterra_rates(y + h * k3, p)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        states.append(y)
    return np.array(states).ravel()


def epidemic(p, steps):
    """Runge-Kutta steps of the SIR model on scalars, written into an array."""
    contact, recovery, infected = p
    h = 60 / steps
    susceptible = 1 - infected
    result = np.zeros_like(p, shape=steps)

    def rates(s, i):
        return -contact * s * i, contact * s * i - recovery * i

    for step in range(steps):
        s1, i1 = rates(susceptible, infected)
        s2, i2 = rates(susceptible + h / 2 * s1, infected + h / 2 * i1)
        s3, i3 = rates(susceptible + h / 2 * s2, infected + h / 2 * i2)
        s4, i4 = rates(susceptible + h * s3, infected + h * i3)
        susceptible = susceptible + h / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
        infected = infected + h / 6 * (i1 + 2 * i2 + 2 * i3 + i4)
        result[step] = infected
    return result


def kalman(p):
    """The predictions of a filter with two states."""
    F = np.stack([np.stack([p[0], p[1]]), np.stack([-p[1], p[0]])])
    H = np.array([[1.0, 0.0]])
    state = np.zeros(2)
    P = np.eye(2)
    predictions = []
    for measured in np.sin(0.3 * np.arange(300)) + SHOCKS[:300]:
        state = F @ state
        P = F @ P @ F.T + p[2] ** 2 * np.eye(2)
        gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + 1)
        predictions.append(state[0])
        state = state + gain @ (measured - H @ state)
        P = P - gain @ H @ P
    return np.stack(predictions)


def garch(p, zeros=np.zeros_like):
    errors = SHOCKS - p[3]
    variances = zeros(errors)
    variances[0] = 1.0
    for t in range(1, len(errors)):
        variances[t] = p[0] + p[1] * errors[t - 1] ** 2 + p[2] * variances[t - 1]
    return variances


def threshold_series(p):
    """An autoregression whose branches flip as the parameters change."""
    y = 0.0
    series = []
    for shock in SHOCKS[:500]:
        y = (p[0] if y > 0 else p[2]) * y + p[1] * shock
        series.append(y)
    return np.array(series)


def point_by_point(p):
    return np.array([p[0] * np.exp(-p[1] * t) * np.cos(p[2] * t) + p[3] for t in np.linspace(0, 5, 500)])


def by_solve_ivp(p):
    times = np.linspace(0, 10, 100)
    rates = lambda _, state: lotka_volterra_rates(state, p)  # noqa: E731
    return scipy.integrate.solve_ivp(rates, (0, 10), [10.0, 5.0], t_eval=times, rtol=1e-8).y.ravel()


def by_odeint(p):
    times = np.linspace(0, 10, 100)
    return scipy.integrate.odeint(lambda state, _: lotka_volterra_rates(state, p), [10.0, 5.0], times).ravel()


PREDATION = [1.1, 0.4, 0.4, 0.1]
VOLATILITY = [0.1, 0.2, 0.6, 0.3]
MODELS = {
    "Lotka-Volterra, 200 steps": (partial(lotka_volterra, steps=200), PREDATION),
    "Lotka-Volterra, 5,000 steps": (partial(lotka_volterra, steps=5000), PREDATION),
    "SIR, 200 steps": (partial(epidemic, steps=200), [0.5, 0.1, 0.01]),
    "SIR, 5,000 steps": (partial(epidemic, steps=5000), [0.5, 0.1, 0.01]),
    "Kalman filter, 300 steps": (kalman, [0.9, 0.3, 0.4]),
    "GARCH, 2,000 steps": (garch, VOLATILITY),
    "Threshold series, 500 steps": (threshold_series, [0.8, 1.0, 0.4]),
    "List of 500 points": (point_by_point, [2.0, 0.5, 3.0, 0.2]),
    "GARCH into np.zeros": (partial(garch, zeros=lambda like: np.zeros(len(like))), VOLATILITY),
    "solve_ivp": (by_solve_ivp, PREDATION),
    "odeint": (by_odeint, PREDATION),
}


def problem(name):
    """Return a residual against noisy data, and a start that is 20% off."""
    model, truth = MODELS[name]
    clean = model(np.array(truth))
    data = clean + 0.05 * clean.std() * np.random.default_rng(0).standard_normal(len(clean))
    return lambda p: model(p) - data, np.array(truth) * (1 + 0.2 * (-1) ** np.arange(len(truth)))


def measured(solver, residual, start):
    """Return the least time, the calls of the residual in one fit, and the cost."""
    calls = 0

    def counted(p):
        nonlocal calls
        calls += 1
        return residual(p)

    times = []
    for _ in range(3):
        began = time.process_time()
        solver(residual, start)
        times.append(time.process_time() - began)
    cost = solver(counted, start).cost
    return min(times), calls, cost


def main():
    print("| Residual | gnopt | SciPy | Ratio | Calls | Costs |\n|---|---|---|---|---|---|")
    for name in MODELS:
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        ours, our_calls, our_cost = measured(gnopt.least_squares, *problem(name))
        theirs, their_calls, their_cost = measured(scipy.optimize.least_squares, *problem(name))
        times = f"{1000 * ours:.0f} ms | {1000 * theirs:.0f} ms | {ours / theirs:.2f}"
        print(f"| {name} | {times} | {our_calls}, {their_calls} | {our_cost:.6g}, {their_cost:.6g} |")


if __name__ == "__main__":
    main()
