"""NumPy's products, and its entrywise functions that are composed of primitives."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.registry import implements
from gnopt.autodiff.interface.shapes import operand, ravel, reshape
from gnopt.autodiff.primitives import products, special
from gnopt.autodiff.primitives.determinant import determinant
from gnopt.autodiff.primitives.elementwise import (
    divide,
    indicator,
    logaddexp,
    nan_to_num,
    polygamma,
    power,
    scale,
    select,
    sigmoid,
)
from gnopt.autodiff.primitives.structure import shape_of, take
from gnopt.autodiff.tracer import is_complex
from gnopt.backend import Array, read_only

_NEXT_COMPONENT = read_only(np.array([1, 2, 0]))


def _matmul(a: Array, b: Array) -> Array:
    if not shape_of(a) or not shape_of(b):
        raise ValueError("matmul needs operands with at least one axis")
    if a.ndim == b.ndim == 2:
        return products.matmul(a, b)
    columns = b if b.ndim > 1 else reshape(b, (len(b), 1))
    if columns.ndim == 2:
        # A stack of matrices times one matrix is a single, taller product.
        rows = a if a.ndim == 2 else reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(products.matmul(rows, columns), a.shape[:-1] + b.shape[1:])
    if a.ndim == 1:
        return products.matmul(a[None], b)[..., 0, :]
    return products.matmul(a, b)


@implements(np.tensordot)
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    """Move the summed axes to the end of a and to the front of b, which makes it a product of matrices."""
    if np.ndim(axes) == 0:
        axes = (range(-axes, 0), range(axes))
    summed_in_a, summed_in_b = map(np.atleast_1d, axes)
    count = len(summed_in_a)
    a = np.moveaxis(operand(a), tuple(summed_in_a), range(-count, 0))
    b = np.moveaxis(operand(b), tuple(summed_in_b), range(count))
    kept_of_a = a.shape[: a.ndim - count]
    kept_of_b = b.shape[count:]
    summed = a.shape[a.ndim - count :]
    if summed != b.shape[:count]:
        raise ValueError(f"cannot sum a product over axes of lengths {summed} and {b.shape[:count]}")
    columns = reshape(b, (math.prod(summed), math.prod(kept_of_b)))
    rows = reshape(a, (*kept_of_a, len(columns)))
    return reshape(rows @ columns, kept_of_a + kept_of_b)


@implements(np.dot)
def _dot(a: Array, b: Array) -> Array:
    a = operand(a)
    b = operand(b)
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return a * b
    if b.ndim <= 2:
        return _matmul(a, b)
    return _tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Array, b: Array) -> Array:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.multiply(a, b)
    return _tensordot(a, b, (-1, -1))


@implements(np.outer)
def _outer(a: Array, b: Array) -> Array:
    return ravel(operand(a))[:, None] * ravel(operand(b))


@implements(np.kron)
def _kron(a: Array, b: Array) -> Array:
    """Give each axis of a an axis of b beside it, multiply, and merge the pairs."""
    a = operand(a)
    b = operand(b)
    lengths = list(itertools.zip_longest(shape_of(a)[::-1], shape_of(b)[::-1], fillvalue=1))[::-1]
    spread_a = reshape(a, [length for of_a, _ in lengths for length in (of_a, 1)])
    spread_b = reshape(b, [length for _, of_b in lengths for length in (1, of_b)])
    return reshape(spread_a * spread_b, [of_a * of_b for of_a, of_b in lengths])


@implements(np.vdot)
def _vdot(a: Array, b: Array) -> Array:
    return _matmul(ravel(operand(a)).conj(), ravel(operand(b)))


@implements(np.cross, np.linalg.cross)
def _cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """With a′ = (a₁, a₂, a₀), a × b = (a·b′ − a′·b)′."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a = _moved(operand(a), axisa, -1)
    b = _moved(operand(b), axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ValueError(f"a cross product needs 2 or 3 components, not {a.shape[-1]} and {b.shape[-1]}")
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a = _in_space(a)
    b = _in_space(b)
    shifted = a * take(b, _NEXT_COMPONENT) - take(a, _NEXT_COMPONENT) * b
    return _moved(take(shifted, _NEXT_COMPONENT), -1, axisc)


def _moved(a: Array, source: int, destination: int) -> Array:
    """``np.moveaxis``, which records nothing if the axis stays."""
    return a if source == destination else np.moveaxis(a, source, destination)


def _in_space(vectors: Array) -> Array:
    """Give vectors in the plane a third component of zero."""
    if vectors.shape[-1] == 3:
        return vectors
    return np.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, 1)])


@implements(np.linalg.solve)
def _solve(a: Array, b: Array) -> Array:
    a = operand(a)
    b = operand(b)
    if b.ndim > 1:
        return products.solve(a, b)
    return products.solve(a, b[:, None])[..., 0]


@implements(np.linalg.inv)
def _inv(a: Array) -> Array:
    return products.solve(a, np.eye(a.shape[-1], dtype=a.dtype))


@implements(np.linalg.det)
def _det(a: Array) -> Array:
    return determinant(a)[..., 0, 0]


@implements(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    x = operand(x)
    result = np.zeros_like(x)
    for coefficient in operand(p):
        result = result * x + coefficient
    return result


@implements(np.clip)
def _clip(
    a: Array,
    a_min: Array | None = None,
    a_max: Array | None = None,
    *,
    min: Array | None = None,
    max: Array | None = None,
) -> Array:
    """NumPy has two names for each bound."""
    for lower in (a_min, min):
        if lower is not None:
            a = np.maximum(a, lower)
    for upper in (a_max, max):
        if upper is not None:
            a = np.minimum(a, upper)
    return a


@implements(np.round, np.around)
def _round(a: Array, decimals: int = 0) -> Array:
    return np.rint(a * 10**decimals) / 10**decimals


@implements(np.nan_to_num)
def _nan_to_num(x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    given = {"nan": nan, "posinf": posinf, "neginf": neginf}
    if not copy or any(map(np.ndim, given.values())):
        raise refusal("numpy.nan_to_num has no derivative rule with copy=False, or with arrays to fill in")
    fillers = {name: None if value is None else float(value) for name, value in given.items()}
    x = operand(x)
    if is_complex(x):
        return nan_to_num(x.real, **fillers) + 1j * nan_to_num(x.imag, **fillers)
    return nan_to_num(x, **fillers)


@implements(np.where)
def _where(condition: Array, *branches: Array) -> Array | tuple[Array, ...]:
    if not branches:
        return np.nonzero(condition)
    return select(np.not_equal(condition, 0), *map(operand, branches))


def _ignoring_nan(extreme: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return select(np.isnan(a), b, select(np.isnan(b), a, extreme(a, b)))


def _times_logarithm(x: Array, logarithm: Callable[[Array], Array], y: Array) -> Array:
    """0·log 0 is 0, and SciPy gives no warning for it."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return scale(x, logarithm(y))


COMPOSED_UFUNCS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "positive": lambda x: x * 1,
    "conjugate": lambda x: x * 1,
    "fabs": np.absolute,
    "reciprocal": lambda x: divide(indicator(True, x), x),
    "float_power": power,
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "psi": lambda x: polygamma(x, order=0),
    "xlogy": lambda x, y: _times_logarithm(x, np.log, y),
    "xlog1py": lambda x, y: _times_logarithm(x, np.log1p, y),
    "heaviside": lambda x, at_zero: select(np.equal(x, 0), at_zero, (np.sign(x) + 1) / 2),
    "fmax": lambda a, b: _ignoring_nan(np.maximum, a, b),
    "fmin": lambda a, b: _ignoring_nan(np.minimum, a, b),
    "logaddexp2": lambda a, b: logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "vecdot": lambda a, b: np.sum(a.conj() * b, axis=-1),
    "matvec": lambda a, b: _matmul(a, b[..., None])[..., 0],
    "voigt_profile": special.voigt_profile,
    "sici": lambda x: (special.sine_integral(x), special.cosine_integral(x)),
    "expit": sigmoid,
    "log_expit": lambda x: -logaddexp(0, -x),
}
"""The ufuncs of NumPy and SciPy, by name, that are not themselves primitives."""
