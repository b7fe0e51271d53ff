"""What happens to a traced value inside SciPy's Python code, most of which has no protocol for other arrays.

The operators of sparse matrices do have one: they leave the work to an operand that is no array. A traced
value says that it is one, so it has to know when it is they who ask. Nothing in SciPy is patched.

Other functions fail on a traced value. If ``autodiff`` has one of the same name, the refusal says so.
"""

import sys
import traceback
from abc import ABCMeta
from collections.abc import Callable
from types import BuiltinMethodType, FrameType

import numpy as np

from gnopt.errors import TracingError

TWINS: set[str] = set()
"""The names of SciPy's functions that ``autodiff`` has too. ``registry.twin`` adds them."""

_TYPE_TESTS = (np.isscalar.__code__, ABCMeta.__instancecheck__.__code__)
"""These stand between SciPy and the value that it asks about."""

_OPERATORS = {"__matmul__", "__mul__", "__truediv__", "__add__", "__sub__"}


def asked_by_sparse_operator() -> bool:
    """Return whether the method that calls this was itself called on behalf of ``A @ x``, ``A * x``, ..."""
    frame = sys._getframe(1).f_back
    while frame is not None and any(frame.f_code is code for code in _TYPE_TESTS):
        frame = frame.f_back
    while frame is not None and _module(frame).startswith("scipy.sparse._"):
        if frame.f_code.co_name in _OPERATORS:
            return True
        frame = frame.f_back
    return False


def raise_if_twin_exists(error: Exception, holds_traced: Callable[[object], bool]) -> None:
    """If the error arose in a function of SciPy's that has a twin, raise a refusal that names the twin."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_scipy = [frame for frame in frames if _module(frame).startswith("scipy.")]
    names = []
    # On plain arrays alone, as for a singular matrix, the error is the user's own.
    if any(holds_traced(list(frame.f_locals.values())) for frame in in_scipy):
        names = [_function_name(frame) for frame in in_scipy]
    is_about_tracers = "TracedArray" in str(error) or "dtype('O')" in str(error)
    if is_about_tracers and _names_a_factorisation(frames[-1]):
        names.append("splu")
    for name in names:
        if name in TWINS:
            advice = f"call gnopt.autodiff.{name}, which takes plain arrays too"
            raise TracingError(f"SciPy's {name} cannot take traced values; {advice}") from error


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _function_name(frame: FrameType) -> str:
    """Return the name by which a user calls it, which for a constructor is that of the class."""
    if frame.f_code.co_name == "__init__":
        return type(frame.f_locals.get("self")).__name__
    return frame.f_code.co_name


def _names_a_factorisation(frame: FrameType) -> bool:
    """``splu(A).solve`` is compiled and leaves no frame, so it is looked for among its caller's variables."""
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    owners = [value.__self__ if type(value) is BuiltinMethodType else value for value in values]
    return "splu" in names or any(type(owner).__name__ == "SuperLU" for owner in owners)
