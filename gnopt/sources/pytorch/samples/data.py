"""A user's data for a module, in whatever form, as this rank's batches of ``Arguments``.

Arrays are one large batch. Anything else is read twice: once to count and hash the samples, and once to keep
them. The hashes show whether the two passes, and whether all the ranks, have the same samples.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from gnopt.backend import Array, Indices, to_host
from gnopt.checks import finite_array, real_array
from gnopt.curvature.batches import Batch, cut, regrouped
from gnopt.curvature.streaming import working_bytes
from gnopt.errors import InputError
from gnopt.parallel import Communicator
from gnopt.sources.losses import EXAMINED_SAMPLES
from gnopt.sources.pytorch.samples import loaders
from gnopt.sources.pytorch.samples.items import ItemReader, Signature, first_leaf, is_array, name_of

_PIECE_BYTES = 1 << 22
_PIECE_PARTS = 32
"""Samples are checked and hashed in pieces of up to those bytes, and at most this part of the budget."""

ONE_SHOT = (
    "the data are a one-shot iterator or generator, but must be read more than once; pass the loader itself, "
    "or a list of the batches"
)

_FORMS = "an array, a dictionary or tuple of arrays, a Dataset, a DataLoader or a list of batches"


class Data:
    """A user's data, which making this reads once. ``count`` is the number of samples that were given.

    ``example`` is a few of them, on the host, or None if there are none. If the data are arrays, ``whole`` is
    this rank's samples in the user's own memory.
    """

    def __init__(self, data: Any, y: Any, module: Any, ranks: Communicator, memory_budget: int) -> None:
        signature = Signature(module)
        self._ranks = ranks
        self._piece_bytes = min(_PIECE_BYTES, working_bytes(memory_budget) // _PIECE_PARTS)
        self._targets = None if y is None else real_array(y, "y")
        self._weights: Array | None = None
        self._sampler = loaders.distributed_sampler(data, ranks.size)

        arrays = as_one_batch(data, signature, self._targets)
        self._are_arrays = arrays is not None
        self._are_samples = not self._are_arrays and is_data_set(data)
        self._items = [arrays] if self._are_arrays else _repeatable(data)
        self._reader = ItemReader(signature, self._are_samples)

        self.example: Batch | None = None
        self.count = 0
        self._keys = self._survey()
        self._own: slice | Indices = slice(None)
        if self._targets is not None and self._targets.shape[:1] != (self.count,):
            raise InputError(f"y has shape {self._targets.shape}, but there are {self.count:,} samples")

    def _survey(self) -> Array:
        """Check and count the samples, pick the example, and return a key for each, if any will be needed."""
        keys = [np.zeros(0, np.uint64)]
        for piece in self._pieces():
            require_finite(piece, self.count)
            self._note_example(piece)
            self.count += len(piece)
            if not self._are_arrays or self._ranks.size > 1:
                keys.append(_keys(piece))
        return np.concatenate(keys)

    def _note_example(self, piece: Batch) -> None:
        """A piece may have too few samples to show whether they interact, so later ones add to it."""
        if self.example is not None:
            _require_same_form(self.example, piece)
            if len(self.example) == EXAMINED_SAMPLES:
                return
        few = piece[:EXAMINED_SAMPLES].on_host().mapped(partial(np.array, order="C"))
        if self.example is not None and self.example.is_like(few):
            self.example = Batch.joined([self.example, few])[:EXAMINED_SAMPLES]
        elif self.example is None or len(few) > len(self.example):
            self.example = few

    def weigh(self, weights: Array | None) -> None:
        """Give each of the ``count`` samples a weight."""
        self._weights = weights
        if weights is not None and self.example is not None:
            self.example = replace(self.example, weights=np.ones(len(self.example)))

    def take_own_share(self) -> None:
        """Keep only this rank's share, if all ranks were given the same samples. Collective."""
        ranks = self._ranks
        if ranks.size == 1:
            return
        keys = self._keys
        if self._weights is not None:
            keys = keys + to_host(self._weights).view(np.uint64)
        has_sampler = any(ranks.gather(self._sampler is not None))
        is_same_set = len(set(ranks.gather(_digest(np.sort(keys))))) == 1
        is_same_order = len(set(ranks.gather(_digest(keys)))) == 1
        if self._sampler is not None:
            self._own = slice(loaders.count_without_repeats(self._sampler, self.count))
        elif is_same_set and not has_sampler:
            self._own = ranks.share(self.count)
            if not is_same_order:
                self._own = np.argsort(keys, kind="stable")[self._own]

    @property
    def whole(self) -> Batch | None:
        if not self._are_arrays or not isinstance(self._own, slice):
            return None
        (batch,) = self._batches()
        return batch[self._own]

    def own_pieces(self) -> Iterator[Batch]:
        """Yield copies of this rank's samples from a second pass, and refuse it if it is unlike the first."""
        is_own = np.zeros(self.count, bool)
        is_own[self._own] = True
        first_pass = _FirstPass(self._keys)
        for piece in self._pieces():
            start = first_pass.found
            places = first_pass.places(_keys(piece))
            if self._weights is not None and (places != start + np.arange(len(piece))).any():
                raise InputError("sample_weights go by position, but each pass of the data has another order")
            yield piece[np.flatnonzero(is_own[places])]
        if first_pass.found < self.count:
            raise InputError(loaders.CHANGING if first_pass.found else ONE_SHOT)

    def _pieces(self) -> Iterator[Batch]:
        def size_for(batch: Batch) -> int:
            return self._piece_bytes * len(batch) // max(batch.nbytes, 1)

        if self._are_arrays:  # They need no joining, and so no copies.
            (whole,) = self._batches()
            return cut(whole, size_for)
        return regrouped(self._batches(), size_for)

    def _batches(self) -> Iterator[Batch]:
        """Yield the batches as the user cut them, each with its part of y and of the weights."""
        items = self._items
        if self._are_samples and not isinstance(items, IterableDataset):
            items = map(items.__getitem__, range(len(items)))
        start = 0
        for item in items:
            batch = self._reader.batch(item)
            part = slice(start, start + len(batch))
            start = part.stop
            if self._targets is not None:
                if not self._targets.ndim or len(self._targets) < part.stop:
                    raise InputError(f"y has shape {self._targets.shape}, but there are more samples")
                batch = labelled(batch, self._targets[part])
            if self._weights is not None:
                if len(self._weights) < part.stop:
                    raise InputError(loaders.CHANGING)
                batch = replace(batch, weights=self._weights[part])
            yield batch


def labelled(batch: Batch, y: Array) -> Batch:
    """Return the batch with these targets, unless it has its own."""
    if batch.targets is not None:
        raise InputError(
            "the data hold targets, and y is given too; leave one out, or if a batch holds only inputs, "
            "make it a dictionary"
        )
    return replace(batch, targets=y)


def holds_targets(data: Any, module: Any) -> bool:
    """Return whether the data have targets of their own, as far as their first item shows."""
    if isinstance(data, tuple) and all(map(is_array, data)):
        return False
    signature = Signature(module)
    arrays = as_one_batch(data, signature, None)
    if arrays is not None:
        return ItemReader(signature, are_samples=False).batch(arrays).targets is not None
    with loaders.random_states_kept():
        items = iter(_repeatable(data))
        first = next(items, None)
        if isinstance(data, Iterator):  # It may start again only once it has ended.
            deque(items, maxlen=0)
    return first is not None and ItemReader(signature, is_data_set(data)).batch(first).targets is not None


class _FirstPass:
    """Finds samples by their keys. Equal samples are found one after another, each once."""

    def __init__(self, keys: Array) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[self._order]
        self._times_found = np.zeros(len(keys) + 1, np.int32)
        self.found = 0

    def places(self, keys: Array) -> Indices:
        """Return where the first pass had each of these samples."""
        runs = np.searchsorted(self._sorted_keys, keys)
        slots = runs.copy()
        for sample, run in enumerate(runs):
            slots[sample] += self._times_found[run]
            self._times_found[run] += 1
        if (slots >= len(self._order)).any() or (self._sorted_keys[slots] != keys).any():
            raise InputError(loaders.CHANGING)
        self.found += len(keys)
        return self._order[slots]


def as_one_batch(data: Any, signature: Signature, y: Array | None) -> Any:
    """Return data that are arrays as one item, and None for data that are a series of items."""
    if is_array(data) or isinstance(data, Mapping):
        return data
    if type(data) is TensorDataset:
        return data.tensors
    if not isinstance(data, list | tuple) or not data:
        return None
    if isinstance(data, tuple) and len(data) > 1 and all(map(is_array, data)):
        if len(data) == len(signature.required):
            return data
        lengths = set(map(len, data))
        if y is not None and lengths == set(y.shape[:1]):
            return (data,)
        if y is None and len(lengths) == 1 and len(data) <= signature.places + 1:
            raise InputError(
                "a tuple of arrays could be several inputs, inputs and targets, or batches; pass the targets "
                "as y=, or batches in a list"
            )
    if _is_nested_list(data):
        return real_array(data, "X")
    return None


def _is_nested_list(data: Any) -> bool:
    """Return whether a list holds the rows of one array, and not batches."""
    first = data[0]
    if is_array(first):
        if len(first.shape) == 1 and real_array(first, "X").dtype.kind != "f":
            raise InputError(
                "a list of integer vectors could be samples or batches; stack samples in one array, "
                "or make each batch a tuple"
            )
        return len(first.shape) == 1
    is_pair = isinstance(first, tuple) and not all(map(np.isscalar, first))
    return np.isscalar(first_leaf(first)) and not is_pair


def is_data_set(data: Any) -> bool:
    """Return whether the items are samples. Hugging Face's data sets are not of PyTorch's class."""
    if isinstance(data, Dataset) or hasattr(data, "__getitems__"):
        return True
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)


def _repeatable(data: Any) -> Any:
    require_series(data)
    return loaders.in_order(data)


def require_series(data: Any) -> None:
    """Refuse what does not give its items again and again."""
    # A loader that is its own iterator may start again. If it does not, its second pass shows that.
    if isinstance(data, Iterator) and not isinstance(data, Sized | Dataset):
        raise InputError(ONE_SHOT)
    is_indexed = is_data_set(data) and hasattr(data, "__len__")
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or is_indexed):
        raise InputError(f"the data must be {_FORMS}, not {type(data).__name__}")


def require_finite(piece: Batch, first_row: int) -> None:
    arrays = piece.inputs.arrays
    for key, array in arrays.items():
        finite_array(array, name_of(key, len(arrays)), first_row)
    if piece.targets is not None:
        finite_array(piece.targets, "y", first_row)


def _require_same_form(first: Batch, other: Batch) -> None:
    def form(batch: Batch) -> str:
        axes = [f"{key!r} with {array.ndim} axes" for key, array in batch.inputs.arrays.items()]
        return f"inputs {', '.join(axes)} and {'no ' * (batch.targets is None)}targets"

    shared = first.inputs.arrays.keys() & other.inputs.arrays.keys()
    has_same_axes = all(first.inputs.arrays[key].ndim == other.inputs.arrays[key].ndim for key in shared)
    if not shared or not has_same_axes or (first.targets is None) != (other.targets is None):
        raise InputError(f"one batch has {form(first)}, but another has {form(other)}")


def _keys(piece: Batch) -> Array:
    """Return 64 bits of a hash of each sample. Class 0 may be padding here, as in floats it always may."""
    targets = [] if piece.targets is None else [piece.targets.astype(float)]
    return piece.inputs.digests(*targets).view(np.uint64)[:, 0].copy()


def _digest(keys: Array) -> bytes:
    return hashlib.sha256(keys.tobytes()).digest()
