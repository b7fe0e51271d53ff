from pathlib import Path

import pytest

import gnopt
from gnopt import launcher
from tests.cli.classifier import DENSE, assert_solved
from tests.launch import MPIS, python
from tests.oracles import assert_close

both = pytest.mark.parametrize("mpi", MPIS)


@pytest.mark.parametrize(
    ("mpi", "ranks"),
    [
        ("mpich", 2),
        ("openmpi", 3),
        *(pytest.param("mpich", ranks, marks=pytest.mark.slow) for ranks in (1, 3, 4)),
        *(pytest.param("openmpi", ranks, marks=pytest.mark.slow) for ranks in (1, 2, 4)),
    ],
)
def test_ranks_agree_with_dense_answers(ranks, mpi, tmp_path):
    # The script sends many tiny messages. MPICH's sleep at each is needed only if ranks share a core.
    sleeps = str(int(ranks > len(launcher.visible_cores())))
    script = Path(__file__).with_name("on_every_rank.py")
    python(script, tmp_path, ranks=ranks, mpi=mpi, MPIR_CVAR_ENABLE_HEAVY_YIELD=sleeps)
    assert len(list(tmp_path.glob("rank * finished"))) == ranks


def test_ranks_that_round_differently_get_the_same_bits():
    python(Path(__file__).with_name("unequal_rounding.py"), ranks=2)


def test_modules_on_ranks_agree_with_dense_answers(tmp_path):
    pytest.importorskip("peft")
    script = Path(__file__).with_name("modules_on_every_rank.py")
    assert python(script, tmp_path, ranks=2, OMP_NUM_THREADS="1").stdout.count("finished") == 2


def test_ranks_agree_on_the_noise_and_on_saturation():
    python(Path(__file__).with_name("posterior_on_every_rank.py"), ranks=3)


@pytest.mark.parametrize("ranks", [2, 4, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (1, 3))])
def test_counts_follow_the_cost_model(ranks):
    assert python(Path(__file__).with_name("cost_model.py"), ranks=ranks).stdout.count("as modelled") == ranks


@pytest.mark.parametrize("mpi", ["mpich", pytest.param("openmpi", marks=pytest.mark.slow)])
def test_every_command(mpi, folder):
    python("-m", "gnopt", "demo", "--output", folder / "demo", ranks=2, mpi=mpi)
    for command in ("train", "jacobian", "spectrum", "solve"):
        settings = ["--set=train.max_iterations=2", "--set=spectrum.ranks=[4]"]
        assert not python("-m", "gnopt", command, folder / "run.toml", *settings, ranks=3, mpi=mpi).stderr
    assert_solved(folder)
    assert_close(gnopt.open_jacobian(folder / "out" / "jacobian")[:, :], DENSE)


def test_serial_use_never_loads_mpi(tmp_path):
    code = "import sys; from gnopt.cli.main import main; assert not main(sys.argv[1:])"
    result = python("-c", f"{code}; assert 'mpi4py' not in sys.modules", "demo", "--output", tmp_path)
    assert "true residual" in result.stdout
    assert "solve (hierarchical)" in result.stderr
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")


def test_separate_worlds_are_fatal():
    result = python("-m", "gnopt", "demo", check=False, SLURM_STEP_NUM_TASKS="2")
    assert result.returncode == 1
    assert "the launcher started 2 ranks, but MPI sees 1" in result.stderr


@both
def test_the_launcher_of_another_mpi_is_fatal(mpi, tmp_path):
    library = next(other for other in MPIS if other != mpi)
    result = python(
        "-m", "gnopt", "demo", ranks=2, mpi=mpi, cwd=tmp_path, check=False, timeout=60, library=library
    )
    assert result.returncode
    assert launcher.REMEDY in result.stderr
    assert not list(tmp_path.iterdir())


@both
@pytest.mark.parametrize("place", ["gnopt.curvature.panel.Panel.gram_diagonal", "gnopt.solvers.cg.iterate"])
def test_an_exception_on_one_rank_ends_a_command_with_one_error(mpi, place, folder):
    """The first place is inside a block that the ranks leave together, and the second is not."""
    code = f"""
import sys, gnopt.cli.main
if gnopt.launcher.launched()[1] == 1:
    {place} = lambda *_, **options: 1 / 0
sys.exit(gnopt.cli.main.main(sys.argv[1:]))
"""
    result = python(
        "-c",
        code,
        "solve",
        folder / "run.toml",
        "--set=solve.method=diagonal",
        ranks=3,
        mpi=mpi,
        check=False,
        timeout=60,
    )
    assert result.returncode
    assert result.stderr.count("gnopt: error") == result.stderr.count("ZeroDivisionError") == 1
    assert "on rank 1" in result.stderr


@both
def test_an_exception_in_a_users_program_ends_every_rank(mpi):
    code = """
import gnopt
from mpi4py.MPI import COMM_WORLD as comm
K = gnopt.gauss_newton(gnopt.nn.Sequential(gnopt.nn.Dense(1, 1)), [[comm.rank]], comm=comm)
1 / comm.rank, K.diagonal()
"""
    result = python("-c", code, ranks=2, mpi=mpi, check=False, timeout=60)
    assert result.returncode
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("variables", "rivals", "neighbours", "threads"),
    [
        ({}, 4, 4, 16),
        ({}, 1, 4, 64),
        ({}, 100, 100, 1),
        ({"SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 2}, 1, 1, 8),
        ({"SLURM_CPUS_ON_NODE": 8}, 4, 4, 2),
        ({"SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 2, "SLURM_STEP_NUM_TASKS": 1}, 1, 1, 2),
    ],
)
def test_threads_fit_the_allotted_cores(variables, rivals, neighbours, threads, monkeypatch):
    monkeypatch.setattr(launcher, "visible_cores", lambda: set(range(64)))
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    assert launcher.allotted_threads(rivals, neighbours) == threads


def test_the_default_budget_is_that_of_the_allocation():
    code = (
        "import gnopt, numpy as np; gnopt.approximate(gnopt.from_jacobian(np.ones((1, 4000))), "
        "damping=1, method='direct')"
    )
    result = python("-c", code, check=False, SLURM_MEM_PER_CPU="100", SLURM_CPUS_ON_NODE="2")
    assert "needs 128 MB, but max_bytes is 105 MB" in result.stderr
