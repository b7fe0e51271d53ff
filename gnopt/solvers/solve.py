"""``solve`` and ``approximate``: solve (K + λI)x = b to a checked residual, or only build the preconditioner.

A solve runs conjugate gradients with one preconditioner if the caller names or gives it. Otherwise it takes
the candidates of the automatic choice (``auto``) in turn, until one converges fast enough (``switching``).
``refinement`` runs the iterations, and checks their result on the exact K.
"""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import positive_number, whole_number
from gnopt.device import limited_by
from gnopt.errors import ConvergenceError
from gnopt.matrices.base import Matrix, as_columns
from gnopt.solvers import auto
from gnopt.solvers.approximation import Approximation
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.cg import DampedMatrix
from gnopt.solvers.methods import checked_preconditioner, checked_problem
from gnopt.solvers.mixed_precision import rough_matrix
from gnopt.solvers.refinement import Refinement
from gnopt.solvers.rows import SAMPLED, SampledRows
from gnopt.solvers.switching import Candidate
from gnopt.tensors import like

log = logging.getLogger(__name__)

_CALLER = 3
"""The user's line is this far up the stack from a warning, past the wrapper of ``limited_by``."""


@dataclass(frozen=True, eq=False)
class Solution:
    """``x`` is float64 and shaped like b. ``residual`` is ‖b − (K + λI)x‖/‖b‖ on the exact K.

    With several right-hand sides, the residual is that of the worst. ``history`` has the recurrence's
    residual at the start and after each iteration, and ``reason`` says why ``method`` was used.
    If b is a tensor, so is ``x``, on the same device.
    """

    x: Array = field(repr=False)
    residual: float
    iterations: int
    method: str
    reason: str
    history: list[float] = field(repr=False)
    preconditioner: Approximation = field(repr=False)


@limited_by("max_bytes")
def solve(
    K: Any,
    b: Any,
    *,
    damping: float,
    rtol: float = 1e-6,
    method: str | Method = "auto",
    preconditioner: Approximation | None = None,
    max_iterations: int = 20_000,
    tol: float | None = None,
    rank: int | None = None,
    max_bytes: float | None = None,
    seed: int = 0,
) -> Solution:
    """x with ‖b − (K + λI)x‖ ≤ rtol·‖b‖ in each column, for b of shape (p,) or (p, k) and λ = ``damping``.

    K is a gnopt matrix, or a symmetric array, sparse matrix or operator. Conjugate gradients are
    preconditioned by ``approximate(K, method=method, …)`` or by the ``preconditioner`` given, which is
    refactorised if its damping differs. A miss raises ``ConvergenceError``, with the best ``.solution``.
    A large Gauss-Newton matrix may iterate in float32, or on a GPU in TF32. The residual is that in float64.
    """
    given = K
    K, damping, method, settings = checked_problem(
        K, damping, method, tol=tol, rank=rank, max_bytes=max_bytes, seed=seed
    )
    with K.comm.validating() as same:
        columns = as_columns(b, K.shape[0], "b", K.xp).astype(np.float64)
        rtol = positive_number(rtol, "rtol")
        max_iterations = whole_number(max_iterations, "max_iterations", 0)
        same["right-hand sides"] = columns
        same["tolerances"] = (rtol, max_iterations)

    M = DampedMatrix(K, damping)
    count = columns.shape[1]
    rough = rough_matrix(given, M, count)
    refinement = Refinement(M, columns, rtol, max_iterations, rough)
    sampled = SAMPLED if rough is None else SampledRows(rough.single)
    del columns  # The refinement has a scaled copy.
    if preconditioner is not None:
        P = checked_preconditioner(preconditioner, K, damping, method)
        refinement.run(P)
        reason = "it was given"
    elif isinstance(method, auto.Automatic):
        P, reason = _try_in_turn(refinement, auto.candidates(K, damping, settings, count, sampled))
    else:
        P = checked_build(sampled if method is SAMPLED else method, K, damping, settings)
        refinement.run(P)
        reason = "it was asked for"

    x = like(refinement.solution().reshape(np.shape(b)), b)
    residual = refinement.worst_residual
    iterations = refinement.iterations
    log.info("%s reached residual %.2g in %d iterations (%s)", P.method, residual, iterations, reason)
    solution = Solution(x, residual, iterations, P.method, reason, refinement.history, P)
    _require_convergence(solution, rtol, max_iterations, K)
    return solution


@limited_by("max_bytes")
def approximate(
    K: Any,
    *,
    damping: float,
    method: str | Method = "hierarchical",
    tol: float | None = None,
    rank: int | None = None,
    max_bytes: float | None = None,
    seed: int = 0,
) -> Approximation:
    """A positive definite P ≈ K + λI with a product, a solve, a determinant, samples and a measured error.

    ``method`` is the name of a built-in method, or a ``gnopt.Method``.
    ``tol`` is the relative error at which ``"hierarchical"`` and ``"low_rank"`` stop growing, ``rank`` limits
    the size of a skeleton, a factor or a sample of rows, and ``max_bytes`` limits what P stores. If they
    keep P from meeting ``tol``, there is a warning, and ``P.met_tol`` is false.
    """
    K, damping, method, settings = checked_problem(
        K, damping, method, tol=tol, rank=rank, max_bytes=max_bytes, seed=seed
    )
    P = checked_build(method, K, damping, settings)
    log.info("%s has error %.2g", P.method, P.error)
    if not P.met_tol:
        message = (
            f"the {P.method} approximation has error {P.error:.2g}, which misses tol={tol:g}: rank, "
            "max_bytes or the rounding of K's entries allows no less"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=_CALLER)
    return P


def _try_in_turn(refinement: Refinement, candidates: Iterator[Candidate]) -> tuple[Approximation, str]:
    """Refine with each candidate until it converges or is given up. Return the last, and why it was used."""
    M = refinement.M
    failures: list[str] = []
    candidate = next(candidates)
    while True:
        P = candidate.build(M.K, M.damping)
        fallback = next(candidates, None)
        iterations = _failed_trial(refinement, P, fallback)
        if iterations is None:
            iterations_before = refinement.iterations
            refinement.run(P, fallback)
            if fallback is None or refinement.is_finished:
                return P, "; ".join([*failures, candidate.reason])
            iterations = refinement.iterations - iterations_before

        assert fallback is not None
        failures.append(f"{P.method} was too slow in {iterations} iterations")
        candidate = fallback
        del P  # Free it before the next is built.


def _failed_trial(refinement: Refinement, P: Approximation, fallback: Candidate | None) -> int | None:
    """Return after how many plain iterations one column gave up, if it stood for many and did so."""
    if fallback is None or not P.built_by.is_identity:
        return None
    scout = refinement.scout()
    if scout is None:
        return None
    scout.run(P, fallback)
    if scout.is_finished:
        return None
    return scout.iterations


def _require_convergence(solution: Solution, rtol: float, max_iterations: int, K: Matrix) -> None:
    if solution.residual <= rtol:
        return
    is_rounded = K.rounding > np.finfo(np.float64).eps
    if solution.iterations < max_iterations and is_rounded:
        remedy = (
            "K's model or entries round to float32 inside, which allows no more; raise the damping or rtol"
        )
    elif solution.iterations < max_iterations:
        remedy = "rounding allows no more; raise the damping or rtol"
    else:
        remedy = "raise max_iterations or the damping, or try another method"
    raise ConvergenceError(
        f"the residual is {solution.residual:.3g} after {solution.iterations} iterations with "
        f"{solution.method}, which misses rtol={rtol:g}: {remedy}",
        solution,
    )
