"""Matrices that users give directly, with shapes drawn from the seed."""

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist


def kernel_entries(case, small=(200, 400), large=(1500, 2200)):
    """``block(rows, cols)`` of a Matérn 3/2 kernel on points of a ring, and its order."""
    (order,) = case.draw("kernel", small=[small], large=[large])
    angles = case.generator("points").uniform(0, 2 * np.pi, order)
    points = 10 * np.column_stack([np.cos(angles), np.sin(angles)])

    def block(rows, cols):
        distances = cdist(points[rows], points[cols]).astype(case.dtype, copy=False)
        return (1 + distances) * np.exp(-distances)

    return block, order


def whole(block, order):
    return block(np.arange(order), np.arange(order))


def dense_jacobian(case):
    """J with columns of falling size."""
    rows, cols = case.draw("J", small=[(1000, 2000), (100, 200)], large=[(6000, 10_000), (700, 1100)])
    return case.normal("J", rows, cols) / np.sqrt(rows * np.arange(1, cols + 1, dtype=case.dtype))


def sparse_jacobian(case):
    """The weighted differences between the neighbours in a grid, so that JᵀJ is a Laplacian."""
    height, width = case.draw("grid", small=[(30, 50), (30, 50)], large=[(120, 180), (120, 180)])

    def differences(length):
        return scipy.sparse.eye_array(length - 1, length, k=1) - scipy.sparse.eye_array(length - 1, length)

    down = scipy.sparse.kron(differences(height), scipy.sparse.eye_array(width))
    across = scipy.sparse.kron(scipy.sparse.eye_array(height), differences(width))
    J = scipy.sparse.vstack([down, across])
    weights = case.generator("edges").lognormal(0, 0.5, J.shape[0])
    return scipy.sparse.csr_array(scipy.sparse.diags_array(weights) @ J, dtype=case.dtype)


def ratings(case, shape, cells):
    """A sparse matrix with about this many cells, at random, whose values lie between 1 and 2."""
    rng = case.generator("cells")
    rows, cols = np.divmod(np.unique(rng.integers(shape[0] * shape[1], size=cells)), shape[1])
    values = 1 + rng.random(len(rows), case.dtype)
    return scipy.sparse.csr_array((values, (rows.astype(np.int32), cols.astype(np.int32))), shape)
