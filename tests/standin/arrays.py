"""The stand-in's array: a NumPy array behind CuPy's rules."""

import sys
import threading
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace

import numpy as np

from tests.standin import counting

STATE = SimpleNamespace(linalg="ignore", downloads=[], launches=0, waits=0, math_mode=0)
"""``downloads`` has the size of each float array copied to the host. ``launches`` counts kernels, memsets and
copies, and ``waits`` the times that the host stops until the device has caught up."""

TF32_MATH = 3


def count(launches, waits=0):
    STATE.launches += launches
    STATE.waits += waits


@contextmanager
def errstate(linalg):
    before, STATE.linalg = STATE.linalg, linalg
    try:
        yield
    finally:
        STATE.linalg = before


def bare(value, from_host=False):
    if isinstance(value, ndarray):
        return value.values
    if isinstance(value, np.ndarray) and not from_host:
        raise TypeError("a host array was mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(bare(item, from_host) for item in value)
    return value


def dressed(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return (
        (list if isinstance(value, list) else tuple)(map(dressed, value))
        if isinstance(value, list | tuple)
        else value
    )


def lifted(function, from_host=False):
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    own_array = (owner,) if isinstance(owner, np.ndarray) else ()

    def on_the_device(*args, **kwargs):
        assert not threading.current_thread().name.startswith("gnopt"), "a pool's thread has another device"
        if "initial" in kwargs or ("where" in kwargs and function is not np.copyto):
            raise TypeError(f"CuPy's {name} takes no such keyword: {list(kwargs)}")
        arguments = bare(args, from_host)
        with np.errstate(all="ignore"):
            result = function(*arguments, **{key: bare(value) for key, value in kwargs.items()})
        launches, waits = counting.cost(name, own_array + arguments, result)
        uploads = counting.host_arrays(args[0]) if from_host else 0
        count(launches + uploads, waits)
        if launches and name in counting.ROW_MAJOR and isinstance(result, np.ndarray):
            result = np.asarray(result, order="C")
        return dressed(np.asarray(result) if type(result) is bool else result)

    return on_the_device


def uploading(function):
    def upload(value, *args, **kwargs):
        if not isinstance(value, ndarray):
            count(1)
            return ndarray(np.array(function(bare(value, True), *args, **kwargs)))
        result = lifted(function)(value, *args, **kwargs)
        return value if result.values is value.values else result

    return upload


def _as_tf32(operand):
    """Round float32 to the 11 bits that tensor cores keep."""
    if operand.dtype != np.float32:
        return operand
    fractions, exponents = np.frexp(bare(operand))
    return dressed(np.ldexp(np.rint(fractions * 2048) / 2048, exponents))


class Ufunc:
    """Results are row-major, whatever the operands are."""

    def __init__(self, ufunc):
        self._ufunc, self.name = ufunc, f"cupy_{ufunc.__name__}"

    def __call__(self, *args, **kwargs):
        for operand in args:
            if hasattr(operand, "__cupy_override_elementwise_kernel__"):
                return operand.__cupy_override_elementwise_kernel__(self, *args, **kwargs)
        if self._ufunc is np.matmul and STATE.math_mode == TF32_MATH:
            args = (*map(_as_tf32, args[:2]), *args[2:])
        result = lifted(self._ufunc)(*args, order="C", **kwargs)
        return args[-1] if len(args) > self._ufunc.nin else result

    def at(self, array, index, values):
        arguments = (bare(array), bare(index, True), bare(values))
        self._ufunc.at(*arguments)
        count(*counting.cost("at", arguments, None))


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "values")
    __hash__ = None

    def __init__(self, values):
        assert values.dtype.kind in "biufc", f"CuPy has no {values.dtype}"
        self.values = values

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"):
            return getattr(self.values, name)
        if name in ("item", "tolist"):
            return _read(name).__get__(self)
        if name in ("T", "mT", "real", "imag"):
            return dressed(getattr(self.values, name))
        if name in _METHODS:
            return lifted(getattr(self.values, name), from_host=name == "take")
        raise AttributeError(f"the stand-in for cupy.ndarray has no attribute {name!r}")

    base = None
    data = property(lambda self: SimpleNamespace(ptr=self.values.ctypes.data))
    flags = property(
        lambda self: SimpleNamespace(c_contiguous=self.values.flags["C"], f_contiguous=self.values.flags["F"])
    )
    __cuda_array_interface__ = property(lambda self: self.values.__array_interface__)

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and self.dtype == dtype and order == "K":
            return self
        return lifted(self.values.astype)(dtype, order=order)

    def get(self):
        STATE.downloads.append(self.size if self.dtype.kind == "f" else 0)
        count(1 + (not self.values.flags.c_contiguous), waits=1)
        return np.array(self.values, order="C")

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __reduce__(self):
        return ndarray, (self.get(),)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        twin = vars(sys.modules["cupy"]).get(ufunc.__name__) or vars(sys.modules["cupyx.scipy.special"]).get(
            ufunc.__name__
        )
        if (
            twin is None
            or method != "__call__"
            or not all(isinstance(x, ndarray | np.ndarray) or np.isscalar(x) for x in inputs)
        ):
            return NotImplemented
        return twin(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        twin = reduce(
            lambda at, name: getattr(at, name, None),
            [*function.__module__.split(".")[1:], function.__name__],
            sys.modules["cupy"],
        )
        return twin(*args, **kwargs) if twin and set(types) <= {ndarray, np.ndarray} else NotImplemented

    def __getitem__(self, index):
        return lifted(self.values.__getitem__, from_host=True)(index)

    def __setitem__(self, index, value):
        lifted(self.values.__setitem__, from_host=True)(index, bare(value))

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


def _read(name):
    """Return the method that brings an array's values to the host in this form."""

    def method(self, *args):
        count(1, waits=1)
        return getattr(self.values, name)(*args)

    return method


def _operator(ufunc, form):
    def method(self, *other):
        if other and getattr(other[0], "__array_ufunc__", 0) is None:
            return NotImplemented
        if form == "i":
            return Ufunc(ufunc)(self, *other, self)
        return ufunc(*other, self) if form == "r" else ufunc(self, *other)

    return method


_METHODS = """all any argmax argmin conj copy diagonal max mean min nonzero ravel repeat reshape squeeze sum
    swapaxes take trace transpose view""".split()
_OPERATORS = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power
    matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor lt:less le:less_equal gt:greater
    ge:greater_equal eq:equal ne:not_equal neg:negative abs:absolute invert:invert""".split()
for _operation, _name in (pair.split(":") for pair in _OPERATORS):
    for _form in ("", "r", "i"):
        setattr(ndarray, f"__{_form}{_operation}__", _operator(getattr(np, _name), _form))
for _name in ("__bool__", "__float__", "__int__", "__format__", "__str__", "__repr__"):
    setattr(ndarray, _name, _read(_name))
