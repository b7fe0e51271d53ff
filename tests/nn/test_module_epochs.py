"""PyTorch modules that are trained in epochs, against plain PyTorch and against gnopt's full-batch loss."""

import copy
import pickle
import random

import numpy as np
import pytest

import gnopt

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
DataLoader = torch.utils.data.DataLoader
TensorDataset = torch.utils.data.TensorDataset

SAMPLES = 33
"""In batches of 8, the last has one sample."""

X = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
LABELS = (X[:, 0] > 0).long() + (X[:, 1] > 0).long()


def noisy_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.normal() + random.random() + self.own.normal()  # noqa: NPY002
        return X[index] + 0.02 * noise, int(LABELS[index])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in random.sample(range(SAMPLES), SAMPLES):
            yield X[index].numpy(), LABELS[index]


DATA = {
    "arrays": lambda: (X.double().numpy(), LABELS.numpy()),
    "dictionary": lambda: ({"input": X, "labels": LABELS}, None),
    "augmented data set": lambda: (Augmented(), None),
    "augmented loader": lambda: (DataLoader(Augmented(), 8, shuffle=True, generator=torch.Generator()), None),
    "loader and y": lambda: (DataLoader(TensorDataset(X), 8, shuffle=True), LABELS),
    "list and y": lambda: (list(X.split(8)), LABELS),
    "stream": lambda: (Stream(), None),
    "loader of a stream": lambda: (DataLoader(Stream(), 8), None),
    "workers": lambda: (
        DataLoader(Augmented(), 8, shuffle=True, num_workers=1, persistent_workers=True),
        None,
    ),
}


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def global_draws():
    return torch.rand(1).item(), np.random.random(), random.random()  # noqa: NPY002


def seed_globally(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)


def after(calls):
    """An ``interrupt`` that asks for a stop from this call on."""
    counter = iter(range(10**6))
    return lambda: next(counter) >= calls


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("form", [slow(form) if form == "workers" else form for form in DATA])
def test_a_run_learns_and_resumes_to_the_bit_whatever_the_global_generators_hold(form, tmp_path):
    module = noisy_network()
    original = copy.deepcopy(module)
    options = {"epochs": 3, "batch_size": 8, "validation": (X[:9], LABELS[:9])}
    seed_globally(1)
    expected_draws = global_draws()
    seed_globally(1)
    whole = gnopt.train(module, *DATA[form](), "cross_entropy", **options)
    assert global_draws() == expected_draws
    assert_same_state(module, original)
    assert all(part.training for part in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())

    assert whole.network[1].num_batches_tracked >= 12
    for network, loss in [
        (whole.network, whole.history[-1].validation),
        (whole.best_network, min(entry.validation for entry in whole.history)),
    ]:
        assert F.cross_entropy(network(X[:9]), LABELS[:9]).item() == pytest.approx(loss, rel=1e-5)
    assert F.cross_entropy(whole.network(X), LABELS) < 0.9 * F.cross_entropy(original.eval()(X), LABELS)

    options["checkpoint"] = tmp_path / "run.safetensors"
    part = gnopt.train(module, *DATA[form](), "cross_entropy", interrupt=after(2), **options)
    assert part.network[1].num_batches_tracked < 12
    resumed = gnopt.train(module, *DATA[form](), "cross_entropy", **options)
    assert_same_state(resumed.network, whole.network)
    assert_same_state(resumed.best_network, whole.best_network)


def test_dropout_and_augmentation_differ_between_epochs_and_seeds():
    seen = []

    class Watched(nn.Linear):
        def forward(self, x):
            if self.training:
                seen.append((x.sum().item(), *global_draws()))
            return super().forward(x)

    for seed in (0, 1):
        gnopt.train(Watched(4, 3).eval(), DataLoader(Augmented(), 17), "cross_entropy", epochs=2, seed=seed)
    assert len(np.unique(seen)) == 2 * 2 * 2 * 4


class Quartic(gnopt.losses.Squared):
    def value(self, outputs, targets):
        return (outputs - targets) ** 4


def masked_mean(outputs, targets):
    return ((outputs - targets) ** 2 * (targets > 0)).sum() / (targets > 0).sum()


TAGS = torch.where(X[:, :2] > 1, -100, (X[:, 2:] > 0).long())
BITS = (X[:, :, None] > torch.tensor([0.0, 1.0, -1.0]))[:, :2].double()
LOSSES = [
    ("cross_entropy", TAGS),
    ("cross_entropy", BITS.softmax(-1)),
    (nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1), TAGS),
    (nn.CrossEntropyLoss(reduction="sum"), TAGS),
    (gnopt.losses.TokenCrossEntropy(shift=True), TAGS),
    ("squared", BITS),
    (nn.MSELoss(), BITS),
    ("binary_cross_entropy", BITS),
    (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2.0, 3.0])), BITS),
    (Quartic(), BITS),
    (masked_mean, BITS),
    (lambda outputs, targets: (outputs - targets).cosh(), BITS),
]


@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, SAMPLES)], ids=["plain", "weighted"])
@pytest.mark.parametrize(("loss", "y"), LOSSES)
def test_the_loss_and_its_gradient_are_those_of_full_steps(loss, y, weights, monkeypatch):
    from gnopt.models import make_objective
    from gnopt.problems.training.module_learner import ModuleLearner

    computed = []
    gradients = ModuleLearner.gradients

    def noted(learner, step):
        value, parts = gradients(learner, step)
        computed.append((float(value), torch.cat([part.ravel() for part in parts]).numpy()))
        return value, parts

    monkeypatch.setattr(ModuleLearner, "gradients", noted)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3))).double()
    run = gnopt.train(module, X, y, loss, sample_weights=weights, epochs=1, batch_size=SAMPLES)
    start = make_objective(module, X, y, loss, sample_weights=weights)
    assert computed[0][0] == pytest.approx(start.value(), rel=1e-12)
    np.testing.assert_allclose(computed[0][1], start.gradient(), rtol=1e-9, atol=1e-13)
    end = make_objective(run.network, X, y, loss, sample_weights=weights)
    assert run.loss == pytest.approx(end.value(), rel=1e-12)


@pytest.mark.parametrize("name", [slow("gpt2"), slow("t5"), slow("resnet"), "lstm"])
def test_real_architectures_learn_their_own_loss(name):
    from tests.nn import module_zoo as zoo

    module, batches = zoo.built(getattr(zoo, name))
    run = gnopt.train(module, batches, "cross_entropy", epochs=10, validation=batches)
    by_full_steps = gnopt.train(run.network, batches, "cross_entropy", max_iterations=0)
    assert run.loss == pytest.approx(by_full_steps.loss, rel=1e-5)
    assert run.loss < 0.95 * run.history[0].validation


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_takes_the_same_steps():
    module = noisy_network()
    plain = gnopt.train(module, X, LABELS, "cross_entropy", epochs=1)
    scripted = gnopt.train(torch.jit.script(module), X, LABELS, "cross_entropy", epochs=1)
    assert scripted.loss == pytest.approx(plain.loss, rel=1e-4)
    assert_same_state(module, noisy_network())


def test_a_loss_needs_no_curvature():
    run = gnopt.train(noisy_network(), X, X[:, :3], nn.L1Loss(), epochs=20, batch_size=8)
    assert run.loss == pytest.approx(F.l1_loss(run.network(X), X[:, :3]).item(), rel=1e-5)
    assert run.loss < 0.7 * run.history[0].value


class Odd(nn.Module):
    """It has sparse, tied, frozen, unused and channels-last weights, and takes any number of tokens."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 4, sparse=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused = nn.Linear(4, 4)
        self.convolution = nn.Conv2d(4, 4, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        images = self.frozen(self.words(tokens)).transpose(1, 2)[..., None]
        return self.head(self.convolution(images).mean(dim=(2, 3)))


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full((2 + index % 3,), index % 5, dtype=torch.int16), index % 5


def test_odd_parameters_and_samples_of_several_lengths():
    torch.manual_seed(0)
    module = Odd()
    run = gnopt.train(module, Sentences(), "cross_entropy", epochs=15, batch_size=10)
    trained = run.network
    assert run.loss < 0.3 * run.history[0].value
    assert trained.head.weight is trained.words.weight
    assert trained.convolution.weight.stride() == module.convolution.weight.stride()
    assert_same_state(trained.frozen, module.frozen)
    assert_same_state(trained.unused, module.unused)


def test_a_part_that_the_user_put_in_evaluation_mode_stays_so():
    module = noisy_network()
    module[1].eval()
    run = gnopt.train(module, X, LABELS, "cross_entropy", epochs=2, validation=(X, LABELS))
    assert run.network[1].num_batches_tracked == 0


def test_a_checkpoint_with_other_parts_in_evaluation_mode_is_refused(tmp_path):
    module = noisy_network()
    options = {"epochs": 1, "checkpoint": tmp_path / "run.safetensors"}
    gnopt.train(module, X, LABELS, "cross_entropy", **options)
    module[1].eval()
    with pytest.raises(gnopt.InputError, match="other parts in evaluation mode"):
        gnopt.train(module, X, LABELS, "cross_entropy", **options)


def test_batches_without_a_label_are_no_part_of_the_history():
    batches = [(X, torch.full_like(LABELS, -100))] * 5 + [(X, LABELS)]
    module = nn.Linear(4, 3)
    run = gnopt.train(module, batches, "cross_entropy", epochs=2)
    start = F.cross_entropy(module(X), LABELS).item()
    assert [entry.value for entry in run.history[:2]] == pytest.approx([start, start], rel=1e-5)
    assert run.loss < start


def test_a_module_may_write_to_its_inputs():
    batches = [(X[:8].clone(), LABELS[:8])]
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3))
    with torch.inference_mode():
        gnopt.train(module, batches, "cross_entropy", epochs=2)
    assert torch.equal(batches[0][0], X[:8])


def with_nan():
    inputs = X.clone()
    inputs[20, 1] = np.nan
    return inputs


@pytest.mark.parametrize(
    ("data", "y", "options", "message"),
    [
        (with_nan(), LABELS, {}, r"X\[20, 1\] is nan"),
        (DataLoader(TensorDataset(with_nan(), LABELS), 8), None, {}, "is nan"),
        (X, torch.where(torch.arange(SAMPLES) == 20, 3, LABELS), {}, r"y\[20\] is 3"),
        (X, None, {}, "needs the targets"),
        (list(X.split(8)), LABELS[:20], {}, "there are 33 samples"),
        (iter([(X, LABELS)]), None, {}, "one-shot"),
        ([], None, {}, "no samples"),
        (DataLoader(Augmented(), 8), None, {"batch_size": 4}, "own batches"),
        (X, LABELS, {"validation": (X[:, :2], LABELS)}, "in the validation data"),
    ],
)
def test_bad_data_are_refused(data, y, options, message):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.train(noisy_network(), data, y, "cross_entropy", epochs=1, **options)


class Pairs(torch.utils.data.Dataset):
    def __init__(self, inputs, labels):
        self.inputs = inputs
        self.labels = labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


HOLDERS = {
    "arrays": lambda inputs, labels: {"input": inputs, "labels": labels},
    "tensors": TensorDataset,
    "loader of tensors": lambda *both: DataLoader(TensorDataset(*both), 20),
    "data set": Pairs,
    "loader": lambda *both: DataLoader(Pairs(*both), 5),
}


@pytest.mark.parametrize("form", HOLDERS)
def test_a_checkpoint_of_data_with_one_other_label_is_refused(form, tmp_path):
    labels = LABELS.repeat(10)
    data = HOLDERS[form](X.repeat(10, 1), labels)
    options = {"epochs": 0.1, "checkpoint": tmp_path / "run.safetensors"}
    gnopt.train(noisy_network(), data, "cross_entropy", **options)
    labels[-2] = (labels[-2] + 1) % 3
    with pytest.raises(gnopt.InputError, match="other data"):
        gnopt.train(noisy_network(), data, "cross_entropy", **options)


@pytest.mark.parametrize("form", ["arrays", "data set", "loader"])
def test_a_deferred_loss_is_never_that_of_other_data_or_another_module(form):
    inputs = X.repeat(20, 1)
    labels = LABELS.repeat(20)
    module = nn.Linear(4, 3)
    nn.init.zeros_(module.weight)
    nn.init.zeros_(module.bias)
    data = HOLDERS[form](inputs, labels)
    early, late = (gnopt.train(module, data, "cross_entropy", epochs=0.9, rate=2) for _ in range(2))
    expected = F.cross_entropy(early.network(inputs), labels).item()
    nn.init.zeros_(early.network.weight)
    assert early.loss == pytest.approx(expected, rel=1e-5)

    inputs *= 2
    with pytest.warns(RuntimeWarning, match="samples have changed") as caught:
        assert np.isnan(late.loss)
    assert caught[0].filename == __file__
    assert torch.equal(pickle.loads(pickle.dumps(late)).network.weight, late.network.weight)
