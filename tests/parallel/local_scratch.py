"""Run by test_sharing.py on three ranks. The last has another working folder, as on node-local scratch."""

import io
import os
import shutil
import socket
import sys
import threading
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from gnopt import sharing
from gnopt.cli.main import main
from gnopt.matrices.store import writer
from gnopt.parallel import communicator
from tests.cli.classifier import assert_solved, write_experiment
from tests.oracles import assert_close, dense_gauss_newton, mlp

world = MPI.COMM_WORLD
comm = communicator(world)
shared = Path(sys.argv[1])
is_elsewhere = comm.rank == 2
is_first_here = comm.rank != 1
scratch = shared / ("there" if is_elsewhere else "here")
scratch.mkdir(exist_ok=True)
os.chdir(scratch)
sharing.PATIENCE_SECONDS = 0.1

net = mlp(5, 6, 3)
X = np.random.default_rng(0).standard_normal((600, 5))
y = X[:, :3]
own = slice(comm.rank, None, comm.size)
K = gnopt.gauss_newton(net, X[own], comm=comm)


def contents():
    world.Barrier()
    found = {path: path.is_dir() or path.read_bytes() for path in scratch.rglob("*")}
    world.Barrier()
    return found


def assert_names_the_cause(message, path):
    assert f"{path} is not on a file system that all ranks share" in message, message
    assert f"rank 2 on host {socket.gethostname()}" in message, message


def refused(path, action):
    before = contents()
    with pytest.raises(gnopt.InputError) as caught:
        action()
    assert_names_the_cause(str(caught.value), path)
    assert contents() == before


def on_each_scratch(action):
    world.Barrier()
    if is_first_here:
        action()
    world.Barrier()


def save_all(inputs):
    alone = gnopt.gauss_newton(net, inputs)
    gnopt.write_jacobian(alone, "store")
    gnopt.approximate(alone, damping=1, method="diagonal").save("P")
    gnopt.laplace(net, inputs, y, approximation="diagonal").save("posterior")


def assert_writers_refused():
    refused("store", lambda: gnopt.write_jacobian(K, "store"))
    refused(".", lambda: P.save("P"))
    refused(".", lambda: posterior.save("posterior"))
    for length in ({"max_iterations": 1}, {"epochs": 1}):
        refused("a/b", lambda o=length: gnopt.train(net, X[own], y[own], checkpoint="a/b/c", comm=comm, **o))


def assert_readers_refused():
    refused("store/manifest.json", lambda: gnopt.open_jacobian("store", comm=comm))
    refused("P", lambda: gnopt.load_approximation("P", comm=comm))
    refused("posterior", lambda: gnopt.load_posterior("posterior", comm=comm))


# Nothing is there, then files for some ranks, then stale ones for the others, then equal copies.
P = gnopt.approximate(K, damping=1, method="diagonal")
posterior = gnopt.laplace(net, X[own], y[own], approximation="diagonal", comm=comm)
assert_writers_refused()
on_each_scratch(lambda: is_elsewhere or save_all(X))
assert_readers_refused()
on_each_scratch(lambda: is_elsewhere and save_all(2 * X))
assert_readers_refused()
assert_writers_refused()
on_each_scratch(lambda: is_elsewhere and shutil.copytree(shared / "here", scratch, dirs_exist_ok=True))
assert_close(gnopt.open_jacobian("store", comm=comm)[:, :], dense_gauss_newton(net, X))
assert_close(gnopt.load_approximation("P", comm=comm) @ np.ones(K.shape[0]), P @ np.ones(K.shape[0]))
assert_close(gnopt.load_posterior("posterior", comm=comm).variance(X[:2]), posterior.variance(X[:2]))
assert_writers_refused()


# Copies of one size and date, which differ only in their last byte.
def write_twin():
    Path("twin").write_bytes(bytes(300_000) + bytes([is_elsewhere]))
    os.utime("twin", (0, 0))


on_each_scratch(write_twin)
refused("twin", lambda: sharing.require_same_files(["twin"], comm))

# A shared file is not read through, and neither check gathers.
with mock.patch.object(comm.wire, "call", wraps=comm.wire.call) as call:
    sharing.require_same_files([shared / "here" / name for name in ("twin", "P", "absent")], comm)
    sharing.require_shared_folder(shared, comm)
assert sorted(made.args[0] for made in call.call_args_list) == ["Allreduce"] * 3 + ["bcast"] * 2

# A file that a cache shows late is waited for.
with mock.patch.object(sharing, "PATIENCE_SECONDS", 60):
    on_each_scratch(lambda: Path("early" if is_elsewhere else "late").write_text("same"))
    if is_elsewhere:
        threading.Timer(0.3, os.rename, ["early", "late"]).start()
    sharing.require_same_files(["late"], comm)

# A store of many blocks takes no more calls than one of few.
calls = []
for block_bytes in (1 << 20, 1 << 11):
    writer.BLOCK_BYTES = (block_bytes, block_bytes)
    calls_before = comm.traffic.calls
    store = gnopt.write_jacobian(K, shared / f"blocks of {block_bytes}")
    calls.append(comm.traffic.calls - calls_before)
assert len(store.blocks) > 10 * len(store.panels)
assert calls[1] <= calls[0]


def command_refused(path, *arguments):
    before = contents()
    with redirect_stderr(io.StringIO()) as errors:
        assert main(list(arguments)) == 1
    (message,) = "".join(world.allgather(errors.getvalue())).splitlines()
    assert_names_the_cause(message, path)
    assert contents() == before


# The command line. Each scratch folder gets a copy of the experiment, and then one file is changed.
output = f"--set=output={shared / 'out'}"
on_each_scratch(lambda: comm.rank == 0 and write_experiment(scratch))
command_refused("run.toml", "solve", "run.toml", output)
on_each_scratch(lambda: is_elsewhere and shutil.copytree(shared / "here", scratch, dirs_exist_ok=True))
for command in ("train", "jacobian", "solve"):
    command_refused("out", command, "run.toml")
command_refused("runs/demo", "demo")
for name in ("run.toml", "images.gz", "labels", "weights.safetensors", "b.npy"):
    content = Path(name).read_bytes()
    on_each_scratch(
        lambda name=name, content=content: is_elsewhere and Path(name).write_bytes(content + b" ")
    )
    command_refused(name, "solve", "run.toml", output, "--set=solve.right_hand_side=b.npy")
    on_each_scratch(lambda name=name, content=content: Path(name).write_bytes(content))
assert not (shared / "out").exists()
assert main(["solve", "run.toml", output]) == 0
assert_solved(shared)
print("finished")
