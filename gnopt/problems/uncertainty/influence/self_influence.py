"""How much each training sample lowers its own loss. A mislabelled one lowers it most.

Koh and Liang, "Understanding black-box predictions via influence functions", 2017.
"""

from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.losses import Loss
from gnopt.matrices.rows import Rows
from gnopt.models import gauss_newton, targets_and_loss
from gnopt.problems.uncertainty.check import variance_error
from gnopt.problems.uncertainty.influence.job import InfluenceJob
from gnopt.problems.uncertainty.influence.result import Influences
from gnopt.problems.uncertainty.influence.sample_gradients import sample_gradients
from gnopt.problems.uncertainty.inverse.base import ENTRIES_AT_ONCE
from gnopt.progress import progress_bar
from gnopt.tensors import like, tensor_in

_SAMPLES_AT_ONCE = 1024
"""Enough for matrix products to run at full speed."""

_CHECKED_SAMPLES = 48
"""The median of so many errors is usually within a third of that of all."""

_CHECK_RTOL = 1e-4
"""The accuracy of their exact values, and so the least error that can be told."""


def self_influence(
    net: Any,
    X: Any,
    y: Any = None,
    loss: str | Loss = "squared",
    *,
    damping: float,
    approximation: str = "full",
    sample_weights: Any = None,
    rtol: float = 1e-6,
    seed: int = 0,
    comm: Any = None,
    memory_budget: int | None = None,
) -> Array | Influences:
    """gᵢᵀ(K + λI)⁻¹gᵢ/n for the gradient gᵢ of each training sample's loss, of shape (n,).

    It is about how much the sample's own loss would rise if the network were trained without it. The
    arguments are those of ``influence``, and each value is right to ``rtol``. With an ``approximation``, the
    result is an ``Influences``, whose ``error`` is the median of a few samples' relative errors.
    """
    y, loss = targets_and_loss(y, loss)
    K = gauss_newton(net, X, loss, y=y, sample_weights=sample_weights, comm=comm, memory_budget=memory_budget)
    K.objective.require_targets("self_influence needs the targets of the training samples")
    job = InfluenceJob(K, damping, approximation, rtol, seed)
    if job.inverse.damping == 0:
        raise InputError("self_influence needs a damping above 0, by which its accuracy is checked")
    job.expect(K.samples)

    objective = job.K.objective
    gradients = sample_gradients(objective)
    longest_run = min(ENTRIES_AT_ONCE // gradients.row_numbers(), _SAMPLES_AT_ONCE)
    values = K.xp.empty(K.samples)
    for run in progress_bar("self-influence", batches(K.samples, longest_run)):
        rows = _rows_of_all_ranks(objective, gradients, np.arange(run.start, run.stop))
        values[run] = job.inverse.row_forms(rows, 1, job.rtol).ravel()

    own_count = objective.data.sample_count
    first = K.comm.offset(own_count)
    own_values = like(values[first : first + own_count], tensor_in(X))
    if approximation == "full":
        return own_values
    return Influences(own_values, _measured_error(job, gradients, values))


def _measured_error(job: InfluenceJob, gradients: ModelJacobian, values: Array) -> float:
    if job.inverse.is_exact:
        return 0.0
    rng = np.random.default_rng(np.random.SeedSequence(job.seed, spawn_key=[7]))
    checked = np.sort(rng.choice(len(values), min(_CHECKED_SAMPLES, len(values)), replace=False))
    rows = _rows_of_all_ranks(job.K.objective, gradients, checked)
    exact = job.inverse.exact().row_forms(rows, 1, _CHECK_RTOL)
    return variance_error(values[checked], exact).median


def _rows_of_all_ranks(objective: Objective, gradients: ModelJacobian, samples: Indices) -> Rows:
    """Return on every rank the gradients of these increasing samples, which are numbered over all ranks."""
    comm = objective.comm
    own_samples = objective.own_indices(samples)
    own_rows = None
    with comm.together():
        if len(own_samples):
            own_rows = gradients.rows(own_samples)
    return Rows.stack([rows for rows in comm.gather_large(own_rows) if rows is not None])
