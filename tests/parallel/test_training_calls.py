from pathlib import Path

import pytest

from tests.launch import python

SCRIPT = Path(__file__).with_name("training_calls.py")


@pytest.mark.parametrize(
    ("ranks", "models"), [(2, "both"), pytest.param(4, "networks", marks=pytest.mark.slow)]
)
def test_a_step_makes_three_calls_and_gathers_nothing(ranks, models):
    if models == "both":
        pytest.importorskip("torch")
    assert python(SCRIPT, models, ranks=ranks, OMP_NUM_THREADS="1").stdout.count("counted") == ranks
