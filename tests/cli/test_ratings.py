import gzip
import json
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from safetensors import safe_open

import gnopt
from gnopt.cli.main import main
from gnopt.cli.ratings import read_ratings

CLEAN = "ann,007,1.5\nbob,007,3\nann,x y,0\nbob,x y,0\n"
VALUES = [[1.5, 0], [3, 0]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeffFilms seen, 2026\n\nUser,Item,Rating\r\n" + CLEAN.replace("\n", "\r\n,,\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("\n", "\t881250949\n"),
        CLEAN.replace(",", "::"),
        "% 2 2 4\n" + CLEAN.replace("\n", ",1;2;3\n"),
        ",0,1,2\n" + "".join(f"{k},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
        "row_id,user_id,book_id,rating,country\n" + "".join(f"9,{line},1\n" for line in CLEAN.splitlines()),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "  ").replace("x y", '"x y"'),
        "RATING,movieId,userId\n"
        + "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    (tmp_path / "ratings").write_text(text, "utf-8", newline="")
    matrix, users, items = read_ratings(tmp_path / "ratings")
    assert (matrix.nnz, matrix.toarray().tolist(), users, items) == (
        4,
        VALUES,
        ["ann", "bob"],
        ["007", "x y"],
    )


def train(folder, name):
    (folder / "run.toml").write_text(
        f'output = "out"\n[factorization]\nratings = "{name}"\nrank = 1\nregularization = 0'
    )
    return main(["train", str(folder / "run.toml")])


@pytest.mark.parametrize(
    ("name", "users"), [("r.csv", ["ann", "bob"]), ("r.mtx", ["1", "2"]), ("r.npz", ["0", "1"])]
)
def test_training_keeps_the_ids(tmp_path, name, users):
    (tmp_path / "r.csv").write_text(CLEAN)
    scipy.io.mmwrite(tmp_path / "r.mtx", matrix := read_ratings(tmp_path / "r.csv").matrix)
    scipy.sparse.save_npz(tmp_path / "r.npz", matrix)
    assert train(tmp_path, name) == 0
    with safe_open(tmp_path / "out" / "factors.safetensors", "numpy") as file:
        np.testing.assert_allclose(file.get_tensor("U") @ file.get_tensor("V").T, VALUES, atol=1e-8)
        assert json.loads(file.metadata()["gnopt"])["users"] == users


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "bob,007,4", "user 'bob' has a duplicate rating of item '007'"),
        (
            "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 3\n1 2 4\n",
            "user '1' has a duplicate rating of item '2'",
        ),
        (CLEAN + "eve,007,", "line 5 is not"),
        ("eve,007,n/a\n" + CLEAN, "line 1 is not"),
        ("eve,up,NaN\n" + CLEAN, "line 1 is not"),
        ("user,item,rating\neve,up,good\n" + CLEAN, "line 2 is not"),
        ("who,what,when,stars\na,b,1,2\n", "ambiguous"),
        ('a,x,5,"hi\n' + CLEAN, "unexpected end"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 3,5\n", "3,5"),
        ("%%MatrixMarket matrix coordinate integer general\n2 2 1\n1 2 3.5\n", "3.5"),
        ("a;b;1,234\n", "no line has"),
        ("", "no line has"),
    ],
)
def test_a_bad_file_is_named(tmp_path, capsys, text, message):
    (tmp_path / "r").write_text(text)
    assert train(tmp_path, "r") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_damaged_npz(tmp_path, capsys):
    np.savez(tmp_path / "r.npz", format="csr", shape=[2, 2], data=[1, 2], indices=[0, 1], indptr=[0, 500, 2])
    assert train(tmp_path, "r.npz") == 1
    assert "r.npz cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
@pytest.mark.parametrize("values", [[[1.5, 2], [3, 4]], [[1, 2], [2, 4]]])
def test_matrix_market_plain_or_gzipped(tmp_path, packing, layout, values):
    scipy.io.mmwrite(tmp_path / "r.mtx", layout(np.array(values)))
    (tmp_path / "r").write_bytes(packing((tmp_path / "r.mtx").read_bytes()))
    assert read_ratings(tmp_path / "r").matrix.toarray().tolist() == values


def test_a_dry_run_plans_for_the_ranks_that_it_is_given(tmp_path, capsys):
    scipy.sparse.save_npz(tmp_path / "r.npz", scipy.sparse.csr_array(np.ones((400, 400))))
    experiment = tmp_path / "run.toml"
    experiment.write_text('output = "out"\n[factorization]\nratings = "r.npz"\nrank = 1')
    assert main(["train", str(experiment), "--dry-run"]) == 0
    assert main(["train", str(experiment), "--dry-run", "--ranks=4"]) == 0
    printed = capsys.readouterr().out
    alone, each = map(float, re.findall(r"memory +about ([\d.]+) MB", printed))
    assert each == pytest.approx(alone / 4, rel=0.05)
    assert printed.count("on each rank") == 1


def test_the_trained_factors_predict_by_id(tmp_path):
    (tmp_path / "r.csv").write_text(CLEAN)
    assert train(tmp_path, "r.csv") == 0
    factors = gnopt.load_factors(tmp_path / "out" / "factors.safetensors")
    np.testing.assert_allclose(
        factors.predict(["bob", "ann", "bob"], ["007", "007", "x y"]), [3, 1.5, 0], atol=1e-8
    )
