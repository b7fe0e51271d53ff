"""The last step of a plan: from the tangents of a function's terms to its Jacobian, dense or sparse.

The function's value is its terms, flattened and joined. A form is called with x and then the arrays that its
``prepared`` nodes stand for.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.autodiff.primitives.structure import Shape
from gnopt.autodiff.replay.patches import Patch, merged
from gnopt.autodiff.replay.program import BLOCK, BlockProgram, Program, read_at_every_point
from gnopt.autodiff.replay.tangents import Tangent, as_patches, densified, is_stack_of_columns
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array, Sparse


class Replayed(NamedTuple):
    """The function's value and Jacobian. They are right only if the trace's ``branches_hold``."""

    value: Array
    jacobian: Array | Sparse
    branches_hold: bool


class SparseForm:
    """J in CSR form, with the very index arrays of ``pattern``."""

    def __init__(
        self, tape: Tape, x: Node, terms: list[Node], tangents: list[Tangent], guards: list[Node]
    ) -> None:
        starts = _starts(terms)
        shape = (starts[-1], x.shape[0])
        patches: list[Patch] = []
        for start, tangent in zip(starts, tangents, strict=False):
            patches += [patch._replace(rows=start + patch.rows) for patch in as_patches(tangent).patches]
        nothing = np.zeros(0, np.int64)
        patch = merged(tape, patches or [Patch(nothing, nothing, tape.zero)])

        index_type = scipy.sparse.get_index_dtype(maxval=max(len(patch.rows), *shape))
        indptr = np.searchsorted(patch.rows, np.arange(shape[0] + 1)).astype(index_type)
        is_entry = np.ones(len(patch.rows), bool)
        self.pattern = scipy.sparse.csr_array((is_entry, patch.columns.astype(index_type), indptr), shape)
        self._has_new_entries = patch.partials.varies
        outputs = [patch.partials, tape.call(_joined, tuple(terms), shape[:1], varies=True), *guards]
        self.prepared = read_at_every_point(tape, outputs)
        self._program = Program(tape.nodes, [x, *self.prepared], outputs)

    def __call__(self, inputs: Sequence[Array], zero_wins: bool) -> Replayed:
        entries, value, *guards = self._program(inputs, zero_wins)
        if not self._has_new_entries:
            entries = entries.copy()
        return Replayed(value, with_entries(self.pattern, entries), all(guards))


class _Target(NamedTuple):
    """An array goes to the ``rows`` of a term of this ``shape``: in J's ``columns``, or if None in r."""

    columns: Any
    rows: slice
    shape: Shape


class DenseForm:
    """J as a column-major array. Each lane is written straight to its columns, in blocks if it is long."""

    def __init__(
        self, tape: Tape, x: Node, terms: list[Node], tangents: list[Tangent], guards: list[Node]
    ) -> None:
        tape.most_entries = math.inf  # The caller has asked for a matrix of this size.
        starts = _starts(terms)
        self._shape = (x.shape[0], starts[-1])
        longest = max(term.shape[0] if len(term.shape) == 1 else 0 for term in terms)
        self._has_zeros = False
        whole: list[tuple[Node, _Target]] = []
        by_row: list[tuple[Node, _Target]] = []
        for start, end, term, tangent in zip(starts, starts[1:], terms, tangents, strict=False):
            if not _has_each_column_once(tangent):
                tangent = densified(tape, tangent)
            self._has_zeros |= tangent.width < x.shape[0]
            parts = by_row if term.shape == (longest,) and longest > 2 * BLOCK else whole
            parts.append((term, _Target(None, slice(start, end), term.shape)))
            for columns, partials in tangent.lanes.items():
                parts.append((partials, _Target(_as_index(columns.array(0)), slice(start, end), term.shape)))

        self._whole = [target for _, target in whole]
        self._by_row = [target for _, target in by_row]
        whole_nodes = [node for node, _ in whole] + guards
        nodes_by_row = [node for node, _ in by_row]
        self.prepared = read_at_every_point(tape, whole_nodes + nodes_by_row)
        inputs = [x, *self.prepared]
        self._program: Any
        if by_row:
            self._program = BlockProgram(tape.nodes, inputs, whole_nodes, nodes_by_row, longest)
        else:
            self._program = Program(tape.nodes, inputs, whole_nodes)

    def __call__(self, inputs: Sequence[Array], zero_wins: bool) -> Replayed:
        if self._by_row:
            arrays, blocks = self._program(inputs, zero_wins)
        else:
            arrays = self._program(inputs, zero_wins)
            blocks = ()
        transposed = np.zeros(self._shape) if self._has_zeros else np.empty(self._shape)
        value = np.empty(self._shape[1])
        for target, array in zip(self._whole, arrays, strict=False):
            _write(transposed, value, target, array)
        for block, parts in blocks:
            for (columns, rows, _), part in zip(self._by_row, parts, strict=True):
                within = slice(rows.start + block.start, rows.start + block.stop)
                _write(transposed, value, _Target(columns, within, (block.stop - block.start,)), part)
        return Replayed(value, transposed.T, all(arrays[len(self._whole) :]))


def _write(transposed: Array, value: Array, target: _Target, array: Array) -> None:
    columns, rows, shape = target
    if len(shape) == 1:
        if columns is None:
            value[rows] = array
        else:
            transposed[columns, rows] = array
    elif columns is None:
        value[rows].reshape(shape)[...] = array
    else:
        # Splitting one axis always gives a view.
        transposed[:, rows].reshape(len(transposed), *shape)[columns] = array


def with_entries(pattern: Sparse, entries: Array) -> Sparse:
    """Return the CSR array with these entries and the pattern's own index arrays, which must be sorted."""
    matrix = scipy.sparse.csr_array((entries, pattern.indices, pattern.indptr), pattern.shape)
    # The constructor makes views of them.
    matrix.indices = pattern.indices
    matrix.indptr = pattern.indptr
    matrix.has_canonical_format = True
    return matrix


def _starts(terms: list[Node]) -> list[int]:
    """Return the first row of each term, and then the number of rows."""
    return [0, *accumulate([math.prod(term.shape) for term in terms])]


def _joined(*terms: Array) -> Array:
    return np.ravel(terms[0]) if len(terms) == 1 else np.concatenate(terms, axis=None)


def _has_each_column_once(tangent: Tangent) -> bool:
    if not is_stack_of_columns(tangent):
        return False
    parameters = {parameter for columns in tangent.lanes for parameter in columns.array(0).tolist()}
    return len(parameters) == tangent.width


def _as_index(parameters: Array) -> Any:
    """Return a run of parameters as a slice, with which indexing is several times as quick."""
    numbers = parameters.tolist()
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return slice(numbers[0], numbers[-1] + 1)
    return parameters
