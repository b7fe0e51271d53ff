"""A stand-in for CuPy on a machine without a GPU.

Its arrays refuse to become NumPy's or to mix with them, it has only functions that CuPy has, and it runs the
real CUDA sources on the CPU. It notes every copy to the host, and counts launches and waits.
"""

from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.special

from tests.standin import arrays, sparse
from tests.standin.arrays import Ufunc, dressed, lifted, ndarray, uploading
from tests.standin.kernels import RawKernel

FUNCTIONS = """
    all allclose angle any argmax argmin argsort array_equal ascontiguousarray atleast_1d average bincount
    broadcast_to clip concatenate copy copyto count_nonzero cumsum diag diagonal diff dot einsum empty
    empty_like expand_dims eye flatnonzero flip full full_like hstack imag isclose max may_share_memory mean
    min moveaxis nonzero ones ones_like outer pad ravel real reshape searchsorted sort split squeeze stack sum
    swapaxes take tensordot transpose tri tril triu zeros zeros_like arange
""".split()
LINALG = "det eigh inv norm qr svd".split()
FFT = "fft fftshift ifft irfft rfft".split()
SPECIAL = "digamma erf erfc expit gamma gammaln log_expit ndtr psi wofz xlogy".split()
UFUNCS = [
    name
    for name, value in vars(np).items()
    if isinstance(value, np.ufunc) and name not in ("isnat", "matvec", "spacing", "vecdot", "vecmat")
]


class Device:
    id, pci_bus_id, mem_info = 0, "0000:00:00.0", (1 << 31, 1 << 31)
    cublas_handle = 0

    def __init__(self, number=None):
        self.attributes = {"MultiProcessorCount": 2, "MaxSharedMemoryPerBlockOptin": 227 * 1024}
        self.id = Device.id if number is None else number

    def use(self):
        Device.id = self.id


def _module(name, **content):
    vars(module := ModuleType(name)).update(content)
    return module


def _solve_triangular(a, b, *settings, **options):
    if a.ndim == 2:
        return scipy.linalg.solve_triangular(a, b, *settings, **options)
    return np.stack([_solve_triangular(*pair, *settings, **options) for pair in zip(a, b, strict=True)])


def _solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("CuPy's solve does not broadcast")
    return np.linalg.solve(a, b)


def _first_on_the_device(function):
    return lambda first, *others: lifted(function)(dressed(first.values), *others)


def _cholesky(a):
    """Like CuPy's, it says nothing of a failure unless ``cupyx.errstate`` asks, which takes a wait."""
    if arrays.STATE.linalg == "raise":
        arrays.count(1, waits=1)
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        if arrays.STATE.linalg == "raise":
            raise
        return np.tril(a)


cupy = _module(
    "cupy",
    **{name: lifted(getattr(np, name)) for name in FUNCTIONS},
    **{name: Ufunc(getattr(np, name)) for name in UFUNCS},
    **{
        name: lambda *values, name=name: getattr(np, name)(*arrays.bare(values, True))
        for name in ("ndim", "result_type", "shape", "size")
    },
    where=_first_on_the_device(np.where),
    ndarray=ndarray,
    array=uploading(np.array),
    asarray=uploading(np.asarray),
    linalg=SimpleNamespace(
        **{name: lifted(getattr(np.linalg, name)) for name in LINALG}
        | {"cholesky": lifted(_cholesky), "solve": lifted(_solve)}
    ),
    fft=SimpleNamespace(**{name: lifted(getattr(np.fft, name)) for name in FFT}),
    lib=SimpleNamespace(
        stride_tricks=SimpleNamespace(sliding_window_view=lifted(np.lib.stride_tricks.sliding_window_view))
    ),
    cuda=SimpleNamespace(
        Device=Device,
        cublas=SimpleNamespace(
            getMathMode=lambda handle: arrays.STATE.math_mode,
            setMathMode=lambda handle, mode: setattr(arrays.STATE, "math_mode", mode),
        ),
        runtime=SimpleNamespace(getDeviceCount=lambda: 2),
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: arrays.count(0, waits=1)),
    ),
    RawKernel=RawKernel,
    __version__="stand-in",
    standin=arrays.STATE,
)
special = _module(
    "cupyx.scipy.special",
    **{name: Ufunc(getattr(scipy.special, name)) for name in SPECIAL},
    polygamma=_first_on_the_device(scipy.special.polygamma),
)
MODULES = {
    module.__name__: module
    for module in (
        cupy,
        special,
        _module("cupyx", errstate=arrays.errstate),
        _module("cupyx.scipy.linalg", solve_triangular=lifted(_solve_triangular)),
        _module(
            "cupyx.scipy.sparse", issparse=lambda value: isinstance(value, sparse.Sparse), **sparse.FORMATS
        ),
        _module(
            "cupyx.scipy.sparse.linalg",
            aslinearoperator=lambda operator: operator,
            LinearOperator=sparse.LinearOperator,
        ),
    )
}
"""To be put into ``sys.modules``."""
