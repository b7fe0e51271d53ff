"""The object that a traced function receives in place of an array."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import scipy.special
from numpy.lib.mixins import NDArrayOperatorsMixin

from gnopt.autodiff.interface import indexing
from gnopt.autodiff.interface.algebra import COMPOSED_UFUNCS
from gnopt.autodiff.interface.shapes import FUNCTIONS, VIEWS, broadcast_to, operand, positions, ravel
from gnopt.autodiff.primitives.guard import decided
from gnopt.autodiff.primitives.structure import cast, dtype_of
from gnopt.autodiff.tracer import PRIMITIVES, Recording, Tracer, concrete
from gnopt.backend import Array, namespace, to_host
from gnopt.errors import TracingError

_REDUCTIONS: dict[str, Any] = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min}


class TracedArray(Tracer, NDArrayOperatorsMixin):
    """An array whose every use is recorded. Assignments and views behave as in NumPy.

    A slot never changes, so a write moves the array to a new slot. Writes wait until the next read,
    which makes filling an array entry by entry linear. A view selects itself again after a write.
    """

    _base: "TracedArray | None" = None
    _select: Callable[[Array], Array]
    _version = 0
    _writes: list[tuple[Array, Array]] | None = None

    def place(self) -> tuple[Recording, int]:
        if self._writes:
            writes, self._writes = self._writes, None
            self._place = indexing.written(self, writes).place()
        elif self._base is not None and self._version != self._base._version:
            self._version = self._base._version
            self._place = self._select(self._base).place()
        return self._place

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self)

    @property
    def T(self) -> Array:
        return np.transpose(self)

    def reshape(self, *shape: Any, order: Any = "C") -> Array:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *axes: Any) -> Array:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def real(self) -> Array:
        return self

    def flatten(self, order: str = "C") -> Array:
        return ravel(self, order)

    def sort(self, axis: int = -1) -> None:
        self[...] = np.sort(self, axis)

    def astype(self, dtype: Any, copy: bool = True) -> Array:
        if self.dtype.kind != "f" and np.dtype(dtype).kind != "f":
            return decided(self).astype(dtype)
        if not copy and self.dtype == dtype:
            return self
        if np.dtype(dtype).kind != "f":
            raise TracingError(f"astype({np.dtype(dtype)}) of a traced value has no derivative rule")
        return cast(self, dtype=np.dtype(dtype).name)

    def __getattr__(self, name: str) -> Any:
        """Methods are NumPy's functions of the same name. Object arrays look for their ufuncs here too."""
        function = vars(np).get(name)
        if callable(function) and (function in FUNCTIONS or isinstance(function, np.ufunc)):
            return partial(function, self)
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise TracingError(f".{name} of a traced value has no derivative rule")
        raise AttributeError(name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Array:
        name, operands = ufunc.__name__, [operand(value) for value in inputs]
        if method == "reduce" and name in _REDUCTIONS and not out:
            return _REDUCTIONS[name](operands[0], **{"axis": 0, **kwargs})
        if method == "outer":
            operands[0] = np.reshape(operands[0], np.shape(operands[0]) + (1,) * np.ndim(operands[1]))
        rule = COMPOSED_UFUNCS.get(name) or PRIMITIVES.get(name)
        if rule is None or kwargs or method not in ("__call__", "outer"):
            detail = f"{'' if method == '__call__' else '.' + method}{''.join(f' with {k}=' for k in kwargs)}"
            raise TracingError(f"{name}{detail} has no derivative rule; autodiff.primitive can add one")
        if out and not isinstance(out[0], Tracer) and out[0].dtype != object and out[0] is not inputs[0]:
            raise TracingError(f"{name} cannot write a traced value to a plain array with out=")
        return rule(*operands) if out is None else _store(rule(*operands), out[0])

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, out: Any = None) -> Array:
        """CuPy's ufuncs stand for those of NumPy and SciPy."""
        name = re.sub("^cupyx?_(scipy_)?(special_)?", "", kernel.name)
        if not isinstance(ufunc := vars(np).get(name) or vars(scipy.special).get(name), np.ufunc):
            raise TracingError(f"{kernel.name} has no derivative rule; autodiff.primitive can add one")
        targets = args[ufunc.nin :] if out is None else (out,)
        return self.__array_ufunc__(ufunc, "__call__", *args[: ufunc.nin], out=targets or None)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        if function not in FUNCTIONS:
            raise TracingError(f"{name} has no derivative rule; autodiff.primitive can add one")
        rule = FUNCTIONS[function]
        try:
            if (
                function in VIEWS
                and args
                and args[0] is self
                and not any(isinstance(x, Tracer) for x in args[1:])
            ):
                return self._viewed(lambda array: rule(array, *args[1:], **kwargs))
            return rule(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(rule).bind(*args, **kwargs)
            except TypeError as error:
                raise TracingError(f"{name} has no derivative rule for these arguments: {error}") from None
            raise

    def __getitem__(self, index: Any) -> Array:
        return self._viewed(partial(indexing.read, index=indexing.plain_index(index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        base = self if self._base is None else self._base
        places = (base._positions if base is self else self._select(base._positions))[
            indexing.plain_index(index)
        ]
        value = operand(value)
        if np.ndim(value) > places.ndim:
            value = np.squeeze(value, tuple(range(np.ndim(value) - places.ndim)))
        values = cast(ravel(broadcast_to(value, places.shape)), dtype=self.dtype.name)
        base._writes = base._writes or []
        base._writes.append((places.ravel(), values))
        base._version += 1

    @cached_property
    def _positions(self) -> Array:
        return positions(self.shape)

    def _viewed(self, select: Callable[[Array], Array]) -> Array:
        view, whole = select(self), concrete(self)
        if view.ndim and namespace(whole).may_share_memory(concrete(view), whole):
            view._base = self if self._base is None else self._base
            view._select = select if self._base is None else lambda base: select(self._select(base))
            view._version = view._base._version
        return view

    def __copy__(self) -> Array:
        return FUNCTIONS[np.copy](self)

    def __deepcopy__(self, _: Any) -> Array:
        return self.__copy__()

    def __round__(self, decimals: int = 0) -> Array:
        return FUNCTIONS[np.round](self, decimals)

    def __format__(self, style: str) -> str:
        return format(concrete(self), style)

    def __len__(self) -> int:
        return len(concrete(self))

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(decided(self != 0))

    def __float__(self) -> NoReturn:
        raise TracingError(
            "a traced value was turned into a float or a float array, which would lose its derivative; "
            "use NumPy's functions, not math's, and assign into np.zeros_like of a traced array"
        )

    def __int__(self) -> int:
        return int(decided(self)) if self.dtype.kind in "bi" else self.__float__()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if self.dtype.kind != "f":
            return np.asarray(to_host(decided(self)), dtype)
        if dtype is not None and np.dtype(dtype).kind != "O":
            self.__float__()
        flat = ravel(self)
        return np.fromiter((_Element(flat, k) for k in range(self.size)), object).reshape(self.shape)

    def __repr__(self) -> str:
        return f"traced({concrete(self)!r})"


class _Element(TracedArray):
    """One entry of a traced vector in an object array. It is recorded only if it is used alone."""

    def __init__(self, element_of: TracedArray, position: int) -> None:
        self.element_of, self.position, self._shape = element_of, position, ()

    def place(self) -> tuple[Recording, int]:
        if "_place" not in vars(self):
            self._place = self.element_of[self.position].place()
        return self._place


def _store(result: Array, target: Array) -> Array:
    """Finish ``target += ...`` and the like. Scalars are immutable, as NumPy's are."""
    if np.shape(result) != target.shape and target.ndim:
        result = broadcast_to(result, target.shape)
    if isinstance(target, TracedArray) and not target.ndim:
        return result
    if isinstance(target, TracedArray) or target.dtype == object:
        target[...] = result
        return target
    # A plain array cannot hold a traced value. `+=` rebinds its name to the result, and any other name
    # for the array must not go on as a constant with a silent zero derivative.
    result.place()[0].blanked.append((target, concrete(result)))
    target[...] = np.nan
    return result


Tracer.array_type = TracedArray
