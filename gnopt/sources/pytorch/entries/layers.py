"""Each sample's own gradient, for the kinds of layer whose formula is known.

A layer's node of the graph has a *sensitivity* G: a cotangent of the outputs, carried back to it. The first
axes of G number its *rows*, and each row belongs to one sample. ``Owners`` sorts the rows by sample, so that
the arrays here are shaped (k, samples, rows of a sample, …), for k cotangents at once.

    a product          Σ over rows of G[i]·a[j] for the weight (i, j) and the inputs a. A convolution's inputs
                       are patches, and a transposed one's sensitivities are.
    an entrywise one   Σ over rows of G[i]·x[i], as for a normalisation's scale. For a bias, x is 1.
    an embedding       Σ of G[j] over the rows whose token is i.

Goodfellow, "Efficient per-example gradient computations", 2015.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gnopt.sources.pytorch.entries.owners import Owners

_GATHERING_COST = 30
"""A chosen weight's gradient costs as much as this many do within a matrix product."""


class Layer(ABC):
    """One use of some weights, of this ``shape``, whose sensitivity has so many ``rows``."""

    shape: tuple[int, ...]
    rows: int

    @abstractmethod
    def gradients(self, G: Any, owners: Owners, samples: slice) -> Any:
        """Return the gradients of these samples, of shape (k, samples, *shape)."""

    def chosen(self, G: Any, owners: Owners, places: Any) -> Any:
        """Return every sample's gradient at these flat places of the shape, shaped (k, samples, places)."""
        return self.gradients(G, owners, slice(None)).flatten(2)[..., places]

    def squares(self, G: Any, owners: Owners) -> Any | None:
        """Return the sum of the gradients' squares, if that needs less work than the gradients do."""
        return None


class Sides(NamedTuple):
    """Two arrays shaped (k or 1, samples, terms, features). A gradient is Σ over terms of left ⊗ right."""

    left: Any
    right: Any


def summed_products(left: Any, right: Any) -> Any:
    """Return leftᵀ·right, for arrays shaped (k or 1, …, terms, features).

    ``@`` would copy a side that the k cotangents share, k times. Here they are further rows of one product.
    """
    return torch.einsum("k...ti,k...tj->k...ij", left, right)


def _by_feature(side: Any, features: Any) -> Any:
    """Return these features on the first axis, along which gathering is far quicker than along the last."""
    by_feature = side.movedim(-1, 0)
    if len(features) > len(by_feature):  # Each is read several times.
        by_feature = by_feature.contiguous()
    return by_feature.index_select(0, features)


@dataclass(eq=False)
class Dense(Layer):
    """inputs @ weightᵀ, for a weight of shape (units, features)."""

    shape: tuple[int, ...]
    rows: int
    inputs: Callable[[], Any]

    def sides(self, G: Any, owners: Owners, samples: slice = slice(None)) -> Sides:
        G = G.reshape(len(G), self.rows, self.shape[0])
        return Sides(owners.sorted(G)[:, samples], owners.sorted(self.inputs()[None])[:, samples])

    def sensitivities_by_use(self, G: Any, owners: Owners, samples: slice) -> Any:
        """Return a view of shape (samples, k, units, uses)."""
        return owners.sorted(G.reshape(len(G), self.rows, self.shape[0]))[:, samples].permute(1, 0, 3, 2)

    def inputs_by_use(self, G: Any, owners: Owners, samples: slice) -> Any:
        """Return a view of shape (samples, features, uses)."""
        return owners.sorted(self.inputs()[None])[0, samples].mT

    def gradients(self, G: Any, owners: Owners, samples: slice) -> Any:
        left, right = self.sides(G, owners, samples)
        return summed_products(left, right)

    def chosen(self, G: Any, owners: Owners, places: Any) -> Any:
        left, right = self.sides(G, owners)
        if left.shape[2] > 1 and _GATHERING_COST * len(places) > math.prod(self.shape):
            return super().chosen(G, owners, places)
        terms = _by_feature(left, places // self.shape[1])
        terms *= _by_feature(right, places % self.shape[1])
        return terms.sum_to_size(*terms.shape[:3], 1)[..., 0].movedim(0, -1)

    def squares(self, G: Any, owners: Owners) -> Any | None:
        left, right = self.sides(G, owners)
        if left.shape[2] > 1:
            return None
        return left.square().sum((0, 2)).T @ right[0, :, 0].square()


@dataclass(eq=False)
class Convolution(Layer):
    """In any number of dimensions, with a weight of shape (channels, channels of a group, *kernel).

    The first channels are the outputs', or the inputs' if it ``is_transposed``.
    """

    shape: tuple[int, ...]
    rows: int
    inputs: Callable[[], Any]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    is_transposed: bool

    def sides(self, G: Any, owners: Owners, samples: slice = slice(None)) -> Sides:
        """The features on the right are those of all groups, one after another."""
        images, patches = self._images_and_patches(G, owners, samples)
        dimensions = len(self.stride)
        left = images.movedim(3, -1).flatten(2, -2)
        # (k, samples, rows, *kernel with its channel, *positions) becomes (k, samples, terms, features).
        right = patches.flatten(-dimensions).flatten(3, -2).mT.flatten(2, 3)
        return Sides(left, right)

    def sensitivities_by_use(self, G: Any, owners: Owners, samples: slice) -> Any:
        """Return them shaped (samples, k, channels, uses), unless it is transposed."""
        return owners.sorted(G)[:, samples].movedim((1, 3), (0, 2)).flatten(3)

    def inputs_by_use(self, G: Any, owners: Owners, samples: slice) -> Any:
        """Return the patches, shaped (samples, features, uses), unless it is transposed."""
        _, patches = self._images_and_patches(G, owners, samples)
        dimensions = len(self.stride)
        # The rows of a sample go from before the kernel's axes to before the positions.
        by_feature = patches[0].movedim(1, -dimensions - 1)
        return by_feature.reshape(len(by_feature), math.prod(self.shape[1:]), -1)

    def gradients(self, G: Any, owners: Owners, samples: slice) -> Any:
        by_group = [side.unflatten(3, (self.groups, -1)) for side in self.sides(G, owners, samples)]
        left, right = (side.movedim(3, 2) for side in by_group)
        return summed_products(left, right).flatten(2).unflatten(2, self.shape)

    def chosen(self, G: Any, owners: Owners, places: Any) -> Any:
        if _GATHERING_COST * len(places) > math.prod(self.shape):
            return super().chosen(G, owners, places)
        images, patches = self._images_and_patches(G, owners, slice(None))
        channels, in_group, *offsets = torch.unravel_index(places, self.shape)
        other_channels = channels // (self.shape[0] // self.groups) * self.shape[1] + in_group
        terms = images[:, :, :, channels] * patches[:, :, :, other_channels, *offsets]
        return terms.flatten(4).sum((2, 4))

    def _images_and_patches(self, G: Any, owners: Owners, samples: slice) -> tuple[Any, Any]:
        """Return (k, samples, rows, channels, *positions), and the patches, (…, *kernel, *positions)."""
        images = owners.sorted(G)[:, samples]
        source = owners.sorted(self.inputs()[None])[:, samples]
        if self.is_transposed:
            images, source = source, images
        margins = [margin for width in reversed(self.padding) for margin in (width, width)]
        padded = torch.nn.functional.pad(source, margins)
        steps = padded.stride()[4:]
        within_kernel = [step * gap for step, gap in zip(steps, self.dilation, strict=True)]
        between_positions = [step * gap for step, gap in zip(steps, self.stride, strict=True)]
        size = (*padded.shape[:4], *self.shape[2:], *images.shape[4:])
        return images, padded.as_strided(size, (*padded.stride()[:4], *within_kernel, *between_positions))


@dataclass(eq=False)
class Entrywise(Layer):
    """Weights that are broadcast to the shape ``whole``, and added or multiplied by a ``factor``.

    ``shape`` has as many axes as ``whole``, with 1 wherever the weights repeat.
    """

    shape: tuple[int, ...]
    whole: tuple[int, ...]
    factor: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        self._row_axes = next((axis for axis, size in enumerate(self.shape) if size != 1), len(self.shape))
        self.rows = math.prod(self.whole[: self._row_axes])

    @cached_property
    def _factor(self) -> Any:
        return None if self.factor is None else self.factor()

    def gradients(self, G: Any, owners: Owners, samples: slice) -> Any:
        G = G.reshape(len(G), *self.whole)
        if self._factor is not None:
            G = G * self._factor
        of_a_row = self.shape[self._row_axes :]
        by_row = G.reshape(len(G), self.rows, *self.whole[self._row_axes :])
        summed = owners.sorted(by_row.sum_to_size(len(G), self.rows, *of_a_row))[:, samples].sum(2)
        return summed.reshape(*summed.shape[:2], *self.shape)


@dataclass(eq=False)
class Embedding(Layer):
    """A table of shape (tokens, features), of which each row of G looked up one of ``tokens``.

    A token of −1 stands for the padding, which PyTorch takes for a constant.
    """

    shape: tuple[int, ...]
    tokens: Any

    def __post_init__(self) -> None:
        self.rows = len(self.tokens)

    def gradients(self, G: Any, owners: Owners, samples: slice) -> Any:
        G, tokens = self._sorted(G, owners)
        G = G[:, samples]
        table = G.new_zeros(*G.shape[:2], *self.shape)
        return table.scatter_add_(2, tokens[None, samples, :, None].expand_as(G), G)

    def chosen(self, G: Any, owners: Owners, places: Any) -> Any:
        if _GATHERING_COST * len(places) > math.prod(self.shape):
            return super().chosen(G, owners, places)
        G, tokens = self._sorted(G, owners)
        wanted_tokens, features = torch.unravel_index(places, self.shape)
        return (G[..., features] * (tokens[..., None] == wanted_tokens)).sum(2)

    def squares(self, G: Any, owners: Owners) -> Any:
        """Only the pairs of a sample and a token that occur are formed."""
        G, tokens = self._sorted(G, owners)
        samples = torch.arange(len(tokens), device=tokens.device)[:, None]
        pairs, pair_of_row = torch.unique(samples * self.shape[0] + tokens, return_inverse=True)
        sums = G.new_zeros(len(G), len(pairs), self.shape[1])
        sums.index_add_(1, pair_of_row.flatten(), G.flatten(1, 2))
        return G.new_zeros(self.shape).index_add_(0, pairs % self.shape[0], sums.square().sum(0))

    def _sorted(self, G: Any, owners: Owners) -> tuple[Any, Any]:
        """Return G and the tokens by sample. The padding becomes token 0, with no sensitivity."""
        G = G.reshape(len(G), self.rows, -1) * (self.tokens >= 0)[:, None]
        return owners.sorted(G), owners.sorted(self.tokens.clamp(min=0)[None])[0]
