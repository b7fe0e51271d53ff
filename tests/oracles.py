"""Dense answers that share no code with gnopt: plain NumPy, differentiated by the complex step."""

import itertools

import numpy as np
from scipy.special import expit, softmax

from gnopt import nn
from gnopt.backend import to_host

LOSSES = ["squared", "cross_entropy", "binary_cross_entropy"]


def forward(net, p, X):
    weights, start = {}, 0
    for layer in net.layers:
        if isinstance(layer, nn.Dense):
            if layer not in weights:
                middle = start + layer.out_features * layer.in_features
                stop = middle + layer.out_features * layer.bias
                weights[layer] = (
                    p[start:middle].reshape(layer.out_features, -1),
                    p[middle:stop] if layer.bias else 0,
                )
                start = stop
            X = X @ weights[layer][0].T + weights[layer][1]
        elif isinstance(layer, nn.ReLU | nn.LeakyReLU):
            X = np.where(X.real > 0, X, X * getattr(layer, "negative_slope", 0))
        else:
            X = np.tanh(X) if isinstance(layer, nn.Tanh) else 1 / (1 + np.exp(-X))
    return X


def complex_step(function, p):
    """The derivative, with the parameters on the last axis."""
    return np.stack([function(p + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(p))], axis=-1)


def dense_jacobian(net, X):
    X = np.asarray(X, net.dtype).astype(float)
    return complex_step(lambda p: forward(net, p, X).reshape(len(X), -1), net.parameters.astype(float))


def dense_gauss_newton(net, X, loss="squared", reduction="mean"):
    J = dense_jacobian(net, X)
    f = forward(net, net.parameters.astype(float), np.asarray(X, net.dtype).astype(float)).reshape(len(X), -1)
    if loss == "cross_entropy":
        p = softmax(f, axis=1)[:, :, None]
        HJ = p * (J - (p * J).sum(axis=1, keepdims=True))
    else:
        HJ = J if loss == "squared" else J * (expit(f) * expit(-f))[:, :, None]
    return np.tensordot(J, HJ, [(0, 1), (0, 1)]) / (len(X) if reduction == "mean" else 1)


def mean_loss(net, p, X, y, loss):
    f = forward(net, p, X)
    if loss == "cross_entropy":
        return np.mean(np.log(np.exp(f).sum(axis=1)) - f[np.arange(len(f)), y])
    return np.sum((f - y) ** 2 / 2 if loss == "squared" else np.log(1 + np.exp(f)) - y * f) / len(f)


def targets_for(loss, samples, outputs, rng):
    return rng.integers(outputs, size=samples) if loss == "cross_entropy" else rng.random((samples, outputs))


def assert_close(found, expected, tolerance=1e-10):
    """The same shape, and equal relative to the largest entry."""
    expected = np.asarray(expected)
    assert np.shape(found) == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def assert_matches(K, dense, rng, tolerance=1e-10):
    """Every way to read K or its Jacobian agrees with the dense matrix."""
    order = len(dense)
    V, rows, cols = (
        rng.standard_normal((order, 3)).astype(K.dtype),
        rng.integers(order, size=40),
        rng.integers(order, size=23),
    )
    scale = tolerance * abs(dense).max()
    assert_close(K @ V, dense @ V, tolerance)
    assert_close(K.diagonal(), dense.diagonal(), tolerance)
    assert_close(K[:, :], dense, tolerance)
    np.testing.assert_allclose(K.block(rows, cols), dense[np.ix_(rows, cols)], rtol=0, atol=scale)
    np.testing.assert_allclose(K.block(rows, rows), dense[np.ix_(rows, rows)], rtol=0, atol=scale)
    A = K.jacobian.columns(np.arange(order))
    assert_close(A.T @ A, dense, tolerance)
    assert_close(K.jacobian @ V, A @ V, tolerance)
    assert_close(K.jacobian.apply_transpose(A @ V), dense @ V, tolerance)
    chosen = np.unique(rng.integers(len(A), size=30))
    np.testing.assert_allclose(
        (rows := K.jacobian.rows(chosen)).inner_products(rows),
        A[chosen] @ A[chosen].T,
        rtol=0,
        atol=100 * scale,
    )


def assert_small_blocks_match(K, dense, rng, tolerance=1e-10):
    """An entry for each named parameter, and blocks of a few of them, agree with the dense matrix."""
    order = len(dense)
    chosen = [int(rng.choice(K.indices_of(name))) for name in K.layout]
    requests = [([i], [j]) for i, j in zip(chosen, rng.permutation(chosen), strict=True)]
    some = rng.integers(order, size=12)
    requests += [(some, some), (some[:3], chosen), (np.arange(min(order, 30)), some)]
    for rows, cols in requests:
        block = to_host(K.block(rows, cols))
        np.testing.assert_allclose(
            block, dense[np.ix_(rows, cols)], rtol=0, atol=tolerance * abs(dense).max()
        )


def mlp(*widths, activation=nn.ReLU, bias=True, last=None, seed=0, dtype=np.float64):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Dense(inputs, outputs, bias), activation()]
    net = nn.Sequential(*layers[:-1], *([last()] if last else []), seed=seed)
    return net.with_parameters(2 * net.parameters.astype(dtype))


def toy(*weights, layers=None):
    """f = w·x unless other layers are given, and the inputs 1, 2, 3."""
    net = nn.Sequential(*(layers or [nn.Dense(1, 1, bias=False)]))
    return net.with_parameters(weights or [1.0]), np.array([[1.0], [2.0], [3.0]])
