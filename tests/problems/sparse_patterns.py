"""Seeded sparse Jacobians with the structures that users bring."""

import numpy as np
import scipy.sparse


def from_columns(columns, count, rng):
    """Return a random matrix whose row i has entries in ``columns[i]``."""
    rows, width = columns.shape
    starts = np.arange(0, columns.size + 1, width)
    A = scipy.sparse.csr_array((rng.standard_normal(columns.size), columns.ravel(), starts), (rows, count))
    A.sum_duplicates()
    return A


def scene(rng, cameras=6, points=150, views=4, window=None):
    """Two rows for each view of a point, by cameras of six parameters, which come first."""
    window = window or cameras
    offsets = rng.random((points, window)).argsort(axis=1)[:, :views]
    camera_of = (rng.integers(cameras, size=(points, 1)) + offsets).ravel() % cameras
    point_of = np.repeat(np.arange(points), views)
    columns = [6 * camera_of[:, None] + np.arange(6), 6 * cameras + 3 * point_of[:, None] + np.arange(3)]
    return from_columns(np.repeat(np.hstack(columns), 2, axis=0), 6 * cameras + 3 * points, rng)


def differences(*sides):
    """The differences along the edges of a mesh. A constant is in their null space."""
    parts = []
    for axis, side in enumerate(sides):
        along = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
        before = scipy.sparse.eye_array(int(np.prod(sides[:axis])))
        after = scipy.sparse.eye_array(int(np.prod(sides[axis + 1 :])))
        parts.append(scipy.sparse.kron(scipy.sparse.kron(before, along, "csr"), after, "csr"))
    return scipy.sparse.vstack(parts, "csr")


def poisson(*sides):
    edges = differences(*sides)
    return scipy.sparse.csr_array(edges.T @ edges + 0.01 * scipy.sparse.eye_array(edges.shape[1]))


def random_graph(rng, rows=1500, count=500):
    return from_columns(rng.integers(count, size=(rows, 4)), count, rng)


def crossed_effects(rng, rows=1500, people=400, items=20):
    """An intercept, and an effect for each person and item. Two directions are free."""
    columns = np.c_[
        np.zeros(rows, int), 1 + np.arange(rows) % people, 1 + people + rng.integers(items, size=rows)
    ]
    return (from_columns(columns, 1 + people + items, rng) != 0).astype(float)


def shuffled(A, rng):
    return scipy.sparse.csr_array(A[rng.permutation(A.shape[0])][:, rng.permutation(A.shape[1])])


def with_dense_row(A):
    return scipy.sparse.vstack([A, np.ones((1, A.shape[1]))], "csr")


def with_dense_column(A, rng):
    return scipy.sparse.hstack([rng.standard_normal((A.shape[0], 1)), A], "csr")


def with_empty_lines(A):
    return scipy.sparse.block_diag([A, scipy.sparse.csr_array((2, 3))], "csr")


PATTERNS = {
    "scene": scene,
    "shuffled scene": lambda rng: shuffled(scene(rng), rng),
    "shared focal length": lambda rng: with_dense_column(scene(rng), rng),
    "points seen once": lambda rng: scene(rng, views=1),
    "chain of cameras": lambda rng: scene(rng, cameras=40, points=130, window=4),
    "separate fits": lambda rng: scipy.sparse.csr_array(shuffled(scene(rng)[:, 36:], rng)),
    "crossed effects": crossed_effects,
    "band": lambda rng: differences(400),
    "plane mesh": lambda rng: differences(24, 25),
    "mesh in space": lambda rng: differences(8, 8, 9),
    "dense row": lambda rng: with_dense_row(differences(24, 25)),
    "empty lines": lambda rng: with_empty_lines(scene(rng)),
    "random graph": random_graph,
    "underdetermined": lambda rng: random_graph(rng, rows=200),
    "square band": lambda rng: poisson(400),
    "square mesh": lambda rng: poisson(20, 21),
    "shuffled square mesh": lambda rng: shuffled(poisson(20, 21), rng),
    "singular square mesh": lambda rng: differences(20, 21).T @ differences(20, 21),
}
