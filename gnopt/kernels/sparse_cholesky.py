"""The loops that count the entries of a sparse Cholesky factor S = LLᵀ beforehand, and that solve with it.

Row k of L solves L[:k, :k]·l = S[:k, k]. In the *elimination tree*, the parent of column j is the row of its
first entry below the diagonal. The nonzeros of l lie on the tree's paths from those of S[:k, k] up to k, so
they can be counted before any is stored.

A matrix is given as SciPy's compressed rows or columns: ``starts`` and ``indices``. Of S, row k has only the
entries up to the diagonal. L is held by columns, each of which begins with its diagonal entry.

Liu, "The role of elimination trees in sparse factorization", 1990.
"""

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.kernels.compiling import kernel, subroutine


@kernel()
def count_columns(starts: Indices, indices: Indices, most_entries: float) -> tuple[Indices, Indices]:
    """Return each column's parent and its number of entries, or stop once those pass ``most_entries``."""
    order = len(starts) - 1
    parents = np.full(order, -1)
    counts = np.full(order, 1)
    last_row = np.full(order, -1)  # The last that was seen to have an entry in each column.
    entries = order
    for k in range(order):
        last_row[k] = k
        for place in range(starts[k], starts[k + 1]):
            j = indices[place]
            while last_row[j] != k:
                last_row[j] = k
                counts[j] += 1
                entries += 1
                if parents[j] < 0:
                    parents[j] = k
                j = parents[j]
        if entries > most_entries:
            break
    return parents, counts


@kernel(_nrt=False, error_model="numpy")
def solve_forward(starts: Indices, rows: Array, values: Array, x: Array) -> None:
    """Overwrite the vector x with L⁻¹·x."""
    for j in range(len(x)):
        x[j] /= values[starts[j]]
        known = x[j]
        # Unsigned indices, as the rows are too, spare Numba's test for negative ones.
        for place in range(np.uint64(starts[j] + 1), np.uint64(starts[j + 1])):
            x[rows[place]] -= known * values[place]


@kernel(_nrt=False, error_model="numpy", fastmath={"reassoc", "contract"})
def solve_backward(starts: Indices, rows: Array, values: Array, x: Array) -> None:
    """Overwrite the vector x with L⁻ᵀ·x."""
    for j in range(len(x) - 1, -1, -1):
        known = 0.0
        for place in range(np.uint64(starts[j] + 1), np.uint64(starts[j + 1])):
            known += values[place] * x[rows[place]]
        x[j] = (x[j] - known) / values[starts[j]]


@kernel()
def separator_size(starts: Indices, indices: Indices) -> int:
    """Return roughly how many vertices it takes to cut a graph in two. Each edge is given both ways.

    The vertices at one distance from a far corner cut the nearer from the further, and so do those at the
    next distance. The smaller of the two is taken, at the distance and in the component where it is largest.
    """
    order = len(starts) - 1
    from_root = np.full(order, -1)
    from_corner = np.full(order, -1)
    queue = np.full(order, 0)
    widths = np.full(order, 0)
    size = 0
    for root in range(order):
        if from_root[root] >= 0:
            continue
        corner = queue[_search_breadth_first(starts, indices, root, from_root, queue) - 1]
        count = _search_breadth_first(starts, indices, corner, from_corner, queue)
        widths[:count] = 0
        edge_ends = 0
        for vertex in queue[:count]:
            widths[from_corner[vertex]] += 1
            edge_ends += starts[vertex + 1] - starts[vertex] - 1  # Less the diagonal entry.

        # A tree has wide levels too, but one vertex cuts it. Each further edge adds at most one.
        beyond_tree = edge_ends // 2 - (count - 1)
        for distance in range(1, count):
            size = max(size, min(widths[distance - 1], widths[distance], 1 + beyond_tree))
    return size


@subroutine()
def _search_breadth_first(
    starts: Indices, indices: Indices, root: int, distances: Indices, queue: Indices
) -> int:
    """Put the root's component in the queue, nearest first, and return its size. Unseen distances are −1."""
    distances[root] = 0
    queue[0] = root
    count = 1
    done = 0
    while done < count:
        vertex = queue[done]
        done += 1
        for place in range(starts[vertex], starts[vertex + 1]):
            neighbour = indices[place]
            if distances[neighbour] < 0:
                distances[neighbour] = distances[vertex] + 1
                queue[count] = neighbour
                count += 1
    return count
