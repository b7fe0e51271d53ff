"""The covariances J·P⁻¹·Jᵀ of new samples' outputs, from the factors of J's rows.

On a dense layer, row r of J is the matrix gᵣ·aᵀ, where all the rows of a sample share the inputs a. Whatever
is done to a is therefore done once for each sample, and the rows themselves are never formed.

- A Kronecker form is diagonal in the basis U ⊗ V, with the values S. The layer adds Σᵢ (Uᵀgᵣ)ᵢ·sᵢ·(Uᵀgₜ)ᵢ to
  the covariance of rows r and t, where s = (1/S)·(Vᵀa)², entry by entry. A diagonal form has no U and V.
- A Cholesky factor L whitens the row to Σᵢ gᵣᵢ·(L⁻¹[:, unit i]·a).
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, batches, dots, namespace, panel_entries, tuned
from gnopt.checks import require_memory
from gnopt.curvature.grid_rows import GridRows
from gnopt.curvature.matrix import GaussNewton
from gnopt.curvature.panel import Panel
from gnopt.errors import InputError
from gnopt.matrices.jacobian import KroneckerFactors
from gnopt.matrices.rows import RowFactors, Rows
from gnopt.problems.uncertainty.new_samples import require_finite
from gnopt.solvers.direct import Direct
from gnopt.solvers.kronecker import RotatedDiagonal
from gnopt.threads import serial_blas, threaded_map

_CACHED_ENTRIES = 1 << 19
"""Whitened rows are written and read again at once, so only about this many numbers are made together."""

_FEWEST_SAMPLES = 32
"""With fewer, a product would wait for L⁻¹ to be read from memory."""


class Gaussians(NamedTuple):
    """The outputs of some samples, and the covariance of each group of adjacent ones."""

    means: Array
    covariances: Array


class LayerForms(ABC):
    """P⁻¹, laid out for rows that come in factors."""

    @abstractmethod
    def forms(self, rows: Rows, size: int) -> Array:
        """Return C·P⁻¹·Cᵀ for each ``size`` adjacent rows C. Every sample has equally many rows."""

    def gaussians(self, test: GaussNewton, size: int, centred: bool) -> Gaussians:
        """Return J·P⁻¹·Jᵀ in float64 for each ``size`` adjacent outputs; if ``centred``, less their mean."""
        xp = test.xp
        model = test.objective.model
        outputs = model.structure.outputs
        row_bytes = test.dtype.itemsize * test.jacobian.row_numbers()
        # They are held as they come, rotated, and weighted.
        require_memory(3 * row_bytes * outputs, f"the gradients of {outputs:,} outputs", xp)

        def of_panel(panel: Panel) -> list[Gaussians]:
            pieces = []
            for rows, means in panel.whole_rows():
                require_finite(means)
                if centred:
                    rows = rows.centred(size)
                with np.errstate(over="ignore", invalid="ignore"):
                    pieces.append(Gaussians(means, self.forms(rows, size)))
            return pieces

        if test.objective.is_of_module:
            with serial_blas():  # Its threads would spin against PyTorch's.
                by_panel = [of_panel(panel) for panel in test.jacobian.current_panels()]  # type: ignore[attr-defined]
        else:
            by_panel = threaded_map(of_panel, test.jacobian.panels, xp)
        pieces = [piece for of_one in by_panel for piece in of_one]
        means = xp.concatenate([piece.means for piece in pieces])
        forms = xp.concatenate([piece.covariances for piece in pieces]).astype(float, copy=False)
        if not xp.isfinite(forms).all():
            raise InputError(f"in the test data: the variances are not all finite in {test.dtype}")
        # The rows of A carry the root of the mean's factor.
        return Gaussians(means, (forms + forms.mT) / (2 * model.scale))


class _Layer(NamedTuple):
    grid: Indices
    basis: KroneckerFactors
    weights: Array
    """The reciprocals of P's eigenvalues, shaped like the grid."""


class RotatedForms(LayerForms):
    """For a Kronecker or a diagonal form, in the arithmetic of ``dtype``."""

    def __init__(self, P: RotatedDiagonal, dtype: np.dtype) -> None:
        self._weights = (1 / (P.values + P.damping)).astype(dtype)
        self._layers = [
            _Layer(grid, basis.astype(dtype), self._weights[grid]) for grid, basis in P.kronecker_bases()
        ]

    def forms(self, rows: Rows, size: int) -> Array:
        return reduce(operator.add, (self._term(factor, size) for factor in rows.factors))

    def _term(self, factor: RowFactors, size: int) -> Array:
        grid, sensitivities, inputs = factor
        for layer in self._layers:
            if np.array_equal(layer.grid, grid):
                rotated = RowFactors(grid, sensitivities @ layer.basis.outputs, inputs @ layer.basis.inputs)
                return _weighted_grams(rotated, layer.weights, size)
        if grid.shape[1] == 1:  # These are whole rows, among whose parameters may be convolutions'.
            sensitivities = self._rotated_whole(grid[:, 0], sensitivities)
        return _weighted_grams(RowFactors(grid, sensitivities, inputs), self._weights[grid], size)

    def _rotated_whole(self, parameters: Indices, rows: Array) -> Array:
        """Return the rows times Q, given their entries for these parameters."""
        rotated = rows
        order = np.argsort(parameters, kind="stable")
        for grid, basis, _ in self._layers:
            if grid[0, 0] not in parameters:
                continue
            if rotated is rows:
                rotated = rows.copy()
            columns = order[np.searchsorted(parameters, grid, sorter=order)]
            D = rows.take(namespace(rows).asarray(columns), axis=1)
            rotated[:, columns] = GridRows(D[None]).rotated(*basis)[0]
        return rotated


def _weighted_grams(factor: RowFactors, weights: Array, size: int) -> Array:
    """Return C·diag(weights)·Cᵀ for each ``size`` adjacent rows C, on one grid."""
    _, sensitivities, inputs = factor
    units = sensitivities.shape[1]
    unit_weights = (inputs * inputs) @ weights.T
    weighted = sensitivities.reshape(len(inputs), -1, units) * unit_weights[:, None]
    return _grouped_products(weighted, sensitivities, size)


def _grouped_products(left: Array, right: Array, size: int) -> Array:
    """Return the inner products within each ``size`` adjacent rows, shaped (groups, size, size)."""
    shape = (-1, size, left.shape[-1])
    if size == 1:  # A matrix product for each row would be far slower.
        return dots(left.reshape(shape), right.reshape(shape), -1)[:, :, None]
    return left.reshape(shape) @ right.reshape(shape).mT


class WhitenedForms(LayerForms):
    """For a Cholesky factor L. Making it is collective, and every rank then holds all of L⁻¹."""

    def __init__(self, P: Direct) -> None:
        xp = P.matrix.xp
        # Its row j is what a row's entry for parameter j is multiplied by.
        self._whitening = xp.ascontiguousarray(P.whiten(xp.eye(P.shape[0])).T)
        self._laid_out: tuple[list[Indices], list[Array]] = ([], [])

    def forms(self, rows: Rows, size: int) -> Array:
        xp = namespace(self._whitening)
        order = len(self._whitening)
        samples = len(rows.factors[0].inputs)
        count = len(rows) // samples
        matrices = self._on_grids([factor.grid for factor in rows.factors])
        widest = max([count] + [len(grid) for grid, _, _ in rows.factors if grid.shape[1] > 1])
        entries = tuned(xp, host=_CACHED_ENTRIES, device=panel_entries(xp))

        def of_run(run: slice) -> Array:
            whitened = _whitened(rows[run.start * count : run.stop * count], matrices)
            return _grouped_products(whitened, whitened, size)

        runs = batches(samples, max(entries // (widest * order), _FEWEST_SAMPLES))
        return xp.concatenate(threaded_map(of_run, runs, xp))

    def _on_grids(self, grids: list[Indices]) -> list[Array]:
        """Return L⁻ᵀ's rows for each grid. With the inputs first, one product serves all the units."""
        known, matrices = self._laid_out
        if len(known) != len(grids) or not all(map(np.array_equal, known, grids)):
            matrices = [self._whitening[grid.T] for grid in grids]
            self._laid_out = (grids, matrices)
        return matrices


def _whitened(rows: Rows, matrices: Sequence[Array]) -> Array:
    """Return the rows times L⁻ᵀ, shaped (samples, rows, p). Each grid's matrix is (inputs, units, p)."""
    total: Any = 0  # The first term makes it an array.
    for (_, sensitivities, inputs), matrix in zip(rows.factors, matrices, strict=True):
        features, units, order = matrix.shape
        by_sample = sensitivities.reshape(len(inputs), -1, units)
        if features == 1:
            entries = (by_sample * inputs[:, None]).reshape(-1, units)
            total += (entries @ matrix[0]).reshape(len(inputs), -1, order)
        else:
            by_unit = inputs @ matrix.reshape(features, -1)
            total += by_sample @ by_unit.reshape(-1, units, order)
    return total
