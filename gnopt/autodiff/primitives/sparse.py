"""Products and solves with a sparse matrix that is given as ``values`` at (``rows``, ``columns``).

Entries at the same place add up. Both act along the last axis of their vectors. The product is a gather and
a scatter, so it needs no primitive, and its sparsity shows in the graph.
"""

from functools import lru_cache, reduce
from typing import Any

import numpy as np
import scipy.sparse

from gnopt.autodiff.primitives.elementwise import add, multiply, scale
from gnopt.autodiff.primitives.structure import scatter, stretch, take
from gnopt.autodiff.tracer import Primitive, Tangents
from gnopt.backend import Array, namespace, scipy_module, to_host

_KEPT_FACTORISATIONS = 4
"""A solve, its tangents and its transposes share one, as do time steps. Split steps take turns with a few."""


def sparse_product(x: Array, values: Array, rows: Array, columns: Array, *, length: int) -> Array:
    """Return A·x, for A with ``length`` rows."""
    return scatter(multiply(take(x, columns), values), rows, length=length)


@lru_cache(maxsize=_KEPT_FACTORISATIONS)
def _factorised(values: bytes, dtype: np.dtype[Any], places: bytes, order: int) -> Any:
    """Return the LU factors, or None for a singular matrix. As bytes, the arrays can be the cache's key."""
    entries = np.frombuffer(values, dtype)
    rows, columns = np.frombuffer(places, np.int64).reshape(2, -1)
    matrix = scipy.sparse.csc_array((entries, (rows, columns)), shape=(order, order))
    try:
        return scipy_module("sparse.linalg").splu(matrix)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _sparse_solve(b: Array, values: Array, rows: Array, columns: Array, *, transposed: bool) -> Array:
    xp = namespace(b)
    dtype = np.result_type(b.dtype, values.dtype, np.float32)
    if b.size == 0:
        return xp.zeros(b.shape, dtype)
    order = b.shape[-1]
    places = np.array([to_host(rows), to_host(columns)], np.int64)
    factors = _factorised(to_host(values).astype(dtype).tobytes(), dtype, places.tobytes(), order)
    if factors is None:
        return xp.full(b.shape, np.nan, dtype)
    sides = to_host(b).astype(dtype).reshape(-1, order)
    solutions = factors.solve(sides.T, "T" if transposed else "N")
    return xp.asarray(solutions.T.reshape(b.shape))


def _sparse_solve_tangents(
    tangents: Tangents, x: Array, _: Array, values: Array, rows: Array, columns: Array, *, transposed: bool
) -> Array:
    """From A·x = b follows dx = A⁻¹(db − dA·x)."""
    db, dvalues = tangents[:2]
    terms = []
    if db is not None:
        terms.append(db)
    if dvalues is not None:
        targets, sources = (columns, rows) if transposed else (rows, columns)
        gathered = take(-x, sources)
        terms.append(scatter(scale(stretch(dvalues, gathered.shape), gathered), targets, length=x.shape[-1]))
    return sparse_solve(reduce(add, terms), values, rows, columns, transposed=transposed)


sparse_solve: Primitive = Primitive(
    "sparse_solve",
    _sparse_solve,
    _sparse_solve_tangents,
    lambda g, _, operands, *, transposed: sparse_solve(g, *operands[1:], transposed=not transposed),
    takes_complex=True,
)
"""A⁻¹b, or A⁻ᵀb if ``transposed``, by SuperLU on the host. It is NaN for a singular matrix."""
