from pathlib import Path

import pytest

from tests.launch import python


@pytest.mark.parametrize("ranks", [3, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (2, 5))])
def test_ranks_give_the_fit_of_one_rank(ranks, tmp_path):
    script = Path(__file__).with_name("factorization_on_every_rank.py")
    assert python(script, tmp_path, ranks=ranks).stdout.count("passed") == ranks
