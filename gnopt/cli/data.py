"""This rank's share of an experiment's inputs and targets, from arrays or from tables."""

import math
from typing import NamedTuple

import numpy as np

from gnopt import nn
from gnopt.backend import Array
from gnopt.checks import finite_array
from gnopt.cli.experiment import Data
from gnopt.cli.readers import StoredArray, holds_arrays, stored_array
from gnopt.cli.tables import Columns, Table
from gnopt.errors import InputError
from gnopt.nn.losses import loss_named
from gnopt.parallel import Communicator


class Share(NamedTuple):
    """``classes`` has the text of the labels 0, 1, …, and ``columns`` the inputs' names in a table."""

    X: Array
    y: Array
    classes: list[str] | None
    columns: list[str] | None


def read_share(data: Data, net: nn.Network, loss: str, comm: Communicator, section: str = "data") -> Share:
    with comm.together():
        inputs, count, shape = inputs_of(data, net, section)
        share, is_last = comm.share(count), comm.rank == comm.size - 1
        X = finite_array(inputs.read(share, is_last), str(data.inputs), share.start)
        X = np.divide(X.reshape(len(X), *shape), data.divide_by, dtype=net.dtype)
        columns = [inputs.table.names[k] for k in inputs.positions] if isinstance(inputs, Columns) else None
        if data.targets == "inputs" or not (data.targets or data.target_columns):
            return Share(X, X if data.targets else None, None, columns)
        outputs = (len(X), *net(np.zeros((1, *shape))).shape[1:])
        loss_named(loss).check_outputs((count, *outputs[1:]))
        targets, path = (
            _targets(data, inputs, loss, math.prod(outputs[1:]), section),
            data.targets or data.inputs,
        )
        if targets.shape[:1] != inputs.shape[:1]:
            raise InputError(
                f"{path} has shape {targets.shape}, but {data.inputs} has {inputs.shape[0]:,} samples"
            )
        y = targets.read(share, is_last)
        try:
            return Share(
                X, loss_named(loss).checked_targets(y, outputs), getattr(targets, "classes", None), columns
            )
        except InputError as error:
            counting = f", counting from sample {share.start:,}" if share.start else ""
            hint = f"; {section}.classes can list other labels" * (
                isinstance(targets, Columns) and loss != "squared"
            )
            raise InputError(f"{path}{counting}: {error}{hint}") from None


def inputs_of(
    data: Data, net: nn.Network, section: str = "data"
) -> tuple[StoredArray | Columns, int, tuple[int, ...]]:
    """The unread inputs, how many of them to use, and the shape that the first layer needs of each."""
    inputs = (
        stored_array(data.inputs, data.inputs_name, f"{section}.inputs_name")
        if holds_arrays(data.inputs)
        else _input_columns(data, section)
    )
    if isinstance(inputs, StoredArray) and (data.input_columns or data.ignore_columns):
        raise InputError(f"{data.inputs} is not a table, so its columns cannot be chosen by name")
    available, *found = inputs.shape or (0,)
    if (data.samples or 1) > available:
        raise InputError(
            f"{data.inputs} has {available:,} samples, but {data.samples or 1:,} or more are needed"
        )
    starts_with_images = isinstance(net, nn.Sequential) and isinstance(net.layers[0], nn.Conv2d)
    shape = net.sample_shape or ((1, *found) if starts_with_images and len(found) == 2 else tuple(found))
    if math.prod(found) != math.prod(shape):
        hint = ""
        if isinstance(inputs, Columns):
            names = [inputs.table.names[k] for k in inputs.positions]
            hint = (
                f"; its input columns are {names[:12]}, which {section}.input_columns or "
                "ignore_columns can change"
            )
        raise InputError(
            f"{data.inputs} has samples of shape {tuple(found)}, but the network takes {shape}{hint}"
        )
    return inputs, data.samples or available, shape


def _input_columns(data: Data, section: str) -> Columns:
    own_targets = data.target_columns if data.targets in (None, data.inputs) else []
    table = Table(data.inputs, data, section, [*data.input_columns, *own_targets])
    if data.targets not in (None, "inputs") and not data.targets.exists():
        raise InputError(
            f"{data.targets} does not exist; to name a column of the table, set {section}.target_columns"
        )
    taken = table.positions(own_targets, "target_columns") + table.positions(
        data.ignore_columns, "ignore_columns"
    )
    chosen = table.positions(data.input_columns, "input_columns") or table.others(taken)
    if both := set(chosen) & set(taken):
        raise InputError(
            f"{section}.input_columns has {table.names[min(both)]!r}, which is a target or is ignored"
        )
    return Columns(table, chosen)


def _targets(
    data: Data, inputs: StoredArray | Columns, loss: str, outputs: int, section: str
) -> StoredArray | Columns:
    path = data.inputs if data.targets is None else data.targets
    assert path != "inputs"
    if holds_arrays(path):
        if data.target_columns or data.classes:
            raise InputError(f"{path} is not a table, so {section}.target_columns and classes do not apply")
        return stored_array(path, data.targets_name, f"{section}.targets_name")
    is_shared = isinstance(inputs, Columns) and path == data.inputs
    if is_shared and not data.target_columns:
        raise InputError(f"the key {section}.target_columns is missing")
    table = (
        inputs.table
        if isinstance(inputs, Columns) and is_shared
        else Table(path, data, section, data.target_columns)
    )
    if isinstance(inputs, Columns) and not is_shared:
        own, theirs = table.gaps(), inputs.table.gaps()
        if own and theirs and own != theirs:
            raise InputError(
                f"{path} and {data.inputs} have blank rows in different places, so their rows may not pair up"
            )
    positions = table.positions(data.target_columns, "target_columns") or table.others([])
    if loss == "squared" or len(positions) > 1:
        return Columns(table, positions)
    classes, needed = (
        data.classes or table.labels(positions[0]),
        2 if loss == "binary_cross_entropy" else outputs,
    )
    if classes and (len(classes) != needed or len({name.casefold() for name in classes}) < needed):
        raise InputError(
            f"the network tells {needed} classes apart, but {table.names[positions[0]]!r} has "
            f"{len(classes)}: "
            f"{classes[:12]}; {section}.classes can list them all, each once, in the outputs' order"
        )
    return Columns(table, positions, classes)
