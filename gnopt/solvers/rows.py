"""Approximations from rows of A, where K = AᵀA: all of them, which is exact, or an importance sample.

A sample B of r rows, weighted so that BᵀB is K on average, matches K + μI within a small factor once μ is
so large that the effective dimension tr K(K + μI)⁻¹ is about r/2, provided that row a is drawn in
proportion to its leverage aᵀ(K + μI)⁻¹a. A first sample, drawn by row norms, estimates those leverages.
No entry of K is read.
"""

import numpy as np

from gnopt.backend import Array, Indices, to_host
from gnopt.checks import require_bytes
from gnopt.errors import InputError
from gnopt.matrices.base import Matrix
from gnopt.matrices.jacobian import Jacobian
from gnopt.matrices.rows import Rows
from gnopt.parallel import Communicator
from gnopt.solvers.approximation import Settings, gaussian
from gnopt.solvers.bands import Bands
from gnopt.solvers.cholesky import Cholesky
from gnopt.solvers.woodbury import Factor, Woodbury, affordable_rank


def row_count(K: Matrix) -> int:
    """How many rows A has on all ranks together."""
    return sum(K.comm.gather(_jacobian(K).shape[0]))


def row_numbers(K: Matrix) -> int:
    """How many numbers one row of A takes in factored form."""
    return _jacobian(K).row_numbers()


def setup_cost(numbers: int, count: int) -> float:
    """The multiply-adds to form and factorise the Gram matrix of ``count`` rows of so many numbers."""
    return count**2 * (numbers / 2 + 100) + count**3 / 3


def repaid_rows(numbers: int, work: float) -> int:
    """About as many rows as take this many multiply-adds to set up."""
    count = 256
    while setup_cost(numbers, count) < work:
        count += count // 8
    return count


def all_rows(K: Matrix, damping: float, settings: Settings) -> Woodbury:
    count = row_count(K)
    require_bytes(8 * count * (count + row_numbers(K)), settings.budget(K), "the rows method", "max_bytes")
    B = _dealt(K, np.arange(count), np.ones(count))
    return Woodbury(damping, "rows", B, 0, B.gram())


def sampled_rows(K: Matrix, damping: float, settings: Settings, pilot: Woodbury | None = None) -> Woodbury:
    """``rank`` rows; by default, as many as take about ten products' time to factorise."""
    count, rng = sample_size(K, settings), np.random.default_rng([settings.seed, 1])
    if count >= row_count(K):
        return _sampled(K, damping, np.ones(_jacobian(K).shape[0]), count, rng)
    pilot = pilot or pilot_sample(K, damping, settings)
    return _sampled(K, damping, _row_scores(K, pilot.sample(8, seed=settings.seed, inverse=True)), count, rng)


def pilot_sample(K: Matrix, damping: float, settings: Settings) -> Woodbury:
    """A smaller sample, drawn by the norms of the rows."""
    rng = np.random.default_rng([settings.seed, 0])
    scores = _row_scores(K, gaussian(K, rng, K.shape[0], 4))
    return _sampled(K, damping, scores, -(-sample_size(K, settings) // 2), rng)


def sample_size(K: Matrix, settings: Settings, products: float = 10) -> int:
    budget, count = settings.budget(K), repaid_rows(row_numbers(K), products * K.costs.product)
    require_bytes(8 * (row_numbers(K) + 3), budget, "one sampled row", "max_bytes")
    return max(1, min(settings.rank or count, affordable_rank(budget, row_numbers(K))))


def _jacobian(K: Matrix) -> Jacobian:
    if K.jacobian is None:
        raise InputError("this method needs the rows of a Jacobian, but K is not known to be a product AᵀA")
    return K.jacobian


def _row_scores(K: Matrix, probes: Array) -> Array:
    """‖aᵀ·probes‖² for each of this rank's rows a, on the host."""
    with K.comm.together():
        return to_host(_jacobian(K).squared_images(probes))


def _sampled(K: Matrix, damping: float, scores: Array, count: int, rng: np.random.Generator) -> Woodbury:
    comm, own = K.comm, _chances(K.comm, scores, count)
    first_row, start = np.sum([(0, rng.random()), *comm.gather((len(own), own.sum()))[: comm.rank]], axis=0)
    # Evenly spaced draws give exactly the expected number of rows, spread over the samples.
    drawn = np.flatnonzero(np.diff(np.floor(np.cumsum(own) + start), prepend=np.floor(start)))
    chosen, chances = (comm.join(side)[:count] for side in (drawn + int(first_row), own[drawn]))
    chosen, chances = (chosen, chances) if len(chosen) else (np.zeros(1, int), np.ones(1))
    gram = (B := _dealt(K, chosen, chances**-0.5)).gram()
    return Woodbury(damping, "sampled", B, comm.decide(_floor(gram, B.bands, chances, damping, rng)), gram)


def _chances(comm: Communicator, scores: Array, count: int) -> Array:
    """Probabilities in proportion to the scores, up to 1, that add up to ``count`` over all ranks."""
    certain, known = np.zeros(len(scores), bool), -1
    while True:
        found, rest, possible = comm.decide(
            comm.sum(np.array([certain.sum(), scores[~certain].sum(), (scores > 0).sum()]))
        )
        if possible <= count:
            return 1.0 * (scores > 0)
        chances = np.where(certain, 1, scores / rest * (count - found))
        if found == known:
            return chances
        certain, known = chances >= 1, found


def _floor(gram: Array, bands: Bands, chances: Array, damping: float, rng: np.random.Generator) -> float:
    """The μ at which the effective dimension is half the sample: what half of it leaves of a further row."""
    unsure = rng.permutation(np.flatnonzero(chances < 1))
    if len(unsure) < 2:
        return 0.0
    half = np.concatenate([np.flatnonzero(chances == 1), unsure[: len(unsure) // 2]])
    S, bands = bands.principal(gram, half)
    pivots = Cholesky(S, damping, bands=bands).pivots()[-max(1, len(unsure) // 16) :]
    return max(0.0, float(pivots.mean()) - damping)


def _dealt(K: Matrix, indices: Indices, weights: Array) -> Factor:
    """These rows, numbered over all ranks, times their weights. Each is made where its sample is."""
    jacobian, comm, bands = _jacobian(K), K.comm, Bands(len(indices), K.comm)
    local = indices - comm.offset(jacobian.shape[0])
    here = np.flatnonzero((local >= 0) & (local < jacobian.shape[0]))
    with comm.together():
        shares = (here[bands.owners(here) == rank] for rank in range(comm.size))
        parcels = [
            jacobian.rows(local[share]).scaled(K.xp.asarray(weights[share])) if len(share) else None
            for share in shares
        ]
    pieces = [piece for piece in comm.exchange(parcels) if piece]
    return Factor(K, bands, Rows.stack(pieces) if pieces else None)
