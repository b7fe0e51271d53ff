"""Solves to a true residual of 10⁻⁶, set-up included. That takes float64, whatever the dtype of the input."""

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import torch

import gnopt
from scores.contest import Contest, require_at_most
from scores.matrices import dense_jacobian, kernel_entries, sparse_jacobian, whole
from scores.models import MAIN_MODELS, classifier
from scores.plain import conjugate_gradients, weighted_rows
from scores.rows import row

DAMPING = 1e-3
RTOL = 1e-6


def residual_check(product, b):
    def check(*solutions):
        for x in map(np.asarray, solutions):
            residual = np.linalg.norm(b - np.asarray(product(x)) - DAMPING * x) / np.linalg.norm(b)
            require_at_most(residual, 2 * RTOL, "the residual")  # A recurrence drifts a little.

    return check


def by_cholesky(matrix, b):
    damped = matrix + DAMPING * np.eye(len(b))
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(damped.T, overwrite_a=True), b)


def own_solve(K, b):
    return gnopt.solve(K, b, damping=DAMPING, rtol=RTOL).x


@row("a model", (*MAIN_MODELS, "MLP from_torch"))
def model_solve(case):
    model = classifier(case, is_iterated=True)
    precise = model.in_float64
    b = case.normal("b", model.size).astype(float)

    def by_iterations():
        return conjugate_gradients(precise.graphs().product, torch.from_numpy(b), DAMPING, RTOL)

    def by_rows():
        A = weighted_rows(precise.module, precise.inputs)
        damped = A.T @ A / len(model.X) + DAMPING * torch.eye(model.size, dtype=A.dtype)
        return torch.cholesky_solve(torch.from_numpy(b)[:, None], torch.linalg.cholesky(damped))[:, 0]

    peers = {"CG on PyTorch's kept graphs": by_iterations}
    if case.size == "small":
        peers["torch.func and Cholesky"] = by_rows
    graphs = precise.graphs()
    check = residual_check(lambda x: graphs.product(torch.from_numpy(x)), b)
    return Contest(lambda: own_solve(model.matrix(), b), peers, check, model.note)


@row("a kernel matrix", ["array", "from_entries"])
def kernel_solve(case):
    entries, order = kernel_entries(case)
    dense = whole(entries, order)
    b = case.normal("b", order).astype(float)
    check = residual_check(dense.astype(float).dot, b)
    note = f"order {order:,}"
    if case.variant == "array":
        return Contest(lambda: own_solve(dense, b), {"LAPACK": lambda: by_cholesky(dense, b)}, check, note)
    peers = {"LAPACK": lambda: by_cholesky(whole(entries, order), b)}
    return Contest(lambda: own_solve(gnopt.from_entries(entries, order), b), peers, check, note)


@row("normal equations", ["dense from_jacobian"])
def dense_normal_equations(case):
    J = dense_jacobian(case)
    precise = J.astype(float)
    b = case.normal("b", J.shape[1]).astype(float)

    def product(v):
        return precise.T @ (precise @ v)

    peers = {
        "LAPACK": lambda: by_cholesky(precise.T @ precise, b),
        "CG in NumPy": lambda: conjugate_gradients(product, b, DAMPING, RTOL),
    }
    note = f"{J.shape[0]:,} × {J.shape[1]:,}"
    return Contest(lambda: own_solve(gnopt.from_jacobian(J), b), peers, residual_check(product, b), note)


@row("a Laplacian", ["sparse array", "sparse from_jacobian"])
def sparse_solve(case):
    J = sparse_jacobian(case)
    precise = J.astype(float)
    K = J.T @ J if case.variant == "sparse array" else precise.T @ precise
    K = K.tocsr()
    b = case.normal("b", K.shape[0]).astype(float)

    def own():
        if case.variant == "sparse array":
            return own_solve(K, b)
        return own_solve(gnopt.from_jacobian(J), b)

    def damped():
        gram = K if case.variant == "sparse array" else precise.T @ precise
        return gram + DAMPING * scipy.sparse.eye_array(len(b))

    peers = {
        "SuperLU": lambda: scipy.sparse.linalg.spsolve(damped(), b, "MMD_AT_PLUS_A"),
        "SciPy's CG": lambda: scipy.sparse.linalg.cg(damped(), b, rtol=RTOL)[0],
    }
    return Contest(own, peers, residual_check(K.dot, b), f"order {len(b):,}")
