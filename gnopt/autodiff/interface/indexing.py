"""Reading entries of a traced array by index."""

import operator
from typing import Any

import numpy as np

from gnopt.autodiff.interface.shapes import on_host, placeholder, ravel, reshape
from gnopt.autodiff.primitives import structure
from gnopt.autodiff.primitives.structure import positions
from gnopt.autodiff.tracer import Tracer
from gnopt.backend import Array


def plain_index(index: Any) -> tuple[Any, ...]:
    """Return the index as a tuple with nothing traced and nothing on a device."""
    if isinstance(index, tuple):
        return tuple(map(on_host, index))
    return (on_host(index),)


def of_one_entry(index: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the index in non-negative integers if it names one entry within the shape, and else None."""
    if type(index) is int and len(shape) == 1 and 0 <= index < shape[0]:  # By far the commonest.
        return (index,)
    parts = index if type(index) is tuple else (index,)
    if not shape or len(parts) != len(shape):
        return None
    positions = []
    for part, length in zip(parts, shape, strict=True):
        if type(part) not in (int, np.int64) or not -length <= part < length:
            return None
        positions.append(int(part) % length)
    return tuple(positions)


def read_entry(array: Tracer, index: tuple[int, ...]) -> Any:
    """Return one entry, for an index from ``of_one_entry``."""
    recording, slot = array.place()
    return recording.record_entry(structure.entry, slot, index)


def is_basic(index: tuple[Any, ...]) -> bool:
    """Return whether the index has only integers and slices, with which NumPy gives a view and not a copy."""
    return all(map(_is_basic_part, index))


def read(array: Tracer, index: tuple[Any, ...]) -> Array:
    """Return ``array[index]``."""
    if not is_basic(index):
        sources = positions(array.shape)[index]
        return reshape(structure.take(ravel(array), sources.ravel()), sources.shape)
    ndim = len(array.shape)
    shape = placeholder(array.shape)[index].shape
    ranges = tuple(map(_range, _one_part_per_axis(index, ndim), array.shape))
    picked = structure.extract(array, ranges=ranges)
    if picked.shape == shape:
        return picked
    # An integer drops its axis, and None adds one.
    return structure.reshape(picked, ndim=ndim, shape=shape)


def _is_basic_part(part: Any) -> bool:
    if part is None or part is ...:
        return True
    return isinstance(part, (slice, int, np.integer)) and not isinstance(part, bool)


def _one_part_per_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    """Return a basic index without its Nones, and with whole slices for the axes that it leaves out."""
    parts = [part for part in index if part is not None]
    if len(parts) == ndim and ... not in parts:
        return parts
    ellipsis = parts.index(...) if ... in parts else len(parts)
    before = parts[:ellipsis]
    after = parts[ellipsis + 1 :]
    left_out = ndim - len(before) - len(after)
    return before + [slice(None)] * left_out + after


def _range(part: Any, length: int) -> tuple[int, int, int]:
    """Return the (start, stop, step) of an integer or a slice."""
    if not isinstance(part, slice):
        start = operator.index(part) % length
        return start, start + 1, 1
    if len(range(length)[part]) == 0:
        return 0, 0, 1
    return part.indices(length)
