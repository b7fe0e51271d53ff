"""What a ``DataLoader``'s sampler says about its passes, and the reading of one without side effects."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from gnopt.errors import InputError

CHANGING = (
    "the data change from one pass to the next, so they define no K; turn off random augmentation, "
    "sampling with replacement and drop_last, or pass list(loader) to fix one pass"
)


def in_order(data: Any) -> Any:
    """Return a loader that merely shuffles as one that does not, and any other data as they are.

    The samples then have the data set's order, as y, the weights and results for each sample need.
    """
    if not isinstance(data, DataLoader):
        return data
    sampler = _sampler(data)
    # Two passes over a few samples could happen to agree.
    if getattr(sampler, "replacement", False):
        raise InputError(CHANGING)
    if type(data) is not DataLoader or type(sampler) is not RandomSampler or data.batch_size is None:
        return data
    if not len(sampler) == len(sampler.data_source) == len(data.dataset):
        return data
    if data.drop_last and len(sampler) % data.batch_size:
        raise InputError(CHANGING)
    return DataLoader(
        data.dataset,
        data.batch_size,
        collate_fn=data.collate_fn,
        num_workers=data.num_workers,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
        timeout=data.timeout,
    )


def distributed_sampler(data: Any, rank_count: int) -> Any:
    """Return the sampler by which a loader gives only a share to each of so many ranks, if it has one."""
    sampler = _sampler(data) if isinstance(data, DataLoader) else None
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas == rank_count > 1:
        return sampler
    return None


def count_without_repeats(sampler: Any, count: int) -> int:
    """A ``DistributedSampler`` makes the shares equal by ending some with another rank's sample."""
    if count != len(sampler) or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return count
    return min(count, len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)))


def picks_by_index(data: Any) -> bool:
    """Return whether this is a loader whose batches are at known places in its data set."""
    if not isinstance(data, DataLoader):
        return False
    return data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset)


def has_exact_length(data: Any) -> bool:
    """Return whether ``len`` counts the items. Each worker of an iterable data set may add a batch."""
    if isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset) and data.num_workers:
        return False
    try:
        len(data)
    except TypeError:  # A loader always has ``__len__``, which asks its sampler or its data set.
        return False
    return True


def repeatable_copy(data: Any) -> Any:
    """Return a loader whose pass depends only on the generators' states, and other data as they are.

    Persistent workers would carry their states from pass to pass.
    """
    if not isinstance(data, DataLoader):
        return data
    twin = copy.copy(data)
    vars(twin).update(persistent_workers=False, in_order=True, _iterator=None)  # Its ``__setattr__`` refuses.
    return twin


@contextmanager
def at_epoch(data: Any, epoch: int) -> Iterator[None]:
    """Meanwhile, tell a sampler or a data set that shuffles by ``set_epoch`` which epoch it is."""
    parts = [data]
    if isinstance(data, DataLoader):
        parts += [data.dataset, data.batch_sampler, _sampler(data)]
    earlier = [(part, getattr(part, "epoch", 0)) for part in parts if hasattr(part, "set_epoch")]
    try:
        for part, _ in earlier:
            part.set_epoch(epoch)
        yield
    finally:
        for part, own in earlier:
            part.set_epoch(own)


def _sampler(loader: Any) -> Any:
    if isinstance(loader.batch_sampler, BatchSampler):
        return loader.batch_sampler.sampler
    return loader.sampler


@contextmanager
def random_states_kept() -> Iterator[None]:
    """Afterwards, put back the global generators of Python, NumPy and PyTorch, from which loaders draw."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002
