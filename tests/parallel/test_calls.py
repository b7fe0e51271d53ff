import os
import time
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__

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


SUMMING = """
import numpy as np
from types import SimpleNamespace
from gnopt.solvers.cg import DampedMatrix

M = DampedMatrix(SimpleNamespace(xp=np, comm=SimpleNamespace(size=2)), 0)
for columns in (1, 3):
    a, b = np.random.default_rng(0).random((2, 50_001, columns)) - 0.5
    for layout in (np.ascontiguousarray, np.asfortranarray):
        print(M.dot_of_agreed(layout(a), layout(b)).tobytes().hex())
"""


def test_an_inner_product_without_a_call_is_the_same_on_any_processor(monkeypatch):
    native = python("-c", SUMMING).stdout.split()
    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", " ".join(__cpu_dispatch__))
    assert python("-c", SUMMING).stdout.split() == native
    assert native[::2] == native[1::2]


class Barriers:
    def Barrier(self):
        return "passed"


def test_an_injected_latency_delays_each_call(monkeypatch):
    pauses = []  # Each moves the clock on by a quarter of the latency.
    monkeypatch.setattr(os, "sched_yield", lambda: pauses.append(0.125))
    monkeypatch.setattr(time, "perf_counter", lambda: sum(pauses))
    Wire(Barriers()).call("Barrier")
    assert not pauses

    monkeypatch.setenv("GNOPT_MPI_LATENCY", "0.5")
    wire = Wire(Barriers())
    assert [wire.call("Barrier") for _ in range(3)] == ["passed"] * 3
    assert sum(pauses) == wire.traffic.seconds == 1.5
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
