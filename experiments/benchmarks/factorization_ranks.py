"""A factorisation of 10 million cells on 1 rank and on 2, with one thread a rank. Run it without mpiexec.

Each case prints the seconds, the gain, and the objective on each number of ranks. In Python the time is that
of the call, and the ranks start with a random split of the cells. On the command line it is the process's.
All the cases together take about seven minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse

import gnopt

NOISE = 0.3
GIVEN = {"rank": 8, "regularization": 1.0}

# The shape for 10 million cells, how much the first rows and columns are favoured, and the settings.
CASES = {
    "tall": ((100_000, 20_000), 0, GIVEN),
    "wide, skewed": ((20_000, 100_000), 1, GIVEN | {"biases": True, "max_iterations": 3}),
    "square, sparse": ((500_000, 500_000), 0, GIVEN | {"rank": 4, "max_iterations": 3}),
    "logistic": ((100_000, 20_000), 1, GIVEN | {"loss": "logistic", "max_iterations": 4}),
    "poisson": ((100_000, 20_000), 1, GIVEN | {"loss": "poisson", "max_iterations": 4}),
    "automatic": ((100_000, 20_000), 0, {"rank": 2}),
    "command line": ((100_000, 20_000), 0, GIVEN),
}


def ratings(case, cells):
    """Random cells of a matrix of the case's rank, with noise. Fewer cells have a smaller shape."""
    shape, skew, settings = CASES[case]
    shape = [round(side * cells / 1e7) for side in shape]
    rng = np.random.default_rng(0)
    rows, cols = ((side * rng.random(cells) ** (1 + skew)).astype(np.int32) for side in shape)
    X = scipy.sparse.csr_array((np.ones(cells), (rows, cols)), shape)
    U, V = (rng.standard_normal((side, settings["rank"])) for side in shape)
    X.data[:] = 1
    if settings.get("loss") == "poisson":
        X.data[:] = rng.poisson(gnopt.kernels.sampled_product(X, U**2, V**2).data)
    elif settings.get("loss") == "logistic":
        X.data[:] = gnopt.kernels.sampled_product(X, U, V).data > rng.logistic(size=X.nnz)
    else:
        X.data[:] = gnopt.kernels.sampled_product(X, U, V).data + NOISE * rng.standard_normal(X.nnz)
    return X.tocoo()


def load_kernels(case):
    """A first fit compiles the kernels or loads them, which must not count against the first timing."""
    gnopt.factorize(np.eye(10), **CASES[case][2] | {"max_iterations": 1, "regularization": 1})


def fit_on_ranks(case, cells):
    """What each rank runs."""
    from mpi4py.MPI import COMM_WORLD as comm

    X = ratings(case, cells)
    is_own = np.random.default_rng(1).integers(comm.size, size=X.nnz) == comm.rank
    X = scipy.sparse.coo_array((X.data[is_own], (X.row[is_own], X.col[is_own])), X.shape)
    load_kernels(case)
    comm.Barrier()
    start = time.perf_counter()
    fit = gnopt.factorize(X, **CASES[case][2], comm=comm)
    if comm.rank == 0:
        print(json.dumps([time.perf_counter() - start, fit.loss]))


def launch(ranks, *arguments):
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | one_thread, stdout=subprocess.PIPE, check=True).stdout


def in_python(case, cells):
    for ranks in (1, 2):
        yield json.loads(launch(ranks, __file__, case, "--cells", cells, "--as-rank"))


def on_the_command_line(case, cells):
    load_kernels(case)
    X = ratings(case, cells)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with open(folder / "ratings.csv", "w") as file:
            file.write("user,item,rating\n")
            file.writelines(map("{},{},{:.4f}\n".format, X.row.tolist(), X.col.tolist(), X.data.tolist()))
        lines = ['output = "out"', "[factorization]", 'ratings = "ratings.csv"']
        lines += [f"{key} = {json.dumps(value)}" for key, value in CASES[case][2].items()]
        (folder / "fit.toml").write_text("\n".join(lines))
        for ranks in (1, 2):
            start = time.perf_counter()
            launch(ranks, "-m", "gnopt", "train", folder / "fit.toml")
            seconds = time.perf_counter() - start
            yield seconds, json.loads((folder / "out" / "run.json").read_text())["results"]["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--cells", type=int, default=10_000_000)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        fit_on_ranks(options.cases[0], options.cells)
        return
    print(f"{'':<16}{'1 rank':>9}{'2 ranks':>9}{'gain':>7}{'objective on 1':>20}{'on 2':>20}")
    for case in options.cases:
        measure = on_the_command_line if case == "command line" else in_python
        (alone, objective_alone), (together, objective_together) = measure(case, options.cells)
        times = f"{alone:>7.1f} s{together:>7.1f} s{alone / together:>6.2f}×"
        print(f"{case:<16}{times}{objective_alone:>20.12g}{objective_together:>20.12g}", flush=True)


if __name__ == "__main__":
    main()
