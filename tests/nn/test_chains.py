"""A perceptron's products skip its graph, so they are held against J, which does not."""

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.sources import network_on_host
from tests.oracles import assert_close, mlp


class Function(nn.Layer):
    def __init__(self, function):
        self.function = function

    def apply(self, x, parameters):
        return self.function(x)


ENTRYWISE = {
    "GELU": nn.GELU(),
    "SiLU": Function(lambda x: x / (1 + np.exp(-x))),
    "halved": Function(lambda x: x / 2),
    "doubled": Function(lambda x: x + x),
    "a sum of masks": Function(lambda x: 2.0 * (x * (x > 0) + x * (x > -0.3))),
    "small integers": Function(lambda x: x * np.int8([100]) * np.int8([100]) / 1e4),
    "float32 gains": Function(lambda x: np.tanh(x * np.float32([0.1]) * np.float32([0.7]))),
    "a gain for each unit": Function(lambda x: np.tanh(x) * np.arange(x.shape[1], dtype=x.dtype)),
}


@pytest.fixture
def chains(monkeypatch):
    """The number of layers in each chain that is multiplied."""
    lengths = []
    chain_product = network_on_host.chain_product

    def counted(layers, *arguments):
        lengths.append(len(layers))
        return chain_product(layers, *arguments)

    monkeypatch.setattr(network_on_host, "chain_product", counted)
    return lengths


def by_the_graph(K, V):
    A = K.jacobian.apply(np.eye(K.shape[0]))
    return A.T @ (A @ V)


@pytest.mark.parametrize("loss", ["squared", "cross_entropy"])
@pytest.mark.parametrize("name", ENTRYWISE)
def test_any_entrywise_function_stays_in_the_chain(name, loss, chains, rng):
    net = nn.Sequential(nn.Dense(5, 2), ENTRYWISE[name], nn.Dense(2, 9), ENTRYWISE[name])
    K = gnopt.gauss_newton(net, rng.standard_normal((40, 5)), loss)
    V = rng.standard_normal((K.shape[0], 3))
    assert_close(K @ V, by_the_graph(K, V))
    assert set(chains) == {2}


@pytest.mark.parametrize("function", [lambda x: x + x[:, ::-1], lambda x: x * x.sum(axis=1, keepdims=True)])
def test_a_function_that_mixes_units_is_no_slope(function, chains, rng):
    net = nn.Sequential(nn.Dense(5, 4), Function(function), nn.Dense(4, 3))
    X = rng.standard_normal((40, 5))
    K = gnopt.gauss_newton(net, X)
    v = rng.standard_normal(K.shape[0])
    assert_close(K @ v, by_the_graph(K, v))
    assert not chains


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("order", "CF")
def test_products_that_are_large_enough_for_the_kernels(columns, order, rng):
    net = mlp(200, 128, 3, 20, last=nn.Sigmoid)
    X = rng.standard_normal((700, 200)) * (rng.random((700, 200)) < 0.2)
    K = gnopt.gauss_newton(net, X)
    V = np.asarray(rng.standard_normal((K.shape[0], columns)), order=order)
    rows = rng.choice(K.shape[0], 60)
    assert_close((K @ V)[rows], K.jacobian.columns(rows).T @ K.jacobian.apply(V))


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize("name", gnopt.losses.standard.LOSSES)
def test_a_named_loss_has_the_gradient_of_its_value(name, size, rng):
    loss = gnopt.losses.standard.LOSSES[name]
    outputs = size * rng.standard_normal((30, 4))
    labels = rng.integers(0, 4, 30)
    kinds = [rng.dirichlet(np.ones(4), 30), np.eye(4)[labels]]
    if name == "cross_entropy":
        kinds.append(labels)
    for targets in kinds:
        assert_close(loss.gradient(outputs, targets), gnopt.autodiff.grad(loss.total)(outputs, targets))


def test_a_subclass_of_a_named_loss_has_the_gradient_of_its_own_value():
    class Cubic(gnopt.losses.standard.Squared):
        def value(self, outputs, targets):
            return (outputs - targets) ** 3

    assert Cubic().gradient(np.array([[3.0]]), np.array([[1.0]])) == 12
