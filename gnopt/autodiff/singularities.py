"""Derivatives at points where some factor of the chain rule is infinite or NaN.

There 0·∞ arises, and the zero is of one of two kinds.

* A *lasting* zero is still zero at points nearby: a branch that ``where`` drops, a row that is not used, the
  t = 0 of ``sqrt(p * t)``. It wins, since the result does not depend on that path at all.
* A *passing* zero is one at this point only, as is the slope of the cosine in cos √x at 0. The product is
  then a limit that the factors do not determine, and the derivative is NaN.

So a derivative is applied twice. In its ``careful`` form every zero wins. Its ``witness`` has the factors of
a point nearby, where only the lasting zeros are left, but NaN wherever a factor is not finite here. The
entries that the witness makes NaN are the undetermined ones.
"""

import cmath
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gnopt.autodiff.graph import Graph
from gnopt.autodiff.primitives import images, products, sampled
from gnopt.autodiff.primitives.elementwise import multiply, power, scale, select, sqrt
from gnopt.autodiff.primitives.structure import shape_of, swap
from gnopt.autodiff.tracer import Primitive, concrete, dtype_of
from gnopt.backend import Array, is_number, namespace, side_by_side

PRODUCTS = {multiply, products.matmul, products.solve, *images.CONVOLUTIONS, *sampled.SAMPLED_PRODUCTS}
"""Besides ``scale``, the operations that multiply a tangent by a factor."""

_STEP_FROM_ZERO = 1e-6
"""How far a zero moves to the point nearby. The square of this step still shows beside 1, as in 1 − cos x."""

_LARGE_FACTOR = 1 << 16
"""From this many entries on, a pass over a factor costs far more than the few calls that may spare it."""

_SHORT_FACTOR = 1 << 10
"""Up to this many entries, copying a factor to test it with others is quicker than a test of its own."""


def is_finite(factor: Array) -> bool:
    plain = concrete(factor)
    if is_number(plain):
        return cmath.isfinite(plain)
    return bool(namespace(plain).isfinite(plain).all())


def all_finite(factors: Sequence[Array], graph: Graph, values: Sequence[Array]) -> bool:
    """Return whether the factors are finite. They come from ``graph``, whose slots hold ``values``."""
    short = []
    others = []
    for factor in factors:
        plain = concrete(factor)
        if type(plain) is np.ndarray and plain.size <= _SHORT_FACTOR:
            short.append(plain)
        else:
            others.append(factor)
    if short:
        others.append(np.concatenate(short, axis=None))
    if any(getattr(factor, "size", 1) >= _LARGE_FACTOR for factor in others):
        proven = _proven_finite(graph, values)
        others = [factor for factor in others if id(factor) not in proven]
    return all(map(is_finite, others))


def _proven_finite(graph: Graph, values: Sequence[Array]) -> set[int]:
    """Return the ids of large matrices that the forward pass shows to be finite, like the data in A @ x.

    An infinity or NaN in A would show in the product, unless it met a zero, which BLAS is free to skip.
    """
    proven = set()
    for slot, operation in enumerate(graph.operations):
        if operation.primitive is not products.matmul:
            continue
        small, large = sorted((values[operand] for operand in operation.operands), key=lambda x: x.size)
        product = values[slot]
        is_cheaper = product.size > 0 and 2 * (product.size + small.size) < large.size
        if is_cheaper and is_finite(product) and concrete(small).all():
            proven.add(id(large))
    return proven


def careful(derivative: Graph) -> Graph:
    """Return the derivative with products in which zero wins over infinity and NaN."""
    operations = []
    for operation in derivative.operations:
        primitive: Any = operation.primitive  # The stand-ins have only the two methods that a replay calls.
        if primitive is multiply:
            primitive = scale
        elif primitive is products.solve:
            primitive = _CarefulSolve()
        elif primitive in PRODUCTS:
            primitive = _CarefulProduct(primitive)
        operations.append(operation._replace(primitive=primitive))
    return replace(derivative, operations=operations)


@dataclass(frozen=True)
class _CarefulProduct:
    """Stands in for a primitive that is bilinear in its first two operands."""

    primitive: Primitive

    def __call__(self, a: Array, b: Array, *others: Array, **params: Any) -> Array:
        return _zero_wins(lambda a, b: self.primitive(a, b, *others, **params), a, b)

    def transpose(self, cotangent: Array, position: int, operands: list[Any], **params: Any) -> Array:
        def transposed(cotangent: Array, factor: Array) -> Array:
            arguments = list(operands)
            arguments[1 - position] = factor
            assert self.primitive.transpose is not None
            return self.primitive.transpose(cotangent, position, arguments, **params)

        return _zero_wins(transposed, cotangent, operands[1 - position])


class _CarefulSolve:
    """Stands in for ``solve``. A right-hand side of zeros gives zeros, whatever its matrix holds."""

    def __call__(self, a: Array, b: Array) -> Array:
        return select(_nonzero_columns(b), products.solve(a, b), 0)

    def transpose(self, cotangent: Array, position: int, operands: list[Any]) -> Array:
        transposed = products.solve(swap(operands[0]), cotangent)
        return select(_nonzero_columns(cotangent), transposed, 0)


def _nonzero_columns(matrices: Array) -> Array:
    return (concrete(matrices) != 0).any(axis=-2, keepdims=True)


def _zero_wins(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Return a sum of products of entries of a and b, without the terms in which either entry is zero."""
    if is_finite(a) and is_finite(b):
        return product(a, b)
    plain_a, plain_b = side_by_side([concrete(a), concrete(b)])
    xp = namespace(plain_a)
    finite_a = xp.isfinite(plain_a)
    finite_b = xp.isfinite(plain_b)

    def count(mask_a: Array, mask_b: Array) -> Array:
        return product(mask_a.astype(np.float64), mask_b.astype(np.float64))

    is_spoilt = count(~finite_a, plain_b != 0) + count(plain_a != 0, ~finite_b) > 0
    finite_terms = product(select(finite_a, a, 0), select(finite_b, b, 0))
    return select(is_spoilt, product(a, b), finite_terms)


def point_nearby(x: Array, rng: np.random.Generator) -> Array:
    """Return a point far enough from x to survive rounding, and near enough to stay on one side of a kink."""
    xp = namespace(x)
    steps = xp.where(x == 0, _STEP_FROM_ZERO, abs(x) * np.finfo(x.dtype).eps ** 0.5)
    return (x + steps * xp.asarray(rng.uniform(0.5, 1, x.shape))).astype(x.dtype)


def nearby_values(
    graph: Graph, values: Sequence[Array], inputs: Sequence[int], moving: Collection[int]
) -> list[Array]:
    """Return the value of each slot at a point nearby, on the same branches.

    Only the ``moving`` slots, which have tangents, are computed again. Masks and indices stay as they are.
    """
    rng = np.random.default_rng(0)
    nearby = list(values)
    for slot in inputs:
        nearby[slot] = point_nearby(namespace(values[slot]).asarray(values[slot]), rng)
    for slot in sorted(moving):
        primitive, operands, params, _ = graph.operations[slot]
        if primitive is not None:
            try:
                nearby[slot] = primitive(*[nearby[operand] for operand in operands], **params)
            except (ArithmeticError, ValueError):  # A user's primitive may refuse a point outside its domain.
                continue
    return nearby


def witness_factors(here: Graph, nearby: Graph, harmless: dict[int, Array]) -> dict[int, Array]:
    """Return the witness's constants, from the derivative here and nearby.

    ``harmless`` has, for some of those constants, a mask of the entries that may be infinite.
    """
    factors = dict(nearby.constants)
    for slot, factor in here.constants.items():
        if dtype_of(factor).kind not in "fc":
            continue
        factor, near = side_by_side([factor, factors[slot]])
        xp = namespace(factor, near)
        is_singular = xp.asarray(~xp.isfinite(factor) & ~harmless.get(slot, np.False_))
        # The point nearby may be outside the domain. Any number but zero will do for such a factor.
        usable = xp.where(xp.asarray(xp.isfinite(near)), near, 1)
        factors[slot] = xp.where(is_singular, np.nan, usable)
    return factors


def roots_of_stationary_values(
    graph: Graph, values: Sequence[Array], derivative: Graph, tangent_slots: dict[int, int]
) -> dict[int, Array]:
    """Return, by the slot of its factor, where a square root is taken of a value whose gradient is zero.

    Such a value is of second order, like x² + y² at the origin. Its root is a kink like that of |x|, with
    bounded slopes, and is given the slope 0 as |x| is.
    """
    roots = [slot for slot in tangent_slots if _is_square_root(graph, values, slot)]
    if not roots:
        return {}
    rng = np.random.default_rng(0)
    xp = namespace(*derivative.constants.values())
    shapes = [derivative.operations[slot].shape[1:] for slot in derivative.inputs]
    direction = [xp.asarray(rng.uniform(0.5, 1, (1, *shape))) for shape in shapes]
    # The tangent of a root is that of its argument, scaled by a factor.
    scalings = [derivative.operations[tangent_slots[slot]].operands for slot in roots]
    arguments = replace(careful(derivative), outputs=[argument for argument, _ in scalings])(*direction)
    return {factor: tangent[0] == 0 for (_, factor), tangent in zip(scalings, arguments, strict=True)}


def _is_square_root(graph: Graph, values: Sequence[Array], slot: int) -> bool:
    operation = graph.operations[slot]
    if operation.primitive is power and operation.operands[1] in graph.constants:
        exponent = values[operation.operands[1]]
        return is_number(exponent) and dtype_of(exponent).kind == "f" and bool(0.5 <= exponent < 1)
    return operation.primitive is sqrt


def undetermined_as_nan(result: Array, witnessed: Array) -> Array:
    """Return the result, with NaN in its finite entries that the witness found undetermined."""
    plain = concrete(result)
    xp = namespace(plain)
    is_undetermined = xp.isnan(witnessed) & xp.isfinite(plain)
    if not is_undetermined.any():
        return result
    return result * xp.where(is_undetermined, np.nan, xp.ones(shape_of(plain), plain.dtype))
