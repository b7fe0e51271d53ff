"""Compile and start a kernel from one of the .cu files in this folder."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from gnopt.backend import Array, namespace

THREADS = 256
"""The threads in a block. gram.cu and block_sum.cuh arrange exactly this many as 16 × 16."""

WARP = 32
"""The threads that run in step, and can pass values to one another without shared memory."""

_HEADER = "block_sum.cuh"

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


Kernel: TypeAlias = Callable[..., None]
"""``kernel(blocks, *arguments)``. An array arrives as a pointer, None as a null pointer, an int as a
``long long`` and a float as a ``double``."""


def launch(kernel: str, blocks: tuple[int, ...], *arguments: Any, shared: int = 0, **constants: Any) -> None:
    """Run the kernel that ``compiled`` gives."""
    if 0 not in blocks:  # CUDA refuses an empty grid.
        compiled(namespace(*arguments), kernel, shared, **constants)(blocks, *arguments)


def blocks_for(threads: int) -> tuple[int]:
    """Return the smallest grid that has this many threads."""
    return (-(-threads // THREADS),)


def steps(matrix: Array | None) -> tuple[int, ...]:
    """Return the entries from one row to the next and from one column to the next: 0 where it broadcasts."""
    if matrix is None:
        return (0, 0)
    sides = zip(matrix.shape, matrix.strides, strict=True)
    return tuple(stride // matrix.itemsize * (length > 1) for length, stride in sides)


@cache
def device_attribute(xp: Any, name: str) -> int:
    return xp.cuda.Device().attributes[name]


@cache
def compiled(cupy: Any, kernel: str, shared: int = 0, **constants: Any) -> Kernel:
    """Return ``"file.function"`` with ``shared`` bytes a block. Constants, dtypes too, become macros."""
    file, function = kernel.split(".")
    macros = "".join(
        f"#define {name} {_C_TYPES.get(str(value), value)}\n" for name, value in constants.items()
    )
    source = Path(__file__).with_name(f"{file}.cu").read_text()
    # CuPy caches a kernel by its text, and would miss a change in a file that the text only names.
    source = source.replace(f'#include "{_HEADER}"', Path(__file__).with_name(_HEADER).read_text())
    raw = cupy.RawKernel(macros + source, function)
    if shared:
        raw.max_dynamic_shared_size_bytes = shared
    return lambda blocks, *arguments: raw(blocks, (THREADS,), arguments, shared_mem=shared)
