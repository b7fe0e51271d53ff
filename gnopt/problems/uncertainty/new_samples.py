"""A trained model's derivatives at samples other than those behind its K."""

from typing import Any

from gnopt.backend import Array, Indices, namespace
from gnopt.checks import require_memory
from gnopt.curvature.matrix import GaussNewton
from gnopt.errors import InputError
from gnopt.losses import Loss
from gnopt.losses.standard import SquaredForAnyTargets
from gnopt.matrices.rows import Rows
from gnopt.models import on_other_samples


def on_test_data(K: GaussNewton, X: Any, y: Any = None, loss: Loss | None = None) -> GaussNewton:
    """Return the mean Gauss-Newton matrix of K's model on X, in float64.

    Without a ``loss`` it is that of the squared loss, whatever targets the data hold.
    Collective: each rank gets a matrix of its own, and all must pass the same test data.
    """
    # K keeps its twin, so a module is not copied again.
    return _on_samples(K.in_float64(), X, y, loss or SquaredForAnyTargets(), checks_outputs=True)


def for_one_pass(K: GaussNewton, X: Any) -> GaussNewton:
    """Return ``on_test_inputs`` in K's own dtype. It is left to the caller to ``require_finite`` outputs."""
    test = _on_samples(K, X, None, SquaredForAnyTargets(), checks_outputs=False)
    require_one_output_shape(test)
    return test


def require_finite(outputs: Array) -> None:
    if not namespace(outputs).isfinite(outputs).all():
        raise InputError(
            f"in the test data: the network's outputs on X are not all finite in {outputs.dtype}"
        )


def _on_samples(K: GaussNewton, X: Any, y: Any, loss: Loss, checks_outputs: bool) -> GaussNewton:
    with K.comm.validating() as same:
        try:
            objective = on_other_samples(K.objective, X, y, loss, None, K.memory_budget, checks_outputs)
            test = GaussNewton(objective)
        except InputError as error:
            raise InputError(f"in the test data: {error}") from None
        same["test data"] = [batch.rows() for batch in test.objective.data] if K.comm.size > 1 else None
    return test


def on_test_inputs(K: GaussNewton, X: Any) -> GaussNewton:
    """Return the same without a loss, for results that have an entry for each output of each sample."""
    test = on_test_data(K, X)
    require_one_output_shape(test)
    return test


def require_one_output_shape(test: GaussNewton) -> None:
    shapes = {panel.model.structure.output_shape for panel in test.jacobian.panels}
    if len(shapes) > 1:
        raise InputError(
            f"in the test data: the outputs have several shapes, such as {sorted(shapes)[:2]}; "
            "pad them alike, or pass one batch at a time"
        )


def output_rows(K: GaussNewton, indices: Indices) -> Rows:
    """Return these increasing rows of J, in factored form, for a K under the squared loss."""
    # They are held in pieces, joined, and once more when scaled.
    row_bytes = 8 * K.jacobian.row_numbers()
    require_memory(3 * row_bytes * len(indices), f"the gradients of {len(indices):,} outputs", K.xp)
    # The rows of A carry the root of the mean's factor.
    return K.jacobian.rows(indices).scaled(K.xp.full(len(indices), K.objective.model.scale**-0.5))
