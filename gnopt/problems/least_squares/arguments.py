"""Checks on the arguments that ``least_squares`` and ``curve_fit`` share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gnopt.backend import Array, on_device
from gnopt.checks import finite_array, real_array
from gnopt.errors import InputError


class CallError(InputError, TypeError):
    """A mistake in a call for which Python or SciPy raises ``TypeError``."""


def require_function(function: Any, name: str) -> None:
    if not callable(function):
        raise CallError(f"{name} must be a function, not {function!r}")


def with_arguments(
    function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None
) -> Callable[[Array], Any]:
    # A lone argument may be given without a tuple around it.
    positional = args if isinstance(args, tuple | list) else (args,)
    keywords = kwargs or {}
    return lambda x: function(x, *positional, **keywords)


def checked_start(x0: Any, name: str) -> Array:
    if on_device(x0):
        raise InputError(
            f"{name} is on the GPU, but least_squares takes only NumPy arrays; train fits networks there"
        )
    start = np.atleast_1d(finite_array(x0, name)).astype(np.float64)
    if not start.size:
        raise InputError(f"{name} has no parameters")
    return start


def parameter_names(x0: Any) -> tuple[str, ...]:
    """Return the names that a named tuple or a labelled pandas Series gives to its entries, or none."""
    labels = getattr(x0, "_fields", None)
    if labels is None and hasattr(x0, "iloc"):
        labels = x0.index
    if labels is None or len(labels) != np.size(x0) or not all(isinstance(label, str) for label in labels):
        return ()
    return tuple(labels)


def for_each_parameter(value: Any, shape: tuple[int, ...], name: str) -> Array:
    """Return a number, or an array that broadcasts to the parameters' shape, as a flat float64 array."""
    given = real_array(value, name)
    entries = np.empty(shape)
    try:
        entries[...] = given
    except ValueError:
        raise InputError(f"{name} must be a number or an array of shape {shape}, not {given.shape}") from None
    return entries.ravel()


def checked_bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the flat lower and upper bounds, from a pair or from SciPy's ``Bounds``."""
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    try:
        lower, upper = (for_each_parameter(side, shape, "a bound") for side in pair)
    except (TypeError, ValueError):
        raise InputError(
            f"bounds must be (lower, upper), each a number or an array of shape {shape}"
        ) from None
    is_ordered = lower <= upper
    if not is_ordered.all():
        j = is_ordered.argmin()
        raise InputError(f"no value is within the bounds of parameter {j}, {lower[j]} to {upper[j]}")
    return lower, upper


def require_within_bounds(x: Array, lower: Array, upper: Array, name: str) -> None:
    is_inside = (lower <= x) & (x <= upper)
    if not is_inside.all():
        j = is_inside.argmin()
        raise InputError(f"{name}[{j}] is {x[j]}, which is outside its bounds, {lower[j]} to {upper[j]}")


def are_bounded(lower: Array, upper: Array) -> bool:
    return bool(np.isfinite(lower).any() or np.isfinite(upper).any())
