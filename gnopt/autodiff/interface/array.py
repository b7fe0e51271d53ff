"""The object that a traced function receives in place of an array."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import scipy.special
from numpy.lib.mixins import NDArrayOperatorsMixin

from gnopt.autodiff.incidents import note_escape, note_suspicion, refusal
from gnopt.autodiff.inside_scipy import asked_by_sparse_operator
from gnopt.autodiff.interface.calls import call_function, call_ufunc
from gnopt.autodiff.interface.registry import FUNCTIONS
from gnopt.autodiff.interface.shapes import broadcast_to, ravel
from gnopt.autodiff.interface.views import VIEW_FUNCTIONS, MutableTracer, converted
from gnopt.autodiff.primitives.elementwise import add, divide, multiply, negative, power, subtract
from gnopt.autodiff.primitives.guard import decided
from gnopt.autodiff.tracer import Operand, Primitive, Recording, Tracer, concrete, dtype_of, is_complex
from gnopt.backend import Array, to_host

_NEVER_SCALARS = {np.where, np.copy, np.select, np.tensordot, np.zeros_like, np.ones_like, np.empty_like}
_NEVER_SCALARS |= {np.full_like, np.broadcast_to, np.roll, np.tile, np.pad}
"""Where other functions give an immutable scalar, these give a writable array with no axes."""

_NUMBERS = {int, float, np.float32, np.float64}

_REFLECTIONS: dict[Any, Callable[..., Any]] = {}
"""The reflected operator for each arithmetic ufunc. A NumPy scalar on the left calls the ufunc instead."""


def _note_exported() -> None:
    note_escape("writes to a traced array that np.asarray has given another name")


def _operators(primitive: Primitive, name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return an arithmetic operator and its reflection, like ``__add__`` and ``__radd__``.

    With a tracer or a number, NumPy's dispatch would take most of the time to reach the same primitive.
    """
    dispatched = getattr(NDArrayOperatorsMixin, f"__{name}__")
    dispatched_reflection = getattr(NDArrayOperatorsMixin, f"__r{name}__")
    on_scalars = getattr(operator, name)

    def direct(self: Any, other: Any) -> Any:
        if type(other) is TracedArray:
            recording, slot = self.place()
            other_recording, other_slot = other.place()
            if other_recording is recording:
                return recording.record_arithmetic(primitive, on_scalars, slot, other_slot)
            return primitive(self, other)
        if type(other) in _NUMBERS:
            recording, slot = self.place()
            return recording.record_arithmetic(primitive, on_scalars, slot, recording.slot_of_number(other))
        if type(other) is np.ndarray and not other.dtype.hasobject:
            return primitive(self, other)
        return dispatched(self, other)

    def reflection(self: Any, other: Any) -> Any:
        if type(other) in _NUMBERS:
            recording, slot = self.place()
            return recording.record_arithmetic(primitive, on_scalars, recording.slot_of_number(other), slot)
        return dispatched_reflection(self, other)

    _REFLECTIONS[getattr(np, primitive.name)] = reflection
    return direct, reflection


class TracedArray(MutableTracer, NDArrayOperatorsMixin):
    """An array or scalar whose every use is recorded. It has the methods and operators of NumPy's."""

    element_of: "TracedArray | None" = None
    """The vector that this is an entry of, if it is in an object array."""

    # Above a DataFrame's priority, so that pandas leaves ``series * traced`` to the tracer.
    __pandas_priority__ = 5000

    # What it is

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type that it stands for, so that ``isinstance`` takes the branch that plain values take."""
        if asked_by_sparse_operator():  # It leaves the work to an operand that is no array.
            return TracedArray
        return self.dtype.type if self._is_scalar else np.ndarray

    def __repr__(self) -> str:
        return f"traced({concrete(self)!r})"

    def __format__(self, style: str) -> str:
        """Marked as traced, so that the text cannot be parsed back into a number with no derivative."""
        return f"traced({concrete(self):{style}})"

    # Arithmetic

    __add__, __radd__ = _operators(add, "add")
    __sub__, __rsub__ = _operators(subtract, "sub")
    __mul__, __rmul__ = _operators(multiply, "mul")
    __truediv__, __rtruediv__ = _operators(divide, "truediv")
    __pow__, __rpow__ = _operators(power, "pow")

    def __neg__(self) -> Array:
        return negative(self)

    # Methods

    @property
    def T(self) -> Array:
        return np.transpose(self)

    @property
    def real(self) -> Array:
        return np.real(self)

    @property
    def imag(self) -> Array:
        return np.imag(self)

    @property
    def flat(self) -> NoReturn:
        """A property, so that assigning to it fails too, instead of making a new attribute."""
        raise refusal(".flat of a traced value has no derivative rule")

    def conjugate(self) -> Operand:
        return np.conjugate(self) if is_complex(self) else self

    conj = conjugate

    def reshape(self, *shape: Any, order: Any = "C") -> Array:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *axes: Any) -> Array:
        if not axes:
            return np.transpose(self)
        return np.transpose(self, axes[0] if len(axes) == 1 else axes)

    def flatten(self, order: str = "C") -> Array:
        return ravel(self, order)

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)

    def copy(self, order: str = "C") -> Operand:
        return self._as_copy(FUNCTIONS[np.copy](self), order)

    def __copy__(self) -> Operand:
        return self.copy("K")

    def __deepcopy__(self, _: Any) -> Operand:
        return self.copy("K")

    def __round__(self, decimals: int = 0) -> Array:
        return FUNCTIONS[np.round](self, decimals)

    def astype(self, dtype: Any, copy: bool = True) -> Operand:
        target = np.dtype(dtype)
        if not copy and self.dtype == target:
            return self
        if target.kind not in "fc":
            if self.dtype.kind in "fc":
                raise refusal(f"astype({target}) of a traced value has no derivative rule")
            return decided(self).astype(target)
        return self._as_copy(converted(self, target), "K")

    # NumPy's and CuPy's functions

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Array:
        if out is None:
            if type(inputs[0]) in _NUMBERS and ufunc in _REFLECTIONS and method == "__call__" and not kwargs:
                return _REFLECTIONS[ufunc](self, inputs[0])
            return call_ufunc(ufunc, method, inputs, kwargs)
        target = out[0]
        if method == "reduce":
            raise refusal(f"{ufunc.__name__}.reduce with out= has no derivative rule")
        result = call_ufunc(ufunc, method, inputs, kwargs)
        is_plain = not isinstance(target, Tracer) and target.dtype != object
        if is_plain and target is not inputs[0] and not _is_discrete(result, target):
            raise refusal(f"{ufunc.__name__} cannot write a traced value to a plain array with out=")
        return _store(result, target)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, out: Any = None) -> Array:
        """CuPy's ufuncs stand for those of NumPy and SciPy."""
        name = re.sub("^cupyx?_(scipy_)?(special_)?", "", kernel.name)
        ufunc = vars(np).get(name) or vars(scipy.special).get(name)
        if not isinstance(ufunc, np.ufunc):
            raise refusal(f"{kernel.name} has no derivative rule; autodiff.primitive can add one")
        targets = args[ufunc.nin :] if out is None else (out,)
        return self.__array_ufunc__(ufunc, "__call__", *args[: ufunc.nin], out=targets or None)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.atleast_1d, np.atleast_2d) and len(args) > 1:
            return tuple(map(function, args))
        if function in (np.real, np.imag):
            return self._real_or_imaginary_part(function)
        if function is np.diff:
            order = args[1] if len(args) > 1 else kwargs.get("n", 1)
            if order == 0:  # NumPy then returns the very same array.
                return self
        is_einsum_of_one = function is np.einsum and len(args) == 2
        if function in VIEW_FUNCTIONS or is_einsum_of_one:
            return self._view_if_possible(function, args, kwargs)
        result = call_function(function, args, kwargs)
        if not isinstance(result, TracedArray):
            return result
        # NumPy gives a new array, whatever view of the arguments the rule may have ended with.
        fresh: TracedArray = result.pinned()
        if not fresh.shape and function in _NEVER_SCALARS:
            fresh._own_memory()
        return fresh

    # Leaving the trace

    def __bool__(self) -> bool:
        return bool(decided(self if self.dtype == bool else self != 0))

    def __int__(self) -> int:
        return self.__float__() if self.dtype.kind in "fc" else int(decided(self))

    def __float__(self) -> NoReturn:
        raise refusal(
            "a traced value was turned into a float or a float array, which would lose its derivative; "
            "use NumPy's functions, not math's, and assign into np.zeros_like of a traced array"
        )

    def __hash__(self) -> NoReturn:
        raise refusal("a traced value cannot be the key of a cache, a dictionary or a set")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise refusal(
            "a traced value cannot be pickled, as for another process, without losing its derivative"
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if asked_by_sparse_operator():
            return np.empty((), object)
        if self.dtype.kind not in "fc":
            return self._decided_array(dtype, copy)
        if dtype is not None and np.dtype(dtype).kind != "O":
            self.__float__()
        # On an object array, ``real`` and ``imag`` give the array itself and zeros.
        reason = "makes an object array of traced values, as np.array and np.asarray do"
        if is_complex(self):
            note_escape(reason)
        else:
            note_suspicion(reason)
        if self._is_scalar:
            holder = np.empty((), np.object_)
            holder[()] = self.pinned()
            return holder
        flat = self.pinned() if self.ndim == 1 else _traced(ravel(self))
        elements = (_Element(flat, position) for position in range(self.size))
        objects = np.fromiter(elements, np.object_).reshape(self.shape)
        if not copy:
            # NumPy would have given this very array, so a write to either should show in the other.
            self._own_memory().hazard = _note_exported
            self.place()[0].borrowed.watch(objects)
        return objects

    def _decided_array(self, dtype: Any, copy: Any) -> Array:
        """Return a mask or counts as a plain array, where NumPy would have given this very array."""
        plain = np.array(to_host(decided(self)), dtype)
        if not copy and plain.dtype == self.dtype and not self._is_scalar:
            plain.flags.writeable = False
            self._own_memory().hazard = _note_exported
        return plain


class _Element(TracedArray):
    """One entry of a traced vector in an object array. It is recorded only if it is used alone."""

    element_of: TracedArray

    def __init__(self, element_of: TracedArray, position: int) -> None:
        self.element_of = element_of
        self.position = position
        self._shape = ()
        self._dtype = element_of.dtype

    def place(self) -> tuple[Recording, int]:
        if "_place" not in vars(self):
            self._place = _traced(self.element_of[self.position]).place()
        return self._place


def _traced(result: Operand) -> TracedArray:
    """Return the result of an operation on a traced array, which is traced too, under its own type."""
    assert isinstance(result, TracedArray)
    return result


def _is_discrete(*arrays: Array) -> bool:
    """Truth values and counts have no derivative to lose, so a plain array can hold them."""
    return all(array.dtype.kind in "biu" for array in arrays)


def _store(result: Array, target: Array) -> Array:
    """Finish ``target += ...`` and the like, and return what the name ``target`` is bound to next."""
    if isinstance(target, TracedArray) and target._is_scalar:
        return result
    if not np.can_cast(dtype_of(result), target.dtype, "same_kind"):
        raise TypeError(
            f"cannot store a result of dtype {dtype_of(result)} in an array of dtype {target.dtype}"
        )
    if np.shape(result) != target.shape:
        result = broadcast_to(result, target.shape)
    if isinstance(target, TracedArray) or target.dtype == object:
        target[...] = result
        return target
    if _is_discrete(result, target):
        target[...] = decided(result)
        return target
    # A plain array cannot hold the result, so its name is bound to a traced one: see ``borrowed``.
    successor: Any = result
    if result.dtype != target.dtype:
        successor = converted(result, target.dtype)
    if not successor.shape:
        successor._own_memory()
    successor.place()[0].borrowed.add(target, successor)
    return successor


def _method(name: str) -> property:
    """Return the method that is NumPy's function of the same name, or a refusal if that has no rule."""
    function = vars(np).get(name)

    def bound(self: TracedArray) -> Any:
        if callable(function) and (function in FUNCTIONS or isinstance(function, np.ufunc)):
            return partial(function, self)
        raise refusal(f".{name} of a traced value has no derivative rule")

    return property(bound)


def _add_methods() -> None:
    """Give the class the rest of an array's methods, and the ufuncs, which object arrays look for there.

    A ``__getattr__`` could do the same, but Python then looks up every attribute more slowly.
    """
    ufuncs = [name for name, function in vars(np).items() if isinstance(function, np.ufunc)]
    for name in [*dir(np.ndarray), *ufuncs]:
        if not name.startswith("_") and not hasattr(TracedArray, name):
            setattr(TracedArray, name, _method(name))


_add_methods()
Tracer.array_type = TracedArray
