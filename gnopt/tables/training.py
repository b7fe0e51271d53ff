"""``train_table``: from a raw table to a model that predicts with error bars."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gnopt.checks import one_of, positive_number, whole_number
from gnopt.errors import InputError
from gnopt.losses.standard import LOSSES
from gnopt.nn.layers import GELU, Dense, Layer, ReLU, Tanh
from gnopt.nn.network import Network
from gnopt.nn.sequential import Sequential
from gnopt.parallel import Communicator, communicator
from gnopt.problems.training import train
from gnopt.tables.calibration import Classification, Regression
from gnopt.tables.learning import Choices
from gnopt.tables.model import TableModel, outputs_of, probabilities
from gnopt.tables.samples import Samples, learnt_samples, used_places
from gnopt.tables.search import Search, posterior_draws, search
from gnopt.text.frames import Frame, frame_in_memory, is_path, opened_table, read_frame

_ACTIVATIONS: dict[str, Callable[[], Layer]] = {"gelu": GELU, "tanh": Tanh, "relu": ReLU}


def train_table(
    data: Any,
    target_columns: str | Sequence[str],
    *,
    hidden: Sequence[int] = (16,),
    activation: str = "tanh",
    loss: str | None = None,
    input_columns: str | Sequence[str] = (),
    ignore_columns: str | Sequence[str] = (),
    text_columns: str | Sequence[str] = (),
    classes: Sequence[Any] = (),
    date_format: str | None = None,
    logarithms: bool | None = None,
    dialect: Mapping[str, Any] | None = None,
    weight_decay: float | None = None,
    max_iterations: int | None = None,
    comm: Any = None,
    seed: int = 0,
) -> TableModel:
    """Fit a perceptron with these ``hidden`` widths to a raw table. Text targets make it a classifier.

    ``data`` is the path of a CSV file, a dictionary of columns, a data frame or a list of rows. Numbers are
    standardised, text and dates are encoded, and gaps are filled and flagged, as learnt from these rows.
    The inputs are ``input_columns``, or else all but the targets and ``ignore_columns``.

    ``text_columns`` hold categories even if they look like numbers, and ``classes`` lists a target's labels.
    ``date_format`` is for ``strptime``. ``logarithms`` allows that scale for skewed columns and far tails,
    and is on unless ``hidden`` is empty, which makes a linear model.
    ``dialect`` says how a file is written, as in ``{"decimal": ","}``, where the file leaves that in doubt.
    The ``weight_decay`` and ``max_iterations`` are chosen by cross-validation unless they are given.
    With ``comm``, every rank passes the whole table.
    """
    ranks = communicator(comm)
    options: dict[str, Any] = {"seed": seed}
    with ranks.validating() as same:
        if weight_decay is not None:
            options["weight_decay"] = positive_number(weight_decay, "weight_decay", or_zero=True)
        if max_iterations is not None:
            options["max_iterations"] = whole_number(max_iterations, "max_iterations", 0)
        if loss is not None:
            one_of(loss, LOSSES, "loss")
        choices = Choices(
            target_columns=_names(target_columns),
            input_columns=_names(input_columns),
            ignore_columns=_names(ignore_columns),
            text_columns=_names(text_columns),
            classes=_names(classes),
            loss=loss,
            date_format=date_format,
            logarithms=bool(hidden) if logarithms is None else logarithms,
        )
        samples = learnt_samples(_training_frame(data, choices, dialect), choices, np.float64)
        layers = perceptron(samples.X.shape[1], hidden, samples.output_count, activation)
        start = Sequential(*layers, seed=seed).with_preparation(samples.preparation)
        same.update(tables=samples.X, targets=samples.y, networks=start.parameters, settings=options)

    found = search(start, samples, options, ranks)
    own = ranks.share(len(samples.X))
    run = train(found.start, samples.X[own], samples.y[own], samples.loss, comm=ranks, **found.options)
    return finished_model(run.network, samples, found, ranks)


def perceptron(inputs: int, hidden: Sequence[int], outputs: int, activation: str) -> list[Layer]:
    """Return the layers of a network with these widths."""
    make_activation = _ACTIVATIONS[one_of(activation, _ACTIVATIONS, "activation")]
    if not isinstance(hidden, list | tuple):
        raise InputError(f"hidden must be a list of widths, such as [16], not {hidden!r}")
    widths = [inputs, *(whole_number(width, "a width in hidden") for width in hidden), outputs]
    layers: list[Layer] = []
    for width, next_width in itertools.pairwise(widths):
        layers += [Dense(width, next_width), make_activation()]
    return layers[:-1]


def finished_model(network: Network, samples: Samples, found: Search, comm: Communicator) -> TableModel:
    """Return the model of a network that has been trained on all the samples. Collective."""
    weight_decay = found.options["weight_decay"]
    draws = None
    if samples.loss == "squared":
        own_rows = samples.X[comm.share(len(samples.X))]
        draws = posterior_draws(network, own_rows, weight_decay * len(samples.X), found.options["seed"], comm)
    scores = found.held_out.scores()
    return TableModel(network, samples.loss, weight_decay, found.noise, draws, samples.notes, scores)


def evaluation(model: TableModel, samples: Samples) -> Regression | Classification:
    """Return how the model does on these samples."""
    if model.loss != "squared":
        return Classification(samples.y.ravel(), probabilities(outputs_of(model.network, samples.X)))
    names = samples.preparation.target_columns or []
    return Regression(names, samples.targets, *model.means_and_deviations(samples.X))


def _training_frame(data: Any, choices: Choices, dialect: Mapping[str, Any] | None) -> Frame:
    if not is_path(data):
        frame = frame_in_memory(data)
        return frame.only(used_places(frame.names, choices, frame.source))
    table = opened_table(data, [*choices.input_columns, *choices.target_columns], dialect)
    return read_frame(table, used_places(table.names, choices, str(table.path)))


def _names(names: Any) -> list[str]:
    if isinstance(names, str | int):
        return [str(names)]
    return [str(name) for name in names]
