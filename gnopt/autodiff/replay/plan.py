"""The plan by which a traced function's value and Jacobian are computed at any point on the same branches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.replay.forward import differentiated
from gnopt.autodiff.replay.patches import merged
from gnopt.autodiff.replay.program import Program, in_blocks, is_worth_blocks
from gnopt.autodiff.replay.tangents import MOST_LANES, Tangent, as_patches, dense_stack, is_stack_of_columns
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.backend import Array, Sparse

_LEAST_ROOM = 1 << 22
_LANES_OF_ROOM = 2 * MOST_LANES
"""A derivative may have that many entries, or this many for each entry of the trace's largest array. One that
needs more is dense, and is better applied direction by direction, or in reverse."""


class Replayed(NamedTuple):
    """The function's value and Jacobian. They are right only if the trace's ``branches_hold``."""

    value: Array
    jacobian: Array | Sparse
    branches_hold: bool


class JacobianPlan:
    """For the trace of a function from a vector to a vector, on the host, whose slots hold ``values``.

    ``is_dense(entries)`` says whether a Jacobian with at most so many nonzero entries is wanted as an array,
    which is then column-major. Otherwise it is in CSR form, always with the same ``indptr`` and ``indices``.
    It may raise ``TooDense``, as the plan itself does, before any large array is made.
    """

    def __init__(self, graph: Graph, values: Sequence[Array], is_dense: Callable[[int], bool]) -> None:
        largest = max([math.prod(operation.shape) for operation in graph.operations])
        tape = Tape(max(_LEAST_ROOM, _LANES_OF_ROOM * largest))
        with np.errstate(all="ignore"):
            x, value, tangent, guards = differentiated(tape, graph, values)
            self.shape = (math.prod(value.shape), x.shape[0])
            self.has_branches = bool(guards)
            self.pattern: Sparse | None = None
            if not is_dense(tangent.entries):
                self._replay = self._sparse(tape, x, value, tangent, guards)
            elif is_stack_of_columns(tangent) and tangent.width == self.shape[1] == len(_parameters(tangent)):
                self._replay = self._by_columns(tape, x, value, tangent, guards)
            else:
                self._replay = self._dense(tape, x, value, tangent, guards)

    def __call__(self, x: Array) -> Replayed:
        """Replay at x. Off the trace's branches an operation may raise an error, or give a warning."""
        return self._replay(x)

    def _sparse(self, tape: Tape, x: Node, value: Node, tangent: Tangent, guards: list[Node]) -> Any:
        self.pattern = pattern = scipy.sparse.csr_array(self.shape, dtype=bool)
        entries = tape.zero
        if not tangent.is_zero:
            patch = merged(tape, as_patches(tangent).patches)
            entries = patch.partials
            indptr = np.zeros(self.shape[0] + 1, np.int64)
            np.cumsum(np.bincount(patch.rows, minlength=self.shape[0]), out=indptr[1:])
            index_type = scipy.sparse.get_index_dtype(maxval=max(len(patch.rows), *self.shape))
            arrays = (
                np.ones(len(patch.rows), bool),
                patch.columns.astype(index_type),
                indptr.astype(index_type),
            )
            self.pattern = pattern = scipy.sparse.csr_array(arrays, self.shape)
        program = Program(tape.nodes, [x], [value, entries, *guards])
        is_new_each_time = entries.value is None

        def replay(point: Array) -> Replayed:
            result, data, *holding = program(point)
            if not is_new_each_time:
                data = np.full(pattern.nnz, data)
            return Replayed(result, with_entries(self.pattern, data), all(holding))

        return replay

    def _dense(self, tape: Tape, x: Node, value: Node, tangent: Tangent, guards: list[Node]) -> Any:
        tape.most_entries = math.inf  # The caller has asked for a matrix of this size.
        transposed = dense_stack(tape, tangent, np.arange(self.shape[1]))
        program = Program(tape.nodes, [x], [value, transposed, *guards])

        def replay(point: Array) -> Replayed:
            result, columns, *holding = program(point)
            # A constant belongs to the plan.
            columns = np.array(columns, np.float64, order="C", copy=transposed.value is not None or None)
            return Replayed(result, columns.T, all(holding))

        return replay

    def _by_columns(self, tape: Tape, x: Node, value: Node, tangent: Tangent, guards: list[Node]) -> Any:
        """Each lane is a column of J, as in a curve fit, and is written straight to its place."""
        rows, count = self.shape
        places = [_as_index(columns.array(0)) for columns in tangent.lanes]
        stacks = list(tangent.lanes.values())
        if not is_worth_blocks(rows):
            program = Program(tape.nodes, [x], [*stacks, value, *guards])

            def replay(point: Array) -> Replayed:
                arrays = program(point)
                columns = np.empty((count, rows))
                for place, stack in zip(places, arrays, strict=False):
                    columns[place] = stack
                return Replayed(arrays[len(places)], columns.T, all(arrays[len(places) + 1 :]))

            return replay

        blocked = in_blocks(tape.nodes, x, guards, [*stacks, value], rows)

        def replay_in_blocks(point: Array) -> Replayed:
            holding, blocks = blocked(point)
            result = np.empty(rows)
            columns = np.empty((count, rows))
            for block, arrays in blocks:
                for place, stack in zip(places, arrays, strict=False):
                    columns[place, block] = stack
                result[block] = arrays[-1]
            return Replayed(result, columns.T, all(holding))

        return replay_in_blocks


def with_entries(pattern: Sparse, entries: Array) -> Sparse:
    """Return the CSR array with these entries and the pattern's own index arrays, which must be sorted."""
    matrix = scipy.sparse.csr_array((entries, pattern.indices, pattern.indptr), pattern.shape)
    # The constructor makes views of them.
    matrix.indices = pattern.indices
    matrix.indptr = pattern.indptr
    matrix.has_canonical_format = True
    return matrix


def _parameters(tangent: Tangent) -> set[int]:
    return {parameter for columns in tangent.lanes for parameter in columns.array(0).tolist()}


def _as_index(parameters: Array) -> Any:
    """Return one parameter as a number, with which indexing is several times as quick."""
    return int(parameters[0]) if len(parameters) == 1 else parameters
