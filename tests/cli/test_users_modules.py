"""The commands on a PyTorch module from the user's own file."""

import json

import numpy as np
import pytest

from gnopt.cli.main import main
from tests.launch import python
from tests.oracles import assert_close

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from tests.nn.module_zoo import dense_matrix  # noqa: E402

MODEL = """\
import torch
from torch import nn

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)
        self.drop = nn.Dropout()
        self.out = nn.Linear(3, 7, bias=False)
        self.out.weight = self.embedding.weight
        self.mix = nn.Linear(3, 3)

    def forward(self, ids):
        return self.out(self.mix(self.drop(self.embedding(ids)).mean(1)).tanh())

def batches():
    random = torch.Generator().manual_seed(0)
    ids = [torch.randint(7, shape, generator=random) for shape in [(20, 4), (9, 6)]]
    return [(x, x[:, 0]) for x in ids]

def images():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))

def broken():
    return nn.Linear(3, undefined)

class Faulty(Text):
    def forward(self, ids):
        return 1 / 0

smoothed = nn.CrossEntropyLoss(label_smoothing=0.5)
"""

EXPERIMENT = """\
output = "out"
[model]
module = "model.py:Text"
loss = "cross_entropy"
[data]
inputs = "model.py:batches"
[train]
max_iterations = 3
[solve]
damping = 0.1
rtol = 1e-9
[spectrum]
eigenvalues = 2
methods = ["kronecker"]
density = false
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "run.toml").write_text(EXPERIMENT)
    return tmp_path


@pytest.fixture
def defined():
    names = {}
    exec(MODEL, names)
    return names


def run(command, folder, *settings):
    return main([*command.split(), str(folder / "run.toml"), *(f"--set={setting}" for setting in settings)])


def results(folder):
    return json.loads((folder / "out" / "run.json").read_text())["results"]


def assert_solved(folder, module, data, **options):
    """The solution is that of PyTorch's own gradient, and of the dense K."""
    module = module.double().eval()
    labels = torch.cat([y for _, y in data])

    def loss(outputs):
        return torch.nn.functional.cross_entropy(torch.cat(outputs), labels, **options)

    gradients = torch.autograd.grad(loss([module(x) for x, _ in data]), list(module.parameters()))
    gradient = torch.cat([piece.ravel() for piece in gradients]).numpy()
    expected = np.linalg.solve(dense_matrix(module, data, loss) + 0.1 * np.eye(len(gradient)), gradient)
    assert_close(np.load(folder / "out" / "solution.npy"), expected, 1e-4)


def test_every_command(folder, defined, capsys):
    for command in ("train", "solve", "jacobian", "spectrum"):
        assert run(f"{command} --dry-run", folder) == 0
    assert "order 33, from 29 samples" in capsys.readouterr().out
    assert sorted(path.name for path in folder.iterdir()) == ["model.py", "run.toml"]

    assert run("train", folder, "validation.inputs=model.py:batches") == 0
    module = defined["Text"]().eval()
    module.load_state_dict(load_file(folder / "out" / "model.safetensors"))
    data = defined["batches"]()
    right = sum((module(x).argmax(1) == y).sum().item() for x, y in data)
    assert results(folder)["accuracy"] == pytest.approx(right / 29)

    assert run("jacobian", folder) == 0
    assert run("solve", folder, "solve.from_store=true") == 0
    assert_solved(folder, module, data)
    assert (
        run(
            "solve",
            folder,
            "model.weights=out/checkpoint.safetensors",
            "model.loss_function=model.py:smoothed",
        )
        == 0
    )
    assert_solved(folder, module, data, label_smoothing=0.5)
    assert run("spectrum", folder) == 0
    assert results(folder)["eigenvalues"][0] == pytest.approx(
        np.linalg.eigvalsh(dense_matrix(module, data))[-1], 1e-4
    )

    (folder / "model.py").write_text(MODEL.replace(".tanh()", ".sigmoid()"))
    assert run("solve", folder) == 1
    assert "trained with another module" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_weights_and_token_numbers_from_files(folder, defined, form):
    module = defined["Text"]()
    if form == "safetensors":  # It holds a tied weight once.
        save_file(dict(module.named_parameters()), folder / "weights")
    else:
        torch.save(module.state_dict(), folder / "weights", _use_new_zipfile_serialization=form == "zip")
    ids, labels = defined["batches"]()[0]
    np.save(folder / "ids.npy", ids.numpy().astype(np.uint8))
    np.save(folder / "labels.npy", labels)
    assert (
        run("solve", folder, "model.weights=weights", "data.inputs=ids.npy", "data.targets=labels.npy") == 0
    )
    assert_solved(folder, module, [(ids, labels)])


def test_a_trained_module_remembers_the_scale_of_its_images(folder, defined, rng):
    images, labels = rng.integers(256, size=(12, 4, 4), dtype=np.uint8), rng.integers(3, size=12)
    np.savez(folder / "data.npz", X=images, y=labels)
    settings = ["model.module=model.py:images", "data.inputs=data.npz", "data.targets=data.npz"]
    settings += ["data.inputs_name=X", "data.targets_name=y", "model.dtype=float64"]
    assert run("train", folder, *settings, "data.divide_by=255") == 0
    assert run("solve", folder, *settings) == 0
    module = defined["images"]().double()
    module.load_state_dict(load_file(folder / "out" / "model.safetensors"))
    assert_solved(folder, module, [(torch.tensor(images[:, None] / 255), torch.tensor(labels))])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.module=model.py", 'as "model.py:build"'),
        ("model.module=absent.py:build", "absent.py: No such file"),
        ("model.module=model.py:Test", "defines no Test; did you mean Text?"),
        ("model.module=model.py:broken", "model.py, line 25: NameError"),
        ("model.module=model.py:Faulty", "model.py, line 29: ZeroDivisionError"),
        ("model.module=model.py:batches", "must return a torch.nn.Module, not list"),
        ("model.module=model.py:smoothed", "must be a function or a class"),
        ("model.module=typo.py:build", "typo.py, line 2: SyntaxError"),
        ("model.module=imports.py:Beside", "layers_beside.py, line 29: ZeroDivisionError"),
        ("model.module=quits.py:build", "quits.py, line 1: SystemExit"),
        ("model.layers=['tanh']", "both layers and a module"),
        ("data.divide_by=2", "divide_by is for data in files"),
        ("model.weights=whole.pt", "runs no code"),
        ("model.weights=other.pt", "lacks ['embedding.weight'"),
    ],
)
def test_mistakes_give_one_line(folder, capsys, setting, message):
    (folder / "typo.py").write_text("import torch\ndef build(:\n")
    (folder / "layers_beside.py").write_text(MODEL)
    (folder / "imports.py").write_text("from layers_beside import Faulty as Beside")
    (folder / "quits.py").write_text("raise SystemExit(0)\n")
    torch.save(torch.nn.Linear(2, 2), folder / "whole.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), folder / "other.pt")
    assert run("solve", folder, setting) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_two_ranks(folder, defined):
    for command in ("train", "solve"):
        python("-m", "gnopt", command, folder / "run.toml", ranks=2)
    module = defined["Text"]()
    module.load_state_dict(load_file(folder / "out" / "model.safetensors"))
    assert results(folder)["samples"] == 29
    assert_solved(folder, module, defined["batches"]())


@pytest.mark.slow
def test_two_ranks_that_both_get_all_of_a_pair(folder, defined):
    (folder / "model.py").write_text(MODEL + "def pair():\n    return batches()[0]\n")
    python("-m", "gnopt", "solve", folder / "run.toml", "--set=data.inputs=model.py:pair", ranks=2)
    torch.manual_seed(0)
    assert_solved(folder, defined["Text"](), defined["batches"]()[:1])
