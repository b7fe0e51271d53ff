"""The results t whose sensitivity to the training samples is asked for, and their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, batches
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.objective import Objective
from gnopt.problems.uncertainty.influence.sample_gradients import sample_gradients
from gnopt.problems.uncertainty.new_samples import on_test_data, output_rows, require_one_output_shape


class Queries(NamedTuple):
    """t has this ``shape``. ``gradients(run)`` gives a column ∇t for each entry in a run of ``t.ravel()``."""

    shape: tuple[int, ...]
    gradients: Callable[[slice], Array]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def runs(self, longest: int) -> list[slice]:
        """Return runs of nearly equal length, since a short last one would make poor use of a block solve."""
        run_count = math.ceil(self.size / max(longest, 1))
        return batches(self.size, math.ceil(self.size / run_count))


def queries_on(K: GaussNewton, X: Any, y: Any, each: bool) -> Queries:
    """Return the outputs on X if there are no targets, and else the mean loss or that of ``each`` sample."""
    if y is None:
        test = on_test_data(K, X)
        if not test.objective.has_targets:
            require_one_output_shape(test)
            shape = (test.samples, *test.objective.model.structure.output_shape)
            return Queries(shape, lambda run: output_rows(test, np.arange(run.start, run.stop)).to_dense().T)

    objective = on_test_data(K, X, y, K.objective.model.loss).objective
    if not each:
        return Queries((), lambda run: objective.gradient()[:, None])
    factors = _scales_alone(objective) / objective.model.scale**0.5
    return Queries((objective.sample_count,), partial(_scaled_rows, sample_gradients(objective), factors))


def _scaled_rows(A: ModelJacobian, factors: Array, run: slice) -> Array:
    rows = A.rows(np.arange(run.start, run.stop))
    return rows.scaled(A.xp.asarray(factors[run])).to_dense().T


def _scales_alone(objective: Objective) -> Array:
    """Return the scale of each sample's loss if it were the only one, such as one over its tokens."""
    model = objective.model
    if not model.is_mean:
        return np.full(objective.sample_count, model.scale)
    counts = []
    for panel, batch in zip(objective.jacobian.panels, objective.data, strict=True):
        assert batch.targets is not None
        shape = (1, *panel.model.structure.output_shape)
        counts += [model.loss.count(shape, batch.targets[i : i + 1]) for i in range(len(batch))]
    # A sample with no target that counts has no gradient either.
    return 1 / np.where(np.array(counts) > 0, counts, 1)
