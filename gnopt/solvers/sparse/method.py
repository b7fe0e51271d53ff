"""The sparse factorisation as a method: by name, or in another's place where it proves cheaper."""

from functools import cached_property

from gnopt.backend import is_device
from gnopt.checks import format_bytes, require_bytes
from gnopt.errors import BudgetError
from gnopt.matrices.base import Matrix
from gnopt.solvers.approximation import Approximation, Settings
from gnopt.solvers.base import Method, checked_build
from gnopt.solvers.sparse.analysis import Analysis, Cost, Tree
from gnopt.solvers.sparse.factor import SparseDirect, factorized

_FIXED_WORK = 1e7
"""The calls to SciPy take a millisecond. So up to order 300, a dense factor is the quicker."""

_FORMING_COST = 60
_FORMING_BYTES = 40
"""For each of K's ``sparse_terms``: its work, and the copies of an entry that the analysis holds."""

_ORDERING_COST = 3000
"""For each index. Minimum degree took 0.3 µs an index on plane meshes."""

_COUNTED_BUDGETS = 2
"""Counting takes a step for each entry, so it ends at this many times what would fit."""


class SparseMethod(Method):
    """The sparse Cholesky factorisation of K + λI. Its size is known only once ``build`` has analysed K."""

    name = "sparse"
    is_exact = True
    is_replicated = True

    def unmet_need(self, K: Matrix) -> str | None:
        if K.sparse_terms is None:
            return "a sparse matrix, or from_jacobian of one"
        if is_device(K.xp):
            return "a matrix on the CPU"
        return None

    def setup_work(self, K: Matrix, settings: Settings) -> float:
        """Return the work before the factorisation itself."""
        return _FIXED_WORK + _FORMING_COST * (K.sparse_terms or 0) + _ORDERING_COST * K.shape[0]

    def build(self, K: Matrix, damping: float, settings: Settings) -> SparseDirect:
        plan = Plan(K, settings)
        require_bytes(plan.forming_bytes, plan.budget, "forming K for the sparse method", "max_bytes")
        if plan.analysis.guess.nbytes > plan.budget:
            raise plan.refusal(f"about {format_bytes(plan.analysis.guess.nbytes)}")
        if plan.tree.cost.nbytes > plan.budget:
            raise plan.refusal(f"at least {format_bytes(plan.tree.cost.nbytes)}")
        return plan.build(damping)


SPARSE = SparseMethod()


class Plan:
    """The way to one matrix's factor, whose stages are taken only as far as they are needed."""

    def __init__(self, K: Matrix, settings: Settings) -> None:
        self._K = K
        self._first_work = SPARSE.setup_work(K, settings)
        self.budget = SPARSE.budget(K, settings)
        self.forming_bytes = _FORMING_BYTES * (K.sparse_terms or 0)

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self._K.sparse_entries())

    @cached_property
    def tree(self) -> Tree:
        """Its counts go some way past the budget, so that a refusal can say what would do."""
        return Tree.of(self.analysis.triangle, _COUNTED_BUDGETS * self.budget)

    def is_within(self, work: float) -> bool:
        """Return whether the factor fits the memory, and takes no more than this work."""

        def allows(cost: Cost) -> bool:
            return cost.nbytes <= self.budget and self._first_work + cost.work <= work

        return allows(Cost(self.forming_bytes, 0)) and allows(self.analysis.guess) and allows(self.tree.cost)

    def build(self, damping: float) -> SparseDirect:
        held = factorized(self.analysis.values, damping, self.tree.counts.sum())
        return SparseDirect(self._K, damping, SPARSE, *held)

    def refusal(self, size: str) -> BudgetError:
        return BudgetError(
            f"K's sparse factor fills in to {size}, but max_bytes is {format_bytes(self.budget)}; "
            'method="auto" iterates instead'
        )


class SparseIfCheaper(Method):
    """Builds the plan's factor if that takes at most ``work``, and otherwise the ``other`` method."""

    def __init__(self, plan: Plan, work: float, other: Method) -> None:
        self._plan = plan
        self._work = work
        self._other = other
        self.name = other.name
        self.is_exact = other.is_exact

    @property
    def is_sparse(self) -> bool:
        return self._plan.is_within(self._work)

    def build(self, K: Matrix, damping: float, settings: Settings) -> Approximation:
        if self.is_sparse:
            return self._plan.build(damping)
        return checked_build(self._other, K, damping, settings)
