"""The parameters in blocks, each with Adam's two moments: one block a layer, and one for all the rest.

A step loads a block's gradient into working memory that all blocks share, rotates it, normalises it there,
rotates it back, and adds it to the parameters.
"""

import math
from typing import Any

from gnopt.backend import Array
from gnopt.optimize.eigenbasis.arrays import Arrays, Settings
from gnopt.optimize.eigenbasis.basis import Basis, frame_length


class Block:
    """Parameters that share a step size. ``slots`` has, by a parameter's index, its place in the memory."""

    def __init__(
        self, arrays: Arrays, slots: dict[int, Array], coordinates: Array, bases: list[Basis]
    ) -> None:
        self._arrays = arrays
        self.slots = slots
        self.bases = bases
        self._coordinates = coordinates
        self.size = math.prod(coordinates.shape)
        self.mean = arrays.zeros(*coordinates.shape)
        self.mean_square = arrays.zeros(*coordinates.shape)
        self.boost = arrays.zeros(*coordinates.shape) + 1

    def curvature(self) -> dict[str, Array]:
        """Return the arrays that hold what is known of the curvature, by name."""
        named = {"mean_square": self.mean_square, "boost": self.boost}
        for side, basis in enumerate(self.bases):
            named[f"vectors.{side}"] = basis.vectors
            named[f"sketch.{side}"] = basis.sketch
        return named

    def start(self, gradients: list[Any], factor: float) -> float:
        """Find the bases from a first gradient, and return the sum of its coordinates' magnitudes."""
        self._load(gradients, factor)
        for basis in self.bases:
            basis.start()
            basis.rotate()
        return float(abs(self._coordinates).sum())

    def find_direction(self, gradients: list[Any], factor: float, settings: Settings, learn: bool) -> Any:
        """Leave the direction for factor·gradients in the slots, and return Σ boost·√v."""
        self._load(gradients, factor)
        for basis in self.bases:
            basis.rotate(learn)
        noise = self._arrays.normalize(self._coordinates, self.mean, self.mean_square, self.boost, settings)
        for basis in reversed(self.bases):
            basis.rotate_back()
        return noise

    def refresh(self) -> None:
        """Update the bases and carry the momentum over. Like eigenvalues, the mean squares stay in place."""
        if not self.bases:
            return
        self._coordinates[...] = self.mean
        for basis in reversed(self.bases):
            basis.rotate_back()
        for basis in self.bases:
            basis.refresh()
            basis.rotate()
        self.mean[...] = self._coordinates

    def _load(self, gradients: list[Any], factor: float) -> None:
        for index, slot in self.slots.items():
            if gradients[index] is None:
                slot[...] = 0
            else:
                self._arrays.scale_into(slot, gradients[index], factor)


Shapes = dict[int, tuple[int, ...]]
"""Parameters' shapes, by their indices."""


def make_blocks(arrays: Arrays, shapes: list[tuple[int, ...]]) -> list[Block]:
    """Return a block for each layer, and then one for the parameters in no layer, if there are any."""
    layers, others = _find_layers(shapes)
    needs = [_layer_memory(*_grid(layer)) for layer in layers]
    memory = arrays.zeros(max([_entries(others), *needs]))
    blocks = [_layer_block(arrays, layer, memory) for layer in layers]
    if others:
        row = memory[: _entries(others)].reshape(1, -1)
        blocks.append(Block(arrays, _slots(others, row), row, []))
    return blocks


def _find_layers(shapes: list[tuple[int, ...]]) -> tuple[list[Shapes], Shapes]:
    """Return each weight with its bias, if it has one, and apart from them the other non-empty parameters."""
    layers = []
    others = {index: shape for index, shape in enumerate(shapes) if math.prod(shape)}
    for index, shape in list(others.items()):
        if len(shape) < 2:
            continue
        layer = {index: others.pop(index)}
        vectors = 0
        while others.get(index + 1 + vectors) == shape[:1]:
            vectors += 1
        # A normalisation's gain and shift come as a pair, so a bias makes the number odd.
        if vectors % 2:
            layer[index + 1] = others.pop(index + 1)
        layers.append(layer)
    return layers, others


def _entries(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def _grid(layer: Shapes) -> tuple[int, int]:
    """Return a layer's numbers of units and of inputs, with its bias as one more input."""
    units = next(iter(layer.values()))[0]
    return units, _entries(layer) // units


def _layer_memory(units: int, inputs: int) -> int:
    """Return the entries that ``_layer_block`` takes. A short side is not rotated in place."""
    entries = frame_length(units) * frame_length(inputs)
    if frame_length(units) == units:
        entries += units * frame_length(inputs)
    if frame_length(inputs) == inputs:
        entries += units * inputs
    return entries


def _layer_block(arrays: Arrays, layer: Shapes, memory: Array) -> Block:
    """Lay out a layer's grid, the same with its inputs rotated, and then with its units rotated too."""
    units, inputs = _grid(layer)
    height = frame_length(units)
    width = frame_length(inputs)
    coordinates, memory = _carve(memory, height, width)
    if height > units:
        half_rotated = coordinates[-units:]
    else:
        half_rotated, memory = _carve(memory, units, width)
    if width > inputs:
        grid = half_rotated[:, -inputs:]
    else:
        grid, memory = _carve(memory, units, inputs)
    bases = [Basis(arrays, grid, half_rotated), Basis(arrays, half_rotated.T, coordinates.T)]
    return Block(arrays, _slots(layer, grid), coordinates, bases)


def _carve(memory: Array, rows: int, columns: int) -> tuple[Array, Array]:
    """Return a matrix at the start of the memory, and the memory after it."""
    return memory[: rows * columns].reshape(rows, columns), memory[rows * columns :]


def _slots(shapes: Shapes, grid: Array) -> dict[int, Array]:
    """Return views of the grid's columns, side by side, in the parameters' shapes."""
    slots = {}
    start = 0
    for index, shape in shapes.items():
        stop = start + math.prod(shape) // len(grid)
        slots[index] = grid[:, start:stop].reshape(shape)
        start = stop
    return slots
