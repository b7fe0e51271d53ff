"""Decompositions of stacks of real matrices, and the logarithm of a determinant.

The rules are those of Giles, "Collected matrix derivative results for forward and reverse mode algorithmic
differentiation" (2008), and of Golub and Pereyra (1973) for the pseudoinverse.
"""

import numpy as np

from gnopt.autodiff.primitives.elementwise import scale, select
from gnopt.autodiff.primitives.products import matmul, solve
from gnopt.autodiff.primitives.structure import swap, total
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array, namespace


def _cholesky_tangent(tangents: list[Array], L: Array, _: Array) -> Array:
    """dL = L·Φ(L⁻¹·dA·L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal."""
    order = L.shape[-1]
    weights = np.tri(order, dtype=L.dtype) - np.eye(order, dtype=L.dtype) / 2
    whitened = solve(L, swap(solve(L, tangents[0])))
    return matmul(L, scale(whitened, weights))


def _column_products(a: Array, b: Array) -> Array:
    """Return the diagonal of aᵀb, as a row."""
    return total(scale(a, b), axes=(-2,))


def _eigenvalue_tangent(tangents: list[Array], _: Array, A: Array) -> Array:
    """dλᵢ = vᵢᵀ·dA·vᵢ."""
    V = eigenvectors(A)
    return _column_products(matmul(tangents[0], V), V)


def _eigenvector_tangent(tangents: list[Array], V: Array, A: Array) -> Array:
    """dvⱼ = Σᵢ vᵢ·(vᵢᵀ·dA·vⱼ)/(λⱼ − λᵢ) over i ≠ j. At a repeated eigenvalue it is not finite."""
    values = eigenvalues(A)
    is_diagonal = np.eye(A.shape[-1], dtype=bool)
    inverse_gaps = select(is_diagonal, 0, 1 / select(is_diagonal, 1, values - swap(values)))
    couplings = matmul(swap(V), matmul(tangents[0], V))
    return matmul(V, scale(couplings, inverse_gaps))


def _singular_value_tangent(tangents: list[Array], values: Array, A: Array) -> Array:
    """dσᵢ = uᵢᵀ·dA·vᵢ, where vᵢ is an eigenvector of AᵀA, and uᵢ = A·vᵢ/σᵢ."""
    V = eigenvectors(matmul(swap(A), A))[..., ::-1][..., : values.shape[-1]]
    return _column_products(matmul(tangents[0], V), matmul(A, V) / values)


def _pseudoinverse_tangent(tangents: list[Array], P: Array, A: Array, *, rcond: float) -> Array:
    """dP = −P·dA·P + PPᵀ·dAᵀ·(I − AP) + (I − PA)·dAᵀ·PᵀP, while the rank stays the same."""
    dA = tangents[0]
    tangent = matmul(matmul(P, dA), -P)
    beyond_range = matmul(matmul(P, swap(P)), swap(dA))
    tangent = tangent + beyond_range + matmul(matmul(beyond_range, A), -P)
    beyond_rows = matmul(matmul(swap(dA), swap(P)), P)
    return tangent + beyond_rows + matmul(-matmul(P, A), beyond_rows)


def _log_determinant_tangent(tangents: list[Array], _: Array, A: Array) -> Array:
    """d log|det A| = tr(A⁻¹·dA)."""
    identity = np.eye(A.shape[-1], dtype=A.dtype)
    return total(scale(tangents[0], swap(solve(A, identity))), axes=(-2, -1))


def _slogdet(A: Array, part: int) -> Array:
    xp = namespace(A)
    return xp.asarray(xp.linalg.slogdet(A)[part])[..., None, None]


cholesky = Primitive("cholesky", lambda A: namespace(A).linalg.cholesky(A), _cholesky_tangent)
"""The lower factor of a symmetric matrix."""

eigenvalues: Primitive = Primitive(
    "eigenvalues", lambda A: namespace(A).linalg.eigvalsh(A)[..., None, :], _eigenvalue_tangent
)
"""Those of a symmetric matrix, in rising order, as a row."""

eigenvectors: Primitive = Primitive(
    "eigenvectors", lambda A: namespace(A).linalg.eigh(A)[1], _eigenvector_tangent
)
"""Those of a symmetric matrix, as columns."""

singular_values = Primitive(
    "singular_values",
    lambda A: namespace(A).linalg.svd(A, compute_uv=False)[..., None, :],
    _singular_value_tangent,
)
"""In falling order, as a row."""

pseudoinverse = Primitive(
    "pseudoinverse", lambda A, *, rcond: namespace(A).linalg.pinv(A, rcond), _pseudoinverse_tangent
)
"""Without the singular values below ``rcond`` times the largest, which must be at the level of rounding."""

determinant_sign = Primitive("determinant_sign", lambda A: _slogdet(A, 0), lambda *_: None)
log_determinant = Primitive("log_determinant", lambda A: _slogdet(A, 1), _log_determinant_tangent)
"""The sign of det A and log|det A|, each as a 1 × 1 matrix."""
