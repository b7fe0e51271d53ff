import json

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.checks import format_bytes
from gnopt.cli.main import main
from tests.cli.classifier import DENSE, EXPERIMENT, IMAGES, LABELS, NET, X, assert_solved
from tests.launch import python
from tests.oracles import assert_close, dense_gauss_newton, mean_loss


def run(command, folder, *settings):
    return main([command, str(folder / "run.toml"), *(f"--set={setting}" for setting in settings)])


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["model.weights=weights.npz", "data.inputs=images.npy", "data.targets=column.npy", "solve.method=CG"],
        [
            "model.weights=flat.npy",
            "data.inputs=both.npz",
            "data.targets=both.npz",
            "data.inputs_name=X",
            "data.targets_name=y",
        ],
        [
            "solve.right_hand_side=b.npy",
            'model.layers=["Dense 6, 5", "ReLU", " dense  5 3"]',
            "model.loss=Cross-Entropy",
        ],
    ],
)
def test_solve_from_any_kind_of_file(folder, settings):
    assert run("solve", folder, *settings) == 0
    assert_solved(folder)
    assert json.loads((folder / "out" / "run.json").read_text())["results"]["residual"] <= 1e-6


def test_a_saved_network_needs_no_layers_and_windows_text_is_fine(folder):
    text = EXPERIMENT.replace("layers =", "# ").replace("weights.safe", "saved.safe")
    (folder / "run.toml").write_text(text, "utf-8-sig", newline="\r\n")
    assert run("solve", folder) == 0
    assert_solved(folder)


def test_solve_from_a_store_that_is_checked(folder, capsys):
    assert run("jacobian", folder) == run("solve", folder, "solve.from_store=true") == 0
    assert_solved(folder)
    assert run("solve", folder, "solve.from_store=true", "data.samples=39") == 1
    assert "stale" in capsys.readouterr().err


def test_train_resumes_and_leaves_networks_that_load(folder):
    held_out = ["validation.inputs=images.gz", "validation.targets=labels"]
    assert run("train", folder, "train.max_iterations=3", *held_out) == 0
    first = json.loads((folder / "out" / "run.json").read_text())["results"]["training"]
    python(
        "-m",
        "gnopt",
        "train",
        folder / "run.toml",
        *(f"--set={s}" for s in [*held_out, "train.max_iterations=6"]),
        ranks=2,
    )
    history = json.loads((folder / "out" / "run.json").read_text())["results"]["training"]
    assert history[:4] == first
    last, best = (nn.load(folder / "out" / f"{name}.safetensors").parameters for name in ("model", "best"))
    assert history[6]["value"] == pytest.approx(mean_loss(NET, last, X, LABELS[:40], "cross_entropy"))
    lowest = min(entry["validation"] for entry in history)
    assert lowest == pytest.approx(mean_loss(NET, best, IMAGES.reshape(50, 6) / 255, LABELS, "cross_entropy"))
    assert run("train", folder, "train.weight_decay=1", *held_out) == 1


def test_a_float32_store_only_preconditions(folder):
    settings = ["model.dtype=float32", "solve.from_store=true", "solve.rtol=1e-10"]
    assert run("jacobian", folder, *settings) == run("solve", folder, *settings) == 0
    x, b = (np.load(folder / "out" / f"{name}.npy") for name in ("solution", "right_hand_side"))
    dense = dense_gauss_newton(NET.with_parameters(NET.parameters.astype(np.float32)), X, "cross_entropy")
    assert_close(dense @ x + 1e-3 * x, b, 1e-9)


def test_a_convolutional_residual_network_trains(folder):
    layers = (
        '["conv 1 2 2 1 1", ["conv 2 2 1", "gelu"], "max_pool 2", "flatten", "layer_norm 4", "dense 4 3"]'
    )
    (folder / "run.toml").write_text(EXPERIMENT.replace("weights =", "# "))
    settings = [
        f"model.layers={layers}",
        "train.max_iterations=5",
        "validation.inputs=images.gz",
        "validation.targets=labels",
    ]
    assert run("train", folder, *settings) == 0
    guesses = nn.load(folder / "out" / "model.safetensors")(IMAGES[:, None] / 255).argmax(axis=1)
    assert json.loads((folder / "out" / "run.json").read_text())["results"]["accuracy"] == np.mean(
        guesses == LABELS
    )


def test_spectrum(folder):
    assert run("spectrum", folder, "spectrum.eigenvalues=4", "spectrum.ranks=[2, 16]") == 0
    results = json.loads((folder / "out" / "run.json").read_text())["results"]
    assert_close(results["eigenvalues"], np.linalg.eigvalsh(DENSE)[:-5:-1])
    assert np.diff(results["approximations"]["low_rank"]["errors"]) < 0
    plots = {path.name for path in (folder / "out").glob("*.png")}
    assert plots == {"eigenvalues.png", "density.png", "approximations.png"}
    density = np.load(folder / "out" / "density.npz")
    assert density["nodes"][-1] == pytest.approx(results["eigenvalues"][0])
    assert abs(results["density"]["mean"] - DENSE.diagonal().mean()) < 4 * results["density"]["mean_error"]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_under_mpiexec(folder, ranks):
    printed = python("-m", "gnopt", "solve", folder / "run.toml", ranks=ranks).stdout
    assert f"on {ranks} ranks" in printed
    saved_bytes = (folder / "out" / "approximation.npz").stat().st_size
    assert f"approximation ({format_bytes(saved_bytes)})" in printed
    assert_solved(folder)
    python("-m", "gnopt", "jacobian", folder / "run.toml", ranks=ranks)
    assert_close(gnopt.open_jacobian(folder / "out" / "jacobian")[:, :], DENSE)
    failed = python(
        "-m", "gnopt", "solve", folder / "run.toml", "--set=data.inputs=holed.npy", ranks=ranks, check=False
    )
    assert failed.returncode == 1
    assert failed.stderr.count("\n") == 1
    assert "holed.npy[33, 4] is nan" in failed.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.inputs=narrow.npy", "narrow.npy has samples of shape (4,), but the network takes (6,)"),
        ("data.inputs=holed.npy", "holed.npy[33, 4] is nan"),
        ("data.inputs=absent.npy", "absent.npy: No such file"),
        ("data.inputs=cut", "cut cannot be read: its header gives the shape (50, 2, 3)"),
        ("data.inputs=cut.gz", "cut.gz cannot be read"),
        ("data.inputs=objects.npy", "objects.npy cannot be read"),
        ("model.weights=run.toml", "not an .npy, .npz, safetensors or IDX file"),
        ("data.inputs=both.npz", "set data.inputs_name"),
        ("data.targets=high.npy", "high.npy: y[2] is 3"),
        ("data.targets=b.npy", "b.npy has shape (53,), but"),
        ("data.samples=51", "has 50 samples, but 51"),
        ("data.samples=0", "data.samples is '0', but should be greater than or equal to 1"),
        ("solve.dampng=1", "unknown key solve.dampng; did you mean solve.damping?"),
        ("damping=1", "did you mean solve.damping?"),
        ("solve.method=lowrank", "solve.method: unknown method 'lowrank'; did you mean 'low_rank'?"),
        ("solve.damping=nan", "solve.damping is 'nan'"),
        ("solve.right_hand_side=high.npy", "high.npy has shape (50,)"),
        ("solve.rtol=1e-30", "misses rtol"),
        ("model.weights=both.npz", "both.npz: the parameters do not fit the network: missing"),
        ("model.layers=['dense 6']", "'dense 6' is not of the form"),
        ("model.layers=['dense 6 5', 'rleu']", "did you mean 'relu'?"),
        ("output=labels/out", "is not a folder"),
        ("samples", "--set takes key=value"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_the_output_alone(folder, capsys, setting, message):
    (folder / "out").mkdir()
    (folder / "out" / "solution.npy").write_text("earlier")
    assert run("solve", folder, setting) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    if "rtol" in setting:
        assert message in json.loads((folder / "out" / "failure.json").read_text())["error"]
        (folder / "out" / "failure.json").unlink()
    assert {path.name: path.read_text() for path in (folder / "out").iterdir()} == {"solution.npy": "earlier"}


def test_a_dry_run_tells_the_needs_and_writes_nothing(folder, capsys):
    for command in ("train", "solve", "spectrum", "jacobian"):
        assert main([command, str(folder / "run.toml"), "--dry-run", "--ranks=4"]) == 0
        lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
        assert list(lines) == ["network", "matrix", "memory", "disk", "work"]
    assert not (folder / "out").exists()
    assert lines["disk"].startswith(f"at most {40 * 3 * 53 * 8 / 1000:.1f} kB")
    assert lines["work"].endswith("3 ranks write 17 kB each")


def test_the_record_and_an_export(folder):
    assert (
        run(
            "jacobian",
            folder,
            "model.loss=squared",
            "data.targets=inputs",
            "model.seed=3",
            "jacobian.hmlp=J",
            "jacobian.drop_biases=true",
        )
        == 0
    )
    assert (folder / "J0").stat().st_size == 4 * 120 * 45
    record = json.loads((folder / "out" / "run.json").read_text())
    assert (record["seeds"]["model"], record["ranks"], record["versions"]["numpy"]) == (3, 1, np.__version__)
    assert list(record["seconds"]) == ["read", "set-up", "store", "export"]
