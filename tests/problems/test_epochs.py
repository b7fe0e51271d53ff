"""``train(..., epochs=N)`` for gnopt's networks and for sources."""

import dataclasses
import math
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gnopt
from gnopt import nn
from gnopt.parallel import Communicator
from gnopt.problems.checkpoint import read_stored
from gnopt.problems.training import batch_gradient
from gnopt.problems.training.mini_batches import MiniBatches
from tests import launch
from tests.extensions.decay import Decay
from tests.extensions.log_cosh import LogCosh
from tests.oracles import assert_close, mlp
from tests.problems import killed_run

X = np.random.default_rng(0).standard_normal((90, 3))
Y = np.sin(X[:, :2])
NET = mlp(3, 8, 2)
IMAGES = np.random.default_rng(1).standard_normal((40, 1, 6, 6))
LABELS = np.arange(40) % 3
CNN = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(8, 3))


def squared(net, X=X, y=Y, weights=1.0):
    return np.mean(weights * ((net(X) - y) ** 2).sum(axis=1)) / 2


def without_times(run):
    return [entry._replace(seconds=0) for entry in run.history]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any), st.integers(1, 50))
def test_batches_cover_each_epoch_in_balanced_shares(counts, batch_size):
    total = sum(counts)
    alone = MiniBatches(total, batch_size, 3, Communicator())
    steps = range(alone.steps_per_epoch, 2 * alone.steps_per_epoch)
    whole = [alone.at(step)[0] for step in steps]
    assert sorted(np.concatenate(whole)) == list(range(total))
    assert max(map(len, whole)) <= min(batch_size, min(map(len, whole)) + 1)
    for rank, count in enumerate(counts):
        first = sum(counts[:rank])
        comm = SimpleNamespace(total=lambda _: total, offset=lambda _, first=first: first)
        shared = MiniBatches(count, batch_size, 3, comm)
        for step, batch in zip(steps, whole, strict=True):
            own, size = shared.at(step)
            assert size == len(batch)
            assert list(own + first) == [index for index in batch if first <= index < first + count]
            assert abs(len(own) - count / alone.steps_per_epoch) < 2


def test_the_history_the_callback_and_the_best_network():
    seen = []
    near_start = 0.9 * NET(X) + 0.1 * Y
    options = {"epochs": 3.5, "batch_size": 16, "max_iterations": 1, "validation": (X, near_start)}
    run = gnopt.train(NET, X, Y, callback=lambda *both: seen.append(both), **options)
    assert [entry.iteration for entry in run.history] == [0, 1, 2, 3, 4]
    assert [entry for _, entry in seen] == run.history
    assert np.array_equal(seen[0][0].parameters, NET.parameters)
    held_out = [squared(net, y=near_start) for net, _ in seen]
    assert_close([entry.validation for entry in run.history], held_out)
    assert squared(run.best_network, y=near_start) == min(held_out) < held_out[-1]
    assert run.loss == run.history[-1].value == pytest.approx(squared(run.network))
    assert (run.status, run.success) == ("max_iterations", False)

    stopped = gnopt.train(NET, X, Y, callback=lambda _, entry: entry.iteration == 2, **options)
    assert np.array_equal(stopped.network.parameters, seen[2][0].parameters)
    assert stopped.loss == pytest.approx(squared(stopped.network))
    assert gnopt.train(NET, X, Y, seed=1, **options).loss != run.loss


def test_epochs_approach_weighted_ridge_regression_and_the_finish_reaches_it():
    weights = np.where(X[:, 0] > 0, 3.0, 0.1)
    design = np.column_stack([X, np.ones(len(X))])
    weighted = design.T * weights / len(X)
    exact = np.linalg.solve(weighted @ design + 0.3 * np.eye(4), weighted @ Y[:, 0])
    arguments = (nn.Sequential(nn.Dense(3, 1)), X, Y[:, :1])
    options = {"epochs": 60, "batch_size": 30, "weight_decay": 0.3, "sample_weights": weights}
    run = gnopt.train(*arguments, **options)
    theta = run.network.parameters
    assert run.loss == pytest.approx(squared(run.network, X, Y[:, :1], weights) + 0.15 * theta @ theta)
    assert abs(theta - exact).max() < 0.03
    finished = gnopt.train(*arguments, finish=30, **options)
    assert finished.success
    assert [entry.iteration for entry in finished.history] == list(range(len(finished.history)))
    assert_close(finished.network.parameters, exact, 1e-6)


def test_part_of_an_epoch_makes_no_pass_until_the_loss_is_read():
    sizes = []

    class Counted(gnopt.losses.Squared):
        def value(self, outputs, targets):
            if len(outputs) > 10:
                sizes.append(len(outputs))
            return super().value(outputs, targets)

    many = np.tile(X, (50, 1))
    y = np.zeros((len(many), 2))
    run = gnopt.train(NET, many, y, Counted(), epochs=0.5, batch_size=10)
    assert len(run.history) == 2
    assert not sizes
    copy = pickle.loads(pickle.dumps(run))
    assert run.loss == copy.loss == pytest.approx(squared(run.network, many, y))
    assert dataclasses.replace(run, message="").loss == run.loss
    assert sum(sizes) == len(many)


def test_labels_that_are_left_out_do_not_count():
    labels = np.where(np.arange(40) < 25, -100, LABELS)
    run = gnopt.train(CNN, IMAGES, labels, "cross_entropy", epochs=5, batch_size=40)
    kept = gnopt.train(CNN, IMAGES[25:], LABELS[25:], "cross_entropy", epochs=5, batch_size=40)
    assert_close(run.network.parameters, kept.network.parameters, 1e-5)
    assert run.loss == pytest.approx(kept.loss, rel=1e-5)


def test_first_batches_of_little_weight_do_not_hold_the_run_back():
    inputs = np.random.default_rng(2).standard_normal((800, 3))
    y = np.sin(inputs[:, :2])
    batches = MiniBatches(len(inputs), 8, 0, Communicator())
    weights = np.ones(len(inputs))
    for step in range(4):
        weights[batches.at(step)[0]] = 0.2
    options = {"epochs": 1, "batch_size": 8}
    even = gnopt.train(NET, inputs, y, **options)
    assert gnopt.train(NET, inputs, y, sample_weights=weights, **options).loss < 2 * even.loss


def test_a_batch_in_which_nothing_counts_moves_nothing():
    weights = np.ones(len(X))
    weights[MiniBatches(len(X), 45, 0, Communicator()).at(1)[0]] = 0
    options = {"epochs": 1, "batch_size": 45, "sample_weights": weights}
    after_one_step = gnopt.train(NET, X, Y, interrupt=lambda: True, **options).network
    assert not np.array_equal(after_one_step.parameters, NET.parameters)
    assert np.array_equal(gnopt.train(NET, X, Y, **options).network.parameters, after_one_step.parameters)


def test_threads_and_parts_give_the_whole_batch_gradient(monkeypatch):
    objective = gnopt.gauss_newton(CNN, IMAGES, "cross_entropy", y=LABELS).objective
    gradient = batch_gradient.BatchGradient(objective, CNN.parameters, 40)
    gradient.threads = 3
    monkeypatch.setattr(gradient, "_part_size", 4)
    *pieces, loss = gradient(np.arange(40), 1 / 40)
    assert_close(np.concatenate(pieces, axis=None), objective.gradient())
    assert loss == pytest.approx(objective.value())


def test_a_users_source_and_loss():
    t = np.linspace(0, 3, 60)[:, None]
    run = gnopt.train(Decay([1.0, 1.0]), t, 2 * np.exp(-0.7 * t), LogCosh(), epochs=60, batch_size=15)
    assert_close(run.network.parameters, [2, 0.7], 0.02)


def test_frozen_layers_and_the_preparation_are_kept(tmp_path):
    net = NET.with_preparation(nn.Preparation(divide_by=2.0)).only(2)
    run = gnopt.train(net, X, Y, epochs=2, checkpoint=tmp_path / "run")
    assert np.array_equal(run.network.whole().parameters[:32], NET.parameters[:32])
    assert run.loss == pytest.approx(squared(run.network))
    assert_close(nn.load(tmp_path / "run").predict(2 * X), run.network(X))


def test_a_streamed_memmap_gives_the_same_run(tmp_path):
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", Y)
    mapped = [np.load(tmp_path / name, mmap_mode="r") for name in ("X.npy", "y.npy")]
    run = gnopt.train(NET, *mapped, epochs=2, memory_budget=100)
    assert_close(run.network.parameters, gnopt.train(NET, X, Y, epochs=2).network.parameters, 1e-6)


def test_a_run_that_ends_worse_than_its_start_says_so():
    optimum = gnopt.train(nn.Sequential(nn.Dense(3, 2)), X, Y)
    run = gnopt.train(optimum.network, X, Y, epochs=1, batch_size=8)
    assert run.loss > optimum.loss
    assert run.status == "stalled"
    assert "objective rose" in run.message


def test_a_run_that_cannot_go_on_returns_its_last_sound_model():
    class Fragile(Decay):
        def with_parameters(self, parameters):
            return Fragile(parameters)

        def linearize(self, X):
            linearized = super().linearize(X)
            if len(X) == 10 and self.parameters[0] != 1:
                linearized.outputs = linearized.outputs * np.nan
            return linearized

    t = np.linspace(0, 3, 60)[:, None]
    run = gnopt.train(Fragile([1.0, 1.0]), t, 2 * np.exp(-t), epochs=100, batch_size=10)
    assert run.status == "stalled"
    assert run.history[1].rejected
    assert run.loss == pytest.approx(np.mean(np.exp(-2 * t)) / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"epochs": epochs}, "epochs must be") for epochs in (0, -1, math.inf, "2", True)),
        ({"finish": 2}, "give epochs"),
        ({"rate": 0.5}, "needs epochs"),
        ({"epochs": 1, "tol": 1e-3}, "tol is for Levenberg"),
        ({"epochs": 1, "method": "cg"}, "method is for Levenberg"),
        ({"epochs": 1, "finish": 1, "method": "gc", "callback": pytest.fail}, "unknown method"),
        ({"epochs": 1, "interrupt": True}, "must be a function"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.train(NET, X, Y, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_run_that_stops_at_every_chance_ends_the_same(dtype, tmp_path):
    net = NET.with_parameters(NET.parameters.astype(dtype))
    options = {"epochs": 2.5, "batch_size": 20, "finish": 2, "weight_decay": 0.01, "validation": (X, Y / 9)}
    whole = gnopt.train(net, X, Y, **options)
    stops = {"checkpoint": tmp_path / "run", "interrupt": lambda: True, "callback": lambda *_: True}
    for _ in range(17):  # The start, 13 mini-batch steps, 2 full ones, and a call with nothing left to do.
        run = gnopt.train(net, X, Y, **options, **stops)
    assert np.array_equal(run.network.parameters, whole.network.parameters)
    assert np.array_equal(run.best_network.parameters, whole.best_network.parameters)
    assert without_times(run) == without_times(whole)
    assert run.loss == whole.loss


@pytest.mark.slow
def test_a_killed_run_ends_the_same(tmp_path):
    path = tmp_path / "run"
    process = launch.start(killed_run.__file__, path)
    while process.poll() is None and not (path.exists() and read_stored(path).run["epochs"]["step"] > 55):
        time.sleep(0.02)
    process.kill()
    _, errors = process.communicate()
    assert process.returncode == -9, errors
    resumed = killed_run.run(checkpoint=path)
    whole = killed_run.run()
    assert np.array_equal(resumed.network.parameters, whole.network.parameters)
    assert without_times(resumed) == without_times(whole)
    assert list(tmp_path.iterdir()) == [path]


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    in_epochs = tmp_path / "epochs"
    of_full_steps = tmp_path / "full"
    gnopt.train(NET, X, Y, epochs=1, checkpoint=in_epochs)
    gnopt.train(NET, X, Y, max_iterations=1, checkpoint=of_full_steps)
    for path, y, options, cause in [
        (in_epochs, Y, {"epochs": 2}, "epochs"),
        (in_epochs, Y, {}, "epochs"),
        (of_full_steps, Y, {"epochs": 1}, "epochs"),
        (in_epochs, -Y, {"epochs": 1}, "data"),
        (in_epochs, Y, {"epochs": 1, "rate": 2}, "settings"),
    ]:
        before = path.read_bytes()
        with pytest.raises(gnopt.InputError, match=f"from a run with other .*{cause}"):
            gnopt.train(NET, X, y, checkpoint=path, **options)
        assert path.read_bytes() == before
    assert len(gnopt.train(NET, X, Y, epochs=1, finish=2, checkpoint=in_epochs).history) == 4


def test_the_gpu_agrees(xp, tmp_path):
    options = {"epochs": 2, "batch_size": 8, "weight_decay": 1e-3, "sample_weights": 1.0 + LABELS}
    on_host = gnopt.train(CNN, IMAGES, LABELS, "cross_entropy", **options)
    for interrupt in (lambda: True, None):
        options |= {"checkpoint": tmp_path / "run", "interrupt": interrupt}
        run = gnopt.train(CNN, xp.asarray(IMAGES), LABELS, "cross_entropy", **options)
    assert_close(run.network.parameters.get(), on_host.network.parameters, 1e-4)


def test_a_step_on_the_gpu_moves_no_arrays(standin, monkeypatch):
    """The host reads only the few numbers that steer a step, and the indices go up once in each epoch."""
    uploads = []
    upload = standin.asarray

    def noting(value, *arguments, **options):
        if isinstance(value, np.ndarray):
            uploads.append(value.size)
        return upload(value, *arguments, **options)

    monkeypatch.setattr(standin, "asarray", noting)
    net = nn.Sequential(*CNN.layers, nn.GELU(), nn.Dense(3, 3))

    def traffic(batch_size):
        uploads.clear()
        standin.standin.downloads.clear()
        standin.standin.waits = 0
        gnopt.train(net, upload(IMAGES), LABELS, "cross_entropy", epochs=1, batch_size=batch_size)
        arrays = [size for size in standin.standin.downloads if size > 20]
        return np.array([len(uploads), len(arrays), standin.standin.waits])

    more_uploads, more_downloads, more_waits = traffic(2) - traffic(4)
    assert (more_uploads, more_downloads) == (0, 0)
    assert more_waits <= 2 * 10
