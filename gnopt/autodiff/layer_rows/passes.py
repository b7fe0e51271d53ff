"""Cotangents of many rows of J in one array, and how they are split and merged."""

from collections.abc import Callable, Hashable
from itertools import islice
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array

_FEW_PASSES = 8
"""This many passes cost less than a dense cotangent would, however few rows they serve."""


class Pass(NamedTuple):
    """``values[e]`` is the derivative of row ``owners[e]`` by entry e of some array. Both have its shape.

    Rows are counted from 1. An owner of 0 marks an entry that no row needs, and whose value is zero.
    """

    owners: Array
    values: Array


class Passes:
    """The passes that have arrived at one slot. Two are merged if no entry has a different owner in each."""

    def __init__(self) -> None:
        self.by_owners: dict[Hashable, Pass] = {}

    def add(self, new: Pass) -> None:
        # Most slots have one pass, whose terms all bring the same array of owners. That needs no key.
        only = self.by_owners.pop(None, None)
        if only is None and not self.by_owners:
            self.by_owners[None] = new
        elif only is None:
            self._merge(new)
        elif only.owners is new.owners:
            self.by_owners[None] = Pass(new.owners, only.values + new.values)
        else:
            self._merge(only)
            self._merge(new)

    def _merge(self, new: Pass) -> None:
        owners = compact(new.owners)
        key = _key(owners)
        if key in self.by_owners:
            self.by_owners[key] = Pass(new.owners, self.by_owners[key].values + new.values)
            return
        # Comparing with all of them would take quadratic time, and a missed merger only costs a pass.
        for old_key, old in islice(self.by_owners.items(), _FEW_PASSES):
            others = compact(old.owners)
            if ((owners == others) | (owners == 0) | (others == 0)).all():
                del self.by_owners[old_key]
                joint = np.broadcast_to(np.maximum(owners, others), new.owners.shape)
                self._merge(Pass(joint, old.values + new.values))
                return
        self.by_owners[key] = new


def _key(owners: Array) -> Hashable:
    return owners.shape, owners.tobytes()


def compact(array: Array) -> Array:
    """Return a view in which each axis that is only broadcast has length 1."""
    return array[(*(slice(1 if stride == 0 else None) for stride in array.strides), ...)]


def split_along(whole: Pass, axis: int, *, at_any_cost: bool = False) -> list[Pass] | None:
    """Split a pass so that each line along ``axis`` has one owner. ``owners`` gets length 1 on that axis.

    Return None if the passes would be many, and would serve few rows each.
    """
    owners = compact(whole.owners)
    if owners.shape[axis] == 1:
        return [Pass(owners, whole.values)]
    return _split(owners, whole.values, lambda left: left.max(axis, keepdims=True), np.asarray, at_any_cost)


def split_by_source(whole: Pass, sources: Array, shape: tuple[int, ...]) -> list[Pass] | None:
    """Do the same for entries that are copies of one source. ``owners`` gets the sources' ``shape``.

    ``sources`` has the flat index of each entry's source.
    """

    def highest(left: Array) -> Array:
        owners = np.zeros(shape, left.dtype)
        np.maximum.at(owners.reshape(-1), sources.ravel(), left.ravel())
        return owners

    return _split(whole.owners, whole.values, highest, lambda owners: owners.take(sources), at_any_cost=False)


def _split(
    left: Array,
    values: Array,
    highest: Callable[[Array], Array],
    spread: Callable[[Array], Array],
    at_any_cost: bool,
) -> list[Pass] | None:
    """Give each group of entries to the ``highest`` of its owners that are ``left``, until none is."""
    parts: list[Pass] = []
    while count := np.count_nonzero(left):
        owners = highest(left)
        is_taken = (left == spread(owners)) & (left > 0)
        left = np.where(is_taken, 0, left)
        count_taken = count - np.count_nonzero(left)
        if not parts and count_taken == count:
            return [Pass(owners, values)]
        expected_passes = len(parts) + count / count_taken
        if not at_any_cost and expected_passes > _FEW_PASSES and expected_passes > len(np.unique(owners)):
            return None
        parts.append(Pass(owners, values * is_taken))
    return parts
