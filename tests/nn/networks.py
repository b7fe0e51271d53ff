"""Small networks, one for each shape that the Gram kernels treat differently."""

import numpy as np

from gnopt import nn
from tests.oracles import mlp


def tied():
    twice = nn.Dense(4, 4)
    return nn.Sequential(nn.Dense(5, 4), nn.Tanh(), twice, nn.LeakyReLU(0.2), twice, nn.Dense(4, 20))


NETWORKS = {
    "relu": mlp(5, 7, 6, 3),
    "no biases": mlp(5, 7, 3, bias=False),
    "relu on the output": mlp(5, 7, 3, last=nn.ReLU),
    "one layer": mlp(5, 3),
    "many outputs": mlp(5, 6, 3, 20, activation=nn.Tanh, last=nn.Sigmoid),
    "many outputs, relu, no biases": mlp(5, 3, 20, bias=False, last=nn.ReLU),
    "many outputs, one layer": mlp(5, 20),
    "many outputs, wide": mlp(5, 20, 18, activation=nn.Sigmoid),
    "tied": tied(),
}


def normalized(channels):
    return nn.BatchNorm(channels, np.linspace(-1, 1, channels), np.linspace(1, 2, channels))


IMAGE_NETWORKS = {
    "pooled": nn.Sequential(
        *[nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 3, 3, padding=1), nn.ReLU()],
        *[nn.MaxPool2d(2), nn.Flatten(), nn.Dense(27, 4), nn.GELU(), nn.Dense(4, 3)],
    ),
    "averaged": nn.Sequential(
        *[nn.Conv2d(2, 3, (3, 2), stride=(1, 2), padding=(1, 0)), normalized(3), nn.Tanh()],
        *[nn.AvgPool2d(3), nn.Flatten(), nn.Dense(6, 3)],
    ),
    "overlapping": nn.Sequential(nn.Conv2d(2, 2, 2), nn.AvgPool2d(3, 1), nn.Flatten(), nn.Dense(18, 3)),
    "residual": nn.Sequential(
        *[nn.Dense(6, 2), nn.Residual(nn.Dense(2, 2), nn.Tanh()), nn.Flatten()],
        *[nn.Residual(nn.Dense(24, 2), nn.Tanh(), nn.Dense(2, 24)), nn.LayerNorm(24), nn.Dense(24, 3)],
    ),
}
"""For images of shape 2 × 6 × 6, with each kind of step between two layers."""
