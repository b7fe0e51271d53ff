"""A module is left as it was found, and K is never silently that of another function."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import gnopt
from tests.oracles import assert_close

torch = pytest.importorskip("torch")

from tests.nn import module_zoo as zoo  # noqa: E402

nn = torch.nn
X = np.random.default_rng(0).standard_normal((6, 4), np.float32).astype(float)
DATA = [(torch.tensor(X), torch.tensor([0, 1, 2, 0, 1, 2]))]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*layers):
    torch.manual_seed(0)
    layers = [layer if isinstance(layer, nn.Module) else Function(layer) for layer in layers]
    return nn.Sequential(nn.Linear(4, 5), *layers, nn.Tanh(), nn.Linear(5, 3)).double()


def assert_right(module, rtol=1e-10):
    dense = zoo.dense_matrix(module, DATA)
    for memory_budget in (None, 0):
        K = gnopt.gauss_newton(module, DATA, "cross_entropy", memory_budget=memory_budget).in_float64()
        assert_close(K @ dense[-1], dense @ dense[-1], rtol)
        assert_close(K[:, :], dense, rtol)


def without_gradient(x):
    with torch.no_grad():
        gate = x.sigmoid()
    return gate * x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class ByNumPy(Reversed):
    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * gradient.detach().numpy())


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)


@pytest.mark.parametrize(
    "layer",
    [
        without_gradient,
        lambda x: x + (x.round() - x).detach(),
        Reversed.apply,
        checkpointed,
        nn.Dropout(0.0),
        nn.LayerNorm(5, elementwise_affine=False),
    ],
)
def test_the_derivative_is_that_of_pytorchs_backward_pass(layer):
    assert_right(around(layer))


def test_a_compiled_module_runs_uncompiled():
    dense = zoo.dense_matrix(around(), DATA)
    K = gnopt.gauss_newton(torch.compile(around()), DATA, "cross_entropy")
    assert_close(K @ dense[0], dense @ dense[0])
    assert_close(K[:, :], dense)


def test_samples_that_come_one_by_one_are_tested_for_coupling_too():
    with pytest.raises(gnopt.InputError, match="other outputs alone than in a batch"):
        gnopt.gauss_newton(
            around(lambda x: x - x.mean(0) / 2), [(x[None], y[None]) for x, y in zip(*DATA[0], strict=False)]
        )


def test_a_module_that_makes_float32_tensors_is_verified_in_float64():
    K = gnopt.gauss_newton(around(lambda x: x @ torch.eye(5)).float(), DATA, "cross_entropy")
    assert_close(K.in_float64()[:, :], zoo.dense_matrix(around().float(), DATA))


@pytest.mark.parametrize("memory_budget", [None, 0])
def test_a_backward_pass_that_leaves_the_graph_is_refused(memory_budget):
    K = gnopt.gauss_newton(around(lambda x: x + ByNumPy.apply(x)), X, memory_budget=memory_budget)
    with pytest.raises(gnopt.InputError, match="leaves the graph"):
        K @ np.ones(K.shape[0])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.Dropout(1e-9), "evaluation mode"),
        (nn.BatchNorm1d(5), "evaluation mode"),
        (nn.BatchNorm1d(5, track_running_stats=False).eval(), "other outputs alone than in a batch"),
        (lambda x: x - 1e-5 * x.mean(0), "other outputs alone than in a batch"),
        (lambda x: x + np.random.default_rng().random(), "each time"),
    ],
)
def test_a_module_that_is_no_function_of_each_sample_is_refused_and_unharmed(layer, cause):
    module = around(layer)
    before = copy.deepcopy(module.state_dict())
    random_state = torch.get_rng_state()
    with pytest.raises(gnopt.InputError, match=cause):
        gnopt.gauss_newton(module, X)
    assert all(map(torch.equal, before.values(), module.state_dict().values()))
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_closure_over_the_original_is_refused():
    inner = nn.Linear(5, 5).double()
    module = around(lambda x: inner(x))
    module[1].inner = inner
    with pytest.raises(gnopt.InputError, match="closure"):
        gnopt.gauss_newton(module, X)


CHANGES = {
    "a step": lambda module: torch.no_grad()(module[0].bias.add_)(1e-9),
    "through data": lambda module: module[0].bias.data.add_(1e-9),
    "a new parameter": lambda module: setattr(module[0], "bias", nn.Parameter(module[0].bias + 1)),
    "a frozen entry": lambda module: module[3].weight.data[1, 2].neg_(),
    "a buffer": lambda module: module[1].running_mean.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_changed_since_k_was_made_are_refused(change):
    module = around(nn.BatchNorm1d(5)).float().eval()
    module[3].requires_grad_(False)
    nn.init.zeros_(module[0].bias)
    K = gnopt.gauss_newton(module, X)
    v = np.ones(K.shape[0], np.float32)
    K @ v
    CHANGES[change](module)
    for use in (lambda: K @ v, lambda: K[0, 1], K.diagonal, lambda: gnopt.solve(K, v, damping=1)):
        with pytest.raises(gnopt.InputError, match="has changed since K was made"):
            use()


def test_k_outlives_its_module_and_a_pickle():
    dense = zoo.dense_matrix(around(), DATA)
    with torch.inference_mode():
        K = gnopt.gauss_newton(around(), DATA, "cross_entropy")
        assert_close(K @ dense[0], dense @ dense[0])
        assert_close(K.diagonal(), dense.diagonal())
    assert_close(pickle.loads(pickle.dumps(K))[:, :], dense)


def test_a_module_that_rounds_to_float32_says_what_it_can_reach(rng):
    K = gnopt.gauss_newton(around(lambda x: x.float().softmax(1).to(x.dtype)), X)
    b = rng.standard_normal(K.shape[0])
    assert gnopt.solve(K, b, damping=0.1, rtol=1e-4).residual <= 1e-4
    with pytest.raises(gnopt.ConvergenceError, match="round to float32 inside"):
        gnopt.solve(K, b, damping=0.1, rtol=1e-13)


def test_half_precision_is_worked_on_in_float32():
    module = around().bfloat16()
    K = gnopt.gauss_newton(module, DATA, "cross_entropy")
    assert_close(K[:, :], zoo.dense_matrix(module, DATA), 1e-5)
    assert module[0].weight.dtype == torch.bfloat16


def test_a_bare_squeeze_and_tied_names():
    module = nn.Sequential(
        nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 4), nn.Linear(4, 1), Function(torch.squeeze)
    )
    module[2].weight = module[0].weight
    K = gnopt.gauss_newton(module.double(), X[:1], reduction="sum")
    pieces = torch.autograd.grad(module(torch.tensor(X[:1])), list(module.parameters()))
    gradient = torch.cat([piece.ravel() for piece in pieces]).numpy()
    assert_close(K[:, :], np.outer(gradient, gradient))
    assert_close(K.block("2.weight", "0.weight"), np.outer(gradient[:16], gradient[:16]))


def test_making_k_takes_one_copy_of_the_parameters():
    module = nn.Sequential(nn.Linear(4, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 3))
    gnopt.gauss_newton(around(), X)
    tracemalloc.start()
    K = gnopt.gauss_newton(module, X)
    K[5, 50_000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * K.shape[0]


def test_the_pass_that_checks_the_outputs_serves_the_first_product():
    sizes = []
    module = around(lambda x: sizes.append(len(x)) or x)
    K = gnopt.gauss_newton(module, X, "cross_entropy")
    product = K @ np.ones(K.shape[0])
    assert sizes.count(len(X)) == 1
    assert_close(product, zoo.dense_matrix(module, DATA).sum(axis=1))


def test_a_module_may_view_inputs_that_were_given_in_any_order():
    module = nn.Sequential(Function(lambda x: x.view(-1).view(-1, 4)), around())
    given = np.asfortranarray(X)
    K = gnopt.gauss_newton(module, given, "cross_entropy")
    given[:] = 0
    assert_close(K[:, :], zoo.dense_matrix(module, DATA))


def test_pytorchs_settings_come_back_after_nested_steps_and_refusals():
    def settings():
        return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision

    before = settings()
    seen = set()
    with torch.no_grad():
        with pytest.raises(gnopt.InputError, match="random"):
            gnopt.gauss_newton(around(nn.Dropout()), X)
        assert settings() == before
        gnopt.gauss_newton(around(lambda x: seen.add(settings()) or x), X, memory_budget=0).diagonal()
        assert not torch.is_grad_enabled()
    assert seen == {(False, "ieee")}
    assert settings() == before
