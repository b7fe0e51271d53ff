"""The problems of races.py: a model from a seed, its data, and how it is judged on held-out samples.

The images come from Debian's package dataset-fashion-mnist, and the text from its package fortunes.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from peers import torch_layer
from torch.nn import functional
from workloads import FASHION_MNIST, SETTINGS

from gnopt import nn
from gnopt.cli.readers import read_array
from gnopt.optimize.eigenbasis.descent import default_batch_size

FORTUNES = Path("/usr/share/games/fortunes")
CHARACTERS = 128
CONTEXT = 64
HELD_OUT_PASSAGES = 500
EVALUATION_BATCH = 250


class Data(NamedTuple):
    X: torch.Tensor
    y: torch.Tensor
    held_out_X: torch.Tensor
    held_out_y: torch.Tensor


class Problem(NamedTuple):
    """``layers`` are None for the transformer. Adam gets ``seconds``, and tries ``rate`` first.

    A step of Muon costs as much as many dense samples do, so it has a batch size of its own.
    """

    layers: list[nn.Layer] | None
    task: str
    seconds: float
    rate: float
    adam_batch: int
    muon_batch: int

    @property
    def loss(self):
        return "squared" if self.task == "reconstruct" else "cross_entropy"

    @property
    def forms(self):
        """The ways in which gnopt can be given the model."""
        return ["module"] if self.layers is None else ["network", "module"]

    def data(self):
        if self.task == "continue":
            return passages()
        X, labels = images("train")
        held_out_X, held_out_labels = images("t10k")
        if isinstance(self.layers[0], nn.Dense):
            X = X.flatten(1)
            held_out_X = held_out_X.flatten(1)
        if self.task == "reconstruct":
            return Data(X, X, held_out_X, held_out_X)
        return Data(X, labels, held_out_X, held_out_labels)

    def default_batch(self, epochs):
        """The batch size that gnopt chooses for so many epochs."""
        positions = CONTEXT if self.task == "continue" else 1
        return default_batch_size(len(self.data().X), epochs, positions)

    def module(self, seed):
        """The model at PyTorch's own random start."""
        torch.manual_seed(seed)
        if self.layers is None:
            return Transformer()
        return torch.nn.Sequential(*map(torch_layer, self.layers)).to(memory_format=torch.channels_last)

    def network(self, seed):
        """The same model with the same weights, as a gnopt network."""
        weights = {name: value.numpy() for name, value in self.module(seed).state_dict().items()}
        return nn.Sequential(*self.layers).with_parameters(weights)

    def mean_loss(self, outputs, targets):
        """gnopt's loss, in PyTorch."""
        if self.loss == "squared":
            return functional.mse_loss(outputs, targets, reduction="sum") / (2 * len(outputs))
        return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())

    def scores(self, weights):
        """The held-out loss at these weights, and the accuracy of a classifier."""
        module = self.module(seed=0).eval()
        module.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
        data = self.data()
        with torch.no_grad():
            outputs = torch.cat([module(X) for X in data.held_out_X.split(EVALUATION_BATCH)])
        scores = {"loss": self.mean_loss(outputs, data.held_out_y).item()}
        if self.task == "classify":
            scores["accuracy"] = (outputs.argmax(1) == data.held_out_y).double().mean().item()
        return scores

    def error(self, scores):
        """What the race is judged by: less is better, and a run that diverged is worst."""
        if not np.isfinite(scores["loss"]):
            return np.inf
        if self.task == "classify":
            return 1 - scores["accuracy"]
        return scores["loss"]

    def shown(self, error):
        return f"{1 - error:.2%}" if self.task == "classify" else f"{error:.4g}"


@cache
def images(part):
    pixels = read_array(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz", None, "images")
    labels = read_array(FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz", None, "labels")
    return torch.tensor(np.array(pixels))[:, None] / 255, torch.tensor(np.array(labels)).long()


@cache
def passages():
    """The text in shuffled passages. Each character's target is the next one."""
    text = b"".join(path.read_bytes() for path in sorted(FORTUNES.iterdir()) if not path.suffix)
    characters = torch.tensor(np.frombuffer(text, np.uint8) % CHARACTERS).long()
    rows = characters.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    X = rows[:, :-1].contiguous()
    y = rows[:, 1:].contiguous()
    return Data(X[HELD_OUT_PASSAGES:], y[HELD_OUT_PASSAGES:], X[:HELD_OUT_PASSAGES], y[:HELD_OUT_PASSAGES])


class Block(torch.nn.Module):
    """Causal attention and a perceptron, each behind a normalisation."""

    HEADS = 4

    def __init__(self, width):
        super().__init__()
        self.attention_norm = torch.nn.LayerNorm(width)
        self.projections = torch.nn.Linear(width, 3 * width)
        self.mix = torch.nn.Linear(width, width)
        self.perceptron_norm = torch.nn.LayerNorm(width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)

    def forward(self, x):
        projected = self.projections(self.attention_norm(x))
        queries, keys, values = projected.unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.perceptron_norm(x))))


class Transformer(torch.nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.characters = torch.nn.Embedding(CHARACTERS, width)
        self.positions = torch.nn.Embedding(CONTEXT, width)
        self.blocks = torch.nn.Sequential(Block(width), Block(width), torch.nn.LayerNorm(width))
        self.head = torch.nn.Linear(width, CHARACTERS)

    def forward(self, text):
        return self.head(self.blocks(self.characters(text) + self.positions.weight))


MLP = [nn.Dense(784, 256), nn.ReLU(), nn.Dense(256, 128), nn.ReLU(), nn.Dense(128, 10)]
CNN = [
    *[nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)],
    *[nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()],
    *[nn.Dense(1600, 128), nn.ReLU(), nn.Dense(128, 10)],
]
AUTOENCODER = [
    *[nn.Dense(784, 256), nn.ReLU(), nn.Dense(256, 64), nn.ReLU(), nn.Dense(64, 16)],
    *[nn.Dense(16, 64), nn.ReLU(), nn.Dense(64, 256), nn.ReLU(), nn.Dense(256, 784), nn.Sigmoid()],
]

PROBLEMS = {
    "MLP": Problem(MLP, "classify", 30, rate=1.5e-3, adam_batch=128, muon_batch=512),
    "LeNet": Problem(SETTINGS["LeNet"].layers, "classify", 30, rate=4e-3, adam_batch=128, muon_batch=128),
    "CNN": Problem(CNN, "classify", 30, rate=3e-3, adam_batch=64, muon_batch=128),
    "autoencoder": Problem(AUTOENCODER, "reconstruct", 60, rate=2e-3, adam_batch=128, muon_batch=512),
    "transformer": Problem(None, "continue", 60, rate=8e-3, adam_batch=16, muon_batch=32),
}
"""gnopt's defaults were chosen without the CNN and the autoencoder."""
