"""Users' own primitives, for functions that cannot be traced."""

import copy
import math
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.fingerprint import Fingerprint, fingerprint
from gnopt.autodiff.incidents import note_escape, refusal
from gnopt.autodiff.interface.algebra import COMPOSED_UFUNCS
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.linear import chain_rule
from gnopt.autodiff.primitives.elementwise import elementwise
from gnopt.autodiff.primitives.special import INCOMPLETE
from gnopt.autodiff.primitives.structure import Shape, shape_of
from gnopt.autodiff.tracer import PRIMITIVES, Primitive, Tangents, concrete, dtype_of, is_complex
from gnopt.autodiff.tracing import trace
from gnopt.autodiff.transforms import as_float
from gnopt.backend import Array, namespace
from gnopt.errors import InputError, TracingError
from gnopt.pickling import PickledByValue, pickled_by_value

_BUILT_IN = {*PRIMITIVES, *COMPOSED_UFUNCS} - INCOMPLETE
"""The names that are taken when this module is imported, before any user has added one."""


class UserPrimitive(PickledByValue, Primitive):
    """A primitive made from a user's ``functions``. They identify it, since its name may be another's too."""

    def __init__(self, rule: Primitive, functions: tuple[Any, ...]) -> None:
        vars(self).update(vars(rule))
        self.functions = functions
        self.has_fixed_rule = False  # A user's rule may read anything.
        PRIMITIVES[self.name] = self

    def defining_parts(self) -> list[Any]:
        """Return what its fingerprint covers."""
        return [self.name, self.functions]

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickled_primitive, (pickled_by_value(self),)


def _unpickled_primitive(content: bytes) -> Primitive:
    """Return this process's own primitive of that name if it is the same, so that traces can be saved."""
    arrived = pickle.loads(content)
    registered = PRIMITIVES.setdefault(arrived.name, arrived)
    identity = arrived.fingerprint()
    if identity.is_complete and fingerprint(registered) == identity:
        return registered
    return arrived


def primitive(
    compute: Callable[..., Array],
    *partials: Callable[..., Array],
    jvp: Callable[..., Array] | None = None,
    name: str | None = None,
) -> Callable[..., Array]:
    """A differentiable y = compute(*x). ``compute`` sees only plain arrays; the rules are traced NumPy.

    For a function that acts entry by entry, give ``partials[k](y, *x)`` = ∂y/∂xₖ for each argument. For any
    other, give ``jvp(dx, y, *x)`` = Σₖ ∂y/∂xₖ·dx[k], from which reverse mode follows. A rule that calls the
    new function itself gives every order. A ufunc, such as one of SciPy's, is then traced wherever it is
    called. Stored traces refer to the function by ``name``, which is by default its own.
    """
    if bool(partials) == (jvp is not None):
        raise InputError("give either one partial derivative for each argument, or jvp=")
    registered = _name(compute, name)

    def checked(*operands: Array) -> Array:
        if partials and len(operands) != len(partials):
            raise TracingError(
                f"{registered} got {len(operands)} arguments, but has {len(partials)} partials"
            )
        if any(map(is_complex, operands)):
            note_escape(f"gives complex values to {registered}, whose rule may hold only for real ones")
        # The trace keeps both sides, and the function may write to its arguments or reuse its result.
        return copy.copy(operand(compute(*map(copy.copy, operands))))

    if jvp is None:
        rule = elementwise(registered, checked, *partials)
    else:
        rule = Primitive(registered, checked, partial(_tangent_by_jvp, registered, jvp))
    rule.takes_complex = True
    rule.ufunc = compute
    return partial(_call, UserPrimitive(rule, (compute, partials, jvp)))


def _tangent_by_jvp(
    name: str, jvp: Callable[..., Array], tangents: Tangents, output: Array, *operands: Array
) -> Array:
    """Return the output's tangent in many directions, from a user's rule for one direction.

    The rule is linear in dx, so it is its own derivative there. Tracing it at dx = 0 and differentiating it
    gives the same map in primitives that take a leading axis of directions, and that can be transposed.
    """
    zeros = [namespace(concrete(x)).zeros(shape_of(x), dtype_of(output)) for x in operands]
    graph, values = trace(lambda *dx: operand(jvp(dx, output, *operands)), *zeros)
    shape = graph.operations[graph.outputs[0]].shape
    if shape != shape_of(output):
        raise TracingError(f"the jvp of {name} has shape {shape}, but its result has {shape_of(output)}")
    nonzero = {slot: dx for slot, dx in zip(graph.inputs, tangents, strict=True) if dx is not None}
    return chain_rule(graph, values, list(nonzero)).push_forward(*nonzero.values())


def _call(rule: Primitive, *operands: Any) -> Array:
    return rule(*map(operand, operands))


def linear_primitive(
    compute: Callable[[Array], Array], transpose: Callable[[Array], Array], *, name: str | None = None
) -> Callable[[Array], Array]:
    """A differentiable y = compute(x) for a linear map, such as a sparse matrix, given its transpose too.

    Both functions see only plain arrays.
    """
    forward_name = _name(compute, name)
    forward = _linear_rule(forward_name, compute, functions=(compute, transpose))
    backward = _linear_rule(f"{forward_name} transposed", transpose, functions=(compute, transpose))
    forward.transpose = lambda g, *_, source, target: backward(g, source=target, target=source)
    backward.transpose = lambda g, *_, source, target: forward(g, source=target, target=source)
    return _LinearFunction(forward, compute)


def _linear_rule(name: str, function: Callable[[Array], Array], functions: tuple[Any, ...]) -> Primitive:
    """Return a primitive, as yet without a transpose, from the shape ``source`` to the shape ``target``."""

    def apply_to_each(x: Array, *, source: Shape, target: Shape) -> Array:
        xp = namespace(x)
        leading = x.shape[: x.ndim - len(source)]
        arguments = x.reshape(math.prod(leading), *source)
        # The function may write to its argument or reuse its result, so both are copied.
        images = [xp.array(function(argument.copy())) for argument in arguments]
        stacked = xp.stack(images) if images else xp.zeros(0)
        if is_complex(stacked):
            raise refusal(f"{name} gives complex values, but a linear primitive must be real")
        return stacked.astype(x.dtype, copy=False).reshape(leading + target)

    def linearize(tangents: list[Array], *_: Array, source: Shape, target: Shape) -> Array:
        return rule(tangents[0], source=source, target=target)

    rule = UserPrimitive(Primitive(name, apply_to_each, linearize), functions)
    return rule


class _LinearFunction(PickledByValue):
    """Calls a linear primitive with the shape of its result, which is found once for each shape of x."""

    def __init__(self, rule: Primitive, compute: Callable[[Array], Array]) -> None:
        self._rule = rule
        self._compute = compute
        self._result_shapes: dict[Shape, Shape] = {}

    def __call__(self, x: Any) -> Array:
        x = as_float(x, "x")
        if x.shape not in self._result_shapes:
            self._result_shapes[x.shape] = np.shape(self._compute(concrete(x).copy()))
        return self._rule(x, source=x.shape, target=self._result_shapes[x.shape])

    def defining_parts(self) -> list[Any]:
        """Return what its fingerprint covers: not the shapes, which depend on the calls so far."""
        return [self._rule]


def _name(compute: Any, name: str | None) -> str:
    """Return the name to register.

    A new ufunc keeps its own, under which the tracer looks for it. Any other gets a prefix, so that it
    cannot replace a built-in primitive.
    """
    if not callable(compute):
        raise InputError(f"compute must be a function, not {type(compute).__name__}")
    if name is None and isinstance(compute, np.ufunc) and compute.__name__ not in _BUILT_IN:
        return compute.__name__
    return f"user {name or getattr(compute, '__name__', '<lambda>')}"
