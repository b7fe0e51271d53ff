"""The examples in the docs run, and the links in them lead somewhere."""

import gzip
import importlib.util
import re
import tomllib

import numpy as np
import pytest
import safetensors.numpy

from gnopt.cli.experiment import Experiment, FactorizationExperiment
from gnopt.cli.experiment_file import read_experiment
from gnopt.cli.main import main
from tests.cli.classifier import idx
from tests.launch import ROOT, lacking, python
from tests.oracles import mlp
from tests.pages import PAGES, blocks, commands

STAND_IN = "import sys, tests.standin; sys.modules.update(tests.standin.MODULES)\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    if "from_pretrained" in code:
        save_tiny_classifier(tmp_path / re.search(r'name = "(.+)"', code)[1])
    (tmp_path / "example.py").write_text(STAND_IN * ('"cuda"' in code) + code)
    python("example.py", cwd=tmp_path, ranks=2 if "mpi4py" in code else None, HF_HUB_OFFLINE="1")


def save_tiny_classifier(folder):
    """``from_pretrained`` takes a folder of the model's name before it asks the hub."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "dull", "."]
    config = transformers.DistilBertConfig(vocab_size=len(words), dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    transformers.DistilBertTokenizer({word: k for k, word in enumerate(words)}).save_pretrained(folder)


@pytest.mark.parametrize("words", commands("gnopt", "mpiexec"), ids=" ".join)
def test_commands(words, tmp_path):
    """Those on Fashion-MNIST are cut down to a few samples."""
    arguments = [*words[words.index("gnopt") + 1 :], f"--set=output={tmp_path}"]
    if "fashion" in arguments[1]:
        experiment = read_experiment(ROOT / arguments[1], [])
        if not experiment.data.inputs.exists():
            lacking("Debian's dataset-fashion-mnist")
        arguments += ["--set=data.samples=10", "--set=train.max_iterations=1"]
        arguments += ["--set=validation.samples=10"] * bool(experiment.validation)
    python("-m", "gnopt", *arguments, ranks=words[2] if words[0] == "mpiexec" else None)


def test_no_other_command_goes_untested():
    """The Slurm tests run those of sbatch, and .ci/run sets up and runs the project as make and pip do."""
    assert {words[0] for words in commands()} == {"gnopt", "mpiexec", "sbatch", "make", "pip"}


def test_the_experiment_files(tmp_path, rng):
    arrays, module, table = blocks(ROOT / "docs" / "command-line.md", "toml")
    (ratings,) = blocks(ROOT / "docs" / "factorization.md", "toml")
    images, labels = rng.integers(256, size=(20, 28, 28), dtype=np.uint8), np.arange(20, dtype=np.uint8) % 10
    np.savez(tmp_path / "train.npz", X=images, y=labels)
    for name, array in {"images": images, "labels": labels}.items():
        (tmp_path / f"test-{name}.gz").write_bytes(gzip.compress(idx(array)))
    safetensors.numpy.save_file(mlp(784, 20, 10).named_parameters(), tmp_path / "classifier.safetensors")
    (tmp_path / "trees.csv").write_text("id,height,girth,kind\n1,9,2,oak\n2,7,1,ash\n3,8,3,elm\n")
    (tmp_path / "model.py").write_text(blocks(ROOT / "docs" / "command-line.md", "python")[0])
    has_torch = importlib.util.find_spec("torch") is not None
    section = FactorizationExperiment.model_validate(tomllib.loads(ratings)).factorization
    (tmp_path / section.ratings).write_text("".join(f"{k % 10},{k // 10},{k % 7}\n" for k in range(100)))
    for text, settings in [
        (arrays, ["--set=data.samples=20", "--set=train.max_iterations=2"]),
        (table, []),
        *[(module, ["--set=train.max_iterations=1"])] * has_torch,
        (ratings, []),
    ]:
        (tmp_path / "run.toml").write_text(text)
        assert main(["train", str(tmp_path / "run.toml"), *settings]) == 0
    (raw,) = blocks(ROOT / "docs" / "tables.md", "toml")
    (tmp_path / "run.toml").write_text(raw)
    (tmp_path / "known.csv").write_text("town,price\n" + "Ash,3\nElm,5\n" * 4)
    assert main(["train", str(tmp_path / "run.toml"), "--dry-run"]) == 0
    for documented in (section, Experiment.model_validate(tomllib.loads(arrays)).solve):
        assert documented.model_fields_set == set(type(documented).model_fields)


@pytest.mark.parametrize("name", ["curve_fit", "bundle_adjustment", "pose_graph"])
def test_the_fitting_examples(name, tmp_path):
    output = python(ROOT / "experiments" / f"{name}.py", cwd=tmp_path).stdout
    assert output.startswith("converged")
    assert "(traced)" in output
    estimates = np.array(re.findall(r"= (\S+) ± (\S+) +\(truly (\S+)\)", output), float)
    values, errors, truths = estimates.T
    assert (abs(values - truths) < 4 * errors).all()
    assert np.isfinite(errors).all()
    assert (tmp_path / "runs" / f"{name}.png").exists()


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == python(ROOT / "docs" / "api.py").stdout


def test_links():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
