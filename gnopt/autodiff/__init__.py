"""Exact derivatives of plain NumPy functions, to any order.

A derivative is made in three steps, which is also the order in which to read the code:

1. ``tracer`` runs the function on real values, and records its primitives in a ``graph``. The primitives
   and their rules are in ``primitives``, and ``interface`` writes NumPy's functions in them.
2. ``linear`` turns that graph into one that is linear in the tangents. Running it is forward mode.
3. Running it backwards, each operation as its transpose, is reverse mode.

``plans`` keeps the last two steps for a function that is differentiated again and again. For a whole
Jacobian at many points there are ``replay``, on arrays, and ``scalars``, for long loops.
``transforms`` puts all this together as ``jvp``, ``vjp``, ``grad`` and so on. Where a function may behave
otherwise on plain arrays than on traced ones, ``incidents`` notes it and ``verification`` checks it.
"""

from gnopt.autodiff import lineage
from gnopt.autodiff.checker import check_derivatives
from gnopt.autodiff.custom import linear_primitive, primitive
from gnopt.autodiff.functions import cube, relu, round_straight_through, sigmoid, sigmoid_derivative, uniform
from gnopt.autodiff.interface.matrix_functions import expm, solve, solve_triangular
from gnopt.autodiff.interface.reductions import logsumexp
from gnopt.autodiff.interface.sparse_twins import (
    coo_array,
    coo_matrix,
    csc_array,
    csc_matrix,
    csr_array,
    csr_matrix,
    diags,
    diags_array,
    factorized,
    splu,
    spsolve,
)
from gnopt.autodiff.interface.special import spherical_in, spherical_jn, spherical_kn, spherical_yn
from gnopt.autodiff.transforms import grad, hvp, jacobian, jvp, value_and_grad, vjp

__all__ = [
    "check_derivatives",
    "coo_array",
    "coo_matrix",
    "csc_array",
    "csc_matrix",
    "csr_array",
    "csr_matrix",
    "cube",
    "diags",
    "diags_array",
    "expm",
    "factorized",
    "grad",
    "hvp",
    "jacobian",
    "jvp",
    "lineage",
    "linear_primitive",
    "logsumexp",
    "primitive",
    "relu",
    "round_straight_through",
    "sigmoid",
    "sigmoid_derivative",
    "solve",
    "solve_triangular",
    "spherical_in",
    "spherical_jn",
    "spherical_kn",
    "spherical_yn",
    "splu",
    "spsolve",
    "uniform",
    "value_and_grad",
    "vjp",
]
