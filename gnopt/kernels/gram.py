"""Blocks of K = AᵀA, from the factors of A's columns.

**A column.** A has a row for each sample n and each row c of the loss's factor L. A weight p joins an input
to a *unit* u, which is one output of its layer. By the chain rule its column is a product of two factors,

    A[(n, c), p] = G[u, c, n]·a[p, n],

where a is the weight's input and G is the sensitivity to its unit. ``curvature.factors`` computes them.

**One entry.** Let another weight q have the input b, and the unit v with sensitivities H. Then

    K[p, q] = Σₙ Σ_c G[u, c, n]·a[p, n]·H[v, c, n]·b[q, n]
            = Σₙ a[p, n]·b[q, n]·S[u, v, n],      where  S[u, v, n] = Σ_c G[u, c, n]·H[v, c, n].

Call S the *coupling* of the two units. For N samples and C rows of L it costs N·C multiply-adds.

**One block.** Its rows and columns are sorted by unit, so it falls into one rectangle for each pair of units:

                  v = 0      v = 1
               ┌─────────┬───────────┐
        u = 0  │ S[0, 0] │  S[0, 1]  │      rectangle (u, v) = a[rows of u] · diag(S[u, v]) · b[columns of v]ᵀ
               ├─────────┼───────────┤
        u = 1  │ S[1, 0] │  S[1, 1]  │
               └─────────┴───────────┘

All of a rectangle shares one coupling. So in a large rectangle an entry costs about N multiply-adds, while an
entry on its own still costs N·C. ``add_inner_products`` takes the cheapest of these equivalent methods:

    explicit      Form the columns of A, and multiply them. For small blocks, C = 1, or many zeros.
    by unit       One matrix product for each row of rectangles, or each column. For units with many weights.
    fused         One compiled loop over all rectangles, in ``gram_fused``. For many units with few weights.

A single entry is a block of 1 × 1.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gnopt.backend import Array, Indices, dots, namespace
from gnopt.kernels import gram_fused, skipping
from gnopt.kernels.compiling import kernel
from gnopt.kernels.cuda import columns as cuda
from gnopt.kernels.products import product

# Rough costs, in multiply-adds at the speed of a large matrix product. They decide only which method runs.
_FORMING_COST = 40  # To gather and scale one entry of an explicit column, which memory limits.
_WEIGHTING_COST = 30  # The same for one entry of b·S.
_EINSUM_COST = 12  # One multiply-add of a coupling, in NumPy.
_HOST_CALLS_COST = 4e5  # The Python calls for one unit.
_DEVICE_CALLS_COST = 2e9  # The launches for one unit, during which a GPU could do far more.
_FUSED_ENTRY_COST = 1.3  # In the compiled loop: one multiply-add of an entry,
_FUSED_WEIGHTING_COST = 2.3  # one entry of b·S,
_FUSED_COUPLING_COST = 1.3  # one multiply-add of a coupling,
_FUSED_PACKING_COST = 20  # one number of the factors, to copy it,
_FUSED_CALLS_COST = 4e6  # and the Python calls that prepare it.

_UPPER_SHARE = 0.55
"""The part of a symmetric block that is computed: half, and the rest of the rectangles on the diagonal."""


class Columns(NamedTuple):
    """Some columns of A in factored form, sorted by unit. Those of unit u are ``starts[u]:starts[u + 1]``.

    ``sensitivities`` is G, of shape (units, c, samples), and ``inputs`` is a, of shape (columns, samples).
    """

    sensitivities: Array
    inputs: Array
    starts: Indices

    def units(self) -> Indices:
        """Return the unit of each column."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def explicit(self) -> Array:
        """Return the columns themselves, of shape (columns, c, samples)."""
        return self.sensitivities[self.units()] * self.inputs[:, None, :]

    def write(self, out: Array, places: Indices, first: int) -> None:
        """Write column p to row ``places[p]`` of ``out``, from entry ``first`` on, with c fastest."""
        xp = namespace(out)
        G = xp.ascontiguousarray(self.sensitivities)
        a = xp.ascontiguousarray(self.inputs)
        if xp is np:
            _write_columns(np.ascontiguousarray(G.swapaxes(1, 2)), a, self.units(), places, first, out)
        else:
            cuda.write_columns(G, a, self.units(), places, first, out)


Method = Callable[[Array, Columns, Columns, bool], None]


def add_block(out: Array, left: Sequence[Columns], right: Sequence[Columns]) -> None:
    """Do as ``add_inner_products`` for sides of several groups. If ``left is right``, the upper triangle."""
    row_spans = _spans(left)
    column_spans = _spans(right)
    parts = []
    cost_in_parts = 0.0
    for i, j in itertools.product(range(len(left)), range(len(right))):
        if left is not right or i <= j:
            part = (out[row_spans[i], column_spans[j]], left[i], right[j], left is right and i == j)
            method, cost = _cheapest_method(*part)
            parts.append((method, part))
            cost_in_parts += cost

    # In one piece, the fused method copies each group only once.
    if len(parts) > 1 and namespace(out) is np and _fused_cost(left, right, left is right) < cost_in_parts:
        gram_fused.add_inner_products(out, left, right, left is right)
        return
    for method, part in parts:
        method(*part)


def _spans(groups: Sequence[Columns]) -> list[slice]:
    ends = itertools.accumulate(len(group.inputs) for group in groups)
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *ends])]


def add_inner_products(out: Array, left: Columns, right: Columns, upper_only: bool = False) -> None:
    """Add to ``out[p, q]`` the inner product of column p of ``left`` with column q of ``right``.

    ``upper_only`` is for when both are the same columns. Entries with q < p may then be skipped.
    """
    method, _ = _cheapest_method(out, left, right, upper_only)
    method(out, left, right, upper_only)


def _add_explicitly(out: Array, left: Columns, right: Columns, upper_only: bool) -> None:
    height, width = out.shape
    out += product(left.explicit().reshape(height, -1), right.explicit().reshape(width, -1).T)


def _add_by_left_unit(out: Array, left: Columns, right: Columns, upper_only: bool) -> None:
    """For each unit u on the left, add its whole row of rectangles: a[rows of u]·(b·S[u, unit of q])ᵀ."""
    unit_of_column = right.units()
    for u, sensitivity in enumerate(left.sensitivities):
        first_unit = u if upper_only else 0
        rows = slice(left.starts[u], left.starts[u + 1])
        cols = slice(right.starts[first_unit], None)
        couplings = dots(sensitivity, right.sensitivities[first_unit:], -2)  # (units, samples)
        weighted_inputs = couplings[unit_of_column[cols] - first_unit]  # (columns, samples)
        del couplings
        weighted_inputs *= right.inputs[cols]
        out[rows, cols] += left.inputs[rows] @ weighted_inputs.T


def _add_by_right_unit(out: Array, left: Columns, right: Columns, upper_only: bool) -> None:
    _add_by_left_unit(out.T, right, left, upper_only=False)


def _add_fused(out: Array, left: Columns, right: Columns, upper_only: bool) -> None:
    gram_fused.add_inner_products(out, [left], [right], upper_only)


def _cheapest_method(out: Array, left: Columns, right: Columns, upper_only: bool) -> tuple[Method, float]:
    """Return the method with the lowest estimated cost for one sample, and that cost."""
    height, width = out.shape
    left_units, loss_rows, samples = left.sensitivities.shape
    right_units = len(right.sensitivities)
    entries = height * width
    share = _UPPER_SHARE if upper_only else 1
    is_on_host = namespace(out) is np
    calls = (_HOST_CALLS_COST if is_on_host else _DEVICE_CALLS_COST) / samples

    each_left_unit = _WEIGHTING_COST * width + _EINSUM_COST * loss_rows * right_units + calls
    each_right_unit = _WEIGHTING_COST * height + _EINSUM_COST * loss_rows * left_units + calls
    multiplying = entries * _share_left_by_zeros(left, right) if is_on_host else entries
    costs: dict[Method, float] = {
        _add_explicitly: loss_rows * (multiplying + _FORMING_COST * (height + width)),
        _add_by_left_unit: share * (entries + left_units * each_left_unit),
        _add_by_right_unit: entries + right_units * each_right_unit,
    }
    if is_on_host:
        costs[_add_fused] = _fused_cost([left], [right], upper_only)
    method = min(costs, key=costs.__getitem__)
    return method, costs[method]


def _share_left_by_zeros(left: Columns, right: Columns) -> float:
    """Return the time to multiply the explicit columns, over what it would be if they had no zeros."""
    _, loss_rows, samples = left.sensitivities.shape
    shares = [1.0]
    for sparse, dense in ((left, right), (right, left)):
        shape = (len(sparse.inputs), loss_rows * samples, len(dense.inputs))
        if skipping.could_pay(*shape, sparse.inputs.itemsize):
            density = skipping.density_of(sparse.sensitivities) * skipping.density_of(sparse.inputs)
            shares.append(skipping.relative_cost(*shape, sparse.inputs.itemsize, density))
    return min(shares)


def _fused_cost(left: Sequence[Columns], right: Sequence[Columns], upper_only: bool) -> float:
    _, loss_rows, samples = left[0].sensitivities.shape
    height = sum(len(group.inputs) for group in left)
    width = sum(len(group.inputs) for group in right)
    left_units = sum(len(group.sensitivities) for group in left)
    right_units = sum(len(group.sensitivities) for group in right)

    each_left_unit = _FUSED_WEIGHTING_COST * width + _FUSED_COUPLING_COST * loss_rows * right_units
    arithmetic = _FUSED_ENTRY_COST * height * width + left_units * each_left_unit
    packing = _FUSED_PACKING_COST * (height + width + loss_rows * (left_units + right_units))
    share = _UPPER_SHARE if upper_only else 1
    return share * arithmetic + packing + _FUSED_CALLS_COST / samples


@kernel()
def _write_columns(G: Array, a: Array, units: Array, places: Array, first: int, out: Array) -> None:
    """Set out[places[p], first + (n, c)] = G[units[p], n, c]·a[p, n]. Here G has c as its last axis."""
    samples, loss_rows = G.shape[1:]
    for p in range(len(a)):
        sensitivities = G[units[p]].reshape(-1)
        column = out[places[p], first:]
        for n in range(samples):
            for c in range(loss_rows):
                # Unsigned, so that Numba does not test for a negative index.
                row = np.uint64(n * loss_rows + c)
                column[row] = sensitivities[row] * a[p, n]
