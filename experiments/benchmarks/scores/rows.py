"""What a row of the scoreboard is, and the list of them all."""

import importlib
import pkgutil
import zlib
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from . import areas

SIZES = ("small", "large")
DTYPES = ("float32", "float64")


class Case(NamedTuple):
    """One row, through one of its variants, at one size and dtype."""

    row: str
    variant: str
    size: str
    dtype: str
    seed: int

    @property
    def name(self):
        return ", ".join(filter(None, [self.row, self.variant, self.size, self.dtype]))

    def generator(self, topic):
        """Random numbers that depend only on the seed, the size and the topic, and not on the other rows."""
        return np.random.default_rng([self.seed, zlib.crc32(f"{topic} {self.size}".encode())])

    def draw(self, topic, *, small, large):
        """A whole number from each of this size's ranges (least, most)."""
        rng = self.generator(topic)
        ranges = small if self.size == "small" else large
        return [int(rng.integers(least, most, endpoint=True)) for least, most in ranges]

    def normal(self, topic, *shape):
        return self.generator(topic).standard_normal(shape, self.dtype)


class Row(NamedTuple):
    name: str
    function: Callable
    variants: tuple[str, ...]
    sizes: tuple[str, ...]
    dtypes: tuple[str, ...]
    is_measure: bool


_ROWS = {}


def row(operation, variants=("",), *, sizes=SIZES, dtypes=DTYPES, is_measure=False):
    """Add a function of a ``Case`` to the scoreboard. It returns a ``Contest``, or else its own ``Score``.

    ``variants`` names the interfaces or the kinds of input. A measure runs only on request.
    """

    def add(function):
        area = function.__module__.rpartition(".")[2]
        name = f"{area}: {operation}"
        _ROWS[name] = Row(name, function, tuple(variants), sizes, dtypes, is_measure)
        return function

    return add


@cache
def all_rows():
    for module in pkgutil.iter_modules(areas.__path__):
        importlib.import_module(f"{areas.__name__}.{module.name}")
    return _ROWS
