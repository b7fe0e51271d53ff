"""The batch scripts, with stand-ins for srun and scontrol, for what a real Slurm does only now and then."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.launch import ROOT

WARN_THE_SCRIPT = 'trap "exit {}" USR1; sleep 0.3; kill -USR1 $PPID; for _ in $(seq 99); do sleep 0.05; done'


def submit(folder, script, srun, *arguments, **variables):
    """The script's exit status, and what it asked of scontrol."""
    for name, body in {"srun": srun, "scontrol": f'echo "$@" >>"{folder}/asked"'}.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "asked").touch()
    variables |= {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "TMPDIR": str(folder)}
    command = ["bash", f"slurm/{script}.sbatch", *arguments]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | variables, timeout=120).returncode
    assert not list(folder.glob("tmp.*"))
    return status, (folder / "asked").read_text()


@pytest.mark.parametrize(
    ("srun", "status", "is_requeued"),
    [
        ("exit 75", 75, True),
        (WARN_THE_SCRIPT.format(137), 75, True),
        (WARN_THE_SCRIPT.format(143), 75, True),
        (WARN_THE_SCRIPT.format(0), 0, False),
        (WARN_THE_SCRIPT.format(1), 1, False),
        ("exit 137", 137, False),
    ],
)
def test_only_a_stop_is_requeued(tmp_path, srun, status, is_requeued):
    assert submit(tmp_path, "train", srun, "run.toml") == (status, "requeue 7\n" * is_requeued)


@pytest.mark.parametrize(("restarts", "asked"), [("0", "requeue 7\n"), ("20", "")])
def test_a_warned_store_is_requeued_but_not_for_ever(tmp_path, restarts, asked):
    srun = "[[ $* == *jacobian* ]] || exit 0; sleep 0.3; kill -USR1 $PPID; sleep 0.3"
    assert submit(tmp_path, "jacobian", srun, "run.toml", SLURM_RESTART_COUNT=restarts) == (0, asked)


def test_each_run_of_a_job_gives_mpich_a_new_step_number(tmp_path):
    submit(tmp_path, "solve", f'echo "${{@: -1}}" >>"{tmp_path}/steps"', "run.toml", SLURM_RESTART_COUNT="2")
    assert (tmp_path / "steps").read_text().split() == ["true", "true", "run.toml"]


def test_requeueing_has_an_end(tmp_path):
    assert submit(tmp_path, "train", "exit 75", "run.toml", SLURM_RESTART_COUNT="20") == (75, "")


def test_a_stop_that_only_the_ranks_heard_of_is_requeued_though_srun_reports_a_kill(tmp_path):
    np.save(tmp_path / "X.npy", np.eye(2))
    (tmp_path / "run.toml").write_text(
        'output = "out"\nmodel.layers = ["dense 2 2"]\ndata = {inputs = "X.npy", targets = "inputs"}'
    )
    code = "import sys, gnopt.cli.main as m; m.commands.stop_requested = lambda: True; m.main(sys.argv[1:])"
    srun = f'"{sys.executable}" -c "{code}" "${{@: -2}}"; exit 137'
    assert submit(tmp_path, "train", srun, tmp_path / "run.toml") == (75, "requeue 7\n")


def test_gpus_are_not_hidden_and_arguments_stay_text(tmp_path):
    srun = f'printf "%s\\n" "$@" >"{tmp_path}/words"'
    awkward = "a b; $(echo c) *.toml"
    assert submit(tmp_path, "gpu", srun, "solve", awkward)[0] == 0
    assert {"--gpu-bind=none", awkward} <= set((tmp_path / "words").read_text().splitlines())
    array = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_JOB_ID": "7"}
    assert submit(tmp_path, "sweep", srun, "solve", awkward, "key", awkward, **array)[0] == 0
    assert {awkward, f"key={awkward}"} <= set((tmp_path / "words").read_text().splitlines())
