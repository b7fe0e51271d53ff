"""How much each training sample moves a prediction or a test loss."""

from typing import Any

import numpy as np

from gnopt.backend import Array
from gnopt.errors import InputError
from gnopt.nn.curvature.gauss_newton import GaussNewton, gauss_newton
from gnopt.nn.network import Network
from gnopt.solvers.solve import solve


def influence(
    net: Network,
    X: Any,
    y: Any,
    X_test: Any,
    y_test: Any = None,
    *,
    loss: str = "squared",
    damping: float,
    sample_weights: Any = None,
    rtol: float = 1e-6,
    comm: Any = None,
    memory_budget: int | None = None,
) -> Array:
    """∂t/∂wᵢ = −∇tᵀ(K + λI)⁻¹∇ℓᵢ/n for each of the n training samples, where wᵢ is sample i's weight.

    The network is taken to minimise (1/n)·Σ wᵢℓᵢ + ½λ‖θ‖², as ``train`` does with a ``weight_decay`` of
    λ = ``damping``. With ``y_test``, t is the mean loss on the test data, and the result has shape (n,): a
    harmful sample's is positive. Without, t is ``net(X_test)``, and the result has shape (n, *t.shape).
    With ``comm``, each rank passes and gets its own training samples, and all pass the same test data.
    """
    K = gauss_newton(net, X, loss, sample_weights=sample_weights, comm=comm, memory_budget=memory_budget)
    with K.comm.together():
        y, test = K.checked_targets(y), on_test_data(K, X_test, "squared" if y_test is None else loss)
        try:
            slopes = (
                output_gradients(test, 0, test.samples) if y_test is None else test.gradient(y_test)[:, None]
            )
        except InputError as error:
            raise InputError(f"in the test data: {error}") from None
    K.comm.require_same_arrays("test data", *(samples.X for samples in test.jacobian.samples))
    x = solve(K, K.comm.broadcast(slopes), damping=damping, rtol=rtol).x
    shape = (test.samples, *test.jacobian.model.anatomy.output_shape) if y_test is None else ()
    return -K.in_float64().sample_slopes(y, x).reshape(len(y), *shape)


def on_test_data(K: GaussNewton, X: Any, loss: str = "squared") -> Any:
    """K's network on other samples, on this rank alone and in float64."""
    try:
        return gauss_newton(K.network, X, loss, memory_budget=K.memory_budget).in_float64()
    except InputError as error:
        raise InputError(f"in the test data: {error}") from None


def output_gradients(K: GaussNewton, first: int, stop: int) -> Array:
    """Jᵀ for a run of the samples of a K under the squared loss, of shape (p, samples × outputs)."""
    model = K.jacobian.model
    rows = K.jacobian.rows(np.arange(first * model.anatomy.outputs, stop * model.anatomy.outputs))
    return rows.apply_transpose(K.xp.eye(len(rows))) / model.scale**0.5
