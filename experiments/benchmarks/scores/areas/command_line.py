"""``gnopt solve`` from files to a file, without Python's start-up, beside a script that does the same."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from gnopt import nn
from gnopt.cli.main import main
from scores.areas.solve import DAMPING, RTOL, residual_check
from scores.contest import Contest
from scores.models import classifier
from scores.plain import KeptGraphs, conjugate_gradients
from scores.rows import row

EXPERIMENT = """
output = "out"
model = {{ weights = "net.safetensors", loss = "cross_entropy", dtype = "{dtype}" }}
data = {{ inputs = "{inputs}" }}
solve = {{ damping = {damping}, rtol = {rtol}, right_hand_side = "b.npy", reuse = false }}
"""


@row("gnopt solve", ["X.npy", "X.csv"], sizes=("large",))
def solve(case):
    model = classifier(case._replace(variant="MLP network"), is_iterated=True)
    precise = model.in_float64
    b = case.normal("b", model.size).astype(float)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = folder / case.variant
        if inputs.suffix == ".csv":
            pd.DataFrame(precise.X).add_prefix("x").to_csv(inputs, index=False)
        else:
            np.save(inputs, model.X)
        np.save(folder / "b.npy", b)
        nn.save(model.given, folder / "net.safetensors")
        experiment = folder / "experiment.toml"
        experiment.write_text(
            EXPERIMENT.format(dtype=case.dtype, inputs=inputs.name, damping=DAMPING, rtol=RTOL)
        )

        def own():
            with contextlib.redirect_stdout(io.StringIO()):
                main(["solve", str(experiment)])
            return np.load(folder / "out" / "solution.npy")

        def script():
            X = pd.read_csv(inputs).to_numpy() if inputs.suffix == ".csv" else np.load(inputs)
            graphs = KeptGraphs(precise.module, torch.tensor(X, dtype=torch.float64), None)
            x = conjugate_gradients(graphs.product, torch.from_numpy(b), DAMPING, RTOL)
            np.save(folder / "x.npy", x)
            return x

        graphs = precise.graphs()
        check = residual_check(lambda x: graphs.product(torch.from_numpy(x)), b)
        return Contest(own, {"CG on PyTorch's kept graphs": script}, check, model.note).score()
