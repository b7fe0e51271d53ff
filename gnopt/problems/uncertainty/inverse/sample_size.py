"""How many rows of A a posterior samples, and when it has no need to."""

from dataclasses import replace

import numpy as np

from gnopt.checks import require_bytes
from gnopt.matrices.base import Matrix
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.solvers import auto, rows
from gnopt.solvers.approximation import Settings, gaussian
from gnopt.solvers.base import Method
from gnopt.solvers.direct import DIRECT
from gnopt.solvers.logdet import SMALL
from gnopt.solvers.woodbury import affordable_rank, woodbury_bytes

FEWEST_ROWS = 12_000
"""However small the effective dimension, a mean over r rows errs by up to about √(3/r), here 1.6%."""

_COPIES = 2
"""A factorisation is held twice while it is reweighted. Unless ``max_bytes`` is given, both must fit."""

_SETUP_PRODUCTS = 13
"""For k solves, a sample takes the work of √k times this many products. On a classifier with ten outputs,
that was the quickest for one input."""


def exact_method(K: Matrix, settings: Settings) -> Method | None:
    """Return an exact factorisation that fits, and is no larger than a sample would be."""
    order = K.shape[0]
    row_count = rows.row_count(K)
    limit = float(FEWEST_ROWS)
    if WholeJacobian(K).own.has_even_rows:  # The effective dimension is then a large part of the order.
        limit = np.inf

    by_size = [(order, DIRECT), (row_count, rows.ALL_ROWS)]
    if row_count < order and order > SMALL:  # A small K is cheap anyway, and its factor does not cancel.
        by_size.reverse()
    for size, method in by_size:
        if size <= limit and method.nbytes(K, settings) <= _budget(K, settings):
            return method
    return None


def most_rows(K: Matrix, settings: Settings) -> int:
    """Return the size of the largest sample that fits."""
    budget = _budget(K, settings)
    require_bytes(woodbury_bytes(1, rows.row_numbers(K)), budget, "one row of the sample", "max_bytes")
    return max(1, affordable_rank(budget, rows.row_numbers(K)))


def rows_for_solves(K: Matrix, damping: float, settings: Settings, columns: int) -> int:
    """Return the most rows that so many solves repay, or 0 if another way is likely to be quicker."""
    settings = replace(settings, is_automatic=True)
    if not auto.favours_sampled_rows(K, damping, settings, columns):
        return 0
    probe = gaussian(K, np.random.default_rng(settings.seed), K.shape[0], 1)
    rough_trace = K.comm.decide(float((probe * K.times(probe)).sum()))
    if rough_trace < auto.PLAIN_CONDITION * damping:
        return 0
    return rows.sample_size(K, settings, _SETUP_PRODUCTS * columns**0.5)


def _budget(K: Matrix, settings: Settings) -> float:
    return settings.max_bytes or settings.budget(K) / _COPIES
