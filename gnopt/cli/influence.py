"""``gnopt influence``: the training rows, ranked by how much the fit leans on each to predict it."""

from typing import Any

import numpy as np

import gnopt
from gnopt import nn
from gnopt.backend import Array, to_host
from gnopt.cli.loading import Loaded
from gnopt.cli.output import INFLUENCE
from gnopt.cli.report import Report
from gnopt.cli.table_data import stored_model
from gnopt.errors import InputError
from gnopt.tables.model import named_columns, outputs_of, probabilities
from gnopt.tensors import as_array
from gnopt.text.columns import Columns
from gnopt.text.writing import csv_bytes

_ROWS_SHOWN = 10


def influence(loaded: Loaded, report: Report) -> None:
    """Rank the training rows by their self-influence. Wrong targets and odd inputs come first."""
    damping = _damping(loaded)
    comm = loaded.comm
    with report.phase("influence"):
        own_scores = gnopt.self_influence(
            loaded.model,
            loaded.X,
            loaded.y,
            loss=loaded.loss,
            damping=damping,
            comm=comm,
            memory_budget=loaded.experiment.model.memory_budget,
        )
    scores = comm.join(to_host(as_array(own_scores)))
    rows = _row_numbers(loaded, len(scores))
    columns = named_columns([("row", rows), ("self_influence", scores), *_targets_and_predictions(loaded)])
    order = np.argsort(-scores, kind="stable")
    ranked = {name: column[order] for name, column in columns.items()}

    report.say("influence", f"of {len(scores):,} rows, at a damping of {damping:.3g}")
    lines = []
    for place in range(min(_ROWS_SHOWN, len(scores))):
        lines.append(", ".join(f"{name} {_shown(column[place])}" for name, column in ranked.items()))
    report.say("suspicious", "\n".join(lines))
    report.results |= {"damping": damping, "suspicious_rows": ranked["row"][:_ROWS_SHOWN].tolist()}
    report.attach(INFLUENCE, csv_bytes(ranked))


def _damping(loaded: Loaded) -> float:
    """The weight decay of the training, which is the λ of its own optimum, or else ``solve.damping``."""
    experiment = loaded.experiment
    stored = stored_model(experiment.model.weights)
    weight_decay = experiment.train.weight_decay if stored is None else stored.weight_decay
    damping = weight_decay or experiment.solve.damping
    if not damping:
        raise InputError("the model was trained without weight decay, so set solve.damping, as to 1e-3")
    return damping


def _row_numbers(loaded: Loaded, count: int) -> Array:
    """As a spreadsheet counts the rows of a table, header included. Other samples count from 0."""
    if loaded.table is not None:
        return loaded.table.frame.rows
    if isinstance(loaded.data.source, Columns):
        return np.array([row.number for row in loaded.data.source.table.rows()][:count])
    return np.arange(count)


def _targets_and_predictions(loaded: Loaded) -> list[tuple[str, Array]]:
    """For each target of a table, the rows' own values and the network's."""
    table = loaded.table
    if table is None or not isinstance(loaded.net, nn.Network):
        return []
    preparation = table.preparation
    outputs = outputs_of(loaded.net, table.X)
    if preparation.classes is None:
        given = table.targets
        predicted = preparation.targets(outputs)
    else:
        classes = np.array(preparation.classes)
        given = classes[table.y.astype(int).reshape(-1, 1)]
        predicted = classes[probabilities(outputs).argmax(axis=1, keepdims=True)]
    columns = []
    for k, name in enumerate(preparation.target_columns or []):
        columns += [(name, given[:, k]), (f"{name}_predicted", predicted[:, k])]
    return columns


def _shown(value: Any) -> str:
    if isinstance(value, np.floating):
        return f"{value:.6g}"
    return repr(value.item())
