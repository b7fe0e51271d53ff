"""A row of the scoreboard counts only if every peer agrees, and a failed one is shown first."""

import numpy as np
import pytest

from experiments.benchmarks.scores import report
from experiments.benchmarks.scores.contest import Contest, Score


@pytest.mark.parametrize("wrong", [np.full(3, 1.001), np.full(3, np.nan), np.ones((3, 1))])
def test_a_peer_that_disagrees_is_an_error(wrong):
    contest = Contest(lambda: np.ones(3), {"right": lambda: np.ones(3), "wrong": lambda: wrong})
    with pytest.raises(AssertionError):
        contest.score()


def test_failures_and_then_the_worst_ratios_come_first():
    scores = [
        Score(1, "peer", 3, name="area: ahead"),
        Score(2, "peer", 1, name="area: behind"),
        Score(failure="ValueError", name="area: broken"),
    ]
    text = report.text(scores)
    assert text.index("broken") < text.index("behind") < text.index("ahead")
    table = report.markdown(scores)
    assert "| area | 2 | 0.50 | 1.22 | 3.00 |" in table
    assert table.index("broken") < table.index("behind")
    assert "ahead" not in table
