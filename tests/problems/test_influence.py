"""Influence on each test sample and on a sample's own loss, against dense algebra and real retraining."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import gnopt
from gnopt import nn
from gnopt.memory import Limit
from gnopt.problems.uncertainty.influence.job import InfluenceJob
from tests.oracles import (
    LOSSES,
    assert_close,
    complex_step,
    dense_gauss_newton,
    dense_jacobian,
    mean_loss,
    mlp,
    targets_for,
)

NET = mlp(4, 6, 3, activation=nn.Tanh)
X, NEW = np.split(np.random.default_rng(0).standard_normal((34, 4)), [30])
DECAY = 0.02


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


@pytest.mark.parametrize("route", ["direct", "rows", "iterations"])
def test_self_influence_with_weights_on_every_route(route, rng, monkeypatch):
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
    monkeypatch.setattr("gnopt.problems.uncertainty.influence.self_influence._SAMPLES_AT_ONCE", 7)
    if route == "iterations":
        monkeypatch.setattr("gnopt.solvers.auto._exact_candidates", lambda *_: [])
    net = mlp(4, 40 if route == "rows" else 6, 3, activation=nn.Tanh)
    y = targets_for("cross_entropy", 30, 3, rng)
    weights = rng.integers(0, 3, 30)
    K = dense_gauss_newton(net, X.repeat(weights, axis=0), "cross_entropy") * weights.sum() / 30
    g = gradients(net, X, y, "cross_entropy")
    found = gnopt.self_influence(net, X, y, "cross_entropy", damping=0.01, sample_weights=weights)
    expected = (g @ np.linalg.inv(K + 0.01 * np.eye(len(K))) * g).sum(axis=1) / 30
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("columns_at_once", [3, 100])
def test_each_and_top_against_dense_formulas(loss, columns_at_once, rng, monkeypatch):
    monkeypatch.setattr(
        "gnopt.problems.uncertainty.influence.influence.ENTRIES_AT_ONCE", 51 * columns_at_once
    )
    y = targets_for(loss, 30, 3, rng)
    y_new = targets_for(loss, 4, 3, rng)
    inverse = np.linalg.inv(dense_gauss_newton(NET, X, loss) + 0.01 * np.eye(51))
    expected = -gradients(NET, X, y, loss) @ inverse @ gradients(NET, NEW, y_new, loss).T / 30

    influence = partial(gnopt.influence, NET, X, y, NEW, loss=loss, damping=0.01)
    assert_close(influence(y_new, each=True), expected, 1e-8)
    for targets, options, table in [
        (y_new, {"each": True}, expected),
        (y_new, {}, expected.mean(axis=1)),
        (None, {}, influence()),
    ]:
        top = influence(targets, top=5, **options)
        np.testing.assert_array_equal(top.indices, np.argsort(-abs(table), axis=0)[:5])
        assert_close(top.values, np.take_along_axis(table, top.indices, axis=0), 1e-8)
        assert top.error == 0
    assert influence(y_new, each=True, top=1000).values.shape == (30, 4)


def test_a_table_that_cannot_fit_is_refused_before_any_solve(monkeypatch):
    many = np.tile(X, (12, 1))
    influence = partial(gnopt.influence, NET, many, many[:, :3], many, many[:, :3], damping=1, each=True)
    monkeypatch.setattr("gnopt.checks.memory_limit", lambda xp: Limit(10**6, "the memory"))
    with (
        mock.patch.object(InfluenceJob, "solved", side_effect=AssertionError),
        pytest.raises(gnopt.BudgetError, match=r"top=k.*360 × 360 influences needs 1.04 MB"),
    ):
        influence()
    assert influence(top=2).indices.shape == (2, 360)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 0}, "top"),
        ({"approximation": "quick"}, "approximation"),
        ({"approximation": "sampled", "damping": 0}, "damping above 0"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.influence(NET, X, X[:, :3], NEW, **{"damping": 1} | options)


def fitted(net, inputs, labels, weights):
    """The tanh network at its minimum, by SciPy with a gradient of its own."""

    def value_and_gradient(p):
        W, b, V, c = net.layout.split(p).values()
        hidden = np.tanh(inputs @ W.T + b)
        logs = log_softmax(hidden @ V.T + c, axis=1)
        targets = np.eye(3)[labels]
        outer = (np.exp(logs) - targets) * weights[:, None] / len(inputs)
        inner = outer @ V * (1 - hidden**2)
        gradient = np.r_[(inner.T @ inputs).ravel(), inner.sum(0), (outer.T @ hidden).ravel(), outer.sum(0)]
        return DECAY * p @ p / 2 - weights @ (logs * targets).sum(1) / len(inputs), gradient + DECAY * p

    return net.with_parameters(minimize(value_and_gradient, net.parameters, jac=True, tol=1e-8).x)


@pytest.fixture(scope="module")
def classifier():
    """A small network at its minimum, with training and test data. Three of its labels are wrong."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((320, 5))
    labels = (inputs @ rng.standard_normal((5, 3)) + 0.3 * rng.standard_normal((320, 3))).argmax(axis=1)
    labels[:3] = (labels[:3] + 1) % 3
    train = (inputs[:300], labels[:300])
    net = fitted(mlp(5, 2, 3, activation=nn.Tanh), *train, np.ones(300))
    return net, train, (inputs[300:], labels[300:])


@pytest.fixture
def with_a_true_sample(monkeypatch):
    """So small a model would otherwise be factorised exactly."""
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.sample_size.exact_method", lambda *_: None)
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.sample_size.FEWEST_ROWS", 450)


def losses(net, inputs, labels):
    return -log_softmax(net(inputs), axis=1)[np.arange(len(labels)), labels]


def test_both_modes_predict_what_leaving_a_sample_out_does(classifier, with_a_true_sample):
    net, train, test = classifier
    left_out = np.arange(12)
    on_test = []
    on_itself = []
    for i in left_out:
        retrained = fitted(net, *train, np.arange(300) != i)
        on_test.append(losses(retrained, *test) - losses(net, *test))
        on_itself.append((losses(retrained, *train) - losses(net, *train))[i])

    for approximation, tolerance in [("full", 0.45), ("sampled", 0.6)]:
        options = {"loss": "cross_entropy", "damping": DECAY, "approximation": approximation}
        predicted = -np.asarray(gnopt.influence(net, *train, *test, each=True, **options))[left_out]
        own = np.asarray(gnopt.self_influence(net, *train, **options))[left_out]
        # K is not the Hessian of a network with a hidden layer, so even the exact mode is only close.
        assert np.linalg.norm(predicted - on_test) < tolerance * np.linalg.norm(on_test)
        assert set(np.argsort(own)[-3:]) == set(np.argsort(on_itself)[-3:])
        np.testing.assert_allclose(own, on_itself, rtol=0.3)


@pytest.mark.parametrize(("approximation", "tolerance"), [("full", 0.05), ("sampled", 0.25)])
def test_both_modes_predict_the_refits_of_a_regression(approximation, tolerance, rng, with_a_true_sample):
    inputs = rng.standard_normal((310, 3))
    targets = inputs @ [1, -2, 3] + rng.standard_normal(310)
    features = np.c_[inputs, np.ones(310)]

    def fit_without(samples):
        kept = np.delete(np.arange(300), samples)
        gram = features[kept].T @ features[kept] + 300 * DECAY * np.eye(4)
        return np.linalg.solve(gram, features[kept].T @ targets[kept])

    def losses_at(parameters):
        return (features[300:] @ parameters - targets[300:]) ** 2 / 2

    changes = np.array([losses_at(fit_without(i)) - losses_at(fit_without([])) for i in range(300)])
    net = mlp(3, 1).with_parameters(fit_without([]))
    data = (inputs[:300], targets[:300], inputs[300:], targets[300:])
    found = gnopt.influence(net, *data, damping=DECAY, each=True, approximation=approximation)
    assert np.linalg.norm(np.asarray(found) + changes) < tolerance * np.linalg.norm(changes)


@pytest.mark.parametrize("approximation", ["sampled", "kronecker", "diagonal"])
def test_an_approximation_knows_its_error(approximation, classifier, with_a_true_sample):
    net, train, test = classifier
    options = {"loss": "cross_entropy", "damping": DECAY}

    exact = gnopt.influence(net, *train, *test, each=True, **options)
    found = gnopt.influence(net, *train, *test, each=True, approximation=approximation, **options)
    errors = np.linalg.norm(found.values - exact, axis=0) / np.linalg.norm(exact, axis=0)
    assert 0.5 < found.error / np.sqrt(np.mean(errors**2)) < 2

    exact = gnopt.self_influence(net, *train, **options)
    found = gnopt.self_influence(net, *train, approximation=approximation, **options)
    assert 0.5 < found.error / np.median(abs(found.values / exact - 1)) < 2


def test_a_convolutional_module_against_autograd():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(1, 2, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(8, 3)]
    module = torch.nn.Sequential(*layers).double()
    images = torch.randn(12, 1, 4, 4, dtype=torch.float64)
    labels = torch.randint(3, (12,))

    def gradient(i):
        loss = torch.nn.functional.cross_entropy(module(images[[i]]), labels[[i]])
        return torch.cat([part.ravel() for part in torch.autograd.grad(loss, module.parameters())])

    g = torch.stack([gradient(i) for i in range(12)])
    K = torch.as_tensor(gnopt.gauss_newton(module, images[:9], "cross_entropy")[:, :])
    table = g[:9] @ torch.linalg.solve(K + 0.01 * torch.eye(len(K), dtype=K.dtype), g.T) / 9

    train = torch.utils.data.TensorDataset(images[:9], labels[:9])
    test = torch.utils.data.TensorDataset(images[9:], labels[9:])
    options = {"loss": "cross_entropy", "damping": 0.01}
    torch.testing.assert_close(gnopt.influence(module, train, test, each=True, **options), -table[:, 9:])
    torch.testing.assert_close(gnopt.self_influence(module, train, **options), table.diagonal())
    top = gnopt.influence(module, train, test, each=True, top=1, approximation="sampled", **options)
    assert top.indices[0].tolist() == table[:, 9:].abs().argmax(0).tolist()


def test_a_sequence_s_column_is_its_influence_when_alone():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)).double()
    tokens = torch.randint(5, (8, 4))
    labels = torch.randint(5, (8, 4))
    labels[0, 1:] = -100
    labels[2] = -100
    influence = partial(gnopt.influence, module, tokens, labels, loss="cross_entropy", damping=0.1)
    table = influence(tokens[:3], labels[:3], each=True)
    for j in range(2):
        torch.testing.assert_close(table[:, j], influence(tokens[[j]], labels[[j]]))
    assert not table[:, 2].any()


def test_few_rows_and_a_small_damping_need_no_solve(rng, monkeypatch):
    """A training sample's gradient lies in the rows' span, so its Woodbury form cancels a long way."""
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.base.SMALL", 0)
    monkeypatch.setattr("gnopt.problems.uncertainty.inverse.exact.ExactInverse.forms", None)
    net = mlp(4, 200, 1, activation=nn.ReLU)
    y = rng.standard_normal((30, 1))
    left, values, _ = np.linalg.svd(dense_jacobian(net, X)[:, 0] / 30**0.5, full_matrices=False)
    leverages = left**2 @ (values**2 / (values**2 + 1e-6))
    found = gnopt.self_influence(net, X, y, damping=1e-6)
    np.testing.assert_allclose(found, leverages * (net(X) - y)[:, 0] ** 2, rtol=1e-6)
