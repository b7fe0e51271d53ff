"""The Jacobian from labelled passes, against a pass for each row and against differences."""

import numpy as np
import pytest

from gnopt import nn
from gnopt.autodiff.layer_rows import has_layers, layer_rows
from gnopt.autodiff.transforms import dense_matrix, linearized

rng = np.random.default_rng(0)
N = 60
X = rng.uniform(size=(N, 2))
Y = rng.uniform(size=(N, 2))
KERNEL = rng.normal(size=(N, N))
PICKS = rng.integers(N, size=90)
NET = nn.Sequential(nn.Dense(2, 6), nn.Tanh(), nn.Dense(6, 6), nn.Sigmoid(), nn.Dense(6, 3))
COUNT = NET.parameter_count()


def by_hand(W1, b1, W2, points):
    return np.sin(points @ W1 + b1) @ W2


def hand_weights(p):
    return p[:24].reshape(2, 12), p[24:36], p[36:72].reshape(12, 3)


def system(u, p):
    dx = u.derivative(X, 0)
    dy = u.derivative(X, 1)
    momentum = u(X)[:, 0] * dx[:, 0] + dx[:, 2] - np.exp(p[-1]) * u.derivative(X, 1, 1)[:, 0]
    return [momentum, dx[:, 0] + dy[:, 1], u(Y[:7])]


def schrodinger(u, p):
    psi = u(X)[:, 0] + 1j * u(X)[:, 1]
    r = 1j * psi * abs(psi) ** 2 + np.conj(psi) * p[-1]
    return [r.real, r.imag]


def spectral(u, p):
    return [np.fft.ifft(np.arange(N) * np.fft.fft(u(X)[:, 0])).imag]


def complex_weights(u, p):
    W = (p[:12] + 1j * p[12:24]).reshape(2, 6)
    return [(np.exp(X @ W) @ (p[24:30] * 1j)).real]


def normalised_over_samples(u, p):
    W1, b1, W2 = hand_weights(p)
    hidden = np.tanh(X @ W1 + b1)
    return [(hidden - hidden.mean(axis=0)) / hidden.std(axis=0) @ W2]


def normalised_weights(u, p):
    W1, b1, W2 = hand_weights(p)
    return [by_hand(W1 / np.sqrt((W1**2).sum(axis=0)), 2 * b1, W2 * p[-1], X)]


def ensemble(u, p):
    hidden = np.tanh(X @ p[:24].reshape(3, 2, 4))
    return [(hidden @ p[24:36].reshape(3, 4, 1)).prod(axis=0)]


RESIDUALS = {
    "laplacian": lambda u, p: [u.derivative(X, 0, 0) + u.derivative(X, 1, 1), 10 * u(Y)],
    "fourth derivative": lambda u, p: [u.derivative(X, 0, 0, 1, 1)[:, 0] * p[-1]],
    "system": system,
    "periodic": lambda u, p: [u(X) - u(Y), u(X)[:20] - u(X)[:-21:-1]],
    "stencil": lambda u, p: [np.diff(u(X)[:, 0], 2)],
    "gathers": lambda u, p: [u(X)[PICKS, 1] * u(X)[PICKS[::-1], 0]],
    "quadrature": lambda u, p: [u(X)[:, 0], (u(X) ** 2).mean(axis=0)],
    "quadrature in each row": lambda u, p: [u(X)[:, 0].reshape(12, 5) @ np.arange(5.0)],
    "mean in each row": lambda u, p: [u(X) * u(Y).mean()],
    "integral operator": lambda u, p: [u(X)[:, 0] + KERNEL @ u(X)[:, 1], np.cumsum(u(X)[:, 2])],
    "kernel by broadcasting": lambda u, p: [(KERNEL * u(X)[:, 1]).sum(axis=1)],
    "branches": lambda u, p: [np.where(X[:, :1] > 0.5, u(X), 0), np.maximum(u(Y), 0.1)],
    "network of a network": lambda u, p: [u.derivative(u(X)[:, :2] * p[-1], 0)],
    "loop": lambda u, p: [u(X)[i, 0] * u(X)[i + 1, 1] for i in range(12)],
    "schrodinger": schrodinger,
    "spectral": spectral,
    "complex weights": complex_weights,
    "by hand": lambda u, p: [by_hand(*hand_weights(p), X)],
    "by hand on a stack": lambda u, p: [by_hand(*hand_weights(p), X.reshape(6, 10, 2)).sum(axis=1)],
    "by hand transposed": lambda u, p: [np.tanh(X @ p[:24].reshape(12, 2).T) @ p[24:36]],
    "by broadcasting": lambda u, p: [(np.tanh(X[:, :1] * p[:20] + p[20:40]) * p[40:60]).sum(axis=1)],
    "bias beside weights": lambda u, p: [np.tanh(X @ p[:30].reshape(10, 3)[:, :2].T + p[2:30:3])],
    "tied weights": lambda u, p: [np.tanh(X @ p[:8].reshape(2, 4)) @ p[:8].reshape(2, 4).T],
    "repeated weights": lambda u, p: [np.tanh(X @ p[PICKS[:12] % 5].reshape(2, 6))],
    "factorisation": lambda u, p: [p[:40].reshape(20, 2) @ p[40:70].reshape(2, 15)],
    "normalised weights": normalised_weights,
    "normalised over samples": normalised_over_samples,
    "ensemble": ensemble,
    "float32": lambda u, p: [NET.with_parameters(p[:COUNT].astype(np.float32)).derivative(X, 0)],
}


def flattened(terms):
    return lambda p: np.concatenate([np.ravel(term) for term in terms(NET.with_parameters(p[:COUNT]), p)])


@pytest.mark.parametrize("name", RESIDUALS)
def test_rows_are_those_of_a_pass_for_each(name):
    p = np.random.default_rng(1).normal(size=COUNT + 1)
    r, linear = linearized(flattened(RESIDUALS[name]), p)
    expected = dense_matrix(linear, p, r)
    tolerance = 1e-5 if name == "float32" else 1e-12
    np.testing.assert_allclose(layer_rows(linear), expected, rtol=0, atol=tolerance * abs(expected).max())


def test_rows_agree_with_differences():
    residual = flattened(system)
    p, direction = np.random.default_rng(2).normal(size=(2, COUNT + 1))
    difference = (residual(p + 1e-6 * direction) - residual(p - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(layer_rows(linearized(residual, p)[1]) @ direction, difference, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    order = rng.integers(N, size=N)
    mixing = rng.normal(size=(3, 3))
    steps = [
        lambda a, b: a * b,
        lambda a, b: np.sin(a) + b[::-1],
        lambda a, b: a[order] - b,
        lambda a, b: a @ mixing,
        lambda a, b: a * b[:, :1],
        lambda a, b: a - b.mean(axis=0),
        lambda a, b: a * b[7, 1],
        lambda a, b: a.T.reshape(N, 3),
        lambda a, b: np.concatenate([a[:25], b[10:45]]),
        lambda a, b: np.roll(a, 1, axis=1) + b.sum(axis=1, keepdims=True),
        lambda a, b: (a[:, :, None] * b[:, None, :] @ mixing).sum(axis=1),
        lambda a, b: np.cumsum(a, axis=1),
    ]
    program = rng.integers([len(steps), 2, 2], size=(5, 3))

    def terms(u, p):
        values = [u(X), u.derivative(Y, 0)]
        for step, first, second in program:
            values.append(steps[step](values[-1 - first], values[-1 - second]))
        return values[-2:]

    p = rng.normal(size=COUNT)
    r, linear = linearized(flattened(terms), p)
    expected = dense_matrix(linear, p, r)
    np.testing.assert_allclose(layer_rows(linear), expected, rtol=0, atol=1e-11 * abs(expected).max())


def test_an_infinite_slope_is_left_to_the_careful_passes():
    p = np.r_[NET.parameters, 0]
    with np.errstate(all="ignore"):
        _, linear = linearized(flattened(lambda u, p: [u(X) * np.sqrt(p[-1])]), p)
    assert layer_rows(linear) is None


def test_networks_have_layers_and_rotated_points_do_not():
    p = np.ones(COUNT + 1)
    for name in ["laplacian", "by hand", "normalised weights"]:
        assert has_layers(linearized(flattened(RESIDUALS[name]), p)[1])
    rotated = linearized(lambda p: (p[9:].reshape(-1, 3) @ p[:9].reshape(3, 3)).ravel(), np.ones(909))
    assert not has_layers(rotated[1])
