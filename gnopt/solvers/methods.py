"""The built-in methods by name, and the checks on what every solver is given."""

from typing import Any

from gnopt.checks import one_of, positive_number
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.explicit import as_matrix
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.auto import AUTOMATIC, Automatic
from gnopt.solvers.base import Method
from gnopt.solvers.direct import DIRECT, PLAIN
from gnopt.solvers.hierarchical.method import HIERARCHICAL
from gnopt.solvers.kronecker import DIAGONAL, KRONECKER, UNITS
from gnopt.solvers.low_rank import LOW_RANK
from gnopt.solvers.rows import ALL_ROWS, SAMPLED
from gnopt.solvers.sparse.method import SPARSE

METHODS: dict[str, Method] = {
    method.name: method
    for method in (HIERARCHICAL, LOW_RANK, SAMPLED, KRONECKER, UNITS, ALL_ROWS, DIRECT, DIAGONAL, PLAIN)
}
"""Those that apply to a model's K."""

ALL_METHODS = METHODS | {SPARSE.name: SPARSE}


def as_method(method: str | Method) -> Method:
    """Return the method that a string names, or the ``Method`` itself."""
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        raise InputError(f"the method must be an object, such as {method.__name__}(), not its class")
    named = {AUTOMATIC.name: AUTOMATIC, **ALL_METHODS}
    return named[one_of(method, named, "method")]


def checked_problem(
    K: Any, damping: float, method: str | Method, **options: Any
) -> tuple[Matrix, float, Method, Settings]:
    """Return K in float64, λ, the method and its settings, if they are valid and the same on every rank."""
    matrix = as_matrix(K).in_float64()
    with matrix.comm.validating() as same:
        damping = positive_number(damping, "damping", or_zero=True)
        method = as_method(method)
        settings = Settings(**options)
        same.update(dampings=damping, methods=method.name, settings=settings)
    return matrix, damping, method, settings


def checked_preconditioner(given: Any, K: Matrix, damping: float, method: Method) -> Approximation:
    """Return the user's preconditioner at this damping, if it suits K and does not contradict ``method``."""
    if not isinstance(given, Approximation):
        raise InputError(f"preconditioner must come from gnopt.approximate, not be a {type(given).__name__}")
    if given.shape != K.shape:
        raise InputError(f"the preconditioner has shape {given.shape}, but K has shape {K.shape}")
    if given.matrix.xp is not K.xp:
        raise InputError("one of K and the preconditioner is on the GPU, but the other is not")
    if not isinstance(method, Automatic) and method.name != given.method:
        raise InputError(f"give either method={method.name!r} or a {given.method} preconditioner, not both")
    return given.with_damping(damping)
