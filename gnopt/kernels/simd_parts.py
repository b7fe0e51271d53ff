"""What the intrinsics of ``simd`` are made of: the register's width, its type, and pieces of LLVM code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import models, register_model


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

WIDEST_STRIDE = 4
"""Beyond this, shuffling whole vectors is little faster than taking entries one by one."""


class Vector(types.Type):  # type: ignore[misc]
    """Numba's type for one register of numbers."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells Numba that a ``Vector`` is one of LLVM's own vectors."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        scalar = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(scalar, vector.lanes))


def definition(item_type: Any, count: int, argument_types: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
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


def length_of(count: Any) -> int:
    if isinstance(count, types.BaseTuple):
        return len(count)
    return count.literal_value


def address_of(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), b, a)


def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), b, a)


def in_every_lane(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(None)
    in_first_lane = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    all_from_first_lane = ir.VectorType(cgutils.int32_t, lanes)(None)
    return builder.shuffle_vector(in_first_lane, blank, all_from_first_lane)


def first_lanes_mask(builder: Any, count: Any, lanes: int) -> Any:
    lane_numbers = ir.VectorType(count.type, lanes)([count.type(k) for k in range(lanes)])
    return builder.icmp_signed("<", lane_numbers, in_every_lane(builder, count, lanes))


def shuffled(builder: Any, values: Any, lanes: Sequence[int]) -> Any:
    """Return a vector of these lanes. A lane past the last stands for zero."""
    order = ir.VectorType(cgutils.int32_t, len(lanes))([cgutils.int32_t(lane) for lane in lanes])
    return builder.shuffle_vector(values, values.type(None), order)


def for_each_stride(builder: Any, stride: Any) -> Iterator[int]:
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


def call_builtin(builder: Any, name: str, result_type: Any, arguments: list[Any], **options: Any) -> Any:
    """Call one of LLVM's built-in functions."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)
