"""Linear primitives that move, repeat or add up entries. They come in pairs that transpose each other."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gnopt.autodiff.tracer import Operand, Primitive, Tangents, dtype_of, is_complex
from gnopt.backend import Array, Indices, is_device, namespace, read_only, sums

Shape: TypeAlias = tuple[int, ...]
Ranges: TypeAlias = tuple[tuple[int, int, int], ...]
"""The (start, stop, step) of a ``range`` for each trailing axis."""


class Region(NamedTuple):
    """An array that is ``values`` within ``ranges`` and zero elsewhere."""

    values: Array
    ranges: Ranges


def shape_of(value: Operand) -> Shape:
    return getattr(value, "shape", ())


def positions(shape: Shape) -> Indices:
    """Return the row-major position of each entry."""
    return np.arange(math.prod(shape)).reshape(shape)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Return ``dtype.name``, which NumPy takes longer to spell out than to cast a short array."""
    return dtype.name


def linear(name: str, compute: Callable[..., Array], transpose: Callable[..., Any]) -> Primitive:
    """Return a primitive that is linear in its first operand x. Any others are indices.

    Its transpose is ``transpose(g, x.shape, *indices, **params)``.
    """

    def linearize(tangents: list[Array], output: Array, x: Array, *indices: Array, **params: Any) -> Array:
        return primitive(tangents[0], *indices, **params)

    def transposed(g: Array, position: int, operands: list[Any], **params: Any) -> Array | Region:
        return transpose(g, operands[0].shape, *operands[1:], **params)

    primitive = Primitive(name, compute, linearize, transposed, takes_complex=True)
    return primitive


def _leading(shape: Shape, ndim: int) -> Shape:
    """Return the shape without its last ``ndim`` axes. ``shape[:-ndim]`` would be wrong for 0."""
    return shape[: len(shape) - ndim]


def _trailing(shape: Shape, ndim: int) -> Shape:
    return shape[len(shape) - ndim :]


def _broadcast(x: Array, *, ndim: int, shape: Shape) -> Array:
    xp = namespace(x)
    x = xp.asarray(x)
    leading = _leading(x.shape, ndim)
    new_axes = (1,) * (len(shape) - ndim)
    aligned = x.reshape(leading + new_axes + _trailing(x.shape, ndim))
    if xp is not np or not aligned.flags.c_contiguous:
        return xp.broadcast_to(aligned, leading + shape)
    # The same view as that of ``broadcast_to``, which takes as long as five operations on short arrays.
    strides = [stride * (length != 1) for stride, length in zip(aligned.strides, aligned.shape, strict=True)]
    return read_only(np.ndarray(leading + shape, aligned.dtype, aligned, 0, strides))


def _reshape(x: Array, *, ndim: int, shape: Shape) -> Array:
    if not hasattr(x, "reshape"):  # A Python number.
        return np.reshape(x, shape)
    return x.reshape(_leading(x.shape, ndim) + shape)


def _broadcast_transpose(g: Array, x_shape: Shape, *, ndim: int, shape: Shape) -> Array:
    """Sum over the axes along which x was repeated."""
    original = _trailing(x_shape, ndim)
    aligned = (1,) * (len(shape) - ndim) + original
    repeated_axes = tuple(axis for axis in range(-len(shape), 0) if aligned[axis] != shape[axis])
    if repeated_axes:
        g = total(g, axes=repeated_axes)
    return reshape(g, ndim=len(shape), shape=original)


def _total_transpose(g: Array, x_shape: Shape, *, axes: tuple[int, ...]) -> Array:
    """Repeat along the axes that were summed."""
    ndim = -min(axes, default=0)
    return broadcast(g, ndim=ndim, shape=_trailing(x_shape, ndim))


def _permute(x: Array, *, order: tuple[int, ...]) -> Array:
    leading_axes = range(x.ndim - len(order))
    return x.transpose(*leading_axes, *order)


def _permute_transpose(g: Array, x_shape: Shape, *, order: tuple[int, ...]) -> Array:
    axes = range(-len(order), 0)
    return permute(g, order=tuple([axes[order.index(axis)] for axis in axes]))


@lru_cache(maxsize=1024)
def index_of(ranges: Ranges) -> tuple[Any, ...]:
    """Return the ranges as slices. One that runs down to 0 stops at −1, which a slice spells as None."""
    slices = [slice(start, stop if stop >= 0 else None, step) for start, stop, step in ranges]
    return (..., *slices)


def _assemble(*pieces: Array, ranges: Sequence[Ranges], shape: Shape) -> Array:
    xp = namespace(*pieces)
    leading = _leading(shape_of(pieces[0]), len(shape))
    result = xp.zeros(leading + shape, xp.result_type(*pieces))
    for piece, place in zip(pieces, ranges, strict=True):
        result[index_of(place)] += piece
    return result


def _assemble_tangents(tangents: Tangents, *_: Array, ranges: Sequence[Ranges], shape: Shape) -> Array:
    pieces = []
    places = []
    for tangent, place in zip(tangents, ranges, strict=True):
        if tangent is not None:
            pieces.append(tangent)
            places.append(place)
    return assemble(*pieces, ranges=tuple(places), shape=shape)


def _entry(x: Array, *, index: tuple[int, ...]) -> Array:
    if x.ndim == len(index):  # With an ellipsis NumPy would give an array, whose arithmetic is slower.
        return x[index]
    trailing: tuple[Any, ...] = (..., *index)
    return x[trailing]


def _entry_transpose(g: Array, x_shape: Shape, *, index: tuple[int, ...]) -> Region:
    ranges = tuple([(position, position + 1, 1) for position in index])
    return Region(reshape(g, ndim=0, shape=(1,) * len(index)), ranges)


def _vector(*scalars: Array) -> Array:
    xp = namespace(*scalars)
    if xp is np and not shape_of(scalars[0]):
        return np.array(scalars)
    return xp.stack([xp.asarray(scalar) for scalar in scalars], axis=-1)


def _vector_tangents(tangents: Tangents, *_: Array) -> Array:
    moving = [position for position, tangent in enumerate(tangents) if tangent is not None]
    stacked = vector(*[tangent for tangent in tangents if tangent is not None])
    if len(moving) == len(tangents):
        return stacked
    return scatter(stacked, np.array(moving), length=len(tangents))


def _scatter(values: Array, indices: Array, *, length: int) -> Array:
    if is_complex(values):
        real_part = _scatter(values.real, indices, length=length)
        return real_part + 1j * _scatter(values.imag, indices, length=length)
    xp = namespace(values)
    leading = values.shape[:-1]
    if is_device(xp):
        sums = xp.zeros((*leading, length), values.dtype)
        xp.add.at(sums, (..., indices), values)
        return sums
    rows = math.prod(leading)
    # After pooling, for one, nothing is added.
    if 1 < rows < len(indices) and _are_distinct(indices, length):
        placed = np.zeros((rows, length), values.dtype)
        for destination, row in zip(placed, values.reshape(rows, -1), strict=True):
            destination[indices] = row
        return placed.reshape(*leading, length)
    # One ``bincount`` serves all rows, if each is given its own run of bins.
    bins = np.arange(rows)[:, None] * length + indices
    sums = np.bincount(bins.ravel(), values.ravel(), rows * length)
    return sums.reshape(*leading, length).astype(values.dtype, copy=False)


def _are_distinct(indices: Array, length: int) -> bool:
    is_taken = np.zeros(length, bool)
    is_taken[indices] = True
    return np.count_nonzero(is_taken) == len(indices)


def _cast_tangent(tangents: list[Array], *_: Array, dtype: str) -> Array | None:
    if np.dtype(dtype).kind not in "fc":  # Truth values and integers are piecewise constant.
        return None
    return cast(tangents[0], dtype=dtype)


def _cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    xp = namespace(x)
    if reverse:
        return xp.flip(xp.cumsum(xp.flip(x, axis), axis), axis)
    return xp.cumsum(x, axis)


reshape: Primitive = linear(
    "reshape",
    _reshape,
    lambda g, x_shape, *, ndim, shape: reshape(g, ndim=len(shape), shape=_trailing(x_shape, ndim)),
)
"""Give the last ``ndim`` axes a new ``shape``."""

broadcast = linear("broadcast", _broadcast, _broadcast_transpose)
"""Broadcast the last ``ndim`` axes to ``shape``."""

total = linear("sum", sums, _total_transpose)
"""Sum over ``axes``, keeping them with length 1."""

permute: Primitive = linear("permute", _permute, _permute_transpose)
"""Put the last axes in a new ``order``."""

extract = linear("slice", lambda x, *, ranges: x[index_of(ranges)], lambda g, _, *, ranges: Region(g, ranges))
"""Take a strided range of each trailing axis."""

assemble: Primitive = Primitive(
    "assemble",
    _assemble,
    _assemble_tangents,
    lambda g, position, _, *, ranges, shape: extract(g, ranges=ranges[position]),
    takes_complex=True,
)
"""Add pieces into their ``ranges`` of a zero array: padding, concatenation and stacking."""

entry = linear("entry", _entry, _entry_transpose)
"""``x[..., *index]``, for non-negative integers."""

vector: Primitive = Primitive(
    "vector",
    _vector,
    _vector_tangents,
    lambda g, position, _: entry(g, index=(position,)),
    takes_complex=True,
)
"""Stack scalars along a new last axis."""

take: Primitive = linear(
    "take",
    lambda x, indices: x.take(indices, axis=-1),
    lambda g, x_shape, indices: scatter(g, indices, length=x_shape[-1]),
)
"""``x[..., indices]`` for a vector of non-negative indices."""

scatter: Primitive = linear("scatter", _scatter, lambda g, _, indices, *, length: take(g, indices))
"""Add ``values[..., k]`` into position ``indices[k]`` of a zero array."""

cumsum: Primitive = linear(
    "cumsum", _cumsum, lambda g, _, *, axis, reverse: cumsum(g, axis=axis, reverse=not reverse)
)
"""Running sums along ``axis``, from its far end if ``reverse``."""

cast: Primitive = Primitive(
    "cast",
    lambda x, *, dtype: namespace(x).asarray(x).astype(dtype),
    _cast_tangent,
    lambda g, *_, dtype: g,
    takes_complex=True,
)
"""Convert to the type named ``dtype``."""

real: Primitive = linear("real", lambda z: z.real, lambda g, _: g)
"""The real part."""


def swap(x: Array) -> Array:
    """Exchange the last two axes."""
    return permute(x, order=(-1, -2))


def stretch(tangent: Array, shape: Shape) -> Array:
    """Broadcast a tangent to (directions, *shape)."""
    if tangent.shape[1:] == shape:
        return tangent
    return broadcast(tangent, ndim=tangent.ndim - 1, shape=shape)


def stretch_stack(tangent: Array | None, stack: Shape, ndim: int) -> Array | None:
    """Broadcast the tangent of a stack of ``ndim``-dimensional arrays to (directions, *stack, ...).

    Otherwise its axis of directions could be aligned with one of the other operand's stacking axes.
    """
    if tangent is None:
        return None
    return stretch(tangent, stack + tangent.shape[-ndim:])


def in_dtype(x: Array, dtype: np.dtype[Any]) -> Array:
    """Return x in this dtype. If it has it already, nothing is copied or recorded."""
    return x if dtype_of(x) == dtype else cast(x, dtype=name_of(dtype))
