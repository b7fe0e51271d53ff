"""A = LJ for a network on many samples, as chunks whose terms are summed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, namespace
from gnopt.kernels.cuda import gram as cuda
from gnopt.matrices.base import Request
from gnopt.matrices.jacobian import KroneckerFactors, StackedJacobian
from gnopt.nn.curvature.chunk import Chunk, Model, Samples
from gnopt.nn.curvature.factors import Factors
from gnopt.nn.curvature.selection import select
from gnopt.nn.losses import CrossEntropy
from gnopt.threads import threaded_accumulate


class NetworkJacobian(StackedJacobian[Chunk]):
    """Activations are kept first, and then sensitivities, as far as ``memory_budget`` bytes reach."""

    def __init__(self, model: Model, samples: list[Samples], memory_budget: int) -> None:
        self.model, self.samples, self.memory_budget = model, samples, memory_budget
        dtype, ends = model.network.dtype, np.cumsum(list(map(len, samples)))
        converted = sum(first.X[0].size for first in samples[:1] if first.X.dtype != dtype)
        activations = ends * dtype.itemsize * (model.anatomy.activations + converted)
        factors = ends * dtype.itemsize * model.factor_entries
        room = min(memory_budget - activations.max(initial=0), memory_budget / 3)
        kept = zip(samples, activations <= memory_budget, factors <= room, strict=True)
        chunks = [Chunk(model, *settings) for settings in kept]
        super().__init__(chunks, model.anatomy.size, dtype, namespace(model.network.parameters))
        self.has_even_rows = model.anatomy.head is not None and not isinstance(model.loss, CrossEntropy)

    def astype(self, dtype: Any) -> "NetworkJacobian":
        return NetworkJacobian(self.model.astype(dtype), self.samples, self.memory_budget)

    def gram_entries(self, requests: Sequence[Request]) -> Array:
        anatomy = self.model.anatomy
        if anatomy.head is None and cuda.takes(self.xp, anatomy.depth, self.dtype):
            return self._gathered_entries(requests)
        plans = []
        for rows, cols in requests:
            down = select(self.model.anatomy, rows)
            plans.append((down, down if rows is cols else select(self.model.anatomy, cols)))

        def add(blocks: list[Array], factors: Factors) -> None:
            for block, (down, across) in zip(blocks, plans, strict=True):
                factors.add_block(block, down[0], across[0])

        entries = []
        for block, (down, across) in zip(
            self._sum(add, [tuple(map(len, r)) for r in requests]), plans, strict=True
        ):
            whole = (
                self.xp.where(self.xp.tri(len(block), dtype=bool), block.T, block)
                if down is across
                else block
            )
            entries.append(whole[down[1]].take(self.xp.asarray(across[1]), axis=1).ravel())
        return self.xp.concatenate(entries)

    def _gathered_entries(self, requests: Sequence[Request]) -> Array:
        places = self.model.anatomy.places[:, np.concatenate([side for pair in requests for side in pair])]
        shapes = np.array([(len(rows), len(cols)) for rows, cols in requests])
        symmetric = np.array([rows is cols for rows, cols in requests])

        def add(sums: list[Array], factors: Factors) -> None:
            sums[0] += factors.gathered_entries(places, shapes, symmetric)

        return self._sum(add, [(int(shapes.prod(axis=1).sum()),)], whole_layers=True)[0]

    def row_numbers(self) -> int:
        return sum(sum(group.factored_grid.shape) for group in self.model.anatomy.groups)

    def kronecker_grids(self) -> list[Indices]:
        return [self.model.anatomy.groups[number].grid for number in self._layers]

    def kronecker_factors(self) -> list[KroneckerFactors]:
        def add(sums: list[Array], factors: Factors) -> None:
            terms = (term for number in self._layers for term in factors.kronecker_factors(number))
            for total, term in zip(sums, terms, strict=True):
                total += term

        sums = self._sum(add, [(side, side) for grid in self.kronecker_grids() for side in grid.shape], True)
        return list(map(KroneckerFactors, sums[::2], sums[1::2]))

    def kronecker_diagonals(self, bases: Sequence[KroneckerFactors]) -> list[Array]:
        def add(sums: list[Array], factors: Factors) -> None:
            for total, number, basis in zip(sums, self._layers, bases, strict=True):
                total += factors.kronecker_diagonal(number, basis)

        return self._sum(add, [grid.shape for grid in self.kronecker_grids()], True)

    def unit_blocks(self) -> list[Array]:
        def add(sums: list[Array], factors: Factors) -> None:
            for total, number in zip(sums, self._layers, strict=True):
                factors.add_unit_blocks(total, number)

        return self._sum(add, [(*grid.shape, grid.shape[1]) for grid in self.kronecker_grids()], True)

    @property
    def _layers(self) -> list[int]:
        return [number for number, group in enumerate(self.model.anatomy.groups) if group.slots]

    def _sum(
        self,
        add: Callable[[list[Array], Factors], None],
        shapes: list[tuple[int, ...]],
        whole_layers: bool = False,
    ) -> list[Array]:
        def add_chunk(sums: list[Array], chunk: Chunk) -> None:
            for factors in chunk.factors(whole_layers):
                add(sums, factors)

        return threaded_accumulate(
            add_chunk, self.panels, lambda: [self.xp.zeros(shape, self.dtype) for shape in shapes], self.xp
        )
