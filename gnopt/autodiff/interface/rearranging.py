"""NumPy's functions that only copy or collect entries, or fill in constants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gnopt.autodiff.incidents import refusal
from gnopt.autodiff.interface.registry import FUNCTIONS, implements, implements_each
from gnopt.autodiff.interface.shapes import concatenate, on_host, operand, ravel, reshape
from gnopt.autodiff.primitives.structure import assemble, positions, scatter, take
from gnopt.autodiff.tracer import Tracer, concrete
from gnopt.backend import Array

_FEW_PLACES = 16
"""An ``add.at`` with this many times fewer values than its target has entries writes to those entries alone.
A loop over the elements of a mesh then does not keep a copy of the whole target for each element."""


@implements_each(np.roll, np.tile, np.repeat, np.take, np.take_along_axis, np.delete)
@implements_each(np.diag, np.diagonal, np.tril, np.triu, np.fft.fftshift, np.fft.ifftshift)
def _rearranged(function: Callable[..., Array], a: Array, *args: Any, **kwargs: Any) -> Array:
    """Run ``function`` on the positions of the entries, and gather the entries from where it put those.

    Positions count from 1, and a zero is put before the entries, so a zero that it fills in gathers a zero.
    """
    a = operand(a)
    settings = {name: on_host(value) for name, value in kwargs.items()}
    sources = function(positions(a.shape) + 1, *map(on_host, args), **settings)
    if sources.all():  # Then a loop that takes a few entries does not copy all of them in each step.
        return reshape(take(ravel(a), sources.ravel() - 1), sources.shape)
    after_the_zero = ((1, a.size + 1, 1),)
    entries = assemble(ravel(a), ranges=(after_the_zero,), shape=(a.size + 1,))
    return reshape(take(entries, sources.ravel()), sources.shape)


def _combined(function: Callable[[list[Any]], Any], arrays: Sequence[Any]) -> Any:
    """Do the same for a function of several arrays, which may be in nested lists."""
    pieces: list[Array] = []

    def numbered(item: Any) -> Any:
        if isinstance(item, list):
            return [numbered(part) for part in item]
        piece = operand(item)
        earlier = sum(other.size for other in pieces)
        pieces.append(ravel(piece))
        return earlier + positions(np.shape(piece))

    sources = function(numbered(list(arrays)))
    return reshape(take(concatenate(pieces), sources.ravel()), sources.shape)


@implements(np.block)
def _block(arrays: Any) -> Array:
    return _combined(lambda numbered: np.block(numbered[0]), [arrays])


@implements(np.dstack)
def _dstack(tup: Sequence[Array]) -> Array:
    return _combined(np.dstack, [operand(piece) for piece in tup])


@implements(np.insert)
def _insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    arr = operand(arr)
    if arr.dtype.kind not in "fc":
        raise refusal("numpy.insert would round traced values to the integers of its array")
    inserted = _combined(lambda pair: np.insert(pair[0], on_host(obj), pair[1], axis), [arr, operand(values)])
    return inserted.astype(arr.dtype, copy=False)


@implements(np.meshgrid)
def _meshgrid(*xi: Array, indexing: Any = "xy", sparse: bool = False) -> tuple[Array, ...]:
    axes = [operand(x) for x in xi]
    grids = np.meshgrid(*[positions(np.shape(x)) for x in axes], indexing=indexing, sparse=sparse)
    return tuple(
        reshape(take(ravel(x), grid.ravel()), grid.shape) for x, grid in zip(axes, grids, strict=True)
    )


@implements(np.bincount)
def _bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    bins = np.asarray(on_host(x))
    counts = np.bincount(bins, minlength=minlength)
    if weights is None:
        return counts
    if np.shape(weights) != bins.shape:
        raise ValueError(f"the weights have shape {np.shape(weights)}, but the bins {bins.shape}")
    return scatter(operand(weights).astype(np.float64), bins.astype(np.intp), length=len(counts))


def add_at(target: Array, index: Any, values: Array) -> None:
    """``np.add.at``, where values at the same index add up."""
    if not isinstance(target, Tracer):
        raise refusal("numpy.add.at cannot add traced values to a plain array; start from zeros_like")
    plain_index = tuple(map(on_host, index)) if isinstance(index, tuple) else on_host(index)
    places = np.asarray(positions(target.shape)[plain_index])
    terms = ravel(np.broadcast_to(operand(values), places.shape))
    if places.size * _FEW_PLACES >= target.size or not places.size:
        target += reshape(scatter(terms, places.ravel(), length=target.size), target.shape)
        return
    distinct, place_of_term = np.unique(places.ravel(), return_inverse=True)
    target[np.unravel_index(distinct, target.shape)] += scatter(terms, place_of_term, length=len(distinct))


@implements(np.sort)
def _sort(a: Array, axis: int = -1) -> Array:
    return np.take_along_axis(a, np.argsort(a, axis), axis)


@implements(np.pad)
def _pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Array:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _rearranged(np.pad, array, pad_width, mode)
    if mode != "constant":
        raise refusal(f"numpy.pad has no derivative rule for mode={mode!r}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    border = np.pad(np.zeros(array.shape, array.dtype), pad_width, constant_values=constant_values)
    inside = []
    for (before, _), length in zip(widths, array.shape, strict=True):
        inside.append((before, before + length, 1))
    padded = assemble(array, ranges=(tuple(inside),), shape=border.shape)
    if np.any(constant_values):
        return padded + border
    return padded


@implements_each(np.zeros_like, np.ones_like)
def _filled_like(function: Callable[..., Array], a: Tracer, *args: Any, **kwargs: Any) -> Array:
    """Return a traced constant, so that traced values can be assigned into it."""
    constant = function(concrete(a), *args, **kwargs)
    recording, _ = a.place()
    if constant.dtype.kind not in "fc":
        return constant
    return Tracer.array_type(recording, recording.slot_of(constant))


FUNCTIONS[np.empty_like] = FUNCTIONS[np.zeros_like]


@implements(np.full_like)
def _full_like(a: Array, fill_value: Any, dtype: Any = None) -> Array:
    filled = np.zeros_like(a, dtype)
    filled[...] = fill_value
    return filled
