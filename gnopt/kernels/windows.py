"""The geometry of a window that slides over N × C × H × W images, and the checks on a kernel's arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gnopt.backend import USUAL_HOST_TYPES, Array, batches, namespace
from gnopt.checks import real_array, whole_number, working_dtype
from gnopt.errors import InputError
from gnopt.threads import threaded_map

Pair = tuple[int, int]
"""A number for the vertical axis, and one for the horizontal."""

Pairs = tuple[Pair, ...]
"""The fields of a ``Window``. Numba takes a plain tuple in a fraction of the time that a named one needs."""

_PIXELS_PER_TASK = 1 << 19
"""Enough work to repay handing it to a thread."""

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Window(NamedTuple):
    """A *tap* (r, s) is one position in the window.

    At output (p, q) it covers the pixel (p·stride + r − padding, q·stride + s − padding).
    """

    image: Pair
    size: Pair
    stride: Pair
    padding: Pair
    output: Pair

    def without_idle_strides(self) -> "Window":
        """With one output along an axis, its stride means nothing, and a long one only slows a kernel."""
        down = self.stride[0] if self.output[0] > 1 else 1
        across = self.stride[1] if self.output[1] > 1 else 1
        return Window(self.image, self.size, (down, across), self.padding, self.output)


def window_over(image: Any, size: Any, stride: Any, padding: Any) -> Window:
    """Return the window on an image of (height, width). The others are each one number or two."""
    size = pair(size, "the window")
    stride = pair(stride, "stride")
    padding = pair(padding, "padding", minimum=0)
    height, width = image
    room_down = height + 2 * padding[0] - size[0]
    room_across = width + 2 * padding[1] - size[1]
    if room_down < 0 or room_across < 0:
        raise InputError(
            f"the window of {size} is larger than the image of {(height, width)} with padding {padding}"
        )
    output = (room_down // stride[0] + 1, room_across // stride[1] + 1)
    return Window((height, width), size, stride, padding, output)


def for_each_plane(kernel: Callable[..., None], planes: int, window: Window, *arrays: Array | None) -> None:
    """Share the channels of all the images between threads, as ``kernel(first, stop, window, *arrays)``.

    The kernel is given the window as ``Pairs``, and the arrays flattened.
    """
    arguments = [tuple(window), *[array if array is None else array.ravel() for array in arrays]]
    most = _PIXELS_PER_TASK // max(math.prod(window.image), 1)
    if planes <= most:
        kernel(0, planes, *arguments)
    else:
        threaded_map(lambda part: kernel(part.start, part.stop, *arguments), batches(planes, most))


def pair(value: Any, name: str, minimum: int = 1) -> Pair:
    """Return two checked integers, from two or from one."""
    if not isinstance(value, (tuple, list)):
        number = whole_number(value, name, minimum)
        return number, number
    if len(value) != 2:
        raise InputError(f"{name} must be one integer or two, not {value!r}")
    return whole_number(value[0], name, minimum), whole_number(value[1], name, minimum)


def four_axes(shape: Any, name: str) -> tuple[int, ...]:
    """Return the checked shape of a batch of images or of filters."""
    # An array's own shape passes at once. The checks below take a fifth of a small GPU kernel's call.
    if type(shape) is tuple and list(map(type, shape)) == [int] * 4 and min(shape) >= 0:
        return shape
    if np.shape(shape) != (4,):
        raise InputError(
            f"{name} must have four axes (images or filters, channels, height, width), not {shape}"
        )
    return tuple(whole_number(side, f"each side of {name}", 0) for side in shape)


def require_shape(found: Any, expected: tuple[int, ...], name: str) -> None:
    if tuple(found) != expected:
        raise InputError(f"{name} has shape {tuple(found)}, but must have shape {expected}")


def floats(xp: Any = np, /, **arrays: Any) -> list[Array]:
    """Return the named arrays, contiguous, in float32 if all are and otherwise in float64.

    They are on the device if ``xp`` or any one of them is.
    """
    given = list(arrays.values())
    if xp is np and _are_ready(given):
        return given
    checked = [real_array(array, name) for name, array in arrays.items()]
    if xp is np:
        xp = namespace(*checked)
    dtype = np.result_type(*(working_dtype(array.dtype) for array in checked))
    return [xp.asarray(array, dtype, order="C") for array in checked]


def _are_ready(arrays: list[Any]) -> bool:
    """Return whether ``floats`` would change nothing, which is usual, and quicker to see than to find out."""
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.c_contiguous or array.dtype != arrays[0].dtype:
            return False
    return arrays[0].dtype in _FLOATS


def result_buffer(out: Array | None, shape: tuple[int, ...], *operands: Array) -> Array:
    """Return an array for a result like the operands: the user's ``out`` once it is checked, or a new one."""
    xp = namespace(*operands)
    dtype = operands[0].dtype
    if out is None:
        return xp.empty(shape, dtype)
    is_like_operands = isinstance(out, xp.ndarray) and out.dtype == dtype and out.flags.c_contiguous
    if not is_like_operands or not getattr(out.flags, "writeable", True):  # CuPy has no such flag.
        raise InputError(f"out must be a writable, C-contiguous {xp.__name__} array of {dtype}")
    require_shape(out.shape, shape, "out")
    if any(xp.may_share_memory(out, operand) for operand in operands):
        raise InputError("out overlaps an input")
    return out


def traceable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a traced argument take over the call, as it does for NumPy's own functions."""

    @functools.wraps(function)
    def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        arguments: tuple[Any, ...] = (*args, *kwargs.values())
        for argument in arguments:
            # Autodiff imports the kernels, so its tracers are known here only by this method.
            if type(argument) not in USUAL_HOST_TYPES and hasattr(type(argument), "place"):
                return argument.__array_function__(dispatch, (type(argument),), args, kwargs)
        return function(*args, **kwargs)

    return dispatch
