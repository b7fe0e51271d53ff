"""The largest eigenpairs by ARPACK, with a test that it has missed no copy of a repeated eigenvalue.

Lanczos from one vector takes far fewer products than from a block, but sees one direction of each eigenspace.
A missed copy matters if its eigenvalue is above the k-th. It then lies above a shift μ just under the least
such eigenvalue, so μI − K is indefinite on the complement of the vectors that were found.

Conjugate gradients on that operator show this. While every curvature is positive, they cannot shrink the
residual's component along an eigenvector above μ. So if they bring a Gaussian vector down to a norm of ε,
either there is no such eigenvector, or its component was under ε from the start, which has a chance below ε.

Lehoucq, Sorensen and Yang, "ARPACK Users' Guide", 1998.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import norm
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from gnopt.backend import Array, is_device
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import OperatorMatrix
from gnopt.solvers.approximation import peak

RESIDUAL_FLOOR = 1e-13
"""Relative to ‖K‖. Rounding in K's products allows no smaller residual."""

_CHANCE_OF_A_MISS = 1e-6

_LEAST_BASIS = 20
"""SciPy's own choice, unless 2k + 1 is more."""


def suits_single_vectors(K: Matrix) -> bool:
    """Return whether K is on the host, and a product with a block costs about as much as with each column."""
    if is_device(K.xp):
        return False
    return K.sparse_terms is not None or isinstance(K, OperatorMatrix)


def certified_pairs(
    K: Matrix, k: int, rtol: float, most_products: int, rng: np.random.Generator
) -> tuple[Array, Array] | None:
    """Return the k largest pairs, or None if they miss ``rtol`` or may lack a copy of an eigenvalue."""
    # ARPACK's tolerance has an absolute floor, so it gets a matrix whose norm is near 1.
    start = rng.standard_normal(K.shape[0])
    scale = peak(K.times(start[:, None])) / peak(start)

    def product(vector: Array) -> Array:
        return K.times(vector.reshape(-1, 1))[:, 0] / scale

    basis_size = max(2 * k + 1, _LEAST_BASIS)
    restarts = max(1, most_products // (basis_size - k))
    operator = LinearOperator(K.shape, product, dtype=np.float64)
    try:
        values, vectors = eigsh(
            operator, k, which="LA", v0=start, ncv=basis_size, maxiter=restarts, tol=rtol, rng=rng
        )
    except ArpackError:
        return None
    descending = np.argsort(-values)
    values = values[descending]
    vectors = np.asfortranarray(vectors[:, descending])

    tolerances = np.maximum(rtol * abs(values), RESIDUAL_FLOOR * peak(values))
    residuals = K.times(vectors) / scale - vectors * values
    if not (norm(residuals, axis=0, check_finite=False) <= tolerances).all():
        return None

    is_above_last = values - tolerances > values[-1] + tolerances[-1]
    if is_above_last.any():
        shift = (values - tolerances)[is_above_last].min()
        if not _is_all_below(shift, product, vectors, most_products, rng):
            return None
    return scale * values, vectors


def _is_all_below(
    shift: float, product: Callable[[Array], Array], found: Array, most_steps: int, rng: np.random.Generator
) -> bool:
    """Return whether K's eigenvalues prove to be below the shift, on the complement of the ``found``."""
    residual = rng.standard_normal(len(found))
    direction = np.zeros(len(found))
    previous_square = 1.0
    for _ in range(most_steps):
        residual -= found @ (residual @ found)
        square = float(residual @ residual)
        if square <= _CHANCE_OF_A_MISS**2:
            return True
        direction *= square / previous_square
        direction += residual
        image = shift * direction - product(direction)
        curvature = direction @ image
        if not curvature > 0:
            return False
        residual -= square / curvature * image
        previous_square = square
    return False
