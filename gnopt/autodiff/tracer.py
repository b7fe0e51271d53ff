"""Primitives, and the tracers that record them into a graph while a function runs on real values.

Recordings nest. A primitive is recorded by the innermost recording among its operands, to which the
tracers of outer recordings are constants; its value is then computed, and so recorded, one level out.
That is what keeps inner and outer perturbations apart.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gnopt.autodiff.borrowed import BorrowedArrays
from gnopt.autodiff.graph import Graph, Operation
from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.snapshots import same_values, snapshot
from gnopt.backend import USUAL_HOST_TYPES, Array, is_number, namespace, side_by_side
from gnopt.errors import TracingError

Operand: TypeAlias = "Array | Tracer | np.generic | complex"
"""An array, a tracer or a number. To the type checker, ``complex`` covers ``float`` and ``int`` too."""

Tangents: TypeAlias = "list[Array | None]"
"""A tangent for each operand, shaped (directions, *operand.shape), or None where it is zero."""

_STALE = "a traced value was used after its function had returned; keep none in a buffer between calls"

_FLOAT64 = np.dtype(np.float64)
_NO_PARAMS: dict[str, Any] = {}

_NUMBER_TYPES = frozenset({int, float, np.float64})
"""Arithmetic between a float64 scalar and one of these gives a float64 scalar."""

_new_operation = partial(tuple.__new__, Operation)
"""``Operation`` from a tuple of its fields, in under half of the time that its constructor takes."""

PRIMITIVES: dict[str, "Primitive"] = {}
"""Every primitive by name, which is how a stored trace refers to it."""


@dataclass(eq=False, repr=False)
class Primitive:
    """An operation that a graph can hold.

    ``compute(*operands, **params)``
        returns its value on plain arrays. Params count axes from the end, so that leading axes are ignored.
    ``linearize(tangents, output, *operands, **params)``
        returns the output's tangent, or None for zero. It is linear in the ``Tangents``.
    ``transpose(cotangent, position, operands, **params)``
        returns the cotangent of ``operands[position]``. Only a primitive that is applied to tangents needs
        it. Of the operands in which the primitive is linear, it may read only the ``shape``.

    Complex operands are refused unless ``takes_complex`` says that the rules hold for them.
    ``has_fixed_rule`` says that ``linearize`` takes the same steps whatever the arrays hold, and makes no
    large array of its own, so that those steps can be kept (see ``plans``).
    ``on_host`` is a quicker way to ``compute`` where no operand is on a device.
    ``ufunc`` is the function that a user's primitive stands in for, if it is one.
    """

    name: str
    compute: Callable[..., Array]
    linearize: Callable[..., Array | None]
    transpose: Callable[..., Any] | None = None
    elementwise: bool = False
    takes_complex: bool = False
    has_fixed_rule: bool = True
    on_host: Callable[..., Array] | None = None
    ufunc: Any = None

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        # The rules are closures, which do not pickle, so another process looks the primitive up by name.
        return primitive_named, (self.name,)

    def __call__(self, *operands: Operand, **params: Any) -> Array:
        """Return the value, which is traced if any operand is."""
        innermost = None
        is_on_host = True
        for operand in operands:
            if type(operand) in USUAL_HOST_TYPES:
                continue
            is_on_host = False
            if isinstance(operand, Tracer):
                recording = operand.place()[0]
                if innermost is None or recording.level > innermost.level:
                    innermost = recording
        if is_on_host:
            return (self.on_host or self.compute)(*operands, **params)
        if innermost is None:
            return self.compute(*side_by_side(operands), **params)
        return innermost.record(self, operands, params)


def primitive_named(name: str) -> Primitive:
    """Return the primitive that is registered under ``name`` in this process."""
    if name not in PRIMITIVES:
        raise TracingError(f"the primitive {name!r} is not defined in this process: define it first")
    return PRIMITIVES[name]


class Tracer:
    """One slot of a recording, with its value. ``TracedArray`` adds NumPy's interface."""

    array_type: ClassVar[type[Any]]
    """``TracedArray``, which sets this itself: it is written in primitives, so cannot be imported here."""

    # A float64 scalar can do without ``__init__``, and has only a ``_place`` of its own.
    _shape: tuple[int, ...] = ()
    _dtype: np.dtype[Any] = _FLOAT64

    def __init__(self, recording: "Recording", slot: int) -> None:
        self._shape = recording.operations[slot].shape
        self._dtype = recording.dtypes[slot]
        self._place = (recording, slot)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def place(self) -> tuple["Recording", int]:
        """Return the recording and the slot that hold the value now."""
        return self._place

    @property
    def value(self) -> Array:
        """The value one level out: a plain array, or a tracer of an outer recording."""
        recording, slot = self.place()
        if not recording.values:
            raise refusal(_STALE)
        return recording.values[slot]

    def pinned(self) -> Any:
        """Return a tracer of the present value, which later writes to this one do not reach."""
        return Tracer.array_type(*self.place())

    def constant_beside(self, constant: Array) -> Any:
        """Return the tracer of a plain value, in the recording that this tracer belongs to."""
        recording, _ = self.place()
        if not recording.values:
            raise refusal(_STALE)
        return Tracer.array_type(recording, recording.slot_of(constant))


class Recording:
    """A graph under construction, with the value of every slot.

    A recording of tangents (``of_tangents``) runs on zero directions, only to learn the shapes.
    Constant arrays follow the inputs to their device, so that no replay has to send them again.
    """

    _levels = itertools.count()

    def __init__(self, of_tangents: bool = False) -> None:
        self.level = next(self._levels)
        self.of_tangents = of_tangents
        self.xp: ModuleType = np
        self.operations: list[Operation] = []
        self.values: list[Array] = []  # Emptied by ``finish``, which is how stale tracers are noticed.
        self.dtypes: list[np.dtype[Any]] = []
        self.inputs: list[int] = []
        self.constants: dict[int, Array] = {}
        self.guards: list[int] = []
        self.complex_slots: set[int] = set()
        self.borrowed = BorrowedArrays()
        self._snapshots: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._number_slots: dict[float, int] = {}
        self._entry_slots: dict[tuple[int, tuple[int, ...]], int] = {}

    def new_input(self, value: Array) -> Any:
        """Return the tracer of a new input that has this value."""
        if self.xp is np:
            self.xp = namespace(concrete(value))
        if isinstance(value, Tracer):
            value = value.pinned()
        slot = self._append(None, (), {}, value)
        self.inputs.append(slot)
        return Tracer.array_type(self, slot)

    def record(self, primitive: Primitive, operands: Sequence[Operand], params: dict[str, Any]) -> Any:
        """Compute an operation, add it to the graph, and return the tracer of its result."""
        self._prepare()
        slots = tuple(map(self.slot_of, operands))
        return Tracer.array_type(self, self._computed(primitive, slots, params))

    def record_arithmetic(self, primitive: Primitive, operator: Callable[..., Any], a: int, b: int) -> Any:
        """Record an operation on two slots, which Python's ``operator`` also computes.

        A loop over scalars spends its time here. For them, an operator is ten times as fast as a ufunc,
        and the shape and the dtype of the result are known.
        """
        values = self.values
        if not values or self.borrowed.latest is not None:
            self._prepare()
        left: Operand = values[a]
        right: Operand = values[b]
        if type(left) is np.float64:
            are_scalars = type(right) in _NUMBER_TYPES
        else:
            are_scalars = type(right) is np.float64 and type(left) in _NUMBER_TYPES
        if not are_scalars:
            return Tracer.array_type(self, self._computed(primitive, (a, b), _NO_PARAMS))
        value = operator(left, right)
        scalar = object.__new__(Tracer.array_type)
        scalar._place = (self, len(values))
        self.operations.append(_new_operation((primitive, (a, b), _NO_PARAMS, ())))
        values.append(value)
        self.dtypes.append(_FLOAT64)
        return scalar

    def record_entry(self, entry: Primitive, slot: int, index: tuple[int, ...]) -> Any:
        """Record the reading of one entry of a slot, only once however often a loop asks for it."""
        self._prepare()
        found = self._entry_slots.get((slot, index))
        if found is None:
            found = self._computed(entry, (slot,), {"index": index})
            self._entry_slots[slot, index] = found
        return Tracer.array_type(self, found)

    def slot_of_number(self, number: Any) -> int:
        """Return the slot of a constant number. A loop uses the same few again and again, so they share."""
        if not self.values:
            raise refusal(_STALE)
        slot = self._number_slots.get(number)
        # 1 equals 1.0, and 0.0 equals -0.0, though they give different results.
        if slot is not None and number and type(self.values[slot]) is type(number):
            return slot
        slot = self._append(None, (), _NO_PARAMS, number)
        self.constants[slot] = number
        if not self.of_tangents:  # There each factor needs a slot of its own, whatever its value.
            self._number_slots[number] = slot
        return slot

    def slot_of(self, operand: Any) -> int:
        """Return the slot of one of this recording's tracers. Anything else becomes a constant."""
        if isinstance(operand, Tracer):
            recording, slot = operand.place()
            if recording is self:
                return slot
            operand = Tracer.array_type(recording, slot)
        elif type(operand) in _NUMBER_TYPES and self.values:
            return self.slot_of_number(operand)
        elif not is_number(operand):
            if not self.of_tangents:
                return self._snapshot(operand)
            # Only gnopt's own rules run on tangents, and they write to nothing, so no copy is needed.
            operand = self._beside_inputs(operand)
        # The run on zero directions is not part of the function, so outer recordings must not see it.
        value = concrete(operand) if self.of_tangents else operand
        slot = self._append(None, (), {}, value)
        self.constants[slot] = operand
        return slot

    def finish(self, outputs: Sequence[Operand]) -> tuple[Graph, list[Array]]:
        """Return the graph of these outputs and the value of each slot. The tracers are stale afterwards."""
        slots = [self.slot_of(output) for output in outputs]
        values = self.values
        self.values = []
        return Graph(self.operations, self.inputs, self.constants, slots, self.guards), values

    def _prepare(self) -> None:
        """Do what is due before any operation."""
        if not self.values:
            raise refusal(_STALE)
        if self.borrowed.latest is not None:
            self.borrowed.settle_latest()

    def _computed(self, primitive: Primitive, slots: tuple[int, ...], params: dict[str, Any]) -> int:
        """Return the new slot of an operation on these slots."""
        if self.complex_slots and not primitive.takes_complex and not self.complex_slots.isdisjoint(slots):
            raise refusal(f"{primitive} has no derivative rule for complex values")
        arguments = list(map(self.values.__getitem__, slots))
        if USUAL_HOST_TYPES.issuperset(map(type, arguments)):
            value = (primitive.on_host or primitive.compute)(*arguments, **params)
        else:  # They may be tracers of an outer recording, which then records the operation too.
            value = primitive(*arguments, **params)
        return self._append(primitive, slots, params, value)

    def _snapshot(self, array: Array) -> int:
        """Return the slot of a constant array as it is now, since the function may write to it later."""
        values = self._beside_inputs(array)
        if id(array) in self._snapshots:
            source, slot = self._snapshots[id(array)]
            # A new array can have the id of a freed one. Sharing that slot would make graphs vary by chance.
            if source() is array and same_values(self.values[slot], values):
                return slot
        slot = self._append(None, (), {}, snapshot(values))
        self.constants[slot] = self.values[slot]
        self._snapshots[id(array)] = (weakref.ref(array), slot)
        return slot

    def _beside_inputs(self, array: Array) -> Array:
        """Return the array where the inputs are."""
        return array if self.xp is np else self.xp.asarray(array)

    def _append(
        self, primitive: Primitive | None, operands: tuple[int, ...], params: dict[str, Any], value: Array
    ) -> int:
        slot = len(self.values)
        dtype = dtype_of(value)
        self.operations.append(_new_operation((primitive, operands, params, getattr(value, "shape", ()))))
        self.values.append(value)
        self.dtypes.append(dtype)
        if dtype.kind == "c":
            self.complex_slots.add(slot)
        return slot


def concrete(value: Any) -> Array:
    """Return the plain array under any number of tracers."""
    while isinstance(value, Tracer):
        value = value.value
    return value


def holds_traced(value: Any) -> bool:
    """Return whether this is traced, or has traced items or entries at any depth."""
    if isinstance(value, Tracer | TracedContainer):
        return True
    if isinstance(value, list | tuple):
        return any(map(holds_traced, value))
    return type(value) is np.ndarray and value.dtype == object and any(map(holds_traced, value.flat))


class TracedContainer:
    """An object that is no array, but keeps its numbers in a traced one."""


def dtype_of(value: Operand) -> np.dtype[Any]:
    """Return the dtype of an array, a tracer or a Python number."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None:
        return dtype
    if type(value) is float:
        return _FLOAT64
    return np.asarray(value).dtype


def is_complex(value: Operand) -> bool:
    """Return whether an array, a tracer or a Python number has a complex type."""
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return type(value) is complex
    return dtype.kind == "c"
