"""Validation of what users pass in. Every message names the argument and, for arrays, the place."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from gnopt.backend import Array, Sparse, namespace, scipy_module, to_host
from gnopt.errors import BudgetError, InputError
from gnopt.memory import memory_limit, memory_share
from gnopt.tensors import as_array

_TRIVIAL_BYTES = 1 << 18
"""Python itself takes a hundred times this, and reading the limits takes longer than so small a job."""


def real_array(value: Any, name: str) -> Array:
    """``value`` as an array of booleans, integers or floats. A tensor gives an array on its own device."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # The usual case, at a tenth of the cost.
        return value
    value = as_array(value, name)
    try:
        array = namespace(value).asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # The last is for listed tensors in a graph.
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a dense array of real numbers, but has dtype {array.dtype}")
    if _has_masked_entries(value):
        raise InputError(f"{name} has masked entries; fill or drop them first")
    return array


def _has_masked_entries(value: Any) -> bool:
    """NumPy drops the masks of the arrays in a list when it stacks them."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], numbers.Number):
        return any(map(_has_masked_entries, value))
    return bool(np.ma.is_masked(value))


def finite_array(value: Any, name: str, first_row: int = 0) -> Array:
    """``value`` as a real array with no NaN or infinity. Its rows are numbered from ``first_row``."""
    array = real_array(value, name)
    if array.dtype.kind != "f":
        return array
    is_finite = namespace(array).isfinite(array)
    if is_finite.all():
        return array

    place = np.unravel_index(int(is_finite.argmin()), array.shape)
    shown = [int(index) for index in place]
    if shown:
        shown[0] += first_row
    where = ", ".join(map(str, shown))
    raise InputError(f"{name}[{where}] is {to_host(array[place])}; every value must be finite")


def finite_sparse(matrix: Sparse, name: str, form: str = "coo") -> Sparse:
    """A copy of a sparse matrix in one of SciPy's forms, if it is real with no NaN or infinity."""
    if matrix.ndim != 2:  # Only coordinates can hold it, until its shape is refused.
        form = "coo"
    copy = getattr(scipy_module("sparse", matrix), f"{form}_array")(matrix, copy=True)
    if np.isfinite(real_array(copy.data, name)).all():
        return copy
    entries = copy.tocoo()
    bad = int(np.isfinite(entries.data).argmin())
    where = ", ".join(str(axis[bad]) for axis in entries.coords)
    raise InputError(f"{name}[{where}] is {entries.data[bad]}; every value must be finite")


def working_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in which to compute with such values: float32 for itself and narrower, else float64."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f" and dtype.itemsize <= 4:
        return np.dtype(np.float32)
    return np.dtype(np.float64)


def one_of(value: Any, choices: Collection[str], name: str) -> str:
    """``value``, if it is among ``choices``."""
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    if close:
        raise InputError(f"unknown {name} {value!r}; did you mean {close[0]!r}?")
    raise InputError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def whole_number(value: Any, name: str, minimum: int = 1) -> int:
    """``value``, if it is an integer of at least ``minimum``."""
    if type(value) is int and value >= minimum:  # The test below takes a third of a small GPU kernel's call.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def positive_number(value: Any, name: str, or_zero: bool = False) -> float:
    """``value``, if it is finite and above zero."""
    if isinstance(value, numbers.Real):
        number = float(value)
        if 0 < number < math.inf or (or_zero and number == 0):
            return number
    bound = "zero or more" if or_zero else "above zero"
    raise InputError(f"{name} must be a finite number, {bound}, not {value!r}")


def require_bytes(needed: float, available: float, job: str, limit: str) -> None:
    """Refuse a job before it starts if it needs more bytes than ``limit`` makes available."""
    if needed > available:
        raise BudgetError(f"{job} needs {format_bytes(needed)}, but {limit} is {format_bytes(available)}")


def format_bytes(count: float) -> str:
    """A size such as ``1.27 GB``."""
    units = ["B", "kB", "MB", "GB", "TB", "PB"]
    # To three digits 999.5 is 1,000, which belongs to the next unit.
    rounded_up = max(count, 1) * 1.0005
    power = min(int(math.log10(rounded_up)) // 3, len(units) - 1)
    return f"{count / 1000**power:.3g} {units[power]}"


def require_memory(needed: float, job: str, xp: Any = np, on_every_rank: bool = False) -> None:
    """Refuse a job that could not fit even if it had all the memory that the process may take.

    ``on_every_rank`` says that the other ranks of the node will take as much at the same time.
    """
    if needed < _TRIVIAL_BYTES:
        return
    limit = memory_limit(xp)
    require_bytes(needed, limit.bytes, job, limit.source)
    if on_every_rank:
        require_bytes(needed, memory_share(xp), job, "one rank's share of the memory")
