"""An experiment's rows for a network that is sized from its table, or that prepares its columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gnopt import nn
from gnopt.cli.data import Share
from gnopt.cli.experiment import Data, Experiment, Model
from gnopt.cli.readers import holds_arrays, read_array
from gnopt.cli.remembered import remembered_data, trained_preparation, validation_data
from gnopt.errors import InputError
from gnopt.parallel import Communicator
from gnopt.problems.module_file import is_module_file
from gnopt.tables.learning import Choices
from gnopt.tables.model import TableModel, stored_table_model
from gnopt.tables.samples import Samples, learnt_samples, prepared_samples, used_places
from gnopt.text.cells import Cells
from gnopt.text.columns import Columns, other_columns, require_paired_rows
from gnopt.text.frames import Frame, frame_in_memory, read_frame
from gnopt.text.table import Table

_KEYS_OF_PREPARATION = ("text_columns", "date_format", "logarithms")


def is_for_table(experiment: Experiment) -> bool:
    """Whether the network is sized from its data, or has them prepared."""
    return experiment.model.hidden is not None or _is_prepared(experiment)


def training_samples(experiment: Experiment) -> Samples | None:
    """All the training rows, or None unless the experiment ``is_for_table``."""
    model = experiment.model
    is_prepared = _is_prepared(experiment)
    unused = [key for key in _KEYS_OF_PREPARATION if key in experiment.data.model_fields_set]
    if unused and not is_prepared:
        raise InputError(f"data.{unused[0]} is for the preparation of a table; set data.prepare = true")
    if not is_for_table(experiment):
        return None
    if model.module is not None:
        raise InputError("data.prepare is for model.hidden or model.layers, not for a PyTorch module")

    data = remembered_data(experiment)
    trained = trained_preparation(model.weights)
    if trained.encodings is not None:
        return _samples_like(data, trained, _trained_loss(model, trained), model.dtype, "data")

    loss = model.loss if "loss" in model.model_fields_set else None
    frame, targets = _frame(data, "data")
    choices = Choices(
        target_columns=targets,
        input_columns=data.input_columns,
        text_columns=data.text_columns,
        classes=data.classes,
        loss=loss,
        date_format=data.date_format,
        logarithms=bool(model.hidden) if data.logarithms is None else data.logarithms,
    )
    raw = None if is_prepared else nn.Preparation(data.divide_by)
    return learnt_samples(frame, choices, model.dtype, raw)


def validation_samples(experiment: Experiment, training: Samples) -> Samples:
    assert experiment.validation is not None
    data = validation_data(experiment.validation, experiment.data, training.preparation)
    return _samples_like(data, training.preparation, training.loss, experiment.model.dtype, "validation")


def share_of(samples: Samples, comm: Communicator) -> Share:
    own = comm.share(len(samples.X))
    return Share(samples.X[own], samples.y[own], samples.preparation)


def require_fit(net: nn.Network, samples: Samples) -> None:
    """Refuse listed layers, or saved weights, of other widths than the prepared table has."""
    width = samples.X.shape[1]
    takes_them = net.sample_shape == (width,)
    if not takes_them or net(np.zeros((1, width))).shape[1:] != (samples.output_count,):
        raise InputError(
            f"{samples.frame.source} gives {width} inputs and {samples.output_count} outputs once it is "
            f"prepared, which do not fit {net}; model.hidden takes both widths from the table"
        )


def stored_model(weights: Path | None) -> TableModel | None:
    """The model of a table that a file of weights holds, if it does."""
    if weights is None or trained_preparation(weights).target_columns is None or is_module_file(weights):
        return None
    return stored_table_model(weights)


def _trained_loss(model: Model, trained: nn.Preparation) -> str:
    """The loss of the network in ``model.weights``: its own, the experiment's, or the one for its targets."""
    stored = stored_model(model.weights)
    if stored is not None:
        return stored.loss
    if trained.classes and "loss" not in model.model_fields_set:
        return "cross_entropy"
    return model.loss


def _is_prepared(experiment: Experiment) -> bool:
    weights = experiment.model.weights
    prepare = experiment.data.prepare
    trained = trained_preparation(weights)
    if trained == nn.Preparation():
        return experiment.model.hidden is not None if prepare is None else prepare
    was_prepared = trained.encodings is not None
    if prepare not in (None, was_prepared):
        raise InputError(f"data.prepare is {str(prepare).lower()}, but {weights} was trained otherwise")
    return was_prepared


def _samples_like(data: Data, trained: nn.Preparation, loss: str, dtype: str, section: str) -> Samples:
    """Columns are found by the names that training knew. Only targets in a file of their own may differ."""
    update = {"input_columns": trained.input_columns, "ignore_columns": [], "text_columns": []}
    if data.targets_file == data.inputs and not holds_arrays(data.inputs):
        update["target_columns"] = trained.target_columns
    frame, targets = _frame(data.model_copy(update=update), section)
    known = trained.target_columns or []
    if len(targets) != len(known):
        raise InputError(f"{data.targets_file} has {len(targets)} targets, but the model has {len(known)}")
    frame = replace(frame, names=frame.names[: -len(known)] + known)
    return prepared_samples(frame, trained, loss, dtype)


def _frame(data: Data, section: str) -> tuple[Frame, list[str]]:
    """The inputs' columns followed by the targets', and the names of those."""
    if data.is_from_python or data.targets == "inputs":
        raise InputError("model.hidden and data.prepare need inputs and targets in files; list model.layers")
    if data.targets is None and not data.target_columns:
        raise InputError(f"the key {section}.target_columns is missing")
    if isinstance(data.targets, Path) and not data.targets.exists():
        raise InputError(
            f"{data.targets} does not exist; to name a column of the table, set {section}.target_columns"
        )

    has_own_targets = data.targets_file == data.inputs and not holds_arrays(data.inputs)
    own_targets = data.target_columns if has_own_targets else []
    choices = Choices(own_targets, data.input_columns, data.ignore_columns, data.text_columns)
    table = None
    if holds_arrays(data.inputs):
        frame = _array_frame(data.inputs, data.inputs_name, f"{section}.inputs_name")
        frame = frame.only(used_places(frame.names, choices, frame.source))
    else:
        table = Table(data.inputs, data, section, [*data.input_columns, *own_targets])
        frame = read_frame(table, used_places(table.names, choices, str(data.inputs)), data.samples)

    if has_own_targets:
        targets = frame.names[len(frame.names) - len(own_targets) :]
    else:
        others = _targets_frame(data, section, table)
        if len(others[: data.samples]) != len(frame[: data.samples]):
            raise InputError(
                f"{others.source} has {len(others):,} rows, but {frame.source} has {len(frame):,}"
            )
        targets = others.names
        frame = frame[: data.samples]
        frame = replace(
            frame, names=frame.names + targets, columns=frame.columns + others[: data.samples].columns
        )
    if len(frame) < (data.samples or 0):
        raise InputError(f"{data.inputs} has {len(frame):,} samples, but {data.samples:,} or more are needed")
    return frame, targets


def _targets_frame(data: Data, section: str, inputs: Table | None) -> Frame:
    """The targets that are not among the inputs' columns."""
    if holds_arrays(data.targets_file):
        if data.target_columns:
            raise InputError(
                f"{data.targets_file} is not a table, so {section}.target_columns does not apply"
            )
        frame = _array_frame(data.targets_file, data.targets_name, f"{section}.targets_name")
        return replace(frame, names=[f"output_{name}" for name in frame.names])

    table = Table(data.targets_file, data, section, data.target_columns)
    positions = table.positions(data.target_columns, "target_columns") or other_columns(table, [])
    if inputs is not None:
        require_paired_rows(Columns(inputs, []), Columns(table, positions))
    frame = read_frame(table, positions, data.samples)
    if table.header is None:  # The inputs' columns are called 1, 2, … too.
        return replace(frame, names=[f"output_{name}" for name in frame.names])
    return frame


def _array_frame(path: Path, name: str | None, setting: str) -> Frame:
    """A file's array, with each sample flattened into columns that are called 1, 2, …"""
    array = read_array(path, name, setting)
    if array.ndim == 1:
        return Frame(str(path), ["1"], [Cells.of(array)], np.arange(len(array)))
    return frame_in_memory(array, source=str(path))
