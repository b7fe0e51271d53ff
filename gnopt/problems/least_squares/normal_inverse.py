"""(JᵀJ)⁻¹ for a dense J whose columns may be dependent, whatever the units of the parameters."""

from typing import NamedTuple

import numpy as np

from gnopt.backend import Array
from gnopt.matrices.explicit_jacobians import DenseJacobian
from gnopt.optimize.singular import SingularSystem
from gnopt.problems.least_squares.scales import or_one

# A parameter is undetermined if the null space of J holds this share of its squared unit vector.
_NULL_SHARE = 1e-10
# A tall J is reduced this many rows at a time, which stay in the cache and need no copy of the whole.
_BLOCK_ROWS = 4096


class NormalInverse(NamedTuple):
    """With the SVD J = UΣVᵀ cut at the rank, ``factor`` is VΣ⁻¹, and so (JᵀJ)⁻¹ = factor·factorᵀ.

    ``left`` is U. ``is_open`` marks the parameters that J leaves undetermined.
    """

    left: Array
    factor: Array
    is_open: Array

    @property
    def rank(self) -> int:
        return self.factor.shape[1]


def normal_inverse(J: Array, rounding: float, varies: Array) -> NormalInverse:
    """Invert over the parameters that ``varies`` marks. ``rounding`` is the relative error of J."""
    norms = or_one(DenseJacobian(J).column_norms())
    system = SingularSystem((J / norms)[:, varies])
    rank = system.rank(rounding)
    directions = np.zeros((len(varies), rank))
    directions[varies] = system.right[:rank].T
    factor = directions / system.values[:rank] / norms[:, None]
    has_null_component = 1 - (directions**2).sum(axis=1) > _NULL_SHARE
    return NormalInverse(system.left[:, :rank], factor, varies & has_null_component)


def with_few_rows(J: Array) -> Array:
    """Return a matrix with the same JᵀJ: a short J itself, and of a tall one the R of its QR form."""
    rows, count = J.shape
    height = max(_BLOCK_ROWS, 4 * count)
    if rows <= height:
        return J
    triangles = [np.linalg.qr(J[first : first + height], mode="r") for first in range(0, rows, height)]
    return with_few_rows(np.vstack(triangles))


def set_infinite(covariance: Array, is_open: Array) -> None:
    covariance[is_open] = np.inf
    covariance[:, is_open] = np.inf
