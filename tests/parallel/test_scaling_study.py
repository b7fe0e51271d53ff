import os
import subprocess
from pathlib import Path

import pytest

import gnopt
from gnopt.cli.main import main
from gnopt.cli.scaling import checked_plan
from tests.launch import ROOT, python

SCRIPT = Path(__file__).with_name("scaling_study.py")
MODULE = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Embedding(9, 2), torch.nn.Flatten(), torch.nn.Linear(6, 3))

def pair():
    tokens = torch.randint(9, (48, 3), generator=torch.Generator().manual_seed(0))
    return tokens, tokens[:, 0] % 3

def batches():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*pair()), batch_size=8)
"""


def test_a_study_on_two_ranks(folder):
    assert python(SCRIPT, folder, ranks=2).stdout.count("studied") == 2


@pytest.mark.slow
def test_tables_and_modules_on_three_ranks(folder):
    pytest.importorskip("torch")
    common = 'output = "out"\nsolve.damping = 1e-3\n'
    (folder / "model.py").write_text(MODULE)
    (folder / "module.toml").write_text(
        common
        + 'model = {module = "model.py:build", loss = "cross_entropy"}\ndata.inputs = "model.py:batches"'
    )
    rows = [f"{['Ash', 'Elm'][k % 2]},{k * 7 % 11},{k * k % 13 + 0.5}\n" for k in range(24)]
    (folder / "known.csv").write_text("town,rooms,price\n" + "".join(rows))
    (folder / "table.toml").write_text(
        common + 'model.hidden = [3]\ndata = {inputs = "known.csv", target_columns = "price"}'
    )
    assert python(SCRIPT, folder, ranks=3).stdout.count("studied") == 3


def test_one_rank_is_told_how_to_launch_more(folder, capsys):
    assert main(["scaling", str(folder / "run.toml")]) == 1
    assert f"mpiexec -n 8 gnopt scaling {folder / 'run.toml'}" in capsys.readouterr().err
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("ranks", "least", "counts"), [(8, 1, [1, 2, 4, 8]), (6, 1, [1, 2, 4, 6]), (100, 24, [24, 48, 96, 100])]
)
def test_the_counts_double_up_to_all(ranks, least, counts):
    assert checked_plan(ranks, least, None, Path()).rank_counts == counts


@pytest.mark.parametrize(("least", "samples"), [(0, None), (4, None), (1, 0)])
def test_a_study_that_compares_nothing_is_refused(least, samples):
    with pytest.raises(gnopt.InputError, match=r"--min-ranks|--samples-per-rank"):
        checked_plan(4, least, samples, Path())


@pytest.mark.parametrize(
    ("arguments", "launches"),
    [
        (["a b.toml", "--min-ranks=2"], ["scaling|a b.toml|--min-ranks=2|"]),
        (["scaling", "a.toml"], ["scaling|a.toml|"]),
        (["solve", "a.toml"], [f"solve|a.toml|--set|output=runs/scaling-7/{tasks}|" for tasks in (1, 2, 3)]),
    ],
)
def test_the_batch_script_plots_unless_it_is_given_a_command(tmp_path, arguments, launches):
    srun = tmp_path / "srun"
    srun.write_text(f'#!/bin/bash\n(printf "%s|" "$@"; echo) >>"{tmp_path}/launches"\n')
    srun.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "3"}
    variables["SLURM_JOB_NUM_NODES"] = "2"
    command = ["bash", "slurm/scaling.sbatch", *arguments]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, timeout=60)
    lines = (tmp_path / "launches").read_text().splitlines()
    assert [line.partition("|-m|gnopt|")[2] for line in lines] == launches
