"""Making one array of whatever a user passes, and NumPy's functions that reshape, join and split arrays."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gnopt.autodiff.incidents import note_escape, refusal
from gnopt.autodiff.interface.registry import implements, implements_each
from gnopt.autodiff.primitives import structure
from gnopt.autodiff.primitives.guard import decided
from gnopt.autodiff.primitives.structure import Shape, assemble, shape_of
from gnopt.autodiff.tracer import Operand, Tracer
from gnopt.backend import Array, is_sparse, namespace, on_device, to_host
from gnopt.errors import InputError
from gnopt.tensors import as_array

_TRACER_OR_NUMBER = (Tracer, int, float, complex, np.generic)


def operand(value: Any) -> Any:
    """Return ``value`` as one array or tracer. Lists and object arrays that hold traced values are stacked.

    A number stays a number, since as an array it would widen the float32 values that it meets.
    """
    if isinstance(value, _TRACER_OR_NUMBER):
        return value
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if np.ma.isMaskedArray(value) or isinstance(value, np.matrix):
        raise refusal(f"a {type(value).__name__} has no derivative rules; pass a plain array")
    if is_sparse(value):
        raise refusal("a sparse matrix has derivative rules only for its operators, such as @")
    if isinstance(value, list | tuple | range):
        items = [operand(item) for item in value]
        if on_device(*items) or any(isinstance(item, Tracer) for item in items):
            return stack(items)
        return np.asarray(items)
    if on_device(value):
        return value
    if type(value) not in (np.ndarray, np.memmap):
        # It may have rules of its own, as pandas has for labels, for missing values and for std.
        note_escape(f"mixes traced values with a {type(value).__name__}")
    value = as_array(value)
    array = namespace(value).asarray(value)
    if array.dtype == object:
        return _from_objects(array)
    return array


def _from_objects(array: Array) -> Array:
    """Return the entries of an object array, any of which may be traced, as one array of numbers."""
    if not array.size:
        return np.zeros(array.shape)
    for item in array.flat:
        if not isinstance(item, _TRACER_OR_NUMBER) and not hasattr(item, "shape"):
            raise InputError(f"expected numbers, but found a {type(item).__name__}")
    runs = itertools.groupby(array.flat, lambda item: id(getattr(item, "element_of", None)))
    pieces = [_joined(list(run)) for _, run in runs]
    joined = pieces[0] if len(pieces) == 1 else concatenate(pieces)
    return joined if joined.shape == array.shape else reshape(joined, array.shape)


def _joined(items: list[Any]) -> Array:
    """Return a vector of scalars. Elements of one traced array are fetched from it in one step."""
    whole = getattr(items[0], "element_of", None)
    if whole is None:
        return stack(items)
    places = [item.position for item in items]
    if len(places) == whole.size and places == list(range(whole.size)):
        return whole.pinned()
    return structure.take(whole, np.array(places))


def on_host(indices: Any) -> Any:
    """Return indices or a setting, neither traced nor on a device."""
    if type(indices) in (int, slice):
        return indices
    plain = decided(indices)
    return plain if namespace(plain) is np else to_host(plain)[()]


@lru_cache(maxsize=256)
def placeholder(shape: Shape) -> Array:
    """Return a read-only array that takes no memory, on which NumPy can check arguments and find shapes."""
    return np.broadcast_to(False, shape)


# Reshaping


@implements(np.reshape)
def reshape(a: Operand, shape: Any, order: str = "C") -> Array:
    target = placeholder(shape_of(a)).reshape(shape).shape
    if order == "F":
        return transpose(reshape(transpose(a), target[::-1]))
    if order != "C":
        raise refusal(f"a traced value has no layout in memory, so it has no order={order!r}")
    return structure.reshape(a, ndim=len(shape_of(a)), shape=target)


@implements(np.ravel)
def ravel(a: Operand, order: str = "C") -> Array:
    return reshape(a, -1, order)


@implements(np.copy)
def _copy(a: Array) -> Array:
    return reshape(a, a.shape)


@implements_each(np.squeeze, np.expand_dims)
def _reshaped_as(function: Callable[..., Array], a: Array, *args: Any, **kwargs: Any) -> Array:
    """Reshape as ``function`` would, which only adds or removes axes of length 1."""
    return reshape(a, function(placeholder(shape_of(a)), *args, **kwargs).shape)


@implements_each(np.atleast_1d, np.atleast_2d)
def _with_enough_axes(function: Callable[..., Array], array: Array) -> Array:
    return _reshaped_as(function, operand(array))


@implements(np.broadcast_to)
def broadcast_to(array: Operand, shape: Any) -> Array:
    target = np.broadcast_to(placeholder(shape_of(array)), shape).shape
    return structure.broadcast(array, ndim=len(shape_of(array)), shape=target)


# Reordering axes


@implements(np.transpose)
def transpose(a: Operand, axes: Sequence[int] | None = None) -> Array:
    ndim = len(shape_of(a))
    if axes is None:
        return structure.permute(a, order=tuple(range(-1, -ndim - 1, -1)))
    order = normalize_axis_tuple(axes, ndim)
    placeholder(shape_of(a)).transpose(order)  # This raises NumPy's own error if an axis is missing.
    return structure.permute(a, order=tuple(axis - ndim for axis in order))


@implements_each(np.swapaxes, np.moveaxis, np.matrix_transpose)
def _transposed_as(function: Callable[..., Array], a: Array, *args: Any, **kwargs: Any) -> Array:
    """Transpose as ``function`` would. If axis k has length k, the result's shape is the order of axes."""
    numbered_axes = placeholder(tuple(range(a.ndim)))
    return transpose(a, function(numbered_axes, *args, **kwargs).shape)


@implements(np.flip)
def _flip(m: Array, axis: Any = None) -> Array:
    if axis is None:
        axis = range(m.ndim)
    index = [slice(None)] * m.ndim
    for flipped in normalize_axis_tuple(axis, m.ndim):
        index[flipped] = slice(None, None, -1)
    return m[tuple(index)]


@implements(np.flipud)
def _flipud(m: Array) -> Array:
    return _flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Array) -> Array:
    return _flip(m, 1)


# Joining


@implements(np.concatenate)
def concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    if axis is None:
        return concatenate([ravel(operand(piece)) for piece in arrays])
    pieces = [operand(piece) for piece in arrays]
    first = shape_of(pieces[0])
    axis = normalize_axis_index(axis, len(first))
    before = first[:axis]
    after = first[axis + 1 :]
    whole_later_axes = [(0, length, 1) for length in after]
    ranges = []
    end = 0
    for shape in map(shape_of, pieces):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError(f"cannot concatenate shapes {first} and {shape} along axis {axis}")
        start = end
        end = start + shape[axis]
        ranges.append(((start, end, 1), *whole_later_axes))
    return assemble(*pieces, ranges=tuple(ranges), shape=(end, *after))


@implements(np.append)
def _append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


@implements(np.stack)
def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    pieces = [operand(piece) for piece in arrays]
    shapes = set(map(shape_of, pieces))
    if len(shapes) != 1:
        raise ValueError(f"stack needs at least one array, and all of one shape, not {sorted(shapes)}")
    (shape,) = shapes
    axis = normalize_axis_index(axis, len(shape) + 1)
    if not shape:
        return structure.vector(*pieces)
    if axis == 0:  # One reshape serves for all the rows that a loop has gathered.
        return reshape(concatenate(pieces), (len(pieces), *shape))
    return concatenate([_reshaped_as(np.expand_dims, piece, axis) for piece in pieces], axis)


@implements(np.hstack)
def _hstack(tup: Sequence[Array]) -> Array:
    pieces = [np.atleast_1d(operand(piece)) for piece in tup]
    return concatenate(pieces, axis=0 if pieces[0].ndim == 1 else 1)


@implements(np.vstack)
def _vstack(tup: Sequence[Array]) -> Array:
    return concatenate([np.atleast_2d(operand(piece)) for piece in tup])


@implements(np.column_stack)
def _column_stack(tup: Sequence[Array]) -> Array:
    columns = []
    for piece in tup:
        rows = np.atleast_2d(np.transpose(operand(piece)))
        columns.append(rows.T)
    return concatenate(columns, axis=1)


# Splitting


@implements_each(np.split, np.array_split)
def _split(split: Callable[..., Any], ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    earlier_axes = (slice(None),) * normalize_axis_index(axis, ary.ndim)
    pieces = []
    for run in split(np.arange(ary.shape[axis]), indices_or_sections):
        part = slice(run[0], run[-1] + 1) if len(run) else slice(0)
        pieces.append(ary[(*earlier_axes, part)])
    return pieces
