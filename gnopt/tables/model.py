"""A network that takes raw tables, and gives predictions with error bars, or classes with probabilities.

A regression's standard deviation is noise·√(1 + h), in the standardised units of its target. The leverage
h = JΛ⁻¹Jᵀ, for Λ = K + αI, is the variance of the Laplace posterior at a noise of 1. It is taken as the mean
of (Jδ)² over some draws δ from N(0, Λ⁻¹), so a model needs neither its training rows nor a p × p factor.
A cell that training did not prepare for adds the variance of the prediction over what it may stand for.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from gnopt.backend import Array, batches, to_host
from gnopt.errors import FormatError, InputError
from gnopt.models import gauss_newton
from gnopt.nn.network import Network
from gnopt.nn.preparation import UnknownCells
from gnopt.nn.saved import network_bytes, read_network
from gnopt.storage import PathLike, array_digest, write_bytes
from gnopt.text.frames import new_frame

FORMAT = "gnopt-table-model"
VERSION = 1

DRAWS = 64
"""They give √h to about 9%, and h is usually the smaller part of a variance."""

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class TableModel:
    """A ``network`` with its preparation, and what its error bars need.

    ``weight_decay`` is the one that it was trained with. For a regression, ``noise`` has a standard deviation
    for each output, and ``draws`` has vectors δ as its rows. ``notes`` say what training did with the table,
    and ``held_out`` has the scores on rows that a fit had not seen.
    """

    network: Network
    loss: str
    weight_decay: float
    noise: Array | None = field(default=None, repr=False)
    draws: Array | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    held_out: dict[str, Any] = field(default_factory=dict)

    def predict(self, data: Any, *, dialect: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Columns with an entry for each row: ``TARGET`` and ``TARGET_sd``, or ``TARGET`` and ``p_CLASS``.

        ``data`` and ``dialect`` are as for ``train_table``. Columns are found by name; others are ignored.
        A category that training never saw, or a gap where it saw none, gives a warning and a wider ``_sd``.
        """
        preparation = self.network.preparation
        frame = new_frame(data, preparation.input_columns or [], dialect)
        for remark in preparation.remarks(frame):
            warnings.warn(remark, stacklevel=2)
        X = preparation.features(frame, self.network.dtype)
        return self.predictions(X, preparation.unknown_cells(frame))

    def predictions(self, X: Array, unknown: Sequence[UnknownCells] = ()) -> dict[str, Array]:
        """The same columns, for inputs that are already prepared."""
        outputs = outputs_of(self.network, X)
        preparation = self.network.preparation
        names = preparation.target_columns or [f"output_{k + 1}" for k in range(outputs.shape[1])]
        columns: list[tuple[str, Array]] = []
        if self.loss == "squared":
            means, deviations = self.means_and_deviations(X, unknown)
            for name, mean, deviation in zip(names, means.T, deviations.T, strict=True):
                columns += [(name, mean), (f"{name}_sd", deviation)]
        elif self.loss == "binary_cross_entropy" and outputs.shape[1] > 1:  # Each output has its own label.
            columns += [(f"p_{name}", expit(logits)) for name, logits in zip(names, outputs.T, strict=True)]
        else:
            chances = probabilities(outputs)
            classes = preparation.classes or [str(k) for k in range(chances.shape[1])]
            target = names[0] if len(preparation.target_columns or []) == 1 else "class"
            columns.append((target, np.array(classes)[chances.argmax(axis=1)]))
            columns += [(f"p_{name}", chance) for name, chance in zip(classes, chances.T, strict=True)]
        return named_columns(columns)

    def means_and_deviations(self, X: Array, unknown: Sequence[UnknownCells] = ()) -> tuple[Array, Array]:
        """A regression's predictions for prepared inputs, as two arrays of shape (rows, targets)."""
        assert self.noise is not None, "only a regression has error bars"
        assert self.draws is not None
        outputs = outputs_of(self.network, X)
        spread = spreads(self.network, outputs, leverages(self.network, self.draws, X))
        means = self.network.preparation.targets(outputs)
        deviations = self.noise * spread
        for cells in unknown:
            doubt = self._doubt(cells, X[cells.rows], means[cells.rows])
            deviations[cells.rows] = np.hypot(deviations[cells.rows], doubt)
        return means, deviations

    def _doubt(self, cells: UnknownCells, X: Array, means: Array) -> Array:
        """Return the root mean square change of the predictions when a column takes its known values.

        X is a copy of the inputs in the rows of the ``cells``, and is overwritten.
        """
        variances = np.zeros_like(means)
        for features, chance in zip(*cells.encoding.alternatives(), strict=True):
            X[:, cells.features] = features
            changes = self.network.preparation.targets(outputs_of(self.network, X)) - means
            variances += chance * changes**2
        return np.sqrt(variances)

    def save(self, path: PathLike) -> None:
        """Write one file, which ``load_table_model`` reads, and ``nn.load`` too."""
        write_bytes(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {}
        if self.loss == "squared":
            arrays = {"/noise": self.noise, "/draws": self.draws}
        content = {"format": FORMAT, "version": VERSION, "sha256": _digests(arrays)}
        content |= {name: getattr(self, name) for name in ("loss", "weight_decay", "notes", "held_out")}
        return network_bytes(self.network, self.network.sample_shape or (), content, arrays)


def load_table_model(path: PathLike) -> TableModel:
    """Read what ``TableModel.save`` wrote, or the model that ``gnopt train`` made of a table."""
    model = stored_table_model(path)
    if model is None:
        raise FormatError(f"{path} holds a network, but no model of a table; nn.load reads it")
    return model


def stored_table_model(path: PathLike) -> TableModel | None:
    """Return None if the file is that of a plain network."""
    network, content, arrays = read_network(path)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    if content.get("version") != VERSION:
        raise FormatError(
            f"{path} has unknown {FORMAT} version {content.get('version')!r}; "
            f"this gnopt reads version {VERSION}"
        )
    if content.get("sha256") != _digests(arrays):
        raise FormatError(f"{path} has been altered: its error bars do not match their checksums")
    try:
        fields = {name: content[name] for name in ("loss", "weight_decay", "notes", "held_out")}
        if content["loss"] == "squared":
            fields |= {"noise": arrays["/noise"], "draws": arrays["/draws"]}
    except KeyError as error:
        raise FormatError(f"{path} is damaged: it lacks {error}") from error
    return TableModel(network, **fields)


def named_columns(columns: list[tuple[str, Array]]) -> dict[str, Array]:
    """Return the columns by name, unless one would hide another."""
    named: dict[str, Array] = {}
    for name, column in columns:
        if name in named:
            raise InputError(f"two columns of the result would be called {name!r}; rename that target")
        named[name] = column
    return named


def outputs_of(network: Network, X: Array) -> Array:
    """Return the outputs on the host in float64, of shape (rows, outputs)."""
    width = network(np.zeros((1, *X.shape[1:]))).size
    outputs = np.empty((len(X), width))
    for part in batches(len(X), _ROWS_AT_ONCE):
        outputs[part] = to_host(network(X[part])).reshape(-1, width)
    return outputs


def leverages(network: Network, draws: Array, X: Array) -> Array:
    """Return h for each output, as one flat vector with the output's index fastest."""
    pieces = [np.zeros(0)]
    for part in batches(len(X), _ROWS_AT_ONCE):
        K = gauss_newton(network, X[part], reduction="sum")  # Under the squared loss, its A is J.
        changes = to_host(K.jacobian @ K.xp.asarray(draws.T, K.dtype))
        pieces.append(np.mean(changes.astype(float) ** 2, axis=1))
    return np.concatenate(pieces)


def spreads(network: Network, outputs: Array, leverage: Array) -> Array:
    """Return the standard deviations at a noise of 1, in the targets' own units."""
    spread = np.sqrt(1 + leverage.reshape(outputs.shape))
    for column, scale in enumerate(network.preparation.target_scales or []):
        spread[:, column] *= scale.slope(outputs[:, column])
    return spread


def probabilities(logits: Array) -> Array:
    """Return each class's probability. A single logit is that of the second class against the first."""
    if logits.shape[1] == 1:
        logits = np.column_stack([np.zeros(len(logits)), logits])
    return softmax(logits, axis=1)


def _digests(arrays: dict[str, Any]) -> dict[str, str]:
    return {name: array_digest(array) for name, array in arrays.items()}
