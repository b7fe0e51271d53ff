"""``factorize``: the checks on its arguments, and its result. The method is in problem.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gnopt.backend import Array, Sparse, dots, is_sparse, namespace, to_host
from gnopt.checks import one_of, positive_number, require_memory, whole_number
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.kernels.sparse_sweep import require_unpadded
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.indexing import positions
from gnopt.optimize.levenberg_marquardt import Iteration, Outcome, State, Status
from gnopt.parallel import communicator
from gnopt.problems.factorization.alternating import swept
from gnopt.problems.factorization.cells import CELL_LOSSES, cell_weights, observed_cells
from gnopt.problems.factorization.penalties import chosen_penalties
from gnopt.problems.factorization.problem import FactorModel, LowRank, Penalties, descend
from gnopt.problems.factorization.share import Share, divided
from gnopt.problems.factorization.start import starting_point


@dataclass(frozen=True, eq=False)
class Factorization:
    """The score of cell (i, j) is U[i]·V[j] + row_offsets[i] + column_offsets[j] + offset.

    ``matrix`` is the objective's Gauss-Newton matrix there, over the rows of U and then of V, each followed
    by its offset if there are biases. Under the Poisson loss it is over their logarithms. With ranks, its
    methods are collective, and all else is whole and the same on every rank.
    """

    U: Array = field(repr=False)
    V: Array = field(repr=False)
    row_offsets: Array = field(repr=False)
    column_offsets: Array = field(repr=False)
    offset: float
    regularization: float
    bias_regularization: float
    loss: float
    status: Status
    message: str
    history: list[Iteration] = field(repr=False)
    matrix: GramMatrix = field(repr=False)

    @property
    def success(self) -> bool:
        return self.status == "converged"

    def predict(self, rows: Any, cols: Any) -> Array:
        """The scores of the cells (rows[k], cols[k]): values, Poisson means, or logits."""
        return cell_scores(self, rows, cols)


def cell_scores(factors: Any, rows: Any, cols: Any) -> Array:
    """U[i]·V[j] plus the offsets of ``factors``, for i in ``rows`` and j in ``cols``, broadcast together."""
    try:
        rows, cols = np.broadcast_arrays(to_host(rows), to_host(cols))
    except ValueError as error:
        raise InputError(f"the rows and the columns must pair up: {error}") from None
    i = positions(rows.ravel(), len(factors.U))
    j = positions(cols.ravel(), len(factors.V))
    scores = dots(factors.U[i], factors.V[j], -1) + factors.row_offsets[i] + factors.column_offsets[j]
    return (scores + factors.offset).reshape(rows.shape)[()]


def typical_bytes(shape: tuple[int, ...], cells: int, width: int, ranks: int = 1) -> int:
    """About the peak memory on each rank, of a fit with ``width`` parameters for each row and each column.

    It holds some 30 vectors over its cells and 30 over the parameters that they touch, and 4 copies of each
    row's block. The result takes 6 vectors over all the parameters.
    """
    parameters = _touched_units(shape, ranks) * width
    during_the_fit = 30 * cells // ranks + parameters * (30 + 4 * width)
    return 8 * max(during_the_fit, 6 * sum(shape) * width)


def least_bytes(shape: tuple[int, ...], cells: int, width: int, ranks: int = 1) -> int:
    """Memory without which a fit surely fails. The leanest fit measured took 0.42 of ``typical_bytes``."""
    return typical_bytes(shape, cells, width, ranks) // 3


def _touched_units(shape: tuple[int, ...], ranks: int) -> int:
    """A rank works on its share of the longer side, and on all of the shorter."""
    return math.ceil(max(shape) / ranks) + sum(shape) - max(shape)


@limited_by("rank")
def factorize(
    ratings: Any,
    rank: int,
    loss: str = "squared",
    *,
    regularization: float | None = None,
    biases: bool = False,
    bias_regularization: float | None = None,
    weights: Any = None,
    max_iterations: int = 100,
    tol: float = 1e-5,
    callback: Callable[[Iteration], Any] | None = None,
    seed: int = 0,
    comm: Any = None,
) -> Factorization:
    """Fit UVᵀ to the stored cells of a sparse matrix, zeros included, or to an array's cells besides NaN.

    It minimises Σ weight·loss + ½·regularization·(‖U‖² + ‖V‖²) + ½·bias_regularization·‖offsets‖², where the
    second penalty is by default the first. Without ``regularization``, the penalties that predict a held-out
    tenth of the cells best are taken. ``loss`` is ``"squared"``, ``"logistic"``, or ``"poisson"``, whose
    factors are positive. ``callback`` sees each entry of the history, and stops the fit by returning True.

    With an mpi4py ``comm``, each rank passes a matrix of the whole shape that has only its own cells, split
    in any way, and their ``weights``. Every rank gets the whole result.
    """
    comm = communicator(comm)
    with comm.validating() as same:
        same["seeds"] = whole_number(seed, "seed", 0)
        cells = _checked_cells(ratings, rank, loss, comm.size)
        if biases and loss == "poisson":
            raise InputError("the Poisson loss takes no biases; raise the rank by two instead")
        same["shapes of ratings"] = cells.shape
        same["values of rank"] = int(rank)
        same["losses"] = loss
        same["values of biases"] = bool(biases)
        same["values of max_iterations"] = whole_number(max_iterations, "max_iterations", 0)
        given_penalties = {"regularization": regularization, "bias_regularization": bias_regularization}
        for name, penalty in given_penalties.items():
            if penalty is not None:
                penalty = positive_number(penalty, name, or_zero=True)
            same[f"values of {name}"] = penalty
        weights = cell_weights(weights, cells)
        tol = positive_number(tol, "tol")
        same["values of tol"] = tol

    share, weights = divided(comm, cells, weights)
    del cells
    if comm.size > 1:
        _require_room(share, rank)
    total_weight = share.total(weights)
    if total_weight == 0:
        raise InputError("the weights of the observed cells must not all be zero")
    offset = 0.0
    if biases and loss == "squared":
        offset = share.total(share.cells.data * weights) / total_weight
    no_penalties = namespace(weights).zeros(rank + bool(biases))
    problem = LowRank(share, weights, loss, bool(biases), offset, no_penalties, tol)

    def should_stop(state: State) -> bool:
        with comm.together():
            asks_to_stop = callback is not None and bool(callback(state.history[-1]))
        return comm.anywhere(asks_to_stop)

    rng = np.random.default_rng(same["seeds"])
    with np.errstate(all="ignore"):  # A step that overflows is rejected like any other bad step.
        start = starting_point(problem, rank, rng)
        if regularization is None:
            penalties, x = chosen_penalties(problem, start, bias_regularization, rng)
        else:
            penalties = Penalties.of(regularization, bias_regularization)
            x = swept(problem.under(penalties), start)
        state = State(x)
        outcome = descend(problem, penalties, state, max_iterations, should_stop)
    # The seconds are all that differs between the ranks.
    return _result(problem, rank, penalties, outcome, comm.decide(state.history))


def _checked_cells(ratings: Any, rank: int, loss: str, ranks: int) -> Sparse:
    """Return the observed cells, if they suit the rank and the loss, and the fit could have room."""
    if is_sparse(ratings):
        # A sparse matrix can have any shape, but the factors are dense.
        width = min(whole_number(rank, "rank"), *ratings.shape)
        job = f"factorising a matrix of shape {ratings.shape} at rank {rank}"
        require_memory(least_bytes(ratings.shape, ratings.nnz, width, ranks), job, namespace(ratings))
        require_unpadded(ratings, "ratings")
    cells = observed_cells(ratings, one_of(loss, CELL_LOSSES, "loss"))
    if whole_number(rank, "rank") > min(cells.shape):
        raise InputError(f"rank is {rank}, but the matrix has shape {cells.shape}")
    # The preconditioner has a block of rank × rank for each row and column.
    block_bytes = 8 * _touched_units(cells.shape, ranks) * rank**2
    require_memory(block_bytes, f"a factorization of rank {rank}", namespace(cells))
    return cells


def _require_room(share: Share, width: int) -> None:
    """Refuse a fit that the ranks of a node could not hold together, now that all the cells are counted."""
    ranks = share.comm.size
    needed = least_bytes(share.shape, share.total_cells, width, ranks)
    job = f"factorising {share.total_cells:,} cells on {ranks} ranks"
    with share.comm.together():
        require_memory(needed, job, namespace(share.cells), on_every_rank=True)


def _result(
    problem: LowRank, rank: int, penalties: Penalties, outcome: Outcome, history: list[Iteration]
) -> Factorization:
    model = outcome.model
    assert isinstance(model, FactorModel)
    share = problem.share
    grid = share.users_grid(problem.grid(model.x))
    rows = share.shape[1] if share.is_transposed else share.shape[0]
    offsets = grid[:, rank].copy() if problem.biases else np.zeros_like(grid[:, 0])
    return Factorization(
        U=grid[:rows, :rank].copy(),
        V=grid[rows:, :rank].copy(),
        row_offsets=offsets[:rows],
        column_offsets=offsets[rows:],
        offset=problem.offset,
        regularization=penalties.factors,
        bias_regularization=penalties.biases,
        loss=model.value,
        status=outcome.status,
        message=outcome.message,
        history=history,
        matrix=model.users_matrix(grid),
    )
