"""Functions of three parameters p that loop n times. They take complex p too, which gives an exact oracle."""

import numpy as np


def complex_step_jacobian(f, x):
    return np.stack([np.imag(f(x + 1e-30j * unit)) / 1e-30 for unit in np.eye(len(x))], axis=-1)


def recurrence(p, n):
    y = np.zeros_like(p, shape=n)
    y[0] = p[2]
    for i in range(1, len(y)):
        y[i] = p[0] * np.sin(y[i - 1]) + p[1] * y[i - 2]
    return y


def rows(p, n):
    y = np.zeros_like(p, shape=(n, 3))
    y[0] = p
    for i in range(1, n):
        y[i] = y[i - 1] + 0.1 * np.cos(y[i - 1][::-1] * p)
    return y[:, 1]


def columns(p, n):
    y = np.ones_like(p, shape=(3, n))
    for i in range(1, n):
        y[:2, i] = p[:2] * y[1:, i - 1]
        y[2][i] = np.sin(y[0, i])
    return y


def accumulated(p, n):
    y = p[0] * np.linspace(0, 1, n)
    for i in range(1, n):
        y[i] += p[1] * y[i - 1]
        y[i - 1 : i + 1] *= p[2]
    return y


def window(p, n):
    y = np.ones_like(p, shape=n)
    for i in range(3, n):
        y[i] = np.tanh(p @ y[i - 3 : i]) + 0.1 * y[[i - 1, i - 3]].sum()
    return y


def through_views(p, n):
    y = np.ones_like(p, shape=(n, 2))
    first = y[:, 0]
    for i in range(1, n):
        first[i] = p[0] * y.T[1][i - 1] + p[1]
        y[1:, 1][i - 1] = np.sin(first[i]) * y.reshape(-1)[2 * i - 2]
    return y


def out_of_order(p, n):
    y = np.sin(p[0] * np.arange(n))
    order = np.random.default_rng(0).integers(0, n, (n, 2))
    for target, source in order:
        y[target] = p[1] * y[source] + p[2]
    return y


def scattered(p, n):
    y = np.ones_like(p, shape=n)
    for i in range(2, n):
        np.add.at(y[i - 2 : i + 1], [2, 2, 1], p * np.sin(y[i - 1]))
    return y


def appended(p, n):
    states = [p]
    for _ in range(n):
        a, b, c = states[-1]
        states.append(np.stack([b, 0.5, np.sin(a * c) + p[1]]))
    return np.stack(states)


def history(p, n):
    y = np.ones_like(p, shape=n)
    for i in range(1, n):
        y[i] = p[0] * np.mean(y[:i]) + p[1]
    return y


_LOOPS = [recurrence, rows, columns, accumulated, window, through_views, out_of_order, scattered]
_LOOPS += [appended, history]
WRITING_LOOPS = {loop.__name__: loop for loop in _LOOPS}
