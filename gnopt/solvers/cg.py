"""Preconditioned conjugate gradients for many right-hand sides, each with its own recurrence.

For a positive definite M, a preconditioner P ≈ M and the residual r = b − Mx, one iteration is

    z = P⁻¹r,   d ← z + (rᵀz / previous rᵀz)·d,   α = rᵀz / dᵀMd,   x ← x + αd,   r ← r − αMd.

With ranks that is two MPI calls besides those of P: one for the product, and one for the inner products after
it, from which the new ‖r‖ follows too. On a GPU the scalars stay there, and the host reads a record of them
after every step, or every few. Ranks on GPUs take a third call, for rᵀz.

Hestenes and Stiefel, "Methods of conjugate gradients for solving linear systems", 1952.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, dots, is_device, to_host
from gnopt.errors import InputError
from gnopt.kernels.cuda.cg import Record, Recurrence
from gnopt.matrices.base import Matrix, without_overflow

_NEGATIVE_MARGIN = 1e4
"""A curvature below zero by more than this many roundings of ‖M‖ shows that K is indefinite."""

_NO_CURVATURE = 1e-20
"""A curvature under this share of ‖M‖ is far below rounding, so a step along it would be noise."""

_MOST_FUSED_COLUMNS = 16
"""With more columns, an iteration on a GPU takes so long that its launches and waits hardly count."""

_LONGEST_RUN = 4
"""The most steps that a GPU takes unwatched. The caller cannot stop them, nor replace their residuals."""


class DampedMatrix:
    """The operator M = K + λI, with the reductions that an iteration on it needs.

    Every rank holds whole vectors. Each reduction gives rank 0's result on all, so rounding cannot send the
    ranks down different branches, and an algorithm that uses only these need not know of ranks.
    """

    def __init__(self, K: Matrix, damping: float) -> None:
        self.K = K
        self.damping = damping
        self.product_dtype: type[np.floating] = np.float64

    def undamped(self, vectors: Array) -> Array:
        """Return K·V for vectors of ``product_dtype``. The caller must look out for an overflow."""
        return self.K.unchecked_times(vectors)

    def times(self, vectors: Array) -> Array:
        """Return M·V."""
        return self.K.times(vectors) + self.damping * vectors

    def residual(self, b: Array, x: Array) -> Array:
        """Return b − M·x."""
        return b - self.K.times(x) - self.damping * x

    def agreed(self, vectors: Array) -> Array:
        """Return rank 0's copy of the vectors. The ranks' shares of a product must be of the same vectors."""
        return self.K.comm.broadcast(vectors)

    def dots(self, *pairs: tuple[Array, Array]) -> Array:
        """Return aᵀb column by column for each pair (a, b), on the host, of shape (pairs, k)."""
        # These avoid BLAS, whose idle threads would spin against those of K's product.
        stacked = self.K.xp.stack([dots(a, b, -2) for a, b in pairs])
        return self.agreed(to_host(stacked))

    def dot(self, a: Array, b: Array) -> Array:
        """Return aᵀb column by column, on the host."""
        return self.agreed(to_host(dots(a, b, -2)))

    def dot_of_agreed(self, a: Array, b: Array) -> Array:
        """Return ``dot(a, b)`` for vectors with the same bits on every rank. On the host it makes no call."""
        if self.K.comm.size == 1 or is_device(self.K.xp):
            return self.dot(a, b)
        # NumPy adds up a contiguous column in a fixed order, whatever the processor.
        return np.multiply(a, b, order="F").sum(axis=0)

    def norms(self, vectors: Array) -> Array:
        """Return the norm of each column, on the host."""
        return np.sqrt(self.dot(vectors, vectors))


class Step(NamedTuple):
    """One iteration, for the columns that are still ``active``, on the host.

    ``lengths`` are α, ``energies`` are rᵀP⁻¹r before the step, and ``norms`` the recurrence's ‖r‖ after it.
    ``residuals`` is that r itself, and stays where it is. The caller may overwrite it and its norms.
    ``earlier`` has the iterations before it that a GPU took unwatched, which ``most_steps`` must allow.
    ``is_entrywise`` says that x was updated without BLAS, and so still has the same bits on every rank.
    """

    active: Indices
    lengths: Array
    energies: Array
    norms: Array
    residuals: Array
    earlier: tuple[Record, ...] = ()
    is_entrywise: bool = False


def iterate(
    M: DampedMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    residual: Array,
    targets: Array,
    most_steps: int = 0,
    is_agreed: bool = False,
) -> Iterator[Step]:
    """Improve x in place, given its ``residual`` b − Mx, and yield each step. Both have shape (p, k).

    A column ends when ‖r‖ is at its target, which the caller may raise between steps, or when rounding or a
    singular M leaves its direction without curvature. A caller that will take up to ``most_steps``, and
    need not see x after each, lets a GPU take several between two yields. Unless P's result
    ``is_agreed`` between the ranks, rank 0's is sent to the others.
    """
    active = np.flatnonzero(M.norms(residual) > targets)
    # Ranks must agree on every scalar, which they do through the host.
    is_fused = is_device(M.K.xp) and M.K.comm.size == 1 and x.dtype == np.float64
    if is_fused and 0 < len(active) <= _MOST_FUSED_COLUMNS:
        return _fused_steps(M, precondition, x, residual, active, targets, most_steps)
    if is_agreed:
        return _steps(M, precondition, x, residual, active, targets)
    return _steps(M, lambda r: M.agreed(precondition(r)), x, residual, active, targets)


def _steps(
    M: DampedMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    residual: Array,
    active: Indices,
    targets: Array,
) -> Iterator[Step]:
    xp = M.K.xp
    r = residual[:, active]
    direction = xp.zeros((1, len(active)))
    previous_energies = np.ones(len(active))
    norm_estimate = 0.0  # The largest ‖Md‖/‖d‖ so far, which approaches ‖M‖ from below.

    while len(active):
        z = precondition(r)
        energies = M.dot_of_agreed(r, z)
        direction = z + direction * xp.asarray(energies / previous_energies)
        del z  # For a large model, each vector that is alive during a product is most of a gigabyte.
        image = M.times(direction)
        curvatures, squares, image_squares, residual_squares, overlaps = M.dots(
            (direction, image), (direction, direction), (image, image), (r, r), (r, image)
        )

        norm_estimate = _checked_norm(M, norm_estimate, curvatures, squares, image_squares)
        with np.errstate(all="ignore"):  # A zero direction gives NaN, which fails each comparison.
            can_step = (curvatures / squares > _NO_CURVATURE * norm_estimate) & (energies > 0)
            lengths = np.where(can_step, energies / curvatures, 0)

        alpha = xp.asarray(lengths)
        if len(active) == x.shape[1]:  # Indexing would copy x.
            x += direction * alpha
        else:
            x[:, active] += direction * alpha
        r -= image * alpha
        del image
        step_squares = (lengths * np.sqrt(image_squares)) ** 2  # α² alone could overflow.
        norms = _norms_after_step(M, r, residual_squares + step_squares, lengths * overlaps)
        yield Step(active, lengths, energies, norms, r, is_entrywise=True)

        unfinished = np.flatnonzero(can_step & (norms > targets[active]))
        previous_energies = energies[unfinished]
        if len(unfinished) < len(active):
            active = active[unfinished]
            r = r[:, unfinished]
            direction = direction[:, unfinished]


def _norms_after_step(M: DampedMatrix, r: Array, squares: Array, overlaps: Array) -> Array:
    """Return ‖r‖ for r = a − b, given ‖a‖² + ‖b‖² and aᵀb. If half the digits cancel, it is measured."""
    squared_norms = squares - 2 * overlaps
    if (squared_norms > np.sqrt(np.finfo(r.dtype).eps) * squares).all():
        return np.sqrt(squared_norms)
    return M.norms(r)


def _fused_steps(
    M: DampedMatrix,
    precondition: Callable[[Array], Array],
    x: Array,
    residual: Array,
    active: Indices,
    targets: Array,
    most_steps: int,
) -> Iterator[Step]:
    """Do the same on a GPU, which gets a run of steps to take before the host waits for their records."""
    recurrence = Recurrence(
        M.undamped, precondition, M.damping, M.product_dtype, _NO_CURVATURE, x, residual, active
    )
    norm_estimate = 0.0
    worst_norms: list[float] = []
    while True:
        target = targets[active[0]]
        count = 1
        if len(active) == 1:  # With several, the caller must see each column's x when that column ends.
            count = _run_length(worst_norms, target, most_steps)

        records = []
        for record in recurrence.advance(count, target, norm_estimate):
            without_overflow(record.image_squares)
            norm_estimate = _checked_norm(
                M, norm_estimate, record.curvatures, record.squares, record.image_squares
            )
            records.append(record)
            worst_norms.append(record.norms.max())
            if record.lengths[0] == 0 or record.norms[0] <= target:  # The rest of the run has stood still.
                break
        *earlier, last = records
        yield Step(active, last.lengths, last.energies, last.norms, recurrence.residuals, tuple(earlier))

        unfinished = np.flatnonzero((last.lengths > 0) & (last.norms > targets[active]))
        if len(unfinished) == 0:
            return
        if len(unfinished) < len(active):
            active = active[unfinished]
            recurrence.keep(unfinished)


def _run_length(norms: list[float], target: float, most_steps: int) -> int:
    """Return how many steps to take unwatched, given ‖r‖ after each so far. A step past the end is wasted."""
    done = len(norms)
    # Runs start short, since a solve judges its preconditioner after the first few steps.
    length = min(_LONGEST_RUN, done // 2, most_steps - done)
    if length > 1 and 0 < target < norms[-1] < norms[0]:
        steps_left = done * math.log(norms[-1] / target) / math.log(norms[0] / norms[-1])
        length = min(length, int(steps_left / 2))  # Convergence tends to speed up.
    return max(length, 1)


def _checked_norm(
    M: DampedMatrix, estimate: float, curvatures: Array, squares: Array, image_squares: Array
) -> float:
    """Return the estimate of ‖M‖ after a step with these dᵀMd, dᵀd and ‖Md‖², unless K proves indefinite."""
    with np.errstate(all="ignore"):
        estimate = max(estimate, np.nanmax(np.sqrt(image_squares / squares), initial=0))
        if (curvatures / squares < -_NEGATIVE_MARGIN * M.K.rounding * estimate).any():
            raise InputError("K is not positive semidefinite: vᵀ(K + λI)v is negative for some v")
    return estimate
