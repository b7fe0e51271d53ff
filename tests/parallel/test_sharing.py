from pathlib import Path

from tests.launch import python


def test_paths_that_ranks_do_not_share_are_refused_and_nothing_is_lost(tmp_path):
    script = Path(__file__).with_name("local_scratch.py")
    assert python(script, tmp_path, ranks=3, timeout=120).stdout.count("finished") == 3
