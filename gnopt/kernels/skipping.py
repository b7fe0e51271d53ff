"""A matrix product that skips the zeros of one operand, such as a batch of images or of ReLU activations.

Row i of S·D is Σₖ S[i, k]·D[k, :], and only the k with S[i, k] ≠ 0 count. About half of all entries are too
many for a sparse format to pay, so S stays an ordinary array. The kernel cuts the sum into short *runs* of k,
notes the nonzeros of each row's run in the bits of one integer, and visits those:

    for each run of k:
        copy S[:, run], and note its nonzeros
        for each panel of D's columns:
            copy D[run, panel], which fits in the first-level cache
            for each row i, and each k whose bit is set:            # _add_run
                sums[i, panel] += S[i, k]·D[k, panel]

Each multiply-add needs a vector of D to be loaded, which a dense kernel would use for several rows. From the
first-level cache a core loads vectors about as fast as it multiplies them, so that costs little.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import njit

from gnopt.backend import Array, Indices, batches
from gnopt.kernels.compiling import kernel
from gnopt.kernels.copying import Strided, copy_block, strided
from gnopt.kernels.simd import (
    add,
    aligned_empty,
    broadcast,
    lanes_of,
    load,
    lowest_bit,
    multiples,
    nonzero_bits,
    outer,
    store,
    zeros,
)
from gnopt.kernels.simd_parts import VECTOR_BYTES

_PANEL_VECTORS = 8
"""Two multiply-adds start in each cycle and take four, so eight independent sums keep a core busy."""

_RUN = 48 if VECTOR_BYTES == 64 else 64
"""As many terms as an integer has bits, or as keep a panel well within a first-level cache of 32 KiB."""

_MOST_ROWS = 512
_MOST_PANELS = 16
"""One block's copy of a run stays in the second-level cache, and its sums, of 2 to 4 MB, in the third."""

# Costs in multiply-adds at the speed of BLAS, fitted to times with AVX2 for 2% to 100% of nonzeros.
_NONZERO_COST = 1.17  # For a nonzero of S and a column of D.
_ANY_ENTRY_COST = 0.1  # The same for any entry of S: the sums are loaded and stored for each run.
_COPY_COST = 1.5  # For each lane, to copy an entry of S, D or the result.

_LOW_DENSITY = 0.25
"""Few operands have a lower share of nonzeros. Where even this would not pay, none are counted."""

_SAMPLED_ENTRIES = 128
"""They give the share of nonzeros to within about 0.04, in a few microseconds."""

_SHAPES_KEPT = 256
"""Every batch repeats the same few shapes, so what follows from a shape alone is kept for this many."""


def relative_cost(height: int, depth: int, width: int, itemsize: int, density: float) -> float:
    """Return the time of ``write_product`` over BLAS's, if this share of S's entries are not zero."""
    lanes = VECTOR_BYTES // itemsize
    panel_width = _PANEL_VECTORS * lanes
    padding = math.ceil(width / panel_width) * panel_width / width
    copies = _COPY_COST * lanes * (1 / height + 1 / depth + 1 / width)
    return padding * (_ANY_ENTRY_COST + _NONZERO_COST * density) + copies


@functools.lru_cache(_SHAPES_KEPT)
def could_pay(height: int, depth: int, width: int, itemsize: int) -> bool:
    """Return whether a product of this shape is worth looking for zeros in S."""
    return relative_cost(height, depth, width, itemsize, _LOW_DENSITY) < 1


def density_of(array: Array) -> float:
    """Return the share of a contiguous array's entries that are not zero, estimated from a fixed sample."""
    sample = array.ravel(order="K")[_sample_places(array.size)]
    return np.count_nonzero(sample) / _SAMPLED_ENTRIES


@functools.lru_cache(_SHAPES_KEPT)
def _sample_places(size: int) -> Indices:
    # Evenly spaced places could all fall in one column.
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLED_ENTRIES))


class _Scratch(NamedTuple):
    sums: Array  # (panels, rows, a panel's width)
    run: Array  # (rows, _RUN), from S
    nonzeros: Array  # (rows,)
    panel: Array  # (_RUN, a panel's width), from D


def write_product(out: Array, S: Array, D: Array) -> bool:
    """Set out = S·D, unless D has an infinity or a NaN, whose product with 0 must not be skipped.

    Return whether it was set. Each of the three is contiguous, by rows or by columns.
    """
    height, depth = S.shape
    width = D.shape[1]
    panel_width = _PANEL_VECTORS * VECTOR_BYTES // D.itemsize
    block_height = min(height, _MOST_ROWS)
    block_width = min(math.ceil(width / panel_width), _MOST_PANELS) * panel_width
    scratch = _Scratch(
        sums=aligned_empty((block_height * block_width,), D.dtype),
        run=aligned_empty((block_height * _RUN,), D.dtype),
        nonzeros=np.empty(block_height, np.int64),
        panel=aligned_empty((_RUN * panel_width,), D.dtype),
    )
    for rows in batches(height, block_height):
        for first in range(0, width, block_width):
            shape = (rows.stop - rows.start, depth, min(block_width, width - first))
            operands = (strided(out, rows.start, first), strided(S, rows.start, 0), strided(D, 0, first))
            if not _write_block(*operands, shape, *scratch):
                return False
    return True


@kernel(_nrt=False)
def _write_block(
    out: Strided,
    S: Strided,
    D: Strided,
    shape: tuple[int, int, int],
    sums: Array,
    run: Array,
    nonzeros: Array,
    panel: Array,
) -> bool:
    height, depth, width = shape
    panel_width = _PANEL_VECTORS * lanes_of(sums)
    for start in range(0, depth, _RUN):
        terms = min(_RUN, depth - start)
        copy_block((run, _RUN, 1), (0, 0), S, (0, start), (height, terms))
        bits_of_terms = ~(-2 << (terms - 1))  # The last run may be short.
        for i in range(height):
            nonzeros[i] = nonzero_bits(run, i * _RUN, _RUN) & bits_of_terms

        for first in range(0, width, panel_width):
            columns = min(panel_width, width - first)
            if columns < panel_width:
                panel[:] = 0
            copy_block((panel, panel_width, 1), (0, 0), D, (start, first), (terms, columns))
            if not _is_finite(panel, terms * panel_width):
                return False
            first_row = first // panel_width * height
            _add_run(sums, first_row, run, nonzeros, panel, height, start == 0)
            if start + terms == depth:
                copy_block(out, (0, first), (sums, panel_width, 1), (first_row, 0), (height, columns))
    return True


@njit(inline="always")
def _add_run(
    sums: Array, first_row: int, run: Array, nonzeros: Array, panel: Array, height: int, is_first: bool
) -> None:
    """Add run·panel to the rows of ``sums`` from ``first_row`` on, or set them to it if it ``is_first``."""
    panel_width = _PANEL_VECTORS * lanes_of(sums)
    vectors = multiples(_PANEL_VECTORS, lanes_of(sums))
    for i in range(height):
        place = (first_row + i) * panel_width
        row = zeros(sums, vectors) if is_first else load(sums, vectors, place)
        bits = nonzeros[i]
        while bits:
            k = lowest_bit(bits)
            bits &= bits - 1
            row = add(row, outer(broadcast(run, (i * _RUN,), k), load(panel, vectors, k * panel_width)))
        store(sums, vectors, place, row)


@njit(inline="always")
def _is_finite(values: Array, count: int) -> bool:
    is_finite = True
    for k in range(count):
        # Unsigned, so that Numba does not test for a negative index, and the loop is vectorised.
        is_finite &= np.isfinite(values[np.uint64(k)])
    return is_finite
