"""Run under mpiexec: the hierarchy on all ranks, and on all but one, beside dense algebra and one rank's."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from tests.oracles import assert_close, mlp

world = MPI.COMM_WORLD
folder = Path(sys.argv[1])
DAMPING = 0.1


def counted(K, action, *arguments):
    before = K.comm.traffic.calls
    result = action(*arguments)
    return result, K.comm.traffic.calls - before


def assert_as_on_one_rank(P, alone, comm):
    K = P.matrix
    V = np.random.default_rng(1).standard_normal((K.shape[0], 2))
    most_calls = 3 + 2 * math.ceil(math.log2(comm.size))
    for operation in (
        lambda P: P.apply(V),
        lambda P: P.apply_inverse(V),
        lambda P: P.draw(np.random.default_rng(2), 2),
    ):
        result, calls = counted(K, operation, P)
        assert calls <= most_calls
        assert_close(result, operation(alone), 1e-8)
        assert len(set(comm.allgather(result.tobytes()))) == 1
    assert P.ranks == alone.ranks
    assert P.logdet() == pytest.approx(alone.logdet(), rel=1e-9)


def check_network(widths, comm, **options):
    """Return P on these ranks, and the same loaded on one."""
    X = np.random.default_rng(0).random((40, widths[0]))
    X[:, 0] = 0  # K then has zero columns.
    net = mlp(*widths, activation=gnopt.nn.Tanh)
    K = gnopt.gauss_newton(net, X[comm.rank :: comm.size], comm=comm)
    P = gnopt.approximate(K, damping=DAMPING, method="hierarchical", **options)
    alone = gnopt.approximate(gnopt.gauss_newton(net, X), damping=DAMPING, method="hierarchical", **options)
    identity = np.eye(K.shape[0])
    assert_close(P @ identity, alone @ identity, 1e-8)

    # Rounding breaks ties between pivots, and so only the very same tree gives the same draws.
    P.save(folder / "P")
    loaded = gnopt.load_approximation(folder / "P")
    assert_as_on_one_rank(P, loaded, comm)
    assert_as_on_one_rank(P.with_damping(1), loaded.with_damping(1), comm)
    return P, loaded


# A deep tree that is not complete, built on all the ranks and loaded on fewer
P, alone = check_network((30, 8, 3), world, rank=2)
assert len(P.ranks) >= 8
assert len(P.ranks[0]) < 2 ** (len(P.ranks) - 1)
assert max(world.allgather(P.nbytes)) <= 1.2 * P.total_nbytes / world.size
fewer = world.Split(world.rank == 0)
assert_as_on_one_rank(gnopt.load_approximation(folder / "P", comm=fewer), alone, fewer)

# More ranks than leaves
P, _ = check_network((20, 6, 2), world, tol=1e-10)
assert len(P.ranks[0]) < world.size
identity = np.eye(P.shape[0])
assert_close(P.solve(P.matrix @ identity + DAMPING * identity), identity, 1e-6)

# A stored Jacobian whose K is zero between far points, and so is ordered by landmarks
points = np.random.default_rng(3).random(400)
kernel = np.maximum(0, 1 - 10 * abs(points[:, None] - points))
if world.rank == 0:
    gnopt.write_jacobian(gnopt.from_jacobian(np.linalg.cholesky(kernel).T), folder / "store")
world.Barrier()
P = gnopt.approximate(
    gnopt.open_jacobian(folder / "store", comm=fewer), damping=DAMPING, method="hierarchical", tol=1e-6
)
assert_close(P @ np.eye(400), kernel + DAMPING * np.eye(400), 1e-5)
print("finished")
