"""Mini-batch training from an experiment file."""

import json
import shutil

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.cli import commands
from gnopt.cli.interruption import INTERRUPTED
from gnopt.cli.main import main
from tests.cli.classifier import LABELS, NET, X

VALIDATION = ["validation.inputs=images.gz", "validation.targets=labels"]

MODULE = """\
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))

class Samples(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
        self.noise = noise

    def __len__(self):
        return len(self.X)

    def __getitem__(self, k):
        return self.X[k] + self.noise * torch.randn(6), int(self.X[k, 0] > 0)

def augmented():
    return torch.utils.data.DataLoader(Samples(0.1), batch_size=16, shuffle=True)

def plain():
    return torch.utils.data.DataLoader(Samples(0), batch_size=16)
"""

MODULE_EXPERIMENT = """\
output = "out"
model = {module = "model.py:build", loss = "cross_entropy"}
data.inputs = "model.py:augmented"
validation.inputs = "model.py:plain"
train.epochs = 15
"""


def run(folder, *settings, command="train", flags=()):
    return main([command, str(folder / "run.toml"), *flags, *(f"--set={setting}" for setting in settings)])


def results(folder):
    return json.loads((folder / "out" / "run.json").read_text())["results"]


def trained_parameters(folder):
    return nn.load(folder / "out" / "model.safetensors").parameters


def test_the_keys_are_those_of_train(folder, capsys):
    options = {"epochs": 2.5, "batch_size": 8, "rate": 0.5, "finish": 2, "max_iterations": 1}
    assert run(folder, *VALIDATION, *(f"train.{key}={value}" for key, value in options.items())) == 0
    expected = gnopt.train(NET, X, LABELS[:40], "cross_entropy", **options)
    assert np.allclose(trained_parameters(folder), expected.network.parameters)
    assert "in 2.5 epochs and 2 iterations" in capsys.readouterr().out
    assert [entry["validation"] > 0 for entry in results(folder)["training"]] == [True] * 6
    assert (folder / "out" / "training.png").exists()
    assert (folder / "out" / "best.safetensors").exists()


def test_a_warned_run_goes_on_to_the_same_model(folder, monkeypatch):
    settings = ["train.epochs=4", "train.batch_size=8"]
    assert run(folder, *settings) == 0
    whole = trained_parameters(folder)
    shutil.rmtree(folder / "out")

    answers = iter([False, True])
    monkeypatch.setattr(commands, "stop_requested", lambda: next(answers, False))
    assert run(folder, *settings) == INTERRUPTED
    assert results(folder)["status"] == "interrupted"
    assert not (folder / "out" / "model.safetensors").exists()
    assert run(folder, *settings) == 0
    assert np.array_equal(trained_parameters(folder), whole)


def test_a_dry_run_counts_the_steps(folder, capsys):
    assert run(folder, "train.epochs=3", "train.batch_size=8", flags=["--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "15 steps in 3 epochs" in printed
    assert "products" not in printed
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("train.finish=3", "epochs, which is missing"), ("train.epochs=0", "greater than 0")],
)
def test_mistakes(folder, capsys, setting, message):
    assert run(folder, setting) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("section", ["train", "factorization"])
def test_a_factorization_has_no_epochs(tmp_path, capsys, section):
    (tmp_path / "run.toml").write_text('output = "out"\nfactorization = {ratings = "r.csv", rank = 2}')
    assert run(tmp_path, f"{section}.epochs=3") == 1
    assert "has no epochs" in capsys.readouterr().err


def test_a_raw_table(tmp_path, rng):
    rows = [f"{x},{2 * x + rng.normal(0, 0.1)}\n" for x in rng.normal(size=100)]
    (tmp_path / "known.csv").write_text("x,y\n" + "".join(rows))
    (tmp_path / "run.toml").write_text(
        'output = "out"\nmodel.hidden = [4]\ndata = {inputs = "known.csv", target_columns = "y"}'
    )
    assert run(tmp_path, "train.epochs=12", "train.batch_size=10", "train.weight_decay=1e-4") == 0
    assert len(results(tmp_path)["training"]) == 13
    assert results(tmp_path)["held_out"]["r2"]["y"] > 0.9


def test_a_module_with_augmentation_and_batch_normalisation(tmp_path, capsys):
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    (tmp_path / "model.py").write_text(MODULE)
    (tmp_path / "run.toml").write_text(MODULE_EXPERIMENT)
    assert run(tmp_path, flags=["--dry-run"]) == 0
    assert "60 steps in 15 epochs" in capsys.readouterr().out
    assert run(tmp_path) == 0
    assert results(tmp_path)["accuracy"] > 0.85
    assert load_file(tmp_path / "out" / "model.safetensors")["1.num_batches_tracked"] == 60
    assert run(tmp_path, "data.inputs=model.py:plain", "solve.damping=1", command="solve") == 0
    assert "trained by gnopt train" in capsys.readouterr().out

    # The checkpoint serves as weights, with its running statistics.
    solution = np.load(tmp_path / "out" / "solution.npy")
    settings = ["data.inputs=model.py:plain", "solve.damping=1", "model.weights=out/checkpoint.safetensors"]
    assert run(tmp_path, *settings, command="solve") == 0
    assert np.allclose(np.load(tmp_path / "out" / "solution.npy"), solution, atol=1e-6)
