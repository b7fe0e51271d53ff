"""Posteriors that predict from the factors of the test rows, against dense algebra on PyTorch's Jacobian."""

import copy

import numpy as np
import pytest

import gnopt
from gnopt.matrices.rows import Rows

torch = pytest.importorskip("torch")
nn = torch.nn

MODELS = {
    "perceptron": (lambda: [nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 4, bias=False)], (12,)),
    "convolutional": (
        lambda: [
            *[nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(3, 5, 2), nn.Flatten()],
            *[nn.LayerNorm(20), nn.Linear(20, 4)],
        ],
        (2, 6, 6),
    ),
}


def make(name, samples, rng):
    layers, shape = MODELS[name]
    torch.manual_seed(0)
    module = nn.Sequential(*layers()).double()
    return module, rng.standard_normal((samples, *shape)), rng.integers(4, size=samples)


def jacobian(module, X):
    """Of shape (samples, outputs, parameters)."""
    named = {name: value.detach() for name, value in module.named_parameters()}
    pieces = torch.func.jacrev(lambda p: torch.func.functional_call(module, p, torch.tensor(X)))(named)
    return torch.cat([piece.flatten(2) for piece in pieces.values()], dim=2).numpy()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", ["kronecker", "diagonal", "full"])
@pytest.mark.parametrize("translated", [False, True])
def test_covariances_are_those_of_the_dense_form(name, form, translated, rng, monkeypatch):
    module, X, y = make(name, 30, rng)
    model = gnopt.from_torch(module, torch.tensor(X[:2])) if translated else module
    post = gnopt.laplace(model, X, y, "cross_entropy", approximation=form, prior_precision=0.3)
    J = jacobian(module, X)
    p = torch.softmax(module(torch.tensor(X)), 1).detach().numpy()
    hessians = p[:, :, None] * (np.eye(4) - p[:, None])
    precision = np.tensordot(J, hessians @ J, [(0, 1), (0, 1)]) + 0.3 * np.eye(J.shape[2])
    if form == "diagonal":
        precision = np.diag(precision.diagonal())
    if form == "kronecker":
        precision = gnopt.approximate(post.matrix, damping=0.3, method=form) @ np.eye(len(precision))
    expected = J[:5] @ np.linalg.inv(precision) @ J[:5].mT

    monkeypatch.delattr(Rows, "to_dense")
    np.testing.assert_allclose(post.covariance(X[:5]), expected, atol=1e-9 * expected.max())
    np.testing.assert_allclose(post.variance(X[:5]), expected.diagonal(axis1=1, axis2=2), rtol=1e-9)


@pytest.mark.parametrize(("scale", "is_narrow"), [(1.0, True), (1e6, False), (1e22, False)])
def test_float32_is_used_only_where_it_is_safe(scale, is_narrow, rng):
    """For least squares the Kronecker form is exact, here with collinear features."""
    X = scale * rng.standard_normal((50, 2)).astype(np.float32)[:, [0, 1, 1]]
    net = gnopt.nn.Sequential(gnopt.nn.Dense(3, 1, bias=False))
    net = net.with_parameters(np.ones(3, np.float32))
    prior = 1.0 if scale < 1e20 else 1e40
    post = gnopt.laplace(net, X, net(X), noise=1, prior_precision=prior, approximation="kronecker")
    new = scale * np.eye(3, dtype=np.float32)
    _, singular, basis = np.linalg.svd(X.astype(float), full_matrices=False)
    expected = (new.astype(float) @ basis.T) ** 2 @ (1 / (singular**2 + prior))
    np.testing.assert_allclose(post.variance(new)[:, 0], expected, rtol=1e-5)
    assert post._inverse.float32_is_enough() == is_narrow


def test_a_sketch_depends_on_neither_order_nor_source_and_is_close(rng):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 90), nn.Tanh(), nn.Linear(90, 10)).double()
    X = rng.standard_normal((600, 6))
    sketches = []
    for model, samples in [(module, X), (gnopt.from_torch(module, torch.tensor(X[:2])), X[::-1])]:
        A = gnopt.gauss_newton(model, samples, "cross_entropy").jacobian
        assert A.gains_from_a_sketch()
        sketches.append(A.kronecker_factors(draws=4)[0].outputs)
    exact = A.kronecker_factors()[0].outputs
    np.testing.assert_allclose(*sketches, atol=1e-12)
    assert 1e-3 < np.linalg.norm(sketches[0] - exact) / np.linalg.norm(exact) < 0.15


@pytest.mark.parametrize("form", ["kronecker", "full"])
def test_outputs_that_are_not_finite_are_refused(form, rng):
    module = nn.Sequential(nn.Linear(2, 3, bias=False)).double()
    nn.init.constant_(module[0].weight, 10)
    X = rng.standard_normal((8, 2))
    y = rng.integers(3, size=8)
    with pytest.raises(gnopt.InputError, match="test data: .* not all finite"):
        gnopt.laplace(module, X, y, "cross_entropy", approximation=form).variance(np.full((1, 2), 1e308))
    X[-1] = 1e308
    with pytest.raises(gnopt.InputError, match="not all finite"):
        gnopt.laplace(copy.deepcopy(module), X, y, "cross_entropy", approximation=form)
