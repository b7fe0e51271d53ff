"""Classifiers with shapes drawn from the seed, as gnopt's users and as its peers would hold them."""

import copy
from functools import cached_property, lru_cache

import numpy as np
import torch
from peers import torch_module
from torch.nn import functional

import gnopt
from gnopt import nn
from scores.plain import KeptGraphs

LOSS = "cross_entropy"

MAIN_MODELS = ("MLP network", "MLP module", "CNN network", "CNN module")
ALL_MODELS = (*MAIN_MODELS, "MLP from_torch", "CNN from_torch", "transformer module")
"""Each variant is an architecture and the interface through which gnopt gets it."""

VOCABULARY = 200


class Classifier:
    """A model with its data. ``given`` and ``X`` are for gnopt, and ``module`` and ``inputs`` for PyTorch."""

    def __init__(self, given, module, X, y):
        self.given = given
        self.module = module
        self.X = X
        self.y = y
        self.inputs = torch.from_numpy(X)
        self.labels = torch.from_numpy(y)
        self.size = sum(weight.numel() for weight in module.parameters())
        self.note = f"{self.size:,} parameters, {len(X):,} samples"

    def matrix(self):
        return gnopt.gauss_newton(self.given, self.X, LOSS)

    def graphs(self):
        return KeptGraphs(self.module, self.inputs, self.labels)

    def curvlinops(self, kind, **options):
        parameters = list(self.module.parameters())
        data = [(self.inputs, self.labels)]
        return kind(
            self.module, torch.nn.CrossEntropyLoss(), parameters, data, check_deterministic=False, **options
        )

    @cached_property
    def in_float64(self):
        """For peers that must reach an accuracy beyond float32's."""
        X = self.X.astype(float) if self.X.dtype.kind == "f" else self.X
        return Classifier(None, copy.deepcopy(self.module).double(), X, self.y)


def classifier(case, is_iterated=False):
    """The case's model. A large one is smaller if it ``is_iterated``, for a job of hundreds of products."""
    return _classifier(case._replace(row=""), is_iterated)


@lru_cache(2 * len(ALL_MODELS))
def _classifier(case, is_iterated):
    architecture, interface = case.variant.split()[:2]
    torch.manual_seed(case.seed)
    model, X = ARCHITECTURES[architecture](case, is_iterated)
    if isinstance(model, nn.Sequential):
        model = model.with_parameters(model.parameters.astype(case.dtype))
        module = torch_module(model)
    else:
        module = model.to(getattr(torch, case.dtype))
    logits = module.eval()(torch.from_numpy(X)).detach()
    y = torch.multinomial(logits.softmax(1), 1)[:, 0].numpy()

    if interface == "module":
        model = copy.deepcopy(module)
    elif interface == "from_torch":
        model = gnopt.from_torch(module, torch.from_numpy(X[:2]))
    return Classifier(model, module, X, y)


def _mlp(case, is_iterated):
    large = [(3000, 6000), (300, 800), (64, 192), (32, 96), (5, 12)]
    if is_iterated:
        large = [(1500, 2500), (100, 200), (24, 48), (16, 32), (5, 12)]
    samples, features, first, second, classes = case.draw(
        "MLP", small=[(200, 500), (8, 30), (10, 24), (8, 16), (2, 5)], large=large
    )
    activation = [nn.ReLU, nn.Tanh][case.generator("activation").integers(2)]
    layers = [nn.Dense(features, first), activation(), nn.Dense(first, second), activation()]
    net = nn.Sequential(*layers, nn.Dense(second, classes), seed=case.seed)
    # Real features have a falling spectrum, on which the work of iterative methods depends.
    scales = 3 / np.sqrt(np.arange(1, features + 1, dtype=case.dtype))
    return net, case.normal("X", samples, features) * scales


def _cnn(case, is_iterated):
    large = [(150, 300), (1, 3), (20, 28), (6, 16), (12, 24), (5, 12)]
    if is_iterated:
        large = [(100, 200), (1, 3), (12, 16), (4, 8), (8, 12), (5, 12)]
    samples, channels, side, first, second, classes = case.draw(
        "CNN", small=[(30, 80), (1, 3), (8, 12), (3, 6), (4, 8), (2, 5)], large=large
    )
    window = int(case.generator("window").choice([3, 5]))
    last_side = (side // 2 + 1) // 2
    net = nn.Sequential(
        *[nn.Conv2d(channels, first, window, padding=window // 2), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(first, second, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()],
        nn.Dense(second * last_side**2, classes),
        seed=case.seed,
    )
    return net, case.normal("X", samples, channels, side, side)


def _transformer(case, is_iterated):
    samples, tokens, head_width, classes = case.draw(
        "transformer", small=[(8, 24), (6, 12), (4, 8), (2, 5)], large=[(32, 64), (24, 40), (16, 24), (5, 12)]
    )
    X = case.generator("X").integers(VOCABULARY, size=(samples, tokens))
    return Transformer(head_width, classes), X


class Transformer(torch.nn.Module):
    """One encoder block. Its attention is written out, since the fused one has no second derivative."""

    HEADS = 4

    def __init__(self, head_width, classes):
        super().__init__()
        width = self.HEADS * head_width
        self.embedding = torch.nn.Embedding(VOCABULARY, width)
        self.projections = torch.nn.Linear(width, 3 * width)
        self.norm = torch.nn.LayerNorm(width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)
        self.head = torch.nn.Linear(width, classes)

    def forward(self, tokens):
        x = self.embedding(tokens)
        queries, keys, values = self.projections(x).unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (queries @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1)
        x = self.norm(x + (attention @ values).transpose(1, 2).flatten(2))
        x = x + self.down(functional.gelu(self.up(x)))
        return self.head(x.mean(1))


ARCHITECTURES = {"MLP": _mlp, "CNN": _cnn, "transformer": _transformer}
