"""The weights for the commands that do not train: the named ones, else trained ones, else random."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gnopt import nn
from gnopt.cli.experiment import Experiment
from gnopt.cli.networks import built_network, with_widths
from gnopt.cli.output import CHECKPOINT, MODEL, OutputFolder
from gnopt.errors import InputError
from gnopt.problems.checkpoint import read_stored
from gnopt.problems.module_file import is_module_file
from gnopt.storage import is_present

_PROBE_SCALES = (0.1, 1, 10)
"""Small inputs tell apart layers that saturate, and large ones those that agree near zero."""

_PROBE_RTOL = 1e-9
"""The same layers agree to rounding in float64."""


class Weights(NamedTuple):
    """``experiment`` names the chosen file in ``model.weights``. ``description`` tells the user why."""

    experiment: Experiment
    description: str


def chosen_weights(experiment: Experiment, folders: Sequence[Path], allows_untrained: bool) -> Weights:
    """Choose the weights. The first of ``folders`` in which training has begun supplies trained ones."""
    folder = next(filter(_holds_training, folders), None)
    model = experiment.model
    if model.weights is not None:
        description = f"{model.weights}, from model.weights"
        if folder is not None and model.weights.resolve().parent != folder.resolve():
            description += f", and not those that were trained in {folder}"
        return Weights(experiment, description)
    way_out = ", or give --untrained for a random start" if allows_untrained else ""
    if folder is None and not allows_untrained and model.module is None:
        raise InputError(f"{experiment.output} holds no trained model; run gnopt train, or set model.weights")
    if folder is None and model.module is not None:
        return Weights(experiment, f"as {model.module.name} gives them, with model.seed = {model.seed}")
    if folder is None:
        return Weights(experiment, f"random and untrained, from model.seed = {model.seed}")

    if _is_unfinished(folder):
        raise InputError(
            f"the training in {folder} has not finished; let gnopt train complete it, "
            f"or set model.weights to its {CHECKPOINT}{way_out}"
        )
    path = folder / MODEL
    trained = experiment.model_copy(update={"model": model.model_copy(update={"weights": path})})
    # A module is compared with its file once it has been built.
    if is_module_file(path) != (model.module is not None):
        raise InputError(f"{path} was trained with another model; train this in another output{way_out}")
    if model.module is None and not _has_these_layers(path, trained):
        key = "model.layers" if model.hidden is None else "model.hidden or activation"
        raise InputError(f"{path} was trained with other {key}; train these in another output{way_out}")
    description = f"{path}, trained by gnopt train"
    record = OutputFolder(folder, "train").record("train")
    if record is not None:
        changed = _changed_keys(record["settings"], experiment.model_dump(mode="json"))
        if changed:
            description += f" with other {', '.join(changed)}"
    return Weights(trained, description)


def _holds_training(folder: Path) -> bool:
    return is_present(folder / MODEL) or is_present(folder / CHECKPOINT)


def _is_unfinished(folder: Path) -> bool:
    """Whether training has gone on since the model was written, or has yet to write one.

    Only the files' content counts, because copying a folder changes their times.
    """
    if not is_present(folder / MODEL):
        return True
    if not is_present(folder / CHECKPOINT):
        return False
    latest, run, _ = read_stored(folder / CHECKPOINT)
    if run is None or np.array_equal(latest, read_stored(folder / MODEL).parameters):
        return False

    # Either training went on, or it finished and the user put another model in its place, such as the best.
    record = OutputFolder(folder, "train").record("train")
    if record is None or record["results"].get("status") == "interrupted":
        return True
    return record["results"].get("training") != run.get("state", {}).get("history")


def _has_these_layers(path: Path, experiment: Experiment) -> bool:
    """Whether the experiment's layers, given the saved weights, compute what the saved network does."""
    saved = nn.load(path)
    saved = saved.with_parameters(saved.parameters.astype(np.float64))
    assert saved.sample_shape is not None
    sample = np.random.default_rng(0).standard_normal(saved.sample_shape)
    probes = np.multiply.outer(_PROBE_SCALES, sample)
    wanted = saved(probes)
    model = with_widths(experiment.model, sample.size, wanted[0].size)
    described = built_network(model.model_copy(update={"weights": None, "dtype": "float64"}))
    try:
        found = described.with_parameters(saved.named_parameters())(probes)
    except InputError:
        return False
    tolerance = _PROBE_RTOL * abs(wanted).max()
    return found.shape == wanted.shape and bool(abs(found - wanted).max() <= tolerance)


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The settings that bear on training, and that differ between two records."""
    changed = []
    for section in ("model", "data", "train"):
        for key, earlier in then.get(section, {}).items():
            if key != "memory_budget" and _comparable(earlier) != _comparable(now[section].get(key)):
                changed.append(f"{section}.{key}")
    return changed


def _comparable(value: Any) -> Any:
    """A recorded path depends on the folder from which the command was run, but its last part does not."""
    if isinstance(value, str):
        return Path(value).name
    return value
