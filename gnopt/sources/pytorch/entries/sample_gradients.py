"""Each sample's own gradient of gᵀ·outputs, for k cotangents g at once. These are rows of A.

One backward pass for each cotangent reaches the layers that are asked for, and computes no weight's gradient.
A layer's formula then gives only the entries that are wanted. A free parameter has no formula, and takes
a backward pass for each sample alone.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gnopt.backend import Array, Indices, batches
from gnopt.sources.pytorch.entries.owners import Owners, owners_of, scales_for
from gnopt.sources.pytorch.entries.uses import Use, uses_in
from gnopt.sources.pytorch.linearization import TorchLinearization
from gnopt.sources.pytorch.running import exact_arithmetic
from gnopt.sources.pytorch.source import TorchSource

_ENTRIES_AT_ONCE = 1 << 21
"""Whole gradients are formed for as many samples as take this many numbers, which then stay cached."""

_MOST_SUMS = 16
"""Of a row's entries. So many are unlikely to be all small by chance."""


class SampleGradients:
    """The uses of every parameter on one batch, and whose their rows are. Parameters go by their numbers."""

    def __init__(self, source: TorchSource, linearization: TorchLinearization) -> None:
        self.source = source
        self.X = linearization.inputs
        self.linearization = linearization
        self.uses = uses_in(linearization.result, source.tensors).of_parameter
        self._owners: dict[tuple[Any, int], Owners | None] = {}
        self._find_owners()
        for number, uses in enumerate(self.uses):
            if uses is not None and any(self._owners[use.node, use.layer.rows] is None for use in uses):
                self.uses[number] = None

    def owners(self, use: Use) -> Owners:
        owners = self._owners[use.node, use.layer.rows]
        assert owners is not None
        return owners

    def is_free(self, number: int) -> bool:
        return self.uses[number] is None

    def sensitivities(self, cotangents: Any, numbers: Iterable[int]) -> dict[Any, Any]:
        """Return G, of shape (k, …), for each node in which these parameters are used."""
        edges = {use.node: use.edge for number in numbers for use in self.uses[number] or ()}
        carried = self.linearization.carried_back(cotangents, list(edges.values()))
        dtype = self.source.tensors[0].dtype
        return {node: G.to(dtype) for node, G in zip(edges, carried, strict=True) if G is not None}

    def _find_owners(self) -> None:
        count = len(self.X)
        keys = {(use.node, use.layer.rows) for uses in self.uses for use in uses or ()}
        self._owners = dict.fromkeys(keys, Owners(count))
        if count == 1:
            return
        result = self.linearization.result
        generator = torch.Generator().manual_seed(0)
        cotangent = torch.randn((1, *result.shape), generator=generator).to(result)
        marks = 1 + torch.randperm(count, generator=generator).numpy()

        def by_row(scales: Array) -> dict[tuple[Any, int], Array]:
            scaled = cotangent * torch.from_numpy(scales).to(result).reshape(count, *[1] * (result.ndim - 1))
            G = self.sensitivities(scaled, range(len(self.uses)))
            return {(node, rows): _narrowed(G[node], rows) for node, rows in keys if node in G and rows}

        with exact_arithmetic():
            plain, marked = map(by_row, scales_for(marks))
        for key in plain:
            self._owners[key] = owners_of(plain[key], marked[key], marks, result.device)

    # Parameters with a formula. ``G`` comes from ``sensitivities``.

    def chosen(self, G: dict[Any, Any], count: int, number: int, places: Indices) -> Any:
        """Return the gradients at these places in a parameter, shaped (k = ``count``, samples, places)."""
        wanted = torch.as_tensor(places, device=self.source.device)
        uses = self._uses_with_effect(G, number)
        if self._is_one_whole_use(uses, number):
            gradients = uses[0].layer.chosen(G[uses[0].node], self.owners(uses[0]), wanted)
            return gradients.to(self.source.tensors[number].dtype)
        total = self.source.tensors[number].new_zeros((count, len(self.X), len(places)))
        for use in uses:
            is_inside, in_layer = _places_in_view(use.view, wanted)
            if len(in_layer):
                total[..., is_inside] += use.layer.chosen(G[use.node], self.owners(use), in_layer)
        return total

    def whole(self, G: dict[Any, Any], count: int, number: int, samples: slice) -> Any:
        """Return a parameter's gradients for some samples, shaped (k = ``count``, samples, its size)."""
        parameter = self.source.tensors[number]
        uses = self._uses_with_effect(G, number)
        if self._is_one_whole_use(uses, number):
            return uses[0].layer.gradients(G[uses[0].node], self.owners(uses[0]), samples).flatten(2)
        total = parameter.new_zeros((count, samples.stop - samples.start, parameter.numel()))
        for use in uses:
            _viewed(total, use.view).add_(use.layer.gradients(G[use.node], self.owners(use), samples))
        return total

    def add_squares(self, out: Any, G: dict[Any, Any], count: int, number: int) -> None:
        """Add the squares of a parameter's gradients, over all cotangents and samples, to a vector."""
        uses = self._uses_with_effect(G, number)
        if len(uses) == 1:
            squares = uses[0].layer.squares(G[uses[0].node], self.owners(uses[0]))
            if squares is not None:
                _viewed(out, uses[0].view).add_(squares)
                return
        if uses:
            for samples in self.runs(count * len(out)):
                gradients = self.whole(G, count, number, samples)
                out += gradients.square_().sum((0, 1))

    def runs(self, entries_per_sample: int) -> list[slice]:
        """Return the samples in runs that are small enough to work on at once."""
        return batches(len(self.X), _ENTRIES_AT_ONCE // max(entries_per_sample, 1))

    def is_idle(self, G: dict[Any, Any], number: int) -> bool:
        """Return whether no sample of this batch goes through the parameter, as may befall an expert."""
        return not self.is_free(number) and not self._uses_with_effect(G, number)

    def _uses_with_effect(self, G: dict[Any, Any], number: int) -> list[Use]:
        return [use for use in self.uses[number] or () if use.node in G and use.layer.rows]

    def _is_one_whole_use(self, uses: list[Use], number: int) -> bool:
        """Return whether the parameter's gradient is that of one layer, in the same order."""
        size = self.source.tensors[number].numel()
        return len(uses) == 1 and uses[0].view.numel() == size and uses[0].view.is_contiguous()

    # Any parameters

    def columns(self, cotangents: Any, wanted: dict[int, tuple[Indices, Indices]], width: int) -> Any:
        """Return the gradients' entries that ``by_parameter`` lists, shaped (k, samples, ``width``)."""
        count = len(cotangents)
        # Each column's entries lie together, as a block's inner products and a store want them.
        columns = self.source.tensors[0].new_zeros((width, count, len(self.X))).movedim(0, -1)
        G = self.sensitivities(cotangents, wanted)
        free = [number for number in wanted if self.is_free(number)]
        for number, (members, places) in wanted.items():
            if not self.is_free(number):
                columns[..., members] = self.chosen(G, count, number, places)
        for sample, gradients in enumerate(self.alone(cotangents, free)):
            for number, gradient in zip(free, gradients, strict=True):
                members, places = wanted[number]
                columns[:, sample, members] = gradient[:, places]
        return columns

    def joined(self, cotangents: Any, numbers: Sequence[int]) -> Any:
        """Return these parameters' whole gradients end to end, shaped (k, samples, their sizes' sum)."""
        G = self.sensitivities(cotangents, numbers)
        free = [number for number in numbers if self.is_free(number)]
        of_free = zip(*self.alone(cotangents, free), strict=True)
        pieces = {number: torch.stack(each, dim=1) for number, each in zip(free, of_free, strict=True)}
        for number in numbers:
            if number not in pieces:
                pieces[number] = self.whole(G, len(cotangents), number, slice(0, len(self.X)))
        return torch.cat([pieces[number] for number in numbers], dim=2)

    def alone(self, cotangents: Any, numbers: Sequence[int]) -> Iterator[list[Any]]:
        """Yield for each sample in turn these parameters' gradients, each shaped (k, its size)."""
        parameters = [self.source.tensors[number] for number in numbers]
        if not parameters:
            return
        for sample in range(len(self.X)):
            own = slice(sample, sample + 1)
            linearization = self.source.linearize(self.X[own])
            own_cotangents = cotangents[:, own].reshape(len(cotangents), *linearization.result.shape)
            gradients = []
            for parameter, found in zip(
                parameters, linearization.carried_back(own_cotangents, parameters), strict=True
            ):
                if found is None:
                    found = parameter.new_zeros((len(cotangents), *parameter.shape))
                gradients.append(found.reshape(len(cotangents), -1))
            yield gradients


def by_parameter(starts: Indices, indices: Indices) -> dict[int, tuple[Indices, Indices]]:
    """Return, for each parameter with some of the flat indices, which they are and their places in it."""
    numbers = np.searchsorted(starts, indices, side="right") - 1
    order = np.argsort(numbers, kind="stable")
    distinct, firsts = np.unique(numbers[order], return_index=True)
    found = {}
    for number, members in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False):
        found[number] = (members, indices[members] - starts[number])
    return found


def _narrowed(G: Any, rows: int) -> Array:
    """Return a few sums of each row's entries, which tell its owner as well as all of them do.

    They are on the host, and shaped (sums, rows). The sums have random weights. Plain ones cancel before a
    normalisation or a difference.
    """
    by_row = G.reshape(rows, -1)
    terms, left_over = divmod(by_row.shape[1], _MOST_SUMS)
    sums = by_row
    if by_row.shape[1] > _MOST_SUMS:
        weights = torch.randn(terms + 1, generator=torch.Generator().manual_seed(0)).to(G)
        in_runs = by_row[:, left_over:].unflatten(1, (_MOST_SUMS, terms))
        sums = in_runs @ weights[1:]
        sums[:, :left_over] += weights[0] * by_row[:, :left_over]
    return np.ascontiguousarray(sums.numpy(force=True).T)


def _viewed(flat: Any, view: Any) -> Any:
    """Return the same view of the last axis of ``flat`` as ``view`` is of a flattened parameter."""
    size = (*flat.shape[:-1], *view.shape)
    return flat.as_strided(
        size, (*flat.stride()[:-1], *view.stride()), flat.storage_offset() + view.storage_offset()
    )


def _places_in_view(view: Any, places: Any) -> tuple[Any, Any]:
    """Return which places of a flattened parameter lie in the view, and where in the flattened view."""
    remainders = places - view.storage_offset()
    is_inside = remainders >= 0
    in_view = torch.zeros_like(places)
    for axis in sorted(range(view.ndim), key=view.stride, reverse=True):
        if view.shape[axis] > 1:
            positions = remainders // view.stride(axis)
            remainders = remainders % view.stride(axis)
            is_inside &= positions < view.shape[axis]
            in_view += positions * math.prod(view.shape[axis + 1 :])
    is_inside &= remainders == 0
    return is_inside, in_view[is_inside]
