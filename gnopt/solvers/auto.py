"""The automatic choice: which preconditioners a solve tries, and in what order.

Each method says what its set-up costs, and that is counted here in plain iterations (with no preconditioner).
K is p × p, and A is its weighted Jacobian, if it has one: K = AᵀA.

1. If an exact method fits in memory, and costs no more than a typical iterative solve, it is taken at once.
   So is one whose work is negligible, however many iterations that is. But where iterations are so dear that
   a hierarchy costs only a few, as for a large kernel matrix or many right-hand sides, that comes first.
2. Otherwise the solve starts with plain iterations, and has a list of ever stronger preconditioners to fall
   back on. The list depends on the kind of matrix: see ``_iterative_candidates``.
3. If an exact method fits at all, it ends the list. It replaces the first candidate whose set-up and typical
   iterations would cost more than it does, and all after that one.
4. For a sparse K, a sparse factor may replace any candidate after the plain iterations, and end the list.

``switching`` decides when the solve moves down the list. The list is made lazily, so a probe of K is paid for
only if the solve gets that far. Nothing is timed, so the same problem always gets the same choice. The
thresholds are rules of thumb; docs/solving.md has the measurements of where each method wins.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gnopt.matrices.base import Matrix
from gnopt.solvers import block_cg, rows
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.base import Method
from gnopt.solvers.direct import DIRECT, PLAIN
from gnopt.solvers.hierarchical.compression import DEFAULT_NUMBERS, has_no_limit
from gnopt.solvers.hierarchical.method import HIERARCHICAL
from gnopt.solvers.kronecker import DIAGONAL, KRONECKER, UNITS
from gnopt.solvers.leading_rows import LeadingRows
from gnopt.solvers.low_rank import DEFAULT_RANK, LOW_RANK
from gnopt.solvers.rows import ALL_ROWS, SAMPLED, SampledRows
from gnopt.solvers.sparse.method import SPARSE, Plan, SparseIfCheaper
from gnopt.solvers.switching import TYPICAL_ITERATIONS, Candidate, iteration_work
from gnopt.solvers.woodbury import affordable_rank

_NUMBER_BYTES = 8
"""Preconditioners are stored in float64."""

_TRAINING_COPIES = 4
"""Training peaks at this many times what its preconditioner stores."""

_NEGLIGIBLE_WORK = 2e8
"""So few multiply-adds take a fraction of a second, and are not worth trying to save."""

_SPARSE_ROW_WORK = 4000
"""K is taken for sparse if a product costs fewer multiply-adds than this for each of its rows."""

_SPARSE_FACTOR_MARGIN = 3
"""A sparse factor may cost this many times the price of an inexact candidate. Where plain iterations are too
slow for a sparse K, the other candidates seldom finish within the typical iterations."""

_COMPACT_ROW_SHARE = 1 / 4
_USEFUL_SAMPLE = 1000
"""Rows of A are worth sampling if one takes under this share of p numbers, and this many fit in memory."""

_SETUP_POWER = 0.8
"""The work on a sample grows as this power of the right-hand sides, and stays near a sixth of the solve."""

_RANK_GROWTH = 4
"""From one low rank to the next. The work of the smaller attempts is then a minor part of the whole."""

_USEFUL_RANK = 16
"""A lower rank saves no more iterations than it takes products to build, and uses up the memory."""

_DEAR_COLUMN = 8
"""If a whole column of entries costs this many products, no method that reads many columns can pay."""

_USEFUL_HIERARCHY = 32
"""With memory for fewer numbers an index than this, a hierarchy's skeletons have only a few indices."""

_HIERARCHY_ITERATIONS = 8
"""What a hierarchy is expected to need where K's coupling has low rank. Kernel matrices took 2 to 5. A set-up
of no more than this costs hardly more than finding out whether plain iterations would do."""

_CHEAP_HIERARCHY = 30
"""A low rank left kernel matrices 20 to 100 iterations, so it is not tried before a set-up of this many."""

_UNEXPLAINED_SHARE = 0.06
_HARMLESS_FLOOR = 100
"""Sampling rows is hopeless if half of the pilot sample leaves this share of an average further row
unexplained, unless what is left is within this factor of λ, where iterations make up for it."""

_COSTLIEST_UNITS = 2 * TYPICAL_ITERATIONS
"""Units' blocks beat the Kronecker form (39 iterations against 116 on the benchmark autoencoder), but that
cannot repay a set-up of more iterations than this."""

PLAIN_CONDITION = 5000
"""While K is no larger than this many times λ, a loose solve ends before a preconditioner is built."""


class Automatic(Method):
    """``method="auto"``. Asked for one approximation alone, it builds the first that is not the identity."""

    name = "auto"

    usual_choices = (SAMPLED, KRONECKER)
    """For a network. A dry run takes the memory of the larger."""

    def build(self, K: Matrix, damping: float, settings: Settings) -> Approximation:
        return first_preconditioner(K, damping, settings, columns=1)


AUTOMATIC = Automatic()


@dataclass(frozen=True)
class _Problem:
    """What the candidates are for: (K + λI)x = b, with this many ``columns`` in b."""

    K: Matrix
    damping: float
    settings: Settings
    columns: int
    sampled: SampledRows

    def candidate(self, method: Method, reason: str, rank: int | None = None) -> Candidate:
        """Return the method as a candidate, at the user's rank unless another is given."""
        settings = self.settings
        if rank is not None:
            settings = replace(settings, rank=rank)
        setup = method.setup_work(self.K, settings) / iteration_work(self.K, self.columns)
        return Candidate(method, settings, reason, setup)

    def applies(self, method: Method) -> bool:
        return method.unmet_need(self.K) is None

    def fits(self, method: Method, copies: int = 1) -> bool:
        """Return whether the memory allows this many times what the method stores."""
        return copies * method.nbytes(self.K, self.settings) <= self.budget(method)

    def budget(self, method: Method) -> float:
        return method.budget(self.K, self.settings)


def candidates(
    K: Matrix, damping: float, settings: Settings, columns: int, sampled: SampledRows = SAMPLED
) -> Iterator[Candidate]:
    """Yield the preconditioners to try in turn, for this many right-hand sides, with ``sampled`` for rows."""
    problem = _Problem(K, damping, replace(settings, is_automatic=True), columns, sampled)
    if problem.applies(SPARSE):
        return _or_sparse_factor(problem, _general_candidates(problem))
    return _general_candidates(problem)


def _or_sparse_factor(problem: _Problem, others: Iterator[Candidate]) -> Iterator[Candidate]:
    """Yield the candidates, each of which gives way to a cheap sparse factor when it is to be built."""
    plan = Plan(problem.K, problem.settings)
    for other in others:
        if other.method.is_identity:
            yield other
            continue
        work = other.price * iteration_work(problem.K, problem.columns)
        if not other.method.is_exact:
            work *= _SPARSE_FACTOR_MARGIN
        choice = SparseIfCheaper(plan, work, other.method)
        yield other._replace(method=choice, reason="K is sparse, and this suits the fill of its factor")
        if choice.is_sparse:
            return


def _general_candidates(problem: _Problem) -> Iterator[Candidate]:
    """Yield the iterative candidates that are cheaper than an exact method, and then that."""
    exact = min(_exact_candidates(problem), key=lambda candidate: candidate.setup, default=None)
    if exact is None:
        yield from _iterative_candidates(problem)
        return

    negligible_setup = _NEGLIGIBLE_WORK / iteration_work(problem.K, problem.columns)
    if exact.setup > negligible_setup:
        for candidate in _iterative_candidates(problem):
            # From here on, the exact method is the cheaper way to finish.
            if exact.setup <= candidate.price:
                break
            yield candidate
    yield exact


def first_preconditioner(K: Matrix, damping: float, settings: Settings, columns: int) -> Approximation:
    """Return the first candidate that is not the identity, built; or the identity, if there is no other."""
    for candidate in candidates(K, damping, settings, columns):
        if not candidate.method.is_identity:
            break
    return candidate.build(K, damping)


def favours_sampled_rows(K: Matrix, damping: float, settings: Settings, columns: int) -> bool:
    """Return whether K is a network's whose rows are worth sampling, and is too large for an exact method."""
    problem = _Problem(K, damping, settings, columns, SAMPLED)
    if not _has_compact_rows(problem) or _has_even_rows(K):
        return False
    return not next(candidates(K, damping, settings, columns)).method.is_exact


def method_for_loose_solve(K: Matrix, damping: float, curvature: float, settings: Settings) -> Method:
    """Return the method for a step of training, where K has about the size ``curvature``.

    Such a solve is *loose*: it is cut short. So it repays less set-up than a full one does, and none while λ
    is large.
    """
    # Only whether λ is zero affects the first candidate, and a step's never is.
    first = next(candidates(K, 1.0, settings, 1))
    if first.method.is_exact:
        return AUTOMATIC
    if curvature < PLAIN_CONDITION * damping:
        return PLAIN
    if _has_even_rows(K) and _TRAINING_COPIES * KRONECKER.basis_bytes(K) < KRONECKER.budget(K, settings):
        return KRONECKER
    return AUTOMATIC


def _exact_candidates(problem: _Problem) -> Iterator[Candidate]:
    """Yield the exact methods that apply and fit."""
    K = problem.K
    order = K.shape[0]
    if problem.fits(DIRECT):
        yield problem.candidate(DIRECT, f"order {order:,} is cheap to factorise")

    # With fewer rows than columns AᵀA is singular, so the Woodbury identity needs λ > 0.
    if problem.applies(ALL_ROWS) and problem.damping > 0:
        row_count = rows.row_count(K)
        if row_count < order and problem.fits(ALL_ROWS):
            yield problem.candidate(ALL_ROWS, f"the Jacobian has only {row_count:,} rows")


def _iterative_candidates(problem: _Problem) -> Iterator[Candidate]:
    """Yield the inexact methods that suit this kind of matrix, from the cheapest to the strongest."""
    K = problem.K
    plain = problem.candidate(PLAIN, "K + λI is well conditioned")
    hierarchy = next(_hierarchy(problem, "its set-up costs only a few iterations"), None)
    if _may_be_a_kernel(K) and hierarchy is not None and hierarchy.setup <= _CHEAP_HIERARCHY:
        if hierarchy.setup > _HIERARCHY_ITERATIONS:  # Plain iterations get a short trial.
            yield plain._replace(typical_iterations=_HIERARCHY_ITERATIONS)
        yield hierarchy
        yield from _low_ranks(problem, [DEFAULT_RANK * _RANK_GROWTH])
        return

    yield plain
    has_layers = problem.applies(KRONECKER)
    if not has_layers:
        yield from _nearly_free_candidates(problem)

    if _has_compact_rows(problem):  # A network.
        yield from _network_candidates(problem)
        yield from _hierarchy(problem, "the cheaper preconditioners were too weak")
    elif has_layers and K.costs.entry * K.shape[0] > _DEAR_COLUMN * K.costs.product:  # A large module.
        if affordable_rank(problem.budget(SAMPLED), rows.row_numbers(K)) >= _USEFUL_RANK:
            yield problem.candidate(problem.sampled, "K's columns are dear, and the Jacobian's rows are not")
    elif K.has_entries:  # Such as a kernel matrix, or a stored Jacobian.
        yield from _low_ranks(problem, [problem.settings.rank_or(DEFAULT_RANK)])
        yield from _hierarchy(problem, "K is far from low rank")
        yield from _low_ranks(problem, [DEFAULT_RANK * _RANK_GROWTH])
    else:  # An operator, which offers only products.
        ranks = [DEFAULT_RANK // _RANK_GROWTH, DEFAULT_RANK, DEFAULT_RANK * _RANK_GROWTH]
        yield from _low_ranks(problem, ranks)


def _nearly_free_candidates(problem: _Problem) -> Iterator[Candidate]:
    """Yield the small diagonal blocks of a matrix factorisation's K, or else the diagonal of a sparse K."""
    K = problem.K
    # The blocks and their eigenvectors are held at the same time.
    if problem.applies(UNITS) and 2 * UNITS.basis_bytes(K) <= problem.budget(UNITS):
        yield problem.candidate(UNITS, "each row of a factor has a small exact block")
    elif K.has_entries and K.costs.product < _SPARSE_ROW_WORK * K.shape[0]:
        yield problem.candidate(DIAGONAL, "K is sparse")


def _low_ranks(problem: _Problem, ranks: list[int]) -> Iterator[Candidate]:
    """Yield a low-rank approximation at each of these ranks, or at the largest that fits."""
    largest = affordable_rank(problem.budget(LOW_RANK), problem.K.shape[0])
    if largest >= _USEFUL_RANK:
        for rank in sorted({min(rank, largest) for rank in ranks}):
            yield problem.candidate(LOW_RANK, f"trying rank {rank:,}", rank)


def _may_be_a_kernel(K: Matrix) -> bool:
    """Return whether K is given by its entries. The Gram matrix of a Jacobian seldom has local coupling."""
    return K.has_entries and K.jacobian is None


def _hierarchy(problem: _Problem, reason: str) -> Iterator[Candidate]:
    """Yield the hierarchy, if there is room for a useful one."""
    K = problem.K
    bytes_per_number = _NUMBER_BYTES * K.shape[0]
    budget = problem.budget(HIERARCHICAL)
    if budget < _USEFUL_HIERARCHY * bytes_per_number:
        return
    candidate = problem.candidate(HIERARCHICAL, reason)
    if not _may_be_a_kernel(K):
        yield candidate
        return

    settings = problem.settings
    if has_no_limit(settings) and candidate.setup < _HIERARCHY_ITERATIONS:
        # Dear iterations repay a larger hierarchy. Its set-up grows about as the square of its size.
        numbers = DEFAULT_NUMBERS * math.sqrt(_HIERARCHY_ITERATIONS / candidate.setup)
        settings = replace(settings, max_bytes=min(budget, numbers * bytes_per_number))
    yield candidate._replace(settings=settings, typical_iterations=_HIERARCHY_ITERATIONS)


# Networks


def _has_compact_rows(problem: _Problem) -> bool:
    """Return whether a row of A is far smaller than p numbers, as a network's is in factored form."""
    K = problem.K
    if not (problem.applies(SAMPLED) and K.has_entries):
        return False
    numbers = rows.row_numbers(K)
    is_compact = numbers < _COMPACT_ROW_SHARE * K.shape[0]
    return is_compact and _NUMBER_BYTES * numbers * _USEFUL_SAMPLE < problem.budget(SAMPLED)


def _has_even_rows(K: Matrix) -> bool:
    """Return whether A is known to have so many rows of like weight that a small sample would not do."""
    return K.jacobian is not None and K.jacobian.has_even_rows


def _network_candidates(problem: _Problem) -> Iterator[Candidate]:
    """Yield a sample of A's rows, if a few rows carry the curvature, and else a form that follows the layers.

    The first is the case of a trained classifier, which is sure of most samples. The second is that of an
    autoencoder, whose rows all matter alike.
    """
    K = problem.K
    layerwise = _layerwise_candidate(problem)
    if layerwise is not None and _has_even_rows(K):
        yield layerwise
        return

    size = rows.sample_size(K, problem.settings, rows.SETUP_PRODUCTS * problem.columns**_SETUP_POWER)
    after_pilot = rows.SampledAfterPilot
    if problem.columns >= block_cg.FEWEST_COLUMNS:
        after_pilot = LeadingRows
    settings = replace(problem.settings, rank=size)
    choice = _ChoiceByPilot(K, problem.damping, settings, problem.sampled, after_pilot, layerwise)
    yield problem.candidate(choice, "a pilot sample of the Jacobian's rows favoured it", size)
    if choice.accepted_pilot is None:
        return

    # The sample was taken, and was too slow.
    if layerwise is not None:
        yield layerwise._replace(reason="the layers' structure may do better")
    largest = min(rows.row_count(K), affordable_rank(problem.budget(SAMPLED), rows.row_numbers(K)))
    for larger_size in (2 * size, 4 * size):
        if larger_size <= largest:
            method = rows.SampledAfterPilot(choice.accepted_pilot)
            yield problem.candidate(method, f"trying {larger_size:,} rows", larger_size)


def _layerwise_candidate(problem: _Problem) -> Candidate | None:
    """Return each unit's exact block if that is affordable, or else the Kronecker form if that fits."""
    reason = "many rows of A matter alike"
    # Either holds its matrices and their eigenvectors at the same time.
    if problem.applies(UNITS) and problem.fits(UNITS, copies=2):
        units = problem.candidate(UNITS, reason)
        if units.setup < _COSTLIEST_UNITS:
            return units
    if problem.applies(KRONECKER) and problem.fits(KRONECKER, copies=2):
        return problem.candidate(KRONECKER, reason)
    return None


@dataclass(eq=False)
class _ChoiceByPilot(Method):
    """Draws a small pilot sample of rows, and builds either the full sample or the ``layerwise`` form."""

    K: Matrix
    damping: float
    settings: Settings
    sampled: SampledRows
    after_pilot: type[rows.SampledAfterPilot]
    layerwise: Candidate | None

    @cached_property
    def accepted_pilot(self) -> rows.Pilot | None:
        """The pilot sample, drawn at the first need; or None if it favours the layerwise form."""
        pilot = self.sampled.pilot(self.K, self.damping, self.settings)
        unexplained = pilot.P.floor  # What stands for the part of K that the sample misses.
        mean_squared_row = pilot.P.trace / pilot.P.rank
        tolerated = max(_UNEXPLAINED_SHARE * mean_squared_row, _HARMLESS_FLOOR * self.damping)
        if unexplained > tolerated and self.layerwise is not None:
            return None
        return pilot

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        return SAMPLED.setup_work(K, settings)

    def build(self, K: Matrix, damping: float, settings: Settings) -> Approximation:
        if self.accepted_pilot is not None:
            return self.after_pilot(self.accepted_pilot).build(K, damping, settings)
        assert self.layerwise is not None
        return self.layerwise.build(K, damping)
