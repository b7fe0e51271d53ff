import time
from pathlib import Path

import pytest

import gnopt
from experiments import cost_model
from gnopt.parallel.wire import Wire
from tests.launch import ROOT, python

HERE = Path(__file__).parent


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_an_iteration_makes_few_calls_and_no_gather(ranks, tmp_path):
    assert python(HERE / "counted_calls.py", tmp_path, ranks=ranks).stdout.count("counted") == ranks


@pytest.mark.parametrize("ranks", [4, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (3, 6, 9))])
def test_the_divided_factor_is_as_accurate_as_lapack(ranks):
    assert python(HERE / "divided_factor.py", ranks=ranks).stdout.count("finished") == ranks


class Barriers:
    def Barrier(self):
        return "passed"


def test_an_injected_latency_delays_each_call(monkeypatch):
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    Wire(Barriers()).call("Barrier")
    assert not sleeps

    monkeypatch.setenv("GNOPT_MPI_LATENCY", "0.001")
    wire = Wire(Barriers())
    assert [wire.call("Barrier") for _ in range(3)] == ["passed"] * 3
    assert sleeps == [0.001] * 3
    assert wire.traffic.calls == 3


@pytest.mark.parametrize("text", ["1 ms", "-1", "inf", "nan"])
def test_a_bad_latency_is_refused(text, monkeypatch):
    monkeypatch.setenv("GNOPT_MPI_LATENCY", text)
    with pytest.raises(gnopt.InputError, match="GNOPT_MPI_LATENCY"):
        Wire(Barriers())


def test_the_manual_has_the_cost_models_prediction():
    assert cost_model.table() in (ROOT / "docs" / "scaling.md").read_text()
    iteration = cost_model.predicted_iteration(cost_model.WIDE, 600_000, 16_000, 1000, cost_model.Machine())
    assert iteration.computing >= 0.7
