import pytest

from tests.parallel.cluster import started_cluster
from tests.parallel.study import Study


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def cluster():
    with started_cluster() as started:
        yield started


@pytest.fixture(scope="session")
def overrunning(study, cluster, tmp_path_factory):
    """Jobs that would run past their time limits, by script, each with its output folder.

    Slurm looks at the limits every 30 s, and these are so short that its next look brings the warning. The
    jobs wait for that while other tests run.
    """
    jobs = {}
    for script, limit in [("train", ["--time=2"]), ("jacobian", ["--time=2", "--signal=B:USR1@120"])]:
        output = tmp_path_factory.mktemp(script)
        job = cluster.submit_held_up(*limit, f"slurm/{script}.sbatch", *study.arguments(output))
        jobs[script] = (job, output)
    return jobs
