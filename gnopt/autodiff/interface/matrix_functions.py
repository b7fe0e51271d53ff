"""Decompositions and functions of matrices, from ``numpy.linalg`` and ``scipy.linalg``."""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from gnopt.autodiff.incidents import beyond_doubt, refusal
from gnopt.autodiff.interface.complex_numbers import squared_modulus
from gnopt.autodiff.interface.registry import implements, twin
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives import decompositions
from gnopt.autodiff.primitives.elementwise import select
from gnopt.autodiff.primitives.products import matmul
from gnopt.autodiff.primitives.structure import cast, swap
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array, namespace

_PADE_DEGREE = 13
_PADE_RADIUS = 4.74
"""Up to this 1-norm, the approximant and its derivative are exact to rounding: Al-Mohy and Higham (2009)."""

_PADE_COEFFICIENTS = [
    math.comb(_PADE_DEGREE, k) / math.perm(2 * _PADE_DEGREE, k) for k in range(_PADE_DEGREE + 1)
]

_PINV_RCOND = 1e-15
"""NumPy's default."""


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _square(a: Any) -> Array:
    a = operand(a)
    if np.ndim(a) < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, but found the shape {np.shape(a)}")
    return a


def _symmetric(a: Array, *, from_upper: bool) -> Array:
    """Return the symmetric matrix that LAPACK sees, which reads one triangle only."""
    a = _square(a)
    is_lower = np.tri(a.shape[-1], dtype=bool)
    return select(is_lower.T if from_upper else is_lower, a, swap(a))


@implements(np.linalg.cholesky)
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    factor = decompositions.cholesky(_symmetric(a, from_upper=upper))
    return swap(factor) if upper else factor


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return decompositions.eigenvalues(_symmetric(a, from_upper=UPLO.upper() == "U"))[..., 0, :]


@implements(np.linalg.eigh)
def _eigh(a: Array, UPLO: str = "L") -> EighResult:
    if UPLO.upper() != "L":  # From the other triangle, LAPACK may choose other signs for the vectors.
        raise refusal('numpy.linalg.eigh has a derivative rule only for UPLO="L"')
    return EighResult(_eigvalsh(a), decompositions.eigenvectors(_symmetric(a, from_upper=False)))


@implements(np.linalg.slogdet)
def _slogdet(a: Array) -> SlogdetResult:
    a = _square(a)
    sign = decompositions.determinant_sign(a)
    return SlogdetResult(sign[..., 0, 0], decompositions.log_determinant(a)[..., 0, 0])


@implements(np.linalg.pinv)
def _pinv(a: Array) -> Array:
    return decompositions.pseudoinverse(a, rcond=_PINV_RCOND)


@implements(np.linalg.lstsq)
def _lstsq(a: Array, b: Array, rcond: Any = None) -> tuple[Array, Array, int, Array]:
    a = operand(a)
    b = operand(b)
    if rcond is not None:
        raise refusal("numpy.linalg.lstsq has a derivative rule only for rcond=None")
    a = a.astype(np.result_type(a.dtype, b.real.dtype, np.float32), copy=False)
    height, width = a.shape
    rcond = float(np.finfo(a.dtype).eps) * max(height, width)
    solution = decompositions.pseudoinverse(a, rcond=rcond) @ b
    values = decompositions.singular_values(a)[0]
    with beyond_doubt():
        rank = int(np.count_nonzero(values > rcond * values[0]))
    squares = np.atleast_1d(np.sum(squared_modulus(a @ solution - b), axis=0))
    if rank < width or height <= width:
        squares = squares[:0]
    return solution, squares, rank, values


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Array:
    return reduce(np.dot, arrays)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Array, n: int) -> Array:
    a = _square(a)
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n == 0:
        return np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    if n == 1:
        return a
    power = _matrix_power(a @ a, n // 2)
    return power @ a if n % 2 else power


@twin(scipy.linalg.solve_triangular)
def solve_triangular(a: Any, b: Any, *, lower: bool = False) -> Array:
    """SciPy's ``solve_triangular``: a⁻¹b, reading one triangle of a. Either may be traced."""
    a = _square(a)
    return np.linalg.solve(np.tril(a) if lower else np.triu(a), operand(b))


@twin(scipy.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    """SciPy's ``solve`` for a general matrix: a⁻¹b. Either may be traced."""
    return np.linalg.solve(_square(a), operand(b))


def _halvings(A: Array) -> Array:
    xp = namespace(A)
    norms = abs(A).sum(axis=-2, keepdims=True).max(axis=-1, keepdims=True)
    counts = xp.ceil(xp.log2(xp.maximum(norms / _PADE_RADIUS, 1)))
    return xp.where(xp.isfinite(counts), counts, 0)


halvings = Primitive("halvings", _halvings, lambda *_: None, takes_complex=True)
"""How often each matrix must be halved to come within ``_PADE_RADIUS``, as a 1 × 1 matrix."""


@twin(scipy.linalg.expm)
def expm(A: Any) -> Array:
    """SciPy's ``expm``: the exponential of a matrix, or of each in a stack, which may be traced."""
    A = operand(A)
    A = _square(np.reshape(A, (1, 1)) if A.shape in ((), (1,)) else A)
    if A.size == 0:
        return A.copy()
    # Each matrix of a stack is halved only as often as it needs, since every squaring costs accuracy.
    counts = halvings(A)
    exponential = _pade_approximant(A * np.exp2(-counts))
    with beyond_doubt():
        for done in range(int(cast(np.max(counts), dtype="int64"))):
            exponential = select(counts > done, matmul(exponential, exponential), exponential)
    return exponential


def _pade_approximant(A: Array) -> Array:
    """Return p(−A)⁻¹·p(A) ≈ exp(A), from the even and the odd terms of p."""
    square = matmul(A, A)
    powers = [np.eye(A.shape[-1], dtype=A.dtype), square]
    while len(powers) <= _PADE_DEGREE // 2:
        powers.append(matmul(powers[-1], square))

    def series(coefficients: list[float]) -> Array:
        return reduce(np.add, [weight * power for weight, power in zip(coefficients, powers, strict=True)])

    even = series(_PADE_COEFFICIENTS[0::2])
    odd = matmul(A, series(_PADE_COEFFICIENTS[1::2]))
    return np.linalg.solve(even - odd, even + odd)
