"""A row of the scoreboard counts only if every peer agrees, and a failed one is shown first."""

import numpy as np
import pytest

from experiments.benchmarks.scores import report
from experiments.benchmarks.scores.contest import Contest, Score
from experiments.benchmarks.scores.rows import Case


@pytest.mark.parametrize("wrong", [np.full(3, 1.001), np.full(3, np.nan), np.ones((3, 1))])
def test_a_peer_that_disagrees_is_an_error(wrong):
    contest = Contest(lambda: np.ones(3), {"right": lambda: np.ones(3), "wrong": lambda: wrong})
    with pytest.raises(AssertionError):
        contest.score()


def test_failures_and_then_the_worst_ratios_come_first():
    scores = [
        Score(1, "peer", 3, name="area: job, ahead"),
        Score(2, "peer", 1, name="area: job, behind"),
        Score(failure="ValueError", name="area: job, broken"),
    ]
    text = report.text(scores)
    assert text.index("broken") < text.index("behind") < text.index("ahead")
    cases = [Case("area: job", variant, "large", "float32", 0) for variant in ("ahead", "behind", "broken")]
    table = report.markdown(cases, scores)
    assert "| area |  | 1.22 (0.50 to 3.00) |" in table
    assert table.index("broken") < table.index("| area: job |  | behind 0.50 |")
    assert "ahead" not in table
