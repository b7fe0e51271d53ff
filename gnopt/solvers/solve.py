"""Solve (K + λI)x = b, and check the answer on the exact K."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.checks import positive_number, whole_number
from gnopt.device import limited_by
from gnopt.errors import ConvergenceError, InputError
from gnopt.matrices.base import Matrix, as_columns
from gnopt.progress import progress_bar
from gnopt.solvers import cg
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.auto import TYPICAL_ITERATIONS, Rung, ladder
from gnopt.solvers.methods import METHODS, checked_problem

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Solution:
    """``x`` is float64 and shaped like b. ``residual`` is ‖b − (K + λI)x‖/‖b‖ on the exact K.

    With several right-hand sides, the residual is that of the worst. ``history`` has the recurrence's
    residual at the start and after each iteration, and ``reason`` says why ``method`` was used.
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
    method: str = "auto",
    preconditioner: Approximation | None = None,
    max_iterations: int = 20_000,
    tol: float | None = None,
    rank: int | None = None,
    max_bytes: float | None = None,
    seed: int = 0,
) -> Solution:
    """x with ‖b − (K + λI)x‖ ≤ rtol·‖b‖ in each column, for b of shape (p,) or (p, k) and λ = ``damping``.

    K is a gnopt matrix, or a symmetric array, sparse matrix or operator. Conjugate gradients run in float64,
    preconditioned by ``approximate(K, method=method, …)`` or by the ``preconditioner`` given, which is
    refactorised if its damping differs. A miss raises ``ConvergenceError``, with the best ``.solution``.
    """
    matrix, damping, settings = checked_problem(
        K, damping, method, tol=tol, rank=rank, max_bytes=max_bytes, seed=seed
    )
    with matrix.comm.together():
        columns = as_columns(b, matrix.shape[0], "b", matrix.xp).astype(np.float64)
        limits = (positive_number(rtol, "rtol"), whole_number(max_iterations, "max_iterations", 0))
    matrix.comm.require_same_arrays("right-hand sides", columns)
    matrix.comm.require_same(tolerances=limits)
    rungs = _rungs(matrix, damping, method, settings, preconditioner, columns.shape[1])
    solution = _Run(matrix, columns, *limits).climb(rungs, np.shape(b))
    log.info(
        "%s reached residual %.2g in %d iterations (%s)",
        solution.method,
        solution.residual,
        solution.iterations,
        solution.reason,
    )
    if not solution.residual <= rtol:
        stalled = solution.iterations < max_iterations
        remedy = (
            "rounding allows no more; raise the damping or rtol"
            if stalled
            else "raise max_iterations or the damping, or try another method"
        )
        raise ConvergenceError(
            f"the residual is {solution.residual:.3g} after {solution.iterations} iterations with "
            f"{solution.method}, which misses rtol={rtol:g}: {remedy}",
            solution,
        )
    return solution


@limited_by("max_bytes")
def approximate(
    K: Any,
    *,
    damping: float,
    method: str = "hierarchical",
    tol: float | None = None,
    rank: int | None = None,
    max_bytes: float | None = None,
    seed: int = 0,
) -> Approximation:
    """A positive definite P ≈ K + λI with a product, a solve, a determinant, samples and a measured error.

    ``tol`` is the relative error at which ``"hierarchical"`` and ``"low_rank"`` stop growing, ``rank`` limits
    the size of a skeleton, a factor or a sample of rows, and ``max_bytes`` limits what P stores.
    """
    matrix, damping, settings = checked_problem(
        K, damping, method, tol=tol, rank=rank, max_bytes=max_bytes, seed=seed
    )
    P = chosen_preconditioner(matrix, damping, method, settings)
    log.info("%s has error %.2g", P.method, P.error)
    return P


def chosen_preconditioner(
    K: Matrix,
    damping: float,
    method: str,
    settings: Settings,
    given: Approximation | None = None,
    columns: int = 1,
) -> Approximation:
    """The one given or named. For ``"auto"``, the first on the ladder that is not the identity."""
    return list(itertools.islice(_rungs(K, damping, method, settings, given, columns), 2))[-1].build()


def _rungs(
    K: Matrix, damping: float, method: str, settings: Settings, given: Approximation | None, columns: int
) -> Iterator[Rung]:
    if given is not None:
        _require_fit(given, K, method)
        return iter([Rung(partial(given.with_damping, damping), 0, "it was given")])
    if method != "auto":
        return iter([Rung(partial(METHODS[method], K, damping, settings), 0, "it was asked for")])
    return ladder(K, damping, settings, columns)


class _Run:
    """The best x so far and its true residual, with each column of b scaled to norm 1."""

    def __init__(self, K: Matrix, b: Array, rtol: float, max_iterations: int) -> None:
        self.K, self.rtol, self.max_iterations = K, rtol, max_iterations
        peaks = K.xp.where(b.any(axis=0), abs(b).max(axis=0), 1)
        self.scales = K.xp.exp2(K.xp.floor(K.xp.log2(peaks)))
        self.b = b / self.scales
        self.sizes = np.maximum(cg.column_norms(self.b), 0.5)
        self.x, self.residual = K.xp.zeros_like(b), self.b.copy()
        self.norms = cg.column_norms(self.b) / self.sizes
        self.history = [float(self.norms.max(initial=0))]

    def climb(self, rungs: Iterator[Rung], shape: tuple[int, ...]) -> Solution:
        """Iterate with each preconditioner until it converges or the next would be quicker."""
        rung, story = next(rungs), ""
        while True:
            P, following, start = rung.build(), next(rungs, None), len(self.history)
            self._refine(P, following)
            if following is None or self._finished():
                x, residual = (self.x * self.scales).reshape(shape), float(self.norms.max(initial=0))
                return Solution(
                    x, residual, len(self.history) - 1, P.method, story + rung.reason, self.history, P
                )
            story += f"{P.method} was too slow in {len(self.history) - start} iterations; "
            rung = following
            del P

    def _finished(self) -> bool:
        return not (self.norms > self.rtol).any() or len(self.history) > self.max_iterations

    def _refine(self, P: Approximation, following: Rung | None) -> None:
        """The recurrence drifts from the true residual, so restart from that for as long as it helps."""
        while not self._finished():
            before = self.norms.max()
            x, gave_up = self._iterate(P, following)
            x = self.K.comm.broadcast(x)
            residual = self.b - self.K @ x - P.damping * x
            norms = self.K.comm.decide(cg.column_norms(residual) / self.sizes)
            better = np.flatnonzero(norms < self.norms)
            self.x[:, better], self.residual[:, better] = x[:, better], residual[:, better]
            self.norms[better] = norms[better]
            if gave_up or self.norms.max() > 0.9 * before:
                return

    def _iterate(self, P: Approximation, following: Rung | None) -> tuple[Array, bool]:
        """Each column's best iterate, and whether the following preconditioner promises to be quicker."""
        x, best, lowest, progress = self.x.copy(), self.x.copy(), self.norms.copy(), [self.norms.max()]
        targets = np.where(self.norms > self.rtol, 0.95 * np.maximum(self.rtol, 1e-15 * self.norms), np.inf)
        idle, patience = 0, 100 if P.method in ("direct", "rows") else 100 + 5 * P.shape[0]
        with progress_bar(f"solve ({P.method})") as bar:
            for step in cg.iterate(self.K, P, x, self.residual, targets * self.sizes):
                norms = step.norms / self.sizes[step.active]
                improved = step.active[norms < lowest[step.active]]
                best[:, improved] = x[:, improved]
                lowest[step.active] = np.minimum(lowest[step.active], norms)
                self.history.append(float(norms.max()))
                progress.append(lowest.max())
                bar.set_postfix_str(f"residual {norms.max():.1e}", refresh=False)
                bar.update()
                idle = 0 if len(improved) else idle + 1
                if len(self.history) > self.max_iterations or idle > patience:
                    break
                if following is not None and _disappoints(progress, self.rtol, following, P):
                    return best, True
        return best, False


def _disappoints(progress: list[float], rtol: float, following: Rung, P: Approximation) -> bool:
    """Whether the rate of the later half of the iterations predicts more work than a change would take.

    A preconditioner gets a trial in proportion to the cost of the next, since convergence often starts late.
    """
    count, is_probe = len(progress) - 1, P.method == "cg"
    product = P.matrix.costs.product + 1e6
    change = following.cost * product / (product + P.total_nbytes) + (
        0 if following.is_exact else TYPICAL_ITERATIONS
    )
    if count < (max(4, change / 40) if is_probe else min(change / 2, 80 + change / 10)):
        return False
    rate = math.log(progress[count // 2] / max(progress[-1], rtol)) / (count - count // 2)
    return math.log(max(progress[-1], rtol) / rtol) > rate * change * (1 if is_probe else 2)


def _require_fit(preconditioner: Any, K: Matrix, method: str) -> None:
    if not isinstance(preconditioner, Approximation):
        raise InputError(
            f"preconditioner must come from gnopt.approximate, not be a {type(preconditioner).__name__}"
        )
    if preconditioner.shape != K.shape:
        raise InputError(f"the preconditioner has shape {preconditioner.shape}, but K has shape {K.shape}")
    if method not in ("auto", preconditioner.method):
        raise InputError(
            f"give either method={method!r} or a {preconditioner.method} preconditioner, not both"
        )
