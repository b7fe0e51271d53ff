"""Run by test_ranks.py under mpiexec. Every rank compares the shared results with dense ones."""

import itertools
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI

import gnopt
from gnopt import nn
from tests.oracles import assert_close, dense_gauss_newton, dense_jacobian, mlp, toy

comm, folder = MPI.COMM_WORLD, Path(sys.argv[1])
rng = np.random.default_rng(0)
gnopt.parallel.wire.MESSAGE_BYTES = 4096 if comm.size > 2 else 256
gnopt.solvers.bands._PREFERRED_HEIGHT = 16
gnopt.solvers.bands._PANEL_HEIGHT = 50


def share(array):
    """Uneven shares. With three ranks or more, rank 0 has none."""
    return np.split(array, {1: [], 2: [1], 3: [0, 2], 4: [0, 1, 2]}[comm.size] * np.array(len(array) // 3))[
        comm.rank
    ]


def refused(message, action):
    with pytest.raises(gnopt.InputError, match=message):
        action()


net, X = toy()
assert gnopt.gauss_newton(net, share(X), comm=comm)[0, 0] == pytest.approx(14 / 3)

if comm.size > 1:
    refused("same samples", lambda: gnopt.gauss_newton(net, X, comm=comm))
    refused("different weights", lambda: gnopt.gauss_newton(toy(comm.rank + 1.0)[0], share(X), comm=comm))
    refused(
        r"on rank 1: X\[0, 0\] is nan",
        lambda: gnopt.gauss_newton(net, X * [1, np.nan, 2, 3][comm.rank], comm=comm),
    )
    K = gnopt.gauss_newton(net, share(X), comm=comm)
    refused("different right-hand sides", lambda: gnopt.solve(K, [comm.rank], damping=1))
    gnopt.write_jacobian(gnopt.from_jacobian([[comm.rank]]), own := folder / f"store {comm.rank}")
    refused("different stores", lambda: gnopt.open_jacobian(own, comm=comm))
    refused("different vectors", lambda: K @ np.array([1.0 + comm.rank]))
    refused("different indices", lambda: K.block([0] * comm.rank, [0]))

# A rough kernel on a line, as the Gram matrix of a stored Jacobian, has the same hierarchy on any ranks.
times = rng.random(700)
kernel = np.exp(-10 * abs(times[:, None] - times))
gnopt.write_jacobian(gnopt.from_jacobian(np.linalg.cholesky(kernel).T), folder / f"kernel {comm.rank}")
comm.Barrier()
P = gnopt.approximate(gnopt.open_jacobian(folder / "kernel 0", comm=comm), damping=1e-2, tol=1e-6)
assert_close(P @ np.eye(700), kernel + 1e-2 * np.eye(700), 1e-6)
assert max(map(max, P.ranks)) == 2


def assert_survives_saving(P, K, alone, b):
    """From all ranks to one and back, and then again without K."""
    path, own_path = folder / "P", folder / f"P of rank {comm.rank}"
    P.save(path)
    serial = gnopt.load_approximation(path, expect=alone)
    serial.save(own_path)
    assert_close(serial.solve(b), P.solve(b))
    divided = gnopt.load_approximation(own_path, expect=K)
    assert divided.total_nbytes <= 1.5 * P.total_nbytes
    assert_close(divided @ b, P @ b)
    redamped = gnopt.load_approximation(path, comm=comm).with_damping(1)
    assert_close(redamped.solve(b), serial.with_damping(1).solve(b))


assert_survives_saving(P, P.matrix, kernel, times)
few_rows = gnopt.approximate(P.matrix, damping=1e-2, method="low_rank", rank=3)  # Only rank 0 has any.
assert_survives_saving(few_rows, P.matrix, kernel, times)
with pytest.raises(gnopt.FormatError, match="stale"):
    gnopt.load_approximation(folder / "P", expect=2 * kernel, comm=comm)
with pytest.raises(FileNotFoundError):
    P.save(folder / "missing" / "P")
refused("not a saved approximation", lambda: P.save(folder / "kernel 0" / "manifest.json"))

# Bumps of compact support need landmarks. With noise added, only an interpolation has so low a rank.
bumps = np.maximum(0, 1 - 12 * abs(np.linspace(0, 1, 25)[:, None] - times))
rows = np.vstack([bumps, 0.3 * np.eye(700)])
gnopt.write_jacobian(gnopt.from_jacobian(rows), folder / f"bumps {comm.rank}")
comm.Barrier()
K = gnopt.open_jacobian(folder / "bumps 0", comm=comm)
P = gnopt.approximate(K, damping=1e-2, tol=1e-6, rank=24)
assert_close(P @ np.eye(700), rows.T @ rows + 1e-2 * np.eye(700), 1e-6)
assert_survives_saving(P, K, rows.T @ rows, times)

for number, (net, loss) in enumerate(
    [(mlp(12, 20, 3), "cross_entropy"), (mlp(12, 4, 20, last=nn.Sigmoid), "squared")]
):
    X, order = rng.standard_normal((150, 12)), net.parameters.size
    y = rng.integers(3, size=150) if loss == "cross_entropy" else rng.random((150, 20))
    K, alone = gnopt.gauss_newton(net, share(X), loss, comm=comm), gnopt.gauss_newton(net, X, loss)
    dense, b = dense_gauss_newton(net, X, loss), rng.standard_normal((order, 2))
    damped = dense + 1e-2 * np.eye(order)
    assert_close(K.gradient(share(y)), alone.gradient(y))
    assert_close(
        gnopt.hessian(net, share(X), share(y), loss, comm=comm) @ b, gnopt.hessian(net, X, y, loss) @ b
    )

    gnopt.write_jacobian(K, folder / str(number))
    stored = gnopt.open_jacobian(folder / str(number), expect=K, comm=comm)
    for matrix in (K, stored, gnopt.open_jacobian(folder / str(number), expect=alone)):
        assert_close(matrix @ b, dense @ b, 1e-12)
        assert_close(matrix.diagonal(), dense.diagonal(), 1e-12)
        assert_close(matrix[::3, 5:], dense[::3, 5:], 1e-12)
        assert_close(matrix.block("0.weight", [0]), dense[: net.named_parameters()["0.weight"].size, :1])
        assert matrix.trace() == pytest.approx(dense.trace())
    for memory_budget in (0, 40_000 * (1 + comm.rank)):  # Each rank keeps what it has room for.
        short_of_memory = gnopt.gauss_newton(net, share(X), loss, comm=comm, memory_budget=memory_budget)
        assert_close(short_of_memory.block([3, -1], [3, 60]), dense[np.ix_([3, -1], [3, 60])], 1e-12)
    assert K.trace(probes=4) == pytest.approx(alone.trace(probes=4))
    densities = [gnopt.spectral_density(matrix, probes=2, steps=6) for matrix in (K, dense)]
    assert_close(densities[0].density, densities[1].density, 1e-8)

    J = dense_jacobian(net, X[:9]).reshape(-1, order)
    tangent = gnopt.tangent_kernel(net, share(X[:9]), comm=comm)
    assert_close(tangent @ J[:, :2], J @ J.T @ J[:, :2])
    assert_close(tangent.diagonal(), (J**2).sum(axis=1))
    assert_close(tangent[:, :], J @ J.T)
    assert_close(tangent.block([-1, 2, 2, 11], slice(1, None, 2)), J[[-1, 2, 2, 11]] @ J[1::2].T)
    assert_close(gnopt.solve(tangent, J @ (J.T @ J[:, 0]) + J[:, 0], damping=1, rtol=1e-10).x, J[:, 0], 1e-7)

    methods = [
        "auto",
        "hierarchical",
        "low_rank",
        "sampled",
        "direct",
        "cg",
        "kronecker",
        "units",
        "rows",
    ]
    for matrix, method in [(K, name) for name in methods[: 9 - number]] + [
        (stored, name) for name in methods[1:4]
    ]:
        x = gnopt.solve(matrix, b, damping=1e-2, method=method, rank=40).x
        assert (np.linalg.norm(b - damped @ x, axis=0) <= 1e-6 * np.linalg.norm(b, axis=0)).all(), method
        assert all((x == theirs).all() for theirs in comm.allgather(x)), method
        P = gnopt.approximate(matrix, damping=1, method=method, rank=40).with_damping(1e-2)
        explicit, draws = P @ np.eye(order), P.sample(50)
        assert_close(explicit @ P.solve(b), b, 1e-8)
        assert P.logdet() == pytest.approx(np.linalg.slogdet(explicit)[1])
        assert np.mean(draws * P.solve(draws)) == pytest.approx(1, abs=0.1)
        # Two ranks send the smallest messages, and would take seconds over this.
        if comm.size > 2 and number == 0 and matrix is K and method not in ("auto", "cg"):
            assert_survives_saving(P, K, alone, b)
    estimate = gnopt.logdet(K, damping=1e-2, method="kronecker")
    assert abs(estimate.value - np.linalg.slogdet(damped)[1]) < 4 * estimate.error
    assert_close(gnopt.eigenpairs(K, 2)[0], np.linalg.eigvalsh(dense)[:-3:-1])

    weights, path = rng.random(150), folder / f"posterior {number}"
    post = gnopt.laplace(net, share(X), share(y), loss, sample_weights=share(weights), comm=comm)
    post.save(path)
    single = gnopt.laplace(net, X, y, loss, sample_weights=weights)
    for copy in (post, gnopt.load_posterior(path, comm=comm)):
        assert_close(copy.variance(X[:2]), single.variance(X[:2]))
        assert copy.tuned().log_evidence() == pytest.approx(single.tuned().log_evidence())
    assert all((theirs == draws).all() for draws in [post.sample(2)] for theirs in comm.allgather(draws))
    effects = gnopt.influence(net, X, y, X[:2], y[:2], loss=loss, damping=0.1)
    assert_close(
        gnopt.influence(net, share(X), share(y), X[:2], y[:2], loss=loss, damping=0.1, comm=comm),
        share(effects),
    )
    for approximation in ("full", "kronecker"):
        options = {"loss": loss, "damping": 0.1, "approximation": approximation}
        top = gnopt.influence(net, share(X), share(y), X[:2], y[:2], each=True, top=3, comm=comm, **options)
        top_alone = gnopt.influence(net, X, y, X[:2], y[:2], each=True, top=3, **options)
        assert (top.indices == top_alone.indices).all()
        assert top.error == pytest.approx(top_alone.error, abs=0.01)
        assert_close(
            np.asarray(gnopt.self_influence(net, share(X), share(y), comm=comm, **options)),
            share(np.asarray(gnopt.self_influence(net, X, y, **options))),
        )

    for options in [{"method": "direct"}, {"method": "direct", "batch_size": 60, "weight_decay": 1e-3}]:
        together = gnopt.train(net, share(X), share(y), loss, max_iterations=4, comm=comm, **options)
        assert together.loss == pytest.approx(
            gnopt.train(net, X, y, loss, max_iterations=4, **options).loss, rel=1e-7
        )

net = mlp(6, 5, 3)
X = np.random.default_rng(1).standard_normal((900, 6))
weights = X[:, 0] ** 2
alone = gnopt.gauss_newton(net, X, "cross_entropy", sample_weights=weights).sampled(0.2)
for own in (share(np.arange(900)), np.arange(comm.rank, 900, comm.size)):
    K = gnopt.gauss_newton(net, X[own], "cross_entropy", sample_weights=weights[own], comm=comm)
    estimate = K.sampled(0.2)
    assert estimate.samples == alone.samples < 900
    assert set(own[estimate.indices]) == set(own) & set(alone.indices)
    assert estimate.error == pytest.approx(alone.error)
    assert_close(estimate[:, :], alone[:, :])

with (  # A block of right-hand sides, with the leading rows.
    mock.patch("gnopt.solvers.block_cg._LEAST_WORK", 0),
    mock.patch("gnopt.solvers.auto._exact_candidates", return_value=[]),
):
    K = gnopt.gauss_newton(net, share(X), "cross_entropy", comm=comm)
    b = np.random.default_rng(2).standard_normal((K.shape[0], 9))
    damped = gnopt.gauss_newton(net, X, "cross_entropy")[:, :] + 1e-4 * np.eye(K.shape[0])
    for method in ("auto", "cg"):
        assert_close(damped @ gnopt.solve(K, b, damping=1e-4, method=method, rank=1500).x, b, 1e-5)

with mock.patch("gnopt.solvers.mixed_precision._LEAST_HOST_WORK", 0):  # A solve in float32.
    K = gnopt.gauss_newton(net, share(X), "cross_entropy", comm=comm)
    damped = gnopt.gauss_newton(net, X, "cross_entropy")[:, :] + 1e-3 * np.eye(K.shape[0])
    b = np.ones(K.shape[0])
    solution = gnopt.solve(K, b, damping=1e-3, method="sampled", rank=40)
    assert np.linalg.norm(b - damped @ solution.x) <= 1e-6 * np.linalg.norm(b)
    single_bytes = solution.preconditioner.total_nbytes
    assert_close(solution.preconditioner @ solution.preconditioner.solve(b), b, 1e-8)
    assert comm.allreduce(solution.preconditioner.nbytes) == 2 * single_bytes

net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(8, 3))
X = rng.standard_normal((30, 1, 6, 6))
assert_close(gnopt.gauss_newton(net, share(X), comm=comm)[:, :], gnopt.gauss_newton(net, X)[:, :])

# Epochs take the same batches for any number of ranks, so a checkpoint of one rank's goes on with several.
labels = rng.integers(0, 3, len(X))
labels[::7] = -100
options = {"epochs": 2.5, "batch_size": 8, "weight_decay": 1e-3, "finish": 1}
path = folder / "epochs.safetensors"
alone = gnopt.train(net, X, labels, "cross_entropy", **options)
if comm.rank == 0:
    gnopt.train(
        net, X, labels, "cross_entropy", checkpoint=path, callback=lambda _, entry: entry.iteration, **options
    )
for checkpoint in (None, path):
    run = gnopt.train(
        net, share(X), share(labels), "cross_entropy", checkpoint=checkpoint, comm=comm, **options
    )
    assert len(set(comm.allgather(run.network.parameters.tobytes()))) == 1
    assert_close(run.network.parameters, alone.network.parameters, 1e-4)
is_last = comm.rank == comm.size - 1
run = gnopt.train(
    net, share(X), share(labels), "cross_entropy", epochs=9, interrupt=lambda: is_last, comm=comm
)
assert run.message == "the run was interrupted"

X, W = (scipy.sparse.random_array((12, 9), density=0.3, rng=rng) for _ in range(2))
U, V, sharded = rng.random((12, 2)), rng.random((9, 2)), gnopt.ShardedProducts(comm)
is_mine = np.add.outer(np.arange(12) // 6, np.arange(9) // 5) % comm.size == comm.rank
own = {id(M): scipy.sparse.csr_array(M.toarray() * is_mine) for M in (X, W)}
calls = [
    ("weighted_squared_loss", X, W if form[0] == "p" else None, form)
    for form in ("observed", "none", "post", "pre")
]
calls += [
    ("weighted_cross_entropy", X, 0.1),
    ("weighted_sigmoid", W, True, True),
    ("weighted_unary", W, "exp", True),
    ("sampled_product", W),
]
calls += [
    call
    for side in ("left", "right")
    for call in [("weighted_matmul", W, side, True), ("residual_matmul", X, side, W)]
]
for (name, M, *options), is_split in itertools.product(calls, itertools.product([False, True], repeat=2)):
    factors = [gnopt.RowShard(share(F)) if split else F for F, split in zip((U, V), is_split, strict=True)]
    found = getattr(sharded, name)(own[id(M)], *factors, *(own.get(id(option), option) for option in options))
    expected = getattr(gnopt.kernels, name)(M, U, V, *options)
    if scipy.sparse.issparse(found):
        found, expected = found.toarray(), expected.toarray() * is_mine
    assert_close(found, share(expected) if "matmul" in name and is_split[options[0] == "left"] else expected)

(folder / f"rank {comm.rank} finished").touch()
