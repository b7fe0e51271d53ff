"""Derivatives of plain NumPy functions. Each may be nested in any other, to any order."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.incidents import collecting_doubts, note_suspicion
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.linear import LinearMap
from gnopt.autodiff.plans import derivative_of
from gnopt.autodiff.primitives.structure import cast, in_dtype, name_of, shape_of
from gnopt.autodiff.scalars import scalar_tape
from gnopt.autodiff.snapshots import snapshot
from gnopt.autodiff.tracer import Tracer, concrete, dtype_of, is_complex
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.type_tests import may_test_types
from gnopt.autodiff.verification import runs_on_plain_arrays, verify
from gnopt.backend import Array, batches, namespace, panel_entries, placed, tuned
from gnopt.checks import real_array, require_memory, working_dtype
from gnopt.errors import GnoptError, InputError, TracingError
from gnopt.threads import threaded_map

_TANGENT_BYTES = 1 << 20
"""A Jacobian takes as many directions at once as keep the largest tangent near this size."""

_MOST_TAPED_INPUTS = 256
"""A tape runs forwards only. With more inputs than this, the Jacobian may be quicker in reverse mode."""

_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))

_ERRORS_OF_TYPE = (TypeError, ValueError, AttributeError, LookupError, AssertionError, NotImplementedError)
"""What code raises when it is given something else than the array that it expects."""


def linearized(
    function: Callable[[Array], Any], x: Any, differentiate: Callable[..., Any] = derivative_of
) -> tuple[Array, Any]:
    """Return ``function(x)``, and its derivative there as a map that can be applied many times.

    The function is run just once, so the caller has to deal with any doubts about the trace.
    ``differentiate(graph, values)`` makes the map from that trace.
    """
    x = as_float(x, "x")
    if not isinstance(x, Tracer):
        x = snapshot(x)
    graph, values = trace(_returning_floats(function), x)
    y = values[graph.outputs[0]]
    return _writable_copy(y, like=y), differentiate(graph, values)


def verified_linearization(
    function: Callable[[Array], Any], x: Any, differentiate: Callable[..., Any] = derivative_of
) -> tuple[Array, Any]:
    """Return the same, but compare a doubtful trace with the plain function, and refuse it if they differ."""
    x = as_float(x, "x")
    plain_function = _returning_floats(function)
    try:
        with collecting_doubts() as doubts:
            if may_test_types(function):
                note_suspicion("may test the type of a traced value")
            y, derivative = linearized(function, x, differentiate)
    except _ERRORS_OF_TYPE as error:
        if isinstance(error, GnoptError) or not runs_on_plain_arrays(plain_function, x):
            raise
        raise TracingError(f"the function runs on plain arrays, but not on traced ones: {error}") from error
    if doubts:
        verify(plain_function, x, y, derivative, doubts)
    return y, derivative


def _returning_floats(function: Callable[[Array], Any]) -> Callable[[Array], Array]:
    return lambda x: as_float(function(x), "the function's result")


def jvp(function: Callable[[Array], Any], x: Any, v: Any) -> tuple[Array, Array]:
    """y = function(x) and J·v, which is shaped like y, for v shaped like x."""
    y, derivative = verified_linearization(function, x)
    tangents = derivative.push_forward(_one_direction(v, as_float(x, "x"), "v"))
    return y, _writable_copy(tangents[0], like=y)


def vjp(function: Callable[[Array], Any], x: Any) -> tuple[Array, Callable[[Any], Array]]:
    """y = function(x) and the pullback g ↦ Jᵀg, which takes g shaped like y to an array shaped like x."""
    x = as_float(x, "x")
    y, derivative = verified_linearization(function, x)

    def pullback(g: Any) -> Array:
        (cotangents,) = derivative.pull_back(_one_direction(g, y, "the cotangent"))
        return _writable_copy(cotangents[0], like=x)

    return y, pullback


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[Array, Array]]:
    """The function (x, *args) ↦ (f, ∇ₓf) for a scalar f = function(x, *args)."""

    def both(x: Any, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        y, pullback = vjp(lambda point: function(point, *args, **kwargs), x)
        if math.prod(y.shape) != 1:
            raise InputError(f"grad needs a scalar result, not one of shape {y.shape}; use jacobian or vjp")
        return y, pullback(namespace(concrete(y)).ones(y.shape, y.dtype))

    return both


def grad(function: Callable[..., Any]) -> Callable[..., Array]:
    """The function (x, *args) ↦ ∇ₓf, shaped like x, for a scalar f = function(x, *args)."""
    return lambda x, *args, **kwargs: value_and_grad(function)(x, *args, **kwargs)[1]


def hvp(function: Callable[[Array], Any], x: Any, v: Any) -> Array:
    """∇²f(x)·v, shaped like x, for a scalar function f."""
    return jvp(grad(function), x, v)[1]


def jacobian(function: Callable[..., Any]) -> Callable[..., Array]:
    """The function (x, *args) ↦ ∂y/∂x, shaped y.shape + x.shape, for y = function(x, *args)."""

    def derivative(x: Any, *args: Any, **kwargs: Any) -> Array:
        x = as_float(x, "x")
        y, linear = verified_linearization(lambda at: function(at, *args, **kwargs), x, _taped_if_possible)
        matrix = linear.matrix if isinstance(linear, _Taped) else dense_matrix(linear, x, y)
        return _writable_copy(np.reshape(matrix, y.shape + x.shape), like=y)

    return derivative


class _Taped(NamedTuple):
    """The Jacobian of a long loop, from its scalar tape. ``push_forward`` serves to verify it."""

    matrix: Array
    output_shape: tuple[int, ...]

    def push_forward(self, tangents: Array) -> Array:
        images = tangents.reshape(len(tangents), -1) @ self.matrix.T
        return images.reshape(len(tangents), *self.output_shape)


def _taped_if_possible(graph: Graph, values: Sequence[Array]) -> _Taped | LinearMap:
    x = values[graph.inputs[0]]
    tape = scalar_tape(graph, values) if x.size <= _MOST_TAPED_INPUTS else None
    if tape is not None:
        _require_dense_room(x, values[graph.outputs[0]])
        _, matrix, branches_hold = tape(x)
        if branches_hold and np.isfinite(matrix).all():
            return _Taped(matrix, graph.operations[graph.outputs[0]].shape)
    return derivative_of(graph, values)


def dense_matrix(linear: LinearMap, x: Array, y: Array) -> Array:
    """Return the y.size × x.size matrix of a derivative, by the mode that needs fewer passes."""
    _require_dense_room(x, y)
    xp = namespace(concrete(x))
    if x.size <= y.size:
        return _images_of_unit_vectors(linear, linear.push_forward, x, y.size, xp).T
    return _images_of_unit_vectors(linear, lambda g: linear.pull_back(g)[0], y, x.size, xp)


def _require_dense_room(x: Array, y: Array) -> None:
    # The pieces and the matrix that they are joined into are held at once.
    needed = 2 * y.size * x.size * max(x.dtype.itemsize, y.dtype.itemsize)
    require_memory(needed, f"a dense Jacobian of {y.size:,} × {x.size:,}", namespace(concrete(x)))


def _images_of_unit_vectors(
    linear: LinearMap, apply: Callable[[Array], Array], like: Array, image_size: int, xp: Any
) -> Array:
    """Return the matrix whose row i is ``apply`` of the i-th unit vector, which is shaped like ``like``."""

    def rows(part: slice) -> Array:
        count = part.stop - part.start
        unit_vectors = xp.eye(count, like.size, part.start, like.dtype).reshape(count, *like.shape)
        with np.errstate(all="ignore"):
            images = apply(unit_vectors)
        return np.reshape(images, (count, image_size))

    # An empty matrix still needs one piece, which gives it its shape.
    parts = batches(like.size, _directions_at_once(linear, xp)) or [slice(0, 0)]
    if any(isinstance(factor, Tracer) for factor in linear.graph.constants.values()):
        # An outer recording is tracing this, and a recording belongs to one thread.
        pieces = [rows(part) for part in parts]
    else:
        pieces = threaded_map(rows, parts, xp)
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _directions_at_once(linear: LinearMap, xp: Any) -> int:
    widest = max(math.prod(operation.shape[1:]) for operation in linear.graph.operations)
    budget = tuned(xp, host=_TANGENT_BYTES, device=panel_entries(xp))
    bytes_per_direction = 8 * widest + 1  # Never zero.
    return max(1, budget // bytes_per_direction)


def as_float(value: Any, name: str) -> Array:
    """Return ``value`` as one traced or plain array of float32 or float64."""
    if type(value) is np.ndarray and value.dtype in _FLOATS:
        return value
    array = value
    if not isinstance(value, dict | str | None):  # ``real_array`` has the better message for these.
        array = operand(value)
    if not isinstance(array, Tracer):
        array = real_array(array, name)
    elif is_complex(array):
        raise InputError(f"{name} must be a dense array of real numbers, but has dtype {dtype_of(array)}")
    return in_dtype(array, working_dtype(dtype_of(array)))


def _one_direction(value: Any, like: Array, name: str) -> Array:
    """Return a user's tangent or cotangent in the dtype and place of ``like``, shaped (1, *like.shape)."""
    array = as_float(value, name)
    if array.shape != shape_of(like):
        raise InputError(f"{name} has shape {array.shape}, but must have shape {shape_of(like)}")
    if not isinstance(array, Tracer):
        array = placed(array, namespace(concrete(like)), name)
    return in_dtype(array, like.dtype)[None]


def _writable_copy(array: Array, like: Array) -> Array:
    """Return a copy in the dtype of ``like``. As in NumPy, a result with no axes is a scalar."""
    result = cast(array, dtype=name_of(dtype_of(like)))
    if isinstance(result, Tracer) or result.ndim > 0:
        return result
    return result[()]
