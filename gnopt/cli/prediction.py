"""``gnopt predict``: a trained network's predictions for the rows of another file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import gnopt
from gnopt import nn
from gnopt.backend import Array
from gnopt.cli.experiment import Experiment
from gnopt.cli.loading import load
from gnopt.cli.output import PREDICTIONS
from gnopt.cli.readers import holds_arrays, read_array, stored_arrays
from gnopt.cli.remembered import dialect_to_predict
from gnopt.cli.report import Report
from gnopt.cli.table_data import stored_model
from gnopt.errors import InputError
from gnopt.nn.preparation import UnknownCells
from gnopt.sharing import require_same_files
from gnopt.tables.model import TableModel
from gnopt.tables.search import posterior_draws
from gnopt.text.frames import frame_in_memory, frame_to_predict
from gnopt.text.table import Table
from gnopt.text.writing import csv_bytes


def predict(experiment: Experiment, path: Path, report: Report) -> None:
    """Write predictions with standard deviations, or classes with probabilities, for new rows."""
    if experiment.model.module is not None:
        raise InputError("gnopt predict is for gnopt's own networks; call a PyTorch module from Python")
    files = [file for file in (path, experiment.model.weights) if file is not None]
    require_same_files(files, report.comm)
    with report.phase("load"):
        model, sample_shape = _model(experiment, report)
    with report.phase("read"), report.comm.together():
        X, unknown, remarks = _inputs(path, model.network, sample_shape, experiment)
    for remark in remarks:
        report.say("warning", remark)

    with report.phase("predict"):
        columns = report.comm.on_first(lambda: model.predictions(X, unknown))
    report.say("predictions", f"{len(X):,} rows of {path}, with the columns {', '.join(columns)}")
    report.results |= {"table": str(path), "rows": len(X), "warnings": remarks}
    report.attach(PREDICTIONS, csv_bytes(columns))


def _model(experiment: Experiment, report: Report) -> tuple[TableModel, tuple[int, ...] | None]:
    """The model, and the shape of its samples. One without error bars gets them from its training data."""
    with report.comm.together():
        model = stored_model(experiment.model.weights)
    if model is not None:
        return replace(model, network=model.network.beside(report.xp.empty(0))), model.network.sample_shape

    loaded = load(experiment, report.comm, report.xp)
    assert isinstance(loaded.net, nn.Network)
    loss = loaded.loss
    sample_shape = loaded.X.shape[1:]
    if loss != "squared":
        return TableModel(loaded.net, loss, 0.0), sample_shape
    posterior = gnopt.laplace(loaded.net, loaded.X, loaded.y, comm=report.comm)
    precision = posterior.prior_precision * posterior.noise**2
    draws = posterior_draws(loaded.net, loaded.X, precision, experiment.train.seed, report.comm)
    return TableModel(loaded.net, loss, 0.0, np.array(posterior.noise), draws), sample_shape


def _inputs(
    path: Path, net: nn.Network, sample_shape: tuple[int, ...] | None, experiment: Experiment
) -> tuple[Array, list[UnknownCells], list[str]]:
    """The network's inputs for a file's rows, the cells that training did not prepare for, and remarks."""
    preparation = net.preparation
    names = preparation.input_columns
    if holds_arrays(path):
        name = experiment.data.inputs_name if len(stored_arrays(path)) > 1 else None
        array = read_array(path, name, "data.inputs_name")
        if preparation.encodings is None:
            return preparation.inputs(array, sample_shape, net.dtype), [], []
        frame = frame_in_memory(array, names, str(path))
    elif names is None:
        raise InputError(f"the network has no record of its columns' names, so {path} must hold an array")
    else:
        frame = frame_to_predict(Table(path, dialect_to_predict(experiment), "predict", names), names)
    if len(frame) == 0:
        raise InputError(f"{path} has no rows of data")
    remarks = preparation.remarks(frame)
    X = preparation.features(frame, net.dtype).reshape(len(frame), *(sample_shape or [-1]))
    return X, preparation.unknown_cells(frame), remarks
