"""Block conjugate gradients: all right-hand sides search one space, which grows by a direction for each.

A block of k columns deals with about k outlying eigenvalues of P⁻¹M in each iteration, where one column deals
with one. With the residuals R = B − MX, and the last iteration's directions D and images W = MD, it is

    Q = an orthonormal basis of R,    Z = P⁻¹Q,    D ← Z − D·(DᵀW)⁻¹WᵀZ,    W = MD,
    α = (DᵀW)⁻¹DᵀR,    X ← X + Dα,    R ← R − Wα.

The basis keeps DᵀW well conditioned, and leaves out columns that depend on the others. With ranks, an
iteration makes four MPI calls besides those of P: for the basis, for D, for the product, and for α.

O'Leary, "The block conjugate gradient algorithm and related methods", 1980.
Dubrulle, "Retooling the method of block conjugate gradients", 2001.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gnopt.backend import Array, dots, is_device
from gnopt.solvers.cg import DampedMatrix, Step

FEWEST_COLUMNS = 8
"""A narrower block saves hardly an iteration."""

_LEAST_WORK = 1e9
"""After a product of blocks, BLAS's threads spin against those of K. A smaller product would notice that."""

_BLOCK_PRODUCTS = 9
"""An iteration has so many products of p·k² multiply-adds. They must cost less than its product with K."""

_INDEPENDENT = 1e-12
"""An eigenvalue of a Gram matrix that is under this share of the largest has few right digits."""

_COLLAPSE = 1e-4
"""A residual that falls so far in one step has been solved for, and what is left of it is partly rounding."""

_HOME_STRETCH = 10
"""Once all residuals are within this factor of their targets, so few steps are left that conjugacy can go."""


def pays(M: DampedMatrix, columns: int) -> bool:
    """Return whether a block of so many columns is likely to be quicker than a recurrence for each."""
    K = M.K
    if columns < FEWEST_COLUMNS or M.damping == 0 or is_device(K.xp):
        return False
    block_work = _BLOCK_PRODUCTS * K.shape[0] * columns**2
    return K.costs.products(columns) > max(_LEAST_WORK, block_work)


def iterate(
    M: DampedMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    residual: Array,
    targets: Array,
    most_steps: int = 0,
) -> Iterator[Step]:
    """Do as ``cg.iterate`` does, one step at a time, and without step lengths.

    All columns go on until the last is near its target, since the directions are conjugate only while the
    block stays whole. It ends early if rounding leaves a block of directions without clear curvature.
    """
    active = np.flatnonzero(M.norms(residual) > targets)
    R = np.asfortranarray(residual[:, active])
    norms = M.norms(R)
    previous_norms = norms
    energies = np.zeros(len(active))
    D = W = R[:, :0]
    inverse_curvature = np.zeros((0, 0))

    while (norms > targets[active]).any():
        is_searched = np.ones(len(active), bool)
        if (norms < _HOME_STRETCH * targets[active]).all():
            is_searched = norms > targets[active]
        to_basis, from_basis = _basis_changes(M, R, is_searched)
        # A direction that is not orthogonal to the earlier ones would slow all later steps, so start anew.
        has_new_direction = 0 < D.shape[1] < len(from_basis)
        if has_new_direction or (norms < _COLLAPSE * previous_norms).any():
            D = W = R[:, :0]
            inverse_curvature = np.zeros((0, 0))
        previous_norms = norms
        Q = _combined(R, to_basis)
        Z = precondition(Q)
        new_energies = (from_basis * (Q.T @ Z @ from_basis)).sum(axis=0)
        energies = np.where(is_searched, new_energies, energies)
        del Q

        # BLAS may round differently on each rank, and a difference in D would grow with each iteration.
        D = M.agreed(Z - _combined(D, inverse_curvature @ (W.T @ Z)))
        del Z, W
        W = M.times(D)
        inverse_curvature = _inverse_if_definite(D.T @ W)
        own_steps = inverse_curvature @ (D.T @ R)
        # Each rank steps before it has heard rank 0's α, so that the new norms travel in the same call.
        stepped = _less_combined(R, W, own_steps)
        shared = M.K.comm.broadcast_all([own_steps, inverse_curvature, energies, dots(stepped, stepped, -2)])
        steps, inverse_curvature, energies, squared_norms = shared
        if np.isnan(steps).any():
            return
        if (steps != own_steps).any():
            stepped = _less_combined(R, W, steps)
        R = stepped
        norms = np.sqrt(squared_norms)

        if len(active) == x.shape[1]:  # Indexing would copy x.
            x += _combined(D, steps)
        else:
            x[:, active] += _combined(D, steps)
        yield Step(active, np.zeros(len(active)), energies, norms, R)


def _combined(vectors: Array, coefficients: Array) -> Array:
    """Return vectors·coefficients, with each column contiguous, as products with K read them."""
    return (coefficients.T @ vectors.T).T


def _less_combined(R: Array, vectors: Array, coefficients: Array) -> Array:
    """Return R − vectors·coefficients, in one new array."""
    product = _combined(vectors, coefficients)
    return np.subtract(R, product, out=product)


def _basis_changes(M: DampedMatrix, R: Array, is_searched: Array) -> tuple[Array, Array]:
    """Return T and C, such that Q = R·T has orthonormal columns, and Q·C is R in the searched columns."""
    gram = (R.T @ R) * np.outer(is_searched, is_searched)
    norms = np.sqrt(gram.diagonal())
    scales = np.where(norms > 0, norms, 1)
    values, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
    values, vectors, scales = M.K.comm.broadcast_all([values, vectors, scales])
    is_kept = values > _INDEPENDENT * values[-1]
    singular_values = np.sqrt(values[is_kept])
    vectors = vectors[:, is_kept]
    return vectors / singular_values / scales[:, None], (vectors * singular_values).T * scales


def _inverse_if_definite(curvature: Array) -> Array:
    """Return the inverse of DᵀMD, or NaN unless that is clearly positive definite."""
    diagonal = curvature.diagonal()
    if not (np.isfinite(curvature).all() and (diagonal > 0).all()):
        return np.full_like(curvature, np.nan)
    scales = np.outer(diagonal**0.5, diagonal**0.5)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / (2 * scales))
    if values[0] <= _INDEPENDENT * values[-1]:
        return np.full_like(curvature, np.nan)
    return (vectors / values) @ vectors.T / scales
