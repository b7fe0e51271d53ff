"""The Gauss-Newton matrix K = AᵀA of an objective."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices
from gnopt.checks import positive_number, whole_number
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.objective import Objective
from gnopt.curvature.ordering import coupled_groups
from gnopt.curvature.sampling import Sample, default_size, sample_within
from gnopt.curvature.store_panels import dealt_to_panels
from gnopt.device import limited_by
from gnopt.layout import Layout
from gnopt.matrices.gram import GramMatrix
from gnopt.matrices.jacobian import Jacobian
from gnopt.matrices.whole_jacobian import WholeJacobian
from gnopt.storage import row_keys
from gnopt.tensors import like

_ROUGH_OUTPUTS = 1e-4
"""Outputs that float32 gets wrong by more than this share have lost half of its digits to cancellation."""


class GaussNewton(GramMatrix):
    """K for a model on its samples. It is only a matrix: the samples and the loss are its ``objective``'s."""

    jacobian: ModelJacobian
    memory_budget: int

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.memory_budget = objective.memory_budget
        shapes = objective.model.source.parameter_shapes
        costs = objective.jacobian.costs(objective.sample_count)
        super().__init__(objective.jacobian, costs, objective.origin, shapes, objective.comm)
        self.rounding = objective.model.source.rounding
        self.has_own_threads = objective.is_of_module
        self.aliases = objective.model.source.parameter_aliases

    # Short ways to the objective

    @property
    def network(self) -> Any:
        """The model, at K's parameters."""
        return self.objective.model.source.model

    @property
    def samples(self) -> int:
        """The number of samples on all ranks."""
        return self.objective.sample_count

    def loss(self, y: Any = None) -> float:
        """The reduced loss for the targets y of this rank's samples, or for those that K was made with."""
        return self._with_targets(y).value()

    def gradient(self, y: Any = None) -> Array:
        """The gradient of that loss, of shape (p,)."""
        return like(self._with_targets(y).gradient(), y)

    def _with_targets(self, y: Any) -> Objective:
        if y is not None:
            return self.objective.with_targets(y)
        self.objective.require_targets("the loss and its gradient need the targets")
        return self.objective

    def with_parameters(self, p: Any) -> "GaussNewton":
        """K on the same samples, which are not copied again, at a vector or dictionary of parameters."""
        flat = Layout(self.layout).join(p) if isinstance(p, Mapping) else p
        return GaussNewton(self.objective.with_parameters(flat))

    @limited_by("memory_budget")
    def sampled(
        self, rtol: float = 0.1, *, seed: int = 0, min_samples: int | None = None
    ) -> "SampledGaussNewton":
        """A semidefinite estimate of K from an importance sample, within ``rtol`` in the Frobenius norm.

        The sample has about ``min_samples`` or more. By default that is six for each input of the widest
        dense layer, which a preconditioner needs. If it takes all the samples, the result is exact.
        """
        with self.comm.validating() as same:
            rtol = positive_number(rtol, "rtol")
            seed = whole_number(seed, "seed", 0)
            if min_samples is None:
                min_samples = default_size(self.objective)
            min_samples = whole_number(min_samples, "min_samples", 0)
            same["settings"] = (rtol, seed, min_samples)
        return SampledGaussNewton(sample_within(self.objective, rtol, min_samples, seed, self.costs.product))

    # What the solvers and the store ask

    def ordering(self) -> list[Indices]:
        return coupled_groups(WholeJacobian(self))

    def sample_keys(self) -> Array:
        own = [row_keys(batch.rows()) for batch in self.jacobian.data]
        return self.comm.join(np.concatenate([np.zeros(0, np.uint64), *own]))

    def panels_in_order(self, keys: Array) -> dict[int, Callable[[], Jacobian]]:
        places = np.empty(len(keys), np.intp)
        places[np.argsort(self.sample_keys(), kind="stable")] = np.argsort(keys, kind="stable")
        dealt = dealt_to_panels(self.jacobian.data, places, self.jacobian.most_rows, self.comm)
        return {number: partial(self.jacobian.panel_for, runs) for number, runs in dealt.items()}

    def rough_twin(self) -> GramMatrix | None:
        if self.dtype == np.float32 or not self.objective.model.source.narrows_to_float32:
            return super().rough_twin()
        with self.comm.together():
            survives = _survives_float32(self.objective)
        if self.comm.anywhere(not survives):
            return None
        return GaussNewton(self.objective.in_float32())

    def _in_float64(self) -> "GaussNewton":
        twin = self._like(self.objective.in_float64())
        # It stands for the same stored weights, so a store of either is a store of both.
        twin.origin = self.origin
        return twin

    def _like(self, objective: Objective) -> "GaussNewton":
        return GaussNewton(objective)


def _survives_float32(objective: Objective) -> bool:
    """Return whether float32 gives the outputs of this rank's first batch. Raw timestamps would not."""
    if abs(objective.parameters).max() > np.finfo(np.float32).max:
        return False
    if not objective.data.sample_count:
        return True
    model = objective.model
    batch = objective.data[0]
    exact = model.outputs(batch)
    rounded = model.with_parameters(model.parameters.astype(np.float32)).outputs(batch)
    return bool(abs(rounded - exact).max() <= _ROUGH_OUTPUTS * abs(exact).max())


class SampledGaussNewton(GaussNewton):
    """K on a weighted sample of another K's data. ``indices`` says which of this rank's samples those are.

    ``error`` is a measured ‖this − the other‖_F / ‖the other‖_F.
    """

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.objective)
        self.indices = sample.indices
        self.error = sample.error

    def _like(self, objective: Objective) -> "SampledGaussNewton":
        return SampledGaussNewton(Sample(objective, self.indices, self.error))
