"""How much each training sample moves a prediction or a test loss.

At a minimum of (1/n)·Σ wᵢℓᵢ + ½λ‖θ‖², the gradient stays zero as wᵢ changes, so ∂θ/∂wᵢ = −(K + λI)⁻¹∇ℓᵢ/n,
with K in the Hessian's place. One solve with ∇t, and one tangent pass, then give ∂t/∂wᵢ for all the samples.

Koh and Liang, "Understanding black-box predictions via influence functions", 2017.
"""

from typing import Any

import numpy as np

from gnopt.backend import Array, to_host
from gnopt.checks import require_memory, whole_number
from gnopt.errors import InputError
from gnopt.losses import Loss
from gnopt.models import gauss_newton, is_module, targets_and_loss
from gnopt.parallel import communicator
from gnopt.problems.uncertainty.influence.job import InfluenceJob
from gnopt.problems.uncertainty.influence.queries import Queries, queries_on
from gnopt.problems.uncertainty.influence.result import Influences, largest_rows
from gnopt.problems.uncertainty.inverse.base import ENTRIES_AT_ONCE
from gnopt.progress import progress_bar
from gnopt.solvers.approximation import first_nonzero
from gnopt.tensors import like, tensor_in

_ERROR_PROBES = 2
"""Each mixes all the columns and is compared on all the samples, so one alone is already an average."""

_REFERENCE_TOLERANCE = 4e-4
"""The energy of the probes' errors, which are thus within 2% of their size."""


def influence(
    net: Any,
    X: Any,
    y: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    *,
    loss: str | Loss = "squared",
    damping: float,
    each: bool = False,
    top: int | None = None,
    approximation: str = "full",
    sample_weights: Any = None,
    rtol: float = 1e-6,
    seed: int = 0,
    comm: Any = None,
    memory_budget: int | None = None,
) -> Array | Influences:
    """∂t/∂wᵢ = −∇tᵀ(K + λI)⁻¹∇ℓᵢ/n for each of the n training samples, where wᵢ is sample i's weight.

    The network is taken to minimise (1/n)·Σ wᵢℓᵢ + ½λ‖θ‖², as ``train`` does with a ``weight_decay`` of
    λ = ``damping``. The result has shape (n, *t.shape). With ``y_test``, t is the mean loss on the test data,
    or the loss of ``each`` test sample, and a harmful sample's influence is positive. Without, t is
    ``net(X_test)``. A module's data may hold their targets, as in ``influence(module, loader, test_loader)``.

    ``top=k`` keeps only the k training samples of the largest magnitude for each entry of t.
    ``approximation`` is ``"full"``, which is exact, or ``"sampled"``, ``"kronecker"`` or ``"diagonal"``. With
    ``top`` or an approximation, the result is an ``Influences``, with the indices and the measured error.

    With ``comm``, each rank passes and gets its own training samples, and all pass the same test data.
    The ``top`` samples are those of all ranks, numbered in rank order.
    """
    X_test, loss = targets_and_loss(X_test, loss)
    y_test, loss = targets_and_loss(y_test, loss)
    y, loss = targets_and_loss(y, loss)
    if y is None and not is_module(net):
        raise InputError("influence needs the targets y of the training samples")
    if y is not None and y_test is None and is_module(net) and _holds_targets(net, X, comm):
        # Then the test data came in y's place.
        y_test = X_test
        X_test = y
        y = None
    if X_test is None:
        raise InputError("influence needs the test data X_test")
    K = gauss_newton(net, X, loss, y=y, sample_weights=sample_weights, comm=comm, memory_budget=memory_budget)
    K.objective.require_targets("influence needs the targets of the training samples")
    job = InfluenceJob(K, damping, approximation, rtol, seed)
    with K.comm.validating() as same:
        if top is not None:
            top = min(whole_number(top, "top"), K.samples)
        same["settings"] = (bool(each), top)

    queries = queries_on(K, X_test, y_test, bool(each))
    found = _influences(job, queries, top)

    def shaped(table: Array) -> Array:
        return like(table.reshape(len(table), *queries.shape), tensor_in(X_test))

    if found.indices is not None:
        return Influences(shaped(found.values), found.error, shaped(found.indices))
    if approximation == "full":
        return shaped(found.values)
    return Influences(shaped(found.values), found.error)


def _holds_targets(module: Any, X: Any, comm: Any) -> bool:
    """Return whether a module's data hold their targets. A rank that has no samples cannot tell."""
    from gnopt.sources.pytorch.samples.data import holds_targets  # It imports PyTorch.

    ranks = communicator(comm)
    with ranks.together():
        holds = holds_targets(X, module)
    return any(ranks.gather(holds))


def _influences(job: InfluenceJob, queries: Queries, top: int | None) -> Influences:
    """Return a table with a column for each query. Only a run of its columns is ever held whole."""
    K = job.K
    values, indices = _empty_tables(job, queries.size, top)
    runs = queries.runs(ENTRIES_AT_ONCE // max(K.shape[0], K.samples))
    if len(runs) > 1:
        job.expect(queries.size)
    job.draw_small_sample()
    probes = None if job.inverse.is_exact else _ErrorProbes(job)

    for run in progress_bar("influence", runs):
        with K.comm.together():
            gradients = queries.gradients(run)
        gradients = K.comm.broadcast(gradients)
        columns = job.influences(gradients)
        if probes is not None:
            probes.add(gradients, columns)
        if indices is None:
            values[:, run] = columns
        else:
            values[:, run], indices[:, run] = map(K.xp.asarray, largest_rows(columns, len(values), K.comm))

    if probes is None:
        return Influences(values, 0.0, indices)
    return Influences(values, probes.error(), indices)


def _empty_tables(job: InfluenceJob, width: int, top: int | None) -> tuple[Array, Array | None]:
    """Return room for the values, and for the indices of the ``top`` ones, or refuse what cannot fit."""
    K = job.K
    with K.comm.together():
        if top is not None:
            require_memory(16 * top * width, f"a table of {top:,} × {width:,} influences", K.xp)
            return K.xp.empty((top, width)), K.xp.empty((top, width), np.intp)
        height = K.objective.data.sample_count
        table = f"without top=k, which keeps the k largest, the table of {height:,} × {width:,} influences"
        require_memory(8 * height * width, table, K.xp, on_every_rank=True)
        return K.xp.empty((height, width)), None


class _ErrorProbes:
    """Measures the root mean square of the columns' relative errors, with a few exact solves in all.

    Influence is linear in the gradient. So a random mixture of the columns, each scaled to norm 1, can be
    held against the exact influence for the same mixture of their gradients. On average, the square of the
    difference is the sum of the columns' squared errors.
    """

    def __init__(self, job: InfluenceJob) -> None:
        K = job.K
        self._job = job
        self._rng = np.random.default_rng(np.random.SeedSequence(job.seed, spawn_key=[6]))
        self._gradients = K.xp.zeros((K.shape[0], _ERROR_PROBES))
        self._columns = K.xp.zeros((K.objective.data.sample_count, _ERROR_PROBES))

    def add(self, gradients: Array, columns: Array) -> None:
        norms = self._norms(columns)
        signs = self._rng.choice([-1.0, 1.0], (len(norms), _ERROR_PROBES))
        weights = self._job.K.xp.asarray(signs / np.where(norms > 0, norms, 1)[:, None])
        self._gradients += gradients @ weights
        self._columns += columns @ weights

    def error(self) -> float:
        K = self._job.K
        solutions = self._job.inverse.exact().solved(K.comm.broadcast(self._gradients), _REFERENCE_TOLERANCE)
        exact = -K.objective.sample_slopes(solutions)
        misfit = float(np.linalg.norm(self._norms(self._columns - exact)))
        size = float(np.linalg.norm(self._norms(exact)))
        return K.comm.decide(misfit / first_nonzero(size, 1.0))

    def _norms(self, columns: Array) -> Array:
        """Return the norm of each column over the samples of all ranks."""
        return np.sqrt(self._job.K.comm.sum(to_host((columns**2).sum(axis=0))))
