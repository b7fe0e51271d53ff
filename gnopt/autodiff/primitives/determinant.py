"""The determinant, whose gradient is the matrix of cofactors, also where there is no inverse.

For an invertible A the cofactors are det(A)·A⁻ᵀ. For any other, take an E that fills in the k directions in
which A is singular. The cofactors of A + tE are a polynomial of degree k in t, so their mean over the k + 1
roots of unity is their value at t = 0. Each of those matrices is invertible, and the identity holds for every
A nearby, so it may be differentiated again.
"""

import cmath

import numpy as np

from gnopt.autodiff.primitives.structure import cast, real, swap, total
from gnopt.autodiff.tracer import Primitive, Tracer, concrete, dtype_of, is_complex
from gnopt.backend import Array, namespace, to_host

_ZERO_MARGIN = 100
"""A singular value is taken for zero below this many times n·ε times the largest."""

_FILLING_POWER = 0.2
"""E is ε to this power times the least of the other singular values. A larger one would swamp cofactors that
are zero in rounding errors, and a smaller one would do that to their derivatives."""


def _cofactors(a: Array, det: Array) -> Array:
    if _inverse_suffices(a, det):
        return _cofactors_by_inverse(a, det)
    matrices = to_host(concrete(a))
    scales = _entry_scales(matrices)
    filling, degree = _filling(matrices / scales)
    filling = filling * scales
    mean: Array | float = 0
    for k in range(degree + 1):
        root_of_unity = cmath.exp(2j * cmath.pi * k / (degree + 1))
        shifted = a + root_of_unity * namespace(concrete(a)).asarray(filling)
        mean = mean + _cofactors_by_inverse(shifted, determinant(shifted)) / (degree + 1)
    if not is_complex(a):
        mean = real(mean)
    return cast(mean, dtype=dtype_of(det).name)


def _cofactors_by_inverse(a: Array, det: Array) -> Array:
    return det * swap(namespace(a).linalg.inv(a))


def _inverse_suffices(a: Array, det: Array) -> bool:
    """Near a singular matrix the errors of det(A) and A⁻¹ cancel, but those of their derivatives do not."""
    xp = namespace(concrete(a))
    matrices = concrete(a)
    if not matrices.size or not xp.isfinite(matrices).all():
        return True
    if (concrete(det) == 0).any():
        return False
    inverse = xp.linalg.inv(matrices)
    if not isinstance(a, Tracer):
        return bool(xp.isfinite(inverse).all())
    # With entries of size 1, the size of the inverse is the condition number.
    condition = abs(to_host(inverse).mT * _entry_scales(to_host(matrices))).max()
    return bool(condition < np.finfo(dtype_of(det)).eps ** (-1 / 3))


def _entry_scales(matrices: Array) -> Array:
    """Return rᵢ·cⱼ such that no row or column of Aᵢⱼ/(rᵢ·cⱼ) is much larger than the typical one.

    Beside one row in large units, the singular values would take all others for zero. A row that is
    smaller than the rest is left so, since it does make the matrix nearly singular.
    """
    rows = _at_least_typical(abs(matrices).max(axis=-1))[..., :, None]
    columns = _at_least_typical(abs(matrices / rows).max(axis=-2))[..., None, :]
    return rows * columns


def _at_least_typical(sizes: Array) -> Array:
    raised = np.maximum(sizes, np.median(sizes, axis=-1, keepdims=True))
    return np.where(raised == 0, 1, raised)


def _filling(matrices: Array) -> tuple[Array, int]:
    """Return E for each matrix of a stack, and the highest rank among them."""
    order = matrices.shape[-1]
    left, values, right = np.linalg.svd(matrices)
    epsilon = np.finfo(values.dtype).eps
    noise = _ZERO_MARGIN * order * epsilon * values[..., :1]
    is_zero = values <= noise
    is_zero[..., -1] = True
    least_of_others = np.min(values, axis=-1, keepdims=True, where=~is_zero, initial=np.inf)
    least_of_others[np.isinf(least_of_others)] = 1
    # E must outweigh the singular values that it fills in, or it could cancel one.
    size = np.maximum(2 * np.maximum(noise, values[..., -1:]), least_of_others * epsilon**_FILLING_POWER)
    filling = (left * (size * is_zero)[..., None, :]) @ right
    return filling, int(is_zero.sum(axis=-1).max())


determinant: Primitive = Primitive(
    "det",
    lambda a: namespace(a).linalg.det(a)[..., None, None],
    lambda tangents, det, a: total(tangents[0] * _cofactors(a, det), axes=(-2, -1)),
    takes_complex=True,
    has_fixed_rule=False,
)
"""det a, with two axes of length 1."""
