"""The transforms of ``numpy.fft`` and ``scipy.fft``, all written in the one complex transform."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.registry import FUNCTIONS
from gnopt.autodiff.interface.shapes import operand
from gnopt.autodiff.primitives.fourier import fourier
from gnopt.autodiff.primitives.structure import real
from gnopt.autodiff.tracer import holds_traced, is_complex
from gnopt.backend import Array
from gnopt.checks import one_of

_OPPOSITE_NORM = {None: "forward", "backward": "forward", "forward": "backward"}

_COSINE_TYPES = {1: (0, 0, -1), 2: (0, 0.5, 0), 3: (0.5, 0, 0), 4: (0.5, 0.5, 0)}
_SINE_TYPES = {1: (1, 1, 1), 2: (1, 0.5, 0), 3: (0.5, 1, 0), 4: (0.5, 0.5, 0)}
"""By type, the (a, b, c) of the angle π(k + a)(j + b)/(n + c) between input j and output k."""


def _resized(a: Array, length: int) -> Array:
    """Cut the last axis to this length, or fill it up with zeros."""
    missing = length - a.shape[-1]
    if missing <= 0:
        return a[..., :length]
    return np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, missing)])


def _normalised(transformed: Array, length: int, norm: Any, *, is_inverse: bool) -> Array:
    norm = one_of(norm or "backward", ("backward", "ortho", "forward"), "norm")
    if norm == "ortho":
        return transformed / math.sqrt(length)
    if (norm == "backward") == is_inverse:
        return transformed / length
    return transformed


# Along one axis


def _transform(a: Array, n: int | None = None, axis: int = -1, norm: Any = None, *, sign: int) -> Array:
    """``np.fft.fft`` for a ``sign`` of −1 in the exponent, and ``np.fft.ifft`` for +1."""
    a = np.moveaxis(operand(a), axis, -1)
    length = a.shape[-1] if n is None else n
    transformed = fourier(_resized(a, length), sign=sign)
    return np.moveaxis(_normalised(transformed, length, norm, is_inverse=sign > 0), -1, axis)


_fft = partial(_transform, sign=-1)
_ifft = partial(_transform, sign=1)


def _rfft(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Array:
    if is_complex(a):
        raise TypeError("numpy.fft.rfft takes only real values")
    spectrum = _transform(np.moveaxis(operand(a), axis, -1), n, -1, norm, sign=-1)
    return np.moveaxis(spectrum[..., : spectrum.shape[-1] // 2 + 1], -1, axis)


def _irfft(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Array:
    """Each frequency but 0 and Nyquist's stands for its mirror image too, which doubles its real part."""
    a = np.moveaxis(operand(a), axis, -1)
    length = 2 * (a.shape[-1] - 1) if n is None else n
    half = _resized(a, length // 2 + 1)
    counts = np.ones(half.shape[-1], np.float32)
    counts[1 : (length + 1) // 2] = 2
    signal = real(_transform(half * counts, length, -1, norm, sign=1))
    return np.moveaxis(signal, -1, axis)


def _hfft(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Array:
    return _irfft(operand(a).conj(), n, axis, _OPPOSITE_NORM.get(norm, norm))


def _ihfft(a: Array, n: int | None = None, axis: int = -1, norm: Any = None) -> Array:
    return _rfft(a, n, axis, _OPPOSITE_NORM.get(norm, norm)).conj()


def _trigonometric(
    a: Array,
    n: int | None = None,
    axis: int = -1,
    norm: Any = None,
    *,
    type: int = 2,
    orthogonalize: bool | None = None,
    is_sine: bool,
    is_inverse: bool,
) -> Array:
    """yₖ = 2 Σⱼ xⱼ·cos θₖⱼ, or sin, where an xⱼ on an axis of symmetry counts half.

    exp(−iθₖⱼ) is a factor in j, times the kernel of a transform of twice the length, times a factor in k.
    """
    a = operand(a)
    if is_complex(a):
        settings: dict[str, Any] = {
            "type": type,
            "orthogonalize": orthogonalize,
            "is_sine": is_sine,
            "is_inverse": is_inverse,
        }
        parts = [_trigonometric(part, n, axis, norm, **settings) for part in (a.real, a.imag)]
        return parts[0] + 1j * parts[1]
    if type not in _COSINE_TYPES:
        raise ValueError(f"the type of a cosine or sine transform is 1, 2, 3 or 4, not {type!r}")
    output_shift, input_shift, extra = (_SINE_TYPES if is_sine else _COSINE_TYPES)[type]
    if is_inverse:
        output_shift, input_shift = input_shift, output_shift
    if orthogonalize is None:
        orthogonalize = norm == "ortho"

    a = np.moveaxis(a, axis, -1)
    length = a.shape[-1] if n is None else n
    half_period = length + extra
    index = np.arange(length)
    before = np.exp(-1j * np.pi * output_shift * index / half_period)
    after = 2 * np.exp(-1j * np.pi * (index + output_shift) * input_shift / half_period)
    before[(index + input_shift) % half_period == 0] /= math.sqrt(2) if orthogonalize else 2
    if orthogonalize:
        after[(index + output_shift) % half_period == 0] /= math.sqrt(2)
    if is_sine:
        after *= 1j

    dtype = np.result_type(a.dtype, np.complex64)
    spectrum = _fft(_resized(a, length) * before.astype(dtype), 2 * half_period)
    transformed = real(spectrum[..., :length] * after.astype(dtype))
    return np.moveaxis(_normalised(transformed, 2 * half_period, norm, is_inverse=is_inverse), -1, axis)


# Along several axes


def _along_axes(last: Callable[..., Array], others: Callable[..., Array], default_axes: Any) -> Any:
    """Return the transform that is ``last`` along the last of its axes, and ``others`` along the rest."""

    def transform(
        a: Array, s: Any = None, axes: Any = default_axes, norm: Any = None, **settings: Any
    ) -> Array:
        a = operand(a)
        if axes is None:
            axes = range(-(a.ndim if s is None else np.size(s)), 0)
        axes = np.atleast_1d(axes).tolist()
        lengths = [None] * len(axes) if s is None else np.atleast_1d(s).tolist()
        steps = list(zip([others] * (len(axes) - 1) + [last], axes, lengths, strict=True))
        if last in (_rfft, _ihfft):  # These take real values, so they come first.
            steps.reverse()
        for along, axis, length in steps:
            a = along(a, a.shape[axis] if length == -1 else length, axis, norm, **settings)
        return a

    return transform


def _family(name: str, last: Callable[..., Array], others: Callable[..., Array]) -> dict[str, Any]:
    planes = _along_axes(last, others, default_axes=(-2, -1))
    return {name: last, f"{name}2": planes, f"{name}n": _along_axes(last, others, default_axes=None)}


def _trigonometric_family(name: str) -> dict[str, Any]:
    along = partial(_trigonometric, is_sine=name.endswith("dst"), is_inverse=name.startswith("i"))
    return _family(name, along, along)


_TRANSFORMS = {
    **_family("fft", _fft, _fft),
    **_family("ifft", _ifft, _ifft),
    **_family("rfft", _rfft, _fft),
    **_family("irfft", _irfft, _ifft),
    **_family("hfft", _hfft, _fft),
    **_family("ihfft", _ihfft, _ifft),
    **_trigonometric_family("dct"),
    **_trigonometric_family("idct"),
    **_trigonometric_family("dst"),
    **_trigonometric_family("idst"),
}

FUNCTIONS.update(
    {getattr(np.fft, name): rule for name, rule in _TRANSFORMS.items() if name in np.fft.__all__}
)


class _Backend:
    """SciPy offers every call of ``scipy.fft`` to its registered backends. This one takes the traced ones."""

    __ua_domain__ = "numpy.scipy.fft"

    @staticmethod
    def __ua_function__(function: Any, args: Any, kwargs: Any) -> Any:
        if not holds_traced(args[0] if args else kwargs.get("x")):
            return NotImplemented
        if function.__name__ not in _TRANSFORMS:
            raise refusal(f"scipy.fft.{function.__name__} has no derivative rule")
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        for hint in ("overwrite_x", "workers", "plan"):  # They do not change the result.
            arguments.pop(hint, None)
        return _TRANSFORMS[function.__name__](arguments.pop("x"), **arguments)


scipy.fft.register_backend(_Backend)
