"""NumPy's interface for traced values, written in primitives.

``array`` has the object that a traced function receives, and ``views`` and ``memory`` let it be written to.
NumPy hands it every call of a function, and ``calls`` looks that up in ``registry``. The other modules hold
the stand-ins, which register themselves as they are imported here.
"""

from gnopt.autodiff.interface import (
    algebra,
    array,
    complex_numbers,
    einsum,
    fourier,
    images,
    matrix_functions,
    numerics,
    queries,
    rearranging,
    reductions,
    sparse,
    special,
)

__all__ = [
    "algebra",
    "array",
    "complex_numbers",
    "einsum",
    "fourier",
    "images",
    "matrix_functions",
    "numerics",
    "queries",
    "rearranging",
    "reductions",
    "sparse",
    "special",
]
