"""The gradient of each sample's loss, as the rows of a matrix, which are factored where the model allows."""

from dataclasses import replace

from gnopt.curvature.batches import Batch, Batches
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.objective import Objective
from gnopt.losses.fisher import EmpiricalFisher


def sample_gradients(objective: Objective) -> ModelJacobian:
    """Return the matrix with a row √scale·∇ℓᵢ for each of this rank's samples, whatever its weight.

    It is the A of the empirical Fisher matrix.
    """
    loss = EmpiricalFisher(objective.model.loss)
    return objective.with_memory_budget(0).with_loss(loss, _Unweighted(objective.data)).jacobian


class _Unweighted(Batches):
    def __init__(self, original: Batches) -> None:
        self._original = original
        self.sizes = original.sizes
        self.is_streamed = original.is_streamed
        self.empty = replace(original.empty, weights=None)

    def __getitem__(self, number: int) -> Batch:
        return replace(self._original[number], weights=None)

    @property
    def sample_shapes(self) -> list[tuple[int, ...]]:
        return self._original.sample_shapes
