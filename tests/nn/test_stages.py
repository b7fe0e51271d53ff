"""A network's stages, against finite differences of its plain outputs and against the autodiff."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gnopt import nn
from gnopt.autodiff import grad
from gnopt.sources.network_stages import Stages
from tests.oracles import assert_close


class Gain(nn.Layer):
    def initial_parameters(self, rng):
        return {"gain": rng.uniform(1, 2, 4)}

    def apply(self, x, parameters):
        return np.sin(x * parameters["gain"]) * np.array([1.0, 2, 3, 4])


def assert_differentiates(net, X, tolerance=1e-10):
    stages = Stages(net, is_on_device=False)
    outputs, pull_back = stages.linearize(X, net.named_parameters())
    assert outputs.dtype == net.dtype
    assert_close(outputs, net(X), tolerance)
    assert_close(stages.outputs(X, net.named_parameters()), net(X), tolerance)

    rng = np.random.default_rng(1)
    cotangent = rng.standard_normal(outputs.shape).astype(net.dtype)
    gradient = net.layout.join(pull_back(cotangent))
    wide = net.parameters.astype(float)

    def pairing(p):
        return np.sum(net.with_parameters(p)(X) * cotangent)

    assert_close(gradient, grad(pairing)(wide), tolerance)
    h = 1e-7 * rng.standard_normal(len(wide))
    assert gradient @ h == pytest.approx((pairing(wide + h) - pairing(wide - h)) / 2, rel=1e-2, abs=1e-11)


@pytest.mark.slow
@given(
    channels=st.integers(1, 9),
    filters=st.integers(1, 35),
    size=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    image=st.tuples(st.integers(6, 11), st.integers(6, 11)),
    bias=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_pooled_convolutions(channels, filters, size, stride, padding, image, bias, dtype):
    net = nn.Sequential(
        nn.Conv2d(2, channels, 1),
        *[nn.Conv2d(channels, filters, size, stride, padding, bias), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(filters, 3, 2, padding=1), nn.MaxPool2d(2), nn.Tanh(), nn.Flatten()],
    )
    X = np.random.default_rng(0).standard_normal((3, 2, *image)).astype(dtype)
    tolerance = 1e-10 if dtype is np.float64 else 1e-4
    assert_differentiates(net.with_parameters(net.parameters.astype(dtype)), X, tolerance)


def test_a_pooled_convolution_breaks_ties_as_pytorch_does(rng):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional
    net = nn.Sequential(
        nn.Conv2d(2, 5, 1), nn.Conv2d(5, 19, (3, 2), (1, 2), (2, 1)), nn.ReLU(), nn.MaxPool2d(2)
    )
    net = net.with_parameters(np.round(8 * net.parameters).astype(np.float32) / 8)  # All sums are exact.
    X = (rng.random((3, 2, 9, 12)) > 0.9).astype(np.float32)
    outputs, pull_back = Stages(net, is_on_device=False).linearize(X, net.named_parameters())
    cotangent = rng.integers(-3, 4, outputs.shape).astype(np.float32)

    tensors = [torch.tensor(value, requires_grad=True) for value in net.named_parameters().values()]
    hidden = F.conv2d(torch.tensor(X), *tensors[:2])
    expected = F.max_pool2d(F.conv2d(hidden, *tensors[2:], (1, 2), (2, 1)).relu(), 2)
    expected.backward(torch.tensor(cotangent))
    assert_close(outputs, expected.detach().numpy(), 1e-6)
    gradient = np.concatenate([tensor.grad.numpy() for tensor in tensors], axis=None)
    assert_close(net.layout.join(pull_back(cotangent)), gradient, 1e-6)


def networks():
    tied = nn.Dense(4, 4)
    inner = nn.Sequential(nn.Dense(4, 4, bias=False), nn.ReLU())
    table = nn.Sequential(Gain(), tied, nn.Tanh(), inner, nn.Residual(nn.Dense(4, 4), nn.GELU()), tied)
    yield table, (4,)
    yield table.only("3"), (4,)
    yield table.only("1.bias", "4"), (4,)
    yield nn.Sequential(table.only("3"), nn.Sigmoid(), nn.Dense(4, 2)), (4,)
    yield nn.Sequential(nn.Dense(4, 3), nn.ReLU(), nn.Flatten(), nn.Dense(6, 2)), (2, 4)
    for pooling in (nn.MaxPool2d(3), nn.MaxPool2d(2, 1), nn.MaxPool2d(2, padding=1), nn.AvgPool2d(2)):
        yield nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), pooling), (1, 8, 8)
    yield nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU(), nn.MaxPool2d(2)), (1, 8, 8)


@pytest.mark.parametrize(("net", "shape"), list(networks()))
def test_other_layers(net, shape, rng):
    assert_differentiates(net, rng.standard_normal((5, *shape)))
