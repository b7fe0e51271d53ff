"""The time to the training loss that Adam has after so many steps, from the same start and batch size."""

import copy
import itertools
from functools import partial

import torch
from torch.nn import functional

import gnopt
from scores.contest import Contest, require_at_most
from scores.models import LOSS, MAIN_MODELS, classifier
from scores.rows import row

STEPS = 200
BATCH_SIZE = 128
RATE = 1e-2
EPOCHS = [1.5**power for power in range(16)]


@row("train", MAIN_MODELS[:3])
def train(case):
    model = classifier(case, is_iterated=True)
    batches = list(zip(model.inputs.split(BATCH_SIZE), model.labels.split(BATCH_SIZE), strict=True))

    def by_adam():
        module = copy.deepcopy(model.module)
        optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)
        for inputs, labels in itertools.islice(itertools.cycle(batches), STEPS):
            optimizer.zero_grad()
            functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
        return functional.cross_entropy(module(model.inputs), model.labels).item()

    target = by_adam()

    def own(epochs):
        return gnopt.train(model.given, model.X, model.y, LOSS, epochs=epochs, batch_size=BATCH_SIZE).loss

    # The schedule follows from the epochs, so a run cannot be cut short: the shortest that suffices is timed.
    epochs = next((epochs for epochs in EPOCHS if own(epochs) <= target), EPOCHS[-1])
    return Contest(
        partial(own, epochs),
        {"Adam": by_adam},
        lambda own, peer: require_at_most(own, peer, "the loss"),
        f"{model.note}, {epochs:.3g} epochs",
    )
