"""Some rows of a Jacobian, kept as the factors from which they are made.

Within one layer, a row is the outer product of the units' sensitivities and the sample's inputs. That takes
units + inputs numbers where the row has units × inputs, and the inner product of two rows factors likewise:
⟨g ⊗ x, h ⊗ y⟩ = (g·h)(x·y).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gnopt.backend import Array, Indices, batches, dots, namespace, on_device
from gnopt.kernels.products import product

_VECTORS_AT_ONCE = 16
"""Each vector of a product needs a temporary of rows × units numbers, so only this many go together."""


class RowFactors(NamedTuple):
    """In row r, the entry of parameter ``grid[i, j]`` is ``outputs[r, i] · inputs[sample of r, j]``."""

    grid: Indices
    outputs: Array
    inputs: Array


@dataclass(frozen=True, eq=False)
class Rows:
    """An r × p matrix B. ``samples`` is non-decreasing, skips no value, and gives the sample of each row."""

    factors: list[RowFactors]
    samples: Indices
    width: int

    @classmethod
    def from_dense(cls, rows: Array) -> "Rows":
        """Plain rows, as one layer with a single unit, whose inputs are the rows themselves."""
        count, width = rows.shape
        ones = namespace(rows).ones((count, 1), rows.dtype)
        return cls([RowFactors(np.arange(width)[None], ones, rows)], np.arange(count), width)

    @classmethod
    def stack(cls, pieces: Sequence["Rows"]) -> "Rows":
        """The rows of one or more pieces with the same grids, one below the other."""
        if len(pieces) == 1:
            return pieces[0]
        xp = namespace(pieces[0].factors[0].inputs)
        factors = []
        for of_one_grid in zip(*(piece.factors for piece in pieces), strict=True):
            outputs = xp.concatenate([factor.outputs for factor in of_one_grid])
            inputs = xp.concatenate([factor.inputs for factor in of_one_grid])
            factors.append(RowFactors(of_one_grid[0].grid, outputs, inputs))

        samples = []
        earlier_samples = 0
        for piece in pieces:
            samples.append(piece.samples + earlier_samples)
            earlier_samples += piece.samples[-1] + 1
        return cls(factors, np.concatenate(samples), pieces[0].width)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, run: slice) -> "Rows":
        """One or more adjacent rows, which share this one's memory."""
        samples = self.samples[run]
        factors = [
            RowFactors(grid, outputs[run], inputs[samples[0] : samples[-1] + 1])
            for grid, outputs, inputs in self.factors
        ]
        return Rows(factors, samples - samples[0], self.width)

    @property
    def nbytes(self) -> int:
        return sum(factor.outputs.nbytes + factor.inputs.nbytes for factor in self.factors)

    @cached_property
    def _placed_factors(self) -> list[RowFactors]:
        """The factors with their grids beside them, so that a device is sent those only once."""
        xp = namespace(self.factors[0].inputs)
        return [factor._replace(grid=xp.asarray(factor.grid)) for factor in self.factors]

    @cached_property
    def _placed_samples(self) -> Array:
        return namespace(self.factors[0].inputs).asarray(self.samples)

    def to_dense(self) -> Array:
        """B as an array of shape (r, p)."""
        first = self.factors[0].outputs
        dense = namespace(first).zeros((len(self), self.width), first.dtype)
        for grid, outputs, inputs in self._placed_factors:
            dense[:, grid] = outputs[:, :, None] * inputs[self._placed_samples][:, None, :]
        return dense

    def scaled(self, weights: Array) -> "Rows":
        """diag(weights)·B, in the dtype of the weights."""
        factors = []
        for grid, outputs, inputs in self.factors:
            scaled_outputs = namespace(outputs).ascontiguousarray(outputs, weights.dtype) * weights[:, None]
            factors.append(RowFactors(grid, scaled_outputs, inputs.astype(weights.dtype, copy=False)))
        return Rows(factors, self.samples, self.width)

    def apply(self, vectors: Array) -> Array:
        """B·V, of shape (r, k), for V of shape (p, k)."""
        count = vectors.shape[1]
        result = namespace(vectors).zeros((len(self), count), vectors.dtype)
        for grid, outputs, inputs in self._placed_factors:
            units, features = grid.shape
            for run in batches(count, _VECTORS_AT_ONCE):
                # Each vector, as a matrix W on the grid, gives a row the entry gᵀWx.
                W = vectors[:, run].T[:, grid].reshape(-1, features)
                Wx = product(inputs, W.T).reshape(len(inputs), -1, units)
                result[:, run] += dots(Wx[self._placed_samples], outputs[:, None], -1)
        return result

    def apply_transpose(self, vectors: Array) -> Array:
        """Bᵀ·U, of shape (p, k), for U of shape (r, k)."""
        count = vectors.shape[1]
        xp = namespace(vectors)
        result = xp.zeros((count, self.width), vectors.dtype)
        for grid, outputs, inputs in self._placed_factors:
            for run in batches(count, _VECTORS_AT_ONCE):
                # On the grid, each vector u gives Σ over rows of u·g ⊗ x.
                coefficients = xp.ascontiguousarray(vectors[:, run])  # Or the reshaping would copy.
                weighted = (coefficients[:, :, None] * outputs[:, None, :]).reshape(len(self), -1)
                sums = self._summed_over_rows(weighted, inputs)
                result[run, grid] = sums.reshape(-1, *grid.shape)
        return result.T

    def _summed_over_rows(self, outputs: Array, inputs: Array) -> Array:
        """Σ over rows of the outer product of the row's outputs and its sample's inputs."""
        if len(inputs) == len(self):
            return product(outputs.T, inputs)
        if on_device(outputs):  # CuPy's reduceat takes differences of running sums, which cancel.
            return outputs.T @ inputs[self._placed_samples]
        first_rows = np.flatnonzero(np.diff(self.samples, prepend=-1, append=len(inputs)))
        rows_of_samples = csr_array((np.ones(len(self), outputs.dtype), np.arange(len(self)), first_rows))
        return product((rows_of_samples @ outputs).T, inputs)

    def has_grids_of(self, other: "Rows") -> bool:
        """Whether both are factored alike, as ``inner_products`` needs."""
        if len(self.factors) != len(other.factors):
            return False
        pairs = zip(self.factors, other.factors, strict=True)
        return all(np.array_equal(mine.grid, theirs.grid) for mine, theirs in pairs)

    def group_grams(self, size: int) -> Array:
        """C·Cᵀ for each ``size`` adjacent rows C, which share a sample, of shape (groups, size, size)."""
        first = self.factors[0].outputs
        total = namespace(first).zeros((len(self) // size, size, size), first.dtype)
        for _, outputs, inputs in self.factors:
            grouped = outputs.reshape(-1, size, outputs.shape[1])
            squared_inputs = (inputs**2).sum(axis=1)[self._placed_samples[::size]]
            total += grouped @ grouped.mT * squared_inputs[:, None, None]
        return total

    def centred(self, size: int) -> "Rows":
        """Each row less the mean of its group of ``size`` adjacent rows, which share a sample."""
        factors = []
        for grid, outputs, inputs in self.factors:
            grouped = outputs.reshape(-1, size, outputs.shape[1])
            deviations = grouped - grouped.mean(axis=1, keepdims=True)
            factors.append(RowFactors(grid, deviations.reshape(outputs.shape), inputs))
        return Rows(factors, self.samples, self.width)

    def inner_products(self, other: "Rows") -> Array:
        """B·Cᵀ = Σ over grids of (outputs·outputsᵀ) ∘ (inputs·inputsᵀ), without forming B or C."""

        def term(number: int) -> Array:
            mine = self.factors[number]
            theirs = other.factors[number]
            of_inputs = mine.inputs @ theirs.inputs.T
            product = mine.outputs @ theirs.outputs.T
            if of_inputs.shape != product.shape:  # Some samples have several rows.
                of_inputs = of_inputs.take(other._placed_samples, 1)[self._placed_samples]
            product *= of_inputs
            return product

        total = term(0)
        for number in range(1, len(self.factors)):
            total += term(number)
        return total
