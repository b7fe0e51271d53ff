"""The few calls that differ between NumPy or CuPy and PyTorch.

Tensors are worked on by PyTorch itself, so that a step stays on their device and in its thread pool.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, namespace, to_host
from gnopt.errors import InputError
from gnopt.kernels import moments
from gnopt.tensors import as_array, is_tensor


class Settings(NamedTuple):
    """The numbers for one call of ``Arrays.normalize``."""

    mean_weight: float
    square_weight: float
    damping: float
    largest_ratio: float
    steady: float
    growth: float
    decay: float
    largest_boost: float


class Arrays:
    """Operations on NumPy's or CuPy's arrays. New arrays have the working precision, ``dtype``."""

    def __init__(self, xp: Any, dtype: Any) -> None:
        self.xp = xp
        self.dtype = dtype
        self.on_host = xp is np

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, self.dtype)

    def copy(self, array: Array) -> Array:
        """Return a row-major copy in the working precision."""
        copy = self.zeros(*array.shape)
        copy[...] = array
        return copy

    def adopt(self, array: Any) -> Array:
        """Return an array from any of the libraries as one of this library, where the work runs."""
        return self.xp.asarray(as_array(array))

    def scale_into(self, out: Array, array: Array, factor: float) -> None:
        """Set out = factor·array, computed in the precision of ``out``."""
        self.xp.multiply(array, factor, out=out, dtype=out.dtype)

    def add_scaled(self, out: Array, array: Array, factor: float) -> None:
        """Add factor·array to ``out``. The array may be overwritten."""
        array *= factor
        out += array

    def set_product(self, out: Array, a: Array, b: Array) -> None:
        self.xp.matmul(a, b, out=out)

    def add_product(self, out: Array, a: Array, b: Array, sign: int) -> None:
        """Add ±a·b to ``out``, which may be the transpose of a row-major matrix."""
        if out.strides[0] < out.strides[1]:
            self.add_product(out.T, b.T, a.T, sign)
        elif sign > 0:
            out += a @ b
        else:
            out -= a @ b

    def norms(self, arrays: list[Array]) -> list[Array]:
        """Return each array's Euclidean norm, without waiting for a device."""
        with np.errstate(over="ignore", invalid="ignore"):
            return [self.xp.linalg.norm(array.astype(self.dtype, copy=False)) for array in arrays]

    def read(self, scalars: list[Any]) -> list[float]:
        """Return scalars as Python's numbers. Those on a device come in one transfer."""
        if self.on_host or not scalars:
            return [float(scalar) for scalar in scalars]
        return self.xp.stack(scalars).tolist()

    def normalize(self, z: Array, mean: Array, mean_square: Array, boost: Array, settings: Settings) -> Any:
        """Average a gradient z into the moments m and v, and overwrite it with boost·m/(√v + damping).

        That m looks one step ahead, as Nesterov's does. An entry's boost grows while the ratio is above
        ``steady`` and z keeps its sign, and otherwise decays to 1. Return Σ boost·√v.
        """
        if self.on_host:
            vectors = [np.asarray(array).reshape(-1) for array in (z, mean, mean_square, boost)]
            return moments.normalize(*vectors, np.array(settings, vectors[0].dtype))

        xp = self.xp
        keeps_sign = z * mean > 0
        mean += settings.mean_weight * (z - mean)
        mean_square += settings.square_weight * (z * z - mean_square)
        root = xp.sqrt(mean_square)
        look_ahead = mean + settings.mean_weight * (z - mean)
        ratio = xp.clip(
            look_ahead / (root + settings.damping), -settings.largest_ratio, settings.largest_ratio
        )
        is_steady = (abs(ratio) > settings.steady) & keeps_sign
        changed = xp.where(is_steady, boost * settings.growth, boost * settings.decay)
        xp.clip(changed, 1, settings.largest_boost, out=boost)
        xp.multiply(boost, ratio, out=z)
        return (boost * root).sum()


class Tensors(Arrays):
    """The same operations on PyTorch's tensors."""

    def __init__(self, torch: Any, dtype: Any, device: Any) -> None:
        super().__init__(torch, dtype)
        self.device = device
        self.on_host = device.type == "cpu"

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.device)

    def adopt(self, array: Any) -> Array:
        if not is_tensor(array):
            return self.xp.tensor(to_host(array), device=self.device)
        return array.detach().to_dense().to(self.device)

    def scale_into(self, out: Any, array: Any, factor: float) -> None:
        self.xp.mul(array.to(self.dtype), factor, out=out)

    def add_scaled(self, out: Any, array: Any, factor: float) -> None:
        out.add_(array, alpha=factor)

    def set_product(self, out: Any, a: Any, b: Any) -> None:
        out.addmm_(a, b, beta=0)

    def add_product(self, out: Any, a: Any, b: Any, sign: int) -> None:
        out.addmm_(a, b, alpha=sign)

    def norms(self, arrays: list[Array]) -> list[Array]:
        return [self.xp.linalg.vector_norm(array, dtype=self.dtype) for array in arrays]


def arrays_for(parameters: list[Any]) -> Arrays:
    """Return the operations for these parameters: in float64 if any of them is, and otherwise in float32."""
    if not parameters:
        raise InputError("there are no parameters to train")
    if len({_home(parameter) for parameter in parameters}) > 1:
        raise InputError("the parameters must all be arrays of one library, on one device")
    is_double = any(parameter.itemsize == 8 for parameter in parameters)
    precision = "float64" if is_double else "float32"
    if is_tensor(parameters[0]):
        torch = sys.modules["torch"]
        return Tensors(torch, getattr(torch, precision), parameters[0].device)
    return Arrays(namespace(*parameters), np.dtype(precision))


def _home(parameter: Any) -> Any:
    """Return a tensor's device or an array's library, and refuse what cannot be trained in place."""
    if is_tensor(parameter):
        if parameter.is_floating_point():
            return parameter.device
    elif hasattr(parameter, "__setitem__") and hasattr(parameter, "dtype") and parameter.dtype.kind == "f":
        return namespace(parameter)
    found = getattr(parameter, "dtype", type(parameter).__name__)
    raise InputError(f"a parameter must be an array of real floating-point numbers, not {found}")


def host_copy(array: Any) -> Array:
    """Return any library's array as a row-major NumPy array of its own."""
    if is_tensor(array):
        array = array.cpu()
    return np.array(to_host(as_array(array)), order="C")
