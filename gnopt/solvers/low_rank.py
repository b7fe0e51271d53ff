"""K ≈ FᵀF, grown in blocks: by randomly pivoted Cholesky, or by Nyström's method if K has only products.

Each step sketches the remainder R = K − FᵀF as Y = RΩ, for unit vectors or Gaussian columns Ω, and takes
Y(ΩᵀY)⁺Yᵀ out of it. The remainder stays semidefinite. Each rank keeps some of F's rows, its ``factor``.
"""

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.checks import require_bytes
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import Settings, checked_diagonal, gaussian
from gnopt.solvers.bands import Bands
from gnopt.solvers.cholesky import solve_lower
from gnopt.solvers.pivoting import pivoted_cholesky
from gnopt.solvers.woodbury import Factor, Woodbury, affordable_rank

DEFAULT_RANK = 512
_STEP = 128


def low_rank(K: Matrix, damping: float, settings: Settings) -> Woodbury:
    """Stop at ``rank``, at ``max_bytes``, at the error ``tol``, or without one when ‖R‖_F is below λ."""
    order, xp, rng, budget = K.shape[0], K.xp, np.random.default_rng(settings.seed), settings.budget(K)
    require_bytes(8 * (order + 3), budget, "a low-rank approximation of rank 1", "max_bytes")
    wanted = settings.rank or (order if settings.tol or settings.max_bytes else DEFAULT_RANK)
    limit = max(1, min(wanted, order, affordable_rank(budget, order)))
    sketch = _Columns(K) if K.has_entries else _Products(K)
    height = Bands(min(limit, DEFAULT_RANK), K.comm).height
    own, count, captured = xp.zeros((0, order)), 0, order * damping * damping
    with progress_bar("low rank", total=limit) as bar:
        while count < limit:
            enough = damping if settings.tol is None else settings.tol * captured**0.5
            new = sketch.next_rows(own, min(_STEP, limit - count), enough, rng)
            if not len(new) and count:
                break
            new = new if len(new) else xp.zeros((limit := 1, order))
            mine = Bands(count + len(new), K.comm, height).mine[len(own) :] - count
            own, count = xp.concatenate([own, new[mine]]), count + len(new)
            captured += K.comm.decide(float(((new @ new.T) ** 2).sum())) if settings.tol else 0
            bar.update(len(new))
    B = Factor(K, Bands(count, K.comm, height), Rows.from_dense(own) if len(own) else None)
    return Woodbury(damping, "low_rank", B, 0, B.gram())


class _Columns:
    """Propose pivots in proportion to the remaining diagonal, and read the columns of the best half."""

    def __init__(self, K: Matrix) -> None:
        self.K, self.remaining = K, checked_diagonal(K)
        self.noise = 100 * K.rounding * self.remaining

    def next_rows(self, factor: Array, count: int, enough: float, rng: np.random.Generator) -> Array:
        K, weights = self.K, np.where(self.remaining > self.noise, self.remaining, 0)
        if not weights.any():
            return factor[:0]
        proposed = np.unique(rng.choice(len(weights), 2 * _STEP, p=weights / weights.sum()))
        core = K.comm.broadcast(
            to_host(K.block(proposed, proposed) - K.comm.sum(factor[:, proposed].T @ factor[:, proposed]))
        )
        correlations = core / np.sqrt(weights[proposed]) / np.sqrt(weights[proposed])[:, None]
        mean_square = np.mean(correlations**2, where=~np.eye(len(core), dtype=bool)) if len(core) > 1 else 0
        if np.hypot(weights.sum() * mean_square**0.5, np.linalg.norm(weights)) <= enough:
            return factor[:0]
        negligible = np.maximum(self.noise[proposed], 1e-3 * core.diagonal().max())
        order, lower = K.comm.decide(pivoted_cholesky(core, negligible))
        count = min(count, lower.shape[1])
        pivots = proposed[order[:count]]
        rows = K.block(pivots, slice(None)) - K.comm.sum(factor[:, pivots].T @ factor)
        share = K.comm.share(K.shape[0])
        rows = K.comm.join(solve_lower(K.xp.asarray(lower[:count, :count]), rows[:, share]).T).T
        self.remaining = self.remaining - to_host((rows**2).sum(axis=0))
        _require_semidefinite(self.remaining.min(), self.noise.max() / (100 * K.rounding), K)
        return rows


class _Products:
    def __init__(self, K: Matrix) -> None:
        self.K, self.scale = K, 0.0

    def next_rows(self, factor: Array, count: int, enough: float, rng: np.random.Generator) -> Array:
        K, xp = self.K, self.K.xp
        probes = K.comm.broadcast(xp.linalg.qr(gaussian(K, rng, K.shape[0], count))[0])
        sketch = K.comm.broadcast(K @ probes - K.comm.sum(factor.T @ (factor @ probes)))
        values, vectors = K.comm.decide(np.linalg.eigh(to_host(probes.T @ sketch)))
        self.scale = max(self.scale, abs(values).max())
        _require_semidefinite(values.min(), self.scale, K)
        if float(xp.linalg.norm(sketch)) * (K.shape[0] / count) ** 0.5 <= enough:
            return factor[:0]
        kept = values > max(1e-13 * self.scale, -10 * values.min())
        return (sketch @ xp.asarray(vectors[:, kept] / np.sqrt(values[kept]))).T


def _require_semidefinite(smallest: float, scale: float, K: Matrix) -> None:
    if smallest < -max(1e-4, 1e5 * K.rounding) * scale:
        raise InputError("K is not positive semidefinite: a Schur complement of it has a negative direction")
