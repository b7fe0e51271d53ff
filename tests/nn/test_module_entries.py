"""Single entries and small blocks of modules, for each kind of layer and of step between two."""

import numpy as np
import pytest

import gnopt
from gnopt.curvature.kept.plan import Form
from tests.oracles import assert_close, assert_small_blocks_match

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.nn.module_zoo import dense_matrix  # noqa: E402


def images():
    layers = [nn.Conv2d(2, 4, 3, padding=2, dilation=2), nn.ReLU(inplace=True), nn.Conv2d(4, 6, 2, groups=2)]
    layers += [nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(24, 4), nn.Linear(4, 3), nn.Tanh()), torch.randn(7, 2, 5, 5)


def long_signals():
    """Its convolutions have fewer weights than results, so their columns are kept."""
    layers = [nn.Conv1d(2, 4, 2, stride=2, padding=1, groups=2), nn.GELU(), nn.Conv1d(4, 1, 2)]
    return nn.Sequential(*layers, nn.AvgPool1d(5, 3), nn.Flatten(), nn.Linear(3, 3)), torch.randn(7, 2, 24)


class Words(nn.Module):
    """The samples take turns, and the last weight is stored feature by feature."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4, padding_idx=1)
        self.kinds = nn.Embedding(2, 4)
        self.mixing = nn.Linear(4, 4)
        self.head = nn.Parameter(torch.randn(4, 3))

    def forward(self, tokens):
        embedded = self.words(tokens.T) + self.kinds(tokens.T % 2)
        return self.mixing(embedded).tanh().mean(0) @ self.head


def words():
    return Words(), torch.randint(9, (7, 5))


def one_word():
    return nn.Sequential(nn.Embedding(5, 4), nn.ReLU(), nn.Linear(4, 3)), torch.randint(5, (7,))


def matrices(make, **options):
    torch.manual_seed(0)
    module, X = make()
    data = [(X, torch.arange(len(X)) % 3)]
    module = module.double().eval()
    return gnopt.gauss_newton(module, data, "cross_entropy", **options), dense_matrix(module, data)


@pytest.mark.parametrize("prefers_links", [False, True])
@pytest.mark.parametrize("make", [images, long_signals, words, one_word])
def test_every_layer_is_kept(make, prefers_links, rng, monkeypatch):
    monkeypatch.setattr("gnopt.sources.pytorch.samples.preparation._MOST_SAMPLES", 3)
    if prefers_links:
        monkeypatch.setattr("gnopt.curvature.kept.plan._LINK_BYTES", -(1 << 30))
    K, dense = matrices(make)
    K[0, 0]
    forms = [form for plan in K.jacobian._kept._plans.values() for form in plan.forms.values()]
    assert Form.LINK in forms or not prefers_links

    monkeypatch.setattr("gnopt.curvature.panel.Panel.linearized", None)
    assert_small_blocks_match(K, dense, rng)
    assert_small_blocks_match(K, dense, np.random.default_rng(1))


@pytest.mark.parametrize("make", [images, words])
def test_forward_passes_from_single_parameters(make, rng):
    assert_small_blocks_match(*matrices(make, memory_budget=0), rng)


class Perceptron(nn.Module):
    """One layer has no bias, one no effect, and the last weight is stored feature by feature."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 5)
        self.second = nn.Linear(5, 4, bias=False)
        self.idle = nn.Linear(5, 4)
        self.head = nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        hidden = self.first(x).relu()
        return (self.second(hidden) + 0 * self.idle(hidden)).tanh() @ self.head


def perceptron():
    return Perceptron(), torch.randn(7, 4)


@pytest.mark.parametrize("make", [perceptron, one_word, images])
def test_large_blocks_of_dense_layers_form_no_columns(make, rng, monkeypatch):
    monkeypatch.setattr("gnopt.sources.pytorch.panel._WORTH_FACTORS", 0)
    monkeypatch.setattr("gnopt.sources.pytorch.panel._WORK_FACTOR", 0)  # One row of L at a time.
    monkeypatch.setattr("gnopt.sources.pytorch.entries.dense_blocks._RUN_SAMPLES", 3)
    K, dense = matrices(make, memory_budget=0)
    assert_close(K[:, :], dense)

    monkeypatch.setattr("gnopt.sources.pytorch.panel.ModulePanel._columns_by_rows", None)
    of_dense_layers = len(dense) if make is perceptron else 15
    rows, cols = len(dense) - 1 - rng.integers(of_dense_layers, size=(2, 40))
    assert_close(K.block(rows, cols[:20]), dense[np.ix_(rows, cols[:20])])


@pytest.mark.parametrize("make", [perceptron, words, images])
@pytest.mark.parametrize("indices", [range(21), [0, 1, 3, 5, 9, 18, 19], [0, 1, 2, 4, 8, 9, 20], [7]])
def test_rows_whether_or_not_their_samples_have_equally_many(make, indices):
    K, dense = matrices(make)
    A = K.jacobian.columns(slice(None))
    assert_close(A.T @ A, dense)
    assert_close(K.jacobian.rows(np.array(indices)).to_dense(), A[indices])
