"""Passes over a Jacobian with many rows and few columns, which read it once and copy none of it.

The QR factorisation is the sequential TSQR of Demmel, Grigori, Hoemmen and Langou, "Communication-optimal
parallel and sequential QR and LU factorizations", 2012: each block of rows is folded into one triangle.
"""

import math

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel, subroutine

# With ten columns, a block of this many rows stays in the first-level cache.
_BLOCK_ROWS = 256
# Below this, a sum of squares has lost digits to underflow, and would give a reflection that is not one.
_LEAST_SQUARES = 1e-300
# Sums may be taken in any order, so that they use the vector units. NaN and infinity keep their meaning.
_ANY_ORDER = {"reassoc", "contract"}


@kernel(fastmath=_ANY_ORDER, error_model="numpy")
def reduce_rows(
    J: Array, weights: Array, b: Array, x: Array, rounding: float, start: int, stop: int
) -> tuple[Array, float, float]:
    """Reduce some rows of A = diag(weights)·J and of b. Empty ``weights`` are all 1.

    The array is (n + 2) × (n + 1). Its first n rows are [R | Qᵀb], for A = QR. The next has the squared norms
    of the columns of [A | b], and the last their inner products with b.
    The numbers are ‖e‖² and ‖e∘b‖², for the rounding errors e = rounding·(|A|·|x| + |b|).
    """
    count = J.shape[1]
    reduced = np.zeros((count + 2, count + 1))
    block = np.empty((count + 2, min(_BLOCK_ROWS, stop - start)))
    squared_errors = 0.0
    squared_products = 0.0
    for first in range(start, stop, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, stop - first)
        _load(block, J, weights, b, first, height)
        for j in range(count + 1):
            reduced[count, j] += _inner(block, j, j, height)
            reduced[count + 1, j] += _inner(block, j, count, height)

        # The block's spare row collects the sizes of the terms.
        for i in range(height):
            block[count + 1, i] = abs(block[count, i])
        for j in range(count):
            magnitude = abs(x[j])
            for i in range(height):
                block[count + 1, i] += magnitude * abs(block[j, i])
        for i in range(height):
            block[count + 1, i] *= rounding
        for i in range(height):
            squared_errors += block[count + 1, i] ** 2
            squared_products += (block[count + 1, i] * block[count, i]) ** 2

        _fold(reduced, block, count, height)
    return reduced, squared_errors, squared_products


@subroutine()
def _load(block: Array, J: Array, weights: Array, b: Array, first: int, height: int) -> None:
    """Copy rows of [A | b] into the block, transposed. Unsigned indices spare a test for negative ones."""
    count = J.shape[1]
    for j in range(count):
        for i in range(height):
            block[j, i] = J[np.uint64(first + i), j]
        if len(weights):
            for i in range(height):
                block[j, i] *= weights[np.uint64(first + i)]
    for i in range(height):
        block[count, i] = b[np.uint64(first + i)]


@subroutine(fastmath=_ANY_ORDER)
def _inner(block: Array, j: int, k: int, height: int) -> float:
    total = 0.0
    for i in range(height):
        total += block[j, i] * block[k, i]
    return total


@subroutine(fastmath={"contract"})
def _fold(triangle: Array, block: Array, count: int, height: int) -> None:
    """Zero the block's columns under the triangle, by Householder reflections I + uuᵀ/(pivot·u[0])."""
    for k in range(count):
        squares = _inner(block, k, k, height)
        if squares < _LEAST_SQUARES:
            continue
        # The triangle is zero below its diagonal, so u is ``head`` followed by the block's column.
        pivot = -math.copysign(math.sqrt(triangle[k, k] ** 2 + squares), triangle[k, k])
        head = triangle[k, k] - pivot
        triangle[k, k] = pivot
        for j in range(k + 1, count + 1):
            multiple = (head * triangle[k, j] + _inner(block, k, j, height)) / pivot / head
            triangle[k, j] += multiple * head
            for i in range(height):
                block[j, i] += multiple * block[k, i]


@kernel(fastmath=_ANY_ORDER, error_model="numpy")
def reduce_excess(
    J: Array, weights: Array, reduced: Array, r: Array, nearby: Array, probe: Array
) -> tuple[Array, float]:
    """Return [R | Qᵀe] and ‖e‖ for e = weights∘(nearby − r − J·probe), given a regular R in ``reduced``.

    Qᵀe is taken as R⁻ᵀAᵀe. That squares the condition number, but needs no Q and no room for e.
    """
    count = len(probe)
    result = np.zeros((count, count + 1))
    excess = np.empty(min(_BLOCK_ROWS, len(r)))
    squares = 0.0
    for first in range(0, len(r), _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, len(r) - first)
        for i in range(height):
            excess[i] = nearby[np.uint64(first + i)] - r[np.uint64(first + i)]
        for j in range(count):
            for i in range(height):
                excess[i] -= J[np.uint64(first + i), j] * probe[j]
        for i in range(height):
            weight = weights[np.uint64(first + i)] if len(weights) else 1.0
            squares += (weight * excess[i]) ** 2
            excess[i] *= weight**2
        for j in range(count):
            total = 0.0
            for i in range(height):
                total += J[np.uint64(first + i), j] * excess[i]
            result[j, count] += total

    for j in range(count):
        for k in range(j):
            result[k, j] = reduced[k, j]
            result[j, count] -= reduced[k, j] * result[k, count]
        result[j, j] = reduced[j, j]
        result[j, count] /= reduced[j, j]
    return result, math.sqrt(squares)


@kernel(error_model="numpy")
def damped_step(reduced: Array, scales: Array, damping: float) -> Array:
    """Return the v that minimises ‖c + Rv‖² + λ‖scales∘v‖², for a regular [R | c] from ``reduce_rows``."""
    count = len(scales)
    # R is folded into √λ·I. The other way round, a very large λ would round c away.
    triangle = np.zeros((count, count + 1))
    block = np.empty((count + 1, count))
    for i in range(count):
        triangle[i, i] = math.sqrt(damping)
        block[count, i] = reduced[i, count]
        for j in range(count):
            block[j, i] = reduced[i, j] / scales[j]
    _fold(triangle, block, count, count)

    step = np.empty(count)
    for i in range(count - 1, -1, -1):
        total = triangle[i, count]
        for j in range(i + 1, count):
            total += triangle[i, j] * step[j]
        step[i] = -total / triangle[i, i]
    for j in range(count):
        step[j] /= scales[j]
    return step


@kernel(error_model="numpy", _nrt=False)
def predicted_decrease(reduced: Array, step: Array) -> float:
    """Return ½‖c‖² − ½‖c + R·step‖², for [R | c] from ``reduce_rows``."""
    count = len(step)
    decrease = 0.0
    for i in range(count):
        change = 0.0
        for j in range(i, count):
            change += reduced[i, j] * step[j]
        decrease -= change * (reduced[i, count] + change / 2)
    return decrease


@kernel(error_model="numpy")
def conditioning(reduced: Array, scales: Array) -> tuple[float, float]:
    """Return a lower bound on the singular values of R/scales, and ‖c‖, for [R | c] from ``reduce_rows``.

    The bound is one over the Frobenius norm of the inverse. For a singular R it is zero or NaN.
    """
    count = len(scales)
    column = np.empty(count)
    inverse_squares = 0.0
    c_squares = 0.0
    for k in range(count):
        c_squares += reduced[k, count] ** 2
        for i in range(k, -1, -1):
            total = 1.0 if i == k else 0.0
            for j in range(i + 1, k + 1):
                total -= reduced[i, j] * column[j]
            column[i] = total / reduced[i, i]
            inverse_squares += (scales[i] * column[i]) ** 2
    return 1 / math.sqrt(inverse_squares), math.sqrt(c_squares)


@kernel(fastmath=_ANY_ORDER, _nrt=False)
def sum_of_squares(values: Array) -> float:
    """Return Σ values², to a few roundings however many they are, which BLAS's dot product does not."""
    total = 0.0
    lost = 0.0
    for first in range(0, len(values), _BLOCK_ROWS):
        part = 0.0
        for i in range(min(_BLOCK_ROWS, len(values) - first)):
            part += values[np.uint64(first + i)] ** 2
        total, lost = _compensated(total, lost, part)
    return total


@subroutine(fastmath=False)
def _compensated(total: float, lost: float, term: float) -> tuple[float, float]:
    """Return the next total of Kahan's summation, and what rounding took from it."""
    term += lost
    new_total = total + term
    if math.isinf(new_total):
        return new_total, 0.0
    return new_total, term - (new_total - total)


@kernel(fastmath=_ANY_ORDER, _nrt=False)
def inner_product(first: Array, second: Array) -> float:
    """Return first·second without BLAS, whose threads would wake for a long one, and then spin."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel(_nrt=False)
def all_finite(values: Array) -> bool:
    """Return whether a vector has no NaN or infinity."""
    is_finite = True
    for i in range(len(values)):
        is_finite &= abs(values[i]) < np.inf
    return is_finite
