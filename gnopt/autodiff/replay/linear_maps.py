"""What each linear primitive does to a tangent. Every derivative rule comes down to these.

A map takes the tape, the operation, and its operands, each a ``Tangent`` or the ``Node`` of a factor.
Primitives count their axes from the end, so they apply to a stack of lanes as they are.

The maps that act entry by entry are here, and the others in ``moves``, ``sums`` and ``matrix_maps``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Operation
from gnopt.autodiff.primitives import elementwise, products, structure
from gnopt.autodiff.primitives.fourier import fourier
from gnopt.autodiff.replay import matrix_maps, moves, sums
from gnopt.autodiff.replay.tangents import (
    Tangent,
    added,
    combined,
)
from gnopt.autodiff.replay.tape import Node, Tape
from gnopt.autodiff.tracer import Primitive
from gnopt.backend import Array


def _add(tape: Tape, _: Operation, a: Tangent, b: Tangent) -> Tangent:
    return added(tape, a, b)


def _scale(tape: Tape, operation: Operation, a: Any, b: Any) -> Tangent:
    if isinstance(b, Tangent):
        a, b = b, a
    return combined(tape, moves.broadcast_to(tape, a, operation.shape), b, tape.multiply)


def _select(tape: Tape, operation: Operation, condition: Node, a: Any, b: Any) -> Tangent:
    """A branch that is dropped has partials of zero, even if they were not finite."""

    def where_true(partials: Node, mask: Node) -> Node:
        return tape.entrywise(np.where, (mask, partials, tape.zero))

    def where_false(partials: Node, mask: Node) -> Node:
        return tape.entrywise(np.where, (mask, tape.zero, partials))

    result = Tangent(operation.shape, {})
    for branch, keep in ((a, where_true), (b, where_false)):
        if isinstance(branch, Tangent):
            result = added(tape, result, combined(tape, branch, condition, keep))
    return result


def _part(function: Callable[..., Array], tape: Tape, _: Operation, tangent: Tangent) -> Tangent:
    """Take the real or the imaginary part, or the conjugate. The parameters are real."""
    return combined(tape, tangent, tape.one, lambda partials, _: tape.entrywise(function, (partials,)))


LINEAR_MAPS: dict[Primitive, Callable[..., Tangent]] = {
    elementwise.add: _add,
    elementwise.scale: _scale,
    elementwise.multiply: _scale,
    elementwise.select: _select,
    elementwise.imag: partial(_part, np.imag),
    elementwise.conjugate: partial(_part, np.conjugate),
    structure.real: partial(_part, np.real),
    # Partial derivatives keep their own precision.
    structure.cast: lambda tape, operation, tangent: tangent,
    structure.broadcast: moves.of_broadcast,
    structure.reshape: lambda tape, operation, tangent: moves.reshaped(tape, tangent, operation.shape),
    structure.permute: moves.of_permute,
    structure.extract: lambda tape, op, tangent: moves.extracted(
        tape, tangent, op.params["ranges"], op.shape
    ),
    structure.entry: moves.of_entry,
    structure.take: moves.of_take,
    structure.total: sums.of_total,
    structure.scatter: sums.of_scatter,
    structure.assemble: sums.of_assemble,
    structure.vector: sums.of_vector,
    structure.cumsum: matrix_maps.along_axis,
    fourier: matrix_maps.along_axis,
    products.matmul: lambda tape, operation, a, b: matrix_maps.matrix_product(tape, a, b),
    products.solve: matrix_maps.of_solve,
}
