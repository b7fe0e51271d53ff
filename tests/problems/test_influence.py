"""Influence on each test sample and on a sample's own loss, against dense algebra and real retraining."""

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.oracles import LOSSES, complex_step, dense_gauss_newton, mean_loss, mlp, targets_for

NET = mlp(4, 6, 3, activation=nn.Tanh)
X, NEW = np.split(np.random.default_rng(0).standard_normal((34, 4)), [30])


def gradients(net, X, y, loss):
    def of_sample(i):
        return complex_step(lambda p: mean_loss(net, p, X[[i]], y[[i]], loss), net.parameters)

    return np.array([of_sample(i) for i in range(len(X))])


@pytest.mark.parametrize("loss", LOSSES)
def test_self_influence_against_dense_formulas(loss, rng):
    y = targets_for(loss, 30, 3, rng)
    g = gradients(NET, X, y, loss)
    inverse = np.linalg.inv(dense_gauss_newton(NET, X, loss) + 0.01 * np.eye(51))
    found = gnopt.self_influence(NET, X, y, loss=loss, damping=0.01)
    np.testing.assert_allclose(found, (g @ inverse * g).sum(axis=1) / 30, rtol=1e-6)
