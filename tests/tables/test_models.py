"""From a raw table to predictions, in Python and on the command line."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import gnopt
from gnopt import nn
from gnopt.cli.main import main
from gnopt.tables.model import leverages
from gnopt.tables.search import posterior_draws
from tests.oracles import mlp

EXPERIMENT = """
output = "runs/price"
[model]
hidden = [3]
[data]
inputs = "known.csv"
target_columns = "price"
"""
NOISE = 5000
QUICK = ["--set=train.weight_decay=1e-3", "--set=train.max_iterations=6"]


def houses(count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"id": range(count), "area": rng.uniform(50, 200, count)})
    table["town"] = rng.choice(["=Ash", "Elm", "Oak"], count)
    table["price"] = 2e5 + 900 * table.area + 4e4 * (table.town == "Elm") + rng.normal(0, NOISE, count)
    return table


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("houses")
    table = houses(200, 0)
    table.loc[3, "price"] = np.nan
    table.loc[40, "price"] += 8 * NOISE
    table.to_csv(folder / "known.csv", index=False)
    (folder / "run.toml").write_text(EXPERIMENT)
    assert main(["train", str(folder / "run.toml")]) == 0
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gnopt.cli.commands.line_plot", lambda *_, **__: b"")  # Plots take most of the time.
    monkeypatch.setattr("gnopt.cli.table_training.calibration_plot", lambda *_: b"")
    return tmp_path


def predicted(table, *settings, output="runs/price"):
    table.to_csv("new.csv", index=False)
    assert main(["predict", "run.toml", "new.csv", f"--set=output={output}", *settings]) == 0
    return pd.read_csv(f"{output}/predictions.csv")


def test_predictions_and_their_error_bars(folder):
    (folder / "known.csv").unlink()
    new = houses(1000, 1)
    found = predicted(new[["town", "price", "area"]].assign(extra="x"))
    errors = found.price - new.price
    assert list(found) == ["price", "price_sd"]
    assert errors.std() < 1.15 * NOISE
    assert 0.92 < np.mean(abs(errors) < 1.96 * found.price_sd) < 0.99
    assert (folder / "runs/price/calibration.png").read_bytes().startswith(b"\x89PNG")

    path = "runs/price/model.safetensors"
    assert np.allclose(pd.DataFrame(gnopt.load_table_model(path).predict(new)), found, rtol=1e-12)
    assert np.allclose(nn.load(path).predict("new.csv")[:, 0], found.price, rtol=1e-12)


def test_odd_rows_keep_their_places_and_are_named(folder, capsys):
    found = predicted(pd.DataFrame({"area": [60, None, 190, 190], "town": ["Oak", None, "Yew", "Elm"]}))
    assert found.price.is_monotonic_increasing
    assert len(found) == 4
    assert "row 4, column 'town' is 'Yew'" in capsys.readouterr().out

    (folder / "new.csv").write_text("aria,town\n1,Oak\n")
    assert main(["predict", "run.toml", "new.csv"]) == 1
    assert "has no column 'area'; did you mean 'aria'?" in capsys.readouterr().err
    assert main(["predict", "run.toml", "known.csv", "--set=model.hidden=[4]"]) == 1
    assert "trained with other model.hidden" in capsys.readouterr().err
    assert len(pd.read_csv("runs/price/predictions.csv")) == 4


@pytest.mark.parametrize("unknown", [{"town": "Yew"}, {"area": np.nan}, {"town": None, "area": np.nan}])
def test_the_error_bars_allow_for_cells_that_training_never_saw(unknown, folder):
    new = houses(1000, 1)
    found = predicted(new.assign(**unknown))
    errors = found.price - new.price
    assert errors.std() > 3 * NOISE
    assert found.price_sd.mean() == pytest.approx(errors.std(), rel=0.15)
    with pytest.warns(UserWarning, match="training"):
        in_python = gnopt.load_table_model("runs/price/model.safetensors").predict(new.assign(**unknown))
    assert np.allclose(in_python["price_sd"], found.price_sd, rtol=1e-12)


def test_the_wrong_row_is_the_most_suspicious(folder):
    assert main(["influence", "run.toml"]) == 0
    ranked = pd.read_csv("runs/price/influence.csv")
    assert ranked.row[0] == 42  # The header is row 1.
    assert len(ranked) == 199
    assert np.allclose(ranked.price, pd.read_csv("known.csv").price[ranked.row - 2])


def test_text_targets_make_a_classifier(folder):
    settings = ["--set=data.target_columns=town", "--set=output=towns"]
    assert main(["train", "run.toml", *settings, *QUICK]) == 0
    new = houses(100, 2)
    found = predicted(new, *settings, output="towns")
    assert list(found) == ["town", "p_=Ash", "p_Elm", "p_Oak"]
    assert np.allclose(found.iloc[:, 1:].sum(axis=1), 1)
    assert np.mean((found.town == "Elm") == (new.town == "Elm")) > 0.95
    assert set(found.town) == {"'=Ash", "Elm", "Oak"}


def test_an_interrupted_run_ends_like_a_whole_one(folder, monkeypatch):
    assert main(["train", "run.toml", "--set=output=whole", *QUICK]) == 0
    with monkeypatch.context() as patch:
        answers = iter([False, False, True])
        patch.setattr("gnopt.cli.commands.stop_requested", lambda: next(answers))
        assert main(["train", "run.toml", "--set=output=parts", *QUICK]) == 75
    assert main(["train", "run.toml", "--set=output=parts", *QUICK]) == 0
    new = houses(5, 3)
    assert np.allclose(predicted(new, output="parts"), predicted(new, output="whole"), rtol=1e-9)


def test_validation_rows_are_prepared_like_the_training_rows(folder):
    new = houses(50, 5).query("town == 'Oak'")
    new.iloc[:, ::-1].to_csv("other.csv")
    assert main(["train", "run.toml", "--set=output=out", "--set=validation.inputs=other.csv", *QUICK]) == 0
    scores = json.loads((folder / "out/run.json").read_text())["results"]["validation"]
    errors = predicted(new, output="out").price - new.price.to_numpy()
    assert scores["rmse"]["price"] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_other_commands_take_the_same_table(folder, capsys):
    assert main(["train", "run.toml", "--dry-run"]) == 0
    assert "order 19, from 199 samples" in capsys.readouterr().out
    assert main(["solve", "run.toml", "--set=solve.damping=1e-3"]) == 0
    assert np.load("runs/price/solution.npy").shape == (19,)


def test_layers_are_not_prepared_unless_asked(folder, capsys):
    (folder / "run.toml").write_text(EXPERIMENT.replace("hidden = [3]", 'layers = ["dense 4 1"]'))
    assert main(["train", "run.toml", "--set=output=raw"]) == 1
    assert main(["train", "run.toml", "--set=output=prepared", "--set=data.prepare=true", *QUICK]) == 0
    assert json.loads((folder / "prepared/run.json").read_text())["results"]["held_out"]["r2"]["price"] > 0.95

    table = houses(80, 4)
    table.to_csv("known.csv", index=False)
    line = ['--set=model.layers=["dense 1 1"]', "--set=data.input_columns=area"]
    assert main(["train", "run.toml", "--set=output=raw", *line]) == 0
    found = predicted(table, *line, output="raw")
    assert np.allclose(found.price, np.polyval(np.polyfit(table.area, table.price, 1), table.area))
    assert np.allclose(found.price_sd, np.std(found.price - table.price), rtol=0.1)


def test_noise_is_not_fitted(rng):
    def noise(count):
        return dict(zip("abcdeyz", rng.normal(size=(7, count)), strict=True))

    found = gnopt.train_table(noise(60), ["y", "z"], hidden=[8]).predict(noise(300))
    for name in "yz":
        assert np.std(found[name]) < 0.3
        assert 0.75 < np.median(found[f"{name}_sd"]) < 1.3


def test_leverages_are_those_of_the_laplace_posterior(rng):
    net = mlp(3, 4, 2)
    X, new = rng.normal(size=(2, 30, 3))
    exact = gnopt.laplace(net, X, net(X), noise=1, prior_precision=0.5).variance(new)
    draws = np.concatenate([posterior_draws(net, X, 0.5, seed) for seed in range(16)])
    assert np.allclose(leverages(net, draws, new), exact.ravel(), rtol=0.2)


def test_a_damaged_model_is_refused(folder):
    content = bytearray((folder / "runs/price/model.safetensors").read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + json.loads(content[8:start])["/draws"]["data_offsets"][0]] ^= 1
    (folder / "damaged").write_bytes(content)
    with pytest.raises(gnopt.FormatError, match="altered"):
        gnopt.load_table_model("damaged")
