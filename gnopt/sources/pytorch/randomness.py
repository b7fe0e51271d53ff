"""Random numbers for a run's dropout, shuffling and augmentation, which leave the user's own as they were.

A module and its data draw from the global generators of PyTorch, NumPy and Python. These are seeded anew
before each batch is read and before each step, from the run's seed and the step's number. So no generator's
state has to be saved, and a run goes on from any step with the same draws.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

_SEARCH_DEPTH = 6
"""Enough to reach loader.dataset.dataset.transform.transforms[k].generator."""

_LONGEST_SEARCHED = 64
"""A longer list or dictionary holds samples, and not transforms."""


class _Stream(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


class Streams:
    """The global generators, that of the ``device``, and any that the ``holders`` have as attributes."""

    def __init__(self, seed: int, device: Any, holders: list[Any]) -> None:
        self._seed = seed
        generators = [torch.default_generator, np.random, random]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        generators += _generators_in(holders, _SEARCH_DEPTH, set())
        self._streams = [_stream_of(generator) for generator in generators]
        self._are_borrowed = False

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards, put every generator back. Only the outermost use does, since that takes 0.1 ms."""
        if self._are_borrowed:
            yield
            return
        states = [stream.get_state() for stream in self._streams]
        self._are_borrowed = True
        try:
            yield
        finally:
            self._are_borrowed = False
            for stream, state in zip(self._streams, states, strict=True):
                stream.set_state(state)

    def start(self, *key: int | str) -> None:
        """Seed every generator, within ``borrowed``, for the draws that the key names."""
        text = repr((self._seed, key)).encode()
        # The global three are Mersenne twisters of 32-bit seeds, and with one seed they would draw alike.
        digest = hashlib.shake_128(text).digest(4 * len(self._streams))
        for stream, seed in zip(self._streams, np.frombuffer(digest, "<u4").tolist(), strict=True):
            stream.seed(seed)


def _stream_of(generator: Any) -> _Stream:
    if isinstance(generator, torch.Generator):
        return _Stream(generator.get_state, generator.set_state, generator.manual_seed)
    if generator is random or isinstance(generator, random.Random):
        return _Stream(generator.getstate, generator.setstate, generator.seed)
    if not isinstance(generator, np.random.Generator):
        return _Stream(generator.get_state, generator.set_state, generator.seed)
    bits = generator.bit_generator

    def set_state(state: Any) -> None:
        bits.state = state

    return _Stream(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))


def _generators_in(value: Any, depth: int, seen: set[int]) -> list[Any]:
    """Return the generators among an object's attributes or items, and among theirs, to this depth."""
    if id(value) in seen or isinstance(value, random.SystemRandom | type | torch.Tensor):
        return []
    if isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
        seen.add(id(value))
        return [value]
    parts = value
    if not isinstance(value, list | tuple | dict):
        is_library = isinstance(value, type(random))
        parts = {} if is_library else getattr(value, "__dict__", {})
    if depth < 0 or len(parts) > _LONGEST_SEARCHED:
        return []
    seen.add(id(value))
    if hasattr(parts, "values"):
        parts = parts.values()
    return [generator for part in parts for generator in _generators_in(part, depth - 1, seen)]
