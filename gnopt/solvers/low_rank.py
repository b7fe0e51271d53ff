"""``"low_rank"``: K ≈ FᵀF, by randomly pivoted Cholesky, or by Nyström's method if K has only products.

F grows by blocks of rows. Each step sketches the remainder R = K − FᵀF as Y = RΩ, for unit vectors or
Gaussian columns Ω, and takes Y(ΩᵀY)⁺Yᵀ out of it. The remainder is a Schur complement, so it stays
semidefinite. Each rank keeps some of F's rows.

P = FᵀF + λI takes the remainder for zero, which suits a spectrum that falls fast. On a flat one, with λ far
below it, P spreads the eigenvalues apart, and conjugate gradients take longer than with no preconditioner.

Chen, Epperly, Tropp and Webber, "Randomly pivoted Cholesky: practical approximation of a kernel matrix with
few entry evaluations", 2022.
Frangella, Tropp and Udell, "Randomized Nyström preconditioning", 2023.
"""

import numpy as np

from gnopt.backend import Array, Indices, to_host
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.rows import Rows
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import Settings, checked_diagonal, gaussian
from gnopt.solvers.bands import Bands
from gnopt.solvers.base import Method
from gnopt.solvers.factor import Factor
from gnopt.solvers.pivoting import pivoted_cholesky
from gnopt.solvers.triangular import solve_lower
from gnopt.solvers.woodbury import Woodbury, affordable_rank, woodbury_bytes

DEFAULT_RANK = 512
"""Without any option F stops here, at 4 kB for each index of K."""

_BLOCK_ROWS = 128
"""Rows are added this many at a time, since a block of K costs far less than its columns one by one."""

_NOISE_MARGIN = 100
"""A remaining variance within this many roundings of K's own diagonal entry is noise."""

_SMALLEST_PIVOT = 1e-3
"""Relative to the largest of its block. A smaller one would magnify rounding, and can be proposed again."""

_SMALLEST_EIGENVALUE = 1e-13
_NEGATIVE_MARGIN = 10
"""An eigenvalue of ΩᵀY is noise below this share of ‖K‖, or below this many times the most negative one."""

_INDEFINITE_SHARE = 1e-4
_INDEFINITE_ROUNDINGS = 1e5
"""Elimination magnifies rounding. So only a remainder that is negative by this share of ‖K‖, and by this
many roundings of it, shows that K is indefinite."""


class LowRank(Method):
    """Stops at ``rank``, at ``max_bytes``, at the error ``tol``, or without one when ‖R‖_F is below λ."""

    name = "low_rank"
    has_rank = True

    def nbytes(self, K: Matrix, settings: Settings) -> float:
        return woodbury_bytes(self._largest_rank(K, settings), K.shape[0])

    def least_bytes(self, K: Matrix, settings: Settings) -> float:
        return woodbury_bytes(1, K.shape[0])

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        order = K.shape[0]
        rank = settings.rank_or(self._largest_rank(K, settings))
        reading_a_column = order * K.costs.entry if K.has_entries else K.costs.product
        return rank * (reading_a_column + 2 * rank * order)

    def build(self, K: Matrix, damping: float, settings: Settings) -> Woodbury:
        B = _grown_factor(K, damping, settings, self._largest_rank(K, settings))
        return Woodbury.from_gram(K, B, B.gram(), damping, self)

    def _largest_rank(self, K: Matrix, settings: Settings) -> int:
        order = K.shape[0]
        limits = [order, affordable_rank(self.budget(K, settings), order)]
        if settings.rank is not None:
            limits.append(settings.rank)
        elif settings.tol is None and settings.max_bytes is None:
            limits.append(DEFAULT_RANK)
        return max(1, min(limits))


LOW_RANK = LowRank()


def _grown_factor(K: Matrix, damping: float, settings: Settings, largest_rank: int) -> Factor:
    """Return F, with rows added until the remainder is small enough or there are ``largest_rank``."""
    order = K.shape[0]
    rng = np.random.default_rng(settings.seed)
    sketch = _PivotedColumns(K) if K.has_entries else _GaussianProducts(K)
    # The bands keep one height as F grows, so that no row changes its owner.
    band_height = Bands(min(largest_rank, DEFAULT_RANK), K.comm).height

    own_rows = K.xp.zeros((0, order))
    rank = 0
    squared_norm = order * damping * damping  # A lower bound on ‖K + λI‖_F², to which ``tol`` is relative.
    with progress_bar("low rank", total=largest_rank) as bar:
        while rank < largest_rank:
            small_enough = damping
            if settings.tol is not None:
                small_enough = settings.tol * squared_norm**0.5
            new_rows = sketch.next_rows(own_rows, min(_BLOCK_ROWS, largest_rank - rank), small_enough, rng)
            if len(new_rows) == 0:
                break

            mine = Bands(rank + len(new_rows), K.comm, band_height).mine
            own_rows = K.xp.concatenate([own_rows, new_rows[mine[len(own_rows) :] - rank]])
            rank += len(new_rows)
            if settings.tol is not None:
                squared_norm += K.comm.decide(float(((new_rows @ new_rows.T) ** 2).sum()))
            bar.update(len(new_rows))

    bands = Bands(max(rank, 1), K.comm, band_height)
    if rank == 0:  # All of K is negligible, but a factor needs a row.
        own_rows = K.xp.zeros((len(bands.mine), order))
    if len(own_rows) == 0:
        return Factor.of(K, bands, None)
    return Factor.of(K, bands, Rows.from_dense(own_rows))


class _PivotedColumns:
    """Proposes pivots in proportion to the remainder's diagonal, and reads the columns of the best half."""

    def __init__(self, K: Matrix) -> None:
        self.K = K
        self.remaining_diagonal = checked_diagonal(K)
        self.scale = float(self.remaining_diagonal.max())
        self.noise = _NOISE_MARGIN * K.rounding * self.remaining_diagonal

    def next_rows(self, own_rows: Array, count: int, small_enough: float, rng: np.random.Generator) -> Array:
        """Return up to ``count`` further rows of F, or none if ‖R‖_F seems to be ``small_enough``."""
        K = self.K
        variances = np.where(self.remaining_diagonal > self.noise, self.remaining_diagonal, 0)
        if not variances.any():
            return own_rows[:0]
        proposed = np.unique(rng.choice(len(variances), 2 * _BLOCK_ROWS, p=variances / variances.sum()))
        block = to_host(self._remainder(own_rows, proposed, proposed))
        if K.comm.decide(_estimated_norm(variances, proposed, block)) <= small_enough:
            return own_rows[:0]

        negligible = np.maximum(self.noise[proposed], _SMALLEST_PIVOT * block.diagonal().max())
        pivot_order, lower = K.comm.decide(pivoted_cholesky(block, negligible))
        count = min(count, lower.shape[1])
        rows = self._remainder(own_rows, proposed[pivot_order[:count]], slice(None))

        # The new rows are L⁻¹·R[pivots, :]. Each rank solves for a share of the columns.
        corner = K.xp.asarray(lower[:count, :count])
        rows = solve_lower(corner, rows[:, K.comm.share(K.shape[0])])
        rows = K.comm.join(rows.T).T
        self.remaining_diagonal = self.remaining_diagonal - to_host((rows**2).sum(axis=0))
        _require_semidefinite(self.remaining_diagonal.min(), self.scale, K)
        return rows

    def _remainder(self, own_rows: Array, rows: Indices, cols: Indices | slice) -> Array:
        """Return a block of R = K − FᵀF."""
        return self.K.block(rows, cols) - self.K.comm.sum(own_rows[:, rows].T @ own_rows[:, cols])


def _estimated_norm(variances: Array, proposed: Indices, block: Array) -> float:
    """Return an estimate of ‖R‖_F, from R's diagonal and its block on indices drawn in proportion to that."""
    on_diagonal = float(np.linalg.norm(variances))
    if len(block) == 1:
        return on_diagonal
    deviations = np.sqrt(variances[proposed])
    correlations = block / deviations / deviations[:, None]
    mean_square = np.mean(correlations**2, where=~np.eye(len(block), dtype=bool))
    off_diagonal = variances.sum() * mean_square**0.5
    return float(np.hypot(off_diagonal, on_diagonal))


class _GaussianProducts:
    """Multiplies the remainder by random orthonormal columns."""

    def __init__(self, K: Matrix) -> None:
        self.K = K
        self.scale = 0.0  # The largest eigenvalue that a sketch has shown.

    def next_rows(self, own_rows: Array, count: int, small_enough: float, rng: np.random.Generator) -> Array:
        """Return up to ``count`` further rows of F, or none if ‖R‖_F seems to be ``small_enough``."""
        K = self.K
        xp = K.xp
        order = K.shape[0]
        probes = K.comm.broadcast(xp.linalg.qr(gaussian(K, rng, order, count))[0])
        sketch = K @ probes - K.comm.sum(own_rows.T @ (own_rows @ probes))
        eigenpairs = np.linalg.eigh(to_host(probes.T @ sketch))
        (values, vectors), sketch_norm = K.comm.decide((eigenpairs, float(xp.linalg.norm(sketch))))
        self.scale = max(self.scale, abs(values).max())
        _require_semidefinite(values.min(), self.scale, K)

        estimated_norm = sketch_norm * (order / count) ** 0.5
        if estimated_norm <= small_enough:
            return own_rows[:0]
        kept = values > max(_SMALLEST_EIGENVALUE * self.scale, -_NEGATIVE_MARGIN * values.min())
        inverse_root = xp.asarray(vectors[:, kept] / np.sqrt(values[kept]))
        return (sketch @ inverse_root).T


def _require_semidefinite(smallest: float, scale: float, K: Matrix) -> None:
    if smallest < -max(_INDEFINITE_SHARE, _INDEFINITE_ROUNDINGS * K.rounding) * scale:
        raise InputError("K is not positive semidefinite: a Schur complement of it has a negative direction")
