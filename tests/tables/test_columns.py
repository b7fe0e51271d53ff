"""What a table's columns are taken for, against features that are worked out by hand."""

import csv
import datetime
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gnopt
from gnopt import nn
from gnopt.tables.learning import Choices
from gnopt.tables.samples import learnt_samples
from gnopt.text.frames import frame_in_memory
from gnopt.text.writing import csv_bytes

ROWS = 24
Y = np.arange(ROWS) % 7 - 3.0


def learnt(columns, logarithms=False, **choices):
    frame = frame_in_memory({"y": Y} | columns)
    return learnt_samples(frame, Choices(["y"], logarithms=logarithms, **choices), float)


def standardized(values):
    return (values - np.nanmean(values)) / np.nanstd(values)


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NULL", "?", "-", "None", "#DIV/0!", "n.d.", None, pd.NA])
def test_gaps_are_filled_and_flagged(gap, rng):
    values = rng.normal(50, 9, ROWS)
    cells = [gap, *values[1:]]
    values[0] = np.nan
    samples = learnt({"x": cells})
    assert np.allclose(samples.X, np.c_[np.nan_to_num(standardized(values)), np.isnan(values) - 1 / ROWS])
    assert np.allclose(samples.y[:, 0], standardized(Y))


def test_rows_without_a_target_teach_nothing():
    x = np.r_[1e9, np.arange(1.0, ROWS)]
    samples = learnt({"x": x, "y": ["NA", *Y[1:]]})
    assert np.allclose(samples.X[:, 0], standardized(x[1:]))
    assert samples.frame.rows[0] == 1
    assert "row 0, column 'y' is 'NA'" in samples.notes[0]


def test_categories():
    preparation = learnt({"c": ["oak"] * 11 + ["Oak ", "elm"] + ["ash"] * 8 + [""] * 3}).preparation
    shares = np.array([12, 8, 3]) / ROWS
    assert np.allclose(
        preparation.inputs({"C": ["ASH", None, "elm"]}, None, float), np.eye(4, 3)[1:] - shares
    )
    with pytest.warns(UserWarning, match="row 1, column 'c' is 'yew', a category that training never saw"):
        assert not preparation.inputs({"c": ["oak", "yew"]}, None, float)[1].any()


def test_columns_of_no_use_are_left_out():
    count = np.arange(ROWS)
    useless = {"house_id": count, "remark": [f"text {k}" for k in count], "same": ["a"] * ROWS}
    useless |= {"one": [1] * ROWS, "nothing": [np.nan] * ROWS}
    samples = learnt(useless | {"year": 1990 + count, "paid": count + 5})
    assert samples.preparation.input_columns == ["year", "paid"]
    assert all(name in samples.notes[0] for name in useless)
    assert learnt({"id": count}, input_columns=["id"]).preparation.input_columns == ["id"]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y"])
def test_dates(form):
    days = 45 * np.arange(ROWS)
    dates = [datetime.date(2020, 1, 20) + datetime.timedelta(int(day)) for day in days]
    samples = learnt({"d": [date.strftime(form) for date in dates]})
    assert np.allclose(samples.X[:, 0], standardized(days))
    assert np.allclose(np.diff(np.unwrap(np.arctan2(*samples.X.T[1:]))), 2 * np.pi * 45 / 365.2425)
    assert np.allclose(
        samples.preparation.inputs(pd.DataFrame({"d": pd.to_datetime(dates)}), None, float), samples.X
    )


def test_what_could_mean_two_things_is_refused():
    months = [f"01/{1 + k % 12:02}/2020" for k in range(ROWS)]
    with pytest.raises(gnopt.InputError, match="'01/02/2020'.* ambiguous; set date_format"):
        learnt({"d": months})
    assert learnt({"d": months}, date_format="%d/%m/%Y").preparation.encodings[0].scale.deviation > 100
    commas = ["1,200", *range(1, ROWS)]
    with pytest.raises(gnopt.InputError, match="row 0, column 'x' is '1,200'"):
        learnt({"x": commas})


def test_money_booleans_and_codes():
    count = np.arange(ROWS)
    samples = learnt({"m": [f"${k}.50" for k in count], "b": count % 2 == 0, "n": ["1", "2", "3+"] * 8})
    assert [encoding.kind for encoding in samples.preparation.encodings] == ["numbers", *["categories"] * 2]
    in_other_spellings = samples.preparation.inputs({"m": 0.5, "b": "TRUE", "n": 1.0}, None, float)
    assert np.allclose(in_other_spellings, samples.X[:1])
    with pytest.raises(gnopt.InputError, match="row 0, column 'm' is 'ten', but the column holds numbers"):
        samples.preparation.inputs({"m": "ten", "b": True, "n": 1}, None, float)


def test_numbers_with_a_unit():
    weights = np.arange(ROWS) / 2
    samples = learnt({"w": [f"{weight} kg" for weight in weights]})
    assert np.allclose(samples.X[:, 0], standardized(weights))
    assert np.allclose(samples.preparation.inputs({"w": ["0kg", 0.5]}, None, float), samples.X[:2])
    with pytest.raises(gnopt.InputError, match="'3 lb', but the column holds numbers in kg"):
        samples.preparation.inputs({"w": "3 lb"}, None, float)


def test_skewed_columns_take_logarithms_and_come_back(rng):
    logs = np.linspace(-1.9, 1.9, ROWS) * 3
    samples = learnt({"x": np.exp(logs), "y": np.exp(logs)}, logarithms=True)
    assert np.allclose(np.c_[samples.X, samples.y].T, standardized(logs))
    assert np.allclose(samples.preparation.targets(samples.y)[:, 0], np.exp(logs))
    assert np.isfinite(samples.preparation.inputs({"x": [0, -5, 1e300]}, None, float)).all()


def test_a_preparation_is_saved_with_its_network(tmp_path):
    table = {"x": [None, *range(1, ROWS)], "c": ["a", "b"] * 12, "d": ["2020-01-31", "2023-05-06"] * 12}
    samples = learnt(table)
    net = nn.Sequential(nn.Dense(samples.X.shape[1], 1)).with_preparation(samples.preparation)
    nn.save(net, tmp_path / "net")
    pd.DataFrame(table).to_csv(tmp_path / "new.csv")
    expected = net(samples.X) * Y.std() + Y.mean()
    for data in (table, tmp_path / "new.csv", pd.DataFrame(table).to_dict("records")):
        assert np.allclose(nn.load(tmp_path / "net").predict(data), expected)


@given(st.text("=+-@a1 \t\r\n;,\"'", max_size=6))
def test_no_cell_is_a_formula(text):
    written = csv_bytes({"=" + text: [text], "n": [-1.5]}).decode()
    assert list(csv.reader(io.StringIO(written, newline="")))[1][1] == "-1.5"
    for separator in ",;\t":
        for row in csv.reader(io.StringIO(written, newline=""), delimiter=separator):
            for cell in row:
                if cell.lstrip().startswith(tuple("=+-@")):
                    float(cell.partition(",")[0])
