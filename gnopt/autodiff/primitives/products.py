"""Matrix products, and the layers that multiply by a weight and add a bias."""

import math
from functools import reduce
from typing import Any

import numpy as np

from gnopt.autodiff.primitives.elementwise import add, multiply
from gnopt.autodiff.primitives.structure import reshape, stretch, stretch_stack, swap
from gnopt.autodiff.tracer import Primitive, Tangents
from gnopt.backend import Array, namespace
from gnopt.kernels.products import product, stacked_product


def _matmul(a: Array, b: Array) -> Array:
    """Return a @ b, as one product of matrices wherever the stack can be folded away without a copy."""
    if b.ndim == 2 and (a.flags.c_contiguous or math.prod(a.shape[:-2]) == 1):
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return product(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    if {a.ndim, b.ndim} == {2, 3}:
        return stacked_product(a, b)
    return namespace(a, b).matmul(a, b)


def _matmul_tangents(tangents: Tangents, output: Array, a: Array, b: Array) -> Array:
    """d(ab) = da·b + a·db."""
    da = stretch_stack(tangents[0], output.shape[:-2], 2)
    db = stretch_stack(tangents[1], output.shape[:-2], 2)
    terms = []
    if da is not None:
        terms.append(matmul(da, b))
    if db is not None:
        terms.append(matmul(a, db))
    return reduce(add, terms)


def _matmul_transpose(g: Array, position: int, operands: list[Any]) -> Array:
    a, b = operands
    if position == 0:
        return matmul(g, swap(b))
    return matmul(swap(a), g)


matmul: Primitive = Primitive("matmul", _matmul, _matmul_tangents, _matmul_transpose, takes_complex=True)
"""``a @ b`` for operands of two or more axes."""


def _dense(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    by_unit = product(weight, rows.T)
    if bias is not None:
        by_unit += bias[:, None]
    return by_unit.T.reshape(*x.shape[:-1], len(weight))


def _dense_tangents(tangents: Tangents, output: Array, x: Array, weight: Array, *_: Array) -> Array:
    """dyᵀ = W·dxᵀ + dW·xᵀ + db, with a column for each sample."""
    dx, dweight = tangents[:2]
    dbias = tangents[2] if len(tangents) > 2 else None
    samples = math.prod(x.shape[:-1])
    units = len(weight)

    def as_columns(inputs: Array) -> Array:
        return swap(reshape(inputs, ndim=x.ndim, shape=(samples, x.shape[-1])))

    terms = []
    if dx is not None:
        terms.append(matmul(weight, as_columns(dx)))
    if dweight is not None:
        terms.append(matmul(dweight, as_columns(x)))
    if dbias is not None:
        column = reshape(dbias, ndim=1, shape=(units, 1))
        terms.append(stretch(column, (units, samples)))
    return reshape(swap(reduce(add, terms)), ndim=2, shape=output.shape)


dense = Primitive("dense", _dense, _dense_tangents)
"""``x @ weight.T + bias``, where the bias is optional.

Results lie in memory unit by unit, with the samples adjacent. BLAS is fastest on that layout for narrow
layers, many directions fold into one product, and the entry kernels run along the samples.
"""


def _scale_shift(x: Array, weight: Array, bias: Array, *, after: int) -> Array:
    result = x * weight.reshape(weight.shape + (1,) * after)
    result += bias.reshape(bias.shape + (1,) * after)
    return result


def _scale_shift_tangents(
    tangents: Tangents, output: Array, x: Array, weight: Array, _: Array, *, after: int
) -> Array:
    def aligned(parameter: Array) -> Array:
        return reshape(parameter, ndim=weight.ndim, shape=weight.shape + (1,) * after)

    dx, dweight, dbias = tangents
    terms = []
    if dx is not None:
        terms.append(multiply(dx, aligned(weight)))
    if dweight is not None:
        terms.append(multiply(stretch(aligned(dweight), x.shape), x))
    if dbias is not None:
        terms.append(stretch(aligned(dbias), x.shape))
    return reduce(add, terms)


scale_shift = Primitive("scale_shift", _scale_shift, _scale_shift_tangents)
"""``x * weight + bias``, where x has ``after`` further axes behind those of the weight and the bias."""


def _solve(a: Array, b: Array) -> Array:
    xp = namespace(a, b)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if a.ndim > 2 or b.size == 0:
        # CuPy's solve does not broadcast.
        a = xp.broadcast_to(a, stack + a.shape[-2:])
        b = xp.broadcast_to(b, stack + b.shape[-2:])
        return xp.linalg.solve(a, b)
    # With all right-hand sides next to each other, the one matrix is factorised only once.
    columns = xp.moveaxis(b, -2, 0)
    solutions = xp.linalg.solve(a, columns.reshape(len(columns), -1))
    return xp.moveaxis(solutions.reshape(columns.shape), 0, -2)


def _solve_tangents(tangents: Tangents, x: Array, a: Array, _: Array) -> Array:
    """From a·x = b follows dx = a⁻¹(db − da·x)."""
    da = stretch_stack(tangents[0], x.shape[:-2], 2)
    db = stretch_stack(tangents[1], x.shape[:-2], 2)
    terms = []
    if db is not None:
        terms.append(db)
    if da is not None:
        terms.append(matmul(da, -x))
    return solve(a, reduce(add, terms))


solve: Primitive = Primitive(
    "solve",
    _solve,
    _solve_tangents,
    lambda g, _, operands: solve(swap(operands[0]), g),
    takes_complex=True,
)
"""a⁻¹b for operands of two or more axes."""
