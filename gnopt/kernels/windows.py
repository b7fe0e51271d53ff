"""The geometry of a window that slides over N × C × H × W images, and the checks on a kernel's arguments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gnopt.backend import Array, namespace
from gnopt.checks import real_array, whole_number, working_dtype
from gnopt.errors import InputError

Pair = tuple[int, int]
Function = TypeVar("Function", bound=Callable[..., Any])


class Window(NamedTuple):
    """Output (p, q) covers the pixels (p·stride + r − padding, q·stride + s − padding) for each tap."""

    image: Pair
    size: Pair
    stride: Pair
    padding: Pair
    output: Pair


def window_over(image: Any, size: Any, stride: Any, padding: Any) -> Window:
    """Sizes, strides and paddings are each one number, or one for each axis."""
    size, stride, padding = pair(size, "the window"), pair(stride, "stride"), pair(padding, "padding", 0)
    (height, width), room = (
        image,
        [side + 2 * pad - k for side, pad, k in zip(image, padding, size, strict=True)],
    )
    if min(room) < 0:
        raise InputError(
            f"the window of {size} is larger than the image of {(height, width)} with padding {padding}"
        )
    return Window(
        (height, width), size, stride, padding, (room[0] // stride[0] + 1, room[1] // stride[1] + 1)
    )


def pair(value: Any, name: str, minimum: int = 1) -> Pair:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise InputError(f"{name} must be one integer or two, not {value!r}")
    return whole_number(both[0], name, minimum), whole_number(both[1], name, minimum)


def four_axes(shape: Any, name: str) -> tuple[int, int, int, int]:
    if np.shape(shape) != (4,):
        raise InputError(
            f"{name} must have four axes (images or filters, channels, height, width), not {shape}"
        )
    a, b, c, d = (whole_number(side, f"each side of {name}", 0) for side in shape)
    return a, b, c, d


def require_shape(found: Any, expected: tuple[int, ...], name: str) -> None:
    if tuple(found) != expected:
        raise InputError(f"{name} has shape {tuple(found)}, but must have shape {expected}")


def floats(xp: Any = np, /, **arrays: Any) -> list[Array]:
    """Contiguous arrays, float32 if all are and otherwise float64; on the device if ``xp`` or any one is."""
    xp = namespace(*arrays.values()) if xp is np else xp
    checked = [real_array(array, name) for name, array in arrays.items()]
    dtype = np.result_type(*(working_dtype(array.dtype) for array in checked))
    return [xp.asarray(array, dtype, order="C") for array in checked]


def result_buffer(out: Array, shape: tuple[int, ...], *operands: Array) -> Array:
    """``out``, if it can take a result like the operands, or else a new array if it is None."""
    xp, dtype = namespace(*operands), operands[0].dtype
    if out is None:
        return xp.empty(shape, dtype)
    is_like = isinstance(out, xp.ndarray) and out.dtype == dtype and out.flags.c_contiguous
    if not (is_like and getattr(out.flags, "writeable", True)):
        raise InputError(f"out must be a writable, C-contiguous {xp.__name__} array of {dtype}")
    require_shape(out.shape, shape, "out")
    if any(xp.may_share_memory(out, operand) for operand in operands):
        raise InputError("out overlaps an input")
    return out


def traceable(function: Function) -> Function:
    """Let a traced argument take over the call, as it does for NumPy's own functions."""

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if hasattr(type(argument), "place"):
                return argument.__array_function__(dispatch, (type(argument),), args, kwargs)
        return function(*args, **kwargs)

    return dispatch  # type: ignore[return-value]
