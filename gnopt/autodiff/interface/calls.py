"""From a call of one of NumPy's functions to the rule that stands in for it, or to a refusal."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special

from gnopt.autodiff.incidents import doubts_are_collected, note_close_call, refusal
from gnopt.autodiff.interface.algebra import COMPOSED_UFUNCS
from gnopt.autodiff.interface.complex_numbers import COMPLEX_UFUNCS
from gnopt.autodiff.interface.rearranging import add_at
from gnopt.autodiff.interface.registry import FUNCTIONS
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.interface.sparse_matrices import has_sparse, sparse_operation
from gnopt.autodiff.tracer import PRIMITIVES, Tracer, concrete, dtype_of, is_complex
from gnopt.backend import USUAL_HOST_TYPES, Array, side_by_side

_REDUCTIONS: dict[Any, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}

_KINKED_AT_ZERO = {np.absolute, np.fabs, np.copysign, np.sign}

_CLOSE_CALL = 1e-5
"""A comparison is a close call if its sides are this near, as in the last steps of an iteration. The margin
is divided between an array's entries, so that chance alone makes one in about 100,000 calls."""


def call_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return ``getattr(ufunc, method)(*inputs, **kwargs)``, traced."""
    if ufunc is np.add and method == "at":
        add_at(*inputs)
        return None
    operands = list(inputs)
    if not all(map(_is_ready, operands)):
        if has_sparse(inputs):
            return sparse_operation(ufunc, method, inputs, kwargs)
        operands = [operand(value) for value in inputs]
    if method == "reduce" and ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](operands[0], **{"axis": 0, **kwargs})
    rule = _rule_of(ufunc, operands)
    if rule is None or kwargs or method not in ("__call__", "outer"):
        name = ufunc.__name__
        called = name if method == "__call__" else f"{name}.{method}"
        settings = "".join(f" with {keyword}=" for keyword in kwargs)
        raise refusal(f"{called}{settings} has no derivative rule; autodiff.primitive can add one")
    if method == "outer":
        left, right = operands
        operands[0] = np.reshape(left, np.shape(left) + (1,) * np.ndim(right))
    if (ufunc in _COMPARISONS or ufunc in _KINKED_AT_ZERO) and doubts_are_collected():
        _note_close_calls(ufunc, operands)
    return rule(*operands)


def call_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return ``function(*args, **kwargs)``, traced."""
    rule = FUNCTIONS.get(function)
    if rule is None:
        raise refusal(f"{_name(function)} has no derivative rule; autodiff.primitive can add one")
    if kwargs.get("out") is not None:
        raise refusal(f"{_name(function)} has no derivative rule with out=")
    try:
        return rule(*args, **kwargs)
    except TypeError:
        # Tell an argument that the rule lacks from an error inside it. Binding is too slow to do first.
        try:
            inspect.signature(rule).bind(*args, **kwargs)
        except TypeError as error:
            raise refusal(f"{_name(function)} has no derivative rule for these arguments: {error}") from None
        raise


def _is_ready(value: Any) -> bool:
    """Return whether this is one of the usual operands, which a rule can take as they are."""
    kind = type(value)
    if kind is np.ndarray:
        return not value.dtype.hasobject
    return kind is Tracer.array_type or kind in USUAL_HOST_TYPES


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"


def _rule_of(ufunc: Any, operands: list[Array]) -> Callable[..., Array] | None:
    """Return the rule that has the ufunc's name, unless a user's function merely shares that name."""
    name = ufunc.__name__
    rule = COMPOSED_UFUNCS.get(name) or PRIMITIVES.get(name)
    if ufunc is not vars(np).get(name) and ufunc is not vars(scipy.special).get(name):
        return rule if getattr(rule, "ufunc", None) is ufunc else None
    if name in COMPLEX_UFUNCS and is_complex(operands[0]):
        return COMPLEX_UFUNCS[name]
    return rule


def note_kinks(x: Array, function: str) -> None:
    """The slope at a kink is a convention, which is wrong if the kink cancels, as in abs(x)**2."""
    if isinstance(x, Tracer) and doubts_are_collected() and (concrete(x) == 0).any():
        note_close_call(f"takes {function} of zero")


def _note_close_calls(ufunc: Any, operands: list[Array]) -> None:
    """At a tie, the branch taken may hold at this point alone, as in ``1 if x == 0 else expm1(x) / x``."""
    if not any(isinstance(value, Tracer) and dtype_of(value).kind in "fc" for value in operands):
        return
    values = side_by_side([concrete(value) for value in operands])
    if ufunc in _KINKED_AT_ZERO:
        note_kinks(operands[0], ufunc.__name__)
        if ufunc is not np.sign:
            return
    # A sign is a comparison with zero.
    left, right = (values[0], 0) if ufunc is np.sign else values
    with np.errstate(all="ignore"):
        gap = abs(left - right)
        is_close = gap < _CLOSE_CALL / max(gap.size, 1) * (1 + abs(right))
    if is_close.any():
        note_close_call("branches on values that are equal, or nearly so")
