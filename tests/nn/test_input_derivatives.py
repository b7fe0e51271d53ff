"""Derivatives by the inputs from kept graphs, against nested forward mode and closed forms."""

import numpy as np
import pytest

import gnopt
from gnopt import autodiff, nn

X = np.random.default_rng(0).uniform(0.1, 1, size=(7, 3))


class Wave(nn.Layer):
    def __init__(self, frequency):
        self.frequency = frequency

    def apply(self, x, parameters):
        return np.sin(self.frequency * x)


class Formula(nn.Layer):
    def __init__(self, formula):
        self.formula = formula

    def apply(self, x, parameters):
        return self.formula(x)


LAYERS = {
    "tanh": nn.Tanh(),
    "gelu": nn.GELU(),
    "relu": nn.ReLU(),
    "residual": nn.Residual(nn.Dense(4, 4), nn.Sigmoid()),
    "wave": Wave(3.0),
    "softmax": Formula(lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)),
    "features": Formula(lambda x: np.concatenate([np.sin(x[:, :2]), x[:, [3, 0]] ** 3], axis=1)),
    "running sums": Formula(lambda x: np.cumsum(x, axis=1) ** 4),
}


def nested(net, x, features):
    if not features:
        return net(x)
    direction = np.zeros(X.shape)
    direction[:, features[0]] = 1
    return autodiff.jvp(lambda point: nested(net, point, features[1:]), x, direction)[1]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("features", [(1,), (2, 2), (2, 0, -1), (0, 1, 1, 0)])
def test_derivatives_are_those_of_nested_forward_mode(name, features):
    for seed in range(2):  # The second network uses the graph that the first left.
        net = nn.Sequential(nn.Dense(3, 4), LAYERS[name], nn.Dense(4, 2), seed=seed)
        np.testing.assert_allclose(net.derivative(X, *features), nested(net, X, features), atol=1e-12)


def test_a_derivative_can_be_differentiated_by_the_inputs():
    net = nn.Sequential(nn.Dense(3, 4), nn.Tanh(), nn.Dense(4, 1))
    gradient = autodiff.grad(lambda x: net.derivative(x, 0, 0).sum())(X)
    np.testing.assert_allclose(gradient[:, 1:2], nested(net, X, (0, 0, 1)), atol=1e-14)


def test_changed_points_and_results_are_not_recalled():
    net = nn.Sequential(nn.Dense(3, 1), nn.Tanh())
    weight, bias = net.named_parameters().values()
    x = X.copy()
    for _ in range(2):
        expected = np.tanh(x @ weight.T + bias)
        for _ in range(2):
            slopes = net.derivative(x, 2)
            outputs = net(x)
            np.testing.assert_allclose(slopes, weight[0, 2] * (1 - expected**2))
            np.testing.assert_allclose(outputs, expected)
            slopes[:] = outputs[:] = 0
        x += 1


def test_a_layer_whose_setting_changes():
    wave = Wave(2.0)
    net = nn.Sequential(wave)
    for wave.frequency in [2.0, 3.0, np.array([1.0, 2, 3]), np.array([4.0, 5, 6])]:
        expected = -(wave.frequency**2) * np.sin(wave.frequency * X)
        np.testing.assert_allclose(net.derivative(X, 0, 0), expected * [1, 0, 0])


def test_an_infinite_slope_spoils_no_other_feature():
    net = nn.Sequential(Formula(np.sqrt))
    np.testing.assert_array_equal(net.derivative([[4.0, 0.0]], 0), [[0.25, 0]])


def test_a_fit_solves_a_boundary_value_problem():
    net = nn.Sequential(nn.Dense(1, 20), nn.Tanh(), nn.Dense(20, 20), nn.Tanh(), nn.Dense(20, 1))
    x = np.linspace(0, 1, 400)[:, None]

    def residual(p):
        u = net.with_parameters(p)
        return [u.derivative(x, 0, 0) + np.pi**2 * np.sin(np.pi * x), u(x[[0, -1]])]

    fit = gnopt.least_squares(residual, net.parameters, max_iterations=40)
    between = (x[1:] + x[:-1]) / 2
    np.testing.assert_allclose(net.with_parameters(fit.x)(between), np.sin(np.pi * between), atol=2e-5)
