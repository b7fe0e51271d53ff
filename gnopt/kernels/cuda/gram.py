"""Many blocks of AᵀA in one launch, from the factors of A's columns where they lie in the device's memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.kernels.cuda.launch import launch

_DEEPEST = 32
_WAVES = 4
_TILINGS = {4: [(3, 3), (1, 4)], 8: [(3, 2), (1, 4)]}
"""By item size, the columns in a slot and the slots on a thread's side whose sums fit in registers."""


class Layer(NamedTuple):
    """Shaped (units, c, samples) and (inputs, samples), with adjacent samples. A further input is 1."""

    sensitivities: Array
    inputs: Array


class _Tiling(NamedTuple):
    """The macros of the same names in gram.cu."""

    WIDE: int
    EACH: int
    DEPTH: int
    RUN: int

    @property
    def side(self) -> int:
        return 16 * self.EACH

    def shared_bytes(self, itemsize: int) -> int:
        rows = self.DEPTH + self.WIDE
        return 2 * self.side * (2 * (rows * self.RUN * itemsize + 16) + 8 * rows)


def takes(xp: Any, depth: int, dtype: np.dtype[Any]) -> bool:
    """Whether so many sensitivities for each unit fit in this device's shared memory."""
    return xp is not np and depth <= _DEEPEST and bool(_tilings(xp, depth, dtype.itemsize))


def inner_products(layers: Sequence[Layer], columns: Indices, shapes: Indices, symmetric: Array) -> Array:
    """The entries of blocks of these shapes, block after block and row after row.

    ``columns`` has three rows: the layer, unit and input of each block's rows and then of its columns.
    """
    like = layers[0].sensitivities
    xp, (_, depth, samples), ones = (
        namespace(like),
        like.shape,
        namespace(like).ones(like.shape[2], like.dtype),
    )
    known = np.array([(g.data.ptr, *g.strides[:2], a.data.ptr, a.strides[0], len(a)) for g, a in layers])
    sides = np.repeat(np.arange(shapes.size), shapes.ravel())
    order = np.lexsort((columns[1], columns[0], sides))
    layer, unit, feature = columns[:, order]
    g, unit_step, stride, a, input_step, inputs = known[layer].T
    g, a = g + unit * unit_step, np.where(feature < inputs, a + feature * input_step, ones.data.ptr)

    every = np.arange(len(order))
    is_first = np.concatenate([[True], (g[1:] != g[:-1]) | (sides[1:] != sides[:-1])])
    in_unit = every - np.maximum.accumulate(every * is_first)
    tiling, spans = _cheapest(_tilings(xp, depth, like.itemsize), in_unit, sides)
    wide, starts, firsts = (
        tiling.WIDE,
        (np.cumsum(spans) - spans) * tiling.side,
        np.cumsum(shapes) - shapes.ravel(),
    )
    slot = np.cumsum(in_unit % wide == 0)
    slot += (starts - slot[firsts])[sides]
    slots = np.tile([ones.data.ptr, 0, *[ones.data.ptr] * wide, *[-1] * wide], (spans.sum() * tiling.side, 1))
    slots[slot, 0], slots[slot, 1] = g, stride // like.itemsize
    slots[slot, 2 + in_unit % wide], slots[slot, 2 + wide + in_unit % wide] = a, order - firsts[sides]

    tiles = _tiles(spans, starts, tiling.side, shapes, symmetric)
    is_aligned = not (np.concatenate([g, a, stride, [samples * like.itemsize]]) % 16).any()
    shares = max(1, min(_WAVES * _limits(xp)[0] // len(tiles), samples // (4 * tiling.RUN)))
    out = xp.empty((shares, int(shapes.prod(axis=1).sum())), like.dtype)
    tables = xp.asarray(np.concatenate([slots.ravel(), tiles.ravel()]))
    launch(
        "gram.inner_products",
        (len(tiles), shares),
        *(tables, tables[slots.size :], samples, out.shape[1], out),
        shared=tiling.shared_bytes(like.itemsize),
        REAL=like.dtype,
        COPY=16 // like.itemsize if is_aligned else 1,
        **tiling._asdict(),
    )
    return out.sum(axis=0)


def _cheapest(tilings: list[_Tiling], in_unit: Indices, sides: Indices) -> tuple[_Tiling, Indices]:
    """The tiling with the fewest operations, padding included, and its tiles along each side."""

    def operations(plan: tuple[_Tiling, Indices]) -> int:
        tiling, spans = plan
        return (
            int(spans[::2] @ spans[1::2]) * tiling.side**2 * (tiling.DEPTH + tiling.WIDE * (tiling.WIDE + 1))
        )

    return min(
        ((t, -(-np.bincount(sides[in_unit % t.WIDE == 0]) // t.side)) for t in tilings), key=operations
    )


def _tiles(spans: Indices, starts: Indices, side: int, shapes: Indices, symmetric: Array) -> Indices:
    """A row for each ``Tile``. A symmetric block has only its upper ones, on its rows' slots."""
    counts, sizes = spans[::2] * spans[1::2], shapes.prod(axis=1)
    block = np.repeat(np.arange(len(shapes)), counts)
    down, across = np.divmod(np.arange(len(block)) - (np.cumsum(counts) - counts)[block], spans[1::2][block])
    mirrored = symmetric[block]
    left, right = starts[2 * block] + side * down, starts[2 * block + 1 - mirrored] + side * across
    tiles = np.stack([left, right, (np.cumsum(sizes) - sizes)[block], shapes[block, 1], mirrored], axis=1)
    return tiles[left <= right]


@cache
def _tilings(xp: Any, depth: int, itemsize: int) -> list[_Tiling]:
    """Each with the longest run of samples that fits."""
    fitting = {
        sides: tiling
        for vectors in (2, 4)
        for sides in _TILINGS[itemsize]
        if (tiling := _Tiling(*sides, depth, 16 * vectors // itemsize)).shared_bytes(itemsize)
        <= _limits(xp)[1]
    }
    return list(fitting.values())


@cache
def _limits(xp: Any) -> tuple[int, int]:
    attributes = xp.cuda.Device().attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]
