"""A layer's inputs without repeats. A convolution's patches would hold each pixel many times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gnopt.backend import Array, Indices

PADDING = -1
"""The place of an input that is always zero."""


class Places(NamedTuple):
    """Where each feature finds its input at each use. The first ``feature_axes`` number the features.

    The units fall into so many equal ``groups``, each with features of its own, which follow one another.
    If the values ``are_tokens``, as an embedding's are, feature j is 1 where the token is j, and else 0.
    """

    view: Indices
    feature_axes: int
    groups: int = 1
    are_tokens: bool = False

    def of(self, features: Indices) -> Indices:
        """Return the places of these features, shaped (features, uses)."""
        chosen = self.view[np.unravel_index(features, self.view.shape[: self.feature_axes])]
        return chosen.reshape(len(features), math.prod(chosen.shape[1:]))


class InputTable(NamedTuple):
    """``values`` has a row for each sample, and ``places`` are its columns."""

    values: Array
    places: Places

    @classmethod
    def of_uses(cls, inputs: Array, is_entrywise: bool) -> "InputTable":
        """Return the table for inputs of shape (samples, uses, features)."""
        samples, uses, features = inputs.shape
        places = np.arange(uses * features).reshape(uses, features).T
        groups = features if is_entrywise else 1
        return cls(inputs.reshape(samples, uses * features), Places(places, 1, groups))

    @classmethod
    def of_tokens(cls, tokens: Array, vocabulary: int) -> "InputTable":
        """Return the table of an embedding, for tokens of shape (samples, uses)."""
        uses = tokens.shape[1]
        return cls(tokens, Places(np.broadcast_to(np.arange(uses), (vocabulary, uses)), 1, are_tokens=True))

    @classmethod
    def of_patches(
        cls,
        images: Array,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int = 1,
    ) -> "InputTable":
        """Return the table of a convolution of images that are shaped (samples, channels, *sides)."""
        pixels = np.arange(math.prod(images.shape[1:])).reshape(images.shape[1:])
        margins = [(0, 0), *((width, width) for width in padding)]
        padded = np.pad(pixels, margins, constant_values=PADDING)

        sides = range(1, pixels.ndim)
        reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
        windows = sliding_window_view(padded, reach, sides)  # type: ignore[call-overload]
        windows = windows[:, *(slice(None, None, step) for step in (*stride, *dilation))]
        # (channels, *positions, *kernel) becomes (channels, *kernel, *positions).
        by_feature = np.moveaxis(windows, sides, range(-len(sides), 0))
        return cls(images.reshape(len(images), -1), Places(by_feature, pixels.ndim, groups))
