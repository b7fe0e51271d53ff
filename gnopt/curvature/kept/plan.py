"""The form in which each layer is kept, chosen from the sizes on one panel."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gnopt.backend import Indices
from gnopt.curvature.input_table import Places
from gnopt.curvature.source import OUTPUTS
from gnopt.curvature.structure import Structure

_MOST_ROWS = 128
"""Sensitivities and columns take a reverse pass for each row of L. So many cost about 30 products."""

_LINK_BYTES = 1024
"""A link takes further steps for each entry, so it must save this much for each sample."""

_PUSH_SHARE = 1 / 40
"""The part of a product's multiply-adds that a column may take. Two then leave half of a tenth to spare."""

_READING_COST = 20
"""Reading one kept number from memory takes as long as this many multiply-adds inside BLAS."""

_MOST_EXCESS = 1.5
"""If all layers exceed the budget by less than this, the samples that are left out still cost little."""


class Form(Enum):
    COLUMNS = auto()
    SENSITIVITIES = auto()
    LINK = auto()


class Survey(NamedTuple):
    """The bytes for each sample of a layer's ``inputs``, of those ``without_zeros``, and of its ``slopes``.

    The last count only if it has a link, to the ``following`` layer.
    """

    inputs: float
    without_zeros: float
    slopes: float
    following: int | None


class Room(NamedTuple):
    """The bytes for each sample: in the ``whole`` budget, and in what the activations leave ``spare``."""

    whole: float
    spare: float


@dataclass(frozen=True, eq=False)
class Plan:
    """The layers that are kept are those in ``forms``. Those with links are in ``following`` and ``feeds``.

    ``sparse`` lists the layers whose inputs are kept without zeros.
    """

    structure: Structure
    forms: dict[int, Form]
    sparse: set[int]
    following: dict[int, int]
    feeds: dict[int, Indices]
    places: dict[int, Places]
    bytes_per_sample: float


class Planner:
    """Chooses ``forms`` and the ``sparse`` layers, for so many ``rows`` of L."""

    def __init__(
        self, structure: Structure, surveys: list[Survey], rows: int, itemsize: int, room: Room
    ) -> None:
        self._layers = structure.layers
        self._outputs = structure.outputs
        self._surveys = surveys
        self._rows = rows
        self._itemsize = itemsize
        self.forms: dict[int, Form] = {}
        self.sparse: set[int] = set()

        self._take_smallest_forms()
        if self.bytes_per_sample() > room.spare:
            self.sparse = {k for k, survey in enumerate(surveys) if survey.without_zeros < survey.inputs}
        if self.bytes_per_sample() <= _MOST_EXCESS * room.whole:
            self._shorten_long_passes(room.whole)
            return
        # The other layers' entries need the activations, so none of those are given up.
        while self.bytes_per_sample() > room.spare:
            del self.forms[max(self.forms, key=lambda number: self._bytes(number, self.forms[number]))]
            self._drop_loose_links()

    def bytes_per_sample(self) -> float:
        return sum(self._bytes(number, form) for number, form in self.forms.items())

    def _bytes(self, number: int, form: Form) -> float:
        layer = self._layers[number]
        survey = self._surveys[number]
        if form is Form.COLUMNS:
            return self._rows * layer.size * self._itemsize
        inputs = survey.without_zeros if number in self.sparse else survey.inputs
        if form is Form.LINK:
            return inputs + survey.slopes
        return inputs + self._rows * layer.uses * layer.units * self._itemsize

    def _take_smallest_forms(self) -> None:
        for number, layer in enumerate(self._layers):
            sizes = {}
            if self._rows <= _MOST_ROWS:
                sizes[Form.SENSITIVITIES] = self._bytes(number, Form.SENSITIVITIES)
                if not layer.is_plain:
                    sizes[Form.COLUMNS] = self._bytes(number, Form.COLUMNS)
            if self._surveys[number].following is not None:
                sizes[Form.LINK] = self._bytes(number, Form.LINK) + _LINK_BYTES
            if sizes:
                self.forms[number] = min(sizes, key=sizes.__getitem__)
        self._drop_loose_links()

    def _drop_loose_links(self) -> None:
        """Leave out each layer whose links lead to one that is not kept."""
        for number in list(self.forms):
            end = self._chain(number)[-1]
            if end != OUTPUTS and end not in self.forms:
                del self.forms[number]

    def _chain(self, number: int) -> list[int]:
        """Return a layer, and all that its links lead to."""
        chain = [number]
        while self.forms.get(chain[-1]) is Form.LINK:
            following = self._surveys[chain[-1]].following
            assert following is not None
            chain.append(following)
        return chain

    def _shorten_long_passes(self, room: float) -> None:
        """Keep the sensitivities of the layers from which a forward pass is dear, as far as they fit."""
        if self._rows > _MOST_ROWS:
            return
        product = 2 * sum(layer.uses * layer.size for layer in self._layers)
        entered = {
            self._surveys[number].following for number, form in self.forms.items() if form is Form.LINK
        }
        linked = [number for number, form in self.forms.items() if form is Form.LINK and number in entered]
        for number in sorted(linked, key=lambda number: len(self._chain(number))):
            is_dear = self._pass_cost(number) > max(_PUSH_SHARE * product, self._reading_cost(number))
            growth = self._bytes(number, Form.SENSITIVITIES) - self._bytes(number, Form.LINK)
            if is_dear and self.bytes_per_sample() + growth <= room:
                self.forms[number] = Form.SENSITIVITIES

    def _pass_cost(self, number: int) -> int:
        """Return the multiply-adds that take one sample's tangent of a plain layer's units to A."""
        chain = self._chain(number)
        passing = sum(self._layers[k].size for k in chain[1:] if k != OUTPUTS)
        return passing + self._reading_cost(chain[-1])

    def _reading_cost(self, number: int) -> int:
        if number == OUTPUTS:
            return _READING_COST * self._outputs
        return _READING_COST * self._rows * self._layers[number].units
