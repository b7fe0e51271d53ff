"""Run under mpiexec: the cost model of docs/scaling.md beside counted multiply-adds and bytes."""

import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI

import gnopt
from experiments import cost_model
from gnopt.kernels import chain
from tests.oracles import mlp

comm, rng = MPI.COMM_WORLD, np.random.default_rng(0)
n, R, r, widths = 600, comm.size, 384, (80, 24, 8)
K = gnopt.gauss_newton(mlp(*widths, activation=gnopt.nn.Tanh), rng.random((n, 80))[comm.rank :: R], comm=comm)
p, c, w = cost_model.Network.of(*widths)
v = rng.random(p)


def sent(action):
    before = K.comm.traffic.array_bytes
    action()
    return K.comm.traffic.array_bytes - before


def band(rows):
    return (R > 1) * min(256, rows / 2 / R)


def counted(a, b, out=None):
    result = np.matmul(a, b, out=out)
    multiply_adds.append(result.size * a.shape[-1])
    return result


multiply_adds, chain.product, chain.stacked_product = [], counted, counted
assert sent(lambda: K @ v) == 8 * p * (R > 1)
assert sum(multiply_adds) == n / R * c
assert sent(lambda: K[:30, 50:90]) == 8 * 30 * 40 * (R > 1)

# Compiling a kernel takes memory too, so another K uses them first, in case Numba has not cached them.
for method, rank in [("low_rank", r), ("sampled", r), ("hierarchical", 32)]:
    gnopt.approximate(K.with_parameters(K.network.parameters), damping=1e-9, method=method, rank=rank)

for method, numbers in [
    ("low_rank", r * (p + r + band(r))),
    ("sampled", r * (w + r + band(r))),
    ("direct", p * (p + band(p))),
    ("hierarchical", None),
]:
    tracemalloc.start()
    P = gnopt.approximate(K, damping=1e-9, method=method, rank=r if numbers else 32)
    traced, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    shared = 0
    if method == "hierarchical":
        nodes = [node for level in P._tree.levels for node in level.nodes if len(node.rest)]
        numbers = sum(len(node.rest) * (len(node.rest) + 2 * len(node.skeleton)) for node in nodes)
        crossing = [
            len(node.skeleton)
            for level, above in zip(P._tree.levels, P._tree.levels[1:], strict=False)
            for number, node in enumerate(level.nodes)
            if level.owners[number] != above.owners[number // 2]
        ]
        exchanged, shared = p + 2 * sum(crossing), 5 * p
        assert numbers <= 3 * 32 * p
        assert exchanged <= 2 * p
    else:
        exchanged = cost_model.inverse_messages(method, p, r, is_refined=True).numbers
    assert P.nbytes == pytest.approx(8 * (numbers / R + shared), rel=0.1), method
    assert traced < 1.1 * P.nbytes + 1e6, method
    assert sent(lambda P=P: P.solve(v)) == 8 * exchanged * (R > 1), method
    del P
print("as modelled")
