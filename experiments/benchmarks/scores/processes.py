"""Rows run in a child process, since libraries choose their instructions once, and a row may crash."""

import multiprocessing
import os
import platform
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import llvmlite.binding
import threadpoolctl
import torch

from gnopt.kernels.simd_parts import VECTOR_BYTES
from gnopt.threads import thread_count
from scores import contest
from scores.contest import Contest, Score
from scores.rows import all_rows

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def has_avx512():
    return llvmlite.binding.get_host_cpu_features().get("avx512f", False)


def without_avx512():
    """The environment that limits Numba, NumPy, OpenBLAS and PyTorch's three back ends to AVX2."""
    return {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+f16c",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Haswell",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
    }


class Worker:
    """A child process with these environment variables. It is started again whenever that is needed."""

    def __init__(self, environment, uses_cpu_time):
        self._environment = environment | (ONE_THREAD if uses_cpu_time else {})
        self._uses_cpu_time = uses_cpu_time
        self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop()

    def describe(self):
        return self._call(_description)

    def score(self, case):
        try:
            return self._call(_score, case, self._uses_cpu_time)
        except BrokenProcessPool:
            self._stop()
            return Score(failure="the process died")
        finally:
            if all_rows()[case.row].is_measure:  # The next one's peak memory must be its own.
                self._stop()

    def _call(self, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, self._environment):  # The first call starts the process.
            future = self._pool.submit(function, *arguments)
        return future.result()

    def _stop(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _description():
    """What each library says that it uses, which shows whether a limit on the instructions took hold."""
    blas = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    return (
        f"{platform.machine()}, {thread_count()} threads; Numba with {8 * VECTOR_BYTES}-bit vectors, "
        f"OpenBLAS for {' and '.join(sorted(blas))}, PyTorch with {torch.backends.cpu.get_cpu_capability()}"
    )


def _score(case, uses_cpu_time):
    if uses_cpu_time:
        contest.clock = time.process_time
    warnings.filterwarnings("ignore", "Full backward hook|Sparse CSR")  # Both are about the peers.
    torch.manual_seed(case.seed)
    try:
        result = all_rows()[case.row].function(case)
        return result.score() if isinstance(result, Contest) else result
    except Exception as error:
        return Score(failure=f"{type(error).__name__}: {' '.join(str(error).split())}")
