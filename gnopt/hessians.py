"""From a user's model and samples, or a scalar function, to the Hessian."""

from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.transforms import as_float
from gnopt.backend import Array, read_only
from gnopt.checks import finite_array
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.losses.base import Loss
from gnopt.mapped import memmap_behind
from gnopt.matrices.base import Costs, Matrix, checked_budget
from gnopt.matrices.hessian import Hessian
from gnopt.models import is_module, make_objective, targets_and_loss
from gnopt.nn.network import Network

_UNKNOWN_COST = 200
"""The multiply-adds that a product with a user's function's Hessian is guessed to take, for each entry."""

_HESSIAN_ARRAYS = 4
"""The derivative of a gradient keeps about this many arrays for each activation."""


def hessian(
    model: Any,
    X: Any,
    y: Any = None,
    loss: str | Loss = "squared",
    *,
    reduction: str = "mean",
    sample_weights: Any = None,
    comm: Any = None,
    memory_budget: int | None = None,
) -> Matrix:
    """``hessian(net, X, y, loss)`` is ∇² of a network's reduced loss, with the options of ``gauss_newton``.

    A PyTorch module may stand for the network, and needs no y if its data hold the targets.
    ``hessian(f, x)`` is ∇²f(x), of order ``x.size``, for a scalar NumPy function. Either gives products,
    entries at one product a column, and ``gnopt.eigenpairs``.
    """
    y, loss = targets_and_loss(y, loss)
    if is_module(model):
        from gnopt.sources.pytorch.hessian import module_hessian  # It imports PyTorch.

        options = {"reduction": reduction, "sample_weights": sample_weights, "memory_budget": memory_budget}
        objective = make_objective(model, X, y, loss, comm=comm, **options)
        objective.require_targets("unlike the Gauss-Newton matrix, the Hessian depends on the targets")
        return module_hessian(objective)
    if not isinstance(model, Network):
        if not callable(model) or y is not None or comm is not None or sample_weights is not None:
            raise InputError("hessian takes (net, X, y) for a network, or just (f, x) for a scalar function")
        point = read_only(as_float(finite_array(X, "x"), "x").copy())
        return Hessian([model], point, 1, Costs(_UNKNOWN_COST * point.size, _UNKNOWN_COST))
    if y is None:
        raise InputError("unlike the Gauss-Newton matrix, the Hessian depends on the targets; give y")
    # The Hessian has no use for K's activations, so the budget matters here only if X may be streamed.
    budget = 0 if memmap_behind(X) is None else memory_budget
    objective = make_objective(
        model, X, y, loss, reduction=reduction, sample_weights=sample_weights, comm=comm, memory_budget=budget
    )
    return _hessian_of_network(model, objective, checked_budget(memory_budget, objective.model.xp))


def _hessian_of_network(network: Network, objective: Objective, memory_budget: int) -> Hessian:
    model = objective.model
    data = objective.data

    def term(number: int, parameters: Array) -> Array:
        batch = data[number]
        assert batch.targets is not None
        inputs = read_only(batch.inputs.astype(parameters.dtype, copy=False))
        outputs = network.apply(inputs, network.layout.split(parameters))
        return model.scale * model.loss.total(outputs, batch.targets, batch.weights)

    kept_per_sample = _HESSIAN_ARRAYS * model.structure.activations + np.prod(model.structure.sample_shape)
    kept_batches = sum(8 * span.stop * kept_per_sample <= memory_budget for span in data.spans)
    if data.is_streamed:
        kept_batches = 0
    # A product with the Hessian takes about twice the work of one with K.
    product = 2 * GaussNewton(objective).costs.product
    costs = Costs(product, product / model.structure.size)
    terms = [partial(term, number) for number in range(len(data))]
    return Hessian(terms, model.parameters, int(kept_batches), costs, objective.comm, is_trusted=True)
