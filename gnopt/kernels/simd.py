"""Operations on tiles of vector registers, for Numba kernels.

A *vector* is one SIMD register, whose *lanes* hold adjacent entries of an array. A *tile* is a tuple of
vectors. A fast matrix product keeps a tile of sums in registers while its operands stream past, as in Goto
and van de Geijn, "Anatomy of high-performance matrix multiplication" (2008). LLVM's vectoriser cannot keep
such a tile across a loop, so the kernels spell it out. This adds a 4 × 2 block of A·Bᵀ to ``out``:

    a_rows = row_offsets(4, i, len(A), length)      # Where rows i to i + 3 of A start.
    b_rows = row_offsets(2, j, len(B), length)
    places = grid(row_offsets(4, i, len(A), len(B)), row_offsets(2, j, len(B), 1))
    sums = zeros(out, places)                       # Eight vectors.
    for k in range(0, length, lanes):
        sums = add(sums, outer(load(A, a_rows, k), load(B, b_rows, k)))
    add_lane_sums(out, places, sums)

Arrays are C-contiguous, and an *offset* counts entries from an array's start, whatever its shape. Nothing is
checked against the bounds. Instead, a tile that would cross an edge repeats its last row, so that edges
need no code of their own.

Each operation is a Numba intrinsic. Its body runs at compile time, on the *types* of the arguments. The
``emit`` inside it writes LLVM instructions for each vector, so no loop over a tile is left at run time.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gnopt.backend import Array
from gnopt.kernels.simd_parts import (
    VECTOR_BYTES,
    Vector,
    address_of,
    call_builtin,
    definition,
    first_lanes_mask,
    for_each_stride,
    in_every_lane,
    length_of,
    maximum,
    minimum,
    shuffled,
)

TILE_HEIGHT = 5
TILE_WIDTH = 4 if VECTOR_BYTES == 64 else 2
"""Such a tile fits in the registers with its operands: AVX-512 has 32, and AVX2 has 16."""

TileSide = tuple[int, ...]
"""A side of a tile, given as a tuple of that length. The length is part of the type, so Numba knows it."""

CACHE_LINE_BYTES = 64

_SPARE_ENTRIES = 128
"""More than a cache line and a vector together, in either precision."""

_FAST_MATH = ["contract", "reassoc"]
"""LLVM may fuse a product with a sum, and reorder sums. Infinities and NaNs keep their meaning."""


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros that start on a cache line, with room for a vector to overrun their end."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return the same without setting its entries."""
    return _aligned(np.empty, shape, dtype)


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape)
    memory = allocate(size + _SPARE_ENTRIES, dtype)
    bytes_to_next_line = -memory.ctypes.data % CACHE_LINE_BYTES
    start = bytes_to_next_line // memory.itemsize
    return memory[start : start + size].reshape(shape)


def tile_side(length: int) -> TileSide:
    """Return the argument that makes Numba compile a kernel for tiles with a side of this length."""
    return (0,) * length


@intrinsic
def lanes_of(_: Any, array: Any) -> Any:
    """Return how many of the array's entries fill a vector. Unlike ``itemsize``, this is a constant."""

    def generate(context: Any, *_: Any) -> Any:
        return context.get_constant(types.intp, Vector(array.dtype).lanes)

    return types.intp(array), generate


# Offsets. A ``count`` is a constant or a ``TileSide``.


@intrinsic(prefer_literal=True)
def multiples(_: Any, count: Any, step: Any) -> Any:
    """Return (0, step, 2·step, …)."""
    length = length_of(count)

    def emit(builder: Any, integer: Any, _: Any, step: Any) -> list[Any]:
        return [builder.mul(step, integer(k)) for k in range(length)]

    return definition(types.intp, length, (count, types.intp), emit)


@intrinsic(prefer_literal=True)
def row_offsets(_: Any, count: Any, first: Any, stop: Any, row_length: Any) -> Any:
    """Return where ``count`` rows start, from row ``first`` on. Rows from ``stop`` on repeat row stop − 1."""
    length = length_of(count)

    def emit(builder: Any, integer: Any, _: Any, first: Any, stop: Any, row_length: Any) -> list[Any]:
        last = builder.sub(stop, integer(1))
        rows = [builder.add(first, integer(k)) for k in range(length)]
        return [builder.mul(minimum(builder, row, last), row_length) for row in rows]

    return definition(types.intp, length, (count, types.intp, types.intp, types.intp), emit)


@intrinsic
def square_offsets(_: Any, array: Any, row_length: Any) -> Any:
    """Return (0, row_length, 2·row_length, …), with as many as a vector of the array's dtype has lanes."""
    length = Vector(array.dtype).lanes

    def emit(builder: Any, integer: Any, _: Any, row_length: Any) -> list[Any]:
        return [builder.mul(row_length, integer(k)) for k in range(length)]

    return definition(types.intp, length, (array, types.intp), emit)


@intrinsic
def clipped(_: Any, offsets: Any, shift: Any, highest: Any) -> Any:
    """Return each offset + shift, moved into the range from 0 to ``highest``."""

    def emit(builder: Any, integer: Any, offsets: Any, shift: Any, highest: Any) -> list[Any]:
        shifted = [builder.add(offset, shift) for offset in offsets]
        return [minimum(builder, maximum(builder, offset, integer(0)), highest) for offset in shifted]

    return definition(types.intp, len(offsets), (offsets, types.intp, types.intp), emit)


@intrinsic
def looked_up(_: Any, table: Any, positions: Any, step: Any) -> Any:
    """Return ``table[position] * step`` for each position, from a table of indices."""

    def emit(builder: Any, _: Any, table: Any, positions: Any, step: Any) -> list[Any]:
        return [builder.mul(builder.load(builder.gep(table, [position])), step) for position in positions]

    return definition(types.intp, len(positions), (table, positions, types.intp), emit)


@intrinsic
def grid(_: Any, rows: Any, cols: Any) -> Any:
    """Return each row's offset plus each column's, in the order of ``outer``."""

    def emit(builder: Any, _: Any, rows: Any, cols: Any) -> list[Any]:
        return [builder.add(row, col) for row, col in itertools.product(rows, cols)]

    return definition(types.intp, len(rows) * len(cols), (rows, cols), emit)


# Making tiles


@intrinsic
def zeros(_: Any, array: Any, offsets: Any) -> Any:
    """Return a vector of zeros, in the array's dtype, for each offset."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any) -> list[Any]:
        return [vector(None)] * len(offsets)

    return definition(Vector(array.dtype), len(offsets), (array, offsets), emit)


@intrinsic
def load(_: Any, array: Any, offsets: Any, shift: Any) -> Any:
    """Return the vector that starts at each offset + shift."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any) -> list[Any]:
        addresses = [address_of(builder, data, builder.add(offset, shift), vector) for offset in offsets]
        return [builder.load(address, align=1) for address in addresses]

    return definition(Vector(array.dtype), len(offsets), (array, offsets, types.intp), emit)


@intrinsic
def broadcast(_: Any, array: Any, offsets: Any, shift: Any) -> Any:
    """Return the entry at each offset + shift, repeated in every lane of a vector."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any) -> list[Any]:
        addresses = [builder.gep(data, [builder.add(offset, shift)]) for offset in offsets]
        return [in_every_lane(builder, builder.load(address), vector.count) for address in addresses]

    return definition(Vector(array.dtype), len(offsets), (array, offsets, types.intp), emit)


@intrinsic
def load_strided(_: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Return a tile of one vector, which holds array[offset + lane·stride].

    It reads ``stride`` whole vectors, where the stride is at most ``WIDEST_STRIDE``.
    """

    def emit(builder: Any, vector: Any, data: Any, offset: Any, stride: Any) -> list[Any]:
        result = cgutils.alloca_once(builder, vector)
        for step in for_each_stride(builder, stride):
            span = ir.VectorType(vector.element, step * vector.count)
            entries = builder.load(address_of(builder, data, offset, span), align=1)
            builder.store(shuffled(builder, entries, range(0, span.count, step)), result)
        return [builder.load(result)]

    return definition(Vector(array.dtype), 1, (array, types.intp, types.intp), emit)


# Arithmetic


@intrinsic
def outer(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-by-lane product of each vector on the left with each on the right, right fastest."""

    def emit(builder: Any, _: Any, left: Any, right: Any) -> list[Any]:
        return [builder.fmul(a, b, flags=_FAST_MATH) for a, b in itertools.product(left, right)]

    return definition(left.dtype, len(left) * len(right), (left, right), emit)


@intrinsic
def multiply(_: Any, tile: Any, other: Any) -> Any:
    """Return the lane-by-lane product of each vector with its counterpart in the other tile."""

    def emit(builder: Any, _: Any, tile: Any, other: Any) -> list[Any]:
        return [builder.fmul(a, b, flags=_FAST_MATH) for a, b in zip(tile, other, strict=True)]

    return definition(tile.dtype, len(tile), (tile, other), emit)


@intrinsic
def add(_: Any, tile: Any, other: Any) -> Any:
    """Return the sum of two tiles. A sum with a product becomes one fused multiply-add."""

    def emit(builder: Any, _: Any, tile: Any, other: Any) -> list[Any]:
        return [builder.fadd(a, b, flags=_FAST_MATH) for a, b in zip(tile, other, strict=True)]

    return definition(tile.dtype, len(tile), (tile, other), emit)


@intrinsic
def last_lanes(_: Any, tile: Any, count: Any) -> Any:
    """Return the tile with zeros in all but the last ``count`` lanes of each vector.

    A row that is not a whole number of vectors ends with a vector that overlaps the one before it. This
    clears the lanes that were already counted. Clear *both* factors of a product, since 0·∞ is NaN.
    """

    def emit(builder: Any, vector: Any, tile: Any, count: Any) -> list[Any]:
        overlap = builder.sub(count.type(vector.count), count)
        is_counted = first_lanes_mask(builder, overlap, vector.count)
        return [builder.select(is_counted, vector(None), values) for values in tile]

    return definition(tile.dtype, len(tile), (tile, types.intp), emit)


@intrinsic
def transposed(_: Any, tile: Any) -> Any:
    """Return the transpose of a square tile, which has as many vectors as a vector has lanes."""

    def emit(builder: Any, vector: Any, tile: Any) -> list[Any]:
        lanes = vector.count
        lane_numbers = ir.VectorType(cgutils.int32_t, lanes)
        rows = list(tile)
        # Exchange the two off-diagonal quarters of the tile, then those of each quarter, and so on.
        half = lanes // 2
        while half:
            left_halves = lane_numbers([lanes + k - half if k & half else k for k in range(lanes)])
            right_halves = lane_numbers([lanes + k if k & half else k + half for k in range(lanes)])
            for i in range(lanes):
                if not i & half:
                    pair = (rows[i], rows[i + half])
                    rows[i] = builder.shuffle_vector(*pair, left_halves)
                    rows[i + half] = builder.shuffle_vector(*pair, right_halves)
            half //= 2
        return rows

    return definition(tile.dtype, len(tile), (tile,), emit)


@intrinsic(prefer_literal=True)
def nonzero_bits(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Return an integer whose bit k is set unless entry start + k is zero, for a constant count up to 64."""
    length = length_of(count)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        run = ir.VectorType(context.get_value_type(array.dtype), length)
        entries = builder.load(address_of(builder, data, values[1], run), align=1)
        is_nonzero = builder.fcmp_unordered("!=", entries, run(None))
        return builder.zext(builder.bitcast(is_nonzero, ir.IntType(length)), ir.IntType(64))

    return types.int64(array, types.intp, count), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the position of the lowest bit that is set. There must be one."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def masked(_: Any, tile: Any, flags: Any) -> Any:
    """Return the tile with zeros in the lanes where the tile ``flags`` has them, even in place of a NaN."""

    def emit(builder: Any, vector: Any, tile: Any, flags: Any) -> list[Any]:
        kept = [builder.fcmp_ordered(">", lanes, vector(None)) for lanes in flags]
        return [builder.select(*pair, vector(None)) for pair in zip(kept, tile, strict=True)]

    return definition(tile.dtype, len(tile), (tile, flags), emit)


@intrinsic
def where_greater(_: Any, left: Any, right: Any, tile: Any, other: Any) -> Any:
    """Return ``tile`` in the lanes where left > right, and ``other`` in the rest."""

    def emit(builder: Any, _: Any, *tiles: Any) -> list[Any]:
        chosen = []
        for a, b, if_greater, otherwise in zip(*tiles, strict=True):
            chosen.append(builder.select(builder.fcmp_ordered(">", a, b), if_greater, otherwise))
        return chosen

    return definition(tile.dtype, len(tile), (left, right, tile, other), emit)


# Writing to memory


@intrinsic
def store(_: Any, array: Any, offsets: Any, shift: Any, tile: Any) -> Any:
    """Write each vector at its offset + shift."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any, tile: Any) -> None:
        for offset, values in zip(offsets, tile, strict=True):
            builder.store(values, address_of(builder, data, builder.add(offset, shift), vector), align=1)

    return definition(tile.dtype, 0, (array, offsets, types.intp, tile), emit)


@intrinsic
def add_strided(_: Any, array: Any, offset: Any, stride: Any, tile: Any) -> Any:
    """The transpose of ``load_strided``. It rewrites ``stride`` whole vectors, adding zeros in between."""

    def emit(builder: Any, vector: Any, data: Any, offset: Any, stride: Any, tile: Any) -> None:
        for step in for_each_stride(builder, stride):
            span = ir.VectorType(vector.element, step * vector.count)
            lanes = [vector.count if k % step else k // step for k in range(span.count)]
            address = address_of(builder, data, offset, span)
            total = builder.fadd(builder.load(address, align=1), shuffled(builder, tile[0], lanes))
            builder.store(total, address, align=1)

    return definition(tile.dtype, 0, (array, types.intp, types.intp, tile), emit)


@intrinsic
def accumulate(_: Any, array: Any, offsets: Any, shift: Any, tile: Any) -> Any:
    """Add each vector to the one at its offset + shift. They are taken in turn, so they may overlap."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any, tile: Any) -> None:
        for offset, values in zip(offsets, tile, strict=True):
            address = address_of(builder, data, builder.add(offset, shift), vector)
            builder.store(builder.fadd(builder.load(address, align=1), values), address, align=1)

    return definition(tile.dtype, 0, (array, offsets, types.intp, tile), emit)


@intrinsic
def add_lane_sums(_: Any, array: Any, offsets: Any, tile: Any) -> Any:
    """Add the sum of each vector's lanes to the entry at its offset. A repeated offset counts once."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, tile: Any) -> None:
        reduction = f"llvm.vector.reduce.fadd.v{vector.count}f{array.dtype.bitwidth}"
        addresses = [builder.gep(data, [offset]) for offset in offsets]
        # Every entry is read before any is written, so a repeated offset only gets the same total again.
        totals = []
        for address, values in zip(addresses, tile, strict=True):
            arguments = [builder.load(address), values]
            totals.append(call_builtin(builder, reduction, vector.element, arguments, fastmath=_FAST_MATH))
        for address, total in zip(addresses, totals, strict=True):
            builder.store(total, address)

    return definition(tile.dtype, 0, (array, offsets, tile), emit)


@intrinsic
def copy_lanes(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy ``count`` entries, or one vector if that is fewer, touching nothing past them."""
    bits = source.dtype.bitwidth

    def emit(builder: Any, vector: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> None:
        suffix = f"v{vector.count}f{bits}.p0"
        alignment = cgutils.int32_t(1)
        mask = first_lanes_mask(builder, count, vector.count)
        origin = address_of(builder, source, start, vector)
        destination = address_of(builder, target, to, vector)
        values = call_builtin(
            builder, f"llvm.masked.load.{suffix}", vector, [origin, alignment, mask, vector(None)]
        )
        call_builtin(
            builder, f"llvm.masked.store.{suffix}", ir.VoidType(), [values, destination, alignment, mask]
        )

    return definition(Vector(source.dtype), 0, (target, types.intp, source, types.intp, types.intp), emit)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring this entry into the cache. An offset outside the array does no harm."""

    def emit(builder: Any, _: Any, data: Any, offset: Any) -> None:
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        for_reading = cgutils.int32_t(0)
        nearest_level = cgutils.int32_t(3)
        data_cache = cgutils.int32_t(1)
        call_builtin(
            builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, nearest_level, data_cache]
        )

    return definition(types.intp, 0, (array, types.intp), emit)


@intrinsic
def ticks(_: Any) -> Any:
    """Return the processor's count of time, in a unit of its own."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return call_builtin(builder, "llvm.readcyclecounter", ir.IntType(64), [])

    return types.int64(), generate
