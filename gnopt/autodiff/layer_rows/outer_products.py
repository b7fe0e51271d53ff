"""Each row's derivative by a matrix of weights: a sum of outer products, one for each sample and use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gnopt.autodiff.layer_rows.passes import compact
from gnopt.autodiff.layer_rows.weights import as_run
from gnopt.backend import Array, batches

_ENTRIES_AT_ONCE = 1 << 15
"""Products are formed in pieces of this size, which are still in a core's cache when they are added."""


class OuterProducts(NamedTuple):
    """The matrices ``left[s]``·``right[s]``ᵀ, each of which belongs to row ``owners[s]``, or to none if 0."""

    owners: Array
    left: Array
    right: Array


def as_bias(columns: Array, owners: Array, values: Array) -> tuple[int, OuterProducts] | None:
    """Return where a bias starts in the input, and its cotangent as that of a weight whose input is 1.

    Return None unless ``columns`` repeats one run along a matrix, and each repetition has one owner.
    """
    if values.ndim != 2:
        return None
    columns = compact(columns)
    owners = compact(owners)
    if columns.shape[0] > 1:  # The samples are in its columns.
        columns, owners, values = columns.T, owners.T, values.T
    samples, units = values.shape
    if columns.shape != (1, units) or (owners != owners[:, :1]).any() or not (run := as_run(columns)):
        return None
    return run.start, OuterProducts(np.broadcast_to(owners[:, 0], samples), np.ones((samples, 1)), values)


def add_outer_products(target: Array, uses: list[OuterProducts]) -> None:
    """Add each product, flattened, to ``target[owner]``."""
    owners, left, right = map(_joined, zip(*uses, strict=True))
    by_owner = np.argsort(owners, kind="stable")
    counts = np.bincount(owners)
    firsts = np.cumsum(counts) - counts
    counts[0] = 0

    # The sum of k outer products is a matrix product, so rows with the same k make one stack of those.
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for run in batches(len(alike), max(1, _ENTRIES_AT_ONCE // target.shape[1])):
            rows = alike[run]
            members = by_owner[firsts[rows, None] + np.arange(count)]
            sums = _stacked_product(left.take(members, 0).swapaxes(1, 2), right.take(members, 0))
            if not np.iscomplexobj(target):
                sums = sums.real
            target[quick_index(rows)] += sums.reshape(len(rows), -1)


def add_product(target: Array, rows: Array, a: Array, b: Array) -> None:
    """Add a·b to these rising rows of the target."""
    # A piece with fewer rows than b has would spend its time on reading b.
    for run in batches(len(rows), max(len(b), _ENTRIES_AT_ONCE // target.shape[1])):
        target[quick_index(rows[run])] += _stacked_product(a[run], b)


def _joined(parts: Sequence[Array]) -> Array:
    """Concatenate in row-major order, from which rows are quick to take."""
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts, out=np.empty(shape, np.result_type(*{part.dtype for part in parts})))


def _stacked_product(a: Array, b: Array) -> Array:
    if a.shape[-1] == 1:  # NumPy's matmul would take a slow loop of its own.
        return a * b
    return a @ b


def quick_index(rows: Array) -> Array | slice:
    """Return rising indices as a slice if they have no gaps, since adding through a slice needs no copy."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return slice(rows[0], rows[-1] + 1)
    return rows
