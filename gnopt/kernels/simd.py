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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, register_model

from gnopt.backend import Array


def _vector_bytes() -> int:
    """Return the register width of the processor for which Numba compiles, which need not be this one.

    The width is compiled into the kernels, so it must follow from the features by which they are cached.
    NUMBA_CPU_NAME=generic, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX all change those.
    """
    features = config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    if "+avx512f" in features.split(","):
        return 64
    if {"+avx", "+avx2"} & set(features.split(",")):
        return 32
    return 16


VECTOR_BYTES = _vector_bytes()

TILE_HEIGHT = 5
TILE_WIDTH = 4 if VECTOR_BYTES == 64 else 2
"""Such a tile fits in the registers with its operands: AVX-512 has 32, and AVX2 has 16."""

TileSide = tuple[int, ...]
"""A side of a tile, given as a tuple of that length. The length is part of the type, so Numba knows it."""

WIDEST_STRIDE = 4
"""Beyond this, shuffling whole vectors is little faster than taking entries one by one."""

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
        return context.get_constant(types.intp, _Vector(array.dtype).lanes)

    return types.intp(array), generate


# Offsets. A ``count`` is a constant or a ``TileSide``.


@intrinsic(prefer_literal=True)
def multiples(_: Any, count: Any, step: Any) -> Any:
    """Return (0, step, 2·step, …)."""
    length = _length(count)

    def emit(builder: Any, integer: Any, _: Any, step: Any) -> list[Any]:
        return [builder.mul(step, integer(k)) for k in range(length)]

    return _definition(types.intp, length, (count, types.intp), emit)


@intrinsic(prefer_literal=True)
def row_offsets(_: Any, count: Any, first: Any, stop: Any, row_length: Any) -> Any:
    """Return where ``count`` rows start, from row ``first`` on. Rows from ``stop`` on repeat row stop − 1."""
    length = _length(count)

    def emit(builder: Any, integer: Any, _: Any, first: Any, stop: Any, row_length: Any) -> list[Any]:
        last = builder.sub(stop, integer(1))
        rows = [builder.add(first, integer(k)) for k in range(length)]
        return [builder.mul(_minimum(builder, row, last), row_length) for row in rows]

    return _definition(types.intp, length, (count, types.intp, types.intp, types.intp), emit)


@intrinsic
def square_offsets(_: Any, array: Any, row_length: Any) -> Any:
    """Return (0, row_length, 2·row_length, …), with as many as a vector of the array's dtype has lanes."""
    length = _Vector(array.dtype).lanes

    def emit(builder: Any, integer: Any, _: Any, row_length: Any) -> list[Any]:
        return [builder.mul(row_length, integer(k)) for k in range(length)]

    return _definition(types.intp, length, (array, types.intp), emit)


@intrinsic
def clipped(_: Any, offsets: Any, shift: Any, highest: Any) -> Any:
    """Return each offset + shift, moved into the range from 0 to ``highest``."""

    def emit(builder: Any, integer: Any, offsets: Any, shift: Any, highest: Any) -> list[Any]:
        shifted = [builder.add(offset, shift) for offset in offsets]
        return [_minimum(builder, _maximum(builder, offset, integer(0)), highest) for offset in shifted]

    return _definition(types.intp, len(offsets), (offsets, types.intp, types.intp), emit)


@intrinsic
def looked_up(_: Any, table: Any, positions: Any, step: Any) -> Any:
    """Return ``table[position] * step`` for each position, from a table of indices."""

    def emit(builder: Any, _: Any, table: Any, positions: Any, step: Any) -> list[Any]:
        return [builder.mul(builder.load(builder.gep(table, [position])), step) for position in positions]

    return _definition(types.intp, len(positions), (table, positions, types.intp), emit)


@intrinsic
def grid(_: Any, rows: Any, cols: Any) -> Any:
    """Return each row's offset plus each column's, in the order of ``outer``."""

    def emit(builder: Any, _: Any, rows: Any, cols: Any) -> list[Any]:
        return [builder.add(row, col) for row, col in itertools.product(rows, cols)]

    return _definition(types.intp, len(rows) * len(cols), (rows, cols), emit)


# Making tiles


@intrinsic
def zeros(_: Any, array: Any, offsets: Any) -> Any:
    """Return a vector of zeros, in the array's dtype, for each offset."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any) -> list[Any]:
        return [vector(None)] * len(offsets)

    return _definition(_Vector(array.dtype), len(offsets), (array, offsets), emit)


@intrinsic
def load(_: Any, array: Any, offsets: Any, shift: Any) -> Any:
    """Return the vector that starts at each offset + shift."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any) -> list[Any]:
        addresses = [_address(builder, data, builder.add(offset, shift), vector) for offset in offsets]
        return [builder.load(address, align=1) for address in addresses]

    return _definition(_Vector(array.dtype), len(offsets), (array, offsets, types.intp), emit)


@intrinsic
def broadcast(_: Any, array: Any, offsets: Any, shift: Any) -> Any:
    """Return the entry at each offset + shift, repeated in every lane of a vector."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any) -> list[Any]:
        addresses = [builder.gep(data, [builder.add(offset, shift)]) for offset in offsets]
        return [_in_every_lane(builder, builder.load(address), vector.count) for address in addresses]

    return _definition(_Vector(array.dtype), len(offsets), (array, offsets, types.intp), emit)


@intrinsic
def load_strided(_: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Return a tile of one vector, which holds array[offset + lane·stride].

    It reads ``stride`` whole vectors, where the stride is at most ``WIDEST_STRIDE``.
    """

    def emit(builder: Any, vector: Any, data: Any, offset: Any, stride: Any) -> list[Any]:
        result = cgutils.alloca_once(builder, vector)
        for step in _for_each_stride(builder, stride):
            span = ir.VectorType(vector.element, step * vector.count)
            entries = builder.load(_address(builder, data, offset, span), align=1)
            builder.store(_shuffled(builder, entries, range(0, span.count, step)), result)
        return [builder.load(result)]

    return _definition(_Vector(array.dtype), 1, (array, types.intp, types.intp), emit)


# Arithmetic


@intrinsic
def outer(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-by-lane product of each vector on the left with each on the right, right fastest."""

    def emit(builder: Any, _: Any, left: Any, right: Any) -> list[Any]:
        return [builder.fmul(a, b, flags=_FAST_MATH) for a, b in itertools.product(left, right)]

    return _definition(left.dtype, len(left) * len(right), (left, right), emit)


@intrinsic
def multiply(_: Any, tile: Any, other: Any) -> Any:
    """Return the lane-by-lane product of each vector with its counterpart in the other tile."""

    def emit(builder: Any, _: Any, tile: Any, other: Any) -> list[Any]:
        return [builder.fmul(a, b, flags=_FAST_MATH) for a, b in zip(tile, other, strict=True)]

    return _definition(tile.dtype, len(tile), (tile, other), emit)


@intrinsic
def add(_: Any, tile: Any, other: Any) -> Any:
    """Return the sum of two tiles. A sum with a product becomes one fused multiply-add."""

    def emit(builder: Any, _: Any, tile: Any, other: Any) -> list[Any]:
        return [builder.fadd(a, b, flags=_FAST_MATH) for a, b in zip(tile, other, strict=True)]

    return _definition(tile.dtype, len(tile), (tile, other), emit)


@intrinsic
def last_lanes(_: Any, tile: Any, count: Any) -> Any:
    """Return the tile with zeros in all but the last ``count`` lanes of each vector.

    A row that is not a whole number of vectors ends with a vector that overlaps the one before it. This
    clears the lanes that were already counted. Clear *both* factors of a product, since 0·∞ is NaN.
    """

    def emit(builder: Any, vector: Any, tile: Any, count: Any) -> list[Any]:
        overlap = builder.sub(count.type(vector.count), count)
        is_counted = _first_lanes_mask(builder, overlap, vector.count)
        return [builder.select(is_counted, vector(None), values) for values in tile]

    return _definition(tile.dtype, len(tile), (tile, types.intp), emit)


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

    return _definition(tile.dtype, len(tile), (tile,), emit)


@intrinsic(prefer_literal=True)
def nonzero_bits(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Return an integer whose bit k is set unless entry start + k is zero, for a constant count up to 64."""
    length = _length(count)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        run = ir.VectorType(context.get_value_type(array.dtype), length)
        entries = builder.load(_address(builder, data, values[1], run), align=1)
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

    return _definition(tile.dtype, len(tile), (tile, flags), emit)


# Writing to memory


@intrinsic
def store(_: Any, array: Any, offsets: Any, shift: Any, tile: Any) -> Any:
    """Write each vector at its offset + shift."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any, tile: Any) -> None:
        for offset, values in zip(offsets, tile, strict=True):
            builder.store(values, _address(builder, data, builder.add(offset, shift), vector), align=1)

    return _definition(tile.dtype, 0, (array, offsets, types.intp, tile), emit)


@intrinsic
def add_strided(_: Any, array: Any, offset: Any, stride: Any, tile: Any) -> Any:
    """The transpose of ``load_strided``. It rewrites ``stride`` whole vectors, adding zeros in between."""

    def emit(builder: Any, vector: Any, data: Any, offset: Any, stride: Any, tile: Any) -> None:
        for step in _for_each_stride(builder, stride):
            span = ir.VectorType(vector.element, step * vector.count)
            lanes = [vector.count if k % step else k // step for k in range(span.count)]
            address = _address(builder, data, offset, span)
            total = builder.fadd(builder.load(address, align=1), _shuffled(builder, tile[0], lanes))
            builder.store(total, address, align=1)

    return _definition(tile.dtype, 0, (array, types.intp, types.intp, tile), emit)


@intrinsic
def accumulate(_: Any, array: Any, offsets: Any, shift: Any, tile: Any) -> Any:
    """Add each vector to the one at its offset + shift. They are taken in turn, so they may overlap."""

    def emit(builder: Any, vector: Any, data: Any, offsets: Any, shift: Any, tile: Any) -> None:
        for offset, values in zip(offsets, tile, strict=True):
            address = _address(builder, data, builder.add(offset, shift), vector)
            builder.store(builder.fadd(builder.load(address, align=1), values), address, align=1)

    return _definition(tile.dtype, 0, (array, offsets, types.intp, tile), emit)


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
            totals.append(_call(builder, reduction, vector.element, arguments, fastmath=_FAST_MATH))
        for address, total in zip(addresses, totals, strict=True):
            builder.store(total, address)

    return _definition(tile.dtype, 0, (array, offsets, tile), emit)


@intrinsic
def copy_lanes(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy ``count`` entries, or one vector if that is fewer, touching nothing past them."""
    bits = source.dtype.bitwidth

    def emit(builder: Any, vector: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> None:
        suffix = f"v{vector.count}f{bits}.p0"
        alignment = cgutils.int32_t(1)
        mask = _first_lanes_mask(builder, count, vector.count)
        origin = _address(builder, source, start, vector)
        destination = _address(builder, target, to, vector)
        values = _call(builder, f"llvm.masked.load.{suffix}", vector, [origin, alignment, mask, vector(None)])
        _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), [values, destination, alignment, mask])

    return _definition(_Vector(source.dtype), 0, (target, types.intp, source, types.intp, types.intp), emit)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to bring this entry into the cache. An offset outside the array does no harm."""

    def emit(builder: Any, _: Any, data: Any, offset: Any) -> None:
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        for_reading = cgutils.int32_t(0)
        nearest_level = cgutils.int32_t(3)
        data_cache = cgutils.int32_t(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, nearest_level, data_cache])

    return _definition(types.intp, 0, (array, types.intp), emit)


@intrinsic
def ticks(_: Any) -> Any:
    """Return the processor's count of time, in a unit of its own."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return _call(builder, "llvm.readcyclecounter", ir.IntType(64), [])

    return types.int64(), generate


# What the intrinsics are made of


class _Vector(types.Type):  # type: ignore[misc]
    """Numba's type for one register of numbers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells Numba that a ``_Vector`` is one of LLVM's own vectors."""

    def __init__(self, manager: Any, vector: _Vector) -> None:
        scalar = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, vector.lanes))


def _definition(item_type: Any, count: int, argument_types: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Return the signature and the code of an intrinsic that gives ``count`` items, or nothing if that is 0.

    ``emit`` gets LLVM's builder, LLVM's type for an item, and the arguments, with tuples as lists and
    arrays as pointers.
    """
    result_type = types.UniTuple(item_type, count) if count else types.void

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        arguments = []
        for argument_type, value in zip(signature.args, values, strict=True):
            if isinstance(argument_type, types.Array):
                arguments.append(context.make_array(argument_type)(context, builder, value).data)
            elif isinstance(argument_type, types.BaseTuple):
                arguments.append(cgutils.unpack_tuple(builder, value))
            else:
                arguments.append(value)
        items = emit(builder, context.get_value_type(item_type), *arguments)
        if count == 0:
            return context.get_dummy_value()
        return context.make_tuple(builder, result_type, items)

    return result_type(*argument_types), generate


def _length(count: Any) -> int:
    if isinstance(count, types.BaseTuple):
        return len(count)
    return count.literal_value


def _address(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), b, a)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), b, a)


def _in_every_lane(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(None)
    in_first_lane = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    all_from_first_lane = ir.VectorType(cgutils.int32_t, lanes)(None)
    return builder.shuffle_vector(in_first_lane, blank, all_from_first_lane)


def _first_lanes_mask(builder: Any, count: Any, lanes: int) -> Any:
    lane_numbers = ir.VectorType(count.type, lanes)([count.type(k) for k in range(lanes)])
    return builder.icmp_signed("<", lane_numbers, _in_every_lane(builder, count, lanes))


def _shuffled(builder: Any, values: Any, lanes: Sequence[int]) -> Any:
    """Return a vector of these lanes. A lane past the last stands for zero."""
    order = ir.VectorType(cgutils.int32_t, len(lanes))([cgutils.int32_t(lane) for lane in lanes])
    return builder.shuffle_vector(values, values.type(None), order)


def _for_each_stride(builder: Any, stride: Any) -> Iterator[int]:
    """Yield each stride as a constant, which a shuffle needs, with the builder in that stride's branch."""
    end = builder.append_basic_block()
    switch = builder.switch(stride, end)
    for step in range(1, WIDEST_STRIDE + 1):
        branch = builder.append_basic_block()
        switch.add_case(step, branch)
        builder.position_at_end(branch)
        yield step
        builder.branch(end)
    builder.position_at_end(end)


def _call(builder: Any, name: str, result_type: Any, arguments: list[Any], **options: Any) -> Any:
    """Call one of LLVM's built-in functions."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)
