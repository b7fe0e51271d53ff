"""What both ways of training need: the objective, its validation loss, and its checkpoint."""

from pathlib import Path
from typing import Any

from gnopt.curvature.objective import Objective
from gnopt.errors import InputError
from gnopt.models import make_objective, on_other_samples
from gnopt.problems.checkpoint import Checkpoint, ModuleCheckpoint, NetworkCheckpoint
from gnopt.problems.training.request import Request


def training_objective(request: Request, **options: Any) -> Objective:
    """Return the mean loss on the training samples. The ``options`` are those of ``make_objective``."""
    return make_objective(
        request.net,
        request.X,
        request.y,
        request.loss,
        sample_weights=request.sample_weights,
        comm=request.comm,
        memory_budget=request.memory_budget,
        **options,
    )


def validation_objective(training: Objective, validation: tuple[Any, Any] | None) -> Objective | None:
    if validation is None:
        return None
    X, y = validation
    try:
        held_out = on_other_samples(training, X, y, training.model.loss, training.comm, memory_budget=0)
        held_out.require_targets("the targets y are missing")
    except InputError as error:
        raise InputError(f"in the validation data: {error}") from None
    return held_out


def checkpoint_of(
    start: Objective, held_out: Objective | None, path: Path, settings: dict[str, str]
) -> Checkpoint:
    """Return the checkpoint of the run that starts from this objective. Collective."""
    origin = _origin(start, held_out) | settings
    source: Any = start.model.source
    if start.is_of_module:
        from gnopt.sources.pytorch.copying import frozen_digest  # It imports PyTorch.

        return ModuleCheckpoint(
            path, origin, source.layout, frozen_digest(source.module, source.layout.shapes)
        )
    first_batch = start.data[0] if len(start.data) else start.data.empty
    return NetworkCheckpoint(path, origin, source.model, first_batch.inputs)


def _origin(start: Objective, held_out: Objective | None) -> dict[str, str]:
    """Return what identifies a run, so that no other resumes from its checkpoint."""

    def samples_with_targets(objective: Objective) -> str:
        return f"{objective.comm.total(objective.data.identity()):x}"

    origin = start.origin()
    origin["starting weights"] = origin.pop("weights")
    origin["data"] = samples_with_targets(start)
    origin["validation data"] = "" if held_out is None else samples_with_targets(held_out)
    return origin
