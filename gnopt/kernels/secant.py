"""An estimate S of what Gauss-Newton leaves out of the Hessian, AᵀA + S, from the changes in the gradient.

``reduced`` is from ``tall.reduce_rows``: it starts with A's triangle R, and ends with the gradient g.
Dennis, Gay and Welsch, "An adaptive nonlinear least-squares algorithm", 1981, with the symmetric rank-one
update, since S has no definite sign.
"""

import math

import numpy as np

from gnopt.backend import Array
from gnopt.kernels.compiling import kernel, subroutine

# An update divides by the cosine of its error with the step, and is left out if that is below this.
_LEAST_COSINE = 0.01
# S may not take a pivot of the Hessian below this share of that of AᵀA. The step would be too long to trust.
_LEAST_PIVOT = 0.05


@kernel(error_model="numpy")
def updated_secant(S: Array, old: Array, new: Array, old_x: Array, x: Array) -> Array:
    """Return S + wwᵀ/(w·s), for the step s and the change w in g that the Hessian does not explain."""
    count = len(x)
    step = np.empty(count)
    for j in range(count):
        step[j] = x[j] - old_x[j]
    error = np.empty(count)
    for i in range(count):
        error[i] = new[count + 1, i] - old[count + 1, i]
        for j in range(count):
            # AᵀA changes along the step, and its mean is right to second order.
            error[i] -= ((_gram(old, i, j) + _gram(new, i, j)) / 2 + S[i, j]) * step[j]

    # The cosine is that of R⁻ᵀw with Rs, which is free of the parameters' units and correlations.
    whitened = np.empty(count)
    product = 0.0
    error_squares = 0.0
    step_squares = 0.0
    for i in range(count):
        whitened[i] = error[i]
        for k in range(i):
            whitened[i] -= new[k, i] * whitened[k]
        whitened[i] /= new[i, i]
        error_squares += whitened[i] ** 2
        product += error[i] * step[i]
        for j in range(count):
            step_squares += step[i] * _gram(new, i, j) * step[j]
    if not abs(product) > _LEAST_COSINE * math.sqrt(error_squares * step_squares):
        return S

    updated = np.empty((count, count))
    for i in range(count):
        for j in range(count):
            updated[i, j] = S[i, j] + error[i] / product * error[j]
    return updated


@kernel(error_model="numpy")
def secant_step(reduced: Array, S: Array, scales: Array, damping: float) -> tuple[Array, float]:
    """Return v, for (RᵀR + S + λ·scales²)v = −g, and its predicted decrease, or 0 if there is none."""
    count = len(scales)
    # The Cholesky factor U, with −U⁻ᵀg as its last column.
    factor = np.empty((count, count + 1))
    step = np.zeros(count)
    for i in range(count):
        for j in range(i, count):
            factor[i, j] = _gram(reduced, i, j) + S[i, j]
        factor[i, i] += damping * scales[i] ** 2
        factor[i, count] = -reduced[count + 1, i]
        for k in range(i):
            for j in range(i, count + 1):
                factor[i, j] -= factor[k, i] * factor[k, j]
        if not factor[i, i] > _LEAST_PIVOT * reduced[i, i] ** 2:
            return step, 0.0
        root = math.sqrt(factor[i, i])
        for j in range(i, count + 1):
            factor[i, j] /= root

    predicted = 0.0
    for i in range(count - 1, -1, -1):
        step[i] = factor[i, count]
        for j in range(i + 1, count):
            step[i] -= factor[i, j] * step[j]
        step[i] /= factor[i, i]
        predicted += (factor[i, count] ** 2 + damping * (scales[i] * step[i]) ** 2) / 2
    return step, predicted


@subroutine()
def _gram(triangle: Array, i: int, j: int) -> float:
    """Return entry (i, j) of RᵀR."""
    total = 0.0
    for k in range(min(i, j) + 1):
        total += triangle[k, i] * triangle[k, j]
    return total
