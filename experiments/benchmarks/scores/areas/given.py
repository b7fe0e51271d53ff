"""Products and entries of matrices that are given by a Jacobian, or by a function for their blocks."""

import numpy as np
import scipy.sparse

import gnopt
from scores.contest import Contest
from scores.matrices import dense_jacobian, kernel_entries, sparse_jacobian, whole
from scores.rows import row

JACOBIANS = {"dense from_jacobian": dense_jacobian, "sparse from_jacobian": sparse_jacobian}
BLOCK_SIDES = {"small": 64, "large": 512}


def contest_on(J, own, peer):
    library = "SciPy" if scipy.sparse.issparse(J) else "NumPy"
    return Contest(own, {library: peer}, note=f"{J.shape[0]:,} × {J.shape[1]:,}")


@row("K·v", JACOBIANS)
def product(case):
    J = JACOBIANS[case.variant](case)
    K = gnopt.from_jacobian(J)
    v = case.normal("v", J.shape[1])
    return contest_on(J, lambda: K @ v, lambda: J.T @ (J @ v))


@row("K·V of 16 columns", JACOBIANS)
def products(case):
    J = JACOBIANS[case.variant](case)
    K = gnopt.from_jacobian(J)
    V = case.normal("V", J.shape[1], 16)
    return contest_on(J, lambda: K @ V, lambda: J.T @ (J @ V))


@row("a block", JACOBIANS)
def block(case):
    J = JACOBIANS[case.variant](case)
    K = gnopt.from_jacobian(J)
    rows, cols = case.generator("block").integers(J.shape[1], size=(2, BLOCK_SIDES[case.size]))
    if scipy.sparse.issparse(J):
        J = J.tocsc()
        return contest_on(J, lambda: K.block(rows, cols), lambda: (J[:, rows].T @ J[:, cols]).toarray())
    J = np.asfortranarray(J)
    return contest_on(J, lambda: K.block(rows, cols), lambda: J[:, rows].T @ J[:, cols])


@row("making K and its diagonal", JACOBIANS)
def diagonal(case):
    """K is a snapshot, so the peer takes a copy too."""
    J = JACOBIANS[case.variant](case)

    def by_squares():
        copy = J.copy()
        if scipy.sparse.issparse(J):
            return copy.power(2).sum(0)
        return np.einsum("ij,ij->j", copy, copy)

    return contest_on(J, lambda: gnopt.from_jacobian(J).diagonal(), by_squares)


@row("making K and a first K·v", ["from_entries"])
def first_product_from_entries(case):
    entries, order = kernel_entries(case)
    v = case.normal("v", order)
    peers = {"NumPy": lambda: whole(entries, order) @ v}
    return Contest(lambda: gnopt.from_entries(entries, order) @ v, peers, note=f"order {order:,}")


@row("a later K·v", ["from_entries"])
def product_from_entries(case):
    entries, order = kernel_entries(case)
    K = gnopt.from_entries(entries, order)
    dense = whole(entries, order)
    v = case.normal("v", order)
    return Contest(lambda: K @ v, {"NumPy": lambda: dense @ v}, note=f"order {order:,}")
