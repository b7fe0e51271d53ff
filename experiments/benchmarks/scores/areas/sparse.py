"""Products with UVᵀ at a sparse matrix's cells, beside PyTorch's ``sampled_addmm``."""

from functools import lru_cache

import torch
from torch_sparse_jobs import sparse_jobs

from gnopt import kernels
from scores.contest import TOLERANCES, Contest, require_close
from scores.matrices import ratings
from scores.rows import row


@lru_cache(1)
def operands(case):
    """X, U and V with positive entries, and the same for PyTorch, which is also given Xᵀ."""
    rows, cols, cells, rank = case.draw(
        "sparse",
        small=[(200, 600), (100, 400), (3000, 10_000), (4, 16)],
        large=[(20_000, 60_000), (5000, 20_000), (600_000, 1_200_000), (12, 48)],
    )
    X = ratings(case, (rows, cols), cells)
    U = abs(case.normal("U", rows, rank))
    V = abs(case.normal("V", cols, rank))
    return (X, U, V), (torch_matrix(X), torch_matrix(X.T.tocsr()), torch.from_numpy(U), torch.from_numpy(V))


def torch_matrix(X):
    return torch.sparse_csr_tensor(X.indptr, X.indices, X.data, X.shape, check_invariants=False)


def contest(case, own, peer):
    """``own`` takes X, U and V, and ``peer`` takes X, Xᵀ, U and V."""
    arrays, tensors = operands(case._replace(row="", variant=""))
    X, U, _ = arrays

    def check(own, peer):
        require_close(own, peer, TOLERANCES[case.dtype])

    note = f"{X.shape[0]:,} × {X.shape[1]:,}, {X.nnz:,} cells, rank {U.shape[1]}"
    return Contest(lambda: own(*arrays), {"PyTorch": lambda: peer(*tensors)}, check, note)


def at_cells(X, U, V):
    return torch.sparse.sampled_addmm(X, U, V.T, beta=0).values()


@row("weighted_squared_loss")
def squared_loss(case):
    return contest(case, kernels.weighted_squared_loss, lambda *tensors: sparse_jobs(*tensors)["loss"]())


@row("residual_matmul", ["left", "right"])
def residual_product(case):
    side = case.variant
    return contest(
        case,
        lambda *arrays: kernels.residual_matmul(*arrays, side),
        lambda *tensors: sparse_jobs(*tensors)[side](),
    )


@row("weighted_matmul")
def weighted_product(case):
    def peer(X, _, U, V):
        quotients = torch.sparse.sampled_addmm(X, U, V.T, beta=0)
        torch.div(X.values(), quotients.values(), out=quotients.values())
        return quotients @ V

    return contest(case, lambda *arrays: kernels.weighted_matmul(*arrays, "right", divide=True), peer)


@row("sampled_product")
def sampled_product(case):
    return contest(
        case,
        lambda *arrays: kernels.sampled_product(*arrays).data,
        lambda X, _, U, V: X.values() * at_cells(X, U, V),
    )


@row("weighted_sigmoid")
def sigmoid(case):
    return contest(
        case,
        lambda *arrays: kernels.weighted_sigmoid(*arrays).data,
        lambda X, _, U, V: X.values() * at_cells(X, U, V).sigmoid(),
    )


@row("weighted_cross_entropy")
def cross_entropy(case):
    return contest(
        case, kernels.weighted_cross_entropy, lambda X, _, U, V: X.values() @ at_cells(X, U, V).log()
    )
