"""From a module, its data and a loss to their objective."""

from collections.abc import Callable
from typing import Any

from gnopt.backend import Array, namespace
from gnopt.curvature.batches import Batch, Batches
from gnopt.curvature.jacobian import ModelJacobian
from gnopt.curvature.model import Model, work_entries
from gnopt.curvature.objective import Objective
from gnopt.curvature.panel import Panel
from gnopt.device import limited_by
from gnopt.errors import InputError
from gnopt.matrices.base import checked_budget
from gnopt.memory import memory_share
from gnopt.parallel import Communicator
from gnopt.sources.pytorch.jacobian import ModuleJacobian
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.sources.pytorch.samples import loaders
from gnopt.sources.pytorch.samples.data import Data
from gnopt.sources.pytorch.samples.preparation import Preparation, examined_form
from gnopt.sources.pytorch.source import TorchSource

_GRAPH_PARTS = 3
"""By default, graphs may take a third of the memory. A module's are far larger than a small network's."""


class ModuleObjective(Objective):
    """Its batches may differ in shape, and are taken in turn."""

    jacobian: ModuleJacobian

    def _new_jacobian(self, data: Batches) -> ModelJacobian:
        return ModuleJacobian(self.model, data, self.memory_budget)

    def check_outputs(self) -> None:
        with self.comm.together():
            self.jacobian.require_sound_outputs(self.data)

    def stop_following(self) -> None:
        source = self.jacobian.source
        source.follows_module = False
        if source.watch is not None:
            source.watch.allow_rewriting()

    def in_float64(self) -> Objective:
        twin = super().in_float64()
        assert isinstance(twin, ModuleObjective)
        twin.jacobian.source.follows_module = self.jacobian.source.follows_module
        return twin

    @limited_by("memory_budget")
    def _sum_over_samples(self, term: Callable[[Panel, Batch], Array], shape: tuple[int, ...]) -> Array:
        total = self.model.xp.zeros(shape, self.model.dtype)

        def own_sum() -> Array:
            for panel, batch in zip(self.jacobian.current_panels(), self.data, strict=True):
                total[...] += term(panel, batch)
            return total

        return self.comm.sum_of(own_sum, like=total)


def module_objective(
    module: Any,
    data: Any,
    y: Any,
    loss: Any,
    reduction: str,
    weights_for: Callable[[int, Any], Array | None],
    ranks: Communicator,
    memory_budget: int | None,
    checks_outputs: bool = True,
) -> ModuleObjective:
    """Return the objective, on a snapshot of the module and the data. Collective.

    In the module's place may stand the source of another objective, which is neither copied nor examined.
    """
    is_known = isinstance(module, TorchSource)
    with loaders.random_states_kept():
        with ranks.together():
            source = module.for_other_samples() if is_known else TorchSource(module)
            xp = namespace(source.parameters)
            memory_budget = _checked_budget(memory_budget, xp)
            given = Data(data, y, source.module, ranks, memory_budget)
            given.weigh(weights_for(given.count, xp))
        given.take_own_share()
        example = common_example(given.example, ranks)

        with ranks.validating() as same:
            with exact_arithmetic():
                form = examined_form(source, example, None if is_known else module)
                formed = form(example)
                structure = source.structure(formed.inputs.shape[1:])
                loss = form.conventions.loss_for(loss, formed, reduction)
            model = Model(source, structure, loss, 1, work_entries(xp, memory_budget))
            preparation = Preparation(model, source, form, memory_budget)
            samples = preparation.batches(given, example)
            count = preparation.counted(samples)
            if ranks.size > 1:
                same["weights"] = source.parameters
                same["layers"] = source.identity(())["architecture"]
                same["losses"] = (model.loss.identity(), reduction)

        _share_structures(source, ranks)
        sample_count = ranks.total(samples.sample_count)
        model = model.reduced(reduction, ranks.total(count), sample_count)
        objective = ModuleObjective(model, samples, sample_count, ranks, memory_budget)
        if checks_outputs:
            objective.check_outputs()
    return objective


def _checked_budget(memory_budget: int | None, xp: Any) -> int:
    if memory_budget is None:
        return memory_share(xp) // _GRAPH_PARTS
    return checked_budget(memory_budget, xp)


def common_example(own: Batch | None, ranks: Communicator) -> Batch:
    """All ranks examine the same samples, so that they find the same layers, even if they have none."""
    examples = [example for example in ranks.gather(own) if example is not None]
    if not examples:
        raise InputError("X has no samples")
    if len({(example.targets is None, example.weights is None) for example in examples}) > 1:
        raise InputError("some ranks have targets or sample_weights and others do not")
    return max(examples, key=len)


def _share_structures(source: TorchSource, ranks: Communicator) -> None:
    source.structures.update(ranks.merge(source.structures))
    if len(source.structures) > 1:
        # A layer that is used once on the example may be used more often on others.
        source.grids = [grid._replace(is_plain=False) for grid in source.grids]
