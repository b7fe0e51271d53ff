"""``RawKernel`` on the CPU: the CUDA source is compiled as C++, and its threads take turns."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from tests.launch import lacking
from tests.standin.arrays import count, ndarray


@functools.cache
def _library(code):
    """Compile all the kernels of a source at once, since the compiler's start takes most of the time."""
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", code)
    launchers = "".join(f"LAUNCHER({name})\n" for name in names)
    source = Path(__file__).with_name("threads.cpp").read_text() + f"{code}\n{launchers}"
    with tempfile.TemporaryDirectory() as folder:
        command = [*"g++ -xc++ -std=c++17 -shared -fPIC -U_FORTIFY_SOURCE - -o".split(), f"{folder}/k.so"]
        try:
            subprocess.run(command, input=source, text=True, check=True, timeout=120)
        except FileNotFoundError:
            lacking("g++, with which the stand-in runs CUDA sources")
        return ctypes.CDLL(f"{folder}/k.so")


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name):
        self._has_barriers = "__syncthreads" in code or "__shfl" in code
        self._launch = _library(code)[f"launch_{name}"]

    def __call__(self, blocks, threads, arguments, shared_mem=0):
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        count(1)
        values = list(map(_as_c, arguments))
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        arity = self._launch(*(*blocks, 1)[:2], *threads, self._has_barriers, len(values), addresses)
        assert arity == len(values), f"the kernel takes {arity} arguments"


def _as_c(argument):
    if argument is None or isinstance(argument, ndarray):
        return ctypes.c_void_p(None if argument is None else argument.data.ptr)
    return {int: ctypes.c_longlong, float: ctypes.c_double}[type(argument)](argument)
