"""A real Slurm on two hosts, which slurm.sh builds from namespaces, and the jobs on it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.launch import ROOT, lacking, mpi_environment

HERE = Path(__file__).parent
PROTOCOLS = {"mpich": "pmi2", "openmpi": "pmix"}

_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
_PRIVATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_ONLY_TCP = {
    "UCX_TLS": "self,tcp",
    "FI_PROVIDER": "tcp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
}
"""The hosts have one kernel, from which an MPI might conclude that they can share memory."""

_PATIENCE_SECONDS = 240
"""Ample for a job on a busy machine, and within pytest's time-out, so that a hang is told as such."""

_UNDER_WAY = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED"}


@contextmanager
def started_cluster():
    if not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "munged", "ip", "unshare")):
        lacking("Slurm; install slurm-wlm, munge and iproute2")
    if subprocess.run([*_PRIVATE, "true"], capture_output=True).returncode:
        lacking("the right to make namespaces, in which the test's Slurm runs")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        os.chmod(home, 0o755)
        command = [*_PRIVATE, "bash", HERE / "slurm.sh", home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | {"PATH": _PATH}, text=True, **pipes) as process:
            try:
                assert process.stdout.readline() == "ready\n"
                yield Cluster(process, Path(home))
            finally:
                process.stdin.close()
                try:
                    process.wait(5)
                finally:
                    process.kill()


class Cluster:
    """``scratch`` is a folder of which host1 and host2 each have their own."""

    def __init__(self, process, home):
        self.scratch = home / "scratch"
        self._home = home
        self._inside = ["nsenter", f"--target={process.pid}", "--net", "--mount", f"--wd={ROOT}"]
        self._variables = _ONLY_TCP | {
            "PATH": _PATH,
            "SLURM_CONF": str(home / "slurm.conf"),
            "GNOPT_VENV": sys.prefix,
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(self.scratch),
        }
        # The scripts run "$GNOPT_VENV/bin/python" -m gnopt, and this Python runs held_up.py in gnopt's place.
        python = home / "held-up" / "bin" / "python"
        python.parent.mkdir(parents=True)
        python.write_text(f'#!/bin/bash\nexec "{sys.executable}" "{HERE / "held_up.py"}" "${{@:3}}"\n')
        python.chmod(0o755)

    def run(self, *command, mpi="mpich", **variables):
        """Run a command on the controller, and return its output."""
        environment = mpi_environment(mpi) | self._variables | {"GNOPT_MPI": PROTOCOLS[mpi]} | variables
        environment.pop("OMP_NUM_THREADS", None)
        done = subprocess.run(
            [*self._inside, *map(str, command)], env=environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **options):
        """Start a job on both hosts, and return its number."""
        log = [f"--output={self._home}/%A.out", "--open-mode=append"]
        return self.run("sbatch", "--parsable", "--nodes=2", *log, *arguments, **options)

    def submit_held_up(self, *arguments, hosts=("host1", "host2"), runs=1):
        """Start a job whose ranks on these hosts come to a halt in the middle of each of its first runs."""
        variables = {"HELD_HOSTS": " ".join(hosts), "HELD_RUNS": str(runs), "HELD_NOTES": str(self._home)}
        return self.submit(*arguments, GNOPT_VENV=str(self._home / "held-up"), **variables)

    def held_ranks(self, job, count):
        """The process ids, on their own host, of the job's ranks, once so many have come to a halt."""

        def ids():
            return [note.name.rpartition("-")[2] for note in self._home.glob(f"held-{job}-*")]

        wait_for(lambda: len(ids()) >= count or not self.is_under_way(job))
        assert len(ids()) == count, self.log(job)
        return ids()

    def tallies(self, job):
        """For each rank of a held-up job, the iterations or blocks that it has finished in all runs."""
        return [len(tally.read_text()) for tally in sorted(self._home.glob(f"tally-{job}-*"))]

    def tcp_peers(self, host, process):
        """The names of the hosts to which a process on this host has TCP connections."""
        sockets = self.on_host(host, "ss", "--tcp", "--resolve", "--processes", "state", "established")
        own = [line.split() for line in sockets.splitlines() if f"pid={process}," in line]
        return {peer.partition(":")[0] for _received, _sent, _local, peer, _users in own}

    def on_host(self, host, *command):
        return self.run("srun", "--quiet", f"--nodelist={host}", *command)

    def log(self, job):
        return (self._home / f"{job}.out").read_text()

    def restarts(self, job):
        return int(self.run("scontrol", "show", "job", job).partition("Restarts=")[2].split()[0])

    def is_under_way(self, job):
        return bool(self._states(job) & _UNDER_WAY)

    def finish(self, job, state="COMPLETED", seconds=_PATIENCE_SECONDS):
        """The job's output, once it has left the queue in this state."""
        wait_for(lambda: not self.is_under_way(job), seconds)
        assert self._states(job) == {state}, self.log(job)
        return self.log(job)

    def _states(self, job):
        return set(self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").split())

    def cable_bytes(self):
        """What host2's Ethernet has carried so far, both ways."""
        (link,) = json.loads(self.run("ip", "-json", "-statistics", "link", "show", "cable2"))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def wait_for(condition, seconds=_PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def record(output, name="run.json"):
    return json.loads((output / name).read_text())
