"""NumPy's numerical routines, written in the functions that can already be traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gnopt.autodiff.interface.registry import implements
from gnopt.autodiff.interface.shapes import on_host, operand
from gnopt.autodiff.tracer import Operand
from gnopt.backend import Array

_SINC_SERIES_RADIUS = 0.3
_SINC_SERIES_DEGREE = 14
"""At that radius the first term left out, x¹⁶/17!, is about 10⁻²³, which leaves room for derivatives."""


@implements(np.interp)
def _interp(x: Array, xp: Array, fp: Array, left: Array | None = None, right: Array | None = None) -> Array:
    x, xp, fp = map(operand, (x, xp, fp))
    values = _interpolated(x, xp, fp)
    if left is not None:
        values = np.where(x < xp[0], left, values)
    if right is not None:
        values = np.where(x > xp[-1], right, values)
    return values


def _interpolated(x: Array, xp: Array, fp: Array) -> Array:
    if len(xp) == 1:
        return fp[0] + 0 * x
    interval = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 2)
    share = (x - xp[interval]) / (xp[interval + 1] - xp[interval])
    start = fp[interval]
    # ``clip`` would halve the slope at the knots, where the share is exactly 0 or 1.
    share = np.where(share < 0, 0, np.where(share > 1, 1, share))
    return start + share * (fp[interval + 1] - fp[interval])


@implements(np.convolve)
def _convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """Gather a reversed window of the longer sequence for each result, and multiply by the shorter one."""
    short, long = sorted((np.atleast_1d(operand(v)), np.atleast_1d(operand(a))), key=len)
    reach = len(short) - 1
    first, count = {
        "full": (0, len(long) + reach),
        "same": (reach // 2, len(long)),
        "valid": (reach, len(long) - reach),
    }[mode]
    windows = np.arange(first, first + count)[:, None] + np.arange(reach, -1, -1)
    return np.pad(long, reach)[windows] @ short


@implements(np.correlate)
def _correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    a = operand(a)
    v = operand(v)
    if len(a) < len(v):  # NumPy then exchanges them, which moves the middle of an even length.
        return _correlate(v, a, mode)[::-1].conj()
    return _convolve(a, v[::-1].conj(), mode)


@implements(np.gradient)
def _gradient(f: Array, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = operand(f)
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(spacings) <= 1 and all(np.ndim(spacing) == 0 for spacing in spacings):
        spacings = (spacings or (1.0,)) * len(axes)
    slopes = []
    for along, spacing in zip(axes, spacings, strict=True):
        slope = _slopes(np.moveaxis(f, along, -1), operand(spacing), edge_order)
        slopes.append(np.moveaxis(slope, -1, along).astype(np.result_type(f.dtype, 1.0), copy=False))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Array, spacing: Array, edge_order: int) -> Array:
    """Return, along the last axis, the slopes of the parabolas through each three neighbours."""
    if edge_order not in (1, 2) or f.shape[-1] <= edge_order:
        raise ValueError(f"numpy.gradient cannot take edge_order={edge_order} on {f.shape[-1]} points")
    steps = np.diff(spacing) if np.ndim(spacing) else spacing
    widths = steps * np.ones(f.shape[-1] - 1, f.real.dtype)
    chords = np.diff(f) / widths
    bends = np.diff(chords) / (widths[:-1] + widths[1:])
    first = chords[..., :1]
    last = chords[..., -1:]
    if edge_order == 2:
        first = first - bends[..., :1] * widths[0]
        last = last + bends[..., -1:] * widths[-1]
    return np.concatenate([first, chords[..., :-1] + bends * widths[:-1], last], axis=-1)


@implements(np.vander)
def _vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    degrees = np.arange(len(x) if N is None else N, dtype=x.real.dtype)
    return x[:, None] ** (degrees if increasing else degrees[::-1])


@implements(np.piecewise)
def _piecewise(x: Array, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Array:
    """Each function sees only the entries of its own piece, and the last condition that holds wins."""
    x = operand(x)
    masks = list(np.reshape(on_host(operand(condlist)), (-1, x.size)).astype(bool))
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(masks, axis=0))
    entries = np.ravel(x)
    result = np.zeros(x.size, x.dtype)
    for mask, function in zip(masks, funclist, strict=True):
        if not mask.any():
            continue
        piece = function(entries[mask], *args, **kwargs) if callable(function) else function
        # Entry k of the piece goes to the place of the k-th True.
        spread = np.broadcast_to(piece, int(mask.sum()))[np.cumsum(mask) - 1]
        result = np.where(mask, spread, result)
    return result.astype(x.dtype).reshape(x.shape)


@implements(np.trapezoid)
def _trapezoid(y: Array, x: Array | None = None, dx: Array | float = 1.0, axis: int = -1) -> Array:
    y = np.moveaxis(operand(y), axis, -1)
    if x is None:
        widths = dx
    elif np.ndim(x) == 1:
        widths = np.diff(x)
    else:
        widths = np.diff(np.moveaxis(x, axis, -1))
    return np.sum(widths * (y[..., 1:] + y[..., :-1]) / 2, axis=-1)


def _axis_first(a: Array, axis: int | None) -> Array:
    """Return the array with this axis in front. As in NumPy, None stands for all entries in a row."""
    if axis is None:
        return np.ravel(a)
    return np.moveaxis(a, axis, 0)


@implements(np.cumprod)
def _cumprod(a: Array, axis: int | None = None) -> Array:
    """Double the run of factors that each entry covers, so that no derivative divides by an entry."""
    a = _axis_first(a, axis)
    run = 1
    while run < len(a):
        a = np.concatenate([a[:run], a[run:] * a[:-run]])
        run *= 2
    return np.moveaxis(a, 0, 0 if axis is None else axis)


@implements(np.median)
def _median(a: Array, axis: int | None = None) -> Array:
    ranked = np.sort(_axis_first(a, axis), axis=0)
    middle = (ranked[len(ranked) // 2] + ranked[(len(ranked) - 1) // 2]) / 2
    # A NaN is sorted last, and NumPy's median does not pass over it.
    return np.where(np.isnan(ranked[-1]), ranked[-1], middle)


@implements(np.average)
def _average(a: Array, axis: int | None = None, weights: Array | None = None) -> Operand:
    if weights is None:
        return np.mean(a, axis)
    a = operand(a)
    w: Array = operand(weights)
    if w.shape == a.shape:
        return np.sum(a * w, axis) / np.sum(w, axis)
    # There is one weight for each position along the axis.
    return np.moveaxis(a, 0 if axis is None else axis, -1) @ w / w.sum()


@implements(np.linspace)
def _linspace(start: Array, stop: Array, num: int = 50, endpoint: bool = True) -> Array:
    axes_of_ends = (1,) * np.ndim(stop - start)
    shares = np.linspace(0, 1, num, endpoint).reshape(-1, *axes_of_ends)
    return start + (stop - start) * shares.astype(np.result_type(start, stop, 1.0))


@implements(np.select)
def _select(
    condlist: Sequence[Array], choicelist: Sequence[Array], default: Array | float = 0
) -> Array | float:
    """The first condition that holds wins, so it is applied last."""
    result = default
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@implements(np.sinc)
def _sinc(x: Array) -> Array:
    """Near 0 the quotient's derivatives cancel, so its Taylor series takes over."""
    angle = np.pi * x
    is_small = abs(angle) < _SINC_SERIES_RADIUS
    series: Array | float = 1
    for k in range(_SINC_SERIES_DEGREE, 0, -2):
        series = 1 - angle * angle / (k * (k + 1)) * series
    quotient = np.sin(angle) / np.where(is_small, 1, angle)
    return np.where(is_small, series, quotient)
