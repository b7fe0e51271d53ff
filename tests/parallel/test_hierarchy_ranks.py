from pathlib import Path

import pytest

from tests.launch import python


@pytest.mark.parametrize(
    "ranks", [3, pytest.param(4, marks=pytest.mark.slow), pytest.param(7, marks=pytest.mark.slow)]
)
def test_a_hierarchy_on_ranks_is_that_of_one_and_makes_few_calls(ranks, tmp_path):
    script = Path(__file__).with_name("hierarchy_on_ranks.py")
    assert python(script, tmp_path, ranks=ranks).stdout.count("finished") == ranks
