"""This rank's share of an experiment's inputs and targets, from arrays or from tables."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from gnopt import nn
from gnopt.backend import Array
from gnopt.checks import finite_array, require_memory
from gnopt.cli.experiment import Data
from gnopt.cli.readers import COPIES_IN_USE, StoredArray, holds_arrays, stored_array
from gnopt.errors import InputError
from gnopt.losses.standard import as_loss
from gnopt.nn.preparation import Preparation, can_reshape
from gnopt.parallel import Communicator
from gnopt.text.columns import Columns, distinct_labels, other_columns, require_paired_rows
from gnopt.text.names import NAMES_SHOWN, folded
from gnopt.text.survey import check_table
from gnopt.text.table import Table

if TYPE_CHECKING:
    from gnopt.cli.modules import UserModule

AnyModel: TypeAlias = "nn.Network | UserModule"

Unread = StoredArray | Columns
"""Values in a file. They have a ``shape``, and ``read`` gives some of their rows."""


class Share(NamedTuple):
    """One rank's inputs and targets, with the record of how they were made from the files.

    ``y`` is None if the experiment names no targets.
    """

    X: Array
    y: Array | None
    preparation: Preparation
    source: Unread | None = None
    """The file's inputs, where they were read as they are."""

    @property
    def classes(self) -> list[str] | None:
        """The text of the labels 0, 1, …"""
        return self.preparation.classes

    @property
    def columns(self) -> list[str] | None:
        """The inputs' names in their table."""
        return self.preparation.input_columns


def read_share(data: Data, net: AnyModel, loss: str, comm: Communicator, section: str = "data") -> Share:
    """Read this rank's samples. ``section`` is the name under which ``data`` appears in messages."""
    with comm.together():
        inputs, count, sample_shape, dtype = inputs_of(data, net, section)
        share = comm.share(count)
        # One rank is enough to read a compressed file to its end, where the checksum is.
        verify = comm.rank == comm.size - 1

        entries = (share.stop - share.start) * math.prod(sample_shape)
        entry_bytes = inputs.dtype.itemsize + dtype.itemsize
        require_memory(entries * entry_bytes, f"reading {data.inputs}")
        raw = finite_array(inputs.read(share, verify), str(data.inputs), share.start)
        preparation = Preparation(data.divide_by, _column_names(inputs))
        if dtype.kind == "i" and (data.divide_by != 1 or (raw % 1).any()):
            raise InputError(
                f"the module takes token numbers, so {data.inputs} must hold whole ones, undivided"
            )
        X = preparation.inputs(raw, sample_shape, dtype)
        if data.targets == "inputs":
            return Share(X, X, preparation, inputs)
        if not data.targets and not data.target_columns:
            return Share(X, None, preparation)

        if isinstance(net, nn.Network):
            output_shape = net(np.zeros((1, *sample_shape))).shape[1:]
            as_loss(loss).check_outputs((count, *output_shape))
        else:
            output_shape = net.output_shape(sample_shape, dtype)
        targets = _targets(data, inputs, loss, math.prod(output_shape), section)
        if targets.shape[:1] != inputs.shape[:1]:
            raise InputError(
                f"{data.targets_file} has shape {targets.shape}, "
                f"but {data.inputs} has {inputs.shape[0]:,} samples"
            )
        if isinstance(targets, Columns):
            preparation = replace(preparation, target_columns=_column_names(targets), classes=targets.classes)
        target_bytes = len(X) * math.prod(targets.shape[1:]) * targets.dtype.itemsize
        require_memory(COPIES_IN_USE * target_bytes, f"reading {data.targets_file}")
        y = targets.read(share, verify)
        if not isinstance(net, nn.Network):  # Its loss may be the user's own, or one of tokens.
            return Share(X, y, preparation, inputs)
        try:
            y = as_loss(loss).checked_targets(y, (len(X), *output_shape))
        except InputError as error:
            place = str(data.targets_file)
            if share.start:
                place += f", counting from sample {share.start:,}"
            hint = ""
            if isinstance(targets, Columns) and loss != "squared":
                hint = f"; {section}.classes can list other labels"
            raise InputError(f"{place}: {error}{hint}") from None
        return Share(X, y, preparation, inputs)


def inputs_of(
    data: Data, net: AnyModel, section: str = "data"
) -> tuple[Unread, int, tuple[int, ...], np.dtype[Any]]:
    """The unread inputs, how many of them to use, and the shape and dtype that the model needs of each."""
    if data.is_from_python:
        raise InputError(f"{section}.inputs names a function, which is for a PyTorch module in model.module")
    inputs: Unread
    if holds_arrays(data.inputs):
        inputs = stored_array(data.inputs, data.inputs_name, f"{section}.inputs_name")
        if data.input_columns or data.ignore_columns:
            raise InputError(f"{data.inputs} is not a table, so its columns cannot be chosen by name")
    else:
        inputs = _input_columns(data, section)

    available = inputs.shape[0] if inputs.shape else 0
    count = available if data.samples is None else data.samples
    needed = max(count, 1)
    if needed > available:
        raise InputError(f"{data.inputs} has {available:,} samples, but {needed:,} or more are needed")

    found_shape = inputs.shape[1:]
    if not isinstance(net, nn.Network):
        return inputs, count, *net.form_of_samples(found_shape)
    sample_shape = _sample_shape(net, found_shape)
    if not can_reshape(found_shape, sample_shape):
        hint = ""
        if isinstance(inputs, Columns):
            hint = (
                f"; its input columns are {inputs.names[:NAMES_SHOWN]}, "
                f"which {section}.input_columns or ignore_columns can change"
            )
        raise InputError(
            f"{data.inputs} has samples of shape {found_shape}, but the network takes {sample_shape}{hint}"
        )
    return inputs, count, sample_shape, net.dtype


def _sample_shape(net: nn.Network, found_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the network needs, or else the file's. An image gets a channel if it has none."""
    if net.sample_shape:
        return net.sample_shape
    starts_with_images = isinstance(net, nn.Sequential) and isinstance(net.layers[0], nn.Conv2d)
    if starts_with_images and len(found_shape) == 2:
        return (1, *found_shape)
    return found_shape


def _column_names(values: Unread) -> list[str] | None:
    """The names by which these columns can be found again, if each has one of its own."""
    if not isinstance(values, Columns):
        return None
    names = values.names
    if "" in names or len(set(names)) < len(names):
        return None
    return names


def _input_columns(data: Data, section: str) -> Columns:
    """The listed columns, or else all but the targets and the ignored ones. The table is checked."""
    own_targets = []
    if data.targets in (None, data.inputs):
        own_targets = data.target_columns
    table = Table(data.inputs, data, section, [*data.input_columns, *own_targets])
    if isinstance(data.targets, Path) and not data.targets.exists():
        raise InputError(
            f"{data.targets} does not exist; to name a column of the table, set {section}.target_columns"
        )
    targets = table.positions(own_targets, "target_columns")
    taken = targets + table.positions(data.ignore_columns, "ignore_columns")
    chosen = table.positions(data.input_columns, "input_columns") or other_columns(table, taken)
    both = set(chosen) & set(taken)
    if both:
        raise InputError(
            f"{section}.input_columns has {table.names[min(both)]!r}, which is a target or is ignored"
        )
    check_table(table, chosen + targets, data.samples)
    return Columns(table, chosen)


def _targets(data: Data, inputs: Unread, loss: str, outputs: int, section: str) -> Unread:
    """The unread targets. For a classifier, one column of words holds labels."""
    path = data.targets_file
    if holds_arrays(path):
        if data.target_columns or data.classes:
            raise InputError(f"{path} is not a table, so {section}.target_columns and classes do not apply")
        return stored_array(path, data.targets_name, f"{section}.targets_name")

    table, positions = _target_columns(data, inputs, section)
    if loss == "squared" or len(positions) > 1:
        return Columns(table, positions)

    classes = data.classes or distinct_labels(table, positions[0])
    if classes is None:
        return Columns(table, positions)
    needed = 2 if loss == "binary_cross_entropy" else outputs
    distinct = {folded(name) for name in classes}
    if len(classes) != needed or len(distinct) < needed:
        raise InputError(
            f"the network tells {needed} classes apart, but {table.names[positions[0]]!r} has "
            f"{len(classes)}: {classes[:NAMES_SHOWN]}; "
            f"{section}.classes can list them all, each once, in the outputs' order"
        )
    return Columns(table, positions, classes)


def _target_columns(data: Data, inputs: Unread, section: str) -> tuple[Table, list[int]]:
    """The targets' places in the inputs' own table, or in another whose rows pair up with theirs."""
    path = data.targets_file
    if isinstance(inputs, Columns) and path == data.inputs:
        if not data.target_columns:
            raise InputError(f"the key {section}.target_columns is missing")
        return inputs.table, inputs.table.positions(data.target_columns, "target_columns")

    table = Table(path, data, section, data.target_columns)
    positions = table.positions(data.target_columns, "target_columns") or other_columns(table, [])
    check_table(table, positions, data.samples)
    if isinstance(inputs, Columns):
        require_paired_rows(inputs, Columns(table, positions))
    return table, positions
