"""Building an approximation P of K + λI, and using it."""

import numpy as np
import scipy.linalg
import torch
from curvlinops import EKFACLinearOperator

import gnopt
from scores.contest import Contest, require_at_most, require_close
from scores.matrices import kernel_entries, whole
from scores.models import classifier
from scores.rows import row

DAMPING = 1e-2


def cholesky(entries, order):
    damped = whole(entries, order) + DAMPING * np.eye(order)
    return scipy.linalg.cho_factor(damped.T, overwrite_a=True, check_finite=False)


@row("kronecker, built and applied", ["MLP network", "MLP module"])
def kronecker(case):
    model = classifier(case, is_iterated=True)
    v = case.normal("v", model.size)

    def own():
        return gnopt.approximate(model.matrix(), damping=DAMPING, method="kronecker") @ v

    def by_curvlinops():
        form = model.curvlinops(EKFACLinearOperator, fisher_type="type-2", separate_weight_and_bias=False)
        return form @ torch.from_numpy(v) + DAMPING * torch.from_numpy(v)

    exact = model.matrix() @ v + DAMPING * v

    def check(own, peer):
        require_at_most(np.linalg.norm(own - exact), 1.1 * np.linalg.norm(peer.numpy() - exact), "the error")

    return Contest(own, {"curvlinops": by_curvlinops}, check, model.note)


@row("low_rank, built and applied", ["from_entries"])
def low_rank(case):
    """The peer is randomly pivoted Cholesky, a column at a time."""
    entries, order = kernel_entries(case, small=(500, 1000), large=(10_000, 20_000))
    rank = 64
    v = case.normal("v", order)
    everything = np.arange(order)

    def own():
        K = gnopt.from_entries(entries, order)
        return gnopt.approximate(K, damping=DAMPING, method="low_rank", rank=rank) @ v - DAMPING * v

    def by_pivoting():
        rng = np.random.default_rng(0)
        factor = np.zeros((rank, order))
        runs = np.array_split(everything, order // 16)
        left = np.concatenate([entries(run, run).diagonal() for run in runs]).astype(float)
        for step in range(rank):
            pivot = rng.choice(order, p=left / left.sum())
            column = entries([pivot], everything)[0] - factor[:step, pivot] @ factor[:step]
            factor[step] = column / np.sqrt(column[pivot])
            left = np.maximum(left - factor[step] ** 2, 0)
        return factor @ v @ factor

    some = everything[:: order // 200]
    exact = entries(some, everything) @ v

    def check(own, peer):
        # The errors of two random choices of pivots differ by up to this factor.
        require_at_most(
            np.linalg.norm(own[some] - exact), 4 * np.linalg.norm(peer[some] - exact), "the error"
        )

    return Contest(own, {"NumPy": by_pivoting}, check, f"order {order:,}, rank {rank}")


@row("hierarchical, built and inverted", ["from_entries"], dtypes=("float64",))
def hierarchical(case):
    """In float32 the entries are too coarse for an inverse that agrees."""
    entries, order = kernel_entries(case, small=(1000, 1500), large=(3000, 4000))
    b = case.normal("b", order)

    def own():
        return gnopt.approximate(gnopt.from_entries(entries, order), damping=DAMPING, tol=1e-8).solve(b)

    peers = {"LAPACK": lambda: scipy.linalg.cho_solve(cholesky(entries, order), b)}
    return Contest(own, peers, lambda own, peer: require_close(own, peer, 1e-3), f"order {order:,}")


@row("direct, P.solve of 16 columns", ["from_entries"])
def factor_solve(case):
    entries, order = kernel_entries(case)
    P = gnopt.approximate(gnopt.from_entries(entries, order), damping=DAMPING, method="direct")
    factor = cholesky(entries, order)
    B = case.normal("B", order, 16)
    peers = {"LAPACK": lambda: scipy.linalg.cho_solve(factor, B, check_finite=False)}
    return Contest(lambda: P.solve(B), peers, note=f"order {order:,}")
