"""An experiment with enough samples that every rank writes part of its store, and its results on one rank."""

import numpy as np

import gnopt
from gnopt import nn
from gnopt.cli.main import main
from tests.oracles import assert_close, dense_gauss_newton, mlp
from tests.parallel.cluster import record

ITERATIONS = 5
EXPERIMENT = f"""
output = "alone"
data = {{inputs = "X.npy", targets = "y.npy"}}
solve = {{damping = 1e-3, rtol = 1e-10}}
train = {{max_iterations = {ITERATIONS}, weight_decay = 1e-3}}

[model]
layers = ["dense 6 30", "relu", "dense 30 3"]
weights = "start.safetensors"
loss = "cross_entropy"
"""


class Study:
    def __init__(self, folder):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((1000, 6))
        net = mlp(6, 30, 3)
        np.save(folder / "X.npy", X)
        np.save(folder / "y.npy", rng.integers(3, size=len(X)))
        nn.save(net, folder / "start.safetensors")
        self.file = folder / "run.toml"
        self.file.write_text(EXPERIMENT)
        self._dense = dense_gauss_newton(net, X, "cross_entropy")
        self._alone = folder / "alone"
        for command in ("train", "solve"):
            assert main([command, str(self.file)]) == 0

    def arguments(self, output):
        return [self.file, f"--set=output={output}"]

    def assert_stored(self, output):
        assert_close(gnopt.open_jacobian(output / "jacobian")[:, :], self._dense)

    def assert_solved(self, output):
        assert_close(np.load(output / "solution.npy"), np.load(self._alone / "solution.npy"), 1e-6)

    def assert_trained(self, output):
        assert len(losses(output)) == ITERATIONS + 1
        assert_close(losses(output), losses(self._alone), 1e-8)
        ours, theirs = (nn.load(folder / "model.safetensors") for folder in (output, self._alone))
        assert_close(ours.parameters, theirs.parameters, 1e-6)


def history(output):
    return record(output, "run-train.json")["results"]["training"]


def losses(output):
    return np.array([entry["value"] for entry in history(output)])
