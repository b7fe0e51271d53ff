import gzip
import json

import numpy as np
import pytest

import gnopt
from gnopt import nn
from gnopt.cli.main import main
from tests.launch import python
from tests.oracles import assert_close

X = np.random.default_rng(0).standard_normal((12, 3)).round(3)
LABELS, NAMES = np.arange(12)[::-1] % 3, ["ash", "Beech, red", "oak"]
ROWS = [["height", "kind", "girth (m)", "age"]] + [
    [a, NAMES[k], b, c] for (a, b, c), k in zip(X.astype(str).tolist(), LABELS, strict=True)
]
GRADIENT = gnopt.gauss_newton(nn.Sequential(nn.Dense(3, 3)), X, "cross_entropy").gradient(LABELS)
EXPERIMENT = """
output = "out"
model = {layers = ["dense 3 3"], loss = "cross_entropy"}
data = {inputs = "table", target_columns = "kind"}
solve.damping = 1
train.max_iterations = 2
"""


def text(rows=ROWS, separator=",", quoted=False):
    cell = lambda value: f'"{value}"' if quoted or separator.strip(" ") in value else value  # noqa: E731
    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


def edited(row, column, value):
    return text(
        [
            [value if (i, j) == (row, column) else cell for j, cell in enumerate(cells)]
            for i, cells in enumerate(ROWS)
        ]
    )


def run(folder, content, *settings, command="solve"):
    (folder / "table").write_bytes(content.encode() if isinstance(content, str) else content)
    (folder / "run.toml").write_text(EXPERIMENT)
    return main([command, str(folder / "run.toml"), *(f"--set={setting}" for setting in settings)])


SAVED = {
    "clean": [text()],
    "semicolons": [text(separator=";")],
    "tabs": [text(separator="\t")],
    "spaces after commas": [text(separator=", ")],
    "a byte-order mark and CRLF": ["\ufeff" + text(quoted=True).replace("\n", "\r\n")],
    "old line ends": [text().replace("\n", "\r")],
    "blank lines": ["\n" + text().replace("\n", "\n\n", 3) + ",,,\n \n"],
    "capitals": [text().upper()],
    "a title": ["Trees, as measured in 2020\n\n" + text()],
    "a padded title": ["Trees;;;\n" + text(separator=";")],
    "trailing separators": [text().replace("\n", ",\n")],
    "an index": [text([[str(k - 1) if k else "", *row] for k, row in enumerate(ROWS)])],
    "a column left blank": [text([[row[0], "", *row[1:]] for row in ROWS])],
    "gzip": [gzip.compress(text().encode())],
    "decimal commas": [text(separator=";").replace(".", ","), "data.decimal=,"],
    "utf-16": [text(separator="\t").encode("utf-16"), "data.encoding=utf-16"],
    "no header": [text(ROWS[1:]), "data.header=false", "data.target_columns=2"],
    "an id": [text([["id" if row is ROWS[0] else "x", *row] for row in ROWS]), "data.ignore_columns=id"],
    "another order": [text([row[::-1] for row in ROWS]), 'data.input_columns=["height", "girth (m)", "age"]'],
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name, tmp_path):
    assert run(tmp_path, *SAVED[name]) == 0
    assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), GRADIENT)


@pytest.mark.parametrize(
    ("message", "content", "settings"),
    [
        ("row 5, column 'girth (m)' is empty", edited(4, 2, ""), []),
        ("row 5, column 'age' is empty", edited(4, 3, " "), []),
        ("row 6, column 'kind' is empty", "\n" + edited(4, 1, ""), []),
        ("row 2, column 'kind' is 'NA', which marks a missing value", edited(1, 1, "NA"), []),
        ("row 5, column 'age' is 'nan', which is not a finite number", edited(4, 3, "nan"), []),
        ("column 'age' is '1e999'", edited(4, 3, "1e999"), []),
        ("column 'kind' is 'Oak', but 'oak' came before", edited(4, 1, "Oak"), []),
        ('set data.decimal = ","', text(separator=";").replace(".", ","), []),
        ("with decimal commas", text().replace(".", ","), []),
        ('set data.decimal = "."', text(), ["data.decimal=,"]),
        ("row 2, column 'height' is 'm'", text([ROWS[0], ["m", "oak", "m", "years"], *ROWS[1:]]), []),
        ("set data.skip_rows", "Trees\n" + text(ROWS[1:]), ["data.header=false", "data.target_columns=2"]),
        ("set data.header", "1,oak,NA,NA\n" + text(ROWS[1:]), ["data.target_columns=[]"]),
        ("set data.header", text(ROWS[1:]), []),
        ("set data.encoding", text().replace("oak", "chêne").encode("cp1252"), []),
        ("row 14 has 2 cells, but there are 4", text() + "1,oak\n", []),
        ("a quote is not closed", text() + '1,"oak,2,3\n', []),
        ("no column 'knid'; did you mean 'kind'?", text(), ["data.target_columns=knid"]),
        ("2 columns called 'kind'", edited(0, 0, "kind"), []),
        ("tells 3 classes apart, but 'kind' has 4", edited(4, 1, "elm"), []),
        ("'oak', which is not among", text(), ['data.classes=["ash", "Beech, red", "elm"]']),
        ("set data.target_columns", text(), ["data.targets=kind"]),
        ("its input columns are ['height', 'age']", text(), ["data.ignore_columns=girth (m)"]),
        ("has 0 samples", text(ROWS[:1]), []),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named(message, content, settings, tmp_path, capsys):
    assert run(tmp_path, content, *settings) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_validation_has_the_training_columns_and_classes(tmp_path):
    """It lacks a class, and its columns are in another order."""
    (tmp_path / "held out").write_text(text([row[::-1] for row in ROWS if row[1] != "ash"], "\t"))
    assert run(tmp_path, text(), "validation.inputs=held out", command="train") == 0
    results = json.loads((tmp_path / "out" / "run.json").read_text())["results"]
    K = gnopt.gauss_newton(nn.load(tmp_path / "out" / "model.safetensors"), X[LABELS > 0], "cross_entropy")
    assert results["training"][-1]["validation"] == pytest.approx(K.loss(LABELS[LABELS > 0]))
    assert results["classes"] == NAMES


def test_numeric_targets_binary_labels_and_ranks(tmp_path):
    settings = [
        "model.loss=squared",
        "model.layers=['dense 1 2']",
        'data.target_columns=["age", "height"]',
        "data.ignore_columns=kind",
    ]
    assert run(tmp_path, text(), *settings) == 0
    expected = gnopt.gauss_newton(nn.Sequential(nn.Dense(1, 2)), X[:, [1]]).gradient(X[:, [2, 0]])
    assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), expected)
    assert (
        run(
            tmp_path,
            text().replace("ash", "oak"),
            "model.loss=binary_cross_entropy",
            "model.layers=['dense 3 1']",
        )
        == 0
    )
    expected = gnopt.gauss_newton(nn.Sequential(nn.Dense(3, 1)), X, "binary_cross_entropy").gradient(
        LABELS != 1
    )
    assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), expected)
    (tmp_path / "table").write_text(text())
    python("-m", "gnopt", "solve", tmp_path / "run.toml", ranks=3)
    assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), GRADIENT)


def test_a_model_remembers_its_columns_and_classes(tmp_path, capsys):
    assert run(tmp_path, text(), 'data.classes=["oak", "ash", "Beech, red"]', command="train") == 0
    K = gnopt.gauss_newton(nn.load(tmp_path / "out" / "model.safetensors"), X, "cross_entropy")
    assert run(tmp_path, text([row[::-1] for row in ROWS]), "model.weights=out/model.safetensors") == 0
    assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), K.gradient((LABELS + 1) % 3))
    assert run(tmp_path, text(), "model.weights=out/model.safetensors", f"data.classes={NAMES}") == 1
    assert "but the model was trained with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        ("x\n1,5\n2,5\n\n3\n", "y\n1\n2,5\n3\n\n", None),
        ("x\n1\n2\n3\n", 'y\n1\n""\n3\n', "row 3, column 'y' is empty"),
        ("x\n1\n2\n\n4\n", "y\n1\n\n3\n4\n", "blank rows in different places"),
    ],
)
def test_single_columns_in_two_files(inputs, targets, message, tmp_path, capsys):
    (tmp_path / "y").write_text(targets)
    settings = [
        "model.loss=squared",
        "model.layers=['dense 1 1']",
        "data.targets=y",
        "data.target_columns=y",
        "data.decimal=,",
    ]
    assert run(tmp_path, inputs, *settings) == bool(message)
    if message:
        assert message in capsys.readouterr().err
    else:
        expected = gnopt.gauss_newton(nn.Sequential(nn.Dense(1, 1)), [[1.5], [2.5], [3]]).gradient(
            [1, 2.5, 3]
        )
        assert_close(np.load(tmp_path / "out" / "right_hand_side.npy"), expected)
