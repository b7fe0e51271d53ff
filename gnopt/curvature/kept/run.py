"""What is kept for a run of panels, and the columns of A that follow from it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gnopt.backend import Array, Indices, batches
from gnopt.curvature.input_table import PADDING
from gnopt.curvature.kept.arrays import Apart, Bits, Joined, Span, Stored, WithoutZeros, is_for_bits
from gnopt.curvature.kept.plan import Form, Plan
from gnopt.curvature.kept.reading import Piece
from gnopt.curvature.model import Model
from gnopt.curvature.selection import Selection
from gnopt.curvature.source import OUTPUTS
from gnopt.kernels.gram import Columns

_ALL = slice(None)


class Run:
    """The pieces of several panels, joined so that each step of an entry works on all their samples."""

    def __init__(self, model: Model, plan: Plan, pieces: Sequence[Piece]) -> None:
        self.model = model
        self.plan = plan
        self.roots = [piece.root for piece in pieces]
        self.ends = [0, *itertools.accumulate(piece.samples for piece in pieces)]

        self.factors: dict[int, Stored] = {}
        for number in plan.forms:
            arrays = [piece.factors[number] for piece in pieces]
            self.factors[number] = Bits(arrays) if all(map(is_for_bits, arrays)) else Joined(arrays)
        self.inputs: dict[int, Stored] = {}
        for number in plan.places:
            inputs: list[Any] = [piece.inputs[number] for piece in pieces]
            is_borrowed = any(number in piece.borrowed for piece in pieces)
            is_sparse = any(isinstance(array, WithoutZeros) for array in inputs)
            self.inputs[number] = Apart(inputs) if is_borrowed or is_sparse else Joined(inputs)

    def parts(self, most_samples: int) -> list["Part"]:
        """Return the run in parts of whole panels, with at most so many samples unless a panel has more."""
        largest = int(np.diff(self.ends).max())
        parts = []
        for panels in batches(len(self.roots), most_samples // largest):
            samples = slice(self.ends[panels.start], self.ends[panels.stop])
            parts.append(Part(self, Span(panels, samples)))
        return parts


class Part:
    """Some panels of a run. In the shapes here, k counts directions, c the rows of L and n the samples."""

    def __init__(self, run: Run, span: Span) -> None:
        self._run = run
        self._span = span
        self._plan = run.plan
        self._layers = run.plan.structure.layers
        self._model = run.model
        self._xp = run.model.xp
        self._samples = span.samples.stop - span.samples.start

    def columns(self, selection: Selection) -> Columns:
        """Return the selected columns of A, in factored form."""
        if self._layers[selection.group].is_plain:
            sensitivities = self._sensitivities(selection.group, selection.units)
            inputs = self._inputs(selection.group, selection.inputs)[:, 0]
        else:
            sensitivities = self._summed_over_uses(selection)
            inputs = self._xp.ones((len(selection.inputs), self._samples), self._model.dtype)
        return Columns(sensitivities, inputs, selection.starts)

    def _factors(self, number: int, rows: Indices | slice) -> Array:
        return self._run.factors[number].take(rows, self._span)

    def _inputs(self, number: int, inputs: Indices, unit: int = 0) -> Array:
        """Return a, shaped (inputs, uses, n). It depends on the unit only if the layer has groups."""
        layer = self._layers[number]
        shape = (len(inputs), layer.uses, self._samples)
        is_bias = inputs == layer.features
        if is_bias.all():
            return self._xp.ones(shape, self._model.dtype)

        table = self._plan.places[number]
        group = unit * table.groups // layer.units
        # The bias has no feature. It borrows the place of the first one, which is then filled with ones.
        places = table.of(group * layer.features + np.where(is_bias, 0, inputs)).ravel()
        values = self._run.inputs[number].take(np.maximum(places, 0), self._span)
        values[np.flatnonzero(places == PADDING)] = 0
        values = values.reshape(shape)
        if table.are_tokens:
            values = values == self._xp.asarray(inputs[:, None, None])
        values = values.astype(self._model.dtype, copy=False)
        values[np.flatnonzero(is_bias)] = 1
        return values

    # Shared layers

    def _summed_over_uses(self, selection: Selection) -> Array:
        """Return whole columns of A, shaped (parameters, c, n)."""
        number = selection.group
        layer = self._layers[number]
        form = self._plan.forms[number]
        if form is Form.COLUMNS:
            return self._factors(number, selection.units)

        results = []
        for parameter in selection.units.tolist():
            unit, column = divmod(parameter, layer.shape[1])
            tangent = self._inputs(number, np.array([column]), unit)[0]
            factor = self._factors(number, slice(unit, unit + 1))[0]
            if form is Form.SENSITIVITIES:
                results.append(self._xp.einsum("un,ucn->cn", tangent, factor))
            else:
                tangent *= factor
                weight = self._weight(self._plan.following[number])
                results.append(weight[:, self._plan.feeds[number][unit]] @ tangent)
        if form is Form.SENSITIVITIES:
            return self._xp.stack(results)
        return self._pushed(self._plan.following[number], self._xp.stack(results))

    # Plain layers

    def _sensitivities(self, number: int, units: Indices | slice) -> Array:
        """Return G, shaped (units, c, n)."""
        factors = self._factors(number, units)
        if self._plan.forms[number] is Form.SENSITIVITIES:
            return factors[:, 0]

        following = self._plan.following[number]
        if following == OUTPUTS:
            chosen = np.arange(self._layers[number].units)[units]
            tangents = self._xp.zeros(
                (len(chosen), self._layers[number].units, self._samples), self._model.dtype
            )
            tangents[np.arange(len(chosen)), chosen] = factors[:, 0]
            return self._pushed(OUTPUTS, tangents)

        directions = self._weight(following)[:, units].T
        is_linked_on = self._plan.forms[following] is Form.LINK
        if is_linked_on and len(directions) <= self._model.rows_per_sample:
            return factors * self._pushed(following, directions[:, :, None])
        by_row_of_l = directions @ self._sensitivities(following, _ALL).swapaxes(0, 1)
        return factors * by_row_of_l.swapaxes(0, 1)

    def _pushed(self, number: int, tangents: Array) -> Array:
        """Carry tangents of a layer's units, or of the outputs, to A's rows: (k, units, n) to (k, c, n)."""
        while self._plan.forms.get(number) is Form.LINK:
            tangents = tangents * self._factors(number, _ALL)[:, 0]
            number = self._plan.following[number]
            if number != OUTPUTS:
                tangents = self._weight(number) @ tangents
        if number != OUTPUTS:
            return self._xp.einsum("kin,icn->kcn", tangents, self._factors(number, _ALL)[:, 0])

        images = []
        ends = np.array(self._run.ends) - self._span.samples.start
        for panel in range(self._span.panels.start, self._span.panels.stop):
            root = self._run.roots[panel]
            assert root is not None
            images.append(root.apply(tangents[..., ends[panel] : ends[panel + 1]]))
        return self._xp.concatenate(images, axis=-1)

    def _weight(self, number: int) -> Array:
        return self._layers[number].weight(self._model.parameters)
