"""Reading new data as a model's training data was read: the same scale, columns and classes."""

from pathlib import Path
from typing import Any

from gnopt.cli.experiment import Data, Experiment
from gnopt.cli.readers import holds_arrays, read_metadata
from gnopt.errors import FormatError, InputError
from gnopt.nn.preparation import Preparation
from gnopt.nn.saved import MODULE_FORMAT, stored_preparation
from gnopt.problems import module_file
from gnopt.storage import is_of_format, parse_document
from gnopt.text.dialect import Dialect
from gnopt.text.names import folded

_INHERITED_KEYS = ("target_columns", "separator", "decimal", "thousands", "header", "row_names", "encoding")
"""Validation tables are taken to be written like the training table, but to have their own titles."""


def remembered_data(experiment: Experiment) -> Data:
    """The data's settings, completed from what the file in ``model.weights`` records of its training."""
    data = experiment.data
    weights = experiment.model.weights
    if data.is_from_python:
        return data
    trained = trained_preparation(weights)

    if trained.divide_by is not None:
        if "divide_by" in data.model_fields_set and data.divide_by != trained.divide_by:
            raise InputError(
                f"data.divide_by is {data.divide_by:g}, but {weights} was trained with "
                f"{trained.divide_by:g}; leave the key out, and give raw values like those of its training"
            )
        data = data.model_copy(update={"divide_by": trained.divide_by})
    return _with_trained_names(data, trained, "data")


def trained_preparation(weights: Path | None) -> Preparation:
    """What a file of weights records of its training data, which may be nothing."""
    document = None if weights is None else read_metadata(weights).get("gnopt")
    if document is None:
        return Preparation()
    return _preparation_in(document, str(weights))


def _preparation_in(document: str, source: str) -> Preparation:
    if not is_of_format(document, MODULE_FORMAT, source):
        return stored_preparation(document, source)
    run = parse_document(document, source, MODULE_FORMAT, module_file.VERSION).get("run")
    if not isinstance(run, dict):
        raise FormatError(f"{source} is damaged: it lacks 'run'")
    return Preparation.from_record(run.get("preparation", {}), source)


def validation_data(validation: Data, training: Data, trained: Preparation) -> Data:
    """The validation data's settings, completed from those of the training data."""
    if training.is_from_python:
        return validation
    inherited: dict[str, Any] = {"divide_by": trained.divide_by}
    if not holds_arrays(training.inputs) and not holds_arrays(validation.inputs):
        for key in _INHERITED_KEYS:
            if key in training.model_fields_set:
                inherited[key] = getattr(training, key)
    for key in validation.model_fields_set:
        inherited.pop(key, None)
    return _with_trained_names(validation.model_copy(update=inherited), trained, "validation")


def dialect_to_predict(experiment: Experiment) -> Dialect:
    """How new rows are written: as [predict] says, or else like the training table."""
    # A prediction for a total harms nothing, and a grid of new inputs may well hold its own mean.
    settings: dict[str, Any] = {"totals": "keep"}
    settings |= experiment.data.model_dump(
        include=set(_INHERITED_KEYS) - {"target_columns"}, exclude_unset=True
    )
    return Dialect.model_validate(settings | experiment.predict.model_dump(exclude_unset=True))


def _with_trained_names(data: Data, trained: Preparation, section: str) -> Data:
    """Listed columns and classes may have other names than in training, but may not change places."""
    for key in ("input_columns", "target_columns", "classes"):
        listed = [folded(name) for name in getattr(data, key)]
        known = [folded(name) for name in getattr(trained, key) or []]
        if listed != known and sorted(listed) == sorted(known):
            raise InputError(
                f"{section}.{key} is {getattr(data, key)}, "
                f"but the model was trained with {getattr(trained, key)}"
            )

    changes = {}
    if trained.input_columns and not data.input_columns and _is_table(data.inputs):
        changes["input_columns"] = trained.input_columns
    if trained.classes and not data.classes and _is_table(data.targets_file):
        changes["classes"] = trained.classes
    # Outputs that are columns of a file of their own must be found by name too. A single one cannot move.
    has_several_targets = len(trained.target_columns or []) > 1
    has_own_file = isinstance(data.targets, Path)
    if has_several_targets and has_own_file and not data.target_columns and _is_table(data.targets_file):
        changes["target_columns"] = trained.target_columns or []
    return data.model_copy(update=changes)


def _is_table(path: Path) -> bool:
    return path.exists() and not holds_arrays(path)
