"""Run by test_epochs.py: a run that writes its checkpoint after every step, until it is killed."""

import sys

import numpy as np

import gnopt
from gnopt.problems.training import pauses
from tests.oracles import mlp


def run(**options):
    X = np.random.default_rng(0).standard_normal((200, 3))
    y = np.sin(X[:, :2])
    return gnopt.train(mlp(3, 80, 2), X, y, epochs=3, batch_size=4, validation=(-X, -y), **options)


if __name__ == "__main__":
    pauses.CHECKPOINT_SECONDS = 0
    pauses.POLL_SECONDS = 0
    run(checkpoint=sys.argv[1])
