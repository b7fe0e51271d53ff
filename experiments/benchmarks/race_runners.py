"""One timed run of races.py, by Adam, by Muon or by gnopt. Each is judged after its clock has stopped."""

import copy
import math
import time

import torch
from race_problems import PROBLEMS

import gnopt

WARM_UP = 0.03
"""The share of a peer's time in which its rate rises. It then falls linearly to zero."""

CURVE_POINTS = 10
CALIBRATION_BATCHES = 20


class SinglePrecision(torch.Tensor):
    """Muon iterates in bfloat16, which most CPUs only emulate. A gradient of this kind stays in float32."""

    def bfloat16(self):
        return self.clone()


class Muon(torch.optim.Muon):
    """PyTorch's Muon takes only matrices, so it is given views of the weights with a row for each unit."""

    def __init__(self, weights, rate):
        self.weights = weights
        self.matrices = [as_matrix(weight.detach()).view(len(weight), -1) for weight in weights]
        super().__init__(self.matrices, rate, adjust_lr_fn="match_rms_adamw")

    def step(self):
        for weight, matrix in zip(self.weights, self.matrices, strict=True):
            matrix.grad = as_matrix(weight.grad).as_subclass(SinglePrecision)
        super().step()


def as_matrix(weight):
    """Of channels-last filters, this is a view."""
    return weight.movedim(1, -1).flatten(1)


def optimizers_of(peer, module, rate):
    """Muon is for the hidden layers' weights, and leaves embeddings, the last layer and vectors to Adam."""
    if peer == "Adam":
        return [torch.optim.Adam(module.parameters(), rate, fused=True)]
    layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    hidden = [layer.weight for layer in layers[:-1]]
    others = [weight for weight in module.parameters() if weight not in set(hidden)]
    return [Muon(hidden, rate), torch.optim.Adam(others, rate, fused=True)]


def endless_batches(count, size):
    while True:
        yield from torch.randperm(count)[: count - count % size].split(size)


def peer_run(name, peer, seed, rate, seconds, has_curve):
    """Train for so many seconds, on a schedule that follows the clock."""
    problem = PROBLEMS[name]
    data = problem.data()
    batch_size = problem.adam_batch if peer == "Adam" else problem.muon_batch
    # A first pass prepares PyTorch's kernels for these shapes, as the calibration does for gnopt.
    problem.mean_loss(problem.module(seed)(data.X[:batch_size]), data.y[:batch_size]).backward()
    module = problem.module(seed)
    optimizers = optimizers_of(peer, module, rate)
    snapshots = snapshots_of(module, seconds) if has_curve else []

    steps = 0
    start = time.perf_counter()
    for batch in endless_batches(len(data.X), batch_size):
        progress = (time.perf_counter() - start) / seconds
        if progress >= 1:
            break
        X = data.X.index_select(0, batch)
        y = X if data.y is data.X else data.y.index_select(0, batch)
        module.zero_grad()
        problem.mean_loss(module(X), y).backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
            optimizer.step()
        steps += 1
    end = time.perf_counter()
    epochs = steps * batch_size / len(data.X)
    return {"epochs": epochs} | judged(problem, module.state_dict(), snapshots, start, end)


def own_run(name, form, seed, epochs, expected_seconds, has_curve):
    """Train with gnopt's defaults. Only a module can have a curve."""
    problem = PROBLEMS[name]
    model = getattr(problem, form)(seed)
    snapshots = snapshots_of(model, expected_seconds) if has_curve else []
    data = problem.data()
    start = time.perf_counter()
    trained = gnopt.train(
        model, data.X.numpy(), data.y.numpy(), problem.loss, epochs=epochs, seed=seed
    ).network
    end = time.perf_counter()
    weights = trained.state_dict() if form == "module" else trained.named_parameters()
    return {"epochs": epochs} | judged(problem, weights, snapshots, start, end)


def epoch_seconds(problem, form, batch_size):
    """What gnopt would need for an epoch, from four short ones on a part of the samples."""
    data = problem.data()
    X = data.X[: CALIBRATION_BATCHES * batch_size].numpy()
    y = data.y[: len(X)].numpy()
    model = getattr(problem, form)(0)
    history = gnopt.train(model, X, y, problem.loss, epochs=4, batch_size=batch_size).history
    # The first epoch may compile kernels, and the last includes a pass for the loss.
    short_epoch = (history[3].seconds - history[1].seconds) / 2
    return short_epoch * len(data.X) / len(X)


def snapshots_of(module, seconds):
    """A list that gains (clock, weights) at intervals, while the module or a copy of it is trained."""
    snapshots = []

    def take(running, _):
        now = time.perf_counter()
        last = snapshots[-1][0] if snapshots else -math.inf
        if now - last >= seconds / CURVE_POINTS:
            snapshots.append((now, copy.deepcopy(running.state_dict())))

    module.register_forward_pre_hook(take)
    return snapshots


def judged(problem, weights, snapshots, start, end):
    """The run's seconds and held-out scores, with any curve as rows of (seconds, held-out loss)."""
    result = {"seconds": end - start} | problem.scores(weights)
    if snapshots:
        # The first snapshot is the random start, whose loss would dwarf the rest of the curve.
        curve = [(clock - start, problem.scores(earlier)["loss"]) for clock, earlier in snapshots[1:]]
        result["curve"] = [*curve, (end - start, result["loss"])]
    return result
