"""Networks and K on the device, against dense answers."""

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.contract.checks import assert_close, fetched
from tests.nn.networks import IMAGE_NETWORKS, NETWORKS
from tests.oracles import (
    LOSSES,
    assert_small_blocks_match,
    dense_gauss_newton,
    dense_jacobian,
    forward,
    mlp,
    targets_for,
)


def assert_matches(K, dense, xp, rng, tolerance=1e-10):
    order = len(dense)
    V, rows, cols = (
        rng.standard_normal((order, 3)).astype(K.dtype),
        rng.integers(order, size=70),
        rng.integers(order, size=23),
    )
    assert_close(K @ xp.asarray(V), dense @ V, tolerance)
    assert_close(K.diagonal(), dense.diagonal(), tolerance)
    assert_close(whole := K[:, :], dense, tolerance)
    assert whole.dtype == K.dtype
    assert (whole == whole.T).all()
    requests = [(rows, cols), (rows, rows), ([], cols), ([order - 1], [0]), (cols, np.arange(order))]
    for block, request in zip(K.blocks(requests), requests, strict=True):
        np.testing.assert_allclose(fetched(block), dense[np.ix_(*request)], atol=tolerance * abs(dense).max())
    assert_close(K[xp.asarray(rows), 3], dense[rows, 3], 1e3 * tolerance)
    A = K.jacobian.columns(np.arange(order))
    assert_close(A.T @ A, dense, tolerance)
    assert_close(K.jacobian.apply_transpose(K.jacobian @ V), dense @ V, tolerance)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", NETWORKS)
def test_dense_networks(name, loss, xp, rng):
    net, X = NETWORKS[name], rng.standard_normal((12, 5))
    K, y = gnopt.gauss_newton(net, xp.asarray(X), loss), targets_for(loss, 12, net(X).shape[1], rng)
    assert_matches(K, dense_gauss_newton(net, X, loss), xp, rng)
    host, v = gnopt.gauss_newton(net, X, loss), rng.standard_normal(K.shape[0])
    assert K.loss(xp.asarray(y)) == pytest.approx(host.loss(y))
    assert_close(K.gradient(xp.asarray(y)), host.gradient(y))
    assert_close(
        gnopt.hessian(net, xp.asarray(X), xp.asarray(y), loss) @ v, gnopt.hessian(net, X, y, loss) @ v
    )


@pytest.mark.parametrize(
    ("dtype", "samples", "budget"), [(np.float32, 200, None), (np.float32, 131, None), (np.float64, 131, 0)]
)
def test_many_samples_and_several_tiles(dtype, samples, budget, xp, rng, monkeypatch):
    monkeypatch.setattr("gnopt.backend.PANEL_ENTRIES", 5000)
    net, X = mlp(12, 14, 3, dtype=dtype), rng.standard_normal((samples, 12))
    K = gnopt.gauss_newton(
        net.with_parameters(xp.asarray(net.parameters)), X, "cross_entropy", memory_budget=budget
    )
    assert (len(K.jacobian.panels) > 1) == (budget == 0)
    assert_matches(
        K, dense_gauss_newton(net, X, "cross_entropy"), xp, rng, 1e-5 if dtype == np.float32 else 1e-10
    )


@pytest.mark.parametrize("memory_budget", [40_000, 0])
@pytest.mark.parametrize("name", ["pooled", "averaged"])
def test_small_blocks_without_room_for_the_factors(name, memory_budget, xp, rng, monkeypatch):
    monkeypatch.setattr("gnopt.curvature.kept.plan._LINK_BYTES", -(1 << 30))
    net = IMAGE_NETWORKS[name]
    X = rng.standard_normal((12, 2, 6, 6))
    K = gnopt.gauss_newton(net, xp.asarray(X), "cross_entropy", memory_budget=memory_budget)
    assert_small_blocks_match(K, gnopt.gauss_newton(net, X, "cross_entropy") @ np.eye(K.shape[0]), rng)
    assert (K.jacobian._kept is not None) == (memory_budget > 0)


def test_a_sample_of_the_data_is_that_of_the_host(xp, rng):
    net = NETWORKS["relu"]
    X = rng.standard_normal((600, 5))
    weights = rng.random(600)
    on_host = gnopt.gauss_newton(net, X, "cross_entropy", sample_weights=weights).sampled(0.3)
    K = gnopt.gauss_newton(net, xp.asarray(X), "cross_entropy", sample_weights=xp.asarray(weights))
    estimate = K.sampled(0.3)
    assert estimate.samples == on_host.samples < 600
    assert_close(estimate[:, :], on_host[:, :])


class Gate(nn.Layer):
    def initial_parameters(self, rng):
        return {"slope": rng.random(8)}

    def apply(self, x, parameters):
        return x * np.tanh(parameters["slope"] * x)


def image_network():
    branch = nn.Residual(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm(2, [0.1, 0.2], [1, 2]), nn.GELU())
    return nn.Sequential(
        *(
            nn.Conv2d(1, 2, 3, padding=1),
            nn.ReLU(),
            branch,
            nn.MaxPool2d(2),
            nn.AvgPool2d(2, 1),
            nn.Flatten(),
        ),
        *(nn.LayerNorm(8), Gate(), nn.Dense(8, 3)),
    )


def test_an_image_network_and_its_saved_copy(xp, rng, tmp_path):
    net, X = image_network(), rng.standard_normal((6, 1, 6, 6))
    dense, K = (
        gnopt.gauss_newton(net, X, "cross_entropy")[:, :],
        gnopt.gauss_newton(net, xp.asarray(X), "cross_entropy"),
    )
    assert_matches(K, dense, xp, rng)
    nn.save(K.network, tmp_path / "net", xp.asarray(X))
    assert_close(gnopt.gauss_newton(nn.load(tmp_path / "net"), xp.asarray(X), "cross_entropy")[:, :], dense)
    for method in ("kronecker", "units", "sampled"):
        assert gnopt.solve(K, xp.ones(len(dense)), damping=1e-2, method=method).residual <= 1e-6


def test_networks_follow_their_inputs(xp, rng):
    net, X = mlp(5, 7, 3), rng.standard_normal((4, 5))
    moved = net.with_parameters({name: xp.asarray(value) for name, value in net.named_parameters().items()})
    for model, inputs in [(net, xp.asarray(X)), (moved, X)]:
        assert_close(model(inputs), forward(net, net.parameters, X))
        assert_close(model.perturbed_gradient(inputs, 9), dense_jacobian(net, X)[..., 9])
        assert_close(model.derivative(inputs, 1), net.derivative(X, 1))
        assert model.activations(inputs)[1].nonzeros == net.activations(X)[1].nonzeros
        assert_close(
            model.activations(inputs)[0].perturbed_gradient(1, 2),
            net.activations(X)[0].perturbed_gradient(1, 2),
        )


def test_k_is_a_snapshot(xp, rng):
    net, X = mlp(5, 7, 3), rng.standard_normal((12, 5))
    moved, inputs = net.with_parameters(xp.asarray(net.parameters)), xp.asarray(X)
    K = gnopt.gauss_newton(moved, inputs, memory_budget=0)
    moved.parameters[...], inputs[...] = 0, 0
    assert_close(K[:, :], dense_gauss_newton(net, X))


def test_bad_input_is_named(xp):
    net, X = mlp(5, 3), np.ones((4, 5))
    with pytest.raises(gnopt.InputError, match="V is on the GPU, but the model is not"):
        gnopt.gauss_newton(net, X) @ xp.ones(18)
    with pytest.raises(gnopt.InputError, match=r"y\[2\] is 3"):
        gnopt.gauss_newton(net, xp.asarray(X), "cross_entropy").loss(xp.asarray([0, 1, 3, 0]))
    X[2, 1] = np.nan
    with pytest.raises(gnopt.InputError, match=r"X\[2, 1\] is nan"):
        gnopt.gauss_newton(net, xp.asarray(X))


def test_a_store(xp, rng, tmp_path):
    net, X = mlp(5, 6, 3, last=nn.ReLU), rng.standard_normal((40, 5))
    gnopt.write_jacobian(K := gnopt.gauss_newton(net, xp.asarray(X)), tmp_path)
    dense, on_host = (
        dense_gauss_newton(net, X),
        gnopt.open_jacobian(tmp_path, expect=gnopt.gauss_newton(net, X)),
    )
    np.testing.assert_allclose(on_host[:, :], dense, atol=1e-12)
    for stored in (gnopt.open_jacobian(tmp_path, expect=K), gnopt.open_jacobian(tmp_path, device="cuda")):
        assert_close(stored[:, :], dense)
        assert_close(stored @ stored.diagonal(), dense @ dense.diagonal())
        assert gnopt.solve(stored, xp.ones(57), damping=1e-2, method="sampled", rank=20).residual <= 1e-6
