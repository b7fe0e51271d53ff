"""Where the parameters of one layer lie in the flat vector."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices


class Stretch(NamedTuple):
    """The ``length`` flat indices from ``start`` on, which fill some columns of a grid row by row.

    Those are ``width`` columns from ``first_column`` on, of which ``offset`` places come before the stretch.
    If it ``is_transposed``, it fills the grid column by column instead, and ``width`` counts the rows.
    """

    start: int
    length: int
    offset: int = 0
    width: int = 1
    first_column: int = 0
    is_transposed: bool = False


class LayerGrid:
    """The parameters of a layer that computes unit i as Σⱼ weight[i, j]·input[j], plus perhaps a bias.

    ``grid[i, j]`` is the flat index of weight[i, j], for each j below ``features``. A bias is one more
    column, whose input is 1.

    ``uses`` counts how often the layer is applied to one sample: once for each position of a convolution or
    each token of a sequence, and again wherever its weights are tied.

    If the layer ``is_entrywise``, as a normalisation's scale and shift are, it has one feature, of which
    each unit has a value of its own.
    """

    def __init__(self, grid: Indices, features: int, uses: int = 1, is_entrywise: bool = False) -> None:
        self.grid = grid
        self.shape: tuple[int, ...] = np.shape(grid)
        self.features = features
        self.uses = uses
        self.is_entrywise = is_entrywise

    @property
    def units(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether each of its columns of A is one sensitivity times one input, with no sum over uses."""
        return self.uses == 1 and not self.is_entrywise

    def weight(self, parameters: Array) -> Array:
        """Return its weights among all the parameters, of shape (units, features)."""
        return parameters[self.grid[:, : self.features]]

    def stretches(self) -> list[Stretch]:
        """Return the grid as stretches of consecutive indices."""
        found = []
        for first_column, part in [
            (0, self.grid[:, : self.features]),
            (self.features, self.grid[:, self.features :]),
        ]:
            indices = part.ravel()
            # No index follows −2, so the first one always begins a stretch.
            offsets = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
            lengths = np.diff(offsets, append=len(indices))
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                found.append(Stretch(int(indices[offset]), length, offset, part.shape[1], first_column))
        return found


class LayerOfArrays(LayerGrid):
    """A layer whose weight and bias each lie in one piece, so that entries of K need no table of indices.

    The weight is stored unit by unit, or feature by feature if it ``is_transposed``.
    """

    def __init__(
        self,
        units: int,
        features: int,
        weight_start: int,
        bias_start: int | None = None,
        *,
        uses: int = 1,
        is_entrywise: bool = False,
        is_transposed: bool = False,
    ) -> None:
        self.shape = (units, features + (bias_start is not None))
        self.features = features
        self.uses = uses
        self.is_entrywise = is_entrywise
        self._weight_span = slice(weight_start, weight_start + units * features)
        self._bias_start = bias_start
        self._is_transposed = is_transposed

    @cached_property
    def grid(self) -> Indices:  # type: ignore[override]
        columns = [self._as_matrix(np.arange(self._weight_span.start, self._weight_span.stop))]
        if self._bias_start is not None:
            columns.append(self._bias_start + np.arange(self.units)[:, None])
        return np.hstack(columns)

    def weight(self, parameters: Array) -> Array:
        return self._as_matrix(parameters[self._weight_span])

    def stretches(self) -> list[Stretch]:
        found = []
        if self.features:
            width = self.units if self._is_transposed else self.features
            length = self.units * self.features
            found.append(Stretch(self._weight_span.start, length, 0, width, 0, self._is_transposed))
        if self._bias_start is not None:
            found.append(Stretch(self._bias_start, self.units, first_column=self.features))
        return found

    def _as_matrix(self, weights: Array) -> Array:
        if self._is_transposed:
            return weights.reshape(self.features, self.units).T
        return weights.reshape(self.units, self.features)
