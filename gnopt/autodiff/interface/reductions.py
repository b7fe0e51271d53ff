"""NumPy functions that reduce or accumulate along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.inside_scipy import TWINS
from gnopt.autodiff.interface.complex_numbers import squared_modulus
from gnopt.autodiff.interface.registry import implements
from gnopt.autodiff.interface.shapes import concatenate, operand, ravel
from gnopt.autodiff.primitives import reductions, structure
from gnopt.autodiff.primitives.structure import shape_of
from gnopt.autodiff.tracer import is_complex
from gnopt.backend import Array, is_number


def _axes(a: Array, axis: Any) -> tuple[int, ...]:
    """Return the axes in order, counted from the end. None stands for all."""
    ndim = len(shape_of(a))
    if axis is None:
        return tuple(range(-ndim, 0))
    return tuple(sorted(k - ndim for k in normalize_axis_tuple(axis, ndim)))


def _reduce(
    primitive: Callable[..., Array], a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Array:
    """Give NumPy's arguments to a primitive that takes ``axes`` and keeps them with length 1."""
    axes = _axes(a, axis)
    if dtype is not None:
        a = a.astype(dtype)
    reduced = primitive(a, axes=axes)
    if keepdims:
        return reduced
    ndim = len(reduced.shape)
    kept = tuple([reduced.shape[k] for k in range(-ndim, 0) if k not in axes])
    return structure.reshape(reduced, ndim=ndim, shape=kept)


def _product(a: Array, *, axes: tuple[int, ...]) -> Array:
    """Multiply halves together, so that no derivative divides by an entry."""
    for axis in axes:
        a = np.moveaxis(a, axis, 0)
        if len(a) == 0:
            a = a.sum(0, keepdims=True) + 1  # The empty product, still traced.
        while len(a) > 1:
            half = len(a) // 2
            a = concatenate([a[:half] * a[half : 2 * half], a[2 * half :]])
        a = np.moveaxis(a, 0, axis)
    return a


def logsumexp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """log Σ exp(a) over ``axis``, without overflow."""
    result = _reduce(reductions.logsumexp, operand(a), axis, keepdims=True)
    return result if keepdims else np.squeeze(result, _axes(result, axis))


TWINS.add("logsumexp")


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[k] for k in _axes(a, axis))


@implements(np.mean)
def _mean(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce(structure.total, a, axis, keepdims=keepdims) / _count(a, axis)


@implements(np.var)
def _var(a: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    deviations = a - _mean(a, axis, keepdims=True)
    squares = squared_modulus(deviations) if is_complex(a) else deviations**2
    return np.sum(squares, axis, keepdims=keepdims) / (_count(a, axis) - ddof)


@implements(np.std)
def _std(a: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


@implements(np.nansum)
def _nansum(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(np.nan_to_num(a, posinf=np.inf, neginf=-np.inf), axis, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    counts = np.sum((~np.isnan(a)).astype(a.dtype), axis, keepdims=keepdims)
    return _nansum(a, axis, keepdims=keepdims) / counts


@implements(np.ptp)
def _ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.trace)
def _trace(a: Array) -> Array:
    return np.diagonal(a).sum(-1)


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    of_vectors = len(_axes(x, axis)) == 1
    if ord in (None, "fro") or (ord == 2 and of_vectors):
        return np.sqrt(np.sum(squared_modulus(x), axis, keepdims=keepdims))
    if ord == 1 and of_vectors:
        return np.sum(abs(x), axis, keepdims=keepdims)
    if ord == np.inf and of_vectors:
        return np.max(abs(x), axis, keepdims=keepdims)
    if of_vectors and is_number(ord) and ord > 1:
        return np.sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)
    raise refusal(f"numpy.linalg.norm has no derivative rule for ord={ord!r}")


@implements(np.cumsum)
def _cumsum(a: Array, axis: int | None = None) -> Array:
    if axis is None:
        a = ravel(a)
        axis = 0
    return structure.cumsum(a, axis=normalize_axis_index(axis, a.ndim) - a.ndim, reverse=False)


@implements(np.diff)
def _diff(a: Array, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if prepend is not None or append is not None:
        a = operand(a)
        one_layer = list(a.shape)
        one_layer[axis] = 1
        pieces = [piece for piece in (prepend, a, append) if piece is not None]
        a = concatenate(
            [piece if np.ndim(piece) else np.broadcast_to(piece, one_layer) for piece in pieces], axis
        )
    a = np.moveaxis(a, axis, 0)
    for _ in range(n):
        a = a[1:] - a[:-1]
    return np.moveaxis(a, 0, axis)


implements(np.sum)(partial(_reduce, structure.total))
implements(np.prod)(partial(_reduce, _product))
implements(np.max, np.amax)(partial(_reduce, reductions.largest))
implements(np.min, np.amin)(partial(_reduce, reductions.smallest))
