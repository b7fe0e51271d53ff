"""Lanes: the part of a derivative that has the shape of its array.

A lane gives each entry of an array y a parameter, and the partial derivative of that entry by it. Both are
arrays that broadcast against y, so that in a curve fit a lane is one number and one column of J, and in
``x[indices]`` it is the indices and the number 1. Several lanes may be stacked along a leading axis.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from gnopt.autodiff.primitives.structure import Shape
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array

ABSENT = -1
"""In place of a parameter, where a lane says nothing about an entry. The partial derivative there is zero."""


class Columns(NamedTuple):
    """The parameters of a stack of ``width`` lanes, as bytes, so that equal ones are found by hashing.

    ``shape`` has length 1, or no axis if it would lead, wherever they are the same along an axis.
    """

    width: int
    shape: Shape
    content: bytes

    @classmethod
    def of(cls, array: Array) -> "Columns":
        """Return the columns that an array of shape (width, ...) holds."""
        for axis in range(1, array.ndim):
            if array.shape[axis] > 1:
                before = (slice(None),) * axis
                first = array[(*before, slice(1))]
                # The last slice alone nearly always shows a difference.
                if (array[(*before, slice(-1, None))] == first).all() and (array == first).all():
                    array = first
        shape = array.shape[1:]
        while shape and shape[0] == 1:
            shape = shape[1:]
        return cls(len(array), shape, array.astype(np.int32, copy=False).tobytes())

    def array(self, ndim: int) -> Array:
        """Return them with an axis for the lanes, and ``ndim`` more."""
        return np.frombuffer(self.content, np.int32).reshape(self.width, *padded(self.shape, ndim))

    def vary_along(self, axis: int) -> bool:
        """Return whether they differ along an axis, which is counted from the end."""
        return -axis <= len(self.shape) and self.shape[axis] > 1


Lanes: TypeAlias = dict[Columns, Node]
"""The partial derivatives of each stack of lanes. They broadcast to (width, *y.shape)."""


def padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def add_lane(tape: Tape, lanes: Lanes, columns: Columns, partials: Node) -> None:
    """Put a lane among others. If one of them has the same columns, add it to that."""
    other = lanes.get(columns)
    lanes[columns] = partials if other is None else tape.add(other, partials)


def split_shape(partials: Node, ndim: int) -> tuple[Shape, Shape]:
    """Return the axis of lanes, if the partials differ along it, and their ``ndim`` other axes."""
    shape = padded(partials.shape, ndim + 1)
    return shape[: shape[0] > 1], shape[1:]


def is_same_for_all_entries(partials: Node, ndim: int) -> bool:
    return math.prod(split_shape(partials, ndim)[1]) == 1


def with_axes(tape: Tape, partials: Node, ndim: int, shape: Shape) -> Node:
    """Return the partials of an array of ``ndim`` axes with those axes reshaped, and the lanes' axis kept."""
    stack, _ = split_shape(partials, ndim)
    if not stack and math.prod(shape) == 1:
        return tape.reshape(partials, ())
    return tape.reshape(partials, stack + shape)
