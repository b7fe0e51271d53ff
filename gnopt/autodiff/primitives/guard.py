"""How a traced value may steer Python: the graph then refuses to replay where it would steer otherwise."""

from typing import Any

from gnopt.autodiff.tracer import Primitive, Tracer, concrete
from gnopt.backend import Array, namespace
from gnopt.errors import TracingError


def _guard(value: Array, expected: Array) -> Array:
    if value is expected:  # As it is while the function is being traced.
        return value
    if not namespace(value).array_equal(value, expected, equal_nan=True):
        raise TracingError("the function branched on a value that differs at this point; trace it again here")
    return value


guard = Primitive("guard", _guard, lambda *_: None, takes_complex=True)


def decided(value: Any) -> Array:
    """Return the plain array under a traced value, with a guard in every recording that it belongs to."""
    if not isinstance(value, Tracer):
        return value
    plain = concrete(value)
    checked = guard(value, plain)
    while isinstance(checked, Tracer):
        recording, slot = checked.place()
        recording.guards.append(slot)
        checked = checked.value
    return plain
