"""Run under mpiexec by test_factorization_ranks.py. Each fit on the ranks is held against one rank's."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from mpi4py import MPI

import gnopt
from gnopt.backend import placed, to_host
from gnopt.cli.experiment import RatingsDialect
from gnopt.cli.main import main
from gnopt.cli.ratings import read_ratings
from gnopt.parallel import communicator
from gnopt.problems.factorization.share import divided
from gnopt.text import streams, table
from tests.oracles import assert_close
from tests.standin import MODULES

comm = communicator(MPI.COMM_WORLD)
rng = np.random.default_rng(0)
is_last = comm.rank == comm.size - 1
pytest.MonkeyPatch().setattr("gnopt.problems.factorization.share._FEW_COLUMNS", 0)

SPLITS = {
    "rows": lambda X: X.row * comm.size // X.shape[0],
    "columns": lambda X: X.col * comm.size // X.shape[1],
    "every k-th": lambda X: np.arange(X.nnz) % comm.size,
    "random": lambda X: rng.integers(comm.size, size=X.nnz),
    "all on the last": lambda X: np.full(X.nnz, comm.size - 1),
}


def ratings(shape, loss="squared"):
    """Rows of very different lengths, the first of them empty, and values that include zeros."""
    signal = rng.random((shape[0], 2)) @ rng.random((2, shape[1]))
    values = (rng.random(shape) < signal) if loss == "logistic" else rng.poisson(5 * signal)
    places = np.nonzero(rng.random(shape) < np.linspace(0, 1.5, shape[0])[:, None])
    return scipy.sparse.coo_array((values[places] * 1.0, places), shape)


def part(X, owners):
    is_own = owners == comm.rank
    return scipy.sparse.coo_array((X.data[is_own], (X.row[is_own], X.col[is_own])), X.shape)


def assert_same_fit(fit, alone):
    assert fit.loss == pytest.approx(alone.loss, rel=1e-8)
    assert fit.regularization == pytest.approx(alone.regularization, rel=1e-10)
    assert fit.bias_regularization == pytest.approx(alone.bias_regularization, rel=1e-10)
    assert len(fit.history) == len(alone.history)
    arrays = []
    for name in ("U", "V", "row_offsets", "column_offsets", "offset"):
        arrays.append(to_host(getattr(fit, name)))
        np.testing.assert_allclose(arrays[-1], getattr(alone, name), atol=1e-6)
    assert len(set(comm.gather((*(array.tobytes() for array in arrays), *fit.history)))) == 1


# Every split, with every loss
cases = [
    ((30, 17), "rows", {"regularization": 0.5}),
    ((17, 30), "rows", {"regularization": 0.5, "biases": True}),
    ((30, 17), "columns", {"loss": "logistic", "regularization": 0.3, "biases": True}),
    ((17, 30), "every k-th", {"loss": "poisson", "regularization": 0.3}),
    ((30, 17), "all on the last", {"regularization": 0}),
    ((17, 30), "random", {"biases": True}),
]
for number, (shape, split, options) in enumerate(cases):
    X = ratings(shape, options.get("loss"))
    owners = SPLITS[split](X)
    weights = own_weights = None
    if number % 2:
        weights = scipy.sparse.coo_array((rng.uniform(0.5, 2, X.nnz), X.coords), shape)
        own_weights = part(weights, owners)
    alone = gnopt.factorize(X, 2, weights=weights, max_iterations=4, **options)
    fit = gnopt.factorize(part(X, owners), 2, weights=own_weights, max_iterations=4, comm=comm, **options)
    assert_same_fit(fit, alone)

    dense = np.asarray(alone.matrix)
    b = rng.standard_normal(len(dense))
    assert_close(np.asarray(fit.matrix), dense, 1e-5)
    assert_close(fit.matrix.diagonal(), dense.diagonal(), 1e-5)
    assert_close(fit.matrix @ b, dense @ b, 1e-5)
    assert comm.total(fit.matrix.jacobian.shape[0]) == X.nnz + len(dense)
for method in ("auto", "units", "rows", "direct"):
    solution = gnopt.solve(fit.matrix, b, damping=1, method=method, rtol=1e-8)
    assert_close(solution.x, np.linalg.solve(dense + np.eye(len(b)), b), 1e-5)

# A whole matrix gets its singular values shrunk. The smallest leaves a rank without rows or columns.
for shape, rank in [((9, 7), 3), ((1, 2), 1)]:
    A = 3 * rng.standard_normal(shape) + 2
    left, values, right = np.linalg.svd(A)
    own = np.where(rng.integers(comm.size, size=shape) == comm.rank, A, np.nan)
    fit = gnopt.factorize(own, rank, regularization=0.1, tol=1e-9, comm=MPI.COMM_WORLD)
    assert_close(fit.U @ fit.V.T, left[:, :rank] * (values[:rank] - 0.1) @ right[:rank], 1e-6)

X = ratings((30, 17))
own = part(X, SPLITS["rows"](X))

# Rows and cells are both divided evenly, although the rows are sorted by their length.
share, _ = divided(comm, own.tocsr(), None)
assert abs(share.cells.nnz - X.nnz / comm.size) < X.shape[1]
assert len(share.rows) <= -(-X.shape[0] // comm.size)

fit = gnopt.factorize(own, 2, regularization=0, callback=lambda at: is_last and at.iteration == 1, comm=comm)
assert (len(fit.history), fit.message) == (2, "the callback asked to stop")


def calls_of_a_step(most_iterations):
    """The MPI calls in a fit of one step, whose conjugate gradients take exactly so many iterations."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gnopt.optimize.systems._MOST_ITERATIONS", most_iterations)
        call = comm.wire.call
        patch.setattr(comm.wire, "call", lambda name, *rest: calls.append(name) or call(name, *rest))
        gnopt.factorize(own, 2, regularization=0, max_iterations=1, comm=comm)
    return calls


shorter, longer = calls_of_a_step(1), calls_of_a_step(2)
assert len(longer) - len(shorter) == longer.count("Allreduce") - shorter.count("Allreduce") == 4


def on_last(wrong, right):
    return wrong if is_last else right


def fails(entry):
    raise gnopt.InputError("the callback failed")


first_cell = scipy.sparse.coo_array(([0.0], (X.row[:1], X.col[:1])), X.shape)
shared = f"is given by both rank 0 and rank {comm.size - 1}"
for change, message in [
    ({"ratings": X}, "given by both rank 0 and rank 1; each rank must pass only its own cells"),
    ({"ratings": on_last(first_cell, own)}, rf"ratings\[{X.row[0]}, {X.col[0]}\] {shared}"),
    ({"ratings": on_last(first_cell, own).T}, rf"ratings\[{X.col[0]}, {X.row[0]}\] {shared}"),
    ({"ratings": on_last(np.ones((5, 17)), own)}, "different shapes of ratings"),
    (
        {"ratings": on_last(np.full(X.shape, np.inf), own)},
        rf"on rank {comm.size - 1}: ratings\[.*must be finite",
    ),
    ({"ratings": scipy.sparse.coo_array(X.shape)}, "no observed cell"),
    ({"weights": np.zeros(X.shape)}, "not all be zero"),
    ({"rank": on_last(3, 2)}, "different values of rank"),
    ({"regularization": on_last(None, 1)}, "different values of regularization"),
    ({"seed": comm.rank}, "different seeds"),
    ({"callback": on_last(fails, None)}, "the callback failed"),
]:
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.factorize(**{"ratings": own, "rank": 2, "regularization": 1} | change, comm=comm)

# Files, in turns of a few lines
table._CHUNK_ROWS = 32
table._CHUNKS_IN_A_TURN = 1
streams._BLOCK_CHARACTERS = 100
path = Path(sys.argv[1]) / "ratings"
values = rng.normal(3, 1, X.nnz).round(3)
lines = [f"u{X.row[k]},film {X.col[k]},{values[k]}\n" for k in rng.permutation(X.nnz)]


def save(write, *content, **options):
    def to_file():
        with open(path, "wb") as file:
            write(file, *content, **options)

    comm.gather(None)  # The last file has been read.
    comm.on_first(to_file)


def save_lines(lines, packed=bytes):
    save(lambda file: file.write(packed("".join(lines).encode())))


def assert_divided(expected=None, **settings):
    whole = read_ratings(path, RatingsDialect(**settings))
    own = read_ratings(path, RatingsDialect(**settings), comm)
    assert (own.users, own.items) == (whole.users, whole.items)
    assert 0 < own.matrix.nnz < 0.7 * whole.matrix.nnz
    assert comm.total(own.matrix.nnz) == whole.matrix.nnz
    assert np.array_equal(comm.sum(own.matrix.toarray()), whole.matrix.toarray())
    assert expected is None or np.array_equal(whole.matrix.toarray(), expected)


def assert_refused_alike(message):
    with pytest.raises(gnopt.GnoptError, match=message) as alone:
        read_ratings(path)
    with pytest.raises(type(alone.value)) as together:
        read_ratings(path, comm=comm)
    assert str(together.value).endswith(str(alone.value))


save_lines(["user,item,rating\n", *lines[:50], "\n" * 200, "# a remark\n", *lines[50:]], gzip.compress)
assert_divided()
save_lines(['{},"{}\nthe sequel",{}'.format(*line.split(",")) for line in lines])
assert_divided()
save_lines(line.replace("\n", ["\r", "\r\n"][len(line) % 2]) for line in lines)
assert_divided()
long_name = '"' + "and so on\n" * 40 + '"'
save_lines([*lines[:240], f"u1,{long_name},3\n", *lines[240:]])
assert_divided()
save_lines([*lines, "the end\n"])
assert_divided(skip_last_rows=1)
save_lines(["user,item,rating\n", *(f'"{k}",{line}' for k, line in enumerate(lines))])
assert_divided()

subtotal = sum(float(line.split(",")[2]) for line in lines[:170])
for line, message in [
    (lines[3], "line 171: .* duplicate"),
    ("u1,film 99,four\n", "line 171 .* not a finite number"),
    ("U20,film 99,4\n", "line 171 .* 'u20' came before"),
    (",film 99,4\n", "line 171 .* id is empty"),
    ("u1,film 99,881250949\n", "line 171 .* timestamp"),
    (f"Subtotal,films,{subtotal:.3f}\n", "line 171 is the sum"),
]:
    save_lines([*lines[:170], line, *lines[170:]])
    assert_refused_alike(message)

for layout in ("coo", "csr", "csc"):
    save(scipy.sparse.save_npz, X.asformat(layout))
    assert_divided(X.toarray())
A = rng.standard_normal((9, 9)).round(2)
for matrix, symmetry in [(A[:7], "general"), (A + A.T, "symmetric"), (A - A.T, "skew-symmetric")]:
    for stored in (matrix, scipy.sparse.coo_array(matrix)):
        save(scipy.io.mmwrite, stored, symmetry=symmetry)
        assert_divided(matrix)
save_lines(["%%MatrixMarket matrix coordinate real general\n", "2 2 2\n", "1 1 5\n"])
assert_refused_alike("has 1 entries, but its header gives 2")
for line, message in [("61 1 5", "out of bounds"), (f"60 1 {10**30}", "out of range")]:
    header = ["%%MatrixMarket matrix coordinate integer general", "% a remark", "60 1 60"]
    entries = [f"{row} 1 5" for row in range(1, 60)]
    save_lines("\r\n".join([*header, *entries[:50], line, *entries[50:]]))
    assert_refused_alike(f"in the entry '{line}': .* {message}")

save_lines(lines)
experiment = path.with_name("fit.toml")
settings = (
    'output = "out"\n[factorization]\nratings = "ratings"\nrank = 2\nregularization = 1\nmax_iterations = 3'
)
comm.on_first(lambda: experiment.write_text(settings))
assert main(["train", str(experiment)]) == 0
saved = gnopt.load_factors(path.with_name("out") / "factors.safetensors")
whole = read_ratings(path)
alone = gnopt.factorize(whole.matrix, 2, regularization=1, max_iterations=3)
assert (saved.users, saved.items) == (whole.users, whole.items)
assert_close(np.r_[saved.U, saved.V], np.r_[alone.U, alone.V], 1e-6)

# On a device, a wide matrix's cells pass through the host on their way to their owners.
sys.modules.update(MODULES)
options = {"rank": 2, "regularization": 0.5, "biases": True, "max_iterations": 1}
on_device = placed(own.T, MODULES["cupy"])
assert_same_fit(
    gnopt.factorize(on_device, weights=own.T, comm=comm, **options),
    gnopt.factorize(X.T, weights=X.T, **options),
)

print("passed", flush=True)
