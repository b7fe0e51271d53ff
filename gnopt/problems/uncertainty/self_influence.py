"""How much each training sample lowers its own loss. A mislabelled one lowers it most.

Koh and Liang, "Understanding black-box predictions via influence functions", 2017.
"""

from typing import Any

import numpy as np

from gnopt.backend import Array, batches
from gnopt.checks import positive_number
from gnopt.losses import Loss
from gnopt.models import gauss_newton, targets_and_loss
from gnopt.problems.uncertainty.inverse import ENTRIES_AT_ONCE, Inverse
from gnopt.problems.uncertainty.sample_gradients import sample_gradients
from gnopt.solvers.approximation import Settings
from gnopt.solvers.auto import first_preconditioner
from gnopt.tensors import like, tensor_in


def self_influence(
    net: Any,
    X: Any,
    y: Any = None,
    loss: str | Loss = "squared",
    *,
    damping: float,
    sample_weights: Any = None,
    rtol: float = 1e-6,
    comm: Any = None,
    memory_budget: int | None = None,
) -> Array:
    """gᵢᵀ(K + λI)⁻¹gᵢ/n for the gradient gᵢ of each training sample's loss, of shape (n,).

    It is about how much the sample's own loss would rise if the network were trained without it. The
    arguments are those of ``influence``, and each value is right to ``rtol``.
    """
    y, loss = targets_and_loss(y, loss)
    K = gauss_newton(net, X, loss, y=y, sample_weights=sample_weights, comm=comm, memory_budget=memory_budget)
    K.objective.require_targets("self_influence needs the targets of the training samples")
    with K.comm.validating() as same:
        damping = positive_number(damping, "damping")
        rtol = positive_number(rtol, "rtol")
        same.update(dampings=damping, tolerances=rtol)

    K = K.in_float64()
    inverse = Inverse(K, damping, "full", Settings())
    if not inverse.is_small:
        inverse.preconditioner = first_preconditioner(K, damping, Settings(), K.samples)

    gradients = sample_gradients(K.objective)
    pieces = []
    for part in batches(K.samples, ENTRIES_AT_ONCE // K.shape[0]):
        own = K.objective.own_indices(np.arange(part.start, part.stop))
        with K.comm.together():
            rows = gradients.rows(own).to_dense() if len(own) else K.xp.zeros((0, K.shape[0]))
        pieces.append(inverse.forms(K.comm.join(rows).T, 1, rtol).ravel())
    own_count = K.objective.data.sample_count
    first = K.comm.offset(own_count)
    return like(K.xp.concatenate(pieces)[first : first + own_count], tensor_in(X))
