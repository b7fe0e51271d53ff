"""Single entries and small blocks, from what K keeps for them and from forward passes."""

import pickle
import tracemalloc

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.curvature.kept.plan import Form
from gnopt.curvature.layer_grid import LayerGrid, LayerOfArrays
from gnopt.curvature.structure import Structure
from tests.nn.networks import IMAGE_NETWORKS, NETWORKS
from tests.oracles import assert_close, assert_small_blocks_match, dense_gauss_newton, mlp


@pytest.fixture
def with_links(monkeypatch):
    """Tiny layers would keep their sensitivities, and all the samples would be one panel."""
    monkeypatch.setattr("gnopt.curvature.jacobian._FACTOR_SHARE", 0)
    monkeypatch.setattr("gnopt.curvature.kept.plan._LINK_BYTES", -(1 << 30))
    monkeypatch.setattr("gnopt.curvature.kept.plan._PUSH_SHARE", 1e9)
    monkeypatch.setattr("gnopt.curvature.snapshot._MOST_SAMPLES", 5)


def forms_of(K):
    (plan,) = K.jacobian._kept._plans.values()
    return [plan.forms.get(number) for number in range(len(plan.structure.layers))]


def by_products(K):
    return K @ np.eye(K.shape[0])


@pytest.mark.parametrize("memory_budget", [None, 6000, 0])
@pytest.mark.parametrize("name", NETWORKS)
def test_dense_networks(name, memory_budget, with_links, rng):
    X = rng.standard_normal((19, 5))
    K = gnopt.gauss_newton(NETWORKS[name], X, "cross_entropy", memory_budget=memory_budget)
    assert_small_blocks_match(K, dense_gauss_newton(NETWORKS[name], X, "cross_entropy"), rng)


@pytest.mark.parametrize("memory_budget", [None, 0])
@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_image_networks(name, memory_budget, with_links, rng):
    X = rng.standard_normal((9, 2, 6, 6))
    weights = rng.random(9)
    K = gnopt.gauss_newton(IMAGE_NETWORKS[name], X, sample_weights=weights, memory_budget=memory_budget)
    assert_small_blocks_match(K, by_products(K), rng)


def test_only_steps_that_keep_results_apart_make_a_link(with_links, rng):
    X = rng.standard_normal((9, 2, 6, 6))
    linked = {}
    for name, net in IMAGE_NETWORKS.items():
        K = gnopt.gauss_newton(net, X)
        K[0, 1]
        linked[name] = [form is Form.LINK for form in forms_of(K)]
    assert linked == {
        "pooled": [False, True, True, True],
        "averaged": [True, True, True],
        "overlapping": [False, True],
        "residual": [False, False, True, False, True, True],
    }


class Swap(nn.Layer):
    def apply(self, x, parameters):
        return x[:, np.array([1, 0, 2, 3])]


class Leak(nn.Layer):
    def apply(self, x, parameters):
        return x + 1e-12 * x[:, ::-1]


@pytest.mark.parametrize("between", [Swap(), Leak()])
def test_a_step_that_is_nearly_entrywise_is_exact(between, with_links, rng):
    net = nn.Sequential(nn.Dense(3, 4), between, nn.Dense(4, 2))
    K = gnopt.gauss_newton(net, rng.standard_normal((1, 3)))
    assert_small_blocks_match(K, by_products(K), rng, 1e-14)
    assert forms_of(K) == [Form.SENSITIVITIES, Form.LINK]


class Sign(nn.Layer):
    def apply(self, x, parameters):
        return np.sign(x)


@pytest.mark.parametrize("last", [nn.Tanh(), Sign()])
def test_nothing_passes_a_piecewise_constant_step(last, with_links, rng):
    net = nn.Sequential(nn.Dense(3, 4), Sign(), nn.Dense(4, 2), last)
    K = gnopt.gauss_newton(net, rng.standard_normal((7, 3)))
    assert K[0, 0] == 0
    assert_close(K[:, :], by_products(K))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_entries_take_no_pass_and_stay_within_the_budget(dtype, rng, monkeypatch):
    """The sensitivities would take ten times the budget, and the activations alone twice."""
    net = mlp(20, 300, 100, 10, dtype=dtype)
    X = rng.standard_normal((1000, 20))
    budget = 1000 * 380 * np.dtype(dtype).itemsize
    K = gnopt.gauss_newton(net, X, "cross_entropy", memory_budget=budget)
    pairs = rng.integers(K.shape[0], size=(2, 4))
    pairs[0, :2] = [3, 6001]
    expected = gnopt.gauss_newton(net, X, "cross_entropy", memory_budget=0).block(*pairs)
    warming = gnopt.gauss_newton(net, X, "cross_entropy")  # This loads the kernels.
    warming @ np.ones(K.shape[0], dtype)
    warming[0, 0]

    tracemalloc.start()
    K @ np.ones(K.shape[0], dtype)
    K[0, 0]
    K @ np.ones(K.shape[0], dtype)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < budget

    copy = pickle.loads(pickle.dumps(K))
    assert_close(copy.block(*pairs), expected, 1e-4)
    monkeypatch.setattr("gnopt.curvature.panel.Panel.linearized", None)
    assert_close(K.block(*pairs), expected, 1e-4)


@pytest.mark.parametrize("memory_budget", [None, 50_000, 0])
def test_an_entry_allocates_nothing_of_the_length_of_the_parameters(memory_budget, rng):
    net = mlp(1000, 1000, 3)
    X = rng.standard_normal((2, 1000))
    gnopt.gauss_newton(net, X, memory_budget=memory_budget)[1, 2]  # This loads the kernels.
    K = gnopt.gauss_newton(net, X, memory_budget=memory_budget)
    tracemalloc.start()
    K[5, -1]
    K[np.int64(7), 3:5]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < K.shape[0] // 2


def test_long_rows_and_columns(rng):
    net = mlp(30, 12, 3)
    X = rng.standard_normal((20, 30))
    K = gnopt.gauss_newton(net, X, "cross_entropy")
    dense = dense_gauss_newton(net, X, "cross_entropy")
    assert_close(K[7], dense[7])
    assert_close(K.block(slice(None), [9, 400, 9]), dense[:, [9, 400, 9]])


def test_parameters_are_located_in_any_grids(rng):
    scattered = 40 + rng.permutation(20)[:12].reshape(3, 4)
    layers = [
        LayerGrid(scattered, features=3),
        LayerOfArrays(2, 5, 3, 30, is_transposed=True),
        LayerOfArrays(3, 4, 15, 0, uses=2),
    ]
    structure = Structure(64, (1,), (1,), 1, 1, layers)
    assert np.array_equal(layers[1].grid[1], [4, 6, 8, 10, 12, 31])
    places = structure.locate(np.arange(64)).T
    assert [structure.groups[group][unit, column] for group, unit, column in places] == list(range(64))
