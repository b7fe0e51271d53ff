"""From one panel's linearisation to a plan, and to the arrays that a plan keeps."""

from dataclasses import dataclass, field

import numpy as np

from gnopt.backend import Array, Indices, batches, is_device
from gnopt.curvature.arguments import Arguments
from gnopt.curvature.input_table import PADDING, InputTable
from gnopt.curvature.kept.arrays import WithoutZeros, stored_bytes
from gnopt.curvature.kept.links import Link, read_link
from gnopt.curvature.kept.plan import Form, Plan, Planner, Room, Survey
from gnopt.curvature.layer_grid import LayerGrid
from gnopt.curvature.panel import Panel
from gnopt.curvature.source import OUTPUTS
from gnopt.losses import Root

_PASS_FACTOR = 4
"""Rows of L go back together until their sensitivities take this many times ``work_entries``."""

_PATCH_PARTS = 16
"""Patches are formed for as many samples as take this part of ``work_entries``, which then stay cached."""


@dataclass
class Piece:
    """What is kept of one panel, by the layers' numbers, with the samples on the last axis.

    ``factors`` has a layer's slopes, sensitivities or columns, as its form says. The ``borrowed`` inputs are
    views of the samples. There is a ``root`` only if a link leads to the outputs.
    """

    samples: int
    factors: dict[int, Array] = field(default_factory=dict)
    inputs: dict[int, Array | WithoutZeros] = field(default_factory=dict)
    borrowed: set[int] = field(default_factory=set)
    feeds: dict[int, Indices] = field(default_factory=dict)
    root: Root | None = None

    @property
    def nbytes(self) -> int:
        own_inputs = [array for number, array in self.inputs.items() if number not in self.borrowed]
        return sum(map(stored_bytes, [*self.factors.values(), *own_inputs])) + _bytes_in(self.root)


class Reading:
    """The layers of one panel. Panels whose ``signature`` is the same can share a plan."""

    def __init__(self, panel: Panel) -> None:
        self._model = panel.model
        self._samples = panel.samples
        self._batch = panel.batch
        self._linearized = panel.linearized()
        self._structure, self._reader = panel.layers(self._linearized)
        layers = [(layer.uses, layer.is_entrywise, *layer.stretches()) for layer in self._structure.layers]
        self.signature = (self._structure.sample_shape, *layers)

    def plan(self, room: Room) -> Plan:
        """Return the plan for panels like this one."""
        surveys = []
        places = {}
        links = {}
        for number, layer in enumerate(self._structure.layers):
            table = self._table(number)
            link = self._link(number)
            surveys.append(self._survey(layer, table, link))
            places[number] = table.places
            if link is not None:
                links[number] = link

        model = self._model
        planner = Planner(self._structure, surveys, model.rows_per_sample, model.dtype.itemsize, room)
        forms = planner.forms
        linked = [number for number, form in forms.items() if form is Form.LINK]
        return Plan(
            structure=self._structure,
            forms=forms,
            sparse=planner.sparse,
            following={number: links[number].following for number in linked},
            feeds={number: links[number].feeds for number in linked},
            places={number: places[number] for number, form in forms.items() if form is not Form.COLUMNS},
            bytes_per_sample=planner.bytes_per_sample(),
        )

    def piece(self, plan: Plan) -> Piece | None:
        """Return what the plan keeps, or None if this panel lacks one of its links."""
        piece = Piece(self._samples)
        for number, following in plan.following.items():
            link = self._link(number)
            if link is None or link.following != following:
                return None
            piece.factors[number] = link.slopes
            piece.feeds[number] = link.feeds
            if following == OUTPUTS:
                piece.root = self._linearized.root

        for number in plan.places:
            values = self._table(number).values
            samples = self._samples_equal_to(values)
            if samples is not None:
                piece.inputs[number] = samples.T
                piece.borrowed.add(number)
            elif number in plan.sparse:
                piece.inputs[number] = WithoutZeros(values.T)
            else:
                piece.inputs[number] = values.T.copy(order="C")
        piece.factors |= self._carried_back(
            {k: form for k, form in plan.forms.items() if form is not Form.LINK}
        )
        return piece

    def _table(self, number: int) -> InputTable:
        return self._reader.input_table(number, self._structure.layers[number].is_entrywise)

    def _link(self, number: int) -> Link | None:
        return read_link(self._reader, self._structure, number, self._linearized.outputs, self._model.xp)

    def _survey(self, layer: LayerGrid, table: InputTable, link: Link | None) -> Survey:
        inputs = 0 if self._samples_equal_to(table.values) is not None else table.values.nbytes
        without_zeros = inputs
        # A shared layer takes many rows for each column, which would be slow to unpack.
        if inputs and layer.is_plain and not is_device(self._model.xp):
            without_zeros = WithoutZeros(table.values.T).nbytes
        slopes = 0
        following = None
        if link is not None:
            following = link.following
            slopes = stored_bytes(link.slopes)
            if following == OUTPUTS:
                slopes += _bytes_in(self._linearized.root)
        return Survey(
            inputs / self._samples, without_zeros / self._samples, slopes / self._samples, following
        )

    def _samples_equal_to(self, values: Array) -> Array | None:
        """Return a view of the samples, which K holds in any case, if they are just these values."""
        inputs = self._batch.inputs
        for array in inputs.arrays.values() if isinstance(inputs, Arguments) else [inputs]:
            has_a_flat_view = array.ndim == 2 or array.flags.c_contiguous
            if array.size == values.size and has_a_flat_view and array.dtype.kind == "f":
                flat = array.reshape(values.shape)
                if (flat == values).all():
                    return flat
        return None

    def _carried_back(self, forms: dict[int, Form]) -> dict[int, Array]:
        """Return sensitivities, shaped (units, uses, c, samples), or columns, (parameters, c, samples)."""
        if not forms:
            return {}
        model = self._model
        layers = self._structure.layers
        kept = {}
        for number, form in forms.items():
            layer = layers[number]
            leading = (layer.size,) if form is Form.COLUMNS else (layer.units, layer.uses)
            kept[number] = model.xp.empty((*leading, model.rows_per_sample, self._samples), model.dtype)

        in_layers = sum(layers[number].units * layers[number].uses for number in forms)
        entries_per_row = self._samples * max(in_layers, self._structure.widest)
        for rows in batches(model.rows_per_sample, _PASS_FACTOR * model.work_entries // entries_per_row):
            cotangents = self._linearized.like_outputs(self._linearized.rows_of_the_root(rows))
            for number, G in zip(forms, self._reader.sensitivities(cotangents, list(forms)), strict=True):
                if forms[number] is Form.COLUMNS:
                    self._write_columns(kept[number][:, rows], number, G)
                else:
                    kept[number][:, :, rows] = G.transpose(3, 2, 0, 1)
        return kept

    def _write_columns(self, out: Array, number: int, G: Array) -> None:
        """Set out[(i, j), c, n] to Σᵤ G[c, n, u, i]·a[n, u, j]."""
        layer = self._structure.layers[number]
        xp = self._model.xp
        width = layer.shape[1]
        if width > layer.features:
            out[layer.features :: width] = G.sum(axis=2).transpose(2, 0, 1)
        if not layer.features:
            return
        table = self._table(number)
        groups = table.places.groups
        features = np.arange(groups * layer.features)
        places = table.places.of(features)
        is_inside = xp.asarray(places != PADDING)
        places = xp.asarray(places)
        weights = np.arange(layer.size).reshape(layer.shape)[:, : layer.features]
        for samples in batches(self._samples, self._model.work_entries // _PATCH_PARTS // places.size):
            inputs = table.values[samples].take(places, axis=1) * is_inside  # (samples, features, uses)
            if table.places.are_tokens:
                inputs = (inputs == xp.asarray(features[:, None])).astype(G.dtype)
            if groups == 1:
                out[weights, :, samples] = (inputs @ G[:, samples]).transpose(3, 2, 0, 1)
                continue
            sensitivities = G[:, samples].reshape(len(G), len(inputs), layer.uses, groups, -1)
            inputs = inputs.reshape(len(inputs), groups, layer.features, layer.uses)
            sums = xp.einsum("cnugi,ngju->gijcn", sensitivities, inputs)
            out[weights, :, samples] = sums.reshape(*weights.shape, *sums.shape[3:])


def _bytes_in(root: Root | None) -> int:
    attributes = getattr(root, "__dict__", {})
    return sum(getattr(value, "nbytes", 0) for value in attributes.values())
